//! Folders for unfinished work. They go on a signal too, and after `kill -9` the next one there sweeps them up.

use super::atomic::TEMP_PREFIX;
use crate::sync::lock;
use rustix::fs::{Mode, OFlags};
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, Once};

const SUFFIX: &str = ".scratch";

static OURS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

pub(crate) struct Scratch {
    path: PathBuf,
    /// It shows others that the folder is in use.
    _lock: File,
}

fn open_folder(path: &Path) -> io::Result<File> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(rustix::fs::open(path, flags, Mode::empty())?.into())
}

/// Removes our user's scratch folders in `folder` that no process holds.
pub(crate) fn sweep(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let is_ours =
            entry.file_name().to_str().is_some_and(|name| name.starts_with(TEMP_PREFIX) && name.ends_with(SUFFIX))
                && entry.metadata().is_ok_and(|meta| meta.uid() == rustix::process::geteuid().as_raw());
        if is_ours
            && let Ok(left) = open_folder(&entry.path())
            && left.try_lock().is_ok()
        {
            _ = fs::remove_dir_all(entry.path());
        }
    }
}

impl Scratch {
    pub fn new(folder: &Path) -> io::Result<Self> {
        static ON_SIGNAL: Once = Once::new();
        ON_SIGNAL.call_once(|| {
            _ = super::process::before_ending(|| {
                let ours = lock(&OURS);
                // Other threads are still writing there.
                ours.iter().for_each(|path| _ = (0..16).any(|_| fs::remove_dir_all(path).is_err() && !path.exists()));
                ours
            })
        });
        sweep(folder);
        let (mut ours, mut builder) = (lock(&OURS), tempfile::Builder::new());
        builder.prefix(TEMP_PREFIX).suffix(SUFFIX).permissions(Permissions::from_mode(0o700));
        loop {
            let path = builder.tempdir_in(folder)?.keep();
            // Another sweep may get there before the lock does. Where there are no locks, none sweeps.
            match open_folder(&path).inspect(|held| _ = held.lock()) {
                Ok(held) if path.exists() => {
                    ours.push(path.clone());
                    return Ok(Self { path, _lock: held });
                }
                Err(error) if fs::remove_dir(&path).is_ok() => return Err(error),
                _ => {}
            }
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let mut ours = lock(&OURS);
        _ = fs::remove_dir_all(&self.path);
        ours.retain(|path| *path != self.path);
    }
}
