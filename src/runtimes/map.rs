//! Perf maps. A line has no time but the one at which it was seen to arrive.

use super::load::{CodeLoad, ListedFunction, NEVER, byte_range};
use super::log::Text;
use super::scope::{Delivery, LogScope};
use crate::symbols::map_file::{self, MapLine};

/// The lines from the offset `from` on. `previous_held_at` is the last time at which an earlier file of this name is
/// known to have held, or 0.
pub(super) fn loads(
    text: &Text,
    from: usize,
    scope: &LogScope<'_>,
    previous_held_at: u64,
) -> Vec<CodeLoad> {
    // An earlier owner of the pid may have left lines in the file.
    let start = from.max(text.facts.stale as usize);
    let lines = text
        .bytes
        .get(start..end_of_lines(text))
        .unwrap_or_default();
    let mut loads: Vec<CodeLoad> = map_file::lines(lines)
        .flatten()
        .map(|line| load_of(line, text, scope, previous_held_at))
        .collect();
    for together in loads.chunk_by_mut(|one, next| one.by == next.by) {
        let first = &together[0];
        if first.after <= previous_held_at {
            continue;
        }
        let has_rivals = has_rivals(together, text, scope);
        together[0].is_sign_of_holding_back = has_rivals && ends_a_pause(first, text, scope);
        // The first write replaces nothing, and its true time shows which samples came before it.
        let is_first_write =
            !text.bytes[..together[0].function.name.start as usize].contains(&b'\n');
        if (has_rivals && !is_first_write) || scope.delivery == Delivery::HeldBack {
            for load in together {
                allow_for_delay(load, text, scope, previous_held_at);
            }
        }
    }
    loads
}

/// Whether two of the lines that came together give other names to one piece of sampled code. Unless the log was
/// unread for long, the runtime had no reason to list the first just as it replaced it, and has kept both for a while.
fn has_rivals(together: &[CodeLoad], text: &Text, scope: &LogScope<'_>) -> bool {
    let mut functions: Vec<&ListedFunction> = together.iter().map(|load| &load.function).collect();
    functions.sort_unstable_by_key(|function| function.span.start);
    let name = |function: &ListedFunction| {
        &text.bytes[function.name.start as usize..function.name.end as usize]
    };
    functions.windows(2).any(|pair| {
        pair[0].span.intersect(pair[1].span).is_some()
            && name(pair[0]) != name(pair[1])
            && ((scope.is_sampled)(pair[0].span) || (scope.is_sampled)(pair[1].span))
    })
}

/// Whether a line came in less time than the log had been seen to rest before it, so that the watcher was not slow.
fn ends_a_pause(load: &CodeLoad, text: &Text, scope: &LogScope<'_>) -> bool {
    let before = &text.bytes[..load.function.name.start as usize];
    let previous_end = memchr::memrchr(b'\n', before).unwrap_or(0);
    let previous_write = scope.written(text, previous_end, |_| true);
    load.by.saturating_sub(load.after) < load.after.saturating_sub(previous_write.end)
}

/// A line that was held back may be as old as the write before it, or of any age if its runtime makes a habit of that.
/// Its name is proven only once it has come.
fn allow_for_delay(load: &mut CodeLoad, text: &Text, scope: &LogScope<'_>, previous_held_at: u64) {
    let line_end = load.function.name.end as usize;
    let held_since = match scope.delivery {
        Delivery::HeldBack => 0,
        Delivery::Prompt | Delivery::Unknown => scope.written(text, line_end, |_| false).start,
    };
    load.covered.start = load.after;
    load.after = held_since.max(previous_held_at).min(load.after);
}

/// Where the last complete line ends.
pub(super) fn end_of_lines(text: &Text) -> usize {
    // A runtime may be in the middle of its last line. A file from the user may just lack a newline.
    if text.is_runtime_s_map() {
        memchr::memrchr(b'\n', &text.bytes).unwrap_or(0)
    } else {
        text.bytes.len()
    }
}

fn load_of(
    line: MapLine<'_>,
    text: &Text,
    scope: &LogScope<'_>,
    previous_held_at: u64,
) -> CodeLoad {
    let name_start = line.name.as_ptr().addr() - text.bytes.as_ptr().addr();
    let line_end = name_start + line.name.len();
    let written = scope.written(text, line_end, |offset| starts_line(&text.bytes, offset));
    let function = ListedFunction {
        span: line.span,
        name: byte_range(name_start, line.name.len()),
        ..ListedFunction::default()
    };
    let mut load = CodeLoad::new(function, written);
    if line.is_listing {
        // A JVM's listing shows one moment. It does not say when the code came, or what was there before.
        load.after = previous_held_at;
        load.covered = NEVER;
    } else {
        load.after = load.after.max(previous_held_at);
    }
    load
}

fn starts_line(bytes: &[u8], offset: usize) -> bool {
    let previous = bytes.get(offset.wrapping_sub(1));
    previous.is_none_or(|&byte| byte == b'\n')
}
