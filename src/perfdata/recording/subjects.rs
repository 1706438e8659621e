//! Which records are about what was asked for.
//!
//! Whoever samples a cgroup hears of every process on the machine: perf lists them all at the start, and
//! goes on to record their forks, comms and mappings. Those belong to other tenants, and so may the BPF programs
//! that perf lists.

use super::session::Session;
use super::timeline::{AddressSpace, AddressSpaceId, LATEST, Timeline};
use super::usage::Usage;
use crate::base::addr::{ProcessAddr, Span};
use crate::base::id::Pid;
use crate::perfdata::cleaning::OwnTasks;
use crate::perfdata::record::Change;
use crate::perfdata::sample::Sample;
use crate::perfdata::{CpuMode, RawRecord, kind};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeSet;

/// The ID of a sample's cgroup is among this many words at its end.
const CGROUP_SEARCH_WORDS: usize = 4;

/// What a record tells about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Topic {
    /// The kernel or the recording itself, or it is a sample.
    General,
    /// The comm or the memory that a process had at a time.
    Program(Pid, u64),
    /// Only that a pid began or ended.
    Life(Pid),
    /// That a process was scheduled.
    Switch(Pid, u64),
    Cgroup(u64),
    /// Kernel code that came to be at run time, such as a BPF program.
    KernelCode(Span<ProcessAddr>),
}

impl Topic {
    pub fn of(record: RawRecord<'_>, session: &Session) -> Self {
        let events = &session.facts.events;
        let pid = record.body().u32().unwrap_or(0);
        match record.kind() {
            kind::MMAP | kind::MMAP2 if CpuMode::of(record.misc()) != CpuMode::User => {
                Self::General
            }
            kind::MMAP | kind::MMAP2 | kind::COMM | kind::NAMESPACES => {
                Self::Program(pid, events.time_of(record))
            }
            kind::FORK | kind::EXIT => Self::Life(pid),
            kind::SWITCH | kind::SWITCH_CPU_WIDE => match events.pid_of(record) {
                Some(pid) => Self::Switch(pid, events.time_of(record)),
                None => Self::General,
            },
            kind::CGROUP => Self::Cgroup(record.body().u64().unwrap_or(0)),
            // Only perf can tell which code a hardware trace has been through.
            kind::KSYMBOL if !session.facts.has_trace => match Change::parse(record) {
                Some(Change::KernelSymbol { span, .. }) => Self::KernelCode(span),
                _ => Self::General,
            },
            _ => Self::General,
        }
    }
}

/// The processes that a recording is about: those that were selected, and those that its samples need.
#[derive(Default)]
pub(crate) struct Subjects {
    /// The processes that were selected when the recording began.
    selected: FxHashSet<Pid>,
    /// Whether they were selected as the members of cgroups.
    is_by_cgroup: bool,
    /// Their address spaces and those of their descendants, up to `last_seen`.
    family: FxHashSet<AddressSpaceId>,
    last_seen: AddressSpaceId,
    /// Until when each address space matters. A parent matters until the fork that a sampled child inherits from.
    needed_until: FxHashMap<AddressSpaceId, u64>,
    /// The processes that have samples, or an address space that matters.
    pids: FxHashSet<Pid>,
    /// The cgroups that have a CGROUP record, and those of them that have samples.
    listed_cgroups: FxHashSet<u64>,
    sampled_cgroups: FxHashSet<u64>,
    /// The kernel's addresses that samples or their callers have.
    in_kernel: BTreeSet<ProcessAddr>,
    /// The tasks that a record may name. `None` if no event names a task.
    pub own_tasks: Option<OwnTasks>,
}

impl Subjects {
    /// For processes that are sampled together with all that they start.
    pub fn new(selected: impl IntoIterator<Item = Pid>) -> Self {
        Self {
            selected: selected.into_iter().collect(),
            own_tasks: Some(OwnTasks::of_selection()),
            ..Self::default()
        }
    }

    /// For the members of cgroups. A program that one starts may be in another cgroup, as an engine's containers are,
    /// and the kernel writes no record of that. So it joins the family only with its first sample.
    pub fn of_cgroups(members: impl IntoIterator<Item = Pid>) -> Self {
        Self {
            is_by_cgroup: true,
            ..Self::new(members)
        }
    }

    /// For a recording whose selection is not known.
    pub fn of_samples() -> Self {
        Self {
            own_tasks: Some(OwnTasks::default()),
            ..Self::default()
        }
    }

    /// Takes in what has been added to the session, whose latest samples have this `usage`.
    pub fn update(&mut self, session: &Session, usage: &Usage) {
        if !session.facts.events.name_tasks() {
            self.own_tasks = None;
        }
        let timeline = &session.timeline;
        for id in timeline.space_ids_after(self.last_seen) {
            if self.belongs_to_family(timeline.space(id)) {
                self.add_to_family(timeline, id);
            }
            self.last_seen = id;
        }
        for &id in &usage.spaces {
            if self.is_by_cgroup {
                self.add_to_family(timeline, id);
            }
            self.need(timeline, id);
            if let Some(leader) = timeline.space(id).leader {
                self.need(timeline, leader);
            }
        }
        for (key, _) in session.sample_counts.roughly() {
            self.pids.insert(key.pid);
        }
        self.listed_cgroups.extend(&session.facts.cgroups);
        self.in_kernel
            .extend(usage.in_kernel.iter().map(|(_, addr)| addr));
    }

    /// Drops the processes that have left the timeline, whose `pids` may now go to other tenants.
    pub fn forget_ended(&mut self, timeline: &Timeline, pids: &FxHashSet<Pid>) {
        self.family.retain(|&id| timeline.has_space(id));
        self.needed_until.retain(|&id, _| timeline.has_space(id));
        self.pids.retain(|pid| !pids.contains(pid));
    }

    /// Whether a process was selected or descends from one that was. One that only reuses a selected pid is neither.
    fn belongs_to_family(&self, space: &AddressSpace) -> bool {
        if space.since == 0 && self.selected.contains(&space.pid) {
            return true;
        }
        let from = if self.is_by_cgroup {
            space.parent
        } else {
            space.creator
        };
        from.is_some_and(|from| self.family.contains(&from))
    }

    /// Adds an address space with all its forks. perf copies a parent's mappings when it meets the record of a fork, so
    /// in a stream that record cannot wait for the child's first sample.
    fn add_to_family(&mut self, timeline: &Timeline, id: AddressSpaceId) {
        let mut new = vec![id];
        while let Some(id) = new.pop() {
            if timeline.has_space(id) && self.family.insert(id) {
                self.need(timeline, id);
                new.extend(&timeline.space(id).children);
            }
        }
    }

    /// Notes that an address space matters for all its life, and each of its ancestors until the fork.
    fn need(&mut self, timeline: &Timeline, id: AddressSpaceId) {
        let mut until = u64::MAX;
        for space in timeline.lineage(id) {
            let known = self.needed_until.entry(space).or_default();
            *known = until.max(*known);
            self.pids.insert(timeline.space(space).pid);
            until = timeline.space(space).since;
        }
    }

    /// Takes in a record that [`Self::update`] has covered. Only `perf record --all-cgroups` and tracepoints need this.
    pub fn add_record(&mut self, record: RawRecord<'_>, session: &Session) {
        let events = &session.facts.events;
        let own_tasks = self.own_tasks.as_mut();
        if own_tasks.is_none() && self.listed_cgroups.is_empty() {
            return;
        }
        if let Some(sample) = Sample::parse(record, events) {
            if let Some(own_tasks) = own_tasks {
                own_tasks.add_sample(&sample, events);
            }
            self.add_cgroup_of(&sample);
        } else if let Some(own_tasks) = own_tasks
            && let Some(Change::Comm { pid, tid, .. } | Change::Fork { pid, tid, .. }) =
                Change::parse(record)
            && self.pids.contains(&pid)
        {
            own_tasks.add_thread(tid);
        }
    }

    /// Notes the cgroup of a sample, which is one of its last fields.
    fn add_cgroup_of(&mut self, sample: &Sample<'_>) {
        for id in sample.rest().words().rev().take(CGROUP_SEARCH_WORDS) {
            if self.listed_cgroups.contains(&id) {
                self.sampled_cgroups.insert(id);
            }
        }
    }

    /// Whether a record with this topic is about the subjects.
    pub fn include(&self, topic: Topic, timeline: &Timeline) -> bool {
        match topic {
            Topic::General => true,
            Topic::Life(pid) => self.pids.contains(&pid),
            Topic::Cgroup(id) => self.sampled_cgroups.contains(&id),
            Topic::KernelCode(span) => {
                let next = self.in_kernel.range(span.start..).next();
                next.is_some_and(|&addr| span.contains(addr))
            }
            Topic::Program(pid, time) | Topic::Switch(pid, time) => {
                self.matters_at(pid, time, timeline)
            }
        }
    }

    fn matters_at(&self, pid: Pid, time: u64, timeline: &Timeline) -> bool {
        let (Some(space), _) = timeline.space_at(pid, time.min(LATEST)) else {
            // A kernel thread has a comm, and no address space.
            return self.pids.contains(&pid);
        };
        let needed_until = self.needed_until.get(&space);
        needed_until.is_some_and(|&until| time <= until)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::text::Name;
    use crate::perfdata::record::Change;
    use crate::perfdata::recording::timeline::Origin;

    fn exec(pid: Pid) -> Change {
        Change::Comm {
            pid,
            tid: pid,
            name: Name::new("app"),
            exec: true,
        }
    }

    fn fork(parent: Pid, pid: Pid) -> Change {
        Change::Fork {
            pid,
            tid: pid,
            parent,
            parent_tid: parent,
        }
    }

    #[test]
    fn the_selected_their_descendants_and_what_samples_inherit_are_included_and_nothing_else() {
        let mut session = Session::default();
        let changes = [
            (0, exec(1)),
            (0, exec(2)),
            (0, exec(3)),
            (10, fork(1, 11)),
            (20, fork(2, 12)),
            (30, fork(3, 13)),
            // An outsider gets the pid of a process that was selected.
            (40, fork(3, 1)),
        ];
        session.timeline.extend(
            changes
                .map(|(time, change)| (time, Origin::default(), change))
                .into(),
            true,
        );
        let mut subjects = Subjects::new([1]);
        let mut usage = Usage::default();
        usage.spaces.extend(session.timeline.space_at(12, 25).0);
        subjects.update(&session, &usage);
        for (pid, time, is_included) in [
            (1, 5, true),
            (11, 15, true),
            (12, 25, true),
            (2, 15, true),
            (2, 25, false),
            (3, 0, false),
            (13, 35, false),
            (1, 45, false),
        ] {
            assert_eq!(
                subjects.include(Topic::Program(pid, time), &session.timeline),
                is_included,
                "{pid} at {time}"
            );
        }
    }

    #[test]
    fn in_a_cgroup_a_fork_is_included_at_once_and_a_new_program_with_its_first_sample() {
        let mut session = Session::default();
        let changes = [
            (0, exec(1)),
            (10, fork(1, 2)),
            (20, exec(2)),
            (30, fork(2, 3)),
        ];
        let changes = changes.map(|(time, change)| (time, Origin::default(), change));
        session.timeline.extend(changes.into(), true);
        let timeline = &session.timeline;
        let included = |subjects: &Subjects| {
            [(2, 15), (2, 25), (3, 35)]
                .map(|(pid, time)| subjects.include(Topic::Program(pid, time), timeline))
        };
        let mut subjects = Subjects::of_cgroups([1]);
        let mut usage = Usage::default();
        subjects.update(&session, &usage);
        assert_eq!(included(&subjects), [true, false, false]);
        usage.spaces.extend(timeline.space_at(2, 25).0);
        subjects.update(&session, &usage);
        assert_eq!(included(&subjects), [true; 3]);
    }
}
