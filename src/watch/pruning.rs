//! When to prune. A pass reads the whole store, so it waits until a tenth of that can go.

use crate::error::Result;
use crate::id::ProcessId;
use crate::log;
use crate::store::Store;
use crate::store::gc::{self, Policy};
use crate::sys::deadline::paced;
use rustc_hash::FxHashMap;
use std::time::{Duration, Instant};

/// How long a process that did not fit stays out. Saving it again at once would only start the next pass.
const EXCLUSION: Duration = Duration::from_secs(300);

pub(super) struct Pruning {
    policy: Policy,
    /// As last measured, with all that we have added since.
    pub size: u64,
    oldest: Duration,
    /// Only a measurement shows what other writers have added.
    next_measure: Instant,
    next_maps: Instant,
    next_pass: Instant,
    /// Later than that, since some snapshots are old and must stay.
    next_pass_for_age: Instant,
    crowded_out: FxHashMap<ProcessId, Instant>,
}

impl Pruning {
    pub fn new(policy: Policy) -> Self {
        let ([next_measure, next_maps, next_pass, next_pass_for_age], (size, oldest, crowded_out)) =
            ([Instant::now(); 4], Default::default());
        Self { policy, size, oldest, next_measure, next_maps, next_pass, next_pass_for_age, crowded_out }
    }

    pub fn has_room_for(&self, process: ProcessId) -> bool {
        !self.crowded_out.contains_key(&process)
    }

    pub fn step(&mut self, store: &Store) -> Result<()> {
        let (now, Policy { max_age, max_size, .. }) = (Instant::now(), self.policy);
        self.size += store.take_added();
        self.crowded_out.retain(|_, since| now < *since + EXCLUSION);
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
        if self.next_pass <= now && (is_full || (is_old && self.next_pass_for_age <= now)) {
            let policy = Policy { max_size: if is_full { max_size / 10 * 9 } else { max_size }, ..self.policy };
            self.next_pass = paced(20, Duration::ZERO..Duration::from_secs(600), || result = self.pass(store, policy));
            self.oldest = Duration::ZERO;
            self.next_pass_for_age = now + (max_age / 10).min(Duration::from_secs(30 * 86400));
        }
        result
    }

    fn pass(&mut self, store: &Store, policy: Policy) -> Result<()> {
        let pruned = gc::prune(store, None, policy)?;
        self.size = pruned.store_bytes;
        for process in pruned.crowded_out {
            log::warn(format!("the store has no room for pid {}, which is running; raise --max-size", process.pid));
            self.crowded_out.insert(process, Instant::now());
        }
        Ok(())
    }
}
