//! Records from the kernel: one ring for each CPU, which any number of events write to.

use super::process::Process;
use crate::base::id::Pid;
use crate::sys::perf_event::{self, Attr, EventScope, Ring};
use rustix::param::page_size;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

pub(crate) struct EventRings {
    cpus: Vec<u32>,
    /// The ring of each CPU in `cpus`.
    rings: Vec<Ring>,
    /// The events that write to the rings. Closing one would end it.
    open: Vec<OwnedFd>,
}

/// A ring is a power of two of pages, which may have 4K, 16K or 64K each.
fn pages_in(size: usize, page: usize) -> usize {
    1 << (size / page).max(1).ilog2()
}

/// `share` is as for [`EventRings::new`].
fn open_ring(cpu: u32, pages: usize, share: Option<usize>) -> io::Result<Ring> {
    // The event that owns the ring never counts. It is on our own thread, so it does not hang up when a target exits.
    let mut owner = Attr::dummy();
    owner.0.set_disabled(1);
    owner.wake_at(match share {
        Some(share) => (pages * page_size() / share) as u32,
        None => 1,
    });
    Ring::new(owner.open(EventScope::Thread(0), Some(cpu))?, pages)
}

/// An ordinary user may lock only so much memory.
fn is_over_memory_limit(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EPERM | libc::ENOMEM))
}

impl EventRings {
    /// Makes rings of up to `size` bytes, which wake the reader once they hold `1 / share` of that,
    /// or any record at all if `share` is `None`.
    pub fn new(size: usize, share: Option<usize>) -> io::Result<Self> {
        let cpus = perf_event::online_cpus();
        let mut pages = pages_in(size, page_size());
        let rings = loop {
            match cpus
                .iter()
                .map(|&cpu| open_ring(cpu, pages, share))
                .collect()
            {
                Ok(rings) => break rings,
                Err(error) if pages > 1 && is_over_memory_limit(&error) => pages /= 2,
                Err(error) => return Err(error),
            }
        };
        Ok(Self {
            cpus,
            rings,
            open: Vec::new(),
        })
    }

    /// Opens `attr` on every CPU, and returns the events' IDs.
    pub fn add(&mut self, attr: Attr, scope: EventScope<'_>) -> io::Result<Vec<u64>> {
        let mut events = Vec::new();
        for (&cpu, ring) in self.cpus.iter().zip(&self.rings) {
            // Before Linux 6.0 an event cannot count its losses.
            let counting = attr.counting_losses().open(scope, Some(cpu));
            let event = counting.or_else(|_| attr.open(scope, Some(cpu)))?;
            ring.adopt(&event)?;
            events.push(event);
        }
        let ids = events.iter().map(perf_event::id).collect();
        self.open.extend(events);
        ids
    }

    /// Opens `attr` on each of `threads` that is still there. Threads and children that come later inherit it.
    pub fn follow(
        &mut self,
        mut attr: Attr,
        threads: impl IntoIterator<Item = Pid>,
    ) -> io::Result<Vec<u64>> {
        attr.0.set_inherit(1);
        let mut ids = Vec::new();
        for tid in threads {
            match self.add(attr, EventScope::Thread(tid)) {
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                added => ids.extend(added?),
            }
        }
        Ok(ids)
    }

    pub fn threads_of(processes: &[Process]) -> Vec<Pid> {
        processes
            .iter()
            .flat_map(Process::threads)
            .map(|(tid, _)| tid)
            .collect()
    }

    pub fn enable(&self) -> io::Result<()> {
        self.open.iter().try_for_each(perf_event::enable)
    }

    pub fn wait(&self, others: &[BorrowedFd<'_>], limit: Duration) {
        perf_event::wait(&self.rings, others, limit);
    }

    /// How many records the kernel has dropped for lack of room. It reports a loss in a ring only with the next record
    /// there, which may never come.
    pub fn lost(&self) -> u64 {
        // The events also count a few samples as lost where there was always room.
        if !self.rings.iter().any(|ring| ring.was_half_full) {
            return 0;
        }
        self.open.iter().filter_map(perf_event::lost).sum()
    }

    /// Appends every record that has come, CPU by CPU.
    pub fn drain(&mut self, out: &mut Vec<u8>) {
        for ring in &mut self.rings {
            ring.drain(out);
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_ring_has_the_same_size_whatever_a_page_has() {
        for page in [4 << 10, 16 << 10, 64 << 10] {
            assert_eq!(super::pages_in(2 << 20, page) * page, 2 << 20);
            assert_eq!(super::pages_in(1, page), 1);
        }
    }
}
