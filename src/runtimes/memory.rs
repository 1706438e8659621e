//! The memory of a runtime that is being walked, read a page at a time.
//!
//! Each read is a system call, and a walk reads many small fields that lie close together. So pages are kept in a
//! direct-mapped cache.

use crate::base::addr::PAGE;

/// Fills a page from the one at an address, and says whether it could.
pub(crate) type ReadPage<'a> = &'a dyn Fn(u64, &mut [u8]) -> bool;

const CACHED_PAGES: usize = 512;
/// How many reads one walk may cost.
const MAX_READS: usize = 2 << 20;
const MAX_STRING_SIZE: u64 = 256;

#[derive(Clone, Copy)]
struct CachedPage {
    number: u64,
    is_readable: bool,
}

pub(super) struct Memory<'a> {
    read: ReadPage<'a>,
    /// The page in each slot of `bytes`.
    pages: Vec<Option<CachedPage>>,
    bytes: Vec<u8>,
    reads: usize,
}

impl<'a> Memory<'a> {
    pub fn new(read: ReadPage<'a>) -> Self {
        Self {
            read,
            pages: vec![None; CACHED_PAGES],
            bytes: vec![0; CACHED_PAGES * PAGE as usize],
            reads: 0,
        }
    }

    /// Empties the cache, so that later reads see the memory as it is then.
    pub fn clear_cache(&mut self) {
        self.pages.fill(None);
    }

    /// Makes the next read of the page at `addr` see it as it is then.
    pub fn forget(&mut self, addr: u64) {
        self.pages[(addr / PAGE) as usize % CACHED_PAGES] = None;
    }

    /// The bytes from `addr` to the end of its page.
    pub fn rest_of_page(&mut self, addr: u64) -> Option<&[u8]> {
        let number = addr / PAGE;
        let slot = number as usize % CACHED_PAGES;
        let bytes = &mut self.bytes[slot * PAGE as usize..][..PAGE as usize];
        let page = match self.pages[slot] {
            Some(page) if page.number == number => page,
            _ => {
                self.reads += 1;
                let may_read = number != 0 && self.reads <= MAX_READS;
                *self.pages[slot].insert(CachedPage {
                    number,
                    is_readable: may_read && (self.read)(number * PAGE, bytes),
                })
            }
        };
        if !page.is_readable {
            return None;
        }
        Some(&bytes[(addr % PAGE) as usize..])
    }

    pub fn fill(&mut self, mut addr: u64, mut into: &mut [u8]) -> Option<()> {
        while !into.is_empty() {
            let rest = self.rest_of_page(addr)?;
            let part = into.split_off_mut(..rest.len().min(into.len()))?;
            part.copy_from_slice(&rest[..part.len()]);
            addr = addr.checked_add(part.len() as u64)?;
        }
        Some(())
    }

    /// An unsigned number of up to 8 bytes.
    pub fn number(&mut self, addr: u64, size: usize) -> Option<u64> {
        let mut bytes = [0; 8];
        self.fill(addr, bytes.get_mut(..size)?)?;
        Some(u64::from_le_bytes(bytes))
    }

    pub fn word(&mut self, addr: u64) -> Option<u64> {
        self.number(addr, 8)
    }

    /// A C string of printable ASCII.
    pub fn string(&mut self, addr: u64) -> Option<String> {
        let mut text = String::new();
        for addr in addr..addr.checked_add(MAX_STRING_SIZE)? {
            match *self.rest_of_page(addr)?.first()? {
                0 => return Some(text),
                byte @ b' '..=b'~' => text.push(byte.into()),
                _ => return None,
            }
        }
        None
    }
}
