//! Describes an event, and opens it.

use crate::base::id::Pid;
use crate::sys::raw::check_status;
use perf_event_open_sys::bindings::{
    PERF_ATTR_SIZE_VER6, PERF_COUNT_SW_DUMMY, PERF_FLAG_FD_CLOEXEC, PERF_FLAG_PID_CGROUP,
    PERF_FORMAT_LOST, PERF_TYPE_SOFTWARE, perf_event_attr,
};
use perf_event_open_sys::{ioctls, perf_event_open};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

/// The size of `perf_event_attr` in Linux 5.5. That version has all that we use, and old perf can read it.
const ATTR_SIZE: u32 = PERF_ATTR_SIZE_VER6;

#[derive(Clone, Copy)]
pub(crate) struct Attr(pub perf_event_attr);

/// Whose events to receive.
#[derive(Clone, Copy)]
pub(crate) enum EventScope<'a> {
    /// One thread. 0 means the calling one.
    Thread(Pid),
    /// The threads in the cgroup that has this directory.
    Cgroup(BorrowedFd<'a>),
    Everyone,
}

impl Attr {
    pub fn new(kind: u32, config: u64) -> Self {
        let mut attr = Self(perf_event_attr::default());
        attr.0.size = ATTR_SIZE;
        attr.0.set_sample_id_all(1);
        attr.set_event(kind, config);
        attr
    }

    fn set_event(&mut self, kind: u32, config: u64) {
        self.0.type_ = kind;
        self.0.config = config;
    }

    /// An event that counts nothing, and that needs as little privilege as any event can.
    pub fn dummy() -> Self {
        let mut attr = Self::new(PERF_TYPE_SOFTWARE, PERF_COUNT_SW_DUMMY.into());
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

    /// Splits the event into one for its samples alone, and one for its other records if it asks for mappings.
    pub fn split(self) -> (Self, Option<Self>) {
        let mut samples = self;
        samples.0.set_mmap(0);
        samples.0.set_mmap2(0);
        samples.0.set_mmap_data(0);
        samples.0.set_comm(0);
        samples.0.set_task(0);
        samples.0.set_ksymbol(0);
        if self.0.mmap() == 0 {
            return (samples, None);
        }
        let mut others = self;
        others.set_event(PERF_TYPE_SOFTWARE, PERF_COUNT_SW_DUMMY.into());
        (samples, Some(others))
    }

    /// Keeps the event off until the thread that has it, or has inherited it, runs a new program.
    pub fn start_at_exec(&mut self) {
        self.0.set_disabled(1);
        self.0.set_enable_on_exec(1);
    }

    /// The same event, with a count of the records that were dropped, for [`lost`].
    pub fn counting_losses(mut self) -> Self {
        self.0.read_format = PERF_FORMAT_LOST.into();
        self
    }

    /// Makes the ring wake its reader once it holds `bytes`.
    pub fn wake_at(&mut self, bytes: u32) {
        self.0.set_watermark(1);
        self.0.wakeup_watermark = bytes;
    }

    /// The attribute as a recording stores it.
    pub fn as_bytes(&self) -> &[u8] {
        // SAFETY: the struct is larger than this, has no padding and starts out zeroed.
        unsafe { std::slice::from_raw_parts((&raw const self.0).cast(), ATTR_SIZE as usize) }
    }

    /// Opens the event on one CPU, or with `None` on whichever CPU the thread runs on.
    pub fn open(mut self, scope: EventScope<'_>, cpu: Option<u32>) -> io::Result<OwnedFd> {
        const ANY: i32 = -1;
        const NO_GROUP: i32 = -1;
        let mut flags = PERF_FLAG_FD_CLOEXEC;
        let pid = match scope {
            EventScope::Thread(tid) => tid as i32,
            EventScope::Cgroup(directory) => {
                flags |= PERF_FLAG_PID_CGROUP;
                directory.as_raw_fd()
            }
            EventScope::Everyone => ANY,
        };
        let cpu = cpu.map_or(ANY, |cpu| cpu as i32);
        // SAFETY: the attribute is valid for the size that it states.
        let fd = check_status(unsafe {
            perf_event_open(&mut self.0, pid, cpu, NO_GROUP, flags.into())
        })?;
        // SAFETY: the kernel has just made this descriptor, so nothing else owns it.
        Ok(unsafe { OwnedFd::from_raw_fd(fd) })
    }
}

/// The number by which records name an open event.
pub(crate) fn id(event: &OwnedFd) -> io::Result<u64> {
    let mut id = 0;
    // SAFETY: the request writes one u64.
    check_status(unsafe { ioctls::ID(event.as_raw_fd(), &mut id) })?;
    Ok(id)
}

/// How many of an event's records the kernel has dropped, if the event counts them.
pub(crate) fn lost(event: &OwnedFd) -> Option<u64> {
    // The event's own count comes first.
    let mut counts = [0; 16];
    let size = rustix::io::read(event, &mut counts).ok()?;
    let lost = counts[..size].get(8..)?;
    Some(u64::from_ne_bytes(lost.try_into().ok()?))
}

pub(crate) fn enable(event: &OwnedFd) -> io::Result<()> {
    // SAFETY: the request takes no pointer.
    check_status(unsafe { ioctls::ENABLE(event.as_raw_fd(), 0) })?;
    Ok(())
}
