//! The commands. None imports another.

pub(crate) mod explain;
pub(crate) mod gc;
pub(crate) mod inject;
pub(crate) mod map;
pub(crate) mod pack;
pub(crate) mod parity;
pub(crate) mod perf;
pub(crate) mod record;
pub(crate) mod report;
mod rows;
mod targets;
pub(crate) mod watch;

use crate::error::{Context, Result};
use crate::sys::atomic::write_output;

/// How a command that did not fail ended.
pub(crate) enum Outcome {
    Complete,
    /// Some code has no name, which matters under `--strict`.
    Incomplete,
    /// Our names and perf's differ.
    Mismatch,
    /// As the program that we ran did.
    Like(std::process::ExitStatus),
}

impl Outcome {
    fn complete_if(complete: bool) -> Self {
        if complete { Self::Complete } else { Self::Incomplete }
    }
}

pub(crate) fn print(text: &str) -> Result<()> {
    write_output("-".as_ref(), |out| out.write_all(text.as_bytes()))
}

fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(&(serde_json::to_string_pretty(value).context(|| "cannot encode the result".into())? + "\n"))
}
