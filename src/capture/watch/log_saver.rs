//! The thread that writes JIT logs to the store, so that the one that reads them never waits for it.

use super::Counters;
use crate::capture::env::Env;
use crate::capture::follow::{LogPart, UnsavedLogs};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

const BETWEEN_RETRIES: Duration = Duration::from_secs(1);

pub(super) enum LogJob {
    Save(Vec<LogPart>),
    /// Answer once every earlier job is done.
    Flush(Sender<()>),
}

/// Runs until the queue is closed, and then gives what has failed one more try.
pub(super) fn serve(env: &Env, counters: &Counters, jobs: &Receiver<LogJob>) {
    let mut unsaved = UnsavedLogs::default();
    loop {
        let timeout = if unsaved.is_empty() {
            Duration::MAX
        } else {
            BETWEEN_RETRIES
        };
        let job = jobs.recv_timeout(timeout);
        let is_closed = matches!(job, Err(RecvTimeoutError::Disconnected));
        let mut waiting = None;
        match job {
            Ok(LogJob::Save(parts)) => unsaved.add(parts),
            Ok(LogJob::Flush(done)) => waiting = Some(done),
            Err(_) => {}
        }
        counters.report(unsaved.save(env));
        if let Some(done) = waiting {
            _ = done.send(());
        }
        if is_closed {
            return;
        }
    }
}
