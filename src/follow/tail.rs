//! One file that a runtime appends to, or writes anew.

use crate::blob::Blob;
use crate::history::Look;
use crate::id::Stamp;
use crate::jit::{Arrival, Facts, Growing};
use crate::store::jit::Bookmark;
use crate::store::perf_map;
use crate::sys::clock;
use crate::{limits, log};
use std::os::unix::fs::MetadataExt;

/// How much is compared at each end of a file, to tell that it has only grown.
const PROBE: u64 = 1024;
/// More than this is left in the file until it is saved.
const MOST_HELD: u64 = 4 << 20;

/// A log, and how far it is saved.
#[derive(Default)]
pub(super) struct Kept {
    pub log: Growing,
    pub mark: Bookmark,
    pub is_unsaved: bool,
}

pub(super) struct Tail {
    pub file: Blob,
    pub kept: Kept,
    /// The file at the last poll, with its first and last bytes.
    seen: Option<(Stamp, Vec<u8>)>,
    /// When the last poll began.
    pub polled: Option<i64>,
    /// When the last poll began that found no change.
    pub unchanged: Option<i64>,
    /// When the writer's buffer was last read.
    peeked: Option<i64>,
    /// How many of its bytes the log has.
    taken: u64,
}

fn probes(file: &Blob, size: u64) -> Option<Vec<u8>> {
    let len = size.min(PROBE);
    Some([file.read(0, len).ok()?, file.read(size - len, len).ok()?].concat())
}

impl Tail {
    /// `started` is when the process did, by the wall clock.
    pub fn new(name: String, file: Blob, started: i64, skew: Option<i64>) -> Self {
        let left = file.stamp().filter(|&stamp| perf_map::is_ours(stamp) || perf_map::is_from_before(stamp, started));
        let seen = left.and_then(|stamp| Some((stamp, probes(&file, stamp.size)?)));
        let facts = Facts { stale: left.map_or(0, |stamp| stamp.size), skew, ..Facts::default() };
        let kept = Kept { log: Growing { name, facts, ..Growing::default() }, ..Kept::default() };
        Self { file, kept, seen, polled: None, unchanged: None, peeked: None, taken: 0 }
    }

    pub fn has_bytes(&self) -> bool {
        self.taken > 0
    }

    pub fn is_our_map(&self) -> bool {
        self.seen.as_ref().is_some_and(|(stamp, _)| perf_map::is_ours(*stamp))
    }

    pub fn is_unlinked(&self) -> bool {
        self.file.file().is_some_and(|file| file.metadata().is_ok_and(|meta| meta.nlink() == 0))
    }

    /// The file as it is now. One on a remote filesystem is a copy, which only opening it again renews.
    pub fn current(&self) -> Option<Blob> {
        self.file.file().map_or(Some(self.file.clone()), |file| Blob::from_file(file.try_clone().ok()?).ok())
    }

    /// Starts a new log, and returns the old one.
    pub fn start_over(&mut self) -> Kept {
        let Growing { name, facts, .. } = &self.kept.log;
        let log = Growing { name: name.clone(), facts: Facts { stale: 0, ..facts.clone() }, ..Growing::default() };
        (self.seen, self.taken) = (None, 0);
        std::mem::replace(&mut self.kept, Kept { log, ..Kept::default() })
    }

    /// Takes in what has changed, and says whether anything had. A log that has ended goes to `ended`.
    pub fn poll(&mut self, clocks: Look, ended: &mut Vec<Kept>) -> bool {
        let after = self.polled.replace(clock::now());
        let stamp =
            self.file.file().map_or(self.file.stamp(), |file| file.metadata().ok().map(|meta| Stamp::from(&meta)));
        if self.seen.as_ref().is_some_and(|(seen, _)| stamp.is_none_or(|stamp| stamp == *seen))
            || self.taken > limits::TEXT_FILE
        {
            self.unchanged = self.polled;
            return false;
        }
        let Some((file, stamp)) = self.current().and_then(|file| Some((file.clone(), file.stamp()?))) else {
            return false;
        };
        // What was there before we looked has only the file's own time.
        let by = if after.is_some() { clock::now() } else { clock::of_file_at_latest(stamp.modified) };
        if let Some((seen, ends)) = &self.seen {
            let is_same = stamp.size > seen.size || stamp.modified == seen.modified;
            if !is_same || probes(&file, seen.size).as_ref() != Some(ends) {
                ended.push(self.start_over());
            } else if stamp.size == seen.size {
                self.seen = Some((stamp, ends.clone()));
                return true;
            }
        }
        let (log, new) = (&mut self.kept.log, file.slice(self.taken, u64::MAX));
        let piece = if new.len() > MOST_HELD { Ok(new) } else { new.detach() };
        let (Ok(piece), Some(ends)) = (piece, probes(&file, stamp.size)) else {
            // It shrank just now, and the next poll deals with that.
            self.polled = after;
            return true;
        };
        if stamp.size > limits::TEXT_FILE {
            log::warn(format!(
                "{} is beyond the limit of {} bytes, so later samples get no names from it",
                log.name,
                limits::TEXT_FILE
            ));
        } else {
            log.pieces.push(piece);
        }
        log.buffered.drain(..log.buffered.len().min((stamp.size - self.taken) as usize));
        log.arrivals.push(Arrival { end: stamp.size, after, by, clocks });
        (self.seen, self.taken) = (Some((stamp, ends)), stamp.size);
        self.kept.is_unsaved = self.has_bytes();
        true
    }

    /// Notes that the file had no more than this at the last poll, which dates all that comes later.
    pub fn confirm(&mut self, clocks: Look) {
        if let Some(polled) = self.polled.filter(|_| (1..=limits::TEXT_FILE).contains(&self.taken)) {
            self.kept.log.arrivals.push(Arrival { end: self.taken, after: Some(polled), by: polled, clocks });
            self.kept.is_unsaved = true;
        }
    }

    /// Takes `bytes` for what was still to be written at the time `read`, unless the file has changed since
    /// the last poll. Says whether they are new.
    pub fn expect(&mut self, bytes: Vec<u8>, read: i64) -> bool {
        let Some(file) = self.current().filter(|file| file.len() == self.taken) else { return false };
        // A buffer is written out first, and only then emptied.
        let len = bytes.len() as u64;
        let is_written =
            file.len().checked_sub(len).is_some_and(|at| file.read(at, len).is_ok_and(|last| last == bytes));
        let is_new = !is_written && bytes != self.kept.log.buffered;
        if is_new {
            (self.kept.log.buffered, self.kept.is_unsaved) = (bytes, true);
        }
        self.peeked = Some(read);
        is_new
    }

    /// Notes that the writer has gone. If it was killed, what it put in its buffer since we read that is lost.
    pub fn close(&mut self, clocks: Look) {
        let (peeked, log) = (self.peeked.take(), &mut self.kept.log);
        if peeked.is_some() && (!log.buffered.is_empty() || self.taken.is_multiple_of(crate::addr::PAGE)) {
            let end = self.taken + log.buffered.len() as u64 + 1;
            log.arrivals.push(Arrival { end, after: peeked, by: clock::now(), clocks });
            (self.kept.is_unsaved, self.taken) = (true, u64::MAX);
        }
    }
}
