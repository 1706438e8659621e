//! Times this tool and each of its peers in turn, as whole processes.
//!
//! `cargo bench` runs every section, and `cargo bench -- maps record` only those that it names. Each section is a
//! module. `tests/soak` starts the soak test, which never runs by default. docs/performance.md has the current figures.

mod growth;
mod jits;
mod maps;
mod measure;
mod overnight;
mod programs;
mod record;
mod recordings;
mod soak;
#[allow(dead_code, unused_imports)]
#[path = "../../tests/it/support/mod.rs"]
mod support;
mod watch;

use support::Lab;

type Section = (&'static str, fn(&Lab));

const SECTIONS: [Section; 9] = [
    ("maps", maps::run),
    ("recordings", recordings::run),
    ("programs", programs::run),
    ("record", record::run),
    ("growth", growth::run),
    ("watch", watch::run),
    ("jits", jits::run),
    ("node", jits::run_node),
    ("overnight", overnight::run),
];

const NEEDS: [&str; 7] = [
    "root",
    "perf",
    "eu-nm",
    "llvm-nm",
    "ld.lld",
    "node",
    "/usr/bin/time",
];

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let is_given = |word: &str| arguments.iter().any(|argument| argument == word);
    // `cargo test --all-targets` runs this too, without the flag.
    if !is_given("--bench") {
        return;
    }
    let Some(lab) = Lab::new(&NEEDS) else {
        return;
    };
    lab.sh("cc $F/hold.c -o hold; cc -O0 -fno-omit-frame-pointer $F/stacks.c -o stacks");
    let wants_all = arguments.len() == 1;
    for (name, run) in SECTIONS {
        if wants_all || is_given(name) {
            run(&lab);
        }
    }
    if is_given("soak") {
        soak::run(&lab);
    }
}
