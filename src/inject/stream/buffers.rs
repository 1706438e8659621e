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
use crate::perfdata::attr::Events;
use crate::perfdata::{RawRecord, kind};
use rustc_hash::FxHashMap;

/// A buffer counts as full if it has less room than the longest record of a mapping, and less than an eighth of its size.
const LONGEST_MAPPING_RECORD: u64 = libc::PATH_MAX as u64 + 128;

/// What perf has last taken out of one buffer.
#[derive(Default)]
struct Level {
    round: u64,
    bytes: u64,
    /// What it took in the round just before. That space is not free until perf has written those records.
    bytes_before: u64,
    last_time: u64,
}

#[derive(Default)]
pub(super) struct Buffers {
    /// The buffer of each ID that records carry.
    of_id: FxHashMap<u64, u64>,
    levels: FxHashMap<u64, Level>,
    round: u64,
    /// The most that perf has taken out of a buffer at once. All buffers have one size, which is at least this.
    most_taken: u64,
    latest: u64,
}

impl Buffers {
    pub fn add(&mut self, record: RawRecord<'_>, events: &Events) {
        match record.kind() {
            kind::FINISHED_ROUND => self.round += 1,
            kind::ID_INDEX => self.add_ids(record),
            _ => {
                if let Some((id, time)) = events.source_of(record)
                    && let Some(&buffer) = self.of_id.get(&id)
                {
                    self.take(buffer, record.0.len() as u64, time);
                }
            }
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

    fn take(&mut self, buffer: u64, bytes: u64, time: u64) {
        let level = self.levels.entry(buffer).or_default();
        if level.round != self.round {
            let was_read_just_before = level.round + 1 == self.round;
            *level = Level {
                round: self.round,
                bytes_before: if was_read_just_before { level.bytes } else { 0 },
                ..Level::default()
            };
        }
        level.bytes += bytes;
        level.last_time = level.last_time.max(time);
        self.most_taken = self.most_taken.max(level.bytes);
        self.latest = self.latest.max(time);
    }

    /// A buffer's size is a power of two, and the stream does not say which.
    fn may_fill_a_buffer(&self, bytes: u64) -> bool {
        let size = bytes.max(self.most_taken).max(PAGE).next_power_of_two();
        size - bytes < LONGEST_MAPPING_RECORD.min(size / 8)
    }

    /// Whether a buffer may have been full at its last record, and others have had later ones.
    pub fn may_hide_a_loss(&self) -> bool {
        self.levels.values().any(|level| {
            let may_be_full = self.may_fill_a_buffer(level.bytes)
                || self.may_fill_a_buffer(level.bytes_before + level.bytes);
            may_be_full && level.last_time < self.latest
        })
    }

    /// Forgets what the buffers had, once the loss that they may hide has been allowed for.
    pub fn clear(&mut self) {
        self.levels.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each round has what perf took out of the buffers 0 and 1, in that order of time.
    fn may_hide_a_loss(rounds: &[[u64; 2]]) -> bool {
        let mut buffers = Buffers::default();
        for round in rounds {
            for (buffer, &bytes) in round.iter().enumerate() {
                if bytes > 0 {
                    buffers.take(buffer as u64, bytes, buffers.latest + 1);
                }
            }
            buffers.round += 1;
        }
        buffers.may_hide_a_loss()
    }

    #[test]
    fn only_a_full_buffer_that_has_fallen_silent_may_hide_a_loss() {
        let cases: [(&[[u64; 2]], bool); 10] = [
            (&[[4080, 48]], true),
            (&[[524_280, 0], [0, 48], [0, 48]], true),
            (&[[3000, 48]], false),
            (&[[300_000, 48]], false),
            // Nothing has run since.
            (&[[4080, 0]], false),
            // The next record would have brought the report.
            (&[[4080, 48], [48, 48]], false),
            // The buffers have turned out to be larger.
            (&[[4080, 48], [0, 9000]], false),
            // It filled up while perf was still writing its earlier records.
            (&[[2064, 0], [2016, 48]], true),
            (&[[2064, 0], [0, 48], [2016, 48]], false),
            (&[[2064, 0], [2400, 48]], false),
        ];
        for (rounds, expected) in cases {
            assert_eq!(may_hide_a_loss(rounds), expected, "{rounds:?}");
        }
    }
}
