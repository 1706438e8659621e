//! The content of sections, decompressed.

use super::{Elf, by_class, entries};
use crate::addr::{ElfAddr, FileOffset, Span};
use crate::blob::buffer;
use crate::error::invalid;
use crate::limits;
use crate::text::{Name, until_nul};
use object::read::elf::{CompressionHeader, FileHeader};
use object::{Endianness, elf};
use std::io::{self, Read};

#[derive(Clone)]
pub(crate) struct Section {
    pub name: String,
    pub kind: elf::SectionType,
    pub flags: u64,
    pub addr: ElfAddr,
    pub offset: FileOffset,
    pub size: u64,
    pub link: u32,
}

impl Section {
    pub fn has_bytes(&self) -> bool {
        self.kind != elf::SHT_NOBITS && self.kind != elf::SHT_NULL
    }

    pub fn is_code(&self) -> bool {
        self.flags & elf::SHF_EXECINSTR.0 != 0
    }

    pub fn is_compressed(&self) -> bool {
        self.flags & elf::SHF_COMPRESSED.0 != 0 || self.name.starts_with(".zdebug")
    }

    pub fn in_file(&self) -> Span<FileOffset> {
        Span::sized(self.offset, self.size)
    }

    pub fn in_memory(&self) -> Span<ElfAddr> {
        Span::sized(self.addr, self.size)
    }
}

impl Elf {
    /// The section with this name, if its bytes are in this file.
    pub fn section(&self, name: &str) -> Option<&Section> {
        // GNU tools once marked a compressed section by calling it `.zdebug_…`.
        let old_name = |section: &Section| {
            section.name.strip_prefix(".z").is_some_and(|rest| name.strip_prefix('.') == Some(rest))
        };
        self.sections.iter().find(|section| (section.name == name || old_name(section)) && section.has_bytes())
    }

    pub fn section_of_kind(&self, kind: elf::SectionType) -> Option<&Section> {
        self.sections.iter().find(|section| section.kind == kind)
    }

    pub fn data(&self, section: &Section) -> io::Result<Vec<u8>> {
        let stored = self.blob.read(section.offset.0, section.size)?;
        let is_dwarf = !matches!(section.kind, elf::SHT_SYMTAB | elf::SHT_DYNSYM | elf::SHT_STRTAB)
            && [".debug_", ".zdebug_"].iter().any(|start| section.name.starts_with(start));
        let ratio = if is_dwarf { limits::EXPANSION } else { limits::TABLE_EXPANSION };
        if section.flags & elf::SHF_COMPRESSED.0 != 0 {
            return by_class!(self, decompress(&stored, self.endian, ratio));
        }
        match stored.strip_prefix(b"ZLIB").and_then(<[u8]>::split_first_chunk) {
            Some((size, packed)) if section.name.starts_with(".zdebug") => {
                expand(flate2::bufread::ZlibDecoder::new(packed), u64::from_be_bytes(*size), packed.len(), ratio)
            }
            _ => Ok(stored),
        }
    }

    pub fn data_of(&self, name: &str) -> Option<Vec<u8>> {
        self.data(self.section(name)?).ok()
    }

    pub fn has_symtab(&self) -> bool {
        self.section_of_kind(elf::SHT_SYMTAB).is_some()
    }

    pub fn has_dwarf(&self) -> bool {
        self.section(".debug_info").is_some()
    }

    /// The name of the separate debug file, and its CRC-32.
    pub fn debug_link(&self) -> Option<(Name, u32)> {
        let link = self.data_of(".gnu_debuglink")?;
        let name = until_nul(&link);
        Some((Name::new(name), self.u32(link.get((name.len() + 1).next_multiple_of(4)..)?)?))
    }

    /// The path and ID of the dwz file that holds part of this file's DWARF.
    pub fn supplement_link(&self) -> Option<(Name, Vec<u8>)> {
        if let Some(link) = self.data_of(".gnu_debugaltlink") {
            let name = until_nul(&link);
            return Some((Name::new(name), link.get(name.len() + 1..)?.to_vec()));
        }
        self.debug_sup().filter(|(name, _)| !name.is_empty())
    }

    /// What [`Self::supplement_link`] knows this file by.
    pub fn supplement_id(&self) -> Option<Vec<u8>> {
        self.debug_sup().map(|(_, id)| id).or(self.build_id.map(|id| id.as_bytes().to_vec()))
    }

    /// DWARF 5's form of the link: a version, a flag, a name, and a checksum after its length.
    fn debug_sup(&self) -> Option<(Name, Vec<u8>)> {
        let link = self.data_of(".debug_sup").filter(|link| link.len() <= limits::NAME)?;
        let name = until_nul(link.get(3..)?);
        Some((Name::new(name), link.get(3 + name.len() + 2..)?.to_vec()))
    }

    /// The ELF file inside a MiniDebugInfo section.
    pub fn mini_debug_info(&self) -> Option<Elf> {
        let packed = self.data_of(".gnu_debugdata")?;
        let mut bytes = Vec::new();
        let reader = lzma_rust2::XzReader::new_mem_limit(&packed[..], false, 256 << 10);
        reader.take(largest_expansion(packed.len(), limits::TABLE_EXPANSION)).read_to_end(&mut bytes).ok()?;
        let mini = Elf::parse(crate::blob::Blob::from_bytes(bytes)).ok()?;
        // A second layer of compression would multiply the limits.
        let is_table = |section: &&Section| matches!(section.kind, elf::SHT_SYMTAB | elf::SHT_STRTAB);
        (!mini.sections.iter().filter(is_table).any(Section::is_compressed)).then_some(mini)
    }
}

fn decompress<H: FileHeader<Endian = Endianness>>(
    stored: &[u8],
    endian: Endianness,
    ratio: u64,
) -> io::Result<Vec<u8>> {
    let header = entries::<H::CompressionHeader>(stored).first().ok_or_else(|| invalid("a section is cut short"))?;
    let (packed, size) = (&stored[size_of::<H::CompressionHeader>()..], header.ch_size(endian).into());
    match header.ch_type(endian) {
        elf::ELFCOMPRESS_ZLIB => expand(flate2::bufread::ZlibDecoder::new(packed), size, packed.len(), ratio),
        elf::ELFCOMPRESS_ZSTD => expand(zstd::Decoder::with_buffer(packed)?, size, packed.len(), ratio),
        _ => Err(invalid("a section is compressed in an unknown way")),
    }
}

fn largest_expansion(packed: usize, ratio: u64) -> u64 {
    (packed as u64 * ratio + (16 << 20)).min(limits::IN_MEMORY)
}

fn expand(mut reader: impl Read, size: u64, packed: usize, ratio: u64) -> io::Result<Vec<u8>> {
    if size > largest_expansion(packed, ratio) {
        return Err(invalid(format!("a section of {packed} bytes claims to expand to {size}, beyond the limit")));
    }
    let mut bytes = buffer(size)?;
    reader.read_exact(&mut bytes)?;
    Ok(bytes)
}
