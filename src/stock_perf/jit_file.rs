//! One symbol file for many JIT functions.
//!
//! Each name has one symbol, so that perf gives it one row. Its versions follow each other inside that.

use crate::addr::{ElfAddr, FileOffset, PAGE, Span};
use crate::blob::Blob;
use crate::elf::write::{Part, Shape, SymbolFile};
use crate::mapping::CONTESTED;
use crate::store::perf_cache::CacheEntry;
use crate::symbols::{JitFunction, Source};
use gimli::write::{Address, AttributeValue, DwarfUnit, EndianVec, LineProgram, LineString, Sections};
use std::io;

pub(crate) struct JitFile {
    pub entry: CacheEntry,
    /// Where each function is.
    pub offsets: Vec<FileOffset>,
    /// Where the label for contested code is. It is large enough for any range.
    pub label: FileOffset,
}

pub(crate) fn make(functions: &[&JitFunction]) -> io::Result<JitFile> {
    // Those with code come first, so that the bytes are in one piece.
    let key = |index: &usize| {
        let function = functions[*index];
        ((function.code.is_empty(), function.name()), &function.code, &function.lines)
    };
    let mut order: Vec<_> = (0..functions.len()).collect();
    order.sort_unstable_by_key(key);
    let (mut offsets, mut symbols, mut code, mut versions) =
        (vec![FileOffset(0); functions.len()], Vec::new(), Vec::new(), Vec::new());
    let mut at = PAGE;
    for namesakes in order.chunk_by(|a, b| key(a).0 == key(b).0) {
        let start = at;
        for same in namesakes.chunk_by(|a, b| key(a) == key(b)) {
            same.iter().for_each(|&index| offsets[index] = FileOffset(at));
            code.extend(&functions[same[0]].code);
            versions.push((at, functions[same[0]]));
            at += same.iter().map(|&index| functions[index].size).max().unwrap_or(0);
        }
        symbols.push((
            Span::sized(ElfAddr(start), at - start),
            functions[namesakes[0]].name().into(),
            Source::JitMap as u8,
        ));
    }
    symbols.push((Span::sized(ElfAddr(at), crate::limits::JIT_FUNCTION), CONTESTED.into(), Source::Contested as u8));
    let (mut dwarf, mut frames) = (line_table(&versions, at).map_err(io::Error::other)?, Vec::new());
    for (start, function) in &versions {
        frames.extend(
            function
                .unwinding
                .as_ref()
                .map(|own| own.debug_frame(*start, function.size, frames.len()))
                .unwrap_or_default(),
        );
    }
    dwarf.extend((!frames.is_empty()).then(|| Part::new(".debug_frame", frames)));
    let binary = (!code.is_empty()).then(|| Shape::of_code(Blob::from_bytes(code)).assemble(dwarf.clone()));
    let symbols =
        SymbolFile::new(&Shape::flat(), symbols.into_iter(), binary.as_ref().map(Blob::digest).transpose()?, dwarf)?;
    Ok(JitFile { entry: CacheEntry { symbols, binary, supplement: None }, offsets, label: FileOffset(at) })
}

fn line_table(functions: &[(u64, &JitFunction)], end: u64) -> gimli::write::Result<Vec<Part>> {
    let encoding = gimli::Encoding { format: gimli::Format::Dwarf32, version: 4, address_size: 8 };
    let text = |text: &str| LineString::String(text.into());
    let mut program = LineProgram::new(encoding, Default::default(), text("."), None, text("[JIT]"), None);
    for (start, function) in functions.iter().filter(|(_, function)| !function.lines.is_empty()) {
        program.begin_sequence(Some(Address::Constant(*start)));
        for line in &function.lines {
            let file = program.add_file(text(&line.file.to_string()), program.default_directory(), None);
            let row = program.row();
            (row.address_offset, row.file, row.line) = (line.offset, file, line.line.into());
            program.generate_row();
        }
        program.end_sequence(function.size);
    }
    if program.is_empty() {
        return Ok(Vec::new());
    }
    let (mut dwarf, mut sections, mut parts) =
        (DwarfUnit::new(encoding), Sections::new(EndianVec::new(gimli::LittleEndian)), Vec::new());
    dwarf.unit.line_program = program;
    let root = dwarf.unit.get_mut(dwarf.unit.root());
    root.set(gimli::DW_AT_name, AttributeValue::String(b"[JIT]".into()));
    root.set(gimli::DW_AT_low_pc, AttributeValue::Address(Address::Constant(PAGE)));
    root.set(gimli::DW_AT_high_pc, AttributeValue::Data8(end - PAGE));
    dwarf.write(&mut sections)?;
    sections.for_each_mut(|id, bytes| {
        parts.extend(Some(bytes.take()).filter(|bytes| !bytes.is_empty()).map(|bytes| Part::new(id.name(), bytes)));
        Ok::<_, gimli::write::Error>(())
    })?;
    Ok(parts)
}
