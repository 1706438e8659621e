//! Recordings of real programs: Node with call chains, and rustc with DWARF stacks.

use crate::measure::compare;
use crate::support::{Lab, perfs};

const OPTIONS: &str = "-q --no-bpf-event -e cpu-clock";

const WORK: &str = "const words = Array.from({ length: 2000 }, (_, n) => ({ n, text: n.toString(36).repeat(4) }));
    console.log('ready');
    for (;;) JSON.parse(JSON.stringify(words)).map((w) => w.text.replace(/[a-f]+/g, (s) => s.toUpperCase())).sort();";

/// Against the first perf, and against the second if `TEST_PERF` lists one.
fn report(lab: &Lab, title: &str, file: &str, ours: &str, theirs: &str) {
    let perfs = perfs();
    let first = &perfs[0];
    let second = perfs.get(1).unwrap_or(first);
    let version = |perf: &str| lab.sh(&format!("{perf} --version")).stdout;
    let command =
        |perf: &str| format!("{perf} report --stdio {theirs} -i {file} > out 2> /dev/null");
    let ours = format!("perfmap-gen report -q {ours} -i {file} > out");
    let size = lab.size_of(file) >> 20;
    compare(
        lab,
        &format!("report of {title}, {size} MB"),
        [
            ("perfmap-gen report", "", &ours),
            (version(first).trim(), "", &command(first)),
            (version(second).trim(), "", &command(second)),
        ],
    );
}

pub fn run(lab: &Lab) {
    node(lab);
    rustc(lab);
}

fn node(lab: &Lab) {
    lab.write("work.js", WORK);
    let nodes = [(); 2].map(|()| lab.start("node --perf-basic-prof work.js"));
    let pids = format!("{},{}", nodes[0].pid, nodes[1].pid);

    lab.sh(&format!(
        "perfmap-gen -q --pid {pids}; $PERF record {OPTIONS} -F 20000 -g -o node.data -p {pids} -- sleep 25"
    ));
    for node in &nodes {
        node.pause();
    }
    report(
        lab,
        "two Node processes",
        "node.data",
        "--no-children",
        "--no-children -g none",
    );
    compare(
        lab,
        "inject of that file, with perf's cache filled",
        [
            ("cp", "rm -f out", "cp node.data out"),
            (
                "perfmap-gen inject",
                "rm -f out",
                "perfmap-gen inject -q -i node.data -o out",
            ),
        ],
    );
}

fn rustc(lab: &Lab) {
    let function = |n| {
        format!(
            "pub fn f{n}(x: &[u8]) -> String {{ x.iter().map(|b| format!(\"{{b}} {n}\")).collect() }}\n"
        )
    };
    lab.write("many.rs", (0..300).map(function).collect::<String>());
    lab.sh(&format!(
        "$PERF record {OPTIONS} -F 999 --call-graph dwarf -o rustc.data -- $(rustup which rustc) -O --crate-type lib many.rs"
    ));
    report(
        lab,
        "rustc with DWARF stacks",
        "rustc.data",
        "--format tree",
        "--no-inline",
    );
}
