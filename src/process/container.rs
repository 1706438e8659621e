//! Which container a process is in.

use super::engines::{self, State};
use super::gvisor::Sandbox;
use super::procfs::Proc;
use super::{Process, cgroup};
use crate::id::{Container, ProcessId};
use crate::sync::lock;
use crate::sys::deadline::time_spent;
use crate::text::Name;
use rustc_hash::FxHashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A container that is listed, and its first process if that runs.
#[derive(Clone)]
pub(crate) struct Listed {
    pub container: Container,
    pub first: Option<ProcessId>,
    /// Its mount namespace and root, unless those are its supervisor's too.
    view: Option<(Name, Name)>,
}

/// The containers as last listed.
#[derive(Default)]
pub(crate) struct Index {
    listed: Arc<[Listed]>,
    /// `--runtime-root`.
    folders: Vec<PathBuf>,
    /// No listing before this, so that it takes a small share of the time.
    rest_until: Option<Instant>,
    /// How often each ID or namespace has been looked for in vain.
    misses: FxHashMap<Name, u32>,
}

fn listed(proc: &Arc<Proc>, State { container, pid, start, .. }: State) -> Listed {
    // A state file outlives its container, and its pid may be another process's by now.
    let is_same =
        |first: &Process| start.map_or_else(|| Sandbox::of_sentry(first).is_some(), |start| start == first.id.start);
    let first = (pid != 0).then(|| proc.process(pid).ok()).flatten().filter(is_same);
    let view = first.as_ref().and_then(|first| {
        first.view().filter(|view| Some(view) != first.parent().and_then(|parent| parent.view()).as_ref())
    });
    Listed { container, first: first.map(|first| first.id), view }
}

/// Lists the containers anew, unless that was done a moment ago.
pub(crate) fn list(proc: &Arc<Proc>, folders: &[PathBuf]) -> Arc<[Listed]> {
    let mut index = lock(&proc.containers);
    if index.rest_until.is_none_or(|until| until <= Instant::now()) || folders.len() > index.folders.len() {
        let start = time_spent();
        index.folders = if folders.is_empty() { index.folders.clone() } else { folders.into() };
        index.listed = engines::states(proc, &index.folders).into_iter().map(|state| listed(proc, state)).collect();
        index.rest_until = Some(Instant::now() + (time_spent().saturating_sub(start) * 20).min(Duration::from_secs(5)));
    }
    index.listed.clone()
}

/// The listed container that passes `test`. A new one may not be listed at once, so `key` gets a few tries.
fn find(proc: &Arc<Proc>, key: Name, test: impl Fn(&Listed) -> bool) -> Option<Container> {
    let known = lock(&proc.containers).listed.clone();
    let search = |all: &[Listed]| all.iter().find(|listed| test(listed)).map(|listed| listed.container.clone());
    let found = search(&known);
    if found.as_ref().is_some_and(|found| found.name.is_some())
        || lock(&proc.containers).misses.get(&key).is_some_and(|&misses| misses >= 3)
    {
        return found;
    }
    let now = list(proc, &[]);
    let misses = &mut lock(&proc.containers).misses;
    if misses.len() > 4096 {
        misses.clear();
    }
    *misses.entry(key).or_default() += u32::from(!Arc::ptr_eq(&known, &now));
    search(&now)
}

/// The container with this ID, with its names if they can be found.
pub(crate) fn with_id(proc: &Arc<Proc>, id: String) -> Container {
    find(proc, Name::new(&id), |listed| listed.container.id == id).unwrap_or(Container { id, ..Container::default() })
}

/// The container that a process is in. For a sentry, that is its sandbox's first one.
pub(crate) fn of(process: &Process) -> Option<Container> {
    let sandbox = || Sandbox::of_sentry(process).map(|sandbox| sandbox.container());
    if let Some(id) = sandbox().or_else(|| cgroup::paths(process).iter().find_map(|path| id_in(path))) {
        return Some(with_id(&process.proc, id));
    }
    let view = process.view().filter(|view| Some(view) != Process::our_view())?;
    find(&process.proc, view.0.clone(), |listed| listed.view.as_ref() == Some(&view))
}

/// Docker, containerd, CRI-O and podman all put 64 hex digits in a cgroup's name.
fn id_in(cgroup: &str) -> Option<String> {
    // conmon watches a container from outside it.
    let names = cgroup.rsplit('/').filter(|name| !name.contains("conmon"));
    let mut words = names.flat_map(|name| name.split(['-', ':', '.']));
    words.find(|word| word.len() == 64 && word.bytes().all(|byte| byte.is_ascii_hexdigit())).map(str::to_owned)
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_runtime_s_cgroup_path_gives_the_id() {
        let id = "3f9a".repeat(16);
        for path in [
            "/docker/ID",
            "/system.slice/docker-ID.scope",
            "/kubepods.slice/kubepods-burstable-pod1_2.slice/cri-containerd-ID.scope",
            "/system.slice/containerd.service/kubepods-pod1.slice:cri-containerd:ID",
            "/kubepods/besteffort/pod8e1f-77/ID",
            "/kubepods.slice/crio-ID.scope/container",
            "/machine.slice/libpod-ID.scope",
        ] {
            assert_eq!(super::id_in(&path.replace("ID", &id)).as_ref(), Some(&id), "{path}");
        }
        assert_eq!(super::id_in(&format!("/machine.slice/libpod-conmon-{id}.scope")), None);
        assert_eq!(super::id_in("/user.slice/session-3.scope"), None);
    }
}
