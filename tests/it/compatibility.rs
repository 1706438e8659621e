//! What a released program stored opens whole, and it does no harm to what this one stores.

use crate::lab;
use crate::support::{Lab, Names, Running, skip};

/// The released programs that `tests/run` has built.
fn releases() -> Vec<String> {
    let found = std::env::var("TEST_RELEASED").unwrap_or_default();
    let found: Vec<_> = found.split(':').filter(|path| !path.is_empty()).map(String::from).collect();
    if found.is_empty() {
        skip("TEST_RELEASED names no released program; tests/run builds them from git");
    }
    found
}

/// A deleted program, a library with no build ID in a container, and a JIT in another.
fn workloads(lab: &Lab) -> (Vec<Running>, String) {
    lab.rootfs();
    lab.sh("cc $F/launch.c -o launch; cp launch rootfs
        cc -O1 -shared -fPIC -DLIBRARY -DMAJOR=other_major -DMINOR=other_minor -Wl,--build-id=none $F/split.c -o rootfs/lib.so");
    let (app, library) = (crate::hidden::deleted(lab, "-g"), lab.start("./launch root rootfs /launch library /lib.so"));
    let node = lab.start("unshare --mount sh -c 'mount -t tmpfs none /tmp; exec node --perf-basic-prof $F/jit.js'");
    let pids = format!("{},{},{}", app.pid, library.pid, node.pid);
    (vec![app, library, node], pids)
}

/// The samples in each workload's main function.
#[track_caller]
fn counts(names: &Names) -> [usize; 3] {
    let count =
        |wanted: &str| names.0.iter().filter(|((name, _), _)| name.contains(wanted)).map(|(_, count)| count).sum();
    let counts = ["three_quarters", "other_major", "hotScript"].map(count);
    assert!(counts.iter().all(|&count| count > 20), "{names:#?}");
    counts
}

#[test]
fn a_released_store_pack_and_injected_recording_open_whole() {
    let lab = lab!("root" "perf" "node" "busybox");
    for released in releases() {
        lab.with_each_perf(|| {
            let (running, pids) = workloads(&lab);
            lab.sh(&format!("{released} --pid {pids}; $PERF record $SAMPLING -o perf.data -p {pids} -- sleep 1"));
            drop(running);
            lab.sh(&format!("rm -r rootfs; {released} inject -o released.data; {released} pack -o released.tar"));
            let expected = counts(&lab.names("released.data"));
            let by_us = |input: &str| {
                let report = lab.sh(&format!("perfmap-gen report --json --sort symbol -i {input}")).json();
                let rows = report["events"][0]["rows"].as_array().unwrap().iter();
                let row = |row: &serde_json::Value| {
                    ((row["symbol"].as_str().unwrap().into(), String::new()), row["samples"].as_u64().unwrap() as usize)
                };
                counts(&Names(rows.map(row).collect()))
            };
            assert_eq!((counts(&lab.injected("")), by_us("perf.data")), (expected, expected));
            lab.sh("perfmap-gen gc; rm -r home/.local; perfmap-gen inject -i released.data -o again.data");
            assert_eq!((counts(&lab.names("again.data")), by_us("released.data")), (expected, expected));
            lab.sh("rm -r home; perfmap-gen unpack released.tar -o unpacked.data");
            assert_eq!((counts(&lab.names("unpacked.data")), by_us("released.tar")), (expected, expected));
        });
    }
}

#[test]
fn a_released_program_shares_our_store_without_harm() {
    let lab = lab!("root" "perf" "node" "busybox");
    for released in releases() {
        let (running, pids) = workloads(&lab);
        lab.sh(&format!("perfmap-gen --pid {pids}; $PERF record $SAMPLING -o perf.data -p {pids} -- sleep 1"));
        let expected = counts(&lab.injected(""));
        lab.sh(&format!("perfmap-gen --pid {pids}; {released} --pid {pids}"));
        drop(running);
        lab.sh(&format!("rm -r rootfs home/.debug; {released} gc"));
        assert_eq!(counts(&lab.injected("")), expected);
    }
}
