//! Which processes perf will sample, whether our selectors or perf's own options choose them.

use super::cgroups;
use super::invocation::Invocation;
use crate::base::error::{Error, Result};
use crate::base::id::Pid;
use crate::capture::env::Env;
use crate::capture::scan::warn_of_platform;
use crate::commands::targets::{self, OpenCgroup};
use crate::perfdata::command_line::arguments::Arguments;
use crate::perfdata::command_line::options::{
    BPF_PROGRAM, BPF_SUMMARY, CGROUP, FOR_EACH_CGROUP, PID, TID, UID,
};
use crate::proc::Process;
use crate::proc::cgroup::Cgroup;
use crate::proc::gvisor::Sandbox;
use crate::proc::select::Selector;
use std::path::PathBuf;

/// What to say when [`drop_ended_pids`] lets perf be started again.
pub(super) const STARTING_AGAIN: &str =
    "a selected process ended before perf could attach; starting perf again";

/// Turns our selector into perf's own options for the whole machine, for cgroups or for pids.
///
/// It returns the selected processes, unless they went into `--pid`, where [`named_processes`] finds them.
pub(super) fn apply_selector(
    env: &Env,
    selector: &Selector,
    perf: &mut Invocation,
) -> Result<Vec<Process>> {
    if selector.is_empty() {
        return Ok(Vec::new());
    }
    let processes = selected_processes(env, selector, &perf.arguments)?;
    if selector.all {
        perf.arguments.add(["--all-cpus".into()]);
    } else if let Some(names) = usable_cgroups(selector, &processes, perf) {
        cgroups::limit_to(env, perf, &names)?;
    } else if processes.is_empty() {
        // To perf, an empty list of pids is no limit.
        return Err(Error::new("no running process is selected")
            .help("start one in the cgroup first, since perf is given pids here"));
    } else {
        let pids = processes.iter().map(|process| process.id.pid);
        perf.arguments.set_pids(pids);
        return Ok(Vec::new());
    }
    processes.iter().for_each(warn_of_platform);
    Ok(processes)
}

/// The processes that are selected now. It fails if one of perf's options would choose others.
pub(super) fn selected_processes(
    env: &Env,
    selector: &Selector,
    arguments: &Arguments,
) -> Result<Vec<Process>> {
    for option in [PID, TID, UID, CGROUP, FOR_EACH_CGROUP, BPF_PROGRAM] {
        if arguments.has(option) {
            let error = Error::usage(format!(
                "both perfmap-gen's selectors and perf's --{} choose what to sample",
                option.long
            ));
            return Err(error.help("leave out one or the other"));
        }
    }
    if arguments.has(BPF_SUMMARY) && !selector.all {
        let error = Error::usage("perf's --bpf-summary cannot be limited to a selection");
        return Err(error.help("use --summary without it"));
    }
    targets::processes(env, selector, true)
}

/// perf's names for the cgroups that hold exactly the selection, if its command can be limited to those.
fn usable_cgroups(
    selector: &Selector,
    processes: &[Process],
    perf: &Invocation,
) -> Option<Vec<PathBuf>> {
    let names = names_for_perf(targets::cgroups(selector, processes)?)?;
    if let Some(obstacle) = cgroups::obstacle(perf, &names) {
        targets::warn_of_sampling_by_pid(selector, processes, obstacle);
        return None;
    }
    Some(names)
}

/// Takes the processes that have ended out of perf's `--pid`, unless that is all of them. Returns whether it did.
///
/// perf does not start if one of its pids has ended, and the descendants that our selector adds may end at any time.
pub(super) fn drop_ended_pids(env: &Env, arguments: &mut Arguments) -> bool {
    let mut pids = arguments.pids(PID);
    let count_before = pids.len();
    pids.retain(|&pid| is_running(env, pid));
    if pids.is_empty() || pids.len() == count_before {
        return false;
    }
    arguments.set_pids(pids);
    true
}

fn is_running(env: &Env, pid: Pid) -> bool {
    let process = env.proc.process(pid);
    process.is_ok_and(|process| process.is_alive())
}

/// `None` if perf has no name for one of them.
fn names_for_perf(cgroups: Vec<OpenCgroup>) -> Option<Vec<PathBuf>> {
    cgroups
        .iter()
        .map(|cgroup| Cgroup::name_for_perf(&cgroup.path))
        .collect()
}

/// The processes that perf's `-p` and `-t` name.
///
/// A gVisor guest runs in the sentry's stub processes. So for a sentry in `-p`, its stubs are added, both to the
/// result and to the option.
pub(super) fn named_processes(env: &Env, arguments: &mut Arguments) -> Vec<Process> {
    let mut pids = arguments.pids(PID);
    let mut processes = open_processes(env, &pids);
    let sandboxes: Vec<_> = processes.iter().filter_map(Sandbox::of_sentry).collect();
    processes.iter().for_each(warn_of_platform);
    let stubs: Vec<_> = sandboxes
        .iter()
        .flat_map(Sandbox::settled_stubs)
        .filter(|stub| !pids.contains(&stub.id.pid))
        .collect();
    if !stubs.is_empty() {
        pids.extend(stubs.iter().map(|stub| stub.id.pid));
        arguments.set_pids(pids);
    }
    processes.extend(stubs);
    processes.extend(open_processes(env, &arguments.pids(TID)));
    processes
}

/// A pid with no process is skipped, since perf has its own message for that.
fn open_processes(env: &Env, pids: &[Pid]) -> Vec<Process> {
    pids.iter()
        .filter_map(|&pid| env.proc.process(pid).ok())
        .collect()
}

pub(super) fn all_processes(env: &Env) -> Result<Vec<Process>> {
    let selector = Selector {
        all: true,
        ..Selector::default()
    };
    selector.list(&env.proc, false)
}
