//! Containers and pods by name, under dockerd, containerd and podman.

use crate::lab;
use crate::support::{Lab, Output, Running, runscs};
use serde_json::{Value, json};

#[derive(Clone, Copy, Debug)]
enum Runtime {
    Runc,
    Gvisor,
}

/// An engine in namespaces of its own. Our commands stay outside them.
struct Engine<'a> {
    lab: &'a Lab,
    /// The start of a client's command line.
    client: String,
    /// A script that removes a container, with `CLIENT` and `NAME` to be filled in.
    remove: &'static str,
    /// The name of its redis container. Each engine has its own, since their tests run at the same time.
    name: &'static str,
    daemon: Running,
}

impl<'a> Engine<'a> {
    fn start(
        lab: &'a Lab,
        name: &'static str,
        daemon: &str,
        client: &str,
        remove: &'static str,
    ) -> Self {
        lab.sh(r#"printf '#!/bin/sh\nexec runsc --network=none "$@"\n' > runsc; chmod +x runsc
            mkdir -p image/{bin,tmp,proc,dev,sys,etc} etc work; cp $(command -v busybox) image/bin/sh
            cp -L /usr/bin/redis-{server,benchmark} image/bin; chmod a+rx image/bin/*
            cp -L --parents $(ldd image/bin/redis-server | grep -o '/lib[^ ]*') image
            cc -O1 $F/split.c -o image/bin/app; tar -C image -cf image.tar ."#);
        let private = "for directory in /run /opt /var/lib /dev/shm; do mount -t tmpfs none $directory; done
            mount -t overlay none -o lowerdir=/etc,upperdir=etc,workdir=work /etc; busybox ip link set lo up";
        lab.write("daemon", format!("{private}; echo ready; exec {daemon}"));
        let daemon = lab.start("unshare --mount --net sh -e daemon");
        let client = format!(
            "nsenter --target {} --mount --net --wd=$PWD {client}",
            daemon.pid
        );
        lab.sh(&format!(
            "for i in $(seq 100); do {client} version > /dev/null && break; sleep 0.2; done"
        ));
        Self {
            lab,
            client,
            remove,
            name,
            daemon,
        }
    }

    #[track_caller]
    fn sh(&self, arguments: &str) -> String {
        self.lab
            .sh(&format!(
                "{} {arguments} > said 2>&1 || {{ cat said >&2; false; }}; cat said",
                self.client
            ))
            .stdout
    }

    fn remove(&self, name: &str) {
        let script = self
            .remove
            .replace("CLIENT", &self.client)
            .replace("NAME", name);
        self.lab.run(&script);
    }

    /// Profiles redis with each runtime and each recorder. `run` gives the client's arguments that start a container,
    /// and `exec` those that run another command in it.
    fn profile_redis(&self, run: impl Fn(Runtime) -> String, exec: &str) {
        let name = self.name;
        for runtime in [Runtime::Runc, Runtime::Gvisor] {
            for recorder in [
                format!("perf --container {name} record $SAMPLING"),
                format!("record --container {name} -e cpu-clock:u"),
            ] {
                println!("{recorder}, under {runtime:?}");
                self.sh(&format!(
                    "{} /bin/redis-server --port 0 --unixsocket /tmp/redis --dir /tmp",
                    run(runtime)
                ));
                self.record_redis(&recorder, exec);
                self.remove(name);
                self.assert_redis_is_named();
            }
        }
    }

    /// Finds the container by its name, and records it while a benchmark starts inside it.
    fn record_redis(&self, recorder: &str, exec: &str) {
        let Self { lab, name, .. } = *self;
        let load = format!(
            "{} {exec} /bin/redis-benchmark -s /tmp/redis -c 2 -P 64 -n 6000 -t lrange_100",
            self.client
        );
        lab.write(
            "load",
            format!(
                "for i in $(seq 50); do {load} < /dev/null > loaded 2>&1 && break; sleep 0.1; done"
            ),
        );
        lab.sh(&format!("perfmap-gen explain --container {name}"))
            .prints(&format!("in container {name}"));
        lab.run("perfmap-gen explain --container web")
            .exits(1)
            .says("no container web")
            .says(name);
        let said = lab
            .sh(&format!("perfmap-gen {recorder} -o perf.data -- sh load"))
            .stderr;
        assert!(!said.contains("sampling by pid"), "{said}");
    }

    /// The recording has redis's functions and its container's name, and no process from outside the container.
    fn assert_redis_is_named(&self) {
        let Self { lab, name, .. } = *self;
        let names = lab.names("perf.data");
        let in_redis = names.share_where(|function, library| {
            library.ends_with("/bin/redis-server") && function != "[unknown]"
        });
        assert!(in_redis > 3.0, "{names:#?}");
        names.assert_named(90.0);
        assert!(names.share("_addReplyProtoToList") > 0.0, "{names:#?}");

        let comms = lab
            .sh("$PERF script -F comm")
            .prints("redis-server")
            .prints("redis-benchmark")
            .stdout;
        assert!(!comms.contains("perfmap-gen") && !comms.contains("dockerd"));

        let report = format!(
            "perfmap-gen report -i all.tar --container {name} --sort container-name,comm | tr -s ' '"
        );
        lab.sh(&format!(
            "perfmap-gen pack -o all.tar; rm -r home/.local; {report}"
        ))
        .prints(&format!("{name} redis-server"));
    }
}

impl Drop for Engine<'_> {
    fn drop(&mut self) {
        self.remove(self.name);
        self.remove("other");
        self.daemon.stop("TERM");
    }
}

/// Records the container `other` from a private cgroup namespace, with and without a cgroup mount of its own.
fn record_from_a_cgroup_namespace(docker: &Engine<'_>) {
    let lab = docker.lab;
    let pid = docker.sh("inspect -f '{{.State.Pid}}' other");
    let path = lab
        .sh(&format!("grep ^0:: /proc/{}/cgroup | cut -c4-", pid.trim()))
        .stdout;
    for own_mount in [
        "true",
        "mount -t tmpfs none /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup",
    ] {
        for selector in [
            "--container other".into(),
            format!("--cgroup {}", path.trim()),
        ] {
            for command in [
                format!("perf {selector} record $SAMPLING -o perf.data"),
                format!("record {selector} -e cpu-clock:u"),
            ] {
                let inside = format!(
                    "unshare --mount --cgroup bash -ec '{own_mount}; perfmap-gen {command} -- sleep 0.3'"
                );
                let said = in_a_new_cgroup(lab, &inside).stderr;
                lab.names("perf.data").assert_split();
                assert!(!said.contains("sampling by pid"), "{inside}: {said}");
                let containers = lab.sh("perfmap-gen report --sort container-name").stdout;
                assert!(!containers.contains("cache"), "{inside}: {said}");
            }
        }
    }
}

#[track_caller]
fn in_a_new_cgroup(lab: &Lab, inside: &str) -> Output {
    let group = "/sys/fs/cgroup/$(test -d /sys/fs/cgroup/unified && echo unified)/lab$$";
    lab.sh(&format!(
        "group={group}; mkdir $group; trap 'rmdir $group' EXIT; (echo $BASHPID > $group/cgroup.procs; {inside})"
    ))
}

/// Names a recording by stock perf of the container `other`, with nothing but what `docker save` writes.
fn name_from_a_saved_image(docker: &Engine<'_>) {
    let lab = docker.lab;
    let pid = docker.sh("inspect -f '{{.State.Pid}}' other");
    lab.record(pid.trim(), "--buildid-mmap");
    docker.sh("commit other committed");
    docker.remove("other");
    docker.sh("save -o saved.tar committed");
    lab.sh("rm -rf home");
    lab.injected("").assert_unnamed();
    let names = lab.injected("--image saved.tar:committed");
    names.assert_split();
}

#[test]
fn docker() {
    let lab = lab!("root" "perf" "dockerd" "redis-server" "runsc" "busybox");
    let daemon = "dockerd --config-file $PWD/daemon.json --exec-root $PWD/x --pidfile $PWD/p -H unix://$PWD/s \
                  --iptables=false --ip-forward=false --bridge=none --add-runtime runsc=$PWD/runsc";
    lab.write(
        "daemon.json",
        json!({ "data-root": lab.path("data") }).to_string(),
    );
    let docker = Engine::start(
        &lab,
        "cache",
        daemon,
        "docker -H unix://$PWD/s",
        "CLIENT rm -f NAME",
    );
    docker.sh("import image.tar image");
    docker.sh("run -d --name other --network none image /bin/app");
    docker.sh("run -d --name cache --network none image /bin/sh -c '/bin/app; true'");
    lab.with_each_perf(|| {
        lab.sh("perfmap-gen perf --container other --container cache record $SAMPLING -o perf.data -- sleep 0.5");
        lab.names("perf.data").assert_split();
        lab.sh("perfmap-gen report --sort container-name").prints("other").prints("cache");
    });
    record_from_a_cgroup_namespace(&docker);

    let mut top =
        lab.spawn("exec perfmap-gen perf --container other top --stdio -e cpu-clock:u -d 1");
    top.wait_for("three_quarters", 1);
    top.stop("TERM");
    let shell = docker.sh("inspect -f '{{.State.Pid}}' cache");
    lab.sh(&format!(
        "perfmap-gen perf record $SAMPLING -o perf.data -p {} -- sleep 0.2; perfmap-gen report",
        shell.trim()
    ))
    .says("warning: perf.data has no samples")
    .says("1 child process");
    docker.remove("cache");
    name_from_a_saved_image(&docker);

    let run = |runtime| {
        let runtime = match runtime {
            Runtime::Runc => "runc",
            Runtime::Gvisor => "runsc",
        };
        format!("run -d --name cache --network none --runtime {runtime} image")
    };
    docker.profile_redis(run, "exec cache");
}

#[test]
fn containerd() {
    let lab = lab!("root" "perf" "containerd" "redis-server" "runsc" "busybox");
    lab.write("config.toml", "disabled_plugins = ['cri']");
    let daemon = "containerd --config config.toml --root $PWD/r --state $PWD/s --address $PWD/sock";
    let ctr = Engine::start(
        &lab,
        "queue",
        daemon,
        "ctr --address $PWD/sock",
        "CLIENT task rm -f NAME || true; CLIENT container rm NAME",
    );
    let run = |runtime| {
        let option = match runtime {
            Runtime::Runc => "",
            Runtime::Gvisor => "--runc-binary $PWD/runsc",
        };
        format!("run -d --null-io {option} --rootfs $PWD/image queue")
    };
    ctr.profile_redis(run, "task exec --exec-id load$i queue");
}

#[test]
fn podman() {
    let lab = lab!("root" "perf" "podman" "redis-server" "runsc" "busybox");
    let client =
        "podman --root $PWD/r --runroot /run/p --cgroup-manager cgroupfs --events-backend file";
    let podman = Engine::start(&lab, "board", "sleep 600", client, "CLIENT rm -f -t 0 NAME");
    podman.sh("import image.tar image");
    let limits = "--ulimit nofile=1024:1024 --ulimit nproc=1024:1024";
    let run = |runtime| {
        let runtime = match runtime {
            Runtime::Runc => "runc",
            Runtime::Gvisor => "$PWD/runsc",
        };
        format!("--runtime {runtime} run -d --name board --network none {limits} image")
    };
    podman.profile_redis(run, "exec board");
}

/// The annotations that containerd gives a container of the pod `shop/cart-7d9f`.
fn pod_annotations(kind: &str, name: &str, sandbox: &str) -> Value {
    json!({
        "io.kubernetes.cri.container-type": kind,
        "io.kubernetes.cri.container-name": name,
        "io.kubernetes.cri.sandbox-id": sandbox,
        "io.kubernetes.cri.sandbox-name": "cart-7d9f",
        "io.kubernetes.cri.sandbox-namespace": "shop",
    })
}

#[test]
fn each_guest_of_a_gvisor_pod_has_its_own_container_and_comm() {
    let lab = lab!("root" "perf" "runsc" "busybox" "go");
    lab.rootfs();
    lab.sh("cc -O1 $F/split.c -o rootfs/bin/cart; cc -O1 -static -DMAJOR=log_major -DMINOR=log_minor $F/split.c -o rootfs/bin/logger");

    for runsc in runscs() {
        let pause = lab.container_with(
            &runsc,
            "echo ready; sleep 600",
            pod_annotations("sandbox", "", ""),
        );
        let cart = lab.container_with(
            &runsc,
            "exec cart",
            pod_annotations("container", "app", &pause.id),
        );
        let logger = lab.container_with(
            &runsc,
            "cart 2500; exec /bin/logger",
            pod_annotations("container", "sidecar", &pause.id),
        );
        lab.sh("perfmap-gen perf --runtime-root state --pod shop/cart record $SAMPLING -o perf.data -- sleep 4");
        lab.run("perfmap-gen explain --runtime-root state --pod shop/till")
            .exits(1)
            .says("shop/cart-7d9f");
        // As in a sidecar that does not have the state directory.
        let hidden = format!(
            "mv state elsewhere; trap 'mv elsewhere state' EXIT; perfmap-gen explain --json --pid {}",
            pause.sentry()
        );
        let explained = lab.sh(&hidden).json();
        let processes = explained["processes"].as_array().unwrap();
        assert_eq!(processes[0]["gofers"].as_array().unwrap().len(), 3);
        let program = processes
            .iter()
            .find(|process| process["program"] == "/bin/logger");
        let program = program.unwrap_or_else(|| panic!("{explained:#}"));
        assert_eq!(program["container"], logger.id);
        drop((logger, cart, pause));
        for (comm, _, function, _) in lab.rows("") {
            if function.contains("quarter") {
                assert_eq!(comm, "cart", "{function}");
            }
            if function.starts_with("log_") {
                assert_eq!(comm, "logger", "{function}");
            }
        }
        let rows = |options: &str| {
            lab.sh(&format!(
                "perfmap-gen report --percent-limit 3 {options} | grep -v '^#' | awk '{{ print $3, $4, $5 }}' | sort"
            ))
            .stdout
        };
        assert_eq!(
            rows("--sort pod,container-name,comm --dsos cart,logger"),
            "shop/cart-7d9f app cart\nshop/cart-7d9f sidecar cart\nshop/cart-7d9f sidecar logger\n"
        );
        assert_eq!(rows("--sort comm --container app"), "cart  \n");
        lab.sh(
            "perfmap-gen report --format pprof -o cpu.pb.gz; go tool pprof -tags cpu.pb.gz 2>&1",
        )
        .prints("shop/cart-7d9f")
        .prints("sidecar");
        lab.sh("perfmap-gen explain -i perf.data")
            .prints("container app (");
    }
}

#[test]
fn the_wrapper_takes_the_other_selectors() {
    let lab = lab!("perf");
    let name = format!("own{}", std::process::id());
    lab.sh(&format!("cc -O1 $F/split.c -o {name}"));
    let shell = lab.start(&format!("sh -c './{name}; true'"));
    for selector in [format!("--name ^{name}$"), format!("--pid {}", shell.pid)] {
        lab.sh(&format!(
            "perfmap-gen perf {selector} record $SAMPLING -o perf.data -- sleep 0.4"
        ));
        lab.names("perf.data").assert_split();
        lab.run(&format!("perfmap-gen perf {selector} record -p 1"))
            .exits(2)
            .says("both");
    }
}
