//! The containers as they were last listed. Listing them is slow, so each mounted /proc remembers the result.

use crate::base::id::{Container, ProcessId};
use crate::base::text::Name;
use rustc_hash::FxHashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The pause after a listing is this many times as long as the listing took, so that it takes a small share of the time.
const PAUSE_FACTOR: u32 = 20;
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// A new container may not be listed at once, so it is looked for in this many listings.
const MOST_RETRIES: u32 = 3;
const MOST_RETRIED_KEYS: usize = 4096;

/// A container that an engine lists.
#[derive(Clone)]
pub(super) struct ListedContainer {
    pub container: Container,
    /// Its first process, if that runs.
    pub first: Option<ProcessId>,
    /// Its mount namespace and root, unless those are its supervisor's too.
    pub view: Option<(Name, Name)>,
}

#[derive(Default)]
pub(super) struct ContainerIndex {
    pub listed: Arc<[ListedContainer]>,
    /// The directories given with `--runtime-root`.
    pub runtime_roots: Vec<PathBuf>,
    paused_until: Option<Instant>,
    /// How many listings have been made in search of each ID or namespace.
    retries: FxHashMap<Name, u32>,
}

impl ContainerIndex {
    /// Whether the pause is over, or there are more directories to read than the last listing had.
    pub fn is_due(&self, runtime_roots: &[PathBuf]) -> bool {
        self.paused_until
            .is_none_or(|until| until <= Instant::now())
            || runtime_roots.len() > self.runtime_roots.len()
    }

    pub fn pause_after(&mut self, listing_time: Duration) {
        self.paused_until = Some(Instant::now() + (listing_time * PAUSE_FACTOR).min(LONGEST_PAUSE));
    }

    pub fn has_given_up_on(&self, key: &Name) -> bool {
        self.retries
            .get(key)
            .is_some_and(|&retries| retries >= MOST_RETRIES)
    }

    /// A retry during the pause sees the old list, and so does not count.
    pub fn note_retry(&mut self, key: Name, saw_new_list: bool) {
        if self.retries.len() > MOST_RETRIED_KEYS {
            self.retries.clear();
        }
        *self.retries.entry(key).or_default() += u32::from(saw_new_list);
    }
}
