//! Scans a running process, to find the binary behind each range of its executable memory.
//!
//! The result is a [`ProcessScan`]. The [`scanner`] makes one from the process's maps, with [`files`] for the
//! mappings that have a binary's file behind them and [`unbacked`] for those that must be recognized by their bytes.
//! [`markers`] recognizes those that only announce a jitdump.
//! A [`Scanner`] scans several processes, and [`save()`] adds a scan to its process's snapshot in the store.
//! [`earlier`] gives a scan the debug files that are in that snapshot.
//!
//! The process keeps running during a scan. So the order in which its maps, its memory and the clocks are read is part
//! of the proof that a name is right.

mod earlier;
mod files;
mod group;
pub(super) mod markers;
mod process_scan;
mod save;
mod scanner;
mod unbacked;

pub(crate) use earlier::add_saved_debug_files;
pub(crate) use files::warn_of_doubtful_source;
pub(crate) use group::{Scanner, selected, warn_of_platform};
pub(crate) use process_scan::ProcessScan;
pub(crate) use save::{save, save_quiet};
