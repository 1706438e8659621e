//! A copy of a binary in which new sections take the place of some of its loaded bytes.

use crate::base::addr::{ElfAddr, Span};
use crate::symbols::elf::Elf;
use crate::symbols::elf::raw::{Elf64, entries};
use crate::sys::blob::Blob;
use object::elf::{self, SectionHeader64};
use object::read::elf::FileHeader;
use object::{Endianness, bytes_of, bytes_of_slice};

type SectionHeader = SectionHeader64<Endianness>;

/// A 64-bit `file` with these sections, each of which has a name, an address and bytes. All else keeps its place, and a
/// new list of sections follows the end. `None` if a section lies outside the segments, or the file lists no sections.
pub(crate) fn with_sections_in_place(
    file: &Elf,
    sections: impl IntoIterator<Item = (&'static str, ElfAddr, Vec<u8>)>,
) -> Option<Elf> {
    if !file.is_64_bit || !file.has_section_headers {
        return None;
    }
    let endian = file.endian;
    let mut header =
        *entries::<Elf64>(&file.blob.read(0, size_of::<Elf64>() as u64).ok()?).first()?;
    let list_size = (file.sections.len() * size_of::<SectionHeader>()) as u64;
    let list = file.blob.read(header.e_shoff(endian), list_size).ok()?;
    let mut list = entries::<SectionHeader>(&list).to_vec();
    let names_index = usize::from(header.e_shstrndx(endian).0);
    let mut names = file.data(file.sections.get(names_index)?).ok()?;

    let mut copy = file.blob.clone();
    for (name, addr, bytes) in sections {
        let span = Span::sized(addr, bytes.len() as u64);
        let mut segments = file.loads();
        let segment = segments.find(|load| Span::sized(load.addr, load.file_size).covers(span))?;
        let offset = segment.offset_of(addr).0;
        copy = overwritten(&copy, offset, bytes)?;

        // The first header is all zeros.
        let mut section = *list.first()?;
        section.sh_name.set(endian, names.len().try_into().ok()?);
        section.sh_type.set(endian, elf::SHT_PROGBITS);
        section.sh_flags.set(endian, elf::SHF_ALLOC);
        section.sh_addr.set(endian, addr.0);
        section.sh_offset.set(endian, offset);
        section.sh_size.set(endian, span.len());
        section.sh_addralign.set(endian, 4);
        list.push(section);
        names.extend(name.as_bytes());
        names.push(0);
    }

    let names_at = copy.len();
    let names_section = list.get_mut(names_index)?;
    names_section.sh_offset.set(endian, names_at);
    names_section.sh_size.set(endian, names.len() as u64);
    let list_at = (names_at + names.len() as u64).next_multiple_of(8);
    let mut tail = names;
    tail.resize((list_at - names_at) as usize, 0);
    tail.extend(bytes_of_slice(&list));

    header.e_shoff.set(endian, list_at);
    header.e_shnum.set(endian, list.len().try_into().ok()?);
    let copy = overwritten(&copy, 0, bytes_of(&header).to_vec())?;
    Elf::parse(Blob::join(vec![copy, Blob::from_bytes(tail)])).ok()
}

fn overwritten(file: &Blob, offset: u64, bytes: Vec<u8>) -> Option<Blob> {
    let end = offset.checked_add(bytes.len() as u64)?;
    if end > file.len() {
        return None;
    }
    Some(Blob::join(vec![
        file.slice(0, offset),
        Blob::from_bytes(bytes),
        file.slice(end, u64::MAX),
    ]))
}
