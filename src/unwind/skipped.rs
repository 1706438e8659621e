//! Finds the callers that a call chain skips, from a copy of the top of the stack.
//!
//! In a function that has no frame, the frame pointer is still that of an outer function. The chain goes on with that
//! one's return address, and so leaves it out. The copy has the return addresses in between:
//!
//! ```text
//! the stack    main ─► serve ─► parse ─► memmove      memmove has no frame
//! the chain    main ─► serve ──────────► memmove
//! the copy                      parse ─► memmove
//! ```
//!
//! A caller is added only once unwinding has reached the function whose frame pointer the kernel followed.

use super::frame::StackFrame;
use super::rule::{UnwindRow, within_call};
use crate::base::addr::ProcessAddr;
use crate::perfdata::chain_repair::{ChainRepair, SkippedCaller};
use crate::perfdata::recording::frame_layout::FrameState;

/// The code that a chain goes through.
pub(super) trait SkippingCode {
    /// `addr` is where a frame was interrupted, or within the call that it made.
    fn frame_state(&mut self, addr: ProcessAddr) -> FrameState;
    /// The unwind row for a frame that was interrupted at `pc`, or else returns to it.
    fn row(&mut self, pc: ProcessAddr, was_interrupted: bool) -> Option<&UnwindRow>;
    /// The return address of the code at `addr`, if that has switched stacks to call `callee` and the code shows it.
    fn caller_of_switch(&mut self, addr: ProcessAddr, callee: ProcessAddr) -> Option<ProcessAddr>;
}

/// `chain` is the user-space part of a call chain, and `sampled` its first frame. The search ends at the first gap that
/// cannot be filled.
pub(super) fn find(
    mut chain: impl Iterator<Item = ProcessAddr>,
    sampled: Option<StackFrame<'_>>,
    code: &mut impl SkippingCode,
) -> ChainRepair {
    let mut repair = ChainRepair::default();
    // This follows the chain for as long as that is within the copy.
    let mut in_copy = sampled;
    let mut callee = None;
    for (index, pc) in chain.by_ref().enumerate() {
        let addr = if index == 0 { pc } else { within_call(pc) };
        let return_addresses = match code.frame_state(addr) {
            FrameState::Made => Some(Vec::new()),
            FrameState::Missing => callers_in_gap(pc, callee, &mut in_copy, code),
            // A sample in the function itself may be from before it has left its caller's stack.
            FrameState::Outermost if index > 0 => {
                repair.invented = chain.count();
                break;
            }
            _ => None,
        };
        let Some(return_addresses) = return_addresses else {
            break;
        };
        callee = Some(addr);
        for return_address in return_addresses {
            callee = Some(within_call(return_address));
            repair.skipped.push(SkippedCaller {
                position: index + 1,
                return_address,
            });
        }
        in_copy.take_if(|frame| frame.follow_chain().is_err());
    }
    repair
}

/// The return addresses from the frameless function at `pc` up to one that has a frame.
fn callers_in_gap(
    pc: ProcessAddr,
    callee: Option<ProcessAddr>,
    in_copy: &mut Option<StackFrame<'_>>,
    code: &mut impl SkippingCode,
) -> Option<Vec<ProcessAddr>> {
    if let Some(callee) = callee
        && let Some(return_address) = code.caller_of_switch(within_call(pc), callee)
    {
        // The callers are on another stack than the one that was copied.
        *in_copy = None;
        return Some(vec![return_address]);
    }
    unwind_to_frame(pc, in_copy.as_mut()?, code)
}

/// Unwinds from `pc` to the function that has set the frame pointer. `None` if that is not shown to be the very one
/// that the kernel has followed.
fn unwind_to_frame(
    mut pc: ProcessAddr,
    frame: &mut StackFrame<'_>,
    code: &mut impl SkippingCode,
) -> Option<Vec<ProcessAddr>> {
    /// A table that is wrong may lead in a circle.
    const MOST_SKIPPED: usize = 16;
    let followed = frame.frame_pointer()?;
    let mut return_addresses = Vec::new();
    while return_addresses.len() < MOST_SKIPPED {
        let row = code.row(pc, frame.was_interrupted)?;
        pc = ProcessAddr(frame.follow_row(row).ok()?);
        return_addresses.push(pc);
        match code.frame_state(within_call(pc)) {
            FrameState::Missing => {}
            FrameState::Made
                if frame.frame_pointer() == Some(followed)
                    && frame.owns_frame_pointer(code.row(pc, false)?) =>
            {
                return Some(return_addresses);
            }
            _ => break,
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::perfdata::words;
    use crate::unwind::arch::Arch;
    use crate::unwind::registers::Registers;
    use crate::unwind::rule::ValueRule;

    const SP: u64 = 0x7000;

    // An address in each function. `FRAMED` has only its frame pointer below its return address.
    const FRAMELESS: u64 = 0x110;
    const FRAMED: u64 = 0x210;
    const REUSES_POINTER: u64 = 0x310;
    const SWITCH: u64 = 0x410;
    const START: u64 = 0x510;

    struct Code([UnwindRow; 3]);

    impl SkippingCode for Code {
        fn frame_state(&mut self, addr: ProcessAddr) -> FrameState {
            match addr.0 / 0x100 {
                2 => FrameState::Made,
                5 => FrameState::Outermost,
                _ => FrameState::Missing,
            }
        }

        fn row(&mut self, pc: ProcessAddr, _: bool) -> Option<&UnwindRow> {
            self.0.get((pc.0 as usize / 0x100).checked_sub(1)?)
        }

        fn caller_of_switch(&mut self, addr: ProcessAddr, _: ProcessAddr) -> Option<ProcessAddr> {
            (addr.0 == SWITCH - 1).then_some(ProcessAddr(FRAMED))
        }
    }

    fn skipped(chain: &[u64], fp: u64, stack: &[u64]) -> Vec<(usize, u64)> {
        let arch = Arch::X86;
        let saved = [
            (arch.fp(), ValueRule::Saved(-16)),
            (arch.link(), ValueRule::Saved(-8)),
        ];
        let reusing = UnwindRow::new(ValueRule::Register(arch.sp(), 16), saved, arch.link());
        let mut code = Code([arch.frameless(0), arch.frameless(8), reusing]);
        let mut registers = Registers::NONE;
        registers.set(arch.sp(), Some(SP));
        registers.set(arch.fp(), Some(fp));
        let memory = words(stack);
        let sampled = StackFrame::sampled(arch, registers, &memory);
        let found = find(chain.iter().copied().map(ProcessAddr), sampled, &mut code);
        found
            .skipped
            .iter()
            .map(|caller| (caller.position, caller.return_address.0))
            .collect()
    }

    #[test]
    fn the_callers_up_to_the_owner_of_the_frame_pointer_are_found() {
        let chain = [FRAMELESS, START];
        assert_eq!(skipped(&chain, SP + 8, &[FRAMED]), [(1, FRAMED)]);
        assert_eq!(
            skipped(&chain, SP + 16, &[FRAMELESS, FRAMED]),
            [(1, FRAMELESS), (1, FRAMED)]
        );
        assert_eq!(
            skipped(
                &[FRAMED, FRAMELESS, START],
                SP,
                &[SP + 24, FRAMELESS, FRAMED]
            ),
            [(2, FRAMED)]
        );
    }

    #[test]
    fn nothing_is_added_unless_the_chain_goes_on_from_there() {
        let chain = [FRAMELESS, START];
        // The copy ends too soon.
        assert_eq!(skipped(&chain, SP + 16, &[FRAMELESS]), []);
        // The frame pointer is not where that function keeps it, as in Go's `duffcopy`.
        assert_eq!(skipped(&chain, SP - 8, &[FRAMED]), []);
        // The kernel has followed some other value.
        assert_eq!(skipped(&[REUSES_POINTER, START], 7, &[SP + 16, FRAMED]), []);
    }

    #[test]
    fn nothing_comes_before_the_start_of_a_stack() {
        let mut code = Code([0, 0, 0].map(|bytes| Arch::X86.frameless(bytes)));
        for (chain, invented) in [
            ([FRAMED, START, FRAMED, 7], 2),
            ([FRAMELESS, START, FRAMED, 7], 0),
            ([START, FRAMED, FRAMED, START], 0),
        ] {
            let repair = find(chain.into_iter().map(ProcessAddr), None, &mut code);
            assert_eq!(repair.invented, invented, "{chain:x?}");
        }
    }

    #[test]
    fn a_switch_of_stacks_counts_only_if_the_chain_is_true_up_to_it() {
        assert_eq!(skipped(&[FRAMED, SWITCH, START], 7, &[]), [(2, FRAMED)]);
        assert_eq!(skipped(&[FRAMELESS, SWITCH, START], 7, &[]), []);
    }
}
