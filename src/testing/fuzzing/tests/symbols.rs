//! Small symbol tables, stubs and map files that ask for gigabytes.

use super::{ElfBuilder, TEXT, binary, name_bytes, parse};
use crate::base::limits::{NAME, REPEATED_NAMES};
use crate::perfdata::{pair, words};
use crate::testing::fuzzing::elf_builder::{FIRST, GLOBAL_FUNCTION_IN_TEXT};
use crate::testing::fuzzing::jit;
use object::elf;

/// A function, with its place counted from the start of the text.
pub(super) fn symbol(name: u32, start: u64, size: u64) -> Vec<u8> {
    words(&[
        pair(name, GLOBAL_FUNCTION_IN_TEXT),
        TEXT.start.0 + start,
        size,
    ])
}

pub(super) fn with_symbols(
    image: ElfBuilder,
    kind: elf::SectionType,
    symbols: &[u8],
    names: &[u8],
) -> ElfBuilder {
    image
        .typed("", kind, 0, &[&[0; 24], symbols].concat())
        .typed("", elf::SHT_STRTAB, 0, names)
}

/// `a` at 1, and a name of the greatest length at 3.
fn long_name() -> Vec<u8> {
    [&b"\0a\0"[..], &vec![b'x'; NAME], b"\0"].concat()
}

#[test]
fn a_function_cut_into_many_pieces_does_not_multiply_its_name() {
    let inner = (1..4000).flat_map(|index| symbol(1, 2 * index, 1));
    let symbols: Vec<u8> = inner.chain(symbol(3, 0, 8000)).collect();
    let binary = binary(with_symbols(
        ElfBuilder::new(),
        elf::SHT_SYMTAB,
        &symbols,
        &long_name(),
    ));
    assert_eq!(binary.table().entries().len(), 7999);
    assert!(name_bytes(binary.table()) < 2 * REPEATED_NAMES);
}

#[test]
fn a_map_line_cut_into_many_pieces_does_not_multiply_its_name() {
    let inner: String = (1..4000)
        .map(|index| format!("{:x} 1 a\n", 2 * index))
        .collect();
    let map = format!("0 8000 {}\n{inner}", "x".repeat(NAME));
    let table = jit::table("merged.map", map.as_bytes());
    assert_eq!(table.entries().len(), 7999);
    assert!(name_bytes(&table) < 2 * REPEATED_NAMES);
}

#[test]
fn symbols_that_share_a_name_do_not_multiply_it() {
    let symbols: Vec<u8> = (0..4000).flat_map(|index| symbol(3, index, 1)).collect();
    let binary = binary(with_symbols(
        ElfBuilder::new(),
        elf::SHT_SYMTAB,
        &symbols,
        &long_name().repeat(16),
    ));
    assert!((1..REPEATED_NAMES).contains(&name_bytes(binary.table())));
}

/// A PLT stub of eight bytes: a jump through the word at the start of the PLT, and a no-op.
fn stub(index: i32) -> Vec<u8> {
    let displacement = -8 * index - 6;
    [
        &[0xff, 0x25][..],
        &displacement.to_le_bytes(),
        &[0x66, 0x90],
    ]
    .concat()
}

/// `count` stubs that all jump to the function with the name at `name`.
pub(super) fn stubs(count: i32, name: u32, names: &[u8]) -> ElfBuilder {
    let image = ElfBuilder::new().section(".plt", &(0..count).flat_map(stub).collect::<Vec<_>>());
    let image = image.typed(
        "",
        elf::SHT_RELA,
        elf::SHF_ALLOC.0,
        &words(&[FIRST, pair(7, 1), 0]),
    );
    with_symbols(image, elf::SHT_DYNSYM, &words(&[name.into(), 0, 0]), names)
}

#[test]
fn stubs_that_share_a_name_do_not_multiply_it() {
    assert!(
        (1..REPEATED_NAMES).contains(&name_bytes(binary(stubs(20_000, 3, &long_name())).table()))
    );
}

#[test]
fn only_dwarf_may_expand_greatly() {
    // An honest frame, and then padding that raises the limit.
    let packed = [
        zstd::bulk::compress(&vec![0; 24 << 20], 1).unwrap(),
        vec![0; 128 << 10],
    ]
    .concat();
    let stored = [
        words(&[elf::ELFCOMPRESS_ZSTD.0.into(), 24 << 20, 1]),
        packed,
    ]
    .concat();
    for (kind, allowed) in [(elf::SHT_PROGBITS, true), (elf::SHT_SYMTAB, false)] {
        let elf =
            parse(ElfBuilder::new().typed(".debug_str", kind, elf::SHF_COMPRESSED.0, &stored));
        assert_eq!(elf.data_of(".debug_str").is_some(), allowed);
    }
}
