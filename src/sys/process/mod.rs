//! This process's limits, priority and signals, and the children that it starts.
//!
//! [`prepare`] raises our limits before a command runs, and [`command`] starts a child with the original ones. A command
//! that has work to do before it ends catches [`Signals`].

mod children;
mod priority;
mod resources;
mod signals;

pub(crate) use children::{command, mirror, perf};
pub(crate) use priority::RaisedPriority;
pub(crate) use resources::{file_limit, prepare, release_freed_memory};
pub(super) use signals::before_ending;
pub(crate) use signals::{Signals, signal};
