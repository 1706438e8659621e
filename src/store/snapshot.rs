//! A process's history as it is stored. docs/formats.md describes it.

use crate::error::invalid;
use crate::history::{History, Identity, Seen};
use crate::id::Digest;
use serde::{Deserialize, Serialize};
use std::io;

pub(crate) const VERSION: u32 = 1;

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
    /// Its regions refer to `binaries` by index.
    #[serde(flatten)]
    pub history: History<usize>,
    pub binaries: Vec<SavedBinary>,
    /// A whole copy of its JIT map, with no times. It is read, and no longer written.
    pub jit_map: Option<Digest>,
}

impl Snapshot {
    pub fn new(process: Identity) -> Self {
        Self { version: VERSION, history: History::new(process), binaries: Vec::new(), jit_map: None }
    }

    /// The error is `Unsupported` for another version's, and `InvalidData` for a damaged one.
    pub fn parse(bytes: &[u8]) -> io::Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let snapshot =
            serde_json::from_slice::<Self>(bytes).map_err(|error| invalid(format!("it is damaged ({error})")));
        let version = snapshot
            .as_ref()
            .map(|snapshot| snapshot.version)
            .or(serde_json::from_slice(bytes).map(|only: Versioned| only.version));
        if let Some(version) = version.ok().filter(|&version| version != VERSION) {
            let message = format!("it has format version {version}, which needs a newer perfmap-gen");
            return Err(io::Error::new(io::ErrorKind::Unsupported, message));
        }
        let snapshot = snapshot?;
        let sound = |seen: &Seen<usize>| {
            let known =
                seen.region.outcome.as_ref().map_or(true, |placement| placement.binary < snapshot.binaries.len());
            known && seen.first <= seen.last && seen.last < snapshot.history.looks.len()
        };
        if snapshot.history.regions.iter().all(sound) {
            Ok(snapshot)
        } else {
            Err(invalid("it is damaged (an index is out of range)"))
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
}
