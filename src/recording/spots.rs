//! A recording's samples, added up by thread and address on the first reading, which often saves a second.

use super::timeline::LATEST;
use crate::addr::{PAGE, ProcessAddr};
use crate::id::Pid;
use crate::perfdata::Mode;
use crate::perfdata::sample::Sample;
use rustc_hash::FxHashMap;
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

#[derive(Default)]
struct Table {
    tallies: FxHashMap<Spot, Tally>,
    coarse: bool,
}

impl Table {
    fn add(mut self, batch: Batch) -> Self {
        let too_many = !self.coarse && self.tallies.len() > MOST_EXACT;
        let earlier = if too_many { std::mem::take(&mut self.tallies) } else { FxHashMap::default() };
        self.coarse |= too_many;
        for (mut spot, more) in earlier.into_iter().chain(batch) {
            if self.coarse {
                let page = if spot.mode == Mode::User { spot.addr.0 / PAGE * PAGE } else { 0 };
                spot = Spot { addr: ProcessAddr(page), tid: spot.pid, event: 0, ..spot };
            }
            let Some(sum) = self.tallies.get_mut(&spot) else {
                self.tallies.insert(spot, more);
                continue;
            };
            (sum.samples, sum.period) = (sum.samples + more.samples, sum.period.saturating_add(more.period));
            (sum.first, sum.last) = (sum.first.min(more.first), sum.last.max(more.last));
        }
        self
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
            self.table = table.add(std::mem::take(&mut self.batch));
        }
    }

    /// Their pids and pages are always right.
    pub fn roughly(&self) -> impl Iterator<Item = (&Spot, &Tally)> + Clone {
        self.table.tallies.iter()
    }

    pub fn exactly(&self) -> Option<impl Iterator<Item = (&Spot, &Tally)> + Clone> {
        (!self.table.coarse).then(|| self.roughly())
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
        assert_eq!(table.tallies.values().map(|tally| tally.samples).sum::<u64>(), 201 * PAGE);
    }
}
