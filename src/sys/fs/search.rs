//! Searches a directory tree for ELF files, within limits of depth, size and time.

use super::filesystem;
use super::regular::open_if_regular;
use super::root::Root;
use crate::base::sync::lock;
use crate::base::{limits, log};
use crate::sys::deadline;
use object::elf::ELFMAG;
use rustix::fs::{Dir, FileType, Mode, OFlags};
use std::collections::VecDeque;
use std::ffi::{CStr, OsStr};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

impl Root {
    /// The ELF files below `directory`, shallowest first, as far as the search limits reach.
    pub fn find_elf_files(&self, directory: &Path) -> Vec<PathBuf> {
        // The list is shared, so that we have what was found so far if the search hangs.
        let found = Arc::new(Mutex::new(Vec::new()));
        let shared = found.clone();
        let root = self.clone();
        let directory = directory.to_owned();
        // The search keeps its own time limit. The deadline is for a call that never returns.
        let limit = limits::SEARCH_TIME + Duration::from_secs(1);
        if let Err(error) = deadline::within(limit, move || search(&root, directory, &shared)) {
            log::warn(format!("a search for binaries ended early: {error}"));
        }
        std::mem::take(&mut lock(&found))
    }
}

fn search(root: &Root, top: PathBuf, found: &Mutex<Vec<PathBuf>>) -> io::Result<()> {
    let started = Instant::now();
    let mut entries_seen = 0;
    let mut pending = VecDeque::from([(top, 0)]);
    while let Some((directory, depth)) = pending.pop_front() {
        let Ok(dir) = root.open_fd(&directory, OFlags::RDONLY | OFlags::DIRECTORY) else {
            continue;
        };
        if filesystem::is_virtual(&dir) {
            continue;
        }
        let Ok(entries) = Dir::read_from(&dir) else {
            continue;
        };
        for entry in entries.map_while(Result::ok) {
            entries_seen += 1;
            if entries_seen > limits::SEARCH_ENTRIES || started.elapsed() > limits::SEARCH_TIME {
                return Err(io::Error::other(
                    "the directory is too large; name a smaller one",
                ));
            }
            let name = entry.file_name();
            if matches!(name.to_bytes(), b"." | b"..") {
                continue;
            }
            let path = directory.join(OsStr::from_bytes(name.to_bytes()));
            // Some filesystems do not give an entry's type, so such an entry is tried as both.
            let kind = entry.file_type();
            if matches!(kind, FileType::Directory | FileType::Unknown)
                && depth < limits::SEARCH_DEPTH
            {
                pending.push_back((path.clone(), depth + 1));
            }
            if matches!(kind, FileType::RegularFile | FileType::Unknown) && is_elf_file(&dir, name)
            {
                lock(found).push(path);
            }
        }
    }
    Ok(())
}

fn is_elf_file(dir: &OwnedFd, name: &CStr) -> bool {
    let opened = open_if_regular(|flags| {
        let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        Ok(rustix::fs::openat(dir, name, flags, Mode::empty())?)
    });
    let Ok(file) = opened else {
        return false;
    };
    let mut magic = [0; ELFMAG.len()];
    rustix::io::pread(&file, &mut magic, 0).is_ok() && magic == ELFMAG
}
