//! A function with its source line.

use crate::base::limits;
use serde::Serialize;

/// One function at an address: the one that holds it, or one inlined there.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
#[non_exhaustive]
pub struct Frame {
    /// The function's name.
    pub function: String,
    /// The source file, when lines were asked for and DWARF or Go's function table has them.
    pub file: Option<String>,
    /// The line in that file.
    pub line: Option<u32>,
    /// Whether the compiler inlined this call into the next frame.
    pub inlined: bool,
}

impl Frame {
    /// Bytes of function and file names at one address. Every frame there could bear the same long name.
    pub(super) const MAX_TEXT: usize = 16 * limits::NAME;

    pub(super) fn text_size(&self) -> usize {
        self.function.len() + self.file.as_ref().map_or(0, String::len)
    }

    pub(crate) fn named(function: String) -> Self {
        Self {
            function,
            file: None,
            line: None,
            inlined: false,
        }
    }
}
