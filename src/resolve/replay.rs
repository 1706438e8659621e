//! A recording's mappings, each resolved to the binary that it had at the time.

use super::provenance::Provenance;
use super::witness::{Witness, Witnesses};
use super::{Placed, Resolver};
use crate::addr::{Address, ElfAddr, ProcessAddr, Span, containing};
use crate::elf::Elf;
use crate::id::{BuildId, Pid};
use crate::perfdata::record::{FileId, Mmap};
use crate::process::gvisor;
use crate::process::maps::Backing;
use crate::process::recording::Session;
use crate::process::timeline::{ImageId, MapId, Mapped, Timeline};
use crate::reason::{Miss, Reason};
use crate::store::perf_map;
use crate::symbols::Binary;
use crate::sys::fs::{self, Root};
use crate::text::Name;
use rustc_hash::{FxHashMap, FxHashSet};
use std::cell::{OnceCell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

/// What `inject` appends to the name of a mapping that perf would take another file for.
pub(crate) const UNVERIFIED: &str = " (unverified)";

/// What stock perf makes of a mapping by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sight {
    /// It reads the right file.
    Sees,
    /// It finds no file.
    Blind,
    /// It may find another file under that name.
    Misled,
}

pub(crate) struct Piece {
    pub span: Span<ProcessAddr>,
    pub outcome: Result<Placed, Miss>,
}

pub(crate) struct Resolution {
    /// They cover the mapping, in address order.
    pub pieces: Vec<Piece>,
    pub sight: Sight,
}

impl Resolution {
    pub(super) fn whole(record: &Mmap, outcome: Result<Placed, Miss>, sight: Sight) -> Self {
        Self { pieces: vec![Piece { span: record.span, outcome }], sight }
    }

    pub fn piece(&self, addr: ProcessAddr) -> Option<&Piece> {
        containing(&self.pieces, addr, |piece| piece.span)
    }

    /// The code at `addr`, and how far into it that is.
    pub fn at(&self, addr: ProcessAddr) -> Result<(&Placed, u64), Reason> {
        let piece = self.piece(addr).ok_or(Reason::NotMapped)?;
        Ok((piece.outcome.as_ref().map_err(|miss| miss.reason)?, addr.since(piece.span.start)))
    }

    pub fn placements(&self) -> impl Iterator<Item = &Placed> {
        self.pieces.iter().filter_map(|piece| piece.outcome.as_ref().ok())
    }
}

pub(crate) struct Replay<'a> {
    pub resolver: &'a Resolver,
    pub session: Session,
    pub(super) provenance: OnceCell<Provenance>,
    pub(super) witnesses: Witnesses<'a>,
    /// The files that each path has stood for in the recording.
    pub(super) files_at: FxHashMap<Name, FxHashSet<FileId>>,
    pub(super) host_files: RefCell<FxHashMap<Name, Option<Result<Elf, ()>>>>,
    pub(super) cached: RefCell<FxHashMap<BuildId, Option<Arc<Binary>>>>,
    host_maps: RefCell<FxHashMap<Pid, Option<Arc<Binary>>>>,
    resolved: RefCell<FxHashMap<MapId, Rc<Resolution>>>,
    indexed: usize,
}

impl<'a> Replay<'a> {
    pub fn new(resolver: &'a Resolver, session: Session) -> Self {
        let (provenance, files_at, host_files, cached, host_maps, resolved) = Default::default();
        let witnesses = Witnesses::new(resolver);
        let mut replay = Self {
            resolver,
            session,
            provenance,
            witnesses,
            files_at,
            host_files,
            cached,
            host_maps,
            resolved,
            indexed: 0,
        };
        replay.catch_up();
        replay
    }

    pub fn timeline(&self) -> &Timeline {
        &self.session.timeline
    }

    pub(super) fn provenance(&self) -> &Provenance {
        self.provenance.get_or_init(|| Provenance::of(&self.session, &self.resolver.proc))
    }

    /// Takes in the mappings that were added to the session since the last call.
    pub fn catch_up(&mut self) {
        self.session.settle();
        if self.indexed < self.timeline().maps.len() {
            self.witnesses.forget();
            self.provenance.take();
            self.host_files.get_mut().clear();
            self.link_workers();
        }
        self.restore_dropped();
        for Mapped { record, .. } in &self.session.timeline.maps[self.indexed..] {
            self.files_at.entry(record.name.clone()).or_default().insert(record.file.without_generation());
        }
        self.indexed = self.timeline().maps.len();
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
                    .find_map(|witness| timeline.image_at(witness.identity.leader?.pid, 0).0),
                None => None,
            };
            self.session.timeline.image_mut(id).leader = leader.filter(|&leader| leader != id);
        }
    }

    pub(super) fn witnesses_of(&self, pid: Pid) -> Rc<[Rc<Witness>]> {
        self.witnesses.of(pid, self.provenance())
    }

    /// Those that saw this very address space.
    pub(super) fn own_witnesses(&self, image: ImageId) -> Vec<Rc<Witness>> {
        let all = self.witnesses_of(self.timeline().image(image).pid);
        all.iter().filter(|witness| witness.saw(self.timeline(), image)).cloned().collect()
    }

    /// The witnesses that may have seen a mapping of `image`: its own, its leader's, and those of
    /// the processes that inherited it. Each comes with the address space that it would have seen.
    pub(super) fn viewpoints(&self, image: ImageId) -> impl Iterator<Item = (Rc<Witness>, ImageId)> {
        let mut pending = std::collections::VecDeque::from([image]);
        let heirs = std::iter::from_fn(move || {
            let next = pending.pop_front()?;
            pending.extend(self.timeline().image(next).children.iter().take(64));
            Some(next)
        });
        heirs.take(64).flat_map(move |heir| {
            let own = self.witnesses_of(self.timeline().image(heir).pid).to_vec();
            let leaders: Vec<_> = own.iter().filter_map(|witness| witness.identity.leader).collect();
            let shared = leaders.into_iter().flat_map(move |leader| {
                self.witnesses_of(leader.pid).to_vec().into_iter().filter(move |witness| witness.identity.id == leader)
            });
            own.into_iter().chain(shared).map(move |witness| (witness, heir))
        })
    }

    /// The witnesses of `image` and then of the processes that led to it, nearest first.
    pub(super) fn forebears(&self, image: ImageId) -> impl Iterator<Item = Rc<Witness>> {
        std::iter::successors(Some(image), |&image| self.timeline().image(image).creator)
            .take(16)
            .flat_map(|image| self.own_witnesses(image))
    }

    /// Whether perf would read another program's map for this process, and not one of ours.
    pub fn has_jit_map(&self, image: ImageId) -> bool {
        let pid = self.timeline().image(image).pid;
        let owner = self.resolver.proc.process(pid).ok();
        self.host_map(image).is_some()
            || self.own_witnesses(image).iter().any(|witness| witness.live.is_some() && witness.jit.is_some())
            || owner.is_some_and(|owner| perf_map::is_foreign(&perf_map::path(pid), &owner))
    }

    /// The container of a process, if a snapshot or the process itself says.
    pub fn container(&self, image: ImageId) -> Option<String> {
        self.forebears(image).find_map(|witness| witness.identity.container.clone())
    }

    pub(super) fn is_stub(&self, image: ImageId) -> bool {
        let own = self.timeline().image(image);
        let has_pool = |image: &ImageId| self.timeline().image(*image).has_pool;
        own.has_pool
            || own.leader.is_some()
            || own.children.iter().any(has_pool)
            || self.own_witnesses(image).iter().any(|witness| witness.identity.sentry.is_some())
    }

    pub fn resolve(&self, id: MapId) -> Rc<Resolution> {
        if let Some(known) = self.resolved.borrow().get(&id) {
            return known.clone();
        }
        let record = &self.timeline().map(id).record;
        let resolution = match (record.file, Backing::of(&record.name)) {
            (FileId::Build(derived), _) if derived.is_derived() => self.injected(id, derived),
            (_, Backing::Kernel) => Resolution::whole(record, Err(Reason::NotElf.into()), Sight::Blind),
            (_, Backing::File | Backing::Vdso) => self.with_jit(id, self.file(id)),
            // A file that `inject --mode map` renamed.
            (FileId::Inode { .. } | FileId::Build(_), Backing::Anonymous) if let Ok(placed) = self.witnessed(id) => {
                Resolution::whole(record, Ok(placed), Sight::Blind)
            }
            (_, Backing::Anonymous | Backing::Pool) => self.with_jit(id, self.memory(id)),
        };
        self.resolved.borrow_mut().entry(id).or_insert(Rc::new(resolution)).clone()
    }

    fn memory(&self, id: MapId) -> Resolution {
        let (mapped, record) = (self.timeline().map(id), &self.timeline().map(id).record);
        let backing = if record.file == FileId::Unknown { Backing::of(&record.name) } else { Backing::Pool };
        match gvisor::label(backing, record.span.start).filter(|_| self.is_stub(mapped.image)) {
            Some(label) => Resolution::whole(record, Ok(self.resolver.label(label)), Sight::Blind),
            None => Resolution { pieces: self.pieces_by_content(id), sight: Sight::Blind },
        }
    }

    /// Gives what is still unknown to the process's JIT map, if that names any of it.
    fn with_jit(&self, id: MapId, mut resolution: Resolution) -> Resolution {
        let mapped = self.timeline().map(id);
        if resolution.pieces.iter().all(|piece| piece.outcome.is_ok()) {
            return resolution;
        }
        let mut seen = self
            .viewpoints(mapped.image)
            .filter(|(witness, image)| witness.jit.is_some() && witness.saw(self.timeline(), *image));
        let private = seen.find_map(|(witness, _)| witness.jit.clone());
        let Some(map) = private.clone().or_else(|| self.host_map(mapped.image)) else { return resolution };
        if private.is_none() && mapped.record.is_anonymous() && resolution.placements().next().is_none() {
            resolution.sight = Sight::Sees;
        }
        for piece in resolution.pieces.iter_mut().filter(|piece| piece.outcome.is_err()) {
            if !map.table().within(Span::sized(ElfAddr(piece.span.start.0), piece.span.len())).is_empty() {
                piece.outcome = Ok(Placed::in_jit_map(&map, piece.span.start, mapped.record.pid));
            }
        }
        resolution
    }

    /// The map that a JIT wrote in our own /tmp, unless it is from another owner of the pid.
    fn host_map(&self, image: ImageId) -> Option<Arc<Binary>> {
        let pid = self.timeline().image(image).pid;
        let open = || {
            let map = Root::HOST.open(&perf_map::path(pid)).ok().filter(|_| self.provenance().is_local)?;
            let since = Some(self.timeline().image(image).since).filter(|&since| since != 0);
            let started = since.map_or(self.provenance().current.booted, |since| {
                self.provenance().wall_time(since) - 2 * crate::sys::clock::SECOND
            });
            let later = fs::created_at(&map).is_some_and(|born| born > self.session.written);
            let stamp = map.stamp().filter(|&stamp| !perf_map::is_ours(stamp) && !later)?;
            (!perf_map::is_from_before(stamp, started)).then(|| map.detach_text().ok().map(Binary::from_map))?
        };
        self.host_maps.borrow_mut().entry(pid).or_insert_with(open).clone()
    }

    /// Fails if a file that the user named is in none of the mappings that have been resolved.
    pub fn check_named_files(&self) -> crate::error::Result<()> {
        let resolved = self.resolved.borrow();
        let mut ids: Vec<_> = resolved.keys().copied().collect();
        ids.sort_unstable();
        let identity = |id: &MapId| {
            let name = self.timeline().map(*id).record.name.without_suffix(crate::process::maps::DELETED);
            resolved[id]
                .pieces
                .first()?
                .outcome
                .as_ref()
                .map_or_else(|miss| Some((name, miss.mapped()?)), Placed::identity)
        };
        self.resolver
            .locator
            .hints
            .check_matched("a sampled process in the recording", &ids.iter().filter_map(identity).collect::<Vec<_>>())
    }
}
