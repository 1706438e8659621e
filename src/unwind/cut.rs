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
    NoFramePointer,
    JitChain,
    LongChain,
    GoRuntime,
    GoUnrecorded,
}

impl Cut {
    /// The frame that reports show in place of the missing callers.
    pub const LABEL: &str = "[cut]";

    /// Every variant, in the order of their declaration.
    const ALL: [Self; 14] = [
        Self::ShortCopy,
        Self::OtherStack,
        Self::NoTable,
        Self::WrongTable,
        Self::NoBinary,
        Self::Jit,
        Self::TooDeep,
        Self::Unsupported,
        Self::Undelivered,
        Self::NoFramePointer,
        Self::JitChain,
        Self::LongChain,
        Self::GoRuntime,
        Self::GoUnrecorded,
    ];

    /// The reverse of `cut as u32`.
    pub fn from_number(number: u32) -> Option<Self> {
        Self::ALL.get(number as usize).copied()
    }

    /// Whether the code in which the stack ends is to blame.
    pub fn is_caused_by_code(self) -> bool {
        matches!(
            self,
            Self::NoTable
                | Self::WrongTable
                | Self::NoBinary
                | Self::Jit
                | Self::NoFramePointer
                | Self::JitChain
                | Self::GoRuntime
                | Self::GoUnrecorded
        )
    }

    /// The cause, after the `library` in which the stack ends if that is to blame.
    pub fn cause_in(self, library: Option<&str>) -> String {
        match library {
            Some(library) => format!("{library}: {}", self.cause()),
            None => self.cause().into(),
        }
    }

    fn cause(self) -> &'static str {
        match self {
            Self::ShortCopy => "the copy of the stack ends too soon",
            Self::OtherStack => "the callers are on another stack, which was not copied",
            Self::NoTable => {
                "it has no unwind entry there, and no frame pointer that can be checked"
            }
            Self::WrongTable => "its unwind entry leads to no caller",
            Self::NoBinary => "its binary was not found",
            Self::Jit => {
                "the JIT code has no unwind data, and no frame pointer that can be checked"
            }
            Self::TooDeep => "it has more frames than the limit",
            Self::Unsupported => "only 64-bit code on x86-64 and aarch64 is unwound",
            Self::Undelivered => {
                "the thread ended, or the recording did, before its deferred call chain came"
            }
            Self::NoFramePointer => "it keeps no frame pointer there",
            Self::JitChain => "the JIT code's frame pointer leads to no caller",
            Self::LongChain => "the call chain has as many frames as the kernel records",
            Self::GoRuntime | Self::GoUnrecorded => {
                "Go has switched stacks there, or has made no frame"
            }
        }
    }

    /// What the user can do to get whole stacks.
    pub fn next_step(self) -> &'static str {
        match self {
            Self::ShortCopy => {
                "record with a larger one, up to --call-graph dwarf,65528, or with -g if the code keeps frame pointers"
            }
            Self::OtherStack | Self::WrongTable | Self::Unsupported => {
                "record with -g, which follows frame pointers"
            }
            Self::NoTable => "give its debug file, or build it with -fasynchronous-unwind-tables",
            Self::NoBinary => {
                "`perfmap-gen explain -i` says why; from another machine, bring a `perfmap-gen pack`"
            }
            Self::Jit => {
                "record with -g, which follows the runtime's frame pointers; a JVM keeps those only with -XX:+PreserveFramePointer"
            }
            Self::TooDeep => "record with -g, which keeps fewer",
            Self::Undelivered => "record with --call-graph fp, without defer",
            Self::GoRuntime => {
                "record with `perfmap-gen record -g`, which finds the callers that perf misses in Go"
            }
            Self::GoUnrecorded => {
                "nothing gives more of Go's own frames; C code in the program needs DWARF stacks"
            }
            Self::NoFramePointer => "record with --call-graph dwarf, which needs no frame pointers",
            Self::JitChain => {
                "have the runtime keep frame pointers, as a JVM does with -XX:+PreserveFramePointer"
            }
            Self::LongChain => {
                "raise kernel.perf_event_max_stack, or record with --call-graph dwarf,65528"
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cut_is_found_again_by_its_number() {
        for cut in Cut::ALL {
            assert_eq!(Cut::from_number(cut as u32), Some(cut));
        }
        assert_eq!(Cut::from_number(u32::MAX), None);
    }
}
