//! The rules that lead from a frame to its caller's, and the questions that a walk asks about the code.

use super::cut::Cut;
use crate::base::addr::{Address, ProcessAddr};

/// The address of the last byte of the call that returns to `return_address`. The return address itself is in another
/// function if the call is its own function's last instruction.
#[inline]
pub(super) fn within_call(return_address: ProcessAddr) -> ProcessAddr {
    ProcessAddr(return_address.get().wrapping_sub(1))
}

/// The code of the sampled process.
pub(super) trait SampledCode {
    /// The rule for a frame that was interrupted at `pc`, or else returns to it. `None` if no code is there.
    fn rule(&mut self, pc: ProcessAddr, was_interrupted: bool) -> Option<&Rule>;
    /// The kind of code whose call may have left this word on the stack. `None` if it is no return address.
    fn caller_at(&mut self, word: u64) -> Option<Caller>;
    fn is_one_function(&mut self, one: ProcessAddr, other: ProcessAddr) -> bool;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Caller {
    /// Code that may call a JIT's functions.
    Runtime,
    Native,
}

/// How to get from a frame to its caller's.
pub(super) enum Rule {
    /// The frame has no caller.
    Outermost,
    Row(UnwindRow),
    /// Only the frame pointer can lead on. If it does not pass its checks, the stack is cut for the given cause.
    FramePointer(FramePointerUse, Cut),
    /// The function should have no frame, so that the return address is where the call has left it. If no call comes
    /// before that address, the stack is cut for the given cause.
    Frameless(Cut),
    Stop(Cut),
}

/// The evidence that the frame pointer is a function's own. If it is still the caller's, following it skips the caller.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FramePointerUse {
    /// The function's prologue sets it.
    Seen,
    /// The function's runtime saves the caller's frame pointer in each frame.
    Usual,
    Unknown,
}

/// One row of an unwind table, which says how to find the caller's registers.
pub(super) struct UnwindRow {
    /// The canonical frame address (CFA), which is the stack pointer before the call.
    pub cfa: ValueRule,
    /// The rules by register. A register that has none keeps its value.
    pub changed: Box<[(u16, ValueRule)]>,
    /// The register that has the return address.
    pub link: u16,
    /// Whether the next frame was interrupted by a signal, and so has made no call.
    pub is_signal: bool,
}

impl UnwindRow {
    pub fn new(
        cfa: ValueRule,
        changed: impl IntoIterator<Item = (u16, ValueRule)>,
        link: u16,
    ) -> Self {
        Self {
            cfa,
            changed: changed.into_iter().collect(),
            link,
            is_signal: false,
        }
    }

    pub fn rule_for(&self, register: u16) -> Option<&ValueRule> {
        let (_, rule) = self
            .changed
            .iter()
            .find(|(changed, _)| *changed == register)?;
        Some(rule)
    }
}

/// How to find one value of the caller's frame.
pub(super) enum ValueRule {
    /// It cannot be found.
    Lost,
    /// It is a register plus an offset.
    Register(u16, i64),
    /// It is the CFA plus an offset.
    Cfa(i64),
    /// It is saved in memory, at the CFA plus an offset.
    Saved(i64),
    /// It is the result of a DWARF expression.
    Computed(Box<[u8]>),
    /// It is saved in memory, at the result of a DWARF expression.
    SavedAtComputed(Box<[u8]>),
}
