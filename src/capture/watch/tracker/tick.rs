//! The tracker's periodic work. It finds the processes that came and went, and catches up on what was not urgent.

use super::Tracker;
use crate::base::id::Digest;
use crate::capture::scan::Scanner;
use crate::capture::watch::Counters;
use crate::capture::watch::keeper::SaveOptions;
use crate::proc::procfs::Slot;

/// What a tick has read about one process.
#[derive(Clone, Copy)]
enum Polled {
    /// Nothing, since the kernel reports each change.
    No,
    /// Its fingerprint, if that could be read.
    Yes(Option<Digest>),
}

impl Polled {
    fn fingerprint(self) -> Option<Digest> {
        match self {
            Self::No => None,
            Self::Yes(fingerprint) => fingerprint,
        }
    }

    fn differs_from(self, known: Option<Digest>) -> bool {
        matches!(self, Self::Yes(fingerprint) if fingerprint != known)
    }
}

impl Tracker<'_> {
    pub(super) fn tick(&mut self) {
        let proc = &self.env.proc;
        // After lost records, one tick polls to make up for them.
        let is_polling = self.events.is_none() || std::mem::take(&mut self.lost_events);
        let mut slots = proc.slots();
        slots.sort_unstable();
        self.forget_all_but(&slots);
        self.dead_maps.sweep(proc);
        self.find_containers();
        // A process can be moved into a cgroup, which makes no record.
        for slot in self.selector.cgroup_members(proc) {
            self.passed_over.remove(&slot);
        }

        let mut scanner = Scanner::quick();
        for slot in slots {
            let polled = if is_polling {
                Polled::Yes(proc.fingerprint(slot))
            } else {
                Polled::No
            };
            if self.needs_selecting(slot, polled) {
                self.untrack(slot);
                if !self.track_if_selected(slot, None) {
                    self.passed_over.insert(slot, polled.fingerprint());
                }
            }
            self.scan_if_stale(slot, polled, &mut scanner);
        }
        Counters::set(&self.counters.processes, self.tracked.len() as u64);
        self.scan_modules();
        self.workers.tick();
    }

    /// Forgets the processes that have ended. `running` is sorted.
    fn forget_all_but(&mut self, running: &[Slot]) {
        let is_running = |slot: &Slot| running.binary_search(slot).is_ok();
        self.passed_over.retain(|slot, _| is_running(slot));
        let known = self.tracked.keys().chain(self.unscanned.keys());
        let ended: Vec<Slot> = known.copied().filter(|slot| !is_running(slot)).collect();
        for slot in ended {
            self.untrack(slot);
        }
    }

    /// Whether the selector has not been asked about the process that is in `slot` now.
    fn needs_selecting(&self, slot: Slot, polled: Polled) -> bool {
        if let Some(tracked) = self.tracked.get(&slot) {
            // Its pid may be another process's by now.
            return polled.differs_from(tracked.fingerprint)
                && !self
                    .env
                    .proc
                    .at(slot)
                    .is_ok_and(|process| process.id == tracked.id);
        }
        match self.passed_over.get(&slot) {
            Some(&fingerprint) => polled.differs_from(fingerprint) && self.selector.is_open(),
            None => true,
        }
    }

    fn scan_if_stale(&mut self, slot: Slot, polled: Polled, scanner: &mut Scanner) {
        let Some(tracked) = self.tracked.get_mut(&slot) else {
            return;
        };
        if polled.differs_from(tracked.fingerprint) {
            tracked.fingerprint = polled.fingerprint();
            let code = self.env.proc.code_fingerprint(slot);
            if code.is_none() || code != tracked.code_fingerprint {
                tracked.needs_scan = true;
            }
        }
        // gVisor puts new content in pages that stay mapped, which no fingerprint shows.
        let may_have_new_content = tracked.is_stub && matches!(polled, Polled::Yes(_));
        if tracked.needs_scan || may_have_new_content || tracked.map_is_stale {
            let was_reported = self.due.remove(&slot).is_some();
            let options = SaveOptions {
                keep_if_unchanged: was_reported,
                write_map: self.writes_maps,
            };
            self.scan(slot, scanner, options);
        }
    }
}
