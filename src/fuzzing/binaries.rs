//! ELF files, with every source of symbols.

use super::image::Image;
use super::{check_names, check_table};
use crate::addr::{ElfAddr, FileOffset, Span};
use crate::blob::Blob;
use crate::elf::Elf;
use crate::elf::symtab::Symtab;
use crate::elf::write::{Part, Shape, SymbolFile};
use crate::symbols::{self, Binary, DebugFiles, SymbolTable};
use object::elf::SHT_SYMTAB;

/// What stands between the sections in an input of [`dwarf`].
pub(super) const SEPARATOR: &[u8] = b"<section>";

pub(super) fn elf(bytes: &[u8]) {
    let Ok(elf) = Elf::parse(Blob::from_bytes(bytes.to_vec())) else { return };
    _ = (elf.soname(), elf.debug_link(), elf.supplement_link(), elf.supplement_id(), elf.text_size());
    _ = (elf.for_symbols(), symbols::split_units(&elf));
    _ = elf.section_of_kind(SHT_SYMTAB).map(|table| Symtab::read(&elf, table).map(|table| table.is_sound()));
    // It plays its own dwz and `.dwo` file, so that one input reaches the code for those.
    let supplement = elf.supplement_link().map(|_| elf.clone());
    let debug = DebugFiles { supplement, split: vec![elf.clone()], ..DebugFiles::default() };
    let binary = Binary::new(elf.clone(), debug, |known| known);
    _ = (elf.needed(), elf.is_program(), crate::elf::supplement::for_perf(&elf));
    let table = binary.table();
    check_table(table);
    check_names(table);
    let starts = table.entries().iter().take(16).map(|entry| entry.span.start);
    for addr in starts.chain(elf.code().take(2).map(|code| code.addr)).chain([ElfAddr(u64::MAX)]) {
        binary.source_frames(addr);
    }
    let code = binary.code_in(Span::sized(FileOffset(0), u64::MAX));
    assert!(code.windows(2).all(|pair| pair[0].0.0 + pair[0].1.len() <= pair[1].0.0));
    check_symbol_file(&elf, table);
}

/// What is written can be read again, keeps its ID, and has the same functions.
fn check_symbol_file(elf: &Elf, table: &SymbolTable) {
    let functions = table.entries().iter().map(|entry| (entry.span, "name".into(), 0));
    let file = SymbolFile::new(&Shape::with_unwind_tables(elf), functions, None, Part::dwarf_of(elf)).unwrap();
    let again = Elf::parse(Blob::from_bytes(file.bytes.read(0, file.bytes.len()).unwrap())).unwrap();
    assert_eq!(again.build_id, Some(file.id));
    assert_eq!(SymbolFile::sealed(&again).unwrap().id, file.id);
    // A damaged 32-bit file can describe addresses that its class cannot hold.
    let fits = elf.wide || table.entries().last().is_none_or(|last| last.span.end.0 <= u32::MAX.into());
    if fits && elf.machine != object::elf::EM_ARM {
        let symbols = Symtab::read(&again, again.section_of_kind(SHT_SYMTAB).unwrap()).unwrap();
        let in_code = |span: &Span<ElfAddr>| elf.code().any(|code| code.in_memory().contains(span.start));
        let expected = table.entries().iter().map(|entry| entry.span).filter(in_code);
        assert!(symbols.code().iter().flatten().map(|symbol| Span::sized(symbol.addr, symbol.size)).eq(expected));
    }
}

/// The input is the table alone, both in a section of its own and where it has to be searched for.
pub(super) fn pclntab(bytes: &[u8]) {
    for name in [".gopclntab", ".go.buildinfo"] {
        let elf = Elf::parse(Blob::from_bytes(Image::new().section(name, bytes).finish())).unwrap();
        let binary = Binary::alone(elf);
        check_table(binary.table());
        check_names(binary.table());
        assert!(binary.table().entries().iter().all(|entry| super::image::TEXT.covers(entry.span)));
    }
}

/// The input is sections with a separator, so that a mutation can change the size of one.
pub(super) fn dwarf(mut bytes: &[u8]) {
    let names = "abbrev info str line line_str ranges rnglists addr str_offsets aranges".split(' ');
    let mut image = Image::new();
    for name in names {
        let end = memchr::memmem::find(bytes, SEPARATOR).unwrap_or(bytes.len());
        image = image.section(&format!(".debug_{name}"), &bytes[..end]);
        bytes = bytes.get(end + SEPARATOR.len()..).unwrap_or_default();
    }
    elf(&image.finish());
}
