//! Which addresses of a binary that it can see stock perf names rightly by itself.

use crate::base::addr::{Address, ElfAddr, Span, containing};
use crate::symbols::elf::Elf;
use crate::symbols::elf::symtab::Symtab;
use crate::symbols::elf::write::is_mangled_type;
use crate::symbols::{Binary, Entry, NameSource, SymbolTable, stubs_named_by_counting};
use object::elf::{SHT_DYNSYM, SHT_SYMTAB};

/// The symbols that start at one address. perf keeps one of them, and any is a right name.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Aliases {
    /// What the one that perf keeps covers at least.
    span: Span<ElfAddr>,
    /// The highest address that these or any earlier symbols may reach.
    reach: ElfAddr,
    /// Whether no other symbol overlaps them. perf's search can miss a symbol that has others inside it.
    is_alone: bool,
}

/// `symbols` are sorted. perf stretches one that has no size to the next.
fn group(symbols: &[Span<ElfAddr>]) -> Vec<Aliases> {
    let mut groups = symbols.chunk_by(|a, b| a.start == b.start).peekable();
    let mut all = Vec::new();
    let mut reach = ElfAddr(0);
    while let Some(aliases) = groups.next() {
        let start = aliases[0].start;
        let next = groups
            .peek()
            .map_or(ElfAddr(u64::MAX), |next| next[0].start);
        let ends = aliases
            .iter()
            .map(|symbol| if symbol.is_empty() { next } else { symbol.end });
        let shortest = ends.clone().min().unwrap_or(start);
        let longest = ends.max().unwrap_or(start);
        let is_alone = reach <= start && longest <= next;
        reach = reach.max(longest);
        all.push(Aliases {
            span: Span {
                start,
                end: shortest,
            },
            reach,
            is_alone,
        });
    }
    all
}

/// What perf makes of an address.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Lookup {
    /// It surely finds a symbol that starts here.
    Symbol(ElfAddr),
    Nothing,
    /// It may find any of several symbols, or none.
    Unsure,
}

fn look_up(symbols: &[Aliases], addr: ElfAddr) -> Lookup {
    let before = symbols.partition_point(|aliases| aliases.span.start <= addr);
    match symbols[..before].last() {
        Some(aliases) if aliases.is_alone && aliases.span.contains(addr) => {
            Lookup::Symbol(aliases.span.start)
        }
        Some(aliases) if addr < aliases.reach => Lookup::Unsure,
        _ => Lookup::Nothing,
    }
}

/// The file that perf takes a binary's symbols from: the first that has a `.symtab`, or else the binary's `.dynsym`.
pub(super) fn symbol_file(binary: &Binary) -> Option<&Elf> {
    let debug = binary.debug();
    match debug.files.first() {
        Some(separate) if debug.perf_finds && separate.has_symtab() => Some(separate),
        _ => binary.elf(),
    }
}

/// The symbols that perf reads from a file. It finds no table in one that has no section headers.
fn symbols_in(file: &Elf) -> Option<Vec<Aliases>> {
    if !file.has_section_headers {
        return None;
    }
    let section = file
        .section_of_kind(SHT_SYMTAB)
        .or(file.section_of_kind(SHT_DYNSYM))?;
    let mut symbols = Symtab::read(file, section).ok()?.defined();
    symbols.sort_unstable();
    Some(group(&symbols))
}

/// A debug file that perf cannot be relied on to find. It may still, as it does the host's once a container has gone.
fn doubtful_symbol_file(binary: &Binary) -> Option<&Elf> {
    let debug = binary.debug();
    let separate = debug.files.first()?;
    (!debug.perf_finds && separate.has_symtab()).then_some(separate)
}

/// The addresses around `addr` that are in no function of `table`.
fn gap_around(table: &SymbolTable, addr: ElfAddr) -> Span<ElfAddr> {
    let functions = table.entries();
    let next = functions.partition_point(|function| function.span.end <= addr);
    let (before, after) = functions.split_at(next);
    Span {
        start: before.last().map_or(addr, |last| last.span.end),
        end: after.first().map_or(addr.plus(1), |next| next.span.start),
    }
}

/// The names that perf has for a binary.
pub(super) struct OwnNames {
    symbols: Vec<Aliases>,
    /// The symbols that it has instead if it finds the [`doubtful_symbol_file`].
    other_symbols: Option<Vec<Aliases>>,
    /// The PLT stubs that perf names rightly, in order.
    stubs: Vec<Span<ElfAddr>>,
}

impl OwnNames {
    pub fn of(binary: &Binary) -> Self {
        let symbols = symbol_file(binary).and_then(symbols_in).unwrap_or_default();
        // perf adds the stubs only to a binary that has symbols.
        let stubs = match binary.elf() {
            Some(elf) if !symbols.is_empty() => stubs_named_by_counting(elf),
            _ => Vec::new(),
        };
        Self {
            symbols,
            other_symbols: doubtful_symbol_file(binary).and_then(symbols_in),
            stubs,
        }
    }

    fn look_up(&self, addr: ElfAddr) -> Lookup {
        let found = look_up(&self.symbols, addr);
        match &self.other_symbols {
            Some(others) if look_up(others, addr) != found => Lookup::Unsure,
            _ => found,
        }
    }

    /// Whether perf has no name at all for the binary's code.
    pub fn is_empty(&self, binary: &Binary) -> bool {
        if !self.stubs.is_empty() {
            return false;
        }
        let Some(elf) = binary.elf() else {
            return true;
        };
        for aliases in &self.symbols {
            let start = aliases.span.start;
            if elf.code().any(|code| code.in_memory().contains(start)) {
                return false;
            }
        }
        true
    }

    /// The addresses around `addr` for which perf needs our symbols, unless it shows there what we do.
    pub fn correction(&self, binary: &Binary, addr: ElfAddr) -> Option<Span<ElfAddr>> {
        let table = binary.table();
        let by_perf = self.look_up(addr);
        match table.find(addr) {
            Some(function) if self.names(binary, function, addr, by_perf) => None,
            Some(function) => Some(function.span),
            None if by_perf == Lookup::Nothing => None,
            // perf would stretch a name over code that is in no function.
            None => Some(gap_around(table, addr)),
        }
    }

    /// Whether perf shows `function` for `addr` by itself.
    fn names(&self, binary: &Binary, function: &Entry, addr: ElfAddr, by_perf: Lookup) -> bool {
        if function.source == NameSource::Plt {
            return by_perf == Lookup::Nothing
                && containing(&self.stubs, addr, |stub| *stub).is_some();
        }
        // perf's addr2line misnames inlined functions from a dwz file as it stands.
        let misnames_inlined =
            || binary.debug().supplement.is_some() && binary.source_frames(addr).len() > 1;
        by_perf == Lookup::Symbol(function.span.start)
            && function.is_named()
            && !is_mangled_type(binary.table().name(function))
            && !misnames_inlined()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(symbols: &[(u64, u64)], addr: u64) -> Lookup {
        let symbols: Vec<_> = symbols
            .iter()
            .map(|&(start, len)| Span::sized(ElfAddr(start), len))
            .collect();
        look_up(&group(&symbols), ElfAddr(addr))
    }

    #[test]
    fn aliases_are_one_symbol_and_overlaps_leave_perf_unsure() {
        assert_eq!(
            at(&[(16, 8), (16, 8), (32, 8)], 20),
            Lookup::Symbol(ElfAddr(16))
        );
        assert_eq!(at(&[(16, 8), (32, 8)], 28), Lookup::Nothing);
        assert_eq!(at(&[(16, 8)], 8), Lookup::Nothing);
        assert_eq!(at(&[(16, 0), (32, 8)], 28), Lookup::Symbol(ElfAddr(16)));
        assert_eq!(at(&[(16, 0), (16, 8), (32, 8)], 28), Lookup::Unsure);
        assert_eq!(at(&[(16, 4), (16, 8)], 22), Lookup::Unsure);
        for addr in [16, 22, 30] {
            assert_eq!(at(&[(16, 16), (20, 4)], addr), Lookup::Unsure);
        }
    }
}
