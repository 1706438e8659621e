//! The [`Evidence`] that this machine has. That trait describes each question.

use super::memo::Memo;
use super::stored::SnapshotReader;
use crate::base::id::{Boot, BuildId, Digest, Inode, Pid, ProcessId};
use crate::base::reason::Miss;
use crate::base::text::Name;
use crate::capture::env::Env;
use crate::capture::follow::Followers;
use crate::capture::locate::{Query, Surroundings, examine, merged};
use crate::capture::scan::{ProcessScan, warn_of_doubtful_source};
use crate::proc::{Process, boot, modules};
use crate::resolve::Clocks;
use crate::resolve::candidate::{CACHE, Candidate, Candidates, Found, Provider};
use crate::resolve::evidence::{
    Cached, Evidence, FoundSnapshot, Left, Machine, Search, SnapshotSource,
};
use crate::resolve::module::ModuleChange;
use crate::resolve::snapshot::Snapshot;
use crate::runtimes::Log;
use crate::store::kept_maps::KeptMap;
use crate::store::perf_cache::{BINARY, CacheEntry, PerfCache, SYMBOLS, VDSO_COPY};
use crate::store::{Store, perf_map};
use crate::symbols::Binary;
use crate::symbols::elf::Elf;
use crate::sys::blob::{Blob, BlobKey};
use crate::sys::clock;
use crate::sys::fs::{self, Root};
use std::cell::{OnceCell, RefCell};
use std::io;
use std::rc::Rc;
use std::sync::Arc;

const ROOT_USER: u32 = 0;
/// How many processes, from this one up through its ancestors, count as ours.
const MOST_OWN_PROCESSES: usize = 16;

pub(super) struct Gatherer<'a> {
    env: &'a Env,
    machine: OnceCell<Machine>,
    /// Ours, and then those of the users who may have made the recording.
    caches: Vec<PerfCache>,
    stored: SnapshotReader<'a>,
    kept_maps: OnceCell<Vec<KeptMap>>,
    /// perf's cache has hard links to the host's files. Both names get one [`Blob`], so that it is hashed only once.
    compared: Memo<BlobKey, Blob>,
    on_host: Memo<Name, Option<Rc<Candidate>>>,
    in_cache: Memo<BuildId, Rc<Cached>>,
    entries: Memo<BuildId, Option<Arc<Binary>>>,
    /// They go on from one batch of a stream to the next, and outlive their processes until those are released.
    followers: RefCell<Followers>,
}

impl<'a> Gatherer<'a> {
    /// `owner` is the user whose file the recording is.
    pub fn new(env: &'a Env, owner: Option<u32>) -> Self {
        Self {
            env,
            machine: OnceCell::new(),
            caches: possible_caches(env, owner),
            stored: SnapshotReader::new(env),
            kept_maps: OnceCell::new(),
            compared: Memo::new(),
            on_host: Memo::new(),
            in_cache: Memo::new(),
            entries: Memo::new(),
            followers: RefCell::default(),
        }
    }

    /// Closes the entries of perf's cache that no recording has open. Each recording has one of its own for JIT code.
    pub fn forget_unused_entries(&self) {
        self.entries.retain(|entry| {
            entry
                .as_ref()
                .is_some_and(|entry| Arc::strong_count(entry) > 1)
        });
    }

    /// A file that may be compared with one of ours. If the store knows its hash, that is quick.
    fn comparable(
        &self,
        place: &str,
        origin: Provider,
        opened: io::Result<Blob>,
    ) -> Option<Candidate> {
        let file = opened.ok()?;
        let file = self.compared.get(file.key(), || file);
        let candidate = examine(place, origin, Ok(file));
        if let Ok(elf) = &candidate.elf
            && let Ok(store) = self.env.store()
        {
            store.recall_digest(&elf.blob);
        }
        Some(candidate)
    }

    /// What is near the process with this ID, if it is still running.
    fn surroundings(&self, id: Option<ProcessId>) -> Surroundings {
        if let Some(id) = id
            && let Ok(process) = self.env.proc.process(id.pid)
            && process.id == id
        {
            return Surroundings::of(&process);
        }
        Surroundings::default()
    }
}

/// The caches that perf may have used. A recording from `sudo perf record` is often given to the user afterwards, so
/// root's is among them.
fn possible_caches(env: &Env, owner: Option<u32>) -> Vec<PerfCache> {
    let mut caches = vec![env.cache.clone()];
    if env.cache.was_given {
        return caches;
    }
    let us = rustix::process::geteuid().as_raw();
    for user in owner.into_iter().chain([ROOT_USER]) {
        if user != us {
            caches.extend(PerfCache::of_user(user));
        }
    }
    caches.dedup_by(|next, kept| next.root == kept.root);
    caches
}

fn read_machine(env: &Env) -> Machine {
    let this_process = env.proc.process(std::process::id()).ok();
    let family = std::iter::successors(this_process, Process::parent);
    let us = family
        .take(MOST_OWN_PROCESSES)
        .map(|process| process.id.pid)
        .collect();
    Machine {
        boot: boot::current(&env.proc),
        hostname: boot::hostname(),
        us,
        demangle: env.demangle,
    }
}

fn read_cache_entry(cache: &PerfCache, id: BuildId) -> Option<Arc<Binary>> {
    let entry = CacheEntry::read(id, |name| cache.open(id, name).ok())?;
    cache.note_use(id);
    let symbols = cache.elf(id, SYMBOLS)?;
    let binary = entry.binary.and_then(whole_elf);
    let supplement = entry.supplement.and_then(whole_elf);
    Some(Binary::cached(symbols, binary, supplement))
}

fn whole_elf(file: Blob) -> Option<Elf> {
    Elf::parse(file).ok().filter(|elf| elf.whole)
}

/// The store's copy of a dead JIT's map, with the times that the original had.
fn open_kept_map(kept: &KeptMap) -> Option<Left> {
    let file = Root::HOST.open(&kept.path).ok()?;
    let mut state = fs::state(&file)?;
    state.times.modified = kept.modified;
    state.born = kept.born;
    let name = format!("perf-{}.map", kept.pid);
    Some(Left {
        log: merged::written_at(name, file, Some(kept.modified)).to_log(),
        state,
        is_ours: false,
    })
}

impl Evidence for Gatherer<'_> {
    fn machine(&self) -> &Machine {
        self.machine.get_or_init(|| read_machine(self.env))
    }

    fn clocks(&self, clock: Option<i32>) -> Clocks {
        let offset = match clock {
            Some(id) => clock::read(id).map(|theirs| theirs - clock::now()),
            None => clock::perf_offset(),
        };
        Clocks {
            now: clock::now(),
            wall: clock::wall(),
            offset,
            id: clock,
            precision: match clock {
                Some(_) => 0,
                None => clock::perf_precision(),
            },
        }
    }

    fn scan(&self, pid: Pid) -> Option<FoundSnapshot> {
        let process = self.env.proc.process(pid).ok()?;
        let scan = ProcessScan::of(self.env, &process).ok()?;
        self.followers.borrow_mut().add(&scan);
        Some(FoundSnapshot {
            started: scan.process.started(),
            snapshot: Snapshot::of_one(scan.identity, scan.scan, scan.regions),
            from: SnapshotSource::Live,
            jit_map: None,
        })
    }

    fn snapshots(&self, pid: Pid, wanted: &dyn Fn(&Boot) -> bool) -> Vec<FoundSnapshot> {
        self.stored.snapshots(pid, wanted)
    }

    fn stubs(&self, sentry: ProcessId) -> Vec<Pid> {
        let boots = self.stored.boots();
        boots
            .iter()
            .flat_map(|stored| Store::stubs(&stored.directory, sentry))
            .collect()
    }

    fn expect(&self, path: &Name) {
        self.env.locator.expect(path);
    }

    fn search(
        &self,
        search: &Search<'_>,
        choose: &dyn Fn(Candidates<'_>) -> Result<Found, Miss>,
    ) -> Result<(Found, Arc<Binary>), Miss> {
        let locator = &self.env.locator;
        let path = &search.wanted.path;
        let around = self.surroundings(search.near);
        let query = Query {
            wanted: search.wanted,
            build_id: &|| search.build_id,
            around: &around,
            caches: Some(&self.caches),
        };
        let found = locator.find(query, choose)?;
        // Where perf would use the host's file anyway, saying so for each library would be noise.
        if found.origin != Provider::Host || around.is_foreign() {
            warn_of_doubtful_source(&found, path);
        }
        let binary = locator.binary(found.elf.clone(), path, &around);
        Ok((found, binary))
    }

    fn on_host(&self, path: &Name) -> Option<Rc<Candidate>> {
        if !path.starts_with(b"/") {
            return None;
        }
        self.on_host.get(path.clone(), || {
            let opened = Root::HOST.open(path.as_path());
            self.comparable("the host", Provider::Host, opened)
                .map(Rc::new)
        })
    }

    fn in_cache(&self, id: BuildId) -> Rc<Cached> {
        let cache = &self.env.cache;
        self.in_cache.get(id, || {
            Rc::new(Cached {
                binary: self.comparable(CACHE, Provider::Cache, cache.open(id, BINARY)),
                debug: cache.elf(id, SYMBOLS),
                has_vdso: cache.open(id, VDSO_COPY).is_ok(),
            })
        })
    }

    fn cached_for_path(&self, id: BuildId, path: &Name) -> Option<Inode> {
        self.env.cache.binary_for_path(id, path.as_path())
    }

    fn entry(&self, id: BuildId) -> Option<Arc<Binary>> {
        self.entries
            .get(id, || read_cache_entry(&self.env.cache, id))
    }

    fn binary(&self, elf: Elf, path: &Name) -> Arc<Binary> {
        self.env.locator.binary_on_host(elf, path)
    }

    fn digest(&self, file: &Blob) -> Option<Digest> {
        self.env.digest(file).ok()
    }

    fn jit_logs(&self, owner: ProcessId, from: &SnapshotSource) -> Vec<Log> {
        let current_boot = &self.machine().boot.id;
        let boot = match from {
            SnapshotSource::Stored { boot } => boot,
            SnapshotSource::Live => current_boot,
        };
        let mut logs = match self.env.store() {
            Ok(store) => store.jit_logs(boot, owner),
            Err(_) => Vec::new(),
        };
        if boot == current_boot
            && let Some(follower) = self.followers.borrow_mut().get_mut(owner)
        {
            follower.catch_up();
            logs.extend(follower.logs());
        }
        logs
    }

    fn left_log(&self, path: &Name) -> Option<Left> {
        let file = Root::HOST.open(path.as_path()).ok()?;
        let state = fs::state(&file)?;
        let is_ours = perf_map::is_ours(file.stamp()?);
        let log = merged::unwatched(path.base().to_string(), file).to_log();
        Some(Left {
            log,
            state,
            is_ours,
        })
    }

    fn kept_maps(&self, pid: Pid) -> Vec<(i64, Left)> {
        let all = self
            .kept_maps
            .get_or_init(|| self.env.store().map(Store::kept_maps).unwrap_or_default());
        let mut maps = Vec::new();
        for kept in all {
            if kept.pid == pid
                && let Some(map) = open_kept_map(kept)
            {
                maps.push((kept.ended_by, map));
            }
        }
        maps
    }

    fn merged_logs(&self, pid: Pid) -> Vec<Log> {
        self.env.merged.for_pid(pid)
    }

    fn module_changes(&self, wanted: &dyn Fn(&Boot) -> bool) -> Vec<ModuleChange> {
        let boots = self.stored.boots();
        let boots = boots.iter().filter(|stored| wanted(&stored.boot));
        let Some(latest) = boots.max_by_key(|stored| stored.boot.booted) else {
            return Vec::new();
        };
        let mut changes = Store::module_changes(&latest.directory);
        let current = &self.machine().boot;
        if latest.boot.id == current.id && current.kernel_base().is_some() && !changes.is_empty() {
            let now = modules::ModuleScan::now(&self.env.proc);
            changes.extend(modules::change(&self.env.proc, &changes, &now));
        }
        changes
    }

    fn forget(&self) {
        self.stored.forget();
        self.compared.clear();
        self.on_host.clear();
        self.in_cache.clear();
    }

    fn release(&self, pid: Pid) {
        self.followers.borrow_mut().remove_ended(pid);
    }
}
