//! `perfmap-gen perf stat` and `trace`, which print what they see and leave no samples to name.

use super::invocation::{Invocation, Tool};
use super::selection::{STARTING_AGAIN, apply_selector, drop_ended_pids, named_processes};
use crate::base::error::Result;
use crate::base::log;
use crate::capture::env::Env;
use crate::commands::Outcome;
use crate::inject::launch;
use crate::perfdata::command_line::options::{CALL_GRAPH, MAX_STACK, MIN_STACK, PAGE_FAULTS};
use crate::proc::select::Selector;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

/// The statuses with which the versions of perf end when one of their pids has no process.
const NO_PROCESS_STATUSES: [i32; 4] = [22, 234, 253, 255];

/// A perf that has run for longer than this has attached, and its status may be its workload's.
const LONGEST_START: Duration = Duration::from_secs(5);

pub(super) fn run(env: &Env, selector: &Selector, mut perf: Invocation) -> Result<Outcome> {
    apply_selector(env, selector, &mut perf)?;
    // This gives perf the stubs of a sentry.
    named_processes(env, &mut perf.arguments);

    let shows_functions = [CALL_GRAPH, MAX_STACK, MIN_STACK, PAGE_FAULTS];
    if perf.tool == Tool::Trace && perf.arguments.has_any(&shows_functions) {
        log::warn(
            "a live `perf trace` finds function names by itself, so a deleted binary or a gVisor guest gets none; \
             for those, run `trace record` through perfmap-gen, and then `perf script`",
        );
    }
    loop {
        let started = Instant::now();
        let status = launch::run(env, &mut perf.command(env), None)?;
        let should_retry = !selector.is_empty()
            && failed_to_attach(status, started.elapsed())
            && drop_ended_pids(env, &mut perf.arguments);
        if !should_retry {
            return Ok(Outcome::ChildExited(status));
        }
        log::info(STARTING_AGAIN);
    }
}

fn failed_to_attach(status: ExitStatus, run_time: Duration) -> bool {
    let Some(code) = status.code() else {
        return false;
    };
    NO_PROCESS_STATUSES.contains(&code) && run_time < LONGEST_START
}
