//! The containers that runtimes and engines list on disk. No daemon is asked.
//!
//! An engine may keep its state anywhere, so that is found through its running processes.

use super::Process;
use super::gvisor::flag;
use super::procfs::{Proc, Slot};
use crate::id::{Container, Pid};
use crate::sys::fs::Root;
use crate::text::{Name, printable};
use serde_json::Value;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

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

#[derive(Clone, Default)]
pub(crate) struct State {
    pub container: Container,
    /// The container's first process, or its sandbox's sentry. 0 if only its names are known.
    pub pid: Pid,
    /// That process's start time, where that is known.
    pub start: Option<u64>,
    pub gofer: Option<Pid>,
}

/// A folder in somebody's view of the filesystem.
#[derive(Clone)]
struct Folder(Root, PathBuf);

impl Folder {
    fn join(&self, name: impl AsRef<Path>) -> Self {
        Self(self.0.clone(), self.1.join(name))
    }

    fn entries(&self) -> Vec<Self> {
        let names = self.0.enter(&self.1).map(|folder| folder.names()).unwrap_or_default();
        names.iter().filter(|name| !name.starts_with(b".")).map(|name| self.join(name.as_path())).collect()
    }

    fn name(&self) -> Option<&str> {
        self.1.file_name()?.to_str()
    }

    fn json(&self) -> Option<Value> {
        serde_json::from_slice(&self.0.open(&self.1).ok().filter(|file| file.len() < 16 << 20)?.read_text().ok()?).ok()
    }
}

fn pid(value: &Value) -> Option<Pid> {
    value.as_u64().and_then(|pid| pid.try_into().ok()).filter(|&pid| pid != 0)
}

fn shown(text: &str) -> String {
    printable(text.as_bytes()).into_owned()
}

/// A container with the names in its annotations or labels.
fn annotated(id: &str, labels: &Value) -> Container {
    let get =
        |keys: &[&str]| keys.iter().find_map(|key| labels[key].as_str()).filter(|text| !text.is_empty()).map(shown);
    let namespace = get(&["io.kubernetes.cri.sandbox-namespace", "io.kubernetes.pod.namespace"]);
    let pod = get(&["io.kubernetes.cri.sandbox-name", "io.kubernetes.pod.name"]);
    Container {
        id: shown(id),
        name: get(&["io.kubernetes.cri.container-name", "io.kubernetes.container.name", "nerdctl/name"]),
        pod: pod.map(|pod| format!("{}/{pod}", namespace.as_deref().unwrap_or("default"))),
    }
}

/// runsc writes `ID.state`, runc `ID/state.json`, and crun `ID/status` beside `ID/config.json`.
fn runtime_state(entry: &Folder) -> Option<State> {
    if entry.name()?.ends_with(".state") {
        let state = entry.json()?;
        let container = annotated(state["id"].as_str()?, &state["spec"]["annotations"]);
        return Some(State {
            container,
            pid: pid(&state["sandbox"]["pid"])?,
            start: None,
            gofer: pid(&state["goferPid"]),
        });
    }
    let (state, keys) = match entry.join("state.json").json() {
        Some(state) => (state, ["init_process_pid", "init_process_start"]),
        None => (entry.join("status").json()?, ["pid", "process-start-time"]),
    };
    let labels = match state["config"]["labels"].as_array() {
        Some(labels) => labels.iter().filter_map(|label| label.as_str()?.split_once('=')).collect(),
        None => entry.join("config.json").json().unwrap_or_default()["annotations"].take(),
    };
    Some(State {
        container: annotated(entry.name()?, &labels),
        pid: pid(&state[keys[0]])?,
        start: state[keys[1]].as_u64(),
        gofer: None,
    })
}

/// The states in one runtime's folder, as `viewer` sees it, or as we do.
pub(super) fn runtime_states(viewer: Option<&Process>, folder: &Path) -> Vec<State> {
    let root = viewer.map_or(Some(Root::HOST), |viewer| viewer.root().ok());
    root.into_iter()
        .flat_map(|root| Folder(root, folder.into()).entries())
        .filter_map(|entry| runtime_state(&entry))
        .collect()
}

/// The container of an OCI bundle, whose first process is a child of `supervisor`.
fn bundled(supervisor: &Process, id: &str, bundle: &Folder, pid_file: &Folder) -> Option<State> {
    let (pid, depth) = (pid(&pid_file.json()?)?, supervisor.nested_pids.len().checked_sub(1)?);
    let mut children = supervisor.children().into_iter().filter_map(|slot| supervisor.proc.at(slot).ok());
    let first = children.find(|child| child.nested_pids.get(depth) == Some(&pid))?;
    let container = annotated(id, &bundle.join("config.json").json()?["annotations"]);
    Some(State { container, pid: first.id.pid, start: Some(first.id.start), gofer: None })
}

/// containerd's shim runs in a bundle, beside those of the rest of its pod.
fn of_shim(shim: &Process, children: usize) -> Option<Vec<State>> {
    let own = Folder(shim.root().ok()?, shim.link("cwd")?.as_path().into());
    let state = |bundle: &Folder| bundled(shim, bundle.name()?, bundle, &bundle.join("init.pid"));
    let alone = state(&own).filter(|own| own.container.pod.is_none() || children == 1);
    Some(alone.map_or_else(|| own.join("..").entries().iter().filter_map(state).collect(), |own| vec![own]))
}

/// podman's and CRI-O's monitor has all in its arguments. A later name is in the storage's list.
fn of_conmon(conmon: &Process) -> Option<State> {
    let (arguments, root) = (conmon.arguments(), conmon.root().ok()?);
    let get = |names: [&str; 2]| names.into_iter().find_map(|name| flag(&arguments, name));
    let folder = |names| Some(Folder(root.clone(), get(names)?.as_path().into()));
    let (id, bundle) = (get(["c", "cid"])?.to_string(), folder(["b", "bundle"])?);
    let mut state = bundled(conmon, &id, &bundle, &folder(["p", "container-pidfile"])?)?;
    let listed = || {
        let lists = ["containers.json", "volatile-containers.json"]
            .map(|list| bundle.join("../..").join(list).json().unwrap_or_default());
        lists.iter().filter_map(Value::as_array).flatten().find(|entry| entry["id"] == *id)?["names"][0]
            .as_str()
            .map(shown)
    };
    state.container.name = state.container.name.or_else(listed).or_else(|| Some(get(["n", "name"])?.to_string()));
    Some(state)
}

/// dockerd keeps a database open in its data folder. Its containers have shims, which give their pids.
fn of_dockerd(dockerd: &Process, running: &BTreeMap<String, State>) -> Option<Vec<State>> {
    let open = dockerd.descriptors().unwrap_or_default();
    let data = open.iter().find_map(|(_, path)| path.strip_suffix(b"/volumes/metadata.db").map(Name::new));
    let data = data.or_else(|| flag(&dockerd.arguments(), "data-root")).unwrap_or(Name::new("/var/lib/docker"));
    let containers = Folder(dockerd.root().ok()?, data.as_path().join("containers"));
    let state = |id: &String| {
        let config = containers.join(id).join("config.v2.json").json()?;
        let mut container = annotated(id, &config["Config"]["Labels"]);
        container.name = container.name.or(config["Name"].as_str().map(|name| shown(name.trim_start_matches('/'))));
        Some(State { container, ..State::default() })
    };
    Some(running.keys().filter_map(state).collect())
}

/// The kubelet's link `POD_NAMESPACE_CONTAINER-ID.log`.
fn of_log_link(name: &str) -> Option<State> {
    let (names, id) = name.strip_suffix(".log")?.rsplit_once('-')?;
    let [pod, namespace, name] = names.splitn(3, '_').collect::<Vec<_>>()[..] else { return None };
    let container =
        Container { id: shown(id), name: Some(shown(name)), pod: Some(shown(&format!("{namespace}/{pod}"))) };
    Some(State { container, ..State::default() })
}

/// All that is known from the engines that run, and from the usual state folders and those in `more`.
pub(super) fn states(proc: &Arc<Proc>, more: &[PathBuf]) -> Vec<State> {
    fn add(all: &mut BTreeMap<String, State>, found: impl IntoIterator<Item = State>) {
        for state in found {
            let known = all.entry(state.container.id.clone()).or_insert_with(|| state.clone());
            let Container { name, pod, .. } = &mut known.container;
            (*name, *pod) = (name.take().or(state.container.name), pod.take().or(state.container.pod));
            known.gofer = known.gofer.or(state.gofer);
        }
    }
    let (mut all, mut daemons) = (BTreeMap::new(), Vec::new());
    let is_engine = |slot: &Slot| {
        let comm = proc.read(&format!("{}/comm", slot.0)).unwrap_or_default();
        ["containerd-shim", "conmon", "dockerd"].iter().any(|name| comm.starts_with(name.as_bytes()))
    };
    let mut engines: Vec<_> =
        proc.slots().into_iter().filter(is_engine).filter_map(|slot| proc.at(slot).ok()).collect();
    // Anyone can give a process such a name, so for each ID the host's root has the first word.
    engines.sort_by_cached_key(|engine| (engine.nested_pids.len(), engine.user()));
    for process in engines {
        match &*process.comm {
            b"dockerd" => daemons.push(process),
            b"conmon" => add(&mut all, of_conmon(&process)),
            _ => add(&mut all, of_shim(&process, process.children().len()).unwrap_or_default()),
        }
    }
    let expand = |pattern: &str| {
        pattern.split('/').fold(vec![Folder(Root::HOST, "/".into())], |folders, part| match part {
            "*" => folders.iter().flat_map(Folder::entries).collect(),
            _ => folders.iter().map(|folder| folder.join(part)).collect(),
        })
    };
    let folders = STATE_FOLDERS.into_iter().flat_map(expand).map(|folder| folder.1).chain(more.iter().cloned());
    add(&mut all, folders.flat_map(|folder| runtime_states(None, &folder)));
    for dockerd in daemons {
        let named = of_dockerd(&dockerd, &all);
        add(&mut all, named.unwrap_or_default());
    }
    add(
        &mut all,
        Folder(Root::HOST, "/var/log/containers".into()).entries().iter().filter_map(|link| of_log_link(link.name()?)),
    );
    all.into_values().collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn each_engine_s_spelling_of_a_pod() {
        let containerd = json!({ "io.kubernetes.cri.sandbox-name": "cart-7", "io.kubernetes.cri.sandbox-namespace": "shop", "io.kubernetes.cri.container-name": "a-b" });
        let cri_o = json!({ "io.kubernetes.pod.name": "cart-7", "io.kubernetes.pod.namespace": "shop", "io.kubernetes.container.name": "a-b" });
        for container in [
            annotated("3f", &containerd),
            annotated("3f", &cri_o),
            of_log_link("cart-7_shop_a-b-3f.log").unwrap().container,
        ] {
            assert_eq!(container.to_string(), "a-b (3f) in pod shop/cart-7");
        }
    }
}
