//! Builds one table from all the sources. Each source names only what those before it left unnamed.

use super::source::{DebugFiles, Function, Inputs, Source};
use super::{SymbolTable, dwarf, eh_frame, go, plt};
use crate::addr::{Address, ElfAddr, Span, containing, overlapping};
use crate::elf::Elf;
use crate::elf::symtab::{Kind, Symbol, Symtab};
use object::elf::{SHT_DYNSYM, SHT_SYMTAB};
use rayon::prelude::*;
use std::cmp::Reverse;

/// The sources, most trusted first.
const SOURCES: [for<'a> fn(&Inputs<'a>) -> Vec<Function<'static>>; 5] =
    [go::functions, plt::functions, dwarf::functions, sizeless_symbols, eh_frame::functions];

/// Calls `then` with the symbols of all the ELF symbol tables, best alias first at each address.
pub(super) fn with_symbols<T>(elf: &Elf, debug: &DebugFiles, then: impl FnOnce(&[(Symbol<'_>, Source)]) -> T) -> T {
    then(&sorted(&symtabs(elf, debug, &elf.mini_debug_info())))
}

fn symtabs<'a>(elf: &'a Elf, debug: &'a DebugFiles, mini: &'a Option<Elf>) -> Vec<(Symtab<'a>, Source)> {
    let separate = debug.files.iter().map(|file| (file, SHT_SYMTAB, Source::DebugFile));
    let tables = [(elf, SHT_SYMTAB, Source::Symtab)].into_iter().chain(separate);
    let tables = tables.chain([(elf, SHT_DYNSYM, Source::Dynsym)]);
    let tables = tables.chain(mini.iter().map(|mini| (mini, SHT_SYMTAB, Source::MiniDebugInfo)));
    let read = |(file, kind, source)| {
        let table = Symtab::read(file, Elf::section_of_kind(file, kind)?);
        let table = table
            .inspect_err(|error| crate::log::warn(format!("cannot read a symbol table ({}): {error}", elf.identity())));
        Some((table.ok()?, source))
    };
    tables.filter_map(read).collect()
}

fn sorted<'a>(tables: &'a [(Symtab<'_>, Source)]) -> Vec<(Symbol<'a>, Source)> {
    let lists: Vec<_> =
        tables.iter().flat_map(|(table, source)| table.code().into_iter().map(|list| (list, *source))).collect();
    let mut symbols = Vec::with_capacity(lists.iter().map(|(list, _)| list.len()).sum());
    for (list, source) in lists {
        symbols.extend(list.into_iter().map(|symbol| (symbol, source)));
    }
    symbols.par_sort_unstable_by_key(|(symbol, _)| symbol.addr);
    symbols.par_chunk_by_mut(|a, b| a.0.addr == b.0.addr).for_each(|aliases| aliases.sort_unstable_by_key(preference));
    symbols
}

/// Among aliases, the name that a programmer would call comes first. The order is total, so that
/// every run picks the same one.
fn preference<'a>((symbol, source): &(Symbol<'a>, Source)) -> impl Ord + use<'a> {
    let underscores = symbol.name.iter().take_while(|&&byte| byte == b'_').count();
    // A static link hides `malloc`, and leaves `__malloc` public.
    (symbol.kind, symbol.retired, underscores, !symbol.public, symbol.weak, symbol.name.len(), symbol.name, *source)
}

pub(super) fn build(elf: &Elf, debug: &DebugFiles) -> SymbolTable {
    let mini = elf.mini_debug_info();
    let tables = symtabs(elf, debug, &mini);
    let (symbols, frames) = rayon::join(|| sorted(&tables), || eh_frame::bounds(elf));
    let mut named = flatten(sized_symbols(&symbols));
    for source in SOURCES {
        let found = source(&Inputs { elf, debug, symbols: &symbols, frames: &frames, named: &named });
        fill(&mut named, flatten(found));
    }
    drop(symbols);
    let table = SymbolTable::pointing_into(tables.iter().map(|(table, _)| table.names()), named);
    table.holding(tables.into_iter().map(|(table, _)| table.into_names()))
}

fn sized_symbols<'a>(symbols: &[(Symbol<'a>, Source)]) -> Vec<Function<'a>> {
    let mut functions = Vec::with_capacity(symbols.len());
    for aliases in symbols.chunk_by(|a, b| a.0.addr == b.0.addr) {
        let (best, source) = aliases[0];
        let Some(size @ 1..) = aliases.iter().map(|(symbol, _)| symbol.size).max() else { continue };
        let whole = Span::sized(best.addr, size);
        let span = Span { end: best.section_end.map_or(whole.end, |end| end.min(whole.end)), ..whole };
        // A shorter symbol at the same address is a function nested in the longer one.
        let outer = aliases.iter().find(|(symbol, _)| symbol.size == size).filter(|_| (1..size).contains(&best.size));
        let first = if outer.is_some() { Span::sized(best.addr, best.size) } else { span };
        functions.push(Function { span: first, name: best.name.into(), source });
        functions.extend(outer.map(|(symbol, source)| Function { span, name: symbol.name.into(), source: *source }));
    }
    functions
}

/// A symbol with no size ends with its unwind entry, or else where anything else starts.
fn sizeless_symbols(inputs: &Inputs<'_>) -> Vec<Function<'static>> {
    let Inputs { symbols, frames, named, .. } = *inputs;
    let complete = symbols.iter().any(|(_, source)| *source != Source::Dynsym);
    let functions = symbols.par_iter().enumerate().filter_map(|(index, &(symbol, source))| {
        let (start, first_alias) = (symbol.addr, index == 0 || symbols[index - 1].0.addr != symbol.addr);
        if !first_alias || symbol.size > 0 || containing(named, start, |function| function.span).is_some() {
            return None;
        }
        let frame = containing(frames, start, |frame| *frame);
        let next_symbol = symbols[index..].iter().map(|(next, _)| next.addr).find(|&next| next > start);
        let next_named = named.get(named.partition_point(|next| next.span.start <= start)).map(|next| next.span.start);
        let next_frame = frames.get(frames.partition_point(|next| next.start <= start)).map(|next| next.start);
        // In a stripped file, nothing says that what follows is still this function.
        let unknown = (!complete && frame.is_none()).then_some(start.plus(1));
        let ends = [frame.map(|frame| frame.end), next_symbol, next_named, next_frame, symbol.section_end, unknown];
        let end =
            ends.into_iter().flatten().min().filter(|_| symbol.kind != Kind::Label || complete || frame.is_some())?;
        Some(Function { span: Span { start, end }, name: symbol.name.to_vec().into(), source })
    });
    functions.collect()
}

/// A part of `function`. Once `spare` bytes of names have been repeated, later parts go by their address.
fn piece<'a>(function: &Function<'a>, span: Span<ElfAddr>, spare: &mut usize) -> Function<'a> {
    let cost = if span.start == function.span.start { 0 } else { function.name.len() };
    let name = spare.checked_sub(cost).map(|left| *spare = left).map(|()| function.name.clone());
    Function { span, name: name.unwrap_or_default(), source: function.source }
}

/// Sorts functions and removes their overlaps: an inner one cuts a hole in the outer one.
fn flatten(mut functions: Vec<Function<'_>>) -> Vec<Function<'_>> {
    functions.retain(|function| !function.span.is_empty());
    if functions.windows(2).all(|pair| pair[0].span.end <= pair[1].span.start) {
        return functions;
    }
    functions.sort_by_key(|function| (function.span.start, Reverse(function.span.end)));
    functions.dedup_by_key(|function| function.span);
    let (mut flat, mut open, mut at) = (Vec::with_capacity(functions.len()), Vec::<&Function>::new(), ElfAddr(0));
    let mut spare = crate::limits::REPEATED_NAMES;
    for next in functions.iter().map(Some).chain([None]) {
        let until = next.map_or(ElfAddr(u64::MAX), |next| next.span.start);
        while let Some(&inner) = open.last() {
            let span = Span { start: at, end: inner.span.end.min(until) };
            if !span.is_empty() {
                flat.push(piece(inner, span, &mut spare));
                at = span.end;
            }
            if inner.span.end > until {
                break;
            }
            open.pop();
        }
        at = until;
        open.extend(next);
    }
    flat
}

/// Adds the parts of `more` that `named` does not cover.
fn fill<'a>(named: &mut Vec<Function<'a>>, more: Vec<Function<'a>>) {
    let (mut added, mut spare) = (Vec::new(), crate::limits::REPEATED_NAMES);
    for function in more {
        let taken = overlapping(named, function.span, |other| other.span);
        let gaps = function.span.minus(taken.iter().map(|other| other.span));
        added.extend(gaps.into_iter().map(|span| piece(&function, span, &mut spare)));
    }
    if !added.is_empty() {
        named.append(&mut added);
        named.sort_by_key(|function| function.span.start);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn functions(spans: &[(u64, u64)], source: Source) -> Vec<Function<'static>> {
        let function = |&(start, len): &(u64, u64)| Function {
            span: Span::sized(ElfAddr(start), len),
            name: format!("{start} {len}").into_bytes().into(),
            source,
        };
        spans.iter().map(function).collect()
    }

    proptest! {
        #![proptest_config(crate::fuzzing::seeded())]
        #[test]
        fn merged_functions_never_overlap_and_the_innermost_of_the_best_source_wins(
            first in prop::collection::vec((0u64..60, 0u64..20), 0..10),
            second in prop::collection::vec((0u64..60, 0u64..20), 0..10),
        ) {
            let mut named = flatten(functions(&first, Source::Symtab));
            fill(&mut named, flatten(functions(&second, Source::Dwarf)));
            prop_assert!(named.windows(2).all(|pair| pair[0].span.end <= pair[1].span.start));
            for addr in 0..80 {
                let innermost = |spans: &[(u64, u64)]| {
                    let holding = spans.iter().filter(|(start, len)| (*start..start + len).contains(&addr));
                    holding.max_by_key(|(start, len)| (*start, Reverse(*len))).map(|(start, len)| format!("{start} {len}"))
                };
                let found = containing(&named, ElfAddr(addr), |function| function.span);
                let found = found.map(|function| String::from_utf8_lossy(&function.name).into_owned());
                prop_assert_eq!(found, innermost(&first).or(innermost(&second)));
            }
        }
    }
}
