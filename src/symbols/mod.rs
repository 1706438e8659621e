//! Binaries, and the names and source lines of their functions.
//!
//! The main types, in the order in which a sample meets them:
//!
//! - A [`MappedBinary`](mapped_binary::MappedBinary) says which part of which binary a mapping holds, and how well
//!   that is proven. It turns a distance into the mapping into a name.
//! - A [`Binary`] is anything that names code: an ELF file with its [`DebugFiles`], or what a JIT has listed.
//! - A [`SymbolTable`] holds a binary's functions in address order. Each is an [`Entry`], which has a [`NameSource`].
//! - A [`Frame`] is a function with its source line, and may be an inlined call. It comes from [`dwarf`] or [`go`].
//!
//! [`merge`] builds the table of an ELF file. It starts from the symbol tables, and then lets [`go`], [`plt`],
//! [`dwarf`] and [`eh_frame`] fill the gaps. Names stay mangled until they are shown, which is the job of
//! [`demangle`]. [`kallsyms`] and [`map_file`] read the two text formats that list functions.
//!
//! Every file may be hostile, so each reader bounds its time and memory, and gives fewer names where a file is damaged.

mod binary;
mod debug_files;
pub(crate) mod demangle;
mod dwarf;
mod eh_frame;
pub(crate) mod elf;
mod frame;
mod go;
mod jit;
pub(crate) mod kallsyms;
pub(crate) mod map_file;
pub(crate) mod mapped_binary;
mod merge;
mod plt;
mod source;
mod table;

pub(crate) use binary::{Binary, LazyPackaging, names_at};
pub(crate) use debug_files::DebugFiles;
pub(crate) use demangle::demangled;
#[cfg(any(test, fuzzing))]
pub(crate) use demangle::write_shown;
#[cfg(test)]
pub(crate) use dwarf::lines::reads_left_after_lines;
pub(crate) use dwarf::split::{split_id, split_units};
pub use frame::Frame;
pub(crate) use go::dwarf::{go_dwarf, has_copied_dwarf};
pub(crate) use go::unwind::with_go_unwind_tables;
pub(crate) use jit::{JitFunction, SourceLine, Unwinding};
pub(crate) use plt::stubs_named_by_counting;
pub(crate) use source::NameSource;
pub(crate) use table::{Entry, SymbolTable};
