//! Gives stock perf the names: what it would do unaided, the plan to change that, and carrying it out.

pub(crate) mod jit_file;
mod kernel;
pub(crate) mod launch;
pub(crate) mod map;
mod map_route;
pub(crate) mod naming;
mod overlay;
pub(crate) mod plan;
pub(crate) mod publish;
pub(crate) mod stream;
mod summary;
pub(crate) mod unaided;
pub(crate) mod vmlinux;
pub(crate) mod write;

use crate::env::Env;
use crate::error::Result;
use crate::id::BuildId;
use crate::perfdata::record::FileId;
use crate::reason::Taken;
use crate::recording::timeline::{ImageId, Timeline};
use crate::recording::{Counter, Outline, Recording, Usage};
use crate::replay::Replay;
use crate::store::perf_cache::PerfCache;
use overlay::Overlays;
use plan::{Action, Choice, Plan, Planner, Reader};
use publish::Publisher;
use rustc_hash::FxHashSet;
use std::path::Path;
use summary::Counts;
pub(crate) use summary::Summary;

/// How perf gets the names.
#[derive(Clone, Copy)]
pub(crate) enum Route<'a> {
    Cache,
    MapFile,
    /// Through this cache, on another machine.
    Pack(&'a PerfCache),
}

pub(crate) struct Prepared {
    pub edits: Plan,
    /// The cache entries that the edited recording needs.
    pub entries: FxHashSet<BuildId>,
    /// The address spaces that have samples.
    pub images: FxHashSet<ImageId>,
    pub summary: Summary,
}

/// The steps that the user has taken for this recording.
pub(crate) fn taken(env: &Env, replay: &Replay<'_>) -> Taken {
    Taken { watching: replay.was_watched(), ..env.locator.taken() }
}

/// Fills perf's cache, or writes the maps, and returns the edits that refer to them.
pub(crate) fn prepare(env: &Env, recording: &Recording, replay: &Replay<'_>, route: Route<'_>) -> Result<Prepared> {
    let (cache, reader) =
        if let Route::Pack(cache) = route { (cache, Reader::Elsewhere) } else { (&env.cache, Reader::Here) };
    let (usage, mut overlays) = survey(recording, replay, reader)?;
    let (mut planner, mut publisher) = (Planner::default(), Publisher::new(env, cache));
    let mut choice = planner.choose(replay, Some(&usage), reader);
    if matches!(route, Route::MapFile) {
        choice.by_map = map_route::write(env, replay, &choice, &usage)?;
    }
    let mut edits = carry_out(replay, &mut planner, &choice, &mut overlays, &mut publisher)?;
    if usage.kernel > 0 && !matches!(route, Route::MapFile) {
        planner.changed += kernel::edit((env, recording, replay), &usage, reader, &mut publisher, &mut edits)?;
    }
    let in_kernel = replay.timeline().image(Timeline::KERNEL).maps.iter().copied();
    let earlier =
        choice.with(Action::Keep).chain(in_kernel).filter_map(|id| match replay.timeline().map(id).record.file {
            FileId::Build(id) if id.is_derived() => Some(id),
            _ => None,
        });
    let mut counts = Counts::default();
    counts.add(replay, &usage, &publisher, taken(env, replay));
    let summary = counts.summary(replay.session.samples, planner.changed);
    Ok(Prepared { edits, entries: publisher.entries().chain(earlier).collect(), images: usage.images, summary })
}

/// Finds out what the samples need, and reads them once more if it has to.
fn survey(recording: &Recording, replay: &Replay<'_>, reader: Reader) -> Result<(Usage, Overlays)> {
    let (session, mut cursor, mut overlays) = (&replay.session, replay.cursor(), Overlays::default());
    let (mut counter, outline) = (Counter::of_spots(session, &mut cursor), Outline::of(session));
    if counter.can_count_callers(session)
        && (reader == Reader::Elsewhere || callers_are_cheaper(recording, replay.timeline(), &outline))
    {
        counter.count_callers();
    }
    let has_overlays = outline.images.iter().any(|&image| replay.may_have_jit(image) || replay.is_stub(image));
    if has_overlays || counter.needs_samples() {
        recording.for_each_sample(session, "placing", |sample, origin| {
            counter.add(sample, &mut cursor);
            if has_overlays {
                overlays.add(replay, sample, origin, &mut cursor);
            }
        })?;
    }
    Ok((counter.finish(), overlays))
}

/// Whether reading the call chains costs less than handing over each binary that may be in one.
fn callers_are_cheaper(recording: &Recording, timeline: &Timeline, outline: &Outline) -> bool {
    let sampled: FxHashSet<_> = outline.mappings.keys().map(|&id| &timeline.map(id).record.name).collect();
    let maps = timeline.behind(&outline.images).into_iter().flat_map(|image| &timeline.image(image).maps);
    let records = maps.map(|&id| &timeline.map(id).record);
    let others: FxHashSet<_> = records
        .filter(|record| !sampled.contains(&record.name))
        .map(|record| (&record.name, record.span.len()))
        .collect();
    // A byte of code costs about as much as ten of a recording.
    let code =
        others.iter().filter(|(name, _)| name.starts_with(b"/") && !name.starts_with(b"//")).map(|(_, len)| *len);
    code.fold(0, u64::saturating_add) > recording.parts.iter().map(|(_, part)| part.file.len() / 10).sum()
}

fn carry_out(
    replay: &Replay<'_>,
    planner: &mut Planner,
    choice: &Choice,
    overlays: &mut Overlays,
    publisher: &mut Publisher<'_>,
) -> Result<Plan> {
    let timeline = replay.timeline();
    let by_cache = |id: &crate::recording::timeline::MapId| {
        let image = timeline.map(*id).image;
        let mut images = [&image].into_iter().chain(choice.workers.get(&image).into_iter().flatten());
        images.any(|&image| !choice.by_map.contains(&timeline.image(image).pid))
    };
    let verdicts: Vec<_> = choice.with(Action::HandOver).filter(by_cache).map(|id| replay.verdicts(id)).collect();
    publisher.unwinds = replay.session.facts.events.copy_stacks();
    publisher.publish(verdicts.iter().flat_map(|verdicts| verdicts.placements()))?;
    let mut plan = planner.edits(replay, choice, &|placed| publisher.entry(placed));
    planner.changed += overlays.finish(replay, publisher, &mut planner.naming, &mut plan)?;
    Ok(plan)
}

/// Fixes a finished recording where it is. `check` may object before anything is written.
pub(crate) fn in_place(
    env: &Env,
    path: &Path,
    route: Route<'_>,
    check: impl FnOnce(&Replay<'_>) -> Result<()>,
) -> Result<Summary> {
    write::check_closed(env, path)?;
    let (recording, session) = Recording::open(path)?;
    let replay = crate::evidence::replay(env, session);
    let Prepared { edits, summary, .. } = prepare(env, &recording, &replay, route)?;
    check(&replay)?;
    write::in_place(&recording, &edits, path).map(|()| summary)
}
