//! The slow half of watching: saving, writing maps, pruning and counting.

use super::super::capture::{MapContent, MapState, runs_code};
use crate::error::{Context, Result};
use crate::log;
use crate::reason::Reason;
use crate::resolve::{Observation, Resolver, distinct};
use crate::store::gc::{self, Policy};
use crate::store::perf_map::{self, Access};
use crate::store::snapshot::Identity;
use crate::symbols::Binary;
use crate::sys::atomic::Draft;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

pub(super) enum Job {
    Process {
        seen: Box<Observation>,
        remapped: bool,
        write_map: bool,
    },
    JitMap(Identity, Arc<Binary>),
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

#[derive(Default)]
pub(in crate::ops) struct Counters {
    pub processes: AtomicU64,
    pub snapshots: AtomicU64,
    pub maps: AtomicU64,
    pub missing: AtomicU64,
    pub skipped: AtomicU64,
    pub lost_events: AtomicU64,
    pub injected: AtomicU64,
    pub errors: AtomicU64,
    pub store_bytes: AtomicU64,
}

impl Counters {
    pub fn add(counter: &AtomicU64, count: u64) {
        counter.fetch_add(count, Relaxed);
    }

    pub fn set(gauge: &AtomicU64, value: u64) {
        gauge.store(value, Relaxed);
    }

    /// In Prometheus's text format.
    fn text(&self) -> String {
        let all = [
            ("processes", &self.processes, "Processes being watched."),
            ("store_bytes", &self.store_bytes, "Size of the store."),
            ("snapshots_total", &self.snapshots, "Snapshots written."),
            ("maps_total", &self.maps, "Map files written."),
            ("missing_total", &self.missing, "Mappings whose binary was not found."),
            ("skipped_total", &self.skipped, "Looks at a process that were refused."),
            ("lost_events_total", &self.lost_events, "Records that the kernel dropped."),
            ("injected_total", &self.injected, "Recordings fixed."),
            ("errors_total", &self.errors, "Writes that failed."),
        ];
        let lines = all.map(|(name, value, help)| {
            let (kind, name) =
                (if name.ends_with("_total") { "counter" } else { "gauge" }, format!("perfmap_gen_{name}"));
            format!("# HELP {name} {help}\n# TYPE {name} {kind}\n{name} {}\n", value.load(Relaxed))
        });
        lines.concat()
    }
}

pub(super) struct Keeper<'a> {
    resolver: &'a Resolver,
    upkeep: Upkeep,
    counters: &'a Counters,
    /// Whether the store may have changed size since it was measured.
    grown: bool,
    next_ageing: Instant,
    metrics: String,
}

impl<'a> Keeper<'a> {
    pub fn new(resolver: &'a Resolver, upkeep: Upkeep, counters: &'a Counters) -> Self {
        Self {
            resolver,
            upkeep,
            counters,
            grown: true,
            next_ageing: Instant::now() + Duration::from_secs(60),
            metrics: String::new(),
        }
    }

    pub fn serve(mut self, jobs: &Receiver<Job>) {
        for job in jobs.iter().chain([Job::Tick]) {
            let result = match job {
                Job::Process { seen, remapped, write_map } => self.keep(&seen, remapped, write_map && !seen.exited),
                Job::JitMap(owner, map) => {
                    self.resolver.save_jit_map(&owner, &map).map(|changed| self.grown |= changed)
                }
                Job::Flush(done) => done.send(()).or(Ok(())),
                Job::Tick => self.prune().and(self.write_metrics()),
            };
            if let Err(error) = result {
                Counters::add(&self.counters.errors, 1);
                log::setback(&error);
            }
        }
    }

    fn keep(&mut self, seen: &Observation, remapped: bool, write_map: bool) -> Result<()> {
        let Identity { id, comm, .. } = &seen.identity;
        let saved = self.resolver.save(seen, remapped);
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
                log::warn(format!("{name} in {comm}: {reason}; {}", reason.advice()));
            }
        }
        if let Some(access) = self.upkeep.maps.filter(|_| write_map && runs_code(seen)) {
            let state =
                MapContent::of(seen).publish(self.resolver, &perf_map::path(id.pid), Some(&seen.process), access)?;
            if state == MapState::Written {
                self.grown = true;
                Counters::add(&self.counters.maps, 1);
                self.resolver.keep_tables(&distinct(seen.placements()));
            }
        }
        saved.map(drop)
    }

    fn prune(&mut self) -> Result<()> {
        let ageing = Instant::now() >= self.next_ageing;
        let Some(policy) = self.upkeep.pruning.filter(|_| std::mem::take(&mut self.grown) || ageing) else {
            return Ok(());
        };
        let store = self.resolver.store()?;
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
        write().context(|| super::super::cannot_write(path)).map(|()| self.metrics = text)
    }
}
