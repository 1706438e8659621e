//! What to sample for a selector.

use crate::env::Env;
use crate::error::Result;
use crate::log;
use crate::process::Process;
use crate::process::gvisor::Sandbox;
use crate::process::select::Selector;
use crate::sys::perf_event::{Attr, Scope, online_cpus};
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;

/// The processes that are selected now. There must be some, unless cgroups can be sampled that may get some.
pub(super) fn processes(env: &Env, selector: &Selector, descendants: bool) -> Result<Vec<Process>> {
    if selector.is_empty() || (selector.wanted.is_empty() && cgroups(selector, &[]).is_some()) {
        return selector.list(&env.proc, descendants);
    }
    selector.running(&env.proc, descendants)
}

/// The cgroups that stand for the selection, if it has some of its own and we may sample them.
pub(super) fn cgroups(selector: &Selector, processes: &[Process]) -> Option<Vec<(PathBuf, OwnedFd)>> {
    let open = |path: PathBuf| {
        let folder = OwnedFd::from(std::fs::File::open(&path).ok()?);
        Attr::dummy().open(Scope::Cgroup(folder.as_fd()), online_cpus().first().copied()).ok().map(|_| (path, folder))
    };
    let found = selector.as_cgroups(processes).and_then(|folders| folders.into_iter().map(open).collect());
    // What is started in a sandbox descends from its sentry.
    if found.is_none()
        && !selector.wanted.is_empty()
        && !selector.all
        && !processes.iter().any(|process| Sandbox::of_sentry(process).is_some())
    {
        log::warn(
            "sampling by pid, so a process that is started into the container later is missed; to cover it, select \
             containers alone, with CAP_PERFMON and cgroup v2 or v1's perf_event hierarchy",
        );
    }
    found
}
