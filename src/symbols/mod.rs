//! Binaries and the names of their functions.

mod binary;
mod dwarf;
mod eh_frame;
mod go;
mod jit;
pub(crate) mod kallsyms;
mod lines;
pub(crate) mod map_file;
mod merge;
mod metered;
mod plt;
mod source;
mod table;

pub(crate) use binary::{Binary, names_at};
pub(crate) use dwarf::{split_id, split_units};
pub(crate) use jit::{JitFunction, SourceLine, Unwinding};
pub use lines::Frame;
#[cfg(test)]
pub(crate) use lines::reads_left_after_lines;
pub(crate) use source::{DebugFiles, Source};
#[cfg(any(test, fuzzing))]
pub(crate) use table::write_shown;
pub(crate) use table::{Entry, SymbolTable, demangled};
