//! Quick lookups in a timeline.

use super::spots::{Spot, Tally};
use super::timeline::{Hit, ImageId, LATEST, MapId, Timeline};
use crate::addr::{ProcessAddr, Span};
use crate::id::Pid;
use std::ops::Range;

/// Knows the JIT code within mappings.
pub(crate) trait JitIndex {
    fn covers(&self, image: ImageId, map: MapId) -> bool;
    /// The JIT's function at an address, or the part of `hit` around it that has none.
    fn refine(&self, image: ImageId, hit: Hit, addr: ProcessAddr, time: u64) -> Hit;
}

/// Looks up addresses, remembering the latest answers: samples come in runs from one process.
pub(crate) struct Cursor<'a> {
    timeline: &'a Timeline,
    jit: Option<&'a dyn JitIndex>,
    process: (Pid, Option<ImageId>, Range<u64>),
    /// Each says too whether it may hold JIT code.
    mappings: Vec<(ImageId, Hit, bool)>,
    functions: Vec<(ImageId, Hit)>,
}

const NONE: Hit = Hit { owner: None, span: Span { start: ProcessAddr(0), end: ProcessAddr(0) }, during: 0..0 };
const MAPPING_BITS: u32 = 10;
const FUNCTION_BITS: u32 = 14;

fn slot(image: ImageId, key: u64, bits: u32) -> usize {
    ((key ^ u64::from(image.0) << 44).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - bits)) as usize
}

impl<'a> Cursor<'a> {
    /// One that knows only the records.
    pub fn new(timeline: &'a Timeline) -> Self {
        let mappings = vec![(Timeline::KERNEL, NONE, false); 1 << MAPPING_BITS];
        Self { timeline, jit: None, process: (0, None, 0..0), mappings, functions: Vec::new() }
    }

    pub fn with_jit(timeline: &'a Timeline, jit: &'a dyn JitIndex) -> Self {
        Self { jit: Some(jit), ..Self::new(timeline) }
    }

    #[inline]
    pub fn image(&mut self, pid: Pid, time: u64) -> Option<ImageId> {
        if self.process.0 != pid || !self.process.2.contains(&time) {
            let (image, during) = self.timeline.image_at(pid, time.min(LATEST));
            self.process = (pid, image, during);
        }
        self.process.1
    }

    #[inline]
    pub fn hit(&mut self, image: ImageId, addr: ProcessAddr, time: u64) -> &Hit {
        self.find(image, addr, time).0
    }

    /// The same, and whether the mapping there may hold JIT code.
    #[inline]
    pub fn find(&mut self, image: ImageId, addr: ProcessAddr, time: u64) -> (&Hit, bool) {
        let (mapping, time) = (&mut self.mappings[slot(image, addr.0 >> 14, MAPPING_BITS)], time.min(LATEST));
        if mapping.0 != image || !mapping.1.holds(addr, time) {
            let hit = self.timeline.lookup(image, addr, time);
            let has_jit =
                image != Timeline::KERNEL && self.jit.zip(hit.owner).is_some_and(|(jit, map)| jit.covers(image, map));
            *mapping = (image, hit, has_jit);
        }
        let Some(jit) = self.jit.filter(|_| mapping.2) else { return (&mapping.1, false) };
        self.functions.resize(1 << FUNCTION_BITS, (Timeline::KERNEL, NONE));
        let function = &mut self.functions[slot(image, addr.0 >> 6, FUNCTION_BITS)];
        if function.0 != image || !function.1.holds(addr, time) {
            *function = (image, jit.refine(image, mapping.1.clone(), addr, time));
        }
        (&function.1, true)
    }

    #[inline]
    pub fn map(&mut self, image: ImageId, addr: ProcessAddr, time: u64) -> Option<MapId> {
        self.hit(image, addr, time).owner
    }

    /// Whether all the samples at a spot are in one address space and one mapping.
    pub fn is_steady(&mut self, spot: &Spot, tally: &Tally) -> bool {
        let image = self.image(spot.pid, tally.first);
        let holds = |during: &Range<u64>| during.contains(&tally.last);
        holds(&self.process.2)
            && Timeline::space(spot.mode, image)
                .is_none_or(|space| holds(&self.hit(space, spot.addr, tally.first).during))
    }
}
