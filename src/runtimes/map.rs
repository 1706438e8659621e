//! Perf maps. A line has no time but the one at which it was seen to arrive.

use super::load::{CodeLoad, ListedFunction, NEVER, byte_range};
use super::log::Text;
use super::scope::LogScope;
use crate::symbols::map_file::{self, MapLine};

/// `previous_held_at` is the last time at which an earlier file of this name is known to have held, or 0.
pub(super) fn loads(text: &Text, scope: &LogScope<'_>, previous_held_at: u64) -> Vec<CodeLoad> {
    map_file::lines(usable_part(text))
        .flatten()
        .map(|line| load_of(line, text, scope, previous_held_at))
        .collect()
}

/// The lines that are complete, without those that an earlier owner of the pid left in the file.
fn usable_part(text: &Text) -> &[u8] {
    let mut bytes = &text.bytes[..];
    // A runtime may be in the middle of its last line. A file from the user may just lack a newline.
    if text.name.starts_with("perf-") {
        bytes = &bytes[..memchr::memrchr(b'\n', bytes).unwrap_or(0)];
    }
    bytes.get(text.facts.stale as usize..).unwrap_or_default()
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
