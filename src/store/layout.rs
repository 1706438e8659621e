//! The names of the store's files and directories.

use crate::base::id::{Pid, ProcessId};
use std::fs;
use std::path::{Path, PathBuf};

/// It holds the format's version, and is the lock.
pub(super) const MARKER: &str = "perfmap-gen-store";
/// How large the store is, and how large it may be.
pub(super) const ACCOUNT: &str = "account";
pub(super) const OBJECTS: &str = "objects";
pub(super) const INDEX: &str = "index";
pub(super) const TABLES: &str = "tables";
/// It has a directory for each boot, which holds all the files that follow here.
pub(super) const BOOTS: &str = "boots";

pub(super) const BOOT_FILE: &str = "boot.json";
pub(super) const KALLSYMS: &str = "kallsyms";
pub(super) const MODULES: &str = "modules";

// Each of these follows a `process_stem`.
pub(super) const SNAPSHOT_SUFFIX: &str = ".json";
pub(super) const JIT_SUFFIX: &str = ".jit";
pub(super) const STUBS_SUFFIX: &str = ".stubs";

/// The process that a file in a boot's directory is about.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct NamedProcess {
    pub id: ProcessId,
    /// All the pids in the name, its own included.
    pub pids: Vec<Pid>,
}

/// `4711.7-88120`: the pid that we know a process by, its pids in other namespaces, and its start time.
pub(super) fn process_stem(id: ProcessId, nested_pids: &[Pid]) -> String {
    let mut pids = vec![id.pid.to_string()];
    for &pid in nested_pids {
        if pid != id.pid {
            pids.push(pid.to_string());
        }
    }
    format!("{}-{}", pids.join("."), id.start)
}

/// Reads a name that consists of a [`process_stem`] and `suffix`.
pub(super) fn parse_name(name: &str, suffix: &str) -> Option<NamedProcess> {
    let (pid_list, start) = name.strip_suffix(suffix)?.split_once('-')?;
    let mut pids = Vec::new();
    for pid in pid_list.split('.') {
        pids.push(pid.parse().ok()?);
    }
    let id = ProcessId {
        pid: *pids.first()?,
        start: start.parse().ok()?,
    };
    Some(NamedProcess { id, pids })
}

/// The name and the path of each entry of a directory. One that cannot be read has none.
pub(super) fn entries(directory: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.path())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_gives_back_its_process() {
        let id = ProcessId {
            pid: 4711,
            start: 88120,
        };
        assert_eq!(process_stem(id, &[]), "4711-88120");
        assert_eq!(process_stem(id, &[4711, 7]), "4711.7-88120");
        let pids = vec![4711, 7];
        assert_eq!(
            parse_name("4711.7-88120.json", SNAPSHOT_SUFFIX),
            Some(NamedProcess { id, pids })
        );
        for other in [
            BOOT_FILE,
            "4711-88120.jit",
            "4711.-88120.json",
            "-1.json",
            "1-x.json",
        ] {
            assert_eq!(parse_name(other, SNAPSHOT_SUFFIX), None, "{other}");
        }
    }
}
