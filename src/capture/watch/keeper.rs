//! The slow half of watching: saving scans, writing maps, pruning the store and writing the metrics.

use super::Counters;
use super::map_pace::{self, MapPace};
use super::pruning::Pruning;
use crate::base::error::{Context, Result};
use crate::base::id::ProcessId;
use crate::base::log;
use crate::base::reason::Reason;
use crate::capture::env::Env;
use crate::capture::map::{MapContent, MapState};
use crate::capture::scan::{self, ProcessScan};
use crate::proc::modules::ModuleScan;
use crate::resolve::snapshot::Identity;
use crate::store::gc::Policy;
use crate::store::perf_map::{self, Access};
use crate::symbols::mapped_binary::distinct;
use crate::sys::atomic::{AtomicFile, cannot_write};
use crate::sys::deadline::paced;
use crate::sys::process::file_limit;
use indexmap::IndexMap;
use std::collections::VecDeque;
use std::io::{self, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

/// Retrying failed writes may take one part in this many of a processor's time.
const RETRY_SHARE: u32 = 20;
const BETWEEN_RETRIES: Range<Duration> = Duration::ZERO..Duration::from_secs(10);

#[derive(Clone, Copy)]
pub(super) struct SaveOptions {
    /// Whether to keep a scan that shows nothing new. Its time is evidence once the kernel has reported a mapping.
    pub keep_if_unchanged: bool,
    pub write_map: bool,
}

/// Something to write about one process.
pub(super) enum Save {
    Scan(Box<ProcessScan>, SaveOptions),
    /// The process mapped no file in this time.
    Quiet(Box<Identity>, Range<i64>),
}

impl Save {
    fn process(&self) -> ProcessId {
        match self {
            Self::Scan(scan, _) => scan.identity.id,
            Self::Quiet(process, _) => process.id,
        }
    }

    fn is_scan_of_running_process(&self) -> bool {
        matches!(self, Self::Scan(scan, _) if scan.process.is_alive())
    }
}

/// A listing of the kernel's modules that differs from the one before it.
pub(super) struct ModuleUpdate {
    pub now: ModuleScan,
    pub before: Option<ModuleScan>,
}

pub(super) enum KeeperJob {
    Save(Save),
    Modules(ModuleUpdate),
    /// Prune, retry what failed, and write the metrics.
    Tick,
    /// Answer once every earlier job is done.
    Flush(Sender<()>),
}

/// How many scans may wait in one queue. Each holds a descriptor for its process.
pub(super) fn queue_length() -> usize {
    (file_limit() / 16).clamp(1, 512)
}

/// What to do besides saving snapshots.
#[derive(Default)]
pub(crate) struct Upkeep {
    /// Who may read the map files, if any are to be written.
    pub maps: Option<Access>,
    /// Whether to write a map also where perf would not read it.
    pub all_maps: bool,
    pub pruning: Option<Policy>,
    /// The file to write the counters to.
    pub metrics: Option<PathBuf>,
    /// Whether to warn of each binary that is missing.
    pub warn_of_missing: bool,
}

pub(super) struct Keeper<'a> {
    env: &'a Env,
    upkeep: Upkeep,
    counters: &'a Counters,
    pruning: Option<Pruning>,
    map_pace: MapPace,
    /// What could not be written yet, in order for each process.
    unsaved: IndexMap<ProcessId, VecDeque<Save>>,
    /// The same for the modules, of which only the latest listing waits.
    unsaved_modules: Option<ModuleUpdate>,
    next_retry: Instant,
    /// What the metrics file holds.
    metrics: String,
}

impl<'a> Keeper<'a> {
    pub fn new(env: &'a Env, upkeep: Upkeep, counters: &'a Counters) -> Self {
        Self {
            env,
            pruning: upkeep.pruning.map(Pruning::new),
            map_pace: MapPace::default(),
            upkeep,
            counters,
            unsaved: IndexMap::new(),
            unsaved_modules: None,
            next_retry: Instant::now(),
            metrics: String::new(),
        }
    }

    /// Runs until the queue is closed, and then gives what has failed one more try.
    pub fn serve(mut self, jobs: &Receiver<KeeperJob>) {
        for job in jobs {
            match job {
                KeeperJob::Save(save) => self.save_or_queue(save),
                KeeperJob::Modules(update) => self.update_modules(update),
                KeeperJob::Flush(done) => _ = done.send(()),
                KeeperJob::Tick => self.tick(),
            }
        }
        self.write_postponed_maps(Instant::now() + map_pace::LONGEST_REST);
        self.next_retry = Instant::now();
        self.tick();
    }

    fn tick(&mut self) {
        self.write_postponed_maps(Instant::now());
        let pruned = self.prune();
        if self.next_retry <= Instant::now() {
            self.next_retry = paced(RETRY_SHARE, BETWEEN_RETRIES, || self.retry());
        }
        Counters::set(&self.counters.unsaved, self.unsaved.len() as u64);
        let written = self.write_metrics();
        self.counters.report(pruned.and(written));
    }

    fn save_or_queue(&mut self, save: Save) {
        let id = save.process();
        // It must not overtake what is waiting for the same process.
        if !self.unsaved.contains_key(&id) && self.save(&save) {
            return;
        }
        self.unsaved.entry(id).or_default().push_back(save);
        let waiting: usize = self.unsaved.values().map(VecDeque::len).sum();
        if waiting > 2 * queue_length() {
            let index = self.least_valuable_queue();
            self.unsaved[index].pop_front();
            self.unsaved.retain(|_, saves| !saves.is_empty());
            Counters::add(&self.counters.missed, 1);
        }
    }

    /// The first queue whose process has ended, or else the longest. A process that runs for long is worth more
    /// than the latest of many short ones.
    fn least_valuable_queue(&self) -> usize {
        for (index, saves) in self.unsaved.values().enumerate() {
            if !saves.iter().any(Save::is_scan_of_running_process) {
                return index;
            }
        }
        let longest = (0..self.unsaved.len()).max_by_key(|&index| self.unsaved[index].len());
        longest.unwrap_or(0)
    }

    /// Tries the failed writes again. It stops at the first failure, and lets another process go first next time.
    fn retry(&mut self) {
        self.save_modules();
        // At the start there may have been no room for the kernel's symbols.
        if self.pruning.is_some() {
            self.counters.report(self.env.save_kallsyms());
        }
        while let Some((id, mut saves)) = self.unsaved.shift_remove_index(0) {
            while let Some(save) = saves.front() {
                if !self.save(save) {
                    self.unsaved.insert(id, saves);
                    return;
                }
                saves.pop_front();
            }
        }
    }

    /// Says whether it succeeded.
    fn save(&mut self, save: &Save) -> bool {
        let result = match save {
            Save::Scan(scan, options) => self.save_scan(scan, *options),

            Save::Quiet(process, time) => {
                scan::save_quiet(self.env, process, time.clone()).map(drop)
            }
        };
        self.counters.report(result)
    }

    /// Adds a scan to its snapshot, and writes the map file even if that fails.
    fn save_scan(&mut self, scan: &ProcessScan, options: SaveOptions) -> Result<()> {
        let Identity { id, comm, .. } = &scan.identity;
        let has_changed = scan::save(self.env, scan, options.keep_if_unchanged);
        if let Ok(true) = has_changed {
            Counters::add(&self.counters.snapshots, 1);
            log::debug(format!("saved pid {} ({comm})", id.pid));
        }
        if !scan.exited {
            self.count_missing_binaries(scan);
            if options.write_map && scan.runs_code() && !self.map_pace.postpones(scan) {
                self.write_map(scan)?;
            }
        }
        has_changed.map(drop)
    }

    fn count_missing_binaries(&self, scan: &ProcessScan) {
        for region in &scan.regions {
            let Err(miss) = &region.outcome else {
                continue;
            };
            let reason = miss.reason;
            if matches!(reason, Reason::Anonymous | Reason::NotElf) {
                continue;
            }
            Counters::add(&self.counters.missing, 1);
            if self.upkeep.warn_of_missing {
                log::warn(format!(
                    "{} in {}: {reason}; {}",
                    region.mapping.name,
                    scan.identity.comm,
                    reason.next_step(self.env.locator.taken())
                ));
            }
        }
    }

    fn write_postponed_maps(&mut self, due_by: Instant) {
        for scan in self.map_pace.take_due(due_by) {
            let written = self.write_map(&scan);
            self.counters.report(written);
        }
    }

    fn write_map(&mut self, scan: &ProcessScan) -> Result<()> {
        let Some(access) = self.upkeep.maps else {
            return Ok(());
        };
        if perf_map::is_foreign(&scan.process) {
            return Ok(());
        }
        let mut scan = self.map_pace.with_jit(self.env, scan);
        let pid = scan.identity.id.pid;
        // A map that is there already must not go on naming a program that the process has left.
        let is_wanted = self.upkeep.all_maps
            || MapContent::is_read_by_perf(&scan)
            || perf_map::our_map(pid).is_some();
        if !is_wanted {
            return Ok(());
        }
        scan::add_saved_debug_files(self.env, &mut scan);
        match MapContent::of(&scan).publish(self.env, pid, Some(&scan.process), access)? {
            MapState::Written => {
                Counters::add(&self.counters.maps, 1);
                self.env.keep_tables(&distinct(scan.binaries()));
            }
            MapState::Withheld => log::warn(
                "the processes of other users get no map, since we may not give them one; \
                 run with CAP_CHOWN and CAP_FOWNER, or with --no-map",
            ),
            MapState::Unchanged | MapState::LeftAlone => {}
        }
        Ok(())
    }

    fn update_modules(&mut self, mut update: ModuleUpdate) {
        // The listing before this one never reached the store, so the store cannot continue from it.
        if self.unsaved_modules.is_some() {
            update.before = None;
        }
        self.unsaved_modules = Some(update);
        self.save_modules();
    }

    fn save_modules(&mut self) {
        if let Some(update) = &self.unsaved_modules
            && self.counters.report(put_modules(self.env, update))
        {
            self.unsaved_modules = None;
        }
    }

    fn prune(&mut self) -> Result<()> {
        if let Some(pruning) = &mut self.pruning {
            pruning.step(self.env.store()?)?;
            Counters::set(&self.counters.store_bytes, pruning.size);
        }
        Ok(())
    }

    fn write_metrics(&mut self) -> Result<()> {
        let text = self.counters.text();
        if let Some(path) = &self.upkeep.metrics
            && text != self.metrics
        {
            replace_metrics_file(path, &text).context(|| cannot_write(path))?;
            self.metrics = text;
        }
        Ok(())
    }
}

fn put_modules(env: &Env, update: &ModuleUpdate) -> Result<()> {
    let store = env.store()?;
    let writer = store.writer()?;
    writer
        .put_modules(&update.now, update.before.as_ref())
        .context(|| store.failure())
}

fn replace_metrics_file(path: &Path, text: &str) -> io::Result<()> {
    let mut atomic_file = AtomicFile::beside(path)?;
    atomic_file.file().write_all(text.as_bytes())?;
    // The exporter runs as another user.
    atomic_file.set_mode(0o644)?;
    atomic_file.replace(path)
}
