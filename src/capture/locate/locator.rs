//! What is remembered from one search to the next.

use super::debug::DebugSearch;
use super::named::Hints;
use super::packages::{PackageDatabases, PackageSearch};
use super::probes::ProbeCache;
use super::surroundings::Surroundings;
use crate::base::id::Inode;
use crate::base::packaging::Packaging;
use crate::base::reason::StepsTaken;
use crate::base::sync::lock;
use crate::base::text::Name;
use crate::store::perf_cache::PerfCache;
use crate::symbols::elf::Elf;
use crate::symbols::{Binary, DebugFiles, LazyPackaging};
use crate::sys::blob::BlobKey;
use crate::sys::fs::Root;
use rustc_hash::FxHashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

/// How long a device that did not answer is left alone.
const STALL: Duration = Duration::from_secs(300);

/// What two mappings must have in common to share a [`Binary`].
#[derive(PartialEq, Eq, Hash)]
struct BinaryKey {
    file: BlobKey,
    /// Where its debug files are looked for. What one container offers as a debug file must not name another's code.
    view: Option<(Name, Name)>,
    known_debug_files: Vec<BlobKey>,
}

pub(crate) struct Locator {
    pub hints: Arc<Hints>,
    cache: PerfCache,
    binaries: Mutex<FxHashMap<BinaryKey, Weak<Binary>>>,
    /// The major and minor numbers of the devices that did not answer, and when that was.
    stalled: Mutex<FxHashMap<(u32, u32), Instant>>,
    pub(super) probes: ProbeCache,
    databases: Arc<PackageDatabases>,
}

impl Locator {
    pub fn new(hints: Arc<Hints>, cache: PerfCache) -> Self {
        Self {
            hints,
            cache,
            binaries: Mutex::default(),
            stalled: Mutex::default(),
            probes: ProbeCache::default(),
            databases: Arc::default(),
        }
    }

    /// The steps that the flags show the user to have taken.
    pub fn taken(&self) -> StepsTaken {
        StepsTaken {
            binaries: !self.hints.is_empty(),
            debug_files: !self.hints.debug_dirs.is_empty() || !self.hints.slow.is_empty(),
            distribution_servers: self.hints.slow.asks_distributions(),
            watching: false,
        }
    }

    /// Whether this file's device has lately failed to answer. One mount may hold a thousand mappings, and each must
    /// not cost another wait.
    pub fn is_stalled(&self, inode: Option<Inode>) -> bool {
        let Some(inode) = inode else {
            return false;
        };
        let since = lock(&self.stalled)
            .get(&(inode.major, inode.minor))
            .copied();
        since.is_some_and(|since| since.elapsed() < STALL)
    }

    pub(super) fn note_stall(&self, inode: Inode) {
        lock(&self.stalled).insert((inode.major, inode.minor), Instant::now());
    }

    /// Makes each binary anew from now on, with a new search for its debug files.
    pub fn forget_binaries(&self) {
        lock(&self.binaries).clear();
    }

    /// The one [`Binary`] for `elf`, which was found at `path`. Its debug files and its package are looked for when
    /// they are first needed.
    pub fn binary(&self, elf: Elf, path: &Name, around: &Surroundings) -> Arc<Binary> {
        let known = DebugFiles::default();
        self.binary_with(elf, path, around, known, Packaging::default())
    }

    /// The same for the store's copy, with what was saved beside it.
    pub fn saved_binary(
        &self,
        elf: Elf,
        path: &Name,
        known: DebugFiles,
        packaging: Packaging,
    ) -> Arc<Binary> {
        self.binary_with(elf, path, &Surroundings::default(), known, packaging)
    }

    fn binary_with(
        &self,
        elf: Elf,
        path: &Name,
        around: &Surroundings,
        known: DebugFiles,
        packaging: Packaging,
    ) -> Arc<Binary> {
        let key = BinaryKey {
            file: elf.blob.key(),
            view: around.view.clone(),
            known_debug_files: known.iter().map(|file| file.blob.key()).collect(),
        };
        if let Some(binary) = lock(&self.binaries).get(&key).and_then(Weak::upgrade) {
            return binary;
        }
        // Preparing the search takes I/O, so the lock is not held for it, and another thread may get there first.
        let search = DebugSearch::new(&self.hints, &self.cache, &elf, path, around);
        let packaging = Arc::new(if packaging.is_empty() {
            let packages = self.package_search(&elf, path, around, search.roots());
            LazyPackaging::new(Box::new(|| packages.run()))
        } else {
            LazyPackaging::new(Box::new(|| packaging))
        });
        let mut binaries = lock(&self.binaries);
        if binaries.len() == binaries.capacity() {
            binaries.retain(|_, binary| binary.strong_count() > 0);
        }
        let entry = binaries.entry(key).or_default();
        if let Some(binary) = entry.upgrade() {
            return binary;
        }
        let for_search = packaging.clone();
        let search = move |known| search.run(known, &for_search);
        let binary = Binary::packaged(elf, known, search, Some(packaging));
        *entry = Arc::downgrade(&binary);
        binary
    }

    /// The same for a file of no process in particular, whose debug files can only be the host's or the user's.
    pub fn binary_on_host(&self, elf: Elf, path: &Name) -> Arc<Binary> {
        self.binary(elf, path, &Surroundings::default())
    }

    /// `roots` are those in which debug files are looked for.
    fn package_search(
        &self,
        elf: &Elf,
        path: &Name,
        around: &Surroundings,
        roots: &[Root],
    ) -> PackageSearch {
        let own_root = match around.root() {
            _ if around.sandbox.is_some() => None,
            Some(Ok(root)) if around.is_foreign() => Some(root.clone()),
            Some(Ok(_)) => Some(Root::HOST),
            _ => None,
        };
        PackageSearch {
            databases: self.databases.clone(),
            elf: elf.clone(),
            path: around.own_path(path),
            own_root,
            other_roots: [roots, &[Root::HOST]].concat(),
        }
    }
}
