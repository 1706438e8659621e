//! What a long run reads, writes and keeps open does not grow with its length. The benchmark has the times.

use crate::lab;
use crate::support::{BOXED, Lab, Running, Score, start_watch, wait_until};
use std::fs;

fn grower_lab() -> Option<Lab> {
    let lab = Lab::new(&["root", "perf"])?;
    // Each perf that another test runs links the C library into its cache, and a file that is touched is read again.
    lab.sh("cc -O1 -static $F/grower.c -o grower");
    Some(lab)
}

/// A counter of `/proc/PID/io`: `rchar` for the bytes that it has read, or `wchar` for those that it has written.
fn io_bytes(process: &Running, counter: &str) -> u64 {
    let text = fs::read_to_string(format!("/proc/{}/io", process.pid)).unwrap();
    let line = text.lines().find(|line| line.starts_with(counter)).unwrap();
    line.split(' ').next_back().unwrap().parse().unwrap()
}

fn map_size(jit: &Running) -> u64 {
    fs::metadata(jit.map_path()).unwrap().len()
}

/// Waits until `grower` has listed a hundred more functions, which takes it two seconds.
fn let_it_grow(jit: &Running) {
    let size = map_size(jit);
    wait_until("the map has grown", || map_size(jit) > size + 2200);
}

/// For `grower`, whose addresses give the truth.
fn score(lab: &Lab, recording: &str) -> Score {
    let mut score = Score::default();
    for (_, address, function, library) in lab.rows(&format!("-i {recording}")) {
        if library.contains("JIT") || library.contains("/tmp/perf-") || library.contains("anon") {
            score.add(
                &function,
                function == format!("hot_{}", address % (1 << 20) / 16),
            );
        }
    }
    score
}

#[test]
fn watch_reads_only_the_new_lines_of_a_jit_that_uses_mprotect() {
    let Some(lab) = grower_lab() else { return };
    let jit = lab.start("./grower protect 100000");
    let mut watch = start_watch(&lab, &format!("--store store --pid {}", jit.pid));
    watch.wait_for("saved pid", 1);
    wait_until("the map is saved", || {
        lab.succeeds("grep -q hot_ store/boots/*/*.jit/*.0")
    });
    // Meanwhile `watch` finishes what it reads only once, such as the kernel's symbols.
    let_it_grow(&jit);
    let before = io_bytes(&watch, "rchar");
    // This is how a poll finds the map in the middle of a write: it has a new time, and still its old size.
    lab.sh(&format!(
        "kill -STOP {0}; touch /tmp/perf-{0}.map; sleep 0.05; kill -CONT {0}",
        jit.pid
    ));
    let_it_grow(&jit);
    let read = io_bytes(&watch, "rchar") - before;
    assert!(read < map_size(&jit) / 2, "it read {read} bytes");
}

#[test]
fn a_log_that_is_larger_than_the_store_is_never_copied() {
    let Some(lab) = grower_lab() else { return };
    let jit = lab.start("./grower map 200000");
    let mut watch = start_watch(&lab, &format!("--max-size 10M --pid {}", jit.pid));
    watch.wait_for("raise --max-size", 1);
    let_it_grow(&jit);
    let written = io_bytes(&watch, "wchar");
    assert!(
        map_size(&jit) > 10 << 20 && written < 10 << 20,
        "it wrote {written} bytes"
    );
}

#[test]
fn the_store_stays_within_its_limit_at_every_moment() {
    let lab = lab!("root" "perf");
    lab.sh("cc -O1 $F/split.c -o app
        for job in $(seq 12); do head -c 4M /dev/urandom > pad; objcopy --add-section .pad=pad app job$job; done");
    let mut jobs = lab.start(
        "bash -c 'echo ready; read; for job in $(seq 12); do ./job$job 300 & ((job % 4)) || wait; done; sleep 1'",
    );
    let mut watch = start_watch(
        &lab,
        &format!("--store store --max-size 32M --pid {}", jobs.pid),
    );
    let meter = lab
        .spawn("while :; do du -sb store/objects 2> /dev/null | cut -f1 || true; sleep 0.02; done");
    jobs.send_line();
    assert_eq!([jobs.wait(), watch.wait()], [0, 0]);
    let peak = meter
        .log()
        .lines()
        .filter_map(|size| size.parse::<u64>().ok())
        .max()
        .unwrap();
    // The shell, its libraries and their debug files take about 8 MB, and the jobs 48 MB.
    assert!(
        (12 << 20..=32 << 20).contains(&peak),
        "the peak was {peak} bytes"
    );
}

#[test]
fn a_recording_command_says_so_if_its_own_jobs_had_to_make_room() {
    let lab = lab!("root" "perf");
    lab.sh("cc -O1 $F/split.c -o app
        for job in $(seq 8); do head -c 4M /dev/urandom > pad; objcopy --add-section .pad=pad app job$job; done");
    for (index, command) in ["perf record $SAMPLING", "record"].iter().enumerate() {
        let record = |max_size: &str| {
            lab.sh(&format!(
                "perfmap-gen --store store{index}-{max_size} --max-size {max_size} {command} -o perf.data -- \
                    bash -c 'for job in $(seq 8); do cp job$job now; (./now 200 & sleep 0.1; rm now; wait); done' > out"
            ))
        };
        record("24M").says("every process that ended during the recording; raise --max-size");
        assert!(!record("1G").stderr.contains("--max-size"));
    }
}

#[test]
fn a_stream_reads_a_long_map_once_and_adds_few_cache_entries() {
    let Some(lab) = grower_lab() else { return };
    let jit = lab.start("./grower map 100000");
    lab.sh("mkfifo pipe");
    let mut inject = lab.spawn("exec perfmap-gen inject -i - -o - < pipe > fixed.data");
    let mut perf = lab.spawn(&format!(
        "exec $PERF record $SAMPLING -m 2 -o - -p {} > pipe",
        jit.pid
    ));
    wait_until("samples have passed", || {
        lab.path("home/.debug/.build-id").exists()
    });
    let_it_grow(&jit);
    let_it_grow(&jit);
    let read = io_bytes(&inject, "rchar");
    perf.stop("INT");
    assert_eq!(inject.wait(), 0, "{}", inject.log());

    let rounds = lab
        .sh("$PERF report --stats -i fixed.data | awk '/FINISHED_ROUND/ { print $3 }'")
        .number();
    let entries = lab.sh("ls home/.debug/.build-id/*/* -d | wc -l").number();
    assert!(
        rounds > 30 && entries * 5 < rounds,
        "{entries} entries for {rounds} rounds"
    );
    assert!(read < 5 * map_size(&jit), "it read {read} bytes");
    score(&lab, "fixed.data").assert(99.0);
}

#[test]
fn a_stream_releases_what_belongs_to_jobs_that_have_ended() {
    let Some(lab) = grower_lab() else { return };
    lab.write(
        "pipeline",
        r#"mkfifo pipe; perfmap-gen inject -i - -o fixed.data < pipe &
        $PERF record $SAMPLING --no-buffering -o - -- bash -c 'for round in 1 2; do
            for job in $(seq 40); do ./grower map 0 20; done; ./grower map 0 2500; ls /proc/$0/fd | wc -l >&2
        done > out' $! > pipe; wait $!"#,
    );
    let output = lab.sh(&format!("{BOXED} bash -ec \"cd $PWD; . ./pipeline\""));
    let counts: Vec<u32> = output
        .stderr
        .lines()
        .filter_map(|line| line.parse().ok())
        .collect();
    assert!(counts[1] < counts[0] + 20, "descriptors: {counts:?}");
    score(&lab, "fixed.data").assert(95.0);
}

#[test]
fn a_stream_s_memory_does_not_grow_with_the_jobs_that_have_ended() {
    let lab = lab!("root" "perf");
    lab.write(
        "pipeline",
        r#"mkfifo pipe; perfmap-gen inject -i - -o - < pipe > /dev/null &
        $PERF record $SAMPLING -m 16 -o - -- bash -c 'for round in 1 2 3; do
            for burst in 1 2 3 4 5; do seq 600 | xargs -n 1 true; timeout 0.5 sh -c "while :; do :; done"; done
            grep RssAnon /proc/$0/status | tr -dc "0-9\n" >&2
        done' $! > pipe; wait $!"#,
    );
    let output = lab.sh(&format!("{BOXED} bash -ec \"cd $PWD; . ./pipeline\""));
    let lines = output.stderr.lines();
    let kilobytes: Vec<u32> = lines.filter_map(|line| line.parse().ok()).collect();
    // Keeping them all would take 3 KB for each of these 6,000.
    assert!(kilobytes[2] < kilobytes[0] + 6000, "{kilobytes:?}");
}

#[test]
fn a_store_that_keeps_a_writer_waiting_contests_no_jit_code() {
    let lab = lab!("root" "perf");
    lab.sh("cc -O1 $F/reuse.c -o reuse");
    lab.write(
        "job",
        "(sleep 0.5; flock home/.local/state/perfmap-gen/perfmap-gen-store sleep 2) & ./reuse map 3000; wait",
    );
    lab.record_wrapped("", &format!("{BOXED} sh -c \"cd $PWD; . ./job\""));
    lab.score_by_address("").assert(80.0);
}
