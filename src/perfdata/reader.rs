//! Reads a stream of records in bounded memory.

use super::{Raw, kind};
use crate::error::invalid;
use crate::limits;
use std::io::{self, Read};
use zstd::stream::raw::{Decoder, Operation};

/// Small enough to stay in the CPU's cache, and larger than any record.
const BUFFER: usize = 256 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Form {
    /// A record, as it stands in the input.
    Plain,
    /// A record that holds compressed ones. Those that it completes come next.
    Container,
    /// A record that came out of a container.
    Unpacked,
    /// Some of the bytes that follow an AUXTRACE or tracing-data record.
    Payload,
}

#[derive(Clone, Copy)]
pub(crate) struct Item<'a> {
    pub bytes: &'a [u8],
    pub form: Form,
    /// Its offset in the stream as it would be without compression.
    pub position: u64,
}

impl<'a> Item<'a> {
    #[inline]
    pub fn record(self) -> Option<Raw<'a>> {
        matches!(self.form, Form::Plain | Form::Unpacked).then_some(Raw(self.bytes))
    }
}

#[derive(Default)]
struct Buffer {
    bytes: Vec<u8>,
    start: usize,
    end: usize,
}

impl Buffer {
    #[inline]
    fn pending(&self) -> &[u8] {
        &self.bytes[self.start..self.end]
    }

    /// The size of the next record, if all of it is here.
    #[inline]
    fn next_size(&self) -> Option<usize> {
        Raw::stated_size(self.pending()).filter(|&size| size <= self.end - self.start)
    }

    fn room(&mut self) -> &mut [u8] {
        self.bytes.resize(BUFFER, 0);
        self.bytes.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        &mut self.bytes[self.end..]
    }
}

/// All the containers of one file form one zstd stream, which perf never ends.
#[derive(Default)]
struct Unpacker {
    decoder: Option<Decoder<'static>>,
    packed: Vec<u8>,
    used: usize,
    /// Whether the decoder may have more to give without more input.
    busy: bool,
    out: Buffer,
    /// How much more may come out before the input counts as a decompression bomb.
    allowance: u64,
    /// The same for the memory and time that its records cost.
    credit: u64,
}

impl Unpacker {
    fn feed(&mut self, container: Raw<'_>) -> io::Result<()> {
        let mut body = container.body();
        let packed =
            if container.kind() == kind::COMPRESSED { Some(body.0) } else { body.u64().and_then(|len| body.take(len)) };
        self.packed.clear();
        self.packed.extend(packed.ok_or_else(|| invalid("a compressed record is damaged"))?);
        if self.decoder.is_none() {
            (self.decoder, self.allowance, self.credit) = (Some(Decoder::new()?), 256 << 20, 32 << 20);
        }
        // Copies of a stack are mostly zeros, so honest recordings reach a few thousand to one.
        self.allowance += 8192 * self.packed.len() as u64;
        self.credit += limits::RECORD_EXPANSION * self.packed.len() as u64;
        (self.used, self.busy) = (0, true);
        Ok(())
    }

    fn next_size(&mut self) -> io::Result<Option<usize>> {
        while let (None, true, Some(decoder)) = (self.out.next_size(), self.busy, &mut self.decoder) {
            let status = decoder.run_on_buffers(&self.packed[self.used..], self.out.room());
            let status = status.map_err(|error| invalid(format!("its compressed data is damaged ({error})")))?;
            let left = self.allowance.checked_sub(status.bytes_written as u64);
            self.allowance = left.ok_or_else(bomb)?;
            self.used += status.bytes_read;
            self.out.end += status.bytes_written;
            self.busy = status.bytes_read + status.bytes_written > 0;
        }
        Ok(self.out.next_size())
    }

    #[inline]
    fn take(&mut self, size: usize) -> io::Result<&[u8]> {
        use kind::*;
        self.out.start += size;
        let bytes = &self.out.bytes[self.out.start - size..self.out.start];
        let cost = match Raw(bytes).kind() {
            // perf never compresses these, and written out plain they would swallow what follows.
            AUXTRACE | TRACING_DATA | COMPRESSED | COMPRESSED2 => {
                return Err(invalid("its compressed data is damaged"));
            }
            // These stay in memory.
            MMAP | MMAP2 | COMM | FORK | EXIT | KSYMBOL | LOST | LOST_SAMPLES | CALLCHAIN_DEFERRED => 128 + size as u64,
            HEADER_ATTR | HEADER_BUILD_ID | HEADER_FEATURE => 128 + 4 * size as u64,
            _ => 4,
        };
        self.credit = self.credit.checked_sub(cost).ok_or_else(bomb)?;
        Ok(bytes)
    }
}

fn bomb() -> io::Error {
    invalid("its compressed data expands beyond the limit")
}

pub(crate) struct Reader<R> {
    input: R,
    buffer: Buffer,
    unpacker: Unpacker,
    payload: u64,
    position: u64,
    /// Bytes of the input in the items so far.
    pub consumed: u64,
    /// `consumed`, as of the last record that was whole with all its payload.
    pub whole: u64,
    /// Whether a record that makes no sense is the end, as in a file whose writer was killed.
    forgiving: bool,
}

impl<R: Read> Reader<R> {
    pub fn new(input: R, forgiving: bool) -> Self {
        let (buffer, unpacker) = Default::default();
        Self { input, buffer, unpacker, payload: 0, position: 0, consumed: 0, whole: 0, forgiving }
    }

    fn fill(&mut self) -> io::Result<bool> {
        loop {
            match self.input.read(self.buffer.room()) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => {
                    let len = result?;
                    self.buffer.end += len;
                    return Ok(len > 0);
                }
            }
        }
    }

    /// At the end: whether the input stopped inside a record.
    pub fn was_cut(&self) -> bool {
        self.payload > 0 || !self.buffer.pending().is_empty()
    }

    #[inline(always)]
    pub fn next(&mut self) -> io::Result<Option<Item<'_>>> {
        let position = self.position;
        let unpacked = if self.unpacker.decoder.is_some() { self.unpacker.next_size()? } else { None };
        let size = match unpacked {
            Some(size) => size,
            None => loop {
                let payload = self.payload.min(self.buffer.pending().len() as u64) as usize;
                match if self.payload > 0 { Some(payload).filter(|&len| len > 0) } else { self.buffer.next_size() } {
                    Some(size) => break size,
                    None if self.fill()? => {}
                    None => return Ok(None),
                }
            },
        };
        if size < 8 && (self.payload == 0 || unpacked.is_some()) {
            let damage = || invalid(format!("the record {} bytes into its data is damaged", self.consumed));
            return if self.forgiving { Ok(None) } else { Err(damage()) };
        }
        if unpacked.is_some() {
            self.position += size as u64;
            return Ok(Some(Item { bytes: self.unpacker.take(size)?, form: Form::Unpacked, position }));
        }
        self.buffer.start += size;
        let bytes = &self.buffer.bytes[self.buffer.start - size..self.buffer.start];
        let mut form = Form::Plain;
        match Raw(bytes).kind() {
            _ if self.payload > 0 => (form, self.payload) = (Form::Payload, self.payload - size as u64),
            kind::AUXTRACE => self.payload = Raw(bytes).body().u64().unwrap_or(0),
            kind::TRACING_DATA => self.payload = u64::from(Raw(bytes).body().u32().unwrap_or(0)).next_multiple_of(8),
            kind::COMPRESSED | kind::COMPRESSED2 => {
                self.unpacker.feed(Raw(bytes))?;
                form = Form::Container;
            }
            _ => {}
        }
        self.consumed += size as u64;
        self.position += if form == Form::Container { 0 } else { size as u64 };
        if self.payload == 0 {
            self.whole = self.consumed;
        }
        Ok(Some(Item { bytes, form, position }))
    }
}
