//! A recording with all that it needs, in one tar file. docs/formats.md describes it.

use super::archive::{self, TarIndex};
use super::compression;
use super::decompress::is_compressed;
use super::perf_cache::{CacheEntry, KALLSYMS, PerfCache};
use crate::base::error::{Context, Result, invalid};
use crate::base::id::BuildId;
use crate::perfdata::recording::{Containers, MAIN_PART, part_number, spool};
use crate::symbols::elf::Elf;
use crate::symbols::elf::write::described;
use crate::sys::blob::Blob;
use crate::sys::fs::Root;
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

const VERSION: u32 = 1;
const MANIFEST: &str = "perfmap-gen-pack.json";
/// The member that is the recording, or the directory that has the recording's files.
pub(crate) const RECORDING: &str = "perf.data";

/// The first member of a pack.
#[derive(Serialize, Deserialize)]
struct Manifest {
    version: u32,
    /// The size of every other member, so that a cut-off pack is noticed.
    #[serde(default)]
    members: BTreeMap<String, u64>,
    /// The entries that it has for perf's cache.
    #[serde(default)]
    entries: Vec<BuildId>,
    kernel_build_id: Option<BuildId>,
    #[serde(default, skip_serializing_if = "Containers::is_empty")]
    containers: Containers,
}

impl Manifest {
    fn parse(file: &Blob) -> io::Result<Self> {
        let manifest: Self = serde_json::from_slice(&file.read_text()?)
            .map_err(|error| invalid(format!("its manifest is damaged ({error})")))?;
        let version = manifest.version;
        if version != VERSION {
            return Err(invalid(format!(
                "it has format version {version}, which needs a newer perfmap-gen"
            )));
        }
        Ok(manifest)
    }

    fn check_sizes(&self, members: &BTreeMap<String, Blob>) -> io::Result<()> {
        for (name, &size) in &self.members {
            if members.get(name).map(Blob::len) != Some(size) {
                return Err(invalid(format!(
                    "it is cut short: {name} is not there whole"
                )));
            }
        }
        Ok(())
    }
}

/// The name in a pack of one file of a cache entry.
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
        let sizes = self
            .members
            .iter()
            .map(|(name, blob)| (name.clone(), blob.len()));
        let manifest = Manifest {
            version: VERSION,
            members: sizes.collect(),
            entries: self.entries,
            kernel_build_id: self.kernel_build_id,
            containers: self.containers,
        };
        let manifest = Blob::from_bytes(serde_json::to_vec_pretty(&manifest)?);
        let mut archive = tar::Builder::new(out);
        append(&mut archive, MANIFEST, manifest, self.time)?;
        for (name, content) in self.members {
            append(&mut archive, &name, content, self.time)?;
        }
        archive.finish()
    }
}

fn append(
    archive: &mut tar::Builder<impl Write>,
    name: &str,
    content: Blob,
    time: u64,
) -> io::Result<()> {
    let mut header = tar::Header::new_gnu();
    header.set_size(content.len());
    header.set_mode(0o600);
    header.set_mtime(time);
    archive.append_data(&mut header, name, content.into_reader())
}

/// A pack that has been checked. Its members are read in place, and their names are never used as paths.
pub(crate) struct Pack {
    members: BTreeMap<String, Blob>,
    pub entries: Vec<CacheEntry>,
    pub containers: Containers,
    pub kernel_build_id: Option<BuildId>,
}

impl Pack {
    /// Whether a file starts as a pack does, and so is no plain recording.
    pub fn is_one(file: &Blob) -> bool {
        archive::is_tar(file) || is_compressed(file)
    }

    /// Opens the pack at `path`, or the one on standard input for `-`.
    pub fn open(path: &Path) -> Result<Self> {
        let file = if path == Path::new("-") {
            spool(&mut io::stdin(), &[])
        } else {
            Root::HOST.open(path)
        };
        let pack = file.and_then(|file| Self::read(&file));
        match pack.context(|| format!("cannot read {}", path.display())) {
            Err(error) if error.help.is_none() => {
                Err(error.help("copy the pack again, or make it again with `perfmap-gen pack`"))
            }
            result => result,
        }
    }

    pub fn read(file: &Blob) -> io::Result<Self> {
        let mut members = read_members(file)?;
        let Some(manifest) = members.remove(MANIFEST) else {
            return Err(invalid(
                "it is a tar file, but not one from `perfmap-gen pack`",
            ));
        };
        let manifest = Manifest::parse(&manifest)?;
        manifest.check_sizes(&members)?;
        members.retain(|name, _| manifest.members.contains_key(name));

        let distinct_ids: FxHashSet<_> = manifest.entries.into_iter().collect();
        let mut entries = Vec::new();
        for id in distinct_ids {
            let Some(entry) = verified_entry(&members, id) else {
                return Err(invalid(format!(
                    "the content of its entry {id} is not what that ID says"
                )));
            };
            entries.push(entry);
        }
        Ok(Self {
            members,
            entries,
            containers: manifest.containers,
            kernel_build_id: manifest.kernel_build_id,
        })
    }

    /// Adds its entries and its kernel's symbols to perf's cache.
    pub fn fill(&self, cache: &PerfCache) -> Result<()> {
        for entry in &self.entries {
            cache.add_entry(entry, None).context(|| cache.failure())?;
        }
        if let Some(id) = self.kernel_build_id
            && let Some(kallsyms) = self.members.get(KALLSYMS)
        {
            cache
                .add_kallsyms(id, kallsyms)
                .context(|| cache.failure())?;
        }
        Ok(())
    }

    /// The recording's files, with their names if it is a directory.
    pub fn parts(&self) -> Vec<(Option<PathBuf>, Blob)> {
        if let Some(file) = self.members.get(RECORDING) {
            return vec![(None, file.clone())];
        }
        let mut parts = Vec::new();
        for (member, content) in &self.members {
            if let Some(name) = part_name(member) {
                parts.push((Some(name.into()), content.clone()));
            }
        }
        parts
    }
}

/// The regular files in a tar file, which may be compressed.
fn read_members(file: &Blob) -> io::Result<BTreeMap<String, Blob>> {
    if is_compressed(file) {
        return compression::expand(file);
    }
    if !archive::is_tar(file) {
        return Err(invalid(
            "it is not a tar file (if it is compressed other than by zstd, gzip or xz, decompress it first)",
        ));
    }
    Ok(TarIndex::read(&mut file.clone())?.members_in(file))
}

/// A member's name within the recording's directory, if it is one that perf gives its files.
fn part_name(member: &str) -> Option<&str> {
    let name = member.strip_prefix(RECORDING)?.strip_prefix('/')?;
    (name == MAIN_PART || part_number(name).is_some()).then_some(name)
}

/// The entry for `id`, if that ID follows from its content. So a pack cannot plant names under another's ID.
fn verified_entry(members: &BTreeMap<String, Blob>, id: BuildId) -> Option<CacheEntry> {
    let entry = CacheEntry::read(id, |file| members.get(&member(id, file)).cloned())?;
    let expected_digest = described(&Elf::parse(entry.symbols.bytes.clone()).ok()?);
    if let Some(binary) = &entry.binary
        && binary.digest().ok() != expected_digest
    {
        return None;
    }
    Some(entry)
}
