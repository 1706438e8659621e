//! The same functions come again and again, so their locations are remembered.

use super::{FxIndexSet, LocationId};
use crate::addr::{ProcessAddr, Span};
use crate::lifetime::Lifetime;
use crate::recording::timeline::ImageId;
use hashbrown::HashTable;
use rustc_hash::FxBuildHasher;
use std::hash::BuildHasher;
use std::ops::Range;

/// Each process has addresses of its own, so beyond this many entries they are forgotten.
const MOST: usize = u16::MAX as usize;
/// Addresses are filed by the aligned block of this many bytes that they are in.
const BLOCK: u64 = 64;

/// Addresses in one block that have one location. It is small, for the sake of the processor's caches.
struct Entry {
    start: ProcessAddr,
    len: u16,
    /// An index into [`Recent::scopes`].
    scope: u16,
    location: LocationId,
}

#[derive(Default)]
pub(super) struct Recent {
    /// Those of one address space never overlap.
    entries: HashTable<Entry>,
    /// Where and when an entry holds.
    scopes: FxIndexSet<(ImageId, Range<u64>)>,
}

fn hash(space: ImageId, addr: ProcessAddr) -> u64 {
    FxBuildHasher.hash_one((addr.0 / BLOCK) ^ u64::from(space.0) << 44)
}

impl Recent {
    #[inline(always)]
    pub fn get(&self, space: ImageId, addr: ProcessAddr, time: u64) -> Option<LocationId> {
        let holds = |(own, during): &(ImageId, Range<u64>)| *own == space && during.contains(&time);
        let is_it = |entry: &Entry| {
            addr.0.wrapping_sub(entry.start.0) < entry.len.into() && holds(&self.scopes[usize::from(entry.scope)])
        };
        self.entries.find(hash(space, addr), is_it).map(|entry| entry.location)
    }

    /// Keeps the part of `code` that is near `addr`, in place of what those addresses meant at another time.
    pub fn insert(&mut self, space: ImageId, addr: ProcessAddr, code: Lifetime<LocationId>) {
        let block = Span::sized(ProcessAddr(addr.0 / BLOCK * BLOCK), BLOCK);
        let (Some(span), Some(location)) = (code.span.intersect(block), code.owner) else { return };
        if self.entries.len().max(self.scopes.len()) >= MOST {
            *self = Self::default();
        }
        let (scope, key) = (self.scopes.insert_full((space, code.during)).0 as u16, hash(space, addr));
        let space_of = |entry: &Entry| self.scopes[usize::from(entry.scope)].0;
        let is_in_the_way =
            |entry: &Entry| space_of(entry) == space && Span::sized(entry.start, entry.len.into()).overlaps(span);
        while let Ok(old) = self.entries.find_entry(key, is_in_the_way) {
            old.remove();
        }
        let entry = Entry { start: span.start, len: span.len() as u16, scope, location };
        self.entries.insert_unique(key, entry, |entry| hash(space_of(entry), entry.start));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn insert(recent: &mut Recent, space: u32, addrs: Range<u64>, during: Range<u64>, location: LocationId) {
        let span = Span { start: ProcessAddr(addrs.start), end: ProcessAddr(addrs.end) };
        recent.insert(ImageId(space), span.start, Lifetime { owner: Some(location), span, during });
    }

    #[test]
    fn an_address_is_known_only_in_its_space_and_time() {
        let mut recent = Recent::default();
        insert(&mut recent, 1, 0x1000..0x1001, 10..20, 7);
        insert(&mut recent, 2, 0x1000..0x1001, 10..20, 8);
        let get = |(space, time)| recent.get(ImageId(space), ProcessAddr(0x1000), time);
        assert_eq!([(1, 9), (1, 10), (1, 20), (2, 15), (3, 15)].map(get), [None, Some(7), None, Some(8), None]);
    }

    #[test]
    fn neighbours_keep_their_bounds_until_other_code_takes_their_place() {
        let mut recent = Recent::default();
        insert(&mut recent, 1, 0x1004..0x1010, 10..20, 7);
        insert(&mut recent, 1, 0x1010..0x1020, 10..20, 8);
        let get = |addr| recent.get(ImageId(1), ProcessAddr(addr), 15);
        assert_eq!([0x1003, 0x1004, 0x100f, 0x1010, 0x1020].map(get), [None, Some(7), Some(7), Some(8), None]);
        insert(&mut recent, 1, 0x1008..0x2000, 20..30, 9);
        assert_eq!((recent.get(ImageId(1), ProcessAddr(0x1010), 25), recent.entries.len()), (Some(9), 1));
    }
}
