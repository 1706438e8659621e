//! The processes that `perf record` samples.

use super::sched::SchedSelection;
use crate::base::error::Result;
use crate::base::id::Pid;
use crate::base::log;
use crate::capture::env::Env;
use crate::capture::scan::warn_of_platform;
use crate::commands::perf::invocation::{Invocation, Tool};
use crate::commands::perf::selection::{apply_selector, named_processes, selected_processes};
use crate::inject::Selection;
use crate::perfdata::command_line::options::{ALL_CPUS, CGROUP, CPU, HELP, PID, TID, UID};
use crate::perfdata::recording::timeline::{LATEST, Timeline};
use crate::proc::Process;
use crate::proc::cgroup::Cgroup;
use crate::proc::gvisor::Sandbox;
use crate::proc::select::Selector;
use crate::sys::clock;
use std::path::Path;

/// How long perf may take from its start until it has attached to its targets.
const ATTACH_TIME: i64 = 2 * clock::SECOND;

pub(super) struct RecordedProcesses {
    /// The processes that perf will sample, as far as they exist yet.
    pub running: Vec<Process>,
    /// Selects the processes that perf will sample without their descending from one of `running`.
    pub selector: Selector,
    /// Whether perf is given certain processes or cgroups, and not just its workload or the whole machine.
    pub has_targets: bool,
    /// What the recording is to be limited to, if our selector or perf's own options have chosen some processes.
    pub selection: Option<Selection>,
    /// What a recording of `sched record` is to be limited to.
    pub sched: Option<SchedSelection>,
    /// How many children the processes in `-p` have that are not in it themselves. perf does not sample those.
    pub children_left_out: usize,
    /// The gVisor sandboxes whose sentries are in `-p`.
    sandboxes: Vec<Sandbox>,
}

impl RecordedProcesses {
    /// Adds the options for `selector` to `perf`, and finds the processes that perf will then sample.
    pub fn find(
        env: &Env,
        mut selector: Selector,
        perf: &mut Invocation,
        output: &Path,
    ) -> Result<Self> {
        let is_limited = !selector.is_empty() && !selector.all;
        if perf.tool == Tool::SchedRecord && is_limited {
            return Self::for_sched(env, selector, perf, output);
        }
        let mut running = apply_selector(env, &selector, perf)?;
        let named = named_processes(env, &mut perf.arguments);
        let arguments = &perf.arguments;
        let sandboxes = named.iter().filter_map(Sandbox::of_sentry).collect();
        let has_targets = arguments.has_any(&[PID, TID]) || is_limited;
        if selector.is_empty() {
            selector = selector_from_perf_options(env, perf, has_targets);
            running = selector.list(&env.proc, false)?;
        } else if !named.is_empty() {
            // The selector has become a list of pids, so perf will not sample a process that matches it later.
            selector = Selector::default();
        }
        let children_left_out = count_children_left_out(&named);
        running.extend(named);

        let mut selection = None;
        if arguments.has(CGROUP) {
            selection = Some(Selection::among_all(pids_of(&running), output)?);
        } else if has_targets {
            selection = Some(Selection::by_pid(pids_of(&running), output));
        }
        Ok(Self {
            running,
            selector,
            has_targets,
            selection,
            sched: None,
            children_left_out,
            sandboxes,
        })
    }

    fn for_sched(
        env: &Env,
        mut selector: Selector,
        perf: &mut Invocation,
        output: &Path,
    ) -> Result<Self> {
        let running = selected_processes(env, &selector, &perf.arguments)?;
        running.iter().for_each(warn_of_platform);
        let sched = SchedSelection::new(&selector, &running, &mut perf.arguments)?;
        if matches!(sched, SchedSelection::Processes(_)) {
            // A process that matches the selector later is not kept.
            selector = Selector::default();
        }
        Ok(Self {
            selection: Some(Selection::among_all(pids_of(&running), output)?),
            running,
            selector,
            has_targets: true,
            sched: Some(sched),
            children_left_out: 0,
            sandboxes: Vec::new(),
        })
    }

    /// perf takes a while to attach, and never hears of a stub that starts meanwhile.
    pub fn warn_of_missed_stubs(&self, timeline: &Timeline, perf_started: i64) {
        let attaching = perf_started..perf_started + ATTACH_TIME;
        for stub in self.sandboxes.iter().flat_map(Sandbox::stubs) {
            if !attaching.contains(&stub.started()) {
                continue;
            }
            let (recorded_space, _) = timeline.space_at(stub.id.pid, LATEST);
            if recorded_space.is_none() {
                log::warn(format!(
                    "gVisor's stub process {} started while perf was attaching, so its samples are not in the recording; record again",
                    stub.id.pid
                ));
                return;
            }
        }
    }
}

/// What perf's own options select besides `-p`, `-t` and the workload: some cgroups, or the whole machine.
fn selector_from_perf_options(env: &Env, perf: &Invocation, has_targets: bool) -> Selector {
    let arguments = &perf.arguments;
    let cgroups: Vec<_> = arguments
        .list(CGROUP)
        .filter_map(|name| Cgroup::find(&env.proc, name.as_ref()).ok())
        .collect();
    let is_system_wide = perf.tool == Tool::SchedRecord
        || arguments.has_any(&[ALL_CPUS, CPU, UID])
        || arguments.workload.is_none();
    Selector {
        all: is_system_wide && !has_targets && cgroups.is_empty() && !arguments.has(HELP),
        cgroups,
        ..Selector::default()
    }
}

fn pids_of(processes: &[Process]) -> Vec<Pid> {
    processes.iter().map(|process| process.id.pid).collect()
}

fn count_children_left_out(named: &[Process]) -> usize {
    let mut left_out = 0;
    for child in named.iter().flat_map(Process::children) {
        if !named.iter().any(|process| process.slot == child) {
            left_out += 1;
        }
    }
    left_out
}
