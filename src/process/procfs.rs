//! A mounted /proc, and how its pids relate to ours.

use super::Process;
use crate::error::{Context, Error, ErrorKind, Result};
use crate::id::{Digest, Pid};
use rustix::fs::{Mode, OFlags};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

/// A pid as a /proc numbers it, which may not be how perf and the user do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Slot(pub u32);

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
    pub(super) containers: Mutex<super::container::Index>,
}

pub(super) fn read(dir: impl AsFd, name: &str) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(4096);
    // Through `take`, so that it asks for no size first: /proc has none to give.
    open(dir, name)?.take(u64::MAX).read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub(super) fn open(dir: impl AsFd, name: &str) -> io::Result<File> {
    Ok(rustix::fs::openat(dir, name, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?.into())
}

/// The entries of a folder whose names are numbers.
pub(super) fn numbered(dir: impl AsFd, name: &str) -> io::Result<Vec<u32>> {
    let entries = rustix::fs::Dir::new(open(dir, name)?)?.map_while(std::result::Result::ok);
    Ok(entries.filter_map(|entry| entry.file_name().to_str().ok()?.parse().ok()).collect())
}

/// The numbers after `key` in a file such as `status`.
pub(super) fn numbers(text: &[u8], key: &str) -> Vec<u32> {
    let line = text.split(|&byte| byte == b'\n').find_map(|line| line.strip_prefix(key.as_bytes()));
    String::from_utf8_lossy(line.unwrap_or_default())
        .split_whitespace()
        .filter_map(|number| number.parse().ok())
        .collect()
}

impl Proc {
    pub fn open(given: Option<&Path>) -> Result<Arc<Self>> {
        let path = given.unwrap_or(Path::new("/proc")).to_owned();
        let dir: OwnedFd = File::open(&path).context(|| format!("cannot open {}", path.display()))?.into();
        if given.is_some() && open(&dir, "version").is_err() {
            return Err(Error::usage(format!("{} is not a proc filesystem", path.display()))
                .help("give --proc the place where the host's /proc is mounted"));
        }
        let levels = read(&dir, "self/status").map(|status| numbers(&status, "NSpid:").len());
        let numbering = match (levels, given) {
            (Ok(0 | 1), _) => Numbering::Ours,
            (Ok(levels), None) => Numbering::Outer(levels - 1),
            _ => Numbering::Given,
        };
        Ok(Arc::new(Self { dir, path, numbering, containers: Mutex::default() }))
    }

    pub fn read(&self, name: &str) -> io::Result<Vec<u8>> {
        read(&self.dir, name)
    }

    pub fn file(&self, name: &str) -> io::Result<File> {
        open(&self.dir, name)
    }

    pub fn slots(&self) -> Vec<Slot> {
        numbered(&self.dir, ".").unwrap_or_default().into_iter().map(Slot).collect()
    }

    /// Where this /proc keeps the process or thread that the user calls `pid`.
    pub fn slot_of(&self, pid: Pid) -> Option<Slot> {
        let Numbering::Outer(depth) = self.numbering else { return Some(Slot(pid)) };
        // A pidfd's description gives the pid as this /proc numbers it. Threads need Linux 6.9.
        const THREAD: u32 = libc::O_EXCL as u32;
        let open =
            |flags| rustix::process::pidfd_open(rustix::process::Pid::from_raw(i32::try_from(pid).ok()?)?, flags).ok();
        let flags = [0, THREAD].map(rustix::process::PidfdFlags::from_bits_retain);
        if let Some(handle) = flags.into_iter().find_map(open) {
            return numbers(&self.read(&format!("self/fdinfo/{}", handle.as_raw_fd())).ok()?, "Pid:")
                .first()
                .copied()
                .map(Slot);
        }
        let namespace = |name: &str| rustix::fs::readlinkat(&self.dir, format!("{name}/ns/pid"), Vec::new()).ok();
        self.slots().into_iter().find(|slot| {
            let pids = numbers(&self.read(&format!("{}/status", slot.0)).unwrap_or_default(), "NSpid:");
            pids.get(depth) == Some(&pid) && namespace(&slot.0.to_string()) == namespace("self")
        })
    }

    /// The user's number for `slot`, given its pids in each namespace. `None` if it has none.
    pub(super) fn pid_of(&self, slot: Slot, nested: &[Pid]) -> Option<Pid> {
        let Numbering::Outer(depth) = self.numbering else { return Some(slot.0) };
        // A sibling namespace has the same depth, and other processes under the same numbers.
        nested.get(depth).copied().filter(|&pid| self.slot_of(pid) == Some(slot))
    }

    /// The process that `pid`, which may be a thread's, belongs to.
    pub fn process(self: &Arc<Self>, pid: Pid) -> Result<Process> {
        self.slot_of(pid).map_or_else(|| Err(no_such_process(pid)), |slot| self.at(slot))
    }

    pub fn at(self: &Arc<Self>, slot: Slot) -> Result<Process> {
        Process::open(self, slot)
    }

    /// A cheap number that changes when a process maps or unmaps memory, or its pid is reused.
    /// One library can replace another of the same size, but not without a page fault.
    pub fn fingerprint(&self, slot: Slot) -> Option<Digest> {
        let stat = super::Stat::parse(&self.read(&format!("{}/stat", slot.0)).ok()?)?;
        Some(Digest::of(&crate::perfdata::words(&[stat.start, stat.virtual_size, stat.stack, stat.page_faults])))
    }

    /// A dearer number, which changes only with the executable mappings.
    pub fn code_fingerprint(&self, slot: Slot) -> Option<Digest> {
        let maps = self.read(&format!("{}/maps", slot.0)).ok().filter(|maps| !maps.is_empty())?;
        let code = crate::mapping::parse(&maps).into_iter().filter(|mapping| mapping.executable);
        Some(Digest::of(&code.flat_map(|mapping| mapping.line()).collect::<Vec<_>>()))
    }
}

pub(super) fn no_such_process(pid: Pid) -> Error {
    let help = "check the pid with ps; for a process in a container, use the pid that it has where perf runs";
    Error::new(format!("no process has pid {pid}")).kind(ErrorKind::NoProcess).help(help)
}
