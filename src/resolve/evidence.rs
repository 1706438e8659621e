//! The questions that the resolver may ask. Whoever answers them does the I/O, and decides nothing.

use super::candidate::{Candidate, Candidates, Found, Wanted};
use super::clocks::Clocks;
use crate::base::id::{Boot, BuildId, Digest, FileState, Inode, Pid, ProcessId};
use crate::base::reason::Miss;
use crate::base::text::Name;
use crate::resolve::module::ModuleChange;
use crate::resolve::snapshot::Snapshot;
use crate::runtimes::Log;
use crate::symbols::Binary;
use crate::symbols::elf::Elf;
use crate::sys::blob::Blob;
use std::rc::Rc;
use std::sync::Arc;

/// The machine that we run on.
pub(crate) struct Machine {
    pub boot: Boot,
    pub hostname: String,
    /// Our own pid, then our parent's, and so on.
    pub us: Vec<Pid>,
    /// How names are to be shown on it.
    pub demangle: crate::symbols::demangle::Demangle,
}

/// Where a snapshot is from.
#[derive(Clone, PartialEq, Eq)]
pub(crate) enum SnapshotSource {
    /// A scan just now.
    Live,
    /// A snapshot of the boot with this ID.
    Stored { boot: String },
}

pub(crate) struct FoundSnapshot {
    pub snapshot: Snapshot,
    pub from: SnapshotSource,
    /// When the process started, by the wall clock.
    pub started: i64,
    /// The JIT map that its snapshot holds.
    pub jit_map: Option<Log>,
}

/// A JIT's log on the host, whose writer is not known.
pub(crate) struct Left {
    pub log: Log,
    pub state: FileState,
    /// Whether it is a map that we wrote.
    pub is_ours: bool,
}

/// A search for a file that is no longer mapped, or not where we can see it.
pub(crate) struct Search<'a> {
    pub wanted: &'a Wanted,
    pub build_id: Option<BuildId>,
    /// The closest relative of the process that is still alive.
    pub near: Option<ProcessId>,
}

/// What perf's cache has under a build ID.
#[derive(Default)]
pub(crate) struct Cached {
    pub binary: Option<Candidate>,
    pub debug: Option<Elf>,
    pub has_vdso: bool,
}

pub(crate) trait Evidence {
    fn machine(&self) -> &Machine;
    /// `clock` is the recording's, unless that is perf's default.
    fn clocks(&self, clock: Option<i32>) -> Clocks;
    /// A scan of the process that has this pid now.
    fn scan(&self, pid: Pid) -> Option<FoundSnapshot>;
    /// The snapshots of all that have had this pid, in the boots that are `wanted`.
    fn snapshots(&self, pid: Pid, wanted: &dyn Fn(&Boot) -> bool) -> Vec<FoundSnapshot>;
    /// The stubs that a sentry has been seen with.
    fn stubs(&self, sentry: ProcessId) -> Vec<Pid>;
    /// Notes that the file at `path` may soon be searched for, since some places give many files as cheaply as one.
    fn expect(&self, _path: &Name) {}
    /// Offers each place's candidates to `choose`, and makes a binary of its choice.
    fn search(
        &self,
        search: &Search<'_>,
        choose: &dyn Fn(Candidates<'_>) -> Result<Found, Miss>,
    ) -> Result<(Found, Arc<Binary>), Miss>;
    /// The file at a path on the host, if there is one.
    fn on_host(&self, path: &Name) -> Option<Rc<Candidate>>;
    fn in_cache(&self, id: BuildId) -> Rc<Cached>;
    /// The file that perf has put in its cache for `path`. Of several paths with one build ID, only the first is
    /// the one [`Self::in_cache`].
    fn cached_for_path(&self, _id: BuildId, _path: &Name) -> Option<Inode> {
        None
    }
    /// One of our own entries in perf's cache, if it is there and whole.
    fn entry(&self, id: BuildId) -> Option<Arc<Binary>>;
    /// A file as a binary, with the debug files that can be found for it on this machine.
    fn binary(&self, elf: Elf, path: &Name) -> Arc<Binary>;
    fn digest(&self, file: &Blob) -> Option<Digest>;
    /// The JIT logs of a process or a sentry: those that were saved, and those that it has now.
    fn jit_logs(&self, owner: ProcessId, from: &SnapshotSource) -> Vec<Log>;
    fn left_log(&self, path: &Name) -> Option<Left>;
    /// The maps of dead JITs with this pid that we have moved to the store, the earliest first.
    /// Each comes with a time, by the wall clock, by which its writer had ended.
    fn kept_maps(&self, pid: Pid) -> Vec<(i64, Left)>;
    /// What the user gave for a pid with `--merge`.
    fn merged_logs(&self, pid: Pid) -> Vec<Log>;
    /// How the modules changed in the latest boot that is `wanted`, up to now if that is the running one.
    fn module_changes(&self, wanted: &dyn Fn(&Boot) -> bool) -> Vec<ModuleChange>;
    /// Makes the next questions look again, for a recording that is still going on.
    fn forget(&self);

    /// Lets go of the JIT logs of the processes that had this pid and have ended.
    fn release(&self, _pid: Pid) {}
}
