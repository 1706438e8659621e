//! `inject --mode map`: make the code look anonymous, so that perf reads the map file.

use super::super::capture::MapContent;
use crate::addr::{Address, ProcessAddr, SpanMap};
use crate::error::Result;
use crate::id::Pid;
use crate::log;
use crate::perfdata::record::Mmap;
use crate::process::timeline::{ImageId, MapId};
use crate::resolve::replay::{Replay, Resolution};
use crate::resolve::{Placed, Resolver};
use crate::store::perf_map::{self, Access};
use crate::text::Name;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;

#[derive(Default)]
pub(crate) struct MapRoute {
    maps: Vec<(Pid, MapContent)>,
}

impl MapRoute {
    /// Works out each process's map, and returns the pids for which one map can tell the truth.
    pub(super) fn prepare(
        &mut self,
        replay: &Replay<'_>,
        code: &[MapId],
        fixed: &FxHashSet<MapId>,
        workers: &FxHashMap<ImageId, Vec<ImageId>>,
    ) -> FxHashSet<Pid> {
        let timeline = replay.timeline();
        let mut by_pid = BTreeMap::<Pid, (ImageId, Vec<MapId>)>::new();
        for &id in code {
            let mapped = timeline.map(id);
            for &image in [mapped.image]
                .iter()
                .chain(workers.get(&mapped.image).into_iter().flatten().filter(|_| mapped.time != 0))
            {
                by_pid.entry(timeline.image(image).pid).or_insert((image, Vec::new())).1.push(id);
            }
        }
        for (pid, (image, ids)) in by_pid.into_iter().filter(|(_, (_, ids))| ids.iter().any(|id| fixed.contains(id))) {
            match content(replay, &ids, fixed) {
                _ if replay.has_jit_map(image) => {
                    log::warn(format!("pid {pid} takes the build-ID route, since another program writes its map"))
                }
                Some(content) => self.maps.push((pid, content)),
                None => log::warn(format!(
                    "pid {pid} takes the build-ID route, since it had different code at one address over time"
                )),
            }
        }
        self.maps.iter().map(|(pid, _)| *pid).collect()
    }

    /// The record with its known pieces renamed. They keep their identity, so that we can still
    /// check perf's names against our own.
    pub(super) fn anonymous(record: &Mmap, resolution: &Resolution) -> Vec<Mmap> {
        let rename = |piece: &crate::resolve::replay::Piece| {
            let mut part = record.part(piece.span);
            if piece.outcome.is_ok() {
                part.name = Name::new("//anon");
            }
            part
        };
        resolution.pieces.iter().map(rename).collect()
    }

    pub(super) fn write(&self, resolver: &Resolver) -> Result<()> {
        self.maps.iter().try_for_each(|(pid, content)| {
            content.publish(resolver, &perf_map::path(*pid), None, Access::default()).map(drop)
        })
    }
}

/// `None` if perf would look up two different things at one address.
fn content(replay: &Replay<'_>, ids: &[MapId], fixed: &FxHashSet<MapId>) -> Option<MapContent> {
    let (mut spans, mut placements) =
        (SpanMap::<ProcessAddr, usize>::default(), Vec::<(ProcessAddr, Option<Placed>)>::new());
    // Those that perf reads the map for come last, so that they win.
    let (by_map, by_file): (Vec<&MapId>, Vec<_>) =
        ids.iter().partition(|id| fixed.contains(id) || replay.timeline().map(**id).record.is_anonymous());
    let mut first_by_map = usize::MAX;
    for (id, uses_map) in by_file.into_iter().map(|id| (id, false)).chain(by_map.into_iter().map(|id| (id, true))) {
        first_by_map = if uses_map { first_by_map.min(placements.len()) } else { first_by_map };
        for piece in &replay.resolve(*id).pieces {
            let placed = piece.outcome.clone().ok();
            if placed.is_none() && !replay.timeline().map(*id).record.is_anonymous() {
                continue;
            }
            let at = |(start, placed): &(ProcessAddr, Option<Placed>), addr: ProcessAddr| {
                placed
                    .as_ref()
                    .map(|placed| (placed.identity(), placed.name.clone(), placed.offset.plus(addr.since(*start))))
            };
            let new = (piece.span.start, placed);
            let differs = |(span, old): &(crate::addr::Span<_>, usize)| {
                *old >= first_by_map && at(&placements[*old], span.start) != at(&new, span.start)
            };
            if spans.insert(piece.span, placements.len()).iter().any(differs) {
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
