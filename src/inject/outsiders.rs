//! Leaves out of a recording all that is about processes that were not asked for. That is never undone.

use super::plan::Plan;
use super::write::Kept;
use crate::base::error::Result;
use crate::base::text::Name;
use crate::perfdata::bpf_programs::BpfSections;
use crate::perfdata::cleaning::Cleaning;
use crate::perfdata::features::{
    BPF_PROGRAMS, BPF_TYPES, BUILD_IDS, TRACING_DATA, retain_build_ids,
};
use crate::perfdata::recording::timeline::Timeline;
use crate::perfdata::recording::{Recording, Session, Subjects, Topic, Usage};
use crate::perfdata::rewrite::NewFeature;
use crate::perfdata::tracing_data::without_comms;
use rustc_hash::FxHashSet;

/// Adds the removal of the outsiders' records to `plan`, and says what stays of the header and the samples.
pub(super) fn remove(
    recording: &Recording,
    session: &Session,
    mut subjects: Subjects,
    usage: &Usage,
    plan: &mut Plan,
) -> Result<Kept> {
    let timeline = &session.timeline;
    let events = &session.facts.events;
    subjects.update(session, usage);
    // A cgroup is listed before the first sample that is in it, so a record may turn out to be wanted later.
    let mut unwanted_so_far = Vec::new();
    recording.for_each_record(|record, origin| {
        subjects.add_record(record, session);
        let topic = Topic::of(record, session);
        if !subjects.include(topic, timeline) {
            unwanted_so_far.push((topic, origin));
        }
    })?;
    for (topic, origin) in unwanted_so_far {
        if !subjects.include(topic, timeline) {
            plan.remove(origin);
        }
    }

    let paths = mapped_paths(timeline, &subjects);
    let mut kept = Kept::default();
    if let Some(table) = recording.feature(BUILD_IDS) {
        kept.build_ids = retain_build_ids(&table, |path| paths.contains(path));
    }
    if let Some(tracing_data) = recording.feature(TRACING_DATA)
        && let Some(cleared) = without_comms(&tracing_data)
    {
        kept.features.push((TRACING_DATA, cleared));
    }
    if !session.facts.has_trace {
        kept.features
            .extend(sampled_bpf_programs(recording, timeline, &subjects));
    }
    let own_tasks = subjects.own_tasks;
    if events.copy_stacks() || own_tasks.is_some() {
        kept.cleaning = Some(Cleaning {
            events: events.clone(),
            own_tasks,
        });
    }
    Ok(kept)
}

/// The header's sections for BPF programs with only those that have samples, as far as that changes them.
fn sampled_bpf_programs(
    recording: &Recording,
    timeline: &Timeline,
    subjects: &Subjects,
) -> Vec<NewFeature> {
    let all = BpfSections {
        programs: recording.feature(BPF_PROGRAMS).unwrap_or_default(),
        types: recording.feature(BPF_TYPES).unwrap_or_default(),
    };
    let sampled = all.retain(|function| subjects.include(Topic::KernelCode(function), timeline));
    let mut changed = Vec::new();
    if sampled.programs != all.programs {
        changed.push((BPF_PROGRAMS, sampled.programs));
    }
    if sampled.types != all.types {
        changed.push((BPF_TYPES, sampled.types));
    }
    changed
}

/// The files that the subjects have mapped.
fn mapped_paths<'a>(timeline: &'a Timeline, subjects: &Subjects) -> FxHashSet<&'a Name> {
    let mut paths = FxHashSet::default();
    for mapped in timeline.mappings() {
        if subjects.include(Topic::Program(mapped.record.pid, mapped.time), timeline) {
            paths.insert(&mapped.record.name);
        }
    }
    paths
}
