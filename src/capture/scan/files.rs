//! Finds the binary behind a live mapping of a file or of the vDSO.

use crate::base::addr::{FileOffset, ProcessAddr, Span};
use crate::base::id::{BuildId, Inode};
use crate::base::log;
use crate::base::mapping::{Backing, DELETED, Mapping, VDSO, guest_path};
use crate::base::proof::Proof;
use crate::base::reason::{Miss, Reason};
use crate::base::text::Name;
use crate::capture::env::Env;
use crate::capture::locate::{Query, Surroundings};
use crate::proc::Process;
use crate::resolve::candidate::{Found, Provider, Wanted};
use crate::resolve::live::Live;
use crate::symbols::elf::Elf;
use crate::symbols::elf::compare::header_at;
use crate::symbols::mapped_binary::MappedBinary;
use crate::sys::blob::Blob;
use rustc_hash::FxHashMap;
use std::cell::LazyCell;
use std::io;

const LARGEST_VDSO: u64 = 64 << 10;
/// How many mappings below a file's code are checked for that file's first page.
const HEADER_REACH: usize = 64;

/// Finds the files of one scan.
pub(super) struct FileFinder<'a> {
    pub env: &'a Env,
    pub process: &'a Process,
    pub around: &'a Surroundings,
    /// All the process's mappings, in address order.
    pub mappings: &'a [Mapping],
    /// The files that the kernel has vouched for. Any other mapping of one needs no search.
    proven: FxHashMap<(Inode, Name), MappedBinary>,
}

impl<'a> FileFinder<'a> {
    pub fn new(
        env: &'a Env,
        process: &'a Process,
        around: &'a Surroundings,
        mappings: &'a [Mapping],
    ) -> Self {
        Self {
            env,
            process,
            around,
            mappings,
            proven: FxHashMap::default(),
        }
    }

    pub fn file(&mut self, mapping: &Mapping) -> Result<MappedBinary, Miss> {
        let key = (mapping.inode, mapping.name.clone());
        if let Some(known) = self.proven.get(&key)
            && let Some(elf) = known.elf()
            && elf
                .loads()
                .any(|segment| segment.in_file().overlaps(mapping.in_file()))
        {
            return Ok(known.at(mapping.offset));
        }
        let mapped = self.find(mapping)?;
        if matches!(mapped.proof, Proof::Handle | Proof::Inode | Proof::BuildId) {
            self.proven.insert(key, mapped.clone());
        }
        Ok(mapped)
    }

    fn find(&self, mapping: &Mapping) -> Result<MappedBinary, Miss> {
        let first_file = self.mappings.iter().find(|other| other.inode.number != 0);
        let wanted = Wanted {
            span: mapping.span,
            offset: mapping.offset,
            path: mapping.name.without_suffix(DELETED),
            inode: Some(mapping.inode),
            is_first: first_file.is_some_and(|first| first.inode == mapping.inode),
            family: None,
        };
        let found = self.search(mapping, &wanted)?;
        let path = wanted.path;
        // A process that exits during the scan leaves only the host to look in, which is not worth a warning.
        if found.origin != Provider::Host || self.process.mappings().is_ok() {
            warn_of_doubtful_source(&found, &path);
        }
        let is_deleted = mapping.name.ends_with(DELETED.as_bytes());
        let in_root = !is_deleted && self.is_in_root(&path, &found.elf);
        let binary = self.env.locator.binary(found.elf, &path, self.around);
        let name = match self.around.sandbox {
            Some(_) => guest_path(&path),
            None => path,
        };
        Ok(MappedBinary {
            in_root,
            generation: found.state.map_or(0, |state| state.generation),
            times: found.state.map(|state| state.times),
            ..MappedBinary::new(binary, mapping.offset, name, found.place, found.proof)
        })
    }

    /// Has the resolver check the file of each place against the live mapping.
    fn search(&self, mapping: &Mapping, wanted: &Wanted) -> Result<Found, Miss> {
        let locator = &self.env.locator;
        if self.is_stalled(mapping) && locator.hints.is_empty() {
            return Err(Reason::TimedOut.into());
        }
        let build_id = LazyCell::new(|| self.build_id(mapping));
        let live = Live {
            inode: wanted.inode,
            build_id: &|| *build_id,
            memory: &|span| self.read_memory(mapping, span),
            started: self.process.started(),
        };
        let query = Query {
            wanted,
            build_id: live.build_id,
            around: self.around,
            caches: None,
        };
        locator.find(query, &|candidates| live.choose(wanted, candidates))
    }

    /// Whether the mapped file's device does not answer. The pages come from the file, so they would not either.
    fn is_stalled(&self, mapping: &Mapping) -> bool {
        self.env.locator.is_stalled(Some(mapping.inode))
    }

    fn read_memory(&self, mapping: &Mapping, span: Span<ProcessAddr>) -> io::Result<Vec<u8>> {
        if self.is_stalled(mapping) {
            return Err(io::ErrorKind::TimedOut.into());
        }
        self.process.memory(span)
    }

    /// The mapped file's build ID, from the kernel, or else from the file's first page if that is mapped.
    fn build_id(&self, mapping: &Mapping) -> Option<BuildId> {
        if self.is_stalled(mapping) {
            return None;
        }
        if let Some(id) = self.process.mapped_build_id(mapping.span.start) {
            return Some(id);
        }
        let end = self
            .mappings
            .partition_point(|other| other.span.start <= mapping.span.start);
        let mut below = self.mappings[..end].iter().rev().take(HEADER_REACH);
        let first_page = below.find(|other| other.inode == mapping.inode && other.offset.0 == 0)?;
        header_at(&|span| self.process.memory(span), first_page.span.start)?.build_id
    }

    /// Whether perf would find `elf` by itself. It enters a live process's mount namespace, and opens the path there.
    fn is_in_root(&self, path: &Name, elf: &Elf) -> bool {
        if !self.around.is_foreign() {
            return true;
        }
        let inode = inode_of(&elf.blob);
        if self.around.sandbox.is_some() || self.env.locator.is_stalled(inode) {
            return false;
        }
        let Some(Ok(root)) = self.around.root() else {
            return false;
        };
        let at_path = root.open(self.around.own_path(path).as_path());
        at_path.is_ok_and(|file| inode_of(&file) == inode)
    }

    /// A vDSO is a whole ELF file in memory, the kernel's or gVisor's.
    pub fn vdso(&self, mapping: &Mapping) -> Result<MappedBinary, Miss> {
        if mapping.span.len() > LARGEST_VDSO {
            return Err(Reason::NotElf.into());
        }
        let bytes = self
            .process
            .memory(mapping.span)
            .map_err(|_| Reason::Denied)?;
        let elf = Elf::parse(Blob::from_bytes(bytes)).map_err(|_| Reason::NotElf)?;
        if !elf.soname().is_some_and(|name| name.starts_with(b"linux-")) {
            return Err(Reason::NotElf.into());
        }
        let name = Name::new(VDSO);
        let binary = self.env.locator.binary_on_host(elf, &name);
        Ok(MappedBinary {
            in_root: mapping.backing() == Backing::Vdso,
            ..MappedBinary::new(binary, FileOffset(0), name, "memory", Proof::Content)
        })
    }
}

fn inode_of(file: &Blob) -> Option<Inode> {
    Some(file.stamp()?.inode)
}

/// Warns if the file that was found for `path` is unverified, or is the host's.
pub(crate) fn warn_of_doubtful_source(found: &Found, path: &Name) {
    if found.proof == Proof::Unverified {
        log::warn(format!(
            "{path}: using {} unverified; its segments fit, but nothing shows that it is the mapped file",
            found.place
        ));
    } else if found.origin == Provider::Host {
        log::warn(format!(
            "{path}: using the host's file at that path, verified by {}",
            found.proof.name()
        ));
    }
}
