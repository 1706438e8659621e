//! A few samples whose stacks stand for all, so that a summary of the callers takes no longer for a large recording.
//!
//! All the samples are kept until there are too many. Then every other one goes, and half as many of the later ones are
//! kept. Counting would fall into step with threads or events that take turns, so the choice goes by the multiples of
//! the golden ratio, which are spread evenly and never repeat.

use crate::perfdata::sample::{OwnedSample, Sample};

const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
const MOST_PICKS: usize = 2048;
/// Samples that have copies of the stack reach this limit first.
const MOST_BYTES: usize = 16 << 20;

#[derive(Default)]
pub(crate) struct StackPicks {
    /// How many samples with callers there have been.
    offered: u64,
    /// One sample in 2 to this power is kept. Its rank has at least this many leading zeros.
    level: u32,
    /// Each with its rank.
    held: Vec<(u64, OwnedSample)>,
    /// How much of [`MOST_BYTES`] the picks take, with those that were forgotten.
    cost: usize,
}

impl StackPicks {
    #[inline]
    pub(super) fn offer(&mut self, sample: &Sample<'_>) {
        if !sample.has_callers() {
            return;
        }
        self.offered += 1;
        let rank = self.offered.wrapping_mul(GOLDEN_RATIO);
        if rank.leading_zeros() >= self.level {
            self.keep(rank, sample.to_owned());
        }
    }

    fn keep(&mut self, rank: u64, sample: OwnedSample) {
        self.cost += sample.size().max(MOST_BYTES / MOST_PICKS);
        self.held.push((rank, sample));
        if self.cost > MOST_BYTES {
            self.level += 1;
            self.cost /= 2;
            let level = self.level;
            self.held.retain(|(rank, _)| rank.leading_zeros() >= level);
        }
    }

    pub fn samples(&self) -> impl Iterator<Item = &OwnedSample> {
        self.held.iter().map(|(_, sample)| sample)
    }

    /// How many samples each pick stands for.
    pub fn weight(&self) -> u64 {
        1 << self.level
    }

    /// Whether some samples were left out.
    pub fn is_estimate(&self) -> bool {
        self.level > 0
    }

    /// Drops the picks of a stream's batch. Those of the later batches go on getting fewer.
    pub fn forget(&mut self) {
        self.held.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::perfdata::attr::Events;
    use crate::perfdata::attr::field::{CALLCHAIN, IP};
    use crate::perfdata::{RawRecord, kind, put_record, words};

    /// The samples at each of four addresses that take turns, as the picks estimate them, and the number of picks.
    fn estimate(samples: u64, batch: u64) -> ([u64; 4], usize) {
        let mut events = Events::default();
        events.add(&words(&[0, 0, 1, IP | CALLCHAIN]), [].into_iter());
        let mut picks = StackPicks::default();
        let mut counts = [0; 4];
        let mut picked = 0;
        for number in 1..=samples {
            let mut record = Vec::new();
            put_record(&mut record, kind::SAMPLE, 0, &[&words(&[number % 4, 0])]);
            picks.offer(&Sample::parse(RawRecord(&record), &events).unwrap());
            if number.is_multiple_of(batch) {
                for sample in picks.samples() {
                    counts[sample.borrow(&events).ip.0 as usize] += picks.weight();
                    picked += 1;
                }
                picks.forget();
            }
        }
        (counts, picked)
    }

    #[test]
    fn a_small_recording_is_kept_whole() {
        assert_eq!(estimate(2048, 2048), ([512; 4], 2048));
    }

    #[test]
    fn a_large_one_is_estimated_from_few_picks_in_a_file_and_in_a_stream() {
        for (batch, most_picks) in [(200_000, MOST_PICKS), (1000, 5 * MOST_PICKS)] {
            let (counts, picked) = estimate(200_000, batch);
            assert!(picked <= most_picks, "{picked}");
            for count in counts {
                assert!(count.abs_diff(50_000) < 1000, "{counts:?}");
            }
        }
    }
}
