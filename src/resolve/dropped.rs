//! Mappings that perf left out of a recording.
//!
//! When perf attaches, it reads /proc/PID/maps. It drops each line whose path is not ASCII, and
//! finds none at all once the main thread has exited.

use super::replay::Replay;
use super::witness::{Handle, Witness};
use crate::id::Pid;
use crate::perfdata::Mode;
use crate::perfdata::record::Mmap;
use crate::process::timeline::Cursor;
use crate::store::snapshot::Lifetime;
use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::rc::Rc;

impl Replay<'_> {
    /// Adds the mappings that samples need and that witnesses vouch for.
    pub(super) fn restore_dropped(&mut self) {
        let (timeline, mut cursor) = (self.timeline(), Cursor::new(self.timeline()));
        let in_user_space = self.session.spots.roughly().filter(|(spot, _)| spot.mode == Mode::User);
        let unmapped = in_user_space.filter_map(|(spot, tally)| match cursor.image(spot.pid, tally.first) {
            Some(image) if cursor.map(image, spot.addr, tally.first).is_some() => None,
            Some(image) => Some(timeline.image(timeline.lineage(image).last()?))
                .filter(|first| first.since == 0)
                .map(|first| first.pid),
            None => Some(spot.pid),
        });
        let records: Vec<_> = unmapped.collect::<BTreeSet<_>>().into_iter().flat_map(|pid| self.dropped(pid)).collect();
        if let Some(origin) = self.session.before_samples {
            records.into_iter().for_each(|record| self.session.timeline.restore(record, origin));
        }
    }

    fn dropped(&self, pid: Pid) -> Vec<Mmap> {
        let (timeline, Some((start, end))) = (self.timeline(), self.session.window) else { return Vec::new() };
        let image = timeline.image_at(pid, 0).0;
        let described = image.filter(|&image| timeline.image(image).maps.iter().any(|&id| timeline.map(id).time == 0));
        let this_boot = self.resolver.store().ok().map(|store| store.boot_folder());
        let is_local = |witness: &&Rc<Witness>| {
            self.provenance().is_local
                && witness.identity.id.pid == pid
                && (witness.live.is_some() || witness.boot == this_boot)
        };
        let witnesses = match described {
            Some(image) => self.own_witnesses(image),
            None => self.witnesses_of(pid).iter().filter(is_local).cloned().collect(),
        };
        // Without its record, nothing dates a mapping. It must be seen during the recording, or on both sides of it.
        let was_there = |owner: &Witness, life: &Lifetime<Handle>| {
            let mapping = &life.region.mapping;
            let same = witnesses.iter().filter(|other| other.identity.id == owner.identity.id).flat_map(|other| {
                let lives = other.overlapping(mapping.span).filter(|life| life.region.mapping.is_like(mapping));
                lives.flat_map(|life| other.sightings_of(life))
            });
            let times = same.map(|sighting| self.provenance().time_of(sighting));
            let sides: BTreeSet<_> = times.map(|time| time.cmp(&time.clamp(start, end))).collect();
            sides.len() > 1 || sides.contains(&Ordering::Equal)
        };
        // A program stays for as long as its address space.
        let is_program = |life: &Lifetime<Handle>| {
            let placed = described.and_then(|_| self.witnesses.outcome(life).ok());
            placed.is_some_and(|placed| placed.binary.elf.as_ref().is_some_and(|elf| elf.is_executable()))
        };
        let trailer = vec![0; self.session.facts.events.list.first().map_or(0, |event| event.trailer_size())];
        let lives = witnesses.iter().flat_map(|witness| witness.regions.iter().map(move |life| (witness, life)));
        let dropped = lives.filter(|(_, life)| described.is_none() || !life.region.mapping.name.is_ascii());
        let sure = dropped.filter(|(witness, life)| was_there(witness, life) || is_program(life));
        sure.map(|(_, life)| life.region.mapping.record(pid, &trailer)).collect()
    }
}
