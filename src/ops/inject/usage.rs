//! Where a recording's samples are.

use super::super::rows::Rows;
use crate::addr::ProcessAddr;
use crate::error::Result;
use crate::perfdata::Mode;
use crate::perfdata::sample::Sample;
use crate::process::recording::{Recording, Session};
use crate::process::spots::Spot;
use crate::process::timeline::{Cursor, ImageId, MapId, Timeline};
use crate::reason::Reason;
use crate::resolve::replay::{Replay, Sight};
use crate::text::Name;
use rustc_hash::{FxHashMap, FxHashSet};

#[derive(Default)]
pub(crate) struct Usage {
    /// The samples at each user-space address.
    pub hits: FxHashMap<(MapId, ProcessAddr), u64>,
    /// The mappings that call chains lead through, if those were asked for.
    pub callers: FxHashSet<MapId>,
    /// The address spaces that have samples, in the kernel or out of it.
    pub images: FxHashSet<ImageId>,
    pub kernel: u64,
    unmapped: u64,
    last_image: Option<ImageId>,
}

impl Usage {
    pub fn of(recording: &Recording, session: &Session, callers: bool) -> Result<Self> {
        if let Some(usage) = (!callers).then(|| Self::of_spots(session)).flatten() {
            return Ok(usage);
        }
        let (mut usage, mut cursor) = (Self::default(), Cursor::new(&session.timeline));
        recording.for_each_sample(session, "counting", |sample| usage.add(sample, &mut cursor, callers))?;
        Ok(usage)
    }

    /// Saves reading the samples again, unless some address changed its meaning between two of them.
    fn of_spots(session: &Session) -> Option<Self> {
        let (mut cursor, mut usage) = (Cursor::new(&session.timeline), Self::default());
        for (spot, tally) in session.spots.exactly()? {
            if spot.mode == Mode::User && !cursor.is_steady(spot, tally) {
                return None;
            }
            usage.images.extend(session.timeline.images_during(spot.pid, tally.first, tally.last));
            usage.count(spot, tally.first, tally.samples, &mut cursor);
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
            self.callers.extend(chain.filter_map(|(_, addr)| cursor.map(image, addr, sample.time)));
        }
    }

    /// The address spaces whose mappings the samples can lead to.
    pub fn relevant(&self, timeline: &Timeline) -> FxHashSet<ImageId> {
        let with_leaders = self.images.iter().flat_map(|&image| [Some(image), timeline.image(image).leader]).flatten();
        with_leaders.flat_map(|image| timeline.lineage(image)).collect()
    }

    /// Adds the samples to the row of each one's binary.
    pub(in crate::ops) fn add_to(&self, rows: &mut Rows, replay: &Replay<'_>) {
        let mut hits: Vec<_> = self.hits.iter().map(|(&(map, addr), &samples)| (map, addr, samples)).collect();
        hits.sort_unstable();
        for hits in hits.chunk_by(|a, b| a.0 == b.0) {
            let (resolution, name) = (replay.resolve(hits[0].0), &replay.timeline().map(hits[0].0).record.name);
            for piece in &resolution.pieces {
                let inside = &hits[hits.partition_point(|hit| hit.1 < piece.span.start)
                    ..hits.partition_point(|hit| hit.1 < piece.span.end)];
                if !inside.is_empty() {
                    let row =
                        rows.entry(name, &piece.outcome, resolution.sight == Sight::Sees && piece.outcome.is_ok());
                    *row.samples.get_or_insert(0) += inside.iter().map(|hit| hit.2).sum::<u64>();
                }
            }
        }
        if self.unmapped > 0 {
            *rows.entry(&Name::new("[unknown]"), &Err(Reason::NotMapped.into()), false).samples.get_or_insert(0) +=
                self.unmapped;
        }
    }
}
