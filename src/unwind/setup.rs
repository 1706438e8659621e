//! Finds the instructions that set a function's frame pointer, for code whose unwind table does not say where they are.

use super::arch::Arch;
use memchr::memmem;
use std::ops::Range;

/// `push rbp`, which is one byte.
const PUSH_RBP: u8 = 0x55;
const NOP: u8 = 0x90;
/// The two encodings of `mov rbp, rsp`.
const MOV_RBP_RSP: [[u8; 3]; 2] = [[0x48, 0x89, 0xe5], [0x48, 0x8b, 0xec]];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FrameSetup {
    /// The function never points the frame pointer at its frame.
    None,
    /// It may do so, or may use the register for a pointer to its variables.
    Doubtful,
    /// The stack pointer has moved at offset `start`, and the frame pointer is set at offset `end`.
    At { start: u64, end: u64 },
}

impl FrameSetup {
    /// The first setup in a function's `code`. It need not be at the start, since Go checks the stack's size before.
    pub fn find(arch: Arch, code: &[u8]) -> Self {
        match arch {
            Arch::X86 => find_on_x86(code),
            Arch::Arm => find_on_arm(code),
        }
    }

    fn sized(start: usize, len: usize) -> Self {
        Self::At {
            start: start as u64,
            end: (start + len) as u64,
        }
    }
}

fn find_on_x86(code: &[u8]) -> FrameSetup {
    let mut found = FrameSetup::None;
    for at in memchr::memchr_iter(0x48, code) {
        let rest = &code[at..];
        if let Some(len) = old_go_setup(rest) {
            return FrameSetup::sized(at, len);
        }
        if MOV_RBP_RSP.iter().any(|mov| rest.starts_with(mov)) {
            if code[..at].ends_with(&[PUSH_RBP]) {
                return FrameSetup::sized(at, 3);
            }
            found = FrameSetup::Doubtful;
        }
    }
    found
}

/// The length of `mov [rsp + N], rbp; lea rbp, [rsp + N]`, if `code` starts with those. Go used them up to version 1.20.
fn old_go_setup(code: &[u8]) -> Option<usize> {
    let len = match code {
        [0x48, 0x89, 0x2c, 0x24, ..] => 4,
        [0x48, 0x89, 0x6c, 0x24, ..] => 5,
        [0x48, 0x89, 0xac, 0x24, ..] => 8,
        _ => return None,
    };
    let (store, load) = code.get(..2 * len)?.split_at(len);
    (load.starts_with(&[0x48, 0x8d]) && load[2..] == store[2..]).then_some(2 * len)
}

fn find_on_arm(code: &[u8]) -> FrameSetup {
    let (instructions, _) = code.as_chunks();
    for (index, &instruction) in instructions.iter().enumerate() {
        // This is `add` or `sub` with `x29, sp, N`. `mov x29, sp` is the first with 0.
        if u32::from_le_bytes(instruction) & 0xbf80_03ff == 0x9100_03fd {
            return FrameSetup::sized(4 * index, 4);
        }
    }
    FrameSetup::None
}

/// `code` without a `nop` at its end. Go puts one before a `ret` that would otherwise end at a 32-byte boundary.
fn without_padding(code: &[u8]) -> &[u8] {
    code.strip_suffix(&[NOP]).unwrap_or(code)
}

/// Whether a function copies its return address to a stack that it has aligned. It leaves through a register other
/// than the frame pointer, so its epilogues cannot be found.
pub(super) fn realigns_stack(before_setup: &[u8]) -> bool {
    // These push the word below r10 or r13, and then rbp.
    matches!(before_setup, [.., 0x41, 0xff, 0x72 | 0x75, 0xf8, PUSH_RBP])
}

/// The ranges of `code` in which an epilogue has restored the caller's frame pointer and has not returned yet.
pub(super) fn epilogues(arch: Arch, code: &[u8]) -> Vec<Range<u64>> {
    let mut found = Vec::new();
    let ret = arch.ret();
    for at in memmem::find_iter(code, ret) {
        let before = without_padding(&code[..at]);
        let start = match (arch, before) {
            (Arch::Arm, _) if at.is_multiple_of(4) => at,
            // The old Go has `add rsp, N` between the two, or `sub rsp, -128`, which is shorter.
            (Arch::X86, [.., 0x48, 0x83, 0xc4, _] | [.., 0x48, 0x83, 0xec, 0x80]) => {
                before.len() - 4
            }
            (Arch::X86, [.., 0x48, 0x81, 0xc4, _, _, _, _]) => before.len() - 7,
            (Arch::X86, _) if arch.ends_with_epilogue(before) => before.len(),
            _ => continue,
        };
        found.push(start as u64..(at + ret.len()) as u64);
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    fn code(instructions: &str) -> Vec<u8> {
        hex::decode(instructions.replace(' ', "")).unwrap()
    }

    #[test]
    fn the_setups_of_c_and_of_each_go() {
        for (arch, instructions, expected) in [
            (Arch::X86, "55 4889e5 90", FrameSetup::sized(1, 3)),
            (
                Arch::X86,
                "493b6610 7610 55 4889e5",
                FrameSetup::sized(7, 3),
            ),
            (
                Arch::X86,
                "4883ec18 48896c2410 488d6c2410",
                FrameSetup::sized(4, 10),
            ),
            (
                Arch::X86,
                "4883ec18 48896c2410 488d6c2408",
                FrameSetup::None,
            ),
            (Arch::X86, "55 53 4883ec18 4889e5", FrameSetup::Doubtful),
            (Arch::X86, "4883ec08 ffd1 48896c24", FrameSetup::None),
            (Arch::Arm, "fd7bbfa9 fd030091", FrameSetup::sized(4, 4)),
            (
                Arch::Arm,
                "fe0f1ef8 fd831ff8 fd2300d1",
                FrameSetup::sized(8, 4),
            ),
            (Arch::Arm, "ff4300d1 c0035fd6", FrameSetup::None),
        ] {
            let found = FrameSetup::find(arch, &code(instructions));
            assert_eq!(found, expected, "{instructions}");
        }
    }

    #[test]
    fn an_epilogue_ends_with_its_return() {
        let found = epilogues(Arch::X86, &code("5d c3 4889c3 488b6c2410 4883c418 c3"));
        assert_eq!(found, [1..2, 10..15]);
        let padded = epilogues(Arch::X86, &code("5d 90 c3 4883c418 90 c3"));
        assert_eq!(padded, [1..3, 3..9]);
        assert_eq!(
            epilogues(Arch::X86, &code("4883ec80 c3 5d c3")),
            [0..5, 6..7]
        );
    }
}
