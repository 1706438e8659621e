//! Rules for code that has no unwind entry, from what its instructions and its runtime show.

use super::arch::Arch;
use super::binaries::PYTHON_TRAMPOLINE;
use super::cut::Cut;
use super::rule::{FramePointerUse, Rule, UnwindRow, ValueRule};
use super::setup::FrameSetup;

/// What is known of the code at an address. Bytes that are not known are left empty.
#[derive(Default)]
pub(super) struct Site<'a> {
    pub function: &'a str,
    pub position: Option<SitePosition>,
    /// The first bytes of the function.
    pub start: Vec<u8>,
    /// The bytes just before the address.
    pub before: Vec<u8>,
    /// The bytes from the address on.
    pub ahead: Vec<u8>,
    /// Whether the frame was interrupted here. If not, the address is where a call of its returns.
    pub was_interrupted: bool,
    /// Whether the code is from a runtime that gives each function a frame.
    pub has_frames: bool,
    /// Where the function sets its frame pointer, if it is Go's.
    pub go_setup: Option<FrameSetup>,
}

#[derive(Clone, Copy)]
pub(super) struct SitePosition {
    /// How far into its function the address is.
    pub offset: u64,
    pub function_size: u64,
}

/// The rule for a site. If that is to follow the frame pointer and it fails, the stack is cut for `cause`.
pub(super) fn rule(arch: Arch, site: &Site<'_>, cause: Cut) -> Rule {
    if arch == Arch::X86
        && site.function.starts_with(PYTHON_TRAMPOLINE)
        && let Some(position) = site.position
        && let Some(row) = python_trampoline(position)
    {
        return Rule::Row(row);
    }
    if let Some(rule) = rule_in_go(arch, site, cause) {
        return rule;
    }
    if site.was_interrupted
        && let Some(rule) = rule_outside_frame(arch, site, cause)
    {
        return rule;
    }
    let pointer_use = if site.position.is_some() && arch.prologue(&site.start).is_some() {
        FramePointerUse::Seen
    } else if site.has_frames {
        FramePointerUse::Usual
    } else {
        FramePointerUse::Unknown
    };
    Rule::FramePointer(pointer_use, cause)
}

/// Go gives a frame pointer to each function that has a frame, so a function that has not set it has pushed nothing.
fn rule_in_go(arch: Arch, site: &Site<'_>, cause: Cut) -> Option<Rule> {
    /// The length of `mov rbp, rsp`, before which only the frame pointer is pushed.
    const AFTER_PUSH: u64 = 3;
    let offset = site.position?.offset;
    match site.go_setup? {
        FrameSetup::At { end, .. } if offset >= end => {
            let is_leaving = site.was_interrupted
                && (arch.is_return(&site.ahead) || arch.ends_with_epilogue(&site.before));
            // On arm64 the link register shows best whether the frame is gone again.
            if is_leaving || arch == Arch::Arm {
                return None;
            }
            Some(Rule::FramePointer(FramePointerUse::Seen, cause))
        }
        _ if !site.was_interrupted => None,
        FrameSetup::None => Some(Rule::Frameless(cause)),
        FrameSetup::At { start, .. } if offset < start => Some(Rule::Frameless(cause)),
        FrameSetup::At { start, end } if end - start == AFTER_PUSH => {
            Some(Rule::Row(arch.frameless(8)))
        }
        FrameSetup::At { .. } | FrameSetup::Doubtful => None,
    }
}

/// The rule for a function that may have been interrupted before it made its frame, or after it took that down.
fn rule_outside_frame(arch: Arch, site: &Site<'_>, cause: Cut) -> Option<Rule> {
    /// A prologue that we cannot see or recognize cannot have set the frame pointer in fewer bytes than this.
    const SHORTEST_PROLOGUE: u64 = 4;
    let is_in_plt = site.function.ends_with("@plt");
    if arch.is_return(&site.ahead) || (is_in_plt && arch.is_plt_frameless(&site.ahead)) {
        return Some(Rule::Row(arch.frameless(0)));
    }
    let doubtful = Rule::FramePointer(FramePointerUse::Unknown, cause);
    if let Some(SitePosition { offset, .. }) = site.position {
        match arch.prologue(&site.start) {
            Some(after_push) if offset < after_push => return Some(Rule::Row(arch.frameless(0))),
            Some(after_push) if offset == after_push => return Some(Rule::Row(arch.frameless(8))),
            None if offset < SHORTEST_PROLOGUE => return Some(doubtful),
            _ => {}
        }
    }
    arch.ends_with_epilogue(&site.before).then_some(doubtful)
}

/// CPython's trampoline makes a frame of 16 bytes, calls the interpreter, drops the frame and returns. Some builds make
/// the frame with `push rbp` and others with `sub rsp, 8`, and either may start with `endbr64`. The size tells which.
fn python_trampoline(position: SitePosition) -> Option<UnwindRow> {
    let arch = Arch::X86;
    let pushes_frame_pointer = match position.function_size {
        8 | 12 => true,
        11 | 15 => false,
        _ => return None,
    };
    // The frame exists in the last 7 bytes, except for the final `ret`.
    let bytes_left = position.function_size.checked_sub(position.offset)?;
    if !(2..=7).contains(&bytes_left) {
        return Some(arch.frameless(0));
    }
    if !pushes_frame_pointer {
        return Some(arch.frameless(8));
    }
    let saved = [
        (arch.fp(), ValueRule::Saved(-16)),
        (arch.link(), ValueRule::Saved(-8)),
    ];
    Some(UnwindRow::new(
        ValueRule::Register(arch.sp(), 16),
        saved,
        arch.link(),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// At each instruction, how far the CFA is above the stack pointer, or 0 for a frame pointer that is surely set.
    fn frames(function: &str, instructions: &str, has_code: bool) -> Vec<Option<i64>> {
        let instructions: Vec<_> = instructions
            .split(' ')
            .map(|bytes| hex::decode(bytes).unwrap())
            .collect();
        let code = instructions.concat();
        let mut found = Vec::new();
        let mut offset = 0;
        for instruction in &instructions {
            let mut site = Site {
                function,
                position: Some(SitePosition {
                    offset: offset as u64,
                    function_size: code.len() as u64,
                }),
                was_interrupted: true,
                ..Site::default()
            };
            if has_code {
                site.start = code.clone();
                site.before = code[..offset].to_vec();
                site.ahead = code[offset..].to_vec();
            }
            found.push(match rule(Arch::X86, &site, Cut::NoTable) {
                Rule::Row(UnwindRow {
                    cfa: ValueRule::Register(7, above),
                    ..
                }) => Some(above),
                Rule::FramePointer(FramePointerUse::Seen, _) => Some(0),
                _ => None,
            });
            offset += instruction.len();
        }
        found
    }

    #[test]
    fn prologues_epilogues_and_trampolines() {
        assert_eq!(
            frames("f", "f30f1efa 55 4889e5 90 5d c3", true),
            [8, 8, 16, 0, 0, 8].map(Some)
        );
        assert_eq!(
            frames("f", "55 4889e5 5d ffe0", true),
            [Some(8), Some(16), Some(0), None]
        );
        assert_eq!(
            frames("f", "4883ec08 ffd1 4883c408 c3", true),
            [None, None, None, Some(8)]
        );
        assert_eq!(
            frames("py::f", "4883ec08 ffd1 4883c408 c3", false),
            [8, 16, 16, 8].map(Some)
        );
        assert_eq!(
            frames("py::f", "f30f1efa 55 4889e5 ffd1 5d c3", false),
            [8, 8, 16, 16, 16, 8].map(Some)
        );
    }
}
