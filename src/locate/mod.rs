//! Where the file behind a mapping may be. Each place offers candidates, and the judge chooses.

mod content;
mod debug;
mod debuginfod;
mod embedded;
mod folder;
pub(crate) mod merged;
mod named;
mod places;
mod scattered;
mod surroundings;
mod unplaced;

use crate::blob::BlobKey;
use crate::elf::Elf;
use crate::id::Inode;
use crate::reason::{Miss, Reason, Taken};
use crate::replay::candidate::{Candidate, Candidates, Found, Origin};
use crate::store::perf_cache::PerfCache;
use crate::symbols::{Binary, DebugFiles};
use crate::sync::lock;
use crate::sys::deadline;
use crate::text::Name;
pub(crate) use named::{Flags, Hints, SiblingPath};
pub(crate) use places::{Query, examine};
use rustc_hash::FxHashMap;
use std::cell::Cell;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};
pub(crate) use surroundings::Surroundings;
pub(crate) use unplaced::UnplacedPage;

/// A binary, the view of the filesystem in which its debug files are looked for, and those it has.
type BinaryKey = (BlobKey, Option<(Name, Name)>, Vec<BlobKey>);

pub(crate) struct Locator {
    pub hints: Arc<Hints>,
    cache: PerfCache,
    binaries: Mutex<FxHashMap<BinaryKey, Weak<Binary>>>,
    /// Devices that did not answer, and when.
    stalled: Mutex<FxHashMap<(u32, u32), Instant>>,
    probes: content::ProbeCache,
}

impl Locator {
    pub fn new(hints: Hints, cache: PerfCache) -> Self {
        let (binaries, stalled, probes) = Default::default();
        Self { hints: Arc::new(hints), cache, binaries, stalled, probes }
    }

    /// The steps that the flags show the user to have taken.
    pub fn taken(&self) -> Taken {
        let debug_files = !self.hints.debug_dirs.is_empty() || debuginfod::servers().is_some();
        Taken { binaries: !self.hints.is_empty(), debug_files, watching: false }
    }

    /// Whether this file's device has lately failed to answer. One mount may hold a thousand
    /// mappings, and each must not cost another wait.
    pub fn is_stalled(&self, inode: Option<Inode>) -> bool {
        let since = inode.and_then(|inode| lock(&self.stalled).get(&(inode.major, inode.minor)).copied());
        since.is_some_and(|since| since.elapsed() < Duration::from_secs(300))
    }

    /// Offers `choose` the candidates of every place, each opened only when it is asked for.
    pub fn find(
        &self,
        query: Query<'_>,
        choose: &dyn Fn(Candidates<'_>) -> Result<Found, Miss>,
    ) -> Result<Found, Miss> {
        let (inode, timeouts, is_hopeless) = (query.wanted.inode, deadline::timeouts(), Cell::new(false));
        let note = |candidate: &Candidate| match (&candidate.elf, inode) {
            (Err((Reason::TimedOut, _)), Some(inode)) if deadline::timeouts() > timeouts => {
                lock(&self.stalled).insert((inode.major, inode.minor), Instant::now());
            }
            // This is the mapped file, so no other place has a better one, short of the user's.
            (Err((Reason::NotElf | Reason::TooLarge, _)), _) if candidate.origin == Origin::Handle => {
                is_hopeless.set(true)
            }
            _ => {}
        };
        let in_target = places::IN_TARGET.iter().take_while(|_| !self.is_stalled(inode) && !is_hopeless.get());
        let all =
            in_target.chain(&places::FROM_USER).chain(places::LAST_RESORTS.iter().take_while(|_| !is_hopeless.get()));
        let found = choose(&mut all.flat_map(|place| place(self, query)).inspect(note));
        found.map_err(|miss| if self.is_stalled(inode) { Miss { reason: Reason::TimedOut, ..miss } } else { miss })
    }

    /// The one `Binary` for `elf`, found at `path`. Debug files beyond `known` are looked for when
    /// they are first needed.
    pub fn binary(&self, elf: Elf, path: &Name, around: &Surroundings, known: DebugFiles) -> Arc<Binary> {
        // What one container offers as a debug file must not name another's code.
        let key = (elf.blob.key(), around.view.clone(), known.iter().map(|file| file.blob.key()).collect());
        if let Some(binary) = lock(&self.binaries).get(&key).and_then(Weak::upgrade) {
            return binary;
        }
        let search = debug::Search::new(&self.hints, &self.cache, &elf, path, around);
        let mut binaries = lock(&self.binaries);
        if binaries.len() == binaries.capacity() {
            binaries.retain(|_, binary| binary.strong_count() > 0);
        }
        let slot = binaries.entry(key).or_default();
        slot.upgrade().unwrap_or_else(|| {
            let binary = Binary::new(elf, known, move |known| search.run(known));
            *slot = Arc::downgrade(&binary);
            binary
        })
    }
}
