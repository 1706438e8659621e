//! Whether a file is the one that a running process has mapped.

use super::candidate::{
    Candidate, Candidates, Check, Fit, Flaw, Found, Provider, Wanted, choose, mismatch, unproven,
};
use crate::base::id::{BuildId, Filesystem, Inode};
use crate::base::proof::Proof;
use crate::base::reason::Miss;
use crate::symbols::elf::Elf;
use crate::symbols::elf::compare::{Extent, Load, ReadMemory, compare};

/// What may be asked about a live mapping. Each answer has a cost.
pub(crate) struct Live<'a> {
    pub inode: Option<Inode>,
    pub build_id: &'a dyn Fn() -> Option<BuildId>,
    pub memory: ReadMemory<'a>,
    /// When the process started, by the wall clock.
    pub started: i64,
}

/// How the code in memory compares with a file's.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Content {
    Same,
    Different,
    /// The memory may not be read, or holds too little code to tell.
    Unknown,
}

impl Live<'_> {
    pub fn choose(&self, wanted: &Wanted, candidates: Candidates<'_>) -> Result<Found, Miss> {
        choose(self, wanted, candidates)
    }

    fn is_older_than_process(&self, candidate: &Candidate) -> bool {
        candidate
            .state
            .is_some_and(|state| state.times.changed < self.started)
    }

    /// On overlayfs a write copies a file up and keeps its inode number, while mappings keep the old bytes.
    fn may_be_copied_up(&self, candidate: &Candidate) -> bool {
        let is_on_overlay = candidate
            .state
            .is_some_and(|state| state.filesystem == Filesystem::Overlay);
        is_on_overlay && !self.is_older_than_process(candidate)
    }

    /// On overlayfs and btrfs, maps and `fstat` give one file different devices.
    fn differs_only_in_device(&self, candidate: &Candidate) -> bool {
        match (candidate.state, self.inode) {
            (Some(state), Some(mapped)) => state.is_inode(mapped, 0),
            _ => false,
        }
    }

    fn compare_content(&self, wanted: &Wanted, elf: &Elf) -> Content {
        let Some(load) = Load::of_code(elf, wanted.offset, wanted.span) else {
            return Content::Different;
        };
        match compare(self.memory, &load, wanted.span, Extent::FirstDifference) {
            Ok(agreement) if agreement.contradicted => Content::Different,
            Ok(agreement) if agreement.is_strong() => Content::Same,
            _ => Content::Unknown,
        }
    }
}

impl Check for Live<'_> {
    fn build_id(&self) -> Option<BuildId> {
        (self.build_id)()
    }

    /// The kernel's link is checked too, since a process can exec between our reading its maps and opening the link.
    fn is_mapped_inode(&self, candidate: &Candidate) -> bool {
        let (Some(state), Some(mapped)) = (candidate.state, self.inode) else {
            return false;
        };
        match candidate.origin {
            Provider::Handle => state.inode.number == mapped.number,
            _ => state.inode == mapped,
        }
    }

    fn enough(&self, _: &Wanted) -> Proof {
        Proof::BuildId
    }

    fn prove(&self, wanted: &Wanted, candidate: &Candidate, elf: &Elf) -> Result<Proof, Flaw> {
        let is_mapped_inode = self.is_mapped_inode(candidate);
        let by_inode = match candidate.origin {
            Provider::Handle => Proof::Handle,
            _ => Proof::Inode,
        };
        if is_mapped_inode && !self.may_be_copied_up(candidate) {
            return Ok(by_inode);
        }
        let build_id = self.build_id();
        if build_id.is_some_and(|id| !elf.has_build_id(id)) {
            return Err(mismatch(elf));
        }
        if build_id.is_some()
            && self.differs_only_in_device(candidate)
            && self.is_older_than_process(candidate)
        {
            return Ok(Proof::BuildId);
        }
        // Two builds can share an ID, so the memory is read too.
        match self.compare_content(wanted, elf) {
            Content::Different => Err(mismatch(elf)),
            _ if is_mapped_inode => Ok(by_inode),
            _ if build_id.is_some() => Ok(Proof::BuildId),
            Content::Same => Ok(Proof::Content),
            Content::Unknown if wanted.fit(elf) != Fit::Exact => Err(mismatch(elf)),
            Content::Unknown if wanted.is_vouched_for(elf, candidate.origin) => {
                Ok(Proof::Unverified)
            }
            Content::Unknown => Err(unproven()),
        }
    }
}
