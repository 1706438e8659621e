//! How to get from a frame to its caller's.

use crate::profile::Cut;

pub(super) enum Rule {
    /// It has no caller.
    Outermost,
    Row(Row),
    /// Only the frame pointer can help. The cause is for when that does not hold up.
    FramePointer(Habit, Cut),
    Stop(Cut),
}

/// Why the frame pointer may be a function's own. If it is still the caller's, following it skips the caller.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Habit {
    /// Its code has set it.
    Seen,
    /// Its runtime saves the caller's in each frame.
    Usual,
    Unknown,
}

/// One row of an unwind table. A register that it does not mention keeps its value.
pub(super) struct Row {
    /// The canonical frame address: the stack pointer before the call.
    pub cfa: Value,
    pub changed: Box<[(u16, Value)]>,
    /// The register that has the return address.
    pub link: u16,
    /// Whether the next frame was interrupted, and made no call.
    pub is_signal: bool,
}

impl Row {
    pub fn new(cfa: Value, changed: impl IntoIterator<Item = (u16, Value)>, link: u16) -> Self {
        Self { cfa, changed: changed.into_iter().collect(), link, is_signal: false }
    }
}

pub(super) enum Value {
    Lost,
    /// A register plus an offset.
    Register(u16, i64),
    /// The CFA plus an offset.
    Cfa(i64),
    /// The word at that address.
    Saved(i64),
    /// What a DWARF expression gives.
    Computed(Box<[u8]>),
    /// The word at that address.
    SavedAtComputed(Box<[u8]>),
}
