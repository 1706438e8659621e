//! Writes the symbol file that stock perf reads in place of a binary's own symbols.
//!
//! perf needs a section named `.note.gnu.build-id`, the binary's PT_LOAD headers, and a `.symtab` whose functions point
//! at an allocated section. It takes source lines from the file that gave it the symbols, so the DWARF comes along.
//!
//! A [`FileShape`] is what the file has in common with the binary: its machine, its segments, and the sections that must
//! keep their place. A [`ExtraSection`] is any other section. [`FileShape::assemble`] lays both out as an ELF file, and a
//! [`SymbolFile`] is such a file with a list of functions and a build ID of its own.

mod assemble;
mod in_place;
mod part;
mod shape;
mod symbol_file;

pub(crate) use in_place::with_sections_in_place;
pub(crate) use part::{ExtraSection, SUPPLEMENT};
pub(crate) use shape::{FLAT_SIZE, FileShape};
pub(crate) use symbol_file::{SOURCES, SymbolFile, described, is_mangled_type};
