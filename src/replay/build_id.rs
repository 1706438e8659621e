//! What a recorded build ID is worth.
//!
//! The kernel reads one from the mapped file. perf reads one from the path: at the start for the
//! records that it makes up, and at the end for its header. It may meet another file there.

use super::Replay;
use super::candidate::Candidate;
use crate::id::{BuildId, FileState};
use crate::mapping::{Backing, DELETED, UNVERIFIED};
use crate::perfdata::record::{FileId, Mmap};
use crate::proof::Proof;
use crate::recording::timeline::{ImageId, MapId};
use std::rc::Rc;

impl Replay<'_> {
    /// The build ID that the recording has for a mapping, true or not.
    pub fn stated_build_id(&self, record: &Mmap) -> Option<BuildId> {
        match record.file {
            FileId::Build(id) => Some(id),
            _ => *self.session.facts.build_ids.get(&record.name.without_suffix(UNVERIFIED))?,
        }
    }

    /// The mapped file's build ID, unless there is a reason to doubt it.
    pub fn build_id(&self, id: MapId) -> Option<(BuildId, Proof)> {
        let mapped = self.timeline().map(id);
        let stated = self.stated_build_id(&mapped.record)?;
        if mapped.time != 0 && matches!(mapped.record.file, FileId::Build(_)) {
            return Some((stated, Proof::BuildId));
        }
        (!self.may_be_misread(id, stated)).then_some((stated, Proof::PerfBuildId))
    }

    /// The host's file at a record's path, if it has `id` and was there for perf to read.
    fn read_from_host(&self, record: &Mmap, id: BuildId) -> Option<FileState> {
        let host = self.evidence.on_host(&record.name.without_suffix(UNVERIFIED)).filter(|_| self.is_local())?;
        let state = host.state.filter(|_| host.elf.as_ref().is_ok_and(|elf| elf.has_build_id(id)))?;
        state.born.is_none_or(|born| born <= self.session.written).then_some(state)
    }

    fn may_be_misread(&self, id: MapId, stated: BuildId) -> bool {
        let (mapped, record) = (self.timeline().map(id), &self.timeline().map(id).record);
        let host = self.read_from_host(record, stated);
        let in_use = self.in_use(id);
        let is_shared = || self.files_at.get(&record.name).is_some_and(|files| files.len() > 1);
        match (record.file, host) {
            (FileId::Inode { inode, generation }, Some(host)) if host.is_inode(inode, generation) => {
                // perf's link into its cache is a change too, and hides any before it.
                let is_linked = || self.cached_state(stated).is_some_and(|cached| cached.inode == host.inode);
                let last_write = if is_linked() { host.times.modified } else { host.times.changed };
                let before_perf_read = |stamp| !in_use.is_after(stamp, None) && stamp <= self.session.written;
                before_perf_read(last_write) || before_perf_read(host.times.modified)
            }
            (FileId::Inode { .. }, Some(host)) => {
                is_shared() || !in_use.is_after(host.born.unwrap_or(0), None) || !self.perf_saw_inside(mapped.image)
            }
            (FileId::Inode { .. }, None) => is_shared(),
            (FileId::Build(_), Some(host)) => {
                self.is_foreign(mapped.image, stated, &host) && !self.perf_saw_inside(mapped.image)
            }
            (FileId::Build(_), None) | (FileId::Unknown, _) => false,
        }
    }

    fn cached_state(&self, id: BuildId) -> Option<FileState> {
        self.evidence.in_cache(id).binary.as_ref()?.state
    }

    /// The files that `image` started with, as perf found them, and what the host has at each path.
    fn siblings(&self, image: ImageId) -> impl Iterator<Item = (MapId, &Mmap, Option<Rc<Candidate>>)> {
        let maps = self.timeline().lineage(image).flat_map(|image| &self.timeline().image(image).maps).take(256);
        let records = maps.map(|&id| (id, &self.timeline().map(id).record));
        let files = records
            .filter(|(_, record)| record.backing() == Backing::File && !record.name.ends_with(DELETED.as_bytes()));
        files.map(|(id, record)| (id, record, self.evidence.on_host(&record.name.without_suffix(UNVERIFIED))))
    }

    /// Whether perf could enter the process's mount namespace: it read an ID that the host cannot have given it.
    fn perf_saw_inside(&self, image: ImageId) -> bool {
        self.siblings(image).any(|(id, record, host)| {
            let by_perf = self.timeline().map(id).time == 0 || !matches!(record.file, FileId::Build(_));
            let stated = self.stated_build_id(record).filter(|stated| by_perf && !stated.is_derived());
            stated.is_some_and(|stated| {
                host.is_none_or(|host| {
                    host.state.is_some_and(|state| self.in_use(id).is_after(state.times.changed, None))
                        && !host.elf.as_ref().is_ok_and(|elf| elf.has_build_id(stated))
                })
            })
        })
    }

    /// Whether anything shows that the process had other files than the host. `host` has the ID `stated`.
    fn is_foreign(&self, image: ImageId, stated: BuildId, host: &FileState) -> bool {
        if let Some(witness) = self.own_witnesses(image).first() {
            return witness.process.foreign;
        }
        // perf links a file into its cache where it can, but copies it for another mount namespace.
        let was_copied = self.cached_state(stated).is_some_and(|cached| {
            let could_link = cached.mount == host.mount && (cached.owner == 0 || cached.owner == host.owner);
            could_link && cached.inode != host.inode && cached.born > host.born
        });
        was_copied
            || self.siblings(image).any(|(_, record, at_path)| {
                let device = |inode: crate::id::Inode| (inode.major, inode.minor);
                matches!(record.file, FileId::Inode { inode, .. } if at_path.is_none() && device(inode) != device(host.inode))
            })
    }
}
