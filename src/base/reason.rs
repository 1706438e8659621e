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
    /// A likely file was found, but nothing could show that it is the mapped one. Unlike a name with the mark
    /// `[unproven]`, it has too little evidence to give any name.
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
    /// perf lost the record of a file that took this one's place.
    LostRecords,
    /// The mapping was gone before anything scanned it.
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
pub(crate) struct StepsTaken {
    /// `--binary`, `--binary-ns` or `--symfs`.
    pub binaries: bool,
    /// `--debug-dir` or debuginfod.
    pub debug_files: bool,
    /// `--debuginfod distro`.
    pub distribution_servers: bool,
    /// Something scanned the recorded processes.
    pub watching: bool,
}

impl Reason {
    /// What the reason says, and the next step.
    fn cause_and_advice(self) -> (&'static str, &'static str) {
        const NAME_IT: &str = "give a copy of the file with --binary, --binary-ns or --symfs, or its container's image with --image";
        const WATCH: &str = "record again with `perfmap-gen perf record`, or run `perfmap-gen watch` beside perf and then inject";
        match self {
            Self::LostRecords => (
                "another file took its place, and perf lost the record of when",
                "record with a larger buffer (-m) or a lower frequency (-F), and without -t, -C, --control or --overwrite",
            ),
            Self::NotMapped => (
                "no mapping holds the address",
                "if perf lost events, record with a larger buffer (-m)",
            ),
            Self::NotFound => ("the binary was not found", NAME_IT),
            Self::Mismatch => ("only a different file was found", NAME_IT),
            Self::Denied => (
                "access to the binary was refused",
                "run with CAP_SYS_PTRACE, CAP_DAC_READ_SEARCH and CAP_CHECKPOINT_RESTORE, or give a copy with --binary",
            ),
            Self::Unproven => (
                "nothing shows that the file found is the mapped one",
                "if you know which file ran, give --binary that one file; a copy needs the same file name, and its names will be marked [unproven]",
            ),
            Self::NotElf => (
                "the mapped file is not a usable ELF file",
                "give an intact copy with --binary",
            ),
            Self::TooLarge => (
                "the file is beyond the size limit",
                "give a copy without its debug sections with --binary",
            ),
            Self::TimedOut => ("its filesystem did not answer", NAME_IT),
            Self::Anonymous => (
                "the code has no file, and no JIT map names it",
                "make the runtime write a perf map or a jitdump",
            ),
            Self::Contested => (
                "the address is contested: the JIT had several functions there, at times that are not known",
                WATCH,
            ),
            Self::Assembly => (
                "the code is precompiled in a .NET assembly",
                "start it with DOTNET_ReadyToRun=0 and DOTNET_PerfMapEnabled=3, so that the JIT compiles and lists that too",
            ),
            Self::SandboxOnly => (
                "the code is in the sandbox's memory, and its ELF file is not there whole",
                "copy the program out of the sandbox and give it with --binary",
            ),
            Self::Ambiguous => (
                "the code does not match one binary clearly",
                "name the right one with --binary",
            ),
            Self::Unobserved => ("the mapping was gone before it could be verified", WATCH),
            Self::OtherMachine => (
                "the recording is from another machine or boot",
                "run `perfmap-gen pack` where it was made, or give its binaries with --symfs or --image",
            ),
            Self::NoSymbol => (
                "no symbol covers the address",
                "give its debug file with --debug-dir, an unstripped build with --binary, or a server with --debuginfod",
            ),
            Self::OtherKernel => (
                "the kernel was another build",
                "give that kernel's --vmlinux or --kallsyms",
            ),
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
        let (_, advice) = self.cause_and_advice();
        advice
    }

    /// The next step for a user who has `taken` some steps already.
    pub(crate) fn next_step(self, taken: StepsTaken) -> &'static str {
        match self {
            Self::NotFound | Self::Mismatch | Self::OtherMachine if taken.binaries => {
                "what you gave does not hold it; give the very build that ran, at the path that it had"
            }
            Self::NoSymbol if taken.debug_files => {
                "its debug file is not in --debug-dir or on the debuginfod servers; get the one with its build ID, or an unstripped build"
            }
            Self::Unobserved if taken.watching => {
                "it lived too briefly to be scanned; make it run for longer"
            }
            Self::Contested if taken.watching => {
                "it was reused between two scans, or before the first; start watching earlier, or use a jitdump, which has exact times"
            }
            _ => self.advice(),
        }
    }

    /// How much it says about what to do, among the reasons for which a place can fail. The others have 0.
    fn specificity(self) -> u8 {
        match self {
            Self::NotFound => 1,
            Self::Mismatch => 2,
            Self::OtherUser => 3,
            Self::Denied => 4,
            Self::Unproven => 5,
            Self::TimedOut => 6,
            Self::TooLarge => 7,
            Self::NotElf => 8,
            _ => 0,
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (cause, _) = self.cause_and_advice();
        f.write_str(cause)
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
    const MOST_ATTEMPTS: usize = 16;

    /// Notes a place that failed. Of several reasons, the one that says most about what to do stays.
    pub fn add(&mut self, reason: Reason, attempt: Attempt) {
        if reason.specificity() > self.reason.specificity() {
            self.reason = reason;
        }
        if self.tried.len() < Self::MOST_ATTEMPTS {
            self.tried.push(attempt);
        }
    }

    /// The miss as it is shown for the file at `path`. [`Reason::Assembly`] is not stored, since a snapshot may hold
    /// only the reasons that its format's version has.
    pub fn shown_for(self, path: &[u8]) -> Self {
        if self.reason == Reason::NotElf && path.ends_with(b".dll") {
            Reason::Assembly.into()
        } else {
            self
        }
    }

    /// The identity of what is mapped, if that was noted.
    pub fn mapped(&self) -> Option<String> {
        let attempt = self
            .tried
            .iter()
            .find(|attempt| attempt.place == Self::MAPPED)?;
        Some(attempt.result.clone())
    }
}

impl From<Reason> for Miss {
    fn from(reason: Reason) -> Self {
        Self {
            reason,
            tried: Vec::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Reason::*;
    use super::*;

    #[test]
    fn the_reason_that_says_most_stays() {
        for (first, second, stays) in [
            (NotFound, Mismatch, Mismatch),
            (Denied, Mismatch, Denied),
            (TooLarge, NotElf, NotElf),
            (Unobserved, NotFound, NotFound),
            (Unobserved, Ambiguous, Unobserved),
        ] {
            let mut miss = Miss::from(first);
            miss.add(
                second,
                Attempt {
                    place: String::new(),
                    result: String::new(),
                },
            );
            assert_eq!(miss.reason, stays);
        }
    }
}
