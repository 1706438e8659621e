//! What to sample for a selector.
//!
//! Sampling a container's cgroup is better than sampling its pids, since it also covers a process that the engine
//! starts in the container later. It takes more privileges, so pids are the fallback.

use crate::base::error::Result;
use crate::base::log;
use crate::capture::env::Env;
use crate::proc::Process;
use crate::proc::gvisor::Sandbox;
use crate::proc::select::Selector;
use crate::sys::perf_event::{Attr, EventScope, online_cpus};
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;

/// A cgroup that the kernel allows us to sample.
pub(super) struct OpenCgroup {
    pub path: PathBuf,
    pub directory: OwnedFd,
}

impl OpenCgroup {
    fn open(path: PathBuf) -> Option<Self> {
        let directory = OwnedFd::from(File::open(&path).ok()?);
        // The only way to learn whether the kernel allows it is to open an event.
        let scope = EventScope::Cgroup(directory.as_fd());
        let cpu = online_cpus().first().copied();
        Attr::dummy().open(scope, cpu).ok()?;
        Some(Self { path, directory })
    }
}

/// The processes that are selected now. It is an error if there are none, unless the selection is of cgroups that we
/// can sample, which may get processes later.
pub(super) fn processes(env: &Env, selector: &Selector, descendants: bool) -> Result<Vec<Process>> {
    let may_be_none =
        selector.is_empty() || (selector.wanted.is_empty() && cgroups(selector, &[]).is_some());
    if may_be_none {
        selector.list(&env.proc, descendants)
    } else {
        selector.running(&env.proc, descendants)
    }
}

/// The cgroups that hold exactly the selected processes, if there are such and we may sample all of them.
/// Otherwise it warns of what sampling by pid will miss.
pub(super) fn cgroups(selector: &Selector, processes: &[Process]) -> Option<Vec<OpenCgroup>> {
    let cgroups = open_cgroups(selector, processes);
    if cgroups.is_none() {
        let remedy = "to cover it, select containers and cgroups alone, with CAP_PERFMON and cgroup v2 or v1's \
                      perf_event hierarchy";
        warn_of_sampling_by_pid(selector, processes, remedy);
    }
    cgroups
}

/// Warns if sampling these processes may miss later members of the selection. `remark` ends the warning.
pub(super) fn warn_of_sampling_by_pid(selector: &Selector, processes: &[Process], remark: &str) {
    if pids_may_miss_processes(selector, processes) {
        log::warn(format!(
            "sampling by pid, so a process that is started into the container or cgroup later is missed; {remark}"
        ));
    }
}

fn open_cgroups(selector: &Selector, processes: &[Process]) -> Option<Vec<OpenCgroup>> {
    let paths = selector.as_cgroups(processes)?;
    paths.into_iter().map(OpenCgroup::open).collect()
}

/// Whether a process may join the selection later without descending from one of `processes`.
fn pids_may_miss_processes(selector: &Selector, processes: &[Process]) -> bool {
    let names_cgroups = !selector.wanted.is_empty() || !selector.cgroups.is_empty();
    if !names_cgroups || selector.all {
        return false;
    }
    // Whatever is started in a gVisor sandbox descends from its sentry.
    !processes
        .iter()
        .any(|process| Sandbox::of_sentry(process).is_some())
}
