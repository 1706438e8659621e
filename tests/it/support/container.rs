//! Real containers, under runc or runsc.

use super::{Lab, Running};
use serde_json::json;
use std::sync::atomic::{AtomicU32, Ordering};

pub struct Container<'a> {
    lab: &'a Lab,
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

    #[track_caller]
    pub fn container_with(&self, runtime: &str, command: &str, annotations: serde_json::Value) -> Container<'_> {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        // Shorter than Docker's, so that the cgroup does not give it away.
        let id = format!("{:016x}{:08x}{:08x}", random(), std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
        let namespaces = ["pid", "mount", "ipc", "uts", "network"].map(|kind| json!({ "type": kind }));
        std::fs::create_dir(self.path(&id)).unwrap();
        // runsc lets no two containers of a pod have one root.
        let root = if annotations == json!({}) { "rootfs".into() } else { format!("{id}/rootfs") };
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
        let options = if runtime.contains("runsc") { "--network=none --ignore-cgroups" } else { "" };
        let runtime = format!("{runtime} --root={} {options}", self.path("state").display());
        let process = self.spawn(&format!("exec {runtime} run --bundle $PWD/{id} {id}"));
        let mut container = Container { lab: self, runtime, id, process };
        container.process.wait_for("ready", 1);
        container
    }
}

fn random() -> u64 {
    std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), 0)
}

impl Container<'_> {
    fn find(&self, wanted: impl Fn(u32, &str) -> bool) -> u32 {
        let arguments = |pid| {
            String::from_utf8_lossy(&std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default()).into_owned()
        };
        self.process.family().into_iter().find(|&pid| wanted(pid, &arguments(pid))).unwrap()
    }

    pub fn sentry(&self) -> u32 {
        self.find(|_, arguments| arguments.starts_with("runsc-sandbox"))
    }

    pub fn gofer(&self) -> u32 {
        self.find(|_, arguments| arguments.starts_with("runsc-gofer"))
    }

    /// The first process that maps a file with this in its path.
    pub fn process_mapping(&self, path: &str) -> u32 {
        self.find(|pid, _| {
            std::fs::read_to_string(format!("/proc/{pid}/maps"))
                .is_ok_and(|maps| maps.lines().any(|line| line.contains(" r-x") && line.contains(path)))
        })
    }

    /// Maps the sandbox by its sentry, and returns the stubs among the pids that perf should get.
    #[track_caller]
    pub fn map_stubs(&self, options: &str) -> String {
        let output = self.lab.sh(&format!("perfmap-gen --json --pid {} {options}", self.sentry()));
        print!("{}", output.stderr);
        let pids: Vec<_> = output.json()["perf_pids"].as_array().unwrap().iter().map(ToString::to_string).collect();
        assert_eq!(pids[0], self.sentry().to_string());
        pids[1..].join(",")
    }
}

impl Drop for Container<'_> {
    fn drop(&mut self) {
        for pid in self.process.family() {
            _ = std::fs::remove_file(format!("/tmp/perf-{pid}.map"));
        }
        self.lab.run(&format!("{0} kill {1} KILL || true; {0} delete --force {1}", self.runtime, self.id));
    }
}
