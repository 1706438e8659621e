//! Adds up stacks on a thread of its own, while the next ones are resolved.

use super::Weight;
use rustc_hash::FxHashMap;
use std::sync::mpsc::{SyncSender, sync_channel};

pub(super) type Stacks = Vec<(Box<[u32]>, Weight)>;

#[derive(Default)]
struct Batch {
    words: Vec<u32>,
    /// Where each stack ends in `words`.
    ends: Vec<(usize, Weight)>,
}

pub(super) struct Adder {
    batch: Batch,
    full: SyncSender<Batch>,
}

impl Adder {
    /// Adds the stack that `fill` appends.
    #[inline]
    pub fn add(&mut self, weight: Weight, fill: impl FnOnce(&mut Vec<u32>)) {
        fill(&mut self.batch.words);
        self.batch.ends.push((self.batch.words.len(), weight));
        if self.batch.words.len() >= 16 << 10 {
            let next = Batch { words: Vec::with_capacity(17 << 10), ends: Vec::with_capacity(self.batch.ends.len()) };
            _ = self.full.send(std::mem::replace(&mut self.batch, next));
        }
    }
}

/// The distinct stacks that `feed` adds. The same input gives the same order.
pub(super) fn add_up<T>(feed: impl FnOnce(&mut Adder) -> T) -> (T, Stacks) {
    let ((full, batches), mut sums) = (sync_channel::<Batch>(16), FxHashMap::<Box<[u32]>, Weight>::default());
    let result = std::thread::scope(|scope| {
        scope.spawn(|| {
            for Batch { words, ends } in batches {
                let mut start = 0;
                for (end, weight) in ends {
                    let stack = &words[std::mem::replace(&mut start, end)..end];
                    match sums.get_mut(stack) {
                        Some(sum) => *sum += weight,
                        None => _ = sums.insert(stack.into(), weight),
                    }
                }
            }
        });
        let mut adder = Adder { batch: Batch::default(), full };
        let result = feed(&mut adder);
        _ = adder.full.send(adder.batch);
        result
    });
    (result, sums.into_iter().collect())
}
