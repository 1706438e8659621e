//! Writes a Go program's source lines and inlined calls as DWARF 4, which is all that stock perf reads them from.
//!
//! The functions are cut into small units, since perf's helpers parse only the units that they need. Each unit has a
//! [`line_program`] and its [`entries`]. A large program has a million rows, so they are encoded as they are decoded,
//! and `gimli`'s model of a whole unit is not built.

mod entries;
mod line_program;

use super::lines::GoLines;
use crate::base::addr::{ElfAddr, Span};
use crate::base::proof::Proof;
use crate::base::text::printable;
use crate::symbols::elf::Elf;
use crate::symbols::elf::write::ExtraSection;
use crate::symbols::table::SymbolTable;
use entries::Entries;
use gimli::write::{EndianVec, InitialLengthOffset, Result, Writer};
use gimli::{Format, RunTimeEndian};
use line_program::LineProgram;
use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;

const VERSION: u16 = 4;
const FUNCTIONS_IN_UNIT: usize = 64;
/// An empty section that says that a symbol file's DWARF was made from Go's table.
const MADE_FROM_TABLE: &str = ".perfmap.pclntab";

type Bytes = EndianVec<RunTimeEndian>;

/// The DWARF sections for a symbol file that has the functions of `symbols`. There are none unless `elf` is Go.
pub(crate) fn go_dwarf(elf: &Elf, symbols: &SymbolTable, proof: Proof) -> Vec<ExtraSection> {
    let Some(lines) = GoLines::load(elf) else {
        return Vec::new();
    };
    let endian = elf.dwarf_endian();
    let address_size = elf.word_size() as u8;
    let writer = DwarfWriter {
        lines,
        symbols,
        proof,
        address_size,
        entries: Entries::new(endian, address_size),
        programs: Bytes::new(endian),
        ranges: Bytes::new(endian),
        strings: Vec::new(),
        inlined_names: HashMap::new(),
    };
    // This fails only for a table whose numbers do not fit in the file's class.
    writer.write().unwrap_or_default()
}

/// Whether a symbol file has DWARF that came from a binary or a debug file, and so cannot be made again.
pub(crate) fn has_copied_dwarf(symbol_file: &Elf) -> bool {
    symbol_file.has_dwarf() && symbol_file.section(MADE_FROM_TABLE).is_none()
}

struct DwarfWriter<'a> {
    lines: GoLines,
    symbols: &'a SymbolTable,
    proof: Proof,
    address_size: u8,
    entries: Entries,
    programs: Bytes,
    ranges: Bytes,
    strings: Vec<u8>,
    /// The offset in `strings` for each offset of a name in Go's table. The file chooses the keys, so the hash is keyed.
    inlined_names: HashMap<u32, usize>,
}

impl DwarfWriter<'_> {
    fn write(mut self) -> Result<Vec<ExtraSection>> {
        let count = self.lines.table.functions.len();
        for first in (0..count).step_by(FUNCTIONS_IN_UNIT) {
            if self.lines.is_exhausted() {
                break;
            }
            self.add_unit(first..count.min(first + FUNCTIONS_IN_UNIT))?;
        }
        self.lines.warn_if_exhausted();
        if self.strings.is_empty() {
            return Ok(Vec::new());
        }
        let abbreviations = entries::abbreviations(self.programs.endian())?;
        Ok(vec![
            ExtraSection::new(".debug_abbrev", abbreviations),
            ExtraSection::new(".debug_info", self.entries.finish()),
            ExtraSection::new(".debug_line", self.programs.into_vec()),
            ExtraSection::new(".debug_aranges", self.ranges.into_vec()),
            ExtraSection::new(".debug_str", self.strings),
            ExtraSection::new(MADE_FROM_TABLE, Vec::new()),
        ])
    }

    fn add_unit(&mut self, indexes: Range<usize>) -> Result<()> {
        let functions = &self.lines.table.functions;
        let span = Span {
            start: functions[indexes.start].span.start,
            end: functions[indexes.end - 1].span.end,
        };
        self.add_range(span)?;
        let length = self.entries.begin_unit(span, self.programs.len())?;
        let mut program = LineProgram::new(self.programs.endian(), self.address_size);
        for index in indexes {
            self.add_function(index, &mut program)?;
        }
        self.entries.end_unit(length)?;

        let table = &self.lines.table;
        let paths: Vec<_> = program
            .files()
            .map(|file| printable(table.path(file)))
            .collect();
        program.finish(&paths, &mut self.programs)?;
        let cost = paths.iter().map(|path| path.len()).sum();
        self.lines.charge(cost);
        Ok(())
    }

    /// Says that the next unit describes `span`. Older versions of libdw find a unit in no other way.
    fn add_range(&mut self, span: Span<ElfAddr>) -> Result<()> {
        const RANGES_VERSION: u16 = 2;
        let out = &mut self.ranges;
        let length = OpenLength::begin(out)?;
        out.write_u16(RANGES_VERSION)?;
        out.write_udata(self.entries.len() as u64, 4)?;
        out.write_u8(self.address_size)?;
        // There are no segment selectors, and the header is padded to 16 bytes.
        out.write(&[0; 5])?;
        for word in [span.start.0, span.len(), 0, 0] {
            out.write_udata(word, self.address_size)?;
        }
        length.end(out)
    }

    fn add_function(&mut self, index: usize, program: &mut LineProgram) -> Result<()> {
        let span = self.lines.table.functions[index].span;
        let lines = self.lines.of_function(index);
        // perf takes a function for an inlined one unless it has the very name of its symbol.
        let name = match self.symbols.find(span.start) {
            Some(symbol) if symbol.is_named() => self.symbols.name(symbol),
            _ => return Ok(()),
        };
        let cost = name.len() + entries::max_count(&lines);
        if lines.rows.is_empty() || self.lines.charge(cost).is_none() {
            return Ok(());
        }
        program.add_rows(span.start, &lines.rows)?;

        let mut calls = Vec::with_capacity(lines.calls.len());
        for (call, own_file) in lines.calls.iter().zip(lines.files_of_calls()) {
            calls.push(entries::CallNumbers {
                name: self.inlined_name(call.name),
                own_file: program.file_number(own_file),
                site_file: program.file_number(call.site.file),
            });
        }
        let name = add_name(&mut self.strings, self.proof, name.into());
        self.entries.add_function(span, name, &lines, &calls)
    }

    fn inlined_name(&mut self, offset: u32) -> usize {
        *self.inlined_names.entry(offset).or_insert_with(|| {
            let name = printable(self.lines.table.name(offset));
            add_name(&mut self.strings, self.proof, name)
        })
    }
}

/// Appends a function's name to `.debug_str`, and returns its offset.
fn add_name(strings: &mut Vec<u8>, proof: Proof, name: Cow<'_, str>) -> usize {
    let offset = strings.len();
    strings.extend(proof.qualify(name).as_bytes());
    strings.push(0);
    offset
}

/// A field that holds the length of what follows it, which is not written yet.
struct OpenLength {
    field: InitialLengthOffset,
    content_at: usize,
}

impl OpenLength {
    fn begin(out: &mut Bytes) -> Result<Self> {
        let field = out.write_initial_length(Format::Dwarf32)?;
        let content_at = out.len();
        Ok(Self { field, content_at })
    }

    fn end(self, out: &mut Bytes) -> Result<()> {
        let length = out.len() - self.content_at;
        out.write_initial_length_at(self.field, length as u64, Format::Dwarf32)
    }
}
