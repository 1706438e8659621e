//! Keeps track of the selected processes, and scans each when its mappings change.
//!
//! The [`Tracker`] learns of a change in two ways. The kernel reports forks, execs and mappings as they happen
//! ([`events`]). At each [`tick`] the tracker also lists /proc, which is all that it has if it may not have those
//! reports. Either way, [`selection`] decides whether a process is tracked, and [`scanning`] scans it and hands the
//! result to the [`workers`]. A scan that would take long is left to [`comparisons`].

mod comparisons;
mod events;
mod quiet;
mod scanning;
mod selection;
mod tick;
mod tracked;
mod workers;

use super::dead_maps::DeadMaps;
use super::jits::JitWatcher;
use super::keeper::{Keeper, Upkeep, queue_length};
use super::{Counters, log_saver};
use crate::base::error::Result;
use crate::base::id::Digest;
use crate::capture::env::Env;
use crate::proc::events::EventRings;
use crate::proc::modules::ModuleScan;
use crate::proc::procfs::Slot;
use crate::proc::select::{Chosen, Selector};
use crate::sys::perf_event;
use crate::sys::process::RaisedPriority;
use comparisons::Comparisons;
use rustc_hash::FxHashMap;
use std::os::fd::BorrowedFd;
use std::sync::mpsc;
use std::time::{Duration, Instant};
use tracked::Tracked;
use workers::Workers;

/// No scan is ever put off for as long as this.
const BEYOND_ANY_DELAY: Duration = Duration::from_secs(3600);
/// How often we ask whether a comparison has ended.
const COMPARISON_POLL: Duration = Duration::from_millis(5);

/// What is lost if a selected process ends before its next whole scan.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Unscanned {
    /// It had ended when we heard of it, but no mapping of a file has been reported for it so far.
    Nothing,
    /// It has mapped a file since its last whole scan.
    MappedFile,
}

pub(crate) struct Tracker<'a> {
    env: &'a Env,
    selector: Selector,
    workers: Workers,
    comparisons: Comparisons,
    pub counters: &'a Counters,
    /// The kernel's reports. Without them, each tick polls.
    events: Option<EventRings>,
    tracked: FxHashMap<Slot, Tracked>,
    /// The processes that are not selected, with their fingerprints if we poll.
    passed_over: FxHashMap<Slot, Option<Digest>>,
    /// When to scan each process that the kernel has reported on.
    due: FxHashMap<Slot, Instant>,
    unscanned: FxHashMap<Slot, Unscanned>,
    /// Our own children, such as perf, which are never selected. The value says whether their descendants are.
    launchers: FxHashMap<Slot, bool>,
    /// The selected containers, and when they were looked up.
    containers: Chosen,
    containers_found_at: Instant,
    writes_maps: bool,
    dead_maps: DeadMaps,
    /// The time between ticks.
    interval: Duration,
    next_tick: Instant,
    /// Whether the kernel has dropped records since the last tick.
    lost_events: bool,
    /// When the kernel's records were last read.
    events_read_at: i64,
    modules: Option<ModuleScan>,
    /// A scan waits for the processor dozens of times, and on a busy machine each wait takes milliseconds.
    /// The first scans, of the processes that were there before, are not urgent.
    priority: Option<RaisedPriority>,
}

/// Runs `work` with a tracker, and returns once all its scans are saved.
pub(crate) fn with_tracker<T>(
    env: &Env,
    selector: Selector,
    upkeep: Upkeep,
    interval: Duration,
    work: impl FnOnce(&mut Tracker<'_>) -> Result<T>,
) -> Result<T> {
    env.locator.hints.slow.use_only_for(Default::default());
    let counters = &Counters::default();
    let (to_keeper, keeper_jobs) = mpsc::sync_channel(queue_length());
    let writes_maps = upkeep.maps.is_some();
    let now = Instant::now();
    std::thread::scope(|scope| {
        let keeper = Keeper::new(env, upkeep, counters);
        scope.spawn(move || keeper.serve(&keeper_jobs));
        let (to_log_saver, log_jobs) = mpsc::channel();
        scope.spawn(move || log_saver::serve(env, counters, &log_jobs));
        let (to_jit_watcher, jit_jobs) = mpsc::sync_channel(queue_length());
        let jit_watcher = JitWatcher::new(to_log_saver, interval);
        scope.spawn(move || jit_watcher.serve(&jit_jobs));

        let containers = selector.chosen(&env.proc);
        let mut tracker = Tracker {
            env,
            selector,
            workers: Workers::new(to_keeper, to_jit_watcher),
            comparisons: Comparisons::start(env, scope),
            counters,
            events: None,
            tracked: FxHashMap::default(),
            passed_over: FxHashMap::default(),
            due: FxHashMap::default(),
            unscanned: FxHashMap::default(),
            launchers: FxHashMap::default(),
            containers,
            containers_found_at: now,
            writes_maps,
            dead_maps: DeadMaps::default(),
            interval,
            next_tick: now + interval,
            lost_events: false,
            events_read_at: 0,
            modules: None,
            priority: None,
        };
        tracker.scan_modules();
        let result = work(&mut tracker);
        tracker.finish();
        result
    })
}

impl Tracker<'_> {
    pub fn is_idle(&self) -> bool {
        self.tracked.is_empty()
    }

    /// Waits until there is something to do, one of `others` is readable or `limit` has passed. Then it does what
    /// is due, and says whether that included a tick.
    pub fn step(&mut self, others: &[BorrowedFd<'_>], limit: Duration) -> bool {
        self.priority.get_or_insert_with(RaisedPriority::new);
        let scans = self.due.values().copied();
        let next = scans.fold(self.next_tick, Instant::min);
        let mut limit = limit.min(next.saturating_duration_since(Instant::now()));
        if self.comparisons.running.is_some() {
            limit = limit.min(COMPARISON_POLL);
        }
        match &self.events {
            Some(events) => events.wait(others, limit),
            None => perf_event::wait(&[], others, limit),
        }
        self.read_events();
        if let Some((comparison, result)) = self.comparisons.take_ended() {
            self.submit_comparison(&comparison, result);
        }
        self.scan_due(Instant::now());
        let is_tick_due = Instant::now() >= self.next_tick;
        if is_tick_due {
            self.tick();
            self.next_tick = Instant::now() + self.interval;
        }
        self.comparisons.begin_next();
        is_tick_due
    }

    /// Has the store pruned and the metrics written now, and not at the next tick.
    pub fn do_upkeep(&self) {
        self.workers.tick();
    }

    /// Waits until all the scans so far are saved, and the JIT logs too.
    pub fn flush(&self) {
        self.workers.flush();
    }

    /// A function by which another thread can do the same as [`Self::flush`].
    pub fn flusher(&self) -> impl Fn() + use<> {
        let workers = self.workers.clone();
        move || workers.flush()
    }

    /// Scans every process that the kernel has reported on, without waiting for its turn.
    pub fn catch_up(&mut self) {
        self.read_events();
        self.scan_due(Instant::now() + BEYOND_ANY_DELAY);
        self.finish_comparisons();
    }

    /// Makes the last scans. Dropping the tracker then closes the workers' queues, which ends their threads.
    fn finish(mut self) {
        self.scan_modules();
        self.catch_up();
        Counters::set(&self.counters.processes, self.tracked.len() as u64);
        for tracked in self.tracked.values_mut() {
            tracked.end_quiet_time(self.events_read_at, &self.workers);
        }
    }
}
