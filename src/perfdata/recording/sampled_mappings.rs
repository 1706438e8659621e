//! Roughly where the samples are, for deciding how to go about a recording.

use super::cursor::Cursor;
use super::session::Session;
use super::timeline::{AddressSpaceId, MapId};
use crate::base::addr::ProcessAddr;
use crate::perfdata::CpuMode;
use rustc_hash::{FxHashMap, FxHashSet};

#[derive(Default)]
pub(crate) struct SampledMappings {
    /// Every address space that has samples, and perhaps more.
    pub spaces: FxHashSet<AddressSpaceId>,
    /// Most of the user-space mappings that have samples, each with one such address.
    pub mappings: FxHashMap<MapId, ProcessAddr>,
    pub has_kernel: bool,
}

impl SampledMappings {
    pub fn of(session: &Session) -> Self {
        let timeline = &session.timeline;
        let mut cursor = Cursor::new(timeline);
        let mut sampled = Self::default();
        for (key, count) in session.sample_counts.roughly() {
            let space = cursor.space(key.pid, count.first);
            if space == cursor.space(key.pid, count.last) {
                sampled.spaces.extend(space);
            } else {
                let spaces = timeline.spaces_during(key.pid, count.first, count.last);
                sampled.spaces.extend(spaces);
            }
            sampled.has_kernel |= key.mode == CpuMode::Kernel;
            if key.mode == CpuMode::User
                && let Some(space) = space
                && let Some(map) = cursor.map(space, key.addr, count.first)
            {
                sampled.mappings.insert(map, key.addr);
            }
        }
        sampled
    }
}
