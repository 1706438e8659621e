//! The maps that dead JITs left in /tmp, and that we have replaced with our own. docs/formats.md describes them.

use super::handle::{Store, StoreWriter};
use super::layout::entries;
use crate::base::error::invalid;
use crate::base::id::Pid;
use crate::base::limits;
use crate::sys::atomic::AtomicFile;
use crate::sys::blob::Blob;
use crate::sys::fs;
use std::io;
use std::path::PathBuf;

const SUFFIX: &str = ".map";

/// A copy of a map. The times are those of the original, by the wall clock.
pub(crate) struct KeptMap {
    pub path: PathBuf,
    pub pid: Pid,
    /// When the next owner of the pid started.
    pub ended_by: i64,
    pub born: Option<i64>,
    pub modified: i64,
}

/// Reads a name of the form `PID.ENDED.BORN.MODIFIED.map`, where `BORN` is 0 if it is not known.
fn parse(name: &str, path: PathBuf) -> Option<KeptMap> {
    let fields: Vec<&str> = name.strip_suffix(SUFFIX)?.split('.').collect();
    let [pid, ended_by, born, modified] = fields[..] else {
        return None;
    };
    let born = match born.parse().ok()? {
        0 => None,
        born => Some(born),
    };
    Some(KeptMap {
        path,
        pid: pid.parse().ok()?,
        ended_by: ended_by.parse().ok()?,
        born,
        modified: modified.parse().ok()?,
    })
}

/// Whether the file with this name in a boot's directory is such a copy.
pub(super) fn is_kept_map(name: &str) -> bool {
    parse(name, PathBuf::new()).is_some()
}

impl Store {
    /// The running boot's copies, in the order in which their writers ended.
    pub fn kept_maps(&self) -> Vec<KeptMap> {
        let mut maps: Vec<_> = entries(&self.boot_directory())
            .filter_map(|(name, path)| parse(&name, path))
            .collect();
        maps.sort_by_key(|map| map.ended_by);
        maps
    }
}

impl StoreWriter<'_> {
    /// Keeps the map that a process with this pid had written before `ended_by`.
    pub fn keep_map(&self, pid: Pid, map: &Blob, ended_by: i64) -> io::Result<()> {
        if map.len() > limits::TEXT_FILE {
            return Err(invalid("the map is larger than the limit"));
        }
        let Some(state) = fs::state(map) else {
            return Err(invalid("the map's times cannot be read"));
        };
        let born = state.born.unwrap_or(0);
        let name = format!("{pid}.{ended_by}.{born}.{}{SUFFIX}", state.times.modified);
        let directory = self.store.boot_directory();
        let mut atomic_file = AtomicFile::new(&directory)?;
        map.copy_to(atomic_file.file())?;
        // The original is about to be replaced, so the copy must survive a power cut.
        atomic_file.file().sync_data()?;
        self.count_added(map.len());
        atomic_file.replace(&directory.join(name))
    }
}
