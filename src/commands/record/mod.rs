//! `perfmap-gen record`: a profiler that needs no perf, and writes what perf reads.
//!
//! [`Sampler`] opens the kernel's events, which [`event`] describes. While the recording lasts, the [`pump`] moves the
//! kernel's records to a [`RecordingWriter`] on a thread of its own. Meanwhile the [`Recorder`] runs the tracker of
//! `watch`, which saves snapshots of the sampled processes. With `-g`, the callers that its call chains skip are then
//! added from the [`StackTops`]. Last, the file is injected, as perf's would be.

pub(super) mod event;
mod pump;
mod sampler;
mod stack_tops;
mod workload;
mod writer;

use super::{Outcome, catch_signals, print_json, targets};
use crate::base::error::{Context, Error, Result};
use crate::base::id::Boot;
use crate::base::log;
use crate::base::text::count;
use crate::capture::env::Env;
use crate::capture::evidence::Resolvers;
use crate::capture::scan::warn_of_platform;
use crate::capture::watch::{self, Tracker, Upkeep, WHILE_RECORDING};
use crate::inject::{self, Route, Selection, Summary};
use crate::proc::events::EventRings;
use crate::proc::procfs::Numbering;
use crate::proc::select::Selector;
use crate::proc::{Process, boot};
use crate::sys::atomic::{OutputFile, cannot_write};
use crate::sys::process::Signals;
use event::Sampling;
use pump::{Pump, RecordCounts};
use sampler::{Sampler, Target};
use stack_tops::StackTops;
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::{Child, ExitStatus};
use std::time::{Duration, Instant};
use writer::RecordingWriter;

/// How often the events are opened again because the target has started a thread meanwhile.
const MOST_ATTACH_RETRIES: u32 = 8;

pub(super) struct RecordOptions {
    pub selector: Selector,
    pub sampling: Sampling,
    pub duration: Option<Duration>,
    pub output: PathBuf,
    /// The workload. With a selector it is not sampled, and only sets the length of the recording.
    pub command: Vec<OsString>,
    pub json: bool,
}

pub(super) fn run(env: &Env, options: &RecordOptions) -> Result<Outcome> {
    check_can_record(env, options)?;
    let signals = catch_signals()?;
    let (processes, target, mut sampler) = attach(env, options)?;
    processes.iter().for_each(warn_of_platform);
    let pids = processes.iter().map(|process| process.id.pid).collect();
    let selection = match target {
        Target::Cgroups(_) => Some(Selection::among_all(pids, &options.output)?),
        Target::Threads(_) => Some(Selection::by_pid(pids, &options.output)),
        Target::Everyone | Target::Workload => None,
    };
    let path = match &selection {
        Some(selection) => &selection.unfiltered,
        None => &options.output,
    };
    let recorder = Recorder {
        path,
        env,
        options,
        signals: &signals,
        processes: &processes,
        target: &target,
        boot: boot::current(&env.proc),
    };
    let pump = Pump::new().context(|| cannot_write(&options.output))?;
    let selector = options.selector.clone();
    let upkeep = Upkeep::default();
    let finished = watch::with_tracker(env, selector, upkeep, WHILE_RECORDING, |tracker| {
        recorder.record(tracker, &mut sampler, pump)
    })?;

    if finished.counts.lost > 0 {
        log::warn(format!(
            "the kernel dropped {} because the recorder fell behind; lower -F, or raise -m",
            count(finished.counts.lost, "record")
        ));
    }
    if let Ok(store) = env.store() {
        store.warn_of_lost_files();
    }
    let mut resolvers = Resolvers::new(env);
    if let Some(tops) = finished.tops
        && let Err(error) =
            tops.repair_chains(&mut resolvers, path, &sampler.opened, &recorder.boot)
    {
        log::warn_error(&error.detail("the call chains stay as the kernel recorded them"));
    }
    let summary = inject_output(&mut resolvers, options, path, selection.as_ref())?;
    print_result(options, &finished.counts, &summary)?;
    match finished.workload_status {
        Some(status) if !status.success() => Ok(Outcome::ChildExited(status)),
        _ => Ok(Outcome::complete_if(summary.is_complete())),
    }
}

fn check_can_record(env: &Env, options: &RecordOptions) -> Result<()> {
    if OutputFile::is_stream(&options.output) {
        return Err(Error::usage("record writes a file, not a stream")
            .help("for a pipe, use `perfmap-gen perf record -o -`"));
    }
    if env.proc.numbering == Numbering::Given {
        let message = format!(
            "{} shows another pid namespace, and the kernel samples only by the pids of ours",
            env.proc.path.display()
        );
        return Err(Error::new(message).help(
            "record from the host's pid namespace (in Kubernetes: hostPID), or use `watch` here and perf there",
        ));
    }
    Ok(())
}

/// Starts sampling what runs already, and returns the processes as they are after that, so that
/// nothing that is mapped in between goes unrecorded.
fn attach(env: &Env, options: &RecordOptions) -> Result<(Vec<Process>, Target, Sampler)> {
    let selector = &options.selector;
    let mut processes = targets::processes(env, selector, false)?;
    let mut retries = 0;
    loop {
        let target = choose_target(selector, &processes);
        let sampler = Sampler::open(&options.sampling, &target)?;
        // The events for a workload start by themselves, at its exec.
        if !matches!(target, Target::Workload) {
            let enabled = sampler.events.enable();
            enabled.context(|| "cannot start sampling".into())?;
            processes = selector.list(&env.proc, false)?;
        }
        // There is no telling whether a thread that started meanwhile has inherited the events.
        if !has_new_threads(&target, &processes) || retries == MOST_ATTACH_RETRIES {
            return Ok((processes, target, sampler));
        }
        retries += 1;
    }
}

fn choose_target(selector: &Selector, processes: &[Process]) -> Target {
    let cgroups = targets::cgroups(selector, processes);
    if selector.all {
        Target::Everyone
    } else if selector.is_empty() {
        Target::Workload
    } else if let Some(cgroups) = cgroups {
        Target::Cgroups(cgroups.into_iter().map(|cgroup| cgroup.directory).collect())
    } else {
        Target::Threads(EventRings::threads_of(processes))
    }
}

/// Whether `target` is a list of threads, and the processes have one that is not in it.
fn has_new_threads(target: &Target, processes: &[Process]) -> bool {
    let Target::Threads(attached) = target else {
        return false;
    };
    let current = EventRings::threads_of(processes);
    let attached: BTreeSet<_> = attached.iter().collect();
    current.iter().any(|thread| !attached.contains(thread))
}

/// Makes one recording from events that are open.
struct Recorder<'a> {
    env: &'a Env,
    options: &'a RecordOptions,
    /// The file to write.
    path: &'a Path,
    signals: &'a Signals,
    /// The sampled processes that were running before the recording.
    processes: &'a [Process],
    target: &'a Target,
    boot: Boot,
}

struct FinishedRecording {
    counts: RecordCounts,
    tops: Option<StackTops>,
    /// `None` unless there was a workload, and it ended by itself.
    workload_status: Option<ExitStatus>,
}

impl Recorder<'_> {
    fn record(
        &self,
        tracker: &mut Tracker<'_>,
        sampler: &mut Sampler,
        pump: Pump,
    ) -> Result<FinishedRecording> {
        let samples_workload = matches!(self.target, Target::Workload);
        tracker.listen(self.processes, samples_workload);
        tracker.add_quickly(self.processes);

        // A sampled workload starts first, so that an earlier recording stays in place if it cannot be run.
        let mut workload = None;
        if samples_workload {
            workload = workload::start(&self.options.command)?;
        }
        let mut writer = match self.create_file(sampler) {
            Ok(writer) => writer,
            Err(error) => {
                if let Some(child) = workload {
                    workload::terminate(child);
                }
                return Err(error);
            }
        };
        let first_records = self.describe_what_runs(&writer, sampler);
        if !samples_workload {
            workload = workload::start(&self.options.command)?;
        }

        let mut tops = None;
        if self.options.sampling.takes_stack_tops() {
            tops = Some(StackTops::beside(self.path, &sampler.opened));
        }

        let started = Instant::now();
        let sampled_workload = match &workload {
            Some(child) if samples_workload => self.env.proc.process(child.id()).ok(),
            _ => None,
        };
        let (counts, workload_status) = pump.run_during(
            &mut sampler.events,
            &mut writer,
            tops.as_mut(),
            first_records,
            |pump_has_failed| {
                tracker.add(sampled_workload.as_slice());
                self.track_until_end(tracker, &mut workload, started, pump_has_failed)
            },
        );
        tracker.catch_up();
        if workload_status.is_none()
            && let Some(mut child) = workload
            && workload::is_running(&mut child)
        {
            workload::terminate(child);
        }

        let has_its_name = writer.is_at(self.path);
        let finished = counts.and_then(|counts| writer.finish(&self.boot).map(|()| counts));
        let counts = finished
            .context(|| cannot_write(self.path))
            .map_err(|error| {
                error.detail("the samples that were written before this error can still be read")
            })?;
        if !has_its_name {
            let message = format!(
                "{} was renamed during the recording, as by a second recording to that name",
                self.path.display()
            );
            return Err(Error::new(message).help(
                "the file is whole; run `perfmap-gen inject --in-place -i` with its new name",
            ));
        }
        Ok(FinishedRecording {
            counts,
            tops,
            workload_status,
        })
    }

    fn create_file(&self, sampler: &Sampler) -> Result<RecordingWriter> {
        RecordingWriter::create(self.path, &sampler.opened).context(|| cannot_write(self.path))
    }

    /// The kernel reports only new mappings, so the records for those that exist already are synthesized.
    fn describe_what_runs(&self, writer: &RecordingWriter, sampler: &Sampler) -> Vec<u8> {
        let mut records = Vec::new();
        if sampler.samples_kernel() {
            writer.describe_kernel(self.env, &self.boot, &mut records);
        }
        if !matches!(self.target, Target::Workload) {
            let with_data = self.options.sampling.copies_stacks();
            for process in self.processes {
                writer.describe_process(process, with_data, &mut records);
            }
        }
        records
    }

    /// Runs the tracker until the recording is to end. Returns the workload's status if that ended by itself.
    fn track_until_end(
        &self,
        tracker: &mut Tracker<'_>,
        workload: &mut Option<Child>,
        started: Instant,
        pump_has_failed: &dyn Fn() -> bool,
    ) -> Option<ExitStatus> {
        let duration = self.options.duration.unwrap_or(Duration::MAX);
        // A cgroup or the whole machine may get new processes, but a list of threads does not.
        let ends_when_idle = matches!(self.target, Target::Threads(_));
        loop {
            let time_left = duration.saturating_sub(started.elapsed());
            let is_interrupted = self.signals.stop_requested();
            let status = workload.as_mut().and_then(workload::exit_status);
            // Ctrl-C ends the workload too, which is no failure of it.
            if is_interrupted {
                return None;
            }
            if time_left.is_zero()
                || status.is_some()
                || pump_has_failed()
                || (ends_when_idle && tracker.is_idle())
            {
                return status;
            }
            tracker.step(&[self.signals.as_fd()], time_left);
        }
    }
}

fn inject_output(
    resolvers: &mut Resolvers<'_>,
    options: &RecordOptions,
    path: &Path,
    selection: Option<&Selection>,
) -> Result<Summary> {
    let injected = inject::in_place(resolvers, path, Route::Cache, selection, |_| Ok(()));
    injected.map_err(|error| {
        let output = if path.exists() { path } else { &options.output };
        error.detail(format!(
            "{} is written, and needs `perfmap-gen inject` with a writable --store and --buildid-dir",
            output.display()
        ))
    })
}

fn print_result(options: &RecordOptions, counts: &RecordCounts, summary: &Summary) -> Result<()> {
    let output = options.output.to_string_lossy();
    if options.json {
        return print_json(&serde_json::json!({
            "output": output,
            "samples": counts.samples,
            "lost": counts.lost,
            "inject": summary,
        }));
    }
    log::info(format!(
        "wrote {output}: {}, {} lost",
        count(counts.samples, "sample"),
        counts.lost
    ));
    summary.tell(&output);
    Ok(())
}
