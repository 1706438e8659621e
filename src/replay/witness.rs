//! Which snapshots and live processes can speak of which recorded process.

use super::Replay;
use super::evidence::{Source, Testimony};
use crate::addr::{ProcessAddr, Span};
use crate::history::{History, Identity, Look, Seen};
use crate::id::Pid;
use crate::jit::Log;
use crate::recording::timeline::{ImageId, LATEST, Timeline};
use crate::symbols::Binary;
use crate::text::Name;
use rustc_hash::{FxHashMap, FxHashSet};
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

/// Everything seen of one process, live or in its snapshot.
pub(super) struct Witness {
    pub process: Identity,
    pub looks: Vec<Look>,
    /// By start. They may overlap, being from different times.
    pub regions: Vec<Seen>,
    /// For each region, the highest end among it and those before it.
    reach: Vec<ProcessAddr>,
    pub from: Source,
    pub started: i64,
    pub jit_map: Option<Log>,
    /// For a look, the libraries that came with the program.
    needed: RefCell<FxHashMap<usize, FxHashSet<*const Binary>>>,
}

/// Addresses this high are chosen at random, so two processes that share one are the same or kin.
pub(super) fn is_random(addr: ProcessAddr) -> bool {
    addr.0 >= 1 << 40
}

/// Whether one of `looks` was at this address space, and not at another owner of the pid.
pub(super) fn any_is_at(looks: &[Look], timeline: &Timeline, image: ImageId) -> bool {
    let mut anchors = looks.chunk_by(|a, b| a.anchor == b.anchor).filter_map(|run| run[0].anchor);
    anchors.any(|anchor| {
        timeline.lookup(image, anchor, LATEST).owner.is_some_and(|map| timeline.map(map).record.span.start == anchor)
    })
}

impl Witness {
    fn new(
        Testimony { history: History { process, looks, mut regions }, from, started, jit_map }: Testimony,
    ) -> Rc<Self> {
        regions.sort_by_key(|seen| seen.region.mapping.span);
        let reach = regions.iter().scan(ProcessAddr(0), |highest, seen| {
            *highest = seen.region.mapping.span.end.max(*highest);
            Some(*highest)
        });
        Rc::new(Self {
            process,
            looks,
            reach: reach.collect(),
            regions,
            from,
            started,
            jit_map,
            needed: RefCell::default(),
        })
    }

    /// The same without its regions, which hold files open.
    pub fn bare(&self) -> Rc<Self> {
        let history = History {
            process: self.process.clone(),
            looks: self.looks.last().into_iter().copied().collect(),
            regions: Vec::new(),
        };
        Self::new(Testimony { history, from: self.from.clone(), started: self.started, jit_map: self.jit_map.clone() })
    }

    pub fn is_live(&self) -> bool {
        self.from == Source::Live
    }

    pub fn overlapping(&self, span: Span<ProcessAddr>) -> impl Iterator<Item = &Seen> {
        let end = self.regions.partition_point(|seen| seen.region.mapping.span.start < span.end);
        let start = self.reach[..end].partition_point(|&reach| reach <= span.start);
        self.regions[start..end].iter().filter(move |seen| seen.region.mapping.span.overlaps(span))
    }

    pub fn looks_at(&self, seen: &Seen) -> &[Look] {
        self.looks.get(seen.first..=seen.last).unwrap_or_default()
    }

    /// Whether it stays for as long as its address space: the program, or a library that came with it.
    /// A stub's address space outlives its guests.
    pub fn is_permanent(&self, seen: &Seen) -> bool {
        let (Ok(placed), None) = (&seen.region.outcome, self.process.sentry) else { return false };
        placed.elf().is_some_and(|elf| elf.is_program())
            || (self.needed.borrow_mut().entry(seen.last))
                .or_insert_with(|| self.needed_at(seen.last))
                .contains(&Arc::as_ptr(&placed.binary))
    }

    fn needed_at(&self, look: usize) -> FxHashSet<*const Binary> {
        let present = self.regions.iter().filter(|seen| (seen.first..=seen.last).contains(&look));
        let placements = crate::placement::distinct(present.filter_map(|seen| seen.region.outcome.as_ref().ok()));
        let (mut libraries, mut pending) = (FxHashMap::<Name, Vec<_>>::default(), Vec::new());
        for (placed, elf) in placements.into_iter().filter_map(|placed| Some((placed, placed.elf()?))) {
            if elf.is_program() {
                pending.extend(elf.needed());
            } else {
                libraries.entry(elf.soname().unwrap_or_else(|| placed.name.base())).or_default().push((placed, elf));
            }
        }
        let mut needed = FxHashSet::default();
        while let Some(name) = pending.pop() {
            // Of two with one name, either may have been opened later.
            if let Some([(placed, elf)]) = libraries.remove(&name.base()).as_deref() {
                needed.insert(Arc::as_ptr(&placed.binary));
                pending.extend(elf.needed());
            }
        }
        needed
    }
}

impl Replay<'_> {
    /// The process that has this pid now, and then every one that has had it.
    pub(super) fn witnesses_of(&self, pid: Pid) -> Rc<[Rc<Witness>]> {
        let ask = || {
            let live = if self.may_be_local() { self.evidence.look(pid) } else { None };
            let stored = self.evidence.snapshots(pid, &|boot| self.provenance().may_be(boot));
            live.into_iter().chain(stored).map(Witness::new).collect()
        };
        self.known.witnesses.borrow_mut().entry(pid).or_insert_with(ask).clone()
    }

    /// Those that saw this very address space.
    pub(super) fn own_witnesses(&self, image: ImageId) -> Vec<Rc<Witness>> {
        let all = self.witnesses_of(self.timeline().image(image).pid);
        all.iter().filter(|witness| any_is_at(&witness.looks, self.timeline(), image)).cloned().collect()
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
            let leaders: Vec<_> = own.iter().filter_map(|witness| witness.process.leader).collect();
            let shared = leaders.into_iter().flat_map(move |leader| {
                self.witnesses_of(leader.pid).to_vec().into_iter().filter(move |witness| witness.process.id == leader)
            });
            own.into_iter().chain(shared).map(move |witness| (witness, heir))
        })
    }

    /// The witnesses of `image` and then of the address spaces that led to it, nearest first.
    pub(super) fn forebears(&self, image: ImageId) -> impl Iterator<Item = (Rc<Witness>, ImageId)> {
        let images = std::iter::successors(Some(image), |&image| self.timeline().image(image).creator).take(16);
        images.flat_map(|image| self.own_witnesses(image).into_iter().map(move |witness| (witness, image)))
    }

    /// The stubs of the sandbox that `image` is in.
    pub(super) fn fellow_stubs(&self, image: ImageId) -> Vec<Rc<Witness>> {
        let Some(sentry) = self.forebears(image).next().and_then(|(nearest, _)| nearest.process.sentry) else {
            return Vec::new();
        };
        let stubs = self.evidence.stubs(sentry).into_iter().flat_map(|pid| self.witnesses_of(pid).to_vec());
        stubs.filter(|stub| stub.process.sentry == Some(sentry)).collect()
    }

    pub(super) fn is_of_this_boot(&self, witness: &Witness) -> bool {
        match &witness.from {
            Source::Live => true,
            Source::Stored { boot } => *boot == self.evidence.machine().boot.id,
        }
    }
}
