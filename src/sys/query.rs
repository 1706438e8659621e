//! Questions about files and mappings that only an ioctl or a rare system call answers.

use crate::addr::ProcessAddr;
use crate::id::{BuildId, Pid};
use rustix::fs::{AtFlags, StatxFlags};
use std::fs::File;
use std::os::fd::AsRawFd;

#[repr(C)]
#[derive(Default)]
struct ProcmapQuery {
    size: u64,
    flags: u64,
    addr: u64,
    vma: [u64; 6],
    device: [u32; 2],
    name_size: u32,
    build_id_size: u32,
    name_addr: u64,
    build_id_addr: u64,
}

/// The build ID of the file mapped at `addr`, from an open `maps` file. Needs Linux 6.11.
pub(crate) fn mapped_build_id(maps: &File, addr: ProcessAddr) -> Option<BuildId> {
    const PROCMAP_QUERY: u32 = 0xc068_6611;
    let mut id = [0u8; 20];
    let mut query = ProcmapQuery {
        size: size_of::<ProcmapQuery>() as u64,
        addr: addr.0,
        build_id_size: id.len() as u32,
        build_id_addr: id.as_mut_ptr() as u64,
        ..Default::default()
    };
    // SAFETY: `query` has the kernel's layout, and `id` is as long as `query` says.
    let status = unsafe { libc::ioctl(maps.as_raw_fd(), PROCMAP_QUERY as _, &mut query) };
    BuildId::new(id.get(..query.build_id_size as usize).filter(|_| status == 0)?)
}

/// The number that tells apart the files that have had one inode number, where there is one.
pub(crate) fn generation(file: &File) -> Option<u64> {
    let mut generation: libc::c_long = 0;
    // SAFETY: the request writes at most one long.
    let status = unsafe { libc::ioctl(file.as_raw_fd(), libc::FS_IOC_GETVERSION, &mut generation) };
    (status == 0 && generation != 0).then_some(u64::from(generation as u32))
}

/// A number for the file's mount that no other mount of this boot has. Needs Linux 6.8.
pub(crate) fn unique_mount(file: &File) -> Option<u64> {
    const UNIQUE: StatxFlags = StatxFlags::from_bits_retain(0x4000);
    let stat = rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, UNIQUE).ok()?;
    (stat.stx_mask & UNIQUE.bits() != 0).then_some(stat.stx_mnt_id)
}

/// Whether any process has `file` open for writing, if the kernel will say: it grants a read lease
/// only when none has.
pub(crate) fn has_writer(file: &File) -> Option<bool> {
    const F_SETSIG: libc::c_int = 10;
    let fd = file.as_raw_fd();
    // SAFETY: these requests take no pointers. A broken lease sends SIGURG, which is ignored.
    let granted = unsafe {
        libc::fcntl(fd, F_SETSIG, libc::SIGURG);
        libc::fcntl(fd, libc::F_SETLEASE, libc::F_RDLCK) == 0 && libc::fcntl(fd, libc::F_SETLEASE, libc::F_UNLCK) == 0
    };
    if granted {
        return Some(false);
    }
    (std::io::Error::last_os_error().raw_os_error() == Some(libc::EAGAIN)).then_some(true)
}

/// Whether two processes have one address space, if the kernel will say.
pub(crate) fn share_memory(one: Pid, other: Pid) -> Option<bool> {
    const KCMP_VM: libc::c_int = 1;
    // SAFETY: kcmp only compares; with KCMP_VM it takes no pointers.
    let order = unsafe { libc::syscall(libc::SYS_kcmp, one, other, KCMP_VM, 0, 0) };
    (order >= 0).then_some(order == 0)
}

/// The user id of a login name.
pub(crate) fn user_id(name: &str) -> Option<u32> {
    id_in("/etc/passwd", name)
}

pub(crate) fn group_id(name: &str) -> Option<u32> {
    id_in("/etc/group", name)
}

pub(crate) fn home_of(uid: u32) -> Option<std::path::PathBuf> {
    let users = std::fs::read_to_string("/etc/passwd").ok()?;
    let entry = users.lines().find(|line| line.split(':').nth(2) == Some(&uid.to_string()))?;
    entry.split(':').nth(5).map(Into::into)
}

/// Reads the file itself: a static binary cannot load the name service.
fn id_in(database: &str, name: &str) -> Option<u32> {
    name.parse().ok().or_else(|| {
        let text = std::fs::read_to_string(database).ok()?;
        let entry = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
        entry.split(':').nth(1)?.parse().ok()
    })
}
