//! Why an address has no name, and what to do about it.

use serde::{Deserialize, Serialize};
use std::fmt;

/// Why an address has no name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Reason {
    /// No executable mapping holds the address.
    NotMapped,
    /// The mapped file was in none of the places searched.
    NotFound,
    /// Only other files, such as another build, were found.
    Mismatch,
    /// The kernel refused access to the process's files.
    Denied,
    /// A likely file was found, but nothing could show that it is the mapped one.
    Unproven,
    /// The mapped file is not a usable ELF file.
    NotElf,
    /// The file is beyond the size limit.
    TooLarge,
    /// The file's filesystem did not answer.
    TimedOut,
    /// The code has no file, and no JIT map names it.
    Anonymous,
    /// The code is in a sandbox's memory and matches no binary within reach.
    SandboxOnly,
    /// The code matches several binaries, or too little of it is there to tell.
    Ambiguous,
    /// The mapping was gone before anything looked at it.
    Unobserved,
    /// The recording comes from another machine or boot.
    OtherMachine,
    /// The binary was found, but no symbol covers the address.
    NoSymbol,
    /// The kernel symbols at hand are of another build.
    OtherKernel,
    /// The kernel symbols at hand are of another boot, so KASLR may have moved the code.
    OtherBoot,
    /// Kernel addresses read as zero.
    KernelHidden,
    /// perf may have kept a copy in the cache of another user, which may not be read.
    OtherUser,
    /// A JIT had several functions at the address, and nothing shows which was there at the time.
    Contested,
    /// The code was compiled ahead of time into a .NET assembly, which has no ELF symbols.
    Assembly,
    /// Kernel code that came at run time: a seccomp filter, or a module or BPF program that nothing saw.
    UnseenKernelCode,
}

/// The likely cause of an empty recording.
pub(crate) const NO_SAMPLES: &str = "what was recorded was idle, or ended at once. A container's first process is often \
                                     only a shell, so select it with --container, or give the pid that does the work";

/// What the user has done already, and so must not be advised to do.
#[derive(Clone, Copy, Default)]
pub(crate) struct Taken {
    /// `--binary`, `--binary-ns` or `--symfs`.
    pub binaries: bool,
    /// `--debug-dir` or debuginfod.
    pub debug_files: bool,
    /// Something looked at the recorded processes.
    pub watching: bool,
}

impl Reason {
    fn words(self) -> (&'static str, &'static str) {
        const NAME_IT: &str = "give a copy of the file with --binary, --binary-ns or --symfs";
        const WATCH: &str = "record with `perfmap-gen perf record`, or run `perfmap-gen watch` beside perf";
        match self {
            Self::NotMapped => {
                ("no mapping holds the address", "if perf lost events, record with a larger buffer (-m)")
            }
            Self::NotFound => ("the binary was not found", NAME_IT),
            Self::Mismatch => ("only a different file was found", NAME_IT),
            Self::Denied => (
                "access to the binary was refused",
                "run with CAP_SYS_PTRACE, CAP_DAC_READ_SEARCH and CAP_CHECKPOINT_RESTORE, or give a copy with --binary",
            ),
            Self::Unproven => (
                "nothing shows that the file found is the mapped one",
                "if you know that it is, give --binary that one file, under the mapped name",
            ),
            Self::NotElf => ("the mapped file is not a usable ELF file", "give an intact copy with --binary"),
            Self::TooLarge => {
                ("the file is beyond the size limit", "give a copy without its debug sections with --binary")
            }
            Self::TimedOut => ("its filesystem did not answer", NAME_IT),
            Self::Anonymous => {
                ("the code has no file, and no JIT map names it", "make the runtime write a perf map or a jitdump")
            }
            Self::Contested => {
                ("the address is contested: the JIT had several functions there, at times that are not known", WATCH)
            }
            Self::Assembly => (
                "the code is precompiled in a .NET assembly",
                "start it with DOTNET_ReadyToRun=0 and DOTNET_PerfMapEnabled=3, so that the JIT compiles and lists that too",
            ),
            Self::SandboxOnly => (
                "the code is in the sandbox's memory, and its ELF file is not there whole",
                "copy the program out of the sandbox and give it with --binary",
            ),
            Self::Ambiguous => ("the code does not match one binary clearly", "name the right one with --binary"),
            Self::Unobserved => ("the mapping was gone before it could be verified", WATCH),
            Self::OtherMachine => (
                "the recording is from another machine or boot",
                "run `perfmap-gen pack` where it was made, or give its binaries with --symfs",
            ),
            Self::NoSymbol => {
                ("no symbol covers the address", "give the debug file with --debug-dir, or set DEBUGINFOD_URLS")
            }
            Self::OtherKernel => ("the kernel was another build", "give that kernel's --vmlinux or --kallsyms"),
            Self::OtherBoot => (
                "the kernel symbols are from another boot, and KASLR moves the kernel at each boot",
                "give --vmlinux or --kallsyms, which are shifted to the recorded base",
            ),
            Self::OtherUser => (
                "the binary is not here, and perf's cache of the user who recorded may not be read",
                "run this as that user (with sudo), or give a copy of the cache with --buildid-dir",
            ),
            Self::UnseenKernelCode => (
                "the kernel code came at run time: a seccomp filter, or a module or BPF program that nothing saw",
                "a seccomp filter has no name to get; for the others, record with `perfmap-gen perf record`, and without --no-bpf-event",
            ),
            Self::KernelHidden => (
                "kernel addresses read as zero (kernel.kptr_restrict)",
                "record and report with CAP_SYSLOG and with kptr_restrict below 2",
            ),
        }
    }

    /// The one thing to do next.
    pub fn advice(self) -> &'static str {
        self.words().1
    }

    /// The same, for a user who has `taken` some steps already.
    pub(crate) fn next_step(self, taken: Taken) -> &'static str {
        match self {
            Self::NotFound | Self::Mismatch | Self::OtherMachine if taken.binaries => {
                "what you gave does not hold it; `perfmap-gen explain` shows the build ID to look for"
            }
            Self::NoSymbol if taken.debug_files => {
                "no debug file for it is where you said; get the one with its build ID, or an unstripped build"
            }
            Self::Unobserved if taken.watching => "it lived too briefly to be looked at; make it run for longer",
            Self::Contested if taken.watching => {
                "it was reused between two looks, or before the first; start watching earlier, or use a jitdump, which has exact times"
            }
            _ => self.advice(),
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.words().0)
    }
}

impl std::error::Error for Reason {}

/// One place that was tried, and what came of it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Attempt {
    pub place: String,
    pub result: String,
}

/// A mapping whose binary is not available.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Miss {
    pub reason: Reason,
    pub tried: Vec<Attempt>,
}

impl Miss {
    /// The "place" of the entry that gives the identity of what is mapped.
    pub const MAPPED: &str = "what is mapped";

    /// Notes a place that failed. Of several reasons, the one that says most about what to do stays.
    pub fn add(&mut self, reason: Reason, attempt: Attempt) {
        use Reason::*;
        let order = [NotFound, Mismatch, OtherUser, Denied, Unproven, TimedOut, TooLarge, NotElf];
        let weight = |reason| order.iter().position(|&other| other == reason);
        if weight(reason) > weight(self.reason) {
            self.reason = reason;
        }
        if self.tried.len() < 16 {
            self.tried.push(attempt);
        }
    }

    /// The same as it is shown for the file at `path`. A snapshot holds only the reasons of its format's version.
    pub fn shown_for(self, path: &[u8]) -> Self {
        if self.reason == Reason::NotElf && path.ends_with(b".dll") { Reason::Assembly.into() } else { self }
    }

    pub fn mapped(&self) -> Option<String> {
        self.tried.iter().find(|attempt| attempt.place == Self::MAPPED).map(|attempt| attempt.result.clone())
    }
}

impl From<Reason> for Miss {
    fn from(reason: Reason) -> Self {
        Self { reason, tried: Vec::new() }
    }
}
