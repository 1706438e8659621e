//! An output sink that stops a third-party demangler once it has written too much.

use std::fmt;

/// The longest name that is demangled, and the longest result, in bytes.
pub(super) const MAX_LEN: usize = 64 * 1024;

/// How many input bytes a demangler may read in all, on the pessimistic assumption that it reads
/// the whole name again between two writes, which back-references can force it to do.
const MAX_WORK: usize = 1 << 26;

pub(super) struct Bounded<'a> {
    out: &'a mut String,
    max_len: usize,
    writes_left: usize,
}

impl<'a> Bounded<'a> {
    /// A sink that appends the demangled form of `symbol` to `out`.
    pub(super) fn new(symbol: &str, out: &'a mut String) -> Self {
        Self {
            max_len: out.len() + MAX_LEN,
            writes_left: MAX_WORK / symbol.len().max(1),
            out,
        }
    }
}

impl fmt::Write for Bounded<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if self.writes_left == 0 || self.out.len() + text.len() > self.max_len {
            return Err(fmt::Error);
        }
        self.writes_left -= 1;
        self.out.push_str(text);
        Ok(())
    }
}
