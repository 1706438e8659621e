//! Live processes, containers and sandboxes.

pub(crate) mod boot;
pub(crate) mod cgroup;
pub(crate) mod container;
mod engines;
pub(crate) mod events;
pub(crate) mod gvisor;
pub(crate) mod modules;
pub(crate) mod procfs;
pub(crate) mod select;
pub(crate) mod wanted;

use crate::addr::{ProcessAddr, Span};
use crate::blob::{self, Blob};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::id::{BuildId, Pid, ProcessId};
use crate::limits;
use crate::mapping::{self, Mapping};
use crate::sys::fs::{self, Root};
use crate::sys::{clock, deadline, query};
use crate::text::Name;
use procfs::{Proc, Slot, numbered, numbers};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

/// A live process. It holds its folder in /proc open, so a later owner of its pid is never read.
#[derive(Clone)]
pub(crate) struct Process {
    pub proc: Arc<Proc>,
    pub id: ProcessId,
    pub slot: Slot,
    /// Its pid in each namespace, outermost first.
    pub nested_pids: Vec<Pid>,
    pub comm: Name,
    pub parent: Slot,
    /// The folder of a thread that is still running: the main one's is empty once it has exited.
    dir: Arc<OwnedFd>,
}

/// The fields of /proc/PID/stat that we use.
struct Stat {
    comm: Name,
    exited: bool,
    parent: Slot,
    kernel_thread: bool,
    /// Whether it has run no program since its fork.
    is_copy: bool,
    start: u64,
    virtual_size: u64,
    page_faults: u64,
    stack: u64,
}

impl Stat {
    fn parse(text: &[u8]) -> Option<Self> {
        const KERNEL_THREAD: u64 = 0x20_0000;
        const FORKED_WITHOUT_EXEC: u64 = 0x40;
        // The comm may hold anything, parentheses included.
        let (open, close) = (memchr::memchr(b'(', text)?, memchr::memrchr(b')', text)?);
        let fields: Vec<_> = std::str::from_utf8(&text[close + 1..]).ok()?.split_whitespace().collect();
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        Some(Self {
            comm: Name::new(text.get(open + 1..close)?),
            exited: matches!(*fields.first()?, "Z" | "X"),
            parent: Slot(field(4)? as u32),
            kernel_thread: field(9)? & KERNEL_THREAD != 0,
            is_copy: field(9)? & FORKED_WITHOUT_EXEC != 0,
            start: field(22)?,
            virtual_size: field(23)?,
            page_faults: field(10)?,
            stack: field(28).unwrap_or(0),
        })
    }
}

impl Process {
    fn open(proc: &Arc<Proc>, slot: Slot) -> Result<Self> {
        let gone = || procfs::no_such_process(slot.0);
        let enter = |slot: u32| {
            let dir: OwnedFd = proc.file(&slot.to_string()).ok()?.into();
            Some((Stat::parse(&procfs::read(&dir, "stat").ok()?)?, dir))
        };
        let (stat, mut dir) = enter(slot.0).ok_or_else(gone)?;
        let status = procfs::read(&dir, "status").map_err(|_| gone())?;
        if let Some(&leader) = numbers(&status, "Tgid:").first().filter(|&&leader| leader != slot.0) {
            return Self::open(proc, Slot(leader));
        }
        let nested_pids = Some(numbers(&status, "NSpid:")).filter(|pids| !pids.is_empty()).unwrap_or(vec![slot.0]);
        let pid = proc.pid_of(slot, &nested_pids).ok_or_else(gone)?;
        let unusable = |what: &str, help: &str| {
            Error::new(format!("pid {pid} ({}) {what}", stat.comm)).kind(ErrorKind::NoProcess).help(help)
        };
        if stat.kernel_thread {
            return Err(unusable(
                "is a kernel thread, which has no user code",
                "perf names kernel code by itself, from /proc/kallsyms",
            ));
        }
        if stat.exited {
            let mut threads = numbered(&dir, "task").unwrap_or_default().into_iter().filter_map(enter);
            let zombie =
                || unusable("is a zombie: it has exited and its memory is gone", "run this while the process is alive");
            dir = threads.find(|(thread, _)| !thread.exited).ok_or_else(zombie)?.1;
        }
        let id = ProcessId { pid, start: stat.start };
        Ok(Self { proc: proc.clone(), id, slot, nested_pids, comm: stat.comm, parent: stat.parent, dir: Arc::new(dir) })
    }

    pub fn read(&self, name: &str) -> io::Result<Vec<u8>> {
        procfs::read(&*self.dir, name)
    }

    /// When it started, by the wall clock.
    pub fn started(&self) -> i64 {
        clock::booted().saturating_add(clock::ticks_to_nanos(self.id.start))
    }

    pub fn exited_error(&self) -> Error {
        let message = format!("pid {} exited while it was being read", self.id.pid);
        Error::new(message)
            .kind(ErrorKind::NoProcess)
            .help("`perfmap-gen watch` catches processes that live only briefly")
    }

    pub fn mappings(&self) -> Result<Vec<Mapping>> {
        match self.read("maps") {
            Ok(text) if !text.is_empty() => Ok(mapping::parse(&text)),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                let denied = Err(error).context(|| format!("cannot read the mappings of pid {}", self.id.pid));
                denied.map_err(|error| {
                    error.help("run as that process's user, or with CAP_SYS_PTRACE (as root, for instance)")
                })
            }
            _ => Err(self.exited_error()),
        }
    }

    pub fn arguments(&self) -> Vec<Name> {
        let line = self.read("cmdline").unwrap_or_default();
        line.split(|&byte| byte == 0).filter(|argument| !argument.is_empty()).map(Name::new).collect()
    }

    /// Its arguments and its environment, with blanks between them.
    pub fn settings(&self) -> Vec<u8> {
        let bytes = ["cmdline", "environ"].into_iter().flat_map(|name| self.read(name).unwrap_or_default());
        bytes.map(|byte| if byte == 0 { b' ' } else { byte }).collect()
    }

    /// Where a link such as `exe` or `root` points.
    pub fn link(&self, name: &str) -> Option<Name> {
        rustix::fs::readlinkat(&*self.dir, name, Vec::new()).ok().map(|target| Name::new(target.as_bytes()))
    }

    /// Opens the file behind a link, if it is a regular file.
    pub fn open_link(&self, name: impl Into<String>) -> io::Result<Blob> {
        fs::open_link(&self.dir, name.into())
    }

    /// The `map_files` link of a mapping. Its numbers have no leading zeros.
    pub fn mapping_link(span: Span<ProcessAddr>) -> String {
        format!("map_files/{:x}-{:x}", span.start.0, span.end.0)
    }

    pub fn root(&self) -> io::Result<Root> {
        Root::jail(&*self.dir, "root".as_ref())
    }

    /// What decides which file a path means to it: its mount namespace and its root.
    pub fn view(&self) -> Option<(Name, Name)> {
        self.link("ns/mnt").zip(self.link("root"))
    }

    /// The same for us.
    pub fn our_view() -> Option<&'static (Name, Name)> {
        static OURS: std::sync::OnceLock<Option<(Name, Name)>> = std::sync::OnceLock::new();
        OURS.get_or_init(|| Some((Name::of_path(&std::fs::read_link("/proc/self/ns/mnt").ok()?), Name::new("/"))))
            .as_ref()
    }

    pub fn user(&self) -> Option<u32> {
        numbers(&self.read("status").ok()?, "Uid:").first().copied()
    }

    /// The IDs of the mounts in its namespace.
    pub fn mounts(&self) -> Vec<u64> {
        let text = self.read("mountinfo").unwrap_or_default();
        crate::text::lines(&text)
            .filter_map(|line| str::from_utf8(crate::text::word(line).0).ok()?.parse().ok())
            .collect()
    }

    /// The link and the target of each descriptor that has a path.
    pub fn descriptors(&self) -> io::Result<Vec<(String, Name)>> {
        let links = numbered(&*self.dir, "fd")?.into_iter().map(|number| format!("fd/{number}"));
        Ok(links
            .filter_map(|link| self.link(&link).filter(|path| path.starts_with(b"/")).map(|path| (link, path)))
            .collect())
    }

    pub fn writes_to(&self, path: &std::path::Path) -> bool {
        let for_writing = |link: &str| {
            let info = self.read(&link.replace("fd/", "fdinfo/")).unwrap_or_default();
            // The flags are in octal, and the last digit is the access mode.
            numbers(&info, "flags:").first().is_some_and(|flags| flags % 10 != 0)
        };
        self.descriptors()
            .is_ok_and(|open| open.iter().any(|(link, target)| target.as_path() == path && for_writing(link)))
    }

    pub fn open_memory(&self) -> io::Result<std::fs::File> {
        procfs::open(&*self.dir, "mem")
    }

    /// A copy of its memory. A page of it may be backed by a filesystem that never answers.
    pub fn memory(&self, span: Span<ProcessAddr>) -> io::Result<Vec<u8>> {
        let file = self.open_memory()?;
        deadline::within(limits::ANSWER_TIME, move || {
            let mut bytes = blob::buffer(span.len())?;
            file.read_exact_at(&mut bytes, span.start.0).map(|()| bytes)
        })
    }

    /// The build ID of the file mapped at `addr`, where the kernel will tell.
    pub fn mapped_build_id(&self, addr: ProcessAddr) -> Option<BuildId> {
        let maps = procfs::open(&*self.dir, "maps").ok()?;
        deadline::within(limits::ANSWER_TIME, move || Ok(query::mapped_build_id(&maps, addr))).ok()?
    }

    pub fn parent(&self) -> Option<Self> {
        self.proc.at(self.parent).ok()
    }

    fn stat(&self) -> Option<Stat> {
        Stat::parse(&self.read("stat").ok()?)
    }

    pub fn is_alive(&self) -> bool {
        self.stat().is_some_and(|stat| !stat.exited) || self.proc.at(self.slot).is_ok_and(|now| now.id == self.id)
    }

    /// The process that it is a copy of, if that still runs the same program.
    pub fn original(&self) -> Option<Self> {
        let stack = self.stat().filter(|stat| stat.is_copy && stat.stack != 0)?.stack;
        self.parent().filter(|parent| parent.stat().is_some_and(|stat| stat.stack == stack))
    }

    /// How far its CLOCK_MONOTONIC is ahead of ours.
    pub fn clock_skew(&self) -> Option<i64> {
        let offset = |text: io::Result<Vec<u8>>| {
            let text = String::from_utf8(text.ok()?).ok()?;
            let mut numbers =
                text.strip_prefix("monotonic")?.split_whitespace().map(|number| number.parse::<i64>().ok());
            numbers.next()??.checked_mul(clock::SECOND)?.checked_add(numbers.next()??)
        };
        if self.link("ns/time") == std::fs::read_link("/proc/self/ns/time").ok().map(|ours| Name::of_path(&ours)) {
            return Some(0);
        }
        // The file describes the namespace of its children.
        let theirs = offset(self.proc.read(&format!("{}/timens_offsets", self.slot.0)))
            .filter(|_| self.link("ns/time") == self.link("ns/time_for_children"))?;
        Some(theirs - offset(std::fs::read("/proc/self/timens_offsets"))?)
    }

    /// Each thread's id, as perf sees it, and its comm.
    pub fn threads(&self) -> Vec<(Pid, Name)> {
        let thread = |slot: u32| {
            let tid = match self.proc.numbering {
                procfs::Numbering::Outer(depth) => {
                    *numbers(&self.read(&format!("task/{slot}/status")).ok()?, "NSpid:").get(depth)?
                }
                _ => slot,
            };
            Some((tid, Name::new(self.read(&format!("task/{slot}/comm")).ok()?).without_suffix("\n")))
        };
        numbered(&*self.dir, "task").unwrap_or_default().into_iter().filter_map(thread).collect()
    }

    pub fn children(&self) -> Vec<Slot> {
        let tasks = numbered(&*self.dir, "task").unwrap_or_default();
        let lists: Vec<_> = tasks.iter().filter_map(|task| self.read(&format!("task/{task}/children")).ok()).collect();
        if lists.is_empty() && !tasks.is_empty() {
            // Not every kernel has those lists.
            let parent = |slot: &Slot| Some(Stat::parse(&self.proc.read(&format!("{}/stat", slot.0)).ok()?)?.parent);
            return self.proc.slots().into_iter().filter(|slot| parent(slot) == Some(self.slot)).collect();
        }
        lists.iter().flat_map(|list| numbers(list, "")).map(Slot).collect()
    }

    /// Parents come before their children.
    pub fn descendants(&self) -> Vec<Self> {
        let open = |parent: &Self| {
            parent.children().into_iter().filter_map(|slot| self.proc.at(slot).ok()).collect::<Vec<_>>()
        };
        let (mut found, mut next) = (open(self), 0);
        while let Some(parent) = found.get(next) {
            found.extend(open(parent));
            next += 1;
        }
        found
    }
}
