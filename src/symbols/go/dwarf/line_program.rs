//! One unit's part of `.debug_line`.

use super::{Bytes, OpenLength, VERSION};
use crate::base::addr::{Address, ElfAddr};
use crate::symbols::go::lines::Row;
use gimli::RunTimeEndian;
use gimli::write::{Result, Writer};
use indexmap::IndexSet;
use std::borrow::Cow;

// One special opcode makes a row, if the line and the address have moved by no more than these bounds.
const LINE_BASE: i64 = -5;
const LINE_RANGE: i64 = 14;
const MAX_ADDRESS_STEP: u32 = 16;
/// How many operands each standard opcode has. The special opcodes follow those.
const OPERAND_COUNTS: [u8; 12] = [0, 1, 1, 1, 1, 0, 0, 0, 1, 0, 0, 1];
const OPCODE_BASE: u8 = OPERAND_COUNTS.len() as u8 + 1;

pub(super) struct LineProgram {
    address_size: u8,
    instructions: Bytes,
    /// The offsets of its files' paths in Go's table.
    files: IndexSet<u32>,
}

impl LineProgram {
    pub fn new(endian: RunTimeEndian, address_size: u8) -> Self {
        Self {
            address_size,
            instructions: Bytes::new(endian),
            files: IndexSet::new(),
        }
    }

    /// The number that the unit has for a file, which is added if it is new.
    pub fn file_number(&mut self, file: u32) -> u64 {
        self.files.insert_full(file).0 as u64 + 1
    }

    pub fn files(&self) -> impl Iterator<Item = u32> {
        self.files.iter().copied()
    }

    /// Adds the rows of the function at `function`.
    pub fn add_rows(&mut self, function: ElfAddr, rows: &[Row]) -> Result<()> {
        for sequence in rows.chunk_by(|row, next| row.end == next.start) {
            self.add_sequence(function, sequence)?;
        }
        Ok(())
    }

    /// There must be at least one row, and no gap between them.
    fn add_sequence(&mut self, function: ElfAddr, rows: &[Row]) -> Result<()> {
        let mut offset = rows[0].start;
        let mut file = None;
        let mut line = 1;
        let out = &mut self.instructions;
        out.write(&[0, 1 + self.address_size, gimli::DW_LNE_set_address.0])?;
        out.write_udata(function.plus(offset.into()).0, self.address_size)?;
        for row in rows {
            if file != Some(row.position.file) {
                file = Some(row.position.file);
                let number = self.file_number(row.position.file);
                self.instructions.write_u8(gimli::DW_LNS_set_file.0)?;
                self.instructions.write_uleb128(number)?;
            }
            let line_step = i64::from(row.position.line) - i64::from(line);
            self.add_row(row.start - offset, line_step)?;
            offset = row.start;
            line = row.position.line;
        }
        self.advance(rows[rows.len() - 1].end - offset)?;
        self.instructions
            .write(&[0, 1, gimli::DW_LNE_end_sequence.0])
    }

    fn add_row(&mut self, mut address_step: u32, mut line_step: i64) -> Result<()> {
        if !(LINE_BASE..LINE_BASE + LINE_RANGE).contains(&line_step) {
            self.instructions.write_u8(gimli::DW_LNS_advance_line.0)?;
            self.instructions.write_sleb128(line_step)?;
            line_step = 0;
        }
        if address_step > MAX_ADDRESS_STEP {
            self.advance(address_step)?;
            address_step = 0;
        }
        let special = line_step - LINE_BASE + LINE_RANGE * i64::from(address_step);
        self.instructions.write_u8(OPCODE_BASE + special as u8)
    }

    fn advance(&mut self, bytes: u32) -> Result<()> {
        self.instructions.write_u8(gimli::DW_LNS_advance_pc.0)?;
        self.instructions.write_uleb128(bytes.into())
    }

    /// Appends the program to `out`. `paths` are those of [`Self::files`].
    pub fn finish(&self, paths: &[Cow<'_, str>], out: &mut Bytes) -> Result<()> {
        let unit_length = OpenLength::begin(out)?;
        out.write_u16(VERSION)?;
        let header_length = OpenLength::begin(out)?;
        // Addresses count bytes, an instruction has one operation, and each row starts a statement.
        out.write(&[1, 1, 1])?;
        out.write(&[LINE_BASE as u8, LINE_RANGE as u8, OPCODE_BASE])?;
        out.write(&OPERAND_COUNTS)?;
        // The list of directories is empty.
        out.write_u8(0)?;
        for path in paths {
            out.write(path.as_bytes())?;
            // The path ends, and the file has no directory, time or size.
            out.write(&[0; 4])?;
        }
        out.write_u8(0)?;
        header_length.end(out)?;
        out.write(self.instructions.slice())?;
        unit_length.end(out)
    }
}
