//! A machine with files and processes, which knows the truth.

use super::builds::{Build, BuildKind};
use crate::base::addr::{FileOffset, PAGE, ProcessAddr, Span};
use crate::base::id::{FileState, FileTimes, Filesystem, Inode, Pid, ProcessId};
use crate::base::mapping::{DELETED, Mapping};
use crate::base::proof::Proof;
use crate::base::scan::Scan;
use crate::base::text::Name;
use crate::resolve::snapshot::{Identity, Region, Snapshot};
use crate::symbols::mapped_binary::MappedBinary;
use crate::sys::clock::SECOND;
use std::collections::BTreeMap;

/// The wall clock at boot. The clock of our scans starts at 0.
pub(super) const BOOTED: i64 = 1_800_000_000 * SECOND;
/// How far perf's clock is ahead of ours.
pub(super) const PERF_OFFSET: i64 = SECOND / 7;

pub(super) const LIBC: &str = "/lib/libc.so";

/// The files of each root: two programs, libc, and two plugins.
pub(super) const PATHS: [(&str, BuildKind); 5] = [
    ("/bin/app", BuildKind::Program),
    ("/bin/tool", BuildKind::Program),
    (LIBC, BuildKind::Libc),
    ("/lib/a.so", BuildKind::Plugin),
    ("/lib/b.so", BuildKind::Plugin),
];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Debug)]
pub(super) enum Rootfs {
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
pub(super) struct SimMapping {
    pub addr: ProcessAddr,
    pub path: &'static str,
    pub file: FileNo,
    pub build: Build,
    pub made: i64,
    /// The scans that saw it.
    pub seen: Vec<(Pid, i64)>,
}

#[derive(Clone)]
pub(super) struct SimProcess {
    pub id: ProcessId,
    pub root: Rootfs,
    /// Where its vDSO is. Its other mappings follow.
    pub base: ProcessAddr,
    pub mappings: Vec<MappingNo>,
}

#[derive(Default)]
pub(super) struct World {
    pub now: i64,
    pub files: Vec<File>,
    pub paths: BTreeMap<(Rootfs, &'static str), FileNo>,
    pub mappings: Vec<SimMapping>,
    pub processes: BTreeMap<Pid, SimProcess>,
    /// The store, with each binary as its build.
    pub snapshots: BTreeMap<ProcessId, Snapshot<Build>>,
}

impl World {
    /// File times lag by up to a tick.
    fn file_time(&self) -> i64 {
        const TICK: i64 = SECOND / 250;
        (BOOTED + self.now) / TICK * TICK
    }

    fn is_mapped(&self, file: FileNo) -> bool {
        self.processes
            .values()
            .flat_map(|process| &process.mappings)
            .any(|&number| self.mappings[number].file == file)
    }

    pub fn file_at(&self, root: Rootfs, name: &Name) -> Option<FileNo> {
        for (&(its_root, path), &file) in &self.paths {
            if its_root == root && **name == *path.as_bytes() {
                return Some(file);
            }
        }
        None
    }

    /// Whether a path, a mapping or perf's cache still keeps the file's inode in use.
    fn is_held(&self, file: FileNo) -> bool {
        self.files[file].is_cached
            || self.is_mapped(file)
            || self.paths.values().any(|&at| at == file)
    }

    /// The free inode with the lowest number, which is the one that ext4 would choose.
    fn free_inode(&self, root: Rootfs) -> Inode {
        let mut inode = Inode {
            major: 8,
            minor: root as u32,
            number: 1,
        };
        while (0..self.files.len())
            .any(|file| self.files[file].state.inode == inode && self.is_held(file))
        {
            inode.number += 1;
        }
        inode
    }

    /// Makes a file that has no path yet.
    pub fn create(&mut self, root: Rootfs, build: Build, modified: Option<i64>) -> FileNo {
        let inode = self.free_inode(root);
        let now = self.file_time();
        let generation = self.files.len() as u64 + 1;
        let times = FileTimes {
            modified: modified.unwrap_or(now),
            changed: now,
        };
        let state = FileState {
            inode,
            generation,
            times,
            born: Some(now),
            owner: 0,
            mount: root as u64,
            filesystem: Filesystem::Other,
        };
        self.files.push(File {
            state,
            build,
            is_cached: false,
        });
        self.files.len() - 1
    }

    /// Updates a file's change time, as a new or removed link does, or a new mode.
    pub fn touch(&mut self, file: FileNo) {
        self.files[file].state.times.changed = self.file_time();
    }

    pub fn unlink(&mut self, root: Rootfs, path: &'static str) {
        if let Some(old) = self.paths.remove(&(root, path)) {
            self.touch(old);
        }
    }

    /// `modified` is the time that `cp -p` or a package would give it.
    pub fn replace(
        &mut self,
        root: Rootfs,
        path: &'static str,
        build: Build,
        modified: Option<i64>,
    ) {
        self.unlink(root, path);
        let file = self.create(root, build, modified);
        self.paths.insert((root, path), file);
    }

    /// Writes over a file, unless it is mapped: that is refused for a program, and kills a library's user.
    pub fn rewrite(
        &mut self,
        root: Rootfs,
        path: &'static str,
        build: Build,
        modified: Option<i64>,
    ) {
        let Some(&file) = self.paths.get(&(root, path)) else {
            return;
        };
        if self.is_mapped(file) {
            return;
        }
        self.touch(file);
        self.files[file].build = build;
        self.files[file].state.times.modified = modified.unwrap_or(self.file_time());
    }

    /// The lowest place above a process's vDSO at which it has no mapping.
    fn free_addr(&self, process: &SimProcess) -> ProcessAddr {
        let mut addr = process.base;
        loop {
            addr.0 += 2 * PAGE;
            if process
                .mappings
                .iter()
                .all(|&number| self.mappings[number].addr != addr)
            {
                return addr;
            }
        }
    }

    /// Maps a file at the lowest free place, so that one library takes another's.
    pub fn map(&mut self, pid: Pid, path: &'static str) -> Option<MappingNo> {
        let process = &self.processes[&pid];
        let file = *self.paths.get(&(process.root, path))?;
        let build = self.files[file].build;

        let addr = if build.elf().has_fixed_address {
            ProcessAddr(build.elf().segments[0].addr.0)
        } else {
            self.free_addr(process)
        };
        self.mappings.push(SimMapping {
            addr,
            path,
            file,
            build,
            made: self.now,
            seen: Vec::new(),
        });
        self.processes
            .get_mut(&pid)?
            .mappings
            .push(self.mappings.len() - 1);
        Some(self.mappings.len() - 1)
    }

    /// A mapping as a line of maps.
    pub fn line(&self, root: Rootfs, number: MappingNo) -> Mapping {
        let SimMapping {
            addr, path, file, ..
        } = self.mappings[number];
        let is_at_path = self.paths.get(&(root, path)) == Some(&file);
        let suffix = if is_at_path { "" } else { DELETED };
        let name = Name::new(format!("{path}{suffix}"));
        let span = Span::sized(addr, PAGE);
        let inode = self.files[file].state.inode;
        Mapping {
            span,
            offset: FileOffset(0),
            inode,
            name,
            executable: true,
            writable: false,
        }
    }

    /// What a scan finds out about one mapping.
    fn region(&self, root: Rootfs, number: MappingNo) -> Region<Build> {
        let mapping = self.line(root, number);
        let SimMapping {
            path, file, build, ..
        } = self.mappings[number];
        let state = self.files[file].state;
        let binary = MappedBinary {
            in_root: !mapping.name.ends_with(DELETED.as_bytes()),
            generation: state.generation,
            times: Some(state.times),
            ..MappedBinary::new(
                build,
                FileOffset(0),
                Name::new(path),
                "map_files",
                Proof::Handle,
            )
        };
        Region {
            mapping,
            outcome: Ok(binary),
        }
    }

    /// What a scan of a process shows now.
    pub fn scan(&self, process: &SimProcess) -> (Identity, Scan, Vec<Region<Build>>) {
        let regions = process
            .mappings
            .iter()
            .map(|&number| self.region(process.root, number))
            .collect();
        let identity = Identity {
            id: process.id,
            foreign: process.root == Rootfs::Container,
            ..Identity::default()
        };
        let scan = Scan {
            time: self.now,
            vdso_base: Some(process.base),
            wall: Some(BOOTED + self.now),
            ..Scan::default()
        };
        (identity, scan, regions)
    }

    /// Notes in each of the process's mappings that a scan has seen it now.
    pub fn note_scan(&mut self, pid: Pid) {
        for &number in &self.processes[&pid].mappings {
            self.mappings[number].seen.push((pid, self.now));
        }
    }

    /// Scans a process and saves the result, as the tracker does when it hears of a mapping.
    pub fn snapshot(&mut self, pid: Pid) {
        let (identity, scan, regions) = self.scan(&self.processes[&pid]);
        let snapshot = self
            .snapshots
            .entry(identity.id)
            .or_insert_with(|| Snapshot::new(identity));
        snapshot.add(
            Scan {
                perf_offset: Some(PERF_OFFSET),
                ..scan
            },
            regions,
            true,
        );
        self.note_scan(pid);
    }
}
