//! Follows the files in which runtimes list their code, and notes when each part arrives.

mod guests;
mod jvm;
mod places;
mod stdio;
mod tail;

use crate::addr::ProcessAddr;
use crate::demangle::Demangle;
use crate::elf::compare::Load;
use crate::env::Env;
use crate::error::{Context, Result};
use crate::history::Look;
use crate::id::ProcessId;
use crate::jit::{Code, Growing, Kind, Log, Scope};
use crate::locate::merged::{clocks_now, unwatched};
use crate::observe::Observation;
use crate::process::Process;
use crate::recording::timeline::LATEST;
use crate::symbols::Binary;
use crate::sys::clock::{self, SECOND};
use jvm::Jvm;
use places::Places;
use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use tail::{Kept, Tail};

/// A sandbox may have many guests, and each log takes a descriptor.
const MOST_LOGS: usize = 256;

/// The logs of one process, or of all the guests of one sentry.
pub(crate) struct Follower {
    pub owner: Process,
    places: Places,
    tails: Vec<Tail>,
    /// Logs whose files have been replaced.
    ended: Vec<Kept>,
    jvm: Option<Jvm>,
    /// The head of glibc's list of streams.
    streams: Option<ProcessAddr>,
    /// A sandbox's stubs that run JIT code.
    stubs: Vec<Process>,
    clocks: Look,
}

impl Follower {
    fn new(owner: Process) -> Self {
        let (tails, ended, stubs) = Default::default();
        Self {
            places: Places::of(&owner),
            owner,
            tails,
            ended,
            jvm: None,
            streams: None,
            stubs,
            clocks: Look::default(),
        }
    }

    fn learn(&mut self, seen: &Observation) {
        if !self.places.is_sandbox() {
            self.places.find_folders();
            seen.markers.iter().for_each(|marker| self.places.add_marker(&seen.process, marker));
            self.streams = seen
                .markers
                .first()
                .and_then(|_| seen.library("libc.so")?.variables([stdio::STREAMS]))
                .map(|[addr]| ProcessAddr(addr));
            let is_new = |library: &Load| self.jvm.as_ref().is_none_or(|jvm| jvm.library.bias != library.bias);
            if let Some(library) = seen
                .library("libjvm.so")
                .filter(|library| seen.identity.leader.unwrap_or(seen.identity.id) == self.owner.id && is_new(library))
            {
                self.ended.extend(std::mem::replace(&mut self.jvm, Jvm::new(library)).map(|old| old.kept));
            }
        } else if seen.identity.leader.is_none() && !self.stubs.iter().any(|stub| stub.id == seen.process.id) {
            // It may be in a container that has only just joined the pod.
            self.places.find_folders();
            self.stubs.push(seen.process.clone());
        }
    }

    fn read_clocks(&mut self) {
        if (!self.tails.is_empty() || self.has_jvm()) && clock::now() - self.clocks.time > SECOND {
            self.clocks = clocks_now();
        }
    }

    pub fn has_jvm(&self) -> bool {
        self.jvm.is_some()
    }

    /// Walks the code cache, if it is a JVM.
    pub fn walk(&mut self) {
        self.read_clocks();
        let Some(jvm) = &mut self.jvm else { return };
        if jvm.is_full() {
            jvm.confirm(&self.owner, self.clocks);
            self.ended.push(jvm.start_over());
        }
        jvm.walk(&self.owner, self.clocks);
    }

    /// Takes in what the files have gained, and says whether there was anything. This is cheap.
    pub fn poll(&mut self) -> bool {
        self.read_clocks();
        let changed = self.tails.iter_mut().fold(false, |any, tail| tail.poll(self.clocks, &mut self.ended) | any);
        if changed && self.tails.iter().any(Tail::is_unlinked) {
            self.open_new();
        }
        self.ended.retain(|kept| kept.is_unsaved);
        changed
    }

    fn open_new(&mut self) {
        let (found, inode) = (self.places.open(), |file: &crate::blob::Blob| file.stamp().map(|stamp| stamp.inode));
        let gone: Vec<_> = self
            .tails
            .extract_if(.., |tail| {
                tail.is_unlinked() && !found.iter().any(|(_, file)| inode(file) == inode(&tail.file))
            })
            .collect();
        for (name, file) in found {
            if let Some(tail) = self.tails.iter_mut().find(|tail| inode(&tail.file) == inode(&file)) {
                tail.file = file;
            } else if self.tails.len() < MOST_LOGS {
                let skew =
                    (Kind::of(&name) == Kind::Dump && !self.places.is_sandbox()).then(|| self.owner.clock_skew());
                // It took the other's place a moment before we saw that one go.
                let polled = gone.iter().find(|old| old.kept.log.name == name).and_then(|old| old.unchanged);
                let mut tail = Tail::new(name, file, self.owner.started(), skew.flatten());
                tail.polled = polled;
                self.tails.push(tail);
            }
        }
        self.ended.extend(gone.into_iter().map(|tail| tail.kept));
    }

    /// Looks for new files and for what is still in a buffer, and polls. Says whether anything had changed.
    pub fn search(&mut self) -> bool {
        self.open_new();
        let (mut changed, now) = (self.poll(), clock::now());
        for tail in self.tails.iter_mut().filter(|tail| Kind::of(&tail.kept.log.name) == Kind::Dump) {
            let unwritten =
                self.streams.and_then(|streams| stdio::unwritten(&self.owner, streams, &tail.kept.log.name));
            changed |= unwritten.is_some_and(|bytes| tail.expect(bytes, now));
        }
        changed
    }

    /// Matches a sandbox's logs to its stubs. It reads them whole.
    pub fn find_guests(&mut self) {
        self.stubs.retain(Process::is_alive);
        for tail in self.tails.iter_mut().filter(|tail| tail.has_bytes() && !self.stubs.is_empty()) {
            let Some(file) = tail.current() else { continue };
            let Kept { log, is_unsaved, .. } = &mut tail.kept;
            for stub in
                guests::of(Log { facts: log.facts.clone(), ..unwatched(log.name.clone(), file).to_log() }, &self.stubs)
            {
                *is_unsaved |= log.facts.guests.insert(stub);
            }
        }
    }

    /// Brings the logs up to now.
    pub fn catch_up(&mut self) {
        let is_alive = self.owner.is_alive();
        self.search();
        self.find_guests();
        self.tails.iter_mut().filter(|_| !is_alive).for_each(|tail| tail.close(self.clocks));
        self.tails.iter_mut().for_each(|tail| tail.confirm(self.clocks));
        self.walk();
        self.jvm.iter_mut().for_each(|jvm| jvm.confirm(&self.owner, self.clocks));
    }

    /// Whether there is a log that may grow.
    pub fn has_files(&self) -> bool {
        !self.tails.iter().all(Tail::is_our_map)
    }

    pub fn has_map(&self) -> bool {
        self.tails.iter().any(|tail| tail.has_bytes() && Kind::of(&tail.kept.log.name) == Kind::Map)
    }

    /// All that it has seen, if it has never saved.
    pub fn logs(&self) -> Vec<Log> {
        self.kept().map(|kept| kept.log.to_log()).collect()
    }

    fn kept(&self) -> impl Iterator<Item = &Kept> {
        self.ended.iter().chain(self.tails.iter().map(|tail| &tail.kept)).chain(self.jvm.iter().map(|jvm| &jvm.kept))
    }

    /// What cannot be saved now is kept for the next time.
    pub fn save(&mut self, env: &Env) -> Result<()> {
        if !self.kept().any(|kept| kept.is_unsaved) {
            return Ok(());
        }
        let (store, writer, owner) = (env.store()?, env.store()?.writer()?, self.owner.id);
        // True if the copy's start or the file's rest is gone, so that the log cannot go on.
        let is_lost = |kept: &mut Kept| match writer.append(owner, &mut kept.log, &mut kept.mark) {
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::InvalidData) => Ok(true),
            result => {
                kept.is_unsaved = result.is_err();
                result.map(|()| false).context(|| store.failure())
            }
        };
        while let Some(oldest) = self.ended.first_mut() {
            is_lost(oldest)?;
            self.ended.remove(0);
        }
        for tail in self.tails.iter_mut().filter(|tail| tail.kept.is_unsaved) {
            if is_lost(&mut tail.kept)? {
                tail.start_over();
                tail.polled = None;
            }
        }
        if let Some(jvm) = self.jvm.as_mut().filter(|jvm| jvm.kept.is_unsaved)
            && is_lost(&mut jvm.kept)?
        {
            jvm.start_over();
        }
        Ok(())
    }
}

#[derive(Default)]
pub(crate) struct Followers(pub BTreeMap<ProcessId, Follower>);

impl Followers {
    /// Follows the logs that may name a process's code, and returns their owners: itself, and its sentry or its forebears.
    pub fn add(&mut self, seen: &Observation) -> Vec<ProcessId> {
        let (identity, proc) = (&seen.identity, &seen.process.proc);
        let owners = [identity.leader.unwrap_or(identity.id)]
            .into_iter()
            .chain(identity.sentry)
            .chain(identity.forebears.iter().copied());
        let owners: Vec<_> = owners.filter(|_| seen.may_have_jit()).collect();
        for &id in &owners {
            if !self.0.contains_key(&id) {
                let open = || proc.process(id.pid).ok().filter(|process| process.id == id);
                let owner = if id == identity.id { Some(seen.process.clone()) } else { open() };
                self.0.extend(owner.map(|owner| (id, Follower::new(owner))));
            }
            self.0.get_mut(&id).into_iter().for_each(|follower| follower.learn(seen));
        }
        owners
    }

    /// One look at the logs of these processes.
    pub fn of(all: &[Observation]) -> Self {
        let mut followers = Self::default();
        all.iter().for_each(|seen| _ = followers.add(seen));
        followers.0.values_mut().for_each(Follower::catch_up);
        followers
    }

    /// The names that a process's JIT code has now. `more` are further logs of its own.
    pub fn names(&self, seen: &Observation, more: &[Growing], demangle: Demangle) -> Option<Arc<Binary>> {
        let (identity, scope) = (&seen.identity, Scope { demangle, ..Scope::NOW });
        let logs = |id: &ProcessId| self.0.get(id).map(Follower::logs).unwrap_or_default();
        let (owner, mut inherited) = (identity.leader.unwrap_or(identity.id), None);
        let of_guest = identity.sentry.iter().flat_map(logs).filter(|log| log.facts.guests.contains(&owner.pid));
        let own = of_guest.chain(logs(&owner)).chain(more.iter().map(Growing::to_log)).collect();
        let family: Vec<_> = [&identity.id].into_iter().chain(&identity.forebears).collect();
        for pair in family.windows(2).rev() {
            let age = clock::read(libc::CLOCK_BOOTTIME).unwrap_or(0) - clock::ticks_to_nanos(pair[0].start);
            let fork = (clock::now() - age).max(0) as u64;
            inherited = Code::new(logs(pair[1]), &scope, inherited)
                .map(|code| (code, fork..fork + clock::ticks_to_nanos(1) as u64));
        }
        // A JVM's methods are known only as of its walk.
        let time = self
            .0
            .get(&owner)
            .and_then(|follower| follower.jvm.as_ref()?.walked)
            .map_or(LATEST, |walked| walked as u64);
        Some(Code::new(own, &scope, inherited)?.table(time))
            .filter(|table| !table.entries().is_empty())
            .map(Binary::of_names)
    }

    pub fn save(&mut self, env: &Env) -> Result<()> {
        self.0.values_mut().try_for_each(|follower| follower.save(env))
    }
}

/// A process with the names that its JIT code has now.
pub(crate) fn with_jit(env: &Env, mut seen: Observation) -> Observation {
    seen.jit = Followers::of(std::slice::from_ref(&seen)).names(&seen, &[], env.demangle);
    seen
}
