//! The maps and jitdumps that lie on the host after their process has gone.
//!
//! Such a file has a pid in its name, but pids are reused. It may be an earlier owner's, or a later one's.

use crate::base::id::Pid;
use crate::base::mapping::{Backing, is_jit_marker, path_of, pid_in_jitdump_name};
use crate::base::text::Name;
use crate::perfdata::record::{FileId, Mmap};
use crate::perfdata::recording::timeline::AddressSpaceId;
use crate::resolve::Resolver;
use crate::resolve::coverage::signed;
use crate::resolve::evidence::Left;
use crate::resolve::indexed::{IndexedSnapshot, any_is_at, is_random};
use crate::runtimes::log::jitdump_name;
use crate::runtimes::{Log, dump};
use crate::symbols::map_file;
use crate::sys::clock::SECOND;
use std::rc::Rc;

const MOST_DUMPS: usize = 4;
/// How many files are opened to see whether they are jitdumps.
const MOST_MARKERS: usize = 32;
/// A runtime maps one page of its jitdump, and no page is larger than this.
const LARGEST_MARKER: u64 = 64 << 10;
/// A process's start time and a file's time are each rounded to a tick.
const TWO_TICKS: i64 = SECOND / 50;

type Snapshots = [Rc<IndexedSnapshot>];

/// Whether a map's first function is at a random address, where no other process would have a sample.
fn has_random_addresses(map: &Log) -> bool {
    let start = map.bytes.slice(0, 64).read_text().unwrap_or_default();
    let first = map_file::lines(&start).next().flatten();
    first.is_some_and(|line| is_random(line.span.start))
}

/// Whether a mapping of code may announce a jitdump. Only its file can show that it does.
fn may_be_marker(record: &Mmap) -> bool {
    record.backing() == Backing::File && record.offset.0 == 0 && record.span.len() <= LARGEST_MARKER
}

impl Resolver<'_> {
    /// The files that a process has left on the host.
    pub(super) fn left_logs(&self, space: AddressSpaceId, snapshots: &Snapshots) -> Vec<Log> {
        let timeline = self.timeline();
        let mut logs = Vec::from_iter(self.left_map(space, snapshots));
        let records = timeline.space(space).maps.iter();
        let mut markers: Vec<&Mmap> = records
            .map(|&id| &timeline.map(id).record)
            .filter(|record| is_jit_marker(&record.name) || may_be_marker(record))
            .collect();
        markers.sort_by_key(|record| !is_jit_marker(&record.name));
        markers.truncate(MOST_MARKERS);
        let dumps = markers
            .into_iter()
            .filter_map(|marker| self.left_dump(marker, space, snapshots));
        logs.extend(dumps.take(MOST_DUMPS));
        logs
    }

    fn left_map(&self, space: AddressSpaceId, snapshots: &Snapshots) -> Option<Log> {
        let map = self.replaced_map(space).or_else(|| self.host_map(space))?;
        if map.is_ours || !self.is_local() || self.is_stale(&map, space, snapshots) {
            return None;
        }
        // A map that was made after the recording may have been written at exit, or by a later owner of the pid.
        let is_later = map
            .state
            .born
            .is_some_and(|born| born > self.session.written);
        if is_later && !has_random_addresses(&map.log) {
            return None;
        }
        Some(map.log)
    }

    /// The jitdump that the mapping `marker` announces.
    fn left_dump(
        &self,
        marker: &Mmap,
        space: AddressSpaceId,
        snapshots: &Snapshots,
    ) -> Option<Log> {
        if !self.is_local() {
            return None;
        }
        let path = path_of(&marker.name);
        let mut dump = self.evidence.left_log(&path)?;
        let writer = pid_in_jitdump_name(&path.base()).or_else(|| dump::writer(&dump.log.bytes))?;
        if !self.is_own_dump(marker, writer, snapshots) {
            return None;
        }
        dump.log.name = jitdump_name(&path.base());
        let is_that_file = match marker.file {
            FileId::Inode { inode, generation } => dump.state.is_inode(inode, generation),
            _ => {
                let was_there = dump
                    .state
                    .born
                    .is_some_and(|born| born <= self.session.written);
                was_there && !self.is_stale(&dump, space, snapshots)
            }
        };
        is_that_file.then_some(dump.log)
    }

    /// A child that was forked before the recording has its parent's marker too. `pid` is the one that the file states.
    fn is_own_dump(&self, marker: &Mmap, pid: Pid, snapshots: &Snapshots) -> bool {
        if pid == marker.pid {
            return true;
        }
        if snapshots.is_empty() {
            // The file has a pid from inside a container, unless the recording has a process with that one.
            let is_recorded = self.timeline().space_at(pid, 0).0.is_some();
            return matches!(marker.file, FileId::Inode { .. }) && !is_recorded;
        }
        snapshots
            .iter()
            .any(|snapshot| snapshot.process.nested_pids.contains(&pid))
    }

    fn host_map(&self, space: AddressSpaceId) -> Option<Left> {
        let pid = self.timeline().space(space).pid;
        self.evidence
            .left_log(&Name::new(format!("/tmp/perf-{pid}.map")))
    }

    /// The map that was on the host when the process ended, if we have replaced that since.
    fn replaced_map(&self, id: AddressSpaceId) -> Option<Left> {
        let space = self.timeline().space(id);
        let (first, _) = self.session.window.unwrap_or_default();
        let alive_at = signed(space.since.max(first));
        for (ended_by, map) in self.evidence.kept_maps(space.pid) {
            if self.clocks().of_file(ended_by, None).earliest > alive_at {
                return Some(map);
            }
        }
        None
    }

    /// Whether a file was last written before the process started.
    fn is_stale(&self, file: &Left, space: AddressSpaceId, snapshots: &Snapshots) -> bool {
        let modified = file.state.times.modified;
        let since = self.timeline().space(space).since;
        modified < self.evidence.machine().boot.booted
            || snapshots
                .iter()
                .any(|own| modified < own.started - TWO_TICKS)
            || (since != 0 && self.clocks().of_file(modified, None).latest < signed(since))
    }

    /// Whether perf, left alone, may take names for anonymous code from a file that we would not go by.
    pub fn perf_may_misread_map(&self, space: AddressSpaceId) -> bool {
        if let Some(known) = self.jits.perf_may_misread_map.borrow().get(&space) {
            return *known;
        }
        let timeline = self.timeline();
        // perf gives a forked child its parent's map.
        let may_misread = self.has_jit_names(space)
            || timeline.lineage(space).any(|id| self.has_doubtful_map(id))
            || self.is_in_container(timeline.space(space).pid);
        let mut known = self.jits.perf_may_misread_map.borrow_mut();
        known.insert(space, may_misread);
        may_misread
    }

    /// Whether the host has a map under the process's pid, other than one that we wrote for this very program.
    fn has_doubtful_map(&self, space: AddressSpaceId) -> bool {
        let Some(map) = self.host_map(space) else {
            return false;
        };
        !map.is_ours
            || self.is_stale(&map, space, &self.jit_snapshots(space))
            || self.pid_had_another_program(space)
    }

    fn pid_had_another_program(&self, space: AddressSpaceId) -> bool {
        let timeline = self.timeline();
        let snapshots = self.snapshots_of(timeline.space(space).pid);
        let mut scans = snapshots.iter().flat_map(|snapshot| &snapshot.scans);
        scans.any(|scan| !any_is_at(std::slice::from_ref(scan), timeline, space))
    }
}
