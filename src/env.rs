//! What every command works with: /proc, the places to look, the store and perf's cache.

use crate::demangle::Demangle;
use crate::error::{Context, Result};
use crate::id::{Digest, Pid};
use crate::locate::merged::Merged;
use crate::locate::{Flags, Hints, Locator};
use crate::placement::Placement;
use crate::process::procfs::Proc;
use crate::store::Store;
use crate::store::perf_cache::PerfCache;
use crate::symbols::{Binary, SymbolTable};
use std::path::PathBuf;
use std::sync::Arc;

/// The options that every command takes.
#[derive(Clone, Debug, Default)]
pub(crate) struct Settings {
    pub flags: Flags,
    pub proc: Option<PathBuf>,
    pub store: Option<PathBuf>,
    pub buildid_dir: Option<PathBuf>,
    pub demangle: Demangle,
    pub merge: Vec<(Pid, PathBuf)>,
}

pub(crate) struct Env {
    pub proc: Arc<Proc>,
    pub locator: Locator,
    pub merged: Merged,
    pub cache: PerfCache,
    pub demangle: Demangle,
    /// Its failure matters only to commands that need it.
    store: Result<Store>,
    pub store_was_given: bool,
}

impl Env {
    pub fn new(settings: &Settings) -> Result<Self> {
        let (proc, cache) = (Proc::open(settings.proc.as_deref())?, PerfCache::new(settings.buildid_dir.as_deref()));
        let locator = Locator::new(Hints::open(&settings.flags, &proc)?, cache.clone());
        let store = Store::open(settings.store.as_deref(), &proc);
        let merged = Merged::open(&settings.merge)?;
        Ok(Self {
            proc,
            locator,
            merged,
            cache,
            demangle: settings.demangle,
            store,
            store_was_given: settings.store.is_some(),
        })
    }

    pub fn store(&self) -> Result<&Store> {
        self.store.as_ref().map_err(Clone::clone)
    }

    /// The hash of a file, without reading it if the store knows it.
    pub fn digest(&self, file: &crate::blob::Blob) -> std::io::Result<Digest> {
        self.store.as_ref().ok().and_then(|store| store.known_digest(file)).map_or_else(|| file.digest(), Ok)
    }

    /// All that decides a binary's names besides its files.
    pub fn edition(&self) -> String {
        format!("{} {} {:?}", env!("CARGO_PKG_VERSION"), SymbolTable::REVISION, self.demangle)
    }

    /// What a finished table is filed under, if the store may know its files.
    fn table_key(&self, binary: &Binary) -> Option<Digest> {
        let (Ok(store), Binary::File(_)) = (&self.store, binary) else { return None };
        let mut key = self.edition().into_bytes();
        for blob in binary.blobs() {
            key.extend(store.known_digest(blob)?.0);
        }
        Some(Digest::of(&key))
    }

    /// Whether the store has never seen one of the binary's files, and so has no table for it.
    pub fn is_new(&self, binary: &Binary) -> bool {
        self.table_key(binary).is_none()
    }

    /// The binary's functions with all their names demangled, from the store if it has them.
    pub fn shown<'a>(&self, binary: &'a Binary) -> &'a SymbolTable {
        binary.shown(|| match self.table_key(binary).and_then(|key| self.store.as_ref().ok()?.table(key)) {
            Some(table) => Arc::new(table),
            None if self.demangle == Demangle::None => binary.table().clone(),
            None => Arc::new(binary.table().demangled(self.demangle)),
        })
    }

    /// Keeps the finished tables that take some work, for the next process that runs the same binaries.
    pub fn keep_tables(&self, placements: &[&Placement]) {
        let Ok(store) = self.store() else { return };
        for binary in placements.iter().map(|placed| &placed.binary) {
            let table = binary.shown_already().filter(|table| table.entries().len() > 500);
            if let Some((table, key)) = table.zip(self.table_key(binary)).filter(|(_, key)| !store.has_table(*key)) {
                // Only a shortcut: a full disk must not fail the command over it.
                _ = store.writer().map(|writer| writer.put_table(key, table));
            }
        }
    }

    /// Keeps the running kernel's symbols, for reports after a reboot.
    pub fn save_kallsyms(&self) -> Result<()> {
        let store = self.store()?;
        store.writer()?.put_kallsyms().context(|| store.failure())
    }
}
