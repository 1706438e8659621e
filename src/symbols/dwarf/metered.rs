//! A DWARF reader that bounds the work done through it.
//!
//! Units can share abbreviations, line programs, range lists and strings, so a small file can ask
//! for terabytes of parsing, and addr2line recurses as deep as inlined calls nest. Every such cost
//! comes with reads, so reads fail once the budget or the stack is used up.

use crate::base::{limits, log};
use crate::symbols::elf::{Elf, Section};
use gimli::{Error, ReaderOffsetId, Result, RunTimeEndian};
use std::borrow::Cow;
use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;

thread_local! {
    // The running meter's state is kept here, since gimli copies the reader for every string. A count that the copies
    // shared would have to be atomic.
    static READS_LEFT: Cell<u64> = const { Cell::new(0) };
    static STACK_FLOOR: Cell<usize> = const { Cell::new(0) };
}

#[inline(always)]
fn stack_position() -> usize {
    let local = 0u8;
    (&raw const local).addr()
}

/// Takes the cost of some work, counted in reads, from the running [`Meter`].
#[inline]
pub(super) fn charge(cost: usize) -> Result<()> {
    let left = READS_LEFT.get().saturating_sub(cost as u64);
    READS_LEFT.set(left);
    if left > 0 && stack_position() >= STACK_FLOOR.get() {
        Ok(())
    } else {
        Err(Error::Io)
    }
}

/// The reads that any file gets, however small it is.
const BASE_READS: u64 = 4 << 20;

/// The budget for one use of some DWARF.
pub(super) struct Meter {
    pub reads_left: u64,
}

impl Meter {
    /// The budget goes by the stored size of the files, so that a decompression bomb gains nothing.
    pub fn of<'a>(files: impl IntoIterator<Item = &'a Elf>) -> Self {
        let mut reads_left = BASE_READS;
        for file in files {
            let mut per_byte = limits::DWARF_READS;
            if file.sections.iter().any(Section::is_compressed) {
                per_byte *= 3;
            }
            reads_left = reads_left.saturating_add(file.blob.len().saturating_mul(per_byte));
        }
        Self { reads_left }
    }

    /// Runs `work` at this meter's expense. A [`MeteredReader`] works only inside it, and on this thread.
    pub fn run<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let floor = stack_position().saturating_sub(limits::DWARF_STACK);
        let had_reads = self.reads_left > 0;
        let outer_reads = READS_LEFT.replace(self.reads_left);
        let outer_floor = STACK_FLOOR.replace(floor);
        let result = work();
        STACK_FLOOR.set(outer_floor);
        self.reads_left = READS_LEFT.replace(outer_reads);
        if had_reads && self.reads_left == 0 {
            log::warn(
                "a binary's DWARF is damaged or too costly to read, so only a part of it is used",
            );
        }
        result
    }
}

#[derive(Clone, Debug)]
pub(super) struct MeteredReader {
    /// This is a `Vec`, since making an `Arc<[u8]>` would copy the section.
    section: Arc<Vec<u8>>,
    range: Range<usize>,
    endian: RunTimeEndian,
    read_cost: u8,
}

impl MeteredReader {
    /// Each read costs `read_cost`.
    pub fn new(section: Vec<u8>, endian: RunTimeEndian, read_cost: u8) -> Self {
        Self {
            range: 0..section.len(),
            section: Arc::new(section),
            endian,
            read_cost,
        }
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.section[self.range.clone()]
    }

    /// The range of the next `len` bytes.
    #[inline]
    fn front(&self, len: usize) -> Result<Range<usize>> {
        if len > self.range.len() {
            return Err(Error::UnexpectedEof(gimli::Reader::offset_id(self)));
        }
        Ok(self.range.start..self.range.start + len)
    }
}

impl gimli::Reader for MeteredReader {
    type Endian = RunTimeEndian;
    type Offset = usize;

    #[inline]
    fn endian(&self) -> RunTimeEndian {
        self.endian
    }

    #[inline]
    fn len(&self) -> usize {
        self.range.len()
    }

    fn empty(&mut self) {
        self.range.end = self.range.start;
    }

    fn truncate(&mut self, len: usize) -> Result<()> {
        self.range = self.front(len)?;
        Ok(())
    }

    #[inline]
    fn offset_from(&self, base: &Self) -> usize {
        self.range.start - base.range.start
    }

    fn offset_id(&self) -> ReaderOffsetId {
        ReaderOffsetId(self.bytes().as_ptr().addr() as u64)
    }

    fn lookup_offset_id(&self, id: ReaderOffsetId) -> Option<usize> {
        let offset = id.0.checked_sub(self.offset_id().0)? as usize;
        (offset <= self.len()).then_some(offset)
    }

    fn find(&self, byte: u8) -> Result<usize> {
        charge(1)?;
        let found = memchr::memchr(byte, self.bytes());
        charge(found.unwrap_or(self.len()) / 128)?;
        found.ok_or_else(|| Error::UnexpectedEof(self.offset_id()))
    }

    #[inline]
    fn skip(&mut self, len: usize) -> Result<()> {
        self.range.start = self.front(len)?.end;
        Ok(())
    }

    #[inline]
    fn split(&mut self, len: usize) -> Result<Self> {
        let range = self.front(len)?;
        self.range.start = range.end;
        Ok(Self {
            range,
            ..self.clone()
        })
    }

    fn to_slice(&self) -> Result<Cow<'_, [u8]>> {
        Ok(self.bytes().into())
    }

    fn to_string(&self) -> Result<Cow<'_, str>> {
        charge(self.len() / 8)?;
        std::str::from_utf8(self.bytes())
            .map(Cow::from)
            .map_err(|_| Error::BadUtf8)
    }

    fn to_string_lossy(&self) -> Result<Cow<'_, str>> {
        let text = String::from_utf8_lossy(self.bytes());
        // addr2line keeps a copy of a directory's name for each file in it.
        let cost = match &text {
            Cow::Owned(copy) => copy.len(),
            Cow::Borrowed(original) => original.len() / 8,
        };
        charge(cost)?;
        Ok(text)
    }

    #[inline]
    fn read_slice(&mut self, into: &mut [u8]) -> Result<()> {
        charge(self.read_cost.into())?;
        let front = self.front(into.len())?;
        self.range.start = front.end;
        into.copy_from_slice(&self.section[front]);
        Ok(())
    }
}
