//! Questions about files, mappings and processes that only an ioctl or a rare system call answers.
//!
//! An old kernel, a filesystem or a lack of privilege may leave any of them without an answer, which is `None`.

mod users;

use crate::base::addr::ProcessAddr;
use crate::base::id::{BuildId, Pid};
use libc::{c_int, c_long};
use rustix::fs::{AtFlags, StatxFlags};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
pub(crate) use users::{group_id, home_of, user_id};

// The `libc` crate does not have these two.
const F_SETSIG: c_int = 10;
const KCMP_VM: c_int = 1;

/// The build ID of the file that is mapped at `addr`, from a process's open `maps` file. This needs Linux 6.11.
pub(crate) fn mapped_build_id(maps: &File, addr: ProcessAddr) -> Option<BuildId> {
    /// The kernel reads no longer build ID than this.
    const LONGEST_ID: usize = 20;
    let mut id = [0u8; LONGEST_ID];
    // SAFETY: the struct has only integers, for which zeros are valid.
    let mut query: libc::procmap_query = unsafe { std::mem::zeroed() };
    query.size = size_of_val(&query) as u64;
    query.query_addr = addr.0;
    query.build_id_size = id.len() as u32;
    query.build_id_addr = id.as_mut_ptr() as u64;
    // SAFETY: `query` has the kernel's layout, and `id` is as long as `query` says.
    let status = unsafe { libc::ioctl(maps.as_raw_fd(), libc::PROCMAP_QUERY, &mut query) };
    if status != 0 {
        return None;
    }
    BuildId::new(id.get(..query.build_id_size as usize)?)
}

/// The number that tells apart the files that have had the same inode number, if the filesystem keeps one.
pub(crate) fn generation(file: &File) -> Option<u64> {
    let mut generation: c_long = 0;
    // SAFETY: the request writes at most one long.
    let status = unsafe { libc::ioctl(file.as_raw_fd(), libc::FS_IOC_GETVERSION, &mut generation) };
    if status != 0 || generation == 0 {
        return None;
    }
    Some(u64::from(generation as u32))
}

/// A number for the file's mount that no other mount of this boot has. This needs Linux 6.8.
pub(crate) fn unique_mount(file: &File) -> Option<u64> {
    let wanted = StatxFlags::from_bits_retain(libc::STATX_MNT_ID_UNIQUE);
    let stat = rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, wanted).ok()?;
    let is_answered = stat.stx_mask & wanted.bits() != 0;
    is_answered.then_some(stat.stx_mnt_id)
}

/// Whether any process has `file` open for writing. The kernel grants a read lease only when none has.
pub(crate) fn has_writer(file: &File) -> Option<bool> {
    let fd = file.as_raw_fd();
    // A writer that comes while we hold the lease has us sent a signal. SIGIO would end us, but SIGURG is ignored.
    // SAFETY: these requests take no pointers.
    let was_granted = unsafe {
        libc::fcntl(fd, F_SETSIG, libc::SIGURG);
        libc::fcntl(fd, libc::F_SETLEASE, libc::F_RDLCK) == 0
            && libc::fcntl(fd, libc::F_SETLEASE, libc::F_UNLCK) == 0
    };
    if was_granted {
        return Some(false);
    }
    match io::Error::last_os_error().raw_os_error() {
        Some(libc::EAGAIN) => Some(true),
        _ => None,
    }
}

/// Whether two processes have the same address space.
pub(crate) fn share_memory(one: Pid, other: Pid) -> Option<bool> {
    // SAFETY: kcmp only compares; with KCMP_VM it takes no pointers.
    let order = unsafe { libc::syscall(libc::SYS_kcmp, one, other, KCMP_VM, 0, 0) };
    if order < 0 {
        return None;
    }
    Some(order == 0)
}
