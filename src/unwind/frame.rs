//! One step of a walk: from a frame's registers to its caller's, by a row of an unwind table or by the frame pointer.

use super::arch::Arch;
use super::cut::Cut;
use super::registers::Registers;
use super::rule::{Caller, FramePointerUse, SampledCode, UnwindRow, ValueRule, within_call};
use crate::base::addr::ProcessAddr;
use crate::perfdata::Fields;
use gimli::{Encoding, EndianSlice, EvaluationResult, Expression, LittleEndian, Value};

/// No stack is this large, so an address that is further from the copy is on another stack.
const LARGEST_STACK: usize = 8 << 20;
/// How far below the stack pointer a register may have been saved that an epilogue has since popped.
const POPPED_BYTES: u64 = 512;
/// A DWARF expression can have a loop, so it is stopped after this many operations.
const MAX_OPERATIONS: u32 = 64;

/// The frame that a walk has reached.
pub(super) struct StackFrame<'a> {
    arch: Arch,
    registers: Registers,
    /// Whether a sample or a signal has interrupted it. If not, it is in the middle of a call.
    pub was_interrupted: bool,
    /// The stack pointer, or a lower bound for it where it is not known.
    floor: u64,
    /// The sample's copy of the stack.
    memory: &'a [u8],
    /// The address at which that copy starts.
    memory_start: u64,
}

/// What the frame pointer says of the function that is at `pc`.
struct FrameRecord {
    pc: ProcessAddr,
    fp: u64,
    return_address: u64,
}

impl<'a> StackFrame<'a> {
    /// The innermost frame. `None` if the sample has no stack pointer.
    #[inline]
    pub fn sampled(arch: Arch, registers: Registers, memory: &'a [u8]) -> Option<Self> {
        let sp = registers.get(arch.sp())?;
        Some(Self {
            arch,
            registers,
            was_interrupted: true,
            floor: sp,
            memory,
            memory_start: sp,
        })
    }

    #[inline]
    fn word(&self, addr: u64) -> Result<u64, Cut> {
        let offset = usize::try_from(addr.wrapping_sub(self.memory_start)).unwrap_or(usize::MAX);
        match Fields(self.memory).at(offset).u64() {
            Some(word) => Ok(word),
            None if offset < LARGEST_STACK => Err(Cut::ShortCopy),
            None => Err(Cut::OtherStack),
        }
    }

    #[inline]
    fn register(&self, register: u16) -> Result<u64, Cut> {
        self.registers.get(register).ok_or(Cut::WrongTable)
    }

    /// Becomes the caller's frame by a row of an unwind table. Returns the return address.
    pub fn follow_row(&mut self, row: &UnwindRow) -> Result<u64, Cut> {
        let sp = self.arch.sp();
        let cfa = self.cfa(row)?;
        let mut caller = self.registers;
        caller.set(sp, Some(cfa));
        for &(register, ref rule) in &row.changed {
            // Only the return address must be found. The caller's row may well not need the other registers.
            match self.caller_register(row, register, rule, cfa) {
                Err(cut) if register == row.link => return Err(cut),
                value => caller.set(register, value.ok()),
            }
        }
        let return_address = caller.get(row.link).ok_or(Cut::WrongTable)?;
        let caller_sp = caller.get(sp).ok_or(Cut::WrongTable)?;
        // The walk must go up the stack. Only a function that has made no call can be without a frame, and only a
        // signal handler can be on another stack.
        let least_frame_size = if self.was_interrupted { 0 } else { 1 };
        if !row.is_signal && caller_sp < self.floor.saturating_add(least_frame_size) {
            return Err(Cut::WrongTable);
        }
        caller.set(self.arch.pc(), Some(return_address));
        self.registers = caller;
        self.floor = caller_sp;
        self.was_interrupted = row.is_signal;
        Ok(self.arch.without_signature(return_address))
    }

    /// The value of the frame pointer register, if it is known.
    pub fn frame_pointer(&self) -> Option<u64> {
        self.registers.get(self.arch.fp())
    }

    /// Whether the frame pointer is just below the return address that `row` leads to, and so is this frame's own.
    pub fn owns_frame_pointer(&self, row: &UnwindRow) -> bool {
        let above_record = self.frame_pointer().map(|fp| fp.wrapping_add(16));
        self.cfa(row).is_ok_and(|cfa| Some(cfa) == above_record)
    }

    /// Becomes the caller's frame as the kernel does for a call chain, which takes the frame pointer on trust.
    pub fn follow_chain(&mut self) -> Result<(), Cut> {
        let fp = self.register(self.arch.fp())?;
        let caller_fp = self.word(fp)?;
        self.floor = fp.wrapping_add(16);
        self.was_interrupted = false;
        self.registers = Registers::NONE;
        self.registers.set(self.arch.fp(), Some(caller_fp));
        self.registers.set(self.arch.sp(), Some(self.floor));
        Ok(())
    }

    fn cfa(&self, row: &UnwindRow) -> Result<u64, Cut> {
        let sp = self.arch.sp();
        match row.cfa {
            ValueRule::Register(base, _) if base == sp && self.registers.get(sp).is_none() => {
                self.cfa_from_frame_pointer(row)
            }
            ValueRule::Register(base, offset) => {
                Ok(self.register(base)?.wrapping_add_signed(offset))
            }
            ValueRule::Computed(ref expression) => self.evaluate(expression, None),
            _ => Err(Cut::WrongTable),
        }
    }

    /// After a step by arm64's frame pointer, the stack pointer is not known. But the frame pointer points at the place
    /// where its old value is saved, and the row says how far that is from the CFA.
    fn cfa_from_frame_pointer(&self, row: &UnwindRow) -> Result<u64, Cut> {
        let fp = self.arch.fp();
        match row.rule_for(fp) {
            Some(ValueRule::Saved(offset)) => Ok(self.register(fp)?.wrapping_sub(*offset as u64)),
            _ => Err(Cut::NoTable),
        }
    }

    /// The value that `register` has in the caller's frame.
    #[inline]
    fn caller_register(
        &self,
        row: &UnwindRow,
        register: u16,
        rule: &ValueRule,
        cfa: u64,
    ) -> Result<u64, Cut> {
        let saved_at = match rule {
            ValueRule::Lost => return Err(Cut::WrongTable),
            ValueRule::Register(other, offset) => {
                return Ok(self.register(*other)?.wrapping_add_signed(*offset));
            }
            ValueRule::Cfa(offset) => return Ok(cfa.wrapping_add_signed(*offset)),
            ValueRule::Computed(expression) => return self.evaluate(expression, Some(cfa)),
            ValueRule::Saved(offset) => cfa.wrapping_add_signed(*offset),
            ValueRule::SavedAtComputed(expression) => self.evaluate(expression, Some(cfa))?,
        };
        // Tables do not mention that an epilogue has popped a register. Its place is then below the stack pointer, and
        // the register itself has the caller's value again.
        let is_popped =
            register != row.link && (1..=POPPED_BYTES).contains(&self.floor.wrapping_sub(saved_at));
        if is_popped {
            self.register(register)
        } else {
            self.word(saved_at)
        }
    }

    /// Evaluates a DWARF expression. One that is for a register starts with the CFA on its stack.
    #[cold]
    fn evaluate(&self, expression: &[u8], cfa: Option<u64>) -> Result<u64, Cut> {
        let encoding = Encoding {
            format: gimli::Format::Dwarf32,
            version: 4,
            address_size: 8,
        };
        let mut evaluation =
            Expression(EndianSlice::new(expression, LittleEndian)).evaluation(encoding);
        evaluation.set_max_iterations(MAX_OPERATIONS);
        if let Some(cfa) = cfa {
            evaluation.set_initial_value(cfa);
        }
        let mut state = evaluation.evaluate();
        loop {
            state = match state {
                Ok(EvaluationResult::RequiresMemory {
                    address, size: 8, ..
                }) => evaluation.resume_with_memory(Value::Generic(self.word(address)?)),
                Ok(EvaluationResult::RequiresRegister { register, .. }) => {
                    evaluation.resume_with_register(Value::Generic(self.register(register.0)?))
                }
                Ok(EvaluationResult::Complete) => break,
                _ => return Err(Cut::WrongTable),
            };
        }
        let value = evaluation.value_result().ok_or(Cut::WrongTable)?;
        value.to_u64(u64::MAX).or(Err(Cut::WrongTable))
    }

    /// Becomes the caller's frame by the frame pointer, and returns the return address. If the frame pointer may not be
    /// that of the function at `pc`, the stack is cut for `cause`.
    pub fn follow_pointer(
        &mut self,
        code: &mut impl SampledCode,
        pc: ProcessAddr,
        pointer_use: FramePointerUse,
        cause: Cut,
    ) -> Result<u64, Cut> {
        let arch = self.arch;
        // After a signal frame the stack pointer may be anywhere, and the search for rivals starts from it.
        self.word(self.floor)?;
        let fp = self.registers.get(arch.fp()).ok_or(cause)?;
        if !fp.is_multiple_of(8) || fp < self.floor {
            return Err(cause);
        }
        let (caller_fp, return_address) = match self.saved_pair(fp) {
            Ok(pair) => pair,
            // The register may hold anything, so it is no sign of a short copy that it points outside.
            Err(_) if pointer_use == FramePointerUse::Unknown => return Err(cause),
            Err(cut) => return Err(cut),
        };
        let record = FrameRecord {
            pc,
            fp,
            return_address,
        };
        if code.caller_at(return_address).is_none() || self.has_rival(code, pointer_use, &record) {
            return Err(cause);
        }
        // Nothing says where the function has saved the other registers.
        self.registers = Registers::NONE;
        self.registers.set(arch.fp(), Some(caller_fp));
        self.floor = fp.wrapping_add(16);
        self.was_interrupted = false;
        // On x86 the pair is at the top of the frame. On arm64 it can be anywhere in it.
        if arch == Arch::X86 {
            self.registers.set(arch.sp(), Some(self.floor));
        }
        Ok(return_address)
    }

    /// The caller's frame pointer and the return address, which a frame pointer points at.
    #[inline]
    fn saved_pair(&self, fp: u64) -> Result<(u64, u64), Cut> {
        let caller_fp = self.word(fp)?;
        let return_address = self.word(fp.wrapping_add(8))?;
        Ok((caller_fp, self.arch.without_signature(return_address)))
    }

    /// Whether the function may return elsewhere than the frame pointer says.
    ///
    /// If the frame pointer is still the caller's, the true return address is in the link register, or on the stack
    /// below the frame pointer. A word there that could be it is a rival to the one in `record`.
    fn has_rival(
        &self,
        code: &mut impl SampledCode,
        pointer_use: FramePointerUse,
        record: &FrameRecord,
    ) -> bool {
        if self.arch == Arch::Arm && self.was_interrupted {
            let Some(link) = self.registers.get(self.arch.link()) else {
                return true;
            };
            if self.rival(code, record, link).is_some() {
                return true;
            }
        }
        let mut slots = (self.floor..=record.fp).step_by(8);
        match pointer_use {
            // It may have popped its frame pointer already, which leaves the return address on top of the stack.
            FramePointerUse::Seen => {
                self.was_interrupted && self.rival_at(code, record, self.floor).is_some()
            }
            FramePointerUse::Usual => {
                slots.any(|slot| self.is_rival_in_runtime(code, record, slot))
            }
            FramePointerUse::Unknown => {
                slots.any(|slot| self.rival_at(code, record, slot).is_some())
            }
        }
    }

    /// In the code of a runtime that makes frames, there are only two places where a rival can be.
    #[inline]
    fn is_rival_in_runtime(
        &self,
        code: &mut impl SampledCode,
        record: &FrameRecord,
        slot: u64,
    ) -> bool {
        // It is on top of the stack if the frame is not made yet, or is gone already.
        if self.was_interrupted && slot == self.floor {
            return self.rival_at(code, record, slot) == Some(Caller::Runtime);
        }
        // It is just above a copy of the frame pointer if the function has saved that and has not set its own.
        self.word(slot.wrapping_sub(8)) == Ok(record.fp)
            && self.rival_at(code, record, slot).is_some()
    }

    #[inline]
    fn rival_at(
        &self,
        code: &mut impl SampledCode,
        record: &FrameRecord,
        slot: u64,
    ) -> Option<Caller> {
        self.rival(code, record, self.word(slot).ok()?)
    }

    /// If `word` is a rival to the return address in `record`, the kind of code that it leads to.
    #[inline]
    fn rival(
        &self,
        code: &mut impl SampledCode,
        record: &FrameRecord,
        word: u64,
    ) -> Option<Caller> {
        let word = self.arch.without_signature(word);
        if word == record.return_address {
            return None;
        }
        let caller = code.caller_at(word)?;
        // An address in the function itself was left by one of its own calls.
        if code.is_one_function(record.pc, within_call(ProcessAddr(word))) {
            return None;
        }
        Some(caller)
    }
}
