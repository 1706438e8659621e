//! Relates the times at which a log was read to the clock of a recording.

use super::log::{Arrival, Text};
use crate::base::addr::{ProcessAddr, Span};
use crate::base::scan::Scan;
use crate::symbols::demangle::Demangle;
use std::ops::Range;

/// The earliest and the latest that a time can be by the recording's clock, if the two clocks can be related.
type Bounds = Option<Range<u64>>;

/// Whether a process's logs have all the code that it made. If not, unlisted code may be where a listed function was.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Completeness {
    Complete,
    Partial,
}

/// When a runtime writes a line to its map.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Delivery {
    /// Before it runs the function, unless a write shows otherwise.
    #[default]
    Prompt,
    /// Probably as promptly, and at the latest with its next write.
    Unknown,
    /// At any later time.
    HeldBack,
}

/// The recording and the address space that logs are read for.
pub(crate) struct LogScope<'a> {
    /// The life of the address space. A process keeps its logs across an exec.
    pub life: Range<u64>,
    pub listing: Completeness,
    pub delivery: Delivery,
    /// Whether any sample is in a range of addresses.
    pub is_sampled: &'a dyn Fn(Span<ProcessAddr>) -> bool,
    /// The time of the samples, if the writer may be taken to have had our clock.
    pub samples: Bounds,
    pub has_stacks: bool,
    pub demangle: Demangle,
    /// Converts a time by the clock of our scans, given a scan that shows how the clocks stood.
    pub of_ours: &'a dyn Fn(&Scan, i64) -> Bounds,
    /// Converts a time by CLOCK_MONOTONIC in the same way.
    pub of_monotonic: &'a dyn Fn(Option<&Scan>, i64) -> Bounds,
}

impl LogScope<'static> {
    /// For a live process. There is no recording, so the clock of our scans stands in for its clock.
    pub const NOW: Self = Self {
        life: 0..u64::MAX,
        listing: Completeness::Complete,
        delivery: Delivery::Prompt,
        is_sampled: &|_| false,
        samples: None,
        has_stacks: false,
        demangle: Demangle::Short,
        of_ours: &|_, time| Some(time.max(0) as u64..time.max(0) as u64),
        of_monotonic: &|_, _| None,
    };
}

/// The index of the first arrival that has the bytes up to `end`, or the length of `series` if none has.
pub(super) fn first_arrival_with(series: &[Arrival], end: usize) -> usize {
    series.partition_point(|arrival| arrival.end < end as u64)
}

/// The arrival whose start is the earliest time at which the entry that ends at `end` can have been made.
///
/// That is usually the one that brought the entry. But a writer that stops in the middle of an entry has a buffer,
/// which it has been filling since its previous write.
fn earliest_arrival_for(
    series: &[Arrival],
    end: usize,
    is_between_entries: impl Fn(usize) -> bool,
) -> &Arrival {
    let own = first_arrival_with(series, end).min(series.len() - 1);
    let previous_end = series[own.saturating_sub(1)].end;
    let previous_write = series[..own].partition_point(|arrival| arrival.end < previous_end);
    let is_unbuffered = is_between_entries(series[previous_write].end as usize)
        && is_between_entries(series[own].end as usize);
    if is_unbuffered {
        &series[own]
    } else {
        &series[previous_write]
    }
}

impl LogScope<'_> {
    /// The earliest that the bytes of an arrival can have been written, by the recording's clock.
    pub(super) fn arrived_after(&self, arrival: &Arrival) -> Option<u64> {
        Some((self.of_ours)(&arrival.clocks, arrival.after?)?.start)
    }

    /// The latest that they can have been written.
    pub(super) fn arrived_by(&self, arrival: &Arrival) -> Option<u64> {
        Some((self.of_ours)(&arrival.clocks, arrival.by)?.end)
    }

    /// When the entry that ends at the offset `end` was made. Each watcher of the log narrows that down.
    pub(super) fn written(
        &self,
        text: &Text,
        end: usize,
        is_between_entries: impl Fn(usize) -> bool,
    ) -> Range<u64> {
        let mut by = u64::MAX;
        for series in &text.series {
            if let Some(arrival) = series.get(first_arrival_with(series, end))
                && let Some(time) = self.arrived_by(arrival)
            {
                by = by.min(time);
            }
        }
        let mut after = 0;
        for series in &text.series {
            let arrival = earliest_arrival_for(series, end, &is_between_entries);
            // When a file is written again with the same start, those bytes arrive twice. The first time counts.
            if let Some(time) = self.arrived_after(arrival)
                && time <= by
            {
                after = after.max(time);
            }
        }
        after..by
    }

    /// Until when a log is known to have all that this address space had listed. Later, a function that is not in it
    /// may have taken any address.
    pub(super) fn known_until(&self, text: &Text) -> u64 {
        let Some(first_seen) = self.first_seen(text) else {
            return u64::MAX;
        };
        // The process has run another program since, which may have written this log in place of the first one's.
        if first_seen > self.life.end {
            return 0;
        }
        if self.may_hold_lines_back(text) {
            let last_write = self.written(text, text.bytes.len(), |_| true);
            // What was there when the file was first seen has only the file's own time.
            return match last_write.start {
                0 => last_write.end,
                earliest => earliest,
            };
        }
        if text.facts.is_final {
            return u64::MAX;
        }
        self.last_read(text).unwrap_or(first_seen)
    }

    /// Whether the writer of a map may have had more lines since its last write. A full buffer ends in the middle of one.
    fn may_hold_lines_back(&self, text: &Text) -> bool {
        text.is_runtime_s_map()
            && (self.delivery == Delivery::HeldBack || !text.bytes.ends_with(b"\n"))
    }

    /// Until when the first watcher of a log read it without a break. A longer file that starts alike, and that was
    /// seen to take its place, is no break.
    pub(super) fn watched_until(&self, text: &Text) -> u64 {
        let mut all: Vec<&Vec<Arrival>> = text.series.iter().collect();
        all.sort_by_key(|series| series[0].by);
        let mut until = None;
        let mut size = 0;
        for series in all {
            let came = self.arrived_after(&series[0]);
            let final_size = series[series.len() - 1].end;
            if size == 0 || (came.is_some() && final_size > size) {
                until = until.max(self.last_poll(series));
                size = final_size;
            }
        }
        until.unwrap_or(0)
    }

    fn last_poll(&self, series: &[Arrival]) -> Option<u64> {
        series
            .iter()
            .rev()
            .find_map(|poll| self.arrived_after(poll))
    }

    fn first_seen(&self, text: &Text) -> Option<u64> {
        let all = text.series.iter();
        all.filter_map(|series| self.arrived_by(&series[0])).min()
    }

    fn last_read(&self, text: &Text) -> Option<u64> {
        let all = text.series.iter();
        all.filter_map(|series| self.last_poll(series)).max()
    }
}
