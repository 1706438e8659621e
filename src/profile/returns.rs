//! Return addresses are few and come again and again, so their locations are remembered.

use super::{FxIndexSet, LocationId};
use crate::addr::ProcessAddr;
use crate::recording::timeline::ImageId;
use hashbrown::HashTable;
use rustc_hash::FxBuildHasher;
use std::hash::BuildHasher;
use std::ops::Range;

/// Each process has return addresses of its own, so beyond this many they are forgotten.
const MOST: usize = 100_000;

#[derive(Default)]
pub(super) struct Returns {
    /// Each ends with its number in `scopes`, which keeps it small enough for the processor's caches.
    known: HashTable<(ProcessAddr, LocationId, u32)>,
    /// Where and when an address has its location.
    scopes: FxIndexSet<(ImageId, Range<u64>)>,
}

fn hash(space: ImageId, addr: ProcessAddr) -> u64 {
    FxBuildHasher.hash_one(addr.0 ^ u64::from(space.0) << 44)
}

impl Returns {
    #[inline]
    pub fn get(&self, space: ImageId, addr: ProcessAddr, time: u64) -> Option<LocationId> {
        let holds = |(own, during): &(ImageId, Range<u64>)| *own == space && during.contains(&time);
        let is_it = |&(own, _, scope): &(_, _, u32)| own == addr && holds(&self.scopes[scope as usize]);
        self.known.find(hash(space, addr), is_it).map(|&(_, location, _)| location)
    }

    /// Takes the place of what the address meant at another time.
    pub fn insert(&mut self, space: ImageId, addr: ProcessAddr, during: Range<u64>, location: LocationId) {
        if self.known.len().max(self.scopes.len()) >= MOST {
            *self = Self::default();
        }
        let scope = self.scopes.insert_full((space, during)).0 as u32;
        let key = |&(addr, _, scope): &(_, _, u32)| (self.scopes[scope as usize].0, addr);
        let rehash = |entry: &_| hash(key(entry).0, entry.0);
        self.known
            .entry(hash(space, addr), |entry| key(entry) == (space, addr), rehash)
            .insert((addr, location, scope));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_known_only_in_its_space_and_time() {
        let (mut returns, addr) = (Returns::default(), ProcessAddr(0x1000));
        returns.insert(ImageId(1), addr, 10..20, 7);
        returns.insert(ImageId(2), addr, 10..20, 8);
        let asked = [(1, 9), (1, 10), (1, 20), (2, 15), (3, 15)].map(|(at, time)| returns.get(ImageId(at), addr, time));
        assert_eq!(asked, [None, Some(7), None, Some(8), None]);
        returns.insert(ImageId(1), addr, 20..30, 9);
        assert_eq!((returns.get(ImageId(1), addr, 25), returns.known.len()), (Some(9), 2));
    }
}
