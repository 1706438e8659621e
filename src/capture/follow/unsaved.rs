//! Saves the parts of logs that followers hand over.
//!
//! A write may wait for the disk, or for a pruning. A log that is not polled meanwhile leaves its samples contested,
//! so a follower does not write by itself.

use crate::base::error::{Context, Result};
use crate::base::id::ProcessId;
use crate::base::sync::lock;
use crate::capture::env::Env;
use crate::runtimes::Growing;
use crate::store::Store;
use crate::store::jit::Bookmark;
use std::collections::VecDeque;
use std::io::ErrorKind;
use std::sync::{Arc, Mutex, OnceLock};

/// What a log has gained since its last part.
pub(crate) struct LogPart {
    pub(super) owner: ProcessId,
    pub(super) log: Growing,
    pub(super) copy: Arc<LogCopy>,
}

/// Why the store's copy of a log cannot go on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Failure {
    /// The start of the store's copy or the rest of the file is gone.
    Lost,
    /// The store cannot make room for it.
    NoRoom,
}

/// The store's copy of one log.
#[derive(Default)]
pub(super) struct LogCopy {
    /// What is not saved yet, and how far the rest is. Only [`UnsavedLogs`] takes this lock.
    progress: Mutex<(Growing, Bookmark)>,
    failure: OnceLock<Failure>,
}

impl LogCopy {
    pub fn failure(&self) -> Option<Failure> {
        self.failure.get().copied()
    }

    /// Appends what is new. After an error it is still there for the next try.
    fn save(&self, store: &Store, owner: ProcessId) -> Result<()> {
        let (log, bookmark) = &mut *lock(&self.progress);
        let need = store.need_for_log(owner, log, bookmark);
        let Some(writer) = store.writer_with_room(&need)? else {
            _ = self.failure.set(Failure::NoRoom);
            return Ok(());
        };
        match writer.append(owner, log, bookmark) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidData) => {
                _ = self.failure.set(Failure::Lost);
                Ok(())
            }
            result => result.context(|| store.failure()),
        }
    }
}

/// The logs that wait to be saved, oldest first, since that order numbers the logs of one name.
#[derive(Default)]
pub(crate) struct UnsavedLogs(VecDeque<(ProcessId, Arc<LogCopy>)>);

impl UnsavedLogs {
    pub fn add(&mut self, parts: Vec<LogPart>) {
        for LogPart { owner, log, copy } in parts {
            if copy.failure().is_some() {
                continue;
            }
            lock(&copy.progress).0.append(log);
            if !self.0.iter().any(|(_, known)| Arc::ptr_eq(known, &copy)) {
                self.0.push_back((owner, copy));
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// What cannot be saved now is kept for the next time.
    pub fn save(&mut self, env: &Env) -> Result<()> {
        while let Some((owner, copy)) = self.0.front() {
            copy.save(env.store()?, *owner)?;
            self.0.pop_front();
        }
        Ok(())
    }
}
