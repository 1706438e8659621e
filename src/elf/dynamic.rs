//! What the dynamic segment says, which is all there is when the section headers are gone.

use super::{Elf, Section, string};
use crate::addr::{Address, ElfAddr};
use crate::text::Name;
use object::elf;

const NEEDED: u64 = 1;
const STRTAB: u64 = 5;
const SYMTAB: u64 = 6;
const STRSZ: u64 = 10;
const SONAME: u64 = 14;
const FLAGS_1: u64 = 0x6fff_fffb;
const PIE: u64 = 0x800_0000;
/// The tags that hold the address of a table: HASH, STRTAB, RELA, REL, JMPREL, RELR, GNU_HASH,
/// VERSYM, VERDEF and VERNEED.
const TABLES: [u64; 10] = [4, 5, 7, 17, 23, 36, 0x6fff_fef5, 0x6fff_fff0, 0x6fff_fffc, 0x6fff_fffe];

struct Tags(Vec<(u64, u64)>);

impl Tags {
    fn of(elf: &Elf) -> Option<Self> {
        let segment = elf.segments.iter().find(|segment| segment.kind == elf::PT_DYNAMIC)?;
        let bytes = elf.blob.read(segment.offset.0, segment.file_size.min(64 << 10)).ok()?;
        let size = elf.word_size();
        let tags = bytes.chunks_exact(2 * size).filter_map(|entry| Some((elf.word(entry)?, elf.word(&entry[size..])?)));
        Some(Self(tags.take_while(|&(tag, _)| tag != 0).collect()))
    }

    fn get(&self, wanted: u64) -> Option<u64> {
        self.0.iter().find(|&&(tag, _)| tag == wanted).map(|&(_, value)| value)
    }
}

impl Elf {
    /// The names that the entries with this tag hold.
    fn dynamic_names(&self, wanted: u64) -> Vec<Name> {
        let Some(tags) = Tags::of(self) else { return Vec::new() };
        let name = |&(_, at): &(u64, u64)| {
            Some(Name::new(string(&self.read_at(ElfAddr(tags.get(STRTAB)?).plus(at), 256)?, 0)))
        };
        tags.0.iter().filter(|(tag, _)| *tag == wanted).filter_map(name).collect()
    }

    pub fn soname(&self) -> Option<Name> {
        self.dynamic_names(SONAME).pop()
    }

    /// The libraries that are loaded with it.
    pub fn needed(&self) -> Vec<Name> {
        self.dynamic_names(NEEDED)
    }

    /// Whether it is a program and no library. libc has an interpreter too, but also a name of its own.
    pub fn is_program(&self) -> bool {
        let is_pie = || Tags::of(self).and_then(|tags| tags.get(FLAGS_1)).is_some_and(|flags| flags & PIE != 0);
        let has_interpreter = self.segments.iter().any(|segment| segment.kind == elf::PT_INTERP);
        self.fixed || is_pie() || (has_interpreter && self.soname().is_none())
    }
}

/// Stand-ins for `.dynstr`, `.dynsym`, `.eh_frame_hdr` and `.eh_frame`.
pub(super) fn infer_sections(elf: &Elf) -> Vec<Section> {
    let section = |name: &str, kind, addr: ElfAddr, size: u64| {
        let segment = elf.loads().find(|segment| segment.in_memory().contains(addr))?;
        let size = size.min(segment.file_size.saturating_sub(addr.since(segment.addr)));
        Some(Section { name: name.into(), kind, flags: 0, addr, offset: segment.offset_of(addr), size, link: 0 })
    };
    let symbols = || {
        let tags = Tags::of(elf)?;
        let start = tags.get(SYMTAB)?;
        // Nothing states its size, but the next table starts where it ends.
        let end = TABLES.iter().filter_map(|&tag| tags.get(tag)).filter(|&addr| addr > start).min();
        Some([
            section(".dynstr", elf::SHT_STRTAB, ElfAddr(tags.get(STRTAB)?), tags.get(STRSZ)?)?,
            section(".dynsym", elf::SHT_DYNSYM, ElfAddr(start), end? - start)?,
        ])
    };
    let frames = || {
        let index = elf.segments.iter().find(|segment| segment.kind == elf::PT_GNU_EH_FRAME)?;
        // Every linker stores the pointer as four bytes relative to their own place.
        let head = elf.read_at(index.addr, 8).filter(|head| head.starts_with(&[1, 0x1b]))?;
        let start = index.addr.plus(4).plus(elf.u32(head.get(4..)?)? as i32 as u64);
        Some([
            section(".eh_frame_hdr", elf::SHT_PROGBITS, index.addr, index.file_size)?,
            section(".eh_frame", elf::SHT_PROGBITS, start, u64::MAX)?,
        ])
    };
    symbols().into_iter().chain(frames()).flatten().collect()
}
