//! The costs that must not grow with the length of a run.

use crate::jits::{newest_jdk, start_large_jvm};
use crate::measure::{FRESH, compare, cpu_seconds, load_over};
use crate::support::{BOXED, Lab, runscs};

pub fn run(lab: &Lab) {
    lab.sh("cc -O1 -static $F/grower.c -o grower; cc -O1 $F/split.c -o job");
    start_under_gvisor(lab);
    wrapper_on_node(lab);
    part_of_a_night(lab);
    println!("\nflat costs");
    stream_against_file(lab);
    live_stream_of_a_jvm(lab);
    watch_of_a_protecting_jit(lab);
    peak_of_the_store(lab);
    descriptors_on_a_pipe(lab);
}

/// The machine's /usr stands for a large image.
fn start_under_gvisor(lab: &Lab) {
    let runsc = runscs().pop().unwrap();
    lab.sh("mkdir -p large/{tmp,proc,usr}; touch large/tmp/keep; cp grower large");
    let sandbox = lab.start(&format!(
        "unshare --mount sh -c 'mount --bind -o ro /usr large/usr; exec {runsc} --root=$PWD/state --network=none \
            --ignore-cgroups --overlay2=none do --force-overlay=false --root $PWD/large --cwd /tmp /grower protect 0'"
    ));
    println!("\nthe time until perf starts, for a JIT under gVisor with a large root");
    for perf in ["perfmap-gen perf", "$PERF"] {
        let delay = lab.sh(&format!(
            "{FRESH}; start=$(date +%s%3N)
            {perf} record $SAMPLING -o out -p {} -- sh -c 'date +%s%3N > started; sleep 0.3'
            echo $(($(cat started) - start))",
            sandbox.sentry()
        ));
        println!("  {perf}: {} ms", delay.number());
    }
}

fn wrapper_on_node(lab: &Lab) {
    let record = "record -q --no-bpf-event -e cpu-clock -o out -- \
        node -e 'for (const end = Date.now() + 1000; Date.now() < end; );'";
    compare(
        lab,
        "recording Node for one second, with an empty store",
        [
            ("perf record", FRESH, &format!("$PERF {record}")),
            (
                "perfmap-gen perf record",
                FRESH,
                &format!("perfmap-gen perf {record}"),
            ),
        ],
    );
}

/// Each file has a tenth of a second, at a rate that gives it the samples of 20 s at 99 Hz.
fn part_of_a_night(lab: &Lab) {
    let job = lab.start("./stacks");
    let mut wrapper = lab.spawn(&format!(
        "{FRESH}; mkdir night ten; exec perfmap-gen -q perf record -q --no-bpf-event -e cpu-clock:u -F 20000 -g \
            --switch-output=signal -o night/perf.data -p {}",
        job.pid
    ));
    lab.sh(&format!(
        "sleep 1; until (($(ls night | wc -l) >= 480)); do sleep 0.1; kill -USR2 {}; done",
        wrapper.pid
    ));

    wrapper.stop("INT");
    drop(job);
    let report = lab.sh("cp $(ls night/* | sed -n 236,245p) ten; perfmap-gen report --json -i ten");
    let span = &report.json()["span"];
    let part = format!("--since {} --until {}", span["since"], span["until"]);
    compare(
        lab,
        "report of ten out of 480 rotated files",
        [
            ("those ten alone", "", "perfmap-gen report -q -i ten > out"),
            (
                "by the clock",
                "",
                &format!("perfmap-gen report -q -i night {part} > out"),
            ),
            ("all 480", "", "perfmap-gen report -q -i night > out"),
        ],
    );
}

fn stream_against_file(lab: &Lab) {
    let jit = lab.start("./grower map 100000");
    lab.sh(&format!(
        "$PERF record $SAMPLING -m 16 --call-graph dwarf,4096 -o - -p {} -- sleep 2 > stream.data",
        jit.pid
    ));
    jit.pause();
    let file = cpu_seconds(lab, "perfmap-gen -q inject -i stream.data -o out");
    let stream = cpu_seconds(
        lab,
        "cat stream.data | perfmap-gen -q inject -i - -o - > out",
    );
    println!(
        "  a map of 100,000 lines: {file:.2} s of CPU as a file, and {stream:.2} s as a stream"
    );
}

fn live_stream_of_a_jvm(lab: &Lab) {
    let Some(jdk) = newest_jdk() else { return };
    let jvm = start_large_jvm(lab, &jdk, "busy");
    let report = lab.sh(&format!(
        "{FRESH}; $PERF record $SAMPLING -g -o - -p {} -- sleep 10 | perfmap-gen -q inject -i - -o - > out
        perfmap-gen report --json -i out",
        jvm.pid
    ));
    let report = report.json();
    println!(
        "  a live stream of a JVM with 20,000 methods: {} samples, {} lost",
        report["samples"], report["lost"]
    );
}

fn watch_of_a_protecting_jit(lab: &Lab) {
    let jit = lab.start("./grower protect 200000");
    let mut watch = lab.spawn(&format!(
        "{FRESH}; exec perfmap-gen watch --pid {}",
        jit.pid
    ));
    watch.wait_for("watching", 1);
    lab.sh("sleep 3");
    let share = load_over(lab, watch.pid, 15);
    println!("  watch of a JIT with 200,000 lines that uses mprotect: {share:.2}% of a core");
}

fn peak_of_the_store(lab: &Lab) {
    lab.sh("for n in $(seq 24); do head -c 6M /dev/urandom > pad; objcopy --add-section .pad=pad job job$n; done");
    let mut jobs = lab.start(
        "bash -c 'echo ready; read; for n in $(seq 24); do ./job$n 400 & ((n % 4)) || wait; done; sleep 1'",
    );
    let mut watch = lab.spawn(&format!(
        "exec perfmap-gen watch --store small --max-size 32M --pid {}",
        jobs.pid
    ));
    watch.wait_for("watching", 1);
    jobs.send_line();
    let peak = lab.sh(&format!(
        "until grep -q zombie /proc/{}/status; do du -sb small 2> /dev/null | cut -f1 || true; done | sort -n | tail -1",
        jobs.pid
    ));
    let ratio = peak.number() as f64 / f64::from(32 << 20);
    println!("  the store's peak, with 24 binaries of 6 MB: {ratio:.2}x its limit of 32 MB");
}

fn descriptors_on_a_pipe(lab: &Lab) {
    lab.write(
        "pipeline",
        r#"mkfifo pipe; perfmap-gen -q inject -i - -o - < pipe > /dev/null &
        $PERF record -q --no-bpf-event -e cpu-clock:u -F 999 --no-buffering -o - -- bash -c 'for jobs in 2500 5000 7500 10000; do
            seq 2500 | xargs -P 8 -I @ ./grower map 0 1 > /dev/null; ./grower map 0 2500 > /dev/null
            echo "  inject on a pipe, after $jobs jobs: $(ls /proc/$0/fd | wc -l) descriptors," $(grep VmRSS /proc/$0/status) >&2
        done' $! > pipe; wait $!"#,
    );
    print!(
        "{}",
        lab.sh(&format!(
            "{FRESH}; {BOXED} bash -ec \"cd $PWD; . ./pipeline\""
        ))
        .stderr
    );
}
