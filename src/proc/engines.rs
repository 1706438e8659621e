//! The containers that runtimes and engines list on disk. No daemon is asked.
//!
//! An engine may keep its state anywhere, so that is found through its running processes.

use super::arguments::flag;
use super::podman;
use super::process::Process;
use super::procfs::{Proc, Slot};
use crate::base::id::{Container, Pid};
use crate::base::text::{Name, printable};
use crate::sys::blob::BlobKey;
use crate::sys::fs::Root;
use serde_json::Value;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// Where runtimes keep a directory or a file for each container. `*` is any one directory.
const STATE_DIRECTORIES: [&str; 7] = [
    "/run/runc",
    "/run/crun",
    "/run/runsc",
    "/run/docker/*/*",
    "/run/containerd/runc/*",
    "/run/containerd/runsc/*",
    "/run/user/*/*",
];
/// How the comms of the engines' processes start.
const ENGINE_COMMS: [&str; 3] = ["containerd-shim", "conmon", "dockerd"];
const KUBELET_LOGS: &str = "/var/log/containers";
const JSON_SIZE_LIMIT: u64 = 16 << 20;
const DATABASE_SIZE_LIMIT: u64 = 256 << 20;

/// What one runtime or engine says about a container.
#[derive(Clone)]
pub(super) struct ContainerState {
    pub container: Container,
    /// The container's first process, or its sandbox's sentry. `None` if only its names are known.
    pub pid: Option<Pid>,
    /// That process's start time, where that is known.
    pub start: Option<u64>,
    pub gofer: Option<Pid>,
}

impl ContainerState {
    fn only_names(container: Container) -> Self {
        Self {
            container,
            pid: None,
            start: None,
            gofer: None,
        }
    }
}

/// The states that have been found, by their container's ID.
#[derive(Default)]
struct StatesById(BTreeMap<String, ContainerState>);

impl StatesById {
    /// The first state of a container decides which process is its. Later ones only fill in names and the gofer.
    fn add(&mut self, states: impl IntoIterator<Item = ContainerState>) {
        for state in states {
            let Some(known) = self.0.get_mut(&state.container.id) else {
                self.0.insert(state.container.id.clone(), state);
                continue;
            };
            known.container.name = known.container.name.take().or(state.container.name);
            known.container.pod = known.container.pod.take().or(state.container.pod);
            known.gofer = known.gofer.or(state.gofer);
        }
    }
}

/// All that is known from the engines that run, from the usual state directories, and from `runtime_roots`.
pub(super) fn states(proc: &Arc<Proc>, runtime_roots: &[PathBuf]) -> Vec<ContainerState> {
    let mut all = StatesById::default();
    let mut docker_daemons = Vec::new();
    let mut podman_database = PodmanDatabase::default();
    for engine in engine_processes(proc) {
        match &*engine.comm {
            b"dockerd" => docker_daemons.push(engine),
            b"conmon" => all.add(of_conmon(&engine, &mut podman_database)),
            _ => all.add(of_shim(&engine).unwrap_or_default()),
        }
    }
    for pattern in STATE_DIRECTORIES {
        for directory in expand(pattern) {
            all.add(runtime_states(None, &directory.path));
        }
    }
    for directory in runtime_roots {
        all.add(runtime_states(None, directory));
    }
    for dockerd in docker_daemons {
        let named = of_dockerd(&dockerd, &all);
        all.add(named);
    }
    for link in RootedPath::on_host(KUBELET_LOGS).entries() {
        all.add(link.name().and_then(of_log_link));
    }
    all.0.into_values().collect()
}

/// Anyone can give a process an engine's name, so those of the host's root come first and have the first word.
fn engine_processes(proc: &Arc<Proc>) -> Vec<Process> {
    let mut engines = Vec::new();
    for slot in proc.slots() {
        if has_engine_comm(proc, slot)
            && let Ok(engine) = proc.at(slot)
        {
            engines.push(engine);
        }
    }
    engines.sort_by_cached_key(|engine| (engine.nested_pids.len(), engine.user()));
    engines
}

fn has_engine_comm(proc: &Proc, slot: Slot) -> bool {
    let comm = proc.read_in(slot, "comm").unwrap_or_default();
    ENGINE_COMMS
        .iter()
        .any(|name| comm.starts_with(name.as_bytes()))
}

/// The paths on the host that one of [`STATE_DIRECTORIES`] stands for.
fn expand(pattern: &str) -> Vec<RootedPath> {
    let mut paths = vec![RootedPath::on_host("/")];
    for part in pattern.split('/') {
        paths = match part {
            "*" => paths.iter().flat_map(RootedPath::entries).collect(),
            _ => paths.iter().map(|path| path.join(part)).collect(),
        };
    }
    paths
}

/// The states in one runtime's directory, as `viewer` sees it, or else as we do.
pub(super) fn runtime_states(viewer: Option<&Process>, directory: &Path) -> Vec<ContainerState> {
    let root = match viewer.map(Process::root) {
        None => Root::HOST,
        Some(Ok(root)) => root,
        Some(Err(_)) => return Vec::new(),
    };
    let entries = RootedPath::new(root, directory).entries();
    entries.iter().filter_map(runtime_state).collect()
}

/// runsc writes `ID.state`, runc `ID/state.json`, and crun `ID/status` beside `ID/config.json`.
fn runtime_state(entry: &RootedPath) -> Option<ContainerState> {
    if entry.name()?.ends_with(".state") {
        return of_runsc(&entry.json()?);
    }
    if let Some(state) = entry.join("state.json").json() {
        return of_runc_or_crun(entry, &state, "init_process_pid", "init_process_start");
    }
    let status = entry.join("status").json()?;
    of_runc_or_crun(entry, &status, "pid", "process-start-time")
}

fn of_runsc(state: &Value) -> Option<ContainerState> {
    Some(ContainerState {
        container: annotated(state["id"].as_str()?, &state["spec"]["annotations"]),
        pid: Some(as_pid(&state["sandbox"]["pid"])?),
        start: None,
        gofer: as_pid(&state["goferPid"]),
    })
}

fn of_runc_or_crun(
    entry: &RootedPath,
    state: &Value,
    pid_key: &str,
    start_key: &str,
) -> Option<ContainerState> {
    // runc copies the annotations into its state as `KEY=VALUE`, and crun leaves them in the configuration.
    let annotations = match state["config"]["labels"].as_array() {
        Some(labels) => labels
            .iter()
            .filter_map(|label| label.as_str()?.split_once('='))
            .collect(),
        None => entry.join("config.json").json().unwrap_or_default()["annotations"].take(),
    };
    Some(ContainerState {
        container: annotated(entry.name()?, &annotations),
        pid: Some(as_pid(&state[pid_key])?),
        start: state[start_key].as_u64(),
        gofer: None,
    })
}

/// The container of an OCI bundle, whose first process is a child of `supervisor`.
fn of_bundle(
    supervisor: &Process,
    id: &str,
    bundle: &RootedPath,
    pid_file: &RootedPath,
) -> Option<ContainerState> {
    // The file has the pid as the supervisor's own namespace numbers it.
    let pid = as_pid(&pid_file.json()?)?;
    let depth = supervisor.nested_pids.len().checked_sub(1)?;
    let first = supervisor
        .child_processes()
        .find(|child| child.nested_pids.get(depth) == Some(&pid))?;
    let config = bundle.join("config.json").json()?;
    Some(ContainerState {
        container: annotated(id, &config["annotations"]),
        pid: Some(first.id.pid),
        start: Some(first.id.start),
        gofer: None,
    })
}

/// containerd's shim runs in a bundle. It may serve a whole pod, whose other bundles are beside its own.
fn of_shim(shim: &Process) -> Option<Vec<ContainerState>> {
    let children = shim.children().len();
    let own_bundle = RootedPath::new(shim.root().ok()?, shim.link("cwd")?.as_path());
    if let Some(own) = of_shim_s_bundle(shim, &own_bundle)
        && (own.container.pod.is_none() || children == 1)
    {
        return Some(vec![own]);
    }
    let bundles = own_bundle.join("..").entries();
    Some(
        bundles
            .iter()
            .filter_map(|bundle| of_shim_s_bundle(shim, bundle))
            .collect(),
    )
}

fn of_shim_s_bundle(shim: &Process, bundle: &RootedPath) -> Option<ContainerState> {
    of_bundle(shim, bundle.name()?, bundle, &bundle.join("init.pid"))
}

/// conmon, the monitor that podman and CRI-O use, has the container's bundle in its arguments.
fn of_conmon(conmon: &Process, podman_database: &mut PodmanDatabase) -> Option<ContainerState> {
    let arguments = conmon.arguments();
    let root = conmon.root().ok()?;
    let id = short_or_long_flag(&arguments, "c", "cid")?.to_string();
    let bundle = short_or_long_flag(&arguments, "b", "bundle")?;
    let bundle = RootedPath::new(root.clone(), bundle.as_path());
    let pid_file = short_or_long_flag(&arguments, "p", "container-pidfile")?;
    let pid_file = RootedPath::new(root, pid_file.as_path());

    let mut state = of_bundle(conmon, &id, &bundle, &pid_file)?;
    // A container that was renamed has its new name in the storage's list, and its old one in the arguments.
    if state.container.name.is_none() {
        state.container.name = name_in_storage(&bundle, &id);
    }
    if state.container.name.is_none() {
        state.container.name =
            short_or_long_flag(&arguments, "n", "name").map(|name| name.to_string());
    }
    if state.container.pod.is_none() {
        state.container.pod = podman_database.pod_of(conmon, &bundle, &id);
    }
    Some(state)
}

/// The database of podman that was read last. Most containers have the same one as the container before.
#[derive(Default)]
struct PodmanDatabase {
    file: Option<BlobKey>,
    bytes: Vec<u8>,
}

impl PodmanDatabase {
    /// The storage, which has the database, is three levels above each bundle.
    fn pod_of(&mut self, conmon: &Process, bundle: &RootedPath, id: &str) -> Option<String> {
        let user = conmon.user()?;
        let storage = bundle.join("../../..");
        for name in podman::DATABASES {
            if let Some(bytes) = self.read(&storage.join(name))
                && let Some(pod) = podman::pod_of(bytes, id, user)
            {
                return Some(pod);
            }
        }
        None
    }

    fn read(&mut self, path: &RootedPath) -> Option<&[u8]> {
        let file = path.root.open(&path.path).ok()?;
        if file.len() >= DATABASE_SIZE_LIMIT {
            return None;
        }
        if self.file != Some(file.key()) {
            self.bytes = file.read(0, file.len()).ok()?;
            self.file = Some(file.key());
        }
        Some(&self.bytes)
    }
}

fn short_or_long_flag(arguments: &[Name], short: &str, long: &str) -> Option<Name> {
    flag(arguments, short).or_else(|| flag(arguments, long))
}

/// A container's name in the lists that podman and CRI-O keep two levels above each bundle.
fn name_in_storage(bundle: &RootedPath, id: &str) -> Option<String> {
    let storage = bundle.join("../..");
    for file in ["containers.json", "volatile-containers.json"] {
        let Some(Value::Array(entries)) = storage.join(file).json() else {
            continue;
        };
        if let Some(entry) = entries.iter().find(|entry| entry["id"] == id) {
            return entry["names"][0].as_str().map(escaped);
        }
    }
    None
}

/// Docker's names for the `known` containers. Those have shims, which have given their pids.
fn of_dockerd(dockerd: &Process, known: &StatesById) -> Vec<ContainerState> {
    let data_root = docker_data_root(dockerd);
    let Ok(root) = dockerd.root() else {
        return Vec::new();
    };
    let containers = RootedPath::new(root, data_root.as_path()).join("containers");
    let mut states = Vec::new();
    for id in known.0.keys() {
        let Some(config) = containers.join(id).join("config.v2.json").json() else {
            continue;
        };
        let mut container = annotated(id, &config["Config"]["Labels"]);
        if container.name.is_none()
            && let Some(name) = config["Name"].as_str()
        {
            container.name = Some(escaped(name.trim_start_matches('/')));
        }
        states.push(ContainerState::only_names(container));
    }
    states
}

/// dockerd keeps a database open in its data directory, which shows where that is however it was set.
fn docker_data_root(dockerd: &Process) -> Name {
    for (_, path) in dockerd.descriptors().unwrap_or_default() {
        if let Some(data_root) = path.strip_suffix(b"/volumes/metadata.db") {
            return Name::new(data_root);
        }
    }
    flag(&dockerd.arguments(), "data-root").unwrap_or(Name::new("/var/lib/docker"))
}

/// Reads the name of the kubelet's link `POD_NAMESPACE_CONTAINER-ID.log`.
fn of_log_link(link: &str) -> Option<ContainerState> {
    let (names, id) = link.strip_suffix(".log")?.rsplit_once('-')?;
    let (pod, rest) = names.split_once('_')?;
    let (namespace, name) = rest.split_once('_')?;
    Some(ContainerState::only_names(Container {
        id: escaped(id),
        name: Some(escaped(name)),
        pod: Some(escaped(&format!("{namespace}/{pod}"))),
    }))
}

/// A container with the names in its annotations or labels, which each engine spells in its own way.
fn annotated(id: &str, labels: &Value) -> Container {
    const NAME: &[&str] = &[
        "io.kubernetes.cri.container-name",
        "io.kubernetes.container.name",
        "nerdctl/name",
    ];
    const POD: &[&str] = &["io.kubernetes.cri.sandbox-name", "io.kubernetes.pod.name"];
    const NAMESPACE: &[&str] = &[
        "io.kubernetes.cri.sandbox-namespace",
        "io.kubernetes.pod.namespace",
    ];
    let namespace = first_label(labels, NAMESPACE);
    let namespace = namespace.as_deref().unwrap_or("default");
    Container {
        id: escaped(id),
        name: first_label(labels, NAME),
        pod: first_label(labels, POD).map(|pod| format!("{namespace}/{pod}")),
    }
}

/// The value of the first of `keys` that is set, unless that value is empty.
fn first_label(labels: &Value, keys: &[&str]) -> Option<String> {
    match keys.iter().find_map(|key| labels[key].as_str())? {
        "" => None,
        value => Some(escaped(value)),
    }
}

fn as_pid(value: &Value) -> Option<Pid> {
    match Pid::try_from(value.as_u64()?) {
        Ok(0) | Err(_) => None,
        Ok(pid) => Some(pid),
    }
}

fn escaped(text: &str) -> String {
    printable(text.as_bytes()).into_owned()
}

/// A path in some process's view of the filesystem.
struct RootedPath {
    root: Root,
    path: PathBuf,
}

impl RootedPath {
    fn new(root: Root, path: impl Into<PathBuf>) -> Self {
        Self {
            root,
            path: path.into(),
        }
    }

    fn on_host(path: &str) -> Self {
        Self::new(Root::HOST, path)
    }

    fn join(&self, name: impl AsRef<Path>) -> Self {
        Self::new(self.root.clone(), self.path.join(name))
    }

    fn name(&self) -> Option<&str> {
        self.path.file_name()?.to_str()
    }

    /// The entries of the directory, without the hidden ones.
    fn entries(&self) -> Vec<Self> {
        let Ok(directory) = self.root.enter(&self.path) else {
            return Vec::new();
        };
        let mut entries = Vec::new();
        for name in directory.names() {
            if !name.starts_with(b".") {
                entries.push(self.join(name.as_path()));
            }
        }
        entries
    }

    fn json(&self) -> Option<Value> {
        let file = self.root.open(&self.path).ok()?;
        if file.len() >= JSON_SIZE_LIMIT {
            return None;
        }
        serde_json::from_slice(&file.read_text().ok()?).ok()
    }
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

    #[test]
    fn a_later_state_fills_in_names_and_never_changes_the_process() {
        let state = |pid: Pid, name: Option<&str>| ContainerState {
            pid: Some(pid),
            ..ContainerState::only_names(annotated("3f", &json!({ "nerdctl/name": name })))
        };
        let mut all = StatesById::default();
        all.add([state(1, None), state(2, Some("web")), state(3, Some("db"))]);
        assert_eq!(all.0["3f"].pid, Some(1));
        assert_eq!(all.0["3f"].container.name.as_deref(), Some("web"));
    }
}
