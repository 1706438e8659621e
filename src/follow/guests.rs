//! Which of a sandbox's stubs a log belongs to. The pid in its name means nothing on the host.

use crate::addr::{Span, containing};
use crate::id::Pid;
use crate::jit::{Code, FunctionRef, Log, Scope};
use crate::mapping::Backing;
use crate::process::Process;
use crate::recording::timeline::LATEST;

const MOST_TRIED: usize = 64;
const MOST_COMPARED: u64 = 256;

/// The stubs that have the most of the log's functions in their memory.
pub(super) fn of(log: Log, stubs: &[Process]) -> Vec<Pid> {
    let functions: Vec<_> = Code::new(vec![log], &Scope::NOW, None)
        .iter()
        .flat_map(|code| code.all_at(LATEST))
        .map(|(_, function)| function)
        .collect();
    let score = |stub: &Process| {
        let mut mappings = stub.mappings().unwrap_or_default();
        mappings.retain(|mapping| mapping.executable && mapping.backing() == Backing::Pool);
        let is_mapped =
            |function: &&FunctionRef| containing(&mappings, function.span().start, |mapping| mapping.span).is_some();
        // A map has no code to compare, but some must be there.
        let is_there = |function: &&FunctionRef| {
            let bytes = stub
                .memory(Span::sized(function.span().start, function.span().len().min(MOST_COMPARED)))
                .unwrap_or_default();
            bytes.iter().any(|&byte| byte != 0) && (function.code().is_empty() || function.code().starts_with(&bytes))
        };
        functions.iter().rev().filter(is_mapped).take(MOST_TRIED).filter(is_there).count()
    };
    let scores: Vec<_> = stubs.iter().map(|stub| (score(stub), stub.id.pid)).collect();
    let most = scores.iter().map(|(score, _)| *score).max().filter(|&most| most > 0);
    scores.into_iter().filter(|(score, _)| Some(*score) == most).map(|(_, pid)| pid).collect()
}
