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
//! A [`Symbolizer`] does all that the library offers:
//!
//! | Method | Gives |
//! |---|---|
//! | [`Symbolizer::function`] | The name of the function at an address |
//! | [`Symbolizer::resolve`] | That name, with the binary, the offset, and whether the name is proven |
//! | [`Symbolizer::frames`] | The inlined calls and the source lines at an address |
//! | [`Symbolizer::write_map`] | A map file in perf's format, with all of the process's functions |
//!
//! When a whole operation fails, the [`Error`] has an [`ErrorKind`] to match on.
//!
//! Recordings and reports are the job of the `perfmap-gen` program. With `default-features = false`, Cargo builds
//! neither its command line nor its flame graphs, nor TLS. The feature `debuginfod` then brings back the fetching of
//! debug files from the servers in `DEBUGINFOD_URLS`.

// Much of each module serves only the program.
#![cfg_attr(not(feature = "cli"), allow(dead_code, unused_imports))]

// Each module imports only from those above it. The blank lines keep rustfmt from sorting them.
mod base;

mod sys;

mod symbols;

mod perfdata;

mod runtimes;

mod resolve;

#[cfg(feature = "cli")]
mod unwind;

mod proc;

mod store;

mod capture;

#[cfg(feature = "cli")]
mod inject;

#[cfg(feature = "cli")]
mod report;

#[cfg(feature = "cli")]
mod commands;

mod symbolizer;

#[cfg(any(test, fuzzing))]
mod testing;

pub use base::addr::ProcessAddr;
pub use base::error::{Error, ErrorKind};
pub use base::reason::Reason;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub use commands::cli;
pub use symbolizer::{Options, ResolvedAddr, Symbolizer};
pub use symbols::Frame;
pub use symbols::demangle::Demangle;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub use testing::fuzzing;
