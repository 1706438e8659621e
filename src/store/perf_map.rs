//! `/tmp/perf-PID.map`, which JITs write too.
//!
//! The format has no room for a signature, so ours is in the file's timestamps: the nanoseconds of
//! its modification time are a hash of its size and seconds. Any write by another program ends that.

use crate::base::id::{Digest, Inode, Pid, Stamp};
use crate::perfdata::words;
use crate::proc::Process;
use crate::proc::procfs::Proc;
use crate::sys::atomic::{AtomicFile, directory_of};
use crate::sys::clock::{self, SECOND};
use crate::sys::fs::Root;
use rustix::fs::{XattrFlags, fsetxattr, lgetxattr};
use rustix::process::geteuid;
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

/// Where perf looks for maps. It ignores TMPDIR.
pub(crate) const DIRECTORY: &str = "/tmp";
/// The extended attribute that has a hash of all that went into a map of ours.
const RECIPE_ATTRIBUTE: &str = "user.perfmap-gen.content";
/// A file's times lag behind the clock by up to a tick, and this is more than one.
const FILE_TIME_LAG: i64 = SECOND / 50;

pub(crate) fn path(pid: Pid) -> PathBuf {
    format!("{DIRECTORY}/perf-{pid}.map").into()
}

/// The pid in a name of the form `perf-PID.map`.
pub(crate) fn pid_in(file_name: &str) -> Option<Pid> {
    file_name
        .strip_prefix("perf-")?
        .strip_suffix(".map")?
        .parse()
        .ok()
}

fn pid_in_path(path: &Path) -> Option<Pid> {
    pid_in(path.file_name()?.to_str()?)
}

/// Who may read a map that we write. With no owner, a map where runtimes write theirs belongs to its process's user.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Access {
    pub mode: u32,
    pub owner: Option<u32>,
    pub group: Option<u32>,
}

impl Default for Access {
    fn default() -> Self {
        Self {
            mode: 0o600,
            owner: None,
            group: None,
        }
    }
}

impl Access {
    fn is_that_of(self, meta: &Metadata) -> bool {
        meta.mode() & !libc::S_IFMT == self.mode
            && meta.uid() == self.owner.unwrap_or(geteuid().as_raw())
            && self.group.is_none_or(|group| group == meta.gid())
    }
}

/// The nanoseconds that mark a map of this size, modified in this second, as ours.
fn signature(size: u64, seconds: i64) -> i64 {
    let [a, b, c, d, ..] = Digest::of(&words(&[size, seconds as u64])).0;
    i64::from(u32::from_le_bytes([a, b, c, d])) % SECOND
}

/// Whether a file has our signature.
pub(crate) fn is_ours(stamp: Stamp) -> bool {
    let seconds = stamp.modified.div_euclid(SECOND);
    let nanoseconds = stamp.modified.rem_euclid(SECOND);
    nanoseconds == signature(stamp.size, seconds)
}

/// Whether a file was last written before `started`.
pub(crate) fn is_from_before(stamp: Stamp, started: i64) -> bool {
    stamp.modified < started.saturating_sub(FILE_TIME_LAG)
}

/// Whether a file may be the log of `process`. It is not if it is a map of ours, or if an earlier process left it.
pub(crate) fn is_log_of(stamp: Stamp, process: &Process) -> bool {
    if is_ours(stamp) {
        return false;
    }
    // A process that was restored from a checkpoint is younger than its own log.
    !is_from_before(stamp, process.started()) || process.has_written_all_of(stamp.inode, stamp.size)
}

/// Whether a runtime in `process` would write its own map at `path`, however that is spelled.
pub(crate) fn is_place_for(path: &Path, process: &Process) -> bool {
    let Some(pid) = pid_in_path(path) else {
        return false;
    };
    let Some(directory) = inode_at(directory_of(path)) else {
        return false;
    };
    if pid == process.id.pid && inode_at(DIRECTORY.as_ref()) == Some(directory) {
        return true;
    }
    // In a container, a runtime goes by its innermost pid and its own /tmp.
    process.nested_pids.last() == Some(&pid) && map_directory_of(process) == Some(directory)
}

fn map_directory_of(process: &Process) -> Option<Inode> {
    process.root().ok()?.inode_at(DIRECTORY.as_ref()).ok()
}

fn inode_at(path: &Path) -> Option<Inode> {
    Root::HOST.inode_at(path).ok()
}

/// What is at the place of a process's map.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum MapSlot {
    /// Nothing, a map of ours, or something else that is no program's map.
    Replaceable,
    /// The map of a JIT that had the pid before this process. A recording may need it.
    Abandoned,
    /// A file that the process has open, or that another program has written since the process started.
    InUse,
}

/// Whether the process has the file at `path` open. It would go on writing to one that we had replaced.
pub(crate) fn is_open_in(path: &Path, process: &Process) -> bool {
    inode_at(path).is_some_and(|inode| process.has_open(inode))
}

/// What is at `path`, where the map of `process` belongs. `None` stands for a pid that no process has now.
pub(crate) fn occupant(path: &Path, process: Option<&Process>) -> MapSlot {
    let Ok(meta) = fs::symlink_metadata(path) else {
        return MapSlot::Replaceable;
    };
    if process.is_some_and(|process| is_open_in(path, process)) {
        return MapSlot::InUse;
    }
    // People link to the map inside a container. Any other link is replaced, and never followed.
    if meta.is_symlink() && is_link_to_map(path) {
        return MapSlot::InUse;
    }
    let stamp = Stamp::from(&meta);
    if !meta.is_file() || is_ours(stamp) {
        return MapSlot::Replaceable;
    }
    match process {
        Some(process) if !is_from_before(stamp, process.started()) => MapSlot::InUse,
        _ => MapSlot::Abandoned,
    }
}

fn is_link_to_map(link: &Path) -> bool {
    let target = fs::read_link(link).unwrap_or_default();
    pid_in_path(&target).is_some() && link.exists()
}

/// Whether another program is writing the map of `process` that perf reads.
pub(crate) fn is_foreign(process: &Process) -> bool {
    occupant(&path(process.id.pid), Some(process)) == MapSlot::InUse
}

/// Whether the map under this process's pid is one that we wrote before the process started.
pub(crate) fn is_ours_for_earlier_owner(process: &Process) -> bool {
    let Ok(meta) = fs::symlink_metadata(path(process.id.pid)) else {
        return false;
    };
    let stamp = Stamp::from(&meta);
    // The modification time is our signature, so only the change time says when the map was written.
    is_ours(stamp) && stamp.changed < process.started()
}

/// Whether a map of ours has outlived the process that it was written for.
pub(crate) fn is_orphaned(proc: &Arc<Proc>, pid: Pid, stamp: Stamp) -> bool {
    // The modification time is our signature, so only the change time says when the map was written.
    let written_by = stamp.changed.saturating_add(FILE_TIME_LAG);
    match proc.process(pid) {
        Ok(process) => process.started() > written_by,
        Err(_) => true,
    }
}

/// The state of the map of a pid, if it is one that we wrote.
pub(crate) fn our_map(pid: Pid) -> Option<Stamp> {
    let meta = fs::symlink_metadata(path(pid)).ok()?;
    let stamp = Stamp::from(&meta);
    (meta.is_file() && is_ours(stamp)).then_some(stamp)
}

/// Whether the map at `path` is ours, was made from `recipe`, and has this access.
pub(crate) fn is_current(path: &Path, recipe: Digest, access: Access) -> bool {
    let mut noted = [0; 32];
    if lgetxattr(path, RECIPE_ATTRIBUTE, &mut noted).is_err() || noted != recipe.0 {
        return false;
    }
    fs::symlink_metadata(path)
        .is_ok_and(|meta| is_ours(Stamp::from(&meta)) && access.is_that_of(&meta))
}

/// Signs a finished map, and gives it its mode and owner. `recipe` is a hash of all that went into it.
pub(crate) fn seal(
    atomic_file: &mut AtomicFile,
    recipe: Option<Digest>,
    access: Access,
) -> io::Result<()> {
    let size = atomic_file.file().metadata()?.len();
    let seconds = clock::wall() / SECOND;
    // The recipe and the signature may fail to be set. The map is then only rewritten, or left alone, more often.
    if let Some(recipe) = recipe {
        _ = fsetxattr(
            atomic_file.file(),
            RECIPE_ATTRIBUTE,
            &recipe.0,
            XattrFlags::empty(),
        );
    }
    let signed_time = UNIX_EPOCH + Duration::new(seconds as u64, signature(size, seconds) as u32);
    _ = atomic_file.file().set_modified(signed_time);
    atomic_file.set_mode(access.mode)?;
    if access.owner.is_some() || access.group.is_some() {
        fchown(atomic_file.file(), access.owner, access.group)?;
    }
    Ok(())
}
