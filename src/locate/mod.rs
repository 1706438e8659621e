//! Finding the file behind a mapping. Each place offers candidates, and `verify` alone judges them.

mod cache;
pub(crate) mod content;
mod debug;
mod debuginfod;
mod descriptors;
mod embedded;
mod folder;
mod handle;
mod host;
mod named;
mod root;
mod surroundings;
mod symfs;
pub(crate) mod verify;

use crate::blob::{Blob, BlobKey};
use crate::elf::Elf;
use crate::error::cause;
use crate::id::Inode;
use crate::reason::{Attempt, Miss, Reason};
use crate::store::perf_cache::PerfCache;
use crate::store::snapshot::Proof;
use crate::symbols::{Binary, DebugFiles};
use crate::sys::deadline;
use crate::text::Name;
pub(crate) use named::{Flags, Hints, SiblingPath};
use rustc_hash::FxHashMap;
use std::io;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};
pub(crate) use surroundings::Surroundings;
pub(crate) use verify::Wanted;

/// How much a place vouches for what it offers.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Trust {
    /// The kernel says that this is the mapped file.
    Handle,
    /// The user says that the file at this path is.
    Path,
    /// The user says that this file is one of the process's.
    Named,
    None,
}

struct Candidate {
    place: String,
    file: io::Result<Blob>,
    trust: Trust,
}

impl Candidate {
    fn new(place: impl Into<String>, file: io::Result<Blob>) -> Self {
        Self { place: place.into(), file, trust: Trust::None }
    }

    fn trusted(self, trust: Trust) -> Self {
        Self { trust, ..self }
    }
}

#[derive(Clone, Copy)]
struct Search<'a> {
    locator: &'a Locator,
    wanted: &'a Wanted<'a>,
    around: &'a Surroundings,
}

type Candidates<'a> = Box<dyn Iterator<Item = Candidate> + 'a>;
type Place = for<'a> fn(Search<'a>) -> Candidates<'a>;

/// The places that the target controls, and then the others, in the order that they are tried.
const TARGET_PLACES: [Place; 4] = [handle::map_files, handle::exe, root::candidates, descriptors::candidates];
const OTHER_PLACES: [Place; 5] =
    [named::candidates, folder::candidates, symfs::candidates, host::candidates, cache::candidates];

pub(crate) struct Found {
    pub elf: Elf,
    pub place: String,
    pub proof: Proof,
}

impl Found {
    pub fn is_from_host(&self) -> bool {
        self.place.starts_with(host::PLACE)
    }
}

/// A binary, the view of the filesystem in which its debug files are looked for, and those it has.
type BinaryKey = (BlobKey, Option<(Name, Name)>, Vec<BlobKey>);

pub(crate) struct Locator {
    pub hints: Arc<Hints>,
    pub cache: PerfCache,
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

    /// Whether this file's device has lately failed to answer. One mount may hold a thousand
    /// mappings, and each must not cost another wait.
    pub fn is_stalled(&self, inode: Option<Inode>) -> bool {
        let since = inode.and_then(|inode| crate::lock(&self.stalled).get(&(inode.major, inode.minor)).copied());
        since.is_some_and(|since| since.elapsed() < Duration::from_secs(300))
    }

    pub fn find(&self, wanted: &Wanted<'_>, around: &Surroundings) -> Result<Found, Miss> {
        let search = Search { locator: self, wanted, around };
        let (mut miss, mut unverified) = (Miss::from(Reason::NotFound), None);
        let in_target =
            TARGET_PLACES.iter().take_while(|_| !self.is_stalled(wanted.inode)).flat_map(|place| place(search));
        let timeouts = deadline::timeouts();
        for Candidate { place, file, trust } in in_target.chain(OTHER_PLACES.iter().flat_map(|place| place(search))) {
            let (reason, result) = match file.map(|file| verify::check(wanted, file, trust)) {
                Ok(Ok((elf, Proof::Unverified))) => {
                    unverified.get_or_insert(Found { elf, place, proof: Proof::Unverified });
                    continue;
                }
                Ok(Ok((elf, proof))) => return Ok(Found { elf, place, proof }),
                Ok(Err(rejection)) => rejection,
                Err(error) => (reason_for(&error), cause(&error)),
            };
            if let Some(inode) = wanted.inode.filter(|_| reason == Reason::TimedOut && deadline::timeouts() > timeouts)
            {
                crate::lock(&self.stalled).insert((inode.major, inode.minor), Instant::now());
                wanted.give_up_on_memory();
            }
            if miss.tried.len() < 16 {
                miss.tried.push(Attempt { place, result });
            }
            miss.reason = [miss.reason, reason].into_iter().max_by_key(|&reason| weight(reason)).unwrap_or(reason);
            // This is the mapped file, so no other place has a better one, short of the user's.
            if matches!(reason, Reason::NotElf | Reason::TooLarge) && self.hints.is_empty() {
                break;
            }
        }
        if self.is_stalled(wanted.inode) {
            miss.reason = Reason::TimedOut;
        }
        unverified.ok_or(miss)
    }

    /// The one `Binary` for `elf`, found at `path`. Debug files beyond `known` are looked for when
    /// they are first needed.
    pub fn binary(&self, elf: Elf, path: &Name, around: &Surroundings, known: DebugFiles) -> Arc<Binary> {
        // What one container offers as a debug file must not name another's code.
        let key = (elf.blob.key(), around.view.clone(), known.iter().map(|file| file.blob.key()).collect());
        if let Some(binary) = crate::lock(&self.binaries).get(&key).and_then(Weak::upgrade) {
            return binary;
        }
        let search = debug::Search::new(&self.hints, &elf, path, around, known);
        let mut binaries = crate::lock(&self.binaries);
        if binaries.len() == binaries.capacity() {
            binaries.retain(|_, binary| binary.strong_count() > 0);
        }
        let slot = binaries.entry(key).or_default();
        slot.upgrade().unwrap_or_else(|| {
            let binary = Binary::new(elf, move || search.run());
            *slot = Arc::downgrade(&binary);
            binary
        })
    }
}

fn reason_for(error: &io::Error) -> Reason {
    match error.kind() {
        io::ErrorKind::PermissionDenied => Reason::Denied,
        io::ErrorKind::TimedOut => Reason::TimedOut,
        _ => Reason::NotFound,
    }
}

/// Of several failures, the one that says most about what to do.
fn weight(reason: Reason) -> usize {
    use Reason::*;
    [NotFound, Mismatch, Denied, Unproven, TimedOut, TooLarge, NotElf]
        .iter()
        .position(|&other| other == reason)
        .unwrap_or(0)
}
