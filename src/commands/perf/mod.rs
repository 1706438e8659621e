//! `perfmap-gen perf`: runs stock perf, and does what it takes for that to show names.
//!
//! What it takes depends on perf's command:
//!
//! | Command | Module | What we do |
//! |---|---|---|
//! | `record`, and that of `sched`, `lock`, `mem`, `c2c` and `trace` | [`record`] | Save snapshots while perf runs, and then inject into its recording |
//! | `top` | [`top`] | Run perf in a mount namespace where it finds our symbol files |
//! | `stat`, `trace` | [`live`] | Only give perf the selection |
//! | `report`, `annotate`, `script`, `trace -i` | [`read`] | Give perf a rewritten copy of the recording |
//! | any other | | Nothing |
//!
//! An [`Invocation`] is a command that observes running processes, and its `Arguments` find and change its options.
//! [`selection`] uses them to turn our selectors, such as `--container`, into perf's own options.

mod canned;
mod cgroups;
mod invocation;
mod live;
mod read;
mod record;
mod selection;
mod top;

use super::Outcome;
use crate::base::error::{Error, Result};
use crate::base::log;
use crate::capture::env::{Env, Settings};
use crate::inject::launch;
use crate::perfdata::command_line::arguments::{Arguments, GlobalOptions};
use crate::perfdata::command_line::options::{READ, SCRIPT, TRACE};
use crate::proc::select::Selector;
use invocation::{Invocation, Tool};
use std::ffi::{OsStr, OsString};

/// The commands and options with which perf shows no function's name.
const SHOW_NO_NAMES: &[&str] = &[
    "bench",
    "buildid-cache",
    "buildid-list",
    "check",
    "config",
    "evlist",
    "help",
    "list",
    "stat",
    "test",
    "version",
    "-h",
    "--help",
    "-v",
    "-vv",
    "--version",
    "--exec-path",
    "--html-path",
    "--list-cmds",
    "--list-opts",
];

/// `words` is perf's command line, without the word `perf`.
pub(super) fn run(
    settings: &Settings,
    selector: Selector,
    mut words: Vec<OsString>,
) -> Result<Outcome> {
    let GlobalOptions {
        words: global,
        buildid_dir,
    } = GlobalOptions::take(&mut words);
    let settings = &Settings {
        buildid_dir: buildid_dir.or(settings.buildid_dir.clone()),
        ..settings.clone()
    };
    let Some((subcommand, words)) = words.split_first() else {
        return Err(Error::usage("perf is given no command")
            .help("add record, top, report, script or annotate"));
    };
    if let Some(perf) = Invocation::parse(&global, subcommand, words) {
        let env = &Env::new(settings)?;
        return match perf.tool {
            Tool::Record | Tool::PresetRecord | Tool::SchedRecord => {
                record::run(env, selector, perf)
            }
            Tool::Top => top::run(env, &selector, perf),
            Tool::Stat | Tool::Trace => live::run(env, &selector, perf),
        };
    }
    if !selector.is_empty() {
        let error = Error::usage(
            "selectors work with perf's `record`, `top`, `stat` and `trace`, and with the `record` of `sched`, \
             `lock`, `mem` and `c2c`",
        );
        return Err(error.help(
            "to filter a recording by container or pod, use `perfmap-gen report --container` or `--pod`",
        ));
    }
    match &*subcommand.to_string_lossy() {
        "trace" => {
            let arguments = Arguments::parse(words.to_vec(), &TRACE);
            read::run(settings, global, subcommand, arguments)
        }
        "report" | "annotate" => {
            let arguments = Arguments::parse(words.to_vec(), &READ);
            read::run(settings, global, subcommand, arguments)
        }
        "script" => {
            let arguments = Arguments::parse(words.to_vec(), &SCRIPT);
            if read::script_reads_a_recording(&arguments) {
                return read::run(settings, global, subcommand, arguments);
            }
            let operand = arguments.operand.unwrap_or_default();
            warn_of_unsupported(&format!("script {}", operand.display()));
            run_unchanged(settings, &global, subcommand, words)
        }
        other => {
            if !SHOW_NO_NAMES.contains(&other) {
                warn_of_unsupported(other);
            }
            run_unchanged(settings, &global, subcommand, words)
        }
    }
}

fn warn_of_unsupported(command: &str) {
    log::warn(format!(
        "perfmap-gen does not understand `perf {command}`, so it runs unchanged and gains no names; \
         run `perfmap-gen inject --in-place` on a recording before perf reads it"
    ));
}

fn run_unchanged(
    settings: &Settings,
    global: &[OsString],
    subcommand: &OsStr,
    words: &[OsString],
) -> Result<Outcome> {
    let env = Env::new(settings)?;
    let mut command = launch::command(&env, global, subcommand, words);
    launch::run(&env, &mut command, None).map(Outcome::ChildExited)
}
