//! The relatives with which a JIT shares its log or its memory.
//!
//! A worker is a forked child with no log of its own. It may list its code in its parent's, through a descriptor that
//! it has inherited, and that code is then not in the parent's memory unless the memory is shared too.

use crate::base::mapping::is_shared_memory;
use crate::perfdata::record::FileId;
use crate::perfdata::recording::timeline::AddressSpaceId;
use crate::resolve::Resolver;
use crate::resolve::indexed::IndexedSnapshot;
use crate::runtimes::JitCode;
use std::ops::Range;
use std::rc::Rc;

/// The shortest time that holds both.
fn hull(one: Option<Range<u64>>, other: Range<u64>) -> Range<u64> {
    match one {
        Some(one) => one.start.min(other.start)..one.end.max(other.end),
        None => other,
    }
}

impl Resolver<'_> {
    /// The times in which an address space, which has these `snapshots`, may have had workers.
    pub(super) fn lives_of_workers(
        &self,
        parent: AddressSpaceId,
        snapshots: &[Rc<IndexedSnapshot>],
    ) -> Vec<Range<u64>> {
        let timeline = self.timeline();
        let mut ended = self.jits.ended_workers.borrow().get(&parent).cloned();
        let mut running = None;
        let mut children = timeline.space(parent).children.clone();
        children.extend(self.descendants_from_before(snapshots));
        while let Some(child) = children.pop() {
            if !self.is_worker(child) {
                continue;
            }
            let life = timeline.space(child).since..timeline.end_of(child);
            if life.end == u64::MAX {
                running = Some(hull(running, life));
            } else {
                ended = Some(hull(ended, life));
            }
            children.extend(&timeline.space(child).children);
        }
        if let Some(ended) = &ended {
            let mut known = self.jits.ended_workers.borrow_mut();
            known.insert(parent, ended.clone());
        }
        ended.into_iter().chain(running).collect()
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

    /// A child that is forked only to run another program is none.
    fn is_worker(&self, child: AddressSpaceId) -> bool {
        let timeline = self.timeline();
        let has_run_another_program =
            timeline.space(child).exited.is_none() && timeline.end_of(child) != u64::MAX;
        if !timeline.has_space(child)
            || (has_run_another_program && self.first_runs(child).is_empty())
        {
            return false;
        }
        let logs = self.own_logs(child, &self.jit_snapshots(child));
        logs.iter().all(|log| log.bytes.len() == 0)
    }

    /// The code of each process that has logs, and has mapped the shared memory `file`.
    pub(super) fn code_of_sharers(&self, file: FileId) -> Rc<[Rc<JitCode>]> {
        let file = file.without_generation();
        if let Some(known) = self.jits.in_shared_memory.borrow().get(&file) {
            return known.clone();
        }
        let mut sharers = Vec::new();
        for id in self.timeline().space_ids() {
            let has_it = self.records(id).any(|record| {
                record.file.without_generation() == file && is_shared_memory(&record.name)
            });
            if has_it && file != FileId::Unknown {
                sharers.extend(self.jit_code(id).filter(|code| code.has_own_logs()));
            }
        }
        let sharers: Rc<[_]> = sharers.into();
        let mut known = self.jits.in_shared_memory.borrow_mut();
        known.insert(file, sharers.clone());
        sharers
    }
}
