//! Adds up stacks on a thread of its own, while the next ones are resolved.

use super::Weight;
use hashbrown::HashTable;
use rustc_hash::FxBuildHasher;
use std::hash::BuildHasher;
use std::sync::mpsc::{SyncSender, sync_channel};

/// Stacks, one after another.
#[derive(Default)]
pub(super) struct Stacks {
    words: Vec<u32>,
    /// Where each ends in `words`.
    ends: Vec<(usize, Weight)>,
}

impl Stacks {
    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    fn get(&self, index: usize) -> &[u32] {
        &self.words[index.checked_sub(1).map_or(0, |before| self.ends[before].0)..self.ends[index].0]
    }

    pub fn iter(&self) -> impl Iterator<Item = (&[u32], Weight)> {
        self.ends.iter().enumerate().map(|(index, (_, weight))| (self.get(index), *weight))
    }

    /// Keeps the stacks that `kept` says to.
    pub fn retain(&mut self, kept: &[bool]) {
        let (mut kept, mut start, mut len) = (kept.iter(), 0, 0);
        self.ends.retain_mut(|(end, _)| {
            let (place, is_kept) = (std::mem::replace(&mut start, *end)..*end, kept.next() == Some(&true));
            if is_kept {
                self.words.copy_within(place.clone(), len);
                len += place.len();
                *end = len;
            }
            is_kept
        });
    }
}

/// One entry for each distinct stack.
#[derive(Default)]
struct Sums {
    stacks: Stacks,
    /// Part of each one's hash, and its number.
    index: HashTable<(u32, u32)>,
}

fn spread(hash: u32) -> u64 {
    u64::from(hash) * 0x1_0000_0001
}

impl Sums {
    fn add(&mut self, batch: &Stacks) {
        let hashed = batch.iter().map(|(stack, weight)| (FxBuildHasher.hash_one(stack) as u32, stack, weight));
        for some in hashed.collect::<Vec<_>>().chunks(64) {
            self.fetch(some.iter().map(|(hash, ..)| *hash));
            some.iter().for_each(|&(hash, stack, weight)| self.add_one(hash, stack, weight));
        }
    }

    /// A lookup misses the processor's caches at each of its steps. Taken for many at once, those waits overlap.
    fn fetch(&self, hashes: impl Iterator<Item = u32>) {
        let likely: Vec<_> = hashes.filter_map(|hash| self.index.find(spread(hash), |_| true)).collect();
        let numbers: Vec<_> = likely.into_iter().map(|&(_, number)| number as usize).collect();
        let stacks: Vec<_> = numbers.into_iter().map(|number| self.stacks.get(number)).collect();
        std::hint::black_box(stacks.iter().fold(0, |all, stack| all ^ stack[0] ^ stack[stack.len() - 1]));
    }

    fn add_one(&mut self, hash: u32, stack: &[u32], weight: Weight) {
        let Self { stacks, index } = self;
        match index.find(spread(hash), |&(own, number)| own == hash && stacks.get(number as usize) == stack) {
            Some(&(_, number)) => stacks.ends[number as usize].1 += weight,
            None => {
                index.insert_unique(spread(hash), (hash, stacks.ends.len() as u32), |&(own, _)| spread(own));
                stacks.words.extend(stack);
                stacks.ends.push((stacks.words.len(), weight));
            }
        }
    }
}

pub(super) struct Adder {
    batch: Stacks,
    full: SyncSender<Stacks>,
}

impl Adder {
    /// Adds the stack that `fill` appends.
    #[inline]
    pub fn add(&mut self, weight: Weight, fill: impl FnOnce(&mut Vec<u32>)) {
        fill(&mut self.batch.words);
        self.batch.ends.push((self.batch.words.len(), weight));
        if self.batch.words.len() >= 32 << 10 {
            let next = Stacks { words: Vec::with_capacity(33 << 10), ends: Vec::with_capacity(self.batch.ends.len()) };
            _ = self.full.send(std::mem::replace(&mut self.batch, next));
        }
    }
}

/// The distinct stacks that `feed` adds, in the order in which they first came.
pub(super) fn add_up<T>(feed: impl FnOnce(&mut Adder) -> T) -> (T, Stacks) {
    let ((full, batches), mut sums) = (sync_channel::<Stacks>(8), Sums::default());
    let result = std::thread::scope(|scope| {
        scope.spawn(|| batches.into_iter().for_each(|batch| sums.add(&batch)));
        let mut adder = Adder { batch: Stacks::default(), full };
        let result = feed(&mut adder);
        _ = adder.full.send(adder.batch);
        result
    });
    (result, sums.stacks)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_stacks_add_up_across_batches_and_some_can_be_dropped() {
        let (all, one) = ([&[1, 2][..], &[1], &[3, 4, 5], &[2, 1]], Weight { period: 1, samples: 1 });
        let feed = |adder: &mut Adder| (0..40_000).for_each(|n| adder.add(one, |key| key.extend(all[n % 4])));
        let ((), mut stacks) = add_up(feed);
        stacks.retain(&[false, true, false, true]);
        let left: Vec<_> = stacks.iter().map(|(stack, weight)| (stack, weight.samples)).collect();
        assert_eq!(left, [(all[1], 10_000), (all[3], 10_000)]);
    }
}
