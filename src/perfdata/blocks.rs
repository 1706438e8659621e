//! Writes a file in whole, aligned blocks, which the page cache takes twice as fast as any others.

use crate::sys::blob::Blob;
use rustix::fs::{FallocateFlags, fallocate};
use std::fs::File;
use std::io::{self, Write};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::{mem, thread};

const BLOCK: usize = 256 << 10;
/// How many blocks there are besides the one that is being filled.
const SPARE_BLOCKS: usize = 2;

/// Collects bytes in a block, and hands each full one to the thread that writes.
pub(super) struct Blocks {
    block: Vec<u8>,
    used: usize,
    full: Sender<FilledBlock>,
    empty: Receiver<Vec<u8>>,
}

struct FilledBlock {
    block: Vec<u8>,
    used: usize,
}

/// Writes the `size` bytes that `fill` gives. A thread writes each block while the next is filled.
pub(super) fn write(
    out: &mut File,
    size: u64,
    fill: impl FnOnce(&mut Blocks) -> io::Result<()>,
) -> io::Result<()> {
    // This is only a hint, which a pipe refuses.
    _ = fallocate(&*out, FallocateFlags::KEEP_SIZE, 0, size);
    let (full, filled) = channel();
    let (emptied, empty) = channel();
    for _ in 0..SPARE_BLOCKS {
        _ = emptied.send(vec![0; BLOCK]);
    }
    let mut write_result = Ok(());
    let fill_result = thread::scope(|scope| {
        let writer = || write_result = write_blocks(out, filled, emptied);
        thread::Builder::new().spawn_scoped(scope, writer)?;
        // The writer ends when this is dropped, which must be before the scope waits for it.
        let mut blocks = Blocks {
            block: vec![0; BLOCK],
            used: 0,
            full,
            empty,
        };
        fill(&mut blocks)?;
        blocks.flush()
    });
    write_result.and(fill_result)
}

fn write_blocks(
    out: &mut File,
    filled: Receiver<FilledBlock>,
    emptied: Sender<Vec<u8>>,
) -> io::Result<()> {
    for FilledBlock { block, used } in filled {
        out.write_all(&block[..used])?;
        _ = emptied.send(block);
    }
    Ok(())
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
        _ = self.full.send(FilledBlock {
            block: mem::replace(&mut self.block, next),
            used: mem::take(&mut self.used),
        });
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
            let error =
                write(&mut full, len as u64, |out| out.write_all(&vec![0; len])).unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::StorageFull);
        }
    }
}
