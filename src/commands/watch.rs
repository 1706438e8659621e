//! `perfmap-gen watch`: saves what a recording will need about each process, while the process still runs.

use super::{Outcome, catch_signals};
use crate::base::error::{Context, Error, ErrorKind, Result};
use crate::base::id::Stamp;
use crate::base::log;
use crate::base::text::count;
use crate::capture::env::Env;
use crate::capture::evidence::Resolvers;
use crate::capture::watch::{self, Counters, Tracker, Upkeep};
use crate::inject::{self, Route};
use crate::perfdata::recording::switched_files;
use crate::proc::Process;
use crate::proc::select::Selector;
use crate::sys::process::Signals;
use rustc_hash::FxHashSet;
use rustix::fs::XattrFlags;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

pub(super) struct WatchOptions {
    pub selector: Selector,
    /// Whether to scan the processes once and exit.
    pub once: bool,
    pub interval: Duration,
    /// A directory in which `perf record --switch-output` leaves recordings for us to inject.
    pub inject_dir: Option<PathBuf>,
}

pub(super) fn run(env: &Env, options: &WatchOptions, upkeep: Upkeep) -> Result<Outcome> {
    let signals = catch_signals()?;
    if let Some(directory) = &options.inject_dir {
        std::fs::read_dir(directory)
            .context(|| format!("cannot open --inject-dir {}", directory.display()))?;
    }
    let processes = options.selector.list(&env.proc, true)?;
    warn_of_absent_targets(env, options, &processes);
    match env.save_kallsyms() {
        // A service carries on with a full disk, which may have room again later.
        Err(error) if error.kind == ErrorKind::NoSpace && !options.once => {}
        saved => saved?,
    }

    let selector = options.selector.clone();
    watch::with_tracker(env, selector, upkeep, options.interval, |tracker| {
        add_first_processes(env, options, tracker, processes);
        track_until_stopped(env, options, tracker, &signals);
        tracker.do_upkeep();
        tracker.flush();
        if options.once {
            outcome_of_one_scan(tracker.counters)
        } else {
            Ok(Outcome::Complete)
        }
    })
}

/// Warns of each container, pod, cgroup or name that selects no running process.
fn warn_of_absent_targets(env: &Env, options: &WatchOptions, processes: &[Process]) {
    let missing_containers = options.selector.missing(&env.proc);
    let unmatched = options.selector.unmatched(processes);
    for absent in missing_containers.into_iter().chain(unmatched) {
        if options.once {
            log::warn_error(&absent);
        } else {
            log::warn_error(&absent.detail("waiting for it"));
        }
    }
}

fn add_first_processes(
    env: &Env,
    options: &WatchOptions,
    tracker: &mut Tracker<'_>,
    mut processes: Vec<Process>,
) {
    if !options.once {
        tracker.listen(&processes, false);
        // A process may have started after the first listing, but before the kernel began to report new ones.
        if let Ok(current) = options.selector.list(&env.proc, true) {
            processes = current;
        }
    }
    tracker.add(&processes);
    let verb = if options.once { "scanned" } else { "watching" };
    log::info(format!("{verb} {}", count(processes.len(), "process")));
}

/// Runs the tracker on this thread, and serves `--inject-dir` on another.
fn track_until_stopped(
    env: &Env,
    options: &WatchOptions,
    tracker: &mut Tracker<'_>,
    signals: &Signals,
) {
    // If only pids are selected and there is nothing to inject, the work is over once their processes have ended.
    let ends_when_idle = !options.selector.is_open() && options.inject_dir.is_none();
    let counters = tracker.counters;
    let (still_tracking, tracking_ended) = mpsc::channel();
    std::thread::scope(|scope| {
        if let Some(directory) = &options.inject_dir {
            let injector = DirectoryInjector {
                env,
                directory,
                counters,
                done: FxHashSet::default(),
            };
            scope.spawn(move || injector.serve(&tracking_ended, options.interval));
        }
        loop {
            if options.once || signals.stop_requested() || (ends_when_idle && tracker.is_idle()) {
                break;
            }
            tracker.step(&[signals.as_fd()], options.interval);
        }
        drop(still_tracking);
    });
}

/// With `--once`, the exit status tells cron whether everything was saved.
fn outcome_of_one_scan(counters: &Counters) -> Result<Outcome> {
    let errors = counters.errors.load(Relaxed);
    if errors > 0 {
        let message = format!("{} failed", count(errors, "write"));
        return Err(Error::new(message).help("see the warnings above"));
    }
    let gaps = counters.missing.load(Relaxed) + counters.skipped.load(Relaxed);
    Ok(Outcome::complete_if(gaps == 0))
}

/// An extended attribute on each recording that is injected. Without it, the next run would read them all again.
const INJECTED_ATTRIBUTE: &str = "user.perfmap-gen.injected";

/// Injects each finished recording in `--inject-dir` once.
struct DirectoryInjector<'a> {
    env: &'a Env,
    directory: &'a Path,
    counters: &'a Counters,
    /// The files that this run has dealt with, successfully or not, each with the modification time that it had.
    done: FxHashSet<(PathBuf, i64)>,
}

impl DirectoryInjector<'_> {
    /// Checks the directory at each interval, and a last time when the sender of `stop` is dropped.
    fn serve(mut self, stop: &Receiver<()>, interval: Duration) {
        while stop.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
            self.inject_finished_files();
        }
        self.inject_finished_files();
    }

    fn inject_finished_files(&mut self) {
        let files = switched_files(self.directory);
        self.done
            .retain(|(path, _)| files.binary_search(path).is_ok());
        for path in files {
            let Ok(metadata) = std::fs::metadata(&path) else {
                continue;
            };
            let modified = Stamp::from(&metadata).modified;
            if self.done.contains(&(path.clone(), modified))
                || is_marked_as_injected(&path)
                || inject::write::is_being_written(self.env, &path)
            {
                continue;
            }
            self.inject(&path);
            self.done.insert((path, modified));
        }
    }

    fn inject(&self, path: &Path) {
        match inject::in_place(
            &mut Resolvers::new(self.env),
            path,
            Route::Cache,
            None,
            |_| Ok(()),
        ) {
            Ok(summary) => {
                _ = rustix::fs::setxattr(path, INJECTED_ATTRIBUTE, b"1", XattrFlags::empty());
                Counters::add(&self.counters.injected, 1);
                summary.tell(&path.display().to_string());
            }
            // Under --switch-max-files, perf removes its oldest file at any time.
            Err(_) if !path.exists() => {}
            Err(error) => {
                Counters::add(&self.counters.errors, 1);
                log::warn_error(&error);
            }
        }
    }
}

fn is_marked_as_injected(path: &Path) -> bool {
    rustix::fs::getxattr(path, INJECTED_ATTRIBUTE, &mut [0u8; 8]).is_ok()
}
