//! The commands.

mod capture;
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
pub(crate) mod watch;

use crate::error::{Context, Result};
use crate::sys::atomic::Output;
use std::io::{self, BufWriter, Write};
use std::path::Path;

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

/// Writes a file whole or not at all; `-` is standard output.
fn write_output(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let attempt = || {
        let mut output = Output::open(path)?;
        let mut out = BufWriter::with_capacity(256 << 10, output.file());
        write(&mut out)?;
        out.flush()?;
        drop(out);
        output.finish()
    };
    attempt().context(|| cannot_write(path))
}

/// Whether writing `output` would replace `input`.
fn is_same_file(input: &Path, output: &Path) -> bool {
    !Output::is_stream(output)
        && output.canonicalize().is_ok_and(|output| input.canonicalize().is_ok_and(|input| input == output))
}

fn cannot_write(path: &Path) -> String {
    if path == Path::new("-") {
        "cannot write to standard output".into()
    } else {
        format!("cannot write {}", path.display())
    }
}

pub(crate) fn print(text: &str) -> Result<()> {
    write_output("-".as_ref(), |out| out.write_all(text.as_bytes()))
}

fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(&(serde_json::to_string_pretty(value).context(|| "cannot encode the result".into())? + "\n"))
}
