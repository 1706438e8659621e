//! What was seen of a process. docs/formats.md describes the stored form.

use crate::addr::{FileOffset, ProcessAddr};
use crate::id::{Digest, Pid, ProcessId};
use crate::process::maps::Mapping;
use crate::reason::Miss;
use crate::text::Name;
use serde::{Deserialize, Serialize};
use std::collections::HashMap;

pub(crate) const VERSION: u32 = 1;
/// A stub that is reused for days must not make each save slower than the last. The oldest go first.
const MOST_SIGHTINGS: usize = 4096;

/// How a file was shown to be the mapped one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Proof {
    /// The kernel handed us the mapped file itself.
    Handle,
    Inode,
    BuildId,
    /// Its bytes are the bytes in memory.
    Content,
    /// It lies where the same binary's other pages are.
    Position,
    /// The user named it, its segments fit, and nothing more could be checked.
    Unverified,
}

impl Proof {
    pub fn name(self) -> &'static str {
        ["open handle", "inode", "build ID", "content", "position", "nothing"][self as usize]
    }
}

/// Where in which binary some mapped code is. `B` is the binary, or what stands for it in a file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Placement<B> {
    pub binary: B,
    /// The offset of the code's first byte.
    pub offset: FileOffset,
    /// The path to show, which may not be one to open.
    pub name: Name,
    /// Where the binary was found.
    pub place: String,
    pub proof: Proof,
    /// Whether the process has this file at the mapping's path, which is where perf looks.
    pub in_root: bool,
    /// The generation of its inode, or 0.
    pub generation: u64,
}

impl<B> Placement<B> {
    pub fn new(binary: B, offset: FileOffset, name: Name, place: impl Into<String>, proof: Proof) -> Self {
        Self { binary, offset, name, place: place.into(), proof, in_root: false, generation: 0 }
    }

    pub fn with<C>(&self, binary: C, offset: FileOffset) -> Placement<C> {
        let Self { name, place, proof, in_root, generation, .. } = self;
        Placement {
            binary,
            offset,
            name: name.clone(),
            place: place.clone(),
            proof: *proof,
            in_root: *in_root,
            generation: *generation,
        }
    }
}

/// Some executable memory, and what is known of it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Region<B> {
    pub mapping: Mapping,
    pub outcome: Result<Placement<B>, Miss>,
}

impl<B> Region<B> {
    pub fn try_map<C, E>(&self, convert: impl FnOnce(&B) -> Result<C, E>) -> Result<Region<C>, E> {
        let outcome = match &self.outcome {
            Ok(placement) => Ok(placement.with(convert(&placement.binary)?, placement.offset)),
            Err(miss) => Err(miss.clone()),
        };
        Ok(Region { mapping: self.mapping.clone(), outcome })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub id: ProcessId,
    /// Its pid in each namespace, outermost first.
    pub nested_pids: Vec<Pid>,
    pub comm: Name,
    pub container: Option<String>,
    /// For a gVisor stub, its sentry.
    pub sentry: Option<ProcessId>,
    /// For a systrap worker, the stub whose memory it shares and whose snapshot has the regions.
    pub leader: Option<ProcessId>,
}

/// One look at a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Sighting {
    /// CLOCK_MONOTONIC_RAW.
    pub time: i64,
    /// How far perf's clock was ahead of that, where it was worth measuring.
    pub perf_offset: Option<i64>,
    /// The address of the vDSO, or of gVisor's stub code. It is random and fixed at exec, so it
    /// tells this address space from every other that has had the pid, on any machine.
    pub anchor: Option<ProcessAddr>,
}

/// A region, and the run of sightings in which it was there.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Lifetime<B> {
    #[serde(flatten)]
    pub region: Region<B>,
    pub first: usize,
    pub last: usize,
}

/// A binary's files in the store.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct SavedBinary {
    pub file: Digest,
    pub debug: Vec<Digest>,
    pub supplement: Option<Digest>,
    pub split: Vec<Digest>,
    pub perf_finds_debug: bool,
}

impl SavedBinary {
    pub fn debug_files(&self) -> impl Iterator<Item = &Digest> {
        self.debug.iter().chain(&self.supplement).chain(&self.split)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    pub version: u32,
    pub process: Identity,
    pub sightings: Vec<Sighting>,
    pub binaries: Vec<SavedBinary>,
    /// Each refers to `binaries` by index.
    pub regions: Vec<Lifetime<usize>>,
    /// The JIT map in its container, or the one that was merged.
    pub jit_map: Option<Digest>,
}

impl Snapshot {
    pub fn new(process: Identity) -> Self {
        let (sightings, binaries, regions) = Default::default();
        Self { version: VERSION, process, sightings, binaries, regions, jit_map: None }
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let snapshot = serde_json::from_slice::<Self>(bytes).map_err(|error| format!("it is damaged ({error})"));
        let version = snapshot
            .as_ref()
            .map(|snapshot| snapshot.version)
            .or(serde_json::from_slice(bytes).map(|only: Versioned| only.version));
        if let Some(version) = version.ok().filter(|&version| version != VERSION) {
            return Err(format!("it has format version {version}, which needs a newer perfmap-gen"));
        }
        let snapshot = snapshot?;
        let sound = |life: &Lifetime<usize>| {
            let known =
                life.region.outcome.as_ref().map_or(true, |placement| placement.binary < snapshot.binaries.len());
            known && life.first <= life.last && life.last < snapshot.sightings.len()
        };
        if snapshot.regions.iter().all(sound) {
            Ok(snapshot)
        } else {
            Err("it is damaged (an index is out of range)".into())
        }
    }

    pub fn objects(&self) -> impl Iterator<Item = Digest> {
        let files = self.binaries.iter().flat_map(|saved| [&saved.file].into_iter().chain(saved.debug_files()));
        files.copied().chain(self.jit_map)
    }

    pub fn index_of(&mut self, binary: SavedBinary) -> usize {
        self.binaries.iter().position(|known| *known == binary).unwrap_or_else(|| {
            self.binaries.push(binary);
            self.binaries.len() - 1
        })
    }

    /// Adds a sighting. One that shows nothing new is dropped, unless the kernel reported a change:
    /// then the same pages were mapped anew, and only the time tells the two records apart.
    pub fn add(&mut self, sighting: Sighting, regions: Vec<Region<usize>>, remapped: bool) {
        let now = self.sightings.len();
        let previous = self.regions.iter().enumerate().filter(|(_, life)| life.last + 1 == now);
        let previous: HashMap<_, _> = previous.map(|(index, life)| (life.region.mapping.span, index)).collect();
        let continued = |region: &Region<usize>| {
            previous.get(&region.mapping.span).copied().filter(|&index| self.regions[index].region == *region)
        };
        let continued: Vec<_> = regions.iter().map(continued).collect();
        let same_space = self.sightings.last().is_some_and(|last| last.anchor == sighting.anchor);
        if same_space && !remapped && previous.len() == regions.len() && continued.iter().all(Option::is_some) {
            return;
        }
        self.sightings.push(sighting);
        for (region, continued) in regions.into_iter().zip(continued) {
            match continued {
                Some(index) => self.regions[index].last = now,
                None => self.regions.push(Lifetime { region, first: now, last: now }),
            }
        }
        if self.sightings.len() > MOST_SIGHTINGS {
            let dropped = MOST_SIGHTINGS / 4;
            self.sightings.drain(..dropped);
            self.regions.retain(|life| life.last >= dropped);
            for life in &mut self.regions {
                (life.first, life.last) = (life.first.saturating_sub(dropped), life.last - dropped);
            }
        }
    }
}
