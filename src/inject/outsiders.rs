//! Leaves out of a recording all that is about processes that were not asked for. That is never undone.

use super::plan::Plan;
use super::write::Kept;
use crate::base::error::Result;
use crate::base::text::Name;
use crate::perfdata::features::retain_build_ids;
use crate::perfdata::kind;
use crate::perfdata::recording::timeline::{AddressSpaceId, Timeline};
use crate::perfdata::recording::{Recording, Session, Subjects, Topic};
use crate::perfdata::sample::Sample;
use rustc_hash::FxHashSet;

/// Adds the removal of the outsiders' records to `plan`, and says what stays of the header and the samples.
pub(super) fn remove(
    recording: &Recording,
    session: &Session,
    mut subjects: Subjects,
    sampled: &FxHashSet<AddressSpaceId>,
    plan: &mut Plan,
) -> Result<Kept> {
    let timeline = &session.timeline;
    let events = &session.facts.events;
    subjects.update(session, sampled);
    // A cgroup is listed before the first sample that is in it, so a record may turn out to be wanted later.
    let mut unwanted_so_far = Vec::new();
    recording.for_each_record(|record, origin| {
        if record.kind() != kind::SAMPLE {
            let topic = Topic::of(record, session);
            if !subjects.include(topic, timeline) {
                unwanted_so_far.push((topic, origin));
            }
        } else if subjects.needs_samples()
            && let Some(sample) = Sample::parse(record, events)
        {
            subjects.add_sample(&sample);
        }
    })?;
    for (topic, origin) in unwanted_so_far {
        if !subjects.include(topic, timeline) {
            plan.remove(origin);
        }
    }

    let paths = mapped_paths(timeline, &subjects);
    let mut kept = Kept::default();
    if let Some(table) = recording.build_ids() {
        kept.build_ids = retain_build_ids(&table, |path| paths.contains(path));
    }
    if events.copy_stacks() {
        kept.clear_samples = Some(events.clone());
    }
    Ok(kept)
}

/// The files that the subjects have mapped.
fn mapped_paths<'a>(timeline: &'a Timeline, subjects: &Subjects) -> FxHashSet<&'a Name> {
    let mut paths = FxHashSet::default();
    for mapped in &timeline.maps {
        if subjects.include(Topic::Program(mapped.record.pid, mapped.time), timeline) {
            paths.insert(&mapped.record.name);
        }
    }
    paths
}
