//! The places in Go's code for x86-64, besides prologues and epilogues, where the frame pointer is not a function's own.

use super::go_switch::CALL_SIZE;
use memchr::memmem;
use std::ops::Range;

/// These two have no prologue. Their caller points the frame pointer just below their return address, which gives
/// them a frame.
pub(super) const FRAMED_BY_CALLER: [&str; 2] = ["runtime.duffzero", "runtime.duffcopy"];

/// The ranges in a function's `code`, whose prologue ends at `made_from`.
pub(super) fn gaps(code: &[u8], made_from: u64) -> Vec<Range<u64>> {
    let mut gaps = around_duff_calls(code);
    if let Some(start) = stack_growth(code, made_from) {
        gaps.push(start..code.len() as u64);
    }
    gaps
}

/// The call of one of [`FRAMED_BY_CALLER`] and the instruction after it, in which the frame pointer is the callee's.
/// Each range is only its instruction's first byte, since the call's last one stands for a call that is under way.
fn around_duff_calls(code: &[u8]) -> Vec<Range<u64>> {
    /// `lea rbp, [rsp - 16]`, and the first byte of a call.
    const BEFORE: &[u8] = b"\x48\x8d\x6c\x24\xf0\xe8";
    let mut gaps = Vec::new();
    for at in memmem::find_iter(code, BEFORE) {
        let call = (at + BEFORE.len() - 1) as u64;
        let after = call + CALL_SIZE as u64;
        gaps.extend([call..call + 1, after..after + 1]);
    }
    gaps
}

/// Where a function goes, before it makes its frame, if the stack is too small for that. Go puts that code last.
fn stack_growth(code: &[u8], made_from: u64) -> Option<u64> {
    for at in 0..made_from {
        // These are the two forms of `jbe`.
        let (size, distance) = match *code.get(at as usize..)? {
            [0x76, distance, ..] => (2, i64::from(distance.cast_signed())),
            [0x0f, 0x86, a, b, c, d, ..] => (6, i64::from(i32::from_le_bytes([a, b, c, d]))),
            _ => continue,
        };
        let target = (at + size).wrapping_add_signed(distance);
        if (made_from..code.len() as u64).contains(&target) {
            return Some(target);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stack_s_growth_and_both_sides_of_a_duff_call_are_gaps() {
        for (instructions, made_from, expected) in [
            (
                "493b6610 7606 55 4889e5 5d c3 e800000000 ebed",
                10,
                &[(12, 19)][..],
            ),
            ("0f8606000000 55 4889e5 5d c3 e800000000", 10, &[(12, 17)]),
            ("55 4889e5 7601 90 5d c3", 4, &[]),
            (
                "55 4889e5 488d6c24f0 e800000000 488b6d00",
                4,
                &[(9, 10), (14, 15)],
            ),
        ] {
            let code = hex::decode(instructions.replace(' ', "")).unwrap();
            let found = gaps(&code, made_from);
            let found = Vec::from_iter(found.iter().map(|gap| (gap.start, gap.end)));
            assert_eq!(found, expected, "{instructions}");
        }
    }
}
