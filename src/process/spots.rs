//! A recording's samples, added up by thread and address on the first reading, which often saves a second.

use super::timeline::LATEST;
use crate::addr::{PAGE, ProcessAddr};
use crate::id::Pid;
use crate::perfdata::Mode;
use crate::perfdata::sample::Sample;
use rustc_hash::FxHashMap;

/// Beyond this many, they are kept by process and page, so that memory does not follow the samples.
const MOST_EXACT: usize = 450_000;
/// Lookups in a tight loop wait for memory together.
const BATCH: usize = 1024;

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

#[derive(Default)]
pub(crate) struct Spots {
    tallies: FxHashMap<Spot, Tally>,
    batch: Vec<(Spot, Tally)>,
    coarse: bool,
}

impl Spots {
    #[inline]
    pub fn add(&mut self, sample: &Sample<'_>) {
        let time = sample.time.min(LATEST);
        self.batch
            .push((Spot::of(sample), Tally { samples: 1, period: sample.period.max(1), first: time, last: time }));
        if self.batch.len() >= BATCH {
            self.settle();
        }
    }

    pub(super) fn settle(&mut self) {
        let too_many = !self.coarse && self.tallies.len() > MOST_EXACT;
        let earlier = if too_many { std::mem::take(&mut self.tallies) } else { FxHashMap::default() };
        self.coarse |= too_many;
        for (mut spot, more) in earlier.into_iter().chain(self.batch.drain(..)) {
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
    }

    /// Their pids and pages are always right.
    pub fn roughly(&self) -> impl Iterator<Item = (&Spot, &Tally)> + Clone {
        self.tallies.iter()
    }

    pub fn exactly(&self) -> Option<impl Iterator<Item = (&Spot, &Tally)> + Clone> {
        (!self.coarse).then(|| self.tallies.iter())
    }
}
