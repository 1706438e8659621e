//! `perfmap-gen pack` and `unpack`: a recording with all that it needs, in one tar file.
//! docs/formats.md describes it.

use super::inject::plan::{Planner, Reach};
use super::inject::usage::Usage;
use super::inject::{self, Summary};
use super::rows::Rows;
use super::{Outcome, cannot_write, is_same_file, print_json, write_output};
use crate::blob::Blob;
use crate::elf::Elf;
use crate::elf::write::{BINARY_DIGEST, SUPPLEMENT, SymbolFile};
use crate::error::{Context, Error, Result, invalid};
use crate::id::{BuildId, Digest};
use crate::log;
use crate::process::recording::{MAIN_PART, Recording, Session, part_number};
use crate::resolve::kernel::{Kernel, KernelFlags};
use crate::resolve::replay::Replay;
use crate::resolve::{Resolver, Settings};
use crate::store::perf_cache::{BINARY, CacheEntry, KALLSYMS, PerfCache, SYMBOLS};
use crate::sys::atomic::{self, Draft, Output};
use crate::sys::fs::Root;
use crate::text::count;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;

const VERSION: u32 = 1;
const MANIFEST: &str = "perfmap-gen-pack.json";
const RECORDING: &str = "perf.data";

#[derive(Serialize, Deserialize)]
struct Manifest {
    version: u32,
    /// The size of every other member, so that a cut-off pack is noticed.
    #[serde(default)]
    members: BTreeMap<String, u64>,
    #[serde(default)]
    entries: Vec<BuildId>,
    kernel_build_id: Option<BuildId>,
}

fn member(id: BuildId, file: &str) -> String {
    format!("cache/{id}/{file}")
}

pub(crate) fn pack(
    resolver: &Resolver,
    input: &Path,
    output: &Path,
    symbols_only: bool,
    json: bool,
) -> Result<Outcome> {
    let (recording, session) = Recording::open(input)?;
    if is_same_file(input, output) {
        return Err(
            Error::usage("the pack would replace the recording").help("give -o another name, such as profile.tar")
        );
    }
    let place = if Output::is_stream(output) { std::env::temp_dir() } else { atomic::folder_of(output).into() };
    let scratch = atomic::temp_dir_in(&place).context(|| cannot_write(output))?;
    let (cache, replay) = (PerfCache::new(Some(scratch.path())), Replay::new(resolver, session));
    let usage = Usage::of(&recording, &replay.session, true)?;
    let mut planner = Planner::new(&cache, Reach::Sampled);
    let edits = planner.plan(&replay, Some(&usage), None)?;
    replay.check_named_files()?;

    let mut members = Vec::new();
    for (index, (name, part)) in recording.parts.iter().enumerate() {
        let rewritten = Draft::new(scratch.path()).and_then(|mut draft| {
            part.rewrite(edits.get(&index).unwrap_or(&Default::default()), draft.file())?;
            Blob::from_file(draft.file().try_clone()?)
        });
        let name = name.as_ref().map_or(RECORDING.into(), |name| format!("{RECORDING}/{}", name.display()));
        members.push((name, rewritten.context(|| cannot_write(output))?));
    }
    let mut entries: Vec<_> = planner.entries.iter().copied().collect();
    entries.sort_by_key(BuildId::to_string);
    let open = |id, file| cache.open(id, file).or_else(|_| resolver.locator.cache.open(id, file)).ok();
    entries.retain(|&id| open(id, SYMBOLS).is_some());
    let files = [SYMBOLS, SUPPLEMENT, BINARY].into_iter().filter(|&file| !(symbols_only && file == BINARY));
    members.extend(
        entries.iter().flat_map(|&id| files.clone().filter_map(move |file| Some((member(id, file), open(id, file)?)))),
    );
    let kernel = Kernel::new(&replay, &KernelFlags::default())?;
    match (usage.kernel > 0).then(|| kernel.kallsyms()) {
        Some(Ok(text)) => members.push((KALLSYMS.into(), Blob::from_bytes(text))),
        Some(Err(reason)) => log::warn(format!("the pack has no kernel symbols: {reason}")),
        None => {}
    }
    let sizes = members.iter().map(|(name, blob)| (name.clone(), blob.len())).collect();
    let manifest = Manifest { version: VERSION, members: sizes, entries, kernel_build_id: kernel.build_id() };
    write_output(output, |out| {
        let mut archive = tar::Builder::new(out);
        for (name, blob) in
            [(MANIFEST.into(), Blob::from_bytes(serde_json::to_vec_pretty(&manifest)?))].into_iter().chain(members)
        {
            let mut header = tar::Header::new_gnu();
            header.set_size(blob.len());
            header.set_mode(0o600);
            header.set_mtime((replay.session.written / crate::sys::clock::SECOND).max(0) as u64);
            archive.append_data(&mut header, name, blob.into_reader())?;
        }
        archive.finish()
    })?;
    let mut rows = Rows::default();
    usage.add_to(&mut rows, &replay);
    let summary: Summary = inject::Summary::new(rows, replay.session.samples, usage.kernel, planner.changed);
    if json && !Output::is_stream(output) {
        print_json(&summary)?
    } else {
        summary.tell(&output.display().to_string())
    }
    Ok(summary.outcome())
}

/// A pack that has been checked. Its members are read in place, and their names are never used as paths.
pub(crate) struct Pack {
    members: BTreeMap<String, Blob>,
    entries: Vec<CacheEntry>,
    kernel_build_id: Option<BuildId>,
}

impl Pack {
    fn is_one(file: &Blob) -> bool {
        file.read(257, 5).is_ok_and(|magic| magic == b"ustar") && !file.read(0, 4).is_ok_and(|start| start == b"PERF")
    }

    pub fn read(file: &Blob) -> io::Result<Self> {
        let (mut members, mut at) = (BTreeMap::new(), 0u64);
        if !Self::is_one(file) {
            return Err(invalid("it is not a tar file (if it is compressed, decompress it first)"));
        }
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
            kernel_build_id: manifest.kernel_build_id,
        })
    }

    fn open(path: &Path) -> Result<Self> {
        let file = if path == Path::new("-") {
            crate::process::recording::spool(&mut io::stdin(), &[])
        } else {
            Root::HOST.open(path)
        };
        let pack = file.and_then(|file| Self::read(&file)).context(|| format!("cannot read {}", path.display()));
        pack.map_err(|error| {
            if error.help.is_none() {
                error.help("copy the pack again, or make it anew with `perfmap-gen pack`")
            } else {
                error
            }
        })
    }

    fn fill(&self, cache: &PerfCache) -> Result<()> {
        let fill = || {
            self.entries.iter().try_for_each(|entry| cache.add_entry(entry, None))?;
            let kernel = self.kernel_build_id.zip(self.members.get(KALLSYMS));
            kernel.map_or(Ok(()), |(id, text)| cache.add_kallsyms(id, &text.read_text()?))
        };
        fill().context(|| format!("cannot write to perf's cache {}", cache.root.display()))
    }

    /// The recording's files, with their names if it is a folder.
    fn parts(&self) -> Vec<(Option<std::path::PathBuf>, Blob)> {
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
    let file = Elf::parse(members.get(&member(id, SYMBOLS))?.clone()).ok()?;
    let digest = file.data_of(BINARY_DIGEST).and_then(|bytes| bytes.try_into().ok()).map(Digest);
    let (mut symbols, binary) = (SymbolFile::reopen(&file)?, members.get(&member(id, BINARY)).cloned());
    let genuine =
        symbols.seal(digest).ok()? == id && binary.as_ref().is_none_or(|binary| binary.digest().ok() == digest);
    genuine.then(|| CacheEntry { id, symbols, binary, supplement: members.get(&member(id, SUPPLEMENT)).cloned() })
}

pub(crate) fn unpack(cache: &PerfCache, input: &Path, output: &Path, json: bool) -> Result<Outcome> {
    if is_same_file(input, output) {
        return Err(
            Error::usage("the recording would replace the pack").help("give -o another name, such as perf.data")
        );
    }
    let pack = Pack::open(input)?;
    let copy = |blob: &Blob, out: &mut dyn Write| blob.for_each_chunk(|chunk| out.write_all(chunk));
    let parts = pack.parts();
    if parts.is_empty() {
        return Err(
            Error::new(format!("{} holds no recording", input.display())).help("make it anew with `perfmap-gen pack`")
        );
    } else if output.is_dir() && parts[0].0.is_none() {
        return Err(Error::usage(format!("{} is a folder", output.display()))
            .help(format!("give -o the recording's name, such as {}", output.join(RECORDING).display())));
    }
    pack.fill(cache)?;
    if let [(None, file)] = &parts[..] {
        write_output(output, |out| copy(file, out))?;
    } else {
        let folder = atomic::temp_dir_in(atomic::folder_of(output)).context(|| cannot_write(output))?;
        for (name, file) in &parts {
            write_output(&folder.path().join(name.as_deref().unwrap_or(MAIN_PART.as_ref())), |out| copy(file, out))?;
        }
        std::fs::rename(folder.path(), output).context(|| cannot_write(output))?;
    }
    if json && !Output::is_stream(output) {
        let summary = serde_json::json!({ "output": output.to_string_lossy(), "cache": cache.root.to_string_lossy(), "symbol_files": pack.entries.len() });
        return print_json(&summary).map(|()| Outcome::Complete);
    }
    log::info(format!(
        "wrote {}, and {} to {}",
        output.display(),
        count(pack.entries.len(), "symbol file"),
        cache.root.display()
    ));
    Ok(Outcome::Complete)
}

/// A recording or a pack, and a resolver that can reach what the pack holds.
pub(super) struct Source {
    pub resolver: Resolver,
    pub recording: Recording,
    _cache: Option<tempfile::TempDir>,
}

impl Source {
    pub fn open(settings: &Settings, input: &Path) -> Result<(Self, Session)> {
        if !Root::HOST.open(input).is_ok_and(|file| Pack::is_one(&file)) {
            let (recording, session) = Recording::open(input)?;
            return Ok((Self { resolver: Resolver::new(settings)?, recording, _cache: None }, session));
        }
        let (pack, place) = (Pack::open(input)?, std::env::temp_dir());
        let cache = atomic::temp_dir_in(&place).context(|| cannot_write(&place))?;
        let resolver = Resolver::new(&Settings { buildid_dir: Some(cache.path().into()), ..settings.clone() })?;
        pack.fill(&resolver.locator.cache)?;
        let (recording, session) = Recording::from_files(&input.display().to_string(), pack.parts())?;
        Ok((Self { resolver, recording, _cache: Some(cache) }, session))
    }
}
