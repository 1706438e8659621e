//! perf's map files: one `START SIZE name` line for each function.

use super::{Source, SymbolTable};
use crate::addr::{ElfAddr, ProcessAddr, Span, SpanMap};
use crate::limits;
use crate::text::{hex, lines, word};

/// A map file's functions, at their addresses in the process, and how many lines were not one.
///
/// A JIT reuses memory and only ever appends, so a later line overrides an earlier one.
pub(crate) fn parse(text: &[u8]) -> (SymbolTable, usize) {
    let (mut functions, mut malformed) = (SpanMap::default(), 0);
    for line in lines(text).filter(|line| !line.starts_with(b"#")) {
        let (start, rest) = word(line);
        let (size, name) = word(rest);
        match hex(start).zip(hex(size)).filter(|_| !name.is_empty()) {
            Some((start, size)) => _ = functions.insert(Span::sized(ElfAddr(start), size), name),
            None => malformed += 1,
        }
    }
    // Later lines can cut a function into many pieces, each with a copy of its name.
    let mut budget = text.len() + limits::REPEATED_NAMES;
    let pieces = functions.iter().map(|(span, name)| {
        let name = budget.checked_sub(name.len()).map(|left| budget = left).map_or(&[][..], |()| name);
        (span, name, Source::JitMap)
    });
    (SymbolTable::new(pieces), malformed)
}

pub(crate) fn write_line(out: &mut Vec<u8>, span: Span<ProcessAddr>, name: &str) {
    for number in [span.start.0, span.len()] {
        let digits = (number.max(1).ilog2() / 4) as usize + 1;
        let mut text = [b' '; 17];
        for (place, digit) in text[..digits].iter_mut().rev().enumerate() {
            *digit = b"0123456789abcdef"[(number >> (4 * place)) as usize & 15];
        }
        out.extend_from_slice(&text[..=digits]);
    }
    out.extend_from_slice(name.as_bytes());
    // perf drops a name of one or two characters.
    out.extend_from_slice(&b"   \n"[name.len().min(3)..]);
}
