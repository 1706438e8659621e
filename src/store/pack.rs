//! Recordings with all that they need, in one tar file. docs/formats.md describes it.

use super::archive::{self, TarIndex};
use super::compression;
use super::decompress::decompressed;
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
use std::io::{BufReader, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};

/// A pack of one recording has the first version, and one of several the second.
const SINGLE_VERSION: u32 = 1;
const SERIES_VERSION: u32 = 2;

/// The most that is read to learn what time a pack covers.
const LARGEST_QUICK_MANIFEST: u64 = 16 << 20;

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
    /// The file name that each of several recordings had.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    recordings: Vec<String>,
    /// The time that the recordings cover, in nanoseconds since the epoch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    span: Option<Range<i64>>,
}

impl Manifest {
    fn parse(file: &Blob) -> io::Result<Self> {
        let manifest: Self = serde_json::from_slice(&file.read_text()?)
            .map_err(|error| invalid(format!("its manifest is damaged ({error})")))?;
        let version = manifest.version;
        if !matches!(version, SINGLE_VERSION | SERIES_VERSION) {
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

/// The member that is one of several recordings, or the directory that has its files.
fn recording_member(index: usize) -> String {
    format!("recordings/{index}")
}

/// The members that have the symbols of several recordings' kernels start so, and end with a build ID.
const KERNELS: &str = "kernels/";

/// One of a pack's recordings.
pub(crate) struct PackedRecording {
    /// The name that its file had, if the pack has several.
    pub name: String,
    /// Its files, with their names if it is a directory.
    pub parts: Vec<(Option<PathBuf>, Blob)>,
}

/// What goes into a pack.
#[derive(Default)]
pub(crate) struct Contents {
    pub recordings: Vec<PackedRecording>,
    /// The files of each entry for perf's cache, by their names in the pack.
    pub entry_files: BTreeMap<String, Blob>,
    pub entries: Vec<BuildId>,
    /// The build ID of each kernel that the recordings have, with its symbols if they are needed.
    pub kernels: Vec<(Option<BuildId>, Option<Blob>)>,
    /// Those of the last recording. Each recording carries its own too.
    pub containers: Containers,
    pub span: Option<Range<i64>>,
    /// When the last recording was made, in seconds since the epoch.
    pub time: u64,
}

impl Contents {
    pub fn write(self, out: &mut dyn Write) -> io::Result<()> {
        let members = self.members();
        let mut manifest = Manifest {
            version: SINGLE_VERSION,
            members: members
                .iter()
                .map(|(name, blob)| (name.clone(), blob.len()))
                .collect(),
            entries: self.entries,
            kernel_build_id: None,
            containers: Containers::new(),
            recordings: Vec::new(),
            span: self.span,
        };
        if self.recordings.len() == 1 {
            manifest.kernel_build_id = self.kernels.first().and_then(|(id, _)| *id);
            manifest.containers = self.containers;
        } else {
            manifest.version = SERIES_VERSION;
            manifest.recordings = self.recordings.into_iter().map(|it| it.name).collect();
        }
        let manifest = Blob::from_bytes(serde_json::to_vec_pretty(&manifest)?);
        let mut archive = tar::Builder::new(out);
        append(&mut archive, MANIFEST, manifest, self.time)?;
        for (name, content) in members {
            append(&mut archive, &name, content, self.time)?;
        }
        archive.finish()
    }

    /// All the members but the manifest, in their order.
    fn members(&self) -> Vec<(String, Blob)> {
        let is_single = self.recordings.len() == 1;
        let mut members = Vec::new();
        for (index, recording) in self.recordings.iter().enumerate() {
            let member = if is_single {
                RECORDING.into()
            } else {
                recording_member(index)
            };
            for (file_name, content) in &recording.parts {
                let name = match file_name {
                    Some(file_name) => format!("{member}/{}", file_name.display()),
                    None => member.clone(),
                };
                members.push((name, content.clone()));
            }
        }
        members.extend(self.entry_files.clone());
        for kernel in &self.kernels {
            match kernel {
                (_, Some(kallsyms)) if is_single => {
                    members.push((KALLSYMS.into(), kallsyms.clone()))
                }
                (Some(id), Some(kallsyms)) => {
                    members.push((format!("{KERNELS}{id}"), kallsyms.clone()))
                }
                _ => {}
            }
        }
        members
    }
}

/// What the start of a pack says of it.
pub(crate) struct PackPreview {
    /// The time that its recordings cover, in nanoseconds since the epoch.
    pub span: Option<Range<i64>>,
}

impl PackPreview {
    /// `None` unless the file starts with a pack's manifest. Nothing after that is read.
    pub fn of(file: &Blob) -> Option<Self> {
        let mut input = decompressed(file.clone().into_reader()).ok()?;
        let mut block = [0; archive::BLOCK as usize];
        input.read_exact(&mut block).ok()?;
        let header = tar::Header::from_byte_slice(&block);
        if !header.path_bytes().ends_with(MANIFEST.as_bytes()) {
            return None;
        }
        let text = input.take(header.entry_size().ok()?.min(LARGEST_QUICK_MANIFEST));
        // A manifest that is damaged is reported when the pack is read.
        let manifest: Option<Manifest> = serde_json::from_reader(BufReader::new(text)).ok();
        Some(Self {
            span: manifest.and_then(|manifest| manifest.span),
        })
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
    kernel_build_id: Option<BuildId>,
    /// Empty for a pack of one recording.
    recording_names: Vec<String>,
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
            Err(error) if error.help.is_none() => Err(error
                .help("if it is a pack, copy it again, or make it again with `perfmap-gen pack`")),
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
            recording_names: manifest.recordings,
        })
    }

    /// Adds its entries and its kernels' symbols to perf's cache.
    pub fn fill(&self, cache: &PerfCache) -> Result<()> {
        for entry in &self.entries {
            cache.add_entry(entry, None).context(|| cache.failure())?;
        }
        for (id, kallsyms) in self.kernels() {
            cache
                .add_kallsyms(id, kallsyms)
                .context(|| cache.failure())?;
        }
        Ok(())
    }

    /// The kernels whose symbols it has.
    pub fn kernels(&self) -> Vec<(BuildId, &Blob)> {
        let mut kernels = Vec::from_iter(self.kernel_build_id.zip(self.members.get(KALLSYMS)));
        for (member, kallsyms) in &self.members {
            if let Some(id) = member.strip_prefix(KERNELS)
                && let Ok(id) = id.parse()
            {
                kernels.push((id, kallsyms));
            }
        }
        kernels
    }

    pub fn recordings(&self) -> Vec<PackedRecording> {
        if self.recording_names.is_empty() {
            return vec![PackedRecording {
                name: String::new(),
                parts: self.parts(RECORDING),
            }];
        }
        let mut recordings = Vec::new();
        for (index, name) in self.recording_names.iter().enumerate() {
            recordings.push(PackedRecording {
                name: name.clone(),
                parts: self.parts(&recording_member(index)),
            });
        }
        recordings
    }

    /// The files of the recording that is the member `recording`, or that has its files below that.
    fn parts(&self, recording: &str) -> Vec<(Option<PathBuf>, Blob)> {
        if let Some(file) = self.members.get(recording) {
            return vec![(None, file.clone())];
        }
        let directory = format!("{recording}/");
        let mut parts = Vec::new();
        for (member, content) in self.members.range(directory.clone()..) {
            let Some(name) = member.strip_prefix(&directory) else {
                break;
            };
            if name == MAIN_PART || part_number(name).is_some() {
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
    let index = TarIndex::read(&mut file.clone())?;
    archive::check_padding(file.slice(index.end, u64::MAX).into_reader())?;
    Ok(index.members_in(file))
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
