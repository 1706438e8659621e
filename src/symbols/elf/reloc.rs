//! Dynamic relocations.

use super::Elf;
use super::headers::Section;
use super::raw::{ElfClass, by_class, entries};
use crate::base::addr::ElfAddr;
use object::elf;
use object::read::elf::{Rel, Rela};

/// No linker makes this many tables.
const MAX_TABLES: usize = 8;
/// A large library has tens of megabytes of relocations, so they are read in chunks. Every entry size divides 48.
const CHUNK_SIZE: u64 = 48 << 12;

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
        let tables = self.sections.iter().filter(|section| {
            matches!(section.kind, elf::SHT_RELA | elf::SHT_REL) && section.has_flag(elf::SHF_ALLOC)
        });
        for table in tables.take(MAX_TABLES) {
            self.for_each_relocation_in(table, each);
        }
    }

    /// Calls `each` for the relocations of one table, in its order.
    pub fn for_each_relocation_in(&self, table: &Section, each: &mut dyn FnMut(Relocation)) {
        by_class!(self, for_each(self, table, each));
    }
}

fn for_each<H: ElfClass>(file: &Elf, table: &Section, each: &mut dyn FnMut(Relocation)) {
    let endian = file.endian;
    let whole = file.blob.slice(table.offset.0, table.size);
    for at in (0..whole.len()).step_by(CHUNK_SIZE as usize) {
        let Ok(bytes) = whole.read(at, CHUNK_SIZE.min(whole.len() - at)) else {
            return;
        };
        if table.kind == elf::SHT_RELA {
            for entry in entries::<H::Rela>(&bytes) {
                let addend: i64 = entry.r_addend(endian).into();
                each(Relocation {
                    slot: ElfAddr(entry.r_offset(endian).into()),
                    symbol: entry.r_sym(endian, false),
                    addend: Some(addend as u64),
                });
            }
        } else {
            for entry in entries::<H::Rel>(&bytes) {
                each(Relocation {
                    slot: ElfAddr(entry.r_offset(endian).into()),
                    symbol: entry.r_sym(endian),
                    addend: None,
                });
            }
        }
    }
}
