//! The code that a JIT runtime made, and the name that each address had at each moment. It does no I/O of its own.
//!
//! A runtime lists its code in a [`Log`]: a perf map (`map`), a jitdump (`dump`), or our own notes from walking
//! the `memory` of a JVM (`hotspot`) or of Node (`v8`). A log has the file's bytes, and each [`Arrival`] says when
//! some of them were first seen. A [`LogScope`] relates those times to the clock of one recording.
//!
//! ```text
//! logs --(map, dump, hotspot, v8)--> code loads --> one layer for each file name --> the code of an address space
//! ```
//!
//! - A `CodeLoad` says that one function took its addresses between two times.
//! - A `Layer` indexes the loads of one source by address and time.
//! - [`JitCode`] combines the layers of a process with what it inherited. [`JitCode::at`] gives the [`Owner`] of an
//!   address: a [`FunctionRef`], or the answer that several functions may have been there.
//!
//! [`runtime`] recognizes runtimes, and [`advice`] tells the user how to make each one list its code.

pub(crate) mod advice;
mod code;
pub(crate) mod dump;
mod growing;
pub(crate) mod hotspot;
mod inherited;
mod layer;
mod load;
pub(crate) mod log;
mod map;
mod memory;
pub(crate) mod runtime;
mod scope;
mod sources;
#[cfg(test)]
pub(crate) mod tests;
pub(crate) mod v8;

pub(crate) use code::JitCode;
pub(crate) use growing::GrowingMaps;
pub(crate) use inherited::Inherited;
pub(crate) use layer::{FunctionRef, LoadPhase, Owner};
pub(crate) use log::{Arrival, Growing, Log, LogFacts, LogFormat};
pub(crate) use scope::{Completeness, Delivery, LogScope};
