//! Builds small ELF files around given sections.

use crate::addr::{ElfAddr, Span};
use crate::perfdata::{pair, words};
use object::elf;

/// Where the code is. It takes no room in the file.
pub(crate) const TEXT: Span<ElfAddr> = Span { start: ElfAddr(0x40_0000), end: ElfAddr(0x100_0000) };
/// Where the whole file is loaded as data.
const DATA: u64 = 0x1000_0000;
/// Where the first section's bytes are loaded.
#[cfg(test)]
pub(crate) const FIRST: u64 = DATA + HEADERS;
const HEADERS: u64 = 64 + 2 * 56;

/// A 64-bit x86 file. Its sections are the null one, `.text`, and then those that were added.
pub(crate) struct Image {
    body: Vec<u8>,
    names: Vec<u8>,
    headers: Vec<u64>,
}

impl Image {
    pub fn new() -> Self {
        let flags = elf::SHF_ALLOC.0 | elf::SHF_EXECINSTR.0;
        let text = [pair(1, elf::SHT_PROGBITS.0), flags, TEXT.start.0, 0, TEXT.len(), 0, 0, 0];
        Self { body: Vec::new(), names: b"\0.text\0".to_vec(), headers: [[0; 8], text].concat() }
    }

    pub fn section(self, name: &str, bytes: &[u8]) -> Self {
        self.typed(name, elf::SHT_PROGBITS, 0, bytes)
    }

    /// The section is linked to the next one, as a symbol table is to its names.
    pub fn typed(mut self, name: &str, kind: elf::SectionType, flags: u64, bytes: &[u8]) -> Self {
        let (at, next) = (HEADERS + self.body.len() as u64, self.headers.len() as u64 / 8 + 1);
        self.headers.extend([pair(self.names.len() as u32, kind.0), flags, DATA + at, at, bytes.len() as u64]);
        self.headers.extend([next, 0, 0]);
        self.names.extend([name.as_bytes(), b"\0"].concat());
        self.body.extend(bytes);
        self.body.resize(self.body.len().next_multiple_of(8), 0);
        self
    }

    pub fn finish(self) -> Vec<u8> {
        let names = self.names.clone();
        let Self { body, headers, .. } = self.typed("", elf::SHT_STRTAB, 0, &names);
        let (end, count) = (HEADERS + body.len() as u64, headers.len() as u32 / 8);
        let sizes = [pair(0, 64 | 56 << 16), pair(2 | 64 << 16, count | (count - 1) << 16)];
        let header = words(&[pair(2 | 62 << 16, 1), 0, 64, end, sizes[0], sizes[1]]);
        let code = words(&[pair(elf::PT_LOAD.0, 5), 0, TEXT.start.0, 0, 0, TEXT.len(), 0]);
        let data = words(&[pair(elf::PT_LOAD.0, 6), 0, DATA, 0, end, end, 0]);
        [&b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0"[..], &header, &code, &data, &body, &words(&headers)].concat()
    }
}
