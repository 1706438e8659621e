//! A mounted /proc, and how its pids relate to ours.

use super::container_index::ContainerIndex;
use super::stat::Stat;
use crate::base::error::{Context, Error, Result};
use crate::base::id::{Digest, Pid};
use crate::base::mapping;
use crate::perfdata::words;
use rustix::fs::{Dir, Mode, OFlags, openat, readlinkat};
use rustix::process::{PidfdFlags, pidfd_open};
use std::ffi::CString;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

/// A pid as a /proc numbers it, which may not be how perf and the user do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Slot(pub u32);

/// Which pid namespace a /proc shows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Numbering {
    /// It shows our own pid namespace.
    Ours,
    /// It shows a namespace this many levels above ours, as after `unshare --fork --pid`.
    /// Users still mean the pids that they see, so these are translated.
    Outer(usize),
    /// The user named a /proc of another namespace, and means its pids.
    Given,
}

pub(crate) struct Proc {
    dir: OwnedFd,
    pub path: PathBuf,
    pub numbering: Numbering,
    pub(super) containers: Mutex<ContainerIndex>,
}

impl Proc {
    /// Opens the directory given with `--proc`, or else /proc.
    pub fn open(given: Option<&Path>) -> Result<Arc<Self>> {
        let path = given.unwrap_or(Path::new("/proc")).to_owned();
        let dir = File::open(&path).context(|| format!("cannot open {}", path.display()))?;
        if given.is_some() && open(&dir, "version").is_err() {
            let error = Error::usage(format!("{} is not a proc filesystem", path.display()));
            return Err(error.help("give --proc the place where the host's /proc is mounted"));
        }
        // We have one pid for each namespace from the one that this /proc shows down to our own.
        let levels = read(&dir, "self/status").map(|status| numbers(&status, "NSpid:").len());
        let numbering = match levels {
            Ok(0 | 1) => Numbering::Ours,
            Ok(levels) if given.is_none() => Numbering::Outer(levels - 1),
            _ => Numbering::Given,
        };
        Ok(Arc::new(Self {
            dir: dir.into(),
            path,
            numbering,
            containers: Mutex::default(),
        }))
    }

    pub fn read(&self, name: &str) -> io::Result<Vec<u8>> {
        read(&self.dir, name)
    }

    /// Reads a file in the directory of whichever process has `slot` at the moment.
    pub(super) fn read_in(&self, slot: Slot, name: &str) -> io::Result<Vec<u8>> {
        self.read(&format!("{}/{name}", slot.0))
    }

    pub(super) fn stat(&self, slot: Slot) -> Option<Stat> {
        Stat::parse(&self.read_in(slot, "stat").ok()?)
    }

    pub fn file(&self, name: &str) -> io::Result<File> {
        open(&self.dir, name)
    }

    /// Every process that it shows.
    pub fn slots(&self) -> Vec<Slot> {
        let pids = numbered_entries(&self.dir, ".").unwrap_or_default();
        pids.into_iter().map(Slot).collect()
    }

    /// Where this /proc keeps the process or thread that the user calls `pid`.
    pub fn slot_of(&self, pid: Pid) -> Option<Slot> {
        let Numbering::Outer(depth) = self.numbering else {
            return Some(Slot(pid));
        };
        match open_pidfd(pid) {
            Some(pidfd) => self.slot_of_pidfd(&pidfd),
            None => self.search_for(pid, depth),
        }
    }

    /// A pidfd's description gives the pid as this /proc numbers it.
    fn slot_of_pidfd(&self, pidfd: &OwnedFd) -> Option<Slot> {
        let info = self
            .read(&format!("self/fdinfo/{}", pidfd.as_raw_fd()))
            .ok()?;
        first_number(&info, "Pid:").map(Slot)
    }

    /// Reads every process's status to find the one that has `pid` in our namespace, which is `depth` levels down.
    fn search_for(&self, pid: Pid, depth: usize) -> Option<Slot> {
        for slot in self.slots() {
            let status = self.read_in(slot, "status").unwrap_or_default();
            if numbers(&status, "NSpid:").get(depth) == Some(&pid)
                && self.pid_namespace(&slot.0.to_string()) == self.pid_namespace("self")
            {
                return Some(slot);
            }
        }
        None
    }

    fn pid_namespace(&self, directory: &str) -> Option<CString> {
        readlinkat(&self.dir, format!("{directory}/ns/pid"), Vec::new()).ok()
    }

    /// The user's number for `slot`, given its pids in each namespace. `None` if it has none.
    pub(super) fn pid_of(&self, slot: Slot, nested_pids: &[Pid]) -> Option<Pid> {
        let Numbering::Outer(depth) = self.numbering else {
            return Some(slot.0);
        };
        let pid = *nested_pids.get(depth)?;
        // A sibling namespace has the same depth, and other processes under the same numbers.
        (self.slot_of(pid) == Some(slot)).then_some(pid)
    }

    /// A cheap hash that changes when a process maps or unmaps memory, or its pid is reused.
    /// One library can replace another of the same size, but not without a page fault.
    pub fn fingerprint(&self, slot: Slot) -> Option<Digest> {
        let stat = self.stat(slot)?;
        let fields = [stat.start, stat.virtual_size, stat.stack, stat.page_faults];
        Some(Digest::of(&words(&fields)))
    }

    /// A slower hash, which changes only with the executable mappings.
    pub fn code_fingerprint(&self, slot: Slot) -> Option<Digest> {
        let maps = self.read_in(slot, "maps").ok()?;
        if maps.is_empty() {
            return None;
        }
        let mut lines = Vec::new();
        for mapping in mapping::parse(&maps) {
            if mapping.executable {
                lines.extend(mapping.line());
            }
        }
        Some(Digest::of(&lines))
    }
}

/// A pidfd for a process, or for a thread on Linux 6.9 and later.
fn open_pidfd(pid: Pid) -> Option<OwnedFd> {
    let pid = rustix::process::Pid::from_raw(i32::try_from(pid).ok()?)?;
    if let Ok(of_process) = pidfd_open(pid, PidfdFlags::empty()) {
        return Some(of_process);
    }
    pidfd_open(pid, PidfdFlags::from_bits_retain(libc::PIDFD_THREAD)).ok()
}

pub(super) fn open(dir: impl AsFd, name: &str) -> io::Result<File> {
    Ok(openat(dir, name, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?.into())
}

pub(super) fn read(dir: impl AsFd, name: &str) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(4096);
    // A plain `read_to_end` would first ask for the file's size, and /proc has none to give.
    open(dir, name)?.take(u64::MAX).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// The entries of a directory whose names are numbers.
pub(super) fn numbered_entries(dir: impl AsFd, name: &str) -> io::Result<Vec<u32>> {
    let mut found = Vec::new();
    for entry in Dir::new(open(dir, name)?)? {
        let Ok(entry) = entry else { break };
        if let Ok(name) = entry.file_name().to_str()
            && let Ok(number) = name.parse()
        {
            found.push(number);
        }
    }
    Ok(found)
}

/// The numbers on the first line that starts with `key`, in a file such as `status`.
pub(super) fn numbers(text: &[u8], key: &str) -> Vec<u32> {
    let mut lines = text.split(|&byte| byte == b'\n');
    let line = lines.find_map(|line| line.strip_prefix(key.as_bytes()));
    String::from_utf8_lossy(line.unwrap_or_default())
        .split_whitespace()
        .filter_map(|number| number.parse().ok())
        .collect()
}

pub(super) fn first_number(text: &[u8], key: &str) -> Option<u32> {
    numbers(text, key).first().copied()
}
