//! What `watch` costs as a sidecar, and how many short processes it catches.

use crate::measure::{FRESH, footprint, load_over};
use crate::support::{Lab, Running};

fn short_jobs(lab: &Lab) {
    lab.sh("cc -O1 $F/split.c -o job");
    let _load = [(); 8].map(|()| lab.start("./job"));
    let each = "cp job j$i; ./j$i 30 > /dev/null; rm j$i";
    let mut jobs = lab.start(&format!(
        "bash -c 'echo ready; read go; for i in $(seq 200); do {each}; done; echo done; read go'"
    ));
    let mut watch = lab.spawn(&format!(
        "{FRESH}; exec perfmap-gen watch --no-map --metrics-file m --pid {}",
        jobs.pid
    ));
    watch.wait_for("watching", 1);
    jobs.send_line();
    jobs.wait_for("done", 1);
    watch.stop("TERM");
    let saved = lab
        .sh("grep -lE '\"name\":\"[^\"]*/j[0-9]+\",\"place' home/.local/state/perfmap-gen/boots/*/*.json | wc -l")
        .stdout;
    println!(
        "  200 jobs of 30 ms beside 8 busy processes: {} saved",
        saved.trim()
    );
}

pub fn run(lab: &Lab) {
    println!("\nwatch");
    idle_processes(lab);
    large_store(lab);
    short_jobs(lab);
    footprint_over_time(lab);
}

/// Starts `watch` with an empty store, and gives it time to finish its first scans.
fn start_settled(lab: &Lab, prefix: &str, pid: u32) -> Running {
    let mut watch = lab.spawn(&format!(
        "{FRESH}; exec {prefix} perfmap-gen watch --no-map --proc /proc --pid {pid}"
    ));
    watch.wait_for("watching", 1);
    lab.sh("sleep 3");
    watch
}

fn idle_processes(lab: &Lab) {
    let idle = lab.start("./hold processes 500");
    for (how, prefix) in [
        ("with events", ""),
        ("polling", "unshare --fork --pid --kill-child"),
    ] {
        let watch = start_settled(lab, prefix, idle.pid);
        let pid = watch.family().first().copied().unwrap_or(watch.pid);
        println!(
            "  500 idle processes, {how}: {:.2}% of a core, {}",
            load_over(lab, pid, 20),
            footprint(pid)
        );
    }
}

fn large_store(lab: &Lab) {
    let busy = lab.start("bash -c 'echo ready; while sleep 0.5; do :; done'");
    lab.sh(&format!(
        "{FRESH}; perfmap-gen watch -q --once --no-map --pid {}; cd home/.local/state/perfmap-gen/boots/*; one=$(cat $(ls *-*.json | head -1))
        for n in $(seq 5000001 5100000); do printf %s \"$one\" > $n-1.json; done",
        busy.pid
    ));
    let mut sidecar = lab.spawn(&format!(
        "exec perfmap-gen watch --no-map --pid {}",
        busy.pid
    ));
    sidecar.wait_for("watching", 1);
    lab.sh("sleep 5");
    let share = load_over(lab, sidecar.pid, 30);
    println!(
        "  100,000 old snapshots, 2 new processes a second: {share:.2}% of a core, {}",
        footprint(sidecar.pid)
    );
}

fn footprint_over_time(lab: &Lab) {
    let mut jobs = lab
        .start("bash -c 'echo ready; while read go; do for i in $(seq 2500); do sleep 0.004; done; echo batch; done'");
    let watch = start_settled(lab, "", jobs.pid);
    for batch in 1..=4 {
        jobs.send_line();
        jobs.wait_for("batch", batch);
        println!(
            "  after {:5} short processes: {}",
            2500 * batch,
            footprint(watch.pid)
        );
    }
}
