//! Starts other programs, and passes on how they ended.

use super::resources::original_file_limit;
use rustix::process::{Resource, setrlimit};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::low_level::emulate_default_handler;
use std::ffi::OsStr;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};

/// A command that gets the limits that this process started with.
pub(crate) fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    if let Some(limit) = original_file_limit() {
        // SAFETY: the closure makes one system call and allocates nothing.
        unsafe { command.pre_exec(move || Ok(setrlimit(Resource::Nofile, limit)?)) };
    }
    command
}

/// A command for stock perf, which is `$PERF` or else the one on `PATH`.
pub(crate) fn perf() -> Command {
    match std::env::var_os("PERF") {
        Some(perf) if !perf.is_empty() => command(perf),
        _ => command("perf"),
    }
}

/// The status to exit with in order to end as a child did. If an interrupt ended the child, this process ends by the
/// same signal here, since that is what makes a shell stop its script.
pub(crate) fn mirror(status: ExitStatus) -> u8 {
    let Some(signal) = status.signal() else {
        return status.code().unwrap_or(1) as u8;
    };
    if matches!(signal, SIGINT | SIGTERM | SIGHUP) {
        _ = emulate_default_handler(signal);
    }
    // This is how a shell reports a signal.
    (128 + signal) as u8
}
