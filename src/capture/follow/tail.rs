//! Reads one file that a runtime appends to, or writes anew. The rules are in `position`.

use super::pending::PendingLog;
use super::position::{LogChange, ReadPosition, Version};
use super::stdio::Buffer;
use super::turnover::{QUICK_POLL, Turnover};
use crate::base::id::Stamp;
use crate::base::scan::Scan;
use crate::base::{limits, log};
use crate::proc::Process;
use crate::runtimes::{Arrival, LogFacts, LogFormat};
use crate::store::perf_map;
use crate::symbols::map_file;
use crate::sys::blob::Blob;
use crate::sys::clock;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

/// How much is compared at each end of a file, to tell that it has only grown.
const END_SIZE: u64 = 1024;
/// A larger piece is not copied to memory, but left in the file until it is saved.
const MOST_HELD: u64 = 4 << 20;
/// The turnover of a map's code is judged by this much of the end of each piece.
const LATEST_LINES: u64 = 64 << 10;

pub(super) struct Tail {
    pub file: Blob,
    pub position: ReadPosition,
    turnover: Turnover,
}

/// The first and last bytes of the first `size` bytes of a file.
fn read_ends(file: &Blob, size: u64) -> Option<Vec<u8>> {
    let len = size.min(END_SIZE);
    let first = file.read(0, len).ok()?;
    let last = file.read(size - len, len).ok()?;
    Some([first, last].concat())
}

fn ends_with(file: &Blob, bytes: &[u8]) -> bool {
    let len = bytes.len() as u64;
    let Some(start) = file.len().checked_sub(len) else {
        return false;
    };
    file.read(start, len).is_ok_and(|last| last == bytes)
}

impl Tail {
    /// `skew` is how far the writer's CLOCK_MONOTONIC is ahead of ours, where that is known.
    pub fn new(name: String, file: Blob, owner: &Process, skew: Option<i64>) -> Self {
        let mut facts = LogFacts {
            skew,
            ..LogFacts::default()
        };
        let mut version = None;
        if let Some(stamp) = file.stamp()
            && !perf_map::is_log_of(stamp, owner)
        {
            facts.stale = stamp.size;
            version = read_ends(&file, stamp.size).map(|ends| Version { stamp, ends });
        }
        Self {
            file,
            position: ReadPosition::new(PendingLog::new(name, facts), version),
            turnover: Turnover::default(),
        }
    }

    pub fn name(&self) -> &str {
        &self.position.pending.log.name
    }

    pub fn kind(&self) -> LogFormat {
        LogFormat::of(self.name())
    }

    pub fn poll_interval(&self) -> Duration {
        match self.kind() {
            LogFormat::Map => self.turnover.poll_interval(Instant::now()),
            // The arrival of a jitdump's records relates its clock to ours.
            _ => QUICK_POLL,
        }
    }

    pub fn is_our_map(&self) -> bool {
        let version = self.position.version.as_ref();
        version.is_some_and(|version| perf_map::is_ours(version.stamp))
    }

    pub fn is_unlinked(&self) -> bool {
        let Some(file) = self.file.file() else {
            return false;
        };
        file.metadata().is_ok_and(|meta| meta.nlink() == 0)
    }

    /// Whether `other` has the same inode.
    pub fn is_of(&self, other: &Blob) -> bool {
        let inode = |file: &Blob| file.stamp().map(|stamp| stamp.inode);
        inode(&self.file) == inode(other)
    }

    /// The file as it is now. One on a remote filesystem is a copy, which only opening it again renews.
    pub fn current(&self) -> Option<Blob> {
        match self.file.file() {
            Some(file) => Blob::from_file(file.try_clone().ok()?).ok(),
            None => Some(self.file.clone()),
        }
    }

    /// The stamp of [`Self::current`], which is cheaper by itself.
    fn current_stamp(&self) -> Option<Stamp> {
        match self.file.file() {
            Some(file) => Some(Stamp::from(&file.metadata().ok()?)),
            None => self.file.stamp(),
        }
    }

    /// Takes in what has changed, and says whether anything had. A log that has ended goes to `ended`.
    pub fn poll(&mut self, clocks: Scan, ended: &mut Vec<PendingLog>) -> bool {
        let previous_poll = self.position.polled_at.replace(clock::now());
        if self.position.is_up_to_date(self.current_stamp()) {
            self.position.unchanged_at = self.position.polled_at;
            return false;
        }
        let Some(file) = self.current() else {
            return false;
        };
        let Some(stamp) = file.stamp() else {
            return false;
        };
        let written_by = match previous_poll {
            Some(_) => clock::now(),
            // What was there before the first poll has only the file's own time.
            None => clock::of_file_at_latest(stamp.modified),
        };
        if let Some(version) = &mut self.position.version {
            match version.change_to(stamp, |size| read_ends(&file, size)) {
                LogChange::Appended => {}
                LogChange::SameContent => {
                    version.stamp = stamp;
                    return true;
                }
                change @ (LogChange::Touched | LogChange::Rewritten) => {
                    if change == LogChange::Touched
                        && self.position.may_be_growing(stamp, clock::now())
                    {
                        // This poll does not count.
                        self.position.polled_at = previous_poll;
                        return true;
                    }
                    self.position.confirm(previous_poll, clocks);
                    ended.push(self.position.start_over());
                }
            }
        }
        let arrival = Arrival {
            end: stamp.size,
            after: previous_poll,
            by: written_by,
            clocks,
        };
        self.read_new_part(&file, stamp, arrival);
        true
    }

    fn read_new_part(&mut self, file: &Blob, stamp: Stamp, arrival: Arrival) {
        let new = file.slice(self.position.taken, u64::MAX);
        let piece = if new.len() > MOST_HELD {
            Ok(new)
        } else {
            new.detach()
        };
        let (Ok(piece), Some(ends)) = (piece, read_ends(file, stamp.size)) else {
            // The file shrank just now. This poll does not count, and the next one deals with that.
            self.position.polled_at = arrival.after;
            return;
        };
        if stamp.size > limits::TEXT_FILE {
            log::warn(format!(
                "{} is beyond the limit of {} bytes, so later samples get no names from it",
                self.name(),
                limits::TEXT_FILE
            ));
        }
        if self.kind() == LogFormat::Map
            && let Ok(lines) = piece.read(
                piece.len().saturating_sub(LATEST_LINES),
                piece.len().min(LATEST_LINES),
            )
        {
            let functions = map_file::lines(&lines).flatten().map(|line| line.span);
            self.turnover.add(functions, Instant::now());
        }
        self.position
            .advance(piece, Version { stamp, ends }, arrival);
    }

    /// Takes in what was in the writer's buffer at the time `read_at`, unless the file has changed since the last poll.
    /// Says whether that is new.
    pub fn note_buffer(&mut self, Buffer { bytes, position }: Buffer, read_at: i64) -> bool {
        let Some(file) = self.current() else {
            return false;
        };
        // In the middle of a write, the file has the start of the buffer already.
        let is_being_written = position < file.len();
        if is_being_written || file.len() != self.position.taken {
            return false;
        }
        self.position.buffer_read_at = Some(read_at);
        // A buffer is written out first, and only then emptied.
        if ends_with(&file, &bytes) {
            return false;
        }
        self.position.set_buffered(bytes)
    }
}
