//! Containers and pods by name, under dockerd, containerd and podman.

use crate::lab;
use crate::support::{Lab, Running, runscs};
use serde_json::json;

/// An engine in namespaces of its own. Our commands stay outside them.
struct Engine<'a> {
    lab: &'a Lab,
    /// The start of a client's command line.
    client: String,
    remove: &'static str,
    /// What it calls its redis. Other engines run at the same time.
    name: &'static str,
    daemon: Running,
}

impl<'a> Engine<'a> {
    fn start(lab: &'a Lab, name: &'static str, daemon: &str, client: &str, remove: &'static str) -> Self {
        lab.sh(r#"printf '#!/bin/sh\nexec runsc --network=none "$@"\n' > runsc; chmod +x runsc
            mkdir -p image/{bin,tmp,proc,dev,sys,etc} etc work; cp $(command -v busybox) image/bin/sh
            cp -L /usr/bin/redis-{server,benchmark} image/bin; chmod a+rx image/bin/*
            cp -L --parents $(ldd image/bin/redis-server | grep -o '/lib[^ ]*') image
            cc -O1 $F/split.c -o image/bin/app; tar -C image -cf image.tar ."#);
        let private = "for folder in /run /opt /var/lib /dev/shm; do mount -t tmpfs none $folder; done
            mount -t overlay none -o lowerdir=/etc,upperdir=etc,workdir=work /etc; busybox ip link set lo up";
        lab.write("daemon", format!("{private}; echo ready; exec {daemon}"));
        let daemon = lab.start("unshare --mount --net sh -e daemon");
        let client = format!("nsenter --target {} --mount --net --wd=$PWD {client}", daemon.pid);
        lab.sh(&format!("for i in $(seq 100); do {client} version > /dev/null && break; sleep 0.2; done"));
        Self { lab, client, remove, name, daemon }
    }

    #[track_caller]
    fn sh(&self, arguments: &str) -> String {
        self.lab.sh(&format!("{} {arguments} > said 2>&1 || {{ cat said >&2; false; }}; cat said", self.client)).stdout
    }

    fn remove(&self, name: &str) {
        self.lab.run(&self.remove.replace("CLIENT", &self.client).replace("NAME", name));
    }

    /// Profiles redis, whose client `exec` starts during the recording, with each runtime.
    fn profile_redis(&self, run: impl Fn(bool) -> String, exec: &str) {
        let Self { lab, name, .. } = *self;
        for (is_sandbox, recorder) in [false, true].into_iter().flat_map(|is| {
            [
                (is, format!("perf --container {name} record $SAMPLING")),
                (is, format!("record --container {name} -e cpu-clock:u")),
            ]
        }) {
            println!("{recorder}, in a sandbox: {is_sandbox}");
            self.sh(&format!("{} /bin/redis-server --port 0 --unixsocket /tmp/redis --dir /tmp", run(is_sandbox)));
            let load =
                format!("{} {exec} /bin/redis-benchmark -s /tmp/redis -c 2 -P 64 -n 6000 -t lrange_100", self.client);
            lab.write(
                "load",
                format!("for i in $(seq 50); do {load} < /dev/null > loaded 2>&1 && break; sleep 0.1; done"),
            );
            lab.sh(&format!("perfmap-gen explain --container {name}")).prints(&format!("in container {name}"));
            lab.run("perfmap-gen explain --container web").exits(1).says("no container web").says(name);
            let said = lab.sh(&format!("perfmap-gen {recorder} -o perf.data -- sh load")).stderr;
            assert!(!said.contains("sampling by pid"), "{said}");
            self.remove(name);
            let names = lab.names("perf.data");
            let in_redis = |name: &str, library: &str| library.ends_with("/bin/redis-server") && name != "[unknown]";
            assert!(
                names.share_where(in_redis) > 3.0 && names.assert_named(90.0).share("_addReplyProtoToList") > 0.0,
                "{names:#?}"
            );
            let comms = lab.sh("$PERF script -F comm").prints("redis-server").prints("redis-benchmark").stdout;
            assert!(!comms.contains("perfmap-gen") && !comms.contains("dockerd"));
            let report =
                format!("perfmap-gen report -i all.tar --container {name} --sort container-name,comm | tr -s ' '");
            lab.sh(&format!("perfmap-gen pack -o all.tar; rm -r home/.local; {report}"))
                .prints(&format!("{name} redis-server"));
        }
    }
}

impl Drop for Engine<'_> {
    fn drop(&mut self) {
        [self.name, "other"].iter().for_each(|name| self.remove(name));
        self.daemon.stop("TERM");
    }
}

#[test]
fn docker() {
    let lab = lab!("root" "perf" "dockerd" "redis-server" "runsc" "busybox");
    let daemon = "dockerd --config-file $PWD/daemon.json --exec-root $PWD/x --pidfile $PWD/p -H unix://$PWD/s \
                  --iptables=false --ip-forward=false --bridge=none --add-runtime runsc=$PWD/runsc";
    lab.write("daemon.json", json!({ "data-root": lab.path("data") }).to_string());
    let docker = Engine::start(&lab, "cache", daemon, "docker -H unix://$PWD/s", "CLIENT rm -f NAME");
    docker.sh("import image.tar image");
    docker.sh("run -d --name other --network none image /bin/app");
    docker.sh("run -d --name cache --network none image /bin/sh -c '/bin/app; true'");
    lab.with_each_perf(|| {
        lab.sh("perfmap-gen perf --container other --container cache record $SAMPLING -o perf.data -- sleep 0.5");
        lab.names("perf.data").assert_split();
        lab.sh("perfmap-gen report --sort container-name").prints("other").prints("cache");
    });
    // From a private cgroup namespace, and with a cgroup mount of its own as well.
    let path = lab
        .sh(&format!("grep ^0:: /proc/{}/cgroup | cut -c4-", docker.sh("inspect -f '{{.State.Pid}}' other").trim()))
        .stdout;
    for own_mount in ["true", "mount -t tmpfs none /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup"] {
        for selector in ["--container other".into(), format!("--cgroup {}", path.trim())] {
            for command in
                [format!("perf {selector} record $SAMPLING -o perf.data"), format!("record {selector} -e cpu-clock:u")]
            {
                let group = "/sys/fs/cgroup/$(test -d /sys/fs/cgroup/unified && echo unified)/lab$$";
                let inside =
                    format!("unshare --mount --cgroup bash -ec '{own_mount}; perfmap-gen {command} -- sleep 0.3'");
                let said = lab.sh(&format!("group={group}; mkdir $group; trap 'rmdir $group' EXIT; (echo $BASHPID > $group/cgroup.procs; {inside})")).stderr;
                lab.names("perf.data").assert_split();
                assert!(
                    !said.contains("sampling by pid")
                        && !lab.sh("perfmap-gen report --sort container-name").stdout.contains("cache"),
                    "{inside}: {said}"
                );
            }
        }
    }
    let mut top = lab.spawn("exec perfmap-gen perf --container other top --stdio -e cpu-clock:u -d 1");
    top.wait_for("three_quarters", 1);
    top.stop("TERM");
    let shell = docker.sh("inspect -f '{{.State.Pid}}' cache");
    lab.sh(&format!(
        "perfmap-gen perf record $SAMPLING -o perf.data -p {} -- sleep 0.2; perfmap-gen report",
        shell.trim()
    ))
    .says("warning: perf.data has no samples")
    .says("1 child process");
    ["cache", "other"].iter().for_each(|name| docker.remove(name));
    let runtime = |is_sandbox| if is_sandbox { "runsc" } else { "runc" };
    docker.profile_redis(
        |is_sandbox| format!("run -d --name cache --network none --runtime {} image", runtime(is_sandbox)),
        "exec cache",
    );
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
    let runtime = |is_sandbox| if is_sandbox { "--runc-binary $PWD/runsc" } else { "" };
    ctr.profile_redis(
        |is_sandbox| format!("run -d --null-io {} --rootfs $PWD/image queue", runtime(is_sandbox)),
        "task exec --exec-id load$i queue",
    );
}

#[test]
fn podman() {
    let lab = lab!("root" "perf" "podman" "redis-server" "runsc" "busybox");
    let client = "podman --root $PWD/r --runroot /run/p --cgroup-manager cgroupfs --events-backend file";
    let podman = Engine::start(&lab, "board", "sleep 600", client, "CLIENT rm -f -t 0 NAME");
    podman.sh("import image.tar image");
    let limits = "--ulimit nofile=1024:1024 --ulimit nproc=1024:1024";
    let runtime = |is_sandbox| if is_sandbox { "$PWD/runsc" } else { "runc" };
    podman.profile_redis(
        |is_sandbox| format!("--runtime {} run -d --name board --network none {limits} image", runtime(is_sandbox)),
        "exec board",
    );
}

#[test]
fn each_guest_of_a_gvisor_pod_has_its_own_container_and_comm() {
    let lab = lab!("root" "perf" "runsc" "busybox" "go");
    lab.rootfs();
    lab.sh("cc -O1 $F/split.c -o rootfs/bin/cart; cc -O1 -static -DMAJOR=log_major -DMINOR=log_minor $F/split.c -o rootfs/bin/logger");
    let annotations = |kind: &str, name: &str, sandbox: &str| {
        let all = [
            ("container-type", kind),
            ("container-name", name),
            ("sandbox-id", sandbox),
            ("sandbox-name", "cart-7d9f"),
            ("sandbox-namespace", "shop"),
        ];
        all.iter().map(|(key, value)| (format!("io.kubernetes.cri.{key}"), json!(value))).collect()
    };
    for runsc in runscs() {
        let pause = lab.container_with(&runsc, "echo ready; sleep 600", annotations("sandbox", "", ""));
        let cart = lab.container_with(&runsc, "exec cart", annotations("container", "app", &pause.id));
        let logger =
            lab.container_with(&runsc, "cart 2500; exec /bin/logger", annotations("container", "sidecar", &pause.id));
        lab.sh("perfmap-gen perf --runtime-root state --pod shop/cart record $SAMPLING -o perf.data -- sleep 4");
        lab.run("perfmap-gen explain --runtime-root state --pod shop/till").exits(1).says("shop/cart-7d9f");
        // As in a sidecar that does not have the state folder.
        let hidden = format!(
            "mv state elsewhere; trap 'mv elsewhere state' EXIT; perfmap-gen explain --json --pid {}",
            pause.sentry()
        );
        let explained = lab.sh(&hidden).json();
        let processes = explained["processes"].as_array().unwrap();
        assert_eq!(processes[0]["gofers"].as_array().unwrap().len(), 3);
        let program = processes.iter().find(|process| process["program"] == "/bin/logger");
        let program = program.unwrap_or_else(|| panic!("{explained:#}"));
        assert_eq!(program["container"], logger.id);
        drop((logger, cart, pause));
        for (comm, _, function, _) in lab.rows("") {
            assert!(
                (comm == "cart" || !function.contains("quarter"))
                    && (comm == "logger" || !function.starts_with("log_")),
                "{comm}: {function}"
            );
        }
        let rows = |options: &str| {
            lab.sh(&format!(
                "perfmap-gen report --percent-limit 3 {options} | grep -v '^#' | awk '{{ print $3, $4, $5 }}' | sort"
            ))
            .stdout
        };
        assert_eq!(
            rows("--sort pod,container-name,comm --comms exe --dsos cart,logger"),
            "shop/cart-7d9f app cart\nshop/cart-7d9f sidecar cart\nshop/cart-7d9f sidecar logger\n"
        );
        assert_eq!(rows("--sort comm --container app"), "cart  \n");
        lab.sh("perfmap-gen report --format pprof -o cpu.pb.gz; go tool pprof -tags cpu.pb.gz 2>&1")
            .prints("shop/cart-7d9f")
            .prints("sidecar");
        lab.sh("perfmap-gen explain -i perf.data").prints("container app (");
    }
}

#[test]
fn the_wrapper_takes_the_other_selectors() {
    let lab = lab!("perf");
    let name = format!("own{}", std::process::id());
    lab.sh(&format!("cc -O1 $F/split.c -o {name}"));
    let shell = lab.start(&format!("sh -c './{name}; true'"));
    for selector in [format!("--name ^{name}$"), format!("--pid {}", shell.pid)] {
        lab.sh(&format!("perfmap-gen perf {selector} record $SAMPLING -o perf.data -- sleep 0.4"));
        lab.names("perf.data").assert_split();
        lab.run(&format!("perfmap-gen perf {selector} record -p 1")).exits(2).says("both");
    }
}
