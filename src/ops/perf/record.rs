//! `perfmap-gen perf record`: `watch` while perf runs, then `inject`.

use super::super::Outcome;
use super::arguments::Arguments;
use super::{CGROUP, is_pipe, select, targets};
use crate::env::Env;
use crate::error::{Context, Result};
use crate::id::Stamp;
use crate::log;
use crate::perfdata::header;
use crate::process::Process;
use crate::process::cgroup::Cgroup;
use crate::process::gvisor::Sandbox;
use crate::process::select::Selector;
use crate::recording::timeline::{LATEST, Timeline};
use crate::recording::{MAIN_PART, switched_files};
use crate::stock_perf::{self, Route, launch};
use crate::sys::process::Signals;
use crate::sys::{atomic, clock};
use crate::watch::{self, Upkeep};
use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

const INTERVAL: Duration = watch::WHILE_RECORDING;

fn pass_through(env: &Env, mut from: impl Read, before_batch: &dyn Fn()) -> Result<()> {
    let (mut start, mut out) =
        (Vec::new(), atomic::Output::open("-".as_ref()).context(|| "cannot use standard output".into())?);
    _ = from.by_ref().take(header::PIPE_SIZE).read_to_end(&mut start);
    if header::is_pipe(&start).unwrap_or(false) {
        return stock_perf::stream::run(env, &start, from, out.file(), before_batch)
            .map(|summary| summary.tell("the stream"));
    }
    out.file()
        .write_all(&start)
        .and_then(|()| io::copy(&mut from, out.file()))
        .map(drop)
        .context(|| "cannot pass perf's output on".into())
}

/// The files that a perf that started at `since` has written as `output`.
fn written(output: &Path, since: i64) -> Vec<PathBuf> {
    let switched =
        switched_files(atomic::folder_of(output)).into_iter().filter(|path| path.file_stem() == output.file_name());
    let is_new = |path: &PathBuf| {
        let main = if path.is_dir() { path.join(MAIN_PART) } else { path.clone() };
        std::fs::metadata(main)
            .is_ok_and(|meta| meta.is_file() && meta.len() > 0 && Stamp::from(&meta).modified >= since)
    };
    switched.chain([output.to_owned()]).filter(is_new).collect()
}

/// perf takes a while to attach, and never hears of a stub that starts meanwhile.
fn warn_of_missed_stubs(sandboxes: &[Sandbox], timeline: &Timeline, since: i64) {
    let is_early = |stub: &Process| (since..since + 2 * clock::SECOND).contains(&stub.started());
    let mut stubs = sandboxes.iter().flat_map(Sandbox::stubs).filter(is_early);
    if let Some(stub) = stubs.find(|stub| timeline.image_at(stub.id.pid, LATEST).0.is_none()) {
        log::warn(format!(
            "stub {} started as perf attached, and what it ran is not in the recording; record again",
            stub.id.pid
        ));
    }
}

/// What perf's own options select, where that is more than its targets and its workload.
fn selected_by_perf(env: &Env, arguments: &Arguments, has_targets: bool) -> Selector {
    let names = arguments.value(CGROUP).and_then(|names| names.to_str()).unwrap_or_default();
    let cgroups: Vec<_> = names
        .split(',')
        .filter(|name| !name.is_empty())
        .filter_map(|name| Cgroup::find(&env.proc, name.as_ref()).ok())
        .collect();
    let broad = [["a", "all-cpus"], ["C", "cpu"], ["u", "uid"]].into_iter().any(|option| arguments.has(option))
        || !arguments.has_workload;
    Selector {
        all: broad && !has_targets && cgroups.is_empty() && !arguments.has(["h", "help"]),
        cgroups,
        ..Selector::default()
    }
}

pub(super) fn run(env: &Env, mut selector: Selector, own: &[OsString], mut arguments: Arguments) -> Result<Outcome> {
    let (mut processes, named) = (select(env, &selector, &mut arguments)?, targets(env, &mut arguments));
    let sandboxes: Vec<_> = named.iter().filter_map(Sandbox::of_sentry).collect();
    let has_targets =
        arguments.has(super::PID) || arguments.has(["t", "tid"]) || !(selector.is_empty() || selector.all);
    if selector.is_empty() {
        selector = selected_by_perf(env, &arguments, has_targets);
        processes = selector.list(&env.proc, false)?;
    } else if !named.is_empty() {
        selector = Selector::default();
    }
    let left_out: Vec<_> = named
        .iter()
        .flat_map(Process::children)
        .filter(|child| !named.iter().any(|process| process.slot == *child))
        .collect();
    processes.extend(named);
    let default = if is_pipe(rustix::stdio::stdout()) { "-" } else { "perf.data" };
    let output = PathBuf::from(arguments.value(["o", "output"]).unwrap_or(default.as_ref()));

    let signals = Signals::catch().context(|| "cannot set up signals".into())?;
    let mut command = launch::command(env, own, "record", arguments.words());
    if output == Path::new("-") {
        command.stdout(Stdio::piped());
    }
    // File times lag by up to a tick.
    let started = clock::wall() - clock::SECOND / 50;
    let status = watch::with_tracker(env, selector, Upkeep::default(), INTERVAL, |tracker| {
        // With a target, the workload is only perf's timer.
        tracker.listen(&processes, !has_targets);
        tracker.add(&std::mem::take(&mut processes));
        let mut perf = launch::spawn(env, &mut command, None)?;
        signals.forward_to(Some(perf.id()));
        tracker.follow_children_of(perf.id(), !has_targets);
        std::thread::scope(|scope| {
            if let Some(stream) = perf.stdout.take() {
                let flush = tracker.jit_flusher();
                scope.spawn(move || pass_through(env, stream, &flush).unwrap_or_else(|error| log::setback(&error)));
            }
            loop {
                // Our part ends when perf does, whatever the signal.
                signals.stop_requested();
                if let Some(status) = perf.try_wait().context(|| "cannot wait for perf".into())? {
                    signals.forward_to(None);
                    return Ok(status);
                }
                tracker.step(&[signals.as_fd()], INTERVAL);
            }
        })
    })?;
    let files = written(&output, started);
    for path in &files {
        let check = |replay: &crate::replay::Replay<'_>| {
            if Some(path) == files.last() {
                warn_of_missed_stubs(&sandboxes, replay.timeline(), started);
            }
            Ok(())
        };
        match stock_perf::in_place(env, path, Route::Cache, check) {
            Ok(summary) if summary.samples == 0 && !left_out.is_empty() => log::warn(format!(
                "{} has no samples: the process was idle, and -p leaves out its {}; select with \
                 `perfmap-gen perf --pid` or `--container`, which take them too",
                path.display(),
                crate::text::count(left_out.len(), "child process")
            )),
            Ok(summary) if summary.samples > 0 && arguments.has(["q", "quiet"]) => {}
            Ok(summary) => summary.tell(&path.display().to_string()),
            Err(error) => log::error(&error.detail(format!("{} is as perf left it", path.display()))),
        }
    }
    if !files.is_empty() {
        env.save_kallsyms().unwrap_or_else(|error| log::setback(&error));
    }
    Ok(Outcome::Like(status))
}
