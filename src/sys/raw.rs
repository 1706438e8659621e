//! Small helpers for calls that take or return bare descriptors.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;

/// The result of a C function that returns a negative number and sets `errno` when it fails.
pub(super) fn check_status(status: i32) -> io::Result<i32> {
    if status < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(status)
}

/// A path that leads to an open file for as long as its descriptor stays open, whatever happens to its name.
pub(super) fn path_of_fd(fd: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()).into()
}
