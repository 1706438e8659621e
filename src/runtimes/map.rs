//! Perf maps. A line has no time but the one at which it was seen to arrive.

use super::load::{CodeLoad, ListedFunction, NEVER, byte_range};
use super::log::Text;
use super::scope::LogScope;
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
    map_file::lines(lines)
        .flatten()
        .map(|line| load_of(line, text, scope, previous_held_at))
        .collect()
}

/// Where the last complete line ends.
pub(super) fn end_of_lines(text: &Text) -> usize {
    // A runtime may be in the middle of its last line. A file from the user may just lack a newline.
    if text.name.starts_with("perf-") {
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
