//! Turns the address in each frame into locations. This runs for every frame of every sample, so it has three steps:
//!
//! 1. [`RecentLocations`] answers for most addresses, without finding their mapping.
//! 2. Otherwise the mapping is found, and `named` answers if that part of it was named before.
//! 3. Otherwise [`LocationTable`] names it.

use super::naming::LocationTable;
use super::recent::RecentLocations;
use crate::base::addr::{ProcessAddr, Span};
use crate::base::lifetime::Lifetime;
use crate::perfdata::CpuMode;
use crate::perfdata::recording::Cursor;
use crate::perfdata::recording::timeline::{AddressSpaceId, MapId, Timeline};
use crate::report::profile::{Location, LocationId};
use rustc_hash::FxHashMap;
use std::ops::Range;

pub(super) struct AddressNamer<'a> {
    table: LocationTable<'a>,
    recent: RecentLocations,
    /// The locations of each address that has been named, as a range of `named_locations`.
    named: FxHashMap<AddressKey, Range<u32>>,
    named_locations: Vec<LocationId>,
}

/// The addresses that have the same key have the same locations.
#[derive(PartialEq, Eq, Hash)]
struct AddressKey {
    map: MapId,
    addr: ProcessAddr,
}

impl AddressKey {
    /// The key of an address that is in no mapping. Each mode has an ID for that which no real mapping has.
    fn unmapped(mode: CpuMode, addr: ProcessAddr) -> Self {
        let map = MapId(u32::MAX - mode as u32);
        match mode {
            CpuMode::Kernel => Self { map, addr },
            // A broken frame pointer can lead anywhere, and all such addresses are equally unknown.
            CpuMode::User | CpuMode::Other => Self {
                map,
                addr: ProcessAddr(0),
            },
        }
    }
}

impl<'a> AddressNamer<'a> {
    pub fn new(table: LocationTable<'a>) -> Self {
        Self {
            table,
            recent: RecentLocations::default(),
            named: FxHashMap::default(),
            named_locations: Vec::new(),
        }
    }

    pub fn into_locations(self) -> Vec<Location> {
        self.table.into_locations()
    }

    /// Appends to `stack` the locations at an address of the process whose address space is `process`.
    #[inline(always)]
    pub fn append(
        &mut self,
        cursor: &mut Cursor<'_>,
        mode: CpuMode,
        process: Option<AddressSpaceId>,
        addr: ProcessAddr,
        time: u64,
        stack: &mut Vec<LocationId>,
    ) {
        if let Some(space) = Timeline::space_for_mode(mode, process)
            && let Some(location) = self.recent.get(space, addr, time)
        {
            stack.push(location);
        } else {
            self.append_by_mapping(cursor, mode, process, addr, time, stack);
        }
    }

    #[inline(never)]
    fn append_by_mapping(
        &mut self,
        cursor: &mut Cursor<'_>,
        mode: CpuMode,
        process: Option<AddressSpaceId>,
        addr: ProcessAddr,
        time: u64,
        stack: &mut Vec<LocationId>,
    ) {
        let Some(space) = Timeline::space_for_mode(mode, process) else {
            stack.extend(self.unmapped_locations(mode, addr));
            return;
        };
        let hit = cursor.hit(space, addr, time);
        let Some(map) = hit.owner else {
            stack.extend(self.unmapped_locations(mode, addr));
            return;
        };
        let alike = self.addresses_like(mode, map, addr);
        let key = AddressKey {
            map,
            addr: alike.start,
        };
        let locations = self.locations(key, mode, Some(map), addr);
        stack.extend(locations);
        if let &[location] = locations {
            let mut code = Lifetime {
                owner: Some(location),
                span: alike,
                during: 0..u64::MAX,
            };
            code.narrow(hit);
            self.recent.insert(space, addr, code);
        }
    }

    /// The addresses around `addr` that are known to have the same locations. It pays to remember whole functions,
    /// since those are few enough for the processor's caches, and sampled addresses are not. With single addresses,
    /// folding the benchmark's large recording takes 1.3 times as long.
    fn addresses_like(&self, mode: CpuMode, map: MapId, addr: ProcessAddr) -> Span<ProcessAddr> {
        if mode == CpuMode::User
            && let Some(function) = self.table.function_around(map, addr)
        {
            return function;
        }
        Span::sized(addr, 1)
    }

    fn unmapped_locations(&mut self, mode: CpuMode, addr: ProcessAddr) -> &[LocationId] {
        self.locations(AddressKey::unmapped(mode, addr), mode, None, addr)
    }

    #[inline]
    fn locations(
        &mut self,
        key: AddressKey,
        mode: CpuMode,
        map: Option<MapId>,
        addr: ProcessAddr,
    ) -> &[LocationId] {
        let range = self.named.entry(key).or_insert_with(|| {
            let start = self.named_locations.len() as u32;
            self.named_locations
                .extend(self.table.name(mode, map, addr));
            start..self.named_locations.len() as u32
        });
        &self.named_locations[range.start as usize..range.end as usize]
    }
}
