//! What the records of a recording add up to.

use super::deferred::Deferred;
use super::spots::Spots;
use super::timeline::{Origin, Timeline};
use crate::id::{Container, Pid};
use crate::perfdata::features::Facts;
use crate::perfdata::record::Change;
use crate::perfdata::sample::Sample;
use crate::perfdata::{Raw, kind};

/// The container of each pid, from each time on.
pub(crate) type Containers = std::collections::BTreeMap<Pid, Vec<(u64, Option<Container>)>>;

#[derive(Default)]
pub(crate) struct Session {
    pub facts: Facts,
    pub timeline: Timeline,
    /// The earliest and the latest timestamp.
    pub window: Option<(u64, u64)>,
    /// When the recording was finished, by the wall clock, or later.
    pub written: i64,
    /// The user who made it, if it is a file.
    pub owner: Option<u32>,
    /// What its pack says of containers.
    pub containers: Containers,
    pub samples: u64,
    pub spots: Spots,
    pub deferred: Deferred,
    /// The place just before the first sample.
    pub before_samples: Option<Origin>,
    pending: Vec<(u64, Origin, Change)>,
}

impl Session {
    #[inline]
    pub fn take_in(&mut self, record: Raw<'_>, part: usize, position: u64) {
        let time = if record.kind() == kind::SAMPLE {
            self.samples += 1;
            let Some(sample) = Sample::parse(record, &self.facts.events) else { return };
            self.spots.add(&sample);
            self.before_samples.get_or_insert(Origin { part, position, size: 0 });
            sample.time
        } else if let Some(change) = Change::parse(record) {
            let time = self.facts.events.time_of(record);
            self.pending.push((time, Origin { part, position, size: record.0.len() }, change));
            time
        } else if record.kind() == kind::CALLCHAIN_DEFERRED {
            self.deferred.add(record, &self.facts.events);
            0
        } else {
            self.facts.learn(record);
            0
        };
        if time != 0 && time != u64::MAX {
            self.window = Some(self.window.map_or((time, time), |(first, last)| (first.min(time), last.max(time))));
        }
    }

    /// Puts what has been taken in on the timeline.
    pub fn settle(&mut self) {
        self.spots.settle();
        self.timeline.extend(std::mem::take(&mut self.pending), self.window.is_some());
    }
}
