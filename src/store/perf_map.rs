//! `/tmp/perf-PID.map`, which JITs write too.
//!
//! The format has no room for a signature, so ours is in the file's timestamps: the nanoseconds of
//! its modification time are a hash of its size and seconds. Any write by another program ends that.

use crate::id::{Digest, Pid, Stamp};
use crate::process::Process;
use crate::sys::atomic::Draft;
use crate::sys::clock::{self, SECOND};
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

/// perf ignores TMPDIR.
pub(crate) const FOLDER: &str = "/tmp";

pub(crate) fn path(pid: Pid) -> PathBuf {
    format!("{FOLDER}/perf-{pid}.map").into()
}

pub(crate) fn pid_in(file_name: &str) -> Option<Pid> {
    file_name.strip_prefix("perf-")?.strip_suffix(".map")?.parse().ok()
}

/// Who may read a map that we write.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Access {
    pub mode: u32,
    pub owner: Option<u32>,
    pub group: Option<u32>,
}

impl Default for Access {
    fn default() -> Self {
        Self { mode: 0o600, owner: None, group: None }
    }
}

const CONTENT: &str = "user.perfmap-gen.content";

fn signature(size: u64, seconds: i64) -> i64 {
    let hash = Digest::of(&crate::perfdata::words(&[size, seconds as u64])).0;
    i64::from(u32::from_le_bytes([hash[0], hash[1], hash[2], hash[3]])) % SECOND
}

pub(crate) fn is_ours(stamp: Stamp) -> bool {
    stamp.modified.rem_euclid(SECOND) == signature(stamp.size, stamp.modified.div_euclid(SECOND))
}

/// Whether a file was last written before `started`. File times lag by up to a tick.
pub(crate) fn is_from_before(stamp: Stamp, started: i64) -> bool {
    stamp.modified < started.saturating_sub(SECOND / 50)
}

/// Whether another program is writing the map at `path` for `process`. A file from before its
/// start was left by an earlier owner of the pid.
pub(crate) fn is_foreign(path: &Path, process: &Process) -> bool {
    let Ok(meta) = fs::symlink_metadata(path) else { return false };
    if meta.is_symlink() {
        // People link to the map inside a container. Any other link is replaced, never followed.
        let target = fs::read_link(path).unwrap_or_default();
        return target.file_name().and_then(|name| pid_in(name.to_str()?)).is_some() && path.exists();
    }
    let stamp = Stamp::from(&meta);
    let held = || process.descriptors().is_ok_and(|open| open.iter().any(|(_, name)| name.as_path() == path));
    meta.is_file() && !is_ours(stamp) && (!is_from_before(stamp, process.started()) || held())
}

/// Whether the map at `path` is ours, was made from `recipe`, and has this access.
pub(crate) fn is_current(path: &Path, recipe: Digest, access: Access) -> bool {
    use std::os::unix::fs::MetadataExt;
    let mut noted = [0; 32];
    let same = rustix::fs::lgetxattr(path, CONTENT, &mut noted).is_ok() && noted == recipe.0;
    same && fs::symlink_metadata(path).is_ok_and(|meta| {
        let owned = meta.uid() == access.owner.unwrap_or(rustix::process::geteuid().as_raw())
            && access.group.is_none_or(|group| group == meta.gid());
        is_ours(Stamp::from(&meta)) && meta.mode() & 0o7777 == access.mode && owned
    })
}

/// Signs a finished map and puts it at `path`. `recipe` is a hash of all that went into it.
pub(crate) fn publish(mut draft: Draft, path: &Path, recipe: Option<Digest>, access: Access) -> io::Result<()> {
    let (size, seconds) = (draft.file().metadata()?.len(), clock::wall() / SECOND);
    // Both are conveniences: without them the map is only rewritten, or left alone, more often.
    _ = recipe.map(|recipe| rustix::fs::fsetxattr(draft.file(), CONTENT, &recipe.0, rustix::fs::XattrFlags::empty()));
    _ = draft.file().set_modified(UNIX_EPOCH + Duration::new(seconds as u64, signature(size, seconds) as u32));
    draft.set_mode(access.mode)?;
    if access.owner.is_some() || access.group.is_some() {
        std::os::unix::fs::fchown(draft.file(), access.owner, access.group)?;
    }
    draft.replace(path)
}
