//! Whether the kernel may have dropped records of a stream without having said so yet.
//!
//! The kernel reports a loss with the next record that fits into the same ring buffer. Each processor has a buffer, so
//! a process that moves to another can have samples long before that report, and a stream cannot take them back.
//! But a record is dropped only from a buffer that is full, and the stream shows how much perf took out of each:
//!
//! ```text
//! buffer 0   [ samples ............ full ]  the record of a new library is dropped      LOST
//! buffer 1                                  [ samples in that library ...... ]          time →
//! ```

use crate::base::addr::PAGE;
use crate::base::id::Pid;
use crate::perfdata::attr::Events;
use crate::perfdata::sample::Sample;
use crate::perfdata::{RawRecord, kind};
use rustc_hash::FxHashMap;

/// The size of a mapping's record whose path has 400 bytes. A buffer with less room than this counts as full.
const MAPPING_RECORD: u64 = 512;
/// A buffer that cannot hold this many samples loses them all the time, and says so.
const FEWEST_RECORDS: u64 = 4;
/// A longer time between two samples is a pause, and says nothing of their period.
const LONGEST_PERIOD: u64 = 20_000_000;

/// A record that the kernel wrote.
#[derive(Clone, Copy, Default)]
struct Written {
    bytes: u64,
    time: u64,
    /// Its thread, if it is a sample.
    sampled: Option<Pid>,
}

/// What perf has last taken out of one buffer.
#[derive(Default)]
struct Level {
    round: u64,
    bytes: u64,
    /// What it took in the round just before. That space is not free until perf has written those records.
    bytes_before: u64,
    first: Written,
    last: Written,
    /// The time from the record before the last to the last.
    period: u64,
}

impl Level {
    /// Whether the thread of its last sample has the very next one in the record `next`. perf wakes when a buffer is half
    /// full, so two rounds often add up to a whole one. But this thread has left before it could lose anything.
    fn goes_on_in(&self, next: Written) -> bool {
        let soon = self.last.time
            ..self
                .last
                .time
                .saturating_add(2 * self.period.min(LONGEST_PERIOD));
        next.sampled.is_some() && next.sampled == self.last.sampled && soon.contains(&next.time)
    }
}

#[derive(Default)]
pub(super) struct Buffers {
    /// The buffer of each ID that records carry.
    of_id: FxHashMap<u64, u64>,
    levels: FxHashMap<u64, Level>,
    round: u64,
    /// All buffers have one size, which is at least this.
    least_size: u64,
    latest: u64,
}

impl Buffers {
    pub fn add(&mut self, record: RawRecord<'_>, events: &Events) {
        match record.kind() {
            kind::FINISHED_ROUND => self.end_round(),
            kind::ID_INDEX => self.add_ids(record),
            _ => self.add_written(record, events),
        }
    }

    /// After their number, each entry has an ID, its buffer, a processor and a thread.
    fn add_ids(&mut self, record: RawRecord<'_>) {
        let words: Vec<u64> = record.body().words().collect();
        let Some((&count, entries)) = words.split_first() else {
            return;
        };
        for entry in entries.chunks_exact(4).take(count as usize) {
            self.of_id.insert(entry[0], entry[1]);
        }
    }

    fn add_written(&mut self, record: RawRecord<'_>, events: &Events) {
        let Some(&buffer) = events.id_of(record).and_then(|id| self.of_id.get(&id)) else {
            return;
        };
        let (time, sampled) = match Sample::parse(record, events) {
            Some(sample) => (sample.time, Some(sample.tid)),
            None => (events.time_of(record), None),
        };
        // The records that perf makes up have been in no buffer.
        if time != 0 {
            let bytes = record.0.len() as u64;
            self.take(
                buffer,
                Written {
                    bytes,
                    time,
                    sampled,
                },
            );
        }
    }

    fn take(&mut self, buffer: u64, record: Written) {
        let level = self.levels.entry(buffer).or_default();
        if level.round != self.round || level.bytes == 0 {
            let was_read_just_before = level.round + 1 == self.round;
            level.bytes_before = if was_read_just_before { level.bytes } else { 0 };
            level.round = self.round;
            level.bytes = 0;
            level.first = record;
        }
        level.bytes += record.bytes;
        level.period = record.time.saturating_sub(level.last.time);
        level.last = record;
        self.least_size = self
            .least_size
            .max(level.bytes)
            .max(FEWEST_RECORDS * record.bytes);
        self.latest = self.latest.max(record.time);
    }

    fn end_round(&mut self) {
        let mut left = Vec::new();
        for (&buffer, level) in self.suspects() {
            let mut others = self.levels.iter().filter(|(other, _)| **other != buffer);
            if others.any(|(_, other)| level.goes_on_in(other.first)) {
                left.push(buffer);
            }
        }
        self.levels.retain(|buffer, _| !left.contains(buffer));
        self.round += 1;
    }

    /// A buffer's size is a power of two, and the stream does not say which.
    fn may_fill_a_buffer(&self, bytes: u64) -> bool {
        let size = bytes.max(self.least_size).max(PAGE).next_power_of_two();
        size - bytes < MAPPING_RECORD
    }

    /// The buffers that may have been full at their last record, while others have had later ones.
    fn suspects(&self) -> impl Iterator<Item = (&u64, &Level)> {
        self.levels.iter().filter(|(_, level)| {
            let may_be_full = self.may_fill_a_buffer(level.bytes)
                || self.may_fill_a_buffer(level.bytes_before + level.bytes);
            may_be_full && level.last.time < self.latest
        })
    }

    pub fn may_hide_a_loss(&self) -> bool {
        self.suspects().next().is_some()
    }

    /// Forgets what the buffers had, once the loss that they may hide has been allowed for.
    pub fn clear(&mut self) {
        self.levels.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: u64 = 48;

    /// Each round has how many samples perf took out of the buffers 0 and 1, in that order of time. They are of one
    /// thread, which misses `missed` periods at each change of buffer.
    fn may_hide_a_loss(rounds: &[[u64; 2]], bytes: u64, missed: u64) -> bool {
        let mut buffers = Buffers::default();
        let mut time = 0;
        let mut current = 0;
        for round in rounds {
            for (buffer, &samples) in (0..).zip(round) {
                for _ in 0..samples {
                    time += if buffer == current {
                        100
                    } else {
                        100 * (1 + missed)
                    };
                    current = buffer;
                    let sampled = Some(7);
                    buffers.take(
                        buffer,
                        Written {
                            bytes,
                            time,
                            sampled,
                        },
                    );
                }
            }
            buffers.end_round();
        }
        buffers.may_hide_a_loss()
    }

    #[test]
    fn only_a_full_buffer_that_has_fallen_silent_may_hide_a_loss() {
        let cases: [(&[[u64; 2]], bool); 10] = [
            (&[[85, 1]], true),
            (&[[10_922, 0], [0, 1], [0, 1]], true),
            (&[[60, 1]], false),
            (&[[6000, 1]], false),
            // Nothing has run since.
            (&[[85, 0]], false),
            // The next record would have brought the report.
            (&[[85, 1], [1, 1]], false),
            // The buffers have turned out to be larger.
            (&[[85, 1], [0, 200]], false),
            // It filled up while perf was still writing its earlier records.
            (&[[43, 0], [42, 1]], true),
            (&[[43, 0], [0, 1], [42, 1]], false),
            (&[[43, 0], [50, 1]], false),
        ];
        for (rounds, expected) in cases {
            assert_eq!(may_hide_a_loss(rounds, SAMPLE, 5), expected, "{rounds:?}");
            assert!(!may_hide_a_loss(rounds, SAMPLE, 0), "{rounds:?}");
        }
    }

    #[test]
    fn one_large_sample_fills_no_buffer() {
        assert!(!may_hide_a_loss(&[[1, 0], [1, 0], [0, 1]], 65_528, 5));
    }
}
