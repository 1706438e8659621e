//! A process's snapshot as it is stored, and the list of each sentry's stubs. docs/formats.md describes them.

use super::gc::Need;
use super::handle::{Store, StoreWriter};
use super::layout::{SNAPSHOT_SUFFIX, STUBS_SUFFIX, entries, parse_name, process_stem};
use crate::base::error::invalid;
use crate::base::id::{Digest, Pid, ProcessId, Stamp};
use crate::base::log;
use crate::base::packaging::Packaging;
use crate::resolve::snapshot::{Identity, Seen, Snapshot};
use crate::symbols::DebugFiles;
use crate::symbols::elf::Elf;
use crate::sys::atomic;
use crate::sys::blob::Blob;
use crate::sys::clock::{self, SECOND};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

pub(crate) const VERSION: u32 = 1;

/// A binary's files in the store.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct SavedBinary {
    pub file: Digest,
    pub debug: Vec<Digest>,
    pub supplement: Option<Digest>,
    pub split: Vec<Digest>,
    pub perf_finds_debug: bool,
    #[serde(default, skip_serializing_if = "Packaging::is_empty")]
    pub packaging: Packaging,
}

impl SavedBinary {
    pub fn debug_files(&self) -> impl Iterator<Item = &Digest> {
        self.debug.iter().chain(&self.supplement).chain(&self.split)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct StoredSnapshot {
    pub version: u32,
    /// Its regions refer to `binaries` by index.
    #[serde(flatten)]
    pub snapshot: Snapshot<usize>,
    pub binaries: Vec<SavedBinary>,
    /// A whole copy of its JIT map, with no times. Only the snapshots of older releases have one.
    pub jit_map: Option<Digest>,
}

/// The one field that a snapshot of any version has.
#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

impl StoredSnapshot {
    pub fn new(process: Identity) -> Self {
        Self {
            version: VERSION,
            snapshot: Snapshot::new(process),
            binaries: Vec::new(),
            jit_map: None,
        }
    }

    /// The error is `Unsupported` for another version's, and `InvalidData` for a damaged one.
    pub fn parse(bytes: &[u8]) -> io::Result<Self> {
        let stored: Self = match serde_json::from_slice(bytes) {
            Ok(stored) => stored,
            Err(error) => {
                if let Ok(Versioned { version }) = serde_json::from_slice(bytes) {
                    check_version(version)?;
                }
                return Err(invalid(format!("it is damaged ({error})")));
            }
        };
        check_version(stored.version)?;
        if !stored
            .snapshot
            .regions
            .iter()
            .all(|seen| stored.has_indexes_of(seen))
        {
            return Err(invalid("it is damaged (an index is out of range)"));
        }
        Ok(stored)
    }

    /// Whether the binary and the scans that a region refers to are there.
    fn has_indexes_of(&self, seen: &Seen<usize>) -> bool {
        if let Ok(mapped) = &seen.region.outcome
            && mapped.binary >= self.binaries.len()
        {
            return false;
        }
        seen.first <= seen.last && seen.last < self.snapshot.scans.len()
    }

    /// The store's objects that it needs.
    pub fn objects(&self) -> impl Iterator<Item = Digest> {
        let files = self
            .binaries
            .iter()
            .flat_map(|saved| [&saved.file].into_iter().chain(saved.debug_files()));
        files.copied().chain(self.jit_map)
    }

    /// The index of a binary, which is added if it is new.
    pub fn index_of(&mut self, binary: SavedBinary) -> usize {
        if let Some(index) = self.binaries.iter().position(|known| *known == binary) {
            return index;
        }
        self.binaries.push(binary);
        self.binaries.len() - 1
    }
}

fn check_version(version: u32) -> io::Result<()> {
    if version == VERSION {
        return Ok(());
    }
    let message = format!("it has format version {version}, which needs a newer perfmap-gen");
    Err(io::Error::new(ErrorKind::Unsupported, message))
}

pub(crate) fn read_snapshot(path: &Path) -> io::Result<StoredSnapshot> {
    let file = Blob::from_file(File::open(path)?)?;
    StoredSnapshot::parse(&file.read_text()?)
}

fn stub_list_path(boot_directory: &Path, sentry: ProcessId) -> PathBuf {
    boot_directory.join(process_stem(sentry, &[]) + STUBS_SUFFIX)
}

impl Store {
    fn snapshot_path(&self, process: &Identity) -> PathBuf {
        let name = process_stem(process.id, &process.nested_pids) + SNAPSHOT_SUFFIX;
        self.boot_directory().join(name)
    }

    /// The snapshot of a process of this boot.
    pub fn snapshot(&self, process: &Identity) -> io::Result<StoredSnapshot> {
        read_snapshot(&self.snapshot_path(process))
    }

    /// Those of a binary's debug files that the store still has.
    pub fn debug_files(&self, saved: &SavedBinary) -> DebugFiles {
        let open = |digest: &Digest| Elf::parse(self.object(*digest).ok()?).ok();
        DebugFiles {
            files: saved.debug.iter().filter_map(open).collect(),
            supplement: saved.supplement.as_ref().and_then(open),
            split: saved.split.iter().filter_map(open).collect(),
            perf_finds: saved.perf_finds_debug,
        }
    }

    /// What it takes to save a scan of a process that has these files.
    pub fn need_for_snapshot<'a>(
        &self,
        process: &Identity,
        files: impl IntoIterator<Item = &'a Blob>,
    ) -> Need {
        let mut need = Need {
            path: self.snapshot_path(process),
            process: Some(process.id),
            ..Need::default()
        };
        for file in files {
            need.total_bytes += file.len();
            match self.known_digest(file) {
                Some(digest) if self.object_path(digest).exists() => need.objects.push(digest),
                _ => need.new_bytes += file.len(),
            }
        }
        need
    }

    /// The snapshots in a boot's directory, under each pid that their process had.
    pub fn snapshots(boot_directory: &Path) -> FxHashMap<Pid, Vec<PathBuf>> {
        let mut by_pid = FxHashMap::<_, Vec<_>>::default();
        for (name, path) in entries(boot_directory) {
            let Some(process) = parse_name(&name, SNAPSHOT_SUFFIX) else {
                continue;
            };
            for pid in process.pids {
                by_pid.entry(pid).or_default().push(path.clone());
            }
        }
        by_pid
    }

    /// The stubs that a sentry has been seen with.
    pub fn stubs(boot_directory: &Path, sentry: ProcessId) -> Vec<Pid> {
        let list = fs::read_to_string(stub_list_path(boot_directory, sentry)).unwrap_or_default();
        list.lines().filter_map(|pid| pid.parse().ok()).collect()
    }
}

impl StoreWriter<'_> {
    pub fn add_stub(&self, sentry: ProcessId, stub: Pid) -> io::Result<()> {
        let _lock = self.lock_boot_directory()?;
        let directory = self.store.boot_directory();
        let mut stubs = Store::stubs(&directory, sentry);
        if stubs.contains(&stub) {
            return Ok(());
        }
        stubs.push(stub);
        let lines: Vec<_> = stubs.iter().map(|pid| format!("{pid}\n")).collect();
        atomic::write(
            &stub_list_path(&directory, sentry),
            lines.concat().as_bytes(),
        )
    }

    /// Changes a process's snapshot, and writes it only if that made a difference. Says whether it did.
    pub fn update(
        &self,
        process: &Identity,
        change: impl FnOnce(&mut StoredSnapshot),
    ) -> io::Result<bool> {
        let _lock = self.lock_boot_directory()?;
        let path = self.store.snapshot_path(process);
        let old = match read_snapshot(&path) {
            Ok(old) => Some(old),
            Err(error) => match error.kind() {
                // A damaged snapshot is started anew.
                ErrorKind::NotFound | ErrorKind::InvalidData => None,
                ErrorKind::Unsupported => {
                    log::warn(format!(
                        "the snapshot {} is left as it is: {error}",
                        path.display()
                    ));
                    return Ok(false);
                }
                _ => return Err(error),
            },
        };
        let mut new = match &old {
            Some(old) => old.clone(),
            None => StoredSnapshot::new(process.clone()),
        };
        new.snapshot.process.update(process.clone());
        change(&mut new);
        if old.as_ref() == Some(&new) {
            keep_fresh(&path)?;
            return Ok(false);
        }
        let text = serde_json::to_vec(&new)?;
        let old_size = fs::metadata(&path).map_or(0, |meta| meta.len());
        atomic::write(&path, &text)?;
        self.count_added((text.len() as u64).saturating_sub(old_size));
        Ok(true)
    }
}

/// `gc` goes by a file's age, which should count from when it was last needed.
fn keep_fresh(path: &Path) -> io::Result<()> {
    const HOUR: i64 = 3600 * SECOND;
    let file = File::open(path)?;
    if clock::wall() - Stamp::from(&file.metadata()?).modified > HOUR {
        file.set_modified(SystemTime::now())?;
    }
    Ok(())
}
