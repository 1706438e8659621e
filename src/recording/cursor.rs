//! Quick lookups in a timeline.

use super::spots::{Spot, Tally};
use super::timeline::{Hit, ImageId, LATEST, MapId, Timeline};
use crate::addr::{ProcessAddr, Span};
use crate::id::Pid;
use std::ops::Range;

/// Looks up addresses, remembering the latest answers: samples come in runs from one process.
pub(crate) struct Cursor<'a> {
    timeline: &'a Timeline,
    process: (Pid, Option<ImageId>, Range<u64>),
    recent: Vec<(ImageId, Hit)>,
}

impl<'a> Cursor<'a> {
    pub fn new(timeline: &'a Timeline) -> Self {
        let none = (Timeline::KERNEL, Hit { owner: None, span: Span::default(), during: 0..0 });
        Self { timeline, process: (0, None, 0..0), recent: vec![none; 1 << 10] }
    }

    #[inline]
    pub fn image(&mut self, pid: Pid, time: u64) -> Option<ImageId> {
        if self.process.0 != pid || !self.process.2.contains(&time) {
            let (image, during) = self.timeline.image_at(pid, time.min(LATEST));
            self.process = (pid, image, during);
        }
        self.process.1
    }

    #[inline]
    pub fn hit(&mut self, image: ImageId, addr: ProcessAddr, time: u64) -> &Hit {
        let slot = ((addr.0 >> 14) ^ u64::from(image.0) << 40).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 54;
        let (recent, time) = (&mut self.recent[slot as usize], time.min(LATEST));
        if recent.0 != image || !recent.1.holds(addr, time) {
            *recent = (image, self.timeline.lookup(image, addr, time));
        }
        &recent.1
    }

    #[inline]
    pub fn map(&mut self, image: ImageId, addr: ProcessAddr, time: u64) -> Option<MapId> {
        self.hit(image, addr, time).owner
    }

    /// Whether all the samples at a spot are in one address space and one mapping.
    pub fn is_steady(&mut self, spot: &Spot, tally: &Tally) -> bool {
        let image = self.image(spot.pid, tally.first);
        let holds = |during: &Range<u64>| during.contains(&tally.last);
        holds(&self.process.2)
            && Timeline::space(spot.mode, image)
                .is_none_or(|space| holds(&self.hit(space, spot.addr, tally.first).during))
    }
}
