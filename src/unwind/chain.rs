//! Ends a call chain at the first caller that cannot be trusted.
//!
//! The kernel takes whatever is in the frame pointer register for a frame. In a function that has not made one, that
//! is an outer function's frame, so that callers are skipped, or any other value, so that they are invented:
//!
//! ```text
//! the stack    main ─► serve ─► parse ─► memchr       parse keeps no frame pointer
//! the chain    main ──────────► parse ─► memchr       memchr's leads to parse, but the next is still serve's
//! we keep               [cut] ─► parse ─► memchr
//! ```

use super::cut::Cut;
use super::rule::within_call;
use crate::base::addr::ProcessAddr;
use crate::perfdata::CpuMode;
use crate::perfdata::recording::frame_layout::FrameState;

/// The default of `kernel.perf_event_max_stack`, at which the kernel ends a chain.
const USUAL_MOST_FRAMES: usize = 127;

/// The code that a chain goes through. An address is where a frame was interrupted, or within the call that it made.
pub(super) trait ChainedCode {
    fn state(&mut self, addr: ProcessAddr) -> FrameState;
    /// Whether a call may end with the byte at `addr`.
    fn may_be_call(&mut self, addr: ProcessAddr) -> bool;
    /// The same, without trusting an address for having been in an earlier chain.
    fn is_call(&mut self, addr: ProcessAddr) -> bool;
    /// Why a chain goes astray in the code at `addr`, whose state is unknown.
    fn cause_at(&mut self, addr: ProcessAddr) -> Cut;
    /// The same for code that has no frame there.
    fn cause_without_frame(&mut self, addr: ProcessAddr) -> Cut;
    /// Whether the code at `addr` is from a JIT whose code is always called by other code.
    fn must_have_caller(&mut self, addr: ProcessAddr) -> bool;
}

/// Drops the frames that cannot be trusted, of those from `first_user` on. If callers are missing, the result says why.
/// `added` has the indexes of the frames that were found without a frame pointer, as from arm64's link register.
#[inline]
pub(super) fn check(
    frames: &mut Vec<(CpuMode, ProcessAddr)>,
    first_user: usize,
    added: &[usize],
    code: &mut impl ChainedCode,
) -> Option<Cut> {
    let mut previous = FrameState::Unknown;
    for index in first_user..frames.len() {
        let (_, addr) = frames[index];
        let state = code.state(addr);
        // A frame does not always lead to a caller. Assembly code may go on to use the register for something else,
        // and a signal handler or a coroutine returns to code that never called it.
        let is_doubtful = matches!(state, FrameState::Unknown | FrameState::Missing);
        if previous == FrameState::Made && is_doubtful && !code.is_call(addr) {
            frames.truncate(index);
            return Some(Cut::NoFramePointer);
        }
        previous = state;
        let next = frames.get(index + 1).map(|&(_, next)| next);
        let cut = match state {
            FrameState::Outermost => None,
            _ if added.contains(&(index + 1)) => continue,
            FrameState::Missing | FrameState::InLinkRegister => {
                Some(code.cause_without_frame(addr))
            }
            // The first frame of a coroutine has a return address of zero. But assembly code that keeps a value in the
            // register may point it at zeros too, and such code is the innermost.
            FrameState::Made
                if index == first_user && next == Some(within_call(ProcessAddr(0))) =>
            {
                Some(Cut::NoFramePointer)
            }
            _ if next == Some(within_call(ProcessAddr(0))) => None,
            FrameState::Made => continue,
            // Nothing speaks against the frame pointer, unless it has led to something other than a call.
            FrameState::Unknown => match next {
                Some(next) if code.may_be_call(next) => continue,
                None if frames.len() >= USUAL_MOST_FRAMES || !code.must_have_caller(addr) => break,
                _ => Some(code.cause_at(addr)),
            },
        };
        frames.truncate(index + 1);
        return cut;
    }
    if frames.len() >= USUAL_MOST_FRAMES {
        return Some(Cut::LongChain);
    }
    // Every frame has a return address, so the kernel would have found one more.
    (previous == FrameState::Made).then_some(Cut::NoFramePointer)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MADE: u64 = 1;
    const MISSING: u64 = 2;
    const LEAF: u64 = 3;
    const START: u64 = 4;
    const UNKNOWN: u64 = 5;
    const JVM: u64 = 6;
    const DATA: u64 = 7;
    const ZERO: u64 = u64::MAX;

    struct Code;

    impl ChainedCode for Code {
        fn state(&mut self, addr: ProcessAddr) -> FrameState {
            match addr.0 {
                MADE => FrameState::Made,
                MISSING => FrameState::Missing,
                LEAF => FrameState::InLinkRegister,
                START => FrameState::Outermost,
                _ => FrameState::Unknown,
            }
        }

        fn may_be_call(&mut self, addr: ProcessAddr) -> bool {
            addr.0 < DATA
        }

        fn is_call(&mut self, addr: ProcessAddr) -> bool {
            self.may_be_call(addr)
        }

        fn cause_at(&mut self, _: ProcessAddr) -> Cut {
            Cut::JitChain
        }

        fn cause_without_frame(&mut self, _: ProcessAddr) -> Cut {
            Cut::NoFramePointer
        }

        fn must_have_caller(&mut self, addr: ProcessAddr) -> bool {
            addr.0 == JVM
        }
    }

    /// How many of these user-space frames are kept, under one in the kernel.
    fn checked(chain: &[u64], added: &[usize]) -> (usize, Option<Cut>) {
        let mut frames = vec![(CpuMode::Kernel, ProcessAddr(MISSING))];
        frames.extend(chain.iter().map(|&addr| (CpuMode::User, ProcessAddr(addr))));
        let cut = check(&mut frames, 1, added, &mut Code);
        (frames.len() - 1, cut)
    }

    #[test]
    fn a_chain_ends_with_the_first_function_that_has_no_frame() {
        let no_frame = Some(Cut::NoFramePointer);
        for (chain, expected) in [
            (&[MADE, MADE, START, DATA][..], (3, None)),
            (&[MADE, MISSING, MADE, START], (2, no_frame)),
            (&[MISSING], (1, no_frame)),
            (&[MADE], (1, no_frame)),
            (&[MADE, DATA, MADE, START], (1, no_frame)),
            (&[MADE, MADE, ZERO], (2, None)),
            (&[MADE, ZERO], (1, no_frame)),
            (&[UNKNOWN, MADE, UNKNOWN], (3, None)),
            (&[MADE, UNKNOWN, DATA, MADE], (2, Some(Cut::JitChain))),
            (&[MADE, JVM], (2, Some(Cut::JitChain))),
            (&[JVM; 126], (126, Some(Cut::LongChain))),
        ] {
            assert_eq!(checked(chain, &[]), expected, "{chain:?}");
        }
    }

    #[test]
    fn a_function_with_no_frame_keeps_only_a_caller_that_was_added() {
        let no_frame = Some(Cut::NoFramePointer);
        assert_eq!(checked(&[LEAF, MADE, START], &[2]), (3, None));
        assert_eq!(checked(&[LEAF, MADE, START], &[]), (1, no_frame));
        assert_eq!(checked(&[LEAF, LEAF, START], &[2]), (2, no_frame));
        assert_eq!(checked(&[MADE, MISSING, MADE, START], &[3]), (4, None));
    }
}
