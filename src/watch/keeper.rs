//! The slow half of watching: saving, writing maps, pruning and counting.

use super::Counters;
use super::pruning::Pruning;
use crate::env::Env;
use crate::error::{Context, Result};
use crate::history::Identity;
use crate::id::ProcessId;
use crate::log;
use crate::observe::{self, Observation};
use crate::placement::distinct;
use crate::process::modules::Listing;
use crate::reason::Reason;
use crate::stock_perf::map::{MapContent, MapState};
use crate::store::Store;
use crate::store::gc::Policy;
use crate::store::perf_map::{self, Access};
use crate::sys::atomic::{Draft, cannot_write};
use crate::sys::deadline::paced;
use indexmap::IndexMap;
use std::collections::VecDeque;
use std::io::Write;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

/// Something to write about one process.
pub(super) enum Save {
    Look {
        seen: Box<Observation>,
        remapped: bool,
        write_map: bool,
    },
    /// It mapped no file in this time.
    Quiet(Box<Identity>, Range<i64>),
}

impl Save {
    fn process(&self) -> ProcessId {
        match self {
            Self::Look { seen, .. } => seen.identity.id,
            Self::Quiet(process, _) => process.id,
        }
    }
}

pub(super) enum Job {
    Save(Save),
    /// The kernel's modules have changed: the look that showed it, and the one before.
    Modules(Listing, Option<Listing>),
    Tick,
    /// Answered once every earlier job is done.
    Flush(std::sync::mpsc::Sender<()>),
}

/// How many looks may wait in one queue. Each holds a descriptor for its process.
pub(super) fn queue_length() -> usize {
    (crate::sys::process::file_limit() / 16).clamp(1, 512)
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
    pruning: Option<Pruning>,
    /// What could not be written yet, in order for each process, and when to try again.
    unsaved: IndexMap<ProcessId, VecDeque<Save>>,
    /// The same for the modules, of which only the latest listing waits.
    modules: Option<(Listing, Option<Listing>)>,
    next_try: Instant,
    metrics: String,
}

impl<'a> Keeper<'a> {
    pub fn new(env: &'a Env, upkeep: Upkeep, counters: &'a Counters) -> Self {
        let (pruning, (unsaved, modules, metrics)) = (upkeep.pruning.map(Pruning::new), Default::default());
        Self { env, upkeep, counters, pruning, unsaved, modules, next_try: Instant::now(), metrics }
    }

    pub fn serve(mut self, jobs: &Receiver<Job>) {
        for job in jobs {
            match job {
                Job::Save(save) => self.add(save),
                Job::Modules(now, before) => {
                    self.modules = Some((now, before.filter(|_| self.modules.is_none())));
                    self.save_modules();
                }
                Job::Flush(done) => _ = done.send(()),
                Job::Tick => self.tick(),
            }
        }
        self.next_try = Instant::now();
        self.tick();
    }

    fn succeeded(&self, result: Result<()>) -> bool {
        result.inspect_err(|_| Counters::add(&self.counters.errors, 1)).inspect_err(log::setback).is_ok()
    }

    fn add(&mut self, mut save: Save) {
        let id = save.process();
        if self.unsaved.contains_key(&id) || !self.save(&mut save) {
            self.unsaved.entry(id).or_default().push_back(save);
            if self.unsaved.values().map(VecDeque::len).sum::<usize>() > 2 * queue_length() {
                // One that runs for long is worth more than the latest of many short ones.
                let has_ended = |saves: &VecDeque<Save>| {
                    !saves.iter().any(|save| matches!(save, Save::Look { seen, .. } if seen.process.is_alive()))
                };
                let longest = || (0..self.unsaved.len()).max_by_key(|&index| self.unsaved[index].len());
                let index = self.unsaved.values().position(has_ended).or_else(longest).unwrap_or(0);
                self.unsaved[index].pop_front();
                self.unsaved.retain(|_, saves| !saves.is_empty());
                Counters::add(&self.counters.missed, 1);
            }
        }
    }

    /// Stops at the first failure, and lets another process go first the next time.
    fn try_again(&mut self) {
        self.save_modules();
        // At the start there may have been no room for them.
        if self.pruning.is_some() {
            self.succeeded(self.env.save_kallsyms());
        }
        while let Some((id, mut saves)) = self.unsaved.shift_remove_index(0) {
            while saves.front_mut().is_some_and(|save| self.save(save)) {
                saves.pop_front();
            }
            if !saves.is_empty() {
                self.unsaved.insert(id, saves);
                return;
            }
        }
    }

    fn tick(&mut self) {
        let pruned = self.prune();
        if self.next_try <= Instant::now() {
            self.next_try = paced(20, Duration::ZERO..Duration::from_secs(10), || self.try_again());
        }
        Counters::set(&self.counters.unsaved, self.unsaved.len() as u64);
        let written = self.write_metrics();
        self.succeeded(pruned.and(written));
    }

    fn save(&self, save: &mut Save) -> bool {
        self.succeeded(match save {
            Save::Look { seen, remapped, write_map } => self.keep(seen, *remapped, *write_map && !seen.exited),
            Save::Quiet(process, _) if !self.has_room_for(process.id) => Ok(()),
            Save::Quiet(process, time) => observe::save_quiet(self.env, process, time.clone()).map(drop),
        })
    }

    fn has_room_for(&self, process: ProcessId) -> bool {
        self.pruning.as_ref().is_none_or(|pruning| pruning.has_room_for(process))
    }

    fn keep(&self, seen: &Observation, remapped: bool, write_map: bool) -> Result<()> {
        let Identity { id, comm, .. } = &seen.identity;
        let saved = if self.has_room_for(*id) { observe::save(self.env, seen, remapped) } else { Ok(false) };
        if saved.as_ref().is_ok_and(|changed| *changed) {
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
                Counters::add(&self.counters.maps, 1);
                self.env.keep_tables(&distinct(seen.placements()));
            }
        }
        saved.map(drop)
    }

    fn save_modules(&mut self) {
        let Some((now, before)) = &self.modules else { return };
        let put = |store: &Store| store.writer()?.put_modules(now, before.as_ref()).context(|| store.failure());
        if self.succeeded(self.env.store().and_then(put)) {
            self.modules = None;
        }
    }

    fn prune(&mut self) -> Result<()> {
        let Some(pruning) = &mut self.pruning else { return Ok(()) };
        pruning.step(self.env.store()?).map(|()| Counters::set(&self.counters.store_bytes, pruning.size))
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
