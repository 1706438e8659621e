//! A private mount namespace for one child process.

use rustix::mount::{self, MountFlags, MountPropagationFlags};
use rustix::thread::UnshareFlags;
use std::io;
use std::path::Path;

/// Shows that the calling thread's mounts are its own.
pub(crate) struct PrivateMounts(std::marker::PhantomData<*const ()>);

impl PrivateMounts {
    pub fn is_allowed() -> bool {
        std::thread::spawn(|| Self::enter().is_ok()).join().unwrap_or(false)
    }

    /// Moves the calling thread, and the children that it starts, to a mount namespace from which
    /// no mount propagates.
    pub fn enter() -> io::Result<Self> {
        // SAFETY: the descriptor table stays shared, which is what other threads rely on.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS)? };
        mount::mount_change("/", MountPropagationFlags::REC | MountPropagationFlags::DOWNSTREAM)?;
        Ok(Self(std::marker::PhantomData))
    }

    pub fn bind(&self, from: &Path, over: &Path) -> io::Result<()> {
        Ok(mount::mount_bind(from, over)?)
    }

    /// Mounts a new filesystem, such as `proc` or `tmpfs`.
    pub fn mount(&self, kind: &str, over: &Path) -> io::Result<()> {
        Ok(mount::mount(kind, over, kind, MountFlags::NOSUID | MountFlags::NODEV, None)?)
    }
}
