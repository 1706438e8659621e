//! Go's function table.

use super::{ElfBuilder, TEXT, binary, names};
use crate::base::addr::Address;
use crate::perfdata::{pair, words};
use crate::symbols::Binary;
use crate::testing::fuzzing::binaries::with_go_dwarf;
use crate::testing::fuzzing::elf_builder::FIRST;

/// A table of one function, as Go 1.18 writes it.
pub(super) fn table(name: &[u8; 8]) -> Vec<u8> {
    let header = words(&[
        pair(0xffff_fff0, 0x0801_0000),
        1,
        0,
        TEXT.start.0,
        72,
        72,
        72,
        80,
        80,
    ]);
    [&header[..], name, &words(&[pair(0, 16), 32, 0, 0, 0])].concat()
}

/// The start of the module data for the table at `addr`.
pub(super) fn module(addr: u64) -> Vec<u8> {
    words(&[addr, addr + 72])
}

/// An entry of an inline tree: `main.inner`, called where the function's first instruction is.
pub(super) const INLINED_CALL: [u32; 4] = [0, 11, 0, 0];

/// A table as Go 1.20 writes it, with its inline tree and module data. Its functions share one record. Each has 32
/// bytes, of which 8 to 16 are `call`. The list of lines starts with `padding` pairs of empty runs.
pub(super) fn with_lines(count: u32, padding: usize, call: [u32; 4]) -> Vec<u8> {
    let names = b"main.outer\0main.inner\0\0\0";
    let units = words(&[pair(0, 5)]);
    let paths = b"a.go\0b.go\0\0\0\0\0\0\0";
    // The stack depths are at 1, the files at 4, the inlined calls at 11 and the lines at 18.
    let mut lists = vec![0, 2, 32, 0, 2, 8, 2, 8, 1, 16, 0, 0, 8, 2, 8, 1, 16, 0];
    lists.extend([2, 0, 1, 0].repeat(padding));
    lists.extend([22, 8, 20, 8, 17, 16, 0]);
    lists.resize(lists.len().next_multiple_of(8), 0);

    let mut fields = Vec::new();
    for index in 0..=count {
        fields.extend([32 * index, 8 * (count + 1)]);
    }
    fields.extend([0, 0, 0, 0, 1, 4, 18, 3, 0, 0, 4 << 24]);
    fields.extend([0, 0, 11, u32::MAX, u32::MAX, u32::MAX, 0]);
    fields.extend(call);
    let fields: Vec<u8> = fields.into_iter().flat_map(u32::to_le_bytes).collect();

    let magic = pair(0xffff_fff1, 0x0801_0000);
    let functions_at = 120 + lists.len() as u64;
    let header = words(&[
        magic,
        count.into(),
        2,
        TEXT.start.0,
        72,
        96,
        104,
        120,
        functions_at,
    ]);
    let tree = FIRST + functions_at + fields.len() as u64 - 16;
    let module = [module(FIRST), words(&[0; 38]), words(&[tree])].concat();
    [&header[..], names, &units, paths, &lists, &fields, &module].concat()
}

fn frames_at(binary: &Binary, offset: u64) -> Vec<String> {
    let mut frames = Vec::new();
    for frame in binary.source_frames(TEXT.start.plus(offset)) {
        if let (Some(file), Some(line)) = (frame.file, frame.line) {
            frames.push(format!("{} {file}:{line}", frame.function));
        }
    }
    frames
}

#[test]
fn lines_and_inlined_calls_are_the_same_in_the_table_and_in_its_dwarf() {
    let table = with_lines(2, 0, INLINED_CALL);
    let binary = binary(ElfBuilder::new().section(".gopclntab", &table));
    for source in [&binary, &with_go_dwarf(&binary)] {
        assert_eq!(frames_at(source, 7), ["main.outer a.go:10"]);
        for offset in [8, 47] {
            let expected = ["main.inner b.go:20", "main.outer a.go:10"];
            assert_eq!(frames_at(source, offset), expected);
        }
        assert_eq!(frames_at(source, 16), ["main.outer a.go:11"]);
        assert!(frames_at(source, 64).is_empty());
    }
}

#[test]
fn code_whose_inlined_call_is_not_sound_has_no_line() {
    let inside_a_name = [0, 12, 0, 0];
    let inside_itself = [0, 11, 8, 0];
    let outside_the_function = [0, 11, 32, 0];
    for call in [inside_a_name, inside_itself, outside_the_function] {
        let binary = binary(ElfBuilder::new().section(".gopclntab", &with_lines(1, 0, call)));
        for source in [&binary, &with_go_dwarf(&binary)] {
            assert!(frames_at(source, 8).is_empty(), "{call:?}");
            assert_eq!(frames_at(source, 16), ["main.outer a.go:11"]);
        }
    }
}

#[test]
fn functions_that_share_one_long_list_use_up_the_budget() {
    let table = with_lines(10_000, 5000, INLINED_CALL);
    let binary = binary(ElfBuilder::new().section(".gopclntab", &table));
    assert_eq!(binary.table().entries().len(), 10_000);
    for source in [&binary, &with_go_dwarf(&binary)] {
        let with_lines = (0..10_000).filter(|index| !frames_at(source, 32 * index).is_empty());
        assert!((1..100).contains(&with_lines.count()));
    }
}

#[test]
fn the_table_of_an_embedded_program_names_nothing() {
    let carried = table(b"carried\0");
    let own = table(b"own\0\0\0\0\0");
    let data = [&carried[..], &own, &module(FIRST + carried.len() as u64)].concat();
    assert_eq!(
        names(binary(ElfBuilder::new().section(".go.buildinfo", &data)).table()),
        ["own"]
    );
}
