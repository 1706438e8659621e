//! ELF files, with every source of symbols.

use super::elf_builder::{ElfBuilder, TEXT};
use super::{check_names, check_table};
use crate::base::addr::{ElfAddr, FileOffset, Span};
use crate::base::proof::Proof;
use crate::symbols::elf::Elf;
use crate::symbols::elf::supplement;
use crate::symbols::elf::symtab::Symtab;
use crate::symbols::elf::write::{ExtraSection, FileShape, SymbolFile};
use crate::symbols::{self, Binary, DebugFiles, SymbolTable};
use crate::sys::blob::Blob;
use object::elf::{SHF_ALLOC, SHT_SYMTAB};
use std::sync::Arc;

/// What stands between the sections in an input of [`dwarf`].
pub(super) const SEPARATOR: &[u8] = b"<section>";

pub(super) fn elf(bytes: &[u8]) {
    let Ok(elf) = Elf::parse(Blob::from_bytes(bytes.to_vec())) else {
        return;
    };
    read_all_metadata(&elf);
    // It plays its own dwz and `.dwo` file, so that one input reaches the code for those.
    let debug = DebugFiles {
        supplement: elf.supplement_link().map(|_| elf.clone()),
        split: vec![elf.clone()],
        ..DebugFiles::default()
    };
    let binary = Binary::new(elf.clone(), debug, |known| known);
    let table = binary.table();
    check_table(table);
    check_names(table);

    for entry in table.entries().iter().take(16) {
        binary.source_frames(entry.span.start);
    }
    for code in elf.code().take(2) {
        binary.source_frames(code.addr);
    }
    binary.source_frames(ElfAddr(u64::MAX));

    let code = binary.code_in(Span::sized(FileOffset(0), u64::MAX));
    for pair in code.windows(2) {
        let (offset, span) = &pair[0];
        let (next_offset, _) = &pair[1];
        assert!(offset.0 + span.len() <= next_offset.0);
    }
    check_symbol_file(&elf, table);
}

/// The answers do not matter here, only that none of these panics or hangs.
fn read_all_metadata(elf: &Elf) {
    _ = elf.soname();
    _ = elf.debug_link();
    _ = elf.supplement_link();
    _ = elf.supplement_id();
    _ = elf.text_size();
    _ = elf.for_symbols();
    _ = symbols::split_units(elf);
    if let Some(section) = elf.section_of_kind(SHT_SYMTAB) {
        _ = Symtab::read(elf, section).map(|table| table.is_sound());
    }
    _ = elf.needed();
    _ = elf.is_program();
    _ = supplement::for_perf(elf);
}

/// What is written can be read again, keeps its ID, and has the same functions.
fn check_symbol_file(elf: &Elf, table: &SymbolTable) {
    let functions = table
        .entries()
        .iter()
        .map(|entry| (entry.span, "name".into(), 0));
    let file = SymbolFile::new(
        &FileShape::with_unwind_tables(elf),
        functions,
        None,
        ExtraSection::dwarf_of(elf),
    )
    .unwrap();
    let again = Elf::parse(Blob::from_bytes(
        file.bytes.read(0, file.bytes.len()).unwrap(),
    ))
    .unwrap();
    assert_eq!(again.build_id, Some(file.id));
    // perf 6.1 hangs if addr2line knows anything about address 0.
    for section in &again.sections {
        let is_loaded = section.flags & SHF_ALLOC.0 != 0;
        assert!(!is_loaded || !section.in_memory().contains(ElfAddr(0)));
    }
    assert_eq!(SymbolFile::sealed(&again).unwrap().id, file.id);
    // A damaged 32-bit file can describe addresses that its class cannot hold.
    let fits = elf.is_64_bit
        || table
            .entries()
            .last()
            .is_none_or(|last| last.span.end.0 <= u32::MAX.into());
    if fits && elf.machine != object::elf::EM_ARM {
        let symbols = Symtab::read(&again, again.section_of_kind(SHT_SYMTAB).unwrap()).unwrap();
        let in_code =
            |span: &Span<ElfAddr>| elf.code().any(|code| code.in_memory().contains(span.start));
        let expected = table
            .entries()
            .iter()
            .map(|entry| entry.span)
            .filter(in_code);
        let code = symbols.code();
        let spans = code
            .iter()
            .flatten()
            .map(|symbol| Span::sized(symbol.addr, symbol.size));
        assert!(spans.eq(expected));
    }
}

/// The input is the table alone, both in a section of its own and where it has to be searched for.
pub(super) fn pclntab(bytes: &[u8]) {
    for name in [".gopclntab", ".go.buildinfo"] {
        let elf = Elf::parse(Blob::from_bytes(
            ElfBuilder::new().section(name, bytes).finish(),
        ))
        .unwrap();
        let binary = Binary::alone(elf);
        check_table(binary.table());
        check_names(binary.table());
        for entry in binary.table().entries() {
            assert!(TEXT.covers(entry.span));
        }
        check_go_lines(&binary);
        if let Some(copy) = binary.elf().and_then(symbols::with_go_unwind_tables) {
            assert!(copy.section(".eh_frame").is_some());
            assert_eq!(copy.segments.len(), binary.elf().unwrap().segments.len());
        }
    }
}

/// A Go binary's symbol file alone, with the DWARF that is written for perf.
pub(super) fn with_go_dwarf(binary: &Binary) -> Arc<Binary> {
    let elf = binary.elf().unwrap();
    let dwarf = symbols::go_dwarf(elf, binary.table(), Proof::Handle);
    let file = SymbolFile::new(&FileShape::of(elf), std::iter::empty(), None, dwarf).unwrap();
    Binary::cached(Elf::parse(file.bytes).unwrap(), None, None)
}

/// The DWARF has the lines of the table, unless one of the two was too costly to read.
fn check_go_lines(binary: &Binary) {
    let written = with_go_dwarf(binary);
    let lines_at = |binary: &Binary, addr| -> Vec<_> {
        let frames = binary.source_frames(ElfAddr(addr));
        frames.iter().take(64).map(|frame| frame.line).collect()
    };
    for entry in binary.table().entries().iter().take(16) {
        for addr in (entry.span.start.0..entry.span.end.0).step_by(4).take(16) {
            let in_table = lines_at(binary, addr);
            let in_dwarf = lines_at(&written, addr);
            assert!(in_table == in_dwarf || in_table.is_empty() || in_dwarf.is_empty());
        }
    }
}

/// The input is sections with a separator, so that a mutation can change the size of one.
pub(super) fn dwarf(mut bytes: &[u8]) {
    let names = "abbrev info str line line_str ranges rnglists addr str_offsets aranges".split(' ');
    let mut image = ElfBuilder::new();
    for name in names {
        let end = memchr::memmem::find(bytes, SEPARATOR).unwrap_or(bytes.len());
        image = image.section(&format!(".debug_{name}"), &bytes[..end]);
        bytes = bytes.get(end + SEPARATOR.len()..).unwrap_or_default();
    }
    elf(&image.finish());
}
