//! What lost records leave of a proof.
//!
//! When perf falls behind, the kernel drops records of every kind. If it drops the record of a new mapping, the
//! samples in that mapping seem to be in the one that had its addresses before. So a mapping that was made before a
//! loss keeps its proof only if it cannot have been replaced, or if our own watch of it shows that it was not.
//! The same goes for every mapping if perf was given an option, such as `-t`, with which it does not hear of them all.
//! Not every recording shows that, but our scans may: if they saw a replacement that has no record, one is missing.

use super::coverage::Timing;
use super::indexed::{any_is_at, is_random};
use super::permanent::{Load, permanent_loads};
use super::snapshot::Seen;
use super::{Resolution, Resolutions, Resolver};
use crate::base::addr::{Address, ProcessAddr, Span};
use crate::base::mapping::{Backing, path_of};
use crate::base::proof::Proof;
use crate::base::reason::Reason;
use crate::base::scan::{Scan, is_randomized};
use crate::perfdata::record::{FileId, Mmap};
use crate::perfdata::recording::timeline::{AddressSpaceId, MapId};
use crate::symbols::elf::compare::same_program;
use crate::symbols::mapped_binary::MappedBinary;
use rustc_hash::FxHashSet;
use std::ops::Range;
use std::rc::Rc;

/// A program maps the libraries that it needs first, so only this many of a process's files are looked at.
const MOST_FILES: usize = 1024;

/// What is known about a mapping whose successor's record may have been lost.
#[derive(Clone, Copy, Debug, Default)]
struct Facts {
    /// A scan saw other code at its addresses, at a time for which the recording still has it there.
    other_code_was_seen: bool,
    /// A scan saw it in a quiet time that lasted from before it was made until its last sample. We had records of our
    /// own in that time, and none of them was of a mapping in its place.
    was_watched_throughout: bool,
    /// It is the program or a library that came with it, and so stays until the next exec.
    is_permanent: bool,
    /// An exec would have shown, even if its record was lost.
    no_exec_is_hidden: bool,
}

#[derive(Debug, PartialEq, Eq)]
enum Remains {
    Proof,
    UnprovenName,
    Nothing,
}

fn what_remains(facts: Facts) -> Remains {
    if facts.other_code_was_seen {
        Remains::Nothing
    } else if facts.was_watched_throughout || (facts.is_permanent && facts.no_exec_is_hidden) {
        Remains::Proof
    } else {
        Remains::UnprovenName
    }
}

/// Whether a region at `addr` holds other code than `binary`, or another file than the record's.
fn is_other_code(seen: &Seen, record: &Mmap, binary: &MappedBinary, addr: ProcessAddr) -> bool {
    let mapping = &seen.region.mapping;
    if let FileId::Inode { inode, .. } = record.file
        && inode.number != mapping.inode.number
    {
        return true;
    }
    let Ok(other) = &seen.region.outcome else {
        return false;
    };
    let (Some(elf), Some(other_elf)) = (binary.elf(), other.elf()) else {
        return false;
    };
    let has_other_id = matches!(record.file, FileId::Build(id) if !other_elf.has_build_id(id));
    let other_offset = other.offset.plus(addr.since(mapping.span.start));
    has_other_id || other_offset != binary.offset || !same_program(elf, other_elf)
}

fn is_proven(resolution: &Resolution) -> bool {
    resolution
        .outcome
        .as_ref()
        .is_ok_and(MappedBinary::is_proven)
}

impl Resolver<'_> {
    /// For a stream that has just reported a loss. Returns the mappings that were resolved before and now have less.
    pub fn reconsider_after_loss(&mut self) -> Vec<MapId> {
        self.forget_evidence();
        let mut lowered = Vec::new();
        let known = self.resolutions.borrow().clone();
        for (id, before) in known {
            let is_file = self.timeline().map(id).record.backing() == Backing::File;
            if !is_file && !self.is_pool(id) {
                continue;
            }
            let mut after = before.0.clone();
            let mut has_less = false;
            for (new, old) in after.iter_mut().zip(&before.0) {
                self.allow_for_lost_records(id, new);
                has_less |= new.outcome.is_ok() != old.outcome.is_ok();
                has_less |= is_proven(new) != is_proven(old);
            }
            if has_less {
                let after = Rc::new(Resolutions(after));
                self.resolutions.borrow_mut().insert(id, after);
                lowered.push(id);
            }
        }
        lowered
    }

    /// Lowers or removes the proof of some code in the mapping `id`, if records were lost after that was made.
    pub(super) fn allow_for_lost_records(&self, id: MapId, resolution: &mut Resolution) {
        let timeline = self.timeline();
        if self.was_replaced_without_record(id, resolution.span.start) {
            resolution.outcome = Err(Reason::LostRecords.into());
        }
        if !timeline.may_have_lost_records_after(timeline.map(id).time) {
            return;
        }
        let Ok(binary) = &mut resolution.outcome else {
            return;
        };
        // gVisor's own code has a label for a name, and stays where it is.
        if binary.elf().is_none() {
            return;
        }
        match what_remains(self.facts_after_loss(id, binary, resolution.span.start)) {
            Remains::Proof => {}
            Remains::UnprovenName => binary.proof = binary.proof.max(Proof::Likely),
            Remains::Nothing => resolution.outcome = Err(Reason::LostRecords.into()),
        }
    }

    /// Whether scans saw the recorded file at `addr` and then another, while the recording still has the first there.
    fn was_replaced_without_record(&self, id: MapId, addr: ProcessAddr) -> bool {
        let mapped = self.timeline().map(id);
        if mapped.record.backing() != Backing::File || self.is_stub(mapped.space) {
            return false;
        }
        for snapshot in self.own_snapshots(mapped.space) {
            let mut regions: Vec<&Seen> = snapshot.overlapping(Span::sized(addr, 1)).collect();
            if regions.len() < 2 {
                continue;
            }
            let Some(standing) = self.standing(id, mapped.space, addr) else {
                return false;
            };
            regions.sort_by_key(|seen| seen.first);
            let mut recorded = None;
            for seen in regions {
                let scans = snapshot.scans_of(seen);
                if !scans
                    .iter()
                    .any(|scan| self.timing(&standing, scan) == Timing::During)
                {
                    continue;
                }
                let Some(elf) = seen
                    .region
                    .outcome
                    .as_ref()
                    .ok()
                    .and_then(MappedBinary::elf)
                else {
                    continue;
                };
                if recorded.is_some_and(|recorded| !same_program(recorded, elf)) {
                    return true;
                }
                // A scan reads the maps just before its time, so the first one may still show the file before this.
                if path_of(&seen.region.mapping.name) == path_of(&mapped.record.name) {
                    recorded = Some(elf);
                }
            }
        }
        false
    }

    /// `binary` is the code that the mapping has at `addr`.
    fn facts_after_loss(&self, id: MapId, binary: &MappedBinary, addr: ProcessAddr) -> Facts {
        let timeline = self.timeline();
        let mapped = timeline.map(id);
        let last_use = self.last_sample_in(id).max(mapped.time);
        let mut facts = Facts {
            is_permanent: self.permanent_mappings(mapped.space).contains(&id),
            // A new program has its code at other random addresses, where no recorded mapping is.
            no_exec_is_hidden: is_random(addr) && self.is_randomized(mapped.space) == Some(true),
            ..Facts::default()
        };
        let Some(standing) = self.standing(id, mapped.space, addr) else {
            return facts;
        };
        let is_inherited = self.is_inherited(id);
        let in_use = standing.recorded.start.unsigned_abs()..last_use;
        for snapshot in self.own_snapshots(mapped.space) {
            let was_quiet = snapshot
                .scans
                .iter()
                .any(|scan| self.holds_throughout(scan, &in_use));
            for seen in snapshot.overlapping(Span::sized(addr, 1)) {
                let scans = snapshot.scans_of(seen);
                if !any_is_at(scans, timeline, mapped.space) {
                    continue;
                }
                if is_other_code(seen, &mapped.record, binary, addr) {
                    facts.other_code_was_seen |= scans.iter().any(|scan| {
                        matches!(self.timing(&standing, scan), Timing::During | Timing::After)
                    });
                } else if let (Some(first), Some(last)) = (scans.first(), scans.last())
                    && self.holds_until(last) >= last_use
                    && !is_inherited
                {
                    facts.was_watched_throughout |=
                        was_quiet && self.clocks().of_scan(first).bounds().end < last_use;
                    // The vDSO tells programs apart only if the recording has its address from perf.
                    facts.no_exec_is_hidden |= last.is_randomized() && !mapped.is_restored();
                }
            }
        }
        facts
    }

    /// Whether a forked child has gone on with a mapping. The parent's scans say nothing of what that child did.
    fn is_inherited(&self, id: MapId) -> bool {
        let timeline = self.timeline();
        let mapped = timeline.map(id);
        timeline.space(mapped.space).children.iter().any(|&child| {
            let child = timeline.space(child);
            let (_, life) = timeline.space_at(child.pid, child.since);
            child.leader.is_none()
                && child.since >= mapped.time
                && life.end == u64::MAX
                && timeline.may_have_lost_records_after(child.since)
        })
    }

    /// Until when a process is known to have been as a scan found it.
    fn holds_until(&self, scan: &Scan) -> u64 {
        let time = self.clocks().of_scan(scan).bounds().start;
        time.saturating_add_signed(scan.quiet_for.unwrap_or(0))
    }

    /// Whether a scan came before `time`, and no file's code was replaced from then until that had ended.
    fn holds_throughout(&self, scan: &Scan, time: &Range<u64>) -> bool {
        self.clocks().of_scan(scan).bounds().end <= time.start && self.holds_until(scan) >= time.end
    }

    /// Whether a process had its addresses chosen at random, if the recording shows that.
    pub(super) fn is_randomized(&self, space: AddressSpaceId) -> Option<bool> {
        let mut records = self.records(space);
        let vdso = records.find(|record| record.backing() == Backing::Vdso)?;
        Some(is_randomized(vdso.span.start))
    }

    /// Whether a process may have run another program at the same addresses, with no record of that.
    pub(super) fn may_have_hidden_exec(&self, space: AddressSpaceId) -> bool {
        let timeline = self.timeline();
        timeline.may_have_lost_records_after(timeline.space(space).since)
            && self.is_randomized(space) != Some(true)
    }

    /// The mappings of a process's program and of the libraries that it needs.
    fn permanent_mappings(&self, space: AddressSpaceId) -> Rc<FxHashSet<MapId>> {
        if let Some(known) = self.known.permanent_mappings.borrow().get(&space) {
            return known.clone();
        }
        let timeline = self.timeline();
        let mut files = Vec::new();
        // A stub's address space outlives its guests.
        if !self.is_stub(space) {
            for &id in timeline.space(space).maps.iter().take(MOST_FILES) {
                if timeline.map(id).record.backing() == Backing::File
                    && let Ok(binary) = self.file(id)
                {
                    files.push((id, timeline.map(id).record.span.start, binary));
                }
            }
        }
        let permanent = permanent_loads(files.iter().map(|(_, start, file)| (*start, file)));
        files.retain(|(_, start, file)| permanent.contains(&Load::of(*start, file)));
        let ids: Rc<FxHashSet<MapId>> = Rc::new(files.iter().map(|(id, ..)| *id).collect());
        let mut known = self.known.permanent_mappings.borrow_mut();
        known.insert(space, ids.clone());
        ids
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn after_a_loss_only_what_cannot_have_been_replaced_stays_proven() {
        let plugin = Facts::default();
        let watched = Facts {
            was_watched_throughout: true,
            ..plugin
        };
        let at_fixed_address = Facts {
            is_permanent: true,
            ..plugin
        };
        let libc = Facts {
            no_exec_is_hidden: true,
            ..at_fixed_address
        };
        let replaced = Facts {
            other_code_was_seen: true,
            ..watched
        };
        for (facts, expected) in [
            (plugin, Remains::UnprovenName),
            (at_fixed_address, Remains::UnprovenName),
            (watched, Remains::Proof),
            (libc, Remains::Proof),
            (replaced, Remains::Nothing),
        ] {
            assert_eq!(what_remains(facts), expected, "{facts:?}");
        }
    }
}
