//! What unwinding must know of a processor. Registers go by their DWARF numbers.

use super::rule::{Row, Value};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Machine {
    X86,
    Arm,
}

/// The most bytes that [`Machine::ends_with_call`] looks at.
pub(super) const LONGEST_CALL: u64 = 7;
const ENDBR64: &[u8] = b"\xf3\x0f\x1e\xfa";

/// The values that are known.
#[derive(Clone, Copy)]
pub(super) struct Registers {
    values: [u64; Self::COUNT as usize],
    known: u64,
}

impl Registers {
    pub const COUNT: u16 = 33;
    pub const NONE: Self = Self { values: [0; _], known: 0 };

    #[inline]
    pub fn get(&self, register: u16) -> Option<u64> {
        self.values.get(usize::from(register)).copied().filter(|_| self.known >> register & 1 != 0)
    }

    #[inline]
    pub fn set(&mut self, register: u16, value: Option<u64>) {
        if let Some(slot) = self.values.get_mut(usize::from(register)) {
            *slot = value.unwrap_or(0);
            self.known = self.known & !(1 << register) | u64::from(value.is_some()) << register;
        }
    }
}

impl Machine {
    pub fn named(arch: &str) -> Option<Self> {
        match arch {
            "x86_64" => Some(Self::X86),
            "aarch64" | "arm64" => Some(Self::Arm),
            _ => None,
        }
    }

    fn choose(self, x86: u16, arm: u16) -> u16 {
        if self == Self::X86 { x86 } else { arm }
    }

    pub fn sp(self) -> u16 {
        self.choose(7, 31)
    }

    pub fn fp(self) -> u16 {
        self.choose(6, 29)
    }

    pub fn pc(self) -> u16 {
        self.choose(16, 32)
    }

    /// The column of the return address.
    pub fn link(self) -> u16 {
        self.choose(16, 30)
    }

    /// `sampled` gives a register by its number in the kernel's `perf_regs.h`.
    pub fn registers(self, sampled: impl Fn(u32) -> Option<u64>) -> Registers {
        const X86: [u32; 17] = [0, 3, 2, 1, 4, 5, 6, 7, 16, 17, 18, 19, 20, 21, 22, 23, 8];
        let mut registers = Registers::NONE;
        for register in 0..=self.pc() {
            let number = if self == Self::X86 { X86[usize::from(register)] } else { register.into() };
            registers.set(register, sampled(number));
        }
        registers
    }

    /// A return address without the signature that pointer authentication puts in its top bits.
    pub fn plain(self, addr: u64) -> u64 {
        if self == Self::Arm { addr & ((1 << 48) - 1) } else { addr }
    }

    /// The row of a function that has pushed `bytes` since it was called, and has changed no register.
    pub fn frameless(self, bytes: i64) -> Row {
        match self {
            Self::X86 => {
                Row::new(Value::Register(self.sp(), bytes + 8), [(self.link(), Value::Saved(-8))], self.link())
            }
            Self::Arm => Row::new(Value::Register(self.sp(), bytes), [], self.link()),
        }
    }

    /// If `code` is the system call that ends a signal handler, the row for what the kernel saved.
    pub fn sigreturn(self, code: &[u8]) -> Option<Row> {
        let (calls, first, order): (&[&[u8]], _, Vec<u16>) = match self {
            Self::X86 => (
                &[b"\x48\xc7\xc0\x0f\0\0\0\x0f\x05", b"\xb8\x0f\0\0\0\x0f\x05"],
                40,
                (8..16).chain([5, 4, 6, 3, 1, 0, 2, 7, 16]).collect(),
            ),
            Self::Arm => (&[b"\x68\x11\x80\xd2\x01\0\0\xd4"], 312, (0..=32).collect()),
        };
        let saved = order.into_iter().zip((first..).step_by(8).map(Value::Saved));
        let row = || Row { is_signal: true, ..Row::new(Value::Register(self.sp(), 0), saved, self.pc()) };
        calls.iter().any(|call| code.starts_with(call)).then(row)
    }

    /// Whether the last instruction of `code` may be a call.
    pub fn ends_with_call(self, code: &[u8]) -> bool {
        if self == Self::Arm {
            // BL, or BLR with or without authentication.
            let is_call = |word: u32| word >> 26 == 0x25 || word & 0xfeff_0000 == 0xd63f_0000;
            return code.last_chunk().is_some_and(|word| is_call(u32::from_le_bytes(*word)));
        }
        (0..code.len()).any(|start| match code[start..] {
            [0xe8, _, _, _, _] => true,
            [0xff, operand, ref rest @ ..] if operand >> 3 & 7 == 2 => {
                let (mode, has_index) = (operand >> 6, operand >> 6 != 3 && operand & 7 == 4);
                let base = if has_index { rest.first().map_or(0, |index| index & 7) } else { operand & 7 };
                let displacement = [if base == 5 { 4 } else { 0 }, 1, 4, 0][usize::from(mode)];
                rest.len() == usize::from(has_index) + displacement
            }
            _ => false,
        })
    }

    /// Where the function that starts with `code` has pushed the frame pointer, if setting its own comes next.
    pub fn prologue(self, code: &[u8]) -> Option<u64> {
        let rest = code.strip_prefix(ENDBR64).unwrap_or(code);
        let is_one = self == Self::X86 && matches!(rest, [0x55, 0x48, 0x89, 0xe5, ..] | [0x55, 0x48, 0x8b, 0xec, ..]);
        is_one.then_some((code.len() - rest.len() + 1) as u64)
    }

    /// Whether `code` returns at once, or is in a PLT stub that has pushed nothing.
    pub fn is_leaving(self, code: &[u8], in_plt: bool) -> bool {
        match (self, code.strip_prefix(ENDBR64).unwrap_or(code)) {
            (Self::X86, [0xc3 | 0xc2, ..]) | (Self::Arm, [0xc0, 0x03, 0x5f, 0xd6, ..]) => true,
            (Self::X86, [0xff, 0x25, ..] | [0xf2, 0xff, 0x25, ..]) | (Self::Arm, _) => in_plt,
            _ => false,
        }
    }

    /// Whether the last instruction of `code` may have given the caller's frame pointer back.
    pub fn ends_with_epilogue(self, code: &[u8]) -> bool {
        self == Self::X86 && matches!(code, [.., 0x5d] | [.., 0xc9]) && !code.ends_with(b"\x31\xc9")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_are_told_from_other_instructions() {
        let is_call = |hex: &str| Machine::X86.ends_with_call(&hex::decode(format!("90{hex}")).unwrap());
        for call in ["e801020304", "ffd0", "41ffd2", "ff10", "ff5008", "ff1501020304", "ff542408", "ff14c501020304"] {
            assert!(is_call(call), "{call}");
        }
        for other in ["e901020304", "ffe0", "ff2501020304", "ffd090", "c3", "ff50"] {
            assert!(!is_call(other), "{other}");
        }
        let is_call = |word: u32| Machine::Arm.ends_with_call(&word.to_le_bytes());
        assert!(is_call(0x9400_0010) && is_call(0xd63f_0060) && !is_call(0x1400_0010) && !is_call(0xd61f_0060));
    }
}
