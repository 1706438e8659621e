//! Reading what the store holds, for the rules of pruning to decide on.

use super::rules::{Inventory, ProcessFile, StoredFile};
use crate::base::id::{Digest, Stamp};
use crate::base::log;
use crate::store::handle::Store;
use crate::store::jit;
use crate::store::kept_maps::is_kept_map;
use crate::store::layout::{
    BOOTS, JIT_SUFFIX, KALLSYMS, MODULES, OBJECTS, SNAPSHOT_SUFFIX, TABLES, entries, parse_name,
};
use crate::store::snapshot::read_snapshot;
use crate::sys::clock;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

/// The size and the age of what is at `path`. A directory of JIT logs is as young as its youngest file.
pub(super) fn stored_file(path: PathBuf) -> Option<StoredFile> {
    let stamp = Stamp::from(&fs::symlink_metadata(&path).ok()?);
    let mut size = stamp.size;
    let mut age = Duration::from_nanos(clock::wall().saturating_sub(stamp.modified).max(0) as u64);
    if is_jit_directory(&path) {
        let files: Vec<_> = entries(&path)
            .filter_map(|(_, file)| stored_file(file))
            .collect();
        size = total_size(&files);
        age = youngest(&files).unwrap_or(age);
    }
    Some(StoredFile { path, size, age })
}

fn total_size(files: &[StoredFile]) -> u64 {
    files.iter().map(|file| file.size).sum()
}

fn youngest(files: &[StoredFile]) -> Option<Duration> {
    files.iter().map(|file| file.age).min()
}

pub(super) fn is_jit_directory(path: &Path) -> bool {
    path.to_str().is_some_and(|path| path.ends_with(JIT_SUFFIX))
        && !path.is_symlink()
        && path.is_dir()
}

/// The files in a directory that have a hash as their name.
pub(super) fn files_by_hash(
    directory: &Path,
) -> impl Iterator<Item = (Digest, StoredFile)> + use<> {
    entries(directory).filter_map(|(name, path)| Some((name.parse().ok()?, stored_file(path)?)))
}

/// The directories that have a boot ID as their name.
pub(super) fn boot_directories(store: &Store) -> Vec<PathBuf> {
    let mut directories = Vec::new();
    for (name, path) in entries(&store.root.join(BOOTS)) {
        if name.len() == 32 && name.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            directories.push(path);
        }
    }
    directories
}

impl Inventory {
    /// This reads every snapshot.
    pub fn read(store: &Store, boots: &[PathBuf]) -> Self {
        let mut inventory = Self {
            objects: files_by_hash(&store.root.join(OBJECTS)).collect(),
            ..Self::default()
        };
        for directory in boots {
            let is_running_boot = *directory == store.boot_directory();
            for (name, path) in entries(directory) {
                inventory.add_entry_of_boot(store, is_running_boot, &name, path);
            }
        }
        for (_, table) in files_by_hash(&store.root.join(TABLES)) {
            inventory.tables.push(table);
        }
        for directory in boots {
            for name in [KALLSYMS, MODULES] {
                if let Some(file) = stored_file(directory.join(name)) {
                    inventory.kernel_bytes += file.size;
                    if *directory == store.boot_directory() {
                        inventory.running_kernel_bytes += file.size;
                    }
                }
            }
        }
        inventory
    }

    /// Adds a file in a boot's directory, if it is about a process.
    fn add_entry_of_boot(
        &mut self,
        store: &Store,
        is_running_boot: bool,
        name: &str,
        path: PathBuf,
    ) {
        if is_kept_map(name) {
            if let Some(map) = stored_file(path) {
                self.add_ended(map);
            }
            return;
        }
        let Some(process) =
            parse_name(name, SNAPSHOT_SUFFIX).or_else(|| parse_name(name, JIT_SUFFIX))
        else {
            return;
        };
        let Some(file) = stored_file(path) else {
            return;
        };
        let is_running = is_running_boot && store.proc.running(process.id).is_some();
        let owned = ProcessFile {
            file,
            running: is_running.then_some(process.id),
            objects: Vec::new(),
        };
        if is_jit_directory(&owned.file.path) {
            self.add_jit_logs(owned);
        } else {
            self.add_snapshot(owned);
        }
    }

    /// Adds a file that nothing writes to any more, and that needs no objects.
    fn add_ended(&mut self, file: StoredFile) {
        self.process_files.push(ProcessFile {
            file,
            running: None,
            objects: Vec::new(),
        });
    }

    /// A running process's logs that have ended are counted apart from its directory, so that they age. They would
    /// pile up otherwise, since each run from cron adds one for a JVM.
    fn add_jit_logs(&mut self, mut directory: ProcessFile) {
        if directory.running.is_some() {
            for paths in jit::superseded(&directory.file.path) {
                let files: Vec<_> = paths.into_iter().filter_map(stored_file).collect();
                directory.file.size = directory.file.size.saturating_sub(total_size(&files));
                // A log and its notes get the same age, so that they expire together.
                let age = youngest(&files).unwrap_or_default();
                for file in files {
                    self.add_ended(StoredFile { age, ..file });
                }
            }
        }
        self.process_files.push(directory);
    }

    /// A damaged snapshot is ours to remove, and one that cannot be read for another reason is not. Either is taken
    /// to need every object whose hash is in its text.
    fn add_snapshot(&mut self, mut snapshot: ProcessFile) {
        let path = &snapshot.file.path;
        let mut list = &mut self.process_files;
        match read_snapshot(path) {
            Ok(stored) => snapshot.objects.extend(stored.objects()),
            Err(error) => {
                log::warn(format!(
                    "the snapshot {} keeps its binaries, since it cannot be read: {error}",
                    path.display()
                ));
                snapshot.objects = hashes_in(&fs::read(path).unwrap_or_default());
                if error.kind() != io::ErrorKind::InvalidData {
                    list = &mut self.unreadable;
                }
            }
        }
        snapshot.objects.sort_unstable();
        snapshot.objects.dedup();
        list.push(snapshot);
    }
}

fn hashes_in(text: &[u8]) -> Vec<Digest> {
    let words = text.split(|byte| !byte.is_ascii_hexdigit());
    words
        .filter_map(|word| str::from_utf8(word).ok()?.parse().ok())
        .collect()
}

/// The bytes in the store and the age of its oldest snapshot, without the cost of reading any.
pub(crate) fn measure(store: &Store) -> (u64, Duration) {
    let boots = entries(&store.root.join(BOOTS)).map(|(_, directory)| directory);
    let mut size = 0;
    let mut oldest = Duration::ZERO;
    for directory in boots.chain([store.root.join(OBJECTS), store.root.join(TABLES)]) {
        for (name, path) in entries(&directory) {
            let Some(file) = stored_file(path) else {
                continue;
            };
            size += file.size;
            if parse_name(&name, SNAPSHOT_SUFFIX).is_some() || is_kept_map(&name) {
                oldest = oldest.max(file.age);
            }
        }
    }
    (size, oldest)
}
