//! `inject --mode map`: make the code look anonymous, so that perf reads the map file.

use super::map::MapContent;
use super::plan::{Action, Choice};
use super::unaided::reads_map;
use crate::addr::{Address, ProcessAddr, SpanMap};
use crate::env::Env;
use crate::error::Result;
use crate::id::Pid;
use crate::log;
use crate::placement::Placement;
use crate::recording::Usage;
use crate::recording::timeline::{ImageId, MapId};
use crate::replay::Replay;
use crate::store::perf_map::{self, Access};
use rustc_hash::FxHashSet;
use std::collections::BTreeMap;

/// Writes the map of each process for which one map can tell the truth, and returns their pids.
pub(super) fn write(env: &Env, replay: &Replay<'_>, choice: &Choice, usage: &Usage) -> Result<FxHashSet<Pid>> {
    let (timeline, fixed) = (replay.timeline(), choice.with(Action::HandOver).collect::<FxHashSet<_>>());
    let relevant = timeline.behind(&usage.images);
    let mut by_pid = BTreeMap::<Pid, (ImageId, Vec<MapId>)>::new();
    for &id in
        timeline.image_ids().filter(|image| relevant.contains(image)).flat_map(|image| &timeline.image(image).maps)
    {
        let mapped = timeline.map(id);
        let workers = choice.workers.get(&mapped.image).into_iter().flatten().filter(|_| mapped.time != 0);
        for &image in [mapped.image].iter().chain(workers) {
            by_pid.entry(timeline.image(image).pid).or_insert((image, Vec::new())).1.push(id);
        }
    }
    let mut written = FxHashSet::default();
    for (pid, (image, ids)) in by_pid.into_iter().filter(|(_, (_, ids))| ids.iter().any(|id| fixed.contains(id))) {
        let is_foreign = env.proc.process(pid).is_ok_and(|owner| perf_map::is_foreign(&perf_map::path(pid), &owner));
        if is_foreign || replay.jit_code(image).is_some() {
            log::warn(format!("pid {pid} takes the build-ID route, since another program writes its map"));
        } else if let Some(content) = content(replay, &ids, &fixed) {
            content.publish(env, &perf_map::path(pid), None, Access::default())?;
            written.insert(pid);
        } else {
            log::warn(format!(
                "pid {pid} takes the build-ID route, since it had different code at one address over time"
            ));
        }
    }
    Ok(written)
}

/// `None` if perf would look up two different things at one address.
fn content(replay: &Replay<'_>, ids: &[MapId], fixed: &FxHashSet<MapId>) -> Option<MapContent> {
    let (mut spans, mut placements) =
        (SpanMap::<ProcessAddr, usize>::default(), Vec::<(ProcessAddr, Option<Placement>)>::new());
    // Those that perf reads the map for come last, so that they win.
    let (by_map, by_file): (Vec<&MapId>, Vec<_>) =
        ids.iter().partition(|id| fixed.contains(id) || reads_map(&replay.timeline().map(**id).record));
    let mut first_by_map = usize::MAX;
    for (id, uses_map) in by_file.into_iter().map(|id| (id, false)).chain(by_map.into_iter().map(|id| (id, true))) {
        first_by_map = if uses_map { first_by_map.min(placements.len()) } else { first_by_map };
        for verdict in &replay.verdicts(*id).0 {
            let placed = verdict.outcome.clone().ok();
            if placed.is_none() && !reads_map(&replay.timeline().map(*id).record) {
                continue;
            }
            let at = |(start, placed): &(ProcessAddr, Option<Placement>), addr: ProcessAddr| {
                placed
                    .as_ref()
                    .map(|placed| (placed.identity(), placed.name.clone(), placed.offset.plus(addr.since(*start))))
            };
            let new = (verdict.span.start, placed);
            let differs = |(span, old): &(crate::addr::Span<_>, usize)| {
                *old >= first_by_map && at(&placements[*old], span.start) != at(&new, span.start)
            };
            if spans.insert(verdict.span, placements.len()).iter().any(differs) {
                return None;
            }
            placements.push(new);
        }
    }
    let code = spans.iter().filter_map(|(span, index)| {
        Some((span, placements[index].1.as_ref()?.advanced(span.start.since(placements[index].0))))
    });
    Some(MapContent(code.collect()))
}
