//! What every kind of log is parsed into: a function, and when it took its addresses.

use crate::base::addr::{ProcessAddr, Span};
use std::ops::Range;
use std::rc::Rc;

/// Where some bytes are in a log. Functions are numerous, so they point into their log and hold no copies.
pub(super) type ByteRange = Range<u32>;

/// Stretches of time, in order. Many functions share them.
pub(super) type Gaps = Rc<Vec<Range<u64>>>;

pub(super) const ALWAYS: Range<u64> = 0..u64::MAX;
pub(super) const NEVER: Range<u64> = 0..0;

pub(super) fn byte_range(start: usize, len: usize) -> ByteRange {
    start as u32..(start + len) as u32
}

#[derive(Clone, Default)]
pub(super) struct ListedFunction {
    pub span: Span<ProcessAddr>,
    /// The index of its log among those of its layer.
    pub text: u32,
    pub name: ByteRange,
    /// Its machine code. Only a jitdump has this and what follows.
    pub code: ByteRange,
    /// The body of the record that has its source lines.
    pub lines: ByteRange,
    /// What the writer has added to the addresses in that record.
    pub line_bias: u8,
    /// The body of the record that has its unwind table.
    pub unwinding: ByteRange,
}

/// A function took its addresses at some time between `after` and `by`, by the recording's clock.
pub(super) struct CodeLoad {
    pub function: ListedFunction,
    pub after: u64,
    pub by: u64,
    /// Until this time walks show it to have stayed, so what takes its place came later.
    pub held_until: u64,
    /// From this time on, anything may have taken its place.
    pub until: u64,
    /// Whether a function that was never seen may have been there after `after`.
    pub may_follow_unseen_code: bool,
    /// Whether a function of another name has been listed at its addresses at any earlier time.
    pub follows_another: bool,
    /// Whether it is a forked child's, which has gone on writing to its parent's jitdump under a pid of its own.
    pub is_by_child: bool,
    /// Whether its line is the first of a write that seems to have been held back.
    pub is_sign_of_holding_back: bool,
    /// The time in which the source would have shown other code there. Outside it, the name is not proven.
    pub covered: Range<u64>,
    /// The times at which it may have gone and come back, unseen. They are not covered.
    pub gaps: Option<Gaps>,
}

impl CodeLoad {
    /// A load from a source that lists every function, so that it holds until another is listed in its place.
    pub fn new(function: ListedFunction, loaded: Range<u64>) -> Self {
        Self {
            function,
            after: loaded.start,
            by: loaded.end,
            held_until: 0,
            until: u64::MAX,
            may_follow_unseen_code: false,
            follows_another: false,
            is_by_child: false,
            is_sign_of_holding_back: false,
            covered: ALWAYS,
            gaps: None,
        }
    }

    /// The earliest that its line was written. What was there when a log was first seen has only the file's own time.
    pub fn written(&self) -> u64 {
        if self.after == 0 { self.by } else { self.after }
    }

    /// The gaps on either side of `time`: the last that has ended by then, and the first that has not.
    pub fn gaps_around(&self, time: u64) -> &[Range<u64>] {
        let Some(gaps) = &self.gaps else { return &[] };
        let ended = gaps.partition_point(|gap| gap.end <= time);
        &gaps[ended.saturating_sub(1)..gaps.len().min(ended + 1)]
    }

    pub fn has_gap_at(&self, time: u64) -> bool {
        self.gaps_around(time).iter().any(|gap| gap.contains(&time))
    }
}
