//! Reads and writes ELF files.
//!
//! An [`Elf`] holds a file's headers, as [`Segment`] and [`Section`] values that are the same for both ELF classes.
//! Everything else is read on demand, since the file may be huge, and may change or shrink while it is open.
//!
//! | Module | Job |
//! |---|---|
//! | [`parse`], [`notes`] | Read the headers and the build ID |
//! | [`relocatable`] | Gives addresses to a file that was never linked |
//! | [`content`] | Reads and decompresses sections |
//! | [`symtab`], [`reloc`], [`dynamic`] | Read symbols, relocations and the dynamic segment |
//! | [`debug_links`] | Says where a file's debug information is |
//! | [`compare`] | Compares a file's code with a process's memory, or with another file's |
//! | [`write`](mod@write), [`supplement`] | Write the files that stock perf reads from its cache |

pub(crate) mod compare;
mod content;
mod debug_links;
mod dynamic;
mod headers;
mod notes;
mod parse;
mod raw;
pub(crate) mod reloc;
mod relocatable;
pub(crate) mod supplement;
pub(crate) mod symtab;
pub(crate) mod write;

pub(crate) use headers::{Section, Segment};
pub(crate) use notes::build_id_in_notes;

use crate::base::addr::{Address, ElfAddr, FileOffset, Span};
use crate::base::id::BuildId;
use crate::sys::blob::Blob;
use gimli::RunTimeEndian;
use object::{Endian, Endianness, elf};

pub(crate) const MAGIC: &[u8; 4] = &elf::ELFMAG;

#[derive(Clone)]
pub(crate) struct Elf {
    /// The file, up to the end of the last thing that its headers describe.
    pub blob: Blob,
    /// Whether it is a 64-bit file.
    pub is_64_bit: bool,
    pub endian: Endianness,
    pub machine: elf::Machine,
    /// Whether it runs only at the addresses that it was linked for.
    pub has_fixed_address: bool,
    /// Whether it was never linked, so that a symbol's value counts from the start of its section.
    pub is_relocatable: bool,
    pub segments: Vec<Segment>,
    pub sections: Vec<Section>,
    /// Whether the file lists its sections. Otherwise they are inferred from its segments.
    pub has_section_headers: bool,
    pub build_id: Option<BuildId>,
    /// Whether everything that the headers describe is there.
    pub whole: bool,
}

impl Elf {
    /// The segments that the loader maps.
    pub fn loads(&self) -> impl Iterator<Item = &Segment> + Clone {
        self.segments
            .iter()
            .filter(|segment| segment.kind == elf::PT_LOAD)
    }

    /// The segments that hold code. Others may share their file pages, at other addresses.
    pub fn code(&self) -> impl Iterator<Item = &Segment> + Clone {
        self.loads().filter(|segment| segment.is_executable())
    }

    fn segment_of_kind(&self, kind: elf::ProgramType) -> Option<&Segment> {
        self.segments.iter().find(|segment| segment.kind == kind)
    }

    /// The section with this name, if its bytes are in this file.
    pub fn section(&self, name: &str) -> Option<&Section> {
        self.sections
            .iter()
            .find(|section| section.is_called(name) && section.has_bytes())
    }

    pub fn section_of_kind(&self, kind: elf::SectionType) -> Option<&Section> {
        self.sections.iter().find(|section| section.kind == kind)
    }

    pub fn has_symtab(&self) -> bool {
        self.section_of_kind(elf::SHT_SYMTAB).is_some()
    }

    pub fn has_dwarf(&self) -> bool {
        self.section(".debug_info").is_some()
    }

    /// False for a separate debug file, which has the headers of the code but not its bytes.
    pub fn has_code(&self) -> bool {
        let has_empty_text = self
            .sections
            .iter()
            .any(|section| section.name == ".text" && !section.has_bytes());
        !has_empty_text && self.code().any(|segment| segment.file_size > 0)
    }

    pub fn has_build_id(&self, id: BuildId) -> bool {
        self.build_id.is_some_and(|own| own.matches(id))
    }

    /// The bytes of machine code, going by the sections if there are any.
    pub fn text_size(&self) -> u64 {
        let code_sections = self.sections.iter().filter(|section| section.is_code());
        match code_sections
            .map(|section| section.size)
            .reduce(u64::saturating_add)
        {
            Some(size) => size,
            None => self
                .code()
                .map(|segment| segment.file_size)
                .fold(0, u64::saturating_add),
        }
    }

    /// The same file, with a debug file's empty code segments given their real size and distinct offsets.
    pub fn for_symbols(&self) -> Self {
        let mut copy = self.clone();
        if !self.has_code() {
            for segment in &mut copy.segments {
                segment.offset = FileOffset(segment.addr.0);
                segment.file_size = segment.memory_size;
            }
        }
        copy
    }

    /// The linked address of the code at `offset`.
    pub fn code_addr(&self, offset: FileOffset) -> Option<ElfAddr> {
        let segment = self
            .code()
            .find(|segment| segment.in_file().contains(offset))?;
        Some(segment.addr_of(offset))
    }

    /// Up to `len` bytes of the file, as loaded at `addr`.
    pub fn read_at(&self, addr: ElfAddr, len: u64) -> Option<Vec<u8>> {
        let segment = self
            .loads()
            .find(|segment| Span::sized(segment.addr, segment.file_size).contains(addr))?;
        let len = len.min(segment.file_size - addr.since(segment.addr));
        self.blob.read(segment.offset_of(addr).0, len).ok()
    }

    pub fn word_size(&self) -> usize {
        if self.is_64_bit { 8 } else { 4 }
    }

    /// The pointer-sized number at the start of `bytes`.
    pub fn word(&self, bytes: &[u8]) -> Option<u64> {
        if self.is_64_bit {
            Some(self.endian.read_u64(*bytes.first_chunk()?))
        } else {
            self.u32(bytes).map(u64::from)
        }
    }

    pub fn u32(&self, bytes: &[u8]) -> Option<u32> {
        Some(self.endian.read_u32(*bytes.first_chunk()?))
    }

    /// The byte order, as gimli wants it.
    pub fn dwarf_endian(&self) -> RunTimeEndian {
        match self.endian {
            Endianness::Little => RunTimeEndian::Little,
            Endianness::Big => RunTimeEndian::Big,
        }
    }

    /// How to tell this file from another build, for a message.
    pub fn identity(&self) -> String {
        match (self.build_id, self.blob.stamp()) {
            (Some(id), _) => format!("build ID {id}"),
            (None, Some(stamp)) => format!("no build ID, {}", stamp.inode),
            (None, None) => "no build ID".into(),
        }
    }
}
