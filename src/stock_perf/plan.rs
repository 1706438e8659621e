//! Decides which mapping records to change, and to what. Where we cannot show that perf agrees
//! with us, it gets our symbols.

use super::naming::Naming;
use super::unaided::{self, PerfVisibility, visibility};
use crate::addr::ProcessAddr;
use crate::elf::compare::same_program;
use crate::id::{BuildId, Pid};
use crate::log;
use crate::mapping::{Backing, UNVERIFIED};
use crate::perfdata::record::{FileId, Mmap};
use crate::perfdata::rewrite::Edits;
use crate::placement::{Placement, distinct};
use crate::recording::Usage;
use crate::recording::timeline::{ImageId, MapId, Origin, Timeline};
use crate::replay::{Replay, Verdict};
use crate::symbols::Binary;
use crate::text::Name;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::sync::Arc;

const MAY_MISLEAD: &str = "the recording is from another machine or boot, and perf may take this machine's files for \
                           its missing binaries; give perf `--symfs /none` to prevent that";

/// perf reads no map for memory with this name.
pub(super) const HIDDEN_MEMORY: &str = "//anon (unverified)";

/// The edits for each part of a recording.
pub(crate) type Plan = BTreeMap<usize, Edits>;

/// The records that take the place of the one at `origin`, or that go before that place.
pub(super) fn records_at(plan: &mut Plan, origin: Origin) -> &mut Vec<u8> {
    &mut plan.entry(origin.part).or_default().entry(origin.position).or_insert((origin.size, Vec::new())).1
}

/// Where the result will be read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reader {
    Here,
    /// On a machine that has none of the files.
    Elsewhere,
}

/// What becomes of a mapping that perf may look an address up in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Keep,
    /// Point it at an entry of ours in perf's cache.
    HandOver,
    /// Rename it, so that perf does not take another file for it.
    Hide,
}

/// The records that came since the last choice, and what becomes of them.
pub(crate) struct Choice {
    records: Vec<MapId>,
    pub actions: BTreeMap<MapId, Action>,
    /// The systrap workers of each leader.
    pub workers: FxHashMap<ImageId, Vec<ImageId>>,
    /// The processes that get their names through their map file.
    pub by_map: FxHashSet<Pid>,
}

impl Choice {
    pub fn with(&self, wanted: Action) -> impl Iterator<Item = MapId> {
        self.actions.iter().filter(move |(_, action)| **action == wanted).map(|(id, _)| *id)
    }
}

/// A file as a recording's records tell it from others.
type FileKey = (Name, FileId);

fn file_key(record: &Mmap) -> FileKey {
    (record.name.clone(), record.file.without_generation())
}

#[derive(Default)]
pub(crate) struct Planner {
    pub(super) naming: Naming,
    /// What the records of each file have become, in one address space and anywhere.
    renamed: FxHashMap<(Option<ImageId>, FileKey), (Name, BuildId)>,
    pub changed: u64,
    planned: usize,
}

/// The cache entry for a binary, if it has one.
pub(crate) type Entries<'a> = &'a dyn Fn(&Placement) -> Option<BuildId>;

impl Planner {
    /// A stream has no `usage`, since its samples are still to come.
    pub fn choose(&mut self, replay: &Replay<'_>, usage: Option<&Usage>, reader: Reader) -> Choice {
        let timeline = replay.timeline();
        let new = (std::mem::replace(&mut self.planned, timeline.maps.len())..timeline.maps.len())
            .map(|index| MapId(index as u32));
        let records: Vec<_> = new.filter(|&id| timeline.map(id).image != Timeline::KERNEL).collect();
        let hits = usage.filter(|usage| usage.is_complete).map(|usage| &usage.hits);
        let relevant = usage.filter(|_| !replay.session.facts.has_trace).map(|usage| timeline.behind(&usage.images));
        let is_used = |id: &MapId| {
            let mapped = timeline.map(*id);
            mapped.record.is_code()
                && relevant.as_ref().is_none_or(|relevant| relevant.contains(&mapped.image))
                && hits.as_ref().is_none_or(|hits| hits.contains_key(id))
        };
        let used: Vec<_> = records.iter().copied().filter(is_used).collect();
        let agreed = match (&hits, reader) {
            (Some(hits), Reader::Here) => agreed(replay, hits),
            _ => FxHashSet::default(),
        };
        // One from another machine changes only to gain a binary, so that it can still be fixed where it was made.
        let is_visitor = reader == Reader::Here && !replay.may_be_local();
        let mut actions = BTreeMap::new();
        for id in used {
            let (record, verdicts) = (&timeline.map(id).record, replay.verdicts(id));
            let is_ready = matches!(record.file, FileId::Build(id) if id.is_derived())
                || (record.is_from_jitdump() && reader == Reader::Here);
            let action = match verdicts.placements().next() {
                Some(_) if is_ready && visibility(replay, id) == PerfVisibility::Sees => Action::Keep,
                Some(placed) if agreed.contains(&Arc::as_ptr(&placed.binary)) => Action::Keep,
                Some(_) if is_visitor && visibility(replay, id) == PerfVisibility::Sees => Action::Keep,
                Some(_) => Action::HandOver,
                // A map may be written later, or be on the other machine.
                None if unaided::reads_map(record)
                    && (reader == Reader::Elsewhere || (usage.is_none() && !is_visitor)) =>
                {
                    Action::Hide
                }
                None if visibility(replay, id) != PerfVisibility::Misled => Action::Keep,
                None if is_visitor => {
                    log::warn(MAY_MISLEAD);
                    Action::Keep
                }
                None => Action::Hide,
            };
            if action == Action::Keep {
                verdicts.placements().for_each(|placed| _ = self.naming.claim_base(&record.name, &placed.binary));
            }
            actions.insert(id, action);
        }
        let mut workers = FxHashMap::<_, Vec<_>>::default();
        for worker in timeline.image_ids().filter(|image| usage.is_none_or(|usage| usage.images.contains(image))) {
            timeline
                .image(worker)
                .leader
                .into_iter()
                .for_each(|leader| workers.entry(leader).or_default().push(worker));
        }
        Choice { records, actions, workers, by_map: FxHashSet::default() }
    }

    pub fn edits(&mut self, replay: &Replay<'_>, choice: &Choice, entries: Entries<'_>) -> Plan {
        let timeline = replay.timeline();
        let handed: FxHashSet<_> = choice.with(Action::HandOver).map(|id| file_key(&timeline.map(id).record)).collect();
        let (used, others): (Vec<MapId>, Vec<_>) =
            choice.records.iter().partition(|id| choice.actions.contains_key(id));
        let bystanders = others.iter().copied().filter(|&id| !handed.contains(&file_key(&timeline.map(id).record)));
        for record in choice.with(Action::Keep).chain(bystanders).map(|id| &timeline.map(id).record) {
            self.naming.reserve(&record.name, record.file);
        }
        let mut plan = Plan::new();
        for id in used.into_iter().chain(others) {
            let mapped = timeline.map(id);
            // Under systrap the samples carry the pids of workers, which never map anything themselves.
            let workers = choice.workers.get(&mapped.image).into_iter().flatten().map(|&worker| timeline.image(worker));
            let workers = workers
                .filter(|worker| mapped.time > worker.since && worker.exited.is_none_or(|end| mapped.time < end));
            let mut records = Vec::new();
            for record in
                [mapped.record.clone()].into_iter().chain(workers.map(|worker| mapped.record.for_process(worker.pid)))
            {
                match choice.actions.get(&id) {
                    Some(Action::HandOver) if choice.by_map.contains(&record.pid) => {
                        records.extend(replay.verdicts(id).0.iter().map(|verdict| as_anonymous(&record, verdict)))
                    }
                    Some(Action::HandOver) => {
                        let verdicts = replay.verdicts(id);
                        records.extend(
                            verdicts
                                .0
                                .iter()
                                .map(|verdict| self.hand_over(replay, mapped.image, &record, verdict, entries)),
                        )
                    }
                    Some(Action::Keep) if !self.naming.is_taken(&record.name, record.file) => records.push(record),
                    Some(_) => records.push(hidden(record)),
                    None => records.push(self.like_its_code(mapped.image, record)),
                }
            }
            let (mut old, mut new) = (Vec::new(), Vec::new());
            mapped.record.write(&mut old);
            if records.iter().all(|record| record.write(&mut new)) && (new != old || mapped.origin.size == 0) {
                records_at(&mut plan, mapped.origin).extend(new);
                self.changed += 1;
            }
        }
        plan
    }

    /// The record for one verdict, under the build ID of its cache entry.
    fn hand_over(
        &mut self,
        replay: &Replay<'_>,
        image: ImageId,
        record: &Mmap,
        verdict: &Verdict,
        entries: Entries<'_>,
    ) -> Mmap {
        let is_file = record.backing() == Backing::File;
        let is_risky = is_file || (unaided::reads_map(record) && replay.perf_may_misread_map(image));
        let Some((placed, entry)) = verdict.outcome.as_ref().ok().and_then(|placed| Some((placed, entries(placed)?)))
        else {
            return if is_risky { hidden(record.part(verdict.span)) } else { record.part(verdict.span) };
        };
        let is_it = |host: &crate::elf::Elf| placed.elf().is_some_and(|elf| same_program(host, elf));
        let is_shadowed = replay.evidence.on_host(&placed.name).is_some_and(|host| !host.elf.as_ref().is_ok_and(is_it));
        let name = self.naming.name(placed, entry, is_shadowed);
        if is_file && verdict.span == record.span && placed.offset == record.offset && record.file != FileId::Unknown {
            for image in [Some(image), None] {
                self.renamed.insert((image, file_key(record)), (name.clone(), entry));
            }
        }
        record.of_file(verdict.span, placed.offset, name, entry)
    }

    /// Gives a file's other records, such as those of its data, the name and ID of its code.
    /// Without that, perf 6.x unwinds only the first frame.
    fn like_its_code(&self, image: ImageId, record: Mmap) -> Mmap {
        match [Some(image), None].into_iter().find_map(|image| self.renamed.get(&(image, file_key(&record)))) {
            Some((name, entry)) => record.of_file(record.span, record.offset, name.clone(), *entry),
            None => record,
        }
    }
}

/// The binaries that perf sees, reads as we do at every address that it will look up, and cannot confuse with another.
fn agreed(replay: &Replay<'_>, hits: &BTreeMap<MapId, Vec<(ProcessAddr, u64)>>) -> FxHashSet<*const Binary> {
    let verdicts: Vec<_> = hits.keys().map(|&id| replay.verdicts(id)).collect();
    let mut addrs = FxHashMap::<*const Binary, Option<Vec<_>>>::default();
    for ((&id, hits), verdicts) in hits.iter().zip(&verdicts) {
        for placed in verdicts.placements() {
            let addrs = addrs.entry(Arc::as_ptr(&placed.binary)).or_insert(Some(Vec::new()));
            addrs.take_if(|_| visibility(replay, id) != PerfVisibility::Sees);
            let linked = hits
                .iter()
                .filter_map(|(addr, _)| verdicts.at(*addr).ok())
                .map(|(placed, distance)| placed.addr(distance));
            addrs.iter_mut().for_each(|addrs| addrs.extend(linked.clone()));
        }
    }
    let (all, mut namesakes) =
        (verdicts.iter().flat_map(|verdicts| verdicts.placements()), FxHashMap::<_, Vec<_>>::default());
    all.clone().for_each(|placed| namesakes.entry(placed.name.base()).or_default().push(placed));
    for group in namesakes.into_values().map(|group| distinct(group.into_iter())) {
        if group.iter().any(|other| !other.binary.is_copy_of(&group[0].binary)) {
            group.iter().for_each(|placed| _ = addrs.remove(&Arc::as_ptr(&placed.binary)));
        }
    }
    let binaries =
        distinct(all).into_iter().map(|placed| &placed.binary).filter(|binary| matches!(***binary, Binary::File(_)));
    let agrees = |binary: &&Arc<Binary>| matches!(addrs.get(&Arc::as_ptr(binary)), Some(Some(addrs)) if unaided::agrees(binary, addrs));
    binaries.filter(agrees).map(Arc::as_ptr).collect()
}

/// The record under a name that no file has, and without a build ID that would lead perf to one.
fn hidden(record: Mmap) -> Mmap {
    let marked = || Name::new([&record.name.without_suffix(UNVERIFIED), UNVERIFIED.as_bytes()].concat());
    record.renamed(if unaided::reads_map(&record) { Name::new(HIDDEN_MEMORY) } else { marked() })
}

/// A part of the record, for perf to look up in the map. It keeps its identity, so that we can
/// still check perf's names against our own.
fn as_anonymous(record: &Mmap, verdict: &Verdict) -> Mmap {
    let mut part = record.part(verdict.span);
    if verdict.outcome.is_ok() {
        part.name = Name::new("//anon");
    }
    part
}
