//! Small DWARF that asks for hours, gigabytes or an endless stack.

use super::symbols::{symbol, with_symbols};
use super::{ElfBuilder, TEXT, binary, name_bytes, names, parse};
use crate::base::addr::ElfAddr;
use crate::base::limits::{NAME, REPEATED_NAMES};
use crate::perfdata::words;
use crate::symbols::{Binary, reads_left_after_lines};

/// The abbreviation of a unit with bounds.
pub(super) const UNIT: u8 = 1;
/// The abbreviation of a function with bounds and a name in `.debug_str`.
pub(super) const FUNCTION: u8 = 2;
/// The abbreviation of an inlined call with bounds and a name.
pub(super) const INLINED_CALL: u8 = 3;
/// A whole entry for a function whose name and list of ranges are at the start of their sections.
const FUNCTION_WITH_RANGES: [u8; 9] = [4, 0, 0, 0, 0, 0, 0, 0, 0];
/// A whole entry for a unit whose line program and directory are at the start of their sections.
const UNIT_WITH_LINES: [u8; 9] = [5, 0, 0, 0, 0, 0, 0, 0, 0];

/// The `.debug_abbrev` section that defines those five.
pub(super) const ABBREVIATIONS: &[u8] = b"\x01\x11\x01\x11\x01\x12\x07\0\0\
    \x02\x2e\x01\x11\x01\x12\x07\x03\x0e\0\0\x03\x1d\x01\x11\x01\x12\x07\x03\x0e\0\0\
    \x04\x2e\0\x03\x0e\x55\x17\0\0\x05\x11\0\x10\x17\x1b\x0e\0\0";

/// A unit, function or inlined call that covers the first 64 KiB of the text.
pub(super) fn entry(code: u8) -> Vec<u8> {
    [
        &[code][..],
        &words(&[TEXT.start.0, 1 << 16]),
        if code == UNIT { &[] } else { &[0; 4] },
    ]
    .concat()
}

fn sized(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_le_bytes(), bytes].concat()
}

pub(super) fn unit(entries: &[u8]) -> Vec<u8> {
    sized(&[&[4, 0, 0, 0, 0, 0, 8], entries].concat())
}

/// A line program's header with this many files, and its instructions.
fn line_program(files: usize, instructions: &[u8]) -> Vec<u8> {
    let header = [
        &[1, 1, 1, 0, 1, 2, 0, 0][..],
        &b"f\0\0\0\0".repeat(files),
        &[0],
    ]
    .concat();
    sized(&[&[4, 0][..], &sized(&header), instructions].concat())
}

fn image(more_abbreviations: &[u8], info: &[u8], strings: &[u8]) -> ElfBuilder {
    let image = ElfBuilder::new().section(
        ".debug_abbrev",
        &[ABBREVIATIONS, more_abbreviations, &[0]].concat(),
    );
    image
        .section(".debug_info", info)
        .section(".debug_str", strings)
}

/// How many functions there are, and how many frames at the start of the text.
fn read(image: ElfBuilder) -> (usize, usize) {
    let binary = binary(image);
    (
        binary.table().entries().len(),
        binary.source_frames(TEXT.start).len(),
    )
}

/// One function, with `depth` inlined calls inside one another.
fn nested_calls(depth: usize, strings: &[u8]) -> ElfBuilder {
    let entries = [
        entry(UNIT),
        entry(FUNCTION),
        entry(INLINED_CALL).repeat(depth),
        vec![0; depth + 2],
    ];
    image(&[], &unit(&entries.concat()), strings)
}

#[test]
fn deep_inlining_is_read_and_endless_inlining_is_not() {
    assert_eq!(read(nested_calls(200, b"f\0")), (1, 201));
    assert_eq!(read(nested_calls(50_000, b"f\0")), (1, 0));
}

#[test]
fn frames_do_not_multiply_a_long_name() {
    assert_eq!(
        read(nested_calls(200, &[vec![b'x'; NAME], vec![0]].concat())),
        (1, 0)
    );
}

#[test]
fn the_last_address_has_no_frames() {
    assert!(
        binary(nested_calls(1, b"f\0"))
            .source_frames(ElfAddr(u64::MAX))
            .is_empty()
    );
}

/// The abbreviation of a base type with no attributes. Its code takes three bytes of LEB128.
fn empty_abbreviation(code: u32) -> Vec<u8> {
    let code = [
        code as u8 | 0x80,
        (code >> 7) as u8 | 0x80,
        (code >> 14) as u8,
    ];
    [&code[..], &[0x24, 0, 0, 0]].concat()
}

#[test]
fn units_share_one_parse_of_their_abbreviations() {
    let many: Vec<u8> = (6..20_000).flat_map(empty_abbreviation).collect();
    let info = [
        unit(&entry(UNIT)).repeat(10_000),
        unit(&[entry(UNIT), entry(FUNCTION)].concat()),
    ]
    .concat();
    assert_eq!(
        names(binary(image(&many, &info, b"last\0")).table()),
        ["last"]
    );
}

#[test]
fn attributes_that_take_no_bytes_are_limited() {
    let flags = [&[6, 0x24, 0][..], &[0x3f, 0x19].repeat(200_000), &[0, 0]].concat();
    assert_eq!(
        read(image(
            &flags,
            &unit(&[entry(UNIT), vec![6; 200_000]].concat()),
            b""
        )),
        (0, 0)
    );
}

/// A unit with one function, named by the start of `.debug_str`.
fn sound_unit() -> Vec<u8> {
    unit(&[entry(UNIT), entry(FUNCTION)].concat())
}

/// The reads that the meter allows are used up, so the work has stopped at its bound.
fn assert_exhausted(image: ElfBuilder) {
    let elf = parse(image);
    assert_eq!(reads_left_after_lines(&elf, TEXT.start), 0);
    assert!(Binary::alone(elf).table().entries().len() <= 1);
}

#[test]
fn units_that_share_a_line_program_end() {
    let info = [sound_unit(), unit(&UNIT_WITH_LINES).repeat(10_000)].concat();
    assert_exhausted(image(&[], &info, b"/\0").section(".debug_line", &line_program(40_000, &[])));
    let rows = [&[3; 200_000][..], &[0, 1, 1]].concat();
    assert_exhausted(image(&[], &info, b"/\0").section(".debug_line", &line_program(1, &rows)));
}

#[test]
fn files_that_share_a_long_directory_end() {
    let info = unit(&UNIT_WITH_LINES);
    let directory = [vec![b'x'; 1 << 20], vec![0]].concat();
    assert_exhausted(
        image(&[], &info, &directory).section(".debug_line", &line_program(40_000, &[])),
    );
}

#[test]
fn functions_that_share_a_list_of_empty_ranges_end() {
    let info = unit(
        &[
            entry(UNIT),
            entry(FUNCTION),
            vec![0],
            FUNCTION_WITH_RANGES.repeat(50_000),
        ]
        .concat(),
    );
    let image =
        || image(&[], &info, b"f\0").section(".debug_ranges", &words(&[1, 1]).repeat(20_000));
    assert_eq!(names(binary(image()).table()), ["f"]);
    assert_exhausted(image());
}

#[test]
fn functions_that_share_an_endless_name_end() {
    let info = unit(&[entry(UNIT), entry(FUNCTION).repeat(40_000)].concat());
    assert_eq!(read(image(&[], &info, &vec![b'x'; 1 << 20])), (0, 0));
}

#[test]
fn a_function_around_many_symbols_does_not_multiply_its_name() {
    let image = nested_calls(0, &[vec![b'x'; NAME], vec![0]].concat());
    let symbols: Vec<u8> = (1..4000)
        .flat_map(|index| symbol(1, 2 * index, 1))
        .collect();
    let binary = binary(with_symbols(
        image,
        object::elf::SHT_SYMTAB,
        &symbols,
        b"\0a\0",
    ));
    assert_eq!(binary.table().entries().len(), 7999);
    assert!(name_bytes(binary.table()) < 2 * REPEATED_NAMES);
}
