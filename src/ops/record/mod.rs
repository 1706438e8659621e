//! `perfmap-gen record`: a profiler that needs no perf, and writes what perf reads.

pub(crate) mod sampler;
mod writer;

use super::{Outcome, print_json, targets};
use crate::env::Env;
use crate::error::{Context, Error, Result, cause};
use crate::log;
use crate::perfdata::record::Change;
use crate::perfdata::{Raw, kind};
use crate::process::Process;
use crate::process::boot;
use crate::process::events::Events;
use crate::process::procfs::Numbering;
use crate::process::select::Selector;
use crate::stock_perf::{self, Route};
use crate::sys::atomic::{Output, cannot_write};
use crate::sys::process::{self, Signals};
use crate::text::count;
use crate::watch::{self, Upkeep, WHILE_RECORDING};
use sampler::{CallGraph, EventSpec, Rate, Sampler, Target};
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, ExitStatus};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};
use writer::Writer;

pub(crate) struct Request {
    pub selector: Selector,
    pub events: Vec<EventSpec>,
    pub rate: Rate,
    pub call_graph: Option<CallGraph>,
    pub pages: Option<usize>,
    pub duration: Option<Duration>,
    pub output: PathBuf,
    pub command: Vec<OsString>,
    pub json: bool,
}

fn target(selector: &Selector, processes: &[Process]) -> Target {
    match targets::cgroups(selector, processes) {
        _ if selector.all => Target::Everyone,
        _ if selector.is_empty() => Target::Children,
        Some(cgroups) => Target::Cgroups(cgroups.into_iter().map(|(_, folder)| folder).collect()),
        None => Target::Threads(Events::threads_of(processes)),
    }
}

/// Starts sampling what runs already, and returns the processes as they are after that, so that
/// nothing that is mapped in between goes unrecorded.
fn attach(env: &Env, request: &Request) -> Result<(Vec<Process>, Target, Sampler)> {
    let (mut processes, mut tries) = (targets::processes(env, &request.selector, false)?, 0..8);
    loop {
        let target = target(&request.selector, &processes);
        let sampler = Sampler::open(&request.events, request.rate, request.call_graph, &target, request.pages)?;
        if !matches!(target, Target::Children) {
            sampler.events.enable().context(|| "cannot start sampling".into())?;
            processes = request.selector.list(&env.proc, false)?;
        }
        // Nothing says whether a thread that started meanwhile has inherited the events.
        let settled = match &target {
            Target::Threads(before) => {
                BTreeSet::from_iter(&Events::threads_of(&processes)).is_subset(&before.iter().collect())
            }
            _ => true,
        };
        if settled || tries.next().is_none() {
            return Ok((processes, target, sampler));
        }
    }
}

#[derive(Default)]
struct Counts {
    samples: u64,
    lost: u64,
}

/// Moves records from the kernel to the file until `stop` is set. It has a thread to itself, so
/// that a slow look at a process never costs samples.
fn pump(events: &mut Events, writer: &mut Writer, wake: &UnixStream, stop: &AtomicBool) -> std::io::Result<Counts> {
    let (mut counts, mut records) = (Counts::default(), Vec::new());
    loop {
        events.wait(&[wake.as_fd()], Duration::from_millis(250));
        let last = stop.load(SeqCst);
        events.drain(&mut records);
        for record in Raw::split(&records) {
            match record.kind() {
                kind::SAMPLE => counts.samples += 1,
                kind::LOST | kind::LOST_SAMPLES => {
                    if let Some(Change::Lost(lost) | Change::LostSamples(lost)) = Change::parse(record) {
                        counts.lost += lost
                    }
                }
                _ => {}
            }
        }
        if !records.is_empty() {
            writer.append(&mut records)?;
        }
        if last {
            return Ok(counts);
        }
    }
}

fn start(command: &[OsString]) -> Result<Option<Child>> {
    let Some((program, arguments)) = command.split_first() else { return Ok(None) };
    let child = process::command(program).args(arguments).spawn();
    child.map(Some).map_err(|error| {
        Error::new(format!("cannot run {}: {}", program.display(), cause(&error)))
            .help("check the command's name and PATH")
    })
}

/// Ends a command that outlived the recording: politely first.
fn end(mut child: Child) {
    process::signal(child.id(), libc::SIGTERM);
    let asked = Instant::now();
    while matches!(child.try_wait(), Ok(None)) && asked.elapsed() < Duration::from_secs(2) {
        std::thread::sleep(Duration::from_millis(2));
    }
    _ = child.kill().and_then(|()| child.wait());
}

pub(crate) fn run(env: &Env, request: &Request) -> Result<Outcome> {
    let Request { selector, output, .. } = request;
    if Output::is_stream(output) {
        return Err(
            Error::usage("record writes a file, not a stream").help("for a pipe, use `perfmap-gen perf record -o -`")
        );
    } else if env.proc.numbering == Numbering::Given {
        let message = format!(
            "{} shows another pid namespace, and the kernel samples only by the pids of ours",
            env.proc.path.display()
        );
        return Err(Error::new(message).help(
            "record from the host's pid namespace (in Kubernetes: hostPID), or use `watch` here and perf there",
        ));
    }
    let signals = Signals::catch().context(|| "cannot set up signals".into())?;
    let (processes, target, Sampler { mut events, opened }) = attach(env, request)?;
    processes.iter().for_each(crate::observe::warn_of_platform);
    let (is_own_child, ends_with_them) = (matches!(target, Target::Children), matches!(target, Target::Threads(_)));
    let (boot, failure) = (boot::current(&env.proc), || cannot_write(output));
    let (wake, waker) = UnixStream::pair().context(failure)?;

    let (counts, status) = watch::with_tracker(env, selector.clone(), Upkeep::default(), WHILE_RECORDING, |tracker| {
        tracker.listen(&processes, is_own_child);
        tracker.add(&processes);
        let mut child = if is_own_child { start(&request.command)? } else { None };
        let mut writer =
            Writer::create(output, &opened).context(failure).inspect_err(|_| child.take().into_iter().for_each(end))?;
        let mut records = Vec::new();
        if opened.iter().any(|(attr, _)| attr.0.exclude_kernel() == 0) {
            writer.describe_kernel(env, &boot, &mut records);
        }
        if !is_own_child {
            let with_data = matches!(request.call_graph, Some(CallGraph::Dwarf(_)));
            processes.iter().for_each(|process| writer.describe(process, with_data, &mut records));
            child = start(&request.command)?;
        }
        let (started, stop) = (Instant::now(), AtomicBool::new(false));
        let own = child.as_ref().filter(|_| is_own_child).and_then(|child| env.proc.process(child.id()).ok());
        let (counts, status) = std::thread::scope(|scope| {
            let pump =
                scope.spawn(|| writer.append(&mut records).and_then(|()| pump(&mut events, &mut writer, &wake, &stop)));
            tracker.add(own.as_slice());
            let status: Option<ExitStatus> = loop {
                let left = request.duration.unwrap_or(Duration::MAX).saturating_sub(started.elapsed());
                let interrupted = signals.stop_requested();
                let status = child.as_mut().and_then(|child| child.try_wait().ok()?);
                if interrupted
                    || left.is_zero()
                    || status.is_some()
                    || pump.is_finished()
                    || (ends_with_them && tracker.is_idle())
                {
                    break status.filter(|_| !interrupted);
                }
                tracker.step(&[signals.as_fd()], left);
            };
            stop.store(true, SeqCst);
            drop(waker);
            (pump.join().unwrap_or_else(|_| Err(std::io::Error::other("the writing thread ended"))), status)
        });
        tracker.catch_up();
        child
            .filter(|_| status.is_none())
            .and_then(|mut child| matches!(child.try_wait(), Ok(None)).then_some(child))
            .into_iter()
            .for_each(end);
        let counts = counts.and_then(|counts| writer.finish(&boot).map(|()| counts));
        Ok((counts.context(failure).map_err(|error| error.detail("what was written before that is readable"))?, status))
    })?;
    drop(processes);

    if counts.lost > 0 {
        log::warn(format!(
            "the kernel dropped {} because we fell behind; lower -F, or raise -m",
            count(counts.lost, "record")
        ));
    }
    let summary = stock_perf::in_place(env, output, Route::Cache, |_| Ok(())).map_err(|error| {
        error.detail(format!(
            "{} is written, and needs `perfmap-gen inject` with a writable --store and --buildid-dir",
            output.display()
        ))
    })?;
    if request.json {
        print_json(
            &serde_json::json!({ "output": output.to_string_lossy(), "samples": counts.samples, "lost": counts.lost, "inject": summary }),
        )?;
    } else {
        log::info(format!("wrote {}: {}, {} lost", output.display(), count(counts.samples, "sample"), counts.lost));
        summary.tell(&output.display().to_string());
    }
    Ok(status
        .filter(|status| !status.success())
        .map_or_else(|| Outcome::complete_if(summary.is_complete()), Outcome::Like))
}
