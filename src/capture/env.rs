//! What every command works with: /proc, the places to look, the store and perf's cache.

use crate::base::debug_advice::DebugAdvisor;
use crate::base::error::Result;
use crate::base::id::{Digest, Pid};
use crate::base::text::shell_word;
use crate::capture::locate::merged::Merged;
use crate::capture::locate::{Flags, Hints, Locator};
use crate::proc::procfs::Proc;
use crate::store::Store;
use crate::store::perf_cache::PerfCache;
use crate::symbols::demangle::Demangle;
use crate::symbols::mapped_binary::MappedBinary;
use crate::symbols::{Binary, SymbolTable};
use crate::sys::blob::Blob;
use crate::sys::clock;
use std::io;
use std::path::Path;
use std::path::PathBuf;
use std::sync::Arc;

/// A table with no more functions than this is made again each time, and not kept in the store.
const SMALL_TABLE: usize = 500;

/// The options that every command takes.
#[derive(Clone, Debug, Default)]
pub(crate) struct Settings {
    pub flags: Flags,
    pub proc: Option<PathBuf>,
    pub store: Option<PathBuf>,
    pub max_size: Option<u64>,
    pub buildid_dir: Option<PathBuf>,
    pub demangle: Demangle,
    pub merge: Vec<(Pid, PathBuf)>,
    pub typed: Typed,
}

/// Parts of the command line as they are typed, for the commands that we advise.
#[derive(Clone, Debug, Default)]
pub(crate) struct Typed {
    /// All the arguments.
    pub arguments: String,
    /// The options that a later `inject` must be given too, each after a space.
    pub for_inject: String,
}

/// The [`Settings`], with everything that they name opened.
pub(crate) struct Env {
    pub proc: Arc<Proc>,
    pub locator: Locator,
    pub merged: Arc<Merged>,
    pub cache: PerfCache,
    pub demangle: Demangle,
    /// Its failure matters only to commands that need it.
    store: Result<Arc<Store>>,
    pub store_was_given: bool,
    /// When this command began, by the wall clock.
    pub started: i64,
    pub typed: Typed,
}

impl Env {
    pub fn new(settings: &Settings) -> Result<Self> {
        let started = clock::wall();
        let proc = Proc::open(settings.proc.as_deref())?;
        let cache = PerfCache::new(settings.buildid_dir.as_deref());
        let locator = Locator::new(
            Arc::new(Hints::open(&settings.flags, &proc)?),
            cache.clone(),
        );
        let store = Store::open(settings.store.as_deref(), settings.max_size, &proc).map(Arc::new);
        let merged = Arc::new(Merged::open(&settings.merge)?);
        Ok(Self {
            proc,
            locator,
            merged,
            cache,
            demangle: settings.demangle,
            store,
            store_was_given: settings.store.is_some(),
            started,
            typed: settings.typed.clone(),
        })
    }

    /// The same, with this directory in the place of perf's cache.
    pub fn with_cache(&self, directory: &Path) -> Self {
        let cache = PerfCache::new(Some(directory));
        Self {
            proc: self.proc.clone(),
            locator: Locator::new(self.locator.hints.clone(), cache.clone()),
            merged: self.merged.clone(),
            cache,
            demangle: self.demangle,
            store: self.store.clone(),
            store_was_given: self.store_was_given,
            started: self.started,
            typed: self.typed.clone(),
        }
    }

    /// Advises running this very command again, with a source of debug files added.
    pub fn debug_advisor(&self) -> DebugAdvisor {
        DebugAdvisor {
            taken: self.locator.taken(),
            rerun: self.typed.arguments.clone(),
        }
    }

    /// Advises injecting the file at `path` again, for a command that cannot be repeated.
    pub fn advisor_to_inject(&self, path: &Path) -> DebugAdvisor {
        let mut path = path.to_owned();
        if path.as_os_str().as_encoded_bytes().starts_with(b"-") {
            path = Path::new(".").join(path);
        }
        let options = &self.typed.for_inject;
        DebugAdvisor {
            rerun: format!("inject -i {} --in-place{options}", shell_word(path)),
            ..self.debug_advisor()
        }
    }

    pub fn store(&self) -> Result<&Store> {
        self.store.as_deref().map_err(Clone::clone)
    }

    /// The hash of a file, without reading it if the store knows it.
    pub fn digest(&self, file: &Blob) -> io::Result<Digest> {
        if let Ok(store) = &self.store
            && let Some(digest) = store.known_digest(file)
        {
            return Ok(digest);
        }
        file.digest()
    }

    /// All that decides a binary's names besides its files.
    pub fn edition(&self) -> String {
        let version = env!("CARGO_PKG_VERSION");
        format!("{version} {} {:?}", SymbolTable::REVISION, self.demangle)
    }

    /// What a finished table is filed under, if the store knows the binary's files.
    pub fn table_key(&self, binary: &Binary) -> Option<Digest> {
        let store = self.store.as_ref().ok()?;
        if !matches!(binary, Binary::File(_)) {
            return None;
        }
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
    pub fn demangled_table<'a>(&self, binary: &'a Binary) -> &'a SymbolTable {
        binary.shown(|| match self.stored_table(binary) {
            Some(table) => Arc::new(table),
            None if self.demangle == Demangle::None => binary.table().clone(),
            None => Arc::new(binary.table().demangled(self.demangle)),
        })
    }

    fn stored_table(&self, binary: &Binary) -> Option<SymbolTable> {
        let key = self.table_key(binary)?;
        self.store.as_ref().ok()?.table(key)
    }

    /// Keeps the finished tables that take some work, for the next process that runs the same binaries.
    pub fn keep_tables(&self, binaries: &[&MappedBinary]) {
        let Ok(store) = self.store() else { return };
        for MappedBinary { binary, .. } in binaries {
            let table = binary.shown_already();
            if let Some(key) = self.table_key(binary)
                && let Some(table) = table
                && table.entries().len() > SMALL_TABLE
                && !store.has_table(key)
                && let Some(writer) = store.writer_for_shortcut(table.encoded_size())
            {
                // The table is only a shortcut, so a full disk must not fail the command over it.
                _ = writer.put_table(key, table);
            }
        }
    }

    /// Keeps the running kernel's symbols, for reports after a reboot.
    pub fn save_kallsyms(&self) -> Result<()> {
        self.store()?.keep_kallsyms()
    }
}
