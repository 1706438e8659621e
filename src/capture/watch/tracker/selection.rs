//! Which processes are tracked.

use super::tracked::Tracked;
use super::{Tracker, Unscanned};
use crate::base::id::Pid;
use crate::capture::scan::Scanner;
use crate::capture::watch::Counters;
use crate::capture::watch::keeper::SaveOptions;
use crate::proc::Process;
use crate::proc::procfs::{Numbering, Slot};
use std::time::{Duration, Instant};

/// The shortest time between two look-ups of the selected containers.
const CONTAINER_LOOKUP_PAUSE: Duration = Duration::from_millis(10);

/// For how long the first scans may hold up a recording.
const LONGEST_DELAY: Duration = Duration::from_millis(300);

impl Tracker<'_> {
    /// Never selects this child of ours, and selects its descendants if they are `wanted`.
    pub fn follow_children_of(&mut self, pid: Pid, wanted: bool) {
        if let Some(slot) = self.env.proc.slot_of(pid) {
            self.launchers.insert(slot, wanted);
        }
    }

    /// Selects these processes, and scans them at once.
    pub fn add(&mut self, processes: &[Process]) {
        self.add_with(processes, &mut Scanner::default());
    }

    /// Selects these processes without holding up a recording. What takes long is scanned beside it.
    pub fn add_quickly(&mut self, processes: &[Process]) {
        let deadline = Instant::now() + LONGEST_DELAY;
        let mut scanner = Scanner::quick();
        for process in processes {
            if Instant::now() < deadline {
                self.add_with(std::slice::from_ref(process), &mut scanner);
            } else {
                self.track(process);
                self.due.insert(process.slot, deadline);
            }
        }
        self.comparisons.begin_next();
    }

    fn add_with(&mut self, processes: &[Process], scanner: &mut Scanner) {
        let options = SaveOptions {
            keep_if_unchanged: false,
            write_map: self.writes_maps,
        };
        for process in processes {
            self.track(process);
            self.scan(process.slot, scanner, options);
        }
    }

    /// Starts to track a process, unless it is tracked already or it is this one.
    fn track(&mut self, process: &Process) {
        if process.id.pid == std::process::id() && self.env.proc.numbering != Numbering::Given {
            return;
        }
        self.passed_over.remove(&process.slot);
        let known = self.tracked.get(&process.slot);
        if known.is_none_or(|known| known.id != process.id) {
            self.untrack(process.slot);
            self.tracked.insert(process.slot, Tracked::new(process.id));
        }
    }

    /// Forgets the process that had this slot, which has ended.
    pub(super) fn untrack(&mut self, slot: Slot) {
        self.due.remove(&slot);
        if self.unscanned.remove(&slot) == Some(Unscanned::MappedFile) {
            Counters::add(&self.counters.missed, 1);
        }
        if let Some(mut ended) = self.tracked.remove(&slot) {
            ended.end_quiet_time(self.events_read_at, &self.workers);
            if self.writes_maps {
                self.dead_maps.add(ended.id.pid);
            }
        }
    }

    /// Tracks the process if it is selected, and says whether it is. `parent` is the one that forked it, if known.
    pub(super) fn track_if_selected(&mut self, slot: Slot, parent: Option<Slot>) -> bool {
        let process = self.env.proc.at(slot);
        match process {
            _ if self.launchers.contains_key(&slot) => {}
            Ok(process) => {
                if self.selects_children_of(parent.unwrap_or(process.parent))
                    || self.selector.matches(&process, &self.containers)
                {
                    self.track(&process);
                    return self.tracked.contains_key(&slot);
                }
            }
            // It has ended already. If it would have been selected, it counts as missed once it has mapped a file.
            Err(_) => {
                if self.selector.all
                    || parent.is_some_and(|parent| self.selects_children_of(parent))
                {
                    self.unscanned.entry(slot).or_insert(Unscanned::Nothing);
                }
            }
        }
        self.passed_over.insert(slot, None);
        false
    }

    fn selects_children_of(&self, parent: Slot) -> bool {
        self.tracked.contains_key(&parent) || self.launchers.get(&parent) == Some(&true)
    }

    /// Looks up the selected containers again, and adds the processes of those that are new.
    pub(super) fn find_containers(&mut self) {
        if self.selector.wanted.is_empty()
            || self.containers_found_at.elapsed() <= CONTAINER_LOOKUP_PAUSE
        {
            return;
        }
        let containers = self.selector.chosen(&self.env.proc);
        let mut new = Vec::new();
        for (_, first_process) in &containers {
            if let Some(first) = first_process
                && !self.tracked.contains_key(&first.slot)
            {
                new.push(first.clone());
                new.extend(first.descendants());
            }
        }
        self.add_with(&new, &mut Scanner::quick());
        self.containers_found_at = Instant::now();
        self.containers = containers;
    }
}
