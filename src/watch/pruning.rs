//! When to prune. A pass reads the whole store, so it waits until a tenth of that can go.

use crate::error::Result;
use crate::store::Store;
use crate::store::gc::{self, Policy};
use crate::sys::deadline::paced;
use std::time::{Duration, Instant};

pub(super) struct Pruning {
    policy: Policy,
    /// As last measured, with all that we have added since.
    pub size: u64,
    oldest: Duration,
    /// Only a measurement shows what other writers have added.
    next_measure: Instant,
    next_maps: Instant,
    /// No pass for age before this, and none at all before that. Some snapshots are old and must stay.
    rest_until: (Instant, Instant),
}

impl Pruning {
    pub fn new(policy: Policy) -> Self {
        let now = Instant::now();
        Self { policy, size: 0, oldest: Duration::ZERO, next_measure: now, next_maps: now, rest_until: (now, now) }
    }

    pub fn step(&mut self, store: &Store) -> Result<()> {
        let (now, Policy { max_age, max_size, .. }) = (Instant::now(), self.policy);
        self.size += store.take_added();
        if self.next_measure <= now {
            let times = Duration::from_secs(60)..Duration::from_secs(3600);
            self.next_measure = paced(2000, times, || (self.size, self.oldest) = gc::measure(store));
        }
        if self.next_maps <= now {
            gc::prune_maps(store, self.policy);
            self.next_maps = now + Duration::from_secs(600);
        }
        let (is_full, is_old) = (self.size > max_size, self.oldest > max_age.saturating_add(max_age / 10));
        let mut result = Ok(());
        if self.rest_until.1 <= now && (is_full || (is_old && self.rest_until.0 <= now)) {
            let policy = Policy { max_size: if is_full { max_size / 10 * 9 } else { max_size }, ..self.policy };
            let rested = paced(20, Duration::ZERO..Duration::from_secs(600), || {
                result = gc::prune(store, None, policy).map(|pruned| self.size = pruned.store_bytes)
            });
            self.oldest = Duration::ZERO;
            self.rest_until = (now + (max_age / 10).min(Duration::from_secs(30 * 86400)), rested);
        }
        result
    }
}
