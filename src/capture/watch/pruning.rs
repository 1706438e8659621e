//! When `watch` prunes the store. Each writer makes room for itself, so this is for age and for a limit that was lowered.
//!
//! A pass reads every snapshot, so it is done in batches. It frees a tenth of the allowed size at once, or waits
//! until the oldest snapshot is a tenth too old. [`Pruning::step`] does the I/O, and the other methods decide.

use crate::base::error::Context;
use crate::base::error::Result;
use crate::store::Store;
use crate::store::gc::{self, Policy};
use crate::sys::deadline::paced;
use std::ops::Range;
use std::time::{Duration, Instant};

const BETWEEN_MAP_PRUNINGS: Duration = Duration::from_secs(600);
const BETWEEN_MEASUREMENTS: Range<Duration> = Duration::from_secs(60)..Duration::from_secs(3600);
const BETWEEN_PASSES: Range<Duration> = Duration::ZERO..Duration::from_secs(600);
const LONGEST_WAIT_FOR_AGE: Duration = Duration::from_secs(30 * 86400);

// Each kind of work may take one part in this many of a processor's time.
const MEASUREMENT_SHARE: u32 = 2000;
const PASS_SHARE: u32 = 20;

pub(super) struct Pruning {
    policy: Policy,
    /// The store's size, by the account that its writers keep.
    pub size: u64,
    /// The age of the oldest snapshot as last measured, or zero after a pass.
    oldest: Duration,
    /// A measurement finds the oldest snapshot, and corrects the account.
    next_measurement: Instant,
    next_map_pruning: Instant,
    /// No pass starts before this.
    next_pass: Instant,
    /// No pass for age alone starts before this, since some snapshots are old and must stay.
    next_pass_for_age: Instant,
}

impl Pruning {
    pub fn new(policy: Policy) -> Self {
        let now = Instant::now();
        Self {
            policy,
            size: 0,
            oldest: Duration::ZERO,
            next_measurement: now,
            next_map_pruning: now,
            next_pass: now,
            next_pass_for_age: now,
        }
    }

    /// Measures and prunes the store, as far as either is due.
    pub fn step(&mut self, store: &Store) -> Result<()> {
        let now = Instant::now();
        if !store.exists() {
            return Ok(());
        }
        if self.next_measurement <= now {
            self.next_measurement = paced(MEASUREMENT_SHARE, BETWEEN_MEASUREMENTS, || {
                let (size, oldest) = gc::measure(store);
                store.note_size(size);
                self.oldest = oldest;
            });
        }
        self.size = store
            .share_max_size(self.policy.max_size)
            .context(|| store.failure())?;
        if self.next_map_pruning <= now {
            gc::prune_maps(store, self.policy);
            self.next_map_pruning = now + BETWEEN_MAP_PRUNINGS;
        }
        let Some(policy) = self.due_pass(now) else {
            return Ok(());
        };
        let mut result = Ok(());
        let next_pass = paced(PASS_SHARE, BETWEEN_PASSES, || {
            result = self.run_pass(store, policy)
        });
        self.note_pass(now, next_pass);
        result
    }

    fn run_pass(&mut self, store: &Store, policy: Policy) -> Result<()> {
        let pruned = gc::prune(store, None, policy)?;
        self.size = pruned.store_bytes;
        store.exclude(pruned.crowded_out);
        Ok(())
    }

    /// The limits to prune to, if a pass is due.
    fn due_pass(&self, now: Instant) -> Option<Policy> {
        let Policy {
            max_age, max_size, ..
        } = self.policy;
        if now < self.next_pass {
            return None;
        }
        if self.size > max_size {
            return Some(Policy {
                max_size: gc::size_after_pruning(max_size),
                ..self.policy
            });
        }
        let is_too_old = self.oldest > max_age.saturating_add(max_age / 10);
        if is_too_old && self.next_pass_for_age <= now {
            return Some(self.policy);
        }
        None
    }

    /// Notes a pass that began at `started`, whether or not it succeeded.
    fn note_pass(&mut self, started: Instant, next_pass: Instant) {
        self.next_pass = next_pass;
        self.oldest = Duration::ZERO;
        self.next_pass_for_age = started + (self.policy.max_age / 10).min(LONGEST_WAIT_FOR_AGE);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds(count: u64) -> Duration {
        Duration::from_secs(count)
    }

    /// The pruning of a store that may have 1000 bytes for 100 seconds.
    fn pruning() -> Pruning {
        Pruning::new(Policy {
            max_age: seconds(100),
            max_size: 1000,
            map_age: seconds(100),
            dry_run: false,
        })
    }

    /// The size that a pass at `now` would prune to.
    fn target(pruning: &mut Pruning, size: u64, oldest: u64, now: Instant) -> Option<u64> {
        pruning.size = size;
        pruning.oldest = seconds(oldest);
        pruning.due_pass(now).map(|policy| policy.max_size)
    }

    #[test]
    fn a_pass_waits_until_a_tenth_of_the_store_can_go() {
        let cases = [
            (0, 0, None),
            (1000, 110, None),
            (1001, 0, Some(900)),
            (1000, 111, Some(1000)),
            (1001, 111, Some(900)),
        ];
        for (size, oldest, expected) in cases {
            let found = target(&mut pruning(), size, oldest, Instant::now() + seconds(1));
            assert_eq!(found, expected, "{size} bytes, {oldest} seconds");
        }
    }

    #[test]
    fn after_a_pass_a_full_store_waits_less_than_an_old_one() {
        let mut pruning = pruning();
        let start = Instant::now();
        pruning.note_pass(start, start + seconds(2));
        let cases = [
            (1, 2000, 0, None),
            (2, 2000, 0, Some(900)),
            (9, 0, 500, None),
            (10, 0, 500, Some(1000)),
        ];
        for (later, size, oldest, expected) in cases {
            let found = target(&mut pruning, size, oldest, start + seconds(later));
            assert_eq!(found, expected, "after {later} seconds");
        }
    }

    #[test]
    fn a_pass_is_not_repeated_for_age_before_the_next_measurement() {
        let mut pruning = pruning();
        let start = Instant::now();
        pruning.oldest = seconds(500);
        pruning.note_pass(start, start);
        assert!(pruning.due_pass(start + seconds(1000)).is_none());
    }

    #[test]
    fn the_longest_age_does_not_overflow() {
        let mut pruning = pruning();
        let start = Instant::now();
        pruning.policy.max_age = Duration::MAX;
        assert_eq!(target(&mut pruning, 0, u64::MAX, start), None);
        pruning.note_pass(start, start);
        assert_eq!(pruning.next_pass_for_age, start + LONGEST_WAIT_FOR_AGE);
    }
}
