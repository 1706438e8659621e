//! The pointers in a Go program's tables.

use crate::base::addr::ElfAddr;
use crate::symbols::elf::Elf;
use std::cell::OnceCell;
use std::collections::BTreeMap;

/// Reads pointers in a file. In a PIE the loader fills them in, and lld leaves zeros in their place.
pub(super) struct Pointers<'a> {
    pub elf: &'a Elf,
    /// This is no hash table, since the file chooses the keys and could make them collide.
    relocated: OnceCell<BTreeMap<ElfAddr, u64>>,
}

impl<'a> Pointers<'a> {
    pub fn new(elf: &'a Elf) -> Self {
        Self {
            elf,
            relocated: OnceCell::new(),
        }
    }

    /// The value that the loader puts in each slot. Most files never need it, so it is read on first use.
    pub fn relocated(&self) -> &BTreeMap<ElfAddr, u64> {
        self.relocated.get_or_init(|| {
            let mut values = BTreeMap::new();
            self.elf.for_each_relocation(&mut |relocation| {
                if relocation.symbol == 0
                    && let Some(value) = relocation.addend
                {
                    values.insert(relocation.slot, value);
                }
            });
            values
        })
    }

    /// The pointer at `slot`, where the file has the bytes `stored`.
    pub fn decode(&self, slot: ElfAddr, stored: &[u8]) -> Option<u64> {
        match self.elf.word(stored) {
            Some(0) | None => self.relocated().get(&slot).copied(),
            Some(value) => Some(value),
        }
    }

    pub fn read(&self, slot: ElfAddr) -> Option<u64> {
        self.decode(slot, &self.elf.read_at(slot, 8)?)
    }
}
