//! Names PLT stubs, as `name@plt`.
//!
//! [`stubs`] decodes each stub to find the slot that it jumps through, and the slot's relocation gives the name.
//! Counting entries instead, as perf does, goes wrong with CET's second table, with mold's order and with IFUNCs.

mod stubs;

use super::elf::Elf;
use super::elf::reloc::Relocation;
use super::elf::symtab::{SymbolKind, Symtab};
use super::source::{ElfFunction, Inputs, NameSource};
use crate::base::addr::{Address, ElfAddr, Span};
use crate::base::limits;
use object::elf;
use std::collections::BTreeMap;
use stubs::find_stubs;

const MAX_NAME_LEN: usize = 4096;
/// How many of the symbols at one address are searched for an IFUNC.
const MAX_ALIASES: usize = 64;

pub(super) fn functions(inputs: &Inputs<'_>) -> Vec<ElfFunction<'static>> {
    let file = inputs.elf;
    let stubs = find_stubs(file);
    let slots = stubs.iter().map(|stub| stub.slot);
    let (Some(lowest), Some(highest)) = (slots.clone().min(), slots.max()) else {
        return Vec::new();
    };
    let relocations = relocations_between(file, lowest, highest);
    let imports = file
        .section_of_kind(elf::SHT_DYNSYM)
        .and_then(|table| Symtab::read(file, table).ok());

    // Every stub could bear the same long name.
    let mut budget = limits::REPEATED_NAMES + 2 * file.blob.len() as usize;
    let mut functions = Vec::new();
    for stub in stubs {
        let Some(relocation) = relocations.get(&stub.slot) else {
            continue;
        };
        let name = match relocation.symbol {
            0 => ifunc_name(inputs, relocation),
            index => imports.as_ref().and_then(|imports| imports.name(index)),
        };
        let Some(name) = name else {
            continue;
        };
        if name.len() > budget {
            break;
        }
        budget -= name.len();
        let name = &name[..name.len().min(MAX_NAME_LEN)];
        functions.push(ElfFunction {
            span: stub.span,
            name: [name, b"@plt"].concat().into(),
            source: NameSource::Plt,
        });
    }
    functions
}

/// The relocations by their slots. The file chooses those, and could make them collide in a fast hash table.
fn relocations_between(
    file: &Elf,
    lowest: ElfAddr,
    highest: ElfAddr,
) -> BTreeMap<ElfAddr, Relocation> {
    let mut relocations = BTreeMap::new();
    file.for_each_relocation(&mut |relocation| {
        if (lowest..=highest).contains(&relocation.slot) {
            relocations.insert(relocation.slot, relocation);
        }
    });
    relocations
}

/// A relocation with no symbol holds the address of an IFUNC's resolver, whose symbol has the name.
fn ifunc_name<'a>(inputs: &Inputs<'a>, relocation: &Relocation) -> Option<&'a [u8]> {
    let resolver = match relocation.addend {
        Some(addend) => ElfAddr(addend),
        None => ElfAddr(inputs.elf.word(&inputs.elf.read_at(relocation.slot, 8)?)?),
    };
    for (symbol, _) in inputs.symbols_from(resolver).iter().take(MAX_ALIASES) {
        if symbol.addr != resolver {
            break;
        }
        if symbol.kind == SymbolKind::Ifunc {
            return Some(symbol.name);
        }
    }
    None
}

/// The stubs that perf names rightly, in order. It gives the Nth stub of `.plt` the Nth name of `.rela.plt`.
pub(crate) fn stubs_named_by_counting(file: &Elf) -> Vec<Span<ElfAddr>> {
    const STUB_SIZE: u64 = 16;
    let (Some(plt), Some(relocations)) = (file.section(".plt"), file.section(".rela.plt")) else {
        return Vec::new();
    };
    if file.section(".plt.sec").is_some() {
        return Vec::new();
    }
    let header_size = if file.machine == elf::EM_AARCH64 {
        2 * STUB_SIZE
    } else if plt.entry_size == STUB_SIZE {
        STUB_SIZE
    } else {
        // perf 6.1 goes by the stated size, which lld leaves at 0.
        return Vec::new();
    };
    let slots: BTreeMap<_, _> = find_stubs(file)
        .iter()
        .map(|stub| (stub.span, stub.slot))
        .collect();
    let mut named_rightly = Vec::new();
    let mut counted = Span::sized(plt.addr.plus(header_size), STUB_SIZE);
    file.for_each_relocation_in(relocations, &mut |relocation| {
        if relocation.symbol != 0 && slots.get(&counted) == Some(&relocation.slot) {
            named_rightly.push(counted);
        }
        counted = Span::sized(counted.end, STUB_SIZE);
    });
    named_rightly
}
