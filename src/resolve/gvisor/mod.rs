//! gVisor. Its guests run in host processes called stubs, which map pages from one large file, the pool.
//!
//! [`memory`] finds what those pages held, and [`unseen`] guesses at pages that no scan saw. [`guests`] says which
//! program a stub was running, and [`sentry`] notices a recording with no stubs. This file says which processes are stubs.

mod guests;
mod memory;
mod sentry;
mod unseen;

use super::Resolver;
use crate::perfdata::recording::timeline::AddressSpaceId;
use crate::symbols::elf::compare::same_program;
use crate::symbols::mapped_binary::MappedBinary;
pub(crate) use guests::{Guest, STUB_COMM};

/// gVisor announces no exec, but the records of one come within this many nanoseconds of each other.
const EXEC_TIME: u64 = 100_000_000;

fn is_same_code(one: &MappedBinary, other: &MappedBinary) -> bool {
    match (one.elf(), other.elf()) {
        (Some(elf), Some(other_elf)) => one.offset == other.offset && same_program(elf, other_elf),
        _ => false,
    }
}

impl Resolver<'_> {
    pub fn is_stub(&self, space: AddressSpaceId) -> bool {
        let timeline = self.timeline();
        let own = timeline.space(space);
        own.has_pool
            || own.leader.is_some()
            || own.children.iter().any(|&id| timeline.space(id).has_pool)
            || self
                .own_snapshots(space)
                .iter()
                .any(|snapshot| snapshot.process.sentry.is_some())
    }

    /// Tells the timeline which stubs are workers. Under systrap, those run code in their leader's memory.
    pub(super) fn link_workers(&mut self) {
        if !self.timeline().spaces().any(|space| space.has_pool) {
            return;
        }
        let all: Vec<AddressSpaceId> = self.timeline().space_ids().collect();
        for id in all {
            let leader = self.leader_of(id).filter(|&leader| leader != id);
            self.session.timeline.space_mut(id).leader = leader;
        }
    }

    fn leader_of(&self, id: AddressSpaceId) -> Option<AddressSpaceId> {
        let timeline = self.timeline();
        let space = timeline.space(id);
        // A worker never maps anything itself.
        if space
            .maps
            .last()
            .is_some_and(|&map| timeline.map(map).time != 0)
        {
            return None;
        }
        match space.parent {
            Some(parent) if timeline.space(parent).has_pool => Some(parent),
            None if space.since == 0 => self.leader_from_before(id),
            _ => None,
        }
    }

    /// The leader of a worker that was there before the recording, which therefore does not show its fork.
    fn leader_from_before(&self, worker: AddressSpaceId) -> Option<AddressSpaceId> {
        let timeline = self.timeline();
        let mut leaders = Vec::new();
        for snapshot in self.own_snapshots(worker) {
            leaders.extend(snapshot.process.leader.map(|leader| leader.pid));
        }
        for &(pid, leader) in &self.session.findings.leaders {
            if pid == timeline.space(worker).pid {
                leaders.push(leader);
            }
        }
        leaders.iter().find_map(|&pid| timeline.space_at(pid, 0).0)
    }
}
