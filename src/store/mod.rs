//! What outlives a process: snapshots and their binaries, perf's cache entries, and map files.
//!
//! Every file appears whole, and after everything that it refers to. Writers share a lock that
//! only `gc` takes for itself.

pub(crate) mod compression;
pub(crate) mod gc;
pub(crate) mod jit;
mod modules;
pub(crate) mod pack;
pub(crate) mod perf_cache;
mod perf_config;
pub(crate) mod perf_map;
pub(crate) mod snapshot;

use crate::blob::{Blob, BlobKey};
use crate::error::{Context, Error, Result};
use crate::history::Identity;
use crate::id::{Boot, Digest, Pid, ProcessId, Stamp};
use crate::log;
use crate::process::boot;
use crate::process::procfs::Proc;
use crate::symbols::SymbolTable;
use crate::sys::atomic::{self, Draft, create_private_dir};
use crate::sys::clock::{self, SECOND};
use crate::sys::query;
use rustc_hash::FxHashMap;
use snapshot::Snapshot;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const VERSION: &str = "1";
/// Holds the format version, and is the lock.
const MARKER: &str = "perfmap-gen-store";
const OBJECTS: &str = "objects";
const INDEX: &str = "index";
const TABLES: &str = "tables";
const BOOTS: &str = "boots";
const BOOT_FILE: &str = "boot.json";
const KALLSYMS: &str = "kallsyms";

pub(crate) struct Store {
    pub root: PathBuf,
    proc: Arc<Proc>,
    boot_id: String,
    /// The bytes that we have added since that was last asked.
    added: AtomicU64,
}

/// The store, ready to be written to. `gc` waits until it is dropped.
pub(crate) struct Writer<'a> {
    store: &'a Store,
    _lock: File,
}

fn default_root() -> PathBuf {
    let absolute = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    match absolute("XDG_STATE_HOME").or_else(|| Some(absolute("HOME")?.join(".local/state"))) {
        Some(state) => state.join("perfmap-gen"),
        None => format!("/var/tmp/perfmap-gen-{}", rustix::process::geteuid().as_raw()).into(),
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.path())))
}

/// `4711.7-88120.json`: the pid that we know it by, its other pids, and its start time.
fn snapshot_name(process: &Identity) -> String {
    let others = process.nested_pids.iter().filter(|&&pid| pid != process.id.pid);
    let pids: Vec<_> = [&process.id.pid].into_iter().chain(others).map(Pid::to_string).collect();
    format!("{}-{}.json", pids.join("."), process.id.start)
}

fn stub_list(boot_folder: &Path, sentry: ProcessId) -> PathBuf {
    boot_folder.join(format!("{}-{}.stubs", sentry.pid, sentry.start))
}

fn parse_snapshot_name(name: &str) -> Option<(ProcessId, Vec<Pid>)> {
    let (pids, start) = name.strip_suffix(".json")?.split_once('-')?;
    let pids: Vec<Pid> = pids.split('.').map(|pid| pid.parse().ok()).collect::<Option<_>>()?;
    Some((ProcessId { pid: *pids.first()?, start: start.parse().ok()? }, pids))
}

fn read_link(link: Option<PathBuf>) -> Option<Digest> {
    fs::read_link(link?).ok()?.to_str()?.parse().ok()
}

/// Only a shortcut, which is usually there already.
fn make_link(link: Option<PathBuf>, digest: Digest) {
    _ = link.map(|link| std::os::unix::fs::symlink(digest.to_string(), link));
}

pub(crate) fn read_snapshot(path: &Path) -> io::Result<Snapshot> {
    Snapshot::parse(&Blob::from_file(File::open(path)?)?.read_text()?)
}

impl Store {
    /// Creates nothing. A store that does not exist yet is an empty one.
    pub fn open(given: Option<&Path>, proc: &Arc<Proc>) -> Result<Self> {
        let root = given.map_or_else(default_root, Path::to_owned);
        let store = Self { root, proc: proc.clone(), boot_id: boot::id(proc), added: AtomicU64::new(0) };
        store.check().map(|()| store)
    }

    fn check(&self) -> Result<()> {
        let Ok(meta) = fs::metadata(&self.root) else { return Ok(()) };
        if !meta.is_dir() {
            return Err(
                Error::new(format!("the store {} is not a folder", self.root.display())).help("give --store a folder")
            );
        }
        // Whoever can write to it decides which names we show.
        if meta.uid() != rustix::process::geteuid().as_raw() || meta.mode() & 0o002 != 0 {
            let message = format!(
                "the store {} is not private: it belongs to another user, or anyone can write to it",
                self.root.display()
            );
            return Err(Error::new(message).help("give a folder of your own with --store"));
        }
        match fs::read_to_string(self.root.join(MARKER)) {
            // A power cut may leave it blank.
            Ok(version) if !["", VERSION].contains(&version.trim_matches(['\0', '\n', '\r', ' '])) => {
                let message = format!(
                    "the store {} has format version {}, and this program knows {VERSION}",
                    self.root.display(),
                    version.trim()
                );
                Err(Error::new(message).help("use a newer perfmap-gen, or another folder with --store"))
            }
            _ => Ok(()),
        }
    }

    pub fn exists(&self) -> bool {
        self.root.join(MARKER).exists()
    }

    pub fn boot_folder(&self) -> PathBuf {
        self.root.join(BOOTS).join(&self.boot_id)
    }

    fn count(&self, bytes: u64) {
        self.added.fetch_add(bytes, Relaxed);
    }

    pub fn take_added(&self) -> u64 {
        self.added.swap(0, Relaxed)
    }

    pub fn failure(&self) -> String {
        format!("cannot write to the store {}", self.root.display())
    }

    pub fn writer(&self) -> Result<Writer<'_>> {
        let lock = || {
            if !self.exists() {
                create_private_dir(&self.root)?;
                let mut marker = Draft::new(&self.root)?;
                writeln!(marker.file(), "{VERSION}")?;
                marker.create(&self.root.join(MARKER))?;
            }
            let lock = File::open(self.root.join(MARKER))?;
            lock.lock_shared().map(|()| lock)
        };
        let writer = Writer { store: self, _lock: lock().context(|| self.failure())? };
        let boot_file = self.boot_folder().join(BOOT_FILE);
        if !boot_file.exists() {
            self.check()?;
            let folders = [OBJECTS, INDEX, TABLES].map(|name| self.root.join(name));
            folders
                .iter()
                .chain([&self.boot_folder()])
                .try_for_each(|folder| create_private_dir(folder))
                .context(|| self.failure())?;
            let boot = serde_json::to_vec(&boot::current(&self.proc)).context(|| self.failure())?;
            atomic::write(&boot_file, &boot).context(|| self.failure())?;
        }
        Ok(writer)
    }

    pub fn object_path(&self, digest: Digest) -> PathBuf {
        self.root.join(OBJECTS).join(digest.to_string())
    }

    /// An object is hashed once in each boot, since a power cut may have left it with the wrong bytes.
    pub fn object(&self, digest: Digest) -> io::Result<Blob> {
        let blob = Blob::from_file(File::open(self.object_path(digest))?)?;
        if read_link(self.link_of_checked(&blob)) == Some(digest) {
            blob.assume_digest(digest);
        } else if blob.digest()? == digest {
            make_link(self.link_of_checked(&blob), digest);
        } else {
            _ = fs::remove_file(self.object_path(digest));
            log::warn(format!(
                "the store's object {digest} was damaged, and is dropped; the next look at its binary saves it anew"
            ));
            return Err(crate::error::invalid("it is damaged"));
        }
        Ok(blob)
    }

    /// Without the change time, which a link from perf's cache moves.
    fn link_of_checked(&self, object: &Blob) -> Option<PathBuf> {
        let Stamp { inode, size, modified, .. } = object.stamp()?;
        self.index_link(&(&self.boot_id, inode, size, modified))
    }

    fn index_link(&self, key: &impl serde::Serialize) -> Option<PathBuf> {
        Some(self.root.join(INDEX).join(Digest::of(&serde_json::to_vec(key).ok()?).to_string()))
    }

    /// The link that says which object a file is, where its stamp can be trusted to change with its content.
    fn link_by_stamp(&self, blob: &Blob) -> Option<PathBuf> {
        let (BlobKey::File { stamp, .. }, Some(file)) = (blob.key(), blob.file()) else { return None };
        // Two images with whole-second times can have the same stamps, but never the same mount.
        let settled = clock::wall().saturating_sub(stamp.changed) > 2 * SECOND;
        let mount = if stamp.changed % SECOND == 0 { query::unique_mount(&file).filter(|_| settled)? } else { 0 };
        self.index_link(&(&self.boot_id, blob.key(), mount))
    }

    /// The hash of `blob`, if it is known without reading the file.
    pub fn recall_digest(&self, blob: &Blob) -> Option<Digest> {
        blob.known_digest()
            .or_else(|| read_link(self.link_by_stamp(blob)).inspect(|&digest| blob.assume_digest(digest)))
    }

    /// The hash of `blob`, if the store may have that content. Each container has its own stamp for
    /// one binary, so a file that has the size of an object is hashed; that is cheaper than copying it.
    pub fn known_digest(&self, blob: &Blob) -> Option<Digest> {
        let worth_hashing = || blob.file().is_none() || read_link(self.index_link(&blob.len())).is_some();
        self.recall_digest(blob).or_else(|| worth_hashing().then(|| blob.digest().ok())?)
    }

    pub fn has_table(&self, key: Digest) -> bool {
        self.root.join(TABLES).join(key.to_string()).exists()
    }

    /// The stubs that a sentry has been seen with.
    pub fn stubs(boot_folder: &Path, sentry: ProcessId) -> Vec<Pid> {
        let list = fs::read_to_string(stub_list(boot_folder, sentry)).unwrap_or_default();
        list.lines().filter_map(|pid| pid.parse().ok()).collect()
    }

    pub fn table(&self, key: Digest) -> Option<SymbolTable> {
        let path = self.root.join(TABLES).join(key.to_string());
        let table = SymbolTable::decode(&Blob::from_file(File::open(&path).ok()?).ok()?);
        // A damaged one makes way for the next.
        _ = table.is_none().then(|| fs::remove_file(path));
        table
    }

    /// Each boot that has snapshots, and its folder.
    pub fn boots(&self) -> Vec<(Boot, PathBuf)> {
        let boot = |(_, folder): (String, PathBuf)| {
            Some((serde_json::from_slice(&fs::read(folder.join(BOOT_FILE)).ok()?).ok()?, folder))
        };
        entries(&self.root.join(BOOTS)).filter_map(boot).collect()
    }

    pub fn kallsyms(boot_folder: &Path) -> Option<Vec<u8>> {
        fs::read(boot_folder.join(KALLSYMS)).ok()
    }

    /// The snapshots in a boot's folder, under each pid that their process had.
    pub fn snapshots(boot_folder: &Path) -> FxHashMap<Pid, Vec<PathBuf>> {
        let mut by_pid = FxHashMap::<_, Vec<_>>::default();
        for (name, path) in entries(boot_folder) {
            for pid in parse_snapshot_name(&name).into_iter().flat_map(|(_, pids)| pids) {
                by_pid.entry(pid).or_default().push(path.clone());
            }
        }
        by_pid
    }
}

impl Writer<'_> {
    /// Stores the content of `blob`, unless it is there already.
    pub fn put(&self, blob: &Blob) -> io::Result<Digest> {
        let store = self.store;
        let is_stored = |digest: &Digest| store.object(*digest).is_ok();
        let digest = match store.known_digest(blob).filter(is_stored) {
            Some(digest) => digest,
            None => {
                let mut draft = Draft::new(&store.root.join(OBJECTS))?;
                let digest = blob.copy_to(draft.file())?;
                if !is_stored(&digest) {
                    let copy = Blob::from_file(draft.file().try_clone()?)?;
                    draft.replace(&store.object_path(digest))?;
                    make_link(store.link_of_checked(&copy), digest);
                    store.count(blob.len());
                }
                digest
            }
        };
        make_link(store.link_by_stamp(blob), digest);
        make_link(blob.file().and_then(|_| store.index_link(&blob.len())), digest);
        Ok(digest)
    }

    pub fn put_table(&self, key: Digest, table: &SymbolTable) -> io::Result<()> {
        let folder = self.store.root.join(TABLES);
        let mut draft = Draft::new(&folder)?;
        table.encode(draft.file())?;
        self.store.count(draft.file().metadata()?.len());
        draft.replace(&folder.join(key.to_string()))
    }

    /// Keeps the running kernel's symbols for after a reboot.
    pub fn put_kallsyms(&self) -> io::Result<()> {
        let path = self.store.boot_folder().join(KALLSYMS);
        let boot = (!path.exists()).then(|| boot::current(&self.store.proc));
        let Some(boot) = boot.filter(|boot| boot.kernel_base().is_some()) else { return Ok(()) };
        let text = self.store.proc.read("kallsyms")?;
        self.store.count(text.len() as u64);
        atomic::write_synced(&path, &text)?;
        // A run with fewer privileges may have written the boot's file without the kernel's address.
        atomic::write(&self.store.boot_folder().join(BOOT_FILE), &serde_json::to_vec(&boot)?)
    }

    /// Writers that read a file, change it and write it back go one at a time.
    fn take_turn(&self) -> io::Result<File> {
        let lock = File::open(self.store.boot_folder())?;
        lock.lock().map(|()| lock)
    }

    pub fn add_stub(&self, sentry: ProcessId, stub: Pid) -> io::Result<()> {
        let (_turn, folder) = (self.take_turn()?, self.store.boot_folder());
        let stubs = Store::stubs(&folder, sentry);
        if stubs.contains(&stub) {
            return Ok(());
        }
        let list: Vec<_> = stubs.iter().chain([&stub]).map(|pid| format!("{pid}\n")).collect();
        atomic::write(&stub_list(&folder, sentry), list.concat().as_bytes())
    }

    /// Changes a process's snapshot, and writes it only if that made a difference. Says whether it did.
    pub fn update(&self, process: &Identity, change: impl FnOnce(&mut Snapshot)) -> io::Result<bool> {
        let _turn = self.take_turn()?;
        let path = self.store.boot_folder().join(snapshot_name(process));
        let old = match read_snapshot(&path) {
            Ok(old) => Some(old),
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::InvalidData) => None,
            Err(error) if error.kind() == io::ErrorKind::Unsupported => {
                log::warn(format!("the snapshot {} is left as it is: {error}", path.display()));
                return Ok(false);
            }
            Err(error) => return Err(error),
        };
        let mut new = old.clone().unwrap_or_else(|| Snapshot::new(process.clone()));
        new.history.process = process.clone();
        change(&mut new);
        if old.as_ref() != Some(&new) {
            let (text, before) = (serde_json::to_vec(&new)?, fs::metadata(&path).map_or(0, |meta| meta.len()));
            atomic::write(&path, &text)?;
            self.store.count((text.len() as u64).saturating_sub(before));
            return Ok(true);
        }
        keep_fresh(&path).map(|()| false)
    }
}

/// `gc` goes by a file's age, which should count from when it was last needed.
fn keep_fresh(path: &Path) -> io::Result<()> {
    let file = File::open(path)?;
    if clock::wall() - Stamp::from(&file.metadata()?).modified > 3600 * SECOND {
        file.set_modified(std::time::SystemTime::now())?;
    }
    Ok(())
}
