//! Compares two ELF files.

use crate::base::addr::{Address, ElfAddr, FileOffset, Span};
use crate::symbols::elf::Elf;
use object::{Endianness, elf::FileHeader64};
use std::io;

/// Whether two files are the same build, of which one may be stripped or hold only debug sections.
pub(crate) fn same_program(one: &Elf, other: &Elf) -> bool {
    if one.build_id.is_some() || other.build_id.is_some() {
        return one.build_id == other.build_id;
    }
    same_code(one, other)
}

/// Whether two files have the same code at the same addresses and offsets.
pub(crate) fn same_code(one: &Elf, other: &Elf) -> bool {
    if one.blob.key() == other.blob.key() {
        return true;
    }
    if !one.has_code() || !other.has_code() || !code_layout(one).eq(code_layout(other)) {
        return false;
    }
    one.code()
        .all(|code| same_bytes(one, other, without_file_header(code.in_file())))
}

/// Stripping changes the file header, which some linkers put in the code segment. So it is never compared.
pub(super) fn without_file_header(code: Span<FileOffset>) -> Span<FileOffset> {
    let header_end = FileOffset(size_of::<FileHeader64<Endianness>>() as u64);
    Span {
        start: code.start.max(header_end),
        end: code.end,
    }
}

fn code_layout(file: &Elf) -> impl Iterator<Item = (ElfAddr, Span<FileOffset>)> {
    file.code().map(|code| (code.addr, code.in_file()))
}

fn same_bytes(one: &Elf, other: &Elf, part: Span<FileOffset>) -> bool {
    let mut at = part.start;
    let compared = one
        .blob
        .slice(part.start.0, part.len())
        .for_each_chunk(|chunk| {
            if other.blob.read(at.0, chunk.len() as u64)? != chunk {
                return Err(io::ErrorKind::InvalidData.into());
            }
            at = at.plus(chunk.len() as u64);
            Ok(())
        });
    compared.is_ok()
}
