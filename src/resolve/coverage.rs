//! Whether scans cover the time in which a recorded mapping stood.
//!
//! The kernel writes a record when a mapping is made, and none when it is removed. So a mapping stands from its
//! record until the next record at its addresses. A scan in that time saw this very mapping. Outside the recording
//! no record would have been written, so a scan there may have seen another mapping that looks the same.
//!
//! ```text
//! the recording            [================================]
//! a mapping that stood ....................]
//! the next one                              [......................      time →
//! scans                 ^        ^               ^             ^
//! for the first       before   during        unrelated     unrelated
//! for the next      unrelated unrelated        during        after
//! ```
//!
//! Files, gVisor's memory, the mappings that perf left out, and lost records all go by this one rule.

use super::Resolver;
use super::clocks::Moment;
use crate::base::addr::ProcessAddr;
use crate::base::id::Pid;
use crate::base::scan::Scan;
use crate::perfdata::recording::timeline::{AddressSpaceId, MapId};
use std::ops::Range;

/// The time in which a mapping stood, by the recording's clock.
#[derive(Clone, Debug)]
pub(super) struct Standing {
    /// The time of its record. `None` if it was there when the recording began.
    pub made: Option<i64>,
    /// The time of the record that replaced it, if there is one.
    pub replaced: Option<i64>,
    /// The part of that time in which perf was recording the process.
    pub recorded: Range<i64>,
}

/// When one scan was, for a mapping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Timing {
    /// It was before the recording, and the mapping was there when that began.
    Before,
    During,
    /// It was after the recording, and the mapping was there when that ended.
    After,
    /// It was so close to a record that the clocks cannot say which came first.
    Unclear,
    /// Another mapping stood then.
    Unrelated,
}

/// What several scans that saw the same code show together. Each is better than the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Coverage {
    Nothing,
    OneSide,
    BothSides,
    During,
}

impl Standing {
    /// `quiet_for` is for how long after the scan the kernel is known to have reported no mapping in a file's place.
    pub fn timing(&self, scan: Moment, quiet_for: i64) -> Timing {
        let is_too_early = self.made.is_some_and(|made| scan.latest < made);
        let is_too_late = self
            .replaced
            .is_some_and(|replaced| scan.earliest >= replaced);
        if is_too_early || is_too_late {
            return Timing::Unrelated;
        }
        // A scan from before a record saw another mapping, so only one that has no record gains from a quiet time.
        let holds_until = match self.made {
            Some(_) => scan.earliest,
            None => scan.earliest.saturating_add(quiet_for),
        };
        let is_after_start = holds_until >= self.recorded.start;
        let is_before_end = scan.latest < self.recorded.end;
        match (is_after_start, is_before_end) {
            (true, true) => Timing::During,
            (false, true) if self.made.is_none() => Timing::Before,
            (true, false) if self.replaced.is_none() => Timing::After,
            _ => Timing::Unclear,
        }
    }
}

impl Coverage {
    pub fn of(timings: impl IntoIterator<Item = Timing>) -> Self {
        let mut before = false;
        let mut after = false;
        let mut unclear = false;
        for timing in timings {
            match timing {
                Timing::During => return Self::During,
                Timing::Before => before = true,
                Timing::After => after = true,
                Timing::Unclear => unclear = true,
                Timing::Unrelated => {}
            }
        }
        if before && after {
            Self::BothSides
        } else if before || after || unclear {
            Self::OneSide
        } else {
            Self::Nothing
        }
    }

    pub fn is_proof(self) -> bool {
        self >= Self::BothSides
    }
}

/// A time of the recording, for comparing with times from other clocks.
pub(super) fn signed(time: u64) -> i64 {
    i64::try_from(time).unwrap_or(i64::MAX)
}

impl Resolver<'_> {
    /// The first and the last time in the recording. With no timestamps, no scan can be shown to lie between.
    fn first_and_last(&self) -> (u64, u64) {
        self.session.window.unwrap_or((u64::MAX, 0))
    }

    /// For how long a mapping that has no record stood: until `pid` got a record at `addr`, or another address space.
    pub(super) fn standing_without_record(&self, pid: Pid, addr: ProcessAddr) -> Standing {
        let timeline = self.timeline();
        let (first, last) = self.first_and_last();
        let (space, life) = timeline.space_at(pid, 0);
        let replaced = match space {
            Some(space) => timeline.lookup(space, addr, 0).during.end.min(life.end),
            None => life.end,
        };
        Standing {
            made: None,
            replaced: (replaced != u64::MAX).then_some(signed(replaced)),
            recorded: signed(first)..signed(replaced.min(last)),
        }
    }

    /// For how long the mapping `id` stood at `addr` in `space`, which is its own address space or has inherited it.
    /// `None` if it never did.
    pub(super) fn standing(
        &self,
        id: MapId,
        space: AddressSpaceId,
        addr: ProcessAddr,
    ) -> Option<Standing> {
        let timeline = self.timeline();
        let (first, last) = self.first_and_last();
        let process = timeline.space(space);
        let made = timeline.map(id).time.max(process.since);
        let hit = timeline.lookup(space, addr, made);
        let owner = hit.owner?;
        // Under systrap, perf describes one stub's memory once for the leader and once for each of its workers.
        let is_same_description = made == 0 && timeline.map(owner).time == 0;
        if owner != id && !is_same_description {
            return None;
        }
        let (_, life) = timeline.space_at(process.pid, process.since);
        let replaced = hit.during.end.min(life.end);
        let end = replaced.min(timeline.end_of(space)).min(last);
        Some(Standing {
            made: (made != 0).then_some(signed(made)),
            replaced: (replaced != u64::MAX).then_some(signed(replaced)),
            recorded: signed(made.max(first))..signed(end),
        })
    }

    pub(super) fn timing(&self, standing: &Standing, scan: &Scan) -> Timing {
        standing.timing(self.clocks().of_scan(scan), scan.quiet_for.unwrap_or(0))
    }
}

#[cfg(test)]
mod tests {
    use super::Timing::*;
    use super::*;

    /// A mapping in a recording that lasts from 100 to 200.
    fn standing(made: Option<i64>, replaced: Option<i64>) -> Standing {
        Standing {
            made,
            replaced,
            recorded: made.unwrap_or(100)..replaced.unwrap_or(200),
        }
    }

    /// A scan whose time is known to within 2.
    fn at(time: i64) -> Moment {
        Moment {
            earliest: time - 2,
            latest: time + 2,
        }
    }

    #[test]
    fn a_scan_counts_only_across_all_of_the_doubt_between_clocks() {
        let throughout = standing(None, None);
        let brief = standing(Some(120), Some(180));
        for (time, for_throughout, for_brief) in [
            (50, Before, Unrelated),
            (101, Before, Unrelated),
            (119, During, Unclear),
            (122, During, During),
            (179, During, Unclear),
            (182, During, Unrelated),
            (199, After, Unrelated),
            (250, After, Unrelated),
        ] {
            assert_eq!(throughout.timing(at(time), 0), for_throughout, "{time}");
            assert_eq!(brief.timing(at(time), 0), for_brief, "{time}");
        }
    }

    #[test]
    fn a_scan_holds_while_the_kernel_reports_no_mapping() {
        assert_eq!(standing(None, None).timing(at(50), 40), Before);
        assert_eq!(standing(None, None).timing(at(50), 60), During);
        assert_eq!(standing(Some(120), None).timing(at(119), 60), Unclear);
    }

    #[test]
    fn proof_takes_a_scan_during_the_recording_or_one_on_each_side() {
        for (timings, coverage, is_proof) in [
            (&[Unrelated][..], Coverage::Nothing, false),
            (&[Before, Before], Coverage::OneSide, false),
            (&[Unclear, After], Coverage::OneSide, false),
            (&[Before, After], Coverage::BothSides, true),
            (&[Unrelated, During], Coverage::During, true),
        ] {
            assert_eq!(Coverage::of(timings.iter().copied()), coverage);
            assert_eq!(coverage.is_proof(), is_proof);
        }
    }
}
