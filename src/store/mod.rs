//! What outlives a process: snapshots and their binaries, perf's cache entries, packs, and map files.
//!
//! The [`Store`] is our own directory, which docs/formats.md describes. It is read directly, and written through a
//! [`StoreWriter`]. The two get their methods from one file for each thing that is stored:
//!
//! | File | What it stores |
//! |---|---|
//! | `objects` | Binaries, under the hash of their content, and their finished symbol tables |
//! | `snapshot` | What the scans of each process saw, and the stubs of each gVisor sentry |
//! | `jit`, `kept_maps` | Copies of JIT logs, and of the maps that dead JITs left |
//! | `kernel` | Each boot's kernel symbols and modules |
//!
//! Every file appears whole, and after everything that it refers to. Writers share a lock, which only [`gc`] takes
//! for itself.
//!
//! Three more places are outside that directory: perf's build-ID cache ([`perf_cache::PerfCache`]), the map files in
//! /tmp ([`perf_map`]), and a [`pack::Pack`], which is a recording with all that it needs in one tar file.
//!
//! A container's [`image`] outlives its processes too. Other programs write those, and we only read them.

mod archive;
pub(crate) mod compression;
pub(crate) mod debug_archive;
pub(crate) mod decompress;
pub(crate) mod gc;
mod handle;
pub(crate) mod image;
pub(crate) mod jit;
pub(crate) mod kept_maps;
mod kernel;
mod layout;
mod objects;
pub(crate) mod pack;
pub(crate) mod perf_cache;
mod perf_config;
pub(crate) mod perf_map;
mod room;
pub(crate) mod snapshot;
pub(crate) mod tar_walk;

pub(crate) use handle::{Store, StoreWriter};
pub(crate) use room::{DEFAULT_MAX_SIZE, EXCLUSION};
pub(crate) use snapshot::read_snapshot;
