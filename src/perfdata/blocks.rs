//! Writes a file in whole, aligned blocks, which the page cache takes twice as fast as any others.

use crate::blob::Blob;
use std::fs::File;
use std::io::{self, Write};
use std::sync::mpsc::{Receiver, Sender, channel};

const BLOCK: usize = 256 << 10;

pub(super) struct Blocks {
    block: Vec<u8>,
    used: usize,
    full: Sender<(Vec<u8>, usize)>,
    empty: Receiver<Vec<u8>>,
}

/// Writes the `size` bytes that `fill` gives. A thread writes each block while the next is filled.
pub(super) fn write(out: &mut File, size: u64, fill: impl FnOnce(&mut Blocks) -> io::Result<()>) -> io::Result<()> {
    // Only a hint, which a pipe refuses.
    _ = rustix::fs::fallocate(&*out, rustix::fs::FallocateFlags::KEEP_SIZE, 0, size);
    let ((full, filled), (emptied, empty)) = (channel::<(Vec<u8>, usize)>(), channel());
    (0..2).for_each(|_| _ = emptied.send(vec![0; BLOCK]));
    let mut written = Ok(());
    let given = std::thread::scope(|scope| {
        std::thread::Builder::new().spawn_scoped(scope, || {
            written = filled
                .into_iter()
                .try_for_each(move |(block, len)| out.write_all(&block[..len]).map(|()| _ = emptied.send(block)));
        })?;
        let mut blocks = Blocks { block: vec![0; BLOCK], used: 0, full, empty };
        fill(&mut blocks).and_then(|()| blocks.flush())
    });
    written.and(given)
}

impl Blocks {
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

impl Write for Blocks {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let place = self.take(bytes.len() as u64)?;
        place.copy_from_slice(&bytes[..place.len()]);
        Ok(place.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        // No block comes back after a write has failed, and the writer then has the cause.
        let next = self.empty.recv().map_err(io::Error::other)?;
        _ = self.full.send((std::mem::replace(&mut self.block, next), std::mem::take(&mut self.used)));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_keep_their_order_across_blocks() {
        let bytes: Vec<u8> = (0..7 * BLOCK + 5).map(|n| (n % 251) as u8).collect();
        let mut file = tempfile::NamedTempFile::new().unwrap();
        let fill = |out: &mut Blocks| {
            out.write_all(&bytes[..BLOCK + 3])?;
            out.copy(&Blob::from_bytes(bytes[BLOCK + 3..].to_vec()))
        };
        write(file.as_file_mut(), bytes.len() as u64, fill).unwrap();
        assert!(std::fs::read(file.path()).unwrap() == bytes);
    }

    #[test]
    fn a_full_disk_is_the_error_whether_or_not_more_blocks_follow() {
        for len in [1, 9 * BLOCK] {
            let mut full = File::options().write(true).open("/dev/full").unwrap();
            let error = write(&mut full, len as u64, |out| out.write_all(&vec![0; len])).unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::StorageFull);
        }
    }
}
