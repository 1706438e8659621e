//! From registers and a copy of the stack to the callers. It reads no file, and guesses nothing.

use super::machine::{Machine, Registers};
use super::rule::{Habit, Row, Rule, Value};
use crate::addr::{Address, ProcessAddr};
use crate::limits;
use crate::perfdata::Fields;
use crate::profile::Cut;
use gimli::{EvaluationResult, Expression};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Caller {
    /// Code that calls a JIT's functions.
    Runtime,
    Native,
}

/// The code of the sampled process.
pub(super) trait Code {
    /// The rule where a frame was interrupted, or else at its return address. `None` if no code is there.
    fn rule(&mut self, pc: ProcessAddr, was_interrupted: bool) -> Option<&Rule>;
    /// Whose call may have left this word on the stack, if any.
    fn caller_at(&mut self, word: u64) -> Option<Caller>;
    fn is_one_function(&mut self, one: ProcessAddr, other: ProcessAddr) -> bool;
}

struct Frame<'a> {
    machine: Machine,
    registers: Registers,
    was_interrupted: bool,
    /// The stack pointer, or less where that is not known.
    floor: u64,
    /// The copy of the stack, and its address.
    memory: &'a [u8],
    base: u64,
}

impl Frame<'_> {
    #[inline]
    fn word(&self, addr: u64) -> Result<u64, Cut> {
        let at = usize::try_from(addr.wrapping_sub(self.base)).unwrap_or(usize::MAX);
        // No stack is this large, so what is further off is on another.
        Fields(self.memory).at(at).u64().ok_or(if at < 8 << 20 { Cut::ShortCopy } else { Cut::OtherStack })
    }

    #[inline]
    fn register(&self, register: u16) -> Result<u64, Cut> {
        self.registers.get(register).ok_or(Cut::WrongTable)
    }

    #[cold]
    fn compute(&self, expression: &[u8], cfa: Option<u64>) -> Result<u64, Cut> {
        let encoding = gimli::Encoding { format: gimli::Format::Dwarf32, version: 4, address_size: 8 };
        let mut evaluation = Expression(gimli::EndianSlice::new(expression, gimli::LittleEndian)).evaluation(encoding);
        evaluation.set_max_iterations(64);
        cfa.into_iter().for_each(|cfa| evaluation.set_initial_value(cfa));
        let mut state = evaluation.evaluate();
        loop {
            state = match state {
                Ok(EvaluationResult::RequiresMemory { address, size: 8, .. }) => {
                    evaluation.resume_with_memory(gimli::Value::Generic(self.word(address)?))
                }
                Ok(EvaluationResult::RequiresRegister { register, .. }) => {
                    evaluation.resume_with_register(gimli::Value::Generic(self.register(register.0)?))
                }
                Ok(EvaluationResult::Complete) => {
                    return evaluation
                        .value_result()
                        .and_then(|value| value.to_u64(u64::MAX).ok())
                        .ok_or(Cut::WrongTable);
                }
                _ => return Err(Cut::WrongTable),
            };
        }
    }

    fn cfa(&self, row: &Row) -> Result<u64, Cut> {
        let (sp, fp) = (self.machine.sp(), self.machine.fp());
        match row.cfa {
            // After a step by Arm's frame pointer. That points at the place where its old value is saved.
            Value::Register(base, _) if base == sp && self.registers.get(sp).is_none() => {
                match row.changed.iter().find(|(register, _)| *register == fp) {
                    Some((_, Value::Saved(offset))) => Ok(self.register(fp)?.wrapping_sub(*offset as u64)),
                    _ => Err(Cut::NoTable),
                }
            }
            Value::Register(base, offset) => Ok(self.register(base)?.wrapping_add_signed(offset)),
            Value::Computed(ref expression) => self.compute(expression, None),
            _ => Err(Cut::WrongTable),
        }
    }

    /// Becomes the caller's frame, and gives its address.
    fn follow_row(&mut self, row: &Row) -> Result<u64, Cut> {
        let (cfa, sp, mut caller) = (self.cfa(row)?, self.machine.sp(), self.registers);
        caller.set(sp, Some(cfa));
        for &(register, ref value) in &row.changed {
            let saved = |addr: u64| {
                // Tables do not mention that an epilogue has popped a register.
                let is_popped = register != row.link && (1..=512).contains(&self.floor.wrapping_sub(addr));
                if is_popped { self.register(register) } else { self.word(addr) }
            };
            let value = match value {
                Value::Lost => Err(Cut::WrongTable),
                Value::Register(other, offset) => self.register(*other).map(|base| base.wrapping_add_signed(*offset)),
                Value::Cfa(offset) => Ok(cfa.wrapping_add_signed(*offset)),
                Value::Saved(offset) => saved(cfa.wrapping_add_signed(*offset)),
                Value::Computed(expression) => self.compute(expression, Some(cfa)),
                Value::SavedAtComputed(expression) => self.compute(expression, Some(cfa)).and_then(saved),
            };
            caller.set(register, if register == row.link { Some(value?) } else { value.ok() });
        }
        let (pc, floor) = caller.get(row.link).zip(caller.get(sp)).ok_or(Cut::WrongTable)?;
        // Only a function that has made no call can be without a frame.
        if !row.is_signal && floor < self.floor.saturating_add((!self.was_interrupted).into()) {
            return Err(Cut::WrongTable);
        }
        caller.set(self.machine.pc(), Some(pc));
        (self.registers, self.floor, self.was_interrupted) = (caller, floor, row.is_signal);
        Ok(self.machine.plain(pc))
    }

    /// Whether the function at `pc` may return elsewhere than its frame pointer says.
    fn has_rival(&self, code: &mut impl Code, habit: Habit, (pc, fp, stated): (ProcessAddr, u64, u64)) -> bool {
        let mut rival = |word: u64| {
            let word = Some(self.machine.plain(word)).filter(|&word| word != stated)?;
            code.caller_at(word).filter(|_| !code.is_one_function(pc, ProcessAddr(word - 1)))
        };
        let link = self.registers.get(self.machine.link());
        if self.machine == Machine::Arm && self.was_interrupted && link.is_none_or(|link| rival(link).is_some()) {
            return true;
        }
        let mut rival_at = |addr| rival(self.word(addr).ok()?);
        let is_rival = |addr: u64| match habit {
            // A frame that is not made yet, or is gone already.
            Habit::Usual if self.was_interrupted && addr == self.floor => rival_at(addr) == Some(Caller::Runtime),
            // One that saves the frame pointer and sets none.
            Habit::Usual => self.word(addr.wrapping_sub(8)) == Ok(fp) && rival_at(addr).is_some(),
            _ => rival_at(addr).is_some(),
        };
        habit != Habit::Seen && (self.floor..=fp).step_by(8).any(is_rival)
    }

    fn follow_pointer(&mut self, code: &mut impl Code, pc: ProcessAddr, habit: Habit, cause: Cut) -> Result<u64, Cut> {
        let machine = self.machine;
        // After a signal frame, the stack pointer may be anywhere.
        self.word(self.floor)?;
        let fp =
            self.registers.get(machine.fp()).filter(|fp| fp.is_multiple_of(8) && *fp >= self.floor).ok_or(cause)?;
        let read = |addr| self.word(addr).map_err(|cut| if habit == Habit::Unknown { cause } else { cut });
        let (saved, stated) = (read(fp)?, machine.plain(read(fp.wrapping_add(8))?));
        if code.caller_at(stated).is_none() || self.has_rival(code, habit, (pc, fp, stated)) {
            return Err(cause);
        }
        // Nothing says where it has saved the others. On Arm the pair can be anywhere in the frame.
        (self.registers, self.floor, self.was_interrupted) = (Registers::NONE, fp.wrapping_add(16), false);
        self.registers.set(machine.fp(), Some(saved));
        self.registers.set(machine.sp(), (machine == Machine::X86).then_some(self.floor));
        Ok(stated)
    }
}

/// Gives `each` an address in every frame, innermost first: where it was interrupted, or within its call.
pub(super) fn walk(
    machine: Machine,
    registers: Registers,
    memory: &[u8],
    code: &mut impl Code,
    mut each: impl FnMut(ProcessAddr),
) -> Result<(), Cut> {
    let (mut pc, base) = registers.get(machine.pc()).zip(registers.get(machine.sp())).ok_or(Cut::Unsupported)?;
    let mut frame = Frame { machine, registers, was_interrupted: true, floor: base, memory, base };
    for depth in 0..limits::FRAMES {
        let Some(rule) = code.rule(ProcessAddr(pc), frame.was_interrupted) else {
            if depth > 0 {
                return Err(Cut::WrongTable);
            }
            each(ProcessAddr(pc));
            return Err(Cut::NoBinary);
        };
        // No call comes before the code that a signal handler returns to.
        let is_exact = frame.was_interrupted || matches!(rule, Rule::Row(Row { is_signal: true, .. }));
        let addr = ProcessAddr(pc).plus(if is_exact { 0 } else { u64::MAX });
        each(addr);
        pc = match *rule {
            Rule::Outermost => 0,
            Rule::Stop(cause) => return Err(cause),
            Rule::Row(ref row) => frame.follow_row(row)?,
            Rule::FramePointer(habit, cause) => frame.follow_pointer(code, addr, habit, cause)?,
        };
        if pc == 0 {
            return Ok(());
        }
    }
    Err(Cut::TooDeep)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::perfdata::words;

    const SP: u64 = 0x7000;

    /// Function N is at N * 0x100.
    struct Functions(Vec<Rule>);

    impl Code for Functions {
        fn rule(&mut self, pc: ProcessAddr, _: bool) -> Option<&Rule> {
            self.0.get((pc.0 as usize / 0x100).checked_sub(1)?)
        }

        fn caller_at(&mut self, word: u64) -> Option<Caller> {
            self.rule(ProcessAddr(word), false)
                .map(|_| if word % 0x100 < 0x80 { Caller::Runtime } else { Caller::Native })
        }

        fn is_one_function(&mut self, one: ProcessAddr, other: ProcessAddr) -> bool {
            one.0 / 0x100 == other.0 / 0x100
        }
    }

    /// The functions on a stack that was sampled in the first.
    fn unwound(machine: Machine, rules: Vec<Rule>, [fp, link]: [u64; 2], stack: &[u64]) -> (Vec<u64>, Option<Cut>) {
        let (mut registers, mut found) = (Registers::NONE, Vec::new());
        for (register, value) in [(machine.link(), link), (machine.pc(), 0x110), (machine.sp(), SP), (machine.fp(), fp)]
        {
            registers.set(register, Some(value));
        }
        let end = walk(machine, registers, &words(stack), &mut Functions(rules), |addr| found.push(addr.0 / 0x100));
        (found, end.err())
    }

    #[test]
    fn a_frame_pointer_is_followed_only_if_it_is_the_function_s_own() {
        let x86 = |habit, stack: &[u64]| {
            let rules = vec![Rule::FramePointer(habit, Cut::NoTable), Rule::Outermost, Rule::Outermost];
            unwound(Machine::X86, rules, [SP + 24, 0], stack)
        };
        let (whole, cut) = ((vec![1, 3], None), (vec![1], Some(Cut::NoTable)));
        // What its own calls left does not count.
        assert_eq!(x86(Habit::Unknown, &[7, 0x120, 7, 0, 0x310]), whole);
        assert_eq!(x86(Habit::Unknown, &[7, 7, 0x210, 0, 0x310]), cut);
        assert_eq!(x86(Habit::Usual, &[7, 7, 0x210, 0, 0x310]), whole);
        assert_eq!(x86(Habit::Usual, &[0x210, 7, 7, 0, 0x310]), cut);
        assert_eq!(x86(Habit::Usual, &[0x290, 7, 7, 0, 0x310]), whole);
        assert_eq!(x86(Habit::Usual, &[7, SP + 24, 0x210, 0, 0x310]), cut);
        assert_eq!(x86(Habit::Seen, &[0x210, 7, 7, 0, 0x310]), whole);
        assert_eq!(x86(Habit::Seen, &[7, 7, 7, 0, 0x9999]), cut);
        assert_eq!(x86(Habit::Seen, &[7, 7, 7, 0]), (vec![1], Some(Cut::ShortCopy)));
    }

    #[test]
    fn on_arm_a_table_goes_on_from_a_frame_pointer_and_a_leaf_does_not_skip_its_caller() {
        let arm = |link| {
            let middle = Row::new(Value::Register(31, 32), [(29, Value::Saved(-32)), (30, Value::Saved(-24))], 30);
            let leaf = Rule::FramePointer(Habit::Unknown, Cut::NoTable);
            let rules = vec![leaf, Rule::Row(middle), Rule::Outermost, Rule::Outermost];
            unwound(Machine::Arm, rules, [SP, link], &[SP + 32, 0x210, 7, 7, 0, 0x5a << 48 | 0x310])
        };
        assert_eq!(arm(0x210), (vec![1, 2, 3], None));
        assert_eq!(arm(0x410), (vec![1], Some(Cut::NoTable)));
    }

    #[test]
    fn on_arm_a_signal_frame_gives_the_interrupted_leaf_its_link_register() {
        let sigreturn = Machine::Arm.sigreturn(&[0xd280_1168u32, 0xd400_0001].map(u32::to_le_bytes).concat()).unwrap();
        let leaf = || Rule::Row(Machine::Arm.frameless(0));
        let stack = [&[0; 39 + 30][..], &[0x410, SP + 0x1000, 0x300]].concat();
        let rules = vec![leaf(), Rule::Row(sigreturn), leaf(), Rule::Outermost];
        assert_eq!(unwound(Machine::Arm, rules, [0, 0x200], &stack), (vec![1, 2, 3, 4], None));
    }

    #[test]
    fn a_stack_pointer_from_a_signal_frame_is_not_searched_from() {
        let far = [(7, Value::Saved(0)), (16, Value::Saved(8))];
        let signal = Row { is_signal: true, ..Row::new(Value::Register(7, 0), far, 16) };
        let rules = vec![Rule::Row(signal), Rule::FramePointer(Habit::Unknown, Cut::NoTable), Rule::Outermost];
        let found = unwound(Machine::X86, rules, [SP + 16, 0], &[8, 0x210, 0, 0x310]);
        assert_eq!(found, (vec![1, 2], Some(Cut::OtherStack)));
    }

    #[test]
    fn a_table_that_leads_nowhere_or_in_a_circle_cuts_the_stack() {
        let with = |machine, row, stack: &[u64]| unwound(machine, vec![Rule::Row(row)], [0, 0x120], stack);
        assert_eq!(with(Machine::X86, Machine::X86.frameless(0), &[0x9999]), (vec![1], Some(Cut::WrongTable)));
        assert_eq!(with(Machine::Arm, Machine::Arm.frameless(0), &[]), (vec![1, 1], Some(Cut::WrongTable)));
        assert_eq!(with(Machine::X86, Machine::X86.frameless(0), &[0x120; 2000]).1, Some(Cut::TooDeep));
        let endless = Row::new(Value::Computed([0x2f, 0xfd, 0xff].into()), [], 16);
        assert_eq!(with(Machine::X86, endless, &[]), (vec![1], Some(Cut::WrongTable)));
    }
}
