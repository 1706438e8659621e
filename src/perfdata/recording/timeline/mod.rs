//! The address spaces of a recording, at every moment of it.
//!
//! Only the few records that change an address space are put in time order. Samples can then be
//! looked up in any order, so they never have to be held or sorted.

mod build;
mod forget;
mod losses;
mod numbered;

use crate::base::addr::{FileOffset, ProcessAddr, Span};
use crate::base::id::Pid;
use crate::base::lifetime::{Lifetime, Lifetimes};
use crate::base::mapping::JIT;
use crate::base::text::Name;
use crate::perfdata::record::Mmap;
use crate::perfdata::{CpuMode, RawRecord};
use losses::Losses;
use numbered::Numbered;
use rustc_hash::{FxHashMap, FxHashSet};
use std::iter;
use std::ops::Range;

/// This is deeper than any real chain of forks without an exec, and keeps a forged one cheap.
const MAX_LINEAGE: usize = 256;

/// The number of a mapping on the timeline, or else a JIT's function, which has no record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Default)]
pub(crate) struct MapId(pub u32);

impl MapId {
    pub const FIRST_JIT: Self = Self(1 << 31);

    pub fn is_jit(self) -> bool {
        self >= Self::FIRST_JIT
    }
}

/// The number of an address space on the timeline. The default is the kernel's, which comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Default)]
pub(crate) struct AddressSpaceId(pub u32);

/// Where a record is in a recording.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Origin {
    pub part: usize,
    pub position: u64,
    /// 0 for a record that is not there, and belongs before the one at `position`.
    pub size: usize,
}

impl Origin {
    #[inline]
    pub(super) fn of(record: RawRecord<'_>, part: usize, position: u64) -> Self {
        Self {
            part,
            position,
            size: record.0.len(),
        }
    }

    #[inline]
    pub(super) fn just_before(self) -> Self {
        Self { size: 0, ..self }
    }
}

/// A mapping on the timeline.
pub(crate) struct TimedMapping {
    pub record: Mmap,
    /// 0 for a mapping that was there before the recording began.
    pub time: u64,
    pub origin: Origin,
    pub space: AddressSpaceId,
}

/// One address space: a process from its fork or exec to its next exec.
#[derive(Default)]
pub(crate) struct AddressSpace {
    pub pid: Pid,
    pub since: u64,
    /// When its main thread exited.
    pub exited: Option<u64>,
    /// When any of its threads last did, and how many besides the main one have begun and not exited.
    last_exit: u64,
    other_threads: i64,
    /// The address space that it started as a copy of.
    pub parent: Option<AddressSpaceId>,
    /// The address space that made it, by fork or by exec.
    pub creator: Option<AddressSpaceId>,
    pub children: Vec<AddressSpaceId>,
    /// The address space whose later mappings it gets too, as systrap's workers do.
    pub leader: Option<AddressSpaceId>,
    /// Its own code mappings, oldest first.
    pub maps: Vec<MapId>,
    /// Whether it maps code from gVisor's memory.
    pub has_pool: bool,
    lifetimes: Lifetimes<MapId>,
}

/// The mapping at an address at a time, with the addresses and times around that have the same answer.
pub(crate) type Hit = Lifetime<MapId>;

/// A sample without a timestamp comes after everything.
pub(crate) const LATEST: u64 = u64::MAX - 1;

pub(crate) struct Timeline {
    maps: Numbered<TimedMapping>,
    spaces: Numbered<AddressSpace>,
    pub losses: Losses,
    /// What stands for the record of a JIT's function.
    jit: TimedMapping,
    /// What stands for an address space that has been forgotten.
    forgotten: AddressSpace,
    /// The address spaces of each process, oldest first.
    by_pid: FxHashMap<Pid, Vec<AddressSpaceId>>,
    /// The names of each thread, each from its time on.
    comms: FxHashMap<Pid, Vec<(u64, Name)>>,
    /// When each thread exited whose names have not been forgotten.
    thread_exits: Vec<(u64, Pid)>,
}

impl Default for Timeline {
    fn default() -> Self {
        let name = Name::new(JIT);
        let jit = TimedMapping {
            record: Mmap::new(0, CpuMode::User, Span::default(), FileOffset(0), name, &[]),
            time: 0,
            origin: Origin::default(),
            space: Self::KERNEL,
        };
        let kernel = AddressSpace::default();
        let mut spaces = Numbered::default();
        spaces.push(kernel);
        Self {
            maps: Numbered::default(),
            spaces,
            forgotten: AddressSpace::default(),
            thread_exits: Vec::new(),
            losses: Losses::default(),
            jit,
            by_pid: FxHashMap::default(),
            comms: FxHashMap::default(),
        }
    }
}

impl TimedMapping {
    /// Whether the recording has no record for it, and we know of it from elsewhere.
    pub fn is_restored(&self) -> bool {
        self.origin.size == 0
    }

    /// Whether it is a kernel module, and not the kernel itself or one symbol.
    pub fn is_module(&self) -> bool {
        let name = &self.record.name;
        self.space == Timeline::KERNEL
            && (name.starts_with(b"/") || name.starts_with(b"["))
            && !name.starts_with(b"[kernel.")
            && !name.base().starts_with(b"vmlinux")
    }
}

impl Timeline {
    /// The kernel, its modules and its BPF programs.
    pub const KERNEL: AddressSpaceId = AddressSpaceId(0);
    /// How the name of a mapping starts that stands for one kernel symbol.
    pub const SYMBOL: &[u8] = b"symbol:";

    /// The address space that code in this mode is in, for a process whose own is `space`.
    #[inline]
    pub fn space_for_mode(mode: CpuMode, space: Option<AddressSpaceId>) -> Option<AddressSpaceId> {
        match mode {
            CpuMode::User => space,
            CpuMode::Kernel => Some(Self::KERNEL),
            CpuMode::Other => None,
        }
    }

    pub fn map(&self, id: MapId) -> &TimedMapping {
        self.maps.get(id.0).unwrap_or(&self.jit)
    }

    /// The ID that the next mapping will get.
    pub fn next_map_id(&self) -> MapId {
        MapId(self.maps.next_number())
    }

    pub fn mappings(&self) -> impl Iterator<Item = &TimedMapping> {
        self.maps.since(0).map(|(_, mapped)| mapped)
    }

    /// The mappings from `first` on, in the order in which they were added.
    pub fn mappings_since(&self, first: MapId) -> impl Iterator<Item = (MapId, &TimedMapping)> {
        self.maps
            .since(first.0)
            .map(|(id, mapped)| (MapId(id), mapped))
    }

    pub fn has_map(&self, id: MapId) -> bool {
        self.maps.get(id.0).is_some()
    }

    pub fn space(&self, id: AddressSpaceId) -> &AddressSpace {
        self.spaces.get(id.0).unwrap_or(&self.forgotten)
    }

    pub fn space_mut(&mut self, id: AddressSpaceId) -> &mut AddressSpace {
        self.spaces.get_mut(id.0).unwrap_or(&mut self.forgotten)
    }

    pub fn has_space(&self, id: AddressSpaceId) -> bool {
        self.spaces.get(id.0).is_some()
    }

    pub fn spaces(&self) -> impl Iterator<Item = &AddressSpace> {
        self.spaces.since(0).map(|(_, space)| space)
    }

    /// All the address spaces but the kernel's.
    pub fn space_ids(&self) -> impl Iterator<Item = AddressSpaceId> {
        self.space_ids_after(Self::KERNEL)
    }

    /// Those that were added after `last`.
    pub fn space_ids_after(&self, last: AddressSpaceId) -> impl Iterator<Item = AddressSpaceId> {
        self.spaces
            .since(last.0 + 1)
            .map(|(id, _)| AddressSpaceId(id))
    }

    /// `id`, then the address space that it is a copy of, and so on.
    pub fn lineage(&self, id: AddressSpaceId) -> impl Iterator<Item = AddressSpaceId> {
        iter::successors(Some(id), |&id| self.space(id).parent).take(MAX_LINEAGE)
    }

    /// The address spaces whose mappings the samples in these can lead to.
    pub fn behind(&self, spaces: &FxHashSet<AddressSpaceId>) -> FxHashSet<AddressSpaceId> {
        let mut behind = FxHashSet::default();
        for &space in spaces {
            behind.extend(self.lineage(space));
            if let Some(leader) = self.space(space).leader {
                behind.extend(self.lineage(leader));
            }
        }
        behind
    }

    pub fn may_have_lost_records_after(&self, time: u64) -> bool {
        self.losses.may_follow(time)
    }

    /// When the process exited or ran another program, or the end of time.
    pub fn end_of(&self, id: AddressSpaceId) -> u64 {
        let space = self.space(id);
        let (_, life) = self.space_at(space.pid, space.since);
        space.exited.unwrap_or(u64::MAX).min(life.end)
    }

    fn spaces_of(&self, pid: Pid) -> &[AddressSpaceId] {
        self.by_pid.get(&pid).map_or(&[], Vec::as_slice)
    }

    /// The address space of `pid` at `time`, and for how long it is that one.
    pub fn space_at(&self, pid: Pid, time: u64) -> (Option<AddressSpaceId>, Range<u64>) {
        let (found, during) = entry_at(self.spaces_of(pid), time, |&id| self.space(id).since);
        (found.copied(), during)
    }

    /// Every address space that `pid` had between two times.
    pub fn spaces_during(&self, pid: Pid, first: u64, last: u64) -> &[AddressSpaceId] {
        let spaces = self.spaces_of(pid);
        let begun_by_first = spaces.partition_point(|&id| self.space(id).since <= first);
        let begun_by_last = spaces.partition_point(|&id| self.space(id).since <= last);
        &spaces[begun_by_first.saturating_sub(1)..begun_by_last]
    }

    /// The name of a thread at `time`, and for how long it has it.
    pub fn comm(&self, tid: Pid, time: u64) -> (Option<&Name>, Range<u64>) {
        let names = self.comms.get(&tid).map_or(&[][..], Vec::as_slice);
        let (found, during) = entry_at(names, time, |(since, _)| *since);
        (found.map(|(_, name)| name), during)
    }

    /// The code mapping at `addr` at `time`: the address space's own, an inherited one, or its leader's.
    pub fn lookup(&self, space: AddressSpaceId, addr: ProcessAddr, time: u64) -> Hit {
        let mut hit = self.lookup_inherited(space, addr, time);
        if let Some(leader) = self.space(space).leader {
            // The two share their memory, so the newer mapping counts.
            let shared = self.lookup_inherited(leader, addr, time);
            if self.time_made(&shared) > self.time_made(&hit) {
                hit.owner = shared.owner;
            }
            hit.narrow(&shared);
        }
        hit
    }

    fn time_made(&self, hit: &Hit) -> Option<u64> {
        Some(self.map(hit.owner?).time)
    }

    /// The latest mapping that a process or its ancestors had at `addr` before it got this address space.
    pub fn mapping_before_exec(&self, space: AddressSpaceId, addr: ProcessAddr) -> Option<Hit> {
        let mut space = self.space(space);
        let mut around = Span::sized(ProcessAddr(0), u64::MAX);
        for _ in 0..MAX_LINEAGE {
            let creator = self.space(space.creator?);
            let mut hit = creator.lifetimes.at(addr, space.since);
            around = around.intersect(hit.span)?;
            if hit.owner.is_some() {
                hit.span = around;
                return Some(hit);
            }
            space = creator;
        }
        None
    }

    /// Where an address space has no mapping of its own, it has what its parent had at the fork.
    fn lookup_inherited(&self, space: AddressSpaceId, addr: ProcessAddr, time: u64) -> Hit {
        let mut child = self.space(space);
        let mut hit = child.lifetimes.at(addr, time);
        for parent in self.lineage(space).skip(1) {
            if hit.owner.is_some() {
                break;
            }
            let parent = self.space(parent);
            let inherited = parent.lifetimes.at(addr, child.since);
            hit.owner = inherited.owner;
            hit.span = hit.span.intersect(inherited.span).unwrap_or_default();
            child = parent;
        }
        hit
    }
}

/// The last entry from at or before `time`, and the times for which that is so.
pub(crate) fn entry_at<T>(
    entries: &[T],
    time: u64,
    since: impl Fn(&T) -> u64,
) -> (Option<&T>, Range<u64>) {
    let next = entries.partition_point(|entry| since(entry) <= time);
    let found = next.checked_sub(1).map(|index| &entries[index]);
    let start = found.map_or(0, &since);
    let end = entries.get(next).map_or(u64::MAX, &since);
    (found, start..end)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::perfdata::record::Change;

    pub(super) fn mapping(pid: Pid, start: u64, name: &str) -> Change {
        let span = Span::sized(ProcessAddr(start), 0x1000);
        let name = Name::new(name);
        Change::Mmap(Mmap::new(
            pid,
            CpuMode::User,
            span,
            FileOffset(0),
            name,
            &[],
        ))
    }

    #[test]
    fn a_child_has_what_its_parent_had_at_the_fork_until_it_runs_another_program() {
        let fork = Change::Fork {
            pid: 2,
            tid: 2,
            parent: 1,
            parent_tid: 1,
        };
        let exec = Change::Comm {
            pid: 2,
            tid: 2,
            name: Name::new("next"),
            exec: true,
        };
        let changes = [
            (40, exec),
            (30, mapping(1, 0x1000, "later")),
            (20, fork),
            (10, mapping(1, 0x1000, "first")),
        ];
        let changes = changes.map(|(time, change)| (time, Origin::default(), change));
        let mut timeline = Timeline::default();
        timeline.extend(changes.into(), true);
        for (pid, time, expected) in [
            (1, 5, None),
            (1, 25, Some("first")),
            (1, 35, Some("later")),
            (2, 35, Some("first")),
            (2, 45, None),
        ] {
            let space = timeline.space_at(pid, time).0.unwrap();
            let hit = timeline.lookup(space, ProcessAddr(0x1800), time);
            let name = hit.owner.map(|id| &*timeline.map(id).record.name);
            assert_eq!(name, expected.map(str::as_bytes), "{pid} at {time}");
        }
    }
}
