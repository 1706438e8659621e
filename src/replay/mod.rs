//! The judge: which binary each recorded mapping had at the time. It does no I/O, and asks
//! [`Evidence`] for each fact that it needs.

mod build_id;
pub(crate) mod candidate;
mod clocks;
mod dropped;
pub(crate) mod evidence;
mod files;
pub(crate) mod guests;
mod jit;
pub(crate) mod live;
mod modules;
mod pool;
mod provenance;
mod witness;

use crate::addr::{Address, ProcessAddr, Span, containing};
use crate::id::{BuildId, Pid};
use crate::mapping::{Backing, path_of};
use crate::perfdata::Mode;
use crate::perfdata::record::FileId;
use crate::placement::Placement;
use crate::proof::Proof;
use crate::reason::{Attempt, Miss, Reason};
use crate::recording::timeline::{ImageId, MapId, Mapped, Timeline};
use crate::recording::{Cursor, Session};
use crate::symbols::Binary;
use crate::sys::clock::SECOND;
use crate::text::Name;
pub(crate) use clocks::Clocks;
use evidence::Evidence;
pub(crate) use provenance::Provenance;
use rustc_hash::{FxHashMap, FxHashSet};
use std::cell::{OnceCell, RefCell};
use std::rc::Rc;
use witness::Witness;

/// The code at some addresses of a mapping, or why that is not known.
pub(crate) struct Verdict {
    pub span: Span<ProcessAddr>,
    pub outcome: Result<Placement, Miss>,
}

/// They cover a mapping, in address order.
pub(crate) struct Verdicts(pub Vec<Verdict>);

impl Verdicts {
    pub fn containing(&self, addr: ProcessAddr) -> Option<&Verdict> {
        containing(&self.0, addr, |verdict| verdict.span)
    }

    /// The code at `addr`, and how far into it that is.
    pub fn at(&self, addr: ProcessAddr) -> Result<(&Placement, u64), Reason> {
        let verdict = self.containing(addr).ok_or(Reason::NotMapped)?;
        Ok((verdict.outcome.as_ref().map_err(|miss| miss.reason)?, addr.since(verdict.span.start)))
    }

    pub fn placements(&self) -> impl Iterator<Item = &Placement> + Clone {
        self.0.iter().filter_map(|verdict| verdict.outcome.as_ref().ok())
    }
}

/// What has been worked out, and holds until the recording grows.
#[derive(Default)]
struct Known {
    provenance: OnceCell<Provenance>,
    clocks: OnceCell<Clocks>,
    is_local: OnceCell<bool>,
    last_samples: OnceCell<FxHashMap<MapId, u64>>,
    guests: RefCell<FxHashMap<ImageId, Rc<[guests::Guest]>>>,
    witnesses: RefCell<FxHashMap<Pid, Rc<[Rc<Witness>]>>>,
}

pub(crate) struct Replay<'a> {
    pub session: Session,
    pub evidence: Box<dyn Evidence + 'a>,
    known: Known,
    jits: jit::Jits,
    /// The files that each path has stood for in the recording.
    files_at: FxHashMap<Name, FxHashSet<FileId>>,
    verdicts: RefCell<FxHashMap<MapId, Rc<Verdicts>>>,
    modules: FxHashMap<MapId, Result<Rc<str>, Reason>>,
    indexed: usize,
}

impl<'a> Replay<'a> {
    pub fn new(session: Session, evidence: impl Evidence + 'a) -> Self {
        let ((known, jits, files_at, verdicts, modules), evidence) = (Default::default(), Box::new(evidence));
        let mut replay = Self { session, evidence, known, jits, files_at, verdicts, modules, indexed: 0 };
        replay.catch_up();
        replay.restore_modules();
        replay
    }

    pub fn timeline(&self) -> &Timeline {
        &self.session.timeline
    }

    /// Takes in the mappings that were added to the session since the last call.
    pub fn catch_up(&mut self) {
        self.session.settle();
        self.jits.forget();
        if self.indexed < self.timeline().maps.len() {
            self.known = Known::default();
            self.evidence.forget();
            self.link_workers();
        }
        self.restore_dropped();
        for Mapped { record, .. } in &self.session.timeline.maps[self.indexed..] {
            self.files_at.entry(record.name.clone()).or_default().insert(record.file.without_generation());
        }
        self.indexed = self.timeline().maps.len();
    }

    pub fn provenance(&self) -> &Provenance {
        self.known.provenance.get_or_init(|| Provenance::of(&self.session))
    }

    fn clock(&self) -> Option<i32> {
        self.session.facts.events.list.first().and_then(|event| event.clock)
    }

    fn clocks(&self) -> Clocks {
        *self.known.clocks.get_or_init(|| self.evidence.clocks(self.clock()))
    }

    /// Whether nothing rules out the running boot.
    pub fn may_be_local(&self) -> bool {
        let boot = &self.evidence.machine().boot;
        // perf's clock counts from about the boot, and an hour allows for any drift.
        let is_after =
            |time: i64| self.session.window.is_some_and(|(_, last)| last > (time + 3600 * SECOND).max(0) as u64);
        let is_too_late = self.clock().is_none()
            && is_after(self.session.written.saturating_sub(boot.booted))
            && is_after(self.clocks().now + self.clocks().offset.unwrap_or(0));
        self.provenance().may_be(boot) && !is_too_late
    }

    /// Whether the recording's inodes and paths are this machine's. A sidecar has a host name of its
    /// own, so there it takes a process that both the recording and we have seen.
    pub fn is_local(&self) -> bool {
        *self.known.is_local.get_or_init(|| {
            let same_host =
                self.session.facts.hostname.as_ref().is_none_or(|name| *name == self.evidence.machine().hostname);
            let is_here = |image| self.own_witnesses(image).iter().any(|witness| self.is_of_this_boot(witness));
            self.may_be_local() && (same_host || self.timeline().image_ids().any(is_here))
        })
    }

    /// The time of the latest sample in a mapping, or 0.
    fn last_sample_in(&self, id: MapId) -> u64 {
        let find = || {
            let (mut cursor, mut last) = (Cursor::new(self.timeline()), FxHashMap::<_, u64>::default());
            for (spot, tally) in self.session.spots.roughly().filter(|(spot, _)| spot.mode == Mode::User) {
                for time in [tally.first, tally.last] {
                    let map = cursor.image(spot.pid, time).and_then(|image| cursor.map(image, spot.addr, time));
                    map.map(|map| last.entry(map).and_modify(|last| *last = time.max(*last)).or_insert(time));
                }
            }
            last
        };
        self.known.last_samples.get_or_init(find).get(&id).copied().unwrap_or(0)
    }

    /// Under systrap, a stub that never maps anything runs code in its parent's memory.
    fn link_workers(&mut self) {
        if !self.timeline().images.iter().any(|image| image.has_pool) {
            return;
        }
        for id in self.timeline().image_ids() {
            let (timeline, image) = (self.timeline(), self.timeline().image(id));
            let passive = image.maps.last().is_none_or(|&map| timeline.map(map).time == 0);
            let leader = match image.parent {
                _ if !passive => None,
                Some(parent) => Some(parent).filter(|&parent| timeline.image(parent).has_pool),
                None if image.since == 0 => self
                    .own_witnesses(id)
                    .iter()
                    .find_map(|witness| timeline.image_at(witness.process.leader?.pid, 0).0),
                None => None,
            };
            self.session.timeline.image_mut(id).leader = leader.filter(|&leader| leader != id);
        }
    }

    /// Whether the process that has this pid now has files of its own. perf would open paths there.
    pub fn is_in_container(&self, pid: Pid) -> bool {
        self.witnesses_of(pid).iter().any(|witness| witness.is_live() && witness.process.foreign)
    }

    /// Whether something looked at the recorded processes while they ran.
    pub fn was_watched(&self) -> bool {
        let witnesses = self.known.witnesses.borrow();
        witnesses
            .values()
            .flat_map(|all| all.iter())
            .flat_map(|witness| &witness.looks)
            .any(|look| look.quiet_for.is_some())
    }

    pub fn is_stub(&self, image: ImageId) -> bool {
        let own = self.timeline().image(image);
        let has_pool = |image: &ImageId| self.timeline().image(*image).has_pool;
        own.has_pool
            || own.leader.is_some()
            || own.children.iter().any(has_pool)
            || self.own_witnesses(image).iter().any(|witness| witness.process.sentry.is_some())
    }

    pub fn verdicts(&self, id: MapId) -> Rc<Verdicts> {
        if id.is_jit() {
            return self.jit_verdict(id);
        } else if let Some(known) = self.verdicts.borrow().get(&id) {
            return known.clone();
        }
        let (image, record) = (self.timeline().map(id).image, &self.timeline().map(id).record);
        let whole = |outcome| vec![Verdict { span: record.span, outcome }];
        // `inject --mode map` makes files and gVisor's memory look anonymous, but leaves them their identity.
        let memory = if record.file == FileId::Unknown { record.backing() } else { Backing::Pool };
        // Memory that never had a file has its address for an offset.
        let had_file = record.backing() == Backing::Anonymous && record.offset.0 != record.span.start.0;
        let moved = || had_file.then(|| self.seen_in_place(id).ok())?;
        let verdicts = match (record.file, record.backing()) {
            (FileId::Build(derived), _) if derived.is_derived() => whole(self.injected(id, derived)),
            (_, Backing::Kernel) => whole(Err(Reason::NotElf.into())),
            (_, Backing::File | Backing::Vdso) => {
                whole(self.file(id).map_err(|miss| miss.shown_for(&path_of(&record.name))))
            }
            _ => match moved()
                .or_else(|| Placement::of_gvisor(memory, record.span.start).filter(|_| self.is_stub(image)))
            {
                Some(placed) => whole(Ok(placed)),
                None => self.by_content(id),
            },
        };
        self.verdicts.borrow_mut().entry(id).or_insert(Rc::new(Verdicts(verdicts))).clone()
    }

    /// A mapping that an earlier `inject` rewrote.
    fn injected(&self, id: MapId, derived: BuildId) -> Result<Placement, Miss> {
        let (mapped, record) = (self.timeline().map(id), &self.timeline().map(id).record);
        let is_it = |placed: &&Placement| {
            placed
                .elf()
                .and_then(|elf| self.evidence.digest(&elf.blob))
                .is_some_and(|digest| derived.is_derived_from(digest))
        };
        let original = self.viewpoints(mapped.image).find_map(|(witness, _)| {
            witness.overlapping(record.span).filter_map(|seen| seen.region.outcome.as_ref().ok()).find(is_it).cloned()
        });
        let (entry, name) = (self.evidence.entry(derived), record.name.without_suffix(&derived.tag()));
        // The original has the mangled names; the entry has what was known when it was made.
        let has_symtab =
            |binary: &Binary| binary.elf().into_iter().chain(&binary.debug().files).any(|elf| elf.has_symtab());
        match (original.filter(|placed| entry.is_none() || has_symtab(&placed.binary)), entry) {
            (Some(placed), _) => Ok(Placement { name, ..placed.at(record.offset) }),
            (None, Some(binary)) => Ok(Placement::new(binary, record.offset, name, candidate::CACHE, Proof::BuildId)),
            (None, None) => {
                let result = format!("no whole entry {derived}; give the --buildid-dir that inject used");
                Err(Miss { reason: Reason::NotFound, tried: vec![Attempt { place: candidate::CACHE.into(), result }] })
            }
        }
    }

    /// The path and identity of each mapping's file that has been judged, in the recording's order.
    pub fn identities(&self) -> Vec<(Name, String)> {
        let verdicts = self.verdicts.borrow();
        let mut ids: Vec<_> = verdicts.keys().copied().collect();
        ids.sort_unstable();
        let identity = |id: &MapId| match &verdicts[id].0.first()?.outcome {
            Ok(placed) => placed.identity(),
            Err(miss) => Some((path_of(&self.timeline().map(*id).record.name), miss.mapped()?)),
        };
        ids.iter().filter_map(identity).collect()
    }
}
