//! The frame states at recent addresses. Checking a chain asks for one at every frame of every sample.

use crate::base::addr::ProcessAddr;
use crate::perfdata::recording::frame_layout::FrameState;
use crate::perfdata::recording::timeline::AddressSpaceId;
use rustc_hash::FxHashMap;
use std::ops::Range;

/// Each process has addresses of its own, so the cache is emptied at this many entries.
const MOST_STATES: usize = 1 << 17;

#[derive(Default)]
pub(super) struct RecentStates {
    spaces: FxHashMap<AddressSpaceId, SpaceStates>,
    /// How many states have been added since it was emptied.
    added: usize,
}

/// The entries share one time, so that they are small enough for the processor's caches.
struct SpaceStates {
    /// When all the addresses had the code that they were looked up in.
    during: Range<u64>,
    states: FxHashMap<ProcessAddr, FrameState>,
}

impl Default for SpaceStates {
    fn default() -> Self {
        Self {
            during: 0..u64::MAX,
            states: FxHashMap::default(),
        }
    }
}

/// The states that hold in one address space at one time.
pub(super) struct StatesAtSample<'a> {
    space: &'a mut SpaceStates,
    added: &'a mut usize,
}

impl RecentStates {
    #[inline]
    pub fn at(&mut self, space: AddressSpaceId, time: u64) -> StatesAtSample<'_> {
        if self.added >= MOST_STATES {
            *self = Self::default();
        }
        let space = self.spaces.entry(space).or_default();
        if !space.during.contains(&time) {
            *space = SpaceStates::default();
        }
        StatesAtSample {
            space,
            added: &mut self.added,
        }
    }
}

impl StatesAtSample<'_> {
    #[inline]
    pub fn get(&self, addr: ProcessAddr) -> Option<FrameState> {
        self.space.states.get(&addr).copied()
    }

    pub fn insert(&mut self, addr: ProcessAddr, state: FrameState, during: Range<u64>) {
        let shared = &mut self.space.during;
        *shared = shared.start.max(during.start)..shared.end.min(during.end);
        self.space.states.insert(addr, state);
        *self.added += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_state_is_known_only_in_its_space_and_time() {
        let addr = ProcessAddr(0x1000);
        for (space, time, is_known) in
            [(1, 10, true), (2, 10, false), (1, 9, false), (1, 20, false)]
        {
            let mut recent = RecentStates::default();
            let mut states = recent.at(AddressSpaceId(1), 15);
            states.insert(addr, FrameState::Made, 10..20);
            let found = recent.at(AddressSpaceId(space), time).get(addr);
            assert_eq!(found.is_some(), is_known, "{space} {time}");
        }
    }
}
