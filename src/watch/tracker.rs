//! Keeps track of the selected processes, and looks at each when its mappings change.
//!
//! Looking is quick and must happen while the process lives. Copying its binaries is slow and can
//! wait, since the look leaves them open; the keeper does that on another thread.

use super::Counters;
use super::jits::{Jits, News};
use super::keeper::{Job, Keeper, Save, Upkeep, queue_length};
use crate::env::Env;
use crate::error::{ErrorKind, Result};
use crate::history::Identity;
use crate::id::{Digest, Pid, ProcessId};
use crate::log;
use crate::mapping::Backing;
use crate::observe::Observer;
use crate::perfdata::Raw;
use crate::perfdata::record::Change;
use crate::process::Process;
use crate::process::events::Events;
use crate::process::modules::Listing;
use crate::process::procfs::{Numbering, Slot};
use crate::process::select::{Chosen, Selector};
use crate::sys::clock;
use crate::sys::perf_event::{Attr, Scope, capability};
use rustc_hash::FxHashMap;
use std::os::fd::BorrowedFd;
use std::sync::mpsc::SyncSender;
use std::time::{Duration, Instant};

/// The time between ticks beside a recording.
pub(crate) const WHILE_RECORDING: Duration = Duration::from_millis(200);
/// Time for the dynamic loader to finish, so that one look is usually enough.
const SETTLE: Duration = Duration::from_millis(1);
/// Beyond this many threads, one event for each CPU is cheaper than one for each thread and CPU.
const MOST_FOLLOWED_THREADS: usize = 256;

struct Tracked {
    id: ProcessId,
    /// Whether to look at the next tick.
    stale: bool,
    /// Whether its map file is behind its snapshot.
    map_is_stale: bool,
    is_stub: bool,
    has_jit: bool,
    looks: u32,
    /// No look before this, so that a process that keeps mapping cannot take all our time.
    rest_until: Instant,
    fingerprint: Option<Digest>,
    code_fingerprint: Option<Digest>,
    /// Who it was at the last look and when that was, while the kernel has reported no mapping of a file since.
    quiet: Option<(Identity, i64)>,
}

pub(crate) struct Tracker<'a> {
    env: &'a Env,
    selector: Selector,
    jobs: SyncSender<Job>,
    jits: SyncSender<News>,
    pub counters: &'a Counters,
    events: Option<Events>,
    tracked: FxHashMap<Slot, Tracked>,
    /// The processes that are not selected, and their fingerprints when we poll.
    passed_over: FxHashMap<Slot, Option<Digest>>,
    /// When to look at those that the kernel has reported on.
    due: FxHashMap<Slot, Instant>,
    /// Whether a selected process has mapped a file since the last whole look. It may have ended before we heard of it.
    unseen: FxHashMap<Slot, bool>,
    /// Processes that are not selected, and whether their children are.
    parents: FxHashMap<Slot, bool>,
    containers: (Instant, Chosen),
    writes_maps: bool,
    interval: Duration,
    next_tick: Instant,
    lost_events: bool,
    /// When the kernel's records were last read.
    heard: i64,
    modules: Option<Listing>,
}

/// Runs `work` with a tracker, and returns once all that it saw is saved.
pub(crate) fn with_tracker<T>(
    env: &Env,
    selector: Selector,
    upkeep: Upkeep,
    interval: Duration,
    work: impl FnOnce(&mut Tracker<'_>) -> Result<T>,
) -> Result<T> {
    let (counters, (jobs, queue)) = (Counters::default(), std::sync::mpsc::sync_channel(queue_length()));
    let (writes_maps, now) = (upkeep.maps.is_some(), Instant::now());
    std::thread::scope(|scope| {
        let keeper = Keeper::new(env, upkeep, &counters);
        scope.spawn(move || keeper.serve(&queue));
        let ((jits, news), follower) =
            (std::sync::mpsc::sync_channel(queue_length()), Jits::new(env, &counters, interval));
        scope.spawn(move || follower.serve(&news));
        let (tracked, passed_over, due, unseen, parents) = Default::default();
        let (counters, containers, next_tick) = (&counters, (now, selector.chosen(&env.proc)), now + interval);
        let mut tracker = Tracker {
            env,
            selector,
            jobs,
            jits,
            counters,
            events: None,
            tracked,
            passed_over,
            due,
            unseen,
            parents,
            containers,
            writes_maps,
            interval,
            next_tick,
            lost_events: false,
            heard: 0,
            modules: None,
        };
        tracker.look_at_modules();
        let result = work(&mut tracker);
        tracker.finish();
        result
    })
}

impl Tracker<'_> {
    /// Asks the kernel to report on the selected processes and, if `children`, on the programs
    /// that this thread starts. Without that, each tick polls.
    pub fn listen(&mut self, processes: &[Process], children: bool) {
        let mut attr = Attr::dummy();
        attr.track_mappings();
        let threads = Events::threads_of(processes);
        let mut listen = || {
            if self.env.proc.numbering == Numbering::Given {
                return Err(std::io::Error::other("--proc shows another pid namespace"));
            }
            let mut events = Events::new(256 << 10, None)?;
            let broad = self.selector.is_open() || threads.len() > MOST_FOLLOWED_THREADS;
            match broad.then(|| events.add(attr, Scope::Everyone)) {
                Some(Ok(_)) => return Ok(events),
                Some(Err(error)) if self.selector.is_open() => return Err(error),
                _ => events.follow(attr, threads.iter().copied())?,
            };
            attr.start_at_exec();
            events.follow(attr, children.then_some(0)).map(|_| events)
        };
        self.events = listen().inspect_err(|error| {
            let (cause, interval, needed) = (crate::error::cause(error), self.interval, capability());
            log::info(format!("polling every {interval:?}, so shorter processes are missed: no events from the kernel ({cause}); {needed} would add them"));
        }).ok();
    }

    /// Never selects this child of ours, and selects its descendants if they are `wanted`.
    pub fn follow_children_of(&mut self, pid: Pid, wanted: bool) {
        self.parents.extend(self.env.proc.slot_of(pid).map(|slot| (slot, wanted)));
    }

    /// Selects a process, and looks at it at once.
    pub fn add(&mut self, processes: &[Process]) {
        let mut observer = Observer::default();
        for process in processes {
            self.track(process);
            self.look(process.slot, &mut observer, false, self.writes_maps);
        }
    }

    pub fn is_idle(&self) -> bool {
        self.tracked.is_empty()
    }

    fn track(&mut self, process: &Process) {
        if process.id.pid == std::process::id() && self.env.proc.numbering != Numbering::Given {
            return;
        }
        self.passed_over.remove(&process.slot);
        if self.tracked.get(&process.slot).is_none_or(|known| known.id != process.id) {
            self.drop_process(process.slot);
            let (id, rest_until) = (process.id, Instant::now());
            let fresh = Tracked {
                id,
                stale: true,
                map_is_stale: true,
                is_stub: false,
                has_jit: false,
                looks: 0,
                rest_until,
                fingerprint: None,
                code_fingerprint: None,
                quiet: None,
            };
            self.tracked.insert(process.slot, fresh);
        }
    }

    fn drop_process(&mut self, slot: Slot) {
        self.due.remove(&slot);
        Counters::add(&self.counters.missed, u64::from(self.unseen.remove(&slot) == Some(true)));
        if let Some(mut gone) = self.tracked.remove(&slot) {
            gone.end_quiet(self.heard, &self.jobs);
        }
    }

    /// Tracks the process if it is selected. `parent` is the one that forked it, where known.
    fn consider(&mut self, slot: Slot, parent: Option<Slot>) -> bool {
        let process = self.env.proc.at(slot).ok().filter(|_| !self.parents.contains_key(&slot));
        let is_selected = |parent: Slot| self.tracked.contains_key(&parent) || self.parents.get(&parent) == Some(&true);
        if process.is_none()
            && !self.parents.contains_key(&slot)
            && (self.selector.all || parent.is_some_and(is_selected))
        {
            self.unseen.entry(slot).or_default();
        }
        let chosen = process.filter(|process| {
            is_selected(parent.unwrap_or(process.parent)) || self.selector.matches(process, &self.containers.1)
        });
        match &chosen {
            Some(process) => self.track(process),
            None => _ = self.passed_over.insert(slot, None),
        }
        self.tracked.contains_key(&slot) && chosen.is_some()
    }

    fn find_containers(&mut self) {
        if !self.selector.wanted.is_empty() && self.containers.0.elapsed() > Duration::from_millis(10) {
            let chosen = self.selector.chosen(&self.env.proc);
            let new = chosen
                .iter()
                .filter_map(|(_, first)| first.clone())
                .filter(|first| !self.tracked.contains_key(&first.slot));
            let new: Vec<_> = new.flat_map(|first| [vec![first.clone()], first.descendants()].concat()).collect();
            self.add(&new);
            self.containers = (Instant::now(), chosen);
        }
    }

    fn hear(&mut self) {
        let (mut records, now) = (Vec::new(), clock::now());
        self.events.iter_mut().for_each(|events| events.drain(&mut records));
        let proc = self.env.proc.clone();
        // A pid of 0 is a process outside our pid namespace.
        let slot = |pid: Pid| proc.slot_of(pid).filter(|_| pid != 0);
        // Rings are read in turn, so what a child did may be listed before its fork.
        let mut changes: Vec<_> = Raw::split(&records).filter_map(Change::parse).collect();
        changes.sort_by_key(|change| !matches!(change, Change::Fork { .. }));
        for change in changes {
            match change {
                Change::Fork { pid, parent, .. } if pid != parent => {
                    // A JIT's child maps nothing, but may start a log of its own at once.
                    let has_jit =
                        slot(parent).and_then(|parent| self.tracked.get(&parent)).is_some_and(|parent| parent.has_jit);
                    if let Some(child) = slot(pid).filter(|&child| self.consider(child, slot(parent)) && has_jit) {
                        self.due.entry(child).or_insert(Instant::now() + SETTLE);
                    }
                }
                Change::Comm { pid, exec: true, .. } => {
                    self.find_containers();
                    _ = slot(pid).filter(|slot| !self.tracked.contains_key(slot)).map(|slot| self.consider(slot, None));
                }
                Change::Mmap(record) => {
                    let Some(slot) = slot(record.pid) else { continue };
                    if !self.tracked.contains_key(&slot) && !self.passed_over.contains_key(&slot) {
                        self.consider(slot, None);
                    }
                    // A JIT maps code all the time, and its map file has those names.
                    let is_file = record.backing() != Backing::Anonymous;
                    if is_file && (self.tracked.contains_key(&slot) || self.unseen.contains_key(&slot)) {
                        self.unseen.insert(slot, true);
                    }
                    let Some(tracked) = self.tracked.get_mut(&slot) else { continue };
                    tracked.stale = true;
                    if is_file {
                        tracked.end_quiet(self.heard, &self.jobs);
                    }
                    if is_file || tracked.looks < 8 {
                        self.due.entry(slot).or_insert(tracked.rest_until.max(Instant::now() + SETTLE));
                    }
                }
                Change::Lost(count) => {
                    Counters::add(&self.counters.lost_events, count);
                    self.lost_events = true;
                    self.tracked.values_mut().for_each(|tracked| tracked.quiet = None);
                }
                _ => {}
            }
        }
        self.heard = now;
    }

    fn look(&mut self, slot: Slot, observer: &mut Observer, remapped: bool, write_map: bool) {
        let (proc, started) = (&self.env.proc, Instant::now());
        let Some(tracked) = self.tracked.get_mut(&slot) else { return };
        tracked.fingerprint = proc.fingerprint(slot);
        tracked.code_fingerprint = self.events.is_none().then(|| proc.code_fingerprint(slot)).flatten();
        let Some(process) = proc.at(slot).ok().filter(|process| process.id == tracked.id) else {
            return self.drop_process(slot);
        };
        (tracked.stale, tracked.map_is_stale) = (false, self.writes_maps && !write_map);
        let all = observer.observe(self.env, &process).unwrap_or_else(|error| {
            if error.kind != ErrorKind::NoProcess {
                self.unseen.remove(&slot);
                Counters::add(&self.counters.skipped, 1);
                log::setback(&error);
            }
            Vec::new()
        });
        let since = tracked.quiet.as_ref().map(|(_, since)| *since);
        // The look that a quiet time starts with must be kept, even if it shows nothing new.
        let remapped = remapped || (self.events.is_some() && since.is_none());
        for mut seen in all {
            if self.events.is_some() {
                seen.look.perf_offset = clock::perf_offset();
            }
            if seen.identity.id == tracked.id {
                if !seen.exited {
                    self.unseen.remove(&slot);
                }
                tracked.quiet = self.events.as_ref().map(|_| (seen.identity.clone(), since.unwrap_or(seen.look.time)));
                (tracked.is_stub, tracked.has_jit) = (seen.identity.sentry.is_some(), seen.may_have_jit());
            }
            if seen.may_have_jit() && seen.identity.leader.is_none() {
                _ = self.jits.send(News::Process(Box::new(seen.clone())));
            }
            _ = self.jobs.send(Job::Save(Save::Look { seen: Box::new(seen), remapped, write_map }));
        }
        tracked.looks = tracked.looks.saturating_add(1);
        tracked.rest_until = Instant::now() + (started.elapsed() * tracked.looks.min(10)).min(Duration::from_secs(1));
    }

    fn look_at_modules(&mut self) {
        let now = Listing::now(&self.env.proc);
        let before = self.modules.replace(now.clone());
        if before.as_ref().map_or(&[][..], |before| &before.modules) != now.modules {
            _ = self.jobs.send(Job::Modules(now, before));
        }
    }

    /// Finds the processes that came and went, and catches up on what was not urgent.
    fn tick(&mut self) {
        let (proc, polling) = (self.env.proc.clone(), self.events.is_none() || std::mem::take(&mut self.lost_events));
        let mut slots = proc.slots();
        slots.sort_unstable();
        self.passed_over.retain(|slot, _| slots.binary_search(slot).is_ok());
        let gone: Vec<_> = self
            .tracked
            .keys()
            .chain(self.unseen.keys())
            .filter(|slot| slots.binary_search(slot).is_err())
            .copied()
            .collect();
        gone.into_iter().for_each(|slot| self.drop_process(slot));
        self.find_containers();
        // A process can be moved into a cgroup, which makes no record.
        for slot in self.selector.cgroup_members(&proc) {
            self.passed_over.remove(&slot);
        }
        let mut observer = Observer::default();
        for slot in slots {
            let now = polling.then(|| proc.fingerprint(slot)).flatten();
            let changed = |known: Option<Digest>| polling && known != now;
            let unknown = match self.tracked.get(&slot) {
                // Its pid may be another process's by now.
                Some(tracked) => {
                    changed(tracked.fingerprint) && !proc.at(slot).is_ok_and(|process| process.id == tracked.id)
                }
                None => self.passed_over.get(&slot).is_none_or(|&known| changed(known) && self.selector.is_open()),
            };
            if unknown {
                self.drop_process(slot);
                if !self.consider(slot, None) {
                    self.passed_over.insert(slot, now);
                }
            }
            let Some(tracked) = self.tracked.get_mut(&slot) else { continue };
            if changed(tracked.fingerprint) {
                tracked.fingerprint = now;
                tracked.stale |= proc.code_fingerprint(slot).is_none_or(|code| Some(code) != tracked.code_fingerprint);
            }
            // gVisor puts new content in pages that stay mapped.
            let news = tracked.stale || (polling && tracked.is_stub);
            if news || tracked.map_is_stale {
                let remapped = self.due.remove(&slot).is_some();
                self.look(slot, &mut observer, remapped, self.writes_maps);
            }
        }
        Counters::set(&self.counters.processes, self.tracked.len() as u64);
        self.look_at_modules();
        _ = self.jobs.try_send(Job::Tick);
    }

    /// Waits until there is something to do, one of `others` is readable or `limit` has passed,
    /// and does it. Says whether that included a tick.
    pub fn step(&mut self, others: &[BorrowedFd<'_>], limit: Duration) -> bool {
        let next = self.due.values().copied().fold(self.next_tick, Instant::min);
        let limit = limit.min(next.saturating_duration_since(Instant::now()));
        match &self.events {
            Some(events) => events.wait(others, limit),
            None => crate::sys::perf_event::wait(&[], others, limit),
        }
        self.hear();
        self.look_at_due(Instant::now());
        let ticked = Instant::now() >= self.next_tick;
        if ticked {
            self.tick();
            self.next_tick = Instant::now() + self.interval;
        }
        ticked
    }

    fn look_at_due(&mut self, by: Instant) {
        let due: Vec<_> = self.due.extract_if(|_, when| *when <= by).map(|(slot, _)| slot).collect();
        let mut observer = Observer::default();
        due.into_iter().for_each(|slot| self.look(slot, &mut observer, true, false));
    }

    /// Waits until all that has been seen so far is saved.
    pub fn flush(&self) {
        let (done, wait) = std::sync::mpsc::channel();
        _ = self.jobs.send(Job::Flush(done));
        _ = wait.recv();
        self.jit_flusher()();
    }

    /// What another thread can call to have the JIT logs saved up to that moment.
    pub fn jit_flusher(&self) -> impl Fn() + use<> {
        let jits = self.jits.clone();
        move || {
            let (done, wait) = std::sync::mpsc::channel();
            _ = jits.send(News::Flush(done));
            _ = wait.recv();
        }
    }

    /// Looks at every process that the kernel has reported on, without waiting for its turn.
    pub fn catch_up(&mut self) {
        self.hear();
        self.look_at_due(Instant::now() + Duration::from_secs(3600));
    }

    fn finish(mut self) {
        self.look_at_modules();
        self.catch_up();
        Counters::set(&self.counters.processes, self.tracked.len() as u64);
        self.tracked.values_mut().for_each(|tracked| tracked.end_quiet(self.heard, &self.jobs));
    }
}

impl Tracked {
    fn end_quiet(&mut self, until: i64, jobs: &SyncSender<Job>) {
        // A moment would hardly ever reach from before a recording into it, and is not worth a write.
        if let Some((process, since)) = self.quiet.take().filter(|(_, since)| until - since > clock::SECOND / 10) {
            _ = jobs.send(Job::Save(Save::Quiet(process.into(), since..until)));
        }
    }
}
