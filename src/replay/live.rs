//! Whether a file is the one that a running process has mapped.

use super::candidate::{Candidate, Candidates, Found, Origin, Wanted, mismatch};
use crate::elf::Elf;
use crate::elf::compare::{Extent, Load, Memory, compare};
use crate::id::{BuildId, Filesystem};
use crate::proof::Proof;
use crate::reason::Miss;

/// What may be asked about a live mapping. Each answer has a cost.
pub(crate) struct Live<'a> {
    pub build_id: &'a dyn Fn() -> Option<BuildId>,
    pub memory: Memory<'a>,
    /// When the process started, by the wall clock.
    pub started: i64,
}

impl Live<'_> {
    pub fn choose(&self, wanted: &Wanted, candidates: Candidates<'_>) -> Result<Found, Miss> {
        // A process can exec between our reading its maps and opening the link.
        let is_inode = |candidate: &Candidate| {
            candidate.state.zip(wanted.inode).is_some_and(|(state, mapped)| {
                state.inode == mapped || (candidate.origin == Origin::Handle && state.inode.number == mapped.number)
            })
        };
        wanted.choose(candidates, Proof::BuildId, self.build_id, is_inode, |candidate, elf, is_inode| {
            let by_inode =
                is_inode.then_some(if candidate.origin == Origin::Handle { Proof::Handle } else { Proof::Inode });
            let is_old = candidate.state.is_some_and(|state| state.times.changed < self.started);
            let may_be_copied_up =
                !is_old && candidate.state.is_some_and(|state| state.filesystem == Filesystem::Overlay);
            if let Some(proof) = by_inode.filter(|_| !may_be_copied_up) {
                return Ok(proof);
            }
            let by_id = match (self.build_id)() {
                Some(id) if !elf.has_build_id(id) => return Err(mismatch(elf)),
                id => id.map(|_| Proof::BuildId),
            };
            // Builds can share an ID, so memory is read too, unless only the device number differs.
            let is_number = candidate.state.zip(wanted.inode).is_some_and(|(state, mapped)| state.is_inode(mapped, 0));
            let by_content = match by_id {
                Some(_) if is_number && is_old => None,
                _ => self.has_content_of(wanted, elf),
            };
            match by_content {
                Some(false) => Err(mismatch(elf)),
                _ => by_inode
                    .or(by_id)
                    .or(by_content.map(|_| Proof::Content))
                    .map_or_else(|| wanted.by_fit(elf, candidate.origin), Ok),
            }
        })
    }

    /// Whether the mapped code is the same as `elf`'s, if the memory can be read and holds any.
    fn has_content_of(&self, wanted: &Wanted, elf: &Elf) -> Option<bool> {
        let Some(load) = Load::of_code(elf, wanted.offset, wanted.span) else { return Some(false) };
        let agreement = compare(self.memory, &load, wanted.span, Extent::FirstDifference).ok()?;
        if agreement.contradicted { Some(false) } else { agreement.is_strong().then_some(true) }
    }
}
