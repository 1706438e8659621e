//! What has been read of a log, and has not been handed over for saving yet.

use super::unsaved::{Failure, LogCopy, LogPart};
use crate::base::id::ProcessId;
use crate::base::scan::Scan;
use crate::runtimes::{Arrival, Growing, LogFacts};
use std::sync::Arc;

pub(super) struct PendingLog {
    pub log: Growing,
    pub is_unsaved: bool,
    copy: Arc<LogCopy>,
}

impl PendingLog {
    pub fn new(name: String, facts: LogFacts) -> Self {
        Self {
            log: Growing {
                name,
                facts,
                ..Growing::default()
            },
            is_unsaved: false,
            copy: Arc::default(),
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

    /// Takes out what is new, if anything is.
    pub fn take_part(&mut self, owner: ProcessId) -> Option<LogPart> {
        std::mem::take(&mut self.is_unsaved).then(|| LogPart {
            owner,
            log: self.log.split_off(),
            copy: self.copy.clone(),
        })
    }

    /// Why an earlier part could not be saved.
    pub fn failure(&self) -> Option<Failure> {
        self.copy.failure()
    }
}
