//! A recording with all that it needs, in one tar file. docs/formats.md describes it.

use super::compression::Compression;
use super::perf_cache::{CacheEntry, KALLSYMS, PerfCache};
use crate::blob::Blob;
use crate::elf::Elf;
use crate::elf::write::described;
use crate::error::{Context, Result, invalid};
use crate::id::BuildId;
use crate::recording::{Containers, MAIN_PART, part_number};
use crate::sys::fs::Root;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;

const VERSION: u32 = 1;
const MANIFEST: &str = "perfmap-gen-pack.json";
pub(crate) const RECORDING: &str = "perf.data";

#[derive(Serialize, Deserialize)]
struct Manifest {
    version: u32,
    /// The size of every other member, so that a cut-off pack is noticed.
    #[serde(default)]
    members: BTreeMap<String, u64>,
    #[serde(default)]
    entries: Vec<BuildId>,
    kernel_build_id: Option<BuildId>,
    #[serde(default, skip_serializing_if = "Containers::is_empty")]
    containers: Containers,
}

pub(crate) fn member(id: BuildId, file: &str) -> String {
    format!("cache/{id}/{file}")
}

/// What goes into a pack.
pub(crate) struct Contents {
    pub members: Vec<(String, Blob)>,
    pub entries: Vec<BuildId>,
    pub kernel_build_id: Option<BuildId>,
    pub containers: Containers,
    /// When the recording was made, in seconds since the epoch.
    pub time: u64,
}

impl Contents {
    pub fn write(self, out: &mut dyn Write) -> io::Result<()> {
        let Self { members, entries, kernel_build_id, containers, time } = self;
        let sizes = members.iter().map(|(name, blob)| (name.clone(), blob.len())).collect();
        let manifest = serde_json::to_vec_pretty(&Manifest {
            version: VERSION,
            members: sizes,
            entries,
            kernel_build_id,
            containers,
        })?;
        let mut archive = tar::Builder::new(out);
        for (name, blob) in [(MANIFEST.into(), Blob::from_bytes(manifest))].into_iter().chain(members) {
            let mut header = tar::Header::new_gnu();
            header.set_size(blob.len());
            header.set_mode(0o600);
            header.set_mtime(time);
            archive.append_data(&mut header, name, blob.into_reader())?;
        }
        archive.finish()
    }
}

/// A pack that has been checked. Its members are read in place, and their names are never used as paths.
pub(crate) struct Pack {
    members: BTreeMap<String, Blob>,
    pub entries: Vec<CacheEntry>,
    pub containers: Containers,
    pub kernel_build_id: Option<BuildId>,
}

impl Pack {
    pub fn is_one(file: &Blob) -> bool {
        let is_tar = file.read(257, 5).is_ok_and(|magic| magic == b"ustar");
        (is_tar && !file.read(0, 4).is_ok_and(|start| start == b"PERF")) || Compression::of_content(file).is_some()
    }

    pub fn read(file: &Blob) -> io::Result<Self> {
        let (mut members, mut at) = (BTreeMap::new(), 0u64);
        if !Self::is_one(file) {
            return Err(invalid(
                "it is not a tar file (if it is compressed other than by zstd or gzip, decompress it first)",
            ));
        }
        let file = &Compression::of_content(file).map_or_else(|| Ok(file.clone()), |method| method.expand(file))?;
        // Header by header, since the crate's reader would load a long name of any size.
        while let Some(block) = file.read(at, 512).ok().filter(|block| block.iter().any(|&byte| byte != 0)) {
            let header = tar::Header::from_byte_slice(&block);
            let (size, name) = (header.entry_size()?, String::from_utf8_lossy(&header.path_bytes()).into_owned());
            if header.entry_type().is_file() {
                members.insert(name.trim_start_matches("./").to_owned(), file.slice(at + 512, size));
            }
            at = at.saturating_add(512).saturating_add(size.checked_next_multiple_of(512).unwrap_or(u64::MAX));
        }
        let manifest =
            members.remove(MANIFEST).ok_or_else(|| invalid("it is a tar file, but not one from `perfmap-gen pack`"))?;
        let manifest: Manifest = serde_json::from_slice(&manifest.read_text()?)
            .map_err(|error| invalid(format!("its manifest is damaged ({error})")))?;
        if manifest.version != VERSION {
            return Err(invalid(format!(
                "it has format version {}, which needs a newer perfmap-gen",
                manifest.version
            )));
        }
        if let Some((name, _)) =
            manifest.members.iter().find(|(name, size)| members.get(*name).is_none_or(|blob| blob.len() != **size))
        {
            return Err(invalid(format!("it is cut short: {name} is not there whole")));
        }
        members.retain(|name, _| manifest.members.contains_key(name));
        let unique: rustc_hash::FxHashSet<_> = manifest.entries.into_iter().collect();
        let entry = |id| {
            entry(&members, id)
                .ok_or_else(|| invalid(format!("the content of its entry {id} is not what that ID says")))
        };
        Ok(Self {
            entries: unique.into_iter().map(entry).collect::<io::Result<_>>()?,
            members,
            containers: manifest.containers,
            kernel_build_id: manifest.kernel_build_id,
        })
    }

    pub fn open(path: &Path) -> Result<Self> {
        let file =
            if path == Path::new("-") { crate::recording::spool(&mut io::stdin(), &[]) } else { Root::HOST.open(path) };
        let pack = file.and_then(|file| Self::read(&file)).context(|| format!("cannot read {}", path.display()));
        pack.map_err(|error| {
            if error.help.is_none() {
                error.help("copy the pack again, or make it anew with `perfmap-gen pack`")
            } else {
                error
            }
        })
    }

    pub fn fill(&self, cache: &PerfCache) -> Result<()> {
        let fill = || {
            self.entries.iter().try_for_each(|entry| cache.add_entry(entry, None))?;
            let kernel = self.kernel_build_id.zip(self.members.get(KALLSYMS));
            kernel.map_or(Ok(()), |(id, text)| cache.add_kallsyms(id, text))
        };
        fill().context(|| cache.failure())
    }

    /// The recording's files, with their names if it is a folder.
    pub fn parts(&self) -> Vec<(Option<std::path::PathBuf>, Blob)> {
        let in_folder = self.members.iter().filter_map(|(name, blob)| {
            let name = name
                .strip_prefix(RECORDING)?
                .strip_prefix('/')
                .filter(|&name| name == MAIN_PART || part_number(name).is_some())?;
            Some((Some(name.into()), blob.clone()))
        });
        self.members.get(RECORDING).map_or_else(|| in_folder.collect(), |file| vec![(None, file.clone())])
    }
}

/// An entry whose ID follows from its content, so that a pack cannot plant names under another's ID.
fn entry(members: &BTreeMap<String, Blob>, id: BuildId) -> Option<CacheEntry> {
    let entry = CacheEntry::read(id, |file| members.get(&member(id, file)).cloned())?;
    let digest = described(&Elf::parse(entry.symbols.bytes.clone()).ok()?);
    entry.binary.as_ref().is_none_or(|binary| binary.digest().ok() == digest).then_some(entry)
}
