//! Opens a file only if it is a regular one, and only if it answers in time.

use super::filesystem;
use crate::base::error::MORE_FILES;
use crate::base::{limits, log};
use crate::sys::blob::Blob;
use crate::sys::deadline;
use crate::sys::raw::path_of_fd;
use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::Errno;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;

/// The slowest that a remote filesystem may deliver a file, which is about 20 MiB a second.
const BYTES_PER_MILLISECOND: u64 = 20 << 10;

/// Opens what a link in /proc, such as `exe` or `fd/3`, leads to.
pub(crate) fn open_link(dir: &Arc<OwnedFd>, link: String) -> io::Result<Blob> {
    let dir = dir.clone();
    open_blob(move |flags| {
        Ok(rustix::fs::openat(
            &*dir,
            &link,
            flags | OFlags::CLOEXEC,
            Mode::empty(),
        )?)
    })
}

/// Opens a regular file within the deadline. `open` opens its path with the flags that it is given.
pub(super) fn open_blob(
    open: impl Fn(OFlags) -> io::Result<OwnedFd> + Send + 'static,
) -> io::Result<Blob> {
    let (blob, is_remote) = deadline::within(limits::ANSWER_TIME, move || {
        let file = open_if_regular(open).inspect_err(warn_if_out_of_descriptors)?;
        let is_remote = filesystem::is_remote(&file);
        Ok((Blob::from_file(file)?, is_remote))
    })?;
    if !is_remote || blob.len() > limits::SUSPECT_FILE {
        return Ok(blob);
    }
    // Any later read could hang too, so all of the file is read here, where there is a deadline.
    let reading_time = Duration::from_millis(blob.len() / BYTES_PER_MILLISECOND);
    deadline::within(limits::ANSWER_TIME + reading_time, move || blob.detach())
}

fn warn_if_out_of_descriptors(error: &io::Error) {
    if error.raw_os_error() == Some(libc::EMFILE) {
        log::warn(format!(
            "too many open files, so some binaries are missed; {MORE_FILES}"
        ));
    }
}

/// Checks a file's type before it opens the file, since opening a FIFO blocks, and opening a device may act on it.
pub(super) fn open_if_regular(open: impl Fn(OFlags) -> io::Result<OwnedFd>) -> io::Result<File> {
    let handle = open(OFlags::PATH)?;
    let checked = rustix::fs::fstat(&handle)?;
    if FileType::from_raw_mode(checked.st_mode) != FileType::RegularFile {
        return Err(io::Error::new(
            io::ErrorKind::InvalidInput,
            "not a regular file",
        ));
    }
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = match rustix::fs::open(path_of_fd(&handle), flags, Mode::empty()) {
        // Without /proc the path has to be resolved again, and may lead to another file by now.
        Err(Errno::NOENT) => File::from(open(flags)?),
        result => File::from(result?),
    };
    let opened = file.metadata()?;
    if !opened.is_file() || opened.ino() != checked.st_ino {
        return Err(io::Error::other("it was replaced while it was opened"));
    }
    Ok(file)
}

/// Whether reading all of `blob` would be an unreasonable amount of work. A huge sparse or remote file costs a target
/// nothing to make, so the limit is lower for those.
pub(crate) fn is_oversized(blob: &Blob) -> bool {
    let mut limit = limits::FILE;
    if let Some(file) = blob.file() {
        let is_sparse = is_sparse(&file, blob.len());
        let is_remote = filesystem::is_remote(&file);
        if is_sparse || is_remote {
            limit = limits::SUSPECT_FILE;
        }
    }
    blob.len() > limit
}

/// Whether less than a 32nd of the file's length is stored.
fn is_sparse(file: &File, len: u64) -> bool {
    const BLOCK_SIZE: u64 = 512;
    file.metadata()
        .is_ok_and(|meta| len / 32 > meta.blocks() * BLOCK_SIZE)
}
