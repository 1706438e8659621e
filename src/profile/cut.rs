//! Why a stack lacks its outer callers.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Cut {
    ShortCopy,
    OtherStack,
    NoTable,
    WrongTable,
    NoBinary,
    Jit,
    TooDeep,
    Unsupported,
    Undelivered,
}

impl Cut {
    /// What stands for the missing callers.
    pub const LABEL: &str = "[cut]";
    /// In the order of their numbers.
    pub(super) const ALL: [Self; 9] = {
        use Cut::*;
        [ShortCopy, OtherStack, NoTable, WrongTable, NoBinary, Jit, TooDeep, Unsupported, Undelivered]
    };

    /// Whether the code where the stack ends is to blame.
    pub fn is_of_code(self) -> bool {
        matches!(self, Self::NoTable | Self::WrongTable | Self::NoBinary | Self::Jit)
    }

    /// The cause and the cure.
    pub fn words(self) -> (&'static str, &'static str) {
        const USE_FP: &str = "record with -g, which follows frame pointers";
        match self {
            Self::ShortCopy => (
                "the copy of the stack ends too soon",
                "record with a larger one, up to --call-graph dwarf,65528, or with -g",
            ),
            Self::OtherStack => ("the callers are on another stack, which was not copied", USE_FP),
            Self::NoTable => (
                "it has no unwind entry there, and no frame pointer that can be checked",
                "give its debug file, or build it with -fasynchronous-unwind-tables",
            ),
            Self::WrongTable => ("its unwind entry leads to no caller", USE_FP),
            Self::NoBinary => ("its binary was not found", "`perfmap-gen explain -i` says why"),
            Self::Jit => (
                "the JIT code has no unwind data, and no frame pointer that can be checked",
                "have the runtime write a jitdump, or start a JVM with -XX:+PreserveFramePointer",
            ),
            Self::TooDeep => ("it has more frames than the limit", "record with -g, which keeps fewer"),
            Self::Unsupported => ("only 64-bit code on x86-64 and aarch64 is unwound", USE_FP),
            Self::Undelivered => (
                "the thread ended, or the recording did, before its deferred call chain came",
                "record with --call-graph fp, without defer",
            ),
        }
    }
}
