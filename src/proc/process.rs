//! One live process: opening it, and reading its identity and its memory.

use super::procfs::{self, Proc, Slot, first_number, numbered_entries, numbers};
use super::stat::Stat;
use crate::base::addr::{ProcessAddr, Span};
use crate::base::error::{Context, Error, ErrorKind, Result};
use crate::base::id::{BuildId, Pid, ProcessId};
use crate::base::limits;
use crate::base::mapping::{self, Mapping};
use crate::base::text::{Name, lines, word};
use crate::sys::blob::{self, Blob};
use crate::sys::fs::{Root, open_link};
use crate::sys::{clock, deadline, query};
use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, LazyLock};

/// A live process. It holds its directory in /proc open, so a later owner of its pid is never read.
#[derive(Clone)]
pub(crate) struct Process {
    pub proc: Arc<Proc>,
    pub id: ProcessId,
    pub slot: Slot,
    /// Its pid in each namespace, outermost first.
    pub nested_pids: Vec<Pid>,
    pub comm: Name,
    pub parent: Slot,
    /// The directory of a thread that is still running. The main thread's is empty once that has exited.
    pub(super) dir: Arc<OwnedFd>,
}

impl Proc {
    /// The process that `pid`, which may be a thread's, belongs to.
    pub fn process(self: &Arc<Self>, pid: Pid) -> Result<Process> {
        match self.slot_of(pid) {
            Some(slot) => self.at(slot),
            None => Err(no_such_process(pid)),
        }
    }

    /// The process with this pid and start time, if it still runs.
    pub fn running(self: &Arc<Self>, id: ProcessId) -> Option<Process> {
        self.process(id.pid).ok().filter(|process| process.id == id)
    }

    /// The process that the thread at `slot` belongs to.
    pub fn at(self: &Arc<Self>, slot: Slot) -> Result<Process> {
        Process::open(self, slot)
    }

    /// Every process that has user code. Each is opened only when the iterator gets to it.
    pub(super) fn processes(self: &Arc<Self>) -> impl Iterator<Item = Process> {
        self.slots()
            .into_iter()
            .filter_map(|slot| self.at(slot).ok())
    }
}

/// A thread's directory in /proc.
struct Task {
    dir: OwnedFd,
    stat: Stat,
}

impl Task {
    fn open(proc: &Proc, slot: Slot) -> Option<Self> {
        let dir: OwnedFd = proc.file(&slot.0.to_string()).ok()?.into();
        let stat = Stat::parse(&procfs::read(&dir, "stat").ok()?)?;
        Some(Self { dir, stat })
    }

    /// A thread that has not exited, in the process whose directory is `dir`.
    fn any_running(proc: &Proc, dir: &OwnedFd) -> Option<Self> {
        for thread in numbered_entries(dir, "task").unwrap_or_default() {
            if let Some(task) = Self::open(proc, Slot(thread))
                && !task.stat.exited
            {
                return Some(task);
            }
        }
        None
    }
}

impl Process {
    fn open(proc: &Arc<Proc>, slot: Slot) -> Result<Self> {
        let Some(Task { mut dir, stat }) = Task::open(proc, slot) else {
            return Err(no_such_process(slot.0));
        };
        let Ok(status) = procfs::read(&dir, "status") else {
            return Err(no_such_process(slot.0));
        };
        if let Some(main_thread) = first_number(&status, "Tgid:")
            && main_thread != slot.0
        {
            return Self::open(proc, Slot(main_thread));
        }
        let mut nested_pids = numbers(&status, "NSpid:");
        if nested_pids.is_empty() {
            nested_pids.push(slot.0);
        }
        let Some(pid) = proc.pid_of(slot, &nested_pids) else {
            return Err(no_such_process(slot.0));
        };
        if stat.is_kernel_thread {
            return Err(kernel_thread_error(pid, &stat.comm));
        }
        if stat.exited {
            match Task::any_running(proc, &dir) {
                Some(thread) => dir = thread.dir,
                None => return Err(zombie_error(pid, &stat.comm)),
            }
        }
        Ok(Self {
            proc: proc.clone(),
            id: ProcessId {
                pid,
                start: stat.start,
            },
            slot,
            nested_pids,
            comm: stat.comm,
            parent: Slot(stat.parent),
            dir: Arc::new(dir),
        })
    }

    /// Reads a file in its directory in /proc.
    pub fn read(&self, name: &str) -> io::Result<Vec<u8>> {
        procfs::read(&*self.dir, name)
    }

    pub(super) fn stat(&self) -> Option<Stat> {
        Stat::parse(&self.read("stat").ok()?)
    }

    /// The pid that it knows itself by.
    pub fn own_pid(&self) -> Pid {
        self.nested_pids.last().copied().unwrap_or(self.id.pid)
    }

    /// When it started, by the wall clock.
    pub fn started(&self) -> i64 {
        clock::booted().saturating_add(clock::ticks_to_nanos(self.id.start))
    }

    /// The thread whose directory we hold may have exited while others go on, so those are tried too.
    pub fn is_alive(&self) -> bool {
        self.stat().is_some_and(|stat| !stat.exited)
            || self.proc.at(self.slot).is_ok_and(|now| now.id == self.id)
    }

    pub fn exited_error(&self) -> Error {
        Error::new(format!(
            "pid {} exited while it was being read",
            self.id.pid
        ))
        .with_kind(ErrorKind::NoProcess)
        .help("`perfmap-gen watch` catches processes that live only briefly")
    }

    pub fn mappings(&self) -> Result<Vec<Mapping>> {
        const HELP: &str =
            "run as that process's user, or with CAP_SYS_PTRACE (as root, for instance)";
        match self.read("maps") {
            Ok(text) if !text.is_empty() => Ok(mapping::parse(&text)),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Err(error)
                .context(|| format!("cannot read the mappings of pid {}", self.id.pid))
                .map_err(|error| error.help(HELP)),
            _ => Err(self.exited_error()),
        }
    }

    /// Its command line, without the empty arguments.
    pub fn arguments(&self) -> Vec<Name> {
        let line = self.read("cmdline").unwrap_or_default();
        line.split(|&byte| byte == 0)
            .filter(|argument| !argument.is_empty())
            .map(Name::new)
            .collect()
    }

    /// Its arguments and its environment, with blanks between them.
    pub fn settings(&self) -> Vec<u8> {
        let mut text = self.read("cmdline").unwrap_or_default();
        text.extend(self.read("environ").unwrap_or_default());
        for byte in &mut text {
            if *byte == 0 {
                *byte = b' ';
            }
        }
        text
    }

    /// Where a link such as `exe` or `root` points.
    pub fn link(&self, name: &str) -> Option<Name> {
        let target = rustix::fs::readlinkat(&*self.dir, name, Vec::new()).ok()?;
        Some(Name::new(target.as_bytes()))
    }

    /// Opens the file behind a link, if it is a regular file.
    pub fn open_link(&self, name: impl Into<String>) -> io::Result<Blob> {
        open_link(&self.dir, name.into())
    }

    /// The `map_files` link of a mapping. Its numbers have no leading zeros.
    pub fn mapping_link(span: Span<ProcessAddr>) -> String {
        format!("map_files/{:x}-{:x}", span.start.0, span.end.0)
    }

    pub fn root(&self) -> io::Result<Root> {
        Root::jail(&*self.dir, "root".as_ref())
    }

    /// Its mount namespace and its root, which decide what file a path means to it.
    pub fn view(&self) -> Option<(Name, Name)> {
        self.link("ns/mnt").zip(self.link("root"))
    }

    /// The [`Self::view`] of our own process.
    pub fn our_view() -> Option<&'static (Name, Name)> {
        static OURS: LazyLock<Option<(Name, Name)>> =
            LazyLock::new(|| Some((our_namespace("mnt")?, Name::new("/"))));
        OURS.as_ref()
    }

    /// The IDs of the mounts in its namespace.
    pub fn mounts(&self) -> Vec<u64> {
        let text = self.read("mountinfo").unwrap_or_default();
        lines(&text).filter_map(mount_id).collect()
    }

    /// Its real user ID.
    pub fn user(&self) -> Option<u32> {
        first_number(&self.read("status").ok()?, "Uid:")
    }

    /// The user and the group that the files it creates belong to, as our own user namespace numbers them.
    pub fn file_owner(&self) -> Option<(u32, u32)> {
        /// It follows the real, the effective and the saved ID.
        const FILESYSTEM_ID: usize = 3;
        let status = self.read("status").ok()?;
        let user = *numbers(&status, "Uid:").get(FILESYSTEM_ID)?;
        let group = *numbers(&status, "Gid:").get(FILESYSTEM_ID)?;
        Some((user, group))
    }

    pub fn open_memory(&self) -> io::Result<File> {
        procfs::open(&*self.dir, "mem")
    }

    /// The file that says which of its pages are in memory.
    pub fn open_pagemap(&self) -> io::Result<File> {
        procfs::open(&*self.dir, "pagemap")
    }

    /// A copy of its memory. There is a time limit, since a page may be backed by a filesystem that never answers.
    pub fn memory(&self, span: Span<ProcessAddr>) -> io::Result<Vec<u8>> {
        let file = self.open_memory()?;
        deadline::within(limits::ANSWER_TIME, move || {
            let mut bytes = blob::buffer(span.len())?;
            file.read_exact_at(&mut bytes, span.start.0)?;
            Ok(bytes)
        })
    }

    /// The build ID of the file mapped at `addr`, where the kernel will tell.
    pub fn mapped_build_id(&self, addr: ProcessAddr) -> Option<BuildId> {
        let maps = procfs::open(&*self.dir, "maps").ok()?;
        deadline::within(limits::ANSWER_TIME, move || {
            Ok(query::mapped_build_id(&maps, addr))
        })
        .ok()?
    }

    /// How far its CLOCK_MONOTONIC is ahead of ours.
    pub fn clock_skew(&self) -> Option<i64> {
        if self.link("ns/time") == our_namespace("time") {
            return Some(0);
        }
        let theirs = monotonic_offset(&self.proc.read_in(self.slot, "timens_offsets").ok()?)?;
        // That file describes the namespace of its children, which need not be its own.
        if self.link("ns/time") != self.link("ns/time_for_children") {
            return None;
        }
        let ours = monotonic_offset(&fs::read("/proc/self/timens_offsets").ok()?)?;
        Some(theirs - ours)
    }
}

fn our_namespace(kind: &str) -> Option<Name> {
    let target = fs::read_link(format!("/proc/self/ns/{kind}")).ok()?;
    Some(Name::of_path(&target))
}

/// The first field of a line of `mountinfo`.
fn mount_id(line: &[u8]) -> Option<u64> {
    let (id, _) = word(line);
    str::from_utf8(id).ok()?.parse().ok()
}

/// Reads `monotonic SECONDS NANOSECONDS`, the first line of `timens_offsets`, as nanoseconds.
fn monotonic_offset(text: &[u8]) -> Option<i64> {
    let text = str::from_utf8(text).ok()?;
    let mut fields = text.strip_prefix("monotonic")?.split_whitespace();
    let seconds: i64 = fields.next()?.parse().ok()?;
    let nanoseconds: i64 = fields.next()?.parse().ok()?;
    seconds.checked_mul(clock::SECOND)?.checked_add(nanoseconds)
}

fn no_such_process(pid: Pid) -> Error {
    Error::new(format!("no process has pid {pid}"))
        .with_kind(ErrorKind::NoProcess)
        .help("check the pid with ps; for a process in a container, use the pid that it has where perf runs")
}

fn kernel_thread_error(pid: Pid, comm: &Name) -> Error {
    Error::new(format!(
        "pid {pid} ({comm}) is a kernel thread, which has no user code"
    ))
    .with_kind(ErrorKind::NoProcess)
    .help("perf names kernel code by itself, from /proc/kallsyms")
}

fn zombie_error(pid: Pid, comm: &Name) -> Error {
    Error::new(format!(
        "pid {pid} ({comm}) is a zombie: it has exited and its memory is gone"
    ))
    .with_kind(ErrorKind::NoProcess)
    .help("run this while the process is alive")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_namespace_s_offset_is_read_as_nanoseconds() {
        for (text, offset) in [
            ("monotonic   2   5\nboottime 9 0\n", Some(2_000_000_005)),
            ("monotonic  -2   5\n", Some(-1_999_999_995)),
            ("monotonic 9223372036854775807 0\n", None),
            ("boottime 9 0\n", None),
        ] {
            assert_eq!(monotonic_offset(text.as_bytes()), offset, "{text}");
        }
    }
}
