//! Relates the timestamps of a jitdump to the clock of a recording.
//!
//! The writer may be in a time namespace or a sandbox, so its CLOCK_MONOTONIC need not be ours.

use super::records::{self, CodeRecord};
use crate::base::scan::Scan;
use crate::runtimes::log::{Arrival, Text};
use crate::runtimes::scope::{LogScope, first_arrival_with};
use crate::sys::clock::SECOND;
use std::ops::Range;

/// The least and the most by which the writer's clock can be ahead of our CLOCK_MONOTONIC.
type Skew = Range<i64>;

const NO_SKEW: Skew = 0..0;
/// gVisor steers its guests' clock, so the skew changes by up to this much as they run.
const DRIFT: i64 = SECOND / 1000;
/// A record is stamped up to this long before it is written, which makes the skew seem smaller than it is.
const WRITE_DELAY: i64 = SECOND / 100;

/// `None` if the timestamps are of no use. `records` are in the order of the file.
pub(super) fn skew(text: &Text, records: &[CodeRecord], scope: &LogScope<'_>) -> Option<Skew> {
    if records::counts_cycles(&text.bytes) {
        return None;
    }
    if let Some(known) = text.facts.skew {
        return Some(known..known);
    }
    measured_skew(text, records).or_else(|| assumed_skew(text, records, scope))
}

/// Works out the skew from when the records were seen to arrive.
fn measured_skew(text: &Text, records: &[CodeRecord]) -> Option<Skew> {
    let mut bounds = Vec::new();
    for series in &text.series {
        for pair in series.windows(2) {
            bounds.extend(skew_at_arrival(&pair[0], &pair[1], records));
        }
    }
    let least = bounds.iter().map(|skew| skew.start).max()?;
    // A record may be stamped long before it is written, and then its upper bound is too low to be true.
    let upper_bounds = bounds.iter().map(|skew| skew.end);
    let most = upper_bounds.filter(|&most| most >= least).min()?;
    Some(least.saturating_sub(DRIFT)..most.saturating_add(DRIFT + WRITE_DELAY))
}

/// What the last record that came with `arrival` says about the skew, if any came.
fn skew_at_arrival(previous: &Arrival, arrival: &Arrival, records: &[CodeRecord]) -> Option<Skew> {
    let arrived = records.partition_point(|record| record.end as u64 <= arrival.end);
    let last = records[..arrived].last()?;
    if last.end as u64 <= previous.end {
        return None;
    }
    let monotonic_offset = arrival.clocks.monotonic_offset?;
    let stamped = last.timestamp.saturating_sub(monotonic_offset);
    Some(stamped.saturating_sub(arrival.by)..stamped.saturating_sub(arrival.after?))
}

/// With nothing else to go by, the writer's clock is taken for ours if that puts the records beside the samples.
fn assumed_skew(text: &Text, records: &[CodeRecord], scope: &LogScope<'_>) -> Option<Skew> {
    let first = stamped_time(records.first()?, &NO_SKEW, text, scope)?.end;
    let last = stamped_time(records.last()?, &NO_SKEW, text, scope)?.start;
    let samples = scope.samples.as_ref()?;
    let is_plausible = first >= scope.life.start && first <= samples.end && last >= samples.start;
    is_plausible.then_some(NO_SKEW)
}

/// The earliest and the latest that a record's timestamp can be by the recording's clock.
pub(super) fn stamped_time(
    record: &CodeRecord,
    skew: &Skew,
    text: &Text,
    scope: &LogScope<'_>,
) -> Option<Range<u64>> {
    let clocks = clocks_at_arrival(record, text);
    let earliest = (scope.of_monotonic)(clocks, record.timestamp.saturating_sub(skew.end))?;
    let latest = (scope.of_monotonic)(clocks, record.timestamp.saturating_sub(skew.start))?;
    Some(earliest.start..latest.end)
}

/// How the clocks stood when a record was first seen, or else when a watcher last read the file.
fn clocks_at_arrival<'a>(record: &CodeRecord, text: &'a Text) -> Option<&'a Scan> {
    let arrivals = text.series.iter().filter_map(|series| {
        let own = series.get(first_arrival_with(series, record.end));
        own.or(series.last())
    });
    Some(&arrivals.min_by_key(|arrival| arrival.by)?.clocks)
}
