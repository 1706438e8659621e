//! The loop that keeps snapshots of processes, for `watch` and beside a recording.

mod counters;
mod jits;
mod keeper;
mod pruning;
mod tracker;

pub(crate) use counters::Counters;
pub(crate) use keeper::Upkeep;
pub(crate) use tracker::{WHILE_RECORDING, with_tracker};
