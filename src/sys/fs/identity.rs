//! Finds out what tells one file from another: its inode, its times and its mount.

use super::filesystem;
use crate::base::addr::ProcessAddr;
use crate::base::id::{FileState, FileTimes, Filesystem, Inode};
use crate::base::mapping;
use crate::sys::blob::Blob;
use crate::sys::{clock, query};
use rustix::fs::{AtFlags, Statx, StatxFlags, statx};
use rustix::mm::{self, MapFlags, ProtFlags};
use std::fs::File;
use std::io;
use std::os::fd::AsFd;

/// The inode that `name` in `dir` leads to, or that of `dir` for an empty name. No server is asked, so it cannot hang.
pub(crate) fn cached_inode(dir: impl AsFd, name: &str) -> io::Result<Inode> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let stat = statx(dir, name, flags, StatxFlags::INO)?;
    Ok(Inode {
        major: stat.stx_dev_major,
        minor: stat.stx_dev_minor,
        number: stat.stx_ino,
    })
}

/// What is known of the file behind `blob`. `None` if its bytes are not from a file.
pub(crate) fn state(blob: &Blob) -> Option<FileState> {
    let stamp = blob.stamp()?;
    let mut state = FileState {
        inode: stamp.inode,
        generation: 0,
        times: FileTimes {
            modified: stamp.modified,
            changed: stamp.changed,
        },
        born: None,
        owner: u32::MAX,
        mount: 0,
        filesystem: Filesystem::Other,
    };
    // The rest takes a descriptor, which the blob may have given up.
    let Some(file) = blob.file() else {
        return Some(state);
    };
    if let Ok(stat) = statx(
        &file,
        "",
        AtFlags::EMPTY_PATH,
        StatxFlags::ALL | StatxFlags::MNT_ID,
    ) {
        state.born = birth_time(&stat);
        state.owner = stat.stx_uid;
        state.mount = stat.stx_mnt_id;
    }
    state.generation = query::generation(&file).unwrap_or(0);
    state.filesystem = filesystem::kind(&file);
    Some(state)
}

/// When the file was created, if its filesystem keeps that.
fn birth_time(stat: &Statx) -> Option<i64> {
    if stat.stx_mask & StatxFlags::BTIME.bits() == 0 {
        return None;
    }
    let born = stat.stx_btime;
    Some(clock::nanoseconds(born.tv_sec, born.tv_nsec.into()))
}

/// The inode that `/proc/PID/maps` shows for a mapping of `file`, which may not be the one that `stat` shows. We make
/// such a mapping to find out.
pub(crate) fn inode_in_maps(file: &File) -> Option<Inode> {
    let anywhere = std::ptr::null_mut();
    // SAFETY: a new mapping at an address that the kernel picks aliases nothing, and it is never read.
    let start = unsafe { mm::mmap(anywhere, 1, ProtFlags::empty(), MapFlags::PRIVATE, file, 0) };
    let start = start.ok()?;
    let maps = std::fs::read("/proc/self/maps");
    // SAFETY: this is the mapping that was just made, and nothing refers to it.
    _ = unsafe { mm::munmap(start, 1) };
    let addr = ProcessAddr(start.addr() as u64);
    let mappings = mapping::parse(&maps.ok()?);
    let ours = mappings
        .iter()
        .find(|mapping| mapping.span.contains(addr))?;
    Some(ours.inode)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mapping_shows_its_file_s_inode_number() {
        let file = tempfile::tempfile().unwrap();
        let inode = cached_inode(&file, "").unwrap();
        assert_eq!(inode_in_maps(&file).unwrap().number, inode.number);
    }
}
