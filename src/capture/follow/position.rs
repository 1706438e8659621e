//! How far a log file has been read, and what each poll of it shows. These are the rules, and `tail` does the I/O.

use super::pending::PendingLog;
use crate::base::addr::PAGE;
use crate::base::id::Stamp;
use crate::base::limits;
use crate::base::scan::Scan;
use crate::runtimes::{Arrival, LogFacts};
use crate::sys::blob::Blob;
use crate::sys::clock::SECOND;

/// On a busy machine, a writer may wait this long for a processor in the middle of a write.
const LONGEST_WRITE: i64 = SECOND;

/// A file as one poll found it.
pub(super) struct Version {
    pub stamp: Stamp,
    /// Its first and last bytes. If a later version still has them, it has only grown.
    pub ends: Vec<u8>,
}

/// What has happened to a file whose stamp has changed.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum LogChange {
    Appended,
    /// Only its metadata has changed, as after `chmod` or `unlink`.
    SameContent,
    /// It has been written to, but has the same size and ends. A write sets the file's time before its size, so one that
    /// appends may still be under way.
    Touched,
    /// It has been written anew, so it is another log.
    Rewritten,
}

impl Version {
    /// How the file has become the one with `stamp`. `ends_at` reads that one's ends as if it had the given size.
    pub fn change_to(
        &self,
        stamp: Stamp,
        ends_at: impl FnOnce(u64) -> Option<Vec<u8>>,
    ) -> LogChange {
        if ends_at(self.stamp.size).as_ref() != Some(&self.ends) {
            LogChange::Rewritten
        } else if stamp.size > self.stamp.size {
            LogChange::Appended
        } else if stamp.modified == self.stamp.modified {
            LogChange::SameContent
        } else {
            LogChange::Touched
        }
    }
}

pub(super) struct ReadPosition {
    pub pending: PendingLog,
    /// The file at the last poll.
    pub version: Option<Version>,
    /// When the last poll began.
    pub polled_at: Option<i64>,
    /// When the last poll began that found no change.
    pub unchanged_at: Option<i64>,
    /// When the writer's buffer was last read.
    pub buffer_read_at: Option<i64>,
    /// How many of the file's bytes the log has.
    pub taken: u64,
    /// The file's stamp when it was last found [touched](LogChange::Touched), and since when it has had that.
    touched: Option<(Stamp, i64)>,
}

impl ReadPosition {
    pub fn new(pending: PendingLog, version: Option<Version>) -> Self {
        Self {
            pending,
            version,
            polled_at: None,
            unchanged_at: None,
            buffer_read_at: None,
            taken: 0,
            touched: None,
        }
    }

    pub fn has_bytes(&self) -> bool {
        self.taken > 0
    }

    /// Whether a poll that found this stamp, or could not read one, has nothing more to do.
    pub fn is_up_to_date(&self, stamp: Option<Stamp>) -> bool {
        let is_unchanged = match &self.version {
            Some(version) => stamp.is_none_or(|stamp| stamp == version.stamp),
            None => false,
        };
        is_unchanged || self.taken > limits::TEXT_FILE
    }

    /// Whether a file that is found touched at the time `now` may be about to grow. If not, it has been written anew.
    pub fn may_be_growing(&mut self, stamp: Stamp, now: i64) -> bool {
        let (first_stamp, since) = *self.touched.get_or_insert((stamp, now));
        first_stamp == stamp && now < since + LONGEST_WRITE
    }

    /// Takes in `piece`, which is what the file has gained in becoming `version`.
    pub fn advance(&mut self, piece: Blob, version: Version, arrival: Arrival) {
        let size = version.stamp.size;
        let log = &mut self.pending.log;
        if size <= limits::TEXT_FILE {
            log.pieces.push(piece);
        }
        // What the file has gained came from the start of the writer's buffer.
        let flushed = log.buffered.len().min((size - self.taken) as usize);
        log.buffered.drain(..flushed);
        log.arrivals.push(arrival);
        self.version = Some(version);
        self.taken = size;
        self.touched = None;
        self.pending.is_unsaved = self.has_bytes();
    }

    /// Starts a new log for the same file, and returns the old one.
    pub fn start_over(&mut self) -> PendingLog {
        let old = &self.pending.log;
        let facts = LogFacts {
            stale: 0,
            ..old.facts.clone()
        };
        let new = PendingLog::new(old.name.clone(), facts);
        self.version = None;
        self.taken = 0;
        std::mem::replace(&mut self.pending, new)
    }

    /// Notes that the file had no more than we have taken at the poll that began at `polled_at`.
    pub fn confirm(&mut self, polled_at: Option<i64>, clocks: Scan) {
        if let Some(time) = polled_at
            && (1..=limits::TEXT_FILE).contains(&self.taken)
        {
            self.pending.confirm(self.taken, time, clocks);
        }
    }

    /// Takes `bytes` for what the writer has yet to write, and says whether they are new.
    pub fn set_buffered(&mut self, bytes: Vec<u8>) -> bool {
        if bytes == self.pending.log.buffered {
            return false;
        }
        self.pending.log.buffered = bytes;
        self.pending.is_unsaved = true;
        true
    }

    /// Notes that the writer has gone. If it was killed, what it put in its buffer since we last read that is lost.
    /// An arrival beyond the log's end records that loss.
    pub fn close(&mut self, now: impl FnOnce() -> i64, clocks: Scan) {
        let Some(buffer_read_at) = self.buffer_read_at.take() else {
            return;
        };
        let buffered = self.pending.log.buffered.len() as u64;
        // A full buffer is written as whole pages, so a last part of a page shows that the writer flushed at its exit.
        let was_flushed = buffered == 0 && !self.taken.is_multiple_of(PAGE);
        if was_flushed {
            return;
        }
        self.pending.add_arrival(Arrival {
            end: self.taken + buffered + 1,
            after: Some(buffer_read_at),
            by: now(),
            clocks,
        });
        // This is beyond the limit, so no more of the file is read.
        self.taken = u64::MAX;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::id::Inode;

    fn stamp(size: u64, modified: i64) -> Stamp {
        Stamp {
            inode: Inode::default(),
            size,
            modified,
            changed: modified,
        }
    }

    fn version(size: u64) -> Version {
        Version {
            stamp: stamp(size, 1),
            ends: b"ends".to_vec(),
        }
    }

    fn arrival(end: u64, after: Option<i64>, by: i64) -> Arrival {
        let clocks = Scan::default();
        Arrival {
            end,
            after,
            by,
            clocks,
        }
    }

    fn grow(position: &mut ReadPosition, size: u64) {
        let piece = Blob::from_bytes(b"piece".to_vec());
        position.advance(piece, version(size), arrival(size, None, 1));
    }

    fn unread() -> ReadPosition {
        ReadPosition::new(
            PendingLog::new("jit-7.dump".into(), LogFacts::default()),
            None,
        )
    }

    fn read_up_to(size: u64) -> ReadPosition {
        let mut position = unread();
        grow(&mut position, size);
        position
    }

    #[test]
    fn a_file_has_only_grown_if_it_still_has_its_old_ends() {
        let cases: [(Stamp, Option<&[u8]>, LogChange); 7] = [
            (stamp(150, 2), Some(b"ends"), LogChange::Appended),
            (stamp(150, 1), Some(b"ends"), LogChange::Appended),
            (stamp(100, 1), Some(b"ends"), LogChange::SameContent),
            (stamp(100, 2), Some(b"ends"), LogChange::Touched),
            (stamp(150, 2), Some(b"other"), LogChange::Rewritten),
            (stamp(50, 2), None, LogChange::Rewritten),
            (stamp(50, 1), None, LogChange::Rewritten),
        ];
        for (stamp, ends, expected) in cases {
            let change = version(100).change_to(stamp, |_| ends.map(<[u8]>::to_vec));
            assert_eq!(change, expected, "{stamp:?}");
        }
    }

    #[test]
    fn a_touched_file_may_be_growing_until_it_is_touched_again_or_the_write_is_overdue() {
        for (modified, now, is_growing) in
            [(2, 9, true), (3, 9, false), (2, 5 + LONGEST_WRITE, false)]
        {
            let mut position = read_up_to(100);
            assert!(position.may_be_growing(stamp(100, 2), 5));
            assert_eq!(
                position.may_be_growing(stamp(100, modified), now),
                is_growing
            );
            grow(&mut position, 200);
            assert!(position.may_be_growing(stamp(200, 4), 2 * LONGEST_WRITE));
        }
    }

    #[test]
    fn a_file_is_read_only_when_its_stamp_is_new() {
        assert!(!unread().is_up_to_date(Some(stamp(100, 1))));
        assert!(!unread().is_up_to_date(None));
        let position = read_up_to(100);
        assert!(position.is_up_to_date(Some(stamp(100, 1))));
        assert!(position.is_up_to_date(None));
        assert!(!position.is_up_to_date(Some(stamp(100, 2))));
        assert!(!position.is_up_to_date(Some(stamp(101, 1))));
    }

    #[test]
    fn a_file_beyond_the_limit_is_dated_but_not_kept() {
        let mut position = read_up_to(100);
        grow(&mut position, limits::TEXT_FILE + 1);
        position.confirm(Some(9), Scan::default());
        assert_eq!(position.pending.log.pieces.len(), 1);
        assert_eq!(position.pending.log.arrivals.len(), 2);
        assert!(position.is_up_to_date(Some(stamp(5, 5))));
    }

    #[test]
    fn an_empty_file_leaves_nothing_to_save() {
        let mut position = read_up_to(0);
        position.confirm(Some(9), Scan::default());
        assert!(!position.pending.is_unsaved);
    }

    #[test]
    fn a_poll_dates_what_comes_after_it() {
        let mut position = read_up_to(100);
        position.confirm(None, Scan::default());
        position.confirm(Some(9), Scan::default());
        assert_eq!(
            position.pending.log.arrivals[1..],
            [arrival(100, Some(9), 9)]
        );
    }

    #[test]
    fn what_reaches_the_file_leaves_the_buffer() {
        let mut position = read_up_to(100);
        assert!(position.set_buffered(b"abcdef".to_vec()));
        assert!(!position.set_buffered(b"abcdef".to_vec()));
        grow(&mut position, 104);
        assert_eq!(position.pending.log.buffered, b"ef");
        grow(&mut position, 200);
        assert_eq!(position.pending.log.buffered, b"");
    }

    #[test]
    fn a_new_log_has_nothing_of_an_earlier_owner() {
        let mut position = read_up_to(100);
        position.pending.log.facts.stale = 40;
        position.pending.log.facts.skew = Some(5);
        let old = position.start_over();
        assert_eq!(old.log.facts.stale, 40);
        let new = &position.pending.log;
        assert_eq!(new.name, "jit-7.dump");
        assert_eq!(new.facts.stale, 0);
        assert_eq!(new.facts.skew, Some(5));
        assert!(!position.has_bytes());
        assert!(!position.is_up_to_date(Some(stamp(100, 1))));
    }

    #[test]
    fn a_writer_that_did_not_flush_leaves_a_gap_at_the_end() {
        let cases: [(u64, &[u8], _, _); 4] = [
            (100, b"", Some(5), None),
            (100, b"abc", Some(5), Some(104)),
            (PAGE, b"", Some(5), Some(PAGE + 1)),
            (PAGE, b"", None, None),
        ];
        for (size, buffered, buffer_read_at, end) in cases {
            let mut position = read_up_to(size);
            position.set_buffered(buffered.to_vec());
            position.buffer_read_at = buffer_read_at;
            position.close(|| 9, Scan::default());
            position.close(|| 10, Scan::default());
            let expected = end.map(|end| arrival(end, Some(5), 9));
            assert_eq!(&position.pending.log.arrivals[1..], expected.as_slice());
        }
    }
}
