//! The sources of function names, and what each of them takes and gives.

use super::debug_files::DebugFiles;
use super::elf::Elf;
use super::elf::symtab::Symbol;
use crate::base::addr::{ElfAddr, Span};
use std::borrow::Cow;

/// Where a function's name and bounds came from. Stored tables hold the variants' numbers, so a new one goes last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum NameSource {
    Symtab,
    /// The `.symtab` of a separate debug file.
    DebugFile,
    Dynsym,
    MiniDebugInfo,
    /// Go's function table.
    Pclntab,
    Plt,
    Dwarf,
    /// An unwind table, which gives bounds but no name.
    EhFrame,
    JitMap,
    Kallsyms,
    /// A description of code that is no function.
    Label,
    /// One of our symbol files in perf's cache that does not state its sources.
    Cache,
    /// The label of JIT code whose owner is not known.
    Contested,
}

impl NameSource {
    const ALL: [Self; 13] = [
        Self::Symtab,
        Self::DebugFile,
        Self::Dynsym,
        Self::MiniDebugInfo,
        Self::Pclntab,
        Self::Plt,
        Self::Dwarf,
        Self::EhFrame,
        Self::JitMap,
        Self::Kallsyms,
        Self::Label,
        Self::Cache,
        Self::Contested,
    ];

    /// The source that a stored byte stands for, if there is one.
    pub(super) fn decode(byte: u8) -> Option<Self> {
        Self::ALL.get(usize::from(byte)).copied()
    }

    /// Like [`Self::decode`], but an unknown byte stands for [`Self::Cache`].
    pub fn of_byte(byte: u8) -> Self {
        Self::decode(byte).unwrap_or(Self::Cache)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Symtab => "symtab",
            Self::DebugFile => "debug-file",
            Self::Dynsym => "dynsym",
            Self::MiniDebugInfo => "minidebuginfo",
            Self::Pclntab => "pclntab",
            Self::Plt => "plt",
            Self::Dwarf => "dwarf",
            Self::EhFrame => "eh-frame",
            Self::JitMap => "jit-map",
            Self::Kallsyms => "kallsyms",
            Self::Label | Self::Contested => "label",
            Self::Cache => "perf-cache",
        }
    }
}

/// A function that a source has found in an ELF file.
#[derive(Clone)]
pub(super) struct ElfFunction<'a> {
    pub span: Span<ElfAddr>,
    /// The mangled name, or nothing if only the bounds are known.
    pub name: Cow<'a, [u8]>,
    pub source: NameSource,
}

/// An ELF symbol, and the table that it is from.
pub(super) type SourcedSymbol<'a> = (Symbol<'a>, NameSource);

/// What a source has to go on.
pub(super) struct Inputs<'a> {
    pub elf: &'a Elf,
    pub debug: &'a DebugFiles,
    /// Every ELF symbol, in address order.
    pub symbols: &'a [SourcedSymbol<'a>],
    /// The range of each entry in `.eh_frame`, in address order.
    pub unwind_ranges: &'a [Span<ElfAddr>],
    /// What the sources so far have named, in address order.
    pub named: &'a [ElfFunction<'a>],
}

impl<'a> Inputs<'a> {
    /// The ELF symbols at `addr` and after it.
    pub fn symbols_from(&self, addr: ElfAddr) -> &'a [SourcedSymbol<'a>] {
        let first = self
            .symbols
            .partition_point(|(symbol, _)| symbol.addr < addr);
        &self.symbols[first..]
    }

    /// The unwind ranges that no single named function covers.
    pub fn uncovered_unwind_ranges(&self) -> impl Iterator<Item = Span<ElfAddr>> {
        // Both lists are in address order, so one pass over each is enough.
        let mut named = self.named;
        self.unwind_ranges.iter().copied().filter(move |&range| {
            while let [first, rest @ ..] = named
                && first.span.end <= range.start
            {
                named = rest;
            }
            named
                .first()
                .is_none_or(|function| !function.span.covers(range))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_source_is_read_back_from_its_byte() {
        for source in NameSource::ALL {
            assert_eq!(NameSource::decode(source as u8), Some(source));
        }
        assert_eq!(NameSource::decode(u8::MAX), None);
        assert_eq!(NameSource::of_byte(u8::MAX), NameSource::Cache);
    }
}
