//! The logs of one process, or of all the guests of one sentry.

use super::engine::{Candidate, CandidateKey};
use super::pending::PendingLog;
use super::places::{LogFile, Places};
use super::tail::Tail;
use super::turnover::QUICK_POLL;
use super::unsaved::{Failure, LogPart};
use super::walks::Walks;
use super::{guests, stdio};
use crate::base::addr::ProcessAddr;

use crate::base::scan::Scan;

use crate::capture::locate::merged::{clocks_now, unwatched};
use crate::capture::scan::ProcessScan;
use crate::proc::Process;
use crate::resolve::snapshot::Identity;
use crate::runtimes::{Log, LogFormat};
use crate::store::EXCLUSION;
use crate::sys::clock::{self, SECOND};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A sandbox may have many guests, and each log takes a descriptor.
const MOST_LOGS: usize = 256;

pub(crate) struct Follower {
    /// The process, or the sentry.
    pub owner: Process,
    places: Places,
    tails: Vec<Tail>,
    /// Logs whose files have been replaced.
    ended: Vec<PendingLog>,
    walks: Option<Walks>,
    /// The binary that may hold an engine to walk. It is examined only when a walk is due, since logs must not wait.
    candidate: Option<Candidate>,
    candidate_key: Option<CandidateKey>,
    /// Whether it is a Node that was asked to list all its code.
    may_list_all: bool,
    /// The head of glibc's list of streams.
    streams: Option<ProcessAddr>,
    /// A sandbox's stubs that run JIT code.
    stubs: Vec<Process>,
    /// How the clocks stood within the last second.
    clocks: Scan,
    /// This is set when the store has had no room for the logs.
    paused_until: Option<Instant>,
}

impl Follower {
    pub(super) fn new(owner: Process) -> Self {
        Self {
            places: Places::of(&owner),
            owner,
            tails: Vec::new(),
            ended: Vec::new(),
            walks: None,
            candidate: None,
            candidate_key: None,
            may_list_all: false,
            streams: None,
            stubs: Vec::new(),
            clocks: Scan::default(),
            paused_until: None,
        }
    }

    /// Learns where the logs are from a scan of the owner, of one of its descendants or of one of its stubs.
    pub(super) fn learn(&mut self, scan: &ProcessScan) {
        if self.places.is_sandbox() {
            return self.add_stub(scan);
        }
        self.places.find_directories();
        for marker in &scan.markers {
            self.places.add_marker(&scan.process, marker);
        }
        // Only a jitdump is read from its writer's buffer.
        self.streams = if scan.markers.is_empty() {
            None
        } else {
            stdio::streams_of(scan)
        };
    }

    fn add_stub(&mut self, scan: &ProcessScan) {
        let is_known = self.stubs.iter().any(|stub| stub.id == scan.process.id);
        if scan.identity.leader.is_none() && !is_known {
            // It may be in a container that has only just joined the pod.
            self.places.find_directories();
            self.stubs.push(scan.process.clone());
        }
    }

    /// Walks the owner's code from now on, if this binary of its own holds an engine.
    pub(super) fn consider(&mut self, candidate: Candidate, owner: &Identity) {
        self.may_list_all = !candidate.is_jvm && owner.lists_code && !owner.omits_code;
        let key = Some(candidate.key());
        if self.places.is_sandbox() || self.candidate_key == key {
            return;
        }
        self.candidate_key = key;
        self.candidate = Some(candidate);
        if let Some(mut old) = self.walks.take()
            && old.walked_at.is_some()
        {
            old.confirm(&self.owner, self.clocks);
            self.ended.push(old.pending);
        }
    }

    fn read_clocks(&mut self) {
        let has_logs = !self.tails.is_empty() || self.is_walked();
        if has_logs && clock::now() - self.clocks.time > SECOND {
            self.clocks = clocks_now();
        }
    }

    /// Whether it may be a JVM or a Node. A Node's own log gives more than a walk would and costs less, if it can be read.
    pub fn is_walked(&self) -> bool {
        let has_own_log = self.tails.iter().any(|tail| tail.position.has_bytes());
        let may_have_engine = self.walks.is_some() || self.candidate.is_some();
        may_have_engine && !(self.may_list_all && has_own_log) && !self.is_paused()
    }

    /// When the last complete walk of its code began.
    pub fn walked_at(&self) -> Option<i64> {
        self.walks.as_ref()?.walked_at
    }

    /// Walks its code, if it [is walked](Self::is_walked).
    pub fn walk(&mut self) {
        if !self.is_walked() {
            return;
        }
        if let Some(candidate) = self.candidate.take() {
            self.walks = candidate.examine().map(Arc::new).map(Walks::new);
        }
        self.read_clocks();
        let Some(walks) = &mut self.walks else { return };
        if walks.needs_new_log() {
            walks.confirm(&self.owner, self.clocks);
            self.ended.push(walks.start_over());
        }
        walks.walk(&self.owner, self.clocks);
    }

    /// Notes whether V8 has collected garbage. This is cheap. Says whether it is worth doing again before the next walk.
    pub fn poll_collections(&mut self) -> bool {
        let walks = self.walks.as_mut();
        walks.is_some_and(|walks| walks.poll(&self.owner))
    }

    /// Takes in what the files have gained, and says whether there was anything. This is cheap.
    pub fn poll(&mut self) -> bool {
        self.read_clocks();
        let mut has_changed = false;
        for tail in &mut self.tails {
            has_changed |= tail.poll(self.clocks, &mut self.ended);
        }
        if has_changed && self.tails.iter().any(Tail::is_unlinked) {
            self.reopen();
        }
        self.ended.retain(|pending| pending.is_unsaved);
        has_changed
    }

    /// How often its logs must be polled, so that few samples fall between two polls that differ.
    pub fn poll_interval(&self) -> Duration {
        let intervals = self.tails.iter().map(Tail::poll_interval);
        intervals.min().unwrap_or(QUICK_POLL)
    }

    /// Opens the logs that are there now, and ends those that have been deleted.
    fn reopen(&mut self) {
        if self.is_paused() {
            return;
        }
        let found = self.places.open();
        let is_deleted =
            |tail: &mut Tail| tail.is_unlinked() && !found.iter().any(|log| tail.is_of(&log.file));
        let deleted: Vec<Tail> = self.tails.extract_if(.., is_deleted).collect();
        for log in found {
            if let Some(tail) = self.tails.iter_mut().find(|tail| tail.is_of(&log.file)) {
                tail.file = log.file;
            } else if self.tails.len() < MOST_LOGS {
                self.add_tail(log, &deleted);
            }
        }
        for Tail { mut position, .. } in deleted {
            position.confirm(position.unchanged_at, self.clocks);
            self.ended.push(position.pending);
        }
    }

    fn add_tail(&mut self, LogFile { name, file }: LogFile, deleted: &[Tail]) {
        let has_host_clock = LogFormat::of(&name) == LogFormat::Dump && !self.places.is_sandbox();
        let skew = if has_host_clock {
            self.owner.clock_skew()
        } else {
            None
        };
        let mut tail = Tail::new(name, file, &self.owner, skew);
        // It took the other's place a moment before we saw that one go.
        if let Some(replaced) = deleted.iter().find(|old| old.name() == tail.name()) {
            tail.position.polled_at = replaced.position.unchanged_at;
        }
        self.tails.push(tail);
    }

    /// Looks for new files, polls, and reads what is still in a buffer. Says whether anything had changed.
    pub fn search(&mut self) -> bool {
        self.reopen();
        let mut has_changed = self.poll();
        let now = clock::now();
        for tail in &mut self.tails {
            if tail.kind() == LogFormat::Dump
                && let Some(streams) = self.streams
                && let Some(buffer) = stdio::unwritten(&self.owner, streams, tail.name())
            {
                has_changed |= tail.note_buffer(buffer, now);
            }
        }
        has_changed
    }

    /// Matches a sandbox's logs to its stubs. It reads the logs whole.
    pub fn find_guests(&mut self) {
        self.stubs.retain(Process::is_alive);
        if self.stubs.is_empty() {
            return;
        }
        for tail in &mut self.tails {
            if !tail.position.has_bytes() {
                continue;
            }
            let Some(file) = tail.current() else { continue };
            let pending = &mut tail.position.pending;
            let whole = Log {
                facts: pending.log.facts.clone(),
                ..unwatched(pending.log.name.clone(), file).to_log()
            };
            for stub in guests::owners_by_memory(whole, &self.stubs) {
                pending.is_unsaved |= pending.log.facts.guests.insert(stub);
            }
        }
    }

    /// Brings the logs up to now.
    pub fn catch_up(&mut self) {
        // This is asked first, so the search finds all that a process wrote before it ended.
        let is_alive = self.owner.is_alive();
        self.search();
        self.find_guests();
        for Tail { position, .. } in &mut self.tails {
            if !is_alive {
                position.close(clock::now, self.clocks);
            }
            position.confirm(position.polled_at, self.clocks);
        }
        self.walk();
        if let Some(walks) = &mut self.walks {
            walks.confirm(&self.owner, self.clocks);
        }
    }

    /// Whether there is a log that may grow.
    pub fn has_files(&self) -> bool {
        !self.tails.iter().all(Tail::is_our_map)
    }

    /// Whether the runtime has written a perf map of its own.
    pub fn has_map(&self) -> bool {
        self.tails
            .iter()
            .any(|tail| tail.position.has_bytes() && tail.kind() == LogFormat::Map)
    }

    /// All that it has read, if it has never saved.
    pub fn logs(&self) -> Vec<Log> {
        self.pending().map(|pending| pending.log.to_log()).collect()
    }

    fn pending(&self) -> impl Iterator<Item = &PendingLog> {
        let of_files = self.tails.iter().map(|tail| &tail.position.pending);
        let of_walks = self.walks.iter().map(|walks| &walks.pending);
        self.ended.iter().chain(of_files).chain(of_walks)
    }

    /// Takes out what is new in each log, to be saved.
    pub fn take_unsaved(&mut self) -> Vec<LogPart> {
        self.recover_from_failures();
        let owner = self.owner.id;
        let mut ended = std::mem::take(&mut self.ended);
        let of_files = self.tails.iter_mut().map(|tail| &mut tail.position.pending);
        let of_walks = self.walks.iter_mut().map(|walks| &mut walks.pending);
        let logs = ended.iter_mut().chain(of_files).chain(of_walks);
        logs.filter_map(|pending| pending.take_part(owner))
            .collect()
    }

    /// Reads anew each log whose copy in the store is lost.
    fn recover_from_failures(&mut self) {
        if self
            .pending()
            .any(|pending| pending.failure() == Some(Failure::NoRoom))
        {
            return self.pause();
        }
        for Tail { position, .. } in &mut self.tails {
            if position.pending.failure().is_some() {
                position.start_over();
                position.polled_at = None;
            }
        }
        if let Some(walks) = &mut self.walks
            && walks.pending.failure().is_some()
        {
            walks.start_over();
        }
    }

    /// Drops what cannot be saved, and reads no more until the store will consider it again.
    fn pause(&mut self) {
        self.tails.clear();
        if let Some(walks) = &mut self.walks {
            walks.start_over();
        }
        self.paused_until = Some(Instant::now() + EXCLUSION);
    }

    fn is_paused(&self) -> bool {
        self.paused_until
            .is_some_and(|until| Instant::now() < until)
    }
}
