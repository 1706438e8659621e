//! The user-space call chains that the kernel wrote on the way back from where it took their samples.

use crate::id::Pid;
use crate::perfdata::Raw;
use crate::perfdata::attr::Events;
use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};

#[derive(Default)]
pub(crate) struct Deferred {
    /// The time and the chain for each thread and cookie.
    records: FxHashMap<(Pid, u64), (u64, usize)>,
    chains: IndexSet<Box<[u8]>, FxBuildHasher>,
}

impl Deferred {
    pub(super) fn add(&mut self, record: Raw<'_>, events: &Events) -> Option<()> {
        let mut body = record.body();
        let (cookie, count) = (body.u64()?, body.u64()?);
        let chain = body.take(count.checked_mul(8)?)?;
        let index = self.chains.get_index_of(chain).unwrap_or_else(|| self.chains.insert_full(chain.into()).0);
        self.records.insert((events.tid_of(record)?, cookie), (events.time_of(record), index));
        Some(())
    }

    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    /// When a chain was taken, and its entries.
    pub fn get(&self, tid: Pid, cookie: u64) -> Option<(u64, &[u8])> {
        self.records.get(&(tid, cookie)).map(|&(time, index)| (time, &*self.chains[index]))
    }
}
