//! Mappings that perf left out of a recording.
//!
//! When perf attaches, it reads /proc/PID/maps. It drops each line whose path is not ASCII, and it finds none at all
//! once the main thread has exited. Scans show what was there, so those mappings are put back on the timeline.

use super::Resolver;
use super::coverage::{Coverage, signed};
use super::indexed::{IndexedSnapshot, any_is_at};
use super::snapshot::Seen;
use crate::base::id::Pid;
use crate::perfdata::CpuMode;
use crate::perfdata::record::Mmap;
use crate::perfdata::recording::Cursor;
use crate::perfdata::recording::timeline::{AddressSpaceId, MapId};
use std::collections::BTreeSet;
use std::rc::Rc;

impl Resolver<'_> {
    /// Adds the mappings that samples need and that scans, or an earlier run, vouch for.
    pub(super) fn restore_dropped(&mut self) {
        let Some(origin) = self.session.before_samples else {
            return;
        };
        let trailer = self.session.facts.events.trailer(0, 0, 0);
        let mut records = Vec::new();
        for (pid, mapping) in &self.session.findings.dropped {
            records.push(Mmap::of_mapping(mapping, *pid, &trailer));
        }
        for pid in self.pids_with_unmapped_samples() {
            records.extend(self.dropped(pid, &trailer));
        }
        records.sort_by_key(|record| (record.pid, record.span.start));
        for record in records {
            self.session.timeline.restore(record, origin);
        }
        self.known.last_samples.take();
    }

    /// The processes from before the recording whose samples, or whose children's, lie outside every mapping.
    fn pids_with_unmapped_samples(&self) -> BTreeSet<Pid> {
        let timeline = self.timeline();
        let mut cursor = Cursor::new(timeline);
        let mut pids = BTreeSet::new();
        for (key, count) in self.session.sample_counts.roughly() {
            if key.mode != CpuMode::User {
                continue;
            }
            let Some(space) = cursor.space(key.pid, count.first) else {
                pids.insert(key.pid);
                continue;
            };
            if cursor.map(space, key.addr, count.first).is_some() {
                continue;
            }
            let eldest = timeline.space(timeline.lineage(space).last().unwrap_or(space));
            if eldest.since == 0 {
                pids.insert(eldest.pid);
            }
        }
        pids
    }

    fn dropped(&self, pid: Pid, trailer: &[u8]) -> Vec<Mmap> {
        let described = self.described_at_start(pid);
        let snapshots = match described {
            Some(space) => self.own_snapshots(space),
            None => self.snapshots_of_this_boot(pid),
        };
        let takes_all = described.is_none() && self.is_only_a_live_process(&snapshots);
        let mut records = Vec::new();
        for snapshot in &snapshots {
            for seen in &snapshot.regions {
                let mapping = &seen.region.mapping;
                if described.is_some() && mapping.name.is_ascii() {
                    continue;
                }
                let is_of_first_program = described.is_some_and(|space| {
                    any_is_at(snapshot.scans_of(seen), self.timeline(), space)
                });
                let was_there = takes_all
                    || (is_of_first_program && snapshot.is_permanent(seen))
                    || self.was_seen_while_recording(&snapshots, snapshot, seen);
                if was_there {
                    records.push(Mmap::of_mapping(mapping, pid, trailer));
                }
            }
        }
        records
    }

    /// The address space of `pid`, if perf found any of its mappings when it attached.
    fn described_at_start(&self, pid: Pid) -> Option<AddressSpaceId> {
        let timeline = self.timeline();
        let space = timeline.space_at(pid, 0).0?;
        let maps = &timeline.space(space).maps;
        maps.iter()
            .any(|&id| timeline.map(id).time == 0)
            .then_some(space)
    }

    fn snapshots_of_this_boot(&self, pid: Pid) -> Vec<Rc<IndexedSnapshot>> {
        let mut snapshots = self.snapshots_of(pid).to_vec();
        snapshots.retain(|snapshot| self.is_local() && self.is_of_this_boot(snapshot));
        snapshots
    }

    /// With no records and no earlier scan, all there is to go by is a process that is older than the recording.
    fn is_only_a_live_process(&self, snapshots: &[Rc<IndexedSnapshot>]) -> bool {
        let ([only], Some((start, _))) = (snapshots, self.session.window) else {
            return false;
        };
        only.is_live() && self.clocks().of_file(only.started, None).latest < signed(start)
    }

    /// Without its record, only scans date a mapping. `owner` is the one among `snapshots` that has `seen`.
    fn was_seen_while_recording(
        &self,
        snapshots: &[Rc<IndexedSnapshot>],
        owner: &IndexedSnapshot,
        seen: &Seen,
    ) -> bool {
        let mapping = &seen.region.mapping;
        let standing = self.standing_without_record(owner.process.id.pid, mapping.span.start);
        let mut timings = Vec::new();
        for snapshot in snapshots {
            if snapshot.process.id != owner.process.id {
                continue;
            }
            for other in snapshot.overlapping(mapping.span) {
                if other.region.mapping.is_like(mapping) {
                    let scans = snapshot.scans_of(other).iter();
                    timings.extend(scans.map(|scan| self.timing(&standing, scan)));
                }
            }
        }
        Coverage::of(timings).is_proof()
    }

    /// Whether a mapping is one that we have put back from a later scan alone. A library that the program opened
    /// itself may have taken another's place by then.
    pub(super) fn is_undated(&self, id: MapId) -> bool {
        let mapped = self.timeline().map(id);
        if !mapped.is_restored() {
            return false;
        }
        let span = mapped.record.span;
        let snapshots = self.snapshots_of(mapped.record.pid);
        for snapshot in snapshots.iter() {
            for seen in snapshot.overlapping(span) {
                let is_dated = seen.region.mapping.span == span
                    && (snapshot.is_permanent(seen)
                        || self.was_seen_while_recording(&snapshots, snapshot, seen));
                if is_dated {
                    return false;
                }
            }
        }
        true
    }
}
