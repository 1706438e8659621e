//! Follows JIT logs on a thread of its own, since how soon a line is read decides how many samples it names.

use super::WHILE_RECORDING;
use super::log_saver::LogJob;
use crate::base::id::ProcessId;

use crate::capture::follow::{Follower, Followers, QUICK_POLL};
use crate::capture::scan::ProcessScan;
use crate::sys::deadline::paced;
use crate::sys::process::RaisedPriority;
use rustc_hash::FxHashMap;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

pub(super) enum JitJob {
    /// Follow the logs that may name this process's code.
    Follow(Box<ProcessScan>),
    /// Answer once all that the logs hold now is saved.
    Flush(Sender<()>),
}

const SHORTEST_SEARCH: Duration = Duration::from_millis(20);
const LONGEST_REST: Duration = Duration::from_secs(30);
const LONGEST_BETWEEN_WALKS: Duration = Duration::from_secs(3600);
const LONGEST_UNSAVED: Duration = Duration::from_secs(1);

// Each kind of work may take one part in this many of a processor's time.
const SEARCH_SHARE: u32 = 50;
// The share of walks is for all the processes together.
const WALK_SHARE_WHILE_RECORDING: u32 = 20;
const WALK_SHARE: u32 = 400;
/// Where V8's collections are polled, the polls get one part in this many of a process's share, and the walks half.
const COLLECTIONS_SHARE: u32 = 8;

/// When each kind of work is next due for one follower.
struct Schedule {
    /// When one of its logs last changed.
    last_change: Instant,
    /// Reading what the open logs have gained.
    poll: Instant,
    /// Looking for new logs.
    search: Instant,
    save: Instant,
    /// Walking its code, if it is a JVM or a Node.
    walk: Option<Instant>,
    /// Polling for V8's collections.
    collections: Option<Instant>,
    /// Matching a sandbox's logs to its stubs. It is set while either has changed since they were matched.
    find_guests: Option<Instant>,
    /// The earliest time for the next such matching.
    may_find_guests: Instant,
}

impl Schedule {
    fn all_at(now: Instant) -> Self {
        Self {
            last_change: now,
            poll: now,
            search: now,
            save: now,
            walk: None,
            collections: None,
            find_guests: None,
            may_find_guests: now,
        }
    }

    fn next_wake_up(&self) -> Instant {
        let next = self.poll.min(self.search);
        let others = self.walk.into_iter().chain(self.collections);
        others.fold(next, Instant::min)
    }
}

/// Whether a follower has more to do.
#[derive(PartialEq, Eq)]
enum FollowerState {
    Following,
    /// Its process has ended, and its logs are handed over.
    Finished,
}

pub(super) struct JitWatcher {
    worker: JitWorker,
    followers: Followers,
    schedules: FxHashMap<ProcessId, Schedule>,
}

/// Does the work that is due for a follower.
struct JitWorker {
    to_saver: Sender<LogJob>,
    /// The time between ticks, which sets the pace of all that is not urgent.
    interval: Duration,
}

impl JitWatcher {
    pub fn new(to_saver: Sender<LogJob>, interval: Duration) -> Self {
        Self {
            worker: JitWorker { to_saver, interval },
            followers: Followers::default(),
            schedules: FxHashMap::default(),
        }
    }

    /// Runs until the queue is closed, and then saves all the logs.
    pub fn serve(mut self, jobs: &Receiver<JitJob>) {
        let _priority = RaisedPriority::new();
        loop {
            let timeout = match self.schedules.values().map(Schedule::next_wake_up).min() {
                Some(next) => next.saturating_duration_since(Instant::now()),
                None => Duration::MAX,
            };
            match jobs.recv_timeout(timeout) {
                Ok(JitJob::Follow(scan)) => self.add(&scan),
                Ok(JitJob::Flush(done)) => {
                    self.flush();
                    _ = self.worker.to_saver.send(LogJob::Flush(done));
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return self.flush(),
            }
            self.step();
        }
    }

    fn add(&mut self, scan: &ProcessScan) {
        let now = Instant::now();
        for owner in self.followers.add(scan) {
            if self.followers.get(owner).is_none() {
                continue;
            }
            let due = self.schedules.entry(owner).or_insert(Schedule::all_at(now));
            due.search = due.search.min(now + SHORTEST_SEARCH);
            due.find_guests = Some(due.may_find_guests);
        }
    }

    fn flush(&mut self) {
        for follower in self.followers.iter_mut() {
            follower.catch_up();
            self.worker.save(follower);
        }
    }

    fn step(&mut self) {
        let now = Instant::now();
        let schedules = self.schedules.values();
        let walked = schedules.filter(|due| due.walk.is_some()).count();
        self.schedules.retain(|&owner, due| {
            let Some(follower) = self.followers.get_mut(owner) else {
                return false;
            };
            if self.worker.work(follower, due, now) == FollowerState::Finished {
                self.followers.remove(owner);
                return false;
            }
            self.worker.read_memory(follower, due, walked.max(1), now);
            true
        });
    }
}

impl JitWorker {
    fn work(&self, follower: &mut Follower, due: &mut Schedule, now: Instant) -> FollowerState {
        // Polling a hundred times in each quiet spell keeps the doubt to a hundredth of a function's life.
        let pause = now.saturating_duration_since(due.last_change) / 100;
        let has_changed;
        if due.search <= now {
            let is_alive = follower.owner.is_alive();
            has_changed = self.search(follower, due, pause * 10, now);
            if !is_alive {
                follower.catch_up();
                self.save(follower);
                return FollowerState::Finished;
            }
            if due.save <= now {
                self.save(follower);
                due.save = now + self.interval.min(LONGEST_UNSAVED);
            }
        } else if due.poll <= now {
            has_changed = follower.poll();
        } else {
            return FollowerState::Following;
        }

        if has_changed {
            due.last_change = now;
            due.find_guests = Some(due.may_find_guests);
        }
        let shortest = self.shortest_poll(follower);
        let pause = if has_changed {
            shortest
        } else {
            pause.clamp(shortest, (self.interval / 50).max(shortest))
        };
        // A search polls too, so one that is nearly due saves a wake-up.
        let can_wait_for_search = !follower.has_files() || due.search < now + pause + pause / 4;
        due.poll = if can_wait_for_search {
            due.search
        } else {
            now + pause
        };
        FollowerState::Following
    }

    /// Waking every millisecond takes up to 5% of a core. A sidecar does that only while it gains many names by it.
    fn shortest_poll(&self, follower: &Follower) -> Duration {
        if self.interval <= WHILE_RECORDING {
            QUICK_POLL
        } else {
            follower.poll_interval()
        }
    }

    /// Does the walk and the poll that are due. The process is one of `walked`, which get equal shares of the time.
    fn read_memory(
        &self,
        follower: &mut Follower,
        due: &mut Schedule,
        walked: usize,
        now: Instant,
    ) {
        if !follower.is_walked() {
            due.walk = None;
            due.collections = None;
            return;
        }
        let share = if self.interval <= WHILE_RECORDING {
            WALK_SHARE_WHILE_RECORDING
        } else {
            WALK_SHARE
        };
        let share = share * walked as u32;
        if due.walk.is_none_or(|walk| walk <= now) {
            let walk_share = match due.collections {
                Some(_) => share * 2,
                None => share,
            };
            due.walk = Some(self.walk(follower, walk_share));
            due.collections.get_or_insert(now);
        }
        if due.collections.is_some_and(|poll| poll <= now) {
            let rest = self.interval / 20..LONGEST_BETWEEN_WALKS;
            let mut goes_on = false;
            let next = paced(share * COLLECTIONS_SHARE, rest, || {
                goes_on = follower.poll_collections()
            });
            due.collections = goes_on.then_some(next);
        }
    }

    /// Walks a process's code, and returns the time for the next walk.
    fn walk(&self, follower: &mut Follower, share: u32) -> Instant {
        let rest = self.interval / 10..LONGEST_BETWEEN_WALKS;
        let had_code = follower.walked_at().is_some();
        let next = paced(share, rest.clone(), || follower.walk());
        // The first walk reads every name. Like the first scan it is a cost that comes once, and is not paced.
        if !had_code && follower.walked_at().is_some() {
            return Instant::now() + rest.start;
        }
        next
    }

    /// Looks for new logs, and for their guests if that is due. Says whether any log had changed.
    fn search(
        &self,
        follower: &mut Follower,
        due: &mut Schedule,
        pause: Duration,
        now: Instant,
    ) -> bool {
        // Only a process's first log is urgent.
        let shortest = if follower.has_files() {
            SHORTEST_SEARCH.max(self.interval / 10)
        } else {
            SHORTEST_SEARCH
        };
        let pause = pause.clamp(shortest, self.interval.max(shortest));
        let mut has_changed = false;
        due.search = paced(SEARCH_SHARE, pause..LONGEST_REST, || {
            has_changed = follower.search()
        });
        if due.find_guests.is_some_and(|when| when <= now) {
            due.find_guests = None;
            let rest = SHORTEST_SEARCH..LONGEST_REST;
            due.may_find_guests = paced(SEARCH_SHARE, rest, || follower.find_guests());
        }
        has_changed
    }

    fn save(&self, follower: &mut Follower) {
        let parts = follower.take_unsaved();
        if !parts.is_empty() {
            _ = self.to_saver.send(LogJob::Save(parts));
        }
    }
}
