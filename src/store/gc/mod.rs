//! Pruning the store, our maps in /tmp, and our entries in perf's cache.
//!
//! Only files whose names and places show that we wrote them are touched. For the store, [`inventory`] reads what is
//! there, [`rules`] decides by a [`Policy`] what goes, and the [`Pruner`] here removes it.

mod inventory;
mod rules;

pub(crate) use inventory::measure;
pub(crate) use rules::{CrowdedOut, Need, Policy, size_after_pruning};

use super::handle::Store;
use super::layout::{
    BOOT_FILE, INDEX, KALLSYMS, MODULES, OBJECTS, STUBS_SUFFIX, TABLES, entries, parse_name,
};
use super::objects::link_target;
use super::perf_cache::{BINARY, OURS, PATHS, PerfCache, SYMBOLS};
use super::perf_map;
use crate::base::error::{Context, Result};
use crate::base::id::{BuildId, Stamp};
use crate::symbols::elf::write::SUPPLEMENT;
use crate::sys::atomic::TEMP_PREFIX;
use crate::sys::process::release_freed_memory;
use crate::sys::scratch;
use inventory::{boot_directories, files_by_hash, is_jit_directory, stored_file};
use rules::{Inventory, Remainder, StoredFile, UnusedBoot};
use rustix::process::geteuid;
use serde::Serialize;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// What pruning did, or would do in a dry run.
#[derive(Default, Serialize)]
pub(crate) struct Pruned {
    pub removed: Vec<PathBuf>,
    pub freed_bytes: u64,
    pub store_bytes: u64,
    /// The files of running processes that there was no room for.
    #[serde(skip)]
    pub crowded_out: Vec<CrowdedOut>,
    /// The age of the newest file of an ended process that was removed.
    #[serde(skip)]
    pub newest_removed: Option<Duration>,
}

/// Prunes the store, our maps of dead processes and, if given, our entries in perf's cache.
pub(crate) fn prune(store: &Store, cache: Option<&PerfCache>, policy: Policy) -> Result<Pruned> {
    let mut pruner = Pruner::new(policy);
    if store.exists() {
        let _lock = store.lock_exclusive().context(|| store.failure())?;
        pruner.prune_store(store, None);
        release_freed_memory();
    }
    pruner.prune_maps(store);
    if let Some(cache) = cache {
        pruner.prune_cache(cache);
    }
    if !policy.dry_run {
        scratch::sweep(&std::env::temp_dir());
    }
    Ok(pruner.pruned)
}

/// Prunes the store so that it stays within `max_size` with what is needed, if it can be pruned that far.
pub(super) fn make_room(store: &Store, need: &Need, max_size: u64) -> Result<Pruned> {
    let mut pruner = Pruner::new(Policy {
        max_age: Duration::MAX,
        max_size,
        map_age: Duration::MAX,
        dry_run: false,
    });
    let _lock = store.lock_exclusive().context(|| store.failure())?;
    pruner.prune_store(store, Some(need));
    release_freed_memory();
    Ok(pruner.pruned)
}

/// Prunes only our maps of dead processes, at a cost that does not depend on the store.
pub(crate) fn prune_maps(store: &Store, policy: Policy) {
    Pruner::new(policy).prune_maps(store);
}

/// Removes files, and keeps the account of that.
struct Pruner {
    policy: Policy,
    pruned: Pruned,
}

impl Pruner {
    fn new(policy: Policy) -> Self {
        Self {
            policy,
            pruned: Pruned::default(),
        }
    }

    /// Returns the bytes that were freed, which are none if the file could not be removed.
    fn remove(&mut self, file: &StoredFile) -> u64 {
        if !self.policy.dry_run {
            let result = if is_jit_directory(&file.path) {
                fs::remove_dir_all(&file.path)
            } else {
                fs::remove_file(&file.path)
            };
            if result.is_err() {
                return 0;
            }
        }
        self.pruned.removed.push(file.path.clone());
        self.pruned.freed_bytes += file.size;
        file.size
    }

    /// The same for a file that may not be there.
    fn remove_path(&mut self, path: PathBuf) -> u64 {
        match stored_file(path) {
            Some(file) => self.remove(&file),
            None => 0,
        }
    }

    /// The caller holds the store's lock.
    fn prune_store(&mut self, store: &Store, need: Option<&Need>) {
        let boots = boot_directories(store);
        for directory in [store.root.join(OBJECTS), store.root.join(TABLES)]
            .iter()
            .chain(&boots)
        {
            self.remove_temporary_files(directory);
        }
        let policy = self.policy;
        let inventory = Inventory {
            need: need.cloned(),
            ..Inventory::read(store, &boots)
        };
        if need.is_some() && inventory.least_size() > policy.max_size {
            return;
        }
        let mut left = policy.apply(inventory, |file| self.remove(file));
        for directory in &boots {
            self.prune_stub_lists(directory);
        }
        for directory in &boots {
            if !left.is_in_use(directory) {
                self.prune_unused_boot(store, directory, &mut left);
            }
        }
        left.subtract(need.map_or(0, |need| need.new_bytes));
        if !policy.dry_run {
            self.prune_index(store, &left);
            store.note_size(left.size);
        }
        self.pruned.store_bytes = left.size;
        self.pruned.crowded_out = left.crowded_out;
        self.pruned.newest_removed = left.newest_removed;
    }

    /// No writer holds the lock, so any temporary file is from one that was killed.
    fn remove_temporary_files(&mut self, directory: &Path) {
        for (name, path) in entries(directory) {
            if name.starts_with(TEMP_PREFIX) {
                self.remove_path(path);
            }
        }
    }

    /// A sentry's list of stubs goes once none of them has a snapshot.
    fn prune_stub_lists(&mut self, boot_directory: &Path) {
        let snapshots = Store::snapshots(boot_directory);
        for (name, list) in entries(boot_directory) {
            let Some(sentry) = parse_name(&name, STUBS_SUFFIX) else {
                continue;
            };
            let stubs = Store::stubs(boot_directory, sentry.id);
            if !stubs.iter().any(|stub| snapshots.contains_key(stub)) {
                self.remove_path(list);
            }
        }
    }

    fn prune_unused_boot(&mut self, store: &Store, directory: &Path, left: &mut Remainder) {
        let boot = if directory == store.boot_directory() {
            UnusedBoot::Running
        } else {
            let kallsyms = stored_file(directory.join(KALLSYMS));
            UnusedBoot::Earlier {
                kallsyms_age: kallsyms.map(|file| file.age),
            }
        };
        if !self.policy.removes_boot(boot, left.size) {
            return;
        }
        left.subtract(self.remove_path(directory.join(KALLSYMS)));
        left.subtract(self.remove_path(directory.join(MODULES)));
        // The boot's own file was never counted in the store's size.
        self.remove_path(directory.join(BOOT_FILE));
        if !self.policy.dry_run {
            _ = fs::remove_dir(directory);
        }
    }

    /// The index has only shortcuts, so its links are left out of the account.
    fn prune_index(&self, store: &Store, left: &Remainder) {
        for (_, link) in files_by_hash(&store.root.join(INDEX)) {
            if self
                .policy
                .removes_link(link.age, link_target(&link.path), left)
            {
                _ = fs::remove_file(link.path);
            }
        }
    }

    fn prune_maps(&mut self, store: &Store) {
        for (name, path) in entries(perf_map::DIRECTORY.as_ref()) {
            if let Some(pid) = perf_map::pid_in(&name)
                && let Some(stamp) = removable_map(&path)
                && perf_map::is_orphaned(&store.proc, pid, stamp)
                && let Some(map) = stored_file(path)
                && map.age >= self.policy.map_age
            {
                self.remove(&map);
            }
        }
    }

    fn prune_cache(&mut self, cache: &PerfCache) {
        for (name, directory) in entries(&cache.root.join(OURS)) {
            let Ok(id) = name.parse::<BuildId>() else {
                continue;
            };
            if id.is_derived() && cache.unused_for(id) >= self.policy.max_age {
                self.remove_cache_entry(cache, id, &directory);
            }
        }
    }

    /// The links go first, so that perf never finds half an entry.
    fn remove_cache_entry(&mut self, cache: &PerfCache, id: BuildId, directory: &Path) {
        let path_links = cache.path_links(id);
        for link in &path_links {
            self.remove_path(link.clone());
        }
        self.remove_path(cache.link(id));
        for name in [SYMBOLS, BINARY, SUPPLEMENT, PATHS] {
            self.remove_path(directory.join(name));
        }
        if self.policy.dry_run {
            return;
        }
        _ = fs::remove_dir(directory);
        for link in &path_links {
            remove_empty_directories_above(link, &cache.root);
        }
    }
}

/// The stamp of the file at `path`, if it is a map of ours that this user may remove.
fn removable_map(path: &Path) -> Option<Stamp> {
    let meta = fs::symlink_metadata(path).ok()?;
    let stamp = Stamp::from(&meta);
    let user = geteuid();
    let may_remove = user.is_root() || meta.uid() == user.as_raw();
    (meta.is_file() && perf_map::is_ours(stamp) && may_remove).then_some(stamp)
}

fn remove_empty_directories_above(path: &Path, top: &Path) {
    for directory in path.ancestors().skip(1) {
        if directory == top || fs::remove_dir(directory).is_err() {
            return;
        }
    }
}
