//! Stores stacks compactly, and adds up the equal ones.
//!
//! A stack is a run of 32-bit words: its context, its cut, and then its frames, innermost first. The adding up is
//! done on a thread of its own, while the caller resolves the next samples.

use super::weight::Weight;
use hashbrown::HashTable;
use rustc_hash::FxBuildHasher;
use std::hash::BuildHasher;
use std::sync::mpsc::{SyncSender, sync_channel};

/// The position of the word that is an index into the profile's contexts.
pub(super) const CONTEXT: usize = 0;
/// The position of the word that is the number of a `Cut`, or else [`NOT_CUT`].
pub(super) const CUT: usize = 1;
/// The position from which each word is a `LocationId`.
pub(super) const FIRST_FRAME: usize = 2;
pub(super) const NOT_CUT: u32 = u32::MAX;

/// A batch goes to the other thread once it has this many words.
const BATCH_WORDS: usize = 32 << 10;
/// This leaves room for the stack that fills the batch.
const BATCH_CAPACITY: usize = BATCH_WORDS + (1 << 10);
const QUEUED_BATCHES: usize = 8;

/// Stacks, one after another in a single allocation.
#[derive(Default)]
pub(super) struct StackList {
    words: Vec<u32>,
    ends: Vec<StackEnd>,
}

struct StackEnd {
    /// Where the stack ends in `words`, which is where the next one starts.
    position: usize,
    weight: Weight,
}

impl StackList {
    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    fn get(&self, index: usize) -> &[u32] {
        let start = match index {
            0 => 0,
            _ => self.ends[index - 1].position,
        };
        &self.words[start..self.ends[index].position]
    }

    pub fn iter(&self) -> impl Iterator<Item = (&[u32], Weight)> {
        let ends = self.ends.iter().enumerate();
        ends.map(|(index, end)| (self.get(index), end.weight))
    }

    /// Makes a stack of the words that were appended since the last one.
    #[inline]
    fn end_stack(&mut self, weight: Weight) {
        let position = self.words.len();
        self.ends.push(StackEnd { position, weight });
    }

    /// Drops each stack whose flag in `kept` is false, and moves the others together.
    pub fn retain(&mut self, kept: &[bool]) {
        let mut kept = kept.iter();
        let mut old_start = 0;
        let mut new_start = 0;
        self.ends.retain_mut(|end| {
            let old_place = old_start..end.position;
            old_start = end.position;
            if kept.next() != Some(&true) {
                return false;
            }
            end.position = new_start + old_place.len();
            self.words.copy_within(old_place, new_start);
            new_start = end.position;
            true
        });
    }
}

/// Each distinct stack once, with the sum of its weights.
#[derive(Default)]
pub(super) struct StackSums {
    pub stacks: StackList,
    slots: HashTable<StackSlot>,
}

/// The hash table's entry for one stack. It has only half of the hash, to keep the table small.
struct StackSlot {
    hash: u32,
    index: u32,
}

/// The table uses both the highest and the lowest bits of a 64-bit hash, so ours is put in both halves.
fn widen(hash: u32) -> u64 {
    u64::from(hash) * 0x1_0000_0001
}

impl StackSums {
    fn add_batch(&mut self, batch: &StackList) {
        for (words, weight) in batch.iter() {
            self.add(words, weight);
        }
    }

    pub fn add(&mut self, words: &[u32], weight: Weight) {
        let hash = FxBuildHasher.hash_one(words) as u32;
        let known = self.slots.find(widen(hash), |slot| {
            slot.hash == hash && self.stacks.get(slot.index as usize) == words
        });
        if let Some(slot) = known {
            self.stacks.ends[slot.index as usize].weight += weight;
            return;
        }
        let index = self.stacks.ends.len() as u32;
        self.slots
            .insert_unique(widen(hash), StackSlot { hash, index }, |slot| {
                widen(slot.hash)
            });
        self.stacks.words.extend(words);
        self.stacks.end_stack(weight);
    }
}

/// Collects stacks in batches for the thread that adds them up.
pub(super) struct StackAdder {
    batch: StackList,
    sender: SyncSender<StackList>,
}

impl StackAdder {
    /// Adds the stack whose words `append` appends. They go straight into the batch, which saves a copy.
    #[inline]
    pub fn add(&mut self, weight: Weight, append: impl FnOnce(&mut Vec<u32>)) {
        append(&mut self.batch.words);
        self.batch.end_stack(weight);
        if self.batch.words.len() >= BATCH_WORDS {
            let next = StackList {
                words: Vec::with_capacity(BATCH_CAPACITY),
                ends: Vec::with_capacity(self.batch.ends.len()),
            };
            _ = self.sender.send(std::mem::replace(&mut self.batch, next));
        }
    }
}

/// Runs `feed`, and returns its result and the distinct stacks that it has added, in the order in which they first came.
pub(super) fn add_up<T>(feed: impl FnOnce(&mut StackAdder) -> T) -> (T, StackList) {
    let (sender, batches) = sync_channel::<StackList>(QUEUED_BATCHES);
    let mut sums = StackSums::default();
    let result = std::thread::scope(|scope| {
        scope.spawn(|| {
            for batch in batches {
                sums.add_batch(&batch);
            }
        });
        // The other thread ends when this is dropped, at the end of the scope.
        let mut adder = StackAdder {
            batch: StackList::default(),
            sender,
        };
        let result = feed(&mut adder);
        _ = adder.sender.send(adder.batch);
        result
    });
    (result, sums.stacks)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_stacks_add_up_across_batches_and_some_can_be_dropped() {
        let all = [&[1, 2][..], &[1], &[3, 4, 5], &[2, 1]];
        let one = Weight {
            period: 1,
            samples: 1,
        };
        let ((), mut stacks) = add_up(|adder| {
            for number in 0..40_000 {
                adder.add(one, |words| words.extend(all[number % 4]));
            }
        });
        stacks.retain(&[false, true, false, true]);
        let left: Vec<_> = stacks
            .iter()
            .map(|(stack, weight)| (stack, weight.samples))
            .collect();
        assert_eq!(left, [(all[1], 10_000), (all[3], 10_000)]);
    }
}
