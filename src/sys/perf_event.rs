//! `perf_event_open` and its ring buffers.

use crate::id::Pid;
pub(crate) use perf_event_open_sys::bindings as sys;
use rustix::event::{PollFd, PollFlags};
use rustix::mm::{self, MapFlags, ProtFlags};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

/// The size of `perf_event_attr` in Linux 5.5: it has all that we use, and old perf reads it.
const ATTR_SIZE: usize = 120;

#[derive(Clone, Copy)]
pub(crate) struct Attr(pub sys::perf_event_attr);

/// Whose events to receive.
#[derive(Clone, Copy)]
pub(crate) enum Scope<'a> {
    /// One thread; 0 is the calling one.
    Thread(Pid),
    Cgroup(BorrowedFd<'a>),
    Everyone,
}

impl Attr {
    pub fn new(kind: u32, config: u64) -> Self {
        let mut attr = sys::perf_event_attr::default();
        (attr.type_, attr.config, attr.size) = (kind, config, ATTR_SIZE as u32);
        attr.set_sample_id_all(1);
        Self(attr)
    }

    /// An event that counts nothing, and that needs no more privilege than there is to be had.
    pub fn dummy() -> Self {
        let mut attr = Self::new(sys::PERF_TYPE_SOFTWARE, sys::PERF_COUNT_SW_DUMMY.into());
        attr.0.set_exclude_kernel(1);
        attr.0.set_exclude_hv(1);
        attr
    }

    /// Asks for the records that describe address spaces.
    pub fn track_mappings(&mut self) {
        self.0.set_mmap(1);
        self.0.set_mmap2(1);
        self.0.set_comm(1);
        self.0.set_comm_exec(1);
        self.0.set_task(1);
    }

    /// An event for its samples alone, and one for its other records, if it asks for any.
    pub fn split(self) -> (Self, Option<Self>) {
        let (mut samples, mut others) = (self, self);
        (others.0.type_, others.0.config) = (sys::PERF_TYPE_SOFTWARE, sys::PERF_COUNT_SW_DUMMY.into());
        type Raw = sys::perf_event_attr;
        for set in [Raw::set_mmap, Raw::set_mmap2, Raw::set_mmap_data, Raw::set_comm, Raw::set_task, Raw::set_ksymbol] {
            set(&mut samples.0, 0);
        }
        (samples, (self.0.mmap() == 1).then_some(others))
    }

    /// Keeps the event off until the thread that has it, or has inherited it, runs a new program.
    pub fn start_at_exec(&mut self) {
        self.0.set_disabled(1);
        self.0.set_enable_on_exec(1);
    }

    /// Makes the ring wake its reader once it holds `bytes`.
    pub fn wake_at(&mut self, bytes: u32) {
        self.0.set_watermark(1);
        self.0.wakeup_watermark = bytes;
    }

    pub fn as_bytes(&self) -> &[u8] {
        // SAFETY: the struct is larger than this, has no padding and starts out zeroed.
        unsafe { std::slice::from_raw_parts((&raw const self.0).cast(), ATTR_SIZE) }
    }

    pub fn open(mut self, scope: Scope<'_>, cpu: Option<u32>) -> io::Result<OwnedFd> {
        let (pid, flags) = match scope {
            Scope::Thread(tid) => (tid as i32, 0),
            Scope::Cgroup(folder) => (folder.as_raw_fd(), sys::PERF_FLAG_PID_CGROUP),
            Scope::Everyone => (-1, 0),
        };
        let (cpu, flags) = (cpu.map_or(-1, |cpu| cpu as i32), flags | sys::PERF_FLAG_FD_CLOEXEC);
        // SAFETY: the attribute is valid for the size that it states.
        let fd = unsafe { perf_event_open_sys::perf_event_open(&mut self.0, pid, cpu, -1, flags.into()) };
        // SAFETY: the kernel has just made this descriptor, so nothing else owns it.
        checked(fd).map(|()| unsafe { OwnedFd::from_raw_fd(fd) })
    }
}

fn checked(status: i32) -> io::Result<()> {
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// The number by which records name `event`.
pub(crate) fn id(event: &OwnedFd) -> io::Result<u64> {
    let mut id = 0;
    // SAFETY: the request writes one u64.
    checked(unsafe { perf_event_open_sys::ioctls::ID(event.as_raw_fd(), &mut id) }).map(|()| id)
}

pub(crate) fn enable(event: &OwnedFd) -> io::Result<()> {
    // SAFETY: the request takes no pointer.
    checked(unsafe { perf_event_open_sys::ioctls::ENABLE(event.as_raw_fd(), 0) })
}

/// The buffer that the kernel writes one CPU's records to.
pub(crate) struct Ring {
    owner: OwnedFd,
    base: *mut u8,
    page: usize,
    size: usize,
}

// SAFETY: the mapping belongs to this value alone and is tied to no thread.
unsafe impl Send for Ring {}

impl Ring {
    /// Maps `pages` pages, a power of two, behind the control page.
    pub fn new(owner: OwnedFd, pages: usize) -> io::Result<Self> {
        let page = rustix::param::page_size();
        let (size, access) = (pages * page, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: a new mapping at an address that the kernel picks aliases nothing.
        let base = unsafe { mm::mmap(std::ptr::null_mut(), page + size, access, MapFlags::SHARED, &owner, 0)? };
        Ok(Self { owner, base: base.cast(), page, size })
    }

    /// Sends the records of `event`, which must be on the same CPU, to this ring.
    pub fn adopt(&self, event: &OwnedFd) -> io::Result<()> {
        // SAFETY: the request takes a descriptor, not a pointer.
        checked(unsafe { perf_event_open_sys::ioctls::SET_OUTPUT(event.as_raw_fd(), self.owner.as_raw_fd()) })
    }

    /// Moves every finished record to `out`.
    pub fn drain(&mut self, out: &mut Vec<u8>) {
        let control = self.base.cast::<sys::perf_event_mmap_page>();
        // SAFETY: both fields are aligned, live as long as the mapping, and are only accessed atomically.
        let (head, tail) = unsafe {
            (AtomicU64::from_ptr(&raw mut (*control).data_head), AtomicU64::from_ptr(&raw mut (*control).data_tail))
        };
        let (end, start) = (head.load(Ordering::Acquire), tail.load(Ordering::Relaxed));
        let (at, len) = (start as usize % self.size, (end.wrapping_sub(start) as usize).min(self.size));
        let first = len.min(self.size - at);
        for (at, len) in [(at, first), (0, len - first)] {
            // SAFETY: the range is inside the data pages, and the kernel leaves it alone until the tail moves.
            out.extend_from_slice(unsafe { std::slice::from_raw_parts(self.base.add(self.page + at), len) });
        }
        tail.store(end, Ordering::Release);
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made, and no reference into it is left.
        _ = unsafe { mm::munmap(self.base.cast(), self.page + self.size) };
    }
}

/// Sleeps until a ring has data, one of `others` is readable, a signal comes or `limit` passes.
pub(crate) fn wait(rings: &[Ring], others: &[BorrowedFd<'_>], limit: Duration) {
    let rings = rings.iter().map(|ring| PollFd::new(&ring.owner, PollFlags::IN));
    let mut fds: Vec<_> = rings.chain(others.iter().map(|fd| PollFd::new(fd, PollFlags::IN))).collect();
    _ = rustix::event::poll(&mut fds, limit.try_into().ok().as_ref());
}

/// A sysctl below `kernel`.
pub(crate) fn setting(name: &str) -> Option<i64> {
    std::fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()?.trim().parse().ok()
}

/// What it takes to open any event. Debian's and Ubuntu's kernels have a level that CAP_PERFMON does not pass.
pub(crate) fn capability() -> &'static str {
    match setting("perf_event_paranoid") {
        Some(3..) => "CAP_SYS_ADMIN (or CAP_PERFMON with kernel.perf_event_paranoid at 2)",
        _ => "CAP_PERFMON",
    }
}

pub(crate) fn online_cpus() -> Vec<u32> {
    let list = std::fs::read_to_string("/sys/devices/system/cpu/online").unwrap_or_default();
    let ranges = list.trim().split(',').filter_map(|range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(first.parse().ok()?..=last.parse().ok()?)
    });
    let cpus: Vec<u32> = ranges.flatten().collect();
    if !cpus.is_empty() {
        return cpus;
    }
    // An empty container has no /sys; /proc/stat has a line for each online CPU.
    let stat = std::fs::read_to_string("/proc/stat").unwrap_or_default();
    stat.lines().filter_map(|line| line.strip_prefix("cpu")?.split(' ').next()?.parse().ok()).collect()
}
