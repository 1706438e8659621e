//! Opening the store, checking that it may be trusted, and locking it.

use super::layout::{BOOT_FILE, BOOTS, INDEX, MARKER, OBJECTS, TABLES};
use super::room::Exclusions;
use crate::base::error::{Context, Error, Result};
use crate::proc::boot;
use crate::proc::procfs::Proc;
use crate::sys::atomic::{self, AtomicFile, create_private_dir};
use rustix::process::geteuid;
use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

const VERSION: &str = "1";

pub(crate) struct Store {
    pub root: PathBuf,
    pub(super) proc: Arc<Proc>,
    pub(super) boot_id: String,
    /// The limit on its size that this run was given.
    pub(super) given_max_size: Option<u64>,
    pub(super) exclusions: Mutex<Exclusions>,
    pub(super) opened: Instant,
    /// Whether making room has cost a file that was saved since the store was opened.
    pub(super) has_lost_new_files: AtomicBool,
}

/// The store, ready to be written to. `gc` waits until it is dropped.
pub(crate) struct StoreWriter<'a> {
    pub(super) store: &'a Store,
    _lock: File,
    /// The bytes that the store's account has been charged for it, and those that it has really added.
    pub(super) reserved: u64,
    added: Cell<u64>,
}

impl Drop for StoreWriter<'_> {
    fn drop(&mut self) {
        self.store.settle(self.reserved, self.added.get());
    }
}

impl Store {
    /// Creates nothing. A store that does not exist yet is an empty one.
    pub fn open(given: Option<&Path>, max_size: Option<u64>, proc: &Arc<Proc>) -> Result<Self> {
        let store = Self {
            root: given.map_or_else(default_root, Path::to_owned),
            proc: proc.clone(),
            boot_id: boot::id(proc),
            given_max_size: max_size,
            exclusions: Mutex::default(),
            opened: Instant::now(),
            has_lost_new_files: AtomicBool::new(false),
        };
        store.check()?;
        Ok(store)
    }

    fn check(&self) -> Result<()> {
        let Ok(meta) = fs::metadata(&self.root) else {
            return Ok(());
        };
        let root = self.root.display();
        if !meta.is_dir() {
            let message = format!("the store {root} is not a directory");
            return Err(Error::new(message).help("give --store a directory"));
        }
        // Whoever can write to it decides which names we show.
        if meta.uid() != geteuid().as_raw() || meta.mode() & libc::S_IWOTH != 0 {
            let message = format!(
                "the store {root} is not private: it belongs to another user, or anyone can write to it"
            );
            return Err(Error::new(message).help("give a directory of your own with --store"));
        }
        if let Ok(marker) = fs::read_to_string(self.root.join(MARKER))
            && !is_known_version(&marker)
        {
            let version = marker.trim();
            let message = format!(
                "the store {root} has format version {version}, and this program knows {VERSION}"
            );
            return Err(Error::new(message)
                .help("use a newer perfmap-gen, or another directory with --store"));
        }
        Ok(())
    }

    pub fn exists(&self) -> bool {
        self.root.join(MARKER).exists()
    }

    /// The directory of the running boot.
    pub fn boot_directory(&self) -> PathBuf {
        self.root.join(BOOTS).join(&self.boot_id)
    }

    /// The start of the message for any failure to write to it.
    pub fn failure(&self) -> String {
        format!("cannot write to the store {}", self.root.display())
    }

    /// Creates whatever is missing of the store, and waits for a running `gc` to finish. This is for small writes, and
    /// any other goes through [`Self::writer_with_room`].
    pub fn writer(&self) -> Result<StoreWriter<'_>> {
        let writer = StoreWriter {
            store: self,
            _lock: self.lock_shared().context(|| self.failure())?,
            reserved: 0,
            added: Cell::new(0),
        };
        if !self.boot_directory().join(BOOT_FILE).exists() {
            // Someone else may have made the directory since it was opened.
            self.check()?;
            self.create_directories().context(|| self.failure())?;
        }
        Ok(writer)
    }

    fn lock_shared(&self) -> io::Result<File> {
        let path = self.root.join(MARKER);
        if !self.exists() {
            create_private_dir(&self.root)?;
            let mut marker = AtomicFile::new(&self.root)?;
            writeln!(marker.file(), "{VERSION}")?;
            marker.create(&path)?;
        }
        let lock = File::open(path)?;
        lock.lock_shared()?;
        Ok(lock)
    }

    /// Waits until there are no writers, and keeps new ones waiting until the file is dropped.
    pub(super) fn lock_exclusive(&self) -> io::Result<File> {
        lock(&self.root.join(MARKER))
    }

    /// The boot's file is written last, so that it shows that all the directories are there.
    fn create_directories(&self) -> io::Result<()> {
        for name in [OBJECTS, INDEX, TABLES] {
            create_private_dir(&self.root.join(name))?;
        }
        let directory = self.boot_directory();
        create_private_dir(&directory)?;
        let boot = serde_json::to_vec(&boot::current(&self.proc))?;
        atomic::write(&directory.join(BOOT_FILE), &boot)
    }
}

impl StoreWriter<'_> {
    pub(super) fn count_added(&self, bytes: u64) {
        self.added.set(self.added.get() + bytes);
    }

    /// Writers that read a file, change it and write it back go one at a time, by holding this lock.
    pub(super) fn lock_boot_directory(&self) -> io::Result<File> {
        lock(&self.store.boot_directory())
    }
}

fn lock(path: &Path) -> io::Result<File> {
    let file = File::open(path)?;
    file.lock()?;
    Ok(file)
}

/// A power cut may leave the marker blank, which is no sign of another version.
fn is_known_version(marker: &str) -> bool {
    matches!(marker.trim_matches(['\0', '\n', '\r', ' ']), "" | VERSION)
}

fn default_root() -> PathBuf {
    if let Some(state) = absolute_path_in("XDG_STATE_HOME") {
        state.join("perfmap-gen")
    } else if let Some(home) = absolute_path_in("HOME") {
        home.join(".local/state/perfmap-gen")
    } else {
        format!("/var/tmp/perfmap-gen-{}", geteuid().as_raw()).into()
    }
}

fn absolute_path_in(variable: &str) -> Option<PathBuf> {
    let path = PathBuf::from(std::env::var_os(variable)?);
    path.is_absolute().then_some(path)
}

pub(super) fn open_for_update(path: &Path) -> io::Result<File> {
    File::options()
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .mode(0o600)
        .open(path)
}
