//! Writes a file in whole, aligned blocks, which the page cache takes twice as fast as any others.

use crate::blob::Blob;
use std::fs::File;
use std::io::{self, Write};

const BLOCK: usize = 512 << 10;

pub(super) struct Blocks<'a> {
    out: &'a mut File,
    block: Vec<u8>,
    used: usize,
}

impl<'a> Blocks<'a> {
    /// `size` is how much will be written.
    pub fn new(out: &'a mut File, size: u64) -> Self {
        // Only a hint, which a pipe refuses.
        _ = rustix::fs::fallocate(&*out, rustix::fs::FallocateFlags::KEEP_SIZE, 0, size);
        Self { out, block: vec![0; BLOCK], used: 0 }
    }

    /// The place for up to `len` more bytes.
    fn take(&mut self, len: u64) -> io::Result<&mut [u8]> {
        if self.used == BLOCK {
            self.flush()?;
        }
        let start = self.used;
        self.used += len.min((BLOCK - start) as u64) as usize;
        Ok(&mut self.block[start..self.used])
    }

    pub fn copy(&mut self, from: &Blob) -> io::Result<()> {
        let mut at = 0;
        while at < from.len() {
            let place = self.take(from.len() - at)?;
            from.read_into(at, place)?;
            at += place.len() as u64;
        }
        Ok(())
    }
}

impl Write for Blocks<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let place = self.take(bytes.len() as u64)?;
        place.copy_from_slice(&bytes[..place.len()]);
        Ok(place.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.write_all(&self.block[..std::mem::take(&mut self.used)])
    }
}
