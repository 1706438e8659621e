//! Go's function table (pclntab), which stripping leaves in place. docs/architecture.md has its layout.

use super::source::{Function, Inputs, Source};
use crate::addr::{Address, ElfAddr, Span};
use crate::elf::Elf;
use crate::limits;
use crate::text::until_nul;
use object::elf::PF_W;
use std::cell::OnceCell;
use std::collections::BTreeMap;

#[derive(Clone, Copy, PartialEq)]
enum Layout {
    /// Go 1.16 and 1.17: entries are addresses.
    Absolute,
    /// Since Go 1.18: entries are 32-bit offsets from the start of Go's text.
    Relative,
}

struct Table<'a> {
    elf: &'a Elf,
    addr: ElfAddr,
    bytes: &'a [u8],
    layout: Layout,
    /// The size of the smallest instruction.
    quantum: u64,
    count: usize,
    names_at: usize,
    values_at: usize,
    functions_at: usize,
    /// Pointers that a PIE's loader fills in. lld leaves zeros in the file.
    relocated: &'a Relocated,
}

/// Not a hash table, since the file chooses the keys.
type Relocated = OnceCell<BTreeMap<ElfAddr, u64>>;

pub(super) fn functions(inputs: &Inputs<'_>) -> Vec<Function<'static>> {
    let (elf, relocated) = (inputs.elf, Relocated::new());
    let named = elf.sections.iter().find(|section| section.name.ends_with(".gopclntab") && section.has_bytes());
    if let Some(section) = named {
        let bytes = elf.data(section).unwrap_or_default();
        return Table::new(elf, section.addr, &bytes, &relocated)
            .and_then(|table| table.functions())
            .unwrap_or_default();
    }
    // An external linker merges the table into another section, so look for its header.
    let marked = elf.sections.iter().any(|section| matches!(&*section.name, ".go.buildinfo" | ".note.go.buildid"));
    if !marked && elf.section(".text").is_some() {
        return Vec::new();
    }
    let mut tries = 0..16;
    let search = |segment: &crate::elf::Segment| {
        let bytes = elf.blob.read(segment.offset.0, segment.file_size).ok()?;
        let headers = memchr::memmem::find_iter(&bytes, b"\xff\xff\xff\0\0").filter_map(|at| at.checked_sub(1));
        let tables = headers.filter_map(|at| Table::new(elf, segment.addr.plus(at as u64), &bytes[at..], &relocated));
        // A Go program that this one carries as data has a table too, for the same addresses.
        let mut own = tables.zip(&mut tries).map(|(table, _)| table).filter(|table| table.module().is_some());
        own.find_map(|table| table.functions())
    };
    elf.loads().take(8).find_map(search).unwrap_or_default()
}

impl<'a> Table<'a> {
    fn new(elf: &'a Elf, addr: ElfAddr, bytes: &'a [u8], relocated: &'a Relocated) -> Option<Self> {
        let layout = match elf.u32(bytes)? {
            0xffff_fffa => Layout::Absolute,
            0xffff_fff0 | 0xffff_fff1 => Layout::Relative,
            _ => return None,
        };
        let &[0, 0, quantum @ (1 | 2 | 4), word_size] = bytes.get(4..8)? else { return None };
        let field = |index: usize| usize::try_from(elf.word(bytes.get(8 + index * elf.word_size()..)?)?).ok();
        // The newer header has one more word before the offsets.
        let offset =
            |index: usize| field(index + usize::from(layout == Layout::Relative)).filter(|&at| at < bytes.len());
        let count = field(0)
            .filter(|count| (1..limits::SYMBOLS).contains(count) && usize::from(word_size) == elf.word_size())?;
        let (names_at, values_at, functions_at) = (offset(2)?, offset(5)?, offset(6)?);
        let quantum = quantum.into();
        Some(Self { elf, addr, bytes, layout, quantum, count, names_at, values_at, functions_at, relocated })
    }

    fn relocated(&self) -> &BTreeMap<ElfAddr, u64> {
        self.relocated.get_or_init(|| {
            let mut pointers = BTreeMap::new();
            self.elf.for_each_relocation(&mut |relocation| {
                pointers
                    .extend(relocation.addend.filter(|_| relocation.symbol == 0).map(|value| (relocation.slot, value)));
            });
            pointers
        })
    }

    fn pointer(&self, slot: ElfAddr, stored: &[u8]) -> Option<u64> {
        self.elf.word(stored).filter(|&value| value != 0).or_else(|| self.relocated().get(&slot).copied())
    }

    fn pointer_at(&self, slot: ElfAddr) -> Option<u64> {
        self.pointer(slot, &self.elf.read_at(slot, 8)?)
    }

    /// Where Go's own text starts, which is past the start of `.text` when C code comes first.
    fn text_start(&self) -> Option<u64> {
        let size = self.elf.word_size() as u64;
        // Go 1.26 leaves it out of the header. It is also the 23rd word of the module data.
        self.pointer_at(self.addr.plus(8 + 2 * size)).or_else(|| self.pointer_at(self.module()?.plus(22 * size)))
    }

    /// The runtime's module data, which points at this header and then at the names.
    fn module(&self) -> Option<ElfAddr> {
        let size = self.elf.word_size() as u64;
        let is_module =
            |slot: &ElfAddr| self.pointer_at(slot.plus(size)) == Some(self.addr.plus(self.names_at as u64).0);
        let data = self.elf.loads().filter(|segment| segment.flags.0 & PF_W.0 != 0).take(8);
        let stored = data.filter_map(|segment| {
            let bytes = self.elf.blob.read(segment.offset.0, segment.file_size).ok()?;
            let words = bytes.chunks_exact(size as usize).zip(0..);
            let slots = words.filter(|(word, _)| self.elf.word(word) == Some(self.addr.0));
            slots.map(|(_, index)| segment.addr.plus(index * size)).take(64).find(is_module)
        });
        let loaded = || {
            self.relocated()
                .iter()
                .filter(|(_, to)| **to == self.addr.0)
                .map(|(slot, _)| *slot)
                .take(64)
                .find(is_module)
        };
        { stored }.next().or_else(loaded)
    }

    fn functions(&self) -> Option<Vec<Function<'static>>> {
        let (size, text) = match self.layout {
            Layout::Absolute => (self.elf.word_size(), 0),
            Layout::Relative => (4, self.text_start()?),
        };
        let field = |index: usize| {
            let at = self.functions_at + index * size;
            match self.layout {
                Layout::Absolute => self.pointer(self.addr.plus(at as u64), self.bytes.get(at..)?),
                Layout::Relative => self.elf.u32(self.bytes.get(at..)?).map(u64::from),
            }
        };
        let (mut found, mut budget) = (Vec::new(), 8 * self.bytes.len());
        let mut code = None::<Span<ElfAddr>>;
        for index in 0..self.count {
            // One more entry than there are functions marks the end of Go's text.
            let (start, next) = (ElfAddr(text).plus(field(2 * index)?), ElfAddr(text).plus(field(2 * index + 2)?));
            let record = self
                .bytes
                .get(self.functions_at..)?
                .get(usize::try_from(field(2 * index + 1)?).ok()?..)?
                .get(size..)?;
            let name = self.bytes.get(self.names_at..)?.get(self.elf.u32(record)? as usize..)?;
            let name = until_nul(&name[..name.len().min(limits::NAME)]);
            budget = budget.checked_sub(name.len())?;
            let length = self.length(self.elf.u32(record.get(12..)?)?, &mut budget).unwrap_or(u64::MAX);
            let span = Span::sized(start, length.min(next.0.checked_sub(start.0)?));
            if !code.is_some_and(|code| code.covers(span)) {
                code = Some(self.elf.code().map(|code| code.in_memory()).find(|code| code.covers(span))?);
            }
            found.push(Function { span, name: name.to_vec().into(), source: Source::Pclntab });
        }
        Some(found)
    }

    /// A function's true length, from its table of stack depths. Padding, or C code, may follow it.
    fn length(&self, depths: u32, budget: &mut usize) -> Option<u64> {
        let mut bytes = self.bytes.get(self.values_at..)?.get(depths as usize..).filter(|_| depths != 0)?.iter();
        let mut varint = || {
            let mut value = 0u64;
            for shift in (0..35).step_by(7) {
                *budget = budget.checked_sub(1)?;
                let byte = *bytes.next()?;
                value |= u64::from(byte & 0x7f) << shift;
                if byte < 0x80 {
                    break;
                }
            }
            Some(value)
        };
        let mut length = 0u64;
        while varint()? != 0 || length == 0 {
            length = length.checked_add(varint()? * self.quantum)?;
        }
        Some(length)
    }
}
