//! The scans that take long, which run one at a time on a thread of their own.
//!
//! A program may copy its text to anonymous memory, as Node does for huge pages. A whole scan compares that copy with
//! the file, which takes a second on a busy machine. The search of a sandbox's root for a page of code takes longer
//! still. Meanwhile perf would not start, or other processes would start and end unseen, and take their JIT logs with
//! them. So the tracker's own scans skip that work, and the whole scan is made here.

use crate::base::error::Result;
use crate::capture::env::Env;
use crate::capture::scan::{ProcessScan, Scanner};
use crate::capture::watch::keeper::SaveOptions;
use crate::proc::Process;
use crate::proc::procfs::Slot;
use indexmap::IndexMap;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::Scope;

/// A whole scan that is under way, or has just ended.
pub(super) struct Comparison {
    pub slot: Slot,
    pub options: SaveOptions,
    /// Whether the process may have mapped a file since the scan began.
    pub is_outdated: bool,
}

pub(super) struct Comparisons {
    requests: Sender<Process>,
    results: Receiver<Result<Vec<ProcessScan>>>,
    pub running: Option<Comparison>,
    /// The processes that need a whole scan, in the order of their turns.
    waiting: IndexMap<Slot, (Process, SaveOptions)>,
}

impl Comparisons {
    /// Starts the thread, which ends when this value is dropped.
    pub fn start<'scope>(env: &'scope Env, scope: &'scope Scope<'scope, '_>) -> Self {
        let (requests, requested) = mpsc::channel();
        let (done, results) = mpsc::channel();
        scope.spawn(move || {
            for process in requested {
                _ = done.send(Scanner::default().scan(env, &process));
            }
        });
        Self {
            requests,
            results,
            running: None,
            waiting: IndexMap::new(),
        }
    }

    /// Asks for a whole scan. A process that is waiting already keeps its turn, and one scan serves both requests.
    pub fn request(&mut self, process: Process, mut options: SaveOptions) {
        if let Some((_, earlier)) = self.waiting.get(&process.slot) {
            options.keep_if_unchanged |= earlier.keep_if_unchanged;
            options.write_map |= earlier.write_map;
        }
        self.waiting.insert(process.slot, (process, options));
    }

    /// The scan that is under way, if it is of the process in `slot`.
    pub fn of(&mut self, slot: Slot) -> Option<&mut Comparison> {
        self.running.as_mut().filter(|running| running.slot == slot)
    }

    /// Begins the next scan, unless one is under way.
    pub fn begin_next(&mut self) {
        if self.running.is_none()
            && let Some((slot, (process, options))) = self.waiting.shift_remove_index(0)
            && self.requests.send(process).is_ok()
        {
            self.running = Some(Comparison {
                slot,
                options,
                is_outdated: false,
            });
        }
    }

    /// The scan that was under way and its result, if it has ended.
    pub fn take_ended(&mut self) -> Option<(Comparison, Result<Vec<ProcessScan>>)> {
        let result = self.results.try_recv().ok()?;
        Some((self.running.take()?, result))
    }

    /// The same, but it waits for the end. `None` if no scan is under way.
    pub fn wait(&mut self) -> Option<(Comparison, Result<Vec<ProcessScan>>)> {
        Some((self.running.take()?, self.results.recv().ok()?))
    }
}
