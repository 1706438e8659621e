//! Looks up the addresses of many samples in a timeline.
//!
//! Samples come in runs from one process, and return to the same code again and again. Every answer of the timeline
//! says for which addresses and times it holds, so the latest ones are kept in direct-mapped caches. Without them,
//! `inject` and `report` of the benchmark's Node recording take about 1.15 times as long.

use super::sample_counts::{SampleCount, SampleKey};
use super::timeline::{AddressSpaceId, Hit, LATEST, MapId, Timeline};
use crate::base::addr::{ProcessAddr, Span};
use crate::base::id::Pid;
use std::ops::Range;

/// Knows the JIT code within mappings.
pub(crate) trait JitIndex {
    /// Whether a mapping may hold JIT code.
    fn covers(&self, space: AddressSpaceId, map: MapId) -> bool;
    /// The JIT's function at an address, or the part of `hit` around it that has none.
    fn refine(&self, space: AddressSpaceId, hit: Hit, addr: ProcessAddr, time: u64) -> Hit;
}

/// The cache of mappings has 1,024 slots, each for 16 KiB of addresses.
const MAPPING_CACHE: CacheShape = CacheShape {
    slot_bits: 10,
    granule_bits: 14,
};
/// The cache of JIT functions has 16,384 slots, each for 64 bytes.
const FUNCTION_CACHE: CacheShape = CacheShape {
    slot_bits: 14,
    granule_bits: 6,
};

#[derive(Clone, Copy)]
struct CacheShape {
    slot_bits: u32,
    granule_bits: u32,
}

impl CacheShape {
    #[inline]
    fn slots(self) -> usize {
        1 << self.slot_bits
    }

    /// This is Fibonacci hashing: the top bits of the product depend on every bit of the key.
    #[inline]
    fn slot(self, space: AddressSpaceId, addr: ProcessAddr) -> usize {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        let key = (addr.0 >> self.granule_bits) ^ (u64::from(space.0) << 44);
        (key.wrapping_mul(GOLDEN_RATIO) >> (u64::BITS - self.slot_bits)) as usize
    }
}

#[derive(Clone)]
struct CachedHit {
    space: AddressSpaceId,
    hit: Hit,
    /// Whether the mapping may hold JIT code.
    has_jit: bool,
}

impl CachedHit {
    /// It holds for no address, so it answers nothing.
    const EMPTY: Self = Self {
        space: Timeline::KERNEL,
        hit: Hit {
            owner: None,
            span: Span {
                start: ProcessAddr(0),
                end: ProcessAddr(0),
            },
            during: 0..0,
        },
        has_jit: false,
    };

    #[inline]
    fn answers(&self, space: AddressSpaceId, addr: ProcessAddr, time: u64) -> bool {
        self.space == space && self.hit.holds(addr, time)
    }
}

/// The address space that a process had for some time.
#[derive(Default)]
struct CachedSpace {
    pid: Pid,
    space: Option<AddressSpaceId>,
    during: Range<u64>,
}

pub(crate) struct Cursor<'a> {
    timeline: &'a Timeline,
    jit: Option<&'a dyn JitIndex>,
    process: CachedSpace,
    mappings: Vec<CachedHit>,
    /// This is empty until a JIT's code is looked up.
    functions: Vec<CachedHit>,
}

impl<'a> Cursor<'a> {
    /// A cursor that knows only the mappings, and no JIT's functions.
    pub fn new(timeline: &'a Timeline) -> Self {
        Self {
            timeline,
            jit: None,
            process: CachedSpace::default(),
            mappings: vec![CachedHit::EMPTY; MAPPING_CACHE.slots()],
            functions: Vec::new(),
        }
    }

    pub fn with_jit(timeline: &'a Timeline, jit: &'a dyn JitIndex) -> Self {
        Self {
            jit: Some(jit),
            ..Self::new(timeline)
        }
    }

    /// The address space of a process at a time.
    #[inline]
    pub fn space(&mut self, pid: Pid, time: u64) -> Option<AddressSpaceId> {
        if self.process.pid != pid || !self.process.during.contains(&time) {
            let (space, during) = self.timeline.space_at(pid, time.min(LATEST));
            self.process = CachedSpace { pid, space, during };
        }
        self.process.space
    }

    /// The mapping or the JIT's function at an address at a time.
    #[inline]
    pub fn hit(&mut self, space: AddressSpaceId, addr: ProcessAddr, time: u64) -> &Hit {
        let (hit, _) = self.find(space, addr, time);
        hit
    }

    /// The same, and whether the mapping there may hold JIT code.
    #[inline]
    pub fn find(&mut self, space: AddressSpaceId, addr: ProcessAddr, time: u64) -> (&Hit, bool) {
        let time = time.min(LATEST);
        let mapping = &mut self.mappings[MAPPING_CACHE.slot(space, addr)];
        if !mapping.answers(space, addr, time) {
            let hit = self.timeline.lookup(space, addr, time);
            let has_jit = match (self.jit, hit.owner) {
                (Some(jit), Some(map)) => space != Timeline::KERNEL && jit.covers(space, map),
                _ => false,
            };
            *mapping = CachedHit {
                space,
                hit,
                has_jit,
            };
        }
        let jit = match self.jit {
            Some(jit) if mapping.has_jit => jit,
            _ => return (&mapping.hit, false),
        };

        if self.functions.is_empty() {
            self.functions = vec![CachedHit::EMPTY; FUNCTION_CACHE.slots()];
        }
        let function = &mut self.functions[FUNCTION_CACHE.slot(space, addr)];
        if !function.answers(space, addr, time) {
            *function = CachedHit {
                space,
                hit: jit.refine(space, mapping.hit.clone(), addr, time),
                has_jit: true,
            };
        }
        (&function.hit, true)
    }

    #[inline]
    pub fn map(&mut self, space: AddressSpaceId, addr: ProcessAddr, time: u64) -> Option<MapId> {
        self.hit(space, addr, time).owner
    }

    /// Whether all the samples with one key are in one address space and one mapping, so that one stands for all.
    pub fn is_steady(&mut self, key: &SampleKey, count: &SampleCount) -> bool {
        let own = self.space(key.pid, count.first);
        if !self.process.during.contains(&count.last) {
            return false;
        }
        let Some(space) = Timeline::space_for_mode(key.mode, own) else {
            return true;
        };
        let hit = self.hit(space, key.addr, count.first);
        hit.during.contains(&count.last)
    }
}
