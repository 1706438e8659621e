//! The sources of debug files that take seconds or more: archives and debuginfod servers.
//!
//! A scan must not wait for them, and most mapped binaries are never sampled. So while perf records they are not used
//! at all, and afterwards only for the binaries that the recording needs.

use super::archives::{GivenArchive, WantedFile};
use super::debuginfod;
use crate::base::id::BuildId;
use crate::base::packaging::Packaging;
use crate::base::sync::lock;
use crate::base::text::Name;
use crate::symbols::LazyPackaging;
use rustc_hash::FxHashMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

/// A value of `--debuginfod`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum DebugServer {
    /// The public server of each binary's distribution.
    Distribution,
    Url(String),
}

/// The binaries that a recording needs, by build ID. All those that have none count as one.
pub(crate) type NeededBinaries = FxHashMap<Option<BuildId>, Packaging>;

#[derive(Default)]
pub(crate) struct SlowSources {
    pub(super) archives: Vec<GivenArchive>,
    pub(super) servers: Vec<DebugServer>,
    /// `None` if they are used for any binary.
    needed: Mutex<Option<NeededBinaries>>,
}

/// The slow sources, for one binary that may use them.
pub(super) struct SlowSearch<'a> {
    sources: &'a SlowSources,
    binary: Name,
    distribution_server: Option<&'static str>,
}

impl SlowSources {
    pub fn is_empty(&self) -> bool {
        self.archives.is_empty() && !self.has_servers()
    }

    pub(super) fn has_servers(&self) -> bool {
        !self.servers.is_empty() || !debuginfod::default_servers().is_empty()
    }

    pub(super) fn asks_distributions(&self) -> bool {
        self.servers.contains(&DebugServer::Distribution)
    }

    pub fn use_only_for(&self, needed: NeededBinaries) {
        *lock(&self.needed) = Some(needed);
    }

    pub fn use_for_all(&self) {
        *lock(&self.needed) = None;
    }

    /// `None` if they are not to be used for the binary with this build ID.
    pub(super) fn for_binary(
        &self,
        id: Option<BuildId>,
        name: Name,
        packaging: &LazyPackaging,
    ) -> Option<SlowSearch<'_>> {
        // A recording may know the packaging of a binary whose root has gone.
        let recorded = match &*lock(&self.needed) {
            Some(needed) => Some(needed.get(&id)?.debuginfod_server()),
            None => None,
        };
        let mut distribution_server = None;
        if self.asks_distributions() {
            distribution_server = recorded.unwrap_or_else(|| packaging.debuginfod_server());
        }
        Some(SlowSearch {
            sources: self,
            binary: name,
            distribution_server,
        })
    }
}

impl SlowSearch<'_> {
    /// The files in the archives that may be the `wanted` one. Archives that are unpacked already come first.
    pub fn in_archives(&self, wanted: WantedFile<'_>) -> impl Iterator<Item = &Path> {
        let mut archives: Vec<_> = self.sources.archives.iter().collect();
        archives.sort_by_key(|archive| !archive.is_unpacked());
        archives
            .into_iter()
            .flat_map(move |archive| archive.find(wanted))
    }

    /// Where the file with this build ID is in debuginfod's cache, after downloading it if need be.
    pub fn fetch(&self, id: BuildId) -> Option<PathBuf> {
        let mut given = Vec::new();
        for server in &self.sources.servers {
            if let DebugServer::Url(url) = server {
                given.push(url.as_str());
            }
        }
        debuginfod::fetch(id, &self.binary, &given, self.distribution_server)
    }
}
