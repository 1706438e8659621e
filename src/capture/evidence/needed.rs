//! Finds the binaries that a recording's stacks are in, which are the only ones worth a download.

use crate::base::error::Result;
use crate::capture::locate::NeededBinaries;
use crate::perfdata::recording::Usage;
use crate::perfdata::recording::{Cursor, Recording};
use crate::resolve::Resolver;

pub(super) fn binaries(recording: &Recording, resolver: &Resolver<'_>) -> Result<NeededBinaries> {
    let session = &resolver.session;
    // The resolver's own cursor would resolve mappings, and so search for debug files before they may be fetched.
    let mut cursor = Cursor::new(resolver.timeline());
    let usage = Usage::of(recording, session, &mut cursor)?;
    let mut needed = NeededBinaries::default();
    for &id in usage.hits.keys() {
        for (build_id, packaging) in resolver.possible_builds(id) {
            let known = needed.entry(build_id).or_default();
            if known.is_empty() {
                *known = packaging;
            }
        }
    }
    Ok(needed)
}
