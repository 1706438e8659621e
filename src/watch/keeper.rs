//! The slow half of watching: saving, writing maps, pruning and counting.

use super::Counters;
use crate::env::Env;
use crate::error::{Context, Result};
use crate::history::Identity;
use crate::log;
use crate::module::Module;
use crate::observe::{self, Observation};
use crate::placement::distinct;
use crate::process::modules;
use crate::reason::Reason;
use crate::stock_perf::map::{MapContent, MapState};
use crate::store::gc::{self, Policy};
use crate::store::perf_map::{self, Access};
use crate::sys::atomic::{Draft, cannot_write};
use crate::sys::clock;
use std::io::Write;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

pub(super) enum Job {
    Process {
        seen: Box<Observation>,
        remapped: bool,
        write_map: bool,
    },
    /// The process mapped no file in this time.
    Quiet(Box<Identity>, Range<i64>),
    Modules,
    Tick,
    /// Answered once every earlier job is done.
    Flush(std::sync::mpsc::Sender<()>),
}

/// What to do besides saving snapshots.
#[derive(Default)]
pub(crate) struct Upkeep {
    pub maps: Option<Access>,
    pub pruning: Option<Policy>,
    pub metrics: Option<PathBuf>,
    /// Whether to say what is saved and what is missing.
    pub narrate: bool,
}

pub(super) struct Keeper<'a> {
    env: &'a Env,
    upkeep: Upkeep,
    counters: &'a Counters,
    /// Whether the store may have changed size since it was measured.
    grown: bool,
    next_ageing: Instant,
    metrics: String,
    /// The last look at the kernel's modules: its time, and what it showed.
    modules: Option<(i64, Vec<Module>)>,
}

impl<'a> Keeper<'a> {
    pub fn new(env: &'a Env, upkeep: Upkeep, counters: &'a Counters) -> Self {
        Self {
            env,
            upkeep,
            counters,
            grown: true,
            next_ageing: Instant::now() + Duration::from_secs(60),
            metrics: String::new(),
            modules: None,
        }
    }

    pub fn serve(mut self, jobs: &Receiver<Job>) {
        for job in [Job::Modules].into_iter().chain(jobs).chain([Job::Tick]) {
            let result = match job {
                Job::Process { seen, remapped, write_map } => self.keep(&seen, remapped, write_map && !seen.exited),
                Job::Quiet(process, time) => observe::save_quiet(self.env, &process, time).map(drop),
                Job::Flush(done) => done.send(()).or(Ok(())),
                Job::Modules => self.look_at_modules(),
                Job::Tick => self.look_at_modules().and(self.prune()).and(self.write_metrics()),
            };
            if let Err(error) = result {
                Counters::add(&self.counters.errors, 1);
                log::setback(&error);
            }
        }
    }

    fn keep(&mut self, seen: &Observation, remapped: bool, write_map: bool) -> Result<()> {
        let Identity { id, comm, .. } = &seen.identity;
        let saved = observe::save(self.env, seen, remapped);
        if saved.as_ref().is_ok_and(|changed| *changed) {
            self.grown = true;
            Counters::add(&self.counters.snapshots, 1);
            log::debug(format!("saved pid {} ({comm})", id.pid));
        }
        let misses = seen
            .regions
            .iter()
            .filter_map(|region| Some((&region.mapping.name, region.outcome.as_ref().err()?.reason)));
        for (name, reason) in
            misses.filter(|(_, reason)| !matches!(reason, Reason::Anonymous | Reason::NotElf) && !seen.exited)
        {
            Counters::add(&self.counters.missing, 1);
            if self.upkeep.narrate {
                log::warn(format!("{name} in {comm}: {reason}; {}", reason.next_step(self.env.locator.taken())));
            }
        }
        if let Some(access) = self.upkeep.maps.filter(|_| write_map && seen.runs_code()) {
            let state = MapContent::of(&crate::follow::with_jit(self.env, seen.clone())).publish(
                self.env,
                &perf_map::path(id.pid),
                Some(&seen.process),
                access,
            )?;
            if state == MapState::Written {
                self.grown = true;
                Counters::add(&self.counters.maps, 1);
                self.env.keep_tables(&distinct(seen.placements()));
            }
        }
        saved.map(drop)
    }

    fn look_at_modules(&mut self) -> Result<()> {
        let (time, loaded) = (clock::now(), modules::loaded(&self.env.proc));
        if self.modules.as_ref().map_or(&[][..], |(_, known)| known) != loaded {
            let store = self.env.store()?;
            store.writer()?.put_modules(&loaded, self.modules.as_ref()).context(|| store.failure())?;
        }
        self.modules = Some((time, loaded));
        Ok(())
    }

    fn prune(&mut self) -> Result<()> {
        self.grown |= self.env.store().is_ok_and(|store| store.take_added() > 0);
        let ageing = Instant::now() >= self.next_ageing;
        let Some(policy) = self.upkeep.pruning.filter(|_| std::mem::take(&mut self.grown) || ageing) else {
            return Ok(());
        };
        let store = self.env.store()?;
        let mut size = gc::size(store);
        if ageing || size > policy.max_size {
            self.next_ageing = Instant::now() + Duration::from_secs(600);
            // Below the cap by some way, so that the next process does not start this again.
            let max_size = if size > policy.max_size { policy.max_size / 10 * 9 } else { policy.max_size };
            size = gc::prune(store, None, Policy { max_size, ..policy })?.store_bytes;
        }
        Counters::set(&self.counters.store_bytes, size);
        Ok(())
    }

    fn write_metrics(&mut self) -> Result<()> {
        let text = self.counters.text();
        let Some(path) = self.upkeep.metrics.as_ref().filter(|_| text != self.metrics) else { return Ok(()) };
        let write = || {
            let mut draft = Draft::beside(path)?;
            draft.file().write_all(text.as_bytes())?;
            // The exporter runs as another user.
            draft.set_mode(0o644)?;
            draft.replace(path)
        };
        write().context(|| cannot_write(path)).map(|()| self.metrics = text)
    }
}
