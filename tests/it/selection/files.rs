//! What becomes of the file that still lists other processes, when a recording ends badly.

use super::{OUTSIDER, Tenants, assert_no_outsider};
use crate::lab;

#[test]
fn a_full_disk_leaves_no_recording_of_other_processes_without_a_word() {
    let lab = lab!("root" "perf");
    let tenants = Tenants::start(&lab, "full");
    let selector = tenants.selector(&["a"]);
    lab.run(&format!(
        "mkdir small; unshare --mount sh -c 'mount -t tmpfs -o size=64k none small
        perfmap-gen record {selector} -e cpu-clock:u -F 9999 -g --duration 5s -o small/perf.data'"
    ))
    .exits(1)
    .says("small/perf.data.unfiltered lists other processes");

    // perf itself succeeds, since its file is small enough.
    lab.run(&format!(
        "unshare --mount sh -c 'mount -t tmpfs -o size=64m,nr_inodes=3 none small
        perfmap-gen perf {selector} record $SAMPLING -o small/perf.data -- touch small/last'"
    ))
    .exits(1)
    .says("no recording of only the selected processes was written to small/perf.data");
}

#[test]
fn a_rotated_file_that_a_killed_perf_has_left_unreadable_is_removed() {
    let lab = lab!("root" "perf");
    let tenants = Tenants::start(&lab, "killed");
    let selector = tenants.selector(&["a"]);
    lab.run(&format!(
        "mkdir out; perfmap-gen perf {selector} record $SAMPLING -m 1 --switch-output=signal -o out/p -- \
         sh -c 'sleep 0.3; kill -USR2 $PPID; until [ -e out/p.unfiltered.* ]; do sleep 0.1; done; sleep 0.5; kill -9 $PPID'"
    ))
    .says("out/p.unfiltered is removed");
    lab.sh("ls out/p.2*; ! ls out | grep unfiltered");
}

#[test]
fn a_recording_of_a_cgroup_gets_its_name_only_once_the_others_are_out() {
    let lab = lab!("root" "perf");
    let tenants = Tenants::start(&lab, "killed");
    let selector = tenants.selector(&["a"]);
    for command in [
        format!("perfmap-gen record -e cpu-clock:u {selector} -o out/perf.data"),
        format!("perfmap-gen perf {selector} record $SAMPLING -o out/perf.data"),
    ] {
        lab.sh("rm -rf out; mkdir out; echo earlier > out/perf.data");
        let mut recorder = lab.start(&format!("{command} -- sh -c 'echo ready; exec sleep 60'"));
        recorder.signal_group("KILL");
        recorder.wait();
        assert_eq!(lab.read("out/perf.data"), "earlier\n");
        lab.sh(&format!(
            "rm out/perf.data.unfiltered; {command} -- sleep 0.2; ls out | xargs"
        ))
        .prints("perf.data perf.data.old\n");
        assert_eq!(lab.read("out/perf.data.old"), "earlier\n");
    }
    lab.run(&format!(
        "perfmap-gen perf {selector} record -o out/ -- true"
    ))
    .exits(2)
    .says("neither a plain file nor a recording");
    lab.sh(&format!(
        "perfmap-gen perf {selector} record $SAMPLING -o /dev/stdout -- sleep 0.2 > perf.data"
    ));
    assert_no_outsider(&lab);
    lab.sh(&format!(
        "rm -r out; mkdir out
        perfmap-gen perf {selector} record $SAMPLING --switch-output=1s -o out/perf.data -- sleep 1.5
        if grep -ar {OUTSIDER} out || ls out | grep -v '^perf.data.[0-9]*$'; then false; fi
        test $(ls out | wc -l) -gt 1"
    ));
}
