//! What the tracker knows about one selected process.

use super::quiet::QuietTime;
use super::workers::Workers;
use crate::base::id::{Digest, ProcessId};
use crate::perfdata::record::Mmap;
use crate::sys::clock::SECOND;
use std::time::{Duration, Instant};

/// A shorter quiet time would hardly ever reach from before a recording into it, so it is not worth a write.
const SHORTEST_SAVED_QUIET_TIME: i64 = SECOND / 10;
/// The longest that a scan can put off the next.
const LONGEST_REST: Duration = Duration::from_secs(1);

pub(super) struct Tracked {
    pub id: ProcessId,
    /// Whether to scan it at the next tick.
    pub needs_scan: bool,
    /// Whether its map file is behind its snapshot.
    pub map_is_stale: bool,
    /// Whether it is a gVisor stub.
    pub is_stub: bool,
    pub has_jit: bool,
    /// How often it has been scanned.
    pub scans: u32,
    /// A report of a mapping causes no scan before this, so a process that keeps mapping cannot take all our time.
    pub rest_until: Instant,
    /// Polling compares this first, and `code_fingerprint` only if it has changed.
    pub fingerprint: Option<Digest>,
    pub code_fingerprint: Option<Digest>,
    pub quiet: Option<QuietTime>,
}

impl Tracked {
    pub fn new(id: ProcessId) -> Self {
        Self {
            id,
            needs_scan: true,
            map_is_stale: true,
            is_stub: false,
            has_jit: false,
            scans: 0,
            rest_until: Instant::now(),
            fingerprint: None,
            code_fingerprint: None,
            quiet: None,
        }
    }

    /// Counts the scan that began at `started` and has just ended.
    pub fn count_scan(&mut self, started: Instant) {
        self.scans = self.scans.saturating_add(1);
        self.rest_until = Instant::now() + rest_after(self.scans, started.elapsed());
    }

    /// Notes a new mapping. Every earlier one up to the time `known_until` has been noted.
    pub fn note_mapping(&mut self, record: &Mmap, known_until: i64, workers: &Workers) {
        let Some(quiet) = &mut self.quiet else { return };
        if quiet.files.overlaps(record.span) {
            self.end_quiet_time(known_until, workers);
        } else {
            quiet.files.add(record.span, record.backing());
        }
    }

    /// Ends the quiet time, if there is one, and has it saved if it was long enough.
    pub fn end_quiet_time(&mut self, until: i64, workers: &Workers) {
        if let Some(QuietTime { process, since, .. }) = self.quiet.take()
            && until - since > SHORTEST_SAVED_QUIET_TIME
        {
            workers.save_quiet_time(process, since..until);
        }
    }
}

/// How long to rest after a scan. The rest grows with the number of scans, up to ten times what the scan took.
fn rest_after(scans: u32, took: Duration) -> Duration {
    (took * scans.min(10)).min(LONGEST_REST)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rest_grows_with_the_number_of_scans_up_to_a_limit() {
        let millis = Duration::from_millis;
        for (scans, took, rest) in [(1, 3, 3), (4, 3, 12), (500, 3, 30), (4, 400, 1000)] {
            assert_eq!(rest_after(scans, millis(took)), millis(rest));
        }
    }
}
