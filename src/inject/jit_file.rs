//! One symbol file for many JIT functions.
//!
//! Each name has one symbol, so that perf gives it one row. The versions of a function that was compiled several
//! times follow each other inside that symbol.

use crate::base::addr::{ElfAddr, FileOffset, PAGE, Span};
use crate::base::limits;
use crate::base::mapping::CONTESTED;
use crate::store::perf_cache::CacheEntry;
use crate::symbols::elf::write::{ExtraSection, FileShape, SymbolFile};
use crate::symbols::{JitFunction, NameSource};
use crate::sys::blob::Blob;
use gimli::write::{
    Address, AttributeValue, DwarfUnit, EndianVec, LineProgram, LineString, Sections,
};
use std::borrow::Cow;
use std::io;

const ENCODING: gimli::Encoding = gimli::Encoding {
    format: gimli::Format::Dwarf32,
    version: 4,
    address_size: 8,
};

pub(crate) struct JitFile {
    pub entry: CacheEntry,
    /// Where each function is.
    pub offsets: Vec<FileOffset>,
    /// Where the label for contested code is. It is large enough for any range.
    pub label: FileOffset,
}

/// One compilation of a function, and its address in the file.
struct Compilation<'a> {
    start: u64,
    function: &'a JitFunction,
}

/// Where the functions go in the file.
struct Arrangement<'a> {
    /// In the order in which the functions were given.
    offsets: Vec<FileOffset>,
    symbols: Vec<(Span<ElfAddr>, Cow<'a, str>, u8)>,
    versions: Vec<Compilation<'a>>,
    end: u64,
}

/// What the functions of one symbol have in common. Those with code sort first, so that the bytes are in one piece.
fn symbol_key(function: &JitFunction) -> (bool, &str) {
    (function.code.is_empty(), function.name())
}

fn version_key(function: &JitFunction) -> impl Ord {
    (symbol_key(function), &function.code, &function.lines)
}

fn arrange<'a>(functions: &[&'a JitFunction]) -> Arrangement<'a> {
    let mut sorted: Vec<(usize, &JitFunction)> = functions.iter().copied().enumerate().collect();
    sorted.sort_unstable_by_key(|&(_, function)| version_key(function));
    let mut file = Arrangement {
        offsets: vec![FileOffset(0); functions.len()],
        symbols: Vec::new(),
        versions: Vec::new(),
        end: PAGE,
    };
    for namesakes in sorted.chunk_by(|(_, a), (_, b)| symbol_key(a) == symbol_key(b)) {
        let symbol_start = file.end;
        for copies in namesakes.chunk_by(|(_, a), (_, b)| version_key(a) == version_key(b)) {
            let start = file.end;
            let (_, function) = copies[0];
            file.versions.push(Compilation { start, function });
            for &(index, copy) in copies {
                file.offsets[index] = FileOffset(start);
                file.end = file.end.max(start + copy.size);
            }
        }
        let span = Span::sized(ElfAddr(symbol_start), file.end - symbol_start);
        let (_, function) = namesakes[0];
        file.symbols
            .push((span, function.name().into(), NameSource::JitMap as u8));
    }
    file
}

pub(crate) fn make(functions: &[&JitFunction]) -> io::Result<JitFile> {
    let Arrangement {
        offsets,
        mut symbols,
        versions,
        end,
    } = arrange(functions);
    let label = Span::sized(ElfAddr(end), limits::JIT_FUNCTION);
    symbols.push((label, CONTESTED.into(), NameSource::Contested as u8));

    let mut dwarf = line_table(&versions, end).map_err(io::Error::other)?;
    dwarf.extend(unwind_table(&versions));
    let mut code = Vec::new();
    for version in &versions {
        code.extend(&version.function.code);
    }
    let mut binary = None;
    if !code.is_empty() {
        binary = Some(FileShape::of_code(Blob::from_bytes(code)).assemble(dwarf.clone()));
    }
    let digest = binary.as_ref().map(Blob::digest).transpose()?;
    let entry = CacheEntry {
        symbols: SymbolFile::new(&FileShape::flat(), symbols.into_iter(), digest, dwarf)?,
        binary,
        supplement: None,
    };
    Ok(JitFile {
        entry,
        offsets,
        label: FileOffset(end),
    })
}

fn unwind_table(versions: &[Compilation<'_>]) -> Option<ExtraSection> {
    let mut frames = Vec::new();
    for &Compilation { start, function } in versions {
        if let Some(unwinding) = &function.unwinding {
            frames.extend(unwinding.debug_frame(start, function.size, frames.len()));
        }
    }
    if frames.is_empty() {
        return None;
    }
    Some(ExtraSection::new(".debug_frame", frames))
}

fn line_string(text: &str) -> LineString {
    LineString::String(text.into())
}

fn line_program(versions: &[Compilation<'_>]) -> LineProgram {
    let mut program = LineProgram::new(
        ENCODING,
        gimli::LineEncoding::default(),
        line_string("."),
        None,
        line_string("[JIT]"),
        None,
    );
    for &Compilation { start, function } in versions {
        if function.lines.is_empty() {
            continue;
        }
        program.begin_sequence(Some(Address::Constant(start)));
        for line in &function.lines {
            let path = line_string(&line.file.to_string());
            let file = program.add_file(path, program.default_directory(), None);
            let row = program.row();
            row.address_offset = line.offset;
            row.file = file;
            row.line = line.line.into();
            program.generate_row();
        }
        program.end_sequence(function.size);
    }
    program
}

/// The DWARF sections with the functions' source lines, for a file whose code ends at `end`.
fn line_table(versions: &[Compilation<'_>], end: u64) -> gimli::write::Result<Vec<ExtraSection>> {
    let program = line_program(versions);
    if program.is_empty() {
        return Ok(Vec::new());
    }
    let mut dwarf = DwarfUnit::new(ENCODING);
    dwarf.unit.line_program = program;
    let root = dwarf.unit.get_mut(dwarf.unit.root());
    let start = AttributeValue::Address(Address::Constant(PAGE));
    root.set(gimli::DW_AT_name, AttributeValue::String(b"[JIT]".into()));
    root.set(gimli::DW_AT_low_pc, start);
    root.set(gimli::DW_AT_high_pc, AttributeValue::Data8(end - PAGE));

    let mut sections = Sections::new(EndianVec::new(gimli::LittleEndian));
    dwarf.write(&mut sections)?;
    let mut parts = Vec::new();
    sections.for_each_mut(|id, section| {
        let bytes = section.take();
        if !bytes.is_empty() {
            parts.push(ExtraSection::new(id.name(), bytes));
        }
        gimli::write::Result::Ok(())
    })?;
    Ok(parts)
}
