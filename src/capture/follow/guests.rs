//! Which of a sandbox's stubs a log belongs to. The pid in its name means nothing on the host.
//!
//! Each stub gets a score for how well the log fits it, and the log belongs to those with the best.

use crate::base::addr::{ElfAddr, Span, containing};
use crate::base::id::{Pid, ProcessId};
use crate::base::mapping::Backing;
use crate::capture::scan::ProcessScan;
use crate::perfdata::recording::timeline::LATEST;
use crate::proc::Process;
use crate::runtimes::{FunctionRef, JitCode, Log, LogScope};
use crate::symbols::SymbolTable;

/// How many of a log's functions are looked for in each stub.
const MOST_TRIED: usize = 64;
/// How many bytes of each are compared.
const MOST_COMPARED: u64 = 256;

/// The candidates that share the best score, unless that is zero.
fn best_scoring<T>(candidates: impl IntoIterator<Item = T>, score: impl Fn(&T) -> usize) -> Vec<T> {
    let mut best = Vec::new();
    let mut best_score = 1;
    for candidate in candidates {
        let score = score(&candidate);
        if score > best_score {
            best_score = score;
            best.clear();
        }
        if score == best_score {
            best.push(candidate);
        }
    }
    best
}

/// The stubs that have the most of the log's functions in their memory.
pub(super) fn owners_by_memory(log: Log, stubs: &[Process]) -> Vec<Pid> {
    let mut functions = Vec::new();
    if let Some(code) = JitCode::new(vec![log], &LogScope::NOW, None) {
        functions.extend(code.all_at(LATEST).map(|(_, function)| function));
    }
    let best = best_scoring(stubs, |stub| count_in_memory(&functions, stub));
    best.iter().map(|stub| stub.id.pid).collect()
}

fn count_in_memory(functions: &[FunctionRef], stub: &Process) -> usize {
    let mut code = stub.mappings().unwrap_or_default();
    code.retain(|mapping| mapping.executable && mapping.backing() == Backing::Pool);
    let mapped = functions.iter().rev().filter(|function| {
        containing(&code, function.span().start, |mapping| mapping.span).is_some()
    });
    mapped
        .take(MOST_TRIED)
        .filter(|function| is_in_memory(function, stub))
        .count()
}

fn is_in_memory(function: &FunctionRef, stub: &Process) -> bool {
    let span = function.span();
    let start = Span::sized(span.start, span.len().min(MOST_COMPARED));
    let bytes = stub.memory(start).unwrap_or_default();
    // A perf map has no code to compare, but some must be there.
    let has_code = bytes.iter().any(|&byte| byte != 0);
    has_code && (function.code().is_empty() || function.code().starts_with(&bytes))
}

/// The scanned address spaces that have code at the most of the log's addresses.
pub(crate) fn owners_by_address(log: Log, scans: &[ProcessScan]) -> Vec<ProcessId> {
    let table = match JitCode::new(vec![log], &LogScope::NOW, None) {
        Some(code) => code.table(LATEST),
        None => Default::default(),
    };
    // A sentry has its own program at the address of any static guest, so only stubs count if there are any.
    let is_stub = |scan: &ProcessScan| scan.identity.sentry.is_some();
    let has_stubs = scans.iter().any(is_stub);
    let eligible = scans
        .iter()
        .filter(|scan| scan.identity.leader.is_none() && is_stub(scan) == has_stubs);
    let best = best_scoring(eligible, |scan| count_in_regions(&table, scan));
    best.iter().map(|scan| scan.identity.id).collect()
}

fn count_in_regions(table: &SymbolTable, scan: &ProcessScan) -> usize {
    let mut count = 0;
    for region in &scan.regions {
        let span = region.mapping.span;
        count += table
            .within(Span::sized(ElfAddr(span.start.0), span.len()))
            .len();
    }
    count
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_with_the_best_score_are_chosen_unless_it_is_zero() {
        let cases: [(&[usize], &[usize]); 5] = [
            (&[], &[]),
            (&[0, 0], &[]),
            (&[0, 1], &[1]),
            (&[2, 5, 3], &[1]),
            (&[4, 1, 4, 0], &[0, 2]),
        ];
        for (scores, expected) in cases {
            assert_eq!(
                best_scoring(0..scores.len(), |&index| scores[index]),
                expected
            );
        }
    }
}
