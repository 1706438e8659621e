//! The times at which a stream's work is done, so that its cost stays flat however long it runs.

use std::time::{Duration, Instant};

const FIRST_ENTRY_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_ENTRY_PAUSE: Duration = Duration::from_secs(30);

/// A JIT goes on making functions, and those that are new to a batch need an entry in perf's cache. So each entry is
/// followed by a longer pause than the last, in which such batches are held, and then share the next.
pub(super) struct EntryPace {
    pause: Duration,
    pub next_allowed: Instant,
}

impl EntryPace {
    pub fn new(now: Instant) -> Self {
        Self {
            pause: FIRST_ENTRY_PAUSE,
            next_allowed: now,
        }
    }

    pub fn note_entry(&mut self, now: Instant) {
        self.next_allowed = now + self.pause;
        self.pause = (self.pause * 5 / 4).min(LONGEST_ENTRY_PAUSE);
    }
}

/// Follows how far a stream has come. perf reads one processor's buffer after another, so a record may be older than
/// those of the round before it, but not older than those of the round before that.
#[derive(Default)]
pub(super) struct Horizon {
    /// The latest time in the stream at the end of the last round.
    latest: u64,
    /// No record from before this time is still to come.
    pub passed: u64,
}

impl Horizon {
    pub fn end_round(&mut self, latest: u64) {
        self.passed = std::mem::replace(&mut self.latest, latest);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_jit_that_never_rests_gets_about_two_entries_a_minute() {
        let start = Instant::now();
        let mut pace = EntryPace::new(start);
        let mut entries = 0;
        while pace.next_allowed < start + Duration::from_secs(3600) {
            pace.note_entry(pace.next_allowed);
            entries += 1;
        }
        assert!((120..150).contains(&entries), "{entries}");
    }

    #[test]
    fn the_horizon_is_a_round_behind() {
        let mut horizon = Horizon::default();
        let times = [10, 20, 30].map(|latest| {
            horizon.end_round(latest);
            horizon.passed
        });
        assert_eq!(times, [0, 10, 20]);
    }
}
