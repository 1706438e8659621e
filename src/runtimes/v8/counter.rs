//! An isolate's count of full collections. Only those move or free code.
//!
//! Its place in the `Heap` is not exported. It is found by the fields around it, which no other part resembles:
//!
//! | Offset | Field |
//! |---|---|
//! | -24 | Which kind of collection is running, if any |
//! | 0, 4 | The counts of full collections, and of all collections |
//! | 8 | The count of those that freed little |
//! | 16 | A random multiple of 4 GB, near which the heap maps its pages |
//! | 24 | The next place in the ring |
//! | 32 | A ring of freed pages, for crash dumps. It starts with one entry, and each has a tag that ends in binary 101 |

use super::heap::Heap;
use super::layout::WORD;

const STATE: u64 = 24u64.wrapping_neg();
const REGION: u64 = 16;
/// The size of the ring.
const FREED_PAGES: u64 = 128;
/// The state during a full collection, and the highest that there is.
const FULL_COLLECTION: u64 = 2;
const LAST_STATE: u64 = 4;

#[derive(Clone, Copy)]
pub(crate) struct Counter {
    /// The ID of its isolate.
    pub(super) isolate: u64,
    addr: u64,
    region: u64,
}

pub(super) enum Count {
    /// This many have begun, and all have ended.
    Finished(u32),
    /// V8 counts a collection when it begins. Until it ends, the stack has the old addresses of the code that it moves.
    Collecting,
}

impl Counter {
    /// The counter at `addr`, if the fields there are those of one. It has no isolate yet.
    pub(super) fn at(heap: &mut Heap<'_>, addr: u64) -> Option<Self> {
        let full = heap.number(addr, 0, 4)?;
        let all = heap.number(addr, 4, 4)?;
        let ineffective = heap.number(addr, 8, 4)?;
        let region = heap.word(addr, REGION)?;
        let next_place = heap.number(addr, 24, 4)?;
        // A full collection may have added to its own count first.
        let has_counts = full <= all + 1 && ineffective <= full;
        if !has_counts || region as u32 != 0 || next_place >= FREED_PAGES {
            return None;
        }
        // The place is 0 only when the ring has gone round.
        let entries = if next_place == 0 {
            FREED_PAGES
        } else {
            next_place
        };
        for index in 0..entries {
            if heap.word(addr, 32 + WORD * index)? % WORD != 0b101 {
                return None;
            }
        }
        if heap.number(addr, STATE, 4)? > LAST_STATE {
            return None;
        }
        Some(Self {
            isolate: 0,
            addr,
            region,
        })
    }

    /// What tells it from the counters of most other isolates.
    pub(super) fn traits(&self) -> [u64; 2] {
        [self.addr, self.region]
    }

    /// `None` if the isolate has gone. `word_at` must read memory as it is at the time of each call.
    pub(super) fn read(&self, mut word_at: impl FnMut(u64) -> Option<u64>) -> Option<Count> {
        // The state is read after the count, so it shows whether the collection that was counted last has ended.
        let count = word_at(self.addr)? as u32;
        let state = word_at(self.addr.wrapping_add(STATE))? as u32;
        if word_at(self.addr.wrapping_add(REGION))? != self.region {
            None
        } else if u64::from(state) == FULL_COLLECTION {
            Some(Count::Collecting)
        } else {
            Some(Count::Finished(count))
        }
    }

    /// The isolate's ID and its count, unless it is collecting or has gone. `read` fills some bytes from an address.
    pub fn poll(&self, read: impl Fn(u64, &mut [u8]) -> bool) -> Option<(u64, u32)> {
        let word_at = |addr| {
            let mut word = [0; WORD as usize];
            read(addr, &mut word).then_some(u64::from_le_bytes(word))
        };
        match self.read(word_at)? {
            Count::Finished(count) => Some((self.isolate, count)),
            Count::Collecting => None,
        }
    }
}
