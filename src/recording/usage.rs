//! Where a recording's samples are.

use super::spots::Spot;
use super::timeline::{ImageId, MapId, Timeline};
use super::{Cursor, Recording, Session};
use crate::addr::{Address, ProcessAddr};
use crate::error::Result;
use crate::perfdata::Mode;
use crate::perfdata::sample::Sample;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;

#[derive(Default)]
pub(crate) struct Usage {
    /// The samples at each user-space address. One that only call chains have has none.
    hits: FxHashMap<(MapId, ProcessAddr), u64>,
    /// Whether `hits` has every address that perf will look up.
    pub is_complete: bool,
    /// The address spaces that have samples, in the kernel or out of it.
    pub images: FxHashSet<ImageId>,
    pub kernel: u64,
    pub unmapped: u64,
    last_image: Option<ImageId>,
}

impl Usage {
    /// Where the samples themselves are.
    pub fn of(recording: &Recording, session: &Session, cursor: &mut Cursor<'_>) -> Result<Self> {
        let usage =
            Self::of_spots(session, cursor).map_or_else(|| Self::read(recording, session, cursor, false), Ok)?;
        Ok(Self { is_complete: !session.facts.events.have_stacks() && !session.facts.has_trace, ..usage })
    }

    /// The same with their callers, where call chains have those. It takes another reading.
    pub fn with_callers(self, recording: &Recording, session: &Session, cursor: &mut Cursor<'_>) -> Result<Self> {
        if self.is_complete || session.facts.has_trace || session.facts.events.hide_addresses() {
            return Ok(self);
        }
        Ok(Self { is_complete: true, ..Self::read(recording, session, cursor, true)? })
    }

    fn read(recording: &Recording, session: &Session, cursor: &mut Cursor<'_>, callers: bool) -> Result<Self> {
        let mut usage = Self::default();
        recording.for_each_sample(session, "counting", |sample, _| usage.add(sample, cursor, callers))?;
        Ok(usage)
    }

    /// Saves reading the samples again, unless some address changed its meaning between two of them.
    pub fn of_spots(session: &Session, cursor: &mut Cursor<'_>) -> Option<Self> {
        let mut usage = Self::default();
        for (spot, tally) in session.spots.exactly()? {
            if spot.mode == Mode::User && !cursor.is_steady(spot, tally) {
                return None;
            }
            usage.images.extend(session.timeline.images_during(spot.pid, tally.first, tally.last));
            usage.count(spot, tally.first, tally.samples, cursor);
        }
        Some(usage)
    }

    #[inline]
    fn count(&mut self, spot: &Spot, time: u64, samples: u64, cursor: &mut Cursor<'_>) {
        let mut map = || cursor.image(spot.pid, time).and_then(|image| cursor.map(image, spot.addr, time));
        *match spot.mode {
            Mode::User => map().map_or(&mut self.unmapped, |map| self.hits.entry((map, spot.addr)).or_default()),
            _ => &mut self.kernel,
        } += samples;
    }

    #[inline]
    pub fn add(&mut self, sample: &Sample<'_>, cursor: &mut Cursor<'_>, callers: bool) {
        let image = cursor.image(sample.pid, sample.time);
        if image != self.last_image {
            self.images.extend(image);
            self.last_image = image;
        }
        self.count(&Spot::of(sample), sample.time, 1, cursor);
        if let Some(image) = image.filter(|_| callers) {
            let chain = sample.stack().chain(sample.mode).filter(|(mode, _)| *mode == Mode::User);
            // perf names a return address itself, and we the call before it.
            for addr in chain.flat_map(|(_, addr)| [addr, addr.plus(u64::MAX)]) {
                cursor.map(image, addr, sample.time).map(|map| self.hits.entry((map, addr)).or_default());
            }
        }
    }

    /// The address spaces whose mappings the samples can lead to.
    pub fn relevant(&self, timeline: &Timeline) -> FxHashSet<ImageId> {
        let with_leaders = self.images.iter().flat_map(|&image| [Some(image), timeline.image(image).leader]).flatten();
        with_leaders.flat_map(|image| timeline.lineage(image)).collect()
    }

    /// The sampled addresses of each mapping with their samples, in order.
    pub fn by_mapping(&self) -> BTreeMap<MapId, Vec<(ProcessAddr, u64)>> {
        let mut all = BTreeMap::<_, Vec<_>>::new();
        self.hits.iter().for_each(|(&(map, addr), &samples)| all.entry(map).or_default().push((addr, samples)));
        all.values_mut().for_each(|hits| hits.sort_unstable());
        all
    }
}
