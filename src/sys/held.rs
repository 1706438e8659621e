//! A file that stays ours to read, even if it is deleted, with a descriptor or without one.

use crate::sync::lock;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

/// The kernel does the reading, so a file that its owner truncates gives an error and not SIGBUS.
static OUR_MEMORY: LazyLock<Option<File>> = LazyLock::new(|| File::open("/proc/self/mem").ok());

/// A mapping that we never touch.
struct Pin {
    addr: usize,
    len: usize,
}

impl Drop for Pin {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `close` made, and there never was a reference into it.
        _ = unsafe { mm::munmap(self.addr as *mut _, self.len) };
    }
}

pub(crate) struct Held {
    file: Mutex<Option<Arc<File>>>,
    pin: OnceLock<Pin>,
}

impl Held {
    pub fn new(file: File) -> Self {
        Self { file: Mutex::new(Some(file.into())), pin: OnceLock::new() }
    }

    pub fn file(&self) -> Option<Arc<File>> {
        lock(&self.file).clone()
    }

    /// Gives up the descriptor, if a mapping of the first `len` bytes can stand in for it.
    pub fn close(&self, len: usize) {
        let mut file = lock(&self.file);
        let Some(open) = file.as_deref().filter(|_| OUR_MEMORY.is_some()) else { return };
        // SAFETY: a new mapping at an address that the kernel picks aliases nothing.
        if let Ok(addr) = unsafe { mm::mmap(std::ptr::null_mut(), len, ProtFlags::READ, MapFlags::PRIVATE, open, 0) } {
            _ = self.pin.set(Pin { addr: addr as usize, len });
            *file = None;
        }
    }

    pub fn read_exact_at(&self, into: &mut [u8], at: u64) -> io::Result<()> {
        if let Some(file) = self.file() {
            return file.read_exact_at(into, at);
        }
        let inside = |pin: &&Pin| at.saturating_add(into.len() as u64) <= pin.len as u64;
        let (pin, memory) =
            self.pin.get().filter(inside).zip(OUR_MEMORY.as_ref()).ok_or(io::ErrorKind::UnexpectedEof)?;
        let result = memory.read_exact_at(into, pin.addr as u64 + at);
        // SAFETY: the pages are the file's, unchanged. This only takes them off our resident size.
        _ = unsafe { mm::madvise(pin.addr as *mut _, pin.len, Advice::LinuxDontNeed) };
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_closed_file_is_read_and_its_truncation_is_an_error() {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(b"end", 1 << 17).unwrap();
        let (held, mut read) = (Held::new(file.try_clone().unwrap()), [0; 3]);
        held.close((1 << 17) + 3);
        held.read_exact_at(&mut read, 1 << 17).unwrap();
        assert!(held.file().is_none() && read == *b"end");
        file.set_len(1).unwrap();
        assert!(held.read_exact_at(&mut read, 1 << 17).is_err());
    }
}
