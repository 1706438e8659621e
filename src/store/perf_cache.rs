//! perf's build-ID cache.
//!
//! Our entries go under IDs derived from their content, never under a binary's own build ID: a
//! container chooses that, and could claim the ID of the host's libc.

use crate::blob::Blob;
use crate::elf::Elf;
use crate::elf::write::{SUPPLEMENT, SymbolFile};
use crate::id::BuildId;
use crate::perfdata::features::KERNEL;
use crate::sys::atomic::{Draft, create_private_dir};
use crate::sys::fs::Root;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

/// What messages call it.
pub(crate) const PLACE: &str = "perf's cache";
/// The folder of our entries.
pub(crate) const OURS: &str = "perfmap-gen";
/// The untouched binary, which perf disassembles and unwinds with.
pub(crate) const BINARY: &str = "elf";
/// The file that perf takes symbols and source lines from.
pub(crate) const SYMBOLS: &str = "debug";
pub(crate) const KALLSYMS: &str = "kallsyms";

pub(crate) struct PerfCache {
    pub root: PathBuf,
    /// Whether perf has to be told where it is.
    pub was_given: bool,
}

/// A binary's entry, ready to be written.
pub(crate) struct CacheEntry {
    pub id: BuildId,
    pub symbols: SymbolFile,
    pub binary: Option<Blob>,
    pub supplement: Option<Blob>,
}

/// `buildid.dir` in a perfconfig file.
fn configured(path: &Path) -> Option<PathBuf> {
    let text = fs::read_to_string(path).ok()?;
    let section = text.lines().map(str::trim).skip_while(|line| *line != "[buildid]").skip(1);
    let mut settings = section.take_while(|line| !line.starts_with('[')).filter_map(|line| line.split_once('='));
    settings.find(|(key, _)| key.trim() == "dir").map(|(_, value)| value.trim().trim_matches('"').into())
}

impl PerfCache {
    /// The folder given, or else the one that perf would use.
    pub fn new(given: Option<&Path>) -> Self {
        let home = std::env::var_os("HOME").map(PathBuf::from).unwrap_or_default();
        let files = std::env::var_os("PERF_CONFIG")
            .map_or_else(|| vec![home.join(".perfconfig"), "/etc/perfconfig".into()], |file| vec![file.into()]);
        let root = given.map(Path::to_owned).or_else(|| files.iter().find_map(|file| configured(file)));
        Self { root: root.unwrap_or(home.join(".debug")), was_given: given.is_some() }
    }

    pub fn link(&self, id: BuildId) -> PathBuf {
        self.root.join(".build-id").join(id.as_path())
    }

    pub fn open(&self, id: BuildId, file: &str) -> io::Result<Blob> {
        Root::HOST.open(&self.link(id).join(file))
    }

    pub fn elf(&self, id: BuildId, file: &str) -> Option<Elf> {
        Elf::parse(self.open(id, file).ok()?).ok()
    }

    /// Adds the files that an entry lacks, and then the link that makes perf see it. Nothing that
    /// exists is ever written to: perf hard-links entries to the user's real binaries.
    fn add(&self, group: &str, id: BuildId, fill: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
        let (entry, link) = (Path::new(group).join(id.to_string()), self.link(id));
        fs::create_dir_all(crate::sys::atomic::folder_of(&link))?;
        create_private_dir(&self.root.join(&entry))?;
        fill(&self.root.join(&entry))?;
        // It must be relative and lead to a folder, or annotate fails.
        match std::os::unix::fs::symlink(Path::new("../..").join(entry), link) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            result => result,
        }
    }

    /// `stored` is a file with the binary's content that nothing will change, to link to.
    pub fn add_entry(
        &self,
        CacheEntry { id, symbols, binary, supplement }: &CacheEntry,
        stored: Option<&Path>,
    ) -> io::Result<()> {
        self.add(OURS, *id, |entry| {
            if let Some(path) = stored {
                _ = fs::hard_link(path, entry.join(BINARY));
            }
            for (name, blob) in [(BINARY, binary), (SUPPLEMENT, supplement)] {
                blob.as_ref().map_or(Ok(()), |blob| add_file(entry, name, |file| blob.copy_to(file).map(drop)))?;
            }
            add_file(entry, SYMBOLS, |file| symbols.write(file))
        })
    }

    /// Adds a kernel's symbols where perf looks for those of a kernel that is not running.
    pub fn add_kallsyms(&self, id: BuildId, text: &[u8]) -> io::Result<()> {
        if self.link(id).exists() {
            return Ok(());
        }
        self.add(KERNEL, id, |entry| add_file(entry, KALLSYMS, |file| file.write_all(text)))
    }
}

fn add_file(entry: &Path, name: &str, write: impl FnOnce(&mut fs::File) -> io::Result<()>) -> io::Result<()> {
    if !entry.join(name).exists() {
        let mut draft = Draft::new(entry)?;
        write(draft.file())?;
        draft.create(&entry.join(name))?;
    }
    Ok(())
}
