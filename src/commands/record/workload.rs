//! The command after `--`, which runs for as long as the recording.

use crate::base::error::{Error, Result, cause};
use crate::sys::process;
use std::ffi::OsString;
use std::process::{Child, ExitStatus};
use std::time::{Duration, Instant};

/// How long a workload has between SIGTERM and SIGKILL.
const GRACE_PERIOD: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// Returns `None` if the command is empty.
pub(super) fn start(command: &[OsString]) -> Result<Option<Child>> {
    let Some((program, arguments)) = command.split_first() else {
        return Ok(None);
    };
    match process::command(program).args(arguments).spawn() {
        Ok(child) => Ok(Some(child)),
        Err(error) => {
            let message = format!("cannot run {}: {}", program.display(), cause(&error));
            Err(Error::new(message).help("check the command's name and PATH"))
        }
    }
}

pub(super) fn is_running(child: &mut Child) -> bool {
    matches!(child.try_wait(), Ok(None))
}

pub(super) fn exit_status(child: &mut Child) -> Option<ExitStatus> {
    child.try_wait().ok().flatten()
}

/// Ends a workload that has outlived the recording.
pub(super) fn terminate(mut child: Child) {
    process::signal(child.id(), libc::SIGTERM);
    let signalled = Instant::now();
    while is_running(&mut child) && signalled.elapsed() < GRACE_PERIOD {
        std::thread::sleep(POLL_INTERVAL);
    }
    if child.kill().is_ok() {
        _ = child.wait();
    }
}
