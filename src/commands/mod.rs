//! The command line and the commands.
//!
//! [`cli`] parses the arguments, calls one command, and turns its [`Outcome`] into an exit status. Each command is
//! a module named after it, except [`map`], which runs when no command is given. A command only puts together what
//! the directories above this one provide, and prints the result.
//!
//! No command imports another. What several of them need has a module of its own:
//!
//! - [`inputs`] goes through the recordings and packs that `-i`, `--since` and `--until` choose.
//! - [`planned`] resolves a recording and plans the rewrite that gives stock perf the names.
//! - [`binary_rows`] describes each binary of a process or a recording: where it was found, or why it was not.
//! - [`targets`] turns a selector, such as `--container`, into the processes or cgroups to sample.

mod binary_rows;
pub mod cli;
mod explain;
mod gc;
mod inject;
mod inputs;
mod map;
mod pack;
mod parity;
mod perf;
mod planned;
mod record;
mod report;
mod targets;
mod unpack;
mod watch;

use crate::base::error::{Context, Result};
use crate::sys::atomic::{cannot_write, write_output};
use crate::sys::process::Signals;
use crate::sys::scratch::Scratch;
use serde::Serialize;
use std::process::ExitStatus;

/// How a command that did not fail ended.
pub(crate) enum Outcome {
    Complete,
    /// A binary is missing or a name is unproven, which matters under `--strict`.
    Incomplete,
    /// Our names and perf's differ.
    Mismatch,
    /// We ran another program, such as perf, and exit with the status that it had.
    ChildExited(ExitStatus),
}

impl Outcome {
    fn complete_if(is_complete: bool) -> Self {
        if is_complete {
            Self::Complete
        } else {
            Self::Incomplete
        }
    }
}

/// Writes to standard output. Unlike `print!`, it does not panic if the reader has gone.
fn print(text: &str) -> Result<()> {
    write_output("-".as_ref(), |out| out.write_all(text.as_bytes()))
}

fn print_json(value: &impl Serialize) -> Result<()> {
    let json = serde_json::to_string_pretty(value).context(|| "cannot encode the result".into())?;
    print(&(json + "\n"))
}

fn catch_signals() -> Result<Signals> {
    Signals::catch().context(|| "cannot set up signals".into())
}

/// Makes a directory in `$TMPDIR`, which is removed when the result is dropped.
fn temporary_directory() -> Result<Scratch> {
    let parent = std::env::temp_dir();
    Scratch::new(&parent).context(|| cannot_write(&parent))
}
