//! Keeps a file readable even if it is deleted, with a descriptor or without one.
//!
//! A process may have far more mappings than descriptors. A mapping keeps a file alive as well as a descriptor does, so
//! it can take the descriptor's place when those run short.

use crate::base::sync::lock;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

/// Mappings are read through this file. The kernel then does the reading, so a file that its owner has truncated gives
/// an error and not SIGBUS.
static OUR_MEMORY: LazyLock<Option<File>> = LazyLock::new(|| File::open("/proc/self/mem").ok());

pub(crate) struct Held {
    /// This is `None` once the descriptor has been given up.
    file: Mutex<Option<Arc<File>>>,
    mapping: OnceLock<UntouchedMapping>,
}

impl Held {
    pub fn new(file: File) -> Self {
        Self {
            file: Mutex::new(Some(file.into())),
            mapping: OnceLock::new(),
        }
    }

    /// The open file, unless its descriptor has been given up.
    pub fn file(&self) -> Option<Arc<File>> {
        lock(&self.file).clone()
    }

    /// Gives up the descriptor, if a mapping of the first `len` bytes can stand in for it.
    pub fn close(&self, len: usize) {
        let mut file = lock(&self.file);
        if let Some(open) = &*file
            && OUR_MEMORY.is_some()
            && let Ok(mapping) = UntouchedMapping::new(open, len)
        {
            _ = self.mapping.set(mapping);
            *file = None;
        }
    }

    pub fn read_exact_at(&self, into: &mut [u8], at: u64) -> io::Result<()> {
        if let Some(file) = self.file() {
            return file.read_exact_at(into, at);
        }
        let mapping = self.mapping.get().ok_or(io::ErrorKind::UnexpectedEof)?;
        mapping.read_exact_at(into, at)
    }
}

/// A mapping of a file, to which we never make a reference.
struct UntouchedMapping {
    addr: usize,
    len: usize,
}

impl UntouchedMapping {
    fn new(file: &File, len: usize) -> io::Result<Self> {
        let anywhere = std::ptr::null_mut();
        // SAFETY: a new mapping at an address that the kernel picks aliases nothing.
        let addr = unsafe { mm::mmap(anywhere, len, ProtFlags::READ, MapFlags::PRIVATE, file, 0)? };
        Ok(Self {
            addr: addr as usize,
            len,
        })
    }

    fn read_exact_at(&self, into: &mut [u8], at: u64) -> io::Result<()> {
        let memory = OUR_MEMORY.as_ref().ok_or(io::ErrorKind::UnexpectedEof)?;
        if at.saturating_add(into.len() as u64) > self.len as u64 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let result = memory.read_exact_at(into, self.addr as u64 + at);
        // SAFETY: the pages are the file's, unchanged. This only takes them off our resident size.
        _ = unsafe { mm::madvise(self.addr as *mut _, self.len, Advice::LinuxDontNeed) };
        result
    }
}

impl Drop for UntouchedMapping {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made, and there never was a reference into it.
        _ = unsafe { mm::munmap(self.addr as *mut _, self.len) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_closed_file_is_read_and_its_truncation_is_an_error() {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(b"end", 1 << 17).unwrap();
        let held = Held::new(file.try_clone().unwrap());
        let mut read = [0; 3];
        held.close((1 << 17) + 3);
        held.read_exact_at(&mut read, 1 << 17).unwrap();
        assert!(held.file().is_none() && read == *b"end");
        file.set_len(1).unwrap();
        assert!(held.read_exact_at(&mut read, 1 << 17).is_err());
    }
}
