//! Puts binaries into perf's cache, with all that it needs to name, annotate and unwind them.

use super::jit_file::{self, JitFile};
use super::{known_entries, vmlinux};
use crate::base::error::{Context, Result, is_caused_by_target};
use crate::base::id::{BuildId, Digest};
use crate::base::log;
use crate::base::text::Name;
use crate::capture::env::Env;
use crate::store::perf_cache::{CacheEntry, PerfCache};
use crate::symbols::elf::write::{ExtraSection, FileShape, SymbolFile};
use crate::symbols::elf::{Elf, supplement};
use crate::symbols::mapped_binary::MappedBinary;
use crate::symbols::{Binary, JitFunction, SymbolTable, go_dwarf, with_go_unwind_tables};
use crate::sys::blob::{Blob, BlobKey};
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use rustc_hash::FxHashSet;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

/// All that decides the content of a binary's entry.
#[derive(PartialEq, Eq, Hash)]
struct EntryKey {
    files: Vec<BlobKey>,
    /// The binary's address in our memory, for names that have no file.
    address: Option<usize>,
    /// What its nameless functions go by.
    base_name: Name,
    is_proven: bool,
}

impl EntryKey {
    fn of(code: &MappedBinary) -> Self {
        let address = match *code.binary {
            Binary::Names(_) => Some(Arc::as_ptr(&code.binary).addr()),
            _ => None,
        };
        Self {
            files: code.binary.blobs().map(Blob::key).collect(),
            address,
            base_name: code.name.base(),
            is_proven: code.is_proven(),
        }
    }
}

struct Published {
    /// The binary is held, so that no other takes its address.
    binary: Arc<Binary>,
    /// There is none if its files could not be read to the end.
    entry: Option<BuildId>,
}

/// Makes each entry once, and remembers its build ID.
pub(crate) struct Publisher<'a> {
    env: &'a Env,
    cache: &'a PerfCache,
    /// Whether perf will unwind stacks through the binaries.
    pub unwinds: bool,
    binaries: FxHashMap<EntryKey, Published>,
    /// The entries for JITs and modules, which stand for no binary.
    other_entries: Vec<BuildId>,
}

impl<'a> Publisher<'a> {
    pub fn new(env: &'a Env, cache: &'a PerfCache) -> Self {
        Self {
            env,
            cache,
            unwinds: false,
            binaries: FxHashMap::default(),
            other_entries: Vec::new(),
        }
    }

    /// The entry of a binary that has been published.
    pub fn entry(&self, code: &MappedBinary) -> Option<BuildId> {
        self.binaries.get(&EntryKey::of(code))?.entry
    }

    pub fn has_failed(&self, code: &MappedBinary) -> bool {
        let published = self.binaries.get(&EntryKey::of(code));
        published.is_some_and(|published| published.entry.is_none())
    }

    pub fn entries(&self) -> impl Iterator<Item = BuildId> {
        let of_binaries = self.binaries.values().filter_map(|binary| binary.entry);
        of_binaries.chain(self.other_entries.iter().copied())
    }

    /// Forgets each binary that is not `in_use`. Its entry stays in perf's cache.
    pub fn release(&mut self, in_use: &FxHashSet<*const Binary>) {
        self.binaries
            .retain(|_, published| in_use.contains(&Arc::as_ptr(&published.binary)));
    }

    /// Makes an entry for each of these binaries that has none.
    pub fn publish<'p>(&mut self, binaries: impl Iterator<Item = &'p MappedBinary>) -> Result<()> {
        let mut new = FxHashMap::default();
        for code in binaries {
            let key = EntryKey::of(code);
            match self.binaries.get_mut(&key) {
                // The same file may have been opened again for a later process, which is then the one that needs the entry.
                Some(published) => published.binary = code.binary.clone(),
                None => _ = new.insert(key, code),
            }
        }
        let published: Vec<(EntryKey, Published)> = new
            .into_par_iter()
            .map(|(key, code)| Ok((key, self.publish_one(code)?)))
            .collect::<Result<_>>()?;
        self.binaries.extend(published);
        Ok(())
    }

    fn publish_one(&self, code: &MappedBinary) -> Result<Published> {
        let entry = match self.add_binary(code) {
            Err(error) if is_caused_by_target(&error) => {
                log::warn(format!("{} stays unnamed: {error}", code.name));
                None
            }
            added => Some(added.context(|| self.cache.failure())?),
        };
        Ok(Published {
            binary: code.binary.clone(),
            entry,
        })
    }

    fn add_binary(&self, code: &MappedBinary) -> io::Result<BuildId> {
        if let Some(id) = code.binary.cached_as()
            && !code.binary.is_outdated_entry()
        {
            return Ok(id);
        }
        let with_tables = match code.elf() {
            Some(elf) if self.unwinds => with_go_unwind_tables(elf),
            _ => None,
        };
        let for_perf = with_tables.as_ref().or(code.elf());
        let mut binary = None;
        let mut digest = None;
        if let Some(elf) = for_perf
            && elf.has_code()
        {
            binary = Some(elf.blob.clone());
            digest = Some(self.env.digest(&elf.blob)?);
        }
        let make = || self.symbol_file(code, for_perf, digest);
        let debug = code.binary.debug();
        let entry = CacheEntry {
            symbols: known_entries::reuse_or_make(self.env, self.cache, code, self.unwinds, make)?,
            binary,
            supplement: debug.supplement.as_ref().map(supplement::for_perf),
        };
        let stored = digest.and_then(|digest| self.path_in_store(digest));
        self.cache.add_entry(&entry, stored.as_deref())?;
        Ok(entry.symbols.id)
    }

    /// `for_perf` is the copy of the binary that perf gets, and `digest` is its hash if it has code.
    fn symbol_file(
        &self,
        code: &MappedBinary,
        for_perf: Option<&Elf>,
        digest: Option<Digest>,
    ) -> io::Result<SymbolFile> {
        let debug = code.binary.debug();
        let table = self.env.demangled_table(&code.binary);
        let mut shape = FileShape::flat();
        let mut dwarf = Vec::new();
        if let Some(elf) = code.elf() {
            shape = if self.unwinds {
                FileShape::with_unwind_tables(for_perf.unwrap_or(elf))
            } else {
                FileShape::of(elf)
            };
            dwarf = match debug.with_dwarf(elf) {
                Some(file) => ExtraSection::dwarf_of(file),
                None => go_dwarf(elf, table, code.proof),
            };
        }
        let functions = table.entries().iter().map(|function| {
            let name = code.proof.qualify(table.label(function, &code.name));
            (function.span, name, function.source as u8)
        });
        SymbolFile::new(&shape, functions, digest, dwarf)
    }

    /// The store's copy of a binary, which the cache can link to.
    fn path_in_store(&self, digest: Digest) -> Option<PathBuf> {
        let store = self.env.store().ok()?;
        store.object(digest).ok()?;
        Some(store.object_path(digest))
    }

    /// Adds an entry that has no copy in the store.
    fn add_entry(&self, entry: &CacheEntry) -> Result<BuildId> {
        let added = self.cache.add_entry(entry, None);
        added.context(|| self.cache.failure())?;
        Ok(entry.symbols.id)
    }

    /// Makes one entry for all these functions.
    pub(super) fn publish_jit(&mut self, functions: &[&JitFunction]) -> Result<JitFile> {
        let file = jit_file::make(functions).context(|| self.cache.failure())?;
        let id = self.add_entry(&file.entry)?;
        self.other_entries.push(id);
        Ok(file)
    }

    /// Makes an entry for functions that have no file, with their addresses as offsets.
    pub(super) fn publish_names(&mut self, table: &SymbolTable) -> Result<BuildId> {
        let functions = table
            .entries()
            .iter()
            .map(|entry| (entry.span, table.name(entry).into(), entry.source as u8));
        let symbols = SymbolFile::new(&FileShape::flat(), functions, None, Vec::new())
            .context(|| self.cache.failure())?;
        let id = self.add_entry(&CacheEntry {
            symbols,
            binary: None,
            supplement: None,
        })?;
        self.other_entries.push(id);
        Ok(id)
    }

    /// Keeps a kernel's symbols for when another one runs, as `perf record` does.
    pub(super) fn publish_kernel(&self, id: BuildId, kallsyms: impl FnOnce() -> Option<Vec<u8>>) {
        if !self.has_kernel(id)
            && let Some(text) = kallsyms()
        {
            // perf has the running kernel's in any case, so a cache that we cannot write to is no failure.
            _ = self.cache.add_kallsyms(id, &Blob::from_bytes(text));
        }
        if let Err(error) = vmlinux::provide(self.cache, id).context(|| self.cache.failure()) {
            log::warn_error(&error);
        }
    }

    /// Whether the cache has symbols for the kernel with this ID.
    pub(super) fn has_kernel(&self, id: BuildId) -> bool {
        self.cache.link(id).exists()
    }

    /// Makes an entry of a stand-in for a kernel's image. perf takes a kernel's symbols from the entry's binary.
    pub(super) fn publish_kernel_image(&self, image: SymbolFile) -> Result<BuildId> {
        self.add_entry(&CacheEntry {
            binary: Some(image.bytes.clone()),
            symbols: image,
            supplement: None,
        })
    }
}
