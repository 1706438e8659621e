//! The times of scans, files and JITs, by a recording's clock.
//!
//! No two clocks agree exactly, so each time becomes a [`Moment`]: the earliest and the latest that it can be.

use crate::base::scan::Scan;
use crate::sys::clock::{SECOND, TICK};
use std::ops::Range;

/// How well the distance between two clocks can be measured.
const MEASURING_ERROR: i64 = SECOND / 20_000;

/// The clocks as they stand now.
#[derive(Clone, Copy)]
pub(crate) struct Clocks {
    /// The clock of our scans.
    pub now: i64,
    pub wall: i64,
    /// How far the recording's clock is ahead of `now`, if that can be measured.
    pub offset: Option<i64>,
    /// The recording's clock, unless that is perf's default.
    pub id: Option<i32>,
    /// By how much a reading of the recording's clock may be off.
    pub precision: i64,
}

/// A time by the recording's clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Moment {
    pub earliest: i64,
    pub latest: i64,
}

impl Moment {
    fn exactly(time: i64) -> Self {
        Self {
            earliest: time,
            latest: time,
        }
    }

    fn plus(self, time: i64, doubt: i64) -> Self {
        Self {
            earliest: self.earliest.saturating_add(time).saturating_sub(doubt),
            latest: self.latest.saturating_add(time).saturating_add(doubt),
        }
    }

    pub fn bounds(self) -> Range<u64> {
        self.earliest.max(0) as u64..self.latest.max(0) as u64
    }

    pub fn likeliest(self) -> u64 {
        self.earliest.midpoint(self.latest).max(1) as u64
    }
}

/// How far two clocks may drift apart in this time.
fn drift(elapsed: i64) -> i64 {
    elapsed.saturating_abs() / 10_000
}

impl Clocks {
    pub fn of_scan(&self, scan: &Scan) -> Moment {
        let offset_then = match self.id {
            None => scan.perf_offset,
            Some(libc::CLOCK_MONOTONIC) => scan.monotonic_offset,
            Some(libc::CLOCK_MONOTONIC_RAW) => Some(0),
            Some(_) => None,
        };
        let time = Moment::exactly(scan.time).plus(0, self.precision);
        match (offset_then, self.offset) {
            (Some(offset), _) => time.plus(offset, MEASURING_ERROR),
            (None, Some(offset_now)) => {
                let age = self.now.saturating_sub(scan.time);
                time.plus(offset_now, MEASURING_ERROR + drift(age))
            }
            // Both clocks count from about the boot.
            (None, None) => time.plus(0, SECOND + drift(scan.time)),
        }
    }

    /// A time by the clock of our scans, going by a scan near it.
    pub fn of_ours(&self, time: i64, scan: &Scan) -> Moment {
        let elapsed = time.saturating_sub(scan.time);
        self.of_scan(scan).plus(elapsed, drift(elapsed))
    }

    /// The same for CLOCK_MONOTONIC.
    pub fn of_monotonic(&self, time: i64, scan: Option<&Scan>) -> Option<Moment> {
        if self.id == Some(libc::CLOCK_MONOTONIC) {
            return Some(Moment::exactly(time));
        }
        let scan = scan?;
        Some(self.of_ours(time.saturating_sub(scan.monotonic_offset?), scan))
    }

    /// When a file got the time `stamp`, going by the scan that read it, or else by the clocks as they stand now.
    pub fn of_file(&self, stamp: i64, scan: Option<&Scan>) -> Moment {
        let now = Scan {
            time: self.now,
            wall: Some(self.wall),
            ..Scan::default()
        };
        let scan = match scan {
            Some(scan) if scan.wall.is_some() => scan,
            _ => &now,
        };
        let elapsed = stamp.saturating_sub(scan.wall.unwrap_or(self.wall));
        self.of_scan(scan)
            .plus(elapsed.saturating_add(TICK / 2), drift(elapsed) + TICK / 2)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_coarse_clock_widens_the_doubt_on_both_sides() {
        let scan = Scan {
            time: SECOND,
            perf_offset: Some(7),
            ..Scan::default()
        };
        for precision in [0, 4_000_000] {
            let clocks = Clocks {
                now: SECOND,
                wall: 0,
                offset: None,
                id: None,
                precision,
            };
            let doubt = MEASURING_ERROR + precision;
            let moment = clocks.of_scan(&scan);
            assert_eq!(moment.earliest, SECOND + 7 - doubt);
            assert_eq!(moment.latest, SECOND + 7 + doubt);
        }
    }
}
