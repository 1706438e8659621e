//! Who read a recorded build ID, and whether there is a sign that it is another file's.
//!
//! The kernel reads one from the mapped file. perf reads one from the path: at the start for the records that it
//! synthesizes, and at the end for its header. It meets another file there if that file has been replaced, or if it
//! cannot enter a container and reads the host's.

use super::RecordedFile;
use super::rules::{self, Reader};
use crate::base::id::{BuildId, FileState, Inode};
use crate::base::mapping::{Backing, DELETED, UNVERIFIED};
use crate::base::proof::Proof;
use crate::perfdata::record::{FileId, Mmap};
use crate::perfdata::recording::timeline::{AddressSpaceId, MapId};
use crate::resolve::Resolver;
use crate::resolve::candidate::Candidate;
use crate::symbols::elf::Elf;
use crate::symbols::mapped_binary::MappedBinary;
use std::rc::Rc;

/// How many of a process's mappings are asked about perf's view of it. The answer is nearly always in the first few.
const MOST_SIBLINGS: usize = 256;

#[derive(Clone, Copy)]
pub(super) struct RecordedId {
    pub id: BuildId,
    pub reader: Reader,
}

impl RecordedFile<'_> {
    pub(super) fn compare_build_id(&self, elf: &Elf) -> rules::BuildIdMatch {
        match self.build_id {
            Some(recorded) if elf.has_build_id(recorded.id) => {
                rules::BuildIdMatch::Same(recorded.reader)
            }
            Some(recorded) => rules::BuildIdMatch::Different(recorded.reader),
            None => rules::BuildIdMatch::NotRecorded,
        }
    }

    /// Whether a binary is proven only by a build ID that another build has been seen with. That happens when a
    /// rebuild only renames functions, and where a build system gives all its output one ID.
    pub(super) fn rests_on_a_shared_build_id(&self, binary: &MappedBinary) -> bool {
        let (Some(recorded), Some(elf)) = (self.build_id, binary.elf()) else {
            return false;
        };
        if !matches!(binary.proof, Proof::BuildId | Proof::PerfBuildId) {
            return false;
        }
        let resolver = self.resolver;
        for path in resolver.paths_with.get(&recorded.id).into_iter().flatten() {
            if let Some(host) = resolver.evidence.on_host(path)
                && host
                    .elf
                    .as_ref()
                    .is_ok_and(|other| is_another_build(elf, other))
            {
                return true;
            }
        }
        for snapshot in resolver.own_snapshots(self.space) {
            let outcomes = snapshot.regions.iter().map(|seen| &seen.region.outcome);
            let mut others = outcomes.flatten().filter_map(MappedBinary::elf);
            if others.any(|other| is_another_build(elf, other)) {
                return true;
            }
        }
        false
    }
}

/// Whether two files have one build ID, and may have other names for their code. A stripped copy is no other build.
fn is_another_build(one: &Elf, other: &Elf) -> bool {
    one.build_id == other.build_id
        && one.has_symtab()
        && other.has_symtab()
        && !one.blob.is_copy_of(&other.blob)
}

fn is_same_device(one: Inode, other: Inode) -> bool {
    one.major == other.major && one.minor == other.minor
}

impl Resolver<'_> {
    /// The build ID that the recording has for a mapping, true or not.
    pub fn stated_build_id(&self, record: &Mmap) -> Option<BuildId> {
        if let FileId::Build(id) = record.file {
            return Some(id);
        }
        let path = record.name.without_suffix(UNVERIFIED);
        *self.session.facts.build_ids.get(&path)?
    }

    /// Whether the recording has a build ID for a mapping that may be another file's.
    pub fn has_doubtful_build_id(&self, id: MapId) -> bool {
        let record = &self.timeline().map(id).record;
        self.stated_build_id(record).is_some() && self.recorded_build_id(id).is_none()
    }

    /// The mapped file's build ID, unless there is a reason to doubt it.
    pub(super) fn recorded_build_id(&self, id: MapId) -> Option<RecordedId> {
        let stated = self.stated_build_id(&self.timeline().map(id).record)?;
        let reader = self.reader_of(id);
        if reader != Reader::Kernel && self.may_be_misread(id, stated) {
            return None;
        }
        Some(RecordedId { id: stated, reader })
    }

    fn reader_of(&self, id: MapId) -> Reader {
        let mapped = self.timeline().map(id);
        match mapped.record.file {
            FileId::Build(_) if mapped.time == 0 => Reader::PerfAtStart,
            FileId::Build(_) => Reader::Kernel,
            FileId::Inode { .. } | FileId::Unknown => Reader::PerfAtEnd,
        }
    }

    fn may_be_misread(&self, id: MapId, stated: BuildId) -> bool {
        let mapped = self.timeline().map(id);
        let record = &mapped.record;
        match (record.file, self.host_file_with(stated, record)) {
            (FileId::Inode { inode, generation }, Some(host))
                if host.is_inode(inode, generation) =>
            {
                self.was_written_before_perf_read(id, stated, &host)
            }
            (FileId::Inode { .. }, Some(host)) => {
                let came_later = !self.in_use(id).lasted_past(host.born.unwrap_or(0), None);
                self.shares_its_path(record) || came_later || !self.perf_saw_inside(mapped.space)
            }
            (FileId::Inode { .. }, None) => self.shares_its_path(record),
            (FileId::Build(_), Some(host)) => {
                self.had_other_files(mapped.space, stated, &host)
                    && !self.perf_saw_inside(mapped.space)
            }
            (FileId::Build(_), None) | (FileId::Unknown, _) => false,
        }
    }

    /// The header has one build ID for each path, however many files the recording has had there.
    pub fn shares_its_path(&self, record: &Mmap) -> bool {
        let files = self.files_at.get(&record.name);
        files.is_some_and(|files| files.len() > 1)
    }

    fn on_host(&self, record: &Mmap) -> Option<Rc<Candidate>> {
        self.evidence
            .on_host(&record.name.without_suffix(UNVERIFIED))
    }

    /// The host's file at a record's path, if it has `id` and was there for perf to read.
    fn host_file_with(&self, id: BuildId, record: &Mmap) -> Option<FileState> {
        if !self.is_local() {
            return None;
        }
        let host = self.on_host(record)?;
        let state = host.state?;
        let was_there = state.born.is_none_or(|born| born <= self.session.written);
        (was_there && host.has_build_id(id)).then_some(state)
    }

    fn cached_state(&self, id: BuildId) -> Option<FileState> {
        self.evidence.in_cache(id).binary.as_ref()?.state
    }

    /// Whether perf's cache has a hard link to a record's file. Making that has moved the file's change time.
    pub(super) fn is_linked_in_cache(&self, record: &Mmap, id: BuildId, file: &FileState) -> bool {
        self.cached_state(id)
            .is_some_and(|cached| cached.inode == file.inode)
            || self.evidence.cached_for_path(id, &record.name) == Some(file.inode)
    }

    /// Whether the mapped inode may have got other content between the last sample and the end of the recording.
    fn was_written_before_perf_read(&self, id: MapId, stated: BuildId, file: &FileState) -> bool {
        let in_use = self.in_use(id);
        let is_between =
            |stamp: i64| !in_use.lasted_past(stamp, None) && stamp <= self.session.written;
        if is_between(file.times.modified) {
            return true;
        }
        let record = &self.timeline().map(id).record;
        is_between(file.times.changed) && !self.is_linked_in_cache(record, stated, file)
    }

    /// The mappings of files in `space` whose paths perf could have opened.
    fn siblings(&self, space: AddressSpaceId) -> impl Iterator<Item = MapId> {
        let timeline = self.timeline();
        let maps = timeline
            .lineage(space)
            .flat_map(|space| timeline.space(space).maps.iter().copied());
        maps.take(MOST_SIBLINGS).filter(|&id| {
            let record = &timeline.map(id).record;
            record.backing() == Backing::File && !record.name.ends_with(DELETED.as_bytes())
        })
    }

    /// Whether perf could enter the process's mount namespace.
    fn perf_saw_inside(&self, space: AddressSpaceId) -> bool {
        self.siblings(space)
            .any(|id| self.has_id_that_the_host_lacks(id))
    }

    /// Whether perf read a build ID for a mapping that the host's file cannot have given it.
    fn has_id_that_the_host_lacks(&self, id: MapId) -> bool {
        let record = &self.timeline().map(id).record;
        let Some(stated) = self.stated_build_id(record) else {
            return false;
        };
        if self.reader_of(id) == Reader::Kernel || stated.is_derived() {
            return false;
        }
        let Some(host) = self.on_host(record) else {
            return true;
        };
        let is_as_it_was = host
            .state
            .is_some_and(|state| self.in_use(id).lasted_past(state.times.changed, None));
        is_as_it_was && !host.has_build_id(stated)
    }

    /// Whether anything shows that the process had other files than the host. `host` has the build ID `stated`.
    fn had_other_files(&self, space: AddressSpaceId, stated: BuildId, host: &FileState) -> bool {
        if let Some(snapshot) = self.own_snapshots(space).first() {
            return snapshot.process.foreign;
        }
        if let Some(cached) = self.cached_state(stated)
            && was_copied_needlessly(&cached, host)
        {
            return true;
        }
        self.siblings(space).any(|id| {
            let record = &self.timeline().map(id).record;
            let FileId::Inode { inode, .. } = record.file else {
                return false;
            };
            !is_same_device(inode, host.inode) && self.on_host(record).is_none()
        })
    }
}

/// perf links a file into its cache where it can, but it always copies for a process in another mount namespace.
fn was_copied_needlessly(cached: &FileState, host: &FileState) -> bool {
    let could_link =
        cached.mount == host.mount && (cached.owner == 0 || cached.owner == host.owner);
    could_link && cached.inode != host.inode && cached.born > host.born
}
