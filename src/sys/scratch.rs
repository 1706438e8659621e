//! Directories for unfinished work.
//!
//! Such a directory is removed when its [`Scratch`] is dropped, and also when a signal ends us. One that `kill -9` has
//! left behind is removed by the next run that makes one in the same place.

use super::atomic::TEMP_PREFIX;
use super::process::before_ending;
use crate::base::sync::lock;
use rustix::fs::{Mode, OFlags};
use rustix::process::geteuid;
use std::fs::{self, DirEntry, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, Once};

const SUFFIX: &str = ".scratch";

/// The scratch directories that this process has.
static IN_USE: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

pub(crate) struct Scratch {
    path: PathBuf,
    /// The lock on the directory shows other processes that it is in use.
    _lock: File,
}

impl Scratch {
    /// Makes a scratch directory in `directory`.
    pub fn new(directory: &Path) -> io::Result<Self> {
        static ON_SIGNAL: Once = Once::new();
        ON_SIGNAL.call_once(|| _ = before_ending(remove_all_in_use));
        sweep(directory);
        let mut in_use = lock(&IN_USE);
        let mut builder = tempfile::Builder::new();
        builder
            .prefix(TEMP_PREFIX)
            .suffix(SUFFIX)
            .permissions(Permissions::from_mode(0o700));
        // Another process's sweep may remove the new directory before we have locked it. Then we make another.
        loop {
            let path = builder.tempdir_in(directory)?.keep();
            match open_directory(&path) {
                Ok(held) => {
                    // If the filesystem has no locks, no sweep can get one either.
                    _ = held.lock();
                    if path.exists() {
                        in_use.push(path.clone());
                        return Ok(Self { path, _lock: held });
                    }
                }
                Err(error) => {
                    // If it is still there to be removed, the failure was not a sweep's doing.
                    if fs::remove_dir(&path).is_ok() {
                        return Err(error);
                    }
                }
            }
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let mut in_use = lock(&IN_USE);
        _ = fs::remove_dir_all(&self.path);
        in_use.retain(|path| *path != self.path);
    }
}

/// Removes our scratch directories as the process ends. The guard keeps other threads from making new ones.
fn remove_all_in_use() -> MutexGuard<'static, Vec<PathBuf>> {
    const ATTEMPTS: usize = 16;
    let in_use = lock(&IN_USE);
    for path in in_use.iter() {
        // Other threads are still writing there, so we go on until there is nothing left to remove.
        for _ in 0..ATTEMPTS {
            if fs::remove_dir_all(path).is_err() && !path.exists() {
                break;
            }
        }
    }
    in_use
}

/// Removes our user's scratch directories in `directory` that no process holds.
pub(crate) fn sweep(directory: &Path) {
    let Ok(entries) = fs::read_dir(directory) else {
        return;
    };
    for entry in entries.flatten() {
        if is_own_scratch(&entry)
            && let Ok(left_behind) = open_directory(&entry.path())
            && left_behind.try_lock().is_ok()
        {
            _ = fs::remove_dir_all(entry.path());
        }
    }
}

fn is_own_scratch(entry: &DirEntry) -> bool {
    let Ok(name) = entry.file_name().into_string() else {
        return false;
    };
    name.starts_with(TEMP_PREFIX)
        && name.ends_with(SUFFIX)
        && entry
            .metadata()
            .is_ok_and(|meta| meta.uid() == geteuid().as_raw())
}

fn open_directory(path: &Path) -> io::Result<File> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(rustix::fs::open(path, flags, Mode::empty())?.into())
}
