//! Reads the headers of an ELF file.

use super::headers::{Section, Segment};
use super::raw::{Elf32, Elf64, ElfClass, entries};
use super::{Elf, MAGIC, dynamic, notes, relocatable};
use crate::base::addr::{ElfAddr, FileOffset, Span};
use crate::base::error::invalid;
use crate::base::limits;
use crate::base::text::until_nul;
use crate::sys::blob::Blob;
use object::read::elf::{ProgramHeader, SectionHeader};
use object::{Endianness, elf};
use std::io;

/// Look-ups scan the segments, so they must be few. No linker makes this many.
const MAX_SEGMENTS: u16 = 256;
const MAX_SECTION_NAME_LEN: usize = 64;
const MAX_SECTION_NAMES_SIZE: u64 = 64 << 20;

impl Elf {
    pub fn parse(blob: Blob) -> io::Result<Self> {
        // The class follows the magic number.
        let start = blob.read(0, MAGIC.len() as u64 + 1).unwrap_or_default();
        let Some(&[class]) = start.strip_prefix(MAGIC) else {
            return Err(invalid("not an ELF file"));
        };
        let mut file = if class == elf::ELFCLASS32.0 {
            parse::<Elf32>(blob)?
        } else {
            parse::<Elf64>(blob)?
        };
        file.blob = file.blob.spare_descriptor();
        Ok(file)
    }
}

fn parse<H: ElfClass>(blob: Blob) -> io::Result<Elf> {
    let header_size = size_of::<H>() as u64;
    let bytes = blob.read(0, header_size)?;
    let header = H::parse(&*bytes).map_err(damaged_header)?;
    let endian = header.endian().map_err(damaged_header)?;

    let segment_table = segment_table(header, endian);
    let segments = read_segments::<H>(&blob, segment_table, endian)?;
    // A program runs without its section headers, so damage to them is no error.
    let section_table = read_sections(&blob, header, endian);
    let is_damaged = section_table.is_none() && header.e_shoff(endian).into() != 0;
    let section_table = section_table.unwrap_or_default();

    let mut file = Elf {
        blob,
        is_64_bit: header.is_type_64(),
        endian,
        machine: header.e_machine(endian),
        has_fixed_address: header.e_type(endian) == elf::ET_EXEC,
        is_relocatable: false,
        segments,
        has_section_headers: !section_table.sections.is_empty(),
        sections: section_table.sections,
        build_id: None,
        whole: !is_damaged,
    };
    let end = content_end(&file, segment_table)
        .max(section_table.end)
        .max(header_size);
    file.whole &= end <= file.blob.len();
    file.blob = file.blob.slice(0, end);
    file.build_id = notes::build_id::<H>(&file);
    if !file.has_section_headers {
        file.sections = dynamic::infer_sections(&file);
    } else if header.e_type(endian) == elf::ET_REL {
        relocatable::lay_out(&mut file);
    }
    Ok(file)
}

fn damaged_header(_: object::Error) -> io::Error {
    invalid("its ELF header is damaged")
}

/// Where the last of the sections, the loaded segments and the segment table ends.
fn content_end(file: &Elf, segment_table: Span<FileOffset>) -> u64 {
    let stored_sections = file.sections.iter().filter(|section| section.has_bytes());
    let parts = stored_sections
        .map(Section::in_file)
        .chain(file.loads().map(Segment::in_file))
        .chain([segment_table]);
    let mut end = 0;
    for part in parts {
        if !part.is_empty() {
            end = end.max(part.end.0);
        }
    }
    end
}

fn segment_table<H: ElfClass>(header: &H, endian: Endianness) -> Span<FileOffset> {
    let count = header.e_phnum(endian).min(MAX_SEGMENTS);
    let size = u64::from(count) * size_of::<H::ProgramHeader>() as u64;
    Span::sized(FileOffset(header.e_phoff(endian).into()), size)
}

fn read_segments<H: ElfClass>(
    blob: &Blob,
    table: Span<FileOffset>,
    endian: Endianness,
) -> io::Result<Vec<Segment>> {
    let bytes = blob.read(table.start.0, table.len())?;
    let segments = entries::<H::ProgramHeader>(&bytes)
        .iter()
        .map(|header| Segment {
            kind: header.p_type(endian),
            flags: header.p_flags(endian),
            offset: FileOffset(header.p_offset(endian).into()),
            addr: ElfAddr(header.p_vaddr(endian).into()),
            file_size: header.p_filesz(endian).into(),
            memory_size: header.p_memsz(endian).into(),
            align: header.p_align(endian).into(),
        });
    Ok(segments.collect())
}

#[derive(Default)]
struct SectionTable {
    sections: Vec<Section>,
    /// The offset at which the headers end.
    end: u64,
}

/// `None` if the file has no section headers, or they are damaged.
fn read_sections<H: ElfClass>(blob: &Blob, header: &H, endian: Endianness) -> Option<SectionTable> {
    let start: u64 = header.e_shoff(endian).into();
    if start == 0 {
        return None;
    }
    let header_size = size_of::<H::SectionHeader>() as u64;
    let first = blob.read(start, header_size).ok()?;
    let first = entries::<H::SectionHeader>(&first).first()?;
    if first.sh_type(endian) != elf::SHT_NULL {
        return None;
    }
    // Numbers that are too large for the file header stand in the first section header.
    let count: u64 = match header.e_shnum(endian) {
        0 => first.sh_size(endian).into(),
        count => count.into(),
    };
    let names_index: u32 = match header.e_shstrndx(endian) {
        elf::SHN_XINDEX => first.sh_link(endian),
        index => index.0.into(),
    };

    let table_size = count.min(limits::SECTIONS as u64) * header_size;
    let table = blob.read(start, table_size).ok()?;
    let headers = entries::<H::SectionHeader>(&table);

    let names_header = headers.get(names_index as usize)?;
    if names_header.sh_type(endian) != elf::SHT_STRTAB {
        return None;
    }
    let (names_at, names_size) = names_header.file_range(endian)?;
    let names = blob
        .read(names_at, names_size.min(MAX_SECTION_NAMES_SIZE))
        .ok()?;

    let sections = headers
        .iter()
        .map(|header| section::<H>(header, &names, endian));
    Some(SectionTable {
        sections: sections.collect(),
        end: start + table_size,
    })
}

fn section<H: ElfClass>(header: &H::SectionHeader, names: &[u8], endian: Endianness) -> Section {
    let name = names
        .get(header.sh_name(endian) as usize..)
        .unwrap_or_default();
    let name = until_nul(&name[..name.len().min(MAX_SECTION_NAME_LEN)]);
    Section {
        name: String::from_utf8_lossy(name).into_owned(),
        kind: header.sh_type(endian),
        flags: header.sh_flags(endian).0,
        addr: ElfAddr(header.sh_addr(endian).into()),
        offset: FileOffset(header.sh_offset(endian).into()),
        size: header.sh_size(endian).into(),
        link: header.sh_link(endian),
        entry_size: header.sh_entsize(endian).into(),
    }
}
