//! Mappings that perf left out of a recording.
//!
//! When perf attaches, it reads /proc/PID/maps. It drops each line whose path is not ASCII, and
//! finds none at all once the main thread has exited.

use super::Replay;
use super::witness::Witness;
use crate::history::Seen;
use crate::id::Pid;
use crate::perfdata::Mode;
use crate::perfdata::record::Mmap;
use crate::recording::Cursor;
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
            self.known.last_samples.take();
        }
    }

    fn dropped(&self, pid: Pid) -> Vec<Mmap> {
        let (timeline, Some((start, end))) = (self.timeline(), self.session.window) else { return Vec::new() };
        let image = timeline.image_at(pid, 0).0;
        let described = image.filter(|&image| timeline.image(image).maps.iter().any(|&id| timeline.map(id).time == 0));
        let is_here =
            |witness: &&Rc<Witness>| self.is_local() && witness.process.id.pid == pid && self.is_of_this_boot(witness);
        let witnesses = match described {
            Some(image) => self.own_witnesses(image),
            None => self.witnesses_of(pid).iter().filter(is_here).cloned().collect(),
        };
        // Without its record, nothing dates a mapping. It must be seen during the recording, or on both sides of it.
        let was_seen = |owner: &Witness, seen: &Seen| {
            let mapping = &seen.region.mapping;
            let looks = witnesses.iter().filter(|other| other.process.id == owner.process.id).flat_map(|other| {
                let same = other.overlapping(mapping.span).filter(|seen| seen.region.mapping.is_like(mapping));
                same.flat_map(|seen| other.looks_at(seen))
            });
            let times = looks.flat_map(|look| {
                let time = self.clocks().of_look(look).likeliest();
                [time, time.saturating_add_signed(look.quiet_for.unwrap_or(0))]
            });
            let sides: BTreeSet<_> = times.map(|time| time.cmp(&time.clamp(start, end))).collect();
            sides.len() > 1 || sides.contains(&Ordering::Equal)
        };
        // With no records and no other look, all there is to go by is a process older than the recording.
        let is_older = |witness: &Witness| self.clocks().of_file(witness.started, None).latest < start as i64;
        let is_only_witness =
            described.is_none() && matches!(&witnesses[..], [only] if only.is_live() && is_older(only));
        let trailer = self.session.facts.events.trailer(0, 0, 0);
        let all = witnesses.iter().flat_map(|witness| witness.regions.iter().map(move |seen| (witness, seen)));
        let dropped = all.filter(|(_, seen)| described.is_none() || !seen.region.mapping.name.is_ascii());
        let sure = dropped.filter(|(witness, seen)| {
            is_only_witness || was_seen(witness, seen) || (described.is_some() && witness.is_permanent(seen))
        });
        sure.map(|(_, seen)| Mmap::of_mapping(&seen.region.mapping, pid, &trailer)).collect()
    }
}
