//! A buffer that is filled with any number of bytes at a time, and emptied one record at a time.

use super::raw::RawRecord;

/// This is small enough to stay in the CPU's cache, and larger than any record.
const CAPACITY: usize = 256 << 10;

#[derive(Default)]
pub(super) struct RecordBuffer {
    bytes: Vec<u8>,
    /// Where the bytes start and end that have not been taken yet.
    start: usize,
    end: usize,
}

impl RecordBuffer {
    #[inline]
    pub fn pending(&self) -> &[u8] {
        &self.bytes[self.start..self.end]
    }

    /// The size of the next record, if all of it is here.
    #[inline]
    pub fn next_size(&self) -> Option<usize> {
        RawRecord::stated_size(self.pending()).filter(|&size| size <= self.end - self.start)
    }

    /// Takes the first `len` of the pending bytes, of which there must be that many.
    #[inline]
    pub fn take(&mut self, len: usize) -> &[u8] {
        let start = self.start;
        self.start += len;
        &self.bytes[start..self.start]
    }

    pub fn clear(&mut self) {
        self.start = self.end;
    }

    /// Moves the pending bytes to the front, and returns the space after them.
    pub fn make_room(&mut self) -> &mut [u8] {
        self.bytes.resize(CAPACITY, 0);
        self.bytes.copy_within(self.start..self.end, 0);
        self.end -= self.start;
        self.start = 0;
        &mut self.bytes[self.end..]
    }

    /// Notes that `len` bytes of that space have been filled.
    pub fn advance(&mut self, len: usize) {
        self.end += len;
    }
}
