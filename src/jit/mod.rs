//! Code that a runtime made, and the name that it had at each moment. It does no I/O.
//!
//! ```text
//! a log's bytes --(map, dump, hotspot)--> claims --> a layer --> a process's code
//! ```

mod code;
pub(crate) mod dump;
pub(crate) mod hotspot;
mod layer;
pub(crate) mod log;
mod map;
pub(crate) mod runtime;
#[cfg(test)]
pub(crate) mod tests;

pub(crate) use code::{Code, Scope};
pub(crate) use layer::{FunctionRef, Owner};
pub(crate) use log::{Arrival, Facts, Growing, Kind, Log};
