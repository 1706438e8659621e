//! Decides which files a child process may open, by means of fanotify's permission events.
//!
//! The gate stands on the mounts of the child's private namespace. Those are copies that no other
//! process uses, so nobody else ever waits for it.

use super::namespace::PrivateMounts;
use super::raw::{check_status, path_of_fd};
use crate::base::id::Pid;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::path::{Path, PathBuf};

pub(crate) struct OpenGate(OwnedFd);

/// A call of `open`, which waits for our answer.
pub(crate) struct OpenRequest {
    pub file: File,
    pub thread: Pid,
}

impl OpenGate {
    /// This needs CAP_SYS_ADMIN in the first user namespace, and a kernel with CONFIG_FANOTIFY_ACCESS_PERMISSIONS.
    pub fn new() -> io::Result<Self> {
        let flags = libc::FAN_CLASS_CONTENT
            | libc::FAN_CLOEXEC
            | libc::FAN_NONBLOCK
            | libc::FAN_REPORT_TID
            | libc::FAN_UNLIMITED_QUEUE;
        let file_flags = libc::O_RDONLY | libc::O_CLOEXEC | libc::O_NONBLOCK;
        // SAFETY: the call takes no pointer.
        let fd = check_status(unsafe { libc::fanotify_init(flags, file_flags as u32) })?;
        // SAFETY: the kernel has just made this descriptor, so nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd) }))
    }

    /// Makes each open below the mounts of this thread's namespace wait for [`Self::answer`].
    pub fn guard(&self, private: &PrivateMounts) -> io::Result<()> {
        self.guard_mount(Path::new("/"))?;
        for mount_point in private.mount_points()? {
            if has_ordinary_files(&mount_point) {
                // A mount that we cannot reach, such as another user's FUSE, is closed to the child too.
                _ = self.guard_mount(&mount_point);
            }
        }
        Ok(())
    }

    fn guard_mount(&self, mount_point: &Path) -> io::Result<()> {
        // A symlink could lead through /proc to a mount of another namespace, whose users must not wait for us.
        let mount = rustix::fs::openat2(
            CWD,
            mount_point,
            OFlags::PATH | OFlags::CLOEXEC,
            Mode::empty(),
            ResolveFlags::NO_SYMLINKS,
        )?;
        let link = CString::new(format!("/proc/thread-self/fd/{}", mount.as_raw_fd()))?;
        // SAFETY: the path ends with a NUL and outlives the call.
        let status = unsafe {
            libc::fanotify_mark(
                self.0.as_raw_fd(),
                libc::FAN_MARK_ADD | libc::FAN_MARK_MOUNT,
                libc::FAN_OPEN_PERM,
                libc::AT_FDCWD,
                link.as_ptr(),
            )
        };
        check_status(status)?;
        Ok(())
    }

    /// The next request, if one is waiting.
    pub fn next_request(&self) -> Option<OpenRequest> {
        // There is room for exactly one event, whose last two fields are the file and the thread.
        let mut event = [0; size_of::<libc::fanotify_event_metadata>()];
        if rustix::io::read(&self.0, &mut event).ok()? < event.len() {
            return None;
        }
        let (rest, thread) = event.split_last_chunk()?;
        let fd = i32::from_ne_bytes(*rest.last_chunk()?);
        if fd < 0 {
            return None;
        }
        Some(OpenRequest {
            // SAFETY: the kernel has made this descriptor for the event, so nothing else owns it.
            file: unsafe { File::from_raw_fd(fd) },
            thread: Pid::from_ne_bytes(*thread),
        })
    }

    /// Lets the open go on, or makes it fail with EPERM.
    pub fn answer(&self, request: OpenRequest, is_allowed: bool) {
        let response = if is_allowed {
            libc::FAN_ALLOW
        } else {
            libc::FAN_DENY
        };
        let fd = request.file.as_raw_fd();
        let message = [fd.to_ne_bytes(), response.to_ne_bytes()].concat();
        // This fails only if the caller has been killed while it waited.
        _ = rustix::io::write(&self.0, &message);
    }
}

/// The kernel opens each file a second time for us, which a device or one of the kernel's own files may notice.
fn has_ordinary_files(mount_point: &Path) -> bool {
    let is_special = ["/proc", "/sys", "/dev"]
        .iter()
        .any(|top| mount_point.starts_with(top));
    !is_special || mount_point.starts_with("/dev/shm")
}

/// The descriptor is readable while a request waits.
impl AsFd for OpenGate {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl OpenRequest {
    /// The file's path, with no symlink in it.
    pub fn path(&self) -> io::Result<PathBuf> {
        std::fs::read_link(path_of_fd(&self.file))
    }

    /// Whether the caller is the first thread of its process.
    pub fn is_from_main_thread(&self) -> bool {
        let id = libc::c_long::from(self.thread as i32);
        let no_signal: libc::c_long = 0;
        // SAFETY: the call takes no pointer. With no signal, it only asks whether the process has this thread.
        let status = unsafe { libc::syscall(libc::SYS_tgkill, id, id, no_signal) };
        status == 0 || io::Error::last_os_error().raw_os_error() == Some(libc::EPERM)
    }
}
