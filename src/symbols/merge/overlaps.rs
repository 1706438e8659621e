//! Cuts functions into pieces that do not overlap.

use crate::base::addr::{ElfAddr, Span, overlapping};
use crate::base::limits;
use crate::symbols::source::ElfFunction;
use std::borrow::Cow;
use std::cmp::Reverse;

/// Makes pieces of functions. Each piece repeats the name, so a long name on a function with many holes could take
/// any amount of memory. Once the budget is spent, further pieces go by their address.
struct Cutter {
    name_budget: usize,
}

impl Cutter {
    fn new() -> Self {
        Self {
            name_budget: limits::REPEATED_NAMES,
        }
    }

    fn piece<'a>(&mut self, function: &ElfFunction<'a>, span: Span<ElfAddr>) -> ElfFunction<'a> {
        let is_first = span.start == function.span.start;
        let cost = if is_first { 0 } else { function.name.len() };
        let name = if cost <= self.name_budget {
            self.name_budget -= cost;
            function.name.clone()
        } else {
            Cow::default()
        };
        ElfFunction {
            span,
            name,
            source: function.source,
        }
    }
}

/// Sorts functions and removes their overlaps: an inner one cuts a hole in the outer one.
///
/// ```text
/// before   [outer...................]
///                 [inner...]
/// after    [outer][inner...][outer..]
/// ```
pub(super) fn flatten(mut functions: Vec<ElfFunction<'_>>) -> Vec<ElfFunction<'_>> {
    functions.retain(|function| !function.span.is_empty());
    if functions.is_sorted_by(|one, next| one.span.end <= next.span.start) {
        return functions;
    }
    functions.sort_by_key(|function| (function.span.start, Reverse(function.span.end)));
    functions.dedup_by_key(|function| function.span);

    let mut flat = Vec::with_capacity(functions.len());
    let mut cutter = Cutter::new();
    // The functions that have started, with the innermost last.
    let mut open: Vec<&ElfFunction> = Vec::new();
    for (index, function) in functions.iter().enumerate() {
        open.push(function);
        // Everything from here to the next start belongs to the innermost function that has not ended.
        let mut at = function.span.start;
        let next_start = match functions.get(index + 1) {
            Some(next) => next.span.start,
            None => ElfAddr(u64::MAX),
        };
        while let Some(&innermost) = open.last() {
            let span = Span {
                start: at,
                end: innermost.span.end.min(next_start),
            };
            if !span.is_empty() {
                flat.push(cutter.piece(innermost, span));
                at = span.end;
            }
            if innermost.span.end > next_start {
                break;
            }
            open.pop();
        }
    }
    flat
}

/// Adds the parts of `more` that `named` does not cover. Both must be flat.
pub(super) fn fill_gaps<'a>(named: &mut Vec<ElfFunction<'a>>, more: Vec<ElfFunction<'a>>) {
    let mut added = Vec::new();
    let mut cutter = Cutter::new();
    for function in more {
        let taken = overlapping(named, function.span, |other| other.span);
        for gap in function.span.minus(taken.iter().map(|other| other.span)) {
            added.push(cutter.piece(&function, gap));
        }
    }
    if !added.is_empty() {
        named.append(&mut added);
        named.sort_by_key(|function| function.span.start);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::addr::containing;
    use crate::symbols::source::NameSource;
    use proptest::prelude::*;

    fn functions(spans: &[(u64, u64)], source: NameSource) -> Vec<ElfFunction<'static>> {
        let function = |&(start, len): &(u64, u64)| ElfFunction {
            span: Span::sized(ElfAddr(start), len),
            name: format!("{start} {len}").into_bytes().into(),
            source,
        };
        spans.iter().map(function).collect()
    }

    /// The name of the function at `addr` that starts last, and of those the shortest.
    fn innermost(spans: &[(u64, u64)], addr: u64) -> Option<String> {
        let (start, len) = spans
            .iter()
            .filter(|(start, len)| (*start..start + len).contains(&addr))
            .max_by_key(|(start, len)| (*start, Reverse(*len)))?;
        Some(format!("{start} {len}"))
    }

    proptest! {
        #![proptest_config(crate::base::seeded())]
        #[test]
        fn merged_functions_never_overlap_and_the_innermost_of_the_best_source_wins(
            first in prop::collection::vec((0u64..60, 0u64..20), 0..10),
            second in prop::collection::vec((0u64..60, 0u64..20), 0..10),
        ) {
            let mut named = flatten(functions(&first, NameSource::Symtab));
            fill_gaps(&mut named, flatten(functions(&second, NameSource::Dwarf)));
            prop_assert!(named.windows(2).all(|pair| pair[0].span.end <= pair[1].span.start));
            for addr in 0..80 {
                let found = containing(&named, ElfAddr(addr), |function| function.span);
                let found = found.map(|function| String::from_utf8_lossy(&function.name).into_owned());
                prop_assert_eq!(found, innermost(&first, addr).or(innermost(&second, addr)));
            }
        }
    }
}
