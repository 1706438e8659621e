//! What the dynamic segment says, which is all there is when the section headers are gone.

use super::Elf;
use super::headers::Section;
use crate::base::addr::{Address, ElfAddr};
use crate::base::text::{Name, until_nul};
use object::elf::{self, DynamicTag};

const MAX_SEGMENT_SIZE: u64 = 64 << 10;
const MAX_LIBRARY_NAME_LEN: u64 = 256;

/// The tags that hold the address of a table that may follow the symbols.
const TABLE_TAGS: [DynamicTag; 10] = [
    elf::DT_HASH,
    elf::DT_STRTAB,
    elf::DT_RELA,
    elf::DT_REL,
    elf::DT_JMPREL,
    elf::DT_RELR,
    elf::DT_GNU_HASH,
    elf::DT_VERSYM,
    elf::DT_VERDEF,
    elf::DT_VERNEED,
];

/// The tags and values of the dynamic segment.
struct DynamicEntries(Vec<(DynamicTag, u64)>);

impl DynamicEntries {
    fn read(file: &Elf) -> Option<Self> {
        let segment = file.segment_of_kind(elf::PT_DYNAMIC)?;
        let size = segment.file_size.min(MAX_SEGMENT_SIZE);
        let bytes = file.blob.read(segment.offset.0, size).ok()?;
        let mut entries = Vec::new();
        for entry in bytes.chunks_exact(2 * file.word_size()) {
            let tag = DynamicTag(file.word(entry)? as i64);
            if tag == elf::DT_NULL {
                break;
            }
            entries.push((tag, file.word(&entry[file.word_size()..])?));
        }
        Some(Self(entries))
    }

    fn values(&self, wanted: DynamicTag) -> impl Iterator<Item = u64> {
        let entries = self.0.iter().filter(move |(tag, _)| *tag == wanted);
        entries.map(|(_, value)| *value)
    }

    fn first(&self, wanted: DynamicTag) -> Option<u64> {
        self.values(wanted).next()
    }
}

impl Elf {
    pub fn soname(&self) -> Option<Name> {
        self.dynamic_names(elf::DT_SONAME).pop()
    }

    /// The libraries that are loaded with it.
    pub fn needed(&self) -> Vec<Name> {
        self.dynamic_names(elf::DT_NEEDED)
    }

    /// Whether it is a program and no library.
    pub fn is_program(&self) -> bool {
        if self.has_fixed_address || self.is_marked_as_pie() {
            return true;
        }
        // libc has an interpreter too, but also a name of its own.
        self.segment_of_kind(elf::PT_INTERP).is_some() && self.soname().is_none()
    }

    fn is_marked_as_pie(&self) -> bool {
        let flags = DynamicEntries::read(self).and_then(|entries| entries.first(elf::DT_FLAGS_1));
        flags.is_some_and(|flags| flags & elf::DF_1_PIE.0 != 0)
    }

    /// The names that the entries with this tag point at.
    fn dynamic_names(&self, tag: DynamicTag) -> Vec<Name> {
        let mut names = Vec::new();
        if let Some(entries) = DynamicEntries::read(self)
            && let Some(strings) = entries.first(elf::DT_STRTAB)
        {
            for offset in entries.values(tag) {
                if let Some(bytes) =
                    self.read_at(ElfAddr(strings).plus(offset), MAX_LIBRARY_NAME_LEN)
                {
                    names.push(Name::new(until_nul(&bytes)));
                }
            }
        }
        names
    }
}

/// Stand-ins for the sections that name and bound functions, for a file that has no section headers.
pub(super) fn infer_sections(file: &Elf) -> Vec<Section> {
    let mut sections = Vec::new();
    // `.dynsym` links to section 0, so `.dynstr` must come first.
    if let Some(symbols) = infer_symbol_sections(file) {
        sections.extend(symbols);
    }
    if let Some(unwind_tables) = infer_unwind_sections(file) {
        sections.extend(unwind_tables);
    }
    sections
}

fn infer_symbol_sections(file: &Elf) -> Option<[Section; 2]> {
    let entries = DynamicEntries::read(file)?;
    let strings = ElfAddr(entries.first(elf::DT_STRTAB)?);
    let strings_size = entries.first(elf::DT_STRSZ)?;
    let start = entries.first(elf::DT_SYMTAB)?;
    // Nothing states the size of the symbol table, but the next table starts where it ends.
    let tables = TABLE_TAGS.iter().filter_map(|&tag| entries.first(tag));
    let end = tables.filter(|&addr| addr > start).min()?;
    Some([
        section_at(file, ".dynstr", elf::SHT_STRTAB, strings, strings_size)?,
        section_at(
            file,
            ".dynsym",
            elf::SHT_DYNSYM,
            ElfAddr(start),
            end - start,
        )?,
    ])
}

fn infer_unwind_sections(file: &Elf) -> Option<[Section; 2]> {
    /// Version 1. Every linker stores the pointer to `.eh_frame` as four bytes relative to their own place.
    const HEADER_START: [u8; 2] = [1, gimli::DW_EH_PE_pcrel.0 | gimli::DW_EH_PE_sdata4.0];
    const POINTER_AT: usize = 4;
    let index = file.segment_of_kind(elf::PT_GNU_EH_FRAME)?;
    let header = file.read_at(index.addr, 8)?;
    if !header.starts_with(&HEADER_START) {
        return None;
    }
    let distance = file.u32(header.get(POINTER_AT..)?)? as i32;
    let start = index.addr.plus(POINTER_AT as u64).plus(distance as u64);
    Some([
        section_at(
            file,
            ".eh_frame_hdr",
            elf::SHT_PROGBITS,
            index.addr,
            index.file_size,
        )?,
        section_at(file, ".eh_frame", elf::SHT_PROGBITS, start, u64::MAX)?,
    ])
}

/// A section at `addr`, cut short where its segment ends in the file.
fn section_at(
    file: &Elf,
    name: &str,
    kind: elf::SectionType,
    addr: ElfAddr,
    size: u64,
) -> Option<Section> {
    let segment = file
        .loads()
        .find(|segment| segment.in_memory().contains(addr))?;
    let room = segment.file_size.saturating_sub(addr.since(segment.addr));
    Some(Section {
        name: name.into(),
        kind,
        flags: 0,
        addr,
        offset: segment.offset_of(addr),
        size: size.min(room),
        link: 0,
        entry_size: 0,
    })
}
