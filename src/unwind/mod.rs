//! Finds the callers of a sample. A stack that cannot be followed for certain ends with a [`Cut`], and no caller is guessed.
//!
//! [`Callers`] does this for one sample, however its stack was recorded. [`CheckedStacks`] adds up the results for the
//! few samples that stand for a whole recording. Both read binaries through [`KnownBinaries`], which has the unwind
//! `tables` of each. `arch` has what differs between x86-64 and arm64.
//!
//! **A call chain** is what the kernel found by following frame pointers. `layout` works out where in a function the
//! frame pointer is that function's own, with `go_frames` for Go, and `chain` ends the chain at the first frame where it is not. For our
//! own recorder, `skipped` finds the callers that such a chain leaves out, with `go_switch` for Go's system stack.
//!
//! **A copy of the stack** is unwound. For each address, a `rule` says how to get from a frame there to its caller's.
//! It comes from the binary's `tables`, or else from what its instructions show (`untabled`). `finder` chooses between
//! those, and `unwinder` remembers the answers. `walk` then follows the rules from the sampled `registers` outwards,
//! with `frame` taking each step.

mod arch;
mod binaries;
mod callers;
mod chain;
mod checked;
mod cut;
mod finder;
mod frame;
mod go_frames;
mod go_switch;
mod layout;
mod recent;
mod registers;
mod rule;
mod setup;
mod skipped;
mod tables;
mod untabled;
mod unwinder;
mod walk;

pub(crate) use binaries::KnownBinaries;
pub(crate) use callers::{Callers, Frames};
pub(crate) use checked::{CheckedStacks, CutCounts, CutSummary};
pub(crate) use cut::Cut;
