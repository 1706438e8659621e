//! `perfmap-gen watch`: keeps what a recording will need, for as long as it runs.

use super::Outcome;
use crate::env::Env;
use crate::error::{Context, Error, ErrorKind, Result};
use crate::id::Stamp;
use crate::log;
use crate::process::select::Selector;
use crate::recording::switched_files;
use crate::stock_perf::{self, Route};
use crate::sys::process::Signals;
use crate::text::count;
use crate::watch::{self, Counters, Upkeep};
use rustc_hash::FxHashSet;
use rustix::fs::XattrFlags;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

pub(crate) struct Request {
    pub selector: Selector,
    pub upkeep: Upkeep,
    pub once: bool,
    pub interval: Duration,
    pub inject_dir: Option<PathBuf>,
}

/// Fixes each finished file once. `done` holds those that this run has dealt with.
fn inject_finished(env: &Env, folder: &Path, done: &mut FxHashSet<(PathBuf, i64)>, counters: &Counters) {
    // For the next run, which would otherwise read every old file again.
    const MARK: &str = "user.perfmap-gen.injected";
    let files = switched_files(folder);
    done.retain(|(path, _)| files.binary_search(path).is_ok());
    for path in files {
        let Ok(modified) = std::fs::metadata(&path).map(|meta| Stamp::from(&meta).modified) else { continue };
        let marked = || rustix::fs::getxattr(&path, MARK, &mut [0u8; 8]).is_ok();
        if done.contains(&(path.clone(), modified)) || marked() || stock_perf::write::is_being_written(env, &path) {
            continue;
        }
        match stock_perf::in_place(env, &path, Route::Cache, |_| Ok(())) {
            Ok(summary) => {
                _ = rustix::fs::setxattr(&path, MARK, b"1", XattrFlags::empty());
                Counters::add(&counters.injected, 1);
                summary.tell(&path.display().to_string());
            }
            // perf has dropped it, under --switch-max-files.
            Err(_) if !path.exists() => {}
            Err(error) => {
                Counters::add(&counters.errors, 1);
                log::setback(&error);
            }
        }
        done.insert((path, modified));
    }
}

pub(crate) fn run(env: &Env, request: Request) -> Result<Outcome> {
    let Request { selector, upkeep, once, interval, inject_dir } = request;
    let signals = Signals::catch().context(|| "cannot set up signals".into())?;
    if let Some(folder) = &inject_dir {
        std::fs::read_dir(folder).context(|| format!("cannot open --inject-dir {}", folder.display()))?;
    }
    let (processes, ends_with_them) = (selector.list(&env.proc, true)?, !selector.is_open());
    selector
        .missing(&env.proc)
        .filter(|_| !once)
        .into_iter()
        .for_each(|missing| log::setback(&missing.detail("waiting for it")));
    env.save_kallsyms().or_else(|error| if error.kind == ErrorKind::NoSpace && !once { Ok(()) } else { Err(error) })?;
    let (errors, gaps) = watch::with_tracker(env, selector.clone(), upkeep, interval, |tracker| {
        if !once {
            tracker.listen(&processes, false);
        }
        // Listed again, for those that started before the kernel was listening.
        let processes = if once { processes } else { selector.list(&env.proc, true).unwrap_or(processes) };
        tracker.add(&processes);
        log::info(format!("{} {}", if once { "looked at" } else { "watching" }, count(processes.len(), "process")));
        drop(processes);
        let (counters, (running, stopped)) = (tracker.counters, mpsc::channel::<()>());
        std::thread::scope(|scope| {
            if let Some(folder) = &inject_dir {
                scope.spawn(move || {
                    let mut done = FxHashSet::default();
                    while stopped.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
                        inject_finished(env, folder, &mut done, counters);
                    }
                    inject_finished(env, folder, &mut done, counters);
                });
            }
            crate::sys::process::hurry();
            while !(once || signals.stop_requested() || (ends_with_them && tracker.is_idle() && inject_dir.is_none())) {
                tracker.step(&[signals.as_fd()], interval);
            }
            drop(running);
        });
        tracker.flush();
        Ok((counters.errors.load(Relaxed), counters.missing.load(Relaxed) + counters.skipped.load(Relaxed)))
    })?;
    if once && errors > 0 {
        return Err(Error::new(format!("{} failed", count(errors, "write"))).help("see the warnings above"));
    }
    Ok(Outcome::complete_if(!once || gaps == 0))
}
