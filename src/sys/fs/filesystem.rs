//! The kinds of filesystem that need special treatment.

use crate::base::id::Filesystem;
use libc::c_long;
use std::os::fd::AsFd;

/// The number by which `statfs` tells the kind of a file's filesystem, or 0 if the call fails.
fn magic(fd: impl AsFd) -> c_long {
    rustix::fs::fstatfs(fd).map_or(0, |stat| stat.f_type as c_long)
}

/// Whether a server answers for the file, so that any read may hang.
pub(super) fn is_remote(fd: impl AsFd) -> bool {
    matches!(magic(fd), libc::FUSE_SUPER_MAGIC | libc::NFS_SUPER_MAGIC)
}

/// Whether the file is one of the kernel's interfaces, where reading can have side effects.
pub(super) fn is_virtual(fd: impl AsFd) -> bool {
    matches!(
        magic(fd),
        libc::PROC_SUPER_MAGIC
            | libc::SYSFS_MAGIC
            | libc::DEVPTS_SUPER_MAGIC
            | libc::CGROUP_SUPER_MAGIC
            | libc::CGROUP2_SUPER_MAGIC
            | libc::DEBUGFS_MAGIC
            | libc::TRACEFS_MAGIC
    )
}

pub(super) fn kind(fd: impl AsFd) -> Filesystem {
    match magic(fd) {
        libc::OVERLAYFS_SUPER_MAGIC => Filesystem::Overlay,
        libc::BTRFS_SUPER_MAGIC => Filesystem::Btrfs,
        _ => Filesystem::Other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs::File;

    #[test]
    fn proc_is_virtual_and_a_temporary_file_is_not() {
        assert!(is_virtual(File::open("/proc").unwrap()));
        assert!(!is_virtual(tempfile::tempfile().unwrap()));
    }
}
