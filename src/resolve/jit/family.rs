//! The relatives with which a JIT shares its log or its memory.
//!
//! A forked child is a worker until it has a log of its own. It may list its code in its parent's, through a descriptor that
//! it has inherited, and that code is then not in the parent's memory unless the memory is shared too.

use crate::base::addr::{ProcessAddr, Span};
use crate::perfdata::record::{FileId, Mmap};
use crate::perfdata::recording::timeline::{AddressSpaceId, MapId};
use crate::resolve::Resolver;
use crate::resolve::indexed::IndexedSnapshot;
use crate::runtimes::{Delivery, JitCode};
use std::ops::Range;
use std::rc::Rc;

/// The processes that have a piece of shared memory.
#[derive(Clone)]
pub(super) struct Sharers {
    /// The code of each one that has logs.
    pub code: Rc<[Rc<JitCode>]>,
    /// Whether one that perf did not record may have listed code in a log that we have not read.
    pub may_be_more: bool,
}

/// A parent may fork any number of workers, and each sample is checked against all their times.
const MOST_LIVES: usize = 32;

/// Joins the times that overlap. If too many are left, it joins the earliest too.
fn joined(mut lives: Vec<Range<u64>>) -> Vec<Range<u64>> {
    lives.sort_by_key(|life| life.start);
    let mut apart: Vec<Range<u64>> = Vec::new();
    for life in lives {
        match apart.last_mut() {
            Some(last) if life.start <= last.end => last.end = last.end.max(life.end),
            _ => apart.push(life),
        }
    }
    if apart.len() > MOST_LIVES {
        let start = apart[0].start;
        apart.drain(..apart.len() - MOST_LIVES);
        apart[0].start = start;
    }
    apart
}

impl Resolver<'_> {
    /// The times in which an address space, which has these `snapshots`, may have had workers.
    pub(super) fn lives_of_workers(
        &self,
        parent: AddressSpaceId,
        snapshots: &[Rc<IndexedSnapshot>],
    ) -> Vec<Range<u64>> {
        let timeline = self.timeline();
        let mut lives = Vec::new();
        let mut children = timeline.space(parent).children.clone();
        children.extend(self.descendants_from_before(snapshots));
        // Scans may have seen children that perf did not record.
        let has_forks = snapshots.iter().any(|own| own.process.has_forks);
        if has_forks && children.is_empty() && timeline.space(parent).since == 0 {
            lives.push(0..u64::MAX);
        }
        while let Some(child) = children.pop() {
            let Some(life) = self.life_as_worker(child, parent) else {
                continue;
            };
            let is_forked_by_worker = |&id: &AddressSpaceId| {
                timeline.has_space(id) && timeline.space(id).since < life.end
            };
            let grandchildren = timeline.space(child).children.iter().copied();
            children.extend(grandchildren.filter(is_forked_by_worker));
            lives.push(life);
        }

        let (running, newly_ended): (Vec<_>, Vec<_>) =
            lives.into_iter().partition(|life| life.end == u64::MAX);
        let mut known = self.jits.ended_workers.borrow_mut();
        let ended = known.entry(parent).or_default();
        *ended = joined([std::mem::take(ended), newly_ended].concat());
        joined([ended.clone(), running].concat())
    }

    /// The processes with samples in JIT code that one with these `snapshots` had forked before the recording.
    fn descendants_from_before(&self, snapshots: &[Rc<IndexedSnapshot>]) -> Vec<AddressSpaceId> {
        let Some(parent) = snapshots.first() else {
            return Vec::new();
        };
        let is_descendant = |snapshot: &Rc<IndexedSnapshot>| {
            snapshot.process.ancestors.contains(&parent.process.id)
        };
        let mut descendants = Vec::new();
        for &id in self.all_first_runs().keys() {
            if self.timeline().space(id).since == 0
                && self.jit_snapshots(id).iter().any(is_descendant)
            {
                descendants.push(id);
            }
        }
        descendants
    }

    fn life_as_worker(&self, child: AddressSpaceId, parent: AddressSpaceId) -> Option<Range<u64>> {
        let timeline = self.timeline();
        if !timeline.has_space(child) {
            return None;
        }
        let space = timeline.space(child);
        let end = timeline.end_of(child);
        let first_listed = self.first_listed_by(child);
        // The runtimes that we know compile nothing in a child that is forked to run another program, and a child of
        // theirs that has a log lists everything there.
        let runs_another_program = space.exited.is_none() && end != u64::MAX;
        if self.is_known_jit(parent) && (runs_another_program || first_listed.is_some()) {
            return None;
        }
        Some(space.since..first_listed.map_or(end, |time| time.min(end)))
    }

    /// Whether a forked child may have inherited code at `addr` that no log lists, as when its parent's log was
    /// deleted or emptied before it was read. It narrows `span` to the addresses that have the same answer.
    pub(super) fn may_inherit_unlisted_code(
        &self,
        space: AddressSpaceId,
        addr: ProcessAddr,
        span: &mut Span<ProcessAddr>,
    ) -> bool {
        let timeline = self.timeline();
        for child in timeline.lineage(space) {
            if !self.is_forked(child) {
                break;
            }
            let inherited = timeline.lookup(child, addr, timeline.space(child).since);
            *span = span.intersect(inherited.span).unwrap_or_default();
            if inherited.owner.is_none() {
                break;
            }
            let code = self.jit_code(child);
            if !code.is_some_and(|code| code.knows_parent_s_code()) {
                return true;
            }
        }
        false
    }

    /// Whether an address space began as a copy of another. That of a gVisor stub says nothing about its guest's.
    fn is_forked(&self, id: AddressSpaceId) -> bool {
        if let Some(&known) = self.jits.is_forked.borrow().get(&id) {
            return known;
        }
        let space = self.timeline().space(id);
        let was_forked_before = || {
            let snapshots = self.jit_snapshots(id);
            space.since == 0 && snapshots.iter().any(|own| own.process.is_forked)
        };
        let is_forked = (space.parent.is_some() || was_forked_before()) && !self.is_stub(id);
        self.jits.is_forked.borrow_mut().insert(id, is_forked);
        is_forked
    }

    pub(super) fn is_known_jit(&self, space: AddressSpaceId) -> bool {
        self.expected_delivery(space) == Delivery::Prompt
    }

    /// Who else has the memory of a mapping in `space`. `None` if it is private.
    pub(super) fn sharers(&self, space: AddressSpaceId, mapping: MapId) -> Option<Sharers> {
        if !self.timeline().map(mapping).record.is_shared() {
            return None;
        }
        if let Some(known) = self.jits.sharers.borrow().get(&(space, mapping)) {
            return known.clone();
        }
        // gVisor shares every page with its stubs, whatever the guest has asked for.
        let sharers = (!self.is_stub(space)).then(|| Sharers {
            code: self.code_of_sharers(mapping),
            may_be_more: self.may_have_unrecorded_relatives(space),
        });
        let mut known = self.jits.sharers.borrow_mut();
        known.insert((space, mapping), sharers.clone());
        sharers
    }

    fn code_of_sharers(&self, mapping: MapId) -> Rc<[Rc<JitCode>]> {
        let mapped = self.timeline().map(mapping);
        let file = mapped.record.file.without_generation();
        if let Some(known) = self.jits.in_shared_memory.borrow().get(&file) {
            return known.clone();
        }
        let is_same =
            |record: &Mmap| record.is_shared() && record.file.without_generation() == file;
        let mut sharers = Vec::new();
        for id in self.timeline().space_ids() {
            if file != FileId::Unknown && self.records(id).any(is_same) {
                sharers.extend(self.jit_code(id).filter(|code| code.has_own_logs()));
            }
        }
        let sharers: Rc<[_]> = sharers.into();
        let mut known = self.jits.in_shared_memory.borrow_mut();
        known.insert(file, sharers.clone());
        sharers
    }

    /// Whether it may have relatives from a fork before the recording. The runtimes that we know have one log for all
    /// that share memory, so their relatives do not count.
    fn may_have_unrecorded_relatives(&self, space: AddressSpaceId) -> bool {
        let eldest = self.timeline().lineage(space).last().unwrap_or(space);
        let has_relatives = |snapshot: &Rc<IndexedSnapshot>| {
            snapshot.process.has_forks || !snapshot.process.ancestors.is_empty()
        };
        self.timeline().space(eldest).since == 0
            && self.jit_snapshots(eldest).iter().any(has_relatives)
            && !self.is_known_jit(space)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn joined_lives_are_few_and_cover_all_the_workers() {
        assert_eq!(joined(vec![7..9, 1..5, 2..3, 5..6]), [1..6, 7..9]);
        let few = joined((0..100).map(|n| 10 * n..10 * n + 1).collect());
        assert_eq!(few.len(), MOST_LIVES);
        assert_eq!(few[..2], [0..681, 690..691]);
        assert_eq!(few.last(), Some(&(990..991)));
    }
}
