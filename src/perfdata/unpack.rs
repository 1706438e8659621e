//! Unpacks the records that `perf record -z` has compressed.
//!
//! All the compressed records of one file form one zstd stream, which perf never ends. A record in that stream may
//! begin in one of them and end in another.

use super::buffer::RecordBuffer;
use super::raw::{RawRecord, kind};
use crate::base::error::invalid;
use crate::base::limits;
use std::io;
use zstd::stream::raw::{Decoder, Operation};

/// How many bytes any input may expand to, and how many more for each of its own.
/// Copies of a stack are mostly zeros, so honest recordings reach a few thousand to one.
const BASE_OUTPUT_BUDGET: u64 = 256 << 20;
const OUTPUT_PER_BYTE: u64 = 8192;
/// What the records of any input may cost, as measured by [`cost_of`].
const BASE_COST_BUDGET: u64 = 32 << 20;

#[derive(Default)]
pub(super) struct Unpacker {
    /// `None` until the first compressed record.
    decoder: Option<Decoder<'static>>,
    /// The content of the latest compressed record, and how much of it the decoder has taken.
    packed: Vec<u8>,
    packed_used: usize,
    /// Whether the decoder may have more to give without more input.
    may_have_more: bool,
    out: RecordBuffer,
    /// How much more may come out before the input counts as a decompression bomb.
    output_budget: u64,
    /// The same for the memory and time that its records cost.
    cost_budget: u64,
}

impl Unpacker {
    #[inline]
    pub fn has_started(&self) -> bool {
        self.decoder.is_some()
    }

    /// Takes the next compressed record. All that the one before completed must have been taken.
    pub fn feed(&mut self, container: RawRecord<'_>) -> io::Result<()> {
        let packed =
            packed_bytes(container).ok_or_else(|| invalid("a compressed record is damaged"))?;
        self.packed.clear();
        self.packed.extend(packed);
        if self.decoder.is_none() {
            self.decoder = Some(Decoder::new()?);
            self.output_budget = BASE_OUTPUT_BUDGET;
            self.cost_budget = BASE_COST_BUDGET;
        }
        self.output_budget += OUTPUT_PER_BYTE * packed.len() as u64;
        self.cost_budget += limits::RECORD_EXPANSION * packed.len() as u64;
        self.packed_used = 0;
        self.may_have_more = true;
        Ok(())
    }

    /// The size of the next record. `None` if that needs more input.
    #[inline]
    pub fn next_size(&mut self) -> io::Result<Option<usize>> {
        while self.out.next_size().is_none()
            && self.may_have_more
            && let Some(decoder) = &mut self.decoder
        {
            let status = decoder
                .run_on_buffers(&self.packed[self.packed_used..], self.out.make_room())
                .map_err(|error| invalid(format!("its compressed data is damaged ({error})")))?;
            spend(&mut self.output_budget, status.bytes_written as u64)?;
            self.packed_used += status.bytes_read;
            self.out.advance(status.bytes_written);
            self.may_have_more = status.bytes_read + status.bytes_written > 0;
        }
        Ok(self.out.next_size())
    }

    /// Takes the record whose size [`Self::next_size`] has given.
    #[inline]
    pub fn take(&mut self, size: usize) -> io::Result<&[u8]> {
        let record = self.out.take(size);
        spend(&mut self.cost_budget, cost_of(RawRecord(record))?)?;
        Ok(record)
    }
}

/// The second form of compressed record states its length, since it has padding after that.
fn packed_bytes(container: RawRecord<'_>) -> Option<&[u8]> {
    let mut body = container.body();
    if container.kind() == kind::COMPRESSED {
        return Some(body.0);
    }
    let len = body.u64()?;
    body.take(len)
}

/// Roughly how many bytes of memory an unpacked record takes once it is parsed, or a little for its time.
#[inline]
fn cost_of(record: RawRecord<'_>) -> io::Result<u64> {
    use kind::*;
    const OVERHEAD: u64 = 128;
    let size = record.0.len() as u64;
    match record.kind() {
        // perf never compresses these, and written out plain they would swallow what follows.
        AUXTRACE | TRACING_DATA | COMPRESSED | COMPRESSED2 => {
            Err(invalid("its compressed data is damaged"))
        }
        MMAP | MMAP2 | COMM | FORK | EXIT | KSYMBOL | LOST | LOST_SAMPLES | CALLCHAIN_DEFERRED => {
            Ok(OVERHEAD + size)
        }
        HEADER_ATTR | HEADER_BUILD_ID | HEADER_FEATURE => Ok(OVERHEAD + 4 * size),
        _ => Ok(4),
    }
}

#[inline]
fn spend(budget: &mut u64, amount: u64) -> io::Result<()> {
    let Some(left) = budget.checked_sub(amount) else {
        return Err(invalid("its compressed data expands beyond the limit"));
    };
    *budget = left;
    Ok(())
}
