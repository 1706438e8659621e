//! The options that decide how much work each sample takes.

use crate::base::reason::StepsTaken;
use crate::symbols::demangle::Demangle;

/// How much to work out for each sample.
#[derive(Clone, Copy)]
pub(crate) struct Depth {
    /// Whether stacks go beyond the function that was running.
    pub callers: bool,
    /// Whether inlined functions get frames of their own.
    pub inlined: bool,
    pub lines: SourceLines,
    /// Whether the threads of a process are told apart.
    pub threads: bool,
    pub demangle: Demangle,
    /// The steps that the user has taken already, and that the advice for an unknown function must not repeat.
    pub taken: StepsTaken,
}

impl Depth {
    /// Whether all the addresses in a function have the same location.
    pub(super) fn is_by_function(self) -> bool {
        !self.inlined && self.lines == SourceLines::None
    }
}

/// Whether frames have source lines, and which line a function gets for inlined code that has no frame of its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SourceLines {
    None,
    /// The line of the inlined code that was executing, as in perf.
    Innermost,
    /// The function's own line, which has the call.
    Own,
}
