//! Pruning. Only files whose names and places show that we wrote them are touched.

use super::perf_cache::{self, PerfCache};
use super::{
    BOOT_FILE, BOOTS, INDEX, KALLSYMS, MARKER, OBJECTS, Store, TABLES, entries, jit, modules, parse_snapshot_name,
    perf_map, read_snapshot,
};
use crate::error::{Context, Result};
use crate::id::{BuildId, Digest, ProcessId, Stamp};
use crate::log;
use crate::sys::atomic::TEMP_PREFIX;
use crate::sys::clock::{self, SECOND};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;
use std::cmp::Reverse;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

#[derive(Clone, Copy)]
pub(crate) struct Policy {
    pub max_age: Duration,
    pub max_size: u64,
    /// How long the map of a dead process is kept.
    pub map_age: Duration,
    pub dry_run: bool,
}

#[derive(Default, Serialize)]
pub(crate) struct Pruned {
    pub removed: Vec<PathBuf>,
    pub freed_bytes: u64,
    pub store_bytes: u64,
    /// The running processes that there was no room for.
    #[serde(skip)]
    pub crowded_out: Vec<ProcessId>,
}

struct Item {
    path: PathBuf,
    size: u64,
    age: Duration,
}

fn item(path: PathBuf) -> Option<Item> {
    let stamp = Stamp::from(&fs::symlink_metadata(&path).ok()?);
    let age = Duration::from_nanos(clock::wall().saturating_sub(stamp.modified).max(0) as u64);
    if !is_jit_folder(&path) {
        return Some(Item { path, size: stamp.size, age });
    }
    let files: Vec<_> = entries(&path).filter_map(|(_, file)| item(file)).collect();
    let age = files.iter().map(|file| file.age).min().unwrap_or(age);
    Some(Item { path, size: files.iter().map(|file| file.size).sum(), age })
}

/// A process's JIT logs, which count as one file.
fn is_jit_folder(path: &Path) -> bool {
    path.to_str().is_some_and(|path| path.ends_with(jit::SUFFIX)) && !path.is_symlink() && path.is_dir()
}

/// Takes the logs that have ended out of a running process's folder, so that they age. Cron adds one for a JVM at each run.
fn ended_logs(folder: &mut Item) -> Vec<Item> {
    let mut ended = Vec::new();
    for files in jit::superseded(&folder.path) {
        let files: Vec<_> = files.into_iter().filter_map(item).collect();
        let age = files.iter().map(|file| file.age).min().unwrap_or_default();
        ended.extend(files.into_iter().map(|file| Item { age, ..file }));
    }
    folder.size = folder.size.saturating_sub(ended.iter().map(|file| file.size).sum());
    ended
}

fn hashed(folder: &Path) -> impl Iterator<Item = (Digest, Item)> + use<> {
    entries(folder).filter_map(|(name, path)| Some((name.parse().ok()?, item(path)?)))
}

/// The objects that a snapshot needs, and whether it is ours to remove. For one that cannot be read,
/// they are all the hashes in it.
fn objects_of(path: &Path) -> (Vec<Digest>, bool) {
    let (mut uses, is_known): (Vec<_>, _) = match read_snapshot(path) {
        Ok(snapshot) => (snapshot.objects().collect(), true),
        Err(_) if is_jit_folder(path) => (Vec::new(), true),
        Err(error) => {
            log::warn(format!("the snapshot {} keeps its binaries, since it cannot be read: {error}", path.display()));
            let text = fs::read(path).unwrap_or_default();
            let words = text.split(|byte| !byte.is_ascii_hexdigit()).filter_map(|word| str::from_utf8(word).ok());
            (words.filter_map(|word| word.parse().ok()).collect(), error.kind() == std::io::ErrorKind::InvalidData)
        }
    };
    uses.sort_unstable_by_key(|digest| digest.0);
    uses.dedup();
    (uses, is_known)
}

struct Pruner {
    policy: Policy,
    pruned: Pruned,
}

impl Pruner {
    fn remove(&mut self, item: &Item) -> u64 {
        let remove = if is_jit_folder(&item.path) { fs::remove_dir_all } else { fs::remove_file };
        if !self.policy.dry_run && remove(&item.path).is_err() {
            return 0;
        }
        self.pruned.removed.push(item.path.clone());
        self.pruned.freed_bytes += item.size;
        item.size
    }

    fn maps(&mut self, store: &Store) {
        for (name, path) in entries(perf_map::FOLDER.as_ref()) {
            let (Some(pid), Ok(meta)) = (perf_map::pid_in(&name), fs::symlink_metadata(&path)) else { continue };
            let stamp = Stamp::from(&meta);
            let owner = rustix::process::geteuid();
            if !meta.is_file() || !perf_map::is_ours(stamp) || !(owner.is_root() || meta.uid() == owner.as_raw()) {
                continue;
            }
            // Our signature moves the time by up to a second.
            let alive = store.proc.process(pid).is_ok_and(|process| process.started() <= stamp.modified + SECOND);
            if let Some(item) = item(path).filter(|item| !alive && item.age >= self.policy.map_age) {
                self.remove(&item);
            }
        }
    }

    fn cache(&mut self, cache: &PerfCache) {
        for (name, entry) in entries(&cache.root.join(perf_cache::OURS)) {
            let id = name.parse().ok().filter(|id: &BuildId| id.is_derived());
            if let Some(id) = id.filter(|_| item(entry.clone()).is_some_and(|entry| entry.age >= self.policy.max_age)) {
                let files = [perf_cache::SYMBOLS, perf_cache::BINARY, crate::elf::write::SUPPLEMENT]
                    .map(|name| entry.join(name));
                [cache.link(id)].into_iter().chain(files).filter_map(item).for_each(|item| _ = self.remove(&item));
                _ = (!self.policy.dry_run).then(|| fs::remove_dir(entry));
            }
        }
    }

    fn store(&mut self, store: &Store) {
        let is_boot = |name: &str| name.len() == 32 && name.bytes().all(|byte| byte.is_ascii_hexdigit());
        let boots: Vec<_> =
            entries(&store.root.join(BOOTS)).filter(|(name, _)| is_boot(name)).map(|(_, folder)| folder).collect();
        let folders = [OBJECTS, TABLES].map(|name| store.root.join(name));
        // No writer holds the lock, so these are from one that was killed.
        let leftovers = folders
            .iter()
            .chain(&boots)
            .flat_map(|folder| entries(folder))
            .filter(|(name, _)| name.starts_with(TEMP_PREFIX));
        leftovers.filter_map(|(_, path)| item(path)).for_each(|item| _ = self.remove(&item));

        let objects: FxHashMap<_, _> = hashed(&store.root.join(OBJECTS)).collect();
        let (mut snapshots, mut users) = (Vec::new(), FxHashMap::<Digest, usize>::default());
        let mut unknown = Vec::new();
        for folder in &boots {
            for (name, path) in entries(folder) {
                let owner = parse_snapshot_name(&name.replace(jit::SUFFIX, ".json"));
                let (Some((id, _)), Some(mut item)) = (owner, item(path)) else { continue };
                let alive =
                    *folder == store.boot_folder() && store.proc.process(id.pid).is_ok_and(|process| process.id == id);
                if alive && is_jit_folder(&item.path) {
                    snapshots.extend(ended_logs(&mut item).into_iter().map(|file| (None, file, Vec::new())));
                }
                let (uses, is_known) = objects_of(&item.path);
                uses.iter().for_each(|digest| *users.entry(*digest).or_default() += 1);
                if is_known { snapshots.push((alive.then_some(id), item, uses)) } else { unknown.push(item) }
            }
        }
        let mut tables: Vec<_> = hashed(&store.root.join(TABLES)).map(|(_, item)| item).collect();
        let kernels: Vec<_> = boots
            .iter()
            .flat_map(|folder| [KALLSYMS, modules::FILE].map(|name| item(folder.join(name))))
            .flatten()
            .collect();
        let everything = objects
            .values()
            .chain(snapshots.iter().map(|(_, item, _)| item))
            .chain(&tables)
            .chain(&kernels)
            .chain(&unknown);
        let mut size: u64 = everything.map(|item| item.size).sum();
        let Policy { max_age, max_size, .. } = self.policy;

        let mut gone = FxHashSet::default();
        for (digest, object) in objects.iter().filter(|(digest, _)| unknown.is_empty() && !users.contains_key(digest)) {
            gone.insert(*digest);
            size -= self.remove(object);
        }
        // Tables can be made again, so they go before any snapshot.
        tables.sort_by_key(|table| Reverse(table.age));
        for table in &tables {
            if table.age >= max_age || size > max_size {
                size -= self.remove(table);
            }
        }
        // Running processes go last, and then the largest, so that one cannot push out all the others.
        let bytes = |uses: &[Digest]| uses.iter().filter_map(|digest| Some(objects.get(digest)?.size)).sum::<u64>();
        snapshots.sort_by_cached_key(|(running, item, uses)| {
            (running.map(|_| Reverse(item.size + bytes(uses))), Reverse(item.age))
        });
        let mut inhabited: FxHashSet<_> = unknown.iter().filter_map(|item| item.path.parent()).collect();
        for (running, snapshot, uses) in &snapshots {
            if size <= max_size && (running.is_some() || snapshot.age < max_age) {
                inhabited.extend(snapshot.path.parent());
                continue;
            }
            size -= self.remove(snapshot);
            self.pruned.crowded_out.extend(running);
            for digest in uses {
                let left = users.entry(*digest).and_modify(|count| *count -= 1).or_default();
                if let Some(object) = objects.get(digest).filter(|_| *left == 0) {
                    gone.insert(*digest);
                    size -= self.remove(object);
                }
            }
        }
        for folder in &boots {
            let kept: FxHashSet<_> = Store::snapshots(folder).into_keys().collect();
            for (name, list) in entries(folder) {
                let sentry = name.strip_suffix(".stubs").and_then(|stem| parse_snapshot_name(&format!("{stem}.json")));
                if sentry
                    .is_some_and(|(sentry, _)| !Store::stubs(folder, sentry).iter().any(|stub| kept.contains(stub)))
                {
                    item(list).map(|list| self.remove(&list));
                }
            }
        }
        for folder in boots.iter().filter(|folder| !inhabited.contains(folder.as_path())) {
            let kernel = item(folder.join(KALLSYMS));
            if size > max_size
                || (*folder != store.boot_folder() && kernel.as_ref().is_none_or(|kernel| kernel.age >= max_age))
            {
                size -= kernel.map_or(0, |kernel| self.remove(&kernel));
                size -= item(folder.join(modules::FILE)).map_or(0, |file| self.remove(&file));
                item(folder.join(BOOT_FILE)).map(|file| self.remove(&file));
                _ = (!self.policy.dry_run).then(|| fs::remove_dir(folder));
            }
        }
        for (_, link) in hashed(&store.root.join(INDEX)).filter(|_| !self.policy.dry_run) {
            let target = fs::read_link(&link.path).ok().and_then(|target| target.to_str()?.parse().ok());
            if link.age >= max_age
                || target.is_none_or(|digest| gone.contains(&digest) || !objects.contains_key(&digest))
            {
                _ = fs::remove_file(link.path);
            }
        }
        self.pruned.store_bytes = size;
    }
}

/// Prunes the store, our maps of dead processes and, if given, our entries in perf's cache.
pub(crate) fn prune(store: &Store, cache: Option<&PerfCache>, policy: Policy) -> Result<Pruned> {
    let mut pruner = Pruner { policy, pruned: Pruned::default() };
    if store.exists() {
        let lock = File::open(store.root.join(MARKER)).context(|| store.failure())?;
        lock.lock().context(|| store.failure())?;
        pruner.store(store);
    }
    pruner.maps(store);
    cache.into_iter().for_each(|cache| pruner.cache(cache));
    if !policy.dry_run {
        crate::sys::scratch::sweep(&std::env::temp_dir());
    }
    Ok(pruner.pruned)
}

/// Prunes only our maps of dead processes, at a cost that does not depend on the store.
pub(crate) fn prune_maps(store: &Store, policy: Policy) {
    Pruner { policy, pruned: Pruned::default() }.maps(store);
}

/// The bytes in the store and the age of its oldest snapshot, without the cost of reading any.
pub(crate) fn measure(store: &Store) -> (u64, Duration) {
    let folders = entries(&store.root.join(BOOTS))
        .map(|(_, folder)| folder)
        .chain([OBJECTS, TABLES].map(|name| store.root.join(name)));
    let items = folders.flat_map(|folder| entries(&folder)).filter_map(|(name, path)| Some((name, item(path)?)));
    items.fold((0, Duration::ZERO), |(size, oldest), (name, item)| {
        (size + item.size, if parse_snapshot_name(&name).is_some() { oldest.max(item.age) } else { oldest })
    })
}
