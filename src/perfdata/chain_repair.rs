//! Mends a call chain for our recorder: adds the callers that the kernel has skipped, and drops those that it has invented.
//!
//! Each added caller follows a `PERF_CONTEXT_USER` marker of its own. To perf, that only repeats whose code the chain is in. To us it
//! says that the address did not come from a frame pointer.

use super::raw::{RECORD_HEADER_SIZE, RawRecord, kind, put_record};
use super::sample::{Sample, chain};
use super::{CpuMode, words};
use crate::base::addr::ProcessAddr;
use perf_event_open_sys::bindings::PERF_CONTEXT_USER;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SkippedCaller {
    /// How many of the chain's addresses in user space come before it.
    pub position: usize,
    pub return_address: ProcessAddr,
}

/// What is wrong with the user-space part of a call chain.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct ChainRepair {
    /// Innermost first.
    pub skipped: Vec<SkippedCaller>,
    /// How many of its last addresses are beyond the start of the stack.
    pub invented: usize,
}

impl ChainRepair {
    pub fn is_empty(&self) -> bool {
        self.skipped.is_empty() && self.invented == 0
    }
}

/// Writes a sample's `record` with its call chain repaired.
pub(crate) fn write_repaired(
    out: &mut Vec<u8>,
    record: RawRecord<'_>,
    sample: &Sample<'_>,
    repair: &ChainRepair,
) {
    if repair.is_empty() {
        return out.extend(record.0);
    }
    let stack = sample.stack();
    let mut entries: Vec<u64> = stack.entries.words().collect();
    // User space is the last part of a chain.
    let in_user_space = match chain(stack.entries, sample.mode).last() {
        Some((CpuMode::User, run)) => run.words().count(),
        _ => return out.extend(record.0),
    };
    let first_user = entries.len() - in_user_space;
    let kept = in_user_space.saturating_sub(repair.invented);
    entries.truncate(first_user + kept);
    for caller in repair.skipped.iter().rev() {
        let index = first_user + caller.position.min(kept);
        entries.splice(index..index, [PERF_CONTEXT_USER, caller.return_address.0]);
    }

    // The chain starts with its length.
    let chain_start = record.0.len() - stack.after_chain.0.len() - stack.entries.0.len() - 8;
    let before_chain = &record.0[RECORD_HEADER_SIZE..chain_start];
    let length = words(&[entries.len() as u64]);
    let fields = [before_chain, &length, &words(&entries), stack.after_chain.0];
    let size: usize = fields.iter().map(|field| field.len()).sum();
    if RECORD_HEADER_SIZE + size > usize::from(u16::MAX) {
        return out.extend(record.0);
    }
    put_record(out, kind::SAMPLE, record.misc(), &fields);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::perfdata::attr::Events;
    use crate::perfdata::attr::field::{CALLCHAIN, IP};
    use perf_event_open_sys::bindings::PERF_CONTEXT_KERNEL;

    const KERNEL: u64 = PERF_CONTEXT_KERNEL;
    const USER: u64 = PERF_CONTEXT_USER;

    fn sample_with(chain: &[u64]) -> Vec<u8> {
        let mut record = Vec::new();
        let start = words(&[1, chain.len() as u64]);
        put_record(&mut record, kind::SAMPLE, 1, &[&start, &words(chain)]);
        record
    }

    #[test]
    fn each_caller_goes_into_the_user_s_part_behind_a_marker() {
        let mut events = Events::default();
        events.add(&words(&[0, 0, 1, IP | CALLCHAIN]), [].into_iter());
        let record = sample_with(&[KERNEL, 1, 2, USER, 10, 40, 60, 7]);
        let sample = Sample::parse(RawRecord(&record), &events).unwrap();
        let skipped = [(1, 20), (1, 30), (2, 50)].map(|(position, addr)| SkippedCaller {
            position,
            return_address: ProcessAddr(addr),
        });
        let mut out = Vec::new();
        let repair = ChainRepair {
            skipped: skipped.into(),
            invented: 1,
        };
        write_repaired(&mut out, RawRecord(&record), &sample, &repair);
        let expected = [KERNEL, 1, 2, USER, 10, USER, 20, USER, 30, 40, USER, 50, 60];
        assert_eq!(out, sample_with(&expected));
    }
}
