//! Scans a tracked process or the kernel's modules, and hands the result to the workers.

use super::Tracker;
use super::comparisons::Comparison;
use super::quiet::QuietTime;
use crate::base::error::{ErrorKind, Result};
use crate::base::log;
use crate::capture::scan::{ProcessScan, Scanner};
use crate::capture::watch::Counters;
use crate::capture::watch::keeper::{ModuleUpdate, SaveOptions};
use crate::proc::modules::ModuleScan;
use crate::proc::procfs::Slot;
use crate::sys::clock;
use std::time::Instant;

impl Tracker<'_> {
    /// Scans the processes that the kernel has reported on, and whose turn has come `by` this time.
    pub(super) fn scan_due(&mut self, by: Instant) {
        let due = self.due.extract_if(|_, when| *when <= by);
        let slots: Vec<Slot> = due.map(|(slot, _)| slot).collect();
        let mut scanner = Scanner::quick();
        // The map file is not urgent, so it waits for the next tick.
        let options = SaveOptions {
            keep_if_unchanged: true,
            write_map: false,
        };
        for slot in slots {
            self.scan(slot, &mut scanner, options);
        }
    }

    /// Scans the process in `slot`, if it is tracked.
    pub(super) fn scan(&mut self, slot: Slot, scanner: &mut Scanner, options: SaveOptions) {
        let proc = &self.env.proc;
        let started = Instant::now();
        let Some(tracked) = self.tracked.get_mut(&slot) else {
            return;
        };
        // The fingerprints are read first, so a change during the scan shows at the next tick.
        tracked.fingerprint = proc.fingerprint(slot);
        tracked.code_fingerprint = match self.events {
            Some(_) => None,
            None => proc.code_fingerprint(slot),
        };
        let process = match proc.at(slot) {
            Ok(process) if process.id == tracked.id => process,
            _ => return self.untrack(slot),
        };
        tracked.needs_scan = false;
        tracked.map_is_stale = self.writes_maps && !options.write_map;
        let result = scanner.scan(self.env, &process);
        let scans = self.take_scans(slot, result);
        if self.comparisons.of(slot).is_some() {
            // A scan must not be saved before an earlier one of the same process.
            scans.iter().for_each(|scan| self.workers.follow(scan));
            self.comparisons.request(process, options);
        } else if scans.iter().any(|scan| scan.is_partial) {
            let without_map = SaveOptions {
                write_map: false,
                ..options
            };
            self.hand_over(scans, without_map);
            self.comparisons.request(process, options);
        } else {
            self.submit(slot, scans, options);
        }
        if let Some(tracked) = self.tracked.get_mut(&slot) {
            tracked.count_scan(started);
        }
    }

    /// Notes what a scan shows of the process in `slot`, or warns that it failed. A scan of its leader may come first.
    fn take_scans(&mut self, slot: Slot, result: Result<Vec<ProcessScan>>) -> Vec<ProcessScan> {
        let scans = match result {
            Ok(scans) => scans,
            Err(error) if error.kind == ErrorKind::NoProcess => Vec::new(),
            Err(error) => {
                self.unscanned.remove(&slot);
                Counters::add(&self.counters.skipped, 1);
                log::warn_error(&error);
                Vec::new()
            }
        };
        if let Some(tracked) = self.tracked.get_mut(&slot)
            && let Some(own) = scans.iter().find(|scan| scan.identity.id == tracked.id)
        {
            tracked.is_stub = own.identity.sentry.is_some();
            tracked.has_jit = own.may_have_jit();
        }
        scans
    }

    pub(super) fn submit_comparison(
        &mut self,
        comparison: &Comparison,
        result: Result<Vec<ProcessScan>>,
    ) {
        let scans = self.take_scans(comparison.slot, result);
        if comparison.is_outdated {
            self.hand_over(scans, comparison.options);
        } else {
            self.submit(comparison.slot, scans, comparison.options);
        }
    }

    /// Waits for all the whole scans that have been asked for.
    pub(super) fn finish_comparisons(&mut self) {
        self.comparisons.begin_next();
        while let Some((comparison, result)) = self.comparisons.wait() {
            self.submit_comparison(&comparison, result);
            self.comparisons.begin_next();
        }
    }

    /// Hands over a whole scan of the process in `slot` that no report has outdated, and so starts a quiet time.
    fn submit(&mut self, slot: Slot, scans: Vec<ProcessScan>, mut options: SaveOptions) {
        if let Some(tracked) = self.tracked.get_mut(&slot)
            && let Some(own) = scans.iter().find(|scan| scan.identity.id == tracked.id)
        {
            if !own.exited {
                self.unscanned.remove(&slot);
            }
            if let Some(quiet) = &mut tracked.quiet {
                quiet.process = own.identity.clone();
            } else if self.events.is_some() {
                // The scan that starts a quiet time must be kept, even if it shows nothing new.
                options.keep_if_unchanged = true;
                tracked.quiet = Some(QuietTime::starting_with(own));
            }
        }
        self.hand_over(scans, options);
    }

    /// Has scans saved, and the logs of their JITs followed.
    fn hand_over(&self, scans: Vec<ProcessScan>, options: SaveOptions) {
        for mut scan in scans {
            if self.events.is_some() {
                scan.scan.perf_offset = clock::perf_offset();
            }
            self.workers.follow(&scan);
            self.workers.save(scan, options);
        }
    }

    /// Lists the kernel's modules, and has the list saved if it has changed.
    pub(super) fn scan_modules(&mut self) {
        let now = ModuleScan::now(&self.env.proc);
        let before = self.modules.replace(now.clone());
        let has_changed = match &before {
            Some(before) => before.modules != now.modules,
            None => !now.modules.is_empty(),
        };
        if has_changed {
            self.workers.save_modules(ModuleUpdate { now, before });
        }
    }
}
