//! The user-space call chains that the kernel wrote on the way back from where it took their samples.

use crate::base::id::Pid;
use crate::perfdata::RawRecord;
use crate::perfdata::attr::Events;
use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};

#[derive(Default)]
pub(crate) struct Deferred {
    /// By thread and cookie.
    records: FxHashMap<(Pid, u64), DeferredRecord>,
    /// Many records have the same chain, which is kept once.
    chains: IndexSet<Box<[u8]>, FxBuildHasher>,
}

struct DeferredRecord {
    time: u64,
    /// An index into the chains.
    chain: usize,
}

impl Deferred {
    /// Takes in a CALLCHAIN_DEFERRED record. `None` if it is damaged.
    pub(super) fn add(&mut self, record: RawRecord<'_>, events: &Events) -> Option<()> {
        let mut body = record.body();
        let cookie = body.u64()?;
        let count = body.u64()?;
        let entries = body.take(count.checked_mul(8)?)?;
        let chain = match self.chains.get_index_of(entries) {
            Some(index) => index,
            None => self.chains.insert_full(entries.into()).0,
        };
        let tid = events.tid_of(record)?;
        let time = events.time_of(record);
        self.records
            .insert((tid, cookie), DeferredRecord { time, chain });
        Some(())
    }

    /// When a chain was taken, and its entries.
    pub fn get(&self, tid: Pid, cookie: u64) -> Option<(u64, &[u8])> {
        let record = self.records.get(&(tid, cookie))?;
        Some((record.time, &self.chains[record.chain]))
    }
}
