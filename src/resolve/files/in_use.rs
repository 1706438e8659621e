//! What a file's times say about the bytes that a mapping had.
//!
//! A file's content has a lifetime too, from its last change until someone reads it. It is the mapping's content if
//! that time overlaps the time in which the mapping was in use, since nobody rewrites a file while it is mapped.
//!
//! ```text
//! the mapping       [ made ........ last sample ]
//! its inode                  [ changed .................. read ]      time →
//! ```

use super::rules::History;
use crate::base::id::FileTimes;
use crate::base::scan::Scan;
use crate::perfdata::recording::timeline::MapId;
use crate::resolve::Resolver;
use crate::resolve::clocks::Clocks;
use crate::resolve::coverage::signed;
use std::ops::RangeInclusive;

/// A time in which a mapping is known to have been there.
///
/// A `stamp` is one of a file's times, by the wall clock. `read_by` is the scan that read it, or `None` for now.
pub(in crate::resolve) struct InUse {
    /// By the recording's clock. `None` in a recording without timestamps.
    pub during: Option<RangeInclusive<i64>>,
    /// When the recording was finished, by the wall clock. It bounds the rest even across a suspend.
    written: i64,
    clocks: Clocks,
}

impl InUse {
    /// Only the moment at which the mapping was made.
    pub fn at_first(self) -> Self {
        Self {
            during: self.during.map(|time| *time.start()..=*time.start()),
            ..self
        }
    }

    /// Whether the mapping was surely still in use after `stamp`.
    pub fn lasted_past(&self, stamp: i64, read_by: Option<&Scan>) -> bool {
        if stamp > self.written {
            return false;
        }
        match &self.during {
            Some(time) => self.clocks.of_file(stamp, read_by).latest <= *time.end(),
            None => true,
        }
    }

    /// Whether the mapping was surely last used before `stamp`.
    pub fn ended_before(&self, stamp: i64, read_by: Option<&Scan>) -> bool {
        if stamp > self.written {
            return true;
        }
        match &self.during {
            Some(time) => self.clocks.of_file(stamp, read_by).earliest > *time.end(),
            None => false,
        }
    }

    fn may_have_begun_after(&self, stamp: i64, read_by: Option<&Scan>) -> bool {
        let earliest = self.clocks.of_file(stamp, read_by).earliest;
        self.during
            .as_ref()
            .is_some_and(|time| earliest <= *time.start())
    }

    /// Whether the mapping was surely made before `scan`.
    pub fn began_before(&self, scan: &Scan) -> bool {
        match &self.during {
            Some(time) => self.clocks.of_scan(scan).earliest >= *time.start(),
            None => scan.wall.is_some_and(|wall| wall >= self.written),
        }
    }

    /// What has happened to a file since the mapping's use, by times that were read after the mapping was made.
    pub fn history(&self, times: FileTimes, read_by: Option<&Scan>) -> History {
        if self.lasted_past(times.changed, read_by) {
            History::Unchanged
        } else if self.lasted_past(times.modified, read_by) {
            History::Touched
        } else if self.may_have_begun_after(times.modified, read_by) {
            History::Unclear
        } else {
            History::Written
        }
    }
}

impl Resolver<'_> {
    pub(in crate::resolve) fn in_use(&self, id: MapId) -> InUse {
        let mapped = self.timeline().map(id);
        let mut in_use = InUse {
            during: None,
            written: self.session.written,
            clocks: self.clocks(),
        };
        if mapped.record.is_from_jitdump() {
            // `perf inject --jit` made both the record and the file, after the recording.
            in_use.written = i64::MAX;
        } else if let Some((first, _)) = self.session.window {
            let start = mapped.time.max(first);
            let end = self.last_sample_in(id).max(start);
            in_use.during = Some(signed(start)..=signed(end));
        }
        in_use
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::clock::SECOND;

    #[test]
    fn a_time_that_may_be_after_the_last_sample_counts_as_after_it() {
        // All three clocks agree, and the mapping was in use from second 10 to second 20.
        let in_use = InUse {
            during: Some(10 * SECOND..=20 * SECOND),
            written: 30 * SECOND,
            clocks: Clocks {
                now: 50 * SECOND,
                wall: 50 * SECOND,
                offset: Some(0),
                id: None,
                precision: 0,
            },
        };
        for (modified_ms, changed_ms, expected) in [
            (5_000, 5_000, History::Unchanged),
            (15_000, 15_000, History::Unchanged),
            (5_000, 19_999, History::Touched),
            (5_000, 40_000, History::Touched),
            (19_999, 19_999, History::Written),
            (40_000, 40_000, History::Written),
        ] {
            let times = FileTimes {
                modified: modified_ms * 1_000_000,
                changed: changed_ms * 1_000_000,
            };
            assert_eq!(in_use.history(times, None), expected, "{times:?}");
        }
    }
}
