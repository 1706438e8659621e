//! A binary at an address.

use crate::base::addr::{FileOffset, PAGE, ProcessAddr, Span};
use crate::symbols::elf::symtab::Symtab;
use crate::symbols::elf::{Elf, Segment};
use object::elf::SHT_DYNSYM;

#[derive(Clone)]
pub(crate) struct Load {
    pub elf: Elf,
    /// What was added to its linked addresses.
    pub bias: u64,
}

impl Load {
    /// The ways in which `elf` is loaded if `offset` is mapped at `span`. Segments can share a file page.
    pub fn all(
        elf: &Elf,
        offset: FileOffset,
        span: Span<ProcessAddr>,
    ) -> impl Iterator<Item = Self> {
        let mapped = Span::sized(offset, span.len());
        elf.loads()
            .filter(move |segment| segment.in_file().overlaps(mapped))
            .map(move |segment| Self::of_segment(elf, segment, offset, span.start))
    }

    /// How `elf` is loaded if the code at `offset` is mapped at `span`.
    pub fn of_code(elf: &Elf, offset: FileOffset, span: Span<ProcessAddr>) -> Option<Self> {
        let mapped = Span::sized(offset, span.len());
        let segment = elf.code().find(|code| code.in_file().overlaps(mapped))?;
        Some(Self::of_segment(elf, segment, offset, span.start))
    }

    fn of_segment(
        elf: &Elf,
        segment: &Segment,
        offset: FileOffset,
        mapped_at: ProcessAddr,
    ) -> Self {
        Self {
            elf: elf.clone(),
            bias: mapped_at.0.wrapping_sub(segment.addr_of(offset).0),
        }
    }

    /// The addresses of variables that it exports, if it has all of them.
    pub fn variables<const N: usize>(&self, names: [&str; N]) -> Option<[u64; N]> {
        let section = self.elf.section_of_kind(SHT_DYNSYM)?;
        let table = Symtab::read(&self.elf, section).ok()?;
        let mut addresses = [0; N];
        for (address, name) in addresses.iter_mut().zip(names) {
            *address = table.address_of(name)?.0.wrapping_add(self.bias);
        }
        Some(addresses)
    }

    /// For each code segment: its pages in memory, the file offset of the first page, and its own place in the file.
    pub fn pages(&self) -> impl Iterator<Item = (Span<ProcessAddr>, FileOffset, Span<FileOffset>)> {
        self.elf.code().filter_map(|code| {
            let start = code.addr.0.wrapping_add(self.bias);
            let into_page = start % PAGE;
            let size = code
                .file_size
                .checked_add(into_page)?
                .checked_next_multiple_of(PAGE)?;
            let pages = Span::sized(ProcessAddr(start - into_page), size);
            let first_page = FileOffset(code.offset.0.checked_sub(into_page)?);
            Some((pages, first_page, code.in_file()))
        })
    }
}
