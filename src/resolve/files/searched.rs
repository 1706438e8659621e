//! The facts about the files that can be found now, for [`rules::weigh_searched`].

use super::RecordedFile;
use super::rules::{self, History, Rejection, Searched};
use crate::base::id::{BuildId, FileState};
use crate::base::mapping::{DELETED, guest_path, path_of};
use crate::base::proof::Proof;
use crate::base::reason::{Miss, Reason};
use crate::perfdata::record::FileId;
use crate::resolve::candidate::{
    Candidate, Check, Family, Fit, Flaw, Provider, Wanted, choose, mismatch, unproven,
};
use crate::resolve::evidence::Search;
use crate::resolve::indexed::IndexedSnapshot;
use crate::symbols::elf::Elf;
use crate::symbols::mapped_binary::MappedBinary;
use std::rc::Rc;

impl RecordedFile<'_> {
    /// Looks for the file now.
    pub(super) fn search(&self) -> Result<MappedBinary, Miss> {
        let resolver = self.resolver;
        let wanted = self.wanted();
        let relative = self.nearest_live_relative();
        let search = Search {
            wanted: &wanted,
            build_id: self.build_id(),
            near: relative.as_ref().map(|snapshot| snapshot.process.id),
        };
        let (found, binary) = resolver
            .evidence
            .search(&search, &|candidates| choose(self, &wanted, candidates))
            .map_err(|miss| self.explained(miss))?;
        let name = if resolver.is_stub(self.space) {
            guest_path(&wanted.path)
        } else {
            wanted.path
        };
        let is_in_container = relative.is_some_and(|snapshot| snapshot.process.foreign);
        let is_deleted = self.record.name.ends_with(DELETED.as_bytes());
        Ok(MappedBinary {
            in_root: !is_in_container && !is_deleted,
            ..MappedBinary::new(binary, self.record.offset, name, found.place, found.proof)
        })
    }

    fn wanted(&self) -> Wanted {
        let inode = match self.record.file {
            FileId::Inode { inode, .. } if self.resolver.is_local() => Some(inode),
            _ => None,
        };
        let first = self.resolver.timeline().space(self.space).maps.first();
        let arch = self.resolver.session.facts.arch.as_deref();
        Wanted {
            span: self.record.span,
            offset: self.record.offset,
            path: path_of(&self.record.name),
            inode,
            is_first: first == Some(&self.id),
            family: arch.and_then(Family::of_arch),
        }
    }

    /// A living process in whose root the file may be. Whoever has the pid now is where perf would look.
    fn nearest_live_relative(&self) -> Option<Rc<IndexedSnapshot>> {
        for (snapshot, _) in self.resolver.ancestors(self.space) {
            if snapshot.is_live() {
                return Some(snapshot);
            }
        }
        let with_its_pid = self.resolver.snapshots_of(self.record.pid);
        with_its_pid.iter().find(|own| own.is_live()).cloned()
    }

    fn explained(&self, mut miss: Miss) -> Miss {
        if !self.resolver.is_local() {
            miss.reason = Reason::OtherMachine;
        }
        miss
    }

    fn history_of(&self, candidate: &Candidate) -> History {
        let Some(state) = candidate.state else {
            return History::Unknown;
        };
        if !self.resolver.is_local() {
            return History::Unknown;
        }
        if self.is_mapped_inode(candidate) {
            return match self.in_use.history(state.times, None) {
                History::Touched if self.may_have_reused_number(&state) => History::Written,
                History::Touched if self.looks_copied_over(candidate, &state) => History::Backdated,
                history => history,
            };
        }
        match candidate.origin {
            Provider::Directory | Provider::Named | Provider::Vouched => History::Unknown,
            // perf makes its copy when the recording ends. Where it makes a link, the times are the original's.
            Provider::Cache if self.may_be_born_later(&state) => History::Unknown,
            _ if self.was_written_since_mapped(&state) => History::Written,
            _ => self.in_use.history(state.times, None),
        }
    }

    /// A file that is modified before its birth has had that time set by hand. Packages install files so too, but
    /// what touches those is nearly always perf's link into its cache.
    fn looks_copied_over(&self, candidate: &Candidate, state: &FileState) -> bool {
        if state.born.is_none_or(|born| state.times.modified >= born) {
            return false;
        }
        let id = candidate.elf.as_ref().ok().and_then(|elf| elf.build_id);
        id.is_none_or(|id| !self.resolver.is_linked_in_cache(self.record, id, state))
    }

    /// A new file may get the inode number of a deleted one. Only its generation or its birth tells the two apart.
    fn may_have_reused_number(&self, state: &FileState) -> bool {
        let has_generation = self.record.file != self.record.file.without_generation();
        let generations_tell = has_generation && state.generation != 0;
        !generations_tell && self.may_be_born_later(state)
    }

    /// With no inode to go by, a file that came to the path while the mapping was in use is as suspect as a later one.
    fn was_written_since_mapped(&self, state: &FileState) -> bool {
        let when_made = self.resolver.in_use(self.id).at_first();
        let written = state.times.modified.max(state.born.unwrap_or(i64::MIN));
        when_made.ended_before(written, None)
    }

    fn may_be_born_later(&self, state: &FileState) -> bool {
        state
            .born
            .is_none_or(|born| !self.in_use.lasted_past(born, None))
    }
}

impl Check for RecordedFile<'_> {
    fn build_id(&self) -> Option<BuildId> {
        self.build_id.map(|recorded| recorded.id)
    }

    fn is_mapped_inode(&self, candidate: &Candidate) -> bool {
        match (self.record.file, candidate.state) {
            (FileId::Inode { inode, generation }, Some(state)) => {
                self.resolver.is_local() && state.is_inode(inode, generation)
            }
            _ => false,
        }
    }

    fn enough(&self, wanted: &Wanted) -> Proof {
        // With no inode on record, nothing can better a build ID.
        match wanted.inode {
            Some(_) => Proof::Inode,
            None => Proof::PerfBuildId,
        }
    }

    fn prove(&self, wanted: &Wanted, candidate: &Candidate, elf: &Elf) -> Result<Proof, Flaw> {
        let mut fit = wanted.fit(elf);
        if fit == Fit::No && !self.resolver.is_local() && self.build_id.is_some() {
            // Old kernels and other architectures lay a file's segments out in ways that we do not model.
            fit = Fit::Part;
        }
        let facts = Searched {
            origin: candidate.origin,
            is_mapped_inode: self.is_mapped_inode(candidate),
            build_id: self.compare_build_id(elf),
            history: self.history_of(candidate),
            fit,
            is_vouched_for: wanted.is_vouched_for(elf, candidate.origin),
        };
        rules::weigh_searched(&facts).map_err(|rejection| match rejection {
            Rejection::Contradicted => mismatch(elf),
            Rejection::NoEvidence => unproven(),
            Rejection::Written => (
                Reason::Unproven,
                "it is the mapped inode, but was written after the samples".into(),
            ),
        })
    }
}
