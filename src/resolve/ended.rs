//! Lets go of the binaries and logs of the processes that have ended, so that a stream can run for any time.

use super::Resolver;
use crate::perfdata::recording::timeline::AddressSpaceId;
use crate::perfdata::recording::timeline::LATEST;
use crate::symbols::Binary;

use std::collections::BTreeSet;
use std::sync::Arc;

/// The address spaces that may still get samples.
#[derive(Default)]
pub(super) struct Unreleased {
    spaces: BTreeSet<AddressSpaceId>,
    /// How many of the timeline's have been put among them.
    taken_in: usize,
}

impl Resolver<'_> {
    /// Releases the address spaces that ended before `time`. No sample from before that may be still to come.
    pub fn release_ended(&mut self, time: u64) {
        let timeline = &self.session.timeline;
        let Unreleased { spaces, taken_in } = &mut self.unreleased;
        for id in timeline.space_ids().skip(*taken_in) {
            spaces.insert(id);
            *taken_in += 1;
        }

        // A child has its parent's code, so the later ones go first.
        let latest_first: Vec<AddressSpaceId> = spaces.iter().rev().copied().collect();
        for id in latest_first {
            let space = timeline.space(id);
            if timeline.end_of(id) >= time
                || space.children.iter().any(|child| spaces.contains(child))
            {
                continue;
            }
            spaces.remove(&id);
            for map in &space.maps {
                self.resolutions.get_mut().remove(map);
            }
            self.jits.release(id, space.since);
            // A process keeps its logs across an exec. One from before the recording may have children that are not shown.
            let (latest, _) = timeline.space_at(space.pid, LATEST);
            if latest == Some(id) && space.since != 0 {
                self.evidence.release(space.pid);
            }
        }
    }

    /// The binary of each mapping that has been resolved and not released.
    pub fn binaries_in_use(&self) -> Vec<Arc<Binary>> {
        let mut binaries = Vec::new();
        for resolutions in self.resolutions.borrow().values() {
            binaries.extend(resolutions.binaries().map(|code| code.binary.clone()));
        }
        binaries
    }
}
