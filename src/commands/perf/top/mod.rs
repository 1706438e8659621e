//! `perfmap-gen perf top`.
//!
//! There is no recording to rewrite, and perf top looks for every file on the host, as
//! [`unaided::top_visibility`] explains. So it runs in a private mount namespace, with two aids:
//!
//! - For the code that is mapped when it starts, [`Shadows`] cover each target's maps file with one
//!   that names our symbol files.
//! - For code that is mapped later, perf gets the true path from the kernel, and we cannot change
//!   that. The [`Guard`] keeps perf from opening the host's file at that path if it is another file.

mod guard;
mod shadows;

use super::invocation::Invocation;
use super::selection::{all_processes, apply_selector, named_processes};
use crate::base::error::{Result, cause};
use crate::base::log;
use crate::capture::env::Env;
use crate::capture::follow::with_jit;
use crate::capture::scan::{ProcessScan, Scanner};
use crate::commands::Outcome;
use crate::inject::launch;
use crate::inject::unaided::{self, PerfVisibility};
use crate::perfdata::command_line::options::{HELP, PID, TID};
use crate::proc::Process;
use crate::proc::select::Selector;
use crate::sys::namespace::PrivateMounts;
use guard::{Guard, TopTargets};
use shadows::Shadows;
use std::io;
use std::process::{Command, ExitStatus};

/// The processes that perf will sample, as far as they exist yet, and how perf chooses them.
fn find_targets<'a>(
    env: &Env,
    selector: &'a Selector,
    perf: &mut Invocation,
) -> Result<(Vec<Process>, TopTargets<'a>)> {
    let mut processes = apply_selector(env, selector, perf)?;
    processes.extend(named_processes(env, &mut perf.arguments));
    if perf.arguments.has_any(&[PID, TID]) {
        let pids = processes.iter().map(|process| process.id.pid).collect();
        return Ok((processes, TopTargets::Processes(pids)));
    }
    if selector.is_empty() {
        return Ok((all_processes(env)?, TopTargets::Everyone));
    }
    let sampled = match selector.as_cgroups(&processes) {
        Some(directories) if !selector.all => TopTargets::Cgroups(selector, directories),
        _ => TopTargets::Everyone,
    };
    Ok((processes, sampled))
}

fn scan(env: &Env, processes: Vec<Process>) -> Vec<ProcessScan> {
    let mut scanner = Scanner::default();
    let mut scans = Vec::new();
    for process in &processes {
        for scan in scanner.scan(env, process).unwrap_or_default() {
            scans.push(with_jit(env, scan));
        }
    }
    scans
}

/// Whether we have a binary that perf top would not find by itself.
fn needs_shadows(scans: &[ProcessScan]) -> bool {
    for region in scans.iter().flat_map(|scan| &scan.regions) {
        if region.outcome.is_ok() && unaided::top_visibility(region) != PerfVisibility::Sees {
            return true;
        }
    }
    false
}

fn warn_of_no_guard(error: &io::Error) {
    log::warn(format!(
        "cannot check the files that perf top opens ({}), so code that a container maps from now on \
         may get the names of the host's file at its path; `perfmap-gen perf record` has no such limit",
        cause(error)
    ));
}

fn run_guarded(
    env: &Env,
    command: &mut Command,
    shadows: &Shadows,
    guard: Guard<'_>,
) -> Result<ExitStatus> {
    guard.serve_during(&shadows.pids, |gate| {
        let prepare = |private: &PrivateMounts| {
            if let Err(error) = gate.guard(private) {
                warn_of_no_guard(&error);
            }
            shadows.mount(private)
        };
        launch::run(env, command, Some(&prepare))
    })
}

pub(super) fn run(env: &Env, selector: &Selector, mut perf: Invocation) -> Result<Outcome> {
    if perf.arguments.has(HELP) {
        return launch::run(env, &mut perf.command(env), None).map(Outcome::ChildExited);
    }
    let (processes, sampled) = find_targets(env, selector, &mut perf)?;
    let mut command = perf.command(env);
    // The guard listens before the scan starts, so that no mapping falls between the two.
    let guard = Guard::new(env, sampled, &processes);
    let scans = scan(env, processes);

    if !PrivateMounts::is_allowed() && !needs_shadows(&scans) {
        log::warn(
            "without CAP_SYS_ADMIN, perf top reads the binaries' symbols by itself, from the host's file at each path",
        );
        drop(guard);
        return launch::run(env, &mut command, None).map(Outcome::ChildExited);
    }
    let shadows = Shadows::write(env, scans)?;
    let status = match guard {
        Ok(guard) => run_guarded(env, &mut command, &shadows, guard),
        Err(error) => {
            let prepare = |private: &PrivateMounts| {
                warn_of_no_guard(&error);
                shadows.mount(private)
            };
            launch::run(env, &mut command, Some(&prepare))
        }
    };
    status.map(Outcome::ChildExited)
}
