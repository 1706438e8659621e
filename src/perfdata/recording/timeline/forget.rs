//! Takes the processes that have ended off the timeline, so that a stream's memory follows only those that run.

use super::{AddressSpaceId, Timeline};
use crate::base::id::Pid;
use rustc_hash::FxHashSet;

impl Timeline {
    /// Forgets each process that ended before `time`, unless another has code from it. Returns their pids.
    pub fn forget_ended(&mut self, time: u64) -> FxHashSet<Pid> {
        let ended = self.unneeded_pids(time);
        self.forget_thread_names(time);
        if ended.is_empty() {
            return ended;
        }
        let mut spaces = FxHashSet::default();
        for pid in &ended {
            spaces.extend(self.by_pid.remove(pid).unwrap_or_default());
        }
        self.maps.retain(|mapped| !spaces.contains(&mapped.space));
        self.spaces.retain(|space| {
            space.children.retain(|child| !spaces.contains(child));
            // The kernel's address space has the pid 0, as does a process outside perf's pid namespace.
            space.since == 0 || !ended.contains(&space.pid)
        });
        ended
    }

    /// A pid's address spaces go together, since each one's end is the start of the next.
    fn unneeded_pids(&self, time: u64) -> FxHashSet<Pid> {
        let mut ended = FxHashSet::default();
        let mut needed = Vec::new();
        for (&pid, spaces) in &self.by_pid {
            if self.has_ended_for_sure(spaces, time) {
                ended.insert(pid);
            } else {
                needed.push(pid);
            }
        }
        while let Some(pid) = needed.pop() {
            for &id in self.spaces_of(pid) {
                let space = self.space(id);
                for source in [space.creator, space.leader].into_iter().flatten() {
                    let source_pid = self.space(source).pid;
                    if ended.remove(&source_pid) {
                        needed.push(source_pid);
                    }
                }
            }
        }
        ended
    }

    /// Threads can outlive the main one. They are counted only in a process whose every record has come.
    fn has_ended_for_sure(&self, spaces: &[AddressSpaceId], time: u64) -> bool {
        let (Some(&first), Some(&last)) = (spaces.first(), spaces.last()) else {
            return false;
        };
        let last = self.space(last);
        self.space(first).since != 0
            && !self.may_have_lost_records_after(last.since)
            && last.other_threads == 0
            && last.exited.is_some()
            && last.last_exit < time
            // A gVisor stub shows that the recording has its sandbox's guests.
            && !spaces.iter().any(|&id| self.space(id).has_pool)
    }

    fn forget_thread_names(&mut self, time: u64) {
        for (exit, tid) in self.thread_exits.extract_if(.., |(exit, _)| *exit < time) {
            let Some(names) = self.comms.get_mut(&tid) else {
                continue;
            };
            names.retain(|(since, _)| *since > exit);
            if names.is_empty() {
                self.comms.remove(&tid);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::mapping;
    use super::*;
    use crate::base::addr::ProcessAddr;
    use crate::perfdata::record::Change;
    use crate::perfdata::recording::timeline::Origin;

    fn fork(parent: Pid, pid: Pid, tid: Pid) -> Change {
        Change::Fork {
            pid,
            tid,
            parent,
            parent_tid: parent,
        }
    }

    fn exit(pid: Pid, tid: Pid) -> Change {
        Change::Exit { pid, tid }
    }

    /// The process 1 is from before the recording. It forks 2, which maps a library, and then the `changes` follow.
    fn timeline_after(changes: Vec<Change>) -> Timeline {
        let start = [
            mapping(1, 0x1000, "shell"),
            fork(1, 2, 2),
            mapping(2, 0x2000, "library"),
        ];
        let all = (1..).zip(start.into_iter().chain(changes));
        let mut timeline = Timeline::default();
        timeline.extend(
            all.map(|(time, change)| (time, Origin::default(), change))
                .collect(),
            true,
        );
        timeline
    }

    #[test]
    fn a_process_is_forgotten_once_no_sample_can_lead_to_it() {
        let cases: [(_, _, &[Pid]); 9] = [
            (vec![], 100, &[]),
            (vec![exit(2, 2)], 100, &[2]),
            (vec![exit(2, 2)], 4, &[]),
            (vec![exit(2, 2), exit(1, 1)], 100, &[2]),
            (vec![fork(2, 3, 3), exit(2, 2)], 100, &[]),
            (vec![fork(2, 3, 3), exit(2, 2), exit(3, 3)], 100, &[2, 3]),
            (vec![fork(2, 2, 9), exit(2, 2)], 100, &[]),
            (vec![fork(2, 2, 9), exit(2, 2), exit(2, 9)], 100, &[2]),
            (vec![Change::Lost(1), exit(2, 2)], 100, &[]),
        ];
        for (index, (changes, time, expected)) in cases.into_iter().enumerate() {
            let forgotten = timeline_after(changes).forget_ended(time);
            assert_eq!(forgotten, expected.iter().copied().collect(), "{index}");
        }
    }

    #[test]
    fn the_others_keep_their_mappings() {
        let mut timeline =
            timeline_after(vec![fork(1, 3, 3), mapping(3, 0x2000, "own"), exit(2, 2)]);
        timeline.forget_ended(100);
        assert_eq!(timeline.mappings().count(), 2);
        assert_eq!(timeline.space_ids().count(), 2);
        let space = timeline.space_at(3, 100).0.unwrap();
        for (addr, name) in [(0x1000, "shell"), (0x2000, "own")] {
            let id = timeline
                .lookup(space, ProcessAddr(addr), 100)
                .owner
                .unwrap();
            assert_eq!(timeline.map(id).record.name.to_string(), name);
        }
    }
}
