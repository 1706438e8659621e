//! `.debug_info`, with an entry for each unit, function and unbroken range of an inlined call.

use super::{Bytes, OpenLength, VERSION};
use crate::base::addr::{Address, ElfAddr, Span};
use crate::symbols::go::lines::FunctionLines;
use gimli::write::{Result, Writer};
use gimli::{DwAt, DwForm, DwTag, RunTimeEndian};

/// The codes of the abbreviations.
const UNIT: u8 = 1;
const FUNCTION: u8 = 2;
const INLINED_CALL: u8 = 3;
/// What ends an entry's children.
const END: u8 = 0;

/// `.debug_abbrev`. Each kind of entry starts with its range, and has children.
pub(super) fn abbreviations(endian: RunTimeEndian) -> Result<Vec<u8>> {
    const NAME: (DwAt, DwForm) = (gimli::DW_AT_name, gimli::DW_FORM_strp);
    let mut out = Bytes::new(endian);
    let of_unit = [
        (gimli::DW_AT_name, gimli::DW_FORM_string),
        (gimli::DW_AT_language, gimli::DW_FORM_data2),
        (gimli::DW_AT_stmt_list, gimli::DW_FORM_sec_offset),
    ];
    let of_call = [
        NAME,
        // perf 7 looks at the call's file only if the entry has this one too.
        (gimli::DW_AT_decl_file, gimli::DW_FORM_udata),
        (gimli::DW_AT_call_file, gimli::DW_FORM_udata),
        (gimli::DW_AT_call_line, gimli::DW_FORM_udata),
    ];
    add_abbreviation(&mut out, UNIT, gimli::DW_TAG_compile_unit, &of_unit)?;
    add_abbreviation(&mut out, FUNCTION, gimli::DW_TAG_subprogram, &[NAME])?;
    add_abbreviation(
        &mut out,
        INLINED_CALL,
        gimli::DW_TAG_inlined_subroutine,
        &of_call,
    )?;
    out.write_u8(END)?;
    Ok(out.into_vec())
}

fn add_abbreviation(out: &mut Bytes, code: u8, tag: DwTag, more: &[(DwAt, DwForm)]) -> Result<()> {
    let range = [
        (gimli::DW_AT_low_pc, gimli::DW_FORM_addr),
        (gimli::DW_AT_high_pc, gimli::DW_FORM_data4),
    ];
    out.write_u8(code)?;
    out.write_uleb128(tag.0.into())?;
    out.write_u8(gimli::DW_CHILDREN_yes.0)?;
    for (attribute, form) in range.iter().chain(more) {
        out.write_uleb128(attribute.0.into())?;
        out.write_uleb128(form.0.into())?;
    }
    out.write(&[0, 0])
}

/// The most entries that a function can need, since each row may reopen all the calls around it.
pub(super) fn max_count(lines: &FunctionLines) -> usize {
    let calls = lines.rows.iter().filter_map(|row| row.position.call);
    calls.map(|call| lines.calls[call as usize].depth + 1).sum()
}

/// How the other sections refer to an inlined call's name and to its files.
pub(super) struct CallNumbers {
    pub name: usize,
    pub own_file: u64,
    pub site_file: u64,
}

/// An entry for an inlined call whose end has not been reached.
struct OpenCall {
    index: u32,
    start: u32,
    /// Where the entry has the size of its range.
    size_at: usize,
}

pub(super) struct Entries {
    out: Bytes,
    address_size: u8,
    /// The outermost comes first.
    open: Vec<OpenCall>,
}

impl Entries {
    pub fn new(endian: RunTimeEndian, address_size: u8) -> Self {
        Self {
            out: Bytes::new(endian),
            address_size,
            open: Vec::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.out.len()
    }

    pub fn finish(self) -> Vec<u8> {
        self.out.into_vec()
    }

    /// Returns where the entry has the size of its range.
    fn begin_entry(&mut self, code: u8, span: Span<ElfAddr>) -> Result<usize> {
        self.out.write_u8(code)?;
        self.out.write_udata(span.start.0, self.address_size)?;
        let size_at = self.out.len();
        self.out.write_udata(span.len(), 4)?;
        Ok(size_at)
    }

    /// `line_program` is the offset of the unit's part of `.debug_line`.
    pub fn begin_unit(&mut self, span: Span<ElfAddr>, line_program: usize) -> Result<OpenLength> {
        let length = OpenLength::begin(&mut self.out)?;
        self.out.write_u16(VERSION)?;
        // All units have the abbreviations at offset 0.
        self.out.write_u32(0)?;
        self.out.write_u8(self.address_size)?;
        self.begin_entry(UNIT, span)?;
        self.out.write(b"go\0")?;
        // binutils takes the names in a unit of Go for mangled ones, and would call an inlined function by its symbol.
        self.out.write_u16(gimli::DW_LANG_C.0)?;
        self.out.write_udata(line_program as u64, 4)?;
        Ok(length)
    }

    pub fn end_unit(&mut self, length: OpenLength) -> Result<()> {
        self.out.write_u8(END)?;
        length.end(&mut self.out)
    }

    /// Adds a function with its inlined calls. `name` is an offset in `.debug_str`, and `numbers` go with `lines.calls`.
    pub fn add_function(
        &mut self,
        span: Span<ElfAddr>,
        name: usize,
        lines: &FunctionLines,
        numbers: &[CallNumbers],
    ) -> Result<()> {
        self.begin_entry(FUNCTION, span)?;
        self.out.write_udata(name as u64, 4)?;
        let mut entered = Vec::new();
        let mut end = 0;
        for row in &lines.rows {
            if row.start != end {
                self.close_calls(0, end)?;
            }
            // The row's calls are followed outwards, until one is open already.
            let mut still_open = 0;
            let mut next = row.position.call;
            while let Some(index) = next {
                let call = &lines.calls[index as usize];
                if self
                    .open
                    .get(call.depth)
                    .is_some_and(|open| open.index == index)
                {
                    still_open = call.depth + 1;
                    break;
                }
                entered.push(index);
                next = call.site.call;
            }
            self.close_calls(still_open, end)?;

            while let Some(index) = entered.pop() {
                let start = span.start.plus(row.start.into());
                let size_at = self.begin_entry(INLINED_CALL, Span::sized(start, 0))?;
                let numbers = &numbers[index as usize];
                self.out.write_udata(numbers.name as u64, 4)?;
                self.out.write_uleb128(numbers.own_file)?;
                self.out.write_uleb128(numbers.site_file)?;
                self.out
                    .write_uleb128(lines.calls[index as usize].site.line.into())?;
                self.open.push(OpenCall {
                    index,
                    start: row.start,
                    size_at,
                });
            }
            end = row.end;
        }
        self.close_calls(0, end)?;
        self.out.write_u8(END)
    }

    /// Ends all but the `kept` outermost calls at the offset `end`.
    fn close_calls(&mut self, kept: usize, end: u32) -> Result<()> {
        for call in self.open.drain(kept..) {
            self.out.write_u32_at(call.size_at, end - call.start)?;
            self.out.write_u8(END)?;
        }
        Ok(())
    }
}
