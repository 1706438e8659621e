//! What a released program stored opens whole.

use crate::lab;
use crate::support::{Lab, Names, Running, deleted, skip};

/// The released programs that `tests/run` has built.
fn releases() -> Vec<String> {
    let found = std::env::var("TEST_RELEASED").unwrap_or_default();
    let found: Vec<_> = found
        .split(':')
        .filter(|path| !path.is_empty())
        .map(String::from)
        .collect();
    if found.is_empty() {
        skip("TEST_RELEASED names no released program; tests/run builds them from git");
    }
    found
}

/// Starts a deleted program, a library with no build ID in a container, and a JIT in another. It returns them with the
/// list of their pids.
fn start_workloads(lab: &Lab) -> (Vec<Running>, String) {
    lab.rootfs();
    lab.sh("cc $F/launch.c -o launch; cp launch rootfs
        cc -O1 -shared -fPIC -DLIBRARY -DMAJOR=other_major -DMINOR=other_minor -Wl,--build-id=none $F/split.c -o rootfs/lib.so");
    let app = deleted(lab, "-g");
    let library = lab.start("./launch root rootfs /launch library /lib.so");
    let node = lab.start(
        "unshare --mount sh -c 'mount -t tmpfs none /tmp; exec node --perf-basic-prof $F/jit.js'",
    );
    let pids = format!("{},{},{}", app.pid, library.pid, node.pid);
    (vec![app, library, node], pids)
}

/// The samples in each workload's main function.
#[track_caller]
fn counts(names: &Names) -> [usize; 3] {
    let counts = ["three_quarters", "other_major", "hotScript"]
        .map(|function| names.count_where(|name, _| name.contains(function)));
    assert!(counts.iter().all(|&count| count > 20), "{names:#?}");
    counts
}

/// The same counts, by our own report.
#[track_caller]
fn our_counts(lab: &Lab, input: &str) -> [usize; 3] {
    let command = format!("perfmap-gen report --json --sort symbol -i {input}");
    let report = lab.sh(&command).json();
    let mut names = Names::default();
    for row in report["events"][0]["rows"].as_array().unwrap() {
        let function = row["symbol"].as_str().unwrap().to_owned();
        let samples = row["samples"].as_u64().unwrap() as usize;
        names.0.insert((function, String::new()), samples);
    }
    counts(&names)
}

#[test]
fn a_released_store_pack_and_injected_recording_open_whole() {
    let lab = lab!("root" "perf" "node" "busybox");
    for released in releases() {
        lab.with_each_perf(|| {
            let (running, pids) = start_workloads(&lab);
            lab.sh(&format!("{released} --pid {pids}; $PERF record $SAMPLING -o perf.data -p {pids} -- sleep 1"));
            drop(running);
            lab.sh(&format!("rm -r rootfs; {released} inject -o released.data; {released} pack -o released.tar"));
            let expected = counts(&lab.names("released.data"));
            // The released program's store.
            assert_eq!(counts(&lab.injected("")), expected);
            assert_eq!(our_counts(&lab, "perf.data"), expected);

            // The recording that it injected.
            lab.sh("perfmap-gen gc; rm -r home/.local; perfmap-gen inject -i released.data -o again.data");
            assert_eq!(counts(&lab.names("again.data")), expected);
            assert_eq!(our_counts(&lab, "released.data"), expected);

            // Its pack.
            lab.sh("rm -r home; perfmap-gen unpack released.tar -o unpacked.data");
            assert_eq!(counts(&lab.names("unpacked.data")), expected);
            assert_eq!(our_counts(&lab, "released.tar"), expected);
        });
    }
}
