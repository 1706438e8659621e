//! Works out which part of a recording's time a profile covers.

use crate::perfdata::recording::Session;
use crate::perfdata::recording::timeline::LATEST;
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

/// The time that a profile covers, in nanoseconds.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct CoveredTime {
    /// How long before the end of the recording it starts.
    pub before_end: i64,
    /// Its length, without the gaps between the wanted ranges.
    pub duration: i64,
}

impl CoveredTime {
    /// The part of the `wanted` ranges that is within a recording from `first` to `last`.
    pub fn of(wanted: &[RangeInclusive<u64>], first: u64, last: u64) -> Self {
        let mut before_end = None;
        let mut duration = 0i64;
        for range in wanted {
            let start = (*range.start()).clamp(first, last);
            let end = (*range.end()).clamp(first, last);
            before_end = before_end.max(Some((last - start) as i64));
            duration = duration.saturating_add(end.saturating_sub(start) as i64);
        }
        Self {
            before_end: before_end.unwrap_or(0),
            duration,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_wanted_time_within_the_recording_counts() {
        for (wanted, before_end, duration) in [
            (vec![0..=u64::MAX], 100, 100),
            (vec![150..=160, 120..=130], 80, 20),
            (vec![300..=400], 0, 0),
        ] {
            assert_eq!(
                CoveredTime::of(&wanted, 100, 200),
                CoveredTime {
                    before_end,
                    duration
                }
            );
        }
    }
}
