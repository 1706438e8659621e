//! Walks from the sampled registers to the outermost caller. It reads no file, and guesses nothing.

use super::arch::Arch;
use super::cut::Cut;
use super::frame::StackFrame;
use super::registers::Registers;
use super::rule::{Rule, SampledCode, within_call};
use crate::base::addr::ProcessAddr;
use crate::base::limits;

/// Calls `each` with an address in every frame, innermost first: where it was interrupted, or within its call.
/// `memory` is the copy of the stack, which starts at the stack pointer.
pub(super) fn walk(
    arch: Arch,
    registers: Registers,
    memory: &[u8],
    code: &mut impl SampledCode,
    mut each: impl FnMut(ProcessAddr),
) -> Result<(), Cut> {
    let mut pc = ProcessAddr(registers.get(arch.pc()).ok_or(Cut::Unsupported)?);
    let mut frame = StackFrame::sampled(arch, registers, memory).ok_or(Cut::Unsupported)?;
    for depth in 0..limits::FRAMES {
        let Some(rule) = code.rule(pc, frame.was_interrupted) else {
            // The sampled address is real even if we know of no code there. A return address of that kind is not.
            if depth > 0 {
                return Err(Cut::WrongTable);
            }
            each(pc);
            return Err(Cut::NoBinary);
        };
        // No call comes before the code that a signal handler returns to.
        let is_exact = frame.was_interrupted || matches!(rule, Rule::Row(row) if row.is_signal);
        let addr = if is_exact { pc } else { within_call(pc) };
        each(addr);
        let return_address = match *rule {
            Rule::Outermost => return Ok(()),
            Rule::Stop(cause) => return Err(cause),
            Rule::Row(ref row) => frame.follow_row(row)?,
            Rule::Frameless(cause) => {
                let return_address = frame.follow_row(&arch.frameless(0))?;
                code.caller_at(return_address).ok_or(cause)?;
                return_address
            }
            Rule::FramePointer(pointer_use, cause) => {
                frame.follow_pointer(code, addr, pointer_use, cause)?
            }
        };
        if return_address == 0 {
            return Ok(());
        }
        pc = ProcessAddr(return_address);
    }
    Err(Cut::TooDeep)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::perfdata::words;
    use crate::unwind::rule::{Caller, FramePointerUse, UnwindRow, ValueRule};

    const SP: u64 = 0x7000;

    /// Function N is at N * 0x100.
    struct Functions(Vec<Rule>);

    impl SampledCode for Functions {
        fn rule(&mut self, pc: ProcessAddr, _: bool) -> Option<&Rule> {
            self.0.get((pc.0 as usize / 0x100).checked_sub(1)?)
        }

        fn caller_at(&mut self, word: u64) -> Option<Caller> {
            self.rule(ProcessAddr(word), false).map(|_| {
                if word % 0x100 < 0x80 {
                    Caller::Runtime
                } else {
                    Caller::Native
                }
            })
        }

        fn is_one_function(&mut self, one: ProcessAddr, other: ProcessAddr) -> bool {
            one.0 / 0x100 == other.0 / 0x100
        }
    }

    /// The functions on a stack that was sampled in the first.
    fn unwound(
        arch: Arch,
        rules: Vec<Rule>,
        [fp, link]: [u64; 2],
        stack: &[u64],
    ) -> (Vec<u64>, Option<Cut>) {
        let mut registers = Registers::NONE;
        let mut found = Vec::new();
        for (register, value) in [
            (arch.link(), link),
            (arch.pc(), 0x110),
            (arch.sp(), SP),
            (arch.fp(), fp),
        ] {
            registers.set(register, Some(value));
        }
        let end = walk(
            arch,
            registers,
            &words(stack),
            &mut Functions(rules),
            |addr| found.push(addr.0 / 0x100),
        );
        (found, end.err())
    }

    #[test]
    fn a_frame_pointer_is_followed_only_if_it_is_the_function_s_own() {
        let x86 = |pointer_use, stack: &[u64]| {
            let rules = vec![
                Rule::FramePointer(pointer_use, Cut::NoTable),
                Rule::Outermost,
                Rule::Outermost,
            ];
            unwound(Arch::X86, rules, [SP + 24, 0], stack)
        };
        let whole = (vec![1, 3], None);
        let cut = (vec![1], Some(Cut::NoTable));
        // What its own calls left does not count.
        assert_eq!(
            x86(FramePointerUse::Unknown, &[7, 0x120, 7, 0, 0x310]),
            whole
        );
        assert_eq!(x86(FramePointerUse::Unknown, &[7, 7, 0x210, 0, 0x310]), cut);
        assert_eq!(x86(FramePointerUse::Usual, &[7, 7, 0x210, 0, 0x310]), whole);
        assert_eq!(x86(FramePointerUse::Usual, &[0x210, 7, 7, 0, 0x310]), cut);
        assert_eq!(x86(FramePointerUse::Usual, &[0x290, 7, 7, 0, 0x310]), whole);
        assert_eq!(
            x86(FramePointerUse::Usual, &[7, SP + 24, 0x210, 0, 0x310]),
            cut
        );
        assert_eq!(x86(FramePointerUse::Seen, &[7, 0x210, 7, 0, 0x310]), whole);
        // It has popped its frame pointer, and is about to return.
        assert_eq!(x86(FramePointerUse::Seen, &[0x210, 7, 7, 0, 0x310]), cut);
        assert_eq!(x86(FramePointerUse::Seen, &[7, 7, 7, 0, 0x9999]), cut);
        assert_eq!(
            x86(FramePointerUse::Seen, &[7, 7, 7, 0]),
            (vec![1], Some(Cut::ShortCopy))
        );
    }

    #[test]
    fn a_function_is_taken_to_have_no_frame_only_if_a_return_address_is_on_top() {
        let with = |top| {
            let rules = vec![Rule::Frameless(Cut::NoTable), Rule::Outermost];
            unwound(Arch::X86, rules, [0, 0], &[top])
        };
        assert_eq!(with(0x210), (vec![1, 2], None));
        assert_eq!(with(0), (vec![1], Some(Cut::NoTable)));
    }

    #[test]
    fn on_arm_a_table_goes_on_from_a_frame_pointer_and_a_leaf_does_not_skip_its_caller() {
        let arm = |link| {
            let middle = UnwindRow::new(
                ValueRule::Register(31, 32),
                [(29, ValueRule::Saved(-32)), (30, ValueRule::Saved(-24))],
                30,
            );
            let leaf = Rule::FramePointer(FramePointerUse::Unknown, Cut::NoTable);
            let rules = vec![leaf, Rule::Row(middle), Rule::Outermost, Rule::Outermost];
            unwound(
                Arch::Arm,
                rules,
                [SP, link],
                &[SP + 32, 0x210, 7, 7, 0, 0x5a << 48 | 0x310],
            )
        };
        assert_eq!(arm(0x210), (vec![1, 2, 3], None));
        assert_eq!(arm(0x410), (vec![1], Some(Cut::NoTable)));
    }

    #[test]
    fn on_arm_a_signal_frame_gives_the_interrupted_leaf_its_link_register() {
        let sigreturn = Arch::Arm
            .sigreturn(&[0xd280_1168u32, 0xd400_0001].map(u32::to_le_bytes).concat())
            .unwrap();
        let leaf = || Rule::Row(Arch::Arm.frameless(0));
        let stack = [&[0; 39 + 30][..], &[0x410, SP + 0x1000, 0x300]].concat();
        let rules = vec![leaf(), Rule::Row(sigreturn), leaf(), Rule::Outermost];
        assert_eq!(
            unwound(Arch::Arm, rules, [0, 0x200], &stack),
            (vec![1, 2, 3, 4], None)
        );
    }

    #[test]
    fn a_stack_pointer_from_a_signal_frame_is_not_searched_from() {
        let far = [(7, ValueRule::Saved(0)), (16, ValueRule::Saved(8))];
        let signal = UnwindRow {
            is_signal: true,
            ..UnwindRow::new(ValueRule::Register(7, 0), far, 16)
        };
        let rules = vec![
            Rule::Row(signal),
            Rule::FramePointer(FramePointerUse::Unknown, Cut::NoTable),
            Rule::Outermost,
        ];
        let found = unwound(Arch::X86, rules, [SP + 16, 0], &[8, 0x210, 0, 0x310]);
        assert_eq!(found, (vec![1, 2], Some(Cut::OtherStack)));
    }

    #[test]
    fn a_table_that_leads_nowhere_or_in_a_circle_cuts_the_stack() {
        let with =
            |arch, row, stack: &[u64]| unwound(arch, vec![Rule::Row(row)], [0, 0x120], stack);
        assert_eq!(
            with(Arch::X86, Arch::X86.frameless(0), &[0x9999]),
            (vec![1], Some(Cut::WrongTable))
        );
        assert_eq!(
            with(Arch::Arm, Arch::Arm.frameless(0), &[]),
            (vec![1, 1], Some(Cut::WrongTable))
        );
        assert_eq!(
            with(Arch::X86, Arch::X86.frameless(0), &[0x120; 2000]).1,
            Some(Cut::TooDeep)
        );
        let endless = UnwindRow::new(ValueRule::Computed([0x2f, 0xfd, 0xff].into()), [], 16);
        assert_eq!(
            with(Arch::X86, endless, &[]),
            (vec![1], Some(Cut::WrongTable))
        );
    }
}
