//! `inject` and `report` on a large recording, against perf.

use crate::measure::{FRESH, compare};
use crate::support::Lab;

/// Records about 1.4 million samples with call chains, of a deleted binary that has a snapshot.
pub fn large_recording(lab: &Lab) {
    if lab.path("perf.data").exists() {
        return;
    }
    lab.sh("cp stacks app");
    let first = lab.start("./app 600000");
    let second = lab.start("./app 600000");
    lab.sh(&format!(
        "rm app; perfmap-gen -q --store kept --pid {},{}",
        first.pid, second.pid
    ));
    let pids = format!("{},{}", first.pid, second.pid);
    lab.run(&format!("$PERF record -q --no-bpf-event -e cpu-clock -F 25000 -g --max-size 300M -o perf.data -p {pids}"));
}

pub fn run(lab: &Lab) {
    large_recording(lab);
    let summary = lab
        .sh("perfmap-gen inject --store kept --json -o fixed.data")
        .json();
    let size = lab.size_of("perf.data") >> 20;
    compare(
        lab,
        &format!("inject, {size} MB and {} samples", summary["samples"]),
        [
            ("cp", "rm -f out", "cp perf.data out"),
            (
                "perfmap-gen inject",
                FRESH,
                "perfmap-gen inject -q --store kept -o out",
            ),
            (
                "perf inject -b",
                "rm -f out",
                "$PERF inject -b -i perf.data -o out 2> /dev/null",
            ),
        ],
    );
    compare(
        lab,
        "report of that file",
        [
            (
                "perfmap-gen report --no-children",
                "",
                "perfmap-gen report --no-children -i fixed.data > out",
            ),
            (
                "perfmap-gen report",
                "",
                "perfmap-gen report -i fixed.data > out",
            ),
            (
                "perf report --stdio --no-children -g none",
                "",
                "$PERF report --stdio --no-children -g none -i fixed.data > out",
            ),
        ],
    );
    compare(
        lab,
        "Folded stacks of that file",
        [
            (
                "perfmap-gen report --format folded",
                "",
                "perfmap-gen report -q --format folded -i fixed.data > out",
            ),
            (
                "perf script alone",
                "",
                "$PERF script -i fixed.data > /dev/null",
            ),
        ],
    );
}
