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
mod limits;
mod log;
mod reason;
mod sys;
mod text;

mod demangle;
mod elf;
mod perfdata;

mod symbols;

mod process;

mod store;

mod locate;

mod resolve;

mod output;
mod profile;

#[doc(hidden)]
pub mod cli;
mod ops;
mod symbolizer;

#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzzing;

pub use addr::ProcessAddr;
pub use demangle::Demangle;
pub use error::Error;
pub use reason::Reason;
pub use symbolizer::{Options, Symbolizer};
pub use symbols::Frame;

use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

/// Our mutexes guard caches, which are sound after another thread's panic.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Like `get_or_init`, but never waits for another thread. A thread that waits inside `make` for
/// rayon's pool may be handed other work that needs this very cell.
fn get_or_race<T>(cell: &OnceLock<T>, make: impl FnOnce() -> T) -> &T {
    cell.get().unwrap_or_else(|| {
        let value = make();
        cell.get_or_init(|| value)
    })
}

/// Property tests give the same result on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
