//! `inject --mode map`: make the code look anonymous, so that perf reads the map file.

use super::plan::{Action, Choice};
use crate::base::addr::{Address, ProcessAddr, SpanMap};
use crate::base::error::Result;
use crate::base::id::Pid;
use crate::base::log;
use crate::capture::env::Env;
use crate::capture::map::{MapContent, MapState};
use crate::perfdata::map_lookup::reads_map;
use crate::perfdata::recording::Usage;
use crate::perfdata::recording::timeline::{AddressSpaceId, MapId, Timeline};
use crate::resolve::{Resolution, Resolver};
use crate::store::perf_map::{self, Access};
use crate::symbols::mapped_binary::MappedBinary;
use rustc_hash::FxHashSet;
use std::collections::BTreeMap;

/// All that one pid had mapped during the recording, which its one map must cover.
#[derive(Default)]
struct PidMappings {
    spaces: FxHashSet<AddressSpaceId>,
    mappings: Vec<MapId>,
}

enum MapAttempt {
    Written,
    /// The reason completes "pid N gets its names through perf's cache, since".
    Impossible(&'static str),
}

/// Writes the map of each process for which one map can tell the truth, and returns their pids.
pub(super) fn write(
    env: &Env,
    resolver: &Resolver<'_>,
    choice: &Choice,
    usage: &Usage,
) -> Result<FxHashSet<Pid>> {
    let handed_over: FxHashSet<MapId> = choice.with(Action::HandOver).collect();
    let mut written = FxHashSet::default();
    for (pid, process) in mappings_by_pid(resolver.timeline(), choice, usage) {
        if !process.mappings.iter().any(|id| handed_over.contains(id)) {
            continue;
        }
        match write_map(env, resolver, pid, &process, &handed_over)? {
            MapAttempt::Written => _ = written.insert(pid),
            MapAttempt::Impossible(reason) => {
                log::warn(format!(
                    "pid {pid} gets its names through perf's cache, since {reason}"
                ));
            }
        }
    }
    Ok(written)
}

fn mappings_by_pid(
    timeline: &Timeline,
    choice: &Choice,
    usage: &Usage,
) -> BTreeMap<Pid, PidMappings> {
    let mut by_pid = BTreeMap::new();
    let mut add = |space: AddressSpaceId, id: MapId| {
        let pid = timeline.space(space).pid;
        let process: &mut PidMappings = by_pid.entry(pid).or_default();
        process.spaces.insert(space);
        process.mappings.push(id);
    };
    let sampled = timeline.behind(&usage.spaces);
    for space in timeline.space_ids() {
        if !sampled.contains(&space) {
            continue;
        }
        for &id in &timeline.space(space).maps {
            add(space, id);
            // A worker has records of its own for what was mapped before the recording.
            if timeline.map(id).time != 0 {
                for &worker in choice.workers_of(space) {
                    add(worker, id);
                }
            }
        }
    }
    by_pid
}

fn write_map(
    env: &Env,
    resolver: &Resolver<'_>,
    pid: Pid,
    process: &PidMappings,
    handed_over: &FxHashSet<MapId>,
) -> Result<MapAttempt> {
    let live = env.proc.process(pid).ok();
    let live = live.as_ref();
    let has_jit_names = |&space: &AddressSpaceId| resolver.has_jit_names(space);
    if live.is_some_and(perf_map::is_foreign) || process.spaces.iter().any(has_jit_names) {
        return Ok(MapAttempt::Impossible("another program writes its map"));
    }
    if live.is_some_and(perf_map::is_ours_for_earlier_owner) {
        let reason = "a recording of its earlier owner may need the map";
        return Ok(MapAttempt::Impossible(reason));
    }
    let Some(content) = content(resolver, &process.mappings, handed_over) else {
        let reason = "it had different code at one address over time";
        return Ok(MapAttempt::Impossible(reason));
    };
    Ok(match content.publish(env, pid, live, Access::default())? {
        MapState::Written | MapState::Unchanged => MapAttempt::Written,
        MapState::LeftAlone | MapState::Withheld => {
            MapAttempt::Impossible("our map would be in its way")
        }
    })
}

/// Some code that is to be in the map.
struct MapLayer {
    resolution: Resolution,
    /// Whether perf will look it up in the map, and not in a file.
    is_read_from_map: bool,
}

impl MapLayer {
    /// The code from `addr` on.
    fn code_at(&self, addr: ProcessAddr) -> Option<MappedBinary> {
        let code = self.resolution.outcome.as_ref().ok()?;
        Some(code.advanced(addr.since(self.resolution.span.start)))
    }

    fn agrees_at(&self, other: &Self, addr: ProcessAddr) -> bool {
        match (self.code_at(addr), other.code_at(addr)) {
            (Some(own), Some(other)) => {
                own.identity() == other.identity()
                    && own.name == other.name
                    && own.offset == other.offset
            }
            (None, None) => true,
            _ => false,
        }
    }
}

/// The code in these mappings. What perf reads the map for comes last, so that it lies on top.
fn layers(resolver: &Resolver<'_>, ids: &[MapId], handed_over: &FxHashSet<MapId>) -> Vec<MapLayer> {
    let mut layers = Vec::new();
    for &id in ids {
        let is_anonymous = reads_map(&resolver.timeline().map(id).record);
        for resolution in &resolver.resolutions(id).0 {
            if resolution.outcome.is_ok() || is_anonymous {
                layers.push(MapLayer {
                    resolution: resolution.clone(),
                    is_read_from_map: is_anonymous || handed_over.contains(&id),
                });
            }
        }
    }
    layers.sort_by_key(|layer| layer.is_read_from_map);
    layers
}

/// The map for these mappings, or `None` if perf would look up two different things at one address.
fn content(
    resolver: &Resolver<'_>,
    ids: &[MapId],
    handed_over: &FxHashSet<MapId>,
) -> Option<MapContent> {
    let layers = layers(resolver, ids, handed_over);
    let mut top = SpanMap::<ProcessAddr, usize>::default();
    for (index, layer) in layers.iter().enumerate() {
        for (span, below) in top.insert(layer.resolution.span, index) {
            let below = &layers[below];
            if below.is_read_from_map && !below.agrees_at(layer, span.start) {
                return None;
            }
        }
    }
    let mut code = Vec::new();
    for (span, index) in top.iter() {
        if let Some(binary) = layers[index].code_at(span.start) {
            code.push((span, binary));
        }
    }
    Some(MapContent(code))
}
