//! What the records of a recording add up to.

use super::deferred::Deferred;
use super::findings::Findings;
use super::picks::StackPicks;
use super::sample_counts::SampleCounts;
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
    /// The place just before the first sample.
    pub before_samples: Option<Origin>,
    /// The changes that are not on the timeline yet, each with its time.
    pending: Vec<(u64, Origin, Change)>,
}

impl Session {
    #[inline]
    pub fn take_in(&mut self, record: RawRecord<'_>, part: usize, position: u64) {
        let origin = Origin::of(record, part, position);
        if record.kind() == kind::SAMPLE {
            self.samples += 1;
            if let Some(sample) = Sample::parse(record, &self.facts.events) {
                self.sample_counts.add(&sample);
                self.picks.offer(&sample);
                self.before_samples.get_or_insert(origin.just_before());
                self.widen_window(sample.time);
            }
        } else if let Some(change) = Change::parse(record) {
            let time = self.facts.events.time_of(record);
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

    /// Puts what has been taken in on the timeline.
    pub fn settle(&mut self) {
        self.sample_counts.settle();
        let has_timestamps = self.window.is_some();
        self.timeline
            .extend(mem::take(&mut self.pending), has_timestamps);
    }
}
