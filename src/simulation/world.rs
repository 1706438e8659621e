//! A machine with files and processes, which knows the truth.

use super::builds::{Build, Kind};
use crate::addr::{FileOffset, PAGE, ProcessAddr, Span};
use crate::history::{History, Identity, Look, Region};
use crate::id::{FileState, FileTimes, Filesystem, Inode, Pid, ProcessId};
use crate::mapping::{DELETED, Mapping};
use crate::placement::Placement;
use crate::proof::Proof;
use crate::sys::clock::SECOND;
use crate::text::Name;
use std::collections::BTreeMap;

/// The wall clock at boot. The clock of our looks starts at 0.
pub(super) const BOOTED: i64 = 1_800_000_000 * SECOND;
/// How far perf's clock is ahead of ours.
pub(super) const PERF_OFFSET: i64 = SECOND / 7;

pub(super) const PATHS: [(&str, Kind); 5] = [
    ("/bin/app", Kind::Program),
    ("/bin/tool", Kind::Program),
    ("/lib/libc.so", Kind::Libc),
    ("/lib/a.so", Kind::Plugin),
    ("/lib/b.so", Kind::Plugin),
];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Debug)]
pub(super) enum Root {
    Host,
    Container,
}

/// Indexes into [`World::files`] and [`World::mappings`].
pub(super) type FileNo = usize;
pub(super) type MappingNo = usize;

#[derive(Clone)]
pub(super) struct File {
    pub state: FileState,
    pub build: Build,
    pub is_cached: bool,
}

/// One call of mmap, which children inherit.
#[derive(Clone)]
pub(super) struct Mapped {
    pub addr: ProcessAddr,
    pub path: &'static str,
    pub file: FileNo,
    pub build: Build,
    /// The looks that saw it.
    pub seen: Vec<(Pid, i64)>,
}

#[derive(Clone)]
pub(super) struct Process {
    pub id: ProcessId,
    pub root: Root,
    /// Where its vDSO is. Its other mappings follow.
    pub base: ProcessAddr,
    pub mappings: Vec<MappingNo>,
}

#[derive(Default)]
pub(super) struct World {
    pub now: i64,
    pub files: Vec<File>,
    pub paths: BTreeMap<(Root, &'static str), FileNo>,
    pub mappings: Vec<Mapped>,
    pub processes: BTreeMap<Pid, Process>,
    /// The store, with each binary as its build.
    pub snapshots: BTreeMap<ProcessId, History<Build>>,
}

impl World {
    /// File times lag by up to a tick.
    fn file_time(&self) -> i64 {
        (BOOTED + self.now) / (SECOND / 250) * (SECOND / 250)
    }

    fn is_mapped(&self, file: FileNo) -> bool {
        self.processes.values().flat_map(|process| &process.mappings).any(|&number| self.mappings[number].file == file)
    }

    /// A file with the lowest free inode number, as on ext4.
    pub fn create(&mut self, root: Root, build: Build, modified: Option<i64>) -> FileNo {
        let is_held = |file: FileNo| {
            self.files[file].is_cached || self.is_mapped(file) || self.paths.values().any(|&at| at == file)
        };
        let inode = |number| Inode { major: 8, minor: root as u32, number };
        let is_free =
            |inode: &Inode| !(0..self.files.len()).any(|file| self.files[file].state.inode == *inode && is_held(file));
        let (inode, now) = ((1..).map(inode).find(is_free).unwrap(), self.file_time());
        let (generation, times) =
            (self.files.len() as u64 + 1, FileTimes { modified: modified.unwrap_or(now), changed: now });
        let state = FileState {
            inode,
            generation,
            times,
            born: Some(now),
            owner: 0,
            mount: root as u64,
            filesystem: Filesystem::Other,
        };
        self.files.push(File { state, build, is_cached: false });
        self.files.len() - 1
    }

    /// Makes or removes a link, or changes the mode.
    pub fn touch(&mut self, file: FileNo) {
        self.files[file].state.times.changed = self.file_time();
    }

    pub fn unlink(&mut self, root: Root, path: &'static str) {
        self.paths.remove(&(root, path)).into_iter().for_each(|old| self.touch(old));
    }

    /// `modified` is the time that `cp -p` or a package would give it.
    pub fn replace(&mut self, root: Root, path: &'static str, build: Build, modified: Option<i64>) {
        self.unlink(root, path);
        let file = self.create(root, build, modified);
        self.paths.insert((root, path), file);
    }

    /// Writes over a file, unless it is mapped: that is refused for a program, and kills a library's user.
    pub fn rewrite(&mut self, root: Root, path: &'static str, build: Build, modified: Option<i64>) {
        if let Some(&file) = self.paths.get(&(root, path)).filter(|&&file| !self.is_mapped(file)) {
            self.touch(file);
            (self.files[file].build, self.files[file].state.times.modified) =
                (build, modified.unwrap_or(self.file_time()));
        }
    }

    /// Maps a file at the lowest free place, so that one library takes another's.
    pub fn map(&mut self, pid: Pid, path: &'static str) -> Option<MappingNo> {
        let process = &self.processes[&pid];
        let file = *self.paths.get(&(process.root, path))?;
        let build = self.files[file].build;
        let is_free = |addr: &ProcessAddr| process.mappings.iter().all(|&number| self.mappings[number].addr != *addr);
        let addr = (1..).map(|slot| ProcessAddr(process.base.0 + slot * 2 * PAGE)).find(is_free)?;
        let addr = if build.elf().fixed { ProcessAddr(build.elf().segments[0].addr.0) } else { addr };
        self.mappings.push(Mapped { addr, path, file, build, seen: Vec::new() });
        self.processes.get_mut(&pid)?.mappings.push(self.mappings.len() - 1);
        Some(self.mappings.len() - 1)
    }

    /// A mapping as a line of maps.
    pub fn line(&self, root: Root, number: MappingNo) -> Mapping {
        let Mapped { addr, path, file, .. } = self.mappings[number];
        let name =
            Name::new(format!("{path}{}", if self.paths.get(&(root, path)) == Some(&file) { "" } else { DELETED }));
        let (span, inode) = (Span::sized(addr, PAGE), self.files[file].state.inode);
        Mapping { span, offset: FileOffset(0), inode, name, executable: true, writable: false }
    }

    /// What a look at a process shows now.
    pub fn look(&self, process: &Process) -> (Identity, Look, Vec<Region<Build>>) {
        let region = |&number: &MappingNo| {
            let (mapping, Mapped { path, file, build, .. }) = (self.line(process.root, number), &self.mappings[number]);
            let (state, in_root) = (self.files[*file].state, !mapping.name.ends_with(DELETED.as_bytes()));
            let placed = Placement::new(*build, FileOffset(0), Name::new(path), "map_files", Proof::Handle);
            Region {
                mapping,
                outcome: Ok(Placement { in_root, generation: state.generation, times: Some(state.times), ..placed }),
            }
        };
        let identity = Identity { id: process.id, foreign: process.root == Root::Container, ..Identity::default() };
        let look =
            Look { time: self.now, anchor: Some(process.base), wall: Some(BOOTED + self.now), ..Look::default() };
        (identity, look, process.mappings.iter().map(region).collect())
    }

    pub fn note_look(&mut self, pid: Pid) {
        for &number in &self.processes[&pid].mappings {
            self.mappings[number].seen.push((pid, self.now));
        }
    }

    /// Looks at a process and saves the result, as the tracker does when it hears of a mapping.
    pub fn snapshot(&mut self, pid: Pid) {
        let (identity, look, regions) = self.look(&self.processes[&pid]);
        let history = self.snapshots.entry(identity.id).or_insert_with(|| History::new(identity));
        history.add(Look { perf_offset: Some(PERF_OFFSET), ..look }, regions, true);
        self.note_look(pid);
    }
}
