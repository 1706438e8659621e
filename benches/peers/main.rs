//! Us and each peer in turn, as whole processes: `cargo bench [-- maps|recordings|programs|record|growth|watch|jits]`.
//! docs/performance.md has the current figures.

mod jits;
mod measure;
mod programs;
mod soak;
#[allow(dead_code, unused_imports)]
#[path = "../../tests/it/support/mod.rs"]
mod support;

use measure::{compare, footprint, load};
use std::io::Write;
use support::Lab;

const FRESH: &str = "rm -rf home/.local home/.debug out";

fn maps(lab: &Lab) {
    let library = |pattern: &str| lab.sh(&format!("ls $(rustc --print sysroot)/lib/{pattern} | tr -d '\\n'")).stdout;
    let node = lab.sh("realpath $(command -v node) | tr -d '\\n'").stdout;
    for (name, file) in
        [("libLLVM", library("libLLVM.so.*")), ("librustc_driver", library("librustc_driver-*.so")), ("node", node)]
    {
        let start = || match name {
            "node" => lab.start("node -e 'console.log(\"ready\"); setTimeout(() => {}, 1e6)'"),
            _ => lab.start(&format!("env LD_PRELOAD={file} ./hold idle")),
        };
        let (first, second) = (start(), start());
        let ours = |options: &str| format!("perfmap-gen -q {options} -o out");
        let (alone, of_first) = (ours(&format!("--binary {file} --base 0")), ours(&format!("--pid {}", first.pid)));
        compare(
            lab,
            &format!("Map of {name}"),
            [
                ("perfmap-gen --binary", FRESH, &alone),
                ("perfmap-gen --binary --demangle full", FRESH, &format!("{alone} --demangle full")),
                ("eu-nm -B -S -C", FRESH, &format!("eu-nm -B -S -C {file} > out")),
                ("nm -S -C", FRESH, &format!("nm -S -C {file} > out")),
                ("llvm-nm -S -C", FRESH, &format!("llvm-nm -S -C {file} > out")),
                ("cp of our output", &format!("{alone}; mv out map"), "cp map out"),
            ],
        );
        compare(
            lab,
            &format!("Map of a process with {name}, all of its libraries included"),
            [
                ("perfmap-gen --pid, with an empty store", FRESH, &of_first),
                ("a second process with the same binaries", "rm out", &ours(&format!("--pid {}", second.pid))),
                ("an unchanged rerun", &of_first, &of_first),
                ("perfmap-gen --pid --no-save", FRESH, &format!("{of_first} --no-save")),
            ],
        );
    }
}

/// Records about 1.4 million samples with call chains, of a deleted binary that has a snapshot.
fn large_recording(lab: &Lab) {
    if lab.path("perf.data").exists() {
        return;
    }
    lab.sh("cp stacks app");
    let (first, second) = (lab.start("./app 600000"), lab.start("./app 600000"));
    lab.sh(&format!("rm app; perfmap-gen -q --store kept --pid {},{}", first.pid, second.pid));
    let pids = format!("{},{}", first.pid, second.pid);
    lab.run(&format!("$PERF record -q --no-bpf-event -e cpu-clock -F 25000 -g --max-size 300M -o perf.data -p {pids}"));
}

fn recordings(lab: &Lab) {
    large_recording(lab);
    let summary = lab.sh("perfmap-gen inject --store kept --json -o fixed.data").json();
    let size = std::fs::metadata(lab.path("perf.data")).unwrap().len() >> 20;
    compare(
        lab,
        &format!("inject, {size} MB and {} samples", summary["samples"]),
        [
            ("cp", "rm -f out", "cp perf.data out"),
            ("perfmap-gen inject", FRESH, "perfmap-gen inject -q --store kept -o out"),
            ("perf inject -b", "rm -f out", "$PERF inject -b -i perf.data -o out 2> /dev/null"),
        ],
    );
    compare(
        lab,
        "report of that file",
        [
            ("perfmap-gen report --no-children", "", "perfmap-gen report --no-children -i fixed.data > out"),
            ("perfmap-gen report", "", "perfmap-gen report -i fixed.data > out"),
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
            ("perfmap-gen report --format folded", "", "perfmap-gen report -q --format folded -i fixed.data > out"),
            ("perf script alone", "", "$PERF script -i fixed.data > /dev/null"),
        ],
    );
}

fn record(lab: &Lab) {
    compare(
        lab,
        "record -- true",
        [
            ("perfmap-gen record", "", "perfmap-gen record -q -o out -- true"),
            ("perf record", "", "$PERF record -q -o out -- true"),
            ("perf record --no-bpf-event", "", "$PERF record -q --no-bpf-event -o out -- true"),
            ("perfmap-gen record, with an empty store", FRESH, "perfmap-gen record -q -o out -- true"),
        ],
    );
    println!("\nThe target's own time at 10 kHz with call chains, median of nine");
    let options = "record -q -e cpu-clock -F 10000 -g -o out --";
    let recorders = [
        ("alone", String::new()),
        ("under perf", format!("$PERF {options}")),
        ("under perfmap-gen", format!("perfmap-gen {options}")),
    ];
    let (mut times, mut lost) = ([const { Vec::new() }; 3], 0);
    for _ in 0..9 {
        for ((_, recorder), times) in recorders.iter().zip(&mut times) {
            times
                .push(lab.sh(&format!("{recorder} ./stacks 0 100000 | tail -1")).stdout.trim().parse::<u32>().unwrap());
        }
        lost += lab.sh("perfmap-gen report --json --no-children -i out").json()["lost"].as_u64().unwrap();
    }
    times.iter_mut().for_each(|times| times.sort_unstable());
    for ((name, _), own) in recorders.iter().zip(&times) {
        println!(
            "  {name:<44} {:8.3} s {:7.2}x",
            f64::from(own[4]) / 1000.0,
            f64::from(own[4]) / f64::from(times[0][4])
        );
    }
    println!("  samples that we lost: {lost}");
}

/// The large recording with its data ten times over.
fn tenfold(lab: &Lab) {
    let whole = std::fs::read(lab.path("perf.data")).unwrap();
    let field = |at: usize| u64::from_le_bytes(whole[at..at + 8].try_into().unwrap()) as usize;
    let (start, size) = (field(40), field(48));
    let mut head = whole[..start].to_vec();
    head[48..56].copy_from_slice(&(10 * size as u64).to_le_bytes());
    head[72..104].fill(0);
    let mut file = std::fs::File::create(lab.path("tenfold.data")).unwrap();
    [&head[..]].into_iter().chain([&whole[start..start + size]; 10]).for_each(|part| file.write_all(part).unwrap());
}

fn growth(lab: &Lab) {
    for count in [100_000, 1_000_000] {
        let function = |n| {
            ".type F, @function; F: ret; .size F, 1\n".replace('F', &format!("_ZN6engine6SolverIlE12step_{n:07}ElPKc"))
        };
        lab.write("many.s", (0..count).map(function).collect::<String>());
        lab.sh(&format!("cc -shared -nostdlib -fuse-ld=lld many.s -o {count}.so"));
    }
    let map = |file: &str| format!("perfmap-gen -q --binary {file} --base 0 -o out");
    compare(lab, "Growth: symbols", [("100,000", FRESH, &map("100000.so")), ("1,000,000", FRESH, &map("1000000.so"))]);

    lab.sh("cc -O1 -shared -fPIC -DLIBRARY $F/split.c -o small.so");
    let (few, many) = (lab.start("./hold mappings small.so 5000"), lab.start("./hold mappings small.so 50000"));
    let map = |pid: u32| format!("perfmap-gen -q --pid {pid} -o out");
    let smaps = format!("cat /proc/{}/smaps > /dev/null", many.pid);
    compare(
        lab,
        "Growth: mappings",
        [("50,000", FRESH, &map(many.pid)), ("5,000", FRESH, &map(few.pid)), ("cat smaps", "", &smaps)],
    );

    let (few, many) = (lab.start("./hold processes 500"), lab.start("./hold processes 5000"));
    let once = |pid: u32| format!("perfmap-gen watch -q --once --no-map --pid {pid}");
    compare(lab, "Growth: processes", [("500", FRESH, &once(few.pid)), ("5,000", FRESH, &once(many.pid))]);
    drop((few, many));

    large_recording(lab);
    tenfold(lab);
    for command in ["inject -o out", "report --format folded -o out"] {
        let run = |file: &str| format!("perfmap-gen {command} -q --store kept -i {file}");
        compare(
            lab,
            &format!("Growth: {command}"),
            [("300 MB", FRESH, &run("perf.data")), ("3 GB", FRESH, &run("tenfold.data"))],
        );
    }
    compare(lab, "Growth: cp", [("300 MB", FRESH, "cp perf.data out"), ("3 GB", FRESH, "cp tenfold.data out")]);
    lab.sh("rm -f tenfold.data out");
}

fn short_jobs(lab: &Lab) {
    lab.sh("cc -O1 $F/split.c -o job");
    let _load = [(); 8].map(|()| lab.start("./job"));
    let each = "cp job j$i; ./j$i 30 > /dev/null; rm j$i";
    let mut jobs =
        lab.start(&format!("bash -c 'echo ready; read go; for i in $(seq 200); do {each}; done; echo done; read go'"));
    let mut watch = lab.spawn(&format!("{FRESH}; exec perfmap-gen watch --no-map --metrics-file m --pid {}", jobs.pid));
    watch.wait_for("watching", 1);
    jobs.send_line();
    jobs.wait_for("done", 1);
    watch.stop("TERM");
    let saved = lab
        .sh("grep -lE '\"name\":\"[^\"]*/j[0-9]+\",\"place' home/.local/state/perfmap-gen/boots/*/*.json | wc -l")
        .stdout;
    println!("  200 jobs of 30 ms beside 8 busy processes: {} saved", saved.trim());
}

fn watch(lab: &Lab) {
    let start = |prefix: &str, pid: u32| {
        let mut watch =
            lab.spawn(&format!("{FRESH}; exec {prefix} perfmap-gen watch --no-map --proc /proc --pid {pid}"));
        watch.wait_for("watching", 1);
        lab.sh("sleep 3");
        watch
    };
    println!("\nwatch");
    let idle = lab.start("./hold processes 500");
    for (how, prefix) in [("with events", ""), ("polling", "unshare --fork --pid --kill-child")] {
        let watch = start(prefix, idle.pid);
        let pid = watch.family().first().copied().unwrap_or(watch.pid);
        println!(
            "  500 idle processes, {how}: {:.2}% of a core, {}",
            load(pid, || _ = lab.sh("sleep 20")),
            footprint(pid)
        );
    }
    drop(idle);
    let busy = lab.start("bash -c 'echo ready; while sleep 0.5; do :; done'");
    lab.sh(&format!(
        "{FRESH}; perfmap-gen watch -q --once --no-map --pid {}; cd home/.local/state/perfmap-gen/boots/*; one=$(cat $(ls *-*.json | head -1))
        for n in $(seq 5000001 5100000); do printf %s \"$one\" > $n-1.json; done",
        busy.pid
    ));
    let mut sidecar = lab.spawn(&format!("exec perfmap-gen watch --no-map --pid {}", busy.pid));
    sidecar.wait_for("watching", 1);
    lab.sh("sleep 5");
    let share = load(sidecar.pid, || _ = lab.sh("sleep 30"));
    println!("  100,000 old snapshots, 2 new processes a second: {share:.2}% of a core, {}", footprint(sidecar.pid));
    drop((sidecar, busy));
    short_jobs(lab);
    let mut jobs = lab
        .start("bash -c 'echo ready; while read go; do for i in $(seq 2500); do sleep 0.004; done; echo batch; done'");
    let watch = start("", jobs.pid);
    for batch in 1..=4 {
        jobs.send_line();
        jobs.wait_for("batch", batch);
        println!("  after {:5} short processes: {}", 2500 * batch, footprint(watch.pid));
    }
}

type Section = (&'static str, fn(&Lab));

fn main() {
    let wanted: Vec<_> = std::env::args().skip(1).collect();
    // `cargo test --all-targets` runs this too, without the flag.
    if !wanted.iter().any(|argument| argument == "--bench") {
        return;
    }
    let Some(lab) = Lab::new(&["root", "perf", "eu-nm", "llvm-nm", "ld.lld", "node", "/usr/bin/time"]) else { return };
    lab.sh("cc $F/hold.c -o hold; cc -O0 -fno-omit-frame-pointer $F/stacks.c -o stacks");
    let sections: [Section; 7] = [
        ("maps", maps),
        ("recordings", recordings),
        ("programs", programs::run),
        ("record", record),
        ("growth", growth),
        ("watch", watch),
        ("jits", jits::run),
    ];
    for (_, run) in
        sections.iter().filter(|(name, _)| wanted.len() == 1 || wanted.iter().any(|argument| argument == name))
    {
        run(&lab);
    }
    if wanted.iter().any(|argument| argument == "soak") {
        soak::run(&lab);
    }
}
