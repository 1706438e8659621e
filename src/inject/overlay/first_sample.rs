//! The earliest sample in each range of addresses that needs a record of ours.

use crate::base::addr::{FileOffset, ProcessAddr, Span};
use crate::base::id::Pid;
use crate::base::text::Name;
use crate::inject::plan::HIDDEN_MEMORY;
use crate::perfdata::CpuMode;
use crate::perfdata::record::Mmap;
use crate::perfdata::recording::timeline::{AddressSpaceId, Hit, MapId, Origin};
use crate::perfdata::sample::Sample;
use crate::resolve::Resolver;
use rustc_hash::FxHashMap;

/// Where a record must go for perf to take it in just before a sample. The earlier of two is the lesser.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct FirstSample {
    pub time: u64,
    pub origin: Origin,
    pub pid: Pid,
    pub tid: Pid,
}

impl FirstSample {
    pub fn of(sample: &Sample<'_>, origin: Origin) -> Self {
        Self {
            time: sample.time,
            origin,
            pid: sample.pid,
            tid: sample.tid,
        }
    }

    /// The fields that end a record of this sample's thread and time.
    pub fn trailer(self, resolver: &Resolver<'_>) -> Vec<u8> {
        let events = &resolver.session.facts.events;
        events.trailer(self.pid, self.tid, self.time)
    }
}

/// A part of a mapping that needs a record before a sample.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Need {
    pub sample: FirstSample,
    pub span: Span<ProcessAddr>,
    pub mapping: MapId,
    pub space: AddressSpaceId,
}

impl Need {
    /// A record that leaves perf no names for the range.
    pub fn nameless_record(&self, resolver: &Resolver<'_>) -> Mmap {
        let mut record = Mmap::new(
            self.sample.pid,
            CpuMode::User,
            self.span,
            FileOffset(self.span.start.0),
            Name::new(HIDDEN_MEMORY),
            &self.sample.trailer(resolver),
        );
        record.tid = self.sample.tid;
        record
    }
}

/// Samples come in no order, so this keeps the earliest so far for each range.
#[derive(Default)]
pub(super) struct Needs(FxHashMap<(AddressSpaceId, Hit), FirstSample>);

impl Needs {
    #[inline]
    pub fn add(&mut self, space: AddressSpaceId, range: Hit, sample: FirstSample) {
        let first = self.0.entry((space, range)).or_insert(sample);
        *first = sample.min(*first);
    }

    /// Empties the table, and returns its needs, the earliest first.
    pub fn take(&mut self) -> Vec<Need> {
        let mut needs = Vec::with_capacity(self.0.len());
        for ((space, range), sample) in self.0.drain() {
            if let Some(mapping) = range.owner {
                needs.push(Need {
                    sample,
                    span: range.span,
                    mapping,
                    space,
                });
            }
        }
        needs.sort_unstable();
        needs
    }
}
