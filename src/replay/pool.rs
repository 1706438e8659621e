//! Recorded mappings of memory that a look matched by content.
//!
//! gVisor reuses its stubs and its pages: one pid, address and pool offset can hold one program
//! now and another a moment later. So a match counts only for the record that was current when it
//! was made.

use super::witness::{Witness, any_is_at, is_random};
use super::{Replay, Verdict};
use crate::addr::{Address, PAGE, ProcessAddr, Span, SpanMap};
use crate::elf::compare::{Load, has_syscall, same_program};
use crate::history::Seen;
use crate::mapping::{Backing, VDSO};
use crate::perfdata::record::FileId;
use crate::placement::Placement;
use crate::proof::Proof;
use crate::reason::Reason;
use crate::recording::timeline::{ImageId, LATEST, MapId};

/// gVisor announces no exec, but the records of one come within this time of each other.
const EXEC_TIME: u64 = 100_000_000;

/// When a look was, for a record that stood then, or at the nearer end of the recording.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Timing {
    During,
    /// Outside the recording, the program may have been another.
    Before,
    After,
}

impl Replay<'_> {
    pub(super) fn by_content(&self, id: MapId) -> Vec<Verdict> {
        let (mapped, record) = (self.timeline().map(id), &self.timeline().map(id).record);
        let is_pool =
            record.backing() == Backing::Pool || (record.file != FileId::Unknown && self.is_stub(mapped.image));
        let viewpoints: Vec<_> = self.viewpoints(mapped.image).collect();
        let mut sightings = Vec::new();
        for (witness, image) in &viewpoints {
            for seen in witness.overlapping(record.span) {
                let mapping = &seen.region.mapping;
                let same_memory = match mapping.backing() {
                    Backing::Pool => is_pool && mapping.offset_at(record.span.start) == record.offset,
                    backing => backing == Backing::Anonymous && !is_pool,
                };
                if same_memory && any_is_at(witness.looks_at(seen), self.timeline(), *image) {
                    let timings = if is_pool { self.timings(id, witness, seen, *image) } else { vec![Timing::During] };
                    sightings.push((&seen.region, timings));
                }
            }
        }
        // The same program on both sides of the recording is as good as a look during it.
        let is_also_after = |span, placed| {
            sightings.iter().any(|(region, timings)| {
                timings.contains(&Timing::After)
                    && region.mapping.span == span
                    && region.outcome.as_ref().is_ok_and(|later| is_same(placed, later))
            })
        };
        let sure = sightings.iter().filter(|(region, timings)| {
            timings.contains(&Timing::During)
                || (timings.contains(&Timing::Before)
                    && region.outcome.as_ref().is_ok_and(|placed| is_also_after(region.mapping.span, placed)))
        });
        // What was placed goes over what was not, and the nearest witness over the others.
        let mut sure: Vec<_> = sure.map(|(region, _)| *region).rev().collect();
        sure.sort_by_key(|region| region.outcome.is_ok());
        let mut known = SpanMap::default();
        known.insert(record.span, None);
        for region in sure {
            known.insert(region.mapping.span.intersect(record.span).unwrap_or_default(), Some(region));
        }
        let verdicts = known.iter().map(|(span, region)| Verdict {
            span,
            outcome: match region {
                Some(region) => {
                    region.outcome.clone().map(|placed| placed.advanced(span.start.since(region.mapping.span.start)))
                }
                None if is_pool => {
                    self.guest_vdso(id, span).or_else(|| self.by_position(id, span)).ok_or(Reason::Unobserved.into())
                }
                None => Err(Reason::Anonymous.into()),
            },
        });
        verdicts.collect()
    }

    /// How each look at `seen` relates to the record `id`.
    fn timings(&self, id: MapId, witness: &Witness, seen: &Seen, image: ImageId) -> Vec<Timing> {
        let (timeline, (first, last)) = (self.timeline(), self.session.window.unwrap_or((LATEST, 0)));
        let (ours, addr) = (timeline.map(id), seen.region.mapping.span.start.max(timeline.map(id).record.span.start));
        // A worker's own first records describe its leader's memory too.
        let is_ours = |found: MapId| found == id || (ours.time == 0 && timeline.map(found).time == 0);
        let timing = |index: usize| {
            let (timing, time) = match self.clocks().of_look(witness.looks.get(index)?).likeliest() {
                time if time < first => (Timing::Before, 0),
                time if time > last => (Timing::After, LATEST),
                time => (Timing::During, time),
            };
            timeline.lookup(image, addr, time).owner.filter(|&found| is_ours(found))?;
            // Every exec puts the vDSO and the libraries at new random addresses. One that the
            // recording has too shows that the program was the same.
            let is_recorded = |other: &Seen| {
                let mapping = &other.region.mapping;
                (other.first..=other.last).contains(&index)
                    && mapping.backing() != Backing::Anonymous
                    && is_random(mapping.span.start)
                    && timeline.lookup(image, mapping.span.start, time).owner.map(|map| timeline.map(map)).is_some_and(
                        |recorded| {
                            mapping.offset_at(recorded.record.span.start) == recorded.record.offset
                                && recorded.time <= ours.time.saturating_add(EXEC_TIME)
                        },
                    )
            };
            Some(if timing == Timing::During || witness.regions.iter().any(is_recorded) {
                Timing::During
            } else {
                timing
            })
        };
        (seen.first..=seen.last).filter_map(timing).collect()
    }

    /// The guest's vDSO keeps its place in the pool for as long as the sandbox lives.
    fn guest_vdso(&self, id: MapId, span: Span<ProcessAddr>) -> Option<Placement> {
        let (mapped, record) = (self.timeline().map(id), &self.timeline().map(id).record);
        if span.len() > 16 * PAGE || !record.name.starts_with(b"/memfd:") {
            return None;
        }
        let wanted = Span::sized(record.part(span).offset, span.len());
        let nearest = self.forebears(mapped.image).next().map(|(witness, _)| witness);
        nearest.into_iter().chain(self.fellow_stubs(mapped.image)).find_map(|stub| {
            stub.regions.iter().find_map(|Seen { region, .. }| {
                let placed = region.outcome.as_ref().ok().filter(|placed| *placed.name == *VDSO.as_bytes())?;
                let is_it = region.mapping.backing() == Backing::Pool && region.mapping.in_file().covers(wanted);
                is_it.then(|| placed.advanced(wanted.start.since(region.mapping.offset)))
            })
        })
    }

    /// A page that nobody saw, in the midst of a binary's file-backed text: a patched page or a
    /// segment's last one.
    fn by_position(&self, id: MapId, span: Span<ProcessAddr>) -> Option<Placement> {
        let (timeline, ours) = (self.timeline(), self.timeline().map(id));
        let maps = &timeline.image(ours.image).maps;
        let split = maps.partition_point(|&map| timeline.map(map).time <= ours.time);
        // `None` if the mapping has nothing to say, and `Some(None)` if it speaks against any name.
        let claim = |&map: &MapId| {
            let record = &timeline.map(map).record;
            let is_near = record.span.start.0.abs_diff(span.start.0) < 1 << 30 && record.backing() == Backing::File;
            let verdicts = is_near.then(|| self.verdicts(map))?;
            let home = verdicts.at(record.span.start).ok().and_then(|(placed, _)| {
                let load = Load::of_code(placed.elf()?, placed.offset, record.span)?;
                Some((placed, load.pages().find(|(pages, ..)| pages.covers(span))?))
            });
            // Among fixed addresses, any other file means another program.
            let Some((placed, (pages, first, code))) = home else { return (!is_random(span.start)).then_some(None) };
            let (offset, elf) = (first.plus(span.start.since(pages.start)), placed.elf()?);
            // At a fixed address, only a page that gVisor had a reason to copy.
            let is_copied = |page: u64| offset.plus(page + PAGE) >= code.end || has_syscall(elf, offset.plus(page));
            let is_plausible = is_random(span.start) || (0..span.len()).step_by(PAGE as usize).all(is_copied);
            Some(is_plausible.then(|| Placement {
                proof: placed.proof.max(Proof::Position),
                in_root: false,
                ..placed.at(offset)
            }))
        };
        let before = maps[..split].iter().rev().take(256).find_map(claim);
        // If another program's text follows at once, this page may be that program's.
        let is_soon = |map: &&MapId| ours.time != 0 && timeline.map(**map).time <= ours.time.saturating_add(EXEC_TIME);
        let mut claims = before.into_iter().chain(maps[split..].iter().take(256).take_while(is_soon).filter_map(claim));
        let first = claims.next()??;
        claims.all(|other| other.is_some_and(|other| is_same(&first, &other))).then_some(first)
    }
}

fn is_same(one: &Placement, other: &Placement) -> bool {
    one.offset == other.offset && one.elf().zip(other.elf()).is_some_and(|(one, other)| same_program(one, other))
}
