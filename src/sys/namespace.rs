//! A private mount namespace for one child process.

use rustix::mount::{self, MountFlags, MountPropagationFlags};
use rustix::thread::UnshareFlags;
use std::ffi::OsString;
use std::io;
use std::marker::PhantomData;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

/// Shows that the calling thread's mounts are its own. It cannot be sent to another thread.
pub(crate) struct PrivateMounts(PhantomData<*const ()>);

impl PrivateMounts {
    /// Whether we have the privilege. It is tried on a thread that ends at once.
    pub fn is_allowed() -> bool {
        let trial = std::thread::spawn(|| Self::enter().is_ok());
        trial.join().unwrap_or(false)
    }

    /// Moves the calling thread, and the children that it starts, to a mount namespace from which
    /// no mount propagates.
    pub fn enter() -> io::Result<Self> {
        // SAFETY: the descriptor table stays shared, which is what other threads rely on.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS)? };
        let only_inwards = MountPropagationFlags::REC | MountPropagationFlags::DOWNSTREAM;
        mount::mount_change("/", only_inwards)?;
        Ok(Self(PhantomData))
    }

    /// Makes the file or directory at `from` appear in place of the one at `over`.
    pub fn bind(&self, from: &Path, over: &Path) -> io::Result<()> {
        Ok(mount::mount_bind(from, over)?)
    }

    /// Mounts a new filesystem, such as `proc` or `tmpfs`.
    pub fn mount(&self, kind: &str, over: &Path) -> io::Result<()> {
        let flags = MountFlags::NOSUID | MountFlags::NODEV;
        Ok(mount::mount(kind, over, kind, flags, None)?)
    }

    /// Where something is mounted in this namespace.
    pub fn mount_points(&self) -> io::Result<Vec<PathBuf>> {
        const MOUNT_POINT_FIELD: usize = 4;
        let table = std::fs::read("/proc/thread-self/mountinfo")?;
        let mut mount_points = Vec::new();
        for line in table.split(|&byte| byte == b'\n') {
            if let Some(field) = line.split(|&byte| byte == b' ').nth(MOUNT_POINT_FIELD) {
                mount_points.push(unescape(field));
            }
        }
        Ok(mount_points)
    }
}

/// In mountinfo, a blank or a backslash in a path is a backslash and three octal digits.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut path = Vec::new();
    loop {
        match field {
            [
                b'\\',
                high @ b'0'..=b'3',
                middle @ b'0'..=b'7',
                low @ b'0'..=b'7',
                rest @ ..,
            ] => {
                path.push((high - b'0') * 64 + (middle - b'0') * 8 + (low - b'0'));
                field = rest;
            }
            [byte, rest @ ..] => {
                path.push(*byte);
                field = rest;
            }
            [] => return OsString::from_vec(path).into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_point_may_have_blanks_and_backslashes() {
        assert_eq!(unescape(br"/a\040b\134040"), Path::new(r"/a b\040"));
    }
}
