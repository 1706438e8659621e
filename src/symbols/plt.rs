//! PLT stubs, as `name@plt`.
//!
//! Each stub is decoded to find the slot that it jumps through. Counting entries instead, as perf
//! does, goes wrong with CET's second table, with mold's order and with IFUNCs.

use super::source::{Function, Inputs, Source};
use crate::addr::{Address, ElfAddr, Span};
use crate::elf::symtab::{Kind, Symtab};
use crate::elf::{Elf, reloc::Relocation};
use crate::limits;
use object::elf;
use std::collections::BTreeMap;

/// More than any linker makes.
const MOST_STUBS: usize = 1 << 20;

pub(super) fn is_plt(section: &str) -> bool {
    matches!(section, ".plt" | ".plt.sec" | ".plt.got" | ".plt.bnd" | ".iplt")
}

pub(super) fn functions(inputs: &Inputs<'_>) -> Vec<Function<'static>> {
    let stubs = stubs(inputs.elf);
    let slots = stubs.iter().map(|(_, slot)| *slot);
    let Some((lowest, highest)) = slots.clone().min().zip(slots.max()) else { return Vec::new() };
    // The file chooses the keys, and could make them collide in a fast hash table.
    let mut targets = BTreeMap::new();
    inputs.elf.for_each_relocation(&mut |relocation| {
        if (lowest..=highest).contains(&relocation.slot) {
            targets.insert(relocation.slot, relocation);
        }
    });
    let imports = inputs.elf.section_of_kind(elf::SHT_DYNSYM).and_then(|table| Symtab::read(inputs.elf, table).ok());
    let name = |target: &Relocation| match target.symbol {
        0 => {
            let addend = target.addend.or_else(|| inputs.elf.word(&inputs.elf.read_at(target.slot, 8)?));
            let resolver = ElfAddr(addend?);
            let from = inputs.symbols.partition_point(|(symbol, _)| symbol.addr < resolver);
            let mut aliases = inputs.symbols[from..].iter().take(64).take_while(|(symbol, _)| symbol.addr == resolver);
            aliases.find(|(symbol, _)| symbol.kind == Kind::Ifunc).map(|(symbol, _)| symbol.name)
        }
        index => imports.as_ref()?.name(index),
    };
    let mut budget = limits::REPEATED_NAMES + 2 * inputs.elf.blob.len() as usize;
    let named = stubs.into_iter().filter_map(|(span, slot)| Some((span, name(targets.get(&slot)?)?)));
    let named = named.map_while(|(span, name)| {
        budget = budget.checked_sub(name.len())?;
        Some(Function { span, name: [&name[..name.len().min(4096)], b"@plt"].concat().into(), source: Source::Plt })
    });
    named.collect()
}

/// Each stub, with the slot that it jumps through.
fn stubs(file: &Elf) -> Vec<(Span<ElfAddr>, ElfAddr)> {
    let got = file.section(".got.plt").or(file.section(".got")).map_or(ElfAddr(0), |got| got.addr);
    let mut stubs: Vec<(Span<ElfAddr>, ElfAddr)> = Vec::new();
    let sections = file.sections.iter().filter(|section| is_plt(&section.name) && section.size < 16 << 20);
    for section in sections.take(8) {
        let code = file.data(section).unwrap_or_default();
        let mut at = 0;
        while let Some(rest) = code.get(at..).filter(|rest| !rest.is_empty() && stubs.len() < MOST_STUBS) {
            let start = section.addr.plus(at as u64);
            let stub = match file.machine {
                elf::EM_X86_64 | elf::EM_386 => x86(rest, start, (file.machine == elf::EM_386).then_some(got)),
                elf::EM_AARCH64 => aarch64(rest, start),
                _ => None,
            };
            stubs.extend(stub.map(|(len, slot)| (Span::sized(start, len.min(rest.len()) as u64), slot)));
            at += stub.map_or(if file.machine == elf::EM_AARCH64 { 4 } else { 8 }, |(len, _)| len);
        }
    }
    stubs
}

/// `got` is what `%ebx` holds in 32-bit code.
fn x86(code: &[u8], start: ElfAddr, got: Option<ElfAddr>) -> Option<(usize, ElfAddr)> {
    let mut rest = code;
    if let [0xf3, 0x0f, 0x1e, 0xfa | 0xfb, after_endbr @ ..] = rest {
        rest = after_endbr;
    }
    // mold loads the stub's index first.
    if let [0x41, 0xbb, _, _, _, _, after @ ..] | [0xb9, _, _, _, _, after @ ..] = rest {
        rest = after;
    }
    let [0xff, mode, a, b, c, d, after @ ..] = rest.strip_prefix(&[0xf2]).unwrap_or(rest) else { return None };
    let (operand, used) = (i32::from_le_bytes([*a, *b, *c, *d]), code.len() - after.len());
    let slot = match (mode, got) {
        (0x25, None) => start.plus(used as u64).plus(operand as u64),
        (0x25, Some(_)) => ElfAddr(u64::from(operand as u32)),
        (0xa3, Some(got)) => got.plus(operand as u64),
        _ => return None,
    };
    // A lazy stub goes on with a push; the others are padded to 8 or 16 bytes.
    Some((if used > 8 || after.first() == Some(&0x68) { 16 } else { 8 }, slot))
}

/// `adrp x16, page; ldr x17, [x16, offset]; add; br`, perhaps after `bti c`.
fn aarch64(code: &[u8], start: ElfAddr) -> Option<(usize, ElfAddr)> {
    let word = |at: usize| Some(u32::from_le_bytes(*code.get(at..)?.first_chunk()?));
    let skip = if word(0)? == 0xd503_245f { 4 } else { 0 };
    let (adrp, ldr) = (word(skip)?, word(skip + 4)?);
    if adrp & 0x9f00_001f != 0x9000_0010 || ldr & 0xffc0_03ff != 0xf940_0211 {
        return None;
    }
    let pages = ((((adrp >> 5 & 0x7_ffff) << 2 | adrp >> 29 & 3) << 11) as i32) >> 11;
    let page = ElfAddr(start.plus(skip as u64).0 & !0xfff).plus((i64::from(pages) << 12) as u64);
    let signed = if word(skip + 12) == Some(0xd503_219f) { 4 } else { 0 };
    Some((skip + 16 + signed, page.plus(u64::from(ldr >> 10 & 0xfff) * 8)))
}
