//! A recording's samples, added up by thread and address on the first reading, which often saves a second.

use super::timeline::LATEST;
use crate::addr::{PAGE, ProcessAddr};
use crate::id::Pid;
use crate::perfdata::Mode;
use crate::perfdata::sample::Sample;
use hashbrown::HashTable;
use rustc_hash::{FxBuildHasher, FxHashSet};
use std::hash::BuildHasher;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::JoinHandle;

/// Beyond this many, they are kept by process and page, so that memory does not follow the samples.
const MOST_EXACT: usize = 450_000;
const BATCH: usize = 2048;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Spot {
    pub addr: ProcessAddr,
    pub pid: Pid,
    pub tid: Pid,
    pub event: u32,
    pub mode: Mode,
}

impl Spot {
    pub fn of(sample: &Sample<'_>) -> Self {
        Self { addr: sample.ip, pid: sample.pid, tid: sample.tid, event: sample.event as u32, mode: sample.mode }
    }

    fn page(self) -> Self {
        let page = if self.mode == Mode::User { self.addr.0 / PAGE * PAGE } else { 0 };
        Self { addr: ProcessAddr(page), tid: self.pid, event: 0, ..self }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Tally {
    pub samples: u64,
    pub period: u64,
    /// The times of the earliest and the latest sample.
    pub first: u64,
    pub last: u64,
}

type Batch = Vec<(Spot, Tally)>;

fn hash(spot: &Spot) -> u64 {
    FxBuildHasher.hash_one(spot)
}

#[derive(Default)]
struct Table {
    /// In the order of their first samples.
    tallies: Vec<(Spot, Tally)>,
    index: HashTable<u32>,
    coarse: bool,
}

impl Table {
    fn add(mut self, batch: Batch) -> Self {
        if !self.coarse && self.tallies.len() > MOST_EXACT {
            return Self { coarse: true, ..Self::default() }.add(self.tallies).add(batch);
        }
        for some in batch.chunks(64) {
            self.fetch(some);
            some.iter().for_each(|&(spot, more)| self.add_one(if self.coarse { spot.page() } else { spot }, more));
        }
        self
    }

    /// Nearly every lookup misses the processor's caches. With no branch on the result, those waits overlap.
    fn fetch(&self, some: &[(Spot, Tally)]) {
        let mut likely = [0; 64];
        for (index, (spot, _)) in likely.iter_mut().zip(some) {
            *index = self.index.find(hash(spot), |_| true).copied().unwrap_or(0);
        }
        let tallies = likely.iter().filter_map(|&index| self.tallies.get(index as usize));
        std::hint::black_box(tallies.fold(0, |all, (spot, tally)| all ^ spot.addr.0 ^ tally.last));
    }

    #[inline]
    fn add_one(&mut self, spot: Spot, more: Tally) {
        let (tallies, key) = (&mut self.tallies, hash(&spot));
        let Some(&index) = self.index.find(key, |&index| tallies[index as usize].0 == spot) else {
            self.index.insert_unique(key, tallies.len() as u32, |&index| hash(&tallies[index as usize].0));
            return tallies.push((spot, more));
        };
        let sum = &mut tallies[index as usize].1;
        (sum.samples, sum.period) = (sum.samples + more.samples, sum.period.saturating_add(more.period));
        (sum.first, sum.last) = (sum.first.min(more.first), sum.last.max(more.last));
    }
}

/// The samples that have to be read again, since one of them cannot stand for all at its spot.
#[derive(Default)]
pub(crate) enum Unsteady {
    #[default]
    All,
    At(FxHashSet<Spot>),
}

impl Unsteady {
    pub fn is_none(&self) -> bool {
        matches!(self, Self::At(spots) if spots.is_empty())
    }

    #[inline]
    pub fn has(&self, sample: &Sample<'_>) -> bool {
        match self {
            Self::All => true,
            Self::At(spots) => spots.contains(&Spot::of(sample)),
        }
    }
}

/// The samples that came before the last [`Spots::settle`], and after the one before it.
#[derive(Default)]
pub(crate) struct Spots {
    table: Table,
    batch: Batch,
    /// Adding up takes as long as reading, so a large recording has a thread for it.
    helper: Option<(SyncSender<Batch>, JoinHandle<Table>)>,
}

impl Spots {
    #[inline]
    pub fn add(&mut self, sample: &Sample<'_>) {
        let time = sample.time.min(LATEST);
        self.batch
            .push((Spot::of(sample), Tally { samples: 1, period: sample.period.max(1), first: time, last: time }));
        if self.batch.len().is_multiple_of(BATCH) {
            self.hand_over();
        }
    }

    fn hand_over(&mut self) {
        self.helper = self.helper.take().or_else(|| {
            let (sender, batches) = sync_channel(32);
            let thread = std::thread::Builder::new().spawn(|| batches.into_iter().fold(Table::default(), Table::add));
            Some((sender, thread.ok()?))
        });
        if let Some((sender, _)) = &self.helper {
            _ = sender.send(std::mem::replace(&mut self.batch, Vec::with_capacity(BATCH)));
        }
    }

    pub(super) fn settle(&mut self) {
        if self.helper.is_some() || !self.batch.is_empty() {
            // Without its sender, the thread ends.
            let thread = self.helper.take().map(|(_, thread)| thread);
            let table = thread.map_or_else(Table::default, |thread| {
                thread.join().unwrap_or(Table { coarse: true, ..Table::default() })
            });
            self.table = Table { index: HashTable::new(), ..table.add(std::mem::take(&mut self.batch)) };
        }
    }

    /// Their pids and pages are always right.
    pub fn roughly(&self) -> impl Iterator<Item = &(Spot, Tally)> + Clone {
        self.table.tallies.iter()
    }

    /// Offers each exact spot to `take`, which says whether it was steady, and so could be taken as a whole.
    pub fn take_steady(&self, mut take: impl FnMut(&Spot, &Tally) -> bool) -> Unsteady {
        if self.table.coarse {
            return Unsteady::All;
        }
        Unsteady::At(self.roughly().filter(|(spot, tally)| !take(spot, tally)).map(|(spot, _)| *spot).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn too_many_spots_are_kept_by_page_and_no_sample_is_lost() {
        let spot = |addr| Spot { addr: ProcessAddr(addr), pid: 7, tid: 8, event: 0, mode: Mode::User };
        let batch = |addrs: std::ops::Range<u64>| {
            addrs.map(|addr| (spot(addr), Tally { samples: 1, period: 1, first: 1, last: 1 })).collect()
        };
        let table = Table::default().add(batch(0..200 * PAGE)).add(batch(0..PAGE));
        assert!(table.coarse && table.tallies.len() == 200);
        assert_eq!(table.tallies.iter().map(|(_, tally)| tally.samples).sum::<u64>(), 201 * PAGE);
    }
}
