//! The followers of several processes, and the names that their logs give.

use super::engine::Candidate;
use super::follower::Follower;
use super::unsaved::UnsavedLogs;
use crate::base::error::Result;
use crate::base::id::Pid;
use crate::base::id::ProcessId;
use crate::capture::env::Env;
use crate::capture::scan::ProcessScan;
use crate::perfdata::recording::timeline::LATEST;
use crate::proc::Process;
use crate::runtimes::{Growing, Inherited, JitCode, Log, LogScope};
use crate::symbols::Binary;
use crate::symbols::demangle::Demangle;
use crate::sys::clock;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

/// A follower for each owner of logs.
#[derive(Default)]
pub(crate) struct Followers {
    by_owner: BTreeMap<ProcessId, Follower>,
    /// Whether Node's code is left unread.
    skips_v8: bool,
}

impl Followers {
    /// Reads the logs of these processes once.
    pub fn of(scans: &[ProcessScan]) -> Self {
        Self::default().read(scans)
    }

    fn read(mut self, scans: &[ProcessScan]) -> Self {
        for scan in scans {
            self.add(scan);
        }
        self.iter_mut().for_each(Follower::catch_up);
        self
    }

    /// Follows the logs that may name a process's code. Returns their owners, which are the process itself, and its
    /// sentry or its ancestors.
    pub fn add(&mut self, scan: &ProcessScan) -> Vec<ProcessId> {
        if !scan.may_have_jit() {
            return Vec::new();
        }
        let mut owners = vec![scan.memory_owner()];
        owners.extend(scan.identity.sentry);
        owners.extend(&scan.identity.ancestors);
        for &id in &owners {
            if !self.by_owner.contains_key(&id)
                && let Some(owner) = open_owner(id, scan)
            {
                self.by_owner.insert(id, Follower::new(owner));
            }
            if let Some(follower) = self.get_mut(id) {
                follower.learn(scan);
            }
        }
        if let Some(candidate) = self.binary_to_walk(scan)
            && let Some(follower) = self.get_mut(scan.memory_owner())
        {
            follower.consider(candidate, &scan.identity);
        }
        owners
    }

    fn binary_to_walk(&self, scan: &ProcessScan) -> Option<Candidate> {
        if let Some(jvm) = Candidate::jvm_in(scan) {
            return Some(jvm);
        }
        if self.skips_v8 {
            return None;
        }
        Candidate::v8_in(scan)
    }

    pub fn get(&self, owner: ProcessId) -> Option<&Follower> {
        self.by_owner.get(&owner)
    }

    pub fn get_mut(&mut self, owner: ProcessId) -> Option<&mut Follower> {
        self.by_owner.get_mut(&owner)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Follower> {
        self.by_owner.values_mut()
    }

    pub fn remove(&mut self, owner: ProcessId) {
        self.by_owner.remove(&owner);
    }

    /// Stops following the processes that had this pid and have ended.
    pub fn remove_ended(&mut self, pid: Pid) {
        self.by_owner
            .retain(|id, follower| id.pid != pid || follower.owner.is_alive());
    }

    pub fn save(&mut self, env: &Env) -> Result<()> {
        let mut unsaved = UnsavedLogs::default();
        for follower in self.iter_mut() {
            unsaved.add(follower.take_unsaved());
        }
        unsaved.save(env)
    }

    /// The names that a process's JIT code has now. `more` are further logs of its own.
    pub fn names(
        &self,
        scan: &ProcessScan,
        more: &[Growing],
        demangle: Demangle,
    ) -> Option<Arc<Binary>> {
        let scope = LogScope {
            demangle,
            ..LogScope::NOW
        };
        let owner = scan.memory_owner();
        let mut logs = Vec::new();
        if let Some(sentry) = scan.identity.sentry {
            logs = self.logs_of(sentry);
            logs.retain(|log| log.facts.guests.contains(&owner.pid));
        }
        logs.extend(self.logs_of(owner));
        logs.extend(more.iter().map(Growing::to_log));
        let inherited = Inherited::from_ancestors(
            scan.identity.id,
            &scan.identity.ancestors,
            |ancestor, inherited| JitCode::new(self.logs_of(ancestor), &scope, inherited),
            fork_time,
        );

        // Code that is walked is known only as of its walk.
        let time = match self.get(owner).and_then(Follower::walked_at) {
            Some(walked_at) => walked_at as u64,
            None => LATEST,
        };
        let table = JitCode::new(logs, &scope, inherited)?.table(time);
        if table.entries().is_empty() {
            return None;
        }
        Some(Binary::of_names(table))
    }

    fn logs_of(&self, owner: ProcessId) -> Vec<Log> {
        self.get(owner).map(Follower::logs).unwrap_or_default()
    }
}

/// The process with this ID, if it is the scanned one or is still running.
fn open_owner(id: ProcessId, scan: &ProcessScan) -> Option<Process> {
    if id == scan.identity.id {
        return Some(scan.process.clone());
    }
    let process = scan.process.proc.process(id.pid).ok()?;
    (process.id == id).then_some(process)
}

/// When a process was forked, by the clock of our scans. The kernel gives that time only to the tick.
fn fork_time(process: ProcessId) -> Range<u64> {
    let since_boot = clock::read(libc::CLOCK_BOOTTIME).unwrap_or(0);
    let age = since_boot - clock::ticks_to_nanos(process.start);
    let earliest = (clock::now() - age).max(0) as u64;
    earliest..earliest + clock::ticks_to_nanos(1) as u64
}

/// The same scan, with the names that the process's JIT code has now.
pub(crate) fn with_jit(env: &Env, mut scan: ProcessScan) -> ProcessScan {
    let followers = Followers::of(std::slice::from_ref(&scan));
    scan.jit = followers.names(&scan, &[], env.demangle);
    scan
}

/// The same for a map that may stay as it is for the rest of the process's life. V8 soon gives its addresses to other
/// functions, so the names from a walk of it are left out.
pub(crate) fn with_lasting_jit(env: &Env, mut scan: ProcessScan) -> ProcessScan {
    let followers = Followers {
        skips_v8: true,
        ..Followers::default()
    };
    let followers = followers.read(std::slice::from_ref(&scan));
    scan.jit = followers.names(&scan, &[], env.demangle);
    scan
}
