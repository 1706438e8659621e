//! One function that a JIT made, as a binary of its own that starts at address 0.

use super::frame::Frame;
use super::source::NameSource;
use super::table::SymbolTable;
use crate::base::addr::{ElfAddr, Span};
use crate::base::text::Name;
use std::sync::Arc;

/// The code from `offset` on came from this line.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct SourceLine {
    pub offset: u64,
    pub file: Name,
    pub line: u32,
}

/// A function's call frame information, without its addresses.
pub(crate) struct Unwinding {
    /// The CIE's factors, return register and instructions.
    pub common: Vec<u8>,
    /// The FDE's instructions.
    pub own: Vec<u8>,
}

impl Unwinding {
    /// A CIE and an FDE for the code at `start`, to go `offset` bytes into a `.debug_frame`.
    pub fn debug_frame(&self, start: u64, size: u64, offset: usize) -> Vec<u8> {
        /// The ID that marks a CIE, version 3, and an empty augmentation string.
        const CIE_HEADER: &[u8] = b"\xff\xff\xff\xff\x03\0";
        let cie = [CIE_HEADER, &self.common].concat();
        let cie_offset = (offset as u32).to_le_bytes();
        let fde = [
            &cie_offset[..],
            &start.to_le_bytes(),
            &size.to_le_bytes(),
            &self.own,
        ]
        .concat();

        let mut entries = Vec::new();
        push_frame_entry(&mut entries, cie);
        push_frame_entry(&mut entries, fde);
        entries
    }
}

/// Appends `entry` after its length, padded so that the two together take a multiple of 8 bytes.
fn push_frame_entry(out: &mut Vec<u8>, mut entry: Vec<u8>) {
    const LENGTH_SIZE: usize = 4;
    entry.resize(
        (LENGTH_SIZE + entry.len()).next_multiple_of(8) - LENGTH_SIZE,
        0,
    );
    out.extend((entry.len() as u32).to_le_bytes());
    out.extend(entry);
}

pub(crate) struct JitFunction {
    pub(super) table: Arc<SymbolTable>,
    pub size: u64,
    /// The machine code, which only a jitdump has.
    pub code: Vec<u8>,
    /// The lines within the function, in order of their offsets.
    pub lines: Vec<SourceLine>,
    pub unwinding: Option<Unwinding>,
}

impl JitFunction {
    pub fn new(name: &[u8], size: u64, mut code: Vec<u8>, mut lines: Vec<SourceLine>) -> Self {
        // A JIT that moves a function may give it another size, and the bytes from before then do not fit.
        if code.len() as u64 != size {
            code.clear();
        }
        lines.retain(|line| line.offset < size && !line.file.is_empty());
        lines.sort_by_key(|line| line.offset);
        let table = SymbolTable::new([(Span::sized(ElfAddr(0), size), name, NameSource::JitMap)]);
        Self {
            table: Arc::new(table),
            size,
            code,
            lines,
            unwinding: None,
        }
    }

    pub fn name(&self) -> &str {
        self.table
            .entries()
            .first()
            .map_or("", |entry| self.table.name(entry))
    }

    /// The source line at `addr`, in a frame with no name.
    pub(super) fn frame(&self, addr: ElfAddr) -> Option<Frame> {
        let after = self.lines.partition_point(|line| line.offset <= addr.0);
        let line = self.lines[..after].last()?;
        Some(Frame {
            file: Some(line.file.to_string()),
            line: Some(line.line),
            ..Frame::named(String::new())
        })
    }
}
