//! Perf maps. A line has no time but the one at which it was seen to arrive.

use super::code::Scope;
use super::layer::{Claim, Function};
use super::log::Text;
use crate::symbols::map_file::{self, Line};

/// `before` is the last time at which an earlier file of this name is known to have held, if there was one.
pub(super) fn claims(text: &Text, scope: &Scope<'_>, before: u64) -> Vec<Claim> {
    let claim = |Line { span, name, is_listing }: Line<'_>| {
        let start = name.as_ptr().addr() - text.bytes.as_ptr().addr();
        let end = start + name.len();
        let mut written =
            scope.written(text, end, |end| text.bytes.get(end.wrapping_sub(1)).is_none_or(|&last| last == b'\n'));
        written.start = if is_listing { before } else { written.start.max(before) };
        let function = Function { span, name: start as u32..end as u32, ..Function::default() };
        Claim { function, after: written.start, by: written.end, until: u64::MAX, is_doubtful: false }
    };
    // A runtime may be in the middle of its last line. A file from the user may just lack a newline.
    let whole = match text.name.starts_with("perf-") {
        true => &text.bytes[..memchr::memrchr(b'\n', &text.bytes).unwrap_or(0)],
        false => &text.bytes,
    };
    map_file::lines(whole.get(text.facts.stale as usize..).unwrap_or_default()).flatten().map(claim).collect()
}
