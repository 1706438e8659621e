//! Makes each of perf's events sample exactly some cgroups.
//!
//! Each command has its own way, and that of `record` and `top` takes the most work. There perf gives the Nth cgroup of
//! its list to the Nth event, and lets any event beyond the list sample the whole machine. So two events in two cgroups
//! take `-e a,b -e a,b -G x,x,y,y`. To write that list we need the number of events, which perf counts after it has
//! expanded wildcards, groups and the events of hybrid CPUs.

use super::invocation::{Invocation, Tool};
use crate::base::error::{Context, Error, Result};
use crate::capture::env::Env;
use crate::inject::launch;
use crate::perfdata::command_line::arguments::Arguments;
use crate::perfdata::command_line::options::{EVENT, PER_THREAD, PFM_EVENTS};
use std::ffi::{OsStr, OsString};
use std::iter::repeat_n;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Output, Stdio};

/// More events than the descriptors of any machine allow for.
const MOST_EVENTS: usize = 1 << 14;

/// How many lines of perf's own message an error repeats.
const MOST_QUOTED_LINES: usize = 6;

/// Why a command cannot be limited to these cgroups, if it cannot.
pub(super) fn obstacle(perf: &Invocation, cgroups: &[PathBuf]) -> Option<&'static str> {
    // perf splits its list at commas, and `stat` takes a name with any of the others for a regular expression.
    let special: &[u8] = match perf.tool {
        Tool::Stat => b",{}[]()|*+?^$",
        _ => b",",
    };
    if cgroups.iter().any(|name| has_any_of(name, special)) {
        return Some("perf would misread a character in the cgroup's name");
    }
    match perf.tool {
        Tool::Stat if perf.arguments.has(PER_THREAD) => {
            Some("perf cannot count the threads of a cgroup apart")
        }
        Tool::Trace | Tool::PresetRecord | Tool::SchedRecord if cgroups.len() > 1 => Some(
            "this command of perf takes only one cgroup, so select one container or cgroup to cover it",
        ),
        _ => None,
    }
}

fn has_any_of(name: &Path, characters: &[u8]) -> bool {
    let bytes = name.as_os_str().as_bytes();
    bytes.iter().any(|byte| characters.contains(byte))
}

/// Adds the options that limit every event to these cgroups, for which there is no [`obstacle`].
pub(super) fn limit_to(env: &Env, perf: &mut Invocation, cgroups: &[PathBuf]) -> Result<()> {
    let arguments = &mut perf.arguments;
    match perf.tool {
        Tool::Record | Tool::Top => repeat_events(env, &perf.global, arguments, cgroups)?,
        // The command's own events come before the user's, and a single cgroup goes to all the events before it.
        Tool::PresetRecord | Tool::SchedRecord => arguments.add(cgroup_options(cgroups, 1)),
        // `trace` adds its own events last. Only a cgroup that comes before every event goes to those too.
        Tool::Trace => arguments.add_first(cgroup_options(cgroups, 1)),
        // `--cgroup` would miss the default events, and those of `-d` and `-M`.
        Tool::Stat => {
            let [all_cpus, _, names] = cgroup_options(cgroups, 1);
            arguments.add_first([all_cpus, "--for-each-cgroup".into(), names]);
        }
    }
    Ok(())
}

/// Gives each cgroup a copy of the events, with their filters.
fn repeat_events(
    env: &Env,
    global: &[OsString],
    arguments: &mut Arguments,
    cgroups: &[PathBuf],
) -> Result<()> {
    if !arguments.has_any(&[EVENT, PFM_EVENTS]) {
        arguments.add(["--event".into(), "cycles".into()]);
    }
    let event_options = arguments.event_options();
    // perf gives a single cgroup to all the events, however many they are.
    let event_count = if cgroups.len() > 1 {
        count_events(env, global, &event_options)?
    } else {
        1
    };
    let mut added = Vec::new();
    for _ in 1..cgroups.len() {
        added.extend_from_slice(&event_options);
    }
    added.extend(cgroup_options(cgroups, event_count));
    arguments.add(added);
    Ok(())
}

/// The options that give each of `cgroups` to `event_count` events in turn.
fn cgroup_options(cgroups: &[PathBuf], event_count: usize) -> [OsString; 3] {
    let mut names: Vec<&OsStr> = Vec::new();
    for cgroup in cgroups {
        names.extend(repeat_n(cgroup.as_os_str(), event_count));
    }
    [
        "--all-cpus".into(),
        "--cgroup".into(),
        names.join(",".as_ref()),
    ]
}

/// How many events perf makes of these options.
///
/// Only perf knows, and it does not say. But it refuses a list with more cgroups than it has events, so we search for
/// the longest list that it accepts.
fn count_events(env: &Env, global: &[OsString], event_options: &[OsString]) -> Result<usize> {
    let first = dry_run(env, global, event_options, 1)?;
    if !first.status.success() {
        return Err(refused_events(&first.stderr));
    }
    let count = largest_accepted(|cgroup_count| {
        let output = dry_run(env, global, event_options, cgroup_count)?;
        Ok(output.status.success())
    })?;
    if count >= MOST_EVENTS {
        return Err(Error::new(
            "perf does not say how many events it makes, so some might sample the whole machine",
        )
        .help("select one container or cgroup, or use `perfmap-gen record`"));
    }
    Ok(count)
}

/// Runs `perf record --dry-run` with these events and a list of `cgroup_count` cgroups.
fn dry_run(
    env: &Env,
    global: &[OsString],
    event_options: &[OsString],
    cgroup_count: usize,
) -> Result<Output> {
    let mut options = vec!["--dry-run".into()];
    options.extend_from_slice(event_options);
    // Nothing is sampled, so any cgroup will do, and the top of the hierarchy has the shortest name.
    options.extend(cgroup_options(&[".".into()], cgroup_count));
    let mut command = launch::command(env, global, "record", &options);
    command
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::piped());
    launch::spawn(env, &mut command, None)?
        .wait_with_output()
        .context(|| "cannot wait for perf".into())
}

fn refused_events(perf_stderr: &[u8]) -> Error {
    let perf_stderr = String::from_utf8_lossy(perf_stderr);
    let lines = perf_stderr.lines().filter(|line| !line.trim().is_empty());
    let mut error = Error::new("perf does not accept the events:");
    for line in lines.take(MOST_QUOTED_LINES) {
        error = error.detail(line);
    }
    error.help("`perf list` shows the events of this machine")
}

/// The largest number that is accepted, given that 1 is and that all numbers below an accepted one are.
/// It doubles until one is refused, and then bisects.
fn largest_accepted(mut is_accepted: impl FnMut(usize) -> Result<bool>) -> Result<usize> {
    let mut accepted = 1;
    while accepted < MOST_EVENTS && is_accepted(2 * accepted)? {
        accepted *= 2;
    }
    let mut refused = 2 * accepted;
    while accepted + 1 < refused {
        let middle = accepted.midpoint(refused);
        if is_accepted(middle)? {
            accepted = middle;
        } else {
            refused = middle;
        }
    }
    Ok(accepted)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_search_finds_any_count_in_few_tries() {
        for events in [1, 2, 3, 4, 7, 100, 1500] {
            let mut tries = 0;
            let found = super::largest_accepted(|count| {
                tries += 1;
                Ok(count <= events)
            });
            assert_eq!(found.unwrap(), events);
            assert!(
                tries <= 2 * events.ilog2() + 1,
                "{tries} tries for {events}"
            );
        }
    }
}
