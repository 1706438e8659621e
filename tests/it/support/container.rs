//! Real containers, under runc or runsc.

use super::running::remove_map_of;
use super::{Lab, Running};
use serde_json::{Value, json};
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU32, Ordering};
use std::{fs, process};

/// A running container, which is killed and deleted when this value is dropped.
pub struct Container<'a> {
    lab: &'a Lab,
    /// The runtime's command, with its options.
    runtime: String,
    pub id: String,
    pub process: Running,
}

impl Lab {
    /// Makes `rootfs`, with a shell and the C library.
    pub fn rootfs(&self) {
        self.sh("rm -rf rootfs; mkdir -p rootfs/{bin,tmp,proc,dev}
            cp $(command -v busybox) rootfs/bin/sh
            cp -L --parents /lib64/ld-linux-x86-64.so.2 /lib/x86_64-linux-gnu/libc.so.6 rootfs");
    }

    /// Runs a shell command in `rootfs`, and waits until it says that it is ready.
    #[track_caller]
    pub fn container(&self, runtime: &str, command: &str) -> Container<'_> {
        self.container_with(runtime, command, json!({}))
    }

    /// The same, with these OCI annotations, which give a container its name and its pod.
    #[track_caller]
    pub fn container_with(
        &self,
        runtime: &str,
        command: &str,
        annotations: Value,
    ) -> Container<'_> {
        let id = new_id();
        let namespaces =
            ["pid", "mount", "ipc", "uts", "network"].map(|kind| json!({ "type": kind }));
        fs::create_dir(self.path(&id)).unwrap();
        // runsc lets no two containers of a pod have one root.
        let root = if annotations == json!({}) {
            "rootfs".into()
        } else {
            format!("{id}/rootfs")
        };
        self.sh(&format!("test -d {root} || cp -al rootfs {root}"));
        let config = json!({
            "ociVersion": "1.0.0",
            "process": { "user": { "uid": 0, "gid": 0 }, "args": ["/bin/sh", "-c", command], "env": ["PATH=/bin"], "cwd": "/" },
            "root": { "path": self.path(&root), "readonly": false },
            "mounts": [{ "destination": "/proc", "type": "proc", "source": "proc" }],
            "annotations": annotations,
            "linux": { "namespaces": namespaces },
        });
        self.write(&format!("{id}/config.json"), config.to_string());
        let options = if runtime.contains("runsc") {
            "--network=none --ignore-cgroups"
        } else {
            ""
        };
        let runtime = format!(
            "{runtime} --root={} {options}",
            self.path("state").display()
        );
        let process = self.spawn(&format!("exec {runtime} run --bundle $PWD/{id} {id}"));
        let mut container = Container {
            lab: self,
            runtime,
            id,
            process,
        };
        container.process.wait_for("ready", 1);
        container
    }
}

/// A container ID. It is shorter than Docker's, so that the cgroup's name does not give it away.
fn new_id() -> String {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    let random = RandomState::new().hash_one(0);
    let count = COUNT.fetch_add(1, Ordering::Relaxed);
    format!("{random:016x}{:08x}{count:08x}", process::id())
}

fn command_starts_with(pid: u32, program: &str) -> bool {
    let command = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    command.starts_with(program.as_bytes())
}

fn maps_code_from(pid: u32, path: &str) -> bool {
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap_or_default();
    maps.lines()
        .any(|line| line.contains(" r-x") && line.contains(path))
}

impl Running {
    fn find_descendant(&self, is_wanted: impl Fn(u32) -> bool) -> u32 {
        self.family()
            .into_iter()
            .find(|&pid| is_wanted(pid))
            .unwrap()
    }

    /// The kernel process of the gVisor sandbox that this command started.
    pub fn sentry(&self) -> u32 {
        self.find_descendant(|pid| command_starts_with(pid, "runsc-sandbox"))
    }
}

impl Container<'_> {
    pub fn sentry(&self) -> u32 {
        self.process.sentry()
    }

    /// The process that serves a gVisor sandbox its files.
    pub fn gofer(&self) -> u32 {
        self.process
            .find_descendant(|pid| command_starts_with(pid, "runsc-gofer"))
    }

    /// The first process that maps a file with this in its path.
    pub fn process_mapping(&self, path: &str) -> u32 {
        self.process
            .find_descendant(|pid| maps_code_from(pid, path))
    }

    /// Maps the sandbox by its sentry, and returns the stubs among the pids that perf should get.
    #[track_caller]
    pub fn map_stubs(&self, options: &str) -> String {
        let output = self.lab.sh(&format!(
            "perfmap-gen --json --pid {} {options}",
            self.sentry()
        ));
        print!("{}", output.stderr);
        let pids: Vec<_> = output.json()["perf_pids"]
            .as_array()
            .unwrap()
            .iter()
            .map(ToString::to_string)
            .collect();
        assert_eq!(pids[0], self.sentry().to_string());
        pids[1..].join(",")
    }
}

impl Drop for Container<'_> {
    fn drop(&mut self) {
        for pid in self.process.family() {
            remove_map_of(pid);
        }
        self.lab.run(&format!(
            "{0} kill {1} KILL || true; {0} delete --force {1}",
            self.runtime, self.id
        ));
    }
}
