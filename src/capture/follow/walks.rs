//! Walks the code of one JVM or Node again and again, and keeps the changes as a log.

use super::engine::{Engine, Walked, Walker};
use super::pending::PendingLog;
use super::resident::ResidentMemory;
use crate::base::error::cause;
use crate::base::scan::Scan;
use crate::base::{limits, log};
use crate::proc::Process;
use crate::runtimes::{Arrival, LogFacts, v8};
use crate::sys::blob::Blob;
use crate::sys::{clock, deadline};
use std::io;
use std::sync::Arc;

pub(super) struct Walks {
    engine: Arc<Engine>,
    /// A walk that fails loses it.
    walker: Option<Walker>,
    /// What the polls between walks have found, and the log does not have yet.
    polls: v8::Polls,
    pub pending: PendingLog,
    log_size: u64,
    /// When the last complete walk began.
    pub walked_at: Option<i64>,
    /// Why the last walk failed, if it did.
    failure: Option<String>,
}

impl Walks {
    pub fn new(engine: Arc<Engine>) -> Self {
        Self {
            pending: PendingLog::new(engine.log_name().into(), LogFacts::default()),
            engine,
            walker: None,
            polls: v8::Polls::default(),
            log_size: 0,
            walked_at: None,
            failure: None,
        }
    }

    /// Begins a new log, which lists everything again, and returns the old one.
    pub fn start_over(&mut self) -> PendingLog {
        std::mem::replace(self, Self::new(self.engine.clone())).pending
    }

    /// Whether the log is large, or cannot go on because its walker is lost.
    pub fn needs_new_log(&self) -> bool {
        let has_lost_walker = self.walker.is_none() && self.walked_at.is_some();
        self.log_size > limits::TEXT_FILE / 8 || has_lost_walker
    }

    pub fn walk(&mut self, process: &Process, clocks: Scan) {
        let began = clock::now();
        self.failure = None;
        match self.walk_within_deadline(process) {
            Ok(Walked::Changes(changes)) => self.add_changes(changes, began, clocks),
            Ok(Walked::NoCode) => {}
            // A process that is exiting loses its memory before it counts as ended.
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
            Ok(Walked::NotFound) => self.failure = Some("it shows no code".into()),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                self.failure =
                    Some("its memory may not be read, which takes CAP_SYS_PTRACE".into());
            }
            Err(error) => self.failure = Some(cause(&error)),
        }
        // A JVM that has never shown code may not have set its flags yet either, so its layout is read again.
        if self.walked_at.is_none() {
            self.walker = None;
        }
    }

    fn walk_within_deadline(&mut self, process: &Process) -> io::Result<Walked> {
        let mut walker = self.walker.take();
        let engine = self.engine.clone();
        let process = process.clone();
        let (walked, walker) = deadline::within(limits::ANSWER_TIME, move || {
            Ok((engine.walk(&process, &mut walker)?, walker))
        })?;
        self.walker = walker;
        Ok(walked)
    }

    /// Reads the counts of V8's collections, and says whether there are any to read.
    pub fn poll(&mut self, process: &Process) -> bool {
        let counters = self
            .walker
            .as_ref()
            .map(Walker::counters)
            .unwrap_or_default();
        if counters.is_empty() {
            return false;
        }
        let began = clock::now();
        let process = process.clone();
        let counts = deadline::within(limits::ANSWER_TIME, move || {
            let memory = ResidentMemory::open(&process)?;
            let read = |addr, bytes: &mut [u8]| memory.read(addr, bytes);
            Ok(counters.iter().filter_map(|it| it.poll(read)).collect())
        });
        // Memory that does not answer is not asked again before the next walk.
        let has_answered = counts.is_ok();
        self.polls
            .add(counts.unwrap_or_default(), began..clock::now());
        has_answered
    }

    fn append(&mut self, lines: String) {
        if !lines.is_empty() {
            self.log_size += lines.len() as u64;
            self.pending.log.pieces.push(Blob::from_bytes(lines.into()));
        }
    }

    /// Logs the result of a complete walk.
    fn add_changes(&mut self, mut changes: String, began: i64, clocks: Scan) {
        let previous_walk = self.walked_at.replace(began);
        changes += &self.polls.take_changes();
        if changes.is_empty() {
            return;
        }
        self.append(changes);
        let by = if previous_walk.is_none() && self.engine.has_lasting_code() {
            began
        } else {
            clock::now()
        };
        self.pending.add_arrival(Arrival {
            end: self.log_size,
            after: previous_walk,
            by,
            clocks,
        });
    }

    /// Notes that all that is listed was still there at the last walk, or warns if no walk has succeeded.
    pub fn confirm(&mut self, process: &Process, clocks: Scan) {
        if let Some(walked_at) = self.walked_at {
            let polls = self.polls.take_all();
            self.append(polls);
            self.pending.confirm(self.log_size, walked_at, clocks);
        } else if let Some(failure) = &self.failure
            && process.is_alive()
        {
            log::warn(self.engine.describe_failure(process, failure));
        }
    }
}
