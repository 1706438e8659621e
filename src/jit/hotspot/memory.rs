//! A JVM's memory, read a page at a time.

use crate::addr::PAGE;

/// Fills a page from the one at an address, and says whether it could.
pub(crate) type ReadPage<'a> = &'a dyn Fn(u64, &mut [u8]) -> bool;

const SLOTS: usize = 512;
/// Reads that one pass may cost.
const MOST_READS: usize = 2 << 20;

pub(super) struct Memory<'a> {
    read: ReadPage<'a>,
    /// The number of the page in each slot, and whether it could be read.
    pages: Vec<Option<(u64, bool)>>,
    bytes: Vec<u8>,
    reads: usize,
}

impl<'a> Memory<'a> {
    pub fn new(read: ReadPage<'a>) -> Self {
        Self { read, pages: vec![None; SLOTS], bytes: vec![0; SLOTS * PAGE as usize], reads: 0 }
    }

    /// Makes later reads see the memory as it is then.
    pub fn forget(&mut self) {
        self.pages.fill(None);
    }

    /// The rest of the page that holds `addr`.
    fn rest(&mut self, addr: u64) -> Option<&[u8]> {
        let (page, slot) = (addr / PAGE, (addr / PAGE) as usize % SLOTS);
        let bytes = &mut self.bytes[slot * PAGE as usize..][..PAGE as usize];
        if self.pages[slot].is_none_or(|(known, _)| known != page) {
            self.reads += 1;
            self.pages[slot] = Some((page, page != 0 && self.reads <= MOST_READS && (self.read)(page * PAGE, bytes)));
        }
        (self.pages[slot]?.1).then_some(&bytes[(addr % PAGE) as usize..])
    }

    pub fn fill(&mut self, mut addr: u64, mut into: &mut [u8]) -> Option<()> {
        while !into.is_empty() {
            let rest = self.rest(addr)?;
            let part = into.split_off_mut(..rest.len().min(into.len()))?;
            part.copy_from_slice(&rest[..part.len()]);
            addr = addr.checked_add(part.len() as u64)?;
        }
        Some(())
    }

    /// An unsigned number of up to 8 bytes.
    pub fn number(&mut self, addr: u64, size: usize) -> Option<u64> {
        let mut bytes = [0; 8];
        self.fill(addr, bytes.get_mut(..size)?).map(|()| u64::from_le_bytes(bytes))
    }

    pub fn word(&mut self, addr: u64) -> Option<u64> {
        self.number(addr, 8)
    }

    /// A C string of printable ASCII.
    pub fn string(&mut self, addr: u64) -> Option<String> {
        let mut text = String::new();
        for addr in addr..addr.checked_add(256)? {
            match *self.rest(addr)?.first()? {
                0 => return Some(text),
                byte @ b' '..=b'~' => text.push(byte.into()),
                _ => return None,
            }
        }
        None
    }
}
