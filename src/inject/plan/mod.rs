//! Decides which mapping records to change, and to what.
//!
//! A binary that perf cannot see is handed over: its records are pointed at our entry in perf's cache. One that
//! perf sees keeps its records, so that it keeps perf's names wherever that cache is missing. Only the functions
//! that perf would miss or misname get a correction, which is a mapping of our entry over just that function.
//!
//! The [`Planner`] works in two steps. [`choose`] gives each sampled mapping an [`Action`]. Once the binaries that
//! are handed over are in perf's cache, [`records`] turns those actions into a [`Plan`].

mod choose;
mod records;

use super::dso_names::DsoNames;
use super::own_names::OwnNames;
use crate::base::id::BuildId;
use crate::base::text::Name;
use crate::perfdata::record::{FileId, Mmap};
use crate::perfdata::recording::timeline::{AddressSpaceId, MapId, Origin};
use crate::perfdata::rewrite::Edits;
use crate::symbols::Binary;
pub(crate) use choose::{Action, Choice, ReadWhere};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::sync::Arc;

/// perf reads no map for memory with this name.
pub(super) const HIDDEN_MEMORY: &str = "//anon (unverified)";

/// The records to replace, add or remove in a recording.
#[derive(Default)]
pub(super) struct Plan {
    /// The edits for each file of the recording, by its index.
    parts: BTreeMap<usize, Edits>,
    /// How many mappings and comms it changes or adds, for the summary.
    pub changed: u64,
}

impl Plan {
    /// The records that take the place of the one at `origin`, or that go before that place if it has no size.
    pub fn records_at(&mut self, origin: Origin) -> &mut Vec<u8> {
        let edits = self.parts.entry(origin.part).or_default();
        let (_, records) = edits
            .entry(origin.position)
            .or_insert((origin.size, Vec::new()));
        records
    }

    pub fn add_mapping(&mut self, origin: Origin, record: &Mmap) {
        if record.write(self.records_at(origin)) {
            self.changed += 1;
        }
    }

    /// Leaves out the record at `origin`, and all that was to take its place.
    pub fn remove(&mut self, origin: Origin) {
        let edits = self.parts.entry(origin.part).or_default();
        edits.insert(origin.position, (origin.size, Vec::new()));
    }

    /// Adds the plan for later records.
    pub fn extend(&mut self, later: Self) {
        for (part, edits) in later.parts {
            self.parts.entry(part).or_default().extend(edits);
        }
        self.changed += later.changed;
    }

    pub fn edits_of(&self, part: usize) -> &Edits {
        static NO_EDITS: Edits = Edits::new();
        self.parts.get(&part).unwrap_or(&NO_EDITS)
    }

    pub fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }

    pub fn removes_records(&self) -> bool {
        let mut edits = self.parts.values().flat_map(Edits::values);
        edits.any(|(_, records)| records.is_empty())
    }
}

/// A file as a recording's records tell it from others.
type FileKey = (Name, FileId);

fn file_key(record: &Mmap) -> FileKey {
    (record.name.clone(), record.file.without_generation())
}

/// What has been decided so far. A stream is planned batch by batch, and a file at once.
#[derive(Default)]
pub(crate) struct Planner {
    pub(super) dso_names: DsoNames,
    /// The name and build ID that the code of each file has been given: in one address space, and last in any.
    renamed: FxHashMap<(Option<AddressSpaceId>, FileKey), (Name, BuildId)>,
    /// The mappings of binaries that are left to perf.
    kept: FxHashSet<MapId>,
    /// Each binary is held, so that no other takes its address.
    own_names: FxHashMap<*const Binary, (Arc<Binary>, OwnNames)>,
    /// The paths that we have given to files which the header lists under another, and their entries.
    pub(super) new_paths: BTreeMap<Name, BuildId>,
    /// The first of the timeline's mappings that has not had its turn.
    next_unplanned: MapId,
    /// The earlier mappings that have not had it either, since they are not the subjects'.
    of_outsiders: Vec<MapId>,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn origin(position: u64, size: usize) -> Origin {
        Origin {
            part: 0,
            position,
            size,
        }
    }

    #[test]
    fn records_for_one_place_keep_their_order() {
        let mut plan = Plan::default();
        plan.records_at(origin(64, 0)).extend(b"first ");
        plan.records_at(origin(64, 0)).extend(b"second");
        assert_eq!(plan.edits_of(0)[&64], (0, b"first second".to_vec()));
        assert!(plan.edits_of(1).is_empty());
        assert!(!plan.removes_records());
    }

    #[test]
    fn a_removal_wins_over_a_replacement() {
        let mut plan = Plan::default();
        plan.records_at(origin(64, 32)).extend(b"replacement");
        plan.remove(origin(64, 32));
        assert_eq!(plan.edits_of(0)[&64], (32, Vec::new()));
        assert!(plan.removes_records());
    }
}
