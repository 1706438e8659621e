//! Builds the [`SymbolTable`] of an ELF file from all the sources of names.
//!
//! The ELF symbols that have a size come first ([`elf_symbols`]). Each further source names only the addresses that
//! those before it left unnamed ([`overlaps`]).

mod elf_symbols;
mod overlaps;

use super::debug_files::DebugFiles;
use super::elf::Elf;
use super::source::{ElfFunction, Inputs};
use super::table::SymbolTable;
use super::{dwarf, eh_frame, go, plt};
use crate::base::addr::ElfAddr;
use overlaps::{fill_gaps, flatten};

type FindFunctions = for<'a> fn(&Inputs<'a>) -> Vec<ElfFunction<'static>>;

/// The further sources, most trusted first.
const SOURCES: [FindFunctions; 5] = [
    go::functions,
    plt::functions,
    dwarf::functions::functions,
    elf_symbols::sizeless_functions,
    eh_frame::functions,
];

pub(super) fn build(elf: &Elf, debug: &DebugFiles) -> SymbolTable {
    let mini_debug_info = elf.mini_debug_info();
    let symtabs = elf_symbols::read_tables(elf, debug, mini_debug_info.as_ref());
    let (symbols, unwind_ranges) = rayon::join(
        || elf_symbols::sorted(&symtabs),
        || eh_frame::unwind_ranges(elf),
    );

    let mut named = flatten(elf_symbols::sized_functions(&symbols));
    for find_functions in SOURCES {
        let found = find_functions(&Inputs {
            elf,
            debug,
            symbols: &symbols,
            unwind_ranges: &unwind_ranges,
            named: &named,
        });
        fill_gaps(&mut named, flatten(found));
    }
    // Freeing the symbols before the table is made lowers the peak of memory.
    drop(symbols);

    let string_tables = symtabs.iter().map(|(symtab, _)| symtab.names());
    let mut table = SymbolTable::pointing_into(string_tables, named);
    table.adopt_string_tables(symtabs.into_iter().map(|(symtab, _)| symtab.into_names()));
    table
}

/// The address and name of every ELF symbol that names code, in address order and with the best alias first.
pub(super) fn all_symbols(elf: &Elf, debug: &DebugFiles) -> Vec<(ElfAddr, Vec<u8>)> {
    let mini_debug_info = elf.mini_debug_info();
    let symtabs = elf_symbols::read_tables(elf, debug, mini_debug_info.as_ref());
    elf_symbols::sorted(&symtabs)
        .iter()
        .map(|(symbol, _)| (symbol.addr, symbol.name.to_vec()))
        .collect()
}
