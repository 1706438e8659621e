//! The store, `gc`, and what happens when writing goes wrong.

use crate::lab;
use crate::support::{Lab, deleted, parse_map};

const STORE: &str = "home/.local/state/perfmap-gen";

fn files_in(lab: &Lab, store: &str, directory: &str) -> String {
    let command = format!("find {store}/{directory} -type f -not -name '.*'");
    lab.run(&command).stdout
}

fn is_snapshot(path: &str) -> bool {
    path.contains('-') && path.ends_with(".json") && !path.ends_with("boot.json")
}

/// Every object has the content that its name says, and every snapshot has its objects.
fn assert_consistent(lab: &Lab, store: &str) {
    for object in files_in(lab, store, "objects").lines() {
        let hash = blake3::hash(&lab.read_bytes(object)).to_hex();
        assert!(object.ends_with(hash.as_str()), "{object}");
    }
    for path in files_in(lab, store, "boots").lines() {
        if !is_snapshot(path) {
            continue;
        }
        let snapshot: serde_json::Value = serde_json::from_str(&lab.read(path)).unwrap();
        for binary in snapshot["binaries"].as_array().unwrap() {
            let object = binary["file"].as_str().unwrap();
            assert!(lab.path(&format!("{store}/objects/{object}")).exists());
        }
    }
}

#[test]
fn each_binary_is_held_once_and_no_save_holds_none() {
    let lab = lab!();
    let first = deleted(&lab, "");
    let second = deleted(&lab, "");
    lab.sh(&format!(
        "perfmap-gen --no-save --pid {}; test ! -e {STORE}",
        first.pid
    ));
    lab.sh(&format!(
        "perfmap-gen --pid {},{}; test $(grep -l three_quarters {STORE}/objects/* | wc -l) = 1",
        first.pid, second.pid
    ));
    lab.sh(&format!(
        "XDG_STATE_HOME=$PWD/state perfmap-gen --pid {}; cat state/perfmap-gen/perfmap-gen-store",
        first.pid
    ))
    .prints("1\n");
    lab.run(&format!(
        "echo 99 > {STORE}/perfmap-gen-store; perfmap-gen gc"
    ))
    .exits(1)
    .says("format version 99");
    lab.run(&format!(
        "mkdir -m 777 open; perfmap-gen --store open --pid {}",
        first.pid
    ))
    .exits(1)
    .says("is not private");
}

#[test]
fn gc_prunes_by_age_and_size_and_only_what_is_ours() {
    let lab = lab!("root");
    lab.sh("cc -O1 $F/split.c -o live; cc -O1 -DMAJOR=dead_major -DMINOR=dead_minor $F/split.c -o dead");
    lab.write("run", format!(r#"set -ex; mount -t tmpfs none /tmp; has() {{ grep -qr $1 {STORE}/objects; }}
        ./live > out & live=$!; ./dead > out & dead=$!; sleep 0.2; perfmap-gen --pid $live,$dead; kill $dead; wait $dead || true
        echo '1 1 jitted' > /tmp/perf-999.map; echo mine > {STORE}/objects/notes; echo mine > {STORE}/notes
        perfmap-gen gc --max-age 0 --dry-run | grep perf-$dead.map; test -e /tmp/perf-$dead.map; has dead_major
        perfmap-gen gc; test ! -e /tmp/perf-$dead.map; has dead_major
        perfmap-gen gc --max-age 0; if has dead_major; then exit 1; fi; has three_quarters
        perfmap-gen gc --max-size 0; if has three_quarters; then exit 1; fi
        ls /tmp/perf-999.map /tmp/perf-$live.map {STORE}/objects/notes {STORE}/notes
        perfmap-gen watch --pid $live --max-size 100K --interval 50ms & sleep 1; kill $!; wait $!; test $(du -sb {STORE}/objects | cut -f1) -lt 110000"#));
    lab.sh("unshare --fork --pid --mount-proc --kill-child bash run");
}

#[test]
fn a_full_disk_gives_one_message_and_loses_nothing() {
    let lab = lab!("root" "perf");
    let app = deleted(&lab, "");
    lab.record(app.pid, "");
    lab.sh("mkdir small; perfmap-gen pack -o profile.tar");
    for command in [
        format!("--no-save --pid {} -o small/out", app.pid),
        format!("--store small/store --pid {} -o out", app.pid),
        "inject -i small/perf.data --in-place".into(),
        "inject -o small/out".into(),
        "inject -o out --buildid-dir small/cache".into(),
        "pack -o small/out".into(),
        "unpack profile.tar -o small/out".into(),
    ] {
        lab.write("run", format!("mount -t tmpfs -o size=$(($(stat -c %s perf.data) + 8192)) none small; cp perf.data small; perfmap-gen {command}; status=$?
            cmp perf.data small/perf.data && test ! -e out -a ! -e small/out && ! find small | grep /.perfmap && exit $status; exit 99"));
        let output = lab
            .run("unshare --mount bash run")
            .exits(1)
            .says("No space left on device")
            .says("help: free some space");
        assert_eq!(
            output.stderr.matches("error:").count(),
            1,
            "{}",
            output.stderr
        );
    }
}

#[test]
fn killed_at_any_moment_or_twenty_at_once() {
    let lab = lab!("perf");
    let app = deleted(&lab, "");
    lab.record(app.pid, "");
    // As in each run below, the cache has nothing of perf's own, such as its copy of the vDSO.
    lab.sh("rm -rf home/.debug; cp perf.data original; perfmap-gen inject -o fixed; perfmap-gen pack -o profile.tar; perfmap-gen unpack profile.tar -o unpacked; perfmap-gen report -o table");
    let map = lab
        .sh(&format!("perfmap-gen --pid {} -o map; cat map", app.pid))
        .stdout;
    parse_map(&map);
    for (command, result, expected) in [
        (format!("--pid {} -o out", app.pid), "out", "map"),
        (
            format!("watch --once --all-maps --pid {}", app.pid),
            &*app.map_path(),
            "map",
        ),
        ("inject -o out".into(), "out", "fixed"),
        ("inject -i out --in-place".into(), "out", "fixed"),
        ("pack -o out".into(), "out", "profile.tar"),
        ("unpack profile.tar -o out".into(), "out", "unpacked"),
        ("report -o out".into(), "out", "table"),
        (
            format!("gc --max-size 0 -q & perfmap-gen --pid {} -o out", app.pid),
            "out",
            "map",
        ),
    ] {
        println!("{command}");
        let (reset, untouched) = if command.contains("in-place") {
            ("cp -p perf.data out", "cmp out original")
        } else {
            ("rm -f out", "false")
        };
        for ms in (1..120).step_by(13) {
            lab.run(&format!(
                "rm -rf home/.debug {STORE}; {reset}; timeout -s KILL 0.{ms:03} perfmap-gen {command}; wait"
            ));
            lab.sh(&format!(
                "test ! -e {result} || cmp {result} {expected} || {untouched}"
            ));
            assert_consistent(&lab, STORE);
        }
        lab.sh(&format!("{reset}; for i in $(seq 20); do (perfmap-gen {command}) & pids+=($!); done; for pid in ${{pids[@]}}; do wait $pid; done; cmp {result} {expected}"));
        assert_consistent(&lab, STORE);
    }
    lab.sh("cmp perf.data original");
    lab.injected("").assert_split();
}

/// A linear congruential generator, so that every run does the same damage.
struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self
            .0
            .wrapping_mul(6364136223846793005)
            .wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % bound
    }
}

/// Overwrites up to twelve bytes. Most are near the two ends of the file, where its headers and tables are.
fn damage(bytes: &mut [u8], random: &mut Random) {
    for _ in 0..1 + random.below(12) {
        let near_start = random.below(1500);
        let near_end = bytes.len() - 1 - near_start;
        let anywhere = random.below(bytes.len());
        let at = [near_start, near_end, anywhere][random.below(3)];
        let values = [0, 0xff, 0x7f, random.below(256) as u8];
        bytes[at] = values[random.below(4)];
    }
}

#[test]
fn damaged_files_get_an_answer_or_an_error() {
    let lab = lab!("perf");
    let app = deleted(&lab, "-g");
    lab.record(app.pid, "-g");
    lab.sh(&format!(
        "cp /proc/{}/exe elf; perfmap-gen pack --symbols-only -o pack",
        app.pid
    ));
    let mut random = Random(1);
    for (file, command) in [
        ("elf", "--binary bad --base 0 -o -"),
        ("perf.data", "inject -i bad -o out"),
        ("perf.data", "report -i bad"),
        ("pack", "unpack bad -o out"),
    ] {
        let whole = lab.read_bytes(file);
        for round in 0..40 {
            let mut bytes = whole.clone();
            damage(&mut bytes, &mut random);
            if round % 8 == 0 {
                bytes.truncate(random.below(bytes.len()));
            }
            lab.write("bad", bytes);
            let output = lab.run(&format!(
                "ulimit -v 2097152; ulimit -t 5; perfmap-gen {command} > /dev/null"
            ));
            assert!(
                matches!(output.status, 0 | 1),
                "round {round} of {command}: {} {}",
                output.status,
                output.stderr
            );
        }
    }
}
