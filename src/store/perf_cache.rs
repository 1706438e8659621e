//! perf's build-ID cache.
//!
//! Our entries go under IDs derived from their content, never under a binary's own build ID: a
//! container chooses that, and could claim the ID of the host's libc.

use crate::blob::Blob;
use crate::elf::Elf;
use crate::elf::write::{SUPPLEMENT, SymbolFile};
use crate::id::BuildId;
use crate::perfdata::features::KERNEL;
use crate::sys::atomic::{Draft, create_private_dir, write_synced};
use crate::sys::fs::Root;
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// The folder of our entries.
pub(crate) const OURS: &str = "perfmap-gen";
/// The untouched binary, which perf disassembles and unwinds with.
pub(crate) const BINARY: &str = "elf";
/// The file that perf takes symbols and source lines from.
pub(crate) const SYMBOLS: &str = "debug";
pub(crate) const KALLSYMS: &str = "kallsyms";

#[derive(Clone)]
pub(crate) struct PerfCache {
    pub root: PathBuf,
    /// Whether perf has to be told where it is.
    pub was_given: bool,
}

/// A binary's entry.
pub(crate) struct CacheEntry {
    pub symbols: SymbolFile,
    pub binary: Option<Blob>,
    pub supplement: Option<Blob>,
}

impl CacheEntry {
    /// The entry that `open` has the files of, if its symbols are what `id` says.
    pub fn read(id: BuildId, open: impl Fn(&str) -> Option<Blob>) -> Option<Self> {
        let file = Elf::parse(open(SYMBOLS)?).ok().filter(|file| file.build_id == Some(id))?;
        let symbols = SymbolFile::sealed(&file).ok().filter(|sealed| sealed.id == id)?;
        Some(Self { symbols, binary: open(BINARY), supplement: open(SUPPLEMENT) })
    }
}

impl PerfCache {
    /// The folder given, or else the one that perf would use.
    pub fn new(given: Option<&Path>) -> Self {
        let home = std::env::var_os("HOME").map(PathBuf::from).unwrap_or_default();
        let root = given.map(Path::to_owned).or_else(|| super::perf_config::cache_folder(&home));
        Self { root: root.unwrap_or(home.join(".debug")), was_given: given.is_some() }
    }

    /// The cache that perf gives another user.
    pub fn of_user(uid: u32) -> Option<Self> {
        Some(Self { root: crate::sys::query::home_of(uid)?.join(".debug"), was_given: false })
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

    pub fn failure(&self) -> String {
        format!("cannot write to perf's cache {}", self.root.display())
    }

    /// Fills an entry's folder, and then makes the link through which perf sees it.
    fn add(&self, group: &str, id: BuildId, fill: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
        let (entry, link) = (Path::new(group).join(id.to_string()), self.link(id));
        fs::create_dir_all(crate::sys::atomic::folder_of(&link))?;
        create_private_dir(&self.root.join(&entry))?;
        fill(&self.root.join(&entry))?;
        // It must be relative and lead to a folder, or annotate fails.
        let target = Path::new("../..").join(entry);
        if !link.join(".").exists() || (id.is_derived() && !link.join(SYMBOLS).exists()) {
            _ = fs::remove_file(&link).or_else(|_| fs::remove_dir(&link));
        }
        match std::os::unix::fs::symlink(target, &link) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists && link.is_symlink() => Ok(()),
            Err(_) if link.join(SYMBOLS).exists() => Ok(()),
            result => result,
        }
    }

    /// Adds an entry, or mends it. `stored` is a file with the binary's content that nothing will change, to link to.
    pub fn add_entry(
        &self,
        CacheEntry { symbols, binary, supplement }: &CacheEntry,
        stored: Option<&Path>,
    ) -> io::Result<()> {
        self.add(OURS, symbols.id, |entry| {
            let inode = |path: &Path| fs::metadata(path).ok().map(|meta| (meta.dev(), meta.ino()));
            let is_linked = stored.is_some_and(|stored| {
                _ = fs::hard_link(stored, entry.join(BINARY));
                inode(stored).is_some_and(|own| Some(own) == inode(&entry.join(BINARY)))
            });
            for (name, blob) in
                [(BINARY, binary.as_ref()), (SUPPLEMENT, supplement.as_ref()), (SYMBOLS, Some(&symbols.bytes))]
            {
                let (Some(blob), path) = (blob, entry.join(name)) else { continue };
                // A power cut may have left it with the wrong bytes.
                let is_whole =
                    (name == BINARY && is_linked) || Root::HOST.open(&path).is_ok_and(|old| old.is_copy_of(blob));
                if !is_whole {
                    replace(&path, blob)?;
                }
            }
            Ok(())
        })
    }

    /// Adds a kernel's symbols where perf looks for those of a kernel that is not running.
    pub fn add_kallsyms(&self, id: BuildId, text: &Blob) -> io::Result<()> {
        if self.link(id).exists() {
            return Ok(());
        }
        self.add(KERNEL, id, |entry| write_synced(&entry.join(KALLSYMS), &text.read_text()?))
    }
}

/// Nothing that exists is ever written to: perf hard-links entries to the user's real binaries.
fn replace(path: &Path, content: &Blob) -> io::Result<()> {
    let mut draft = Draft::beside(path)?;
    content.copy_to(draft.file())?;
    draft.replace(path)
}
