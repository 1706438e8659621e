//! Roughly where the samples are, for deciding how to go about a recording.

use super::timeline::{ImageId, MapId};
use super::{Cursor, Session};
use crate::addr::ProcessAddr;
use crate::perfdata::Mode;
use rustc_hash::{FxHashMap, FxHashSet};

#[derive(Default)]
pub(crate) struct Outline {
    /// Every address space that has samples, and perhaps more.
    pub images: FxHashSet<ImageId>,
    /// Most of the user-space mappings that have samples, each with one such address.
    pub mappings: FxHashMap<MapId, ProcessAddr>,
    pub has_kernel: bool,
}

impl Outline {
    pub fn of(session: &Session) -> Self {
        let (mut outline, mut cursor) = (Self::default(), Cursor::new(&session.timeline));
        for (spot, tally) in session.spots.roughly() {
            let image = cursor.image(spot.pid, tally.first);
            if image == cursor.image(spot.pid, tally.last) {
                outline.images.extend(image);
            } else {
                outline.images.extend(session.timeline.images_during(spot.pid, tally.first, tally.last));
            }
            outline.has_kernel |= spot.mode == Mode::Kernel;
            if let Some(image) = image.filter(|_| spot.mode == Mode::User) {
                outline.mappings.extend(cursor.map(image, spot.addr, tally.first).map(|map| (map, spot.addr)));
            }
        }
        outline
    }
}
