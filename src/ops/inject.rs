//! `perfmap-gen inject`: rewrites a recording's mapping records so that stock perf finds the names.

use super::{Outcome, print_json};
use crate::env::Env;
use crate::error::{Context, Error, ErrorKind, Result};
use crate::evidence::{self, check_named_files};
use crate::recording::Input;
use crate::stock_perf::{self, Prepared, Route, stream, write};
use crate::sys::atomic::{Output, cannot_write, is_same_file};
use std::path::Path;

/// How perf gets the names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Mode {
    /// Through its build-ID cache: names, libraries, source lines, annotate and DWARF stacks
    #[default]
    Auto,
    /// Through /tmp/perf-PID.map: names only
    Map,
}

/// `output` is `None` for `--in-place`.
pub(crate) fn run(env: &Env, input: &Path, output: Option<&Path>, mode: Mode, json: bool) -> Result<Outcome> {
    let route = if mode == Mode::Map { Route::MapFile } else { Route::Cache };
    let summary = match output.filter(|path| !is_same_file(input, path)) {
        None if Output::is_stream(input) => {
            return Err(
                Error::usage("a stream cannot be rewritten in place").help("give -o FILE, or -o - for standard output")
            );
        }
        None => stock_perf::in_place(env, input, route, |replay| check_named_files(env, replay))?,
        Some(output) => match Input::open(input)? {
            Input::Stream(file, header) if mode == Mode::Auto => {
                let mut out = Output::open(output).context(|| cannot_write(output))?;
                let summary = stream::run(env, &header, file, out.file(), &|| ());
                // What has passed is all there is of the recording.
                if summary.as_ref().err().is_none_or(|error| error.kind != ErrorKind::NoSpace) {
                    out.finish().context(|| cannot_write(output))?;
                }
                summary?
            }
            input => {
                let (recording, session) = input.stored()?;
                let replay = evidence::replay(env, session);
                let Prepared { edits, summary, .. } = stock_perf::prepare(env, &recording, &replay, route)?;
                check_named_files(env, &replay)?;
                write::to(&recording, &edits, output).map(|()| summary)?
            }
        },
    };
    if json && !output.is_some_and(Output::is_stream) {
        print_json(&summary)?;
    } else {
        summary.tell(&output.unwrap_or(input).display().to_string());
    }
    Ok(Outcome::complete_if(summary.is_complete()))
}
