//! Removes our maps of processes that have ended, or that run another program.
//!
//! The next owner of a pid may be another user's runtime, which could not replace the map and would fail.

use crate::base::id::Pid;
use crate::proc::procfs::Proc;
use crate::store::perf_map;
use rustc_hash::FxHashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How long a map outlives its process, for a `perf report` that follows at once.
pub(crate) const MAP_GRACE: Duration = Duration::from_secs(60);

/// The pids whose processes have ended and left a map of ours, and when that was noticed.
#[derive(Default)]
pub(super) struct DeadMaps(FxHashMap<Pid, Instant>);

impl DeadMaps {
    /// Notes that the process with this pid has ended.
    pub fn add(&mut self, pid: Pid) {
        if perf_map::our_map(pid).is_some() {
            self.0.insert(pid, Instant::now());
        }
    }

    /// Removes the map of a pid at once, unless it is that of a running process or of another program.
    pub fn remove_if_orphaned(&mut self, proc: &Arc<Proc>, pid: Pid) {
        self.0.remove(&pid);
        if perf_map::our_map(pid).is_some_and(|stamp| perf_map::is_orphaned(proc, pid, stamp)) {
            _ = std::fs::remove_file(perf_map::path(pid));
        }
    }

    /// Removes the map of a program that its process has left. The next may be a runtime under another user.
    pub fn remove_after_exec(pid: Pid) {
        if perf_map::our_map(pid).is_some() {
            _ = std::fs::remove_file(perf_map::path(pid));
        }
    }

    /// Removes the maps whose time is up, or whose pid has a new owner.
    pub fn sweep(&mut self, proc: &Arc<Proc>) {
        let mut due = Vec::new();
        for (&pid, ended) in &self.0 {
            if ended.elapsed() > MAP_GRACE || proc.process(pid).is_ok() {
                due.push(pid);
            }
        }
        for pid in due {
            self.remove_if_orphaned(proc, pid);
        }
    }
}
