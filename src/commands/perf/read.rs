//! `perfmap-gen perf report`, `annotate` and `script`: perf reads a rewritten copy, and the recording stays as it is.

use super::canned;
use crate::base::error::Result;
use crate::capture::env::{Env, Settings};
use crate::commands::planned::PlannedRecording;
use crate::commands::{Outcome, temporary_directory};
use crate::inject::{Route, launch};
use crate::perfdata::command_line::arguments::Arguments;
use crate::perfdata::command_line::options::{INPUT, SCRIPT_FILE, SYMFS};
use crate::perfdata::recording::Recording;
use crate::sys::scratch::Scratch;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

pub(super) fn run(
    settings: &Settings,
    mut global: Vec<OsString>,
    subcommand: &OsStr,
    mut arguments: Arguments,
) -> Result<Outcome> {
    // We take `--symfs` over. perf would look for that directory inside a live container, and would move its cache
    // there.
    let mut settings = settings.clone();
    if let Some(symfs) = arguments.value(SYMFS) {
        settings.flags.symfs.push(symfs.into());
    }
    arguments.remove(SYMFS);
    let env = Env::new(&settings)?;

    // These are removed when this function returns, which is after perf has ended.
    let mut directories = Vec::new();
    let mut input = arguments.recording_path(INPUT, rustix::stdio::stdin());
    let mut stream_was_whole = Ok(());
    // perf has its own message for a missing file, and may be asked only for its help.
    if input.exists() || input == Path::new("-") {
        let (recording, session) = Recording::open(&input)?;
        let planned = PlannedRecording::new(&env, recording, session, Route::Cache)?;
        stream_was_whole = planned.recording.check_stream_was_whole();
        let needs_no_changes = planned
            .prepared
            .rewrite
            .is_needless_for_perf(&planned.recording);
        if !needs_no_changes || !input.is_file() {
            input = add_directory(&mut directories)?.join("perf.data");
            planned.write_copy(&input)?;
            arguments.set(INPUT, input.as_os_str());
        }
        let summary = planned.prepared.totals.summary(env.debug_advisor());
        if !summary.is_complete() {
            summary.tell(&planned.recording.name);
        }
    }

    if subcommand == "script" && arguments.operand.as_deref().is_some_and(means_report) {
        let ask_exec_path = launch::command(&env, &global, "--exec-path", &[]);
        let directory = add_directory(&mut directories)?;
        global.push(canned::exec_path(&directory, ask_exec_path, &input)?);
    }
    let mut command = launch::command(&env, &global, subcommand, arguments.words());
    let status = launch::run(&env, &mut command, None)?;
    stream_was_whole?;
    Ok(Outcome::ChildExited(status))
}

/// Makes a temporary directory that lives as long as `directories`, and returns its path.
fn add_directory(directories: &mut Vec<Scratch>) -> Result<PathBuf> {
    let directory = temporary_directory()?;
    let path = directory.path().to_owned();
    directories.push(directory);
    Ok(path)
}

/// `perf script` takes the first three letters of `report`, or more, for that word.
fn means_report(word: &OsStr) -> bool {
    word.to_str()
        .is_some_and(|word| word.len() >= 3 && "report".starts_with(word))
}

/// `perf script record NAME` and `perf script NAME` make a recording of their own. Its other forms read one.
pub(super) fn script_reads_a_recording(arguments: &Arguments) -> bool {
    let Some(operand) = &arguments.operand else {
        return true;
    };
    let is_script_file = Path::new(operand)
        .extension()
        .is_some_and(|extension| extension == "py" || extension == "pl");
    is_script_file || means_report(operand) || arguments.has(SCRIPT_FILE)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::perfdata::command_line::options::SCRIPT;

    #[test]
    fn some_forms_of_perf_script_make_their_own_recording() {
        for (line, reads) in [
            ("-F ip,sym", true),
            ("report stackcollapse", true),
            ("rep stackcollapse", true),
            ("mine.py", true),
            ("-s mine argument", true),
            ("record stackcollapse", false),
            ("re stackcollapse", false),
            ("stackcollapse", false),
        ] {
            let arguments = Arguments::parse(line.split(' ').map(Into::into).collect(), &SCRIPT);
            assert_eq!(script_reads_a_recording(&arguments), reads, "{line}");
        }
    }
}
