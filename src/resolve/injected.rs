//! Mappings that `inject` rewrote, in a recording that does not say what they were before: one from version 0.1, or
//! one that `perf inject` has copied. The build ID in such a record is that of an entry of ours in perf's cache.

use super::Resolver;
use super::candidate::CACHE;
use crate::base::id::BuildId;
use crate::base::proof::{Proof, is_marked};
use crate::base::reason::{Attempt, Miss, Reason};
use crate::perfdata::recording::timeline::MapId;
use crate::symbols::Binary;
use crate::symbols::elf::Elf;
use crate::symbols::mapped_binary::MappedBinary;

fn has_symtab(binary: &Binary) -> bool {
    binary.elf().is_some_and(Elf::has_symtab) || binary.debug().files.iter().any(Elf::has_symtab)
}

/// An entry has the mark on all of its names or on none.
fn has_marked_names(entry: &Binary) -> bool {
    let table = entry.table();
    let first = table.entries().first();
    first.is_some_and(|function| is_marked(table.name(function)))
}

impl Resolver<'_> {
    pub(super) fn injected(&self, id: MapId, derived: BuildId) -> Result<MappedBinary, Miss> {
        let record = &self.timeline().map(id).record;
        let name = record.name.without_suffix(&derived.tag());
        let original = self.original_of(id, derived).map(|original| MappedBinary {
            name: name.clone(),
            ..original.at(record.offset)
        });
        let Some(entry) = self.evidence.entry(derived) else {
            return original.ok_or_else(|| missing_entry(derived));
        };
        if has_marked_names(&entry) {
            let proof = Proof::Likely;
            return Ok(MappedBinary::new(entry, record.offset, name, CACHE, proof));
        }
        // The original has the mangled names. The entry has what was known when it was made, which may be more.
        match original {
            Some(original) if has_symtab(&original.binary) => Ok(original),
            _ => {
                let proof = Proof::BuildId;
                Ok(MappedBinary::new(entry, record.offset, name, CACHE, proof))
            }
        }
    }

    /// The binary that the entry `derived` was made from, if a scan saw it at the mapping's addresses.
    fn original_of(&self, id: MapId, derived: BuildId) -> Option<MappedBinary> {
        let mapped = self.timeline().map(id);
        for (snapshot, _) in self.snapshots_with_descendants(mapped.space) {
            for seen in snapshot.overlapping(mapped.record.span) {
                if let Ok(file) = &seen.region.outcome
                    && let Some(elf) = file.elf()
                    && let Some(digest) = self.evidence.digest(&elf.blob)
                    && derived.is_derived_from(digest)
                {
                    return Some(file.clone());
                }
            }
        }
        None
    }
}

fn missing_entry(derived: BuildId) -> Miss {
    Miss {
        reason: Reason::NotFound,
        tried: vec![Attempt {
            place: CACHE.into(),
            result: format!("no whole entry {derived}; give the --buildid-dir that inject used"),
        }],
    }
}
