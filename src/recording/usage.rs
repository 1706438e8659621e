//! Where a recording's samples are.

use super::spots::{Spot, Unsteady};
use super::timeline::{ImageId, MapId, Timeline};
use super::{Cursor, OuterFrames, Recording, Session};
use crate::addr::ProcessAddr;
use crate::error::Result;
use crate::perfdata::Mode;
use crate::perfdata::sample::Sample;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;

#[derive(Default)]
pub(crate) struct Usage {
    /// The user-space addresses of each mapping with their samples, in order. One that only call chains have has none.
    pub hits: BTreeMap<MapId, Vec<(ProcessAddr, u64)>>,
    /// Whether `hits` has every address that perf will look up.
    pub is_complete: bool,
    /// The address spaces that have samples, in the kernel or out of it.
    pub images: FxHashSet<ImageId>,
    /// The kernel's mappings that have samples.
    pub in_kernel: FxHashSet<MapId>,
    pub kernel: u64,
    pub unmapped: u64,
}

impl Usage {
    /// Where the samples themselves are.
    pub fn of(recording: &Recording, session: &Session, cursor: &mut Cursor<'_>) -> Result<Self> {
        let mut counter = Counter::of_spots(session, cursor);
        if counter.needs_samples() {
            recording.for_each_sample(session, "counting", |sample, _| counter.add(sample, cursor))?;
        }
        Ok(counter.finish())
    }
}

/// Works out a usage. The default one counts each sample that it is given.
#[derive(Default)]
pub(crate) struct Counter {
    /// What is known so far, in no order.
    usage: Usage,
    unsteady: Unsteady,
    hits: FxHashMap<(MapId, ProcessAddr), u64>,
    callers: Option<OuterFrames>,
    last_image: Option<ImageId>,
}

impl Counter {
    /// Counts all that the first reading allows, which is all unless an address changed its meaning between two samples.
    pub fn of_spots(session: &Session, cursor: &mut Cursor<'_>) -> Self {
        let mut counter = Self::default();
        counter.usage.is_complete = !session.facts.events.have_stacks() && !session.facts.has_trace;
        counter.unsteady = session.spots.take_steady(|spot, tally| {
            let is_steady = cursor.is_steady(spot, tally);
            if is_steady && let Some(map) = counter.place(spot, tally.first, tally.samples, cursor) {
                counter.usage.hits.entry(map).or_default().push((spot.addr, tally.samples));
            }
            is_steady
        });
        counter
    }

    /// Whether call chains hold all the addresses that the samples themselves do not.
    pub fn can_count_callers(&self, session: &Session) -> bool {
        !self.usage.is_complete && !session.facts.has_trace && !session.facts.events.hide_addresses()
    }

    pub fn count_callers(&mut self) {
        (self.callers, self.usage.is_complete) = (Some(OuterFrames::default()), true);
    }

    /// Whether it has to be given the samples.
    pub fn needs_samples(&self) -> bool {
        self.callers.is_some() || !self.unsteady.is_none()
    }

    /// Counts samples that are in no user-space mapping, or else returns that.
    #[inline]
    fn place(&mut self, spot: &Spot, time: u64, samples: u64, cursor: &mut Cursor<'_>) -> Option<MapId> {
        let image = cursor.image(spot.pid, time);
        if std::mem::replace(&mut self.last_image, image) != image {
            self.usage.images.extend(image);
        }
        let map = Timeline::space(spot.mode, image).and_then(|space| cursor.map(space, spot.addr, time));
        if spot.mode != Mode::User {
            self.usage.kernel += samples;
            self.usage.in_kernel.extend(map);
            return None;
        }
        self.usage.unmapped += if map.is_none() { samples } else { 0 };
        map
    }

    #[inline]
    pub fn add(&mut self, sample: &Sample<'_>, cursor: &mut Cursor<'_>) {
        if self.unsteady.has(sample)
            && let Some(map) = self.place(&Spot::of(sample), sample.time, 1, cursor)
        {
            *self.hits.entry((map, sample.ip)).or_default() += 1;
        }
        let Some(outer) = &mut self.callers else { return };
        let Some(image) = cursor.image(sample.pid, sample.time) else { return };
        let mut note = |addr: u64| {
            let hit = cursor.hit(image, ProcessAddr(addr), sample.time);
            hit.owner.map(|map| self.hits.entry((map, ProcessAddr(addr))).or_default());
            hit.during.end
        };
        // perf names a return address itself, and we the call before it.
        outer.skip(sample.stack().entries, image, sample.time, |word| note(word).min(note(word.wrapping_sub(1))));
    }

    pub fn finish(self) -> Usage {
        let mut usage = self.usage;
        for ((map, addr), samples) in self.hits {
            usage.hits.entry(map).or_default().push((addr, samples));
        }
        for hits in usage.hits.values_mut() {
            hits.sort_unstable_by_key(|(addr, _)| *addr);
            hits.dedup_by(|next, kept| (next.0 == kept.0).then(|| kept.1 += next.1).is_some());
        }
        usage
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::addr::{FileOffset, Span};
    use crate::id::Pid;
    use crate::perfdata::attr::field::{IP, TID, TIME};
    use crate::perfdata::record::Mmap;
    use crate::perfdata::{Raw, kind, pair, put_record, words};
    use crate::text::Name;

    #[test]
    fn a_module_counts_though_it_came_and_went_between_two_samples_at_its_address() {
        let (mut session, mut records) = (Session::default(), Vec::new());
        session.facts.events.add(&words(&[0, 0, 1, IP | TID | TIME, 0, 1 << 18]), [].into_iter());
        for (name, time) in [("first", 10), ("second", 20), ("idle", 30), ("last", 40)] {
            let (span, trailer) = (Span::sized(ProcessAddr(0x8000), 0x1000), words(&[0, time]));
            Mmap::new(Pid::MAX, Mode::Kernel, span, FileOffset(0), Name::new(name), &trailer).write(&mut records);
            if name != "idle" {
                put_record(&mut records, kind::SAMPLE, 1, &[&words(&[0x8010, pair(1, 1), time + 5])]);
            }
        }
        Raw::split(&records).for_each(|record| session.take_in(record, 0, 0));
        session.settle();
        let mut cursor = Cursor::new(&session.timeline);
        let mut counter = Counter::of_spots(&session, &mut cursor);
        assert!(counter.needs_samples());
        for record in Raw::split(&records).filter(|record| record.kind() == kind::SAMPLE) {
            counter.add(&Sample::parse(record, &session.facts.events).unwrap(), &mut cursor);
        }
        let usage = counter.finish();
        assert_eq!((usage.kernel, usage.in_kernel), (3, [0, 1, 3].map(MapId).into_iter().collect()));
    }
}
