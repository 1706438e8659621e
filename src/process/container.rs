//! Containers, as cgroup paths and the runtimes' state files show them. No daemon is asked.

use super::Process;
use crate::id::Pid;
use crate::sys::fs::Root;
use serde_json::Value;
use std::path::{Path, PathBuf};

/// Where runtimes keep a folder or a file for each container. `*` is any one folder.
const STATE_FOLDERS: [&str; 7] = [
    "/run/runc",
    "/run/crun",
    "/run/runsc",
    "/run/docker/*/*",
    "/run/containerd/runc/*",
    "/run/containerd/runsc/*",
    "/run/user/*/*",
];

pub(crate) struct State {
    pub id: String,
    /// The container's first process, or its sandbox's sentry.
    pub pid: Pid,
    /// That process's start time, where the runtime notes it.
    pub start: Option<u64>,
    pub gofer: Option<Pid>,
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn json(path: &Path) -> Option<Value> {
    serde_json::from_slice(&Root::HOST.open(path).ok().filter(|file| file.len() < 16 << 20)?.read_text().ok()?).ok()
}

fn pid(value: &Value) -> Option<Pid> {
    value.as_u64().and_then(|pid| pid.try_into().ok()).filter(|&pid| pid != 0)
}

pub(super) fn runsc_states(folder: &Path) -> Vec<State> {
    let state = |state: Value| {
        Some(State {
            id: state["id"].as_str()?.into(),
            pid: pid(&state["sandbox"]["pid"])?,
            start: None,
            gofer: pid(&state["goferPid"]),
        })
    };
    entries(folder)
        .filter(|path| path.extension().is_some_and(|end| end == "state"))
        .filter_map(|path| state(json(&path)?))
        .collect()
}

/// runc writes `ID/state.json`, and crun `ID/status`.
fn oci_state(folder: &Path) -> Option<State> {
    let (state, keys) = match json(&folder.join("state.json")) {
        Some(state) => (state, ["init_process_pid", "init_process_start"]),
        None => (json(&folder.join("status"))?, ["pid", "process-start-time"]),
    };
    Some(State {
        id: folder.file_name()?.to_str()?.into(),
        pid: pid(&state[keys[0]])?,
        start: state[keys[1]].as_u64(),
        gofer: None,
    })
}

/// The containers in the usual state folders and in `more`.
pub(crate) fn states(more: &[PathBuf]) -> Vec<State> {
    let expand = |pattern: &str| {
        pattern.split('/').fold(vec![PathBuf::from("/")], |folders, part| match part {
            "*" => folders.iter().flat_map(|folder| entries(folder)).collect(),
            _ => folders.iter().map(|folder| folder.join(part)).collect(),
        })
    };
    let folders = STATE_FOLDERS.into_iter().flat_map(expand).chain(more.iter().cloned());
    folders
        .flat_map(|folder| entries(&folder).filter_map(|path| oci_state(&path)).chain(runsc_states(&folder)))
        .collect()
}

/// The paths of a process's cgroups, one for each hierarchy.
pub(crate) fn cgroups(process: &Process) -> Vec<String> {
    let text = process.read("cgroup").unwrap_or_default();
    String::from_utf8_lossy(&text).lines().filter_map(|line| Some(line.splitn(3, ':').nth(2)?.to_owned())).collect()
}

/// The ID of the container that a process is in, if its cgroups give it away or it was selected by that.
pub(crate) fn id_of(process: &Process) -> Option<String> {
    cgroups(process).iter().find_map(|path| id_in(path)).or_else(|| {
        let selected = crate::sync::lock(&process.proc.containers);
        let namespace = selected.first().and_then(|_| process.link("ns/mnt"))?;
        selected.iter().find(|(own, _)| *own == namespace).map(|(_, id)| id.clone())
    })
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
