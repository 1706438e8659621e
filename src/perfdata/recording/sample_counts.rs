//! A recording's samples, added up by thread and address on the first reading, which often saves a second.
//!
//! On the benchmark's large recording, `report --no-children` takes 1.4 times as long if it reads the samples again.
//! It takes 1.5 times as long if it adds them up with neither the thread nor the prefetch loop.

use super::timeline::LATEST;
use crate::base::addr::{PAGE, ProcessAddr};
use crate::base::id::Pid;
use crate::perfdata::CpuMode;
use crate::perfdata::sample::Sample;
use hashbrown::HashTable;
use rustc_hash::{FxBuildHasher, FxHashSet};
use std::hash::BuildHasher;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::{self, JoinHandle};
use std::{hint, mem};

/// Beyond this many keys, samples are kept by process and page, so that memory does not grow with their number.
const MAX_EXACT_KEYS: usize = 450_000;
/// How many samples go to the counting thread at once, and how many such batches may wait for it.
const BATCH_SIZE: usize = 2048;
const QUEUED_BATCHES: usize = 32;
/// How many entries are loaded into the processor's cache before any of them is updated.
const PREFETCH_GROUP: usize = 64;

/// What samples must have in common to be added up.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct SampleKey {
    pub addr: ProcessAddr,
    pub pid: Pid,
    pub tid: Pid,
    pub event: u32,
    pub mode: CpuMode,
}

impl SampleKey {
    pub fn of(sample: &Sample<'_>) -> Self {
        Self {
            addr: sample.ip,
            pid: sample.pid,
            tid: sample.tid,
            event: sample.event as u32,
            mode: sample.mode,
        }
    }

    /// The key for all of its process in the same page, or in all of the kernel.
    fn coarse(self) -> Self {
        let page = if self.mode == CpuMode::User {
            self.addr.0 / PAGE * PAGE
        } else {
            0
        };
        Self {
            addr: ProcessAddr(page),
            tid: self.pid,
            event: 0,
            ..self
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct SampleCount {
    pub samples: u64,
    pub period: u64,
    /// The times of the earliest and the latest sample.
    pub first: u64,
    pub last: u64,
}

impl SampleCount {
    #[inline]
    fn of(sample: &Sample<'_>) -> Self {
        let time = sample.time.min(LATEST);
        Self {
            samples: 1,
            period: sample.period.max(1),
            first: time,
            last: time,
        }
    }

    #[inline]
    fn add(&mut self, more: Self) {
        self.samples += more.samples;
        self.period = self.period.saturating_add(more.period);
        self.first = self.first.min(more.first);
        self.last = self.last.max(more.last);
    }
}

type KeyBatch = Vec<(SampleKey, SampleCount)>;

fn hash(key: &SampleKey) -> u64 {
    FxBuildHasher.hash_one(key)
}

#[derive(Default)]
struct CountTable {
    /// In the order of their first samples.
    counts: Vec<(SampleKey, SampleCount)>,
    /// The index of each key in `counts`.
    index: HashTable<u32>,
    /// Whether there were too many keys, so that they are kept by process and page.
    is_coarse: bool,
}

impl CountTable {
    fn coarse() -> Self {
        Self {
            is_coarse: true,
            ..Self::default()
        }
    }

    fn add_batch(&mut self, batch: &[(SampleKey, SampleCount)]) {
        if !self.is_coarse && self.counts.len() > MAX_EXACT_KEYS {
            let exact = mem::replace(self, Self::coarse());
            self.add_batch(&exact.counts);
        }
        for group in batch.chunks(PREFETCH_GROUP) {
            self.prefetch(group);
            for &(key, count) in group {
                let key = if self.is_coarse { key.coarse() } else { key };
                self.add(key, count);
            }
        }
    }

    /// Loads the entries that these keys are likely to have into the processor's cache.
    ///
    /// Nearly every lookup misses that cache. Nothing here branches on what is loaded, so those waits overlap.
    fn prefetch(&self, group: &[(SampleKey, SampleCount)]) {
        let mut likely = [0; PREFETCH_GROUP];
        for (index, (key, _)) in likely.iter_mut().zip(group) {
            *index = self.index.find(hash(key), |_| true).copied().unwrap_or(0);
        }
        let mut loaded = 0;
        for &index in &likely {
            if let Some((key, count)) = self.counts.get(index as usize) {
                loaded ^= key.addr.0 ^ count.last;
            }
        }
        hint::black_box(loaded);
    }

    #[inline]
    fn add(&mut self, key: SampleKey, count: SampleCount) {
        let key_hash = hash(&key);
        let key_at = |&index: &u32| &self.counts[index as usize].0;
        if let Some(&index) = self.index.find(key_hash, |index| *key_at(index) == key) {
            let (_, sum) = &mut self.counts[index as usize];
            sum.add(count);
            return;
        }
        let new_index = self.counts.len() as u32;
        self.index
            .insert_unique(key_hash, new_index, |index| hash(key_at(index)));
        self.counts.push((key, count));
    }
}

/// Adding up takes as long as reading, so a large recording has a thread for it.
struct CountingThread {
    batches: SyncSender<KeyBatch>,
    thread: JoinHandle<CountTable>,
}

impl CountingThread {
    /// `None` if no thread can be started.
    fn start() -> Option<Self> {
        let (batches, received) = sync_channel::<KeyBatch>(QUEUED_BATCHES);
        let thread = thread::Builder::new().spawn(|| {
            let mut table = CountTable::default();
            for batch in received {
                table.add_batch(&batch);
            }
            table
        });
        Some(Self {
            batches,
            thread: thread.ok()?,
        })
    }

    fn finish(self) -> CountTable {
        // The thread ends when its channel is closed.
        drop(self.batches);
        // Nobody takes a coarse table for exact, so if the thread has failed, the samples are read again.
        self.thread.join().unwrap_or(CountTable::coarse())
    }
}

/// The samples that have to be read again, since one of them cannot stand for all that have its key.
#[derive(Default)]
pub(crate) enum Unsteady {
    #[default]
    All,
    At(FxHashSet<SampleKey>),
}

impl Unsteady {
    pub fn is_none(&self) -> bool {
        matches!(self, Self::At(keys) if keys.is_empty())
    }

    #[inline]
    pub fn has(&self, sample: &Sample<'_>) -> bool {
        match self {
            Self::All => true,
            Self::At(keys) => keys.contains(&SampleKey::of(sample)),
        }
    }
}

/// The samples that came before the last [`SampleCounts::settle`], and after the one before it.
#[derive(Default)]
pub(crate) struct SampleCounts {
    table: CountTable,
    /// The latest samples, which have not gone to the thread yet.
    batch: KeyBatch,
    thread: Option<CountingThread>,
}

impl SampleCounts {
    #[inline]
    pub fn add(&mut self, sample: &Sample<'_>) {
        self.batch
            .push((SampleKey::of(sample), SampleCount::of(sample)));
        if self.batch.len().is_multiple_of(BATCH_SIZE) {
            self.send_batch();
        }
    }

    /// If no thread can be started, the batch goes on growing.
    fn send_batch(&mut self) {
        if self.thread.is_none() {
            self.thread = CountingThread::start();
        }
        if let Some(thread) = &self.thread {
            let batch = mem::replace(&mut self.batch, Vec::with_capacity(BATCH_SIZE));
            _ = thread.batches.send(batch);
        }
    }

    /// Replaces the counts with those of the samples since the last call, if there are any.
    pub(super) fn settle(&mut self) {
        let mut table = match self.thread.take() {
            Some(thread) => thread.finish(),
            None if self.batch.is_empty() => return,
            None => CountTable::default(),
        };
        table.add_batch(&mem::take(&mut self.batch));
        // Nothing more is added to it, so its index can be freed.
        table.index = HashTable::new();
        self.table = table;
    }

    /// All the counts. Their keys may be coarse, but their pids and pages are always right.
    pub fn roughly(&self) -> impl Iterator<Item = &(SampleKey, SampleCount)> + Clone {
        self.table.counts.iter()
    }

    /// All the counts, or none if their keys are coarse.
    pub fn at_exact_addresses(&self) -> &[(SampleKey, SampleCount)] {
        if self.table.is_coarse {
            return &[];
        }
        &self.table.counts
    }

    /// Offers each exact count to `take`, which says whether it was steady, and so could be taken as a whole.
    pub fn take_steady(&self, mut take: impl FnMut(&SampleKey, &SampleCount) -> bool) -> Unsteady {
        if self.table.is_coarse {
            return Unsteady::All;
        }
        let mut unsteady = FxHashSet::default();
        for (key, count) in &self.table.counts {
            if !take(key, count) {
                unsteady.insert(*key);
            }
        }
        Unsteady::At(unsteady)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn one_sample_at(addr: u64) -> (SampleKey, SampleCount) {
        let key = SampleKey {
            addr: ProcessAddr(addr),
            pid: 7,
            tid: 8,
            event: 0,
            mode: CpuMode::User,
        };
        let count = SampleCount {
            samples: 1,
            period: 1,
            first: 1,
            last: 1,
        };
        (key, count)
    }

    #[test]
    fn too_many_addresses_are_kept_by_page_and_no_sample_is_lost() {
        let mut table = CountTable::default();
        for addrs in [0..200 * PAGE, 0..PAGE] {
            table.add_batch(&KeyBatch::from_iter(addrs.map(one_sample_at)));
        }
        assert!(table.is_coarse && table.counts.len() == 200);
        let samples: u64 = table.counts.iter().map(|(_, count)| count.samples).sum();
        assert_eq!(samples, 201 * PAGE);
    }
}
