//! `perfmap-gen inject`: rewrites a recording's mapping records so that stock perf finds the names.

use super::Outcome;
use super::inputs::{Inputs, Purpose};
use super::planned::{PlannedRecording, print_summary};
use super::{catch_signals, print_json};
use crate::base::error::{Context, Error, ErrorKind, Result};
use crate::base::log;
use crate::base::text::count;
use crate::capture::env::Env;
use crate::capture::evidence::Resolvers;
use crate::capture::evidence::check_named_files;
use crate::inject::Totals;
use crate::inject::stream::{self, Passed};
use crate::inject::write::{self, Rewrite};
use crate::inject::{self, Route};
use crate::perfdata::recording::{Input, Recording};
use crate::sys::atomic::{OutputFile, cannot_write, is_same_file};
use std::io;
use std::io::Read;
use std::path::Path;
use std::time::Duration;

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

/// How long a stream may take to end after Ctrl-C, which ends its perf too.
const STREAM_GRACE: Duration = Duration::from_secs(2);

/// The one recording to rewrite, or `None` if each of several is to be rewritten in place.
fn single_input<'a>(inputs: &'a Inputs, output: Option<&Path>) -> Result<Option<&'a Path>> {
    match inputs.single() {
        Some(input) if inputs.span.is_none() => Ok(Some(input)),
        _ if output.is_some() => Err(Error::usage(
            "-o takes one recording, with no --since or --until",
        )
        .help("give --in-place, or put several recordings in one file with `perfmap-gen pack`")),
        _ => {
            for path in &inputs.paths {
                Destination::choose(path, None)?;
            }
            Ok(None)
        }
    }
}

pub(super) fn run(
    env: &Env,
    inputs: &Inputs,
    output: Option<&Path>,
    mode: InjectMode,
    json: bool,
) -> Result<Outcome> {
    let Some(input) = single_input(inputs, output)? else {
        return inject_each(env, inputs, mode, json);
    };
    let summary = match Destination::choose(input, output)? {
        Destination::InPlace => inject::in_place(
            &mut Resolvers::new(env),
            input,
            mode.route(),
            None,
            |resolver| check_named_files(env, resolver),
        )?,
        Destination::CopyTo(output) => {
            let totals = inject_into_copy(env, input, output, mode)?;
            // A pipe cannot be read a second time.
            if OutputFile::is_stream(input) && !OutputFile::is_stream(output) {
                totals.summary(env.advisor_to_inject(output))
            } else {
                totals.summary(env.debug_advisor())
            }
        }
    };
    print_summary(&summary, output.unwrap_or(input), json)?;
    Ok(Outcome::complete_if(summary.is_complete()))
}

/// Rewrites several recordings in place, and gives one summary for them all.
fn inject_each(env: &Env, inputs: &Inputs, mode: InjectMode, json: bool) -> Result<Outcome> {
    let mut totals = Totals::default();
    let tally = inputs.for_each(env, Purpose::Rewrite, |input| {
        let prepared = inject::prepare(env, input.recording, input.resolver, mode.route(), None)?;
        write::check_closed(env, input.path)?;
        write::in_place(input.recording, &prepared.rewrite, input.path)?;
        log::debug(format!("injected {}", input.path.display()));
        totals.merge(prepared.totals);
        Ok(())
    })?;
    let summary = totals.summary(env.debug_advisor());
    if json {
        print_json(&summary)?;
    } else if tally.used > 0 {
        summary.tell(&format!(
            "{} ({})",
            inputs.name(),
            count(tally.used, "recording")
        ));
    } else if let Err(nothing) = inputs.check_some_were_used(&tally) {
        // A job from cron may well find that there is nothing new.
        log::info(nothing.message);
    }
    tally.named_files?;
    tally.all_were_whole?;
    Ok(Outcome::complete_if(
        summary.is_complete() && !tally.has_gaps,
    ))
}

fn inject_into_copy(env: &Env, input: &Path, output: &Path, mode: InjectMode) -> Result<Totals> {
    let (recording, session) = match Input::open(input)? {
        Input::Stream(rest, start) if mode == InjectMode::Auto => {
            return inject_into_stream(env, io::Cursor::new(start).chain(rest), output);
        }
        input => input.stored()?,
    };
    let planned = PlannedRecording::new(env, recording, session, mode.route())?;
    planned.write_copy(output)?;
    planned.recording.check_stream_was_whole()?;
    Ok(planned.prepared.totals)
}

/// Rewrites a pipe-mode recording while it arrives.
fn inject_into_stream(
    env: &Env,
    input: impl Read + Send + 'static,
    output: &Path,
) -> Result<Totals> {
    let mut out = OutputFile::open(output).context(|| cannot_write(output))?;
    let signals = catch_signals()?;
    let passed = std::thread::scope(|scope| {
        let _interruptible = signals
            .end_at_next_request(scope, STREAM_GRACE, || ())
            .context(|| "cannot set up signals".into())?;
        stream::run(env, input, out.file(), None, &|| ())
    });
    // A stream cannot be read again, so what has been written is the only copy and is kept even after an error.
    let is_out_of_space = matches!(&passed, Err(error) if error.kind == ErrorKind::NoSpace);
    if !is_out_of_space {
        out.finish().context(|| cannot_write(output))?;
    }
    match passed? {
        Passed::Fixed(totals) => Ok(*totals),
        Passed::Unfixed(error) => Err(error),
    }
}

/// `inject --undo`: writes the recording as perf left it.
pub(super) fn undo(env: &Env, inputs: &Inputs, output: Option<&Path>) -> Result<Outcome> {
    if let Some(input) = single_input(inputs, output)? {
        let destination = Destination::choose(input, output)?;
        let (recording, _) = Recording::open(input)?;
        undo_one(env, input, &recording, destination)?;
        recording.check_stream_was_whole()?;
    } else {
        let tally = inputs.for_each(env, Purpose::Rewrite, |input| {
            undo_one(env, input.path, input.recording, Destination::InPlace)
        })?;
        tally.all_were_whole?;
    }
    Ok(Outcome::Complete)
}

fn undo_one(
    env: &Env,
    input: &Path,
    recording: &Recording,
    destination: Destination<'_>,
) -> Result<()> {
    if recording.appendix.is_empty() {
        log::warn(format!(
            "{} has not been injected, so there is nothing to undo",
            recording.name
        ));
    }
    // Opening a recording restores perf's own records, so an empty rewrite gives the original.
    let no_changes = Rewrite::default();
    match destination {
        Destination::CopyTo(output) => write::to(recording, &no_changes, output),
        Destination::InPlace => {
            write::check_closed(env, input)?;
            write::in_place(recording, &no_changes, input)
        }
    }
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
