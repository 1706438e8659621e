//! Recorded mappings of memory that a scan matched to a binary by its content.
//!
//! gVisor reuses its stubs and its pages: one pid, address and pool offset can hold one program now and another a
//! moment later. So a match counts only where scans [cover](Coverage) the record. One that does not is no likely
//! name either, since reuse is the rule here.

use super::{EXEC_TIME, is_same_code};
use crate::base::addr::{Address, SpanMap};
use crate::base::mapping::{Backing, Mapping};
use crate::base::reason::Reason;
use crate::perfdata::record::FileId;
use crate::perfdata::recording::timeline::{AddressSpaceId, LATEST, MapId};
use crate::resolve::coverage::{Coverage, Timing};
use crate::resolve::indexed::{IndexedSnapshot, any_is_at, is_random};
use crate::resolve::snapshot::{Region, Seen};
use crate::resolve::{Resolution, Resolver};

/// A region that scans saw in a record's memory, and when those scans were.
struct Match {
    region: Region,
    timings: Vec<Timing>,
}

impl Match {
    fn has_same_code(&self, other: &Self) -> bool {
        match (&self.region.outcome, &other.region.outcome) {
            (Ok(own), Ok(others)) => {
                self.region.mapping.span == other.region.mapping.span && is_same_code(own, others)
            }
            _ => false,
        }
    }

    /// Its own scans count, and from before the recording also those of `all` that saw the same code after it.
    fn is_covered(&self, all: &[Self]) -> bool {
        let mut timings = self.timings.clone();
        if timings.contains(&Timing::Before) {
            let same = all.iter().filter(|other| self.has_same_code(other));
            timings.extend(same.flat_map(|other| &other.timings));
        }
        Coverage::of(timings).is_proof()
    }
}

impl Resolver<'_> {
    /// The code in a mapping of gVisor's pool, or of anonymous memory that a program has copied its text to.
    pub(in crate::resolve) fn by_content(&self, id: MapId) -> Vec<Resolution> {
        let record = &self.timeline().map(id).record;
        let is_pool = self.is_pool(id);
        let matches = self.matches(id, is_pool);
        let covered = matches.iter().filter(|found| found.is_covered(&matches));
        // Later ones go over earlier ones: a binary over a miss, the copy with the most debug files over another,
        // and the nearest snapshot over the others.
        let mut regions: Vec<&Region> = covered.map(|found| &found.region).rev().collect();
        regions.sort_by_key(|region| {
            let code = region.outcome.as_ref().ok();
            code.map(|code| code.binary.known_debug_files())
        });
        let mut parts = SpanMap::default();
        parts.insert(record.span, None);
        for region in regions {
            if let Some(shared) = region.mapping.span.intersect(record.span) {
                parts.insert(shared, Some(region));
            }
        }
        let mut resolutions = Vec::new();
        for (span, region) in parts.iter() {
            let outcome = match region {
                Some(region) => {
                    let distance = span.start.since(region.mapping.span.start);
                    region.outcome.clone().map(|code| code.advanced(distance))
                }
                None if is_pool => self.unseen_pages(id, span).ok_or(Reason::Unobserved.into()),
                None => Err(Reason::Anonymous.into()),
            };
            resolutions.push(Resolution { span, outcome });
        }
        resolutions
    }

    /// `inject --mode map` makes the pool look anonymous, but leaves each record its file's identity.
    pub(in crate::resolve) fn is_pool(&self, id: MapId) -> bool {
        let mapped = self.timeline().map(id);
        mapped.record.backing() == Backing::Pool
            || (mapped.record.file != FileId::Unknown && self.is_stub(mapped.space))
    }

    fn matches(&self, id: MapId, is_pool: bool) -> Vec<Match> {
        let timeline = self.timeline();
        let mapped = timeline.map(id);
        let record = &mapped.record;
        let mut matches = Vec::new();
        for (snapshot, space) in self.snapshots_with_descendants(mapped.space) {
            for seen in snapshot.overlapping(record.span) {
                let mapping = &seen.region.mapping;
                let is_same_memory = match mapping.backing() {
                    Backing::Pool => {
                        is_pool && mapping.offset_at(record.span.start) == record.offset
                    }
                    Backing::Anonymous => !is_pool,
                    _ => false,
                };
                if !is_same_memory || !any_is_at(snapshot.scans_of(seen), timeline, space) {
                    continue;
                }
                let timings = if is_pool {
                    self.pool_timings(id, &snapshot, seen, space)
                } else {
                    // A program copies its own text, as to huge pages, and keeps the copy until the next exec.
                    vec![Timing::During]
                };
                let region = seen.region.clone();
                matches.push(Match { region, timings });
            }
        }
        matches
    }

    fn pool_timings(
        &self,
        id: MapId,
        snapshot: &IndexedSnapshot,
        seen: &Seen,
        space: AddressSpaceId,
    ) -> Vec<Timing> {
        let mapped = self.timeline().map(id);
        let addr = seen.region.mapping.span.start.max(mapped.record.span.start);
        let Some(standing) = self.standing(id, space, addr) else {
            return Vec::new();
        };
        let mut timings = Vec::new();
        for (index, scan) in (seen.first..).zip(snapshot.scans_of(seen)) {
            let timing = self.timing(&standing, scan);
            let time = match timing {
                Timing::During => return vec![Timing::During],
                Timing::Unrelated => continue,
                Timing::Before => 0,
                Timing::After => LATEST,
                Timing::Unclear => self.clocks().of_scan(scan).likeliest(),
            };
            let saw_the_same_program = snapshot
                .seen_by(index)
                .any(|other| self.ties_to_program(&other.region.mapping, space, time, mapped.time));
            if saw_the_same_program {
                return vec![Timing::During];
            }
            timings.push(timing);
        }
        timings
    }

    /// Each exec of a guest puts the vDSO and the libraries at new random addresses. If the recording has one of a
    /// scan's mappings at `time`, from the exec that was current at `made`, then the scan was of that program.
    fn ties_to_program(
        &self,
        mapping: &Mapping,
        space: AddressSpaceId,
        time: u64,
        made: u64,
    ) -> bool {
        if mapping.backing() == Backing::Anonymous || !is_random(mapping.span.start) {
            return false;
        }
        let timeline = self.timeline();
        let Some(id) = timeline.lookup(space, mapping.span.start, time).owner else {
            return false;
        };
        let recorded = timeline.map(id);
        mapping.offset_at(recorded.record.span.start) == recorded.record.offset
            && recorded.time <= made.saturating_add(EXEC_TIME)
    }
}
