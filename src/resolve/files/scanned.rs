//! The facts about the binaries that scans saw, for [`rules::weigh_scanned`].

use super::rules::{self, History, Place, Scanned};
use super::{RecordedFile, is_certain};
use crate::base::addr::{Address, FileOffset, PAGE, Span};
use crate::base::id::{FileTimes, generations_agree};
use crate::base::mapping::{Backing, DELETED, Mapping, path_of};
use crate::base::proof::Proof;
use crate::base::reason::Miss;
use crate::base::scan::Scan;
use crate::perfdata::record::FileId;
use crate::perfdata::recording::timeline::AddressSpaceId;
use crate::resolve::coverage::{Coverage, Timing};
use crate::resolve::indexed::{IndexedSnapshot, any_is_at, is_random};
use crate::resolve::snapshot::Seen;
use crate::symbols::mapped_binary::MappedBinary;
use crate::sys::clock::TICK;
use std::cmp::Reverse;

/// What scans saw at a mapping's own addresses.
#[derive(Default)]
pub(super) struct InPlace {
    pub binary: Option<MappedBinary>,
    /// Why a scan that saw a mapping there found no binary for it.
    pub failure: Option<Miss>,
}

/// A binary that a run of scans saw.
struct ScannedBinary {
    /// It starts where the record does.
    binary: MappedBinary,
    facts: Scanned,
    /// When those scans were, if they saw it at the record's addresses.
    timings: Vec<Timing>,
}

impl ScannedBinary {
    fn weighed(&self) -> Option<MappedBinary> {
        let proof = rules::weigh_scanned(&self.facts).ok()?;
        Some(MappedBinary {
            proof: proof.max(self.binary.proof),
            ..self.binary.clone()
        })
    }

    fn has_same_content(&self, other: &Self) -> bool {
        self.binary.times == other.binary.times
            && self.binary.offset == other.binary.offset
            && self.binary.binary.is_copy_of(&other.binary.binary)
    }
}

/// The best proof, and among equals the copy with the most debug files, as after `--debug-dir`.
pub(super) fn best(binaries: impl IntoIterator<Item = MappedBinary>) -> Option<MappedBinary> {
    binaries.into_iter().min_by_key(|found| {
        // The certain proofs are all as good as each other.
        let proof = found.proof.max(Proof::Content);
        (proof, Reverse(found.binary.known_debug_files()))
    })
}

/// A snapshot from before the recording and a scan after it are two candidates. If they saw the same content, they
/// cover the recording together. That is the only proof for a binary inside another file, which has no times.
fn join_both_sides(candidates: &mut [ScannedBinary]) {
    for index in 0..candidates.len() {
        let earlier = &candidates[index];
        if earlier.facts.place != Place::Same(Coverage::OneSide)
            || !earlier.timings.contains(&Timing::Before)
        {
            continue;
        }
        let is_seen_again = candidates.iter().any(|later| {
            later.timings.contains(&Timing::After)
                && later.binary.is_proven()
                && later.has_same_content(earlier)
        });
        if is_seen_again {
            candidates[index].facts.place = Place::Same(Coverage::BothSides);
        }
    }
}

impl RecordedFile<'_> {
    /// What the scans of the process, and of those that inherited the mapping, saw at its addresses.
    pub(super) fn seen_in_place(&self) -> InPlace {
        let mut found = InPlace::default();
        let mut candidates = Vec::new();
        for (snapshot, space) in self.resolver.snapshots_with_descendants(self.space) {
            if !self.is_inherited_by(space) {
                continue;
            }
            // A descendant sees no more than the process itself did.
            if space != self.space && is_certain(found.binary.as_ref()) {
                break;
            }
            for seen in snapshot.overlapping(self.record.span) {
                if !self.is_at_same_place(&snapshot, seen, space) {
                    continue;
                }
                if let Err(miss) = &seen.region.outcome {
                    found.failure.get_or_insert_with(|| miss.clone());
                }
                if let Some(candidate) = self.candidate_in_place(&snapshot, seen, space) {
                    found.binary = best(found.binary.into_iter().chain(candidate.weighed()));
                    candidates.push(candidate);
                }
            }
        }
        if !is_certain(found.binary.as_ref()) {
            join_both_sides(&mut candidates);
            found.binary = best(candidates.iter().filter_map(ScannedBinary::weighed));
        }
        found
    }

    fn is_inherited_by(&self, space: AddressSpaceId) -> bool {
        let process = self.resolver.timeline().space(space);
        space == self.space || process.since >= self.time || process.leader.is_some()
    }

    fn is_at_same_place(
        &self,
        snapshot: &IndexedSnapshot,
        seen: &Seen,
        space: AddressSpaceId,
    ) -> bool {
        let mapping = &seen.region.mapping;
        let start = self.record.span.start;
        // Any program may be at a fixed address, so there the vDSO must show that the scan was of this one.
        let is_this_program =
            is_random(start) || any_is_at(snapshot.scans_of(seen), self.resolver.timeline(), space);
        matches!(mapping.backing(), Backing::File | Backing::Vdso)
            && mapping.offset_at(start) == self.record.offset
            && is_this_program
    }

    fn candidate_in_place(
        &self,
        snapshot: &IndexedSnapshot,
        seen: &Seen,
        space: AddressSpaceId,
    ) -> Option<ScannedBinary> {
        let mut candidate = self.candidate(snapshot, seen)?;
        candidate.facts.was_held =
            snapshot.is_permanent(seen) || seen.region.mapping.backing() == Backing::Vdso;
        if !candidate.facts.was_held {
            candidate.timings = self.timings(snapshot, seen, space);
        }
        candidate.facts.place = Place::Same(Coverage::of(candidate.timings.iter().copied()));
        Some(candidate)
    }

    fn timings(
        &self,
        snapshot: &IndexedSnapshot,
        seen: &Seen,
        space: AddressSpaceId,
    ) -> Vec<Timing> {
        let addr = seen.region.mapping.span.start.max(self.record.span.start);
        let Some(standing) = self.resolver.standing(self.id, space, addr) else {
            return Vec::new();
        };
        let times = seen.region.outcome.as_ref().ok().and_then(|own| own.times);
        let mut timings = Vec::new();
        for scan in snapshot.scans_of(seen) {
            let timing = match self.resolver.timing(&standing, scan) {
                Timing::During if changed_during(scan, times) => Timing::Unclear,
                timing => timing,
            };
            timings.push(timing);
            if timing == Timing::During {
                break;
            }
        }
        timings
    }

    /// The same file as seen in an ancestor, or in a stub of the same sandbox.
    pub(super) fn seen_in_relatives(&self) -> Option<MappedBinary> {
        let timeline = self.resolver.timeline();
        let mut found = Vec::new();
        for (snapshot, space) in self.resolver.ancestors(self.space) {
            // A snapshot goes on across an exec, which ends every mapping.
            let was_running = |seen: &Seen| {
                timeline.end_of(space) >= self.time
                    && any_is_at(snapshot.scans_of(seen), timeline, space)
            };
            found.extend(self.seen_elsewhere(&snapshot, was_running));
        }
        for stub in self.resolver.fellow_stubs(self.space) {
            found.extend(self.seen_elsewhere(&stub, |_| false));
        }
        best(found)
    }

    /// Any perf that links libc into its cache changes that file's times. But the shell that started us has had libc
    /// mapped since before the recording, so nobody has rewritten it.
    pub(super) fn held_by_our_ancestors(&self) -> Option<MappedBinary> {
        let resolver = self.resolver;
        let first_use = *self.in_use.during.as_ref()?.start();
        for &pid in &resolver.evidence.machine().us {
            for snapshot in resolver.snapshots_of(pid).iter() {
                let started = resolver.clocks().of_file(snapshot.started, None);
                if !snapshot.is_live() || started.latest >= first_use {
                    continue;
                }
                let held = self.seen_elsewhere(snapshot, |_| true);
                if is_certain(held.as_ref()) {
                    return held;
                }
            }
        }
        None
    }

    /// The recorded file among the mappings of another process. `was_running` says whether the program in which a
    /// region was seen was running when the record was made.
    fn seen_elsewhere(
        &self,
        snapshot: &IndexedSnapshot,
        was_running: impl Fn(&Seen) -> bool,
    ) -> Option<MappedBinary> {
        let path = path_of(&self.record.name);
        let mut found = Vec::new();
        for seen in &snapshot.regions {
            let is_alike = match self.record.file {
                FileId::Inode { inode, .. } => inode == seen.region.mapping.inode,
                FileId::Build(_) => seen.region.mapping.name.starts_with(&path),
                FileId::Unknown => false,
            };
            if is_alike && let Some(mut candidate) = self.candidate(snapshot, seen) {
                candidate.facts.was_held = was_running(seen) && snapshot.is_permanent(seen);
                found.extend(candidate.weighed());
            }
        }
        let mut binary = best(found)?;
        binary.in_root &= !self.record.name.ends_with(DELETED.as_bytes());
        Some(binary)
    }

    /// A region's binary with the facts that hold wherever it was seen. `None` if it has no code for the record.
    fn candidate(&self, snapshot: &IndexedSnapshot, seen: &Seen) -> Option<ScannedBinary> {
        let mapping = &seen.region.mapping;
        let binary = seen.region.outcome.as_ref().ok()?;
        let last_scan = snapshot.scans_of(seen).last()?;
        let offset = self.offset_in(binary, mapping)?;
        let has_same_path = path_of(&self.record.name) == path_of(&mapping.name);
        let inode = self.compare_inode(binary, mapping, has_same_path);
        // The build ID of a file is not that of a binary inside it.
        let build_id = if binary.offset == mapping.offset {
            self.compare_build_id(binary.elf()?)
        } else {
            rules::BuildIdMatch::NotRecorded
        };
        let history = match binary.times {
            None => History::Unknown,
            Some(times) if !self.in_use.began_before(last_scan) => {
                self.history_since(last_scan, times, mapping)
            }
            Some(times) if inode == rules::InodeMatch::Same => {
                self.in_use.history(times, Some(last_scan))
            }
            Some(times) => self.history_of_path(last_scan, times, mapping),
        };
        Some(ScannedBinary {
            binary: binary.at(offset),
            facts: Scanned {
                place: Place::Elsewhere,
                inode,
                build_id,
                has_same_path,
                history,
                was_held: false,
                is_in_sandbox: snapshot.process.sentry.is_some(),
            },
            timings: Vec::new(),
        })
    }

    /// Where the record starts in the binary of `mapping`, which need not start where its file does.
    fn offset_in(&self, binary: &MappedBinary, mapping: &Mapping) -> Option<FileOffset> {
        let elf = binary.elf()?;
        let offset = binary.offset.plus(self.record.offset.since(mapping.offset));
        let part = Span::sized(offset, self.record.span.len());
        let is_loaded = elf.loads().any(|segment| segment.in_file().overlaps(part));
        let is_inside_another_file = binary.offset != mapping.offset;
        let goes_beyond = is_inside_another_file && part.end.0 >= elf.blob.len() + PAGE;
        (is_loaded && !goes_beyond).then_some(offset)
    }

    fn compare_inode(
        &self,
        binary: &MappedBinary,
        mapping: &Mapping,
        has_same_path: bool,
    ) -> rules::InodeMatch {
        let FileId::Inode { inode, generation } = self.record.file else {
            return rules::InodeMatch::NotRecorded;
        };
        if inode.number != mapping.inode.number || !generations_agree(generation, binary.generation)
        {
            rules::InodeMatch::Different
        } else if inode == mapping.inode || has_same_path {
            // On overlayfs, maps and records may give different devices.
            rules::InodeMatch::Same
        } else {
            rules::InodeMatch::NotRecorded
        }
    }

    /// For a record with no inode. A path, unlike an inode, can go to another file while the first is still in use,
    /// so the file must have been at that path when the mapping was made.
    fn history_of_path(&self, scan: &Scan, times: FileTimes, mapping: &Mapping) -> History {
        let when_made = self.resolver.in_use(self.id).at_first();
        match when_made.history(times, Some(scan)) {
            History::Unchanged if self.record.name != mapping.name => History::Touched,
            history => history,
        }
    }

    /// For a scan from before the mapping was made. The host's file may show a write between the two.
    fn history_since(&self, scan: &Scan, then: FileTimes, mapping: &Mapping) -> History {
        let on_host = self.resolver.evidence.on_host(&path_of(&self.record.name));
        let Some(now) = on_host.and_then(|host| host.state) else {
            return History::Unknown;
        };
        if now.inode != mapping.inode || now.times.modified == then.modified {
            return History::Unknown;
        }
        // A modification time from before the scan was set by hand, and so does not date the write.
        let was_set_back = scan.wall.is_some_and(|wall| now.times.modified < wall);
        let written = if was_set_back {
            now.times.changed
        } else {
            now.times.modified
        };
        if self.in_use.ended_before(written, None) {
            History::Unknown
        } else {
            History::Written
        }
    }

    /// Every 64-bit process of one boot has the same vDSO as we do.
    pub(super) fn our_own_vdso(&self) -> Option<MappedBinary> {
        let resolver = self.resolver;
        if !resolver.is_local() || !is_random(self.record.span.start) {
            return None;
        }
        let snapshots = resolver.snapshots_of(*resolver.evidence.machine().us.first()?);
        let mut regions = snapshots.first()?.regions.iter().map(|seen| &seen.region);
        let ours = regions.find(|region| region.mapping.backing() == Backing::Vdso)?;
        if ours.mapping.span.len() != self.record.span.len() {
            return None;
        }
        ours.outcome.clone().ok()
    }
}

/// Whether the file may have changed after the scan had begun. The scan may then have read a later mapping's file.
fn changed_during(scan: &Scan, times: Option<FileTimes>) -> bool {
    match (times, scan.wall) {
        (Some(times), Some(began)) => times.changed.saturating_add(TICK) > began,
        (Some(_), None) => true,
        (None, _) => false,
    }
}
