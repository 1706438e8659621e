//! Decides which code each sample was in. The result is one of three:
//!
//! | Result | When |
//! |---|---|
//! | Proven | Evidence covers the time of the sample, across any doubt between clocks |
//! | Unproven | There is one candidate and nothing contradicts it, but the evidence leaves a gap |
//! | Unknown | There is no candidate, there are several, or something contradicts the one |
//!
//! The [`Resolver`] has a recording's timeline, which says what mapping was at an address at any time. It turns each
//! mapping into [`Resolutions`]. It opens nothing itself, and asks [`Evidence`] for each fact that it needs.
//!
//! | A mapping of | Is resolved in |
//! |---|---|
//! | A file | [`files`], by the rules in `files/rules` |
//! | gVisor's memory | [`gvisor`] |
//! | A JIT's code | [`jit`], one function at a time |
//! | A kernel module | [`modules`] |
//!
//! [`coverage`] says whether a scan saw the very mapping of a record, and [`lost`] what lost records leave of a
//! proof. [`carried`] adds what an earlier run found.

pub(crate) mod candidate;
pub(crate) mod carried;
mod clocks;
mod containers;
mod coverage;
mod dropped;
mod ended;
pub(crate) mod evidence;
mod files;
pub(crate) mod gvisor;
mod indexed;
mod injected;
mod jit;
pub(crate) mod live;
mod lost;
pub(crate) mod module;
mod modules;
mod permanent;
mod provenance;
mod resolution;
pub(crate) mod snapshot;
mod wall_clock;

use crate::base::id::{BuildId, Pid};
use crate::base::mapping::{Backing, path_of};
use crate::base::packaging::Packaging;
use crate::base::proof::Proof;
use crate::base::reason::Reason;
use crate::base::text::Name;
use crate::perfdata::CpuMode;
use crate::perfdata::record::FileId;
use crate::perfdata::recording::timeline::{AddressSpaceId, MapId, Timeline};
use crate::perfdata::recording::{Cursor, Session};
use crate::symbols::mapped_binary::MappedBinary;
pub(crate) use clocks::Clocks;
use evidence::Evidence;
use indexed::IndexedSnapshot;
pub(crate) use jit::ReadMaps;
pub(crate) use provenance::Provenance;
pub(crate) use resolution::{Resolution, Resolutions};
use rustc_hash::{FxHashMap, FxHashSet};
use std::cell::{OnceCell, RefCell};
use std::rc::Rc;

/// What has been worked out, and holds until the recording grows.
#[derive(Default)]
struct Known {
    provenance: OnceCell<Provenance>,
    clocks: OnceCell<Clocks>,
    is_local: OnceCell<bool>,
    last_samples: OnceCell<FxHashMap<MapId, u64>>,
    guests: RefCell<FxHashMap<AddressSpaceId, Rc<[gvisor::Guest]>>>,
    snapshots: RefCell<FxHashMap<Pid, Rc<[Rc<IndexedSnapshot>]>>>,
    permanent_mappings: RefCell<FxHashMap<AddressSpaceId, Rc<FxHashSet<MapId>>>>,
}

pub(crate) struct Resolver<'a> {
    pub session: Session,
    pub evidence: Rc<dyn Evidence + 'a>,
    known: Known,
    jits: jit::Jits,
    carried: carried::Carried,
    /// The files that each path has stood for in the recording.
    files_at: FxHashMap<Name, FxHashSet<FileId>>,
    /// The paths that the recording has each build ID for.
    paths_with: FxHashMap<BuildId, FxHashSet<Name>>,
    resolutions: RefCell<FxHashMap<MapId, Rc<Resolutions>>>,
    modules: FxHashMap<MapId, Result<modules::ModuleSymbols, Reason>>,
    /// The first of the timeline's mappings that has not been taken in.
    next_new: MapId,
    unreleased: ended::Unreleased,
}

impl<'a> Resolver<'a> {
    pub fn new(session: Session, evidence: Rc<dyn Evidence + 'a>) -> Self {
        let mut resolver = Self {
            carried: carried::Carried::of(&session.findings),
            session,
            evidence,
            known: Known::default(),
            jits: jit::Jits::default(),
            files_at: FxHashMap::default(),
            paths_with: FxHashMap::default(),
            resolutions: RefCell::default(),
            modules: FxHashMap::default(),
            next_new: MapId::default(),
            unreleased: ended::Unreleased::default(),
        };
        resolver.session.settle();
        resolver.take_in_mappings();
        resolver.restore_modules();
        resolver
    }

    pub fn timeline(&self) -> &Timeline {
        &self.session.timeline
    }

    /// Takes in the mappings that were added to the session since the last call.
    pub fn catch_up(&mut self) {
        self.session.settle();
        self.jits.forget();
        if self.next_new < self.timeline().next_map_id() {
            self.forget_evidence();
        }
        self.take_in_mappings();
    }

    fn take_in_mappings(&mut self) {
        if self.next_new < self.timeline().next_map_id() {
            self.link_workers();
        }
        self.restore_dropped();
        for (_, mapped) in self.session.timeline.mappings_since(self.next_new) {
            let files = self.files_at.entry(mapped.record.name.clone()).or_default();
            files.insert(mapped.record.file.without_generation());
            if mapped.record.is_code() && mapped.record.backing() == Backing::File {
                self.evidence.expect(&path_of(&mapped.record.name));
            }
            if let Some(id) = self.stated_build_id(&mapped.record) {
                let paths = self.paths_with.entry(id).or_default();
                paths.insert(path_of(&mapped.record.name));
            }
        }
        self.next_new = self.timeline().next_map_id();
    }

    /// Makes the next questions scan again, for a recording that is still going on.
    fn forget_evidence(&mut self) {
        self.known = Known::default();
        self.evidence.forget();
    }

    /// The code in a mapping.
    pub fn resolutions(&self, id: MapId) -> Rc<Resolutions> {
        if id.is_jit() {
            return self.jit_resolution(id);
        }
        if let Some(known) = self.resolutions.borrow().get(&id) {
            return known.clone();
        }
        let resolutions = Rc::new(Resolutions(self.with_carried(id, self.resolve(id).0)));
        let mut known = self.resolutions.borrow_mut();
        known.entry(id).or_insert(resolutions).clone()
    }

    fn resolve(&self, id: MapId) -> Resolutions {
        let record = &self.timeline().map(id).record;
        if let FileId::Build(derived) = record.file
            && derived.is_derived()
        {
            return Resolutions::one(record.span, self.injected(id, derived));
        }
        match record.backing() {
            Backing::Kernel => Resolutions::one(record.span, Err(Reason::NotElf.into())),
            Backing::Vdso => Resolutions::one(record.span, self.file(id)),
            Backing::File => Resolutions(vec![self.resolve_file(id)]),
            Backing::Anonymous | Backing::Pool => self.resolve_memory(id),
        }
    }

    fn resolve_file(&self, id: MapId) -> Resolution {
        let record = &self.timeline().map(id).record;
        let outcome = match self.file(id) {
            Ok(file) if self.is_undated(id) => Ok(MappedBinary {
                proof: file.proof.max(Proof::Likely),
                ..file
            }),
            Ok(file) => Ok(file),
            Err(miss) => Err(miss.shown_for(&path_of(&record.name))),
        };
        let span = record.span;
        let mut resolution = Resolution { span, outcome };
        self.allow_for_lost_records(id, &mut resolution);
        resolution
    }

    /// `inject --mode map` makes files and gVisor's pool look anonymous, but leaves them their identity and offset.
    fn resolve_memory(&self, id: MapId) -> Resolutions {
        let mapped = self.timeline().map(id);
        let record = &mapped.record;
        // Memory that never had a file has its address for an offset.
        let had_file =
            record.backing() == Backing::Anonymous && record.offset.0 != record.span.start.0;
        if had_file && let Some(file) = self.seen_in_place(id) {
            return Resolutions::one(record.span, Ok(file));
        }
        let backing = match record.file {
            FileId::Unknown => record.backing(),
            _ => Backing::Pool,
        };
        if let Some(label) = MappedBinary::of_gvisor(backing, record.span.start)
            && self.is_stub(mapped.space)
        {
            return Resolutions::one(record.span, Ok(label));
        }
        let mut resolutions = self.by_content(id);
        if self.is_pool(id) {
            for resolution in &mut resolutions {
                self.allow_for_lost_records(id, resolution);
            }
        }
        Resolutions(resolutions)
    }

    /// The recording's clock, unless that is perf's default.
    fn clock(&self) -> Option<i32> {
        self.session.facts.events.list.first()?.clock
    }

    fn clocks(&self) -> Clocks {
        let clocks = &self.known.clocks;
        *clocks.get_or_init(|| self.evidence.clocks(self.clock()))
    }

    /// The time of the latest sample in a mapping, or 0.
    fn last_sample_in(&self, id: MapId) -> u64 {
        let all = self.known.last_samples.get_or_init(|| self.last_samples());
        all.get(&id).copied().unwrap_or(0)
    }

    fn last_samples(&self) -> FxHashMap<MapId, u64> {
        let mut cursor = Cursor::new(self.timeline());
        let mut latest = FxHashMap::<MapId, u64>::default();
        for (key, count) in self.session.sample_counts.roughly() {
            if key.mode != CpuMode::User {
                continue;
            }
            for time in [count.first, count.last] {
                if let Some(space) = cursor.space(key.pid, time)
                    && let Some(id) = cursor.map(space, key.addr, time)
                {
                    let known = latest.entry(id).or_default();
                    *known = time.max(*known);
                }
            }
        }
        latest
    }

    /// Where the binaries that are shown under these `paths` are from, among those that have been resolved.
    pub fn packages(&self, paths: &FxHashSet<&str>) -> FxHashMap<String, Packaging> {
        let mut packages = FxHashMap::default();
        for (&id, resolutions) in self.resolutions.borrow().iter() {
            for code in resolutions.binaries() {
                let path = code.name.to_string();
                if paths.contains(&*path) {
                    let packaging = self.packaging(id, code);
                    // Two containers may have different builds at one path, and then neither is claimed.
                    let known = packages.entry(path).or_insert_with(|| packaging.clone());
                    if known.package != packaging.package {
                        known.package = None;
                    }
                }
            }
        }
        packages
    }

    /// The path and identity of the file of each mapping that has been resolved, in the recording's order.
    pub fn identities(&self) -> Vec<(Name, String)> {
        let resolutions = self.resolutions.borrow();
        let mut ids: Vec<MapId> = resolutions.keys().copied().collect();
        ids.sort_unstable();
        let mut identities = Vec::new();
        for id in ids {
            let Some(first) = resolutions[&id].0.first() else {
                continue;
            };
            let path = path_of(&self.timeline().map(id).record.name);
            identities.extend(match &first.outcome {
                Ok(file) => file.identity(),
                Err(miss) => miss.mapped().map(|identity| (path, identity)),
            });
        }
        identities
    }
}
