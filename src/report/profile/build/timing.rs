//! Works out which part of a recording's time a profile covers.

use crate::perfdata::recording::Session;
use crate::perfdata::recording::timeline::LATEST;
use std::ops::Range;
use std::ops::RangeInclusive;

/// The times of the first and the last sample, if the samples have timestamps.
pub(super) fn sample_times(session: &Session) -> Option<RangeInclusive<u64>> {
    let mut times: Option<RangeInclusive<u64>> = None;
    for (_, count) in session.sample_counts.roughly() {
        if count.last >= LATEST {
            continue;
        }
        times = Some(match times {
            Some(times) => count.first.min(*times.start())..=count.last.max(*times.end()),
            None => count.first..=count.last,
        });
    }
    times
}

/// The `wanted` times that are within a span by the wall clock, which is `offset` ahead. `None` stands for `all`.
pub(super) fn within_span(
    wanted: Option<Vec<RangeInclusive<u64>>>,
    all: &RangeInclusive<u64>,
    span: &Range<i64>,
    offset: i64,
) -> Option<Vec<RangeInclusive<u64>>> {
    let first = span.start.saturating_sub(offset).max(0) as u64;
    let end = span.end.saturating_sub(offset).max(0) as u64;
    if first <= *all.start() && *all.end() < end {
        return wanted;
    }
    let mut ranges = Vec::new();
    for range in wanted.unwrap_or(vec![0..=u64::MAX]) {
        if *range.start() < end && first <= *range.end() {
            ranges.push(first.max(*range.start())..=(end - 1).min(*range.end()));
        }
    }
    Some(ranges)
}

/// The time that a profile covers, in nanoseconds.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct CoveredTime {
    /// How long before the end of the recording it starts.
    pub before_end: i64,
    /// Its length, without the gaps between the wanted ranges.
    pub duration: i64,
    /// From its start to its end, by the recording's clock. `None` if it is no time at all.
    pub time: Option<Range<i64>>,
}

impl CoveredTime {
    /// The part of the `wanted` ranges that is within a recording from `first` to `last`.
    pub fn of(wanted: &[RangeInclusive<u64>], first: u64, last: u64) -> Self {
        let mut before_end = None;
        let mut duration = 0i64;
        let mut time: Option<Range<i64>> = None;
        for range in wanted {
            let start = (*range.start()).clamp(first, last);
            let end = (*range.end()).clamp(first, last);
            before_end = before_end.max(Some((last - start) as i64));
            duration = duration.saturating_add(end.saturating_sub(start) as i64);
            if *range.start() <= last && first <= *range.end() {
                let earlier = time.unwrap_or(start as i64..end as i64);
                time = Some(earlier.start.min(start as i64)..earlier.end.max(end as i64));
            }
        }
        Self {
            before_end: before_end.unwrap_or(0),
            duration,
            time,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_wanted_time_within_the_recording_counts() {
        for (wanted, before_end, duration, time) in [
            (vec![0..=u64::MAX], 100, 100, Some(100..200)),
            (vec![150..=160, 120..=130], 80, 20, Some(120..160)),
            (vec![300..=400], 0, 0, None),
        ] {
            assert_eq!(
                CoveredTime::of(&wanted, 100, 200),
                CoveredTime {
                    before_end,
                    duration,
                    time
                }
            );
        }
    }

    #[test]
    fn a_span_by_the_wall_clock_narrows_the_wanted_times() {
        let within = |wanted, span| within_span(wanted, &(100..=200), &span, 1000);
        assert_eq!(within(None, i64::MIN..1201), None);
        assert_eq!(within(None, 1150..1200), Some(vec![150..=199]));
        assert_eq!(
            within(Some(vec![0..=120, 140..=160]), 1150..i64::MAX),
            Some(vec![150..=160])
        );
        assert_eq!(within(None, i64::MIN..5), Some(vec![]));
    }
}
