//! How a recording's times relate to the time of day.
//!
//! perf's clock counts from about the boot, and perf notes the time of day only with `-k`. Otherwise it takes a moment
//! at which we read both clocks in the recording's own boot. `inject` keeps the result in the recording.

use super::Resolver;
use super::coverage::signed;
use crate::base::scan::Scan;
use crate::sys::clock::SECOND;
use std::collections::BTreeSet;
use std::ops::Range;

/// The snapshots of this many of the sampled processes are asked.
const MOST_PROCESSES: usize = 8;

/// A reading that leaves more doubt than this is not used.
const MOST_DOUBT: i64 = 60 * SECOND;

/// perf finishes a file within this time of its last record.
const FINISHING_TIME: i64 = 300 * SECOND;

/// A measured offset is rounded to this, so that two runs agree on it.
const GRAIN: i64 = SECOND / 20;

/// One moment by both clocks.
#[derive(Clone, Copy)]
struct Reading {
    recorded: i64,
    wall: i64,
}

impl Reading {
    /// How long a file took to be `written` after its `last` record, going by this reading.
    fn finishing_time(self, last: i64, written: i64) -> i64 {
        written.saturating_sub(last.saturating_add(self.offset()))
    }

    fn offset(self) -> i64 {
        self.wall.saturating_sub(self.recorded)
    }

    /// A reading from after a suspend, or after the clock was set, puts the last record later than the file's end.
    fn is_plausible(self, last: i64, written: i64) -> bool {
        let drift = (self.recorded.abs_diff(last) / 2000) as i64;
        self.finishing_time(last, written) >= -2 * SECOND - drift
    }
}

/// The offset by the plausible reading that is nearest to the recording's `last` record.
fn nearest_offset(readings: Vec<Reading>, last: i64, written: i64) -> Option<i64> {
    let plausible = readings
        .into_iter()
        .filter(|reading| reading.is_plausible(last, written));
    let nearest = plausible.min_by_key(|reading| reading.recorded.abs_diff(last))?;
    Some(nearest.offset().saturating_add(GRAIN / 2) / GRAIN * GRAIN)
}

impl Resolver<'_> {
    /// What to add to one of the recording's times to get nanoseconds since the epoch.
    pub fn wall_offset(&self) -> Option<i64> {
        let session = &self.session;
        let (_, last) = session.window?;
        if let Some(stated) = session.facts.wall_offset.or(session.findings.wall_offset) {
            return Some(stated);
        }
        let last = signed(last);
        let mut readings = self.readings_of_scans();
        readings.extend(self.reading_now(last));
        nearest_offset(readings, last, session.written)
    }

    /// The time from the recording's first record to its last, in nanoseconds since the epoch.
    pub fn wall_span(&self) -> Option<Range<i64>> {
        let (first, last) = self.session.window?;
        let offset = self.wall_offset()?;
        let end = signed(last).saturating_add(1);
        Some(signed(first).saturating_add(offset)..end.saturating_add(offset))
    }

    /// A scan of one of the recorded processes is from the recording's boot, whichever that is.
    fn readings_of_scans(&self) -> Vec<Reading> {
        let mut readings = Vec::new();
        let mut asked = BTreeSet::new();
        for (key, count) in self.session.sample_counts.roughly() {
            if asked.len() == MOST_PROCESSES {
                break;
            }
            if !asked.insert(key.pid) {
                continue;
            }
            let (Some(space), _) = self.timeline().space_at(key.pid, count.first) else {
                continue;
            };
            for snapshot in self.own_snapshots(space) {
                // A scan that did not measure perf's clock goes by how that stands now.
                let is_of_this_boot = self.is_of_this_boot(&snapshot);
                for scan in &snapshot.scans {
                    if scan.is_randomized() && (is_of_this_boot || scan.perf_offset.is_some()) {
                        readings.extend(self.reading_of(scan));
                    }
                }
            }
        }
        readings
    }

    /// The clocks as they stand now, if the file's own time shows that it is from this boot.
    fn reading_now(&self, last: i64) -> Option<Reading> {
        let clocks = self.clocks();
        let now = self.reading_of(&Scan {
            time: clocks.now,
            wall: Some(clocks.wall),
            ..Scan::default()
        })?;
        let is_of_this_boot =
            now.finishing_time(last, self.session.written) < FINISHING_TIME && self.is_local();
        is_of_this_boot.then_some(now)
    }

    fn reading_of(&self, scan: &Scan) -> Option<Reading> {
        let moment = self.clocks().of_scan(scan);
        if moment.latest.saturating_sub(moment.earliest) > MOST_DOUBT {
            return None;
        }
        Some(Reading {
            recorded: signed(moment.likeliest()),
            wall: scan.wall?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nearest_reading_counts_unless_it_contradicts_the_file_s_time() {
        // The last record is at 100 s, and the file was finished at 5,100 s by the wall clock.
        let offset = |readings: &[(i64, i64)]| {
            let mut all = Vec::new();
            for &(recorded, wall) in readings {
                all.push(Reading {
                    recorded: recorded * SECOND,
                    wall: wall * SECOND + 1000,
                });
            }
            nearest_offset(all, 100 * SECOND, 5100 * SECOND)
        };
        assert_eq!(offset(&[(10, 5009), (101, 5101)]), Some(5000 * SECOND));
        assert_eq!(offset(&[(10, 5009), (101, 8701)]), Some(4999 * SECOND));
        assert_eq!(offset(&[(101, 8701)]), None);
    }
}
