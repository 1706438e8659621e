//! Gathers evidence from this machine. It does the I/O, and leaves the decisions to `resolve`.
//!
//! - [`env::Env`] holds what every command works with: /proc, the store, perf's cache and the user's flags.
//! - [`scan`] scans a running process. The result is a [`scan::ProcessScan`].
//! - [`locate`] finds the file behind a mapping, and that file's debug files.
//! - [`follow`] reads a JIT's logs as they grow.
//! - [`map`] writes a scan as a perf map file.
//! - [`watch`] scans and follows in a loop, and saves the results in the store.
//! - [`evidence`] answers the questions that come up while a recording is resolved.

pub(crate) mod env;
pub(crate) mod evidence;
pub(crate) mod follow;
pub(crate) mod locate;
pub(crate) mod map;
pub(crate) mod scan;
pub(crate) mod watch;
