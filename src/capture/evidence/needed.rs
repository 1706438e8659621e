//! Finds the binaries that a recording's stacks are in, which are the only ones worth a download.

use crate::base::error::Result;
use crate::capture::locate::NeededBinaries;
use crate::perfdata::recording::{Cursor, Recording, UsageCounter};
use crate::resolve::Resolver;

pub(super) fn binaries(recording: &Recording, resolver: &Resolver<'_>) -> Result<NeededBinaries> {
    let session = &resolver.session;
    // The resolver's own cursor would resolve mappings, and so search for debug files before they may be fetched.
    let mut cursor = Cursor::new(resolver.timeline());
    let mut counter = UsageCounter::of_sample_counts(session, &mut cursor).with_callers(session);
    if counter.needs_samples() {
        recording.for_each_sample(session, "listing binaries", |sample, _| {
            counter.add(session, sample, &mut cursor)
        })?;
    }
    let mut needed = NeededBinaries::default();
    for &id in counter.finish().hits.keys() {
        for (build_id, packaging) in resolver.possible_builds(id) {
            let known = needed.entry(build_id).or_default();
            if known.is_empty() {
                *known = packaging;
            }
        }
    }
    Ok(needed)
}
