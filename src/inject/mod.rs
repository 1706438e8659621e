//! Gives stock perf the names, by rewriting a recording and filling perf's build-ID cache.
//!
//! perf finds a binary by the build ID in its mapping's record, and looks in its cache for that ID first. So we put a
//! symbol file there under an ID of our own, and give the record that ID. [`prepare`] does this for a file, and
//! [`stream`] batch by batch for a pipe. Both take these steps:
//!
//! | Step | Where |
//! |---|---|
//! | Find out what perf would do alone | [`unaided`] for which files it reads, [`own_names`] for the names in them |
//! | Choose which records to keep, hand over or hide | [`plan::Planner`] |
//! | Put the binaries into perf's cache | [`publish::Publisher`] |
//! | Make the new records | [`plan`], and [`overlay`] for those that go before a sample; [`kernel`] for modules |
//! | Collect the names that the recording is to carry | [`collect`] |
//! | Write the result, and say what is still missing | [`write::Rewrite`], [`Summary`] |

mod collect;
mod corrections;
pub(crate) mod dso_names;
pub(crate) mod jit_file;
mod kernel;
mod known_entries;
pub(crate) mod launch;
mod map_route;
mod outsiders;
mod overlay;
mod own_names;
pub(crate) mod plan;
pub(crate) mod publish;
mod selection;
pub(crate) mod stream;
mod summary;
pub(crate) mod unaided;
pub(crate) mod vmlinux;
pub(crate) mod write;

use crate::base::error::{Context, Result};
use crate::base::id::BuildId;
use crate::base::reason::StepsTaken;
use crate::capture::env::Env;
use crate::capture::evidence::{Resolvers, load_symbols_during};
use crate::perfdata::CpuMode;
use crate::perfdata::features::encode_build_id;
use crate::perfdata::record::FileId;
use crate::perfdata::recording::findings::Findings;
use crate::perfdata::recording::timeline::{MapId, Timeline};
use crate::perfdata::recording::{
    Containers, Cursor, Recording, SampledMappings, Subjects, Usage, UsageCounter,
};
use crate::perfdata::sample::Sample;
use crate::resolve::Resolver;
use crate::store::perf_cache::PerfCache;
use crate::unwind::CheckedStacks;
use collect::Collector;
use corrections::Corrections;
use overlay::Overlays;
use plan::{Action, Choice, Plan, Planner, ReadWhere};
use publish::Publisher;
use rustc_hash::FxHashSet;
pub(crate) use selection::Selection;
use std::path::Path;
pub(crate) use summary::{Summary, Totals};
use write::{Kept, Rewrite};

/// How perf gets the names.
#[derive(Clone, Copy)]
pub(crate) enum Route<'a> {
    Cache,
    MapFile,
    /// Through this cache, on another machine.
    Pack(&'a PerfCache),
}

/// A rewrite that is ready to be written. perf's cache has all that it refers to.
pub(crate) struct Prepared {
    pub rewrite: Rewrite,
    /// The cache entries that the edited recording needs.
    pub entries: FxHashSet<BuildId>,
    /// The containers of the processes that have samples.
    pub containers: Containers,
    pub totals: Totals,
}

/// The steps that the user has taken for this recording.
pub(crate) fn taken(env: &Env, resolver: &Resolver<'_>) -> StepsTaken {
    StepsTaken {
        watching: resolver.was_watched(),
        ..env.locator.taken()
    }
}

/// Fills perf's cache, or writes the maps, and returns the rewrite that refers to them.
/// With `subjects`, the rewrite leaves out all other processes.
pub(crate) fn prepare(
    env: &Env,
    recording: &Recording,
    resolver: &Resolver<'_>,
    route: Route<'_>,
    subjects: Option<Subjects>,
) -> Result<Prepared> {
    let (cache, reader) = match route {
        Route::Pack(cache) => (cache, ReadWhere::Elsewhere),
        Route::Cache | Route::MapFile => (&env.cache, ReadWhere::Here),
    };
    resolver.warn_of_missing_guests();
    let is_by_map = matches!(route, Route::MapFile);
    let (usage, mut overlays) = survey(recording, resolver)?;

    let mut planner = Planner::default();
    let mut choice = planner.choose(resolver, Some(&usage), None, reader);
    if is_by_map {
        choice.by_map = map_route::write(env, resolver, &choice, &usage)?;
    }
    let corrections = planner.corrections(resolver, &usage);
    let mut publisher = Publisher::new(env, cache);
    publish(resolver, &choice, &corrections, &mut publisher)?;

    let mut plan = planner.plan(resolver, &choice, &corrections, &publisher);
    overlays.finish(resolver, &mut publisher, &mut planner, &mut plan)?;
    let jit = overlays
        .jit
        .finish(&mut publisher, &mut planner.dso_names, &mut plan)?;
    let mut modules = kernel::ModuleEntries::default();
    if usage.kernel > 0 && !is_by_map {
        let editor = kernel::Editor::new(env, resolver, reader, &mut publisher, &mut plan);
        modules = editor.edit(recording, &usage)?;
    }
    let changed = plan.changed;

    let mut collector = Collector::new(env);
    let mut findings = collector.collect(resolver, &usage, &publisher, &modules);
    findings.jit = jit;
    findings.wall_offset = resolver.wall_offset();
    findings.written = Some(resolver.session.written);
    let containers = findings.containers.clone();

    let session = &resolver.session;
    let kept = match subjects {
        Some(subjects) => outsiders::remove(recording, session, subjects, &usage, &mut plan)?,
        None => Kept::everything(recording),
    };
    let mut new_build_ids = Vec::new();
    if reader == ReadWhere::Here && kept.build_ids.is_some() {
        // hotspot finds a binary in perf's cache by its path, and by the build ID that the header gives for that.
        for (path, &entry) in &planner.new_paths {
            cache.add_path(entry, path).context(|| cache.failure())?;
            new_build_ids.extend(encode_build_id(CpuMode::User, entry, path));
        }
    }
    let rewrite = Rewrite::new(
        recording,
        plan,
        kept,
        &new_build_ids,
        findings,
        resolver.wall_span(),
    )?;

    let stacks = CheckedStacks::of(resolver, &usage, &mut collector.known);
    let mut totals = Totals::default();
    totals.add(resolver, &usage, stacks, &publisher, taken(env, resolver));
    totals.all_samples = session.samples;
    if !rewrite.is_done(recording) {
        totals.rewritten_mappings = changed;
    }
    let mut entries = entries_in_kept_records(resolver.timeline(), &choice);
    entries.extend(publisher.entries());
    Ok(Prepared {
        rewrite,
        entries,
        containers,
        totals,
    })
}

/// Finds out what the samples need, and reads them once more if it has to.
fn survey(recording: &Recording, resolver: &Resolver<'_>) -> Result<(Usage, Overlays)> {
    let session = &resolver.session;
    let mut cursor = resolver.cursor();
    let mut counter = UsageCounter::of_sample_counts(session, &mut cursor).with_callers(session);
    let mut overlays = Overlays::default();
    let sampled = SampledMappings::of(session);
    let has_overlays = Overlays::may_be_needed(resolver, &sampled.spaces);
    if !has_overlays && !counter.needs_samples() {
        return Ok((counter.finish(), overlays));
    }

    // In a file, the corrections follow their mapping's own record.
    let no_corrections = Corrections::new();
    let add = |sample: &Sample<'_>, origin| {
        let mut lookup = None;
        if has_overlays {
            lookup = overlays.add_without_callers(
                resolver,
                sample,
                origin,
                &mut cursor,
                &no_corrections,
            );
        }
        counter.add_and_share(session, sample, &mut cursor, |cursor, word| match &lookup {
            Some(lookup) => overlays.add_caller(lookup, cursor, word),
            None => u64::MAX,
        });
    };
    load_symbols_during(resolver, &sampled, || {
        recording.for_each_sample(session, "placing", add)
    })?;
    Ok((counter.finish(), overlays))
}

/// Puts the binaries that are handed over or corrected into perf's cache.
fn publish(
    resolver: &Resolver<'_>,
    choice: &Choice,
    corrections: &Corrections,
    publisher: &mut Publisher<'_>,
) -> Result<()> {
    let timeline = resolver.timeline();
    let has_map = |space: &_| choice.by_map.contains(&timeline.space(*space).pid);
    let mut resolutions = Vec::new();
    for id in choice.with(Action::HandOver) {
        let space = timeline.map(id).space;
        if !has_map(&space) || !choice.workers_of(space).iter().all(has_map) {
            resolutions.push(resolver.resolutions(id));
        }
    }
    for &id in corrections.keys() {
        resolutions.push(resolver.resolutions(id));
    }
    publisher.unwinds = resolver.session.facts.events.copy_stacks();
    publisher.publish(resolutions.iter().flat_map(|mapping| mapping.binaries()))
}

/// The entries of ours that the recording referred to before this rewrite, and still does.
fn entries_in_kept_records(timeline: &Timeline, choice: &Choice) -> FxHashSet<BuildId> {
    let mut kept: Vec<MapId> = choice.with(Action::Keep).collect();
    kept.extend(&timeline.space(Timeline::KERNEL).maps);
    let mut entries = FxHashSet::default();
    for id in kept {
        if let FileId::Build(entry) = timeline.map(id).record.file
            && entry.is_derived()
        {
            entries.insert(entry);
        }
    }
    entries
}

/// Fixes a finished recording where it is. `check` may object before anything is written.
/// With a `selection`, it leaves out all other processes, and then gives the file its final name.
pub(crate) fn in_place(
    resolvers: &mut Resolvers<'_>,
    path: &Path,
    route: Route<'_>,
    selection: Option<&Selection>,
    check: impl FnOnce(&Resolver<'_>) -> Result<()>,
) -> Result<Summary> {
    let env = resolvers.env;
    write::check_closed(env, path)?;
    let (recording, session) = Recording::open(path)?;
    let resolver = resolvers.next(&recording, session)?;
    let subjects = selection.map(Selection::subjects);
    let prepared = match prepare(env, &recording, &resolver, route, subjects) {
        Ok(prepared) => prepared,
        Err(error) => {
            // The other tenants must go even if no name can be added.
            if let Some(selection) = selection {
                only_remove_outsiders(path, selection)?;
            }
            return Err(error);
        }
    };
    check(&resolver)?;
    write::in_place(&recording, &prepared.rewrite, path)?;
    resolvers.finish(resolver);
    let mut destination = path.to_owned();
    if let Some(selection) = selection {
        selection.publish(path)?;
        destination = selection.destination_of(path);
    }
    // The command that has led here may be one that records, and running that again would not mend this file.
    Ok(prepared.totals.summary(env.advisor_to_inject(&destination)))
}

/// Takes all other processes out of a recording, adds no names, and gives the file its final name.
pub(crate) fn only_remove_outsiders(path: &Path, selection: &Selection) -> Result<()> {
    let (recording, session) = Recording::open(path)?;
    let usage = Usage::of(&recording, &session, &mut Cursor::new(&session.timeline))?;
    let mut plan = Plan::default();
    let kept = outsiders::remove(
        &recording,
        &session,
        selection.subjects(),
        &usage,
        &mut plan,
    )?;
    let rewrite = Rewrite::new(&recording, plan, kept, &[], Findings::default(), None)?;
    write::in_place(&recording, &rewrite, path)?;
    selection.publish(path)
}
