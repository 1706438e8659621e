//! What the records of a recording add up to.

use super::deferred::Deferred;
use super::findings::Findings;
use super::picks::StackPicks;
use super::sample_counts::{SampleCounts, SampleKey};
use super::timeline::{Origin, Timeline};
use crate::perfdata::features::RecordingInfo;
use crate::perfdata::record::Change;
use crate::perfdata::sample::Sample;
use crate::perfdata::{RawRecord, kind};
use std::mem;

/// Records go in through [`Session::take_in`], in the order of the file. [`Session::settle`] then puts them in the
/// order of time. A stream does that once for each batch.
#[derive(Default)]
pub(crate) struct Session {
    pub facts: RecordingInfo,
    pub timeline: Timeline,
    /// The earliest and the latest timestamp.
    pub window: Option<(u64, u64)>,
    /// When the recording was finished, by the wall clock, or later.
    pub written: i64,
    /// The user who made it, if it is a file.
    pub owner: Option<u32>,
    /// What an earlier `inject` found out.
    pub findings: Findings,
    pub samples: u64,
    pub sample_counts: SampleCounts,
    pub picks: StackPicks,
    pub deferred: Deferred,
    /// The first sample in the file, with its time. A copy has the same one, even if it is injected or cut short.
    pub first_sample: Option<(SampleKey, u64)>,
    /// The place just before the first sample.
    pub before_samples: Option<Origin>,
    /// Whether perf has described a process only after the samples, as with `--tail-synthesize`.
    is_described_late: bool,
    /// The changes that are not on the timeline yet, each with its time.
    pending: Vec<(u64, Origin, Change)>,
}

impl Session {
    #[inline]
    pub fn take_in(&mut self, record: RawRecord<'_>, part: usize, position: u64) {
        let origin = Origin::of(record, part, position);
        self.timeline.losses.recorded_bytes += origin.size as u64;
        if record.kind() == kind::SAMPLE {
            self.samples += 1;
            if let Some(sample) = Sample::parse(record, &self.facts.events) {
                self.sample_counts.add(&sample);
                self.picks.offer(&sample);
                self.first_sample
                    .get_or_insert((SampleKey::of(&sample), sample.time));
                self.before_samples.get_or_insert(origin.just_before());
                self.widen_window(sample.time);
            }
        } else if let Some(change) = Change::parse(record) {
            let time = self.facts.events.time_of(record);
            self.is_described_late |=
                time == 0 && self.samples > 0 && matches!(change, Change::Mmap(_));
            self.pending.push((time, origin, change));
            self.widen_window(time);
        } else if record.kind() == kind::CALLCHAIN_DEFERRED {
            self.deferred.add(record, &self.facts.events);
        } else {
            self.facts.learn(record);
        }
    }

    #[inline]
    fn widen_window(&mut self, time: u64) {
        // These are the times of a synthesized record and of a sample without a timestamp.
        if time == 0 || time == u64::MAX {
            return;
        }
        let (first, last) = self.window.unwrap_or((time, time));
        self.window = Some((first.min(time), last.max(time)));
    }

    /// The latest timestamp so far, or 0.
    pub fn latest(&self) -> u64 {
        self.window.map_or(0, |(_, latest)| latest)
    }

    /// Puts what has been taken in on the timeline.
    pub fn settle(&mut self) {
        self.sample_counts.settle();
        let has_timestamps = self.facts.events.have_timestamps();
        let losses = &mut self.timeline.losses;
        losses.has_own_buffer_size = self.facts.options.sizes_buffers;
        losses.misses_mappings =
            self.facts.misses_mappings() || (has_timestamps && self.is_described_late);
        self.timeline
            .extend(mem::take(&mut self.pending), has_timestamps);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::perfdata::attr::field::{IP, TID, TIME};
    use crate::perfdata::{pair, put_record, words};

    #[test]
    fn a_fork_that_perf_synthesized_inherits_nothing_even_before_a_stream_s_first_sample() {
        let mut session = Session::default();
        let attr = words(&[0, 0, 1, IP | TID | TIME, 0, 1 << 18]);
        session.facts.events.add(&attr, [].into_iter());
        for (child, time, has_space) in [(2, 0, false), (3, 10, true)] {
            let mut record = Vec::new();
            let fork = words(&[pair(child, 1), pair(child, 1), time, pair(1, 1), time]);
            put_record(&mut record, kind::FORK, 0, &[&fork]);
            session.take_in(RawRecord(&record), 0, 0);
            session.settle();
            let (space, _) = session.timeline.space_at(child, 20);
            assert_eq!(space.is_some(), has_space);
        }
    }
}
