//! Builds small ELF files around given sections.

use crate::base::addr::{ElfAddr, Span};
use crate::perfdata::{pair, words};
use object::elf;

/// Where the code is. It takes no room in the file.
pub(crate) const TEXT: Span<ElfAddr> = Span {
    start: ElfAddr(0x40_0000),
    end: ElfAddr(0x100_0000),
};
/// Where the whole file is loaded as data.
const DATA: u64 = 0x1000_0000;
/// Where the first section's bytes are loaded.
#[cfg(test)]
pub(crate) const FIRST: u64 = DATA + HEADERS;
/// The second half of a symbol's first word: `STB_GLOBAL` and `STT_FUNC`, in section 1.
#[cfg(test)]
pub(crate) const GLOBAL_FUNCTION_IN_TEXT: u32 = 0x12 | 1 << 16;

const FILE_HEADER_SIZE: u32 = 64;
const PROGRAM_HEADER_SIZE: u32 = 56;
const SECTION_HEADER_SIZE: u32 = 64;
/// There is one segment for the code, and one for the data.
const SEGMENTS: u32 = 2;
/// The size of all that comes before the first section.
const HEADERS: u64 = (FILE_HEADER_SIZE + SEGMENTS * PROGRAM_HEADER_SIZE) as u64;

/// The start of a 64-bit little-endian file.
const IDENT: &[u8; 16] = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0";
const EXECUTABLE_FOR_X86_64: u32 = 2 | 62 << 16;

/// A 64-bit x86 file. Its sections are the null one, `.text`, and then those that were added.
pub(crate) struct ElfBuilder {
    body: Vec<u8>,
    names: Vec<u8>,
    /// The section headers, with eight words for each.
    headers: Vec<u64>,
}

impl ElfBuilder {
    pub fn new() -> Self {
        let flags = elf::SHF_ALLOC.0 | elf::SHF_EXECINSTR.0;
        let text = [
            pair(1, elf::SHT_PROGBITS.0),
            flags,
            TEXT.start.0,
            0,
            TEXT.len(),
            0,
            0,
            0,
        ];
        Self {
            body: Vec::new(),
            names: b"\0.text\0".to_vec(),
            headers: [[0; 8], text].concat(),
        }
    }

    pub fn section(self, name: &str, bytes: &[u8]) -> Self {
        self.typed(name, elf::SHT_PROGBITS, 0, bytes)
    }

    /// The section is linked to the next one, as a symbol table is to its names.
    pub fn typed(mut self, name: &str, kind: elf::SectionType, flags: u64, bytes: &[u8]) -> Self {
        let at = HEADERS + self.body.len() as u64;
        let next = self.headers.len() as u64 / 8 + 1;
        self.headers.extend([
            pair(self.names.len() as u32, kind.0),
            flags,
            DATA + at,
            at,
            bytes.len() as u64,
        ]);
        self.headers.extend([next, 0, 0]);
        self.names.extend([name.as_bytes(), b"\0"].concat());
        self.body.extend(bytes);
        self.body.resize(self.body.len().next_multiple_of(8), 0);
        self
    }

    pub fn finish(self) -> Vec<u8> {
        // The last section has the names of all of them.
        let names = self.names.clone();
        let Self { body, headers, .. } = self.typed("", elf::SHT_STRTAB, 0, &names);
        let end = HEADERS + body.len() as u64;
        let sections = headers.len() as u32 / 8;
        let header = words(&[
            pair(EXECUTABLE_FOR_X86_64, 1), // e_type, e_machine, e_version
            0,                              // e_entry
            FILE_HEADER_SIZE.into(),        // e_phoff
            end,                            // e_shoff
            pair(0, FILE_HEADER_SIZE | PROGRAM_HEADER_SIZE << 16), // e_flags, e_ehsize, e_phentsize
            pair(
                SEGMENTS | SECTION_HEADER_SIZE << 16,
                sections | (sections - 1) << 16,
            ),
        ]);
        let executable = pair(elf::PT_LOAD.0, elf::PF_R.0 | elf::PF_X.0);
        let writable = pair(elf::PT_LOAD.0, elf::PF_R.0 | elf::PF_W.0);
        let code = words(&[executable, 0, TEXT.start.0, 0, 0, TEXT.len(), 0]);
        let data = words(&[writable, 0, DATA, 0, end, end, 0]);
        [&IDENT[..], &header, &code, &data, &body, &words(&headers)].concat()
    }
}
