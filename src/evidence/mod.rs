//! The I/O that a replay needs. It decides nothing.

pub(crate) mod kernel;
mod source;

use crate::blob::Blob;
use crate::elf::Elf;
use crate::env::Env;
use crate::follow::Followers;
use crate::history::{History, Seen};
use crate::id::{Boot, BuildId, Digest, Pid, ProcessId};
use crate::jit::Log;
use crate::locate::{Query, Surroundings, examine, merged};
use crate::log;
use crate::module::ModuleChange;
use crate::observe::{Observation, mention};
use crate::placement::Placement;
use crate::process::{Process, boot, modules};
use crate::reason::{Attempt, Miss, Reason};
use crate::recording::Session;
use crate::recording::timeline::LATEST;
use crate::replay::candidate::{CACHE, Candidate, Candidates, Found, Origin};
use crate::replay::evidence::{Cached, Evidence, Left, Machine, Search, Source, Testimony};
use crate::replay::{Clocks, Replay};
use crate::store::perf_cache::{BINARY, CacheEntry, PerfCache, SYMBOLS};
use crate::store::snapshot::{SavedBinary, Snapshot};
use crate::store::{Store, perf_map, read_snapshot};
use crate::symbols::{Binary, DebugFiles};
use crate::sys::clock;
use crate::sys::fs::{self, Root};
use crate::text::Name;
use rustc_hash::FxHashMap;
pub(crate) use source::Opened;
use std::cell::{OnceCell, RefCell};
use std::hash::Hash;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

/// Answers that are worked out once.
struct Memo<K, V>(RefCell<FxHashMap<K, V>>);

impl<K, V> Default for Memo<K, V> {
    fn default() -> Self {
        Self(RefCell::default())
    }
}

impl<K: Eq + Hash, V: Clone> Memo<K, V> {
    fn get(&self, key: K, make: impl FnOnce() -> V) -> V {
        self.0.borrow_mut().entry(key).or_insert_with(make).clone()
    }
}

/// A boot in the store, its folder, and its snapshots by pid.
type StoredBoot = (Boot, PathBuf, OnceCell<FxHashMap<Pid, Vec<PathBuf>>>);

struct Gatherer<'a> {
    env: &'a Env,
    machine: OnceCell<Machine>,
    /// Ours, and then those of the users who may have made the recording.
    caches: Vec<PerfCache>,
    boots: OnceCell<Vec<StoredBoot>>,
    on_host: Memo<Name, Option<Rc<Candidate>>>,
    in_cache: Memo<BuildId, Rc<Cached>>,
    entries: Memo<BuildId, Option<Arc<Binary>>>,
    saved: Memo<SavedBinary, Option<Arc<Binary>>>,
    /// They go on from one batch of a stream to the next, and outlive their processes.
    followers: RefCell<Followers>,
}

/// A replay of `session` with the evidence that this machine has.
pub(crate) fn replay(env: &Env, session: Session) -> Replay<'_> {
    let us = rustix::process::geteuid().as_raw();
    // A recording from `sudo perf record` is often given to the user afterwards.
    let others = session.owner.into_iter().chain([0]).filter(|&user| user != us && !env.cache.was_given);
    let mut caches: Vec<_> = [env.cache.clone()].into_iter().chain(others.filter_map(PerfCache::of_user)).collect();
    caches.dedup_by_key(|cache| cache.root.clone());
    let (machine, boots, on_host, in_cache, entries, saved, followers) = Default::default();
    Replay::new(session, Gatherer { env, machine, caches, boots, on_host, in_cache, entries, saved, followers })
}

/// Fails if a file that the user named is in none of the mappings of the sampled processes.
pub(crate) fn check_named_files(env: &Env, replay: &Replay<'_>) -> crate::error::Result<()> {
    let (hints, timeline) = (&env.locator.hints, replay.timeline());
    for id in timeline.image_ids().flat_map(|image| &timeline.image(image).maps).take_while(|_| hints.has_unmatched()) {
        replay.verdicts(*id);
    }
    env.merged.check(|pid| timeline.image_at(pid, LATEST).0.is_some())?;
    hints.check_matched("a sampled process in the recording", &replay.identities())
}

impl Gatherer<'_> {
    fn boots(&self) -> &[StoredBoot] {
        self.boots.get_or_init(|| {
            let boots = self.env.store().inspect_err(log::setback).map(Store::boots).unwrap_or_default();
            boots.into_iter().map(|(boot, folder)| (boot, folder, OnceCell::new())).collect()
        })
    }

    fn load(&self, saved: &SavedBinary, name: &Name) -> Option<Arc<Binary>> {
        let store = self.env.store().ok()?;
        let open = |digest: &Digest| Elf::parse(store.object(*digest).ok()?).ok();
        let known = DebugFiles {
            files: saved.debug.iter().filter_map(open).collect(),
            supplement: saved.supplement.as_ref().and_then(open),
            split: saved.split.iter().filter_map(open).collect(),
            perf_finds: saved.perf_finds_debug,
        };
        Some(self.env.locator.binary(open(&saved.file)?, name, &Surroundings::default(), known))
    }

    fn testimony(&self, Snapshot { history, binaries, jit_map, .. }: Snapshot, boot: &Boot) -> Testimony {
        let open = |placed: &Placement<usize>| {
            let saved = &binaries[placed.binary];
            self.saved.get(saved.clone(), || self.load(saved, &placed.name)).ok_or_else(|| Miss {
                reason: Reason::NotFound,
                tried: vec![Attempt { place: "the store".into(), result: "its copy is gone".into() }],
            })
        };
        let regions = history.regions.iter().map(|&Seen { ref region, first, last }| {
            let mut region = region.with_binary(open);
            region
                .outcome
                .iter_mut()
                .for_each(|placed| placed.found_in = format!("the store (from {})", placed.found_in));
            Seen { region, first, last }
        });
        let history = History { regions: regions.collect(), process: history.process, looks: history.looks };
        let jit_map =
            jit_map.and_then(|digest| Some(Log::new("saved.map", self.env.store().ok()?.object(digest).ok()?)));
        let started = boot.booted.saturating_add(clock::ticks_to_nanos(history.process.id.start));
        Testimony { history, from: Source::Stored { boot: boot.id.clone() }, started, jit_map }
    }

    /// A file that may be compared with one of ours, which its hash makes quick.
    fn comparable(&self, place: &str, origin: Origin, file: std::io::Result<Blob>) -> Option<Candidate> {
        let candidate = examine(place, origin, Ok(file.ok()?));
        if let (Ok(elf), Ok(store)) = (&candidate.elf, self.env.store()) {
            store.recall_digest(&elf.blob);
        }
        Some(candidate)
    }
}

impl Evidence for Gatherer<'_> {
    fn machine(&self) -> &Machine {
        self.machine.get_or_init(|| {
            let us = std::iter::successors(self.env.proc.process(std::process::id()).ok(), Process::parent);
            let us = us.take(16).map(|process| process.id.pid).collect();
            Machine { boot: boot::current(&self.env.proc), hostname: boot::hostname(), us, demangle: self.env.demangle }
        })
    }

    fn clocks(&self, clock: Option<i32>) -> Clocks {
        let offset = match clock {
            Some(id) => clock::read(id).map(|theirs| theirs - clock::now()),
            None => clock::perf_offset(),
        };
        Clocks { now: clock::now(), wall: clock::wall(), offset, id: clock }
    }

    fn look(&self, pid: Pid) -> Option<Testimony> {
        let seen = Observation::of(self.env, &self.env.proc.process(pid).ok()?).ok()?;
        self.followers.borrow_mut().add(&seen);
        let (started, history) = (seen.process.started(), History::of_one(seen.identity, seen.look, seen.regions));
        Some(Testimony { history, from: Source::Live, started, jit_map: None })
    }

    fn snapshots(&self, pid: Pid, wanted: &dyn Fn(&Boot) -> bool) -> Vec<Testimony> {
        let mut all = Vec::new();
        for (boot, folder, by_pid) in self.boots().iter().filter(|(boot, ..)| wanted(boot)) {
            for path in by_pid.get_or_init(|| Store::snapshots(folder)).get(&pid).into_iter().flatten() {
                match read_snapshot(path) {
                    Ok(snapshot) => all.push(self.testimony(snapshot, boot)),
                    Err(error) => log::warn(format!("the snapshot {} is skipped: {error}", path.display())),
                }
            }
        }
        all
    }

    fn stubs(&self, sentry: ProcessId) -> Vec<Pid> {
        self.boots().iter().flat_map(|(_, folder, _)| Store::stubs(folder, sentry)).collect()
    }

    fn search(
        &self,
        &Search { wanted, build_id, near }: &Search<'_>,
        choose: &dyn Fn(Candidates<'_>) -> Result<Found, Miss>,
    ) -> Result<(Found, Arc<Binary>), Miss> {
        let near = near.and_then(|id| self.env.proc.process(id.pid).ok().filter(|process| process.id == id));
        let around = near.as_ref().map(Surroundings::of).unwrap_or_default();
        let query = Query { wanted, build_id: &|| build_id, around: &around, caches: Some(&self.caches) };
        let found = self.env.locator.find(query, choose)?;
        // Where perf would use the host's file anyway, saying so for each library would be noise.
        if found.origin != Origin::Host || around.is_foreign() {
            mention(&found, &wanted.path);
        }
        let binary = self.env.locator.binary(found.elf.clone(), &wanted.path, &around, DebugFiles::default());
        Ok((found, binary))
    }

    fn on_host(&self, path: &Name) -> Option<Rc<Candidate>> {
        let open = || self.comparable("the host", Origin::Host, Root::HOST.open(path.as_path())).map(Rc::new);
        path.starts_with(b"/").then(|| self.on_host.get(path.clone(), open))?
    }

    fn in_cache(&self, id: BuildId) -> Rc<Cached> {
        let cache = &self.env.cache;
        let open = || Cached {
            binary: self.comparable(CACHE, Origin::Cache, cache.open(id, BINARY)),
            debug: cache.elf(id, SYMBOLS),
        };
        self.in_cache.get(id, || Rc::new(open()))
    }

    fn entry(&self, id: BuildId) -> Option<Arc<Binary>> {
        self.entries.get(id, || {
            let entry = CacheEntry::read(id, |name| self.env.cache.open(id, name).ok())?;
            let parse = |file: Option<Blob>| Elf::parse(file?).ok().filter(|elf| elf.whole);
            Some(Binary::cached(self.env.cache.elf(id, SYMBOLS)?, parse(entry.binary), parse(entry.supplement)))
        })
    }

    fn digest(&self, file: &Blob) -> Option<Digest> {
        self.env.digest(file).ok()
    }

    fn jit_logs(&self, owner: ProcessId, from: &Source) -> Vec<Log> {
        let current = &self.machine().boot.id;
        let wanted = if let Source::Stored { boot } = from { boot } else { current };
        let mut logs = self.env.store().map(|store| store.jit_logs(wanted, owner)).unwrap_or_default();
        if let Some(follower) = self.followers.borrow_mut().0.get_mut(&owner).filter(|_| wanted == current) {
            follower.catch_up();
            logs.extend(follower.logs());
        }
        logs
    }

    fn left_log(&self, path: &Name) -> Option<Left> {
        let file = Root::HOST.open(path.as_path()).ok()?;
        let (state, is_ours) = (fs::state(&file)?, perf_map::is_ours(file.stamp()?));
        Some(Left { log: merged::unwatched(path.base().to_string(), file).to_log(), state, is_ours })
    }

    fn merged_logs(&self, pid: Pid) -> Vec<Log> {
        self.env.merged.for_pid(pid)
    }

    fn module_changes(&self, wanted: &dyn Fn(&Boot) -> bool) -> Vec<ModuleChange> {
        let latest = self.boots().iter().filter(|(boot, ..)| wanted(boot)).max_by_key(|(boot, ..)| boot.booted);
        let Some((boot, folder, _)) = latest else { return Vec::new() };
        let (mut changes, current) = (Store::module_changes(folder), &self.machine().boot);
        if boot.id == current.id && current.kernel_base().is_some() && !changes.is_empty() {
            changes.extend(modules::change(&self.env.proc, &changes, &modules::Listing::now(&self.env.proc)));
        }
        changes
    }

    fn forget(&mut self) {
        (self.boots, self.on_host, self.in_cache) = Default::default();
    }
}
