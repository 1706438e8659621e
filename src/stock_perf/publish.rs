//! Puts binaries into perf's cache, with all that it needs to name, annotate and unwind them.

use super::jit_file::JitFile;
use crate::blob::{Blob, BlobKey};
use crate::elf::supplement;
use crate::elf::write::{Part, Shape, SymbolFile};
use crate::env::Env;
use crate::error::{Context, Result, is_the_target_s_fault};
use crate::id::BuildId;
use crate::log;
use crate::placement::Placement;
use crate::store::perf_cache::{CacheEntry, PerfCache};
use crate::symbols::{Binary, SymbolTable};
use crate::text::Name;
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use std::io;
use std::sync::Arc;

/// A binary's files, or its address if it has none, and the name that its nameless functions go by.
type Key = (Vec<BlobKey>, Option<usize>, Name);

fn key(placed: &Placement) -> Key {
    let address = matches!(*placed.binary, Binary::Names(_)).then(|| Arc::as_ptr(&placed.binary).addr());
    (placed.binary.blobs().map(|blob| blob.key()).collect(), address, placed.name.base())
}

pub(crate) struct Publisher<'a> {
    env: &'a Env,
    cache: &'a PerfCache,
    /// Whether perf will unwind stacks through the binaries.
    pub unwinds: bool,
    /// Each is held, so that no other takes its address. It has no ID if its files could not be read to the end.
    done: FxHashMap<Key, (Arc<Binary>, Option<BuildId>)>,
    /// The entries that stand for no binary.
    made: Vec<BuildId>,
}

impl<'a> Publisher<'a> {
    pub fn new(env: &'a Env, cache: &'a PerfCache) -> Self {
        Self { env, cache, unwinds: false, done: FxHashMap::default(), made: Vec::new() }
    }

    pub fn entry(&self, placed: &Placement) -> Option<BuildId> {
        self.done.get(&key(placed))?.1
    }

    pub fn has_failed(&self, placed: &Placement) -> bool {
        self.done.get(&key(placed)).is_some_and(|(_, id)| id.is_none())
    }

    pub fn entries(&self) -> impl Iterator<Item = BuildId> {
        self.done.values().filter_map(|(_, id)| *id).chain(self.made.iter().copied())
    }

    pub fn publish<'p>(&mut self, placements: impl Iterator<Item = &'p Placement>) -> Result<()> {
        let mut new: FxHashMap<_, _> = placements.map(|placed| (key(placed), placed)).collect();
        new.retain(|key, _| !self.done.contains_key(key));
        let publish = |(key, placed): (Key, &Placement)| match self.add(placed) {
            Err(error) if is_the_target_s_fault(&error) => {
                log::warn(format!("{} stays unnamed: {error}", placed.name));
                Ok((key, (placed.binary.clone(), None)))
            }
            added => added.map(|id| (key, (placed.binary.clone(), Some(id)))).context(|| self.cache.failure()),
        };
        let done = new.into_par_iter().map(publish).collect::<Result<Vec<_>>>()?;
        self.done.extend(done);
        Ok(())
    }

    pub(super) fn publish_jit(&mut self, make: impl FnOnce() -> io::Result<JitFile>) -> Result<JitFile> {
        let file = make().and_then(|file| self.cache.add_entry(&file.entry, None).map(|()| file));
        file.inspect(|file| self.made.push(file.entry.symbols.id)).context(|| self.cache.failure())
    }

    /// An entry for functions that have no file, with their addresses as offsets.
    pub(super) fn publish_names(&mut self, table: &SymbolTable) -> Result<BuildId> {
        let functions = table.entries().iter().map(|entry| (entry.span, table.name(entry).into(), entry.source as u8));
        let add = |symbols: SymbolFile| {
            let id = symbols.id;
            self.cache.add_entry(&CacheEntry { symbols, binary: None, supplement: None }, None).map(|()| id)
        };
        let id = SymbolFile::new(&Shape::flat(), functions, None, Vec::new()).and_then(add);
        id.inspect(|&id| self.made.push(id)).context(|| self.cache.failure())
    }

    /// Keeps a kernel's symbols for when another one runs, as `perf record` does.
    pub(super) fn publish_kernel(&self, id: BuildId, kallsyms: impl FnOnce() -> Option<Vec<u8>>) {
        if let Some(text) = (!self.cache.link(id).exists()).then(kallsyms).flatten() {
            // perf has the running kernel's in any case, so a cache that we cannot write to is no failure.
            _ = self.cache.add_kallsyms(id, &Blob::from_bytes(text));
        }
        super::vmlinux::provide(self.cache, id)
            .context(|| self.cache.failure())
            .unwrap_or_else(|error| log::setback(&error));
    }

    fn add(&self, placed: &Placement) -> io::Result<BuildId> {
        let (debug, table) = (placed.binary.debug(), self.env.shown(&placed.binary));
        let binary = placed.elf().filter(|elf| elf.has_code()).map(|elf| elf.blob.clone());
        let digest = binary.as_ref().map(|code| self.env.digest(code)).transpose()?;
        let shape =
            placed.elf().map_or_else(Shape::flat, if self.unwinds { Shape::with_unwind_tables } else { Shape::of });
        let dwarf = placed.elf().and_then(|elf| debug.with_dwarf(elf)).map(Part::dwarf_of).unwrap_or_default();
        let functions =
            table.entries().iter().map(|entry| (entry.span, table.label(entry, &placed.name), entry.source as u8));
        let symbols = SymbolFile::new(&shape, functions, digest, dwarf)?;
        let entry = CacheEntry { symbols, binary, supplement: debug.supplement.as_ref().map(supplement::for_perf) };
        let stored = digest.zip(self.env.store().ok()).filter(|(digest, store)| store.object(*digest).is_ok());
        let stored = stored.map(|(digest, store)| store.object_path(digest));
        self.cache.add_entry(&entry, stored.as_deref()).map(|()| entry.symbols.id)
    }
}
