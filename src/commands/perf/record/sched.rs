//! Limits a recording of `perf sched record` to the selected tasks.
//!
//! The kernel reports a switch in the task that leaves the CPU, and a wake-up in the task that does the waking. So
//! perf's `-G` and `-p` miss the very events that start a task's turn, and `perf sched` then shows no delays, and
//! counts sleep as run time. For that reason perf records the whole machine, and we then take the others out:
//!
//! | The task that was running | The event names a selected task | The sample |
//! |---|---|---|
//! | Is selected | Either way | Stays |
//! | Is another | Yes | Becomes one of that selected task, with no callers |
//! | Is another | No | Goes |
//!
//! In the samples that stay, every other task has the pid 0, which `perf sched` knows as the idle task.

use crate::base::error::{Context, Error, Result};
use crate::base::id::Pid;
use crate::commands::targets;
use crate::inject::write::inherit;
use crate::perfdata::attr::Event;
use crate::perfdata::attr::field::{CALLCHAIN, IDENTIFIER, IP, RAW, READ};
use crate::perfdata::cleaning::NO_PID;
use crate::perfdata::command_line::arguments::Arguments;
use crate::perfdata::command_line::options::OUTPUT;
use crate::perfdata::features::TRACING_DATA;
use crate::perfdata::recording::timeline::{LATEST, Origin};
use crate::perfdata::recording::{MAIN_PART, Recording, Session, Subjects, Topic, Usage};
use crate::perfdata::rewrite::{Changes, DataFile, Edits};
use crate::perfdata::sample::Sample;
use crate::perfdata::task_fields::{RUNNING_TASK, TaskFields};
use crate::perfdata::{Fields, RawRecord, kind, pair};
use crate::proc::Process;
use crate::proc::cgroup;
use crate::proc::select::Selector;
use crate::sys::atomic::{AtomicFile, cannot_write};
use perf_event_open_sys::bindings as abi;
use rustc_hash::{FxHashMap, FxHashSet};
use std::io;
use std::ops::{Range, RangeInclusive};
use std::path::{Path, PathBuf};

/// What is selected.
pub(super) enum SchedSelection {
    Cgroups {
        directories: Vec<PathBuf>,
        /// The IDs of those and of the cgroups below them, as far as they have been seen.
        ids: FxHashSet<u64>,
    },
    /// These processes and their descendants.
    Processes(FxHashSet<Pid>),
}

impl SchedSelection {
    /// Adds to `arguments` what perf must record, so that the selected samples can be told from the others.
    pub fn new(
        selector: &Selector,
        processes: &[Process],
        arguments: &mut Arguments,
    ) -> Result<Self> {
        if arguments.recording_path(OUTPUT, rustix::stdio::stdout()) == Path::new("-") {
            let error = Error::usage(
                "with a selector, `sched record` cannot write to a pipe, since other processes are taken out at its end",
            );
            return Err(error.help("give -o a file"));
        }
        let Some(cgroups) = targets::cgroups(selector, processes) else {
            let pids = processes.iter().map(|process| process.id.pid);
            return Ok(Self::Processes(pids.collect()));
        };
        arguments.add(["--all-cgroups".into()]);
        let directories: Vec<_> = cgroups.into_iter().map(|cgroup| cgroup.path).collect();
        let ids = cgroup::ids_below(&directories).collect();
        Ok(Self::Cgroups { directories, ids })
    }

    /// Takes all other tasks out of the recording at `path`.
    pub fn limit(&mut self, path: &Path) -> Result<()> {
        if let Self::Cgroups { directories, ids } = self {
            ids.extend(cgroup::ids_below(directories));
        }
        let (recording, session) = Recording::open(path)?;
        let mut filter = SampleFilter::new(self, &recording, &session)?;
        recording.for_each_record(|record, _| filter.learn(record))?;

        let mut edits = vec![Edits::new(); recording.parts.len()];
        recording.for_each_record(|record, origin| {
            if let Some(replacement) = filter.replacement(record) {
                let (_, part) = &recording.parts[origin.part];
                add_edit(&mut edits[origin.part], part, origin, replacement);
            }
        })?;
        for ((name, part), edits) in recording.parts.iter().zip(&edits) {
            let mut file = path.to_owned();
            if recording.directory.is_some() {
                file.push(name.as_deref().unwrap_or(MAIN_PART.as_ref()));
            }
            replace(&file, part, edits).context(|| cannot_write(&file))?;
        }

        // The next file of `--switch-output` does not show the forks that were in this one.
        let sampled_pids = filter.sampled_pids;
        if let Self::Processes(pids) = self {
            pids.extend(sampled_pids);
        }
        Ok(())
    }
}

/// Most records go, so neighbouring edits are joined to save memory. Compressed records must be edited one by one.
fn add_edit(edits: &mut Edits, part: &DataFile, origin: Origin, replacement: Vec<u8>) {
    if part.unpacked_size.is_none()
        && let Some((&position, (size, bytes))) = edits.iter_mut().next_back()
        && position + *size as u64 == origin.position
    {
        *size += origin.size;
        bytes.extend(replacement);
        return;
    }
    edits.insert(origin.position, (origin.size, replacement));
}

/// The new file has no journal, so these edits cannot be undone.
fn replace(path: &Path, part: &DataFile, edits: &Edits) -> io::Result<()> {
    let path = path.canonicalize()?;
    let mut new = AtomicFile::beside(&path)?;
    part.rewrite(Changes::of_records(edits), new.file())?;
    inherit(&path, new.file())?;
    new.replace(&path)
}

/// What the samples that were taken in one task show of it.
#[derive(Default)]
struct Task {
    /// Its pid and tid, as a sample has them.
    ids: Option<u64>,
    /// The times of the first and the last sample in which it was selected.
    selected: Option<RangeInclusive<u64>>,
    was_outside: bool,
}

impl Task {
    fn add_selected_sample(&mut self, sample: &Sample<'_>) {
        if sample.tid != NO_PID {
            self.ids = Some(pair(sample.pid, sample.tid));
        }
        let (first, last) = match &self.selected {
            Some(times) => (*times.start(), *times.end()),
            None => (sample.time, sample.time),
        };
        self.selected = Some(first.min(sample.time)..=last.max(sample.time));
    }

    /// A task is woken before its first sample. But one that has moved, or whose pid has been reused, is selected only
    /// for as long as its samples show.
    fn is_selected_at(&self, time: u64) -> bool {
        match &self.selected {
            Some(times) => !self.was_outside || times.contains(&time),
            None => false,
        }
    }
}

/// A sample of a tracepoint, with the places of its parts in its record.
struct TracepointSample<'a> {
    tasks: &'a [TaskFields],
    call_chain: Range<usize>,
    data: Range<usize>,
    /// The pid of the task that was running, as the tracepoint's fields would have it.
    running: u32,
}

struct SampleFilter<'a> {
    selection: &'a SchedSelection,
    session: &'a Session,
    /// For a selection of processes, those and their descendants.
    family: Subjects,
    /// By the pids that tracepoints have.
    tasks: FxHashMap<u32, Task>,
    /// The selected processes that have samples.
    sampled_pids: FxHashSet<Pid>,
}

impl<'a> SampleFilter<'a> {
    fn new(
        selection: &'a SchedSelection,
        recording: &Recording,
        session: &'a Session,
    ) -> Result<Self> {
        if recording.feature(TRACING_DATA).is_none() {
            return Err(Error::new(format!(
                "{} lacks the formats of its tracepoints, so perf did not finish it",
                recording.name
            )));
        }
        let mut family = Subjects::default();
        if let SchedSelection::Processes(pids) = selection {
            family = Subjects::new(pids.iter().copied());
            family.update(session, &Usage::default());
        }
        Ok(Self {
            selection,
            session,
            family,
            tasks: FxHashMap::default(),
            sampled_pids: FxHashSet::default(),
        })
    }

    fn layout(&self, sample: &Sample<'_>) -> &'a Event {
        &self.session.facts.events.list[sample.event]
    }

    /// Whether the task that was running is selected, unless the sample does not show that.
    fn is_from_selection(&self, sample: &Sample<'_>) -> Option<bool> {
        match self.selection {
            SchedSelection::Cgroups { ids, .. } => {
                Some(ids.contains(&cgroup_of(sample, self.layout(sample))?))
            }
            SchedSelection::Processes(_) if sample.pid == NO_PID => None,
            SchedSelection::Processes(pids) => {
                let timeline = &self.session.timeline;
                let is_selected = match timeline.space_at(sample.pid, sample.time.min(LATEST)) {
                    (Some(_), _) => {
                        let topic = Topic::Program(sample.pid, sample.time);
                        self.family.include(topic, timeline)
                    }
                    // A kernel thread has no address space.
                    (None, _) => pids.contains(&sample.pid),
                };
                Some(is_selected)
            }
        }
    }

    fn as_tracepoint(
        &self,
        record: RawRecord<'_>,
        sample: &Sample<'_>,
    ) -> Option<TracepointSample<'_>> {
        let layout = self.layout(sample);
        let tasks = layout.named_tasks.as_deref()?;
        if !layout.has(RAW) || layout.has(READ) {
            return None;
        }
        let mut rest = sample.rest();
        let mut call_chain = 0..0;
        if layout.has(CALLCHAIN) {
            let size = rest.u64()?.checked_mul(8)?;
            call_chain = take_range(record, &mut rest, size)?;
        }
        let size = rest.u32()?;
        let data = take_range(record, &mut rest, size.into())?;
        let running = Fields(&record.0[data.clone()]).at(RUNNING_TASK).u32()?;
        Some(TracepointSample {
            tasks,
            call_chain,
            data,
            running,
        })
    }

    /// Notes what a sample shows of the task that was running.
    fn learn(&mut self, record: RawRecord<'_>) {
        let Some(sample) = Sample::parse(record, &self.session.facts.events) else {
            return;
        };
        let Some(is_selected) = self.is_from_selection(&sample) else {
            return;
        };
        if is_selected {
            self.sampled_pids.insert(sample.pid);
        }
        let Some(TracepointSample { running, .. }) = self.as_tracepoint(record, &sample) else {
            return;
        };
        let task = self.tasks.entry(running).or_default();
        if is_selected {
            task.add_selected_sample(&sample);
        } else {
            task.was_outside = true;
        }
    }

    fn selected_task(&self, pid: u32, time: u64) -> Option<&Task> {
        let task = self.tasks.get(&pid)?;
        task.is_selected_at(time).then_some(task)
    }

    /// What takes the place of a record, which is nothing if it is to go. `None` if it stays as it is.
    fn replacement(&self, record: RawRecord<'_>) -> Option<Vec<u8>> {
        let kept = match record.kind() {
            kind::SAMPLE => self.kept_sample(record),
            kind::CALLCHAIN_DEFERRED => {
                let pid = self.session.facts.events.pid_of(record);
                if pid.is_some_and(|pid| self.sampled_pids.contains(&pid)) {
                    return None;
                }
                None
            }
            _ => return None,
        };
        match kept {
            Some(bytes) if bytes == record.0 => None,
            Some(bytes) => Some(bytes),
            None => Some(Vec::new()),
        }
    }

    /// A sample without what it says of other tasks, or `None` if it says nothing of a selected one.
    fn kept_sample(&self, record: RawRecord<'_>) -> Option<Vec<u8>> {
        let sample = Sample::parse(record, &self.session.facts.events)?;
        let is_from_selection = self.is_from_selection(&sample);
        let Some(tracepoint) = self.as_tracepoint(record, &sample) else {
            return is_from_selection?.then(|| record.0.to_vec());
        };
        let mut bytes = record.0.to_vec();
        let mut named = None;
        for fields in tracepoint.tasks {
            let data = &mut bytes[tracepoint.data.clone()];
            let pid = fields.pid(data)?;
            if let Some(task) = self.selected_task(pid, sample.time) {
                named = Some((pid, task));
            } else if pid != 0 {
                fields.clear(data)?;
            }
        }
        let is_own = match is_from_selection {
            Some(is_selected) => is_selected,
            None => self
                .selected_task(tracepoint.running, sample.time)
                .is_some(),
        };
        if !is_own {
            let (pid, task) = named?;
            let ids_offset = record.0.len() - record.body().0.len()
                + self.layout(&sample).size_of(IDENTIFIER | IP);
            put(&mut bytes, ids_offset, &task.ids?.to_le_bytes())?;
            put(
                &mut bytes,
                tracepoint.data.start + RUNNING_TASK,
                &pid.to_le_bytes(),
            )?;
            clear_callers(&mut bytes, &tracepoint);
        }
        Some(bytes)
    }
}

/// The ID of the cgroup of the task that was running. Only page sizes and AUX data can come after that field.
fn cgroup_of(sample: &Sample<'_>, layout: &Event) -> Option<u64> {
    const PAGE_SIZES: u64 =
        (abi::PERF_SAMPLE_DATA_PAGE_SIZE | abi::PERF_SAMPLE_CODE_PAGE_SIZE) as u64;
    if !layout.has(abi::PERF_SAMPLE_CGROUP as u64) || layout.has(abi::PERF_SAMPLE_AUX as u64) {
        return None;
    }
    let rest = sample.rest();
    let offset = rest.0.len().checked_sub(8 + layout.size_of(PAGE_SIZES))?;
    rest.at(offset).u64()
}

/// Takes `size` bytes off `rest`, which is the end of `record`, and returns where they are in that.
fn take_range(record: RawRecord<'_>, rest: &mut Fields<'_>, size: u64) -> Option<Range<usize>> {
    let start = record.0.len() - rest.0.len();
    let taken = rest.take(size)?;
    Some(start..start + taken.len())
}

fn put(record: &mut [u8], offset: usize, field: &[u8]) -> Option<()> {
    let place = record.get_mut(offset..offset + field.len())?;
    place.copy_from_slice(field);
    Some(())
}

/// Leaves only markers in the call chain. Zeros after the tracepoint's data mean no branches, registers or stack.
fn clear_callers(record: &mut [u8], sample: &TracepointSample<'_>) {
    let (entries, _) = record[sample.call_chain.clone()].as_chunks_mut();
    entries.fill(abi::PERF_CONTEXT_KERNEL.to_le_bytes());
    record[sample.data.end..].fill(0);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_that_was_also_outside_is_selected_only_between_its_selected_samples() {
        for (selected, was_outside, time, expected) in [
            (Some(10..=20), false, 5, true),
            (Some(10..=20), true, 5, false),
            (Some(10..=20), true, 15, true),
            (Some(10..=20), true, 25, false),
            (None, false, 15, false),
        ] {
            let task = Task {
                ids: None,
                selected,
                was_outside,
            };
            assert_eq!(task.is_selected_at(time), expected, "{was_outside} {time}");
        }
    }
}
