//! What has been read of a log, on its way into the store.

use crate::base::error::{Context, Result};
use crate::base::id::ProcessId;
use crate::base::scan::Scan;
use crate::runtimes::{Arrival, Growing, LogFacts};
use crate::store::Store;
use crate::store::jit::Bookmark;
use std::io::ErrorKind;

/// A log, and how far it is saved.
pub(super) struct PendingLog {
    pub log: Growing,
    bookmark: Bookmark,
    pub is_unsaved: bool,
}

#[derive(PartialEq, Eq)]
pub(super) enum Appended {
    Done,
    /// The start of the store's copy or the rest of the file is gone, so this log cannot go on.
    Lost,
    /// The store cannot make room for it.
    NoRoom,
}

impl PendingLog {
    pub fn new(name: String, facts: LogFacts) -> Self {
        Self {
            log: Growing {
                name,
                facts,
                ..Growing::default()
            },
            bookmark: Bookmark::default(),
            is_unsaved: false,
        }
    }

    pub fn add_arrival(&mut self, arrival: Arrival) {
        self.log.arrivals.push(arrival);
        self.is_unsaved = true;
    }

    /// Notes that the log had `size` bytes and no more at `time`, which dates all that comes later.
    pub fn confirm(&mut self, size: u64, time: i64, clocks: Scan) {
        self.add_arrival(Arrival {
            end: size,
            after: Some(time),
            by: time,
            clocks,
        });
    }

    /// Appends what is new to the store's copy. After an error it is still there for the next try.
    pub fn save(&mut self, store: &Store, owner: ProcessId) -> Result<Appended> {
        let need = store.need_for_log(owner, &self.log, &self.bookmark);
        let Some(writer) = store.writer_with_room(&need)? else {
            return Ok(Appended::NoRoom);
        };
        match writer.append(owner, &mut self.log, &mut self.bookmark) {
            Ok(()) => {
                self.is_unsaved = false;
                Ok(Appended::Done)
            }
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidData) => {
                Ok(Appended::Lost)
            }
            Err(error) => {
                self.is_unsaved = true;
                Err(error).context(|| store.failure())
            }
        }
    }
}
