//! The ring buffers through which the kernel delivers records.

use crate::sys::raw::check_status;
use perf_event_open_sys::bindings::perf_event_mmap_page;
use perf_event_open_sys::ioctls;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::mm::{self, MapFlags, ProtFlags};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

/// The buffer that the kernel writes one CPU's records to.
///
/// Its mapping has one control page and then the data. The kernel writes at the head and we read at the tail. Both
/// count bytes from the very beginning, so they are taken modulo the size of the data.
pub(crate) struct Ring {
    /// The event whose descriptor is mapped.
    owner: OwnedFd,
    mapping: *mut u8,
    page_size: usize,
    data_size: usize,
    /// Whether a drain has ever taken half of it. One that has been full has, even if it filled up during a drain.
    pub was_half_full: bool,
}

// SAFETY: the mapping belongs to this value alone and is tied to no thread.
unsafe impl Send for Ring {}

impl Ring {
    /// Maps a ring for an event. `pages` is the size of its data, and must be a power of two.
    pub fn new(owner: OwnedFd, pages: usize) -> io::Result<Self> {
        let page_size = rustix::param::page_size();
        let data_size = pages * page_size;
        let anywhere = std::ptr::null_mut();
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address that the kernel picks aliases nothing.
        let mapping = unsafe {
            mm::mmap(
                anywhere,
                page_size + data_size,
                access,
                MapFlags::SHARED,
                &owner,
                0,
            )?
        };
        Ok(Self {
            owner,
            mapping: mapping.cast(),
            page_size,
            data_size,
            was_half_full: false,
        })
    }

    /// Sends the records of `event`, which must be on the same CPU, to this ring.
    pub fn adopt(&self, event: &OwnedFd) -> io::Result<()> {
        // SAFETY: the request takes a descriptor, not a pointer.
        check_status(unsafe { ioctls::SET_OUTPUT(event.as_raw_fd(), self.owner.as_raw_fd()) })?;
        Ok(())
    }

    /// Moves every finished record to `out`.
    pub fn drain(&mut self, out: &mut Vec<u8>) {
        let control = self.mapping.cast::<perf_event_mmap_page>();
        // SAFETY: the field is aligned, lives as long as the mapping, and is only accessed atomically.
        let head = unsafe { AtomicU64::from_ptr(&raw mut (*control).data_head) };
        // SAFETY: the same holds for this field.
        let tail = unsafe { AtomicU64::from_ptr(&raw mut (*control).data_tail) };
        let end = head.load(Ordering::Acquire);
        let start = tail.load(Ordering::Relaxed);
        let offset = start as usize % self.data_size;
        let len = (end.wrapping_sub(start) as usize).min(self.data_size);
        self.was_half_full |= len >= self.data_size / 2;
        // The records may run past the end of the data, and go on at its start.
        let before_wrap = len.min(self.data_size - offset);
        for (offset, len) in [(offset, before_wrap), (0, len - before_wrap)] {
            // SAFETY: the range is inside the data pages, and the kernel leaves it alone until the tail moves.
            let bytes = unsafe {
                std::slice::from_raw_parts(self.mapping.add(self.page_size + offset), len)
            };
            out.extend_from_slice(bytes);
        }
        tail.store(end, Ordering::Release);
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made, and no reference into it is left.
        _ = unsafe { mm::munmap(self.mapping.cast(), self.page_size + self.data_size) };
    }
}

/// Sleeps until a ring has data, one of `others` is readable, a signal comes or `limit` passes.
pub(crate) fn wait(rings: &[Ring], others: &[BorrowedFd<'_>], limit: Duration) {
    let mut fds = Vec::with_capacity(rings.len() + others.len());
    for ring in rings {
        fds.push(PollFd::new(&ring.owner, PollFlags::IN));
    }
    for other in others {
        fds.push(PollFd::new(other, PollFlags::IN));
    }
    // A limit that is too long for the kernel's type is as good as none.
    let timeout = Timespec::try_from(limit).ok();
    _ = rustix::event::poll(&mut fds, timeout.as_ref());
}
