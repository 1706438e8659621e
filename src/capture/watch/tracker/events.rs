//! The kernel's reports of forks, execs and mappings, and the scans that they call for.

use super::{Tracker, Unscanned};
use crate::base::error::cause;
use crate::base::id::Pid;
use crate::base::log;
use crate::base::mapping::Backing;
use crate::capture::watch::Counters;
use crate::capture::watch::dead_maps::DeadMaps;
use crate::perfdata::RawRecord;
use crate::perfdata::record::{Change, Mmap};
use crate::proc::Process;
use crate::proc::events::EventRings;
use crate::proc::procfs::{Numbering, Slot};
use crate::sys::clock;
use crate::sys::perf_event::{Attr, EventScope, capability};
use std::io;
use std::time::{Duration, Instant};

/// A scan waits this long for the dynamic loader to finish, so that one scan is usually enough.
const SETTLE: Duration = Duration::from_millis(1);
/// Beyond this many threads, one event for each CPU is cheaper than one for each thread and CPU.
const MOST_FOLLOWED_THREADS: usize = 256;
const RING_SIZE: usize = 256 << 10;
/// After this many scans of a process, its anonymous code waits for the next tick.
const EAGER_SCANS: u32 = 8;
/// What `perf_event_open` takes in place of a thread's ID for the calling thread.
const THIS_THREAD: Pid = 0;

impl Tracker<'_> {
    /// Asks the kernel to report on the selected processes and, if `children`, on the programs that this thread
    /// starts. Without those reports, each tick polls.
    pub fn listen(&mut self, processes: &[Process], children: bool) {
        let threads = EventRings::threads_of(processes);
        self.events = match self.open_events(&threads, children) {
            Ok(events) => Some(events),
            Err(error) => {
                log::info(format!(
                    "polling every {:?}, so shorter processes are missed: no events from the kernel ({}); \
                     {} would add them",
                    self.interval,
                    cause(&error),
                    capability()
                ));
                None
            }
        };
    }

    fn open_events(&self, threads: &[Pid], children: bool) -> io::Result<EventRings> {
        if self.env.proc.numbering == Numbering::Given {
            return Err(io::Error::other("--proc shows another pid namespace"));
        }
        let mut attr = Attr::dummy();
        attr.track_mappings();
        let mut events = EventRings::new(RING_SIZE, None)?;
        // An open selector can match a process that does not exist yet, so it needs reports on everyone.
        let needs_everyone = self.selector.is_open();
        if needs_everyone || threads.len() > MOST_FOLLOWED_THREADS {
            match events.add(attr, EventScope::Everyone) {
                Ok(_) => return Ok(events),
                Err(error) if needs_everyone => return Err(error),
                Err(_) => {}
            }
        }
        events.follow(attr, threads.iter().copied())?;
        attr.start_at_exec();
        events.follow(attr, children.then_some(THIS_THREAD))?;
        Ok(events)
    }

    /// Acts on all that the kernel has reported since the last call.
    pub(super) fn read_events(&mut self) {
        // The clock is read first, so every record from before this time is among those that are drained.
        let now = clock::now();
        let mut records = Vec::new();
        if let Some(events) = &mut self.events {
            events.drain(&mut records);
        }
        // The rings are read in turn, so what a child did may be listed before its fork.
        let mut changes: Vec<_> = RawRecord::split(&records)
            .filter_map(Change::parse)
            .collect();
        changes.sort_by_key(|change| !matches!(change, Change::Fork { .. }));
        for change in changes {
            match change {
                Change::Fork { pid, parent, .. } if pid != parent => self.on_fork(pid, parent),
                Change::Comm {
                    pid, exec: true, ..
                } => self.on_exec(pid),
                Change::Mmap(record) => self.on_mmap(&record),
                Change::Lost(count) => self.on_lost(count),
                _ => {}
            }
        }
        self.events_read_at = now;
    }

    /// The slot of a pid in a record. A pid of 0 stands for a process outside our pid namespace.
    fn slot_of(&self, pid: Pid) -> Option<Slot> {
        let slot = self.env.proc.slot_of(pid)?;
        (pid != 0).then_some(slot)
    }

    fn on_fork(&mut self, pid: Pid, parent: Pid) {
        if self.writes_maps {
            self.dead_maps.remove_if_orphaned(&self.env.proc, pid);
        }
        let tracked_parent = self
            .slot_of(parent)
            .and_then(|slot| self.tracked.get(&slot));
        let parent_has_jit = tracked_parent.is_some_and(|parent| parent.has_jit);
        let Some(child) = self.slot_of(pid) else {
            return;
        };
        let is_selected = self.track_if_selected(child, self.slot_of(parent));
        // A JIT's child maps nothing, but may start a log of its own at once.
        if is_selected && parent_has_jit {
            self.due.entry(child).or_insert(Instant::now() + SETTLE);
        }
    }

    fn on_exec(&mut self, pid: Pid) {
        let slot = self.slot_of(pid);
        if self.writes_maps && slot.is_some_and(|slot| self.tracked.contains_key(&slot)) {
            DeadMaps::remove_after_exec(pid);
        }
        self.find_containers();
        let Some(slot) = slot else { return };
        match self.tracked.get_mut(&slot) {
            Some(tracked) => tracked.end_quiet_time(self.events_read_at, &self.workers),
            None => _ = self.track_if_selected(slot, None),
        }
    }

    fn on_mmap(&mut self, record: &Mmap) {
        let Some(slot) = self.slot_of(record.pid) else {
            return;
        };
        if !self.tracked.contains_key(&slot) && !self.passed_over.contains_key(&slot) {
            self.track_if_selected(slot, None);
        }
        let is_file = record.backing() != Backing::Anonymous;
        if is_file && (self.tracked.contains_key(&slot) || self.unscanned.contains_key(&slot)) {
            self.unscanned.insert(slot, Unscanned::MappedFile);
        }
        let Some(tracked) = self.tracked.get_mut(&slot) else {
            return;
        };
        tracked.needs_scan = true;
        tracked.note_mapping(record, self.events_read_at, &self.workers);
        if is_file && let Some(comparison) = self.comparisons.of(slot) {
            comparison.is_outdated = true;
        }
        // A JIT maps anonymous code all the time, and its own log has those names.
        if is_file || tracked.scans < EAGER_SCANS {
            let when = tracked.rest_until.max(Instant::now() + SETTLE);
            self.due.entry(slot).or_insert(when);
        }
    }

    /// A lost record may have been any process's mapping, so no quiet time can be trusted.
    fn on_lost(&mut self, count: u64) {
        Counters::add(&self.counters.lost_events, count);
        self.lost_events = true;
        for tracked in self.tracked.values_mut() {
            tracked.quiet = None;
        }
        if let Some(comparison) = &mut self.comparisons.running {
            comparison.is_outdated = true;
        }
    }
}
