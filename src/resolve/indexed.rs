//! Which snapshots and live processes can speak of which recorded process.
//!
//! perf.data has no start times and no boot ID, and pids are reused. So a scan is tied to a recorded address space by
//! the address of its vDSO, which is chosen at random at each exec.

use super::Resolver;
use super::evidence::{FoundSnapshot, SnapshotSource};
use super::permanent::{Load, permanent_loads};
use super::snapshot::{Identity, Seen, Snapshot};
use crate::base::addr::{ProcessAddr, Span};
use crate::base::id::Pid;
use crate::base::scan::Scan;
use crate::perfdata::recording::timeline::{AddressSpaceId, LATEST, Timeline};
use crate::runtimes::Log;
use rustc_hash::{FxHashMap, FxHashSet};
use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

/// How many relatives of a process are asked about its mappings. Each may cost a scan.
const MOST_DESCENDANTS: usize = 64;
const MOST_ANCESTORS: usize = 16;

/// Everything seen of one process, live or in its snapshot, ready to be looked up by address.
pub(super) struct IndexedSnapshot {
    pub process: Identity,
    pub scans: Vec<Scan>,
    /// By start. They may overlap, being from different times.
    pub regions: Vec<Seen>,
    /// For each region, the highest end among it and those before it.
    reach: Vec<ProcessAddr>,
    pub from: SnapshotSource,
    /// When the process started, by the wall clock.
    pub started: i64,
    pub jit_map: Option<Log>,
    /// For the index of a scan, the program that it saw and the libraries that came with that.
    permanent: RefCell<FxHashMap<usize, FxHashSet<Load>>>,
}

/// Addresses this high are chosen at random, so two processes that share one are the same or kin.
pub(super) fn is_random(addr: ProcessAddr) -> bool {
    addr.0 >= 1 << 40
}

/// Whether one of `scans` was of this address space, and not of another owner of the pid.
pub(super) fn any_is_at(scans: &[Scan], timeline: &Timeline, space: AddressSpaceId) -> bool {
    for run in scans.chunk_by(|one, next| one.vdso_base == next.vdso_base) {
        if let Some(vdso_base) = run[0].vdso_base
            && let Some(id) = timeline.lookup(space, vdso_base, LATEST).owner
            && timeline.map(id).record.span.start == vdso_base
        {
            return true;
        }
    }
    false
}

impl IndexedSnapshot {
    fn new(found: FoundSnapshot) -> Rc<Self> {
        let mut regions = found.snapshot.regions;
        regions.sort_by_key(|seen| seen.region.mapping.span);
        let mut reach = Vec::with_capacity(regions.len());
        let mut highest = ProcessAddr(0);
        for seen in &regions {
            highest = highest.max(seen.region.mapping.span.end);
            reach.push(highest);
        }
        Rc::new(Self {
            process: found.snapshot.process,
            scans: found.snapshot.scans,
            regions,
            reach,
            from: found.from,
            started: found.started,
            jit_map: found.jit_map,
            permanent: RefCell::default(),
        })
    }

    /// The same without its regions, which hold files open.
    pub fn without_regions(&self) -> Rc<Self> {
        let mut snapshot = Snapshot::new(self.process.clone());
        snapshot.scans.extend(self.scans.last());
        Self::new(FoundSnapshot {
            snapshot,
            from: self.from.clone(),
            started: self.started,
            jit_map: self.jit_map.clone(),
        })
    }

    pub fn is_live(&self) -> bool {
        self.from == SnapshotSource::Live
    }

    pub fn overlapping(&self, span: Span<ProcessAddr>) -> impl Iterator<Item = &Seen> {
        let end = self
            .regions
            .partition_point(|seen| seen.region.mapping.span.start < span.end);
        let start = self.reach[..end].partition_point(|&reach| reach <= span.start);
        self.regions[start..end]
            .iter()
            .filter(move |seen| seen.region.mapping.span.overlaps(span))
    }

    pub fn scans_of(&self, seen: &Seen) -> &[Scan] {
        self.scans.get(seen.first..=seen.last).unwrap_or_default()
    }

    /// The regions that the scan with this index saw.
    pub fn seen_by(&self, scan: usize) -> impl Iterator<Item = &Seen> {
        self.regions
            .iter()
            .filter(move |seen| (seen.first..=seen.last).contains(&scan))
    }

    /// Whether a region stays for as long as its address space does.
    pub fn is_permanent(&self, seen: &Seen) -> bool {
        let Ok(file) = &seen.region.outcome else {
            return false;
        };
        // A stub's address space outlives its guests.
        if self.process.sentry.is_some() {
            return false;
        }
        // Without randomization, the scans may have been of the program before an exec.
        if !self.scans_of(seen).iter().all(Scan::is_randomized) {
            return false;
        }
        let mut known = self.permanent.borrow_mut();
        let permanent = known.entry(seen.last).or_insert_with(|| {
            let mut files = Vec::new();
            for Seen { region, .. } in self.seen_by(seen.last) {
                if let Ok(code) = &region.outcome {
                    files.push((region.mapping.span.start, code));
                }
            }
            permanent_loads(files.into_iter())
        });
        permanent.contains(&Load::of(seen.region.mapping.span.start, file))
    }
}

impl Resolver<'_> {
    /// The process that has this pid now, and then every one that has had it.
    pub(super) fn snapshots_of(&self, pid: Pid) -> Rc<[Rc<IndexedSnapshot>]> {
        if let Some(known) = self.known.snapshots.borrow().get(&pid) {
            return known.clone();
        }
        let mut found = Vec::new();
        if self.may_be_local() {
            found.extend(self.evidence.scan(pid));
        }
        let provenance = self.provenance();
        found.extend(
            self.evidence
                .snapshots(pid, &|boot| provenance.may_be(boot)),
        );
        let snapshots: Rc<[_]> = found.into_iter().map(IndexedSnapshot::new).collect();
        let mut known = self.known.snapshots.borrow_mut();
        known.insert(pid, snapshots.clone());
        snapshots
    }

    /// The snapshots that saw this very address space.
    pub(super) fn own_snapshots(&self, space: AddressSpaceId) -> Vec<Rc<IndexedSnapshot>> {
        let timeline = self.timeline();
        let mut snapshots = self.snapshots_of(timeline.space(space).pid).to_vec();
        snapshots.retain(|snapshot| any_is_at(&snapshot.scans, timeline, space));
        snapshots
    }

    /// The snapshots that may have seen a mapping of `space`: its own, its leader's, and those of the processes
    /// that inherited it, nearest first. Each comes with the address space that it would have seen.
    pub(super) fn snapshots_with_descendants(
        &self,
        space: AddressSpaceId,
    ) -> impl Iterator<Item = (Rc<IndexedSnapshot>, AddressSpaceId)> {
        let mut pending = VecDeque::from([space]);
        let descendants = std::iter::from_fn(move || {
            let next = pending.pop_front()?;
            let children = &self.timeline().space(next).children;
            pending.extend(children.iter().take(MOST_DESCENDANTS));
            Some(next)
        });
        descendants.take(MOST_DESCENDANTS).flat_map(|descendant| {
            let snapshots = self.snapshots_with_leaders(self.timeline().space(descendant).pid);
            snapshots
                .into_iter()
                .map(move |snapshot| (snapshot, descendant))
        })
    }

    /// A systrap worker's regions are in its leader's snapshot.
    fn snapshots_with_leaders(&self, pid: Pid) -> Vec<Rc<IndexedSnapshot>> {
        let own = self.snapshots_of(pid);
        let mut all = own.to_vec();
        for leader in own.iter().filter_map(|snapshot| snapshot.process.leader) {
            let with_its_pid = self.snapshots_of(leader.pid);
            let leaders = with_its_pid
                .iter()
                .filter(|other| other.process.id == leader);
            all.extend(leaders.cloned());
        }
        all
    }

    /// The snapshots of `space` and then of the address spaces that led to it, nearest first.
    pub(super) fn ancestors(
        &self,
        space: AddressSpaceId,
    ) -> impl Iterator<Item = (Rc<IndexedSnapshot>, AddressSpaceId)> {
        let creator_of = |space: &AddressSpaceId| self.timeline().space(*space).creator;
        let spaces = std::iter::successors(Some(space), creator_of).take(MOST_ANCESTORS);
        spaces.flat_map(|space| {
            let snapshots = self.own_snapshots(space).into_iter();
            snapshots.map(move |snapshot| (snapshot, space))
        })
    }

    /// The snapshot of `space`, or else that of its nearest ancestor which has one.
    pub(super) fn nearest_snapshot(&self, space: AddressSpaceId) -> Option<Rc<IndexedSnapshot>> {
        let (snapshot, _) = self.ancestors(space).next()?;
        Some(snapshot)
    }

    /// The stubs of the sandbox that `space` is in.
    pub(super) fn fellow_stubs(&self, space: AddressSpaceId) -> Vec<Rc<IndexedSnapshot>> {
        let nearest = self.nearest_snapshot(space);
        let Some(sentry) = nearest.and_then(|snapshot| snapshot.process.sentry) else {
            return Vec::new();
        };
        let mut stubs = Vec::new();
        for pid in self.evidence.stubs(sentry) {
            stubs.extend_from_slice(&self.snapshots_of(pid));
        }
        stubs.retain(|stub| stub.process.sentry == Some(sentry));
        stubs
    }

    pub(super) fn is_of_this_boot(&self, snapshot: &IndexedSnapshot) -> bool {
        match &snapshot.from {
            SnapshotSource::Live => true,
            SnapshotSource::Stored { boot } => *boot == self.evidence.machine().boot.id,
        }
    }

    /// Whether the process that has this pid now has files of its own. perf would open paths there.
    pub fn is_in_container(&self, pid: Pid) -> bool {
        self.snapshots_of(pid)
            .iter()
            .any(|snapshot| snapshot.is_live() && snapshot.process.foreign)
    }

    /// Whether something scanned the recorded processes while they ran.
    pub fn was_watched(&self) -> bool {
        let by_pid = self.known.snapshots.borrow();
        let mut snapshots = by_pid.values().flat_map(|snapshots| snapshots.iter());
        snapshots.any(|snapshot| snapshot.scans.iter().any(|scan| scan.quiet_for.is_some()))
    }
}
