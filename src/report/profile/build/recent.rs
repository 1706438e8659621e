//! A cache of the locations at recent addresses, since samples fall in the same functions again and again.
//! Without it, folding the stacks of the benchmark's recordings takes four to eight times as long.

use crate::base::addr::{ProcessAddr, Span};
use crate::base::lifetime::Lifetime;
use crate::perfdata::recording::timeline::AddressSpaceId;
use crate::report::profile::{FxIndexSet, LocationId};
use hashbrown::HashTable;
use rustc_hash::FxBuildHasher;
use std::hash::BuildHasher;
use std::ops::Range;

/// Each process has addresses of its own, so the cache could grow without end. It is emptied at this many entries.
const MAX_ENTRIES: usize = u16::MAX as usize;
/// An address is hashed by the aligned block of this many bytes that it is in.
const BLOCK: u64 = 64;

#[derive(Default)]
pub(super) struct RecentLocations {
    /// The entries of one address space never overlap.
    entries: HashTable<CachedRange>,
    validities: FxIndexSet<Validity>,
}

/// Addresses in one block that have the same location. The fields are narrow so that many fit in the processor's caches.
struct CachedRange {
    start: ProcessAddr,
    len: u16,
    /// An index into [`RecentLocations::validities`].
    validity: u16,
    location: LocationId,
}

/// Where and when an entry holds. Many entries share one.
#[derive(PartialEq, Eq, Hash)]
struct Validity {
    space: AddressSpaceId,
    during: Range<u64>,
}

impl CachedRange {
    #[inline(always)]
    fn contains(&self, addr: ProcessAddr) -> bool {
        addr.0.wrapping_sub(self.start.0) < self.len.into()
    }

    fn span(&self) -> Span<ProcessAddr> {
        Span::sized(self.start, self.len.into())
    }

    #[inline(always)]
    fn validity<'a>(&self, validities: &'a FxIndexSet<Validity>) -> &'a Validity {
        &validities[usize::from(self.validity)]
    }
}

impl Validity {
    #[inline(always)]
    fn holds(&self, space: AddressSpaceId, time: u64) -> bool {
        self.space == space && self.during.contains(&time)
    }
}

fn hash(space: AddressSpaceId, addr: ProcessAddr) -> u64 {
    // The address space goes above the bits that the number of a block in user space has.
    FxBuildHasher.hash_one((addr.0 / BLOCK) ^ (u64::from(space.0) << 44))
}

impl RecentLocations {
    #[inline(always)]
    pub fn get(&self, space: AddressSpaceId, addr: ProcessAddr, time: u64) -> Option<LocationId> {
        let entry = self.entries.find(hash(space, addr), |entry| {
            entry.contains(addr) && entry.validity(&self.validities).holds(space, time)
        })?;
        Some(entry.location)
    }

    /// Keeps the part of `code` that is in the block of `addr`, in place of what those addresses meant at another time.
    pub fn insert(&mut self, space: AddressSpaceId, addr: ProcessAddr, code: Lifetime<LocationId>) {
        let block = Span::sized(ProcessAddr(addr.0 / BLOCK * BLOCK), BLOCK);
        let Some(span) = code.span.intersect(block) else {
            return;
        };
        let Some(location) = code.owner else {
            return;
        };
        if self.entries.len() >= MAX_ENTRIES || self.validities.len() >= MAX_ENTRIES {
            *self = Self::default();
        }
        let block_hash = hash(space, addr);
        self.remove_overlapping(block_hash, space, span);
        let during = code.during;
        let entry = CachedRange {
            start: span.start,
            len: span.len() as u16,
            validity: self.validities.insert_full(Validity { space, during }).0 as u16,
            location,
        };
        self.entries.insert_unique(block_hash, entry, |entry| {
            hash(entry.validity(&self.validities).space, entry.start)
        });
    }

    fn remove_overlapping(
        &mut self,
        block_hash: u64,
        space: AddressSpaceId,
        span: Span<ProcessAddr>,
    ) {
        while let Ok(old) = self.entries.find_entry(block_hash, |entry| {
            entry.validity(&self.validities).space == space && entry.span().overlaps(span)
        }) {
            old.remove();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn insert(
        recent: &mut RecentLocations,
        space: u32,
        addrs: Range<u64>,
        during: Range<u64>,
        location: LocationId,
    ) {
        let span = Span {
            start: ProcessAddr(addrs.start),
            end: ProcessAddr(addrs.end),
        };
        recent.insert(
            AddressSpaceId(space),
            span.start,
            Lifetime {
                owner: Some(location),
                span,
                during,
            },
        );
    }

    #[test]
    fn an_address_is_known_only_in_its_space_and_time() {
        let mut recent = RecentLocations::default();
        insert(&mut recent, 1, 0x1000..0x1001, 10..20, 7);
        insert(&mut recent, 2, 0x1000..0x1001, 10..20, 8);
        let get = |(space, time)| recent.get(AddressSpaceId(space), ProcessAddr(0x1000), time);
        assert_eq!(
            [(1, 9), (1, 10), (1, 20), (2, 15), (3, 15)].map(get),
            [None, Some(7), None, Some(8), None]
        );
    }

    #[test]
    fn neighbours_keep_their_bounds_until_other_code_takes_their_place() {
        let mut recent = RecentLocations::default();
        insert(&mut recent, 1, 0x1004..0x1010, 10..20, 7);
        insert(&mut recent, 1, 0x1010..0x1020, 10..20, 8);
        let get = |addr| recent.get(AddressSpaceId(1), ProcessAddr(addr), 15);
        assert_eq!(
            [0x1003, 0x1004, 0x100f, 0x1010, 0x1020].map(get),
            [None, Some(7), Some(7), Some(8), None]
        );
        insert(&mut recent, 1, 0x1008..0x2000, 20..30, 9);
        assert_eq!(
            (
                recent.get(AddressSpaceId(1), ProcessAddr(0x1010), 25),
                recent.entries.len()
            ),
            (Some(9), 1)
        );
    }
}
