//! What a finished command printed, and assertions about it.

use super::Names;
use std::os::unix::process::ExitStatusExt;
use std::process::{self, ExitStatus};

/// The status as a shell shows it: the exit code, or 128 plus the number of the fatal signal.
pub(super) fn shell_status(status: ExitStatus) -> i32 {
    status
        .code()
        .unwrap_or_else(|| 128 + status.signal().unwrap())
}

/// A finished command. Each assertion returns it, so that they can be chained.
pub struct Output {
    command: String,
    /// As a shell shows it.
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    pub(super) fn new(command: &str, output: process::Output) -> Self {
        Self {
            command: command.into(),
            status: shell_status(output.status),
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        }
    }

    /// Asserts the exit status.
    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(
            self.status, status,
            "{}\n{:.2000}{}",
            self.command, self.stdout, self.stderr
        );
        self
    }

    /// Asserts that stderr holds `text`.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(
            self.stderr.contains(text),
            "{}\ndoes not say {text:?}:\n{}",
            self.command,
            self.stderr
        );
        self
    }

    /// Asserts that stdout holds `text`.
    #[track_caller]
    pub fn prints(self, text: &str) -> Self {
        assert!(
            self.stdout.contains(text),
            "{}\ndoes not print {text:?}:\n{:.4000}{}",
            self.command,
            self.stdout,
            self.stderr
        );
        self
    }

    /// Reads stdout as that of `perf script -F ip,sym,dso`.
    pub fn names(&self) -> Names {
        Names::parse(&self.stdout)
    }

    /// Reads stdout as one decimal number.
    #[track_caller]
    pub fn number(&self) -> u64 {
        self.stdout.trim().parse().unwrap()
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout)
            .unwrap_or_else(|error| panic!("{}: {error}\n{}", self.command, self.stdout))
    }
}
