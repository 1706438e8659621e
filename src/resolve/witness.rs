//! What snapshots and live processes can say about the processes in a recording.

use super::provenance::Provenance;
use super::{Observation, Placed, Resolver};
use crate::addr::{ProcessAddr, Span};
use crate::id::Pid;
use crate::log;
use crate::process::Process;
use crate::process::timeline::{ImageId, LATEST, Timeline};
use crate::reason::{Attempt, Miss, Reason};
use crate::store::snapshot::{Identity, Lifetime, Placement, SavedBinary, Sighting, Snapshot};
use crate::store::{Store, read_snapshot};
use crate::symbols::Binary;
use rustc_hash::FxHashMap;
use std::cell::{OnceCell, RefCell};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

pub(super) enum Handle {
    Open(Arc<Binary>),
    Saved(SavedBinary),
}

/// Everything seen of one process, live or in its snapshot.
pub(super) struct Witness {
    pub identity: Identity,
    pub sightings: Vec<Sighting>,
    /// By start. They may overlap, being from different times.
    pub regions: Vec<Lifetime<Handle>>,
    /// For each region, the highest end among it and those before it.
    reach: Vec<ProcessAddr>,
    pub jit: Option<Arc<Binary>>,
    pub live: Option<Process>,
    /// The folder of its boot, if it is a snapshot.
    pub boot: Option<PathBuf>,
}

/// Addresses this high are chosen at random, so two processes that share one are the same or kin.
pub(super) fn is_random(addr: ProcessAddr) -> bool {
    addr.0 >= 1 << 40
}

impl Witness {
    fn new(
        identity: Identity,
        sightings: Vec<Sighting>,
        mut regions: Vec<Lifetime<Handle>>,
        jit: Option<Arc<Binary>>,
    ) -> Self {
        regions.sort_by_key(|life| life.region.mapping.span);
        let ends = regions.iter().map(|life| life.region.mapping.span.end);
        let reach = ends.scan(ProcessAddr(0), |highest, end| {
            *highest = end.max(*highest);
            Some(*highest)
        });
        let reach = reach.collect();
        Self { identity, sightings, regions, reach, jit, live: None, boot: None }
    }

    fn of_live(seen: Observation) -> Self {
        let regions = seen
            .regions
            .iter()
            .filter_map(|region| region.try_map(|binary| Ok::<_, ()>(Handle::Open(binary.clone()))).ok());
        let regions = regions.map(|region| Lifetime { region, first: 0, last: 0 }).collect();
        Self { live: Some(seen.process), ..Self::new(seen.identity, vec![seen.sighting], regions, seen.jit) }
    }

    fn of_snapshot(snapshot: Snapshot, store: &Store) -> Self {
        let regions = snapshot.regions.iter().filter_map(|Lifetime { region, first, last }| {
            let region =
                region.try_map(|&index| snapshot.binaries.get(index).cloned().map(Handle::Saved).ok_or(())).ok()?;
            Some(Lifetime { region, first: *first, last: *last })
        });
        let jit = snapshot
            .jit_map
            .and_then(|digest| store.object(digest).and_then(|text| text.detach_text()).ok())
            .map(Binary::from_map);
        Self::new(snapshot.process.clone(), snapshot.sightings.clone(), regions.collect(), jit)
    }

    /// Takes the snapshot's copy of each binary that has more debug files there, as after `--debug-dir`.
    fn borrow_debug_files(&mut self, snapshot: &Self) {
        for region in
            self.regions.iter_mut().map(|life| &mut life.region).filter(|_| self.identity.id == snapshot.identity.id)
        {
            let Ok(Placement { binary: handle, .. }) = &mut region.outcome else { continue };
            let earlier = snapshot.overlapping(region.mapping.span).max_by_key(|life| life.last);
            if let Some(Ok(Placement { binary: Handle::Saved(saved), .. })) = earlier.map(|life| &life.region.outcome)
                && let Handle::Open(open) = handle
                && saved.debug_files().count() > open.debug().iter().count()
                && open.elf.as_ref().is_some_and(|elf| elf.blob.digest().ok() == Some(saved.file))
            {
                *handle = Handle::Saved(saved.clone());
            }
        }
    }

    pub fn overlapping(&self, span: Span<ProcessAddr>) -> impl Iterator<Item = &Lifetime<Handle>> {
        let end = self.regions.partition_point(|life| life.region.mapping.span.start < span.end);
        let start = self.reach[..end].partition_point(|&reach| reach <= span.start);
        self.regions[start..end].iter().filter(move |life| life.region.mapping.span.overlaps(span))
    }

    pub fn sightings_of(&self, life: &Lifetime<Handle>) -> &[Sighting] {
        self.sightings.get(life.first..=life.last).unwrap_or_default()
    }

    /// Whether it was ever seen as this address space, and not as another owner of the pid.
    pub fn saw(&self, timeline: &Timeline, image: ImageId) -> bool {
        any_is_of(&self.sightings, timeline, image)
    }
}

/// Whether one of `sightings` was of this address space.
pub(super) fn any_is_of(sightings: &[Sighting], timeline: &Timeline, image: ImageId) -> bool {
    let anchors = sightings.chunk_by(|a, b| a.anchor == b.anchor).filter_map(|run| run[0].anchor);
    { anchors }.any(|anchor| {
        timeline.lookup(image, anchor, LATEST).map.is_some_and(|map| timeline.map(map).record.span.start == anchor)
    })
}

pub(super) struct Witnesses<'a> {
    resolver: &'a Resolver,
    snapshots: OnceCell<FxHashMap<Pid, Vec<PathBuf>>>,
    by_pid: RefCell<FxHashMap<Pid, Rc<[Rc<Witness>]>>>,
    loaded: RefCell<FxHashMap<SavedBinary, Option<Arc<Binary>>>>,
}

impl<'a> Witnesses<'a> {
    pub fn new(resolver: &'a Resolver) -> Self {
        let (snapshots, by_pid, loaded) = Default::default();
        Self { resolver, snapshots, by_pid, loaded }
    }

    /// Makes the next question look again, for a recording that is still going on.
    pub fn forget(&mut self) {
        self.snapshots.take();
        self.by_pid.get_mut().clear();
    }

    /// The process that has this pid now, and then every one that has had it.
    pub fn of(&self, pid: Pid, provenance: &Provenance) -> Rc<[Rc<Witness>]> {
        if let Some(known) = self.by_pid.borrow().get(&pid) {
            return known.clone();
        }
        let store = self.resolver.store().inspect_err(log::setback).ok();
        let snapshots = self.snapshots.get_or_init(|| {
            let boots = store.map(Store::boots).unwrap_or_default();
            Store::snapshots(boots.iter().filter(|(boot, _)| provenance.may_be(boot)).map(|(_, folder)| folder))
        });
        let process = provenance.is_local.then(|| self.resolver.proc.process(pid).ok()).flatten();
        let mut live = process.and_then(|process| self.resolver.observe(&process).ok()).map(Witness::of_live);
        let saved = snapshots.get(&pid).into_iter().flatten().filter_map(|path| {
            let snapshot = read_snapshot(path)
                .inspect_err(|error| log::warn(format!("the snapshot {} is skipped: {error}", path.display())));
            Some(Witness { boot: path.parent().map(Into::into), ..Witness::of_snapshot(snapshot.ok()?, store?) })
        });
        let saved: Vec<_> = saved.collect();
        live.iter_mut().for_each(|live| saved.iter().for_each(|saved| live.borrow_debug_files(saved)));
        let all: Rc<[_]> = live.into_iter().chain(saved).map(Rc::new).collect();
        self.by_pid.borrow_mut().insert(pid, all.clone());
        all
    }

    /// What a region is, with its binary opened.
    pub fn outcome(&self, life: &Lifetime<Handle>) -> Result<Placed, Miss> {
        let placement = life.region.outcome.as_ref().map_err(Clone::clone)?;
        let (binary, place) = match &placement.binary {
            Handle::Open(binary) => (Some(binary.clone()), placement.place.clone()),
            Handle::Saved(saved) => {
                let mut loaded = self.loaded.borrow_mut();
                let binary = loaded.entry(saved.clone()).or_insert_with(|| self.resolver.load(saved, &placement.name));
                (binary.clone(), format!("the store (from {})", placement.place))
            }
        };
        let pruned = || Miss {
            reason: Reason::NotFound,
            tried: vec![Attempt { place: "the store".into(), result: "its copy is gone".into() }],
        };
        Ok(Placed { place, ..placement.with(binary.ok_or_else(pruned)?, placement.offset) })
    }
}
