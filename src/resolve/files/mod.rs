//! Recorded mappings of files.
//!
//! [`scanned`] gathers the facts about each binary that a scan saw, and [`searched`] those about each file that can
//! be found now. [`rules`] says what those facts prove. The candidate with the best proof gives the names.

mod build_id;
mod in_use;
mod rules;
mod scanned;
mod searched;

use super::Resolver;
use crate::base::mapping::Backing;
use crate::base::proof::Proof;
use crate::base::reason::{Miss, Reason};
use crate::perfdata::record::Mmap;
use crate::perfdata::recording::timeline::{AddressSpaceId, MapId};
use crate::symbols::mapped_binary::MappedBinary;
use build_id::RecordedId;
use in_use::InUse;
use scanned::{InPlace, best};

/// One recorded mapping of a file, with what the recording says about it.
struct RecordedFile<'a> {
    resolver: &'a Resolver<'a>,
    id: MapId,
    record: &'a Mmap,
    space: AddressSpaceId,
    /// When it was made, or 0 if that was before the recording.
    time: u64,
    in_use: InUse,
    build_id: Option<RecordedId>,
}

impl Resolver<'_> {
    fn recorded_file(&self, id: MapId) -> RecordedFile<'_> {
        let mapped = self.timeline().map(id);
        RecordedFile {
            resolver: self,
            id,
            record: &mapped.record,
            space: mapped.space,
            time: mapped.time,
            in_use: self.in_use(id),
            build_id: self.recorded_build_id(id),
        }
    }

    /// The binary that a scan saw at a mapping's own addresses.
    pub(super) fn seen_in_place(&self, id: MapId) -> Option<MappedBinary> {
        self.recorded_file(id).seen_in_place().binary
    }

    /// The binary that was mapped when the record of a file or of the vDSO was made.
    pub(super) fn file(&self, id: MapId) -> Result<MappedBinary, Miss> {
        let file = self.recorded_file(id);
        let in_place = file.seen_in_place();
        if file.record.backing() == Backing::Vdso {
            let vdso = in_place.binary.or_else(|| file.our_own_vdso());
            return vdso.ok_or(in_place.failure.unwrap_or(Reason::Unobserved.into()));
        }
        let mut found = file.best_candidate(in_place);
        if let Ok(binary) = &mut found
            && file.rests_on_a_shared_build_id(binary)
        {
            binary.proof = Proof::Likely;
        }
        if found.as_ref().is_ok_and(MappedBinary::is_proven) {
            return found;
        }
        match file.held_by_our_ancestors() {
            Some(held) => Ok(held),
            None => found,
        }
    }
}

impl RecordedFile<'_> {
    /// Asks for more evidence only while there may be better to be had.
    fn best_candidate(&self, in_place: InPlace) -> Result<MappedBinary, Miss> {
        let mut seen = in_place.binary;
        if !is_certain(seen.as_ref()) {
            seen = best(seen.into_iter().chain(self.seen_in_relatives()));
        }
        match seen {
            Some(seen) if seen.proof.is_certain() => Ok(seen),
            Some(seen) => match self.search() {
                Ok(found) if found.proof < seen.proof => Ok(found),
                _ => Ok(seen),
            },
            None => self
                .search()
                .map_err(|now| more_telling(in_place.failure, now)),
        }
    }
}

fn is_certain(binary: Option<&MappedBinary>) -> bool {
    binary.is_some_and(|binary| binary.proof.is_certain())
}

/// What was tried while the process lived says more than what can be tried now, unless another build is there now.
fn more_telling(while_alive: Option<Miss>, now: Miss) -> Miss {
    match while_alive {
        Some(miss) if now.reason != Reason::Mismatch => miss,
        _ => now,
    }
}
