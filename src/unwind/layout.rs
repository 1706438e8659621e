//! Decides where in a function the frame pointer is its own, from its unwind table or else from its instructions.

use super::arch::Arch;
use super::go_frames;
use super::setup::{FrameSetup, epilogues, realigns_stack};
use crate::base::proof::without_mark;
use crate::perfdata::recording::frame_layout::{FrameLayout, FrameState};

/// Go's stacks start in these functions, although its unwind tables give them a caller. The last two start the
/// scheduler's stack afresh, and the goroutine that called them may go on in another thread.
const GO_STACK_STARTS: [&str; 5] = [
    "runtime.goexit",
    "runtime.mstart",
    "runtime.rt0_go",
    "runtime.mcall",
    "runtime.morestack",
];
/// The functions of glibc and musl that call `main` or a thread's function.
const LIBC_STACK_STARTS: [&str; 4] = [
    "__libc_start_call_main",
    "__libc_start_main",
    "libc_start_main_stage2",
    "start_thread",
];
/// A stripped glibc has no names for its two. Each is the function just before one of these, which it exports.
const AFTER_STACK_STARTS: [&str; 2] = ["__libc_start_main", "pthread_create"];

/// A symbol's name without our mark, its version or Go's ending for assembly code.
pub(super) fn bare(function: &str) -> &str {
    let function = without_mark(function);
    let function = function.split('@').next().unwrap_or(function);
    function.trim_end_matches(".abi0")
}

pub(super) fn starts_go_stack(function: &str) -> bool {
    GO_STACK_STARTS.contains(&bare(function))
}

/// Whether a function calls `main` or a thread's function. `next` is the function after it in its binary. The name of
/// a nameless function is `None`.
pub(super) fn starts_c_stack(function: Option<&str>, next: Option<&str>) -> bool {
    match (function, next) {
        (Some(function), _) => LIBC_STACK_STARTS.contains(&bare(function)),
        (None, Some(next)) => AFTER_STACK_STARTS.contains(&bare(next)),
        (None, None) => false,
    }
}

/// The layout of a function that starts a stack. Its own callers are the same in all stacks, so a chain that cannot
/// follow them lacks nothing.
pub(super) fn as_stack_start(layout: FrameLayout) -> FrameLayout {
    let mut start = FrameLayout::throughout(FrameState::Outermost);
    for &(offset, state) in layout.changes() {
        match state {
            FrameState::Made => start.set_from(offset, state),
            _ => start.set_from(offset, FrameState::Outermost),
        }
    }
    start
}

/// The layout of a function that has no unwind entry.
pub(super) fn from_code(arch: Arch, code: &[u8], is_go: bool) -> FrameLayout {
    let without_frame = match arch {
        Arch::X86 => FrameState::Missing,
        Arch::Arm => FrameState::InLinkRegister,
    };
    let mut layout = FrameLayout::throughout(without_frame);
    let made_from = match FrameSetup::find(arch, code) {
        FrameSetup::None => return layout,
        FrameSetup::Doubtful => return FrameLayout::default(),
        FrameSetup::At { start, .. }
            if arch == Arch::X86 && realigns_stack(&code[..start as usize]) =>
        {
            return layout;
        }
        FrameSetup::At { end, .. } => end,
    };
    layout.set_from(made_from, FrameState::Made);
    let mut gaps = epilogues(arch, code);
    if is_go && arch == Arch::X86 {
        gaps.extend(go_frames::gaps(code, made_from));
        gaps.sort_by_key(|gap| gap.start);
    }
    let mut passed = made_from;
    for gap in gaps {
        if gap.start >= passed {
            layout.set_from(gap.start, without_frame);
            layout.set_from(gap.end, FrameState::Made);
            passed = gap.end;
        }
    }
    layout
}

/// Corrects what an arm64 table says. It shows where the frame pointer has been saved, but not whether the function
/// then sets its own.
pub(super) fn with_arm_setup(by_table: FrameLayout, code: &[u8]) -> FrameLayout {
    let setup = FrameSetup::find(Arch::Arm, code);
    let mut layout = FrameLayout::default();
    for &(offset, state) in by_table.changes() {
        match (state, setup) {
            (FrameState::Made, FrameSetup::At { end, .. }) if offset < end => {
                layout.set_from(offset, FrameState::InLinkRegister);
                layout.set_from(end, FrameState::Made);
            }
            (FrameState::Made, FrameSetup::None) => layout.set_from(offset, FrameState::Missing),
            _ => layout.set_from(offset, state),
        }
    }
    layout
}

#[cfg(test)]
mod tests {
    use super::*;
    use FrameState::*;

    fn code(instructions: &str) -> Vec<u8> {
        hex::decode(instructions.replace(' ', "")).unwrap()
    }

    #[test]
    fn without_a_table_the_frame_lasts_from_the_prologue_to_each_epilogue() {
        let changes = |instructions| {
            from_code(Arch::X86, &code(instructions), false)
                .changes()
                .to_vec()
        };
        assert_eq!(
            changes("55 4889e5 90 5d c3 90"),
            [(0, Missing), (4, Made), (6, Missing), (7, Made)]
        );
        assert_eq!(changes("4883ec08 ffd1 4883c408 c3"), [(0, Missing)]);
        assert_eq!(changes("55 53 4889e5"), []);
        assert_eq!(changes("41ff72f8 55 4889e5 c9 498d62f8 c3"), [(0, Missing)]);
    }

    #[test]
    fn on_arm_saving_the_frame_pointer_is_not_yet_setting_it() {
        let mut by_table = FrameLayout::throughout(InLinkRegister);
        by_table.set_from(4, Made);
        let changes = |instructions| {
            let layout = with_arm_setup(by_table.clone(), &code(instructions));
            layout.changes().to_vec()
        };
        assert_eq!(
            changes("fd7bbfa9 1f2003d5 fd030091"),
            [(0, InLinkRegister), (12, Made)]
        );
        assert_eq!(
            changes("fd7bbfa9 1f2003d5"),
            [(0, InLinkRegister), (4, Missing)]
        );
    }

    #[test]
    fn the_start_of_a_stack_is_known_by_its_name_or_by_its_place() {
        assert!(starts_c_stack(Some("start_thread [unproven]"), None));
        assert!(starts_c_stack(None, Some("pthread_create@@GLIBC_2.34")));
        assert!(!starts_c_stack(Some("qsort"), Some("pthread_create")));
        assert!(!starts_c_stack(None, Some("qsort")));
        assert!(starts_go_stack("runtime.goexit.abi0") && !starts_go_stack("runtime.goexit0"));
    }
}
