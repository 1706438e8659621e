//! Follows JIT logs on a thread of its own, since how soon a line is seen decides how many samples it names.

use super::Counters;
use crate::env::Env;
use crate::follow::{Follower, Followers};
use crate::id::ProcessId;
use crate::log;
use crate::observe::Observation;
use crate::sys::deadline::paced;
use rustc_hash::FxHashMap;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

pub(super) enum News {
    Process(Box<Observation>),
    /// Answered once all that the logs hold now is saved.
    Flush(Sender<()>),
}

const SHORTEST_POLL: Duration = Duration::from_millis(1);
const SHORTEST_SEARCH: Duration = Duration::from_millis(20);
const LONGEST_REST: Duration = Duration::from_secs(30);

/// When each kind of work is next due for one follower.
struct Schedule {
    changed: Instant,
    poll: Instant,
    search: Instant,
    save: Instant,
    walk: Option<Instant>,
    /// Set while a sandbox's logs or stubs have changed since they were matched.
    find_guests: Option<Instant>,
    rested: Instant,
}

pub(super) struct Jits<'a> {
    env: &'a Env,
    counters: &'a Counters,
    /// The time between ticks, which sets the pace of all that is not urgent.
    interval: Duration,
    followers: Followers,
    schedules: FxHashMap<ProcessId, Schedule>,
}

impl<'a> Jits<'a> {
    pub fn new(env: &'a Env, counters: &'a Counters, interval: Duration) -> Self {
        Self { env, counters, interval, followers: Followers::default(), schedules: FxHashMap::default() }
    }

    pub fn serve(mut self, news: &Receiver<News>) {
        crate::sys::process::hurry();
        loop {
            let next =
                self.schedules.values().map(|due| due.poll.min(due.search).min(due.walk.unwrap_or(due.search))).min();
            match news.recv_timeout(next.map_or(Duration::MAX, |next| next.saturating_duration_since(Instant::now()))) {
                Ok(News::Process(seen)) => self.add(&seen),
                Ok(News::Flush(done)) => {
                    self.flush();
                    _ = done.send(());
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return self.flush(),
            }
            self.step();
        }
    }

    fn add(&mut self, seen: &Observation) {
        let now = Instant::now();
        for owner in self.followers.add(seen).into_iter().filter(|owner| self.followers.0.contains_key(owner)) {
            let due = Schedule {
                changed: now,
                poll: now,
                search: now,
                save: now,
                walk: None,
                find_guests: None,
                rested: now,
            };
            let due = self.schedules.entry(owner).or_insert(due);
            due.walk = due.walk.or(self.followers.0[&owner].has_jvm().then_some(now));
            (due.search, due.find_guests) = (due.search.min(now + SHORTEST_SEARCH), Some(due.rested));
        }
    }

    fn flush(&mut self) {
        for follower in self.followers.0.values_mut() {
            follower.catch_up();
            save(follower, self.env, self.counters);
        }
    }

    fn step(&mut self) {
        let (env, counters, interval, now) = (self.env, self.counters, self.interval, Instant::now());
        self.schedules.retain(|owner, due| {
            let Some(follower) = self.followers.0.get_mut(owner) else { return false };
            // Looking a hundred times in each quiet spell keeps the doubt to a hundredth of a function's life.
            let quiet = now.saturating_duration_since(due.changed) / 100;
            if due.walk.is_some_and(|walk| walk <= now) {
                // A twentieth of the time beside a recording, and a 400th at the usual pace of `watch`.
                let share = if interval <= super::WHILE_RECORDING { 20 } else { 400 };
                due.walk = Some(paced(share, interval / 10..LONGEST_REST, || follower.walk()));
            }
            let mut changed = false;
            if due.search <= now {
                let is_alive = follower.owner.is_alive();
                due.search =
                    paced(50, (quiet * 10).clamp(SHORTEST_SEARCH, interval.max(SHORTEST_SEARCH))..LONGEST_REST, || {
                        changed = follower.search()
                    });
                if due.find_guests.take_if(|when| *when <= now).is_some() {
                    due.rested = paced(50, SHORTEST_SEARCH..LONGEST_REST, || follower.find_guests());
                }
                if !is_alive {
                    follower.catch_up();
                }
                if due.save <= now || !is_alive {
                    // One that cannot be saved is kept, and tried again.
                    if save(follower, env, counters) && !is_alive {
                        self.followers.0.remove(owner);
                        return false;
                    }
                    due.save = now + interval.min(Duration::from_secs(1));
                }
            } else if due.poll <= now {
                changed = follower.poll();
            } else {
                return true;
            }
            if changed {
                (due.changed, due.find_guests) = (now, Some(due.rested));
            }
            let pause =
                if changed { SHORTEST_POLL } else { quiet.clamp(SHORTEST_POLL, (interval / 50).max(SHORTEST_POLL)) };
            due.poll = if follower.has_files() { now + pause } else { due.search };
            true
        });
    }
}

fn save(follower: &mut Follower, env: &Env, counters: &Counters) -> bool {
    let result = follower.save(env).inspect_err(|error| {
        Counters::add(&counters.errors, 1);
        log::setback(error);
    });
    result.is_ok()
}
