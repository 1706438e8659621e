//! One function that a JIT made, as a binary of its own that starts at address 0.

use super::{Frame, Source, SymbolTable};
use crate::addr::{ElfAddr, Span};
use crate::text::Name;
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
    /// Its entries for code at `start`, to go `offset` bytes into a `.debug_frame`.
    pub fn debug_frame(&self, start: u64, size: u64, offset: usize) -> Vec<u8> {
        let common = [&b"\xff\xff\xff\xff\x03\0"[..], &self.common].concat();
        let own = [&(offset as u32).to_le_bytes()[..], &start.to_le_bytes(), &size.to_le_bytes(), &self.own].concat();
        let sized = |mut entry: Vec<u8>| {
            entry.resize((entry.len() + 4).next_multiple_of(8) - 4, 0);
            (entry.len() as u32).to_le_bytes().into_iter().chain(entry)
        };
        sized(common).chain(sized(own)).collect()
    }
}

pub(crate) struct JitFunction {
    pub(super) table: Arc<SymbolTable>,
    pub size: u64,
    /// Empty unless it is from a jitdump.
    pub code: Vec<u8>,
    /// In order, and within the function.
    pub lines: Vec<SourceLine>,
    pub unwinding: Option<Unwinding>,
}

impl JitFunction {
    pub fn new(name: &[u8], size: u64, mut code: Vec<u8>, mut lines: Vec<SourceLine>) -> Self {
        // A move may give it another size.
        if code.len() as u64 != size {
            code.clear();
        }
        lines.retain(|line| line.offset < size && !line.file.is_empty());
        lines.sort_by_key(|line| line.offset);
        let table = SymbolTable::new([(Span::sized(ElfAddr(0), size), name, Source::JitMap)]);
        Self { table: Arc::new(table), size, code, lines, unwinding: None }
    }

    pub fn name(&self) -> &str {
        self.table.entries().first().map_or("", |entry| self.table.name(entry))
    }

    pub(super) fn frame(&self, addr: ElfAddr) -> Option<Frame> {
        let line = self.lines[..self.lines.partition_point(|line| line.offset <= addr.0)].last()?;
        Some(Frame { file: Some(line.file.to_string()), line: Some(line.line), ..Frame::named(String::new()) })
    }
}
