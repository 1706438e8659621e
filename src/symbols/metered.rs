//! A DWARF reader that bounds the work done through it.
//!
//! Units can share abbreviations, line programs, range lists and strings, so a small file can ask
//! for terabytes of parsing, and addr2line recurses as deep as inlined calls nest. Every such cost
//! comes with reads, so reads fail once the budget or the stack is used up.

use crate::elf::{Elf, Section};
use crate::limits;
use gimli::{Error, ReaderOffsetId, Result, RunTimeEndian};
use std::borrow::Cow;
use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;

thread_local! {
    // Not in the reader, which gimli copies for every string and would then have to count atomically.
    static LEFT: Cell<u64> = const { Cell::new(0) };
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
    let left = LEFT.get().saturating_sub(cost as u64);
    LEFT.set(left);
    if left > 0 && stack_position() >= STACK_FLOOR.get() { Ok(()) } else { Err(Error::Io) }
}

/// The reads that are left for one use of some DWARF.
pub(super) struct Meter(pub u64);

impl Meter {
    /// Goes by the stored size, so that a decompression bomb buys nothing.
    pub fn of<'a>(files: impl IntoIterator<Item = &'a Elf>) -> Self {
        let reads = |file: &Elf| {
            let per_byte = limits::DWARF_READS * if file.sections.iter().any(Section::is_compressed) { 3 } else { 1 };
            file.blob.len().saturating_mul(per_byte)
        };
        Self(files.into_iter().map(reads).fold(4 << 20, u64::saturating_add))
    }

    /// A [`Reader`] works only inside this, on this thread.
    pub fn run<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let floor = stack_position().saturating_sub(limits::DWARF_STACK);
        let outer = (LEFT.replace(self.0), STACK_FLOOR.replace(floor));
        let result = work();
        STACK_FLOOR.set(outer.1);
        if std::mem::replace(&mut self.0, LEFT.replace(outer.0)) > 0 && self.0 == 0 {
            crate::log::warn("a binary's DWARF is damaged or too costly to read, so only a part of it is used");
        }
        result
    }
}

#[derive(Clone, Debug)]
pub(super) struct Reader {
    // A `Vec`, since making an `Arc<[u8]>` would copy the section.
    section: Arc<Vec<u8>>,
    range: Range<usize>,
    endian: RunTimeEndian,
    price: u8,
}

impl Reader {
    /// Each read costs `price`.
    pub fn new(section: Vec<u8>, endian: RunTimeEndian, price: u8) -> Self {
        Self { range: 0..section.len(), section: Arc::new(section), endian, price }
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.section[self.range.clone()]
    }

    #[inline]
    fn front(&self, len: usize) -> Result<Range<usize>> {
        let short = || Error::UnexpectedEof(gimli::Reader::offset_id(self));
        (len <= self.range.len()).then(|| self.range.start..self.range.start + len).ok_or_else(short)
    }
}

impl gimli::Reader for Reader {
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
        self.front(len).map(|front| self.range = front)
    }

    #[inline]
    fn offset_from(&self, base: &Self) -> usize {
        self.range.start - base.range.start
    }

    fn offset_id(&self) -> ReaderOffsetId {
        ReaderOffsetId(self.bytes().as_ptr().addr() as u64)
    }

    fn lookup_offset_id(&self, id: ReaderOffsetId) -> Option<usize> {
        (id.0.checked_sub(self.offset_id().0)).map(|at| at as usize).filter(|&at| at <= self.len())
    }

    fn find(&self, byte: u8) -> Result<usize> {
        charge(1)?;
        let found = memchr::memchr(byte, self.bytes());
        charge(found.unwrap_or(self.len()) / 128)?;
        found.ok_or_else(|| Error::UnexpectedEof(self.offset_id()))
    }

    #[inline]
    fn skip(&mut self, len: usize) -> Result<()> {
        self.front(len).map(|front| self.range.start = front.end)
    }

    #[inline]
    fn split(&mut self, len: usize) -> Result<Self> {
        let range = self.front(len)?;
        self.range.start = range.end;
        Ok(Self { range, ..self.clone() })
    }

    fn to_slice(&self) -> Result<Cow<'_, [u8]>> {
        Ok(self.bytes().into())
    }

    fn to_string(&self) -> Result<Cow<'_, str>> {
        charge(self.len() / 8)?;
        std::str::from_utf8(self.bytes()).map(Cow::from).map_err(|_| Error::BadUtf8)
    }

    fn to_string_lossy(&self) -> Result<Cow<'_, str>> {
        let text = String::from_utf8_lossy(self.bytes());
        // addr2line keeps a copy of a folder's name for each file in it.
        charge(if matches!(text, Cow::Owned(_)) { text.len() } else { text.len() / 8 })?;
        Ok(text)
    }

    #[inline]
    fn read_slice(&mut self, into: &mut [u8]) -> Result<()> {
        charge(self.price.into())?;
        let front = self.front(into.len())?;
        self.range.start = front.end;
        into.copy_from_slice(&self.section[front]);
        Ok(())
    }
}
