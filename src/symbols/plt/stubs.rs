//! Decodes the machine code of PLT stubs.

use crate::base::addr::{Address, ElfAddr, Span};
use crate::symbols::elf::Elf;
use object::elf;

// No linker comes near these bounds.
const MAX_SECTIONS: usize = 8;
const MAX_SECTION_SIZE: u64 = 16 << 20;
const MAX_STUBS: usize = 1 << 20;

pub(super) struct PltStub {
    pub span: Span<ElfAddr>,
    /// The entry of the GOT that it jumps through.
    pub slot: ElfAddr,
}

/// What the instructions of one stub say.
#[derive(Debug, PartialEq)]
struct DecodedStub {
    len: usize,
    slot: ElfAddr,
}

pub(super) fn find_stubs(file: &Elf) -> Vec<PltStub> {
    let got = file.section(".got.plt").or(file.section(".got"));
    let got = got.map_or(ElfAddr(0), |got| got.addr);
    // Code that is no stub, such as the table's header, is skipped in steps of this size.
    let alignment = if file.machine == elf::EM_AARCH64 {
        4
    } else {
        8
    };
    let sections = file
        .sections
        .iter()
        .filter(|section| section.is_plt() && section.size < MAX_SECTION_SIZE);

    let mut stubs = Vec::new();
    for section in sections.take(MAX_SECTIONS) {
        let code = file.data(section).unwrap_or_default();
        let mut at = 0;
        while at < code.len() && stubs.len() < MAX_STUBS {
            let rest = &code[at..];
            let start = section.addr.plus(at as u64);
            let decoded = match file.machine {
                elf::EM_X86_64 => decode_x86(rest, start, X86Mode::Bits64),
                elf::EM_386 => decode_x86(rest, start, X86Mode::Bits32 { got }),
                elf::EM_AARCH64 => decode_aarch64(rest, start),
                _ => None,
            };
            let Some(DecodedStub { len, slot }) = decoded else {
                at += alignment;
                continue;
            };
            let span = Span::sized(start, len.min(rest.len()) as u64);
            stubs.push(PltStub { span, slot });
            at += len;
        }
    }
    stubs
}

#[derive(Clone, Copy)]
enum X86Mode {
    Bits64,
    /// Position-independent code keeps the address of the GOT in `%ebx`.
    Bits32 {
        got: ElfAddr,
    },
}

/// An indirect `jmp`, perhaps after an `endbr` and a `mov`.
fn decode_x86(code: &[u8], start: ElfAddr, mode: X86Mode) -> Option<DecodedStub> {
    const BND_PREFIX: u8 = 0xf2;
    const JMP: u8 = 0xff;
    const PUSH: u8 = 0x68;
    // These are the ModR/M bytes of `jmp *disp32`, which is relative to `%rip` in 64-bit code, and `jmp *disp32(%ebx)`.
    const DISPLACEMENT: u8 = 0x25;
    const FROM_EBX: u8 = 0xa3;

    let mut rest = code;
    if let [0xf3, 0x0f, 0x1e, 0xfa | 0xfb, after_endbr @ ..] = rest {
        rest = after_endbr;
    }
    // mold first loads the stub's index, into `%r11d` or `%ecx`.
    if let [0x41, 0xbb, _, _, _, _, after_mov @ ..] | [0xb9, _, _, _, _, after_mov @ ..] = rest {
        rest = after_mov;
    }
    if let [BND_PREFIX, after_prefix @ ..] = rest {
        rest = after_prefix;
    }
    let [JMP, mod_rm, rest @ ..] = rest else {
        return None;
    };
    let (displacement, after_jump) = rest.split_first_chunk()?;
    let displacement = i32::from_le_bytes(*displacement);
    let used = code.len() - after_jump.len();
    let slot = match (*mod_rm, mode) {
        (DISPLACEMENT, X86Mode::Bits64) => start.plus(used as u64).plus(displacement as u64),
        (DISPLACEMENT, X86Mode::Bits32 { .. }) => ElfAddr(u64::from(displacement as u32)),
        (FROM_EBX, X86Mode::Bits32 { got }) => got.plus(displacement as u64),
        _ => return None,
    };
    // A lazy stub goes on with a `push`. The others are padded to 8 or 16 bytes.
    let is_lazy = after_jump.first() == Some(&PUSH);
    let len = if is_lazy || used > 8 { 16 } else { 8 };
    Some(DecodedStub { len, slot })
}

/// `adrp x16, page; ldr x17, [x16, offset]; add; br`, perhaps with `bti c` first and `autia1716` before the branch.
fn decode_aarch64(code: &[u8], start: ElfAddr) -> Option<DecodedStub> {
    const BTI_C: u32 = 0xd503_245f;
    const AUTIA1716: u32 = 0xd503_219f;
    // Each mask leaves out the instruction's immediate operand.
    const ADRP_X16: u32 = 0x9000_0010;
    const ADRP_MASK: u32 = 0x9f00_001f;
    const LDR_X17_X16: u32 = 0xf940_0211;
    const LDR_MASK: u32 = 0xffc0_03ff;

    let adrp_at = if instruction(code, 0)? == BTI_C { 4 } else { 0 };
    let adrp = instruction(code, adrp_at)?;
    let ldr = instruction(code, adrp_at + 4)?;
    if adrp & ADRP_MASK != ADRP_X16 || ldr & LDR_MASK != LDR_X17_X16 {
        return None;
    }
    let own_page = ElfAddr(start.plus(adrp_at as u64).0 & !0xfff);
    let page = own_page.plus((adrp_pages(adrp) << 12) as u64);
    let words_into_page = u64::from((ldr >> 10) & 0xfff);

    let mut len = adrp_at + 16;
    if instruction(code, adrp_at + 12) == Some(AUTIA1716) {
        len += 4;
    }
    Some(DecodedStub {
        len,
        slot: page.plus(words_into_page * 8),
    })
}

fn instruction(code: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*code.get(at..)?.first_chunk()?))
}

/// The operand of an `adrp`: a signed number of 21 bits, which is stored in two parts.
fn adrp_pages(adrp: u32) -> i64 {
    let high = (adrp >> 5) & 0x7_ffff;
    let low = (adrp >> 29) & 3;
    let bits = (high << 2) | low;
    i64::from(((bits << 11) as i32) >> 11)
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: ElfAddr = ElfAddr(0x2000);

    fn decoded(len: usize, slot: u64) -> Option<DecodedStub> {
        let slot = ElfAddr(slot);
        Some(DecodedStub { len, slot })
    }

    #[test]
    fn x86_stubs() {
        let bits32 = X86Mode::Bits32 {
            got: ElfAddr(0x5000),
        };
        for (code, mode, expected) in [
            ("ff251000000068", X86Mode::Bits64, decoded(16, 0x2016)),
            ("ff25100000006690", X86Mode::Bits64, decoded(8, 0x2016)),
            (
                "f30f1efaf2ff2510000000",
                X86Mode::Bits64,
                decoded(16, 0x201b),
            ),
            (
                "41bb01000000ff25f0ffffff",
                X86Mode::Bits64,
                decoded(16, 0x1ffc),
            ),
            ("ffa30c000000", X86Mode::Bits64, None),
            ("ffa30c00000068", bits32, decoded(16, 0x500c)),
            ("ff250c90000068", bits32, decoded(16, 0x900c)),
            ("ff251000", X86Mode::Bits64, None),
        ] {
            assert_eq!(
                decode_x86(&hex::decode(code).unwrap(), START, mode),
                expected,
                "{code}"
            );
        }
    }

    #[test]
    fn aarch64_stubs() {
        for (instructions, expected) in [
            (&[0xb000_0010_u32, 0xf940_0611][..], decoded(16, 0x3008)),
            (&[0xf0ff_fff0, 0xf940_0211], decoded(16, 0x1000)),
            (
                &[0xd503_245f, 0xb000_0010, 0xf940_0611, 0, 0xd503_219f],
                decoded(24, 0x3008),
            ),
            (&[0xb000_0011, 0xf940_0611], None),
        ] {
            let code: Vec<_> = instructions
                .iter()
                .flat_map(|word| word.to_le_bytes())
                .collect();
            assert_eq!(decode_aarch64(&code, START), expected, "{instructions:x?}");
        }
    }
}
