//! The first step of a plan: what becomes of each mapping that perf may look an address up in.

use super::Planner;
use crate::base::id::{BuildId, Pid};
use crate::base::mapping::Backing;
use crate::inject::corrections::{self, Corrections};
use crate::inject::own_names::OwnNames;
use crate::inject::unaided::{PerfVisibility, visibility};
use crate::perfdata::map_lookup::reads_map;
use crate::perfdata::record::{FileId, Mmap};
use crate::perfdata::recording::timeline::{AddressSpaceId, MapId, Timeline};
use crate::perfdata::recording::{Subjects, Topic, Usage};
use crate::resolve::Resolver;
use crate::symbols::Binary;
use crate::symbols::mapped_binary::MappedBinary;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::sync::Arc;

/// Where the result will be read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ReadWhere {
    Here,
    /// On a machine that has none of the files.
    Elsewhere,
}

/// What becomes of a mapping's record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Keep,
    /// Give it its file's own build ID, so that perf refuses any other file that has the path by then.
    Identify(BuildId),
    /// Point it at an entry of ours in perf's cache.
    HandOver,
    /// Rename it, so that perf does not take another file for it.
    Hide,
}

/// The records that came since the last choice, and what becomes of them.
pub(crate) struct Choice {
    pub(super) records: Vec<MapId>,
    /// A record that no sample can lead to has no action.
    pub actions: BTreeMap<MapId, Action>,
    /// The systrap workers of each leader.
    workers: FxHashMap<AddressSpaceId, Vec<AddressSpaceId>>,
    /// The processes that get their names through their map file.
    pub by_map: FxHashSet<Pid>,
}

impl Choice {
    pub fn with(&self, wanted: Action) -> impl Iterator<Item = MapId> {
        self.actions
            .iter()
            .filter(move |(_, action)| **action == wanted)
            .map(|(id, _)| *id)
    }

    /// Under systrap the samples carry the pids of workers, which share a leader's memory and map nothing themselves.
    pub fn workers_of(&self, leader: AddressSpaceId) -> &[AddressSpaceId] {
        self.workers.get(&leader).map_or(&[], Vec::as_slice)
    }
}

/// Those of `records` that perf may look an address up in.
fn used_mappings(resolver: &Resolver<'_>, records: &[MapId], usage: Option<&Usage>) -> Vec<MapId> {
    let timeline = resolver.timeline();
    let mut used = records.to_vec();
    used.retain(|&id| timeline.map(id).record.is_code());
    let Some(usage) = usage else {
        return used;
    };
    // A hardware trace may lead to any process.
    if !resolver.session.facts.has_trace {
        let sampled = timeline.behind(&usage.spaces);
        used.retain(|&id| sampled.contains(&timeline.map(id).space));
    }
    if usage.is_complete {
        used.retain(|id| usage.hits.contains_key(id));
    }
    used
}

fn workers_by_leader(
    timeline: &Timeline,
    usage: Option<&Usage>,
) -> FxHashMap<AddressSpaceId, Vec<AddressSpaceId>> {
    let mut workers = FxHashMap::<_, Vec<_>>::default();
    for worker in timeline.space_ids() {
        if let Some(leader) = timeline.space(worker).leader
            && usage.is_none_or(|usage| usage.spaces.contains(&worker))
        {
            workers.entry(leader).or_default().push(worker);
        }
    }
    workers
}

/// How and where the recording is read.
#[derive(Clone, Copy)]
struct Delivery {
    reader: ReadWhere,
    is_stream: bool,
}

/// What becomes of a mapping for which we have no binary. perf must not find the wrong one by itself.
fn action_for_unknown(resolver: &Resolver<'_>, id: MapId, destination: Delivery) -> Action {
    // A stream's process may write a map later, and the other machine may have one for that pid.
    let may_meet_another_map = || {
        reads_map(&resolver.timeline().map(id).record)
            && (destination.reader == ReadWhere::Elsewhere
                || (destination.is_stream && resolver.may_be_local()))
    };
    if resolver.misled_before(id)
        || may_meet_another_map()
        || visibility(resolver, id) == PerfVisibility::Misled
    {
        Action::Hide
    } else {
        Action::Keep
    }
}

/// What becomes of a mapping whose binary perf can see now.
///
/// A stream's record goes out while the file can still be replaced, and a stream has no header with build IDs. perf
/// would then name the earlier samples after the new file.
fn action_if_visible(record: &Mmap, build_id: Option<BuildId>, is_stream: bool) -> Action {
    let has_build_id = matches!(record.file, FileId::Build(_));
    if !is_stream || has_build_id || record.backing() != Backing::File {
        return Action::Keep;
    }
    match build_id {
        Some(id) => Action::Identify(id),
        None => Action::HandOver,
    }
}

impl Planner {
    /// The mappings that have not had their turn. An outsider's waits until its process is among the `subjects`, so
    /// that nothing of another tenant gets into perf's cache.
    fn take_unplanned(&mut self, timeline: &Timeline, subjects: Option<&Subjects>) -> Vec<MapId> {
        let mut records = std::mem::take(&mut self.of_outsiders);
        for (id, mapped) in timeline.mappings_since(self.next_unplanned) {
            if mapped.space != Timeline::KERNEL {
                records.push(id);
            }
        }
        self.next_unplanned = timeline.next_map_id();
        if let Some(subjects) = subjects {
            let is_outsider_s = |id: &mut MapId| {
                let mapped = timeline.map(*id);
                !subjects.include(Topic::Program(mapped.record.pid, mapped.time), timeline)
            };
            self.of_outsiders = records.extract_if(.., is_outsider_s).collect();
        }
        records
    }

    /// Chooses for the mappings that came since the last call. A stream has no `usage`, since its samples are still
    /// to come, but it may have `subjects`.
    pub fn choose(
        &mut self,
        resolver: &Resolver<'_>,
        usage: Option<&Usage>,
        subjects: Option<&Subjects>,
        reader: ReadWhere,
    ) -> Choice {
        let timeline = resolver.timeline();
        let records = self.take_unplanned(timeline, subjects);
        let destination = Delivery {
            reader,
            is_stream: usage.is_none(),
        };
        let mut actions = BTreeMap::new();
        for id in used_mappings(resolver, &records, usage) {
            let resolutions = resolver.resolutions(id);
            let action = match resolutions.binaries().next() {
                Some(code) => self.action_for_known(resolver, id, code, destination),
                None => action_for_unknown(resolver, id, destination),
            };
            if action == Action::Keep {
                for code in resolutions.binaries() {
                    self.dso_names
                        .claim_base(&timeline.map(id).record.name, code);
                }
            }
            actions.insert(id, action);
        }
        Choice {
            records,
            actions,
            workers: workers_by_leader(timeline, usage),
            by_map: FxHashSet::default(),
        }
    }

    fn action_for_known(
        &mut self,
        resolver: &Resolver<'_>,
        id: MapId,
        code: &MappedBinary,
        destination: Delivery,
    ) -> Action {
        let record = &resolver.timeline().map(id).record;
        let is_read_here = destination.reader == ReadWhere::Here;
        // An earlier run of ours, or `perf inject --jit`, has made a file for this record.
        let is_prepared = matches!(record.file, FileId::Build(entry) if entry.is_derived())
            || (record.is_from_jitdump() && is_read_here);
        if is_prepared
            && visibility(resolver, id) == PerfVisibility::Sees
            && !code.binary.is_outdated_entry()
        {
            return Action::Keep;
        }
        let build_id = code.elf().and_then(|elf| elf.build_id);
        let action = action_if_visible(record, build_id, destination.is_stream);
        if action == Action::HandOver || !is_read_here || !self.leaves_to_perf(resolver, id, code) {
            return Action::HandOver;
        }
        self.kept.insert(id);
        action
    }

    /// Whether perf sees a mapping's binary, has names of its own for it, and cannot confuse it with another.
    /// If so, this takes the last part of the binary's path, so that no later binary gets that too.
    fn leaves_to_perf(&mut self, resolver: &Resolver<'_>, id: MapId, code: &MappedBinary) -> bool {
        let record = &resolver.timeline().map(id).record;
        matches!(*code.binary, Binary::File(_))
            && code.is_proven()
            && visibility(resolver, id) == PerfVisibility::Sees
            && !self.own_names(&code.binary).is_empty(&code.binary)
            // Earlier in a stream, an entry of ours may have been given this path.
            && !self.dso_names.is_taken(&record.name, record.file)
            && self.dso_names.claim_base(&record.name, code)
    }

    fn own_names(&mut self, binary: &Arc<Binary>) -> &OwnNames {
        let (_, names) = self
            .own_names
            .entry(Arc::as_ptr(binary))
            .or_insert_with(|| (binary.clone(), OwnNames::of(binary)));
        names
    }

    /// Stops correcting single functions in these mappings, which are no longer left to perf.
    pub(in crate::inject) fn take_back(&mut self, mappings: &[MapId]) {
        for id in mappings {
            self.kept.remove(id);
        }
    }

    /// Lets go of each binary that is not `in_use`.
    pub(in crate::inject) fn release(&mut self, in_use: &FxHashSet<*const Binary>) {
        self.own_names.retain(|binary, _| in_use.contains(binary));
        self.dso_names.release(in_use);
    }

    /// Drops what was decided for the processes that are no longer on the timeline.
    pub(in crate::inject) fn forget_ended(&mut self, timeline: &Timeline) {
        self.kept.retain(|&id| timeline.has_map(id));
        self.of_outsiders.retain(|&id| timeline.has_map(id));
        self.renamed
            .retain(|(space, _), _| space.is_none_or(|id| timeline.has_space(id)));
    }

    /// The corrections that the addresses in `usage` need.
    pub(in crate::inject) fn corrections(
        &mut self,
        resolver: &Resolver<'_>,
        usage: &Usage,
    ) -> Corrections {
        let mut corrections = Corrections::new();
        for (&id, hits) in &usage.hits {
            if !self.kept.contains(&id) {
                continue;
            }
            let resolutions = resolver.resolutions(id);
            let Some(whole) = resolutions.0.first() else {
                continue;
            };
            let Ok(code) = &whole.outcome else {
                continue;
            };
            let addrs = hits.iter().map(|(addr, _)| *addr);
            let spans = corrections::needed(self.own_names(&code.binary), code, whole.span, addrs);
            if !spans.is_empty() {
                corrections.insert(id, spans);
            }
        }
        corrections
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::addr::{FileOffset, ProcessAddr, Span};
    use crate::base::text::Name;
    use crate::perfdata::CpuMode;

    #[test]
    fn a_visible_binary_in_a_stream_needs_a_build_id_in_its_record() {
        let id = BuildId::new(&[7; 20]).unwrap();
        let span = Span::sized(ProcessAddr(0x1000), 0x1000);
        let path = Name::new("/bin/app");
        let bare = Mmap::new(1, CpuMode::User, span, FileOffset(0), path.clone(), &[]);
        let identified = bare.of_file(span, FileOffset(0), path, id);
        for (record, build_id, is_stream, expected) in [
            (&bare, None, false, Action::Keep),
            (&identified, Some(id), true, Action::Keep),
            (&bare, Some(id), true, Action::Identify(id)),
            (&bare, None, true, Action::HandOver),
        ] {
            assert_eq!(action_if_visible(record, build_id, is_stream), expected);
        }
    }
}
