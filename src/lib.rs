//! Names the code of a Linux process whose binaries are hard to reach: in another mount namespace,
//! deleted, in a memfd, or inside a gVisor sandbox.
//!
//! A file is used only once it is shown to be the mapped one. Otherwise the address has no name,
//! and a [`Reason`] says why and what to do.
//!
//! ```
//! use perfmap_gen::{Options, ProcessAddr, Reason, Symbolizer};
//!
//! fn busy_loop() {}
//!
//! let symbolizer = Symbolizer::for_process(std::process::id(), &Options::default())?;
//! let name = symbolizer.function(ProcessAddr(busy_loop as *const () as u64))?;
//! assert!(name.ends_with("::busy_loop"), "{name}");
//! assert_eq!(symbolizer.function(ProcessAddr(0)), Err(Reason::NotMapped));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Map files, recordings and reports are the job of the `perfmap-gen` program.

// Each group imports only from itself and the groups above it.
mod addr;
mod blob;
mod error;
mod id;
mod lifetime;
mod limits;
mod log;
mod mapping;
mod proof;
mod reason;
mod sync;
mod sys;
mod text;

mod demangle;
mod elf;
mod perfdata;

mod symbols;

mod history;
mod jit;
mod module;
mod placement;
mod recording;

mod replay;

mod process;

mod store;

mod locate;

mod env;

mod observe;

mod follow;

mod evidence;

mod profile;
mod stock_perf;

mod output;
mod watch;

mod ops;

#[doc(hidden)]
pub mod cli;
mod symbolizer;

#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzzing;
#[cfg(test)]
mod simulation;

pub use addr::ProcessAddr;
pub use demangle::Demangle;
pub use error::Error;
pub use reason::Reason;
pub use symbolizer::{Options, Symbolizer};
pub use symbols::Frame;
