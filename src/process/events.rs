//! Records from the kernel: one ring for each CPU, which any number of events write to.

use super::Process;
use crate::id::Pid;
use crate::sys::perf_event::{self, Attr, Ring, Scope};
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

pub(crate) struct Events {
    cpus: Vec<u32>,
    rings: Vec<Ring>,
    open: Vec<OwnedFd>,
}

/// A ring is a power of two of pages, which may have 4K, 16K or 64K each.
fn pages_in(size: usize, page: usize) -> usize {
    1 << (size / page).max(1).ilog2()
}

impl Events {
    /// Makes rings of up to `size` bytes, which wake the reader once they hold `1 / share` of that,
    /// or any record at all if `share` is `None`.
    pub fn new(size: usize, share: Option<usize>) -> io::Result<Self> {
        let ring = |cpu: u32, pages: usize| {
            // The owner never counts. Being on our own thread, it does not hang up when a target exits.
            let mut owner = Attr::dummy();
            owner.0.set_disabled(1);
            owner.wake_at(share.map_or(1, |share| (pages * rustix::param::page_size() / share) as u32));
            Ring::new(owner.open(Scope::Thread(0), Some(cpu))?, pages)
        };
        let (cpus, mut pages) = (perf_event::online_cpus(), pages_in(size, rustix::param::page_size()));
        loop {
            match cpus.iter().map(|&cpu| ring(cpu, pages)).collect() {
                Ok(rings) => return Ok(Self { cpus, rings, open: Vec::new() }),
                // An ordinary user may lock only so much memory.
                Err(error) if pages > 1 && matches!(error.raw_os_error(), Some(libc::EPERM | libc::ENOMEM)) => {
                    pages /= 2
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Opens `attr` on every CPU, and returns the events' IDs.
    pub fn add(&mut self, attr: Attr, scope: Scope<'_>) -> io::Result<Vec<u64>> {
        let open = |(&cpu, ring): (&u32, &Ring)| {
            let event = attr.open(scope, Some(cpu))?;
            ring.adopt(&event).map(|()| event)
        };
        let events = self.cpus.iter().zip(&self.rings).map(open).collect::<io::Result<Vec<_>>>()?;
        let ids = events.iter().map(perf_event::id).collect();
        self.open.extend(events);
        ids
    }

    /// Opens `attr` on each thread of `process`; threads and children that come later inherit it.
    pub fn follow(&mut self, mut attr: Attr, threads: impl IntoIterator<Item = Pid>) -> io::Result<Vec<u64>> {
        attr.0.set_inherit(1);
        let mut ids = Vec::new();
        for tid in threads {
            match self.add(attr, Scope::Thread(tid)) {
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                added => ids.extend(added?),
            }
        }
        Ok(ids)
    }

    pub fn threads_of(processes: &[Process]) -> Vec<Pid> {
        processes.iter().flat_map(Process::threads).map(|(tid, _)| tid).collect()
    }

    pub fn enable(&self) -> io::Result<()> {
        self.open.iter().try_for_each(perf_event::enable)
    }

    pub fn wait(&self, others: &[BorrowedFd<'_>], limit: Duration) {
        perf_event::wait(&self.rings, others, limit);
    }

    /// Appends every record that has come, CPU by CPU.
    pub fn drain(&mut self, out: &mut Vec<u8>) {
        self.rings.iter_mut().for_each(|ring| ring.drain(out));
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
