//! Observations into the store and perf's cache, and binaries back out of them.

use super::{Observation, Placed, Resolver, distinct};
use crate::elf::Elf;
use crate::elf::write::{Shape, SymbolFile};
use crate::error::{Context, Result};
use crate::id::{BuildId, Digest};
use crate::locate::Surroundings;
use crate::reason::Reason;
use crate::store::Writer;
use crate::store::perf_cache::{BINARY, CacheEntry, PerfCache, SYMBOLS};
use crate::store::snapshot::{Identity, Region, SavedBinary};
use crate::symbols::{Binary, DebugFiles};
use crate::text::Name;
use crate::{elf, log};
use rustc_hash::FxHashMap;
use std::io;
use std::sync::Arc;

fn put(writer: &Writer<'_>, binary: &Binary, elf: &Elf) -> io::Result<SavedBinary> {
    let debug = binary.debug();
    let all = |files: &[Elf]| files.iter().map(|file| writer.put(&file.blob)).collect::<io::Result<Vec<_>>>();
    Ok(SavedBinary {
        file: writer.put(&elf.blob)?,
        debug: all(&debug.files)?,
        supplement: all(debug.supplement.as_slice())?.pop(),
        split: all(&debug.split)?,
        perf_finds_debug: debug.perf_finds,
    })
}

/// Tells a failure to read the target's file, which costs only that file, from one to write ours.
fn is_the_target_s_fault(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::InvalidData || error.raw_os_error() == Some(libc::EIO)
}

fn put_jit_map(writer: &Writer<'_>, map: Option<&Binary>) -> io::Result<Option<Digest>> {
    match map.and_then(|map| map.map_text.as_ref()).map(|text| writer.put(&text.detach_text()?)) {
        Some(Err(error)) if is_the_target_s_fault(&error) => Ok(None),
        result => result.transpose(),
    }
}

impl Resolver {
    /// Saves what a JIT has added to its map, which stays readable after the process has gone.
    pub fn save_jit_map(&self, process: &Identity, map: &Binary) -> Result<bool> {
        let (store, writer) = (self.store()?, self.store()?.writer()?);
        let saved = put_jit_map(&writer, Some(map));
        saved
            .and_then(|map| writer.update(process, |snapshot| snapshot.jit_map = map.or(snapshot.jit_map)))
            .context(|| store.failure())
    }

    /// Keeps the running kernel's symbols, for reports after a reboot.
    pub fn save_kallsyms(&self, refresh: bool) -> Result<()> {
        let store = self.store()?;
        store.writer()?.put_kallsyms(refresh).context(|| store.failure())
    }

    /// Adds an observation to its process's snapshot. Says whether that changed.
    /// `remapped` is whether the kernel has reported a mapping since the last one.
    pub fn save(&self, seen: &Observation, remapped: bool) -> Result<bool> {
        let store = self.store()?;
        let writer = store.writer()?;
        // A worker's regions are in its leader's snapshot.
        let regions = if seen.identity.leader.is_some() { &[] } else { &seen.regions[..] };
        let mut saved = FxHashMap::default();
        for placed in distinct(regions.iter().filter_map(|region| region.outcome.as_ref().ok())) {
            match placed.binary.elf.as_ref().map(|elf| put(&writer, &placed.binary, elf)) {
                Some(Err(error)) if is_the_target_s_fault(&error) => {
                    log::warn(format!("{} is not saved: {error}", placed.name))
                }
                Some(result) => _ = saved.insert(Arc::as_ptr(&placed.binary), result.context(|| store.failure())?),
                None => {}
            }
        }
        let jit_map = put_jit_map(&writer, seen.jit.as_deref()).context(|| store.failure())?;
        let changed = writer.update(&seen.identity, |snapshot| {
            let indexes: FxHashMap<_, _> = distinct(seen.placements())
                .into_iter()
                .filter_map(|placed| {
                    Some((Arc::as_ptr(&placed.binary), snapshot.index_of(saved.remove(&Arc::as_ptr(&placed.binary))?)))
                })
                .collect();
            // Labels follow from the addresses, and a JIT's ranges change all the time and say nothing.
            let worth_keeping =
                |region: &&Region<_>| !matches!(&region.outcome, Err(miss) if miss.reason == Reason::Anonymous);
            let regions = regions.iter().filter(worth_keeping).filter_map(|region| {
                region.try_map(|binary| indexes.get(&Arc::as_ptr(binary)).copied().ok_or(())).ok()
            });
            let has_pool = seen.identity.sentry.is_some() && seen.identity.leader.is_none();
            snapshot.add(seen.sighting, regions.collect(), remapped && has_pool);
            snapshot.jit_map = jit_map.or(snapshot.jit_map);
        });
        if let Some(sentry) = seen.identity.sentry {
            writer.add_stub(sentry, seen.identity.id.pid).context(|| store.failure())?;
        }
        changed.context(|| store.failure())
    }

    /// Keeps the finished tables that took some work, for the next process that runs the same binaries.
    pub fn keep_tables(&self, placements: &[&Placed]) {
        let Ok(store) = self.store() else { return };
        for binary in placements.iter().map(|placed| &placed.binary) {
            let table = binary.shown.get().filter(|table| table.entries().len() > 500);
            if let Some((table, key)) = table.zip(self.table_key(binary)).filter(|(_, key)| !store.has_table(*key)) {
                // Only a shortcut: a full disk must not fail the command over it.
                _ = store.writer().map(|writer| writer.put_table(key, table));
            }
        }
    }

    pub(super) fn load(&self, saved: &SavedBinary, name: &Name) -> Option<Arc<Binary>> {
        let store = self.store().ok()?;
        let open = |digest: &Digest| Elf::parse(store.object(*digest).ok()?).ok();
        let known = DebugFiles {
            files: saved.debug.iter().filter_map(open).collect(),
            supplement: saved.supplement.as_ref().and_then(open),
            split: saved.split.iter().filter_map(open).collect(),
            perf_finds: saved.perf_finds_debug,
        };
        Some(self.locator.binary(open(&saved.file)?, name, &Surroundings::default(), known))
    }

    /// The binary behind one of our own entries in perf's cache.
    pub(super) fn load_cached(&self, id: BuildId) -> Option<Arc<Binary>> {
        let cache = &self.locator.cache;
        Some(Binary::from_symbol_file(
            cache.elf(id, SYMBOLS)?,
            cache.elf(id, BINARY),
            cache.elf(id, elf::write::SUPPLEMENT),
        ))
    }

    /// Everything that stock perf needs to name, annotate and unwind `placed`.
    fn cache_entry(&self, placed: &Placed, unwind: bool) -> io::Result<CacheEntry> {
        let (binary, table) = (&placed.binary, self.shown(&placed.binary));
        let code = binary.elf.as_ref().filter(|elf| elf.has_code()).map(|elf| elf.blob.clone());
        let known = code.as_ref().and_then(|code| self.store().ok()?.known_digest(code));
        let digest = code.as_ref().map(|code| known.map_or_else(|| code.digest(), Ok)).transpose()?;
        let shape =
            binary.elf.as_ref().map_or_else(Shape::flat, if unwind { Shape::with_unwind_tables } else { Shape::of });
        let dwarf = binary.elf.as_ref().and_then(|elf| binary.debug().with_dwarf(elf));
        let functions = table.entries().iter().map(|entry| (entry.span, table.label(entry, &placed.name)));
        let mut symbols = SymbolFile::new(&shape, functions, digest, dwarf);
        let supplement = binary.debug().supplement.as_ref().map(|file| file.blob.clone());
        Ok(CacheEntry { id: symbols.seal(digest)?, symbols, binary: code, supplement })
    }

    /// Puts `placed` into a cache of perf's. `None` if its files could not be read to the end.
    /// `unwind` is whether perf will unwind stacks through it.
    pub fn publish(&self, placed: &Placed, cache: &PerfCache, unwind: bool) -> Result<Option<BuildId>> {
        let published = self.cache_entry(placed, unwind).and_then(|entry| {
            let stored =
                entry.binary.as_ref().and_then(|code| Some(self.store().ok()?.object_path(code.known_digest()?)));
            cache.add_entry(&entry, stored.as_deref()).map(|()| entry.id)
        });
        match published {
            Err(error) if is_the_target_s_fault(&error) => {
                log::warn(format!("{} stays unnamed: {error}", placed.name));
                Ok(None)
            }
            result => result.map(Some).context(|| format!("cannot write to perf's cache {}", cache.root.display())),
        }
    }
}
