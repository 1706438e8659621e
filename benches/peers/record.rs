//! What `record` costs, against perf: its start, and how much it slows the target.

use crate::measure::{FRESH, compare};
use crate::support::Lab;

/// How often the target runs with each recorder.
const RUNS: usize = 9;

pub fn run(lab: &Lab) {
    start_and_end(lab);
    slowdown(lab);
}

fn start_and_end(lab: &Lab) {
    compare(
        lab,
        "record -- true",
        [
            (
                "perfmap-gen record",
                "",
                "perfmap-gen record -q -o out -- true",
            ),
            ("perf record", "", "$PERF record -q -o out -- true"),
            (
                "perf record --no-bpf-event",
                "",
                "$PERF record -q --no-bpf-event -o out -- true",
            ),
            (
                "perfmap-gen record, with an empty store",
                FRESH,
                "perfmap-gen record -q -o out -- true",
            ),
        ],
    );
}

fn median_ms(mut times: Vec<u64>) -> f64 {
    times.sort_unstable();
    times[times.len() / 2] as f64
}

fn slowdown(lab: &Lab) {
    println!("\nThe target's own time at 10 kHz with call chains, median of nine");
    let options = "record -q -e cpu-clock -F 10000 -g -o out --";
    let recorders = [
        ("alone", String::new()),
        ("under perf", format!("$PERF {options}")),
        ("under perfmap-gen", format!("perfmap-gen {options}")),
    ];
    let mut times = [const { Vec::new() }; 3];
    let mut lost = 0;
    for _ in 0..RUNS {
        for ((_, recorder), times) in recorders.iter().zip(&mut times) {
            let output = lab.sh(&format!("{recorder} ./stacks 0 100000 | tail -1"));
            times.push(output.number());
        }
        // Ours was the last to write `out`.
        let report = lab
            .sh("perfmap-gen report --json --no-children -i out")
            .json();
        lost += report["lost"].as_u64().unwrap();
    }
    let medians = times.map(median_ms);
    for ((name, _), ms) in recorders.iter().zip(medians) {
        println!(
            "  {name:<44} {:8.3} s {:7.2}x",
            ms / 1000.0,
            ms / medians[0]
        );
    }
    println!("  samples that we lost: {lost}");
}
