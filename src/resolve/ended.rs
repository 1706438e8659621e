//! Lets go of the binaries and logs of the processes that have ended, so that a stream can run for any time.

use super::Resolver;
use crate::base::id::Pid;
use crate::perfdata::recording::timeline::AddressSpaceId;
use crate::perfdata::recording::timeline::LATEST;
use crate::symbols::Binary;
use rustc_hash::FxHashSet;
use std::collections::BTreeSet;
use std::sync::Arc;

/// The address spaces that may still get samples.
#[derive(Default)]
pub(super) struct Unreleased {
    spaces: BTreeSet<AddressSpaceId>,
    /// The last of the timeline's that has been put among them.
    latest: AddressSpaceId,
}

impl Resolver<'_> {
    /// Releases the address spaces that ended before `time`. No sample from before that may be still to come.
    pub fn release_ended(&mut self, time: u64) {
        let timeline = &self.session.timeline;
        let Unreleased { spaces, latest } = &mut self.unreleased;
        for id in timeline.space_ids_after(*latest) {
            spaces.insert(id);
            *latest = id;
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

    /// Takes the processes that ended before `time` off the timeline, and returns their pids.
    pub fn forget_ended(&mut self, time: u64) -> FxHashSet<Pid> {
        let pids = self.session.timeline.forget_ended(time);
        let timeline = &self.session.timeline;
        // A thread that outlived the main one has had some of them resolved again.
        self.resolutions
            .get_mut()
            .retain(|&id, _| timeline.has_map(id));
        self.unreleased.spaces.retain(|&id| timeline.has_space(id));
        self.jits.retain(|id| timeline.has_space(id));
        for &pid in &pids {
            self.evidence.release(pid);
        }
        pids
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
