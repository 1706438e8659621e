//! Our map is never in a runtime's way.

use crate::lab;
use crate::support::{Lab, Running, as_user, start_watch, wait_until};
use std::path::Path;

/// A start script that execs `command` after a line on stdin.
fn launcher(lab: &Lab, prefix: &str, command: &str) -> Running {
    lab.start(&format!(
        "{prefix} sh -c 'echo ready; read line; exec {command}'"
    ))
}

/// Runs a script with pids and a /tmp of its own. In it, `next_pid N` chooses the pid of the next process.
fn run_in_namespaces(lab: &Lab, script: &str) {
    let prelude = "set -ex; mount -t tmpfs none /tmp; next_pid() { echo $(($1 - 1)) > /proc/sys/kernel/ns_last_pid; }";
    lab.write("run", format!("{prelude}\n{script}"));
    lab.sh("unshare --fork --pid --mount-proc --kill-child bash run");
}

/// The capabilities that the shipped unit has, as `setpriv` takes them.
fn unit_capabilities() -> String {
    let unit = include_str!("../../packaging/systemd/perfmap-gen.service");
    let listed = unit
        .lines()
        .find_map(|line| line.strip_prefix("CapabilityBoundingSet="))
        .unwrap();
    format!(
        "-all{}",
        listed.replace(' ', "").replace("CAP_", ",+").to_lowercase()
    )
}

#[test]
fn another_user_s_node_starts_and_lists_its_code_over_our_map() {
    let lab = lab!("root" "node");
    lab.sh("cp $F/jit.js .");
    let user = as_user(&lab, 4242, "");
    let unit = format!("setpriv --bounding-set {}", unit_capabilities());
    for namespace in ["", "unshare --user --map-root-user"] {
        for ours in [
            "perfmap-gen".into(),
            format!("{unit} perfmap-gen watch --once --all-maps"),
        ] {
            let node =
                "node --perf-basic-prof --logfile=/dev/null --no-logfile-per-isolate jit.js 1";
            let mut script = launcher(&lab, &format!("{user} {namespace}"), node);
            lab.sh(&format!(
                "{ours} --pid {}; stat -c '%u %g %a' {}",
                script.pid,
                script.map_path()
            ))
            .prints("4242 4242 600");
            script.send_line();
            assert_eq!(script.wait(), 0, "{}", script.log());
            lab.sh(&format!("grep hotScript {}", script.map_path()));
        }
    }
}

#[test]
fn watch_takes_its_map_away_when_a_root_launcher_runs_another_user_s_program() {
    let lab = lab!("root");
    let user = as_user(&lab, 4242, "");
    lab.write(
        "jit",
        "echo ready; read line; echo '10 10 listed' > /tmp/perf-$$.map",
    );
    let mut script = launcher(&lab, "", &format!("{user} sh jit"));
    let map = script.map_path();
    let _sidecar = lab.spawn(&format!(
        "exec perfmap-gen watch --all-maps --interval 1h --pid {}",
        script.pid
    ));
    wait_until("it has a map", || Path::new(&map).exists());
    script.send_line();
    script.wait_for("ready", 2);
    wait_until("the map has gone", || !Path::new(&map).exists());
    script.send_line();
    assert_eq!(script.wait(), 0, "{}", script.log());
}

#[test]
fn a_map_that_cannot_be_given_to_the_process_s_user_is_not_left() {
    let lab = lab!("root");
    let script = launcher(&lab, &as_user(&lab, 4242, ""), "true");
    for lacking in ["-chown", "-fowner,-dac_override"] {
        let ours = format!(
            "setpriv --bounding-set {lacking} perfmap-gen --strict --pid {}",
            script.pid
        );
        lab.run(&ours).exits(3).says("CAP_CHOWN and CAP_FOWNER");
        assert!(!Path::new(&script.map_path()).exists());
    }
}

#[test]
fn watch_writes_only_the_maps_that_perf_reads_unless_all_are_asked_for() {
    let lab = lab!();
    lab.sh("cc -O1 $F/split.c -o plain; cc -O1 $F/split.c $F/moved.c -o moved");
    let plain = lab.start("./plain");
    let moved = lab.start("./moved");
    let has_map = |app: &Running| Path::new(&app.map_path()).exists();
    lab.sh(&format!(
        "perfmap-gen watch --once --pid {},{}",
        plain.pid, moved.pid
    ));
    assert!(!has_map(&plain));
    assert!(has_map(&moved));
    lab.sh(&format!(
        "perfmap-gen watch --once --all-maps --pid {}",
        plain.pid
    ));
    assert!(has_map(&plain));
}

#[test]
fn a_file_that_the_process_has_open_is_not_replaced_under_any_path() {
    let lab = lab!("root");
    lab.sh("cc -O1 $F/lister.c -o lister; ln -s /tmp link");
    // It has opened our own map, and has not written to it yet.
    let mut jit = launcher(&lab, "", "./lister");
    let pid = jit.pid;
    lab.sh(&format!("perfmap-gen --pid {pid}"));
    jit.send_line();
    jit.wait_for("ready", 2);
    for directory in [
        "/tmp",
        "/tmp/../tmp/.",
        "link",
        &format!("/proc/{pid}/root/tmp"),
    ] {
        lab.sh(&format!(
            "perfmap-gen --pid {pid} -o {directory}/perf-{pid}.map"
        ))
        .says("it is left as it is");
    }
    let mut sidecar = start_watch(&lab, &format!("--all-maps --pid {pid}"));
    sidecar.wait_for("saved pid", 1);
    assert_eq!(sidecar.stop("TERM"), 0);
    jit.send_line();
    jit.wait_for("listed", 1);
    lab.sh(&format!("grep listed_function {}", jit.map_path()));

    let mut elsewhere = lab.start("./lister own.log");
    lab.sh(&format!(
        "perfmap-gen --pid {} -o $PWD/own.log",
        elsewhere.pid
    ))
    .says("it is left as it is");
    elsewhere.send_line();
    wait_until("its line is in its file", || {
        lab.read("own.log").ends_with(" listed_function\n")
    });
}

#[test]
fn a_dead_jit_s_map_is_kept_for_its_recording_and_for_no_other() {
    let lab = lab!("root" "perf");
    lab.sh("cc -O1 $F/lister.c -o lister");
    run_in_namespaces(
        &lab,
        "record() { $PERF record $SAMPLING -o $1 -- setarch -R sh -c \"echo 899 > /proc/sys/kernel/ns_last_pid; $2; :\"; }
        record first.data './lister < /dev/null'; sleep 0.1
        next_pid 900; sleep 60 & sleep 0.1; perfmap-gen --pid 900; kill 900; wait || true
        if grep listed_function /tmp/perf-900.map; then exit 1; fi
        record later.data './lister /dev/null < /dev/null'
        for name in first later; do perfmap-gen inject -i $name.data --in-place; done
        perfmap-gen gc --max-age 0; if grep -r listed_function home/.local; then exit 1; fi",
    );
    let names = |name| {
        lab.sh(&format!(
            "$PERF script -F ip,sym,dso --comms lister -i {name}"
        ))
        .names()
    };
    names("first.data").assert_share("listed_function", 90.0);
    names("later.data").assert_absent("listed_function");
}

#[test]
fn watch_removes_its_map_when_the_pid_gets_a_new_owner() {
    let lab = lab!("root");
    lab.sh("cc -O1 $F/split.c $F/moved.c -o moved; mkfifo never");
    run_in_namespaces(
        &lab,
        "perfmap-gen watch --all --interval 100ms 2> log & until grep -q watching log; do sleep 0.05; done
        await() { for try in $(seq 600); do test $1 /tmp/perf-900.map && return; sleep 0.05; done; false; }
        next_pid 900; ./moved > out & await -e; kill 900; wait 900 || true; sleep 0.5
        test -e /tmp/perf-900.map
        next_pid 900; cat never & test $! = 900; await '! -e'",
    );
}
