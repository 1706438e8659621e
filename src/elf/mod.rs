//! ELF files: headers at once, everything else on demand.

pub(crate) mod compare;
mod dynamic;
pub(crate) mod reloc;
mod section;
pub(crate) mod supplement;
pub(crate) mod symtab;
pub(crate) mod write;

use crate::addr::{Address, ElfAddr, FileOffset, Span};
use crate::blob::Blob;
use crate::error::invalid;
use crate::id::BuildId;
use crate::limits;
use crate::text::until_nul;
use object::elf::{self, FileHeader32, FileHeader64};
use object::read::elf::{FileHeader, NoteIterator, ProgramHeader, SectionHeader};
use object::{Endian, Endianness, Pod};
pub(crate) use section::Section;
use std::io;

pub(crate) const MAGIC: &[u8; 4] = b"\x7fELF";

/// Calls a function that is generic over the ELF class with the class of `$elf`.
macro_rules! by_class {
    ($elf:expr, $function:ident($($argument:expr),*)) => {
        if $elf.wide {
            $function::<object::elf::FileHeader64<object::Endianness>>($($argument),*)
        } else {
            $function::<object::elf::FileHeader32<object::Endianness>>($($argument),*)
        }
    };
}
use by_class;

#[derive(Clone, Copy)]
pub(crate) struct Segment {
    pub kind: elf::ProgramType,
    pub flags: elf::ProgramFlags,
    pub offset: FileOffset,
    pub addr: ElfAddr,
    pub file_size: u64,
    pub memory_size: u64,
    pub align: u64,
}

impl Segment {
    pub fn in_file(&self) -> Span<FileOffset> {
        Span::sized(self.offset, self.file_size)
    }

    pub fn in_memory(&self) -> Span<ElfAddr> {
        Span::sized(self.addr, self.memory_size)
    }

    pub fn addr_of(&self, offset: FileOffset) -> ElfAddr {
        self.addr.plus(offset.since(self.offset))
    }

    pub fn offset_of(&self, addr: ElfAddr) -> FileOffset {
        self.offset.plus(addr.since(self.addr))
    }
}

#[derive(Clone)]
pub(crate) struct Elf {
    /// The file, up to the end of the last thing that its headers describe.
    pub blob: Blob,
    /// Whether it is a 64-bit file.
    pub wide: bool,
    pub endian: Endianness,
    pub machine: elf::Machine,
    /// Whether it runs only at the addresses that it was linked for.
    pub fixed: bool,
    pub segments: Vec<Segment>,
    pub sections: Vec<Section>,
    pub build_id: Option<BuildId>,
    /// Whether everything that the headers describe is there.
    pub whole: bool,
}

/// More than any linker makes; lookups scan them.
const MOST_SEGMENTS: u32 = 256;

impl Elf {
    pub fn parse(blob: Blob) -> io::Result<Self> {
        let ident = blob.read(0, 5).ok().filter(|ident| ident.starts_with(MAGIC));
        match ident.ok_or_else(|| invalid("not an ELF file"))?[4] {
            1 => parse::<FileHeader32<Endianness>>(blob),
            _ => parse::<FileHeader64<Endianness>>(blob),
        }
        .map(|elf| Self { blob: elf.blob.clone().spare_descriptor(), ..elf })
    }

    pub fn loads(&self) -> impl Iterator<Item = &Segment> + Clone {
        self.segments.iter().filter(|segment| segment.kind == elf::PT_LOAD)
    }

    /// The segments that hold code. Others may share their file pages, at other addresses.
    pub fn code(&self) -> impl Iterator<Item = &Segment> + Clone {
        self.loads().filter(|segment| segment.flags.0 & elf::PF_X.0 != 0)
    }

    /// False for a separate debug file, which has the headers of the code but not its bytes.
    pub fn has_code(&self) -> bool {
        let hollow = self.sections.iter().any(|section| section.name == ".text" && !section.has_bytes());
        !hollow && self.code().any(|segment| segment.file_size > 0)
    }

    pub fn has_build_id(&self, id: BuildId) -> bool {
        self.build_id.is_some_and(|own| own.matches(id))
    }

    /// The bytes of machine code, going by the sections if there are any.
    pub fn text_size(&self) -> u64 {
        let sections = self
            .sections
            .iter()
            .filter(|section| section.is_code())
            .map(|section| section.size)
            .reduce(u64::saturating_add);
        sections.or(self.code().map(|code| code.file_size).reduce(u64::saturating_add)).unwrap_or(0)
    }

    /// The same file, with a debug file's empty code segments given their real size and distinct offsets.
    pub fn for_symbols(&self) -> Self {
        let inflate = |segment: &Segment| Segment {
            offset: FileOffset(segment.addr.0),
            file_size: segment.memory_size,
            ..*segment
        };
        if self.has_code() {
            self.clone()
        } else {
            Self { segments: self.segments.iter().map(inflate).collect(), ..self.clone() }
        }
    }

    pub fn code_addr(&self, offset: FileOffset) -> Option<ElfAddr> {
        self.code().find(|segment| segment.in_file().contains(offset)).map(|segment| segment.addr_of(offset))
    }

    /// Up to `len` bytes of the file, as loaded at `addr`.
    pub fn read_at(&self, addr: ElfAddr, len: u64) -> Option<Vec<u8>> {
        let segment = self.loads().find(|segment| Span::sized(segment.addr, segment.file_size).contains(addr))?;
        let len = len.min(segment.file_size - addr.since(segment.addr));
        self.blob.read(segment.offset_of(addr).0, len).ok()
    }

    pub fn word_size(&self) -> usize {
        if self.wide { 8 } else { 4 }
    }

    /// The pointer-sized number at the start of `bytes`.
    pub fn word(&self, bytes: &[u8]) -> Option<u64> {
        if self.wide { Some(self.endian.read_u64(*bytes.first_chunk()?)) } else { self.u32(bytes).map(u64::from) }
    }

    pub fn u32(&self, bytes: &[u8]) -> Option<u32> {
        Some(self.endian.read_u32(*bytes.first_chunk()?))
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

/// As many whole `T`s as `bytes` holds.
fn entries<T: Pod>(bytes: &[u8]) -> &[T] {
    object::slice_from_bytes(bytes, bytes.len() / size_of::<T>()).map_or(&[], |(entries, _)| entries)
}

/// The name at `offset` in a string table.
fn string(table: &[u8], offset: u32) -> &[u8] {
    let rest = table.get(offset as usize..).unwrap_or_default();
    until_nul(&rest[..rest.len().min(limits::NAME)])
}

fn parse<H: FileHeader<Endian = Endianness>>(blob: Blob) -> io::Result<Elf> {
    let damaged = |_| invalid("its ELF header is damaged");
    let bytes = blob.read(0, size_of::<H>() as u64)?;
    let header = H::parse(&*bytes).map_err(damaged)?;
    let endian = header.endian().map_err(damaged)?;
    let count = u32::from(header.e_phnum(endian)).min(MOST_SEGMENTS);
    let segment_table =
        Span::sized(FileOffset(header.e_phoff(endian).into()), u64::from(count) * size_of::<H::ProgramHeader>() as u64);
    let table = blob.read(segment_table.start.0, segment_table.len())?;
    let segments = entries::<H::ProgramHeader>(&table).iter().map(|segment| Segment {
        kind: segment.p_type(endian),
        flags: segment.p_flags(endian),
        offset: FileOffset(segment.p_offset(endian).into()),
        addr: ElfAddr(segment.p_vaddr(endian).into()),
        file_size: segment.p_filesz(endian).into(),
        memory_size: segment.p_memsz(endian).into(),
        align: segment.p_align(endian).into(),
    });
    // A program runs without its section headers, so damage to them is no error.
    let listed = sections(&blob, header, endian);
    let intact = listed.is_some() || header.e_shoff(endian).into() == 0;
    let (sections, table_end) = listed.unwrap_or_default();
    let mut elf = Elf {
        blob,
        wide: header.is_type_64(),
        endian,
        machine: header.e_machine(endian),
        fixed: header.e_type(endian) == elf::ET_EXEC,
        segments: segments.collect(),
        sections,
        build_id: None,
        whole: intact,
    };
    let stored = elf.sections.iter().filter(|section| section.has_bytes()).map(Section::in_file);
    let parts = stored.chain(elf.loads().map(Segment::in_file)).chain([segment_table]);
    let end =
        parts.filter(|part| !part.is_empty()).map(|part| part.end.0).fold(table_end.max(bytes.len() as u64), u64::max);
    elf.whole &= end <= elf.blob.len();
    elf.blob = elf.blob.slice(0, end);
    elf.build_id = build_id::<H>(&elf);
    if elf.sections.is_empty() {
        elf.sections = dynamic::infer_sections(&elf);
    }
    Ok(elf)
}

/// The sections, and where their table ends.
fn sections<H: FileHeader<Endian = Endianness>>(
    blob: &Blob,
    header: &H,
    endian: Endianness,
) -> Option<(Vec<Section>, u64)> {
    let (start, size) = (header.e_shoff(endian).into(), size_of::<H::SectionHeader>() as u64);
    let first = blob.read(start, size).ok().filter(|_| start != 0)?;
    let first = entries::<H::SectionHeader>(&first).first().filter(|first| first.sh_type(endian) == elf::SHT_NULL)?;
    // Numbers too large for the file header stand in the first section header.
    let count = Some(header.e_shnum(endian).into()).filter(|&count| count != 0).unwrap_or(first.sh_size(endian).into());
    let names =
        Some(header.e_shstrndx(endian).0.into()).filter(|&index| index != 0xffff).unwrap_or(first.sh_link(endian));
    let table = blob.read(start, count.min(limits::SECTIONS as u64) * size).ok()?;
    let headers = entries::<H::SectionHeader>(&table);
    let (at, len) =
        headers.get(names as usize).filter(|names| names.sh_type(endian) == elf::SHT_STRTAB)?.file_range(endian)?;
    let names = blob.read(at, len.min(64 << 20)).ok()?;
    let sections = headers.iter().map(|section| {
        let name = names.get(section.sh_name(endian) as usize..).unwrap_or_default();
        Section {
            name: String::from_utf8_lossy(until_nul(&name[..name.len().min(64)])).into_owned(),
            kind: section.sh_type(endian),
            flags: section.sh_flags(endian).0,
            addr: ElfAddr(section.sh_addr(endian).into()),
            offset: FileOffset(section.sh_offset(endian).into()),
            size: section.sh_size(endian).into(),
            link: section.sh_link(endian),
        }
    });
    Some((sections.collect(), start + table.len() as u64))
}

fn build_id<H: FileHeader<Endian = Endianness>>(elf: &Elf) -> Option<BuildId> {
    let sections = elf.sections.iter().filter(|section| section.kind == elf::SHT_NOTE).map(Section::in_file);
    let segments = elf.segments.iter().filter(|segment| segment.kind == elf::PT_NOTE).map(Segment::in_file);
    let mut notes = sections.take(64).chain(segments);
    notes.find_map(|notes| {
        find_build_id::<H>(&elf.blob.read(notes.start.0, notes.len().min(64 << 10)).ok()?, elf.endian)
    })
}

fn find_build_id<H: FileHeader<Endian = Endianness>>(notes: &[u8], endian: Endianness) -> Option<BuildId> {
    let mut notes = NoteIterator::<H>::new(endian, Default::default(), notes).ok()?;
    let mut notes = std::iter::from_fn(|| notes.next().ok()?);
    BuildId::new(notes.find(|note| note.name() == b"GNU" && note.n_type(endian) == elf::NT_GNU_BUILD_ID)?.desc())
}

/// The build ID among bare notes of this machine, such as the kernel's.
pub(crate) fn build_id_in_notes(notes: &[u8]) -> Option<BuildId> {
    find_build_id::<FileHeader64<Endianness>>(notes, Endianness::default())
}
