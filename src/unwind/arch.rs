//! What unwinding must know of an architecture: its registers, and a few of its instructions.
//!
//! Registers go by their DWARF numbers, which on x86-64 are not the numbers that perf uses.

use super::registers::Registers;
use super::rule::{UnwindRow, ValueRule};
use crate::perfdata::recording::Session;
use gimli::{AArch64, X86_64};
use object::elf;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Arch {
    /// x86-64.
    X86,
    /// arm64.
    Arm,
}

/// The most bytes that [`Arch::ends_with_call`] looks at.
pub(super) const LONGEST_CALL: u64 = 7;

/// The x86 instruction that marks the target of an indirect branch. It may come before any prologue or PLT stub.
const ENDBR64: &[u8] = b"\xf3\x0f\x1e\xfa";
const ARM_RET: &[u8] = b"\xc0\x03\x5f\xd6";

/// How the kernel returns from a signal handler.
struct SignalReturn {
    /// The ways in which the `rt_sigreturn` system call is made.
    calls: &'static [&'static [u8]],
    /// How far above the stack pointer the interrupted registers are saved.
    offset: i64,
    /// The order in which they are saved.
    registers: &'static [u16],
}

const X86_SIGNAL_RETURN: SignalReturn = SignalReturn {
    // These are `mov rax, 15; syscall` and `mov eax, 15; syscall`.
    calls: &[b"\x48\xc7\xc0\x0f\0\0\0\x0f\x05", b"\xb8\x0f\0\0\0\x0f\x05"],
    offset: 40,
    // These are r8 to r15, rdi, rsi, rbp, rbx, rdx, rax, rcx, rsp and rip.
    registers: &[8, 9, 10, 11, 12, 13, 14, 15, 5, 4, 6, 3, 1, 0, 2, 7, 16],
};

const ARM_SIGNAL_RETURN: SignalReturn = SignalReturn {
    // This is `mov x8, 139; svc 0`.
    calls: &[b"\x68\x11\x80\xd2\x01\0\0\xd4"],
    offset: 312,
    // These are x0 to x30, sp and pc.
    registers: &[
        0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24,
        25, 26, 27, 28, 29, 30, 31, 32,
    ],
};

impl Arch {
    /// The architecture of a recording, if it is one that we can unwind.
    pub fn of(session: &Session) -> Option<Self> {
        match session
            .facts
            .arch
            .as_deref()
            .unwrap_or(std::env::consts::ARCH)
        {
            "x86_64" => Some(Self::X86),
            "aarch64" | "arm64" => Some(Self::Arm),
            _ => None,
        }
    }

    pub fn machine(self) -> elf::Machine {
        match self {
            Self::X86 => elf::EM_X86_64,
            Self::Arm => elf::EM_AARCH64,
        }
    }

    /// The usual instruction that returns.
    pub fn ret(self) -> &'static [u8] {
        match self {
            Self::X86 => b"\xc3",
            Self::Arm => ARM_RET,
        }
    }

    /// The stack pointer.
    pub fn sp(self) -> u16 {
        match self {
            Self::X86 => X86_64::RSP.0,
            Self::Arm => AArch64::SP.0,
        }
    }

    /// The frame pointer.
    pub fn fp(self) -> u16 {
        match self {
            Self::X86 => X86_64::RBP.0,
            Self::Arm => AArch64::X29.0,
        }
    }

    /// The program counter.
    pub fn pc(self) -> u16 {
        match self {
            Self::X86 => X86_64::RA.0,
            Self::Arm => AArch64::PC.0,
        }
    }

    /// The register under which unwind tables have the return address.
    pub fn link(self) -> u16 {
        match self {
            Self::X86 => X86_64::RA.0,
            Self::Arm => AArch64::X30.0,
        }
    }

    /// A sample's registers. `sampled` returns one by its number in the kernel's `perf_regs.h`.
    pub fn registers(self, sampled: impl Fn(u32) -> Option<u64>) -> Registers {
        const X86_PERF_NUMBERS: [u32; 17] =
            [0, 3, 2, 1, 4, 5, 6, 7, 16, 17, 18, 19, 20, 21, 22, 23, 8];
        let mut registers = Registers::NONE;
        for register in 0..=self.pc() {
            let perf_number = match self {
                Self::X86 => X86_PERF_NUMBERS[usize::from(register)],
                Self::Arm => register.into(),
            };
            registers.set(register, sampled(perf_number));
        }
        registers
    }

    /// A return address without the signature that pointer authentication puts in its top bits.
    pub fn without_signature(self, addr: u64) -> u64 {
        const ARM_ADDRESS_BITS: u32 = 48;
        match self {
            Self::X86 => addr,
            Self::Arm => addr & ((1 << ARM_ADDRESS_BITS) - 1),
        }
    }

    /// The row of a function that has pushed `bytes` since it was called, and has changed no register.
    pub fn frameless(self, bytes: i64) -> UnwindRow {
        let link = self.link();
        match self {
            // The call itself has pushed the return address.
            Self::X86 => {
                let cfa = ValueRule::Register(self.sp(), bytes + 8);
                UnwindRow::new(cfa, [(link, ValueRule::Saved(-8))], link)
            }
            Self::Arm => UnwindRow::new(ValueRule::Register(self.sp(), bytes), [], link),
        }
    }

    /// If `code` starts with the system call that ends a signal handler, the row for the registers that the kernel saved.
    pub fn sigreturn(self, code: &[u8]) -> Option<UnwindRow> {
        let signal_return = match self {
            Self::X86 => X86_SIGNAL_RETURN,
            Self::Arm => ARM_SIGNAL_RETURN,
        };
        if !signal_return
            .calls
            .iter()
            .any(|call| code.starts_with(call))
        {
            return None;
        }
        let places = (signal_return.offset..).step_by(8).map(ValueRule::Saved);
        let saved = signal_return.registers.iter().copied().zip(places);
        Some(UnwindRow {
            is_signal: true,
            ..UnwindRow::new(ValueRule::Register(self.sp(), 0), saved, self.pc())
        })
    }

    /// Whether the last instruction of `code` may be a call.
    pub fn ends_with_call(self, code: &[u8]) -> bool {
        match self {
            // Instructions differ in length, so the last one may start at any byte.
            Self::X86 => (0..code.len()).any(|start| is_x86_call(&code[start..])),
            Self::Arm => code
                .last_chunk()
                .is_some_and(|last| is_arm_call(u32::from_le_bytes(*last))),
        }
    }

    /// If a function starts by pushing the frame pointer and setting its own, the offset just after the push.
    pub fn prologue(self, start: &[u8]) -> Option<u64> {
        let rest = without_endbr(start);
        // This is `push rbp`, and then one of the two encodings of `mov rbp, rsp`.
        let is_prologue = matches!(
            rest,
            [0x55, 0x48, 0x89, 0xe5, ..] | [0x55, 0x48, 0x8b, 0xec, ..]
        );
        if self != Self::X86 || !is_prologue {
            return None;
        }
        Some((start.len() - rest.len() + 1) as u64)
    }

    /// Whether `code` starts with a return.
    pub fn is_return(self, code: &[u8]) -> bool {
        let code = without_endbr(code);
        match self {
            Self::X86 => matches!(code, [0xc3 | 0xc2, ..]),
            Self::Arm => code.starts_with(ARM_RET),
        }
    }

    /// Whether a PLT stub that goes on with `code` has pushed nothing so far.
    pub fn is_plt_frameless(self, code: &[u8]) -> bool {
        match self {
            // This is `jmp [rip + offset]`, with or without the `bnd` prefix.
            Self::X86 => matches!(
                without_endbr(code),
                [0xff, 0x25, ..] | [0xf2, 0xff, 0x25, ..]
            ),
            Self::Arm => true,
        }
    }

    /// Whether the last instruction of `code` may have restored the caller's frame pointer.
    pub fn ends_with_epilogue(self, code: &[u8]) -> bool {
        const POP_RBP: u8 = 0x5d;
        const LEAVE: u8 = 0xc9;
        // This common instruction ends with the same byte as `leave`.
        const XOR_ECX_ECX: &[u8] = b"\x31\xc9";
        let has_popped = matches!(code, [.., POP_RBP | LEAVE]) && !code.ends_with(XOR_ECX_ECX);
        // This is `mov rbp, [rsp + N]`, which Go used up to version 1.20.
        let has_loaded = matches!(
            code,
            [.., 0x8b, 0x6c, 0x24, _] | [.., 0x8b, 0xac, 0x24, _, _, _, _]
        );
        self == Self::X86 && (has_popped || has_loaded)
    }
}

fn without_endbr(code: &[u8]) -> &[u8] {
    code.strip_prefix(ENDBR64).unwrap_or(code)
}

/// Whether an instruction is `bl`, or `blr` with or without pointer authentication.
fn is_arm_call(instruction: u32) -> bool {
    instruction >> 26 == 0x25 || instruction & 0xfeff_0000 == 0xd63f_0000
}

/// Whether `bytes` are exactly one call instruction, without any prefix.
fn is_x86_call(bytes: &[u8]) -> bool {
    match *bytes {
        // A direct call has a 32-bit offset.
        [0xe8, _, _, _, _] => true,
        // An indirect call has 2 in the middle field of its ModRM byte.
        [0xff, modrm, ref rest @ ..] if (modrm >> 3) & 7 == 2 => {
            rest.len() == x86_operand_len(modrm, rest)
        }
        _ => false,
    }
}

/// How many bytes of an operand follow its ModRM byte. `rest` has the bytes that do follow.
fn x86_operand_len(modrm: u8, rest: &[u8]) -> usize {
    let mode = modrm >> 6;
    let has_sib = mode != 3 && modrm & 7 == 4;
    let base = if has_sib {
        rest.first().map_or(0, |sib| sib & 7)
    } else {
        modrm & 7
    };
    let displacement = match mode {
        0 if base == 5 => 4,
        1 => 1,
        2 => 4,
        _ => 0,
    };
    usize::from(has_sib) + displacement
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_are_told_from_other_instructions() {
        let is_call =
            |hex: &str| Arch::X86.ends_with_call(&hex::decode(format!("90{hex}")).unwrap());
        for call in [
            "e801020304",
            "ffd0",
            "41ffd2",
            "ff10",
            "ff5008",
            "ff1501020304",
            "ff542408",
            "ff14c501020304",
        ] {
            assert!(is_call(call), "{call}");
        }
        for other in ["e901020304", "ffe0", "ff2501020304", "ffd090", "c3", "ff50"] {
            assert!(!is_call(other), "{other}");
        }
        let is_call = |word: u32| Arch::Arm.ends_with_call(&word.to_le_bytes());
        assert!(
            is_call(0x9400_0010)
                && is_call(0xd63f_0060)
                && !is_call(0x1400_0010)
                && !is_call(0xd61f_0060)
        );
    }
}
