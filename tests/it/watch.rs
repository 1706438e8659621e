//! Sidecar and cron: names that outlive the process.

use crate::lab;
use crate::support::{Lab, MARK, Names, as_user, deleted, runscs, start_watch, wait_until};
use serde_json::Value;
use std::path::Path;

#[test]
fn names_are_right_after_the_container_is_gone() {
    let lab = lab!("root" "perf" "runc" "runsc" "busybox");
    for runtime in ["runc".into()].into_iter().chain(runscs()) {
        println!("under {runtime}");
        lab.rootfs();
        lab.sh("cc -O1 $F/split.c -o rootfs/bin/app");
        let mut container = lab.container(
            &runtime,
            "echo ready; read go; /bin/app 800; echo over; read go",
        );
        let mut watch = start_watch(
            &lab,
            &format!("--container {:.12} --runtime-root state", container.id),
        );
        let pids = lab.sh(&format!("perfmap-gen --json --no-save --container {:.12} --runtime-root state | tr -d ' \\n' | grep -oP 'perf_pids\":.\\K[0-9,]+'", container.id)).stdout;
        let mut perf = lab.start_recording(&format!("-p {}", pids.trim()));
        container.process.send_line();
        container.process.wait_for("over", 1);
        let id = container.id.clone();
        drop(container);
        lab.sh("rm -r rootfs");
        perf.stop("INT");
        assert_eq!(watch.stop("TERM"), 0);
        assert!(lab.names("perf.data").share("[unknown]") > 90.0);
        lab.injected("")
            .assert_split_of("three_quarters", "one_quarter", 90.0)
            .assert_in("three_quarters", "/bin/app");
        lab.sh(&format!(
            "perfmap-gen report --sort container,symbol --container {id:.12}"
        ))
        .prints(&format!("{id:.12}  [.] three_quarters"));
    }
}

/// Each job has one function whose name begins with `job_`.
fn named_jobs(names: &Names) -> usize {
    let functions = names.0.keys();
    functions
        .filter(|(name, _)| name.starts_with("job_"))
        .count()
}

#[test]
fn jobs_of_50_ms_with_deleted_binaries() {
    let lab = lab!("perf");
    lab.sh("cc -O1 $F/split.c -o app");
    // Each has content of its own, so that none can borrow another's snapshot.
    lab.write("jobs", "echo ready; read go
        for i in $(seq 200); do sed s/three_quarters/job_$((1000000000 + i))/ app > job; chmod +x job; exec 3< job; rm job; /proc/self/fd/3 50 > /dev/null; done");
    let mut jobs = lab.start("bash jobs");
    let mut watch = start_watch(&lab, &format!("--pid {} --no-map", jobs.pid));
    let mut perf = lab.start_recording(&format!("-p {}", jobs.pid));
    jobs.send_line();
    assert_eq!((jobs.wait(), watch.wait()), (0, 0));
    perf.stop("INT");

    assert_eq!(named_jobs(&lab.names("perf.data")), 0);
    let jobs = named_jobs(&lab.injected(""));
    println!("{jobs} of 200 jobs are named");
    assert!(jobs >= 190, "{jobs} of 200 jobs are named");
}

#[test]
fn dlopen_and_dlclose_are_followed_by_events_and_by_polling() {
    let lab = lab!("root" "perf");
    // With the /proc of another pid namespace, the kernel's pids are of no use.
    for sidecar in ["", "unshare --fork --pid --kill-child=TERM"] {
        lab.sh("rm -rf home; cc $F/launch.c -o launch; cc -O1 -shared -fPIC -DLIBRARY $F/split.c -o a.so
            cc -O1 -shared -fPIC -DLIBRARY -DMAJOR=other_major -DMINOR=other_minor $F/split.c -o b.so");
        let mut app = lab.start("./launch library ./a.so ./b.so");
        let mut watch = lab.spawn(&format!(
            "exec {sidecar} perfmap-gen watch -v --json --proc /proc --interval 50ms --pid {} --metrics-file metrics",
            app.pid
        ));
        watch.wait_for("saved pid", 1);
        let mut perf = lab.start_recording(&format!("-p {}", app.pid));
        lab.sh("sleep 0.3");
        app.send_line();
        watch.wait_for("saved pid", 2);
        lab.sh("sleep 0.3; rm a.so b.so");
        perf.stop("INT");
        app.send_line();
        assert_eq!((app.wait(), watch.wait()), (0, 0));
        // A poll that finds nothing new is not saved, so only events show that the first library stayed.
        let mark = if sidecar.is_empty() { "" } else { MARK };
        lab.injected("")
            .assert_named(99.0)
            .assert_split_of(
                &format!("three_quarters{mark}"),
                &format!("one_quarter{mark}"),
                15.0,
            )
            .assert_split_of("other_major", "other_minor", 15.0);
        for line in watch.log().lines() {
            let message: Value = serde_json::from_str(line).unwrap();
            assert!(message["level"].is_string());
        }
        assert_eq!(watch.log().contains("polling every"), !sidecar.is_empty());
        assert!(
            lab.read("metrics").contains(
                "# TYPE perfmap_gen_snapshots_total counter\nperfmap_gen_snapshots_total "
            )
        );
    }
}

#[test]
fn a_process_whose_events_were_lost_is_found_anyway() {
    let lab = lab!();
    lab.sh("cc -O1 $F/split.c -o app");
    let flood = "for i in $(seq 3000); do /bin/true; done";
    let mut jobs = lab.start(&format!(
        "taskset -c 0 bash -c 'echo ready; read go; {flood}; ./app & read go; /bin/true; wait'"
    ));
    let mut watch = start_watch(
        &lab,
        &format!("--pid {} --no-map --metrics-file metrics", jobs.pid),
    );
    watch.pause();
    jobs.send_line();
    jobs.wait_for("ready", 2);
    watch.resume();
    watch.wait_for("(app)", 1);
    // The kernel reports the loss with its next record.
    jobs.send_line();
    wait_until("the loss is counted", || {
        lab.succeeds("grep '^perfmap_gen_lost_events_total [1-9]' metrics")
    });
    assert_eq!(watch.stop("TERM"), 0);
}

/// A cgroup of our own in each kind of hierarchy that is mounted.
struct Cgroups<'a> {
    lab: &'a Lab,
    directories: Vec<String>,
}

impl<'a> Cgroups<'a> {
    fn new(lab: &'a Lab) -> Self {
        let mounts = lab
            .sh("findmnt -nro TARGET -t cgroup2 | head -1; findmnt -nro TARGET -t cgroup | grep pids || true")
            .stdout;
        let mut directories = Vec::new();
        for mount in mounts.lines() {
            let directory = format!("{mount}/perfmap-gen-test-{}", std::process::id());
            lab.sh(&format!("mkdir -p {directory}/below"));
            directories.push(directory);
        }
        Self { lab, directories }
    }
}

impl Drop for Cgroups<'_> {
    fn drop(&mut self) {
        for directory in &self.directories {
            self.lab
                .run(&format!("rmdir {directory}/below {directory}"));
        }
    }
}

#[test]
fn a_cgroup_is_watched_and_recorded() {
    let lab = lab!("root" "perf");
    lab.sh("cc -O1 $F/split.c -o app; cp app outsider");
    let cgroups = Cgroups::new(&lab);
    for directory in &cgroups.directories {
        let mut watch = start_watch(&lab, &format!("--all-maps --cgroup {directory}"));
        let app = lab.start(&format!(
            "sh -c 'echo $$ > {directory}/below/cgroup.procs; exec ./app'"
        ));
        let outsider = lab.start("./outsider");
        watch.wait_for(&format!("saved pid {} (app)", app.pid), 1);
        wait_until("it has a map", || Path::new(&app.map_path()).exists());
        assert_eq!(watch.stop("TERM"), 0);
        assert!(!watch.log().contains("outsider"));
        let report = lab
            .sh(&format!(
                "perfmap-gen record -e cpu-clock:u --cgroup {directory} --duration 0.8; perfmap-gen report --sort pid"
            ))
            .stdout;
        assert!(
            report.contains(&format!(" {}\n", app.pid))
                && !report.contains(&format!(" {}\n", outsider.pid)),
            "{report}"
        );
    }
}

#[test]
fn all_and_name_in_a_pid_namespace_of_our_own() {
    let lab = lab!("root" "perf");
    lab.write(
        "run",
        "set -e; mount -t tmpfs none /tmp; cc -O1 $F/split.c -o wanted; cp wanted other
        perfmap-gen watch -v $1 2> log & until grep -q watching log; do sleep 0.05; done
        ./wanted 100; ./other 100; kill $!; wait $!
        ./wanted > out & sleep 0.1; rm wanted; perfmap-gen $1; grep -c one_quarter /tmp/perf-$!.map
        perfmap-gen record -e cpu-clock:u $1 --duration 0.8",
    );
    for (selector, has_other) in [("--all", true), ("--name=^want", false)] {
        lab.sh(&format!(
            "unshare --fork --pid --mount-proc --kill-child bash run {selector}"
        ));
        let log = lab.read("log");
        assert!(log.contains("(wanted)"));
        assert_eq!(log.contains("(other)"), has_other);
        lab.sh("$PERF script -F ip,sym,dso --comms wanted")
            .names()
            .assert_split();
    }
}

#[test]
fn switched_files_are_fixed_as_they_are_finished() {
    let lab = lab!("perf");
    let app = deleted(&lab, "");
    lab.sh("mkdir out");
    let mut watch = start_watch(&lab, &format!("--pid {} --inject-dir out", app.pid));
    let mut perf = lab.spawn(&format!(
        "exec $PERF record $SAMPLING --switch-output=1s -o out/perf.data -p {}",
        app.pid
    ));
    watch.wait_for("rewrote", 2);
    perf.stop("INT");
    assert_eq!(watch.stop("TERM"), 0);
    for file in lab.sh("ls out/perf.data.* | head -2").stdout.lines() {
        lab.names(file).assert_split();
    }
}

#[test]
fn cron_runs_are_silent_rewrite_nothing_and_may_overlap() {
    let lab = lab!();
    let app = deleted(&lab, "");
    let once = format!("perfmap-gen watch --once -q --all-maps --pid {}", app.pid);
    let output = lab
        .sh(&format!("for i in $(seq 20); do {once} & pids+=($!); done; for pid in ${{pids[@]}}; do wait $pid; done"));
    assert_eq!(output.stdout + &output.stderr, "");
    let state = format!(
        "find home {} -type f -printf '%p %i %T@\\n' | sort",
        app.map_path()
    );
    assert_eq!(
        lab.sh(&state).stdout,
        lab.sh(&format!("{once}; {state}")).stdout
    );
    lab.sh(&format!("grep ' three_quarters$' {}", app.map_path()));
}

#[test]
fn a_quiet_cron_run_warns_of_a_name_that_matches_nothing() {
    let lab = lab!();
    for selector in [
        "--container no-such-thing",
        "--pod no-such-thing",
        "--name no-such-thing",
    ] {
        lab.sh(&format!("perfmap-gen watch --once -q {selector}"))
            .says("warning")
            .says("no-such-thing");
    }
}

#[test]
fn one_scan_fails_if_it_cannot_write_its_metrics() {
    let lab = lab!();
    lab.run("perfmap-gen watch --once --pid $$ --metrics-file missing/metrics")
        .exits(1)
        .says("cannot write missing/metrics");
}

/// The row of `explain` for the binary whose path ends with `name`.
fn binary_row<'a>(report: &'a Value, name: &str) -> &'a Value {
    let rows = report["processes"][0]["binaries"].as_array().unwrap();
    rows.iter()
        .find(|row| row["path"].as_str().unwrap().ends_with(name))
        .unwrap()
}

/// Where `user` finds each of four binaries, or `-`: the deleted program, a library that is still on disk, a deleted
/// one that the process has a descriptor for, and a deleted one that is only mapped.
fn places_found(lab: &Lab, user: &str, pid: u32) -> [String; 4] {
    let report = lab
        .sh(&format!("{user} perfmap-gen explain --json --pid {pid}"))
        .json();
    let missing = binary_row(&report, "/gone.so").to_string();
    assert!(
        missing.contains("CAP_CHECKPOINT_RESTORE") || missing.contains("\"map_files\""),
        "{missing}"
    );
    ["/exe", "/good.so", "/held.so", "/gone.so"].map(|name| {
        let place = binary_row(&report, name)["found_in"]
            .as_str()
            .unwrap_or("-");
        place.split(" of pid").next().unwrap().to_owned()
    })
}

#[test]
fn the_capability_table_row_by_row() {
    let lab = lab!("root");
    lab.sh("cc $F/launch.c -o launch; cc -O1 -shared -fPIC -DLIBRARY $F/split.c -o good.so; cp good.so held.so; cp good.so gone.so; cp launch exe");
    let owner = as_user(&lab, 4242, "");
    let app = lab.start(&format!(
        "{owner} LD_PRELOAD='./held.so ./gone.so' ./exe library ./good.so 7< held.so"
    ));
    lab.sh("rm exe held.so gone.so");
    let places = |uid, capabilities| places_found(&lab, &as_user(&lab, uid, capabilities), app.pid);
    lab.run(&format!(
        "{} perfmap-gen --pid {}",
        as_user(&lab, 4243, ""),
        app.pid
    ))
    .exits(1)
    .says("CAP_SYS_PTRACE");
    assert_eq!(
        places(4242, ""),
        ["exe", "its own root", "descriptor 7", "-"]
    );
    assert_eq!(places(4243, "+perfmon"), ["-", "the host", "-", "-"]);
    assert_eq!(
        places(4243, "+sys_ptrace"),
        ["exe", "its own root", "-", "-"]
    );
    assert_eq!(
        places(4243, "+sys_ptrace,+dac_read_search"),
        ["exe", "its own root", "descriptor 7", "-"]
    );
    assert_eq!(
        places(4243, "+sys_ptrace,+dac_read_search,+checkpoint_restore"),
        ["map_files"; 4]
    );
    assert_eq!(
        places(4243, "+sys_ptrace,+dac_read_search,+sys_admin"),
        ["map_files"; 4]
    );
}

#[test]
fn hostile_files_at_a_binary_s_path_cost_nothing() {
    let lab = lab!("root");
    let user = as_user(&lab, 4242, "");
    lab.sh("cc -O1 $F/split.c -o app; cc -O1 -shared -fPIC -DLIBRARY -DMAJOR=secret -DMINOR=also_secret $F/split.c -o secret.so");
    for trap in [
        "ln -s $PWD/secret.so",
        "ln -s ../../../../../../../../$PWD/secret.so",
        "mkfifo",
        "device() { mknod -m 666 $1 c 1 5; }; device",
        "truncate -s 1T",
    ] {
        lab.sh("rm -rf jail; install -D app jail/app; cp secret.so jail/lib.so; cp -L --parents $(ldd app | grep -o '/lib[^ ]*') jail");
        let app = lab.start("env LD_PRELOAD=/lib.so chroot --userspec 4242:4242 jail /app");
        let output = lab.sh(&format!(
            "rm jail/lib.so; {trap} jail/lib.so; {user} timeout 20 perfmap-gen --no-save -o - --pid {}",
            app.pid
        ));
        // The host's own path to the trap may be followed; the target's root may not be left.
        let said = output.prints(" three_quarters\n").stderr;
        assert!(!said.contains("lib.so: found in its own root"), "{trap}");
    }
    let app = lab.start("./app");
    lab.sh(&format!(
        "cp app huge; truncate -s 1T huge; timeout 20 perfmap-gen --pid {} --binary huge",
        app.pid
    ));
}

#[test]
fn a_hung_fuse_mount_does_not_stop_the_others() {
    let lab = lab!("root" "fusermount3");
    lab.sh("cc -O1 $F/split.c -o app; cc $F/stall.c -lfuse3 -o fuse; mkdir mount");
    let stuck = lab.start(
        "unshare --mount sh -c './fuse app mount & until [ -e mount/app ]; do sleep 0.05; done; exec mount/app'",
    );
    let healthy = lab.start("./app");
    lab.sh(&format!("perfmap-gen --no-save -o - --pid {}", stuck.pid))
        .prints(" three_quarters\n");
    let mut run = lab.spawn(&format!(
        "touch stall; exec perfmap-gen --pid {},{}",
        stuck.pid, healthy.pid
    ));
    run.wait_for("did not answer", 1);
    lab.sh(&format!(
        "grep ' three_quarters$' {}; grep ' puts$' {}; rm stall",
        healthy.map_path(),
        stuck.map_path()
    ));
    assert_eq!(run.wait(), 0);
}

#[test]
fn a_file_that_is_truncated_as_we_read_it() {
    let lab = lab!();
    lab.sh("cc -O1 $F/split.c -o app; cc -O1 -shared -fPIC -DLIBRARY -DMAJOR=a_major -DMINOR=a_minor -nostartfiles $F/split.c -o whole.so; cp whole.so lib.so");
    let app = lab.start("env LD_BIND_NOW=1 LD_PRELOAD=./lib.so ./app");
    let _shredder = lab.spawn(
        "while :; do truncate -s $((RANDOM % 15000)) lib.so; dd if=whole.so of=lib.so conv=notrunc status=none; done",
    );
    for _ in 0..30 {
        lab.sh(&format!("perfmap-gen -o - --pid {}", app.pid))
            .prints(" three_quarters\n");
    }
}
