//! The queues from the tracker to the two threads that do its slow work.
//!
//! Sending fails only if a thread has ended, and then there is nobody to give the job to.

use crate::capture::scan::ProcessScan;
use crate::capture::watch::jits::JitJob;
use crate::capture::watch::keeper::{KeeperJob, ModuleUpdate, Save, SaveOptions};
use crate::resolve::snapshot::Identity;
use std::ops::Range;
use std::sync::mpsc::{self, SyncSender};

#[derive(Clone)]
pub(super) struct Workers {
    keeper: SyncSender<KeeperJob>,
    jit_watcher: SyncSender<JitJob>,
}

impl Workers {
    pub fn new(keeper: SyncSender<KeeperJob>, jit_watcher: SyncSender<JitJob>) -> Self {
        Self {
            keeper,
            jit_watcher,
        }
    }

    /// Has the logs of a process's JIT followed. A systrap worker's logs are followed through its leader.
    pub fn follow(&self, scan: &ProcessScan) {
        if scan.may_have_jit() && scan.identity.leader.is_none() {
            _ = self
                .jit_watcher
                .send(JitJob::Follow(Box::new(scan.clone())));
        }
    }

    pub fn save(&self, scan: ProcessScan, options: SaveOptions) {
        _ = self
            .keeper
            .send(KeeperJob::Save(Save::Scan(Box::new(scan), options)));
    }

    pub fn save_quiet_time(&self, process: Identity, time: Range<i64>) {
        _ = self
            .keeper
            .send(KeeperJob::Save(Save::Quiet(Box::new(process), time)));
    }

    pub fn save_modules(&self, update: ModuleUpdate) {
        _ = self.keeper.send(KeeperJob::Modules(update));
    }

    /// Asks the keeper for its periodic work. If its queue is full, that waits for a later tick.
    pub fn tick(&self) {
        _ = self.keeper.try_send(KeeperJob::Tick);
    }

    /// Waits until both threads have done all that they were given.
    pub fn flush(&self) {
        let (done, answer) = mpsc::channel();
        _ = self.keeper.send(KeeperJob::Flush(done));
        _ = answer.recv();
        let (done, answer) = mpsc::channel();
        _ = self.jit_watcher.send(JitJob::Flush(done));
        _ = answer.recv();
    }
}
