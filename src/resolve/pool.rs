//! Recorded mappings of memory that was matched by content.
//!
//! gVisor reuses its stubs and its pages: one pid, address and pool offset can hold one program
//! now and another a moment later. So a match counts only for the record that was current when it
//! was made.

use super::Placed;
use super::live::VDSO;
use super::loose::loads;
use super::replay::{Piece, Replay};
use super::witness::{Handle, Witness, any_is_of, is_random};
use crate::addr::{Address, PAGE, ProcessAddr, Span, SpanMap};
use crate::locate::content::{Load, has_syscall};
use crate::locate::verify::same_program;
use crate::perfdata::record::FileId;
use crate::process::maps::{Backing, Mapping};
use crate::process::timeline::{ImageId, LATEST, MapId};
use crate::reason::{Miss, Reason};
use crate::store::snapshot::{Lifetime, Proof};

/// The records of one guest exec come within this time of each other.
const BURST: u64 = 100_000_000;

/// What a sighting says about a record.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Timing {
    /// The record was current when it was made.
    During,
    /// It was made before the recording, or after it, and the program may have been another.
    Before,
    After,
}

impl Replay<'_> {
    pub(super) fn pieces_by_content(&self, id: MapId) -> Vec<Piece> {
        let (mapped, record) = (self.timeline().map(id), &self.timeline().map(id).record);
        let is_pool =
            Backing::of(&record.name) == Backing::Pool || record.file != FileId::Unknown && self.is_stub(mapped.image);
        // Each outcome with the address that it starts at.
        let mut outcomes: Vec<(ProcessAddr, Result<Placed, Miss>)> = Vec::new();
        let mut unsure: Vec<(Timing, Span<ProcessAddr>, ProcessAddr, Placed)> = Vec::new();
        let mut known = SpanMap::default();
        let mut note = |known: &mut SpanMap<_, _>, span: Span<ProcessAddr>, start, outcome: Result<Placed, Miss>| {
            let placed_already = |(_, index): (_, usize)| outcomes[index].1.is_ok();
            for open in span.minus(
                known.within(span).filter(|&entry| placed_already(entry)).map(|(span, _)| span).collect::<Vec<_>>(),
            ) {
                known.insert(open, outcomes.len());
            }
            outcomes.push((start, outcome));
        };
        for (witness, image) in self.viewpoints(mapped.image) {
            for life in witness.overlapping(record.span) {
                let seen = &life.region.mapping;
                let Some(common) = seen.span.intersect(record.span) else { continue };
                let same_memory = match seen.backing() {
                    Backing::Pool => is_pool && seen.offset_at(record.span.start) == record.offset,
                    backing => backing == Backing::Anonymous && !is_pool,
                };
                if !same_memory || !any_is_of(witness.sightings_of(life), self.timeline(), image) {
                    continue;
                }
                let timings =
                    if is_pool { self.timings(id, &witness, life, image, common.start) } else { vec![Timing::During] };
                match self.witnesses.outcome(life) {
                    outcome if timings.contains(&Timing::During) => note(&mut known, common, seen.span.start, outcome),
                    Ok(placed) => unsure
                        .extend(timings.into_iter().map(|timing| (timing, common, seen.span.start, placed.clone()))),
                    Err(_) => {}
                }
            }
        }
        // The same program on both sides of the recording is as good as a look during it.
        for (_, span, start, placed) in unsure.iter().filter(|(timing, ..)| *timing == Timing::Before) {
            if unsure
                .iter()
                .any(|(timing, other, _, later)| *timing == Timing::After && other == span && is_same(placed, later))
            {
                note(&mut known, *span, *start, Ok(placed.clone()));
            }
        }
        let unseen = if is_pool { Reason::Unobserved } else { Reason::Anonymous };
        let gaps = record
            .span
            .minus(known.iter().map(|(span, _)| span))
            .into_iter()
            .map(|span| Piece { span, outcome: Err(unseen.into()) });
        let seen = known.iter().map(|(span, index)| {
            let (start, outcome) = &outcomes[index];
            Piece {
                span,
                outcome: outcome.as_ref().map(|placed| placed.advanced(span.start.since(*start))).map_err(Clone::clone),
            }
        });
        let mut pieces: Vec<_> = gaps.chain(seen).collect();
        pieces.sort_by_key(|piece| piece.span);
        for piece in
            pieces.iter_mut().filter(|piece| is_pool && piece.outcome.as_ref().is_err_and(|miss| miss.reason == unseen))
        {
            if let Some(placed) = self.guest_vdso(id, piece.span).or_else(|| self.by_position(id, piece.span)) {
                piece.outcome = Ok(placed);
            }
        }
        pieces
    }

    /// How each sighting of `life` relates to the record `id`, at `addr`.
    fn timings(
        &self,
        id: MapId,
        witness: &Witness,
        life: &Lifetime<Handle>,
        image: ImageId,
        addr: ProcessAddr,
    ) -> Vec<Timing> {
        let (timeline, (first, last)) = (self.timeline(), self.session.window.unwrap_or((LATEST, 0)));
        // A worker's own first records describe its leader's memory too.
        let is_ours = |found: MapId| found == id || (timeline.map(id).time == 0 && timeline.map(found).time == 0);
        let timing = |index: usize| {
            let time = self.provenance().time_of(witness.sightings.get(index)?);
            let (timing, time) = if time < first {
                (Timing::Before, 0)
            } else if time > last {
                (Timing::After, LATEST)
            } else {
                (Timing::During, time)
            };
            timeline.lookup(image, addr, time).map.filter(|&found| is_ours(found))?;
            // Every exec puts the vDSO and the libraries at new random addresses. One that the
            // recording has too shows that the program was the same.
            let same_program = |other: &Lifetime<Handle>| {
                let seen: &Mapping = &other.region.mapping;
                let is_guest_s = (other.first..=other.last).contains(&index)
                    && seen.backing() != Backing::Anonymous
                    && is_random(seen.span.start);
                let recorded = is_guest_s
                    .then(|| timeline.lookup(image, seen.span.start, time).map)
                    .flatten()
                    .map(|map| timeline.map(map));
                recorded.is_some_and(|recorded| {
                    seen.offset_at(recorded.record.span.start) == recorded.record.offset
                        && (recorded.time <= timeline.map(id).time.saturating_add(BURST))
                })
            };
            Some(if timing != Timing::During && witness.regions.iter().any(same_program) {
                Timing::During
            } else {
                timing
            })
        };
        (life.first..=life.last).filter_map(timing).collect()
    }

    /// The guest's vDSO keeps its place in the pool for as long as the sandbox lives.
    fn guest_vdso(&self, id: MapId, span: Span<ProcessAddr>) -> Option<Placed> {
        let (mapped, record) = (self.timeline().map(id), &self.timeline().map(id).record);
        let nearest = self
            .forebears(mapped.image)
            .next()
            .filter(|_| span.len() <= 16 * PAGE && record.name.starts_with(b"/memfd:"))?;
        let wanted = Span::sized(record.offset.plus(span.start.since(record.span.start)), span.len());
        let is_it = |life: &&Lifetime<Handle>| {
            let seen = &life.region.mapping;
            seen.backing() == Backing::Pool
                && seen.in_file().covers(wanted)
                && life.region.outcome.as_ref().is_ok_and(|placement| *placement.name == *VDSO.as_bytes())
        };
        [nearest.clone()].into_iter().chain(self.fellow_stubs(&nearest)).find_map(|stub| {
            let life = stub.regions.iter().find(is_it)?;
            Some(self.witnesses.outcome(life).ok()?.advanced(wanted.start.since(life.region.mapping.offset)))
        })
    }

    /// A page that nobody saw, in the midst of a binary's file-backed text: a patched page or a
    /// segment's last one.
    fn by_position(&self, id: MapId, span: Span<ProcessAddr>) -> Option<Placed> {
        let (timeline, ours) = (self.timeline(), self.timeline().map(id));
        let maps = &timeline.image(ours.image).maps;
        let split = maps.partition_point(|&map| timeline.map(map).time <= ours.time);
        let covering = |&map: &MapId| {
            let record = &timeline.map(map).record;
            let near =
                record.span.start.0.abs_diff(span.start.0) < 1 << 30 && Backing::of(&record.name) == Backing::File;
            let resolution = near.then(|| self.resolve(map))?;
            let home = resolution.at(record.span.start).ok().and_then(|(placed, _)| {
                let loads = loads(placed, record.span.start, record.span.len(), true);
                Some((placed, loads.iter().flat_map(Load::pages).find(|(pages, ..)| pages.covers(span))?))
            });
            // Among fixed addresses, any other file means another program.
            let Some((placed, (pages, first, code))) = home else { return (!is_random(span.start)).then_some(None) };
            let (offset, elf) = (first.plus(span.start.since(pages.start)), placed.binary.elf.as_ref()?);
            // At a fixed address, only a page that gVisor had a reason to copy.
            let copied = |page: u64| offset.plus(page + PAGE) >= code.end || has_syscall(elf, offset.plus(page));
            let plausible = is_random(span.start) || (0..span.len()).step_by(PAGE as usize).all(copied);
            Some(plausible.then(|| Placed {
                proof: Proof::Position,
                in_root: false,
                ..placed.with(placed.binary.clone(), offset)
            }))
        };
        let before = maps[..split].iter().rev().take(256).find_map(covering);
        // If another program's text follows at once, this page may be that program's.
        let soon = maps[split..]
            .iter()
            .take(256)
            .take_while(|&&map| timeline.map(map).time <= ours.time.saturating_add(BURST) && ours.time != 0);
        let mut claims = before.into_iter().chain(soon.filter_map(covering));
        let first = claims.next()??;
        claims.all(|other| other.is_some_and(|other| is_same(&first, &other))).then_some(first)
    }
}

fn is_same(one: &Placed, other: &Placed) -> bool {
    one.offset == other.offset
        && one.binary.elf.as_ref().zip(other.binary.elf.as_ref()).is_some_and(|(one, other)| same_program(one, other))
}
