//! The loop that keeps snapshots of processes, for `watch` and beside a recording.
//!
//! A scan is quick, and must happen while the process lives. Copying its binaries is slow and can wait, since the
//! scan leaves them open. So the work is shared among four threads:
//!
//! - The [`Tracker`] knows which processes are selected, and scans each when its mappings change. It has a helper
//!   for the few scans that take long.
//! - The [`keeper::Keeper`] saves the scans, writes map files and prunes the store, as its [`Upkeep`] says.
//! - The [`jits::JitWatcher`] follows the logs of the processes that have a JIT.
//! - [`log_saver`] writes those logs to the store.
//!
//! [`with_tracker`] starts them, and all add to the same [`Counters`].

mod counters;
mod dead_maps;
mod jits;
mod keeper;
mod log_saver;
mod map_pace;
mod pruning;
mod tracker;

pub(crate) use counters::Counters;
pub(crate) use dead_maps::MAP_GRACE;
pub(crate) use keeper::Upkeep;
use std::time::Duration;
pub(crate) use tracker::{Tracker, with_tracker};

/// The time between ticks beside a recording.
pub(crate) const WHILE_RECORDING: Duration = Duration::from_millis(200);
