//! perf's build-ID cache.
//!
//! Our entries go under IDs derived from their content, never under a binary's own build ID: a
//! container chooses that, and could claim the ID of the host's libc. They belong to the cache's
//! owner, who can then read what `sudo` has put there.

use super::perf_config;
use crate::base::id::{BuildId, Inode};
use crate::base::text::Name;
use crate::perfdata::features::KERNEL;
use crate::symbols::elf::Elf;
use crate::symbols::elf::write::{SUPPLEMENT, SymbolFile};
use crate::sys::atomic::AtomicFile;
use crate::sys::blob::Blob;
use crate::sys::fs::Root;
use crate::sys::owned::OwnedDirectory;
use crate::sys::query;
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_NOW, utimensat};
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

/// The cache's place in a user's home, unless perf's settings give another.
const DEFAULT_DIRECTORY: &str = ".debug";
/// The directory of the links through which perf finds every entry.
const LINKS: &str = ".build-id";

/// The directory of our entries.
pub(crate) const OURS: &str = "perfmap-gen";
/// The binary, which perf disassembles and unwinds with. It is untouched, except that Go may be given unwind tables.
pub(crate) const BINARY: &str = "elf";
/// The file that perf takes symbols and source lines from.
pub(crate) const SYMBOLS: &str = "debug";
/// What perf calls its copy of a vDSO.
pub(crate) const VDSO_COPY: &str = "vdso";
pub(crate) const KALLSYMS: &str = "kallsyms";
/// The paths under which an entry is linked, each ended by a zero byte.
pub(super) const PATHS: &str = "paths";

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
    /// The entry whose files `open` gives, if its symbol file both claims `id` and has the content that `id` follows from.
    pub fn read(id: BuildId, open: impl Fn(&str) -> Option<Blob>) -> Option<Self> {
        let file = Elf::parse(open(SYMBOLS)?).ok()?;
        if file.build_id != Some(id) {
            return None;
        }
        let symbols = SymbolFile::sealed(&file).ok()?;
        if symbols.id != id {
            return None;
        }
        Some(Self {
            symbols,
            binary: open(BINARY),
            supplement: open(SUPPLEMENT),
        })
    }
}

impl PerfCache {
    /// The directory given, or else the one that perf would use.
    pub fn new(given: Option<&Path>) -> Self {
        Self {
            root: given.map_or_else(default_root, Path::to_owned),
            was_given: given.is_some(),
        }
    }

    /// The cache that perf gives another user.
    pub fn of_user(uid: u32) -> Option<Self> {
        Some(Self {
            root: query::home_of(uid)?.join(DEFAULT_DIRECTORY),
            was_given: false,
        })
    }

    /// The link through which perf finds the entry for `id`.
    pub fn link(&self, id: BuildId) -> PathBuf {
        self.root.join(LINKS).join(id.as_path())
    }

    /// The directory of one of our own entries.
    fn our_entry(&self, id: BuildId) -> PathBuf {
        self.root.join(OURS).join(id.to_string())
    }

    /// Opens one file of an entry, whether we or perf have added that.
    pub fn open(&self, id: BuildId, file: &str) -> io::Result<Blob> {
        Root::HOST.open(&self.link(id).join(file))
    }

    /// The binary that perf has added for the file at `path`.
    pub fn binary_for_path(&self, id: BuildId, path: &Path) -> Option<Inode> {
        let directory = self.root.join(path.strip_prefix("/").ok()?);
        let binary = directory.join(id.to_string()).join(BINARY);
        Root::HOST.inode_at(&binary).ok()
    }

    pub fn elf(&self, id: BuildId, file: &str) -> Option<Elf> {
        Elf::parse(self.open(id, file).ok()?).ok()
    }

    /// The start of the message for any failure to write to it.
    pub fn failure(&self) -> String {
        format!("cannot write to perf's cache {}", self.root.display())
    }

    /// Makes the cache's own directory, if it is missing. perf would make it root's under `sudo`.
    pub fn create(&self) -> io::Result<OwnedDirectory> {
        OwnedDirectory::create(&self.root)
    }

    fn create_entry_directory(&self, group: &str, id: BuildId) -> io::Result<OwnedDirectory> {
        self.create()?
            .subdirectory(&Path::new(group).join(id.to_string()), 0o700)
    }

    /// Makes the link through which perf sees an entry that is complete.
    fn add_link(&self, group: &str, id: BuildId) -> io::Result<()> {
        let hex = id.to_string();
        let (first_byte, rest) = hex.split_at(2);
        let directory = self
            .create()?
            .subdirectory(&Path::new(LINKS).join(first_byte), 0o777)?;
        let link = directory.path().join(rest);
        let leads_to_entry =
            link.join(".").exists() && (!id.is_derived() || link.join(SYMBOLS).exists());
        if !leads_to_entry && fs::remove_file(&link).is_err() {
            _ = fs::remove_dir(&link);
        }
        // The link must be relative and lead to a directory, or `perf annotate` fails.
        let target = Path::new("../..").join(group).join(&hex);
        match directory.symlink(&target, rest) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists && link.is_symlink() => {
                Ok(())
            }
            Err(_) if link.join(SYMBOLS).exists() => Ok(()),
            result => result,
        }
    }

    /// Adds an entry, or mends it. `stored` is a file with the binary's content that nothing will change, to link to.
    pub fn add_entry(&self, entry: &CacheEntry, stored: Option<&Path>) -> io::Result<()> {
        let id = entry.symbols.id;
        let directory = self.create_entry_directory(OURS, id)?;
        let is_linked = stored.is_some_and(|stored| link_binary(&directory, stored));
        if let Some(binary) = &entry.binary
            && !is_linked
        {
            write_unless_intact(&directory, BINARY, binary)?;
        }
        if let Some(supplement) = &entry.supplement {
            write_unless_intact(&directory, SUPPLEMENT, supplement)?;
        }
        write_unless_intact(&directory, SYMBOLS, &entry.symbols.bytes)?;
        self.add_link(OURS, id)?;
        self.note_use(id);
        Ok(())
    }

    /// Keeps `gc --cache` from taking an entry for an old one.
    pub fn note_use(&self, id: BuildId) {
        let now = Timespec {
            tv_sec: 0,
            tv_nsec: UTIME_NOW,
        };
        let times = Timestamps {
            last_access: now,
            last_modification: now,
        };
        // This fails if the cache is read-only, and then nothing prunes it either.
        _ = utimensat(CWD, self.our_entry(id), &times, AtFlags::SYMLINK_NOFOLLOW);
    }

    /// When we last used an entry, or perf last read its symbols as far as the filesystem notes that.
    fn last_use(&self, id: BuildId) -> Option<SystemTime> {
        let directory = self.our_entry(id);
        let by_us = fs::symlink_metadata(&directory).ok()?.modified().ok();
        let by_perf = fs::metadata(directory.join(SYMBOLS)).and_then(|meta| meta.accessed());
        by_us.max(by_perf.ok())
    }

    /// The time since an entry was last used, or zero if that is not known.
    pub(super) fn unused_for(&self, id: BuildId) -> Duration {
        match self.last_use(id) {
            Some(time) => time.elapsed().unwrap_or_default(),
            None => Duration::ZERO,
        }
    }

    /// Links an entry as `PATH/ID`, which is where hotspot looks for the binary that a recording has at `path`.
    pub fn add_path(&self, id: BuildId, path: &Name) -> io::Result<()> {
        let Some(below) = below_root(path) else {
            return Ok(());
        };
        self.note_path(id, path)?;
        let up_to_root: PathBuf = below.iter().map(|_| "..").collect();
        let target = up_to_root.join(OURS).join(id.to_string());
        let directory = self.create()?.subdirectory(&below, 0o700)?;
        match directory.symlink(&target, &id.to_string()) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            result => result,
        }
    }

    /// Adds `path` to an entry's list, by which pruning finds the entry's links.
    fn note_path(&self, id: BuildId, path: &Name) -> io::Result<()> {
        let paths = self.paths(id);
        if paths.contains(path) {
            return Ok(());
        }
        let mut list = Vec::new();
        for path in paths.iter().chain([path]) {
            list.extend_from_slice(path);
            list.push(0);
        }
        let directory = self.create_entry_directory(OURS, id)?;
        atomic_file_in(&directory, &Blob::from_bytes(list))?.replace(&directory.path().join(PATHS))
    }

    fn paths(&self, id: BuildId) -> Vec<Name> {
        let Ok(list) = self.open(id, PATHS).and_then(|file| file.read_text()) else {
            return Vec::new();
        };
        list.split(|&byte| byte == 0)
            .filter(|path| !path.is_empty())
            .map(Name::new)
            .collect()
    }

    /// The links that [`Self::add_path`] has made for an entry.
    pub(super) fn path_links(&self, id: BuildId) -> Vec<PathBuf> {
        let mut links = Vec::new();
        for below in self.paths(id).iter().filter_map(below_root) {
            let link = self.root.join(below).join(id.to_string());
            if link.is_symlink() {
                links.push(link);
            }
        }
        links
    }

    /// Adds a kernel's symbols where perf looks for those of a kernel that is not running.
    pub fn add_kallsyms(&self, id: BuildId, text: &Blob) -> io::Result<()> {
        if self.link(id).exists() {
            return Ok(());
        }
        let directory = self.create_entry_directory(KERNEL, id)?;
        let mut atomic_file = atomic_file_in(&directory, text)?;
        // It is synced, since nothing in it would show the damage from a power cut.
        atomic_file.file().sync_data()?;
        atomic_file.replace(&directory.path().join(KALLSYMS))?;
        self.add_link(KERNEL, id)
    }

    /// Puts an image beside a kernel's symbols, whether we or perf have added those. An image that is there stays.
    pub fn add_kernel_image(&self, id: BuildId, image: &Blob) -> io::Result<()> {
        let directory = OwnedDirectory::create(&self.link(id))?;
        let mut atomic_file = atomic_file_in(&directory, image)?;
        atomic_file.file().sync_data()?;
        atomic_file.create(&directory.path().join(BINARY))?;
        Ok(())
    }
}

fn default_root() -> PathBuf {
    let home = PathBuf::from(std::env::var_os("HOME").unwrap_or_default());
    perf_config::cache_directory(&home).unwrap_or(home.join(DEFAULT_DIRECTORY))
}

/// A target's path as one below the cache's directory, unless it could lead out of that or among perf's links.
fn below_root(path: &Name) -> Option<PathBuf> {
    let below = path.as_path().strip_prefix("/").ok()?;
    let is_plain = below
        .components()
        .all(|part| matches!(part, Component::Normal(_)));
    if !is_plain || below.starts_with(LINKS) {
        return None;
    }
    Some(below.components().collect())
}

/// Makes `stored` an entry's binary by a hard link, which saves a copy. Says whether the entry has that very file.
fn link_binary(directory: &OwnedDirectory, stored: &Path) -> bool {
    if !directory.has_same_owner(stored) {
        return false;
    }
    let link = directory.path().join(BINARY);
    // This fails if the link is there already, so the inodes are compared whatever the result.
    _ = fs::hard_link(stored, &link);
    is_same_inode(stored, &link) && directory.has_same_owner(&link)
}

fn is_same_inode(one: &Path, other: &Path) -> bool {
    match (fs::metadata(one), fs::metadata(other)) {
        (Ok(one), Ok(other)) => one.dev() == other.dev() && one.ino() == other.ino(),
        _ => false,
    }
}

/// A file that is there already is compared, since a power cut may have left it with the wrong bytes.
fn write_unless_intact(directory: &OwnedDirectory, name: &str, content: &Blob) -> io::Result<()> {
    let path = directory.path().join(name);
    let is_intact = Root::HOST
        .open(&path)
        .is_ok_and(|old| old.is_copy_of(content));
    if is_intact && directory.has_same_owner(&path) {
        return Ok(());
    }
    atomic_file_in(directory, content)?.replace(&path)
}

/// A new file for an entry. Nothing that exists is ever written to: perf hard-links entries to the user's real binaries.
fn atomic_file_in(directory: &OwnedDirectory, content: &Blob) -> io::Result<AtomicFile> {
    let mut atomic_file = AtomicFile::new(&directory.path())?;
    content.copy_to(atomic_file.file())?;
    directory.give(atomic_file.file())?;
    Ok(atomic_file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_s_path_never_leads_out_of_the_cache_or_among_its_links() {
        for (path, below) in [
            ("/usr/bin/app", Some("usr/bin/app")),
            ("/usr//./app", Some("usr/app")),
            ("/usr/../../app", None),
            ("/.build-id/ab", None),
            ("app", None),
        ] {
            assert_eq!(
                below_root(&Name::new(path)),
                below.map(PathBuf::from),
                "{path}"
            );
        }
    }
}
