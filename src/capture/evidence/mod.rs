//! Answers the questions that come up while a recording is resolved. It does the I/O, and decides nothing.
//!
//! - [`resolver`] makes a resolver for a recording, and [`Resolvers`] for each of several. It asks a [`gatherer::Gatherer`] about live processes, files, caches and
//!   the snapshots that are [`stored`].
//! - [`kernel::Kernel`] finds the symbols of the recorded kernel and its modules.

mod gatherer;
pub(crate) mod kernel;
mod kernel_symbols;
mod memo;
mod needed;
mod stored;

use crate::base::error::Result;
use crate::capture::env::Env;
use crate::capture::locate::NeededBinaries;
use crate::perfdata::recording::timeline::LATEST;
use crate::perfdata::recording::{Recording, SampledMappings, Session};
use crate::resolve::ReadMaps;
use crate::resolve::Resolver;
use crate::symbols::Binary;
use gatherer::Gatherer;
use rustc_hash::{FxHashMap, FxHashSet};
use std::rc::Rc;
use std::sync::Arc;

/// A resolver of a whole recording, with the evidence that this machine has.
pub(crate) fn resolver<'a>(
    env: &'a Env,
    recording: &Recording,
    session: Session,
) -> Result<Resolver<'a>> {
    Resolvers::new(env).next(recording, session)
}

/// Makes a resolver for one recording after another. They share their binaries and JIT maps, which are read only once.
pub(crate) struct Resolvers<'a> {
    pub env: &'a Env,
    /// With the user whose recordings it is for.
    gatherer: Option<(Option<u32>, Rc<Gatherer<'a>>)>,
    /// The programs and libraries that the recordings so far have had.
    binaries: FxHashMap<*const Binary, Arc<Binary>>,
    maps: ReadMaps,
}

impl<'a> Resolvers<'a> {
    pub fn new(env: &'a Env) -> Self {
        Self {
            env,
            gatherer: None,
            binaries: FxHashMap::default(),
            maps: ReadMaps::default(),
        }
    }

    pub fn next(&mut self, recording: &Recording, session: Session) -> Result<Resolver<'a>> {
        let slow = &self.env.locator.hints.slow;
        if !slow.is_empty() {
            if self.gatherer.is_none() {
                // Those that were scanned during the recording have had their search for debug files, without the slow sources.
                self.env.locator.forget_binaries();
            }
            slow.use_only_for(NeededBinaries::default());
        }
        let gatherer = self.gatherer_for(session.owner);
        let mut resolver = Resolver::new(session, gatherer);
        resolver.resume_maps(std::mem::take(&mut self.maps));
        if !slow.is_empty() {
            slow.use_only_for(needed::binaries(recording, &resolver)?);
        }
        Ok(resolver)
    }

    /// Keeps what a resolver has read, for the next.
    pub fn finish(&mut self, resolver: Resolver<'a>) {
        for binary in resolver.binaries_in_use() {
            if matches!(*binary, Binary::File(_)) {
                self.binaries.insert(Arc::as_ptr(&binary), binary);
            }
        }
        if let Some((_, gatherer)) = &self.gatherer {
            gatherer.forget_unused_entries();
        }
        self.maps = resolver.into_read_maps();
    }

    fn gatherer_for(&mut self, owner: Option<u32>) -> Rc<Gatherer<'a>> {
        if let Some((known_owner, gatherer)) = &self.gatherer
            && *known_owner == owner
        {
            return gatherer.clone();
        }
        let gatherer = Rc::new(Gatherer::new(self.env, owner));
        self.gatherer = Some((owner, gatherer.clone()));
        gatherer
    }
}

/// A resolver of a stream. Its mappings must be given their names before it is known which have samples.
pub(crate) fn stream_resolver(env: &Env) -> Resolver<'_> {
    env.locator.hints.slow.use_for_all();
    Resolver::new(Session::default(), Rc::new(Gatherer::new(env, None)))
}

/// Reads the symbol tables of the sampled binaries on other threads, while this one does `work`.
pub(crate) fn load_symbols_during<T>(
    resolver: &Resolver<'_>,
    sampled: &SampledMappings,
    work: impl FnOnce() -> T,
) -> T {
    let mut started = FxHashSet::default();
    rayon::in_place_scope(|scope| {
        for (&map, &addr) in &sampled.mappings {
            if let Ok((mapped, _)) = resolver.resolutions(map).at(addr)
                && started.insert(Arc::as_ptr(&mapped.binary))
            {
                let binary = mapped.binary.clone();
                scope.spawn(move |_| _ = binary.table());
            }
        }
        work()
    })
}

/// Fails if a file that the user named is in none of the mappings of the sampled processes.
pub(crate) fn check_named_files(env: &Env, resolver: &Resolver<'_>) -> Result<()> {
    let hints = &env.locator.hints;
    let timeline = resolver.timeline();
    // A file counts as matched once a mapping of it is resolved, and that may be a mapping with no samples.
    for &id in timeline
        .space_ids()
        .flat_map(|space| &timeline.space(space).maps)
    {
        if !hints.has_unmatched() {
            break;
        }
        resolver.resolutions(id);
    }
    env.merged
        .check(|pid| timeline.space_at(pid, LATEST).0.is_some())?;
    hints.check_matched("a sampled process in the recording", &resolver.identities())
}
