//! Which container a process is in.

use super::cgroup;
use super::container_index::ListedContainer;
use super::engines::{self, ContainerState};
use super::gvisor::Sandbox;
use super::process::Process;
use super::procfs::Proc;
use crate::base::id::Container;
use crate::base::sync::lock;
use crate::base::text::Name;
use crate::sys::deadline::time_spent;
use std::path::PathBuf;
use std::sync::Arc;

/// The container that a process is in. For a sentry, that is its sandbox's first one.
pub(crate) fn of(process: &Process) -> Option<Container> {
    let id = match Sandbox::of_sentry(process) {
        Some(sandbox) => Some(sandbox.container()),
        None => cgroup::paths(process).iter().find_map(|path| id_in(path)),
    };
    if let Some(id) = id {
        return Some(with_id(&process.proc, id));
    }
    // A container that has no cgroup of its own is known by its mount namespace and its root.
    let view = process.view()?;
    if Some(&view) == Process::our_view() {
        return None;
    }
    let (namespace, _) = &view;
    find(&process.proc, namespace.clone(), |listed| {
        listed.view.as_ref() == Some(&view)
    })
}

impl Sandbox {
    /// The container of a guest that has files on these mounts.
    pub fn container_with(&self, mounts: impl IntoIterator<Item = u64>) -> Container {
        let gofers = self.gofers();
        let served = container_serving(&gofers, mounts).or_else(|| self.first_container(&gofers));
        let Some(served) = served else {
            return with_id(&self.sentry.proc, self.container());
        };
        let listed = with_id(&self.sentry.proc, served.id.clone());
        if listed.name.is_none() && listed.pod.is_none() {
            served.clone()
        } else {
            listed
        }
    }

    fn first_container<'a>(&self, gofers: &'a [(Process, Container)]) -> Option<&'a Container> {
        let first = self.container();
        let (_, container) = gofers.iter().find(|(_, container)| container.id == first)?;
        Some(container)
    }
}

/// The container whose gofer has one of `mounts`, if there are several gofers to choose from.
fn container_serving(
    gofers: &[(Process, Container)],
    mounts: impl IntoIterator<Item = u64>,
) -> Option<&Container> {
    if gofers.len() <= 1 {
        return None;
    }
    let mount_tables: Vec<_> = gofers.iter().map(|(gofer, _)| gofer.mounts()).collect();
    for mount in mounts {
        for (table, (_, container)) in mount_tables.iter().zip(gofers) {
            if table.contains(&mount) {
                return Some(container);
            }
        }
    }
    None
}

/// The container with this ID, with its names if they can be found.
fn with_id(proc: &Arc<Proc>, id: String) -> Container {
    match find(proc, Name::new(&id), |listed| listed.container.id == id) {
        Some(container) => container,
        None => Container::unnamed(id),
    }
}

/// The listed container that passes `test`. If there is none, or it has no name yet, the containers are listed again,
/// but only a few times for each `key`.
fn find(proc: &Arc<Proc>, key: Name, test: impl Fn(&ListedContainer) -> bool) -> Option<Container> {
    let old_list = lock(&proc.containers).listed.clone();
    let found = first_that_passes(&old_list, &test);
    let has_name = found.as_ref().is_some_and(|found| found.name.is_some());
    if has_name || lock(&proc.containers).has_given_up_on(&key) {
        return found;
    }
    let new_list = list(proc, &[]);
    lock(&proc.containers).note_retry(key, !Arc::ptr_eq(&old_list, &new_list));
    first_that_passes(&new_list, &test)
}

fn first_that_passes(
    all: &[ListedContainer],
    test: impl Fn(&ListedContainer) -> bool,
) -> Option<Container> {
    let listed = all.iter().find(|listed| test(listed))?;
    Some(listed.container.clone())
}

/// Lists the containers anew, unless that was done a moment ago. With no `runtime_roots`, the last ones given apply.
pub(super) fn list(proc: &Arc<Proc>, runtime_roots: &[PathBuf]) -> Arc<[ListedContainer]> {
    let mut index = lock(&proc.containers);
    if index.is_due(runtime_roots) {
        let start = time_spent();
        if !runtime_roots.is_empty() {
            index.runtime_roots = runtime_roots.into();
        }
        let states = engines::states(proc, &index.runtime_roots);
        index.listed = states
            .into_iter()
            .map(|state| with_first_process(proc, state))
            .collect();
        index.pause_after(time_spent().saturating_sub(start));
    }
    index.listed.clone()
}

fn with_first_process(proc: &Arc<Proc>, state: ContainerState) -> ListedContainer {
    let first = first_process(proc, &state);
    ListedContainer {
        container: state.container,
        view: first.as_ref().and_then(own_view),
        first: first.map(|first| first.id),
    }
}

/// A state file outlives its container, so the pid in it may be another process's by now.
fn first_process(proc: &Arc<Proc>, state: &ContainerState) -> Option<Process> {
    let process = proc.process(state.pid?).ok()?;
    let is_same = match state.start {
        Some(start) => start == process.id.start,
        None => Sandbox::of_sentry(&process).is_some(),
    };
    is_same.then_some(process)
}

/// The mount namespace and root of a container's first process, unless those are its supervisor's too.
fn own_view(first: &Process) -> Option<(Name, Name)> {
    let view = first.view()?;
    match first.parent().and_then(|supervisor| supervisor.view()) {
        Some(supervisor_s) if supervisor_s == view => None,
        _ => Some(view),
    }
}

/// Docker, containerd, CRI-O and podman all put the ID's 64 hex digits in a cgroup's name.
fn id_in(cgroup: &str) -> Option<String> {
    for name in cgroup.rsplit('/') {
        if is_helper_on_host(name) {
            continue;
        }
        if let Some(id) = name
            .split(['-', ':', '.'])
            .find(|word| is_container_id(word))
        {
            return Some(id.to_owned());
        }
    }
    None
}

fn is_container_id(word: &str) -> bool {
    word.len() == 64 && word.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Whether a cgroup has a container's ID in its name, but holds a program that works on the container from outside.
/// conmon supervises it, and podman runs each health check in a systemd unit called `ID-RANDOM.service`.
fn is_helper_on_host(cgroup_name: &str) -> bool {
    cgroup_name.contains("conmon") || cgroup_name.ends_with(".service")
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
            assert_eq!(
                super::id_in(&path.replace("ID", &id)).as_ref(),
                Some(&id),
                "{path}"
            );
        }
        assert_eq!(
            super::id_in(&format!("/machine.slice/libpod-conmon-{id}.scope")),
            None
        );
        assert_eq!(
            super::id_in(&format!("/system.slice/{id}-5d1c9e07a2b4f863.service")),
            None
        );
        assert_eq!(super::id_in(&format!("/system.slice/{id}.service")), None);
        assert_eq!(super::id_in("/user.slice/session-3.scope"), None);
    }
}
