//! Functions from ELF symbol tables: which alias gives the name, and where a function ends.

use crate::base::addr::{Address, ElfAddr, Span, containing};
use crate::base::log;
use crate::symbols::debug_files::DebugFiles;
use crate::symbols::elf::Elf;
use crate::symbols::elf::symtab::{SymbolKind, Symtab, leading_underscores};
use crate::symbols::source::{ElfFunction, Inputs, NameSource, SourcedSymbol};
use object::elf::{SHT_DYNSYM, SHT_SYMTAB};
use rayon::prelude::*;

/// Every symbol table that describes `elf`. One that cannot be read is left out, with a warning.
pub(super) fn read_tables<'a>(
    elf: &'a Elf,
    debug: &'a DebugFiles,
    mini_debug_info: Option<&'a Elf>,
) -> Vec<(Symtab<'a>, NameSource)> {
    let mut places = vec![(elf, SHT_SYMTAB, NameSource::Symtab)];
    for file in &debug.files {
        places.push((file, SHT_SYMTAB, NameSource::DebugFile));
    }
    places.push((elf, SHT_DYNSYM, NameSource::Dynsym));
    if let Some(file) = mini_debug_info {
        places.push((file, SHT_SYMTAB, NameSource::MiniDebugInfo));
    }

    let mut tables = Vec::new();
    for (file, kind, source) in places {
        let Some(section) = file.section_of_kind(kind) else {
            continue;
        };
        match Symtab::read(file, section) {
            Ok(table) => tables.push((table, source)),
            Err(error) => log::warn(format!(
                "cannot read a symbol table ({}): {error}",
                elf.identity()
            )),
        }
    }
    tables
}

/// The symbols that name code, in address order and with the best alias first at each address.
pub(super) fn sorted<'a>(tables: &'a [(Symtab<'_>, NameSource)]) -> Vec<SourcedSymbol<'a>> {
    let mut lists = Vec::new();
    for (table, source) in tables {
        for list in table.code() {
            lists.push((list, *source));
        }
    }
    let mut symbols = Vec::with_capacity(lists.iter().map(|(list, _)| list.len()).sum());
    for (list, source) in lists {
        symbols.extend(list.into_iter().map(|symbol| (symbol, source)));
    }
    symbols.par_sort_unstable_by_key(|(symbol, _)| symbol.addr);
    symbols
        .par_chunk_by_mut(are_aliases)
        .for_each(|aliases| aliases.sort_unstable_by_key(alias_rank));
    symbols
}

fn are_aliases((one, _): &SourcedSymbol<'_>, (other, _): &SourcedSymbol<'_>) -> bool {
    one.addr == other.addr
}

/// Among aliases, the name that a programmer would call comes first. The order is total, so that every run picks the
/// same one.
fn alias_rank<'a>((symbol, source): &SourcedSymbol<'a>) -> impl Ord + use<'a> {
    (
        symbol.kind,
        symbol.is_old_version,
        // This counts for more than being public, since a static link hides `malloc` and leaves `__malloc` public.
        leading_underscores(symbol.name),
        !symbol.is_public,
        symbol.is_weak,
        symbol.name.len(),
        symbol.name,
        *source,
    )
}

/// The functions at the addresses where some symbol has a size.
pub(super) fn sized_functions<'a>(symbols: &[SourcedSymbol<'a>]) -> Vec<ElfFunction<'a>> {
    let mut functions = Vec::with_capacity(symbols.len());
    for aliases in symbols.chunk_by(are_aliases) {
        let preferred = &aliases[0];
        let longest = first_longest(aliases);
        let (symbol, _) = preferred;
        let size = longest.0.size;
        if size == 0 {
            continue;
        }
        let mut span = Span::sized(symbol.addr, size);
        if let Some(section_end) = symbol.section_end {
            span.end = span.end.min(section_end);
        }
        // A shorter symbol at the same address is a function nested in the longer one.
        if (1..size).contains(&symbol.size) {
            functions.push(function(preferred, Span::sized(symbol.addr, symbol.size)));
            functions.push(function(longest, span));
        } else {
            functions.push(function(preferred, span));
        }
    }
    functions
}

/// The first alias of the greatest size. There must be at least one.
fn first_longest<'s, 'a>(aliases: &'s [SourcedSymbol<'a>]) -> &'s SourcedSymbol<'a> {
    let mut longest = &aliases[0];
    for alias in aliases {
        if alias.0.size > longest.0.size {
            longest = alias;
        }
    }
    longest
}

fn function<'a>((symbol, source): &SourcedSymbol<'a>, span: Span<ElfAddr>) -> ElfFunction<'a> {
    ElfFunction {
        span,
        name: symbol.name.into(),
        source: *source,
    }
}

/// The functions of the symbols that have no size, as is common in assembly code.
pub(super) fn sizeless_functions(inputs: &Inputs<'_>) -> Vec<ElfFunction<'static>> {
    let is_stripped = inputs
        .symbols
        .iter()
        .all(|(_, source)| *source == NameSource::Dynsym);
    (0..inputs.symbols.len())
        .into_par_iter()
        .filter_map(|index| sizeless_function(inputs, index, is_stripped))
        .collect()
}

/// The function of the symbol at `index`. It ends with its unwind entry, or else where anything else starts.
fn sizeless_function(
    inputs: &Inputs<'_>,
    index: usize,
    is_stripped: bool,
) -> Option<ElfFunction<'static>> {
    let (symbol, source) = inputs.symbols[index];
    let start = symbol.addr;
    let is_preferred_alias = index == 0 || inputs.symbols[index - 1].0.addr != start;
    if !is_preferred_alias
        || symbol.size > 0
        || containing(inputs.named, start, |function| function.span).is_some()
    {
        return None;
    }

    let own_end = match containing(inputs.unwind_ranges, start, |range| *range) {
        Some(range) => Some(range.end),
        None if !is_stripped => None,
        // In a stripped file, nothing says that a label is a function, or that what follows is still this function.
        None if symbol.kind == SymbolKind::Label => return None,
        None => Some(start.plus(1)),
    };
    let ends = [own_end, next_start(inputs, index), symbol.section_end];
    let end = ends.into_iter().flatten().min()?;
    Some(ElfFunction {
        span: Span { start, end },
        name: symbol.name.to_vec().into(),
        source,
    })
}

/// Where the first symbol, named function or unwind entry starts after the symbol at `index`.
fn next_start(inputs: &Inputs<'_>, index: usize) -> Option<ElfAddr> {
    let start = inputs.symbols[index].0.addr;
    let next_named = inputs
        .named
        .partition_point(|next| next.span.start <= start);
    let next_range = inputs
        .unwind_ranges
        .partition_point(|next| next.start <= start);
    let mut symbol_starts = inputs.symbols[index..].iter().map(|(next, _)| next.addr);
    let starts = [
        symbol_starts.find(|&next| next > start),
        inputs.named.get(next_named).map(|next| next.span.start),
        inputs.unwind_ranges.get(next_range).map(|next| next.start),
    ];
    starts.into_iter().flatten().min()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::symbols::elf::symtab::Symbol;

    fn symbol(name: &'static str, size: u64) -> SourcedSymbol<'static> {
        let symbol = Symbol {
            name: name.as_bytes(),
            addr: ElfAddr(0x100),
            size,
            kind: SymbolKind::Function,
            is_public: true,
            is_old_version: false,
            is_weak: false,
            section_end: Some(ElfAddr(0x140)),
        };
        (symbol, NameSource::Symtab)
    }

    #[test]
    fn the_alias_that_a_programmer_would_call_comes_first() {
        let mut hidden = symbol("malloc", 8);
        hidden.0.is_public = false;
        let mut old = symbol("cfree", 8);
        old.0.is_old_version = true;
        for (better, worse) in [
            (hidden, symbol("__malloc", 8)),
            (symbol("__libc_free", 8), old),
            (symbol("open", 8), symbol("open64", 8)),
        ] {
            assert!(alias_rank(&better) < alias_rank(&worse));
        }
    }

    #[test]
    fn aliases_of_different_sizes() {
        for (sizes, expected) in [
            ([0, 0], &[][..]),
            ([8, 8], &[("a", 8)]),
            ([0, 8], &[("a", 8)]),
            ([8, 4], &[("a", 8)]),
            ([4, 8], &[("a", 4), ("b", 8)]),
            ([0x80, 0], &[("a", 0x40)]),
        ] {
            let functions = sized_functions(&[symbol("a", sizes[0]), symbol("b", sizes[1])]);
            let found: Vec<_> = functions
                .iter()
                .map(|function| (str::from_utf8(&function.name).unwrap(), function.span.len()))
                .collect();
            assert_eq!(found, expected, "{sizes:?}");
        }
    }
}
