//! Clears what a record holds of other processes than the sampled ones.
//!
//! - The part of a stack copy that the kernel did not fill has what its ring buffer held before, which includes the
//!   records of other processes.
//! - A tracepoint may name another task, as `next_comm` does in `sched_switch`. So does the record of a context switch.

use super::attr::Events;
use super::fields::Fields;
use super::raw::{RECORD_HEADER_SIZE, RawRecord, kind};
use super::sample::Sample;
use super::task_fields::RUNNING_TASK;
use crate::base::id::Pid;
use rustc_hash::FxHashSet;
use std::ops::Range;

/// The tid of a sample that was taken while its task was exiting.
pub(crate) const NO_PID: Pid = Pid::MAX;

/// The selected tasks, by the pids that tracepoints have. Those are the first pid namespace's.
#[derive(Clone, Default)]
pub(crate) struct OwnTasks {
    /// Those that were running when a tracepoint was sampled.
    sampled: FxHashSet<u32>,
    /// The threads that the recording lists, as perf's pid namespace numbers them.
    listed: FxHashSet<Pid>,
    is_perf_in_another_namespace: bool,
    /// Whether a tracepoint may name only these. With no selection the recording may be of all, and its fields stay.
    limits_tracepoints: bool,
}

impl OwnTasks {
    pub fn of_selection() -> Self {
        Self {
            limits_tracepoints: true,
            ..Self::default()
        }
    }

    pub fn add_sample(&mut self, sample: &Sample<'_>, events: &Events) {
        if events.list[sample.event].tracepoint.is_some()
            && let Some(running) = Fields(sample.stack().raw).at(RUNNING_TASK).u32()
        {
            self.sampled.insert(running);
            self.is_perf_in_another_namespace |= sample.tid != running && sample.tid != NO_PID;
        }
    }

    pub fn add_thread(&mut self, tid: Pid) {
        self.listed.insert(tid);
    }

    fn contains(&self, pid: u32) -> bool {
        self.sampled.contains(&pid)
            || (self.listed.contains(&pid) && !self.is_perf_in_another_namespace)
    }
}

/// What it takes to clean the samples of a file.
#[derive(Clone)]
pub(crate) struct Cleaning {
    pub events: Events,
    pub own_tasks: Option<OwnTasks>,
}

/// A clean copy of a record, if it needs one. Without `own_tasks`, it may name any task.
pub(crate) fn cleaned(
    record: RawRecord<'_>,
    events: &Events,
    own_tasks: Option<&OwnTasks>,
) -> Option<Vec<u8>> {
    match record.kind() {
        kind::SAMPLE => cleaned_sample(record, events, own_tasks),
        kind::SWITCH_CPU_WIDE => cleaned_switch(record, own_tasks?),
        _ => None,
    }
}

/// The record starts with the pid and the tid of the task that ran before, or that runs next.
fn cleaned_switch(record: RawRecord<'_>, own_tasks: &OwnTasks) -> Option<Vec<u8>> {
    let tid = record.body().at(4).u32()?;
    if own_tasks.listed.contains(&tid) {
        return None;
    }
    let mut copy = record.0.to_vec();
    copy[RECORD_HEADER_SIZE..][..8].fill(0);
    Some(copy)
}

fn cleaned_sample(
    record: RawRecord<'_>,
    events: &Events,
    own_tasks: Option<&OwnTasks>,
) -> Option<Vec<u8>> {
    let sample = Sample::parse(record, events)?;
    let stack = sample.stack();
    let mut copy = None;
    if let Some(stale) = stale_bytes(record, stack.memory) {
        let copy = copy.get_or_insert_with(|| record.0.to_vec());
        copy[stale].fill(0);
    }
    if let Some(own_tasks) = own_tasks
        && own_tasks.limits_tracepoints
        && let Some(data) = place_in(record, stack.raw)
    {
        let event = &events.list[sample.event];
        // A perf that is killed writes no formats. Nothing can read the fields then, and any of them may name a task.
        if event.tracepoint.is_some() && event.named_tasks.is_none() {
            let copy = copy.get_or_insert_with(|| record.0.to_vec());
            copy[data.clone()].fill(0);
        }
        for task in event.named_tasks.iter().flatten() {
            // The pid 0 is the idle task's.
            if task
                .pid(stack.raw)
                .is_some_and(|pid| pid != 0 && !own_tasks.contains(pid))
            {
                let copy = copy.get_or_insert_with(|| record.0.to_vec());
                task.clear(&mut copy[data.clone()]);
            }
        }
    }
    copy
}

/// Where `part` is in `record`, unless it is no part of that.
fn place_in(record: RawRecord<'_>, part: &[u8]) -> Option<Range<usize>> {
    let start = part.as_ptr().addr().checked_sub(record.0.as_ptr().addr())?;
    let end = start + part.len();
    (end <= record.0.len()).then_some(start..end)
}

/// The part of a stack copy that follows the `filled` one, if there is such a part.
fn stale_bytes(record: RawRecord<'_>, filled: &[u8]) -> Option<Range<usize>> {
    let filled = place_in(record, filled)?;
    // The size of the whole copy comes right before it.
    let size = Fields(record.0).at(filled.start.checked_sub(8)?).u64()?;
    let end = filled.start.checked_add(size as usize)?;
    (filled.end < end && end <= record.0.len()).then_some(filled.end..end)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listed_thread_counts_only_where_perf_numbers_tasks_as_tracepoints_do() {
        let mut tasks = OwnTasks::default();
        tasks.sampled.insert(1);
        tasks.add_thread(2);
        assert_eq!(
            [1, 2, 3].map(|pid| tasks.contains(pid)),
            [true, true, false]
        );
        tasks.is_perf_in_another_namespace = true;
        assert_eq!(
            [1, 2, 3].map(|pid| tasks.contains(pid)),
            [true, false, false]
        );
    }
}
