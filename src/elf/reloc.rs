//! Dynamic relocations.

use super::{Elf, by_class, entries};
use crate::addr::ElfAddr;
use object::read::elf::{FileHeader, Rel, Rela};
use object::{Endianness, elf};

/// A word that the loader fills in.
#[derive(Clone, Copy)]
pub(crate) struct Relocation {
    pub slot: ElfAddr,
    /// An index into `.dynsym`, or 0 when the value is an address in this file.
    pub symbol: u32,
    /// `None` when the slot itself holds it.
    pub addend: Option<u64>,
}

impl Elf {
    /// Calls `each` for the relocations that the loader applies.
    pub fn for_each_relocation(&self, each: &mut dyn FnMut(Relocation)) {
        by_class!(self, for_each(self, each));
    }
}

fn for_each<H: FileHeader<Endian = Endianness>>(file: &Elf, each: &mut dyn FnMut(Relocation)) {
    let endian = file.endian;
    let tables = file.sections.iter().filter(|section| {
        matches!(section.kind, elf::SHT_RELA | elf::SHT_REL) && section.flags & elf::SHF_ALLOC.0 != 0
    });
    for table in tables.take(8) {
        // In pieces, since a large library has tens of megabytes of them. 48 suits every entry size.
        const PIECE: u64 = 48 << 12;
        let whole = file.blob.slice(table.offset.0, table.size);
        for at in (0..whole.len()).step_by(PIECE as usize) {
            let Ok(bytes) = whole.read(at, PIECE.min(whole.len() - at)) else { return };
            if table.kind == elf::SHT_RELA {
                for entry in entries::<H::Rela>(&bytes) {
                    let (slot, addend) = (ElfAddr(entry.r_offset(endian).into()), entry.r_addend(endian).into());
                    each(Relocation { slot, symbol: entry.r_sym(endian, false), addend: Some(addend as u64) });
                }
            } else {
                for entry in entries::<H::Rel>(&bytes) {
                    let slot = ElfAddr(entry.r_offset(endian).into());
                    each(Relocation { slot, symbol: entry.r_sym(endian), addend: None });
                }
            }
        }
    }
}
