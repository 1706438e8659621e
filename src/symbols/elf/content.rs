//! The content of sections, decompressed within limits.

use super::Elf;
use super::headers::Section;
use super::raw::{ElfClass, by_class, entries};
use crate::base::error::invalid;
use crate::base::limits;
use crate::sys::blob::{Blob, buffer};
use flate2::bufread::ZlibDecoder;
use lzma_rust2::XzReader;
use object::read::elf::CompressionHeader;
use object::{Endianness, elf};
use std::io::{self, Read};

/// What any section may expand to, beyond its ratio.
const EXPANSION_ALLOWANCE: u64 = 16 << 20;
const XZ_MEMORY_KIB: u32 = 256 << 10;

impl Elf {
    pub fn data(&self, section: &Section) -> io::Result<Vec<u8>> {
        let stored = self.blob.read(section.offset.0, section.size)?;
        let ratio = max_ratio(section);
        if section.has_flag(elf::SHF_COMPRESSED) {
            return by_class!(self, decompress(&stored, self.endian, ratio));
        }
        // GNU's older format has a magic word and a big-endian size in place of a compression header.
        if section.name.starts_with(".zdebug")
            && let Some(rest) = stored.strip_prefix(b"ZLIB")
            && let Some((size, packed)) = rest.split_first_chunk()
        {
            let size = u64::from_be_bytes(*size);
            return expand(ZlibDecoder::new(packed), size, packed.len(), ratio);
        }
        Ok(stored)
    }

    /// The content of the section with this name, if there is one and it can be read.
    pub fn data_of(&self, name: &str) -> Option<Vec<u8>> {
        self.data(self.section(name)?).ok()
    }

    /// The ELF file inside a MiniDebugInfo section.
    pub fn mini_debug_info(&self) -> Option<Elf> {
        let packed = self.data_of(".gnu_debugdata")?;
        let mut bytes = Vec::new();
        XzReader::new_mem_limit(&packed[..], false, XZ_MEMORY_KIB)
            .take(max_expanded_size(packed.len(), limits::TABLE_EXPANSION))
            .read_to_end(&mut bytes)
            .ok()?;
        let inner = Elf::parse(Blob::from_bytes(bytes)).ok()?;
        // A second layer of compression would multiply the limits.
        for section in &inner.sections {
            if matches!(section.kind, elf::SHT_SYMTAB | elf::SHT_STRTAB) && section.is_compressed()
            {
                return None;
            }
        }
        Some(inner)
    }
}

/// How many times its stored size a section may expand to. A symbol table does not gain DWARF's ratio by its name.
fn max_ratio(section: &Section) -> u64 {
    let is_table = matches!(
        section.kind,
        elf::SHT_SYMTAB | elf::SHT_DYNSYM | elf::SHT_STRTAB
    );
    if section.has_dwarf_name() && !is_table {
        limits::EXPANSION
    } else {
        limits::TABLE_EXPANSION
    }
}

fn max_expanded_size(packed_size: usize, ratio: u64) -> u64 {
    (packed_size as u64 * ratio + EXPANSION_ALLOWANCE).min(limits::IN_MEMORY)
}

fn decompress<H: ElfClass>(stored: &[u8], endian: Endianness, ratio: u64) -> io::Result<Vec<u8>> {
    let Some(header) = entries::<H::CompressionHeader>(stored).first() else {
        return Err(invalid("a section is cut short"));
    };
    let packed = &stored[size_of::<H::CompressionHeader>()..];
    let size = header.ch_size(endian).into();
    match header.ch_type(endian) {
        elf::ELFCOMPRESS_ZLIB => expand(ZlibDecoder::new(packed), size, packed.len(), ratio),
        elf::ELFCOMPRESS_ZSTD => {
            let decoder = zstd::Decoder::with_buffer(packed)?;
            expand(decoder, size, packed.len(), ratio)
        }
        _ => Err(invalid("a section is compressed in an unknown way")),
    }
}

fn expand(
    mut decoder: impl Read,
    size: u64,
    packed_size: usize,
    ratio: u64,
) -> io::Result<Vec<u8>> {
    if size > max_expanded_size(packed_size, ratio) {
        return Err(invalid(format!(
            "a section of {packed_size} bytes claims to expand to {size}, beyond the limit"
        )));
    }
    let mut bytes = buffer(size)?;
    decoder.read_exact(&mut bytes)?;
    Ok(bytes)
}
