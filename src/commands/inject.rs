//! `perfmap-gen inject`: rewrites a recording's mapping records so that stock perf finds the names.

use super::Outcome;
use super::planned::{PlannedRecording, print_summary};
use crate::base::error::{Context, Error, ErrorKind, Result};
use crate::base::log;
use crate::capture::env::Env;
use crate::capture::evidence::check_named_files;
use crate::inject::stream::{self, Passed};
use crate::inject::write::{self, Rewrite};
use crate::inject::{self, Route, Summary};
use crate::perfdata::recording::{Input, Recording};
use crate::sys::atomic::{OutputFile, cannot_write, is_same_file};
use std::io::Read;
use std::path::Path;

/// How perf gets the names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum InjectMode {
    /// Through its build-ID cache, which gives names, libraries, source lines, annotate and DWARF stacks
    #[default]
    Auto,
    /// Through /tmp/perf-PID.map, which gives names only
    Map,
}

impl InjectMode {
    fn route(self) -> Route<'static> {
        match self {
            Self::Auto => Route::Cache,
            Self::Map => Route::MapFile,
        }
    }
}

/// Where the rewritten recording goes.
#[derive(Debug, PartialEq, Eq)]
enum Destination<'a> {
    InPlace,
    CopyTo(&'a Path),
}

impl<'a> Destination<'a> {
    /// `output` is `None` for `--in-place`. An output that is the input itself means the same.
    fn choose(input: &Path, output: Option<&'a Path>) -> Result<Self> {
        if let Some(output) = output
            && !is_same_file(input, output)
        {
            return Ok(Self::CopyTo(output));
        }
        if OutputFile::is_stream(input) {
            return Err(Error::usage("a stream cannot be rewritten in place")
                .help("give -o FILE, or -o - for standard output"));
        }
        Ok(Self::InPlace)
    }
}

pub(super) fn run(
    env: &Env,
    input: &Path,
    output: Option<&Path>,
    mode: InjectMode,
    json: bool,
) -> Result<Outcome> {
    let summary = match Destination::choose(input, output)? {
        Destination::InPlace => inject::in_place(env, input, mode.route(), None, |resolver| {
            check_named_files(env, resolver)
        })?,
        Destination::CopyTo(output) => {
            let summary = inject_into_copy(env, input, output, mode)?;
            // A pipe cannot be read a second time.
            if OutputFile::is_stream(input) && !OutputFile::is_stream(output) {
                summary.advising_to_inject(env, output)
            } else {
                summary
            }
        }
    };
    print_summary(&summary, output.unwrap_or(input), json)?;
    Ok(Outcome::complete_if(summary.is_complete()))
}

fn inject_into_copy(env: &Env, input: &Path, output: &Path, mode: InjectMode) -> Result<Summary> {
    let (recording, session) = match Input::open(input)? {
        Input::Stream(rest, start) if mode == InjectMode::Auto => {
            return inject_into_stream(env, start.as_slice().chain(rest), output);
        }
        input => input.stored()?,
    };
    let planned = PlannedRecording::new(env, recording, session, mode.route(), None)?;
    planned.write_copy(output)?;
    planned.recording.check_stream_was_whole()?;
    Ok(planned.prepared.summary)
}

/// Rewrites a pipe-mode recording while it arrives.
fn inject_into_stream(env: &Env, input: impl Read, output: &Path) -> Result<Summary> {
    let mut out = OutputFile::open(output).context(|| cannot_write(output))?;
    let passed = stream::run(env, input, out.file(), None, &|| ());
    // A stream cannot be read again, so what has been written is the only copy and is kept even after an error.
    let is_out_of_space = matches!(&passed, Err(error) if error.kind == ErrorKind::NoSpace);
    if !is_out_of_space {
        out.finish().context(|| cannot_write(output))?;
    }
    match passed? {
        Passed::Fixed(summary) => Ok(*summary),
        Passed::Unfixed(error) => Err(error),
    }
}

/// `inject --undo`: writes the recording as perf left it.
pub(super) fn undo(env: &Env, input: &Path, output: Option<&Path>) -> Result<Outcome> {
    let destination = Destination::choose(input, output)?;
    let (recording, _) = Recording::open(input)?;
    if recording.appendix.is_empty() {
        log::warn(format!(
            "{} has not been injected, so there is nothing to undo",
            recording.name
        ));
    }
    // Opening a recording restores perf's own records, so an empty rewrite gives the original.
    let no_changes = Rewrite::default();
    match destination {
        Destination::CopyTo(output) => write::to(&recording, &no_changes, output)?,
        Destination::InPlace => {
            write::check_closed(env, input)?;
            write::in_place(&recording, &no_changes, input)?;
        }
    }
    recording.check_stream_was_whole()?;
    Ok(Outcome::Complete)
}

#[cfg(test)]
mod tests {
    use super::Destination::*;
    use super::*;

    #[test]
    fn an_output_that_is_the_input_means_in_place() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let file = file.path();
        let other = Path::new("other.data");
        let stream = Path::new("-");
        for (input, output, expected) in [
            (file, None, Some(InPlace)),
            (file, Some(file), Some(InPlace)),
            (file, Some(other), Some(CopyTo(other))),
            (stream, Some(other), Some(CopyTo(other))),
            (stream, None, None),
        ] {
            assert_eq!(Destination::choose(input, output).ok(), expected);
        }
    }
}
