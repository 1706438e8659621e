//! What `perf record` writes: a stream on its standard output, or files.

use crate::base::error::{Context, Result};
use crate::base::id::Stamp;
use crate::base::log;
use crate::capture::env::Env;
use crate::inject::Selection;
use crate::inject::stream::{self, Passed};
use crate::perfdata::header;
use crate::perfdata::recording::{MAIN_PART, switched_files};
use crate::sys::atomic::{OutputFile, directory_of};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

/// What came from perf's standard output.
pub(super) enum PipedOutput {
    Nothing,
    PassedOn,
}

/// Copies perf's standard output to ours, and rewrites it on the way if it is a recording.
/// With a `selection`, it leaves out all other processes.
pub(super) fn pass_through(
    env: &Env,
    mut from_perf: impl Read + Send + 'static,
    selection: Option<&Selection>,
    before_batch: &dyn Fn(),
) -> Result<PipedOutput> {
    let mut out = OutputFile::open("-".as_ref()).context(|| "cannot use standard output".into())?;
    let mut start = Vec::new();
    _ = from_perf
        .by_ref()
        .take(header::PIPE_SIZE)
        .read_to_end(&mut start);

    // perf may print something else there, such as its help.
    if !header::is_pipe(&start).unwrap_or(false) {
        copy_unchanged(&start, from_perf, out.file())
            .context(|| "cannot pass perf's output on".into())?;
        if start.is_empty() {
            return Ok(PipedOutput::Nothing);
        }
        return Ok(PipedOutput::PassedOn);
    }

    let subjects = selection.map(Selection::subjects);
    let recording = io::Cursor::new(start).chain(from_perf);
    match stream::run(env, recording, out.file(), subjects, before_batch)? {
        Passed::Fixed(totals) => totals.summary(env.debug_advisor()).tell("the stream"),
        Passed::Unfixed(error) => log::warn_error(&error),
    }
    Ok(PipedOutput::PassedOn)
}

fn copy_unchanged(start: &[u8], mut rest: impl Read, mut out: impl io::Write) -> io::Result<()> {
    out.write_all(start)?;
    io::copy(&mut rest, &mut out)?;
    Ok(())
}

/// The recordings that a perf that started at `since` has written for `-o output`.
/// With `--switch-output` there are several, whose names end in a timestamp.
pub(super) fn files_written_since(output: &Path, since: i64) -> Vec<PathBuf> {
    let mut files = switched_files(directory_of(output));
    files.retain(|path| path.file_stem() == output.file_name());
    files.push(output.to_owned());
    files.retain(|path| was_written_since(path, since));
    files
}

fn was_written_since(recording: &Path, since: i64) -> bool {
    let main_file = if recording.is_dir() {
        recording.join(MAIN_PART)
    } else {
        recording.to_owned()
    };
    let Ok(metadata) = std::fs::metadata(main_file) else {
        return false;
    };
    metadata.is_file() && metadata.len() > 0 && Stamp::from(&metadata).modified >= since
}
