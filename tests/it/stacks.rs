//! Whole stacks, and only true ones. The workloads' sources say who calls whom.

use crate::lab;
use crate::support::records::{
    MAIN_THREAD, context, field, kind, misc, mmap_with_build_id, pipe_header, record, thread, words,
};
use crate::support::{BOXED, Lab, perfs, program, skip};
use regex_lite::Regex;

const DWARF: &str = "-F 499 --call-graph dwarf";

/// The percentage of the stacks through `function` that match `pattern`.
#[track_caller]
pub fn share(lab: &Lab, function: &str, pattern: &str) -> usize {
    let folded = lab.sh("perfmap-gen report --format folded").stdout;
    let pattern = Regex::new(pattern).unwrap();
    let mut through_function = 0;
    let mut matching = 0;
    for (stack, count) in folded.lines().filter_map(|line| line.rsplit_once(' ')) {
        if !stack.contains(function) {
            continue;
        }
        let count: usize = count.parse().unwrap();
        through_function += count;
        if pattern.is_match(stack) {
            matching += count;
        }
    }
    println!("{pattern} in\n{folded:.3000}");
    assert!(through_function >= 5, "too few samples in {function}");
    100 * matching / through_function
}

/// The first build of perf that is version 7 or later. Without one, the test is reported as skipped.
fn perf_7(lab: &Lab) -> Option<String> {
    for perf in perfs() {
        let version = lab.sh(&format!("{perf} --version")).stdout;
        if version.as_str() >= "perf version 7" {
            return Some(perf);
        }
    }
    skip("TEST_PERF has no perf 7");
    None
}

#[test]
fn without_a_table_a_frame_pointer_is_checked_and_no_caller_is_invented() {
    let lab = lab!("perf");
    let build = "cc -O1 -fno-asynchronous-unwind-tables";
    lab.sh(&format!("{build} $F/callers.c -o app"));
    lab.record_wrapped(DWARF, "./app 300 stale");
    assert_eq!(share(&lab, ";hot", r"^app;\[cut\];hot"), 100);
    lab.sh("perfmap-gen report")
        .prints("% of the stacks are cut")
        .prints("/app: it has no unwind entry");
    lab.sh("perfmap-gen report -o flame.svg")
        .says("-fasynchronous-unwind-tables");
    let cut = lab.sh("perfmap-gen report --json").json()["events"][0]["cut"][0].clone();
    assert!(
        cut["reason"] == "no-table" && cut["percent"].as_f64().unwrap() > 80.0,
        "{cut}"
    );

    lab.sh(&format!(
        "{build} -fno-omit-frame-pointer $F/callers.c -o app"
    ));
    lab.record_wrapped(DWARF, "./app 300 stale");
    assert!(share(&lab, ";hot", "^app;_start;.*;main;middle;hot") >= 95);

    // `hot` leaves its caller's frame pointer in place, which leads past `middle`.
    lab.sh(&format!(
        "sed 's/^NOINLINE void hot/__attribute__((optimize(\"omit-frame-pointer\"))) &/' $F/callers.c |
        {build} -fno-omit-frame-pointer -I$F -xc - -o app"
    ));
    lab.record_wrapped(DWARF, "./app 300 stale");
    assert_eq!(share(&lab, ";hot", r"^app;\[cut\];hot"), 100);
}

#[test]
fn eh_frame_with_and_without_the_linker_s_index() {
    let lab = lab!("perf");
    for (option, indexes) in [("--eh-frame-hdr", "1\n"), ("--no-eh-frame-hdr", "0\n")] {
        lab.sh(&format!("cc -O2 -Wl,{option} $F/callers.c -o app"));
        assert_eq!(
            lab.run("readelf -SW app | grep -c eh_frame_hdr").stdout,
            indexes
        );
        lab.record_wrapped(DWARF, "./app 300 stale");
        assert_eq!(
            share(&lab, ";hot", "^app;_start;.*;main;middle;hot"),
            100,
            "{option}"
        );
    }
}

#[test]
fn debug_frame_beside_eh_frame_also_in_a_separate_file() {
    let lab = lab!("perf");
    let separate = "objcopy --only-keep-debug app app.debug; strip app; objcopy --add-gnu-debuglink=app.debug app";
    for then in ["", separate] {
        lab.sh(&format!(
            "cc -O2 -g -fno-asynchronous-unwind-tables $F/callers.c -o app; {then}"
        ));
        lab.record_wrapped(DWARF, "./app 300 stale");
        assert_eq!(share(&lab, ";hot", "^app;_start;.*;main;middle;hot"), 100);
    }
}

#[test]
fn signal_frames_threads_and_a_copy_that_is_too_short() {
    let lab = lab!("perf");
    lab.sh("cc -O1 $F/callers.c -o app");
    for (mode, callers) in [
        ("signal", "_start;.*;main;interrupted;.*;handler"),
        ("bare", "_start;.*;main;interrupted;.*;handler"),
        ("thread", r"[^;\[]+;[^;\[]+;worker"),
        ("deep", r"\[cut\];deep"),
    ] {
        lab.record_wrapped(
            "-F 499 --call-graph dwarf,16000",
            &format!("./app 300 {mode}"),
        );
        assert_eq!(
            share(&lab, ";hot", &format!("^app;{callers};middle;hot")),
            100,
            "{mode}"
        );
    }
    lab.sh("perfmap-gen report --format tree")
        .prints("  [cut]\n")
        .prints("--call-graph dwarf,65528");
}

#[test]
fn jit_frames_without_a_frame_pointer_before_and_after_inject() {
    let lab = lab!("root" "perf");
    lab.sh("cc -O1 $F/callers.c -o app");
    for (mode, name) in [("jit", "made"), ("python", "py::made")] {
        let whole = format!("^app;_start;.*;main;generated;{name};middle;hot");
        lab.record_wrapped(DWARF, &format!("{BOXED} $PWD/app 400 {mode}"));
        assert!(share(&lab, ";hot", &whole) >= 95, "{mode}");
        let app = lab.start(&format!("{BOXED} $PWD/app 60000 {mode}"));
        lab.sh(&format!(
            "$PERF record $SAMPLING {DWARF} -o perf.data -p {} -- sleep 0.3",
            app.innermost()
        ));
        assert!(share(&lab, ";hot", &whole) >= 95, "{mode}");
    }
}

#[test]
fn the_stacks_of_cpython_and_node_reach_the_program_s_start() {
    let lab = lab!("root" "perf" "node");
    let Some(python) = program("TEST_PYTHON") else {
        return;
    };
    lab.write(
        "a.py",
        "def inner():\n    sum(range(10**7))\ndef outer():\n    inner()\nouter()\n",
    );
    for flag in ["perf", "perf_jit"] {
        lab.record_wrapped(
            "-F 499 --call-graph dwarf,16384",
            &format!("{BOXED} {python} -X {flag} $PWD/a.py"),
        );
        let whole = ";_start;.*;py::<module>.*;py::outer.*;py::inner";
        assert!(share(&lab, "py::inner", whole) >= 95, "{flag}");
    }
    for flag in ["--perf-basic-prof", "--perf-prof"] {
        lab.record_wrapped(
            "-F 499 --call-graph dwarf,16384",
            &format!("{BOXED} node {flag} $F/jit.js 500"),
        );
        let whole = ";_start;.*;node::Start;.*;Builtins_JSEntry;.*hotScript";
        assert!(share(&lab, "hotScript", whole) >= 80, "{flag}");
    }
}

#[test]
fn whole_stacks_agree_with_perf_7() {
    let lab = lab!("perf" "g++" "rustc" "go");
    let Some(perf) = perf_7(&lab) else { return };
    // perf 7.3 misses the unwind table of a program that lld has linked.
    lab.sh("cc -O2 -fno-omit-frame-pointer $F/split.c -o c; g++ -O2 $F/split.cpp -o cpp; rustc -O -C link-arg=-fuse-ld=bfd $F/split.rs -o rust
        go build -o golang $F/split.go; cc -O1 $F/callers.c -o callers; cc -O0 $F/stacks.c -o stacks");
    let commands = "./c 120000 & ./cpp 120000 & ./rust 120000 & ./golang 120000 & ./stacks 120000 & ./callers 120000 signal &
        ./callers 120000 thread & wait";
    lab.write("all", commands);
    let mut all = lab.spawn("exec sh all");
    all.wait_for("ready", 7);
    let pids: Vec<_> = all.family().iter().map(ToString::to_string).collect();
    for stacks in ["--call-graph dwarf,16000", "-g"] {
        let parity = lab.sh(&format!(
            "export PERF={perf}; perfmap-gen perf record $SAMPLING -F 299 {stacks} -o perf.data -p {} -- sleep 1
            perfmap-gen parity --stacks --json --threshold 1",
            pids.join(",")
        ));
        let parity = parity.json();
        let same = parity["stacks"]["counts"]["same"].as_f64().unwrap()
            / parity["samples"].as_f64().unwrap();
        assert!(same > 0.95, "{parity:#}");
    }
}

/// A build of `callers.c`, for a recording that is made record by record. Each function has made its frame 4 bytes in.
pub struct Synthesized {
    /// The start of the recording, which describes the event and maps the program.
    pub start: Vec<u8>,
    pub hot: u64,
    pub middle: u64,
    pub main: u64,
}

/// The return address in the outermost frame of a synthesized call chain.
pub const STACK_START: u64 = 0;

pub fn synthesize(lab: &Lab, attr: &[u64]) -> Synthesized {
    lab.sh(&format!(
        "cc -O1 -fno-omit-frame-pointer -fcf-protection=none -no-pie -Wl,--build-id=0x{} $F/callers.c -o app",
        "11".repeat(20)
    ));
    let path = format!("{:\0<64}", lab.path("app").display().to_string());
    let start = [
        pipe_header(),
        record(kind::HEADER_ATTR, 0, words(attr)),
        mmap_with_build_id(0x40_1000, 0x1000, path.as_bytes()),
    ];
    Synthesized {
        start: start.concat(),
        hot: lab.address("app", "hot"),
        middle: lab.address("app", "middle"),
        main: lab.address("app", "main"),
    }
}

/// Built record by record, since virtual machines have no such hardware.
#[test]
fn lbr_call_stacks() {
    // The bits of `branch_sample_type`.
    const USER: u64 = 1;
    const ANY: u64 = 1 << 3;
    const CALL_STACK: u64 = 1 << 11;
    const HW_INDEX: u64 = 1 << 17;

    let lab = lab!();
    let fields = field::IP | field::TID | field::CALLCHAIN | field::BRANCH_STACK;
    for (branch_type, index, expected) in [
        (CALL_STACK, &[][..], ";main;middle;hot 1\n"),
        (CALL_STACK | HW_INDEX, &[5], ";main;middle;hot 1\n"),
        (ANY, &[], ":7;main;hot 1\n"),
    ] {
        let attr = [80 << 32, 0, 1, fields, 0, 0, 0, 0, 0, USER | branch_type];
        let Synthesized {
            start,
            hot,
            middle,
            main,
        } = synthesize(&lab, &attr);
        let mut sample = vec![hot + 8, MAIN_THREAD];
        // The chain of frame pointers has four entries, and skips `middle`.
        sample.extend([4, context::USER, hot + 8, main + 5, STACK_START]);
        // There are two branches, and each call is its function's first byte.
        sample.push(2);
        sample.extend(index);
        sample.extend([middle, hot, 0, main, middle, 0]);
        let sample = record(kind::SAMPLE, misc::USER, words(&sample));
        lab.write("perf.data", [start, sample].concat());
        lab.sh("perfmap-gen report --format folded --binary app")
            .prints(expected);
    }
}

#[test]
fn parity_fails_where_perf_has_other_callers() {
    let lab = lab!("perf");
    lab.sh("cc -O1 $F/callers.c -o app");
    lab.record_wrapped(DWARF, "./app 200 stale");
    lab.write(
        "forger",
        "#!/bin/sh\n$REAL \"$@\" | sed '/^\t/s/ middle$/ finished/'",
    );
    lab.sh("chmod +x forger; REAL=$PERF PERF=./forger perfmap-gen parity");
    let output = lab
        .run("REAL=$PERF PERF=./forger perfmap-gen parity --stacks")
        .exits(3);
    output
        .prints("we have hot < middle < main")
        .prints("perf has hot < finished < main");
}

/// The number that ties a sample to its deferred call chain.
const COOKIE: u64 = 99;

/// A sample in the kernel, whose callers in user space are promised for later.
fn deferring_sample(tid: u64) -> Vec<u8> {
    let ip = u64::MAX << 31;
    let head = words(&[ip, thread(tid)]);
    let chain = words(&[4, context::KERNEL, ip, context::USER_DEFERRED, COOKIE]);
    record(kind::SAMPLE, misc::KERNEL, [head, chain].concat())
}

#[test]
fn deferred_call_chains_by_the_kernel_s_abi() {
    const SAMPLE_ID_ALL: u64 = 1 << 18;
    const DEFER_CALLCHAIN_AND_OUTPUT: u64 = 3 << 38;

    let lab = lab!();
    let fields = field::IP | field::TID | field::CALLCHAIN;
    let flags = SAMPLE_ID_ALL | DEFER_CALLCHAIN_AND_OUTPUT;
    let Synthesized {
        start,
        hot,
        middle,
        main,
    } = synthesize(&lab, &[64 << 32, 0, 1, fields, 0, flags, 0, 0]);
    let chain = [
        COOKIE,
        5,
        context::USER,
        hot + 8,
        middle + 5,
        main + 5,
        STACK_START,
        thread(7),
    ];
    let chain = record(kind::CALLCHAIN_DEFERRED, misc::USER, words(&chain));
    // Each CPU has a buffer of its own, so the chain may come first. Thread 8 never gets one.
    lab.write(
        "perf.data",
        [
            start,
            deferring_sample(7),
            chain,
            deferring_sample(7),
            deferring_sample(8),
        ]
        .concat(),
    );
    let folded = lab
        .sh("perfmap-gen report --format folded --binary app")
        .says("before its deferred call chain came");
    folded
        .prints(":7;main;middle;hot;[kernel.kallsyms] 2\n")
        .prints(":8;[cut];[kernel.kallsyms] 1\n");
}

#[test]
fn deferred_call_chains_from_the_kernel() {
    let lab = lab!("root" "perf");
    let Some(perf) = perf_7(&lab) else { return };
    lab.sh(&format!(
        "cc -O1 -fno-omit-frame-pointer $F/callers.c -o app; export PERF={perf}
        perfmap-gen perf record -q --no-bpf-event -e cpu-clock --call-graph fp,defer -o perf.data -- ./app 300 kernel > out"
    ));
    // On an older kernel perf falls back to ordinary chains, and the result is the same.
    assert!(share(&lab, "do_syscall_64", ";main;middle;hot;.*do_syscall_64") >= 80);
    lab.sh(&format!(
        "PERF={perf} perfmap-gen parity --stacks --threshold 5"
    ));
}

/// The period of each sample of an event, from `perf script -F period,event`.
fn periods_of(script: &str, event: &str) -> Vec<u64> {
    script
        .lines()
        .filter(|line| line.contains(event))
        .map(|line| line.split_whitespace().next().unwrap().parse().unwrap())
        .collect()
}

#[test]
fn each_member_of_a_sampled_group_has_the_samples_and_counts_that_perf_gives_it() {
    let lab = lab!("perf");
    lab.sh("cc -O1 $F/split.c -o app");
    lab.with_each_perf(|| {
        lab.sh(
            "$PERF record -q --no-bpf-event -e '{cpu-clock,task-clock,page-faults}:Su' -o perf.data -- ./app 150 > out",
        );
        let script = lab.sh("$PERF script -F period,event").stdout;
        let report = lab.sh("perfmap-gen report --json").json();
        for name in ["cpu-clock", "task-clock", "page-faults"] {
            let periods = periods_of(&script, name);
            let events = report["events"].as_array().unwrap();
            let ours = events.iter().find(|event| event["name"].as_str().unwrap().starts_with(name)).unwrap();
            assert!(
                ours["samples"] == periods.len() && ours["period"] == periods.iter().sum::<u64>(),
                "{name} {periods:?}"
            );
        }
    });
}

/// A pipe-mode recording without its records of these types.
fn without_records(piped: &[u8], left_out: &[u64]) -> Vec<u8> {
    let (header, mut rest) = piped.split_at(16);
    let mut kept = header.to_vec();
    while let [record_type, _, _, _, _, _, low, high, ..] = *rest {
        let record_type = u64::from(record_type);
        let mut size = usize::from(u16::from_le_bytes([low, high]));
        if record_type == kind::TRACING_DATA {
            // Its payload follows it, and has a size of its own.
            size += u32::from_le_bytes(rest[8..12].try_into().unwrap()) as usize;
        }
        let record = rest.split_off(..size).unwrap();
        if !left_out.contains(&record_type) {
            kept.extend(record);
        }
    }
    kept
}

#[test]
fn a_tracepoint_has_its_name_in_a_pipe_whichever_record_gives_it() {
    let lab = lab!("root" "perf");
    lab.sh(
        "unshare --mount sh -c 'mount -t tracefs none /sys/kernel/tracing
        $PERF record -q --no-bpf-event -e sched:sched_switch -o - -- sleep 0.01' > piped",
    );
    let piped = lab.read_bytes("piped");
    // Older perf writes no features into a pipe, and still older no updates.
    for left_out in [
        &[][..],
        &[kind::HEADER_FEATURE, kind::TRACING_DATA],
        &[kind::HEADER_FEATURE, kind::EVENT_UPDATE],
    ] {
        lab.write("older", without_records(&piped, left_out));
        lab.sh("cat older | perfmap-gen report -i -")
            .prints("of event 'sched:sched_switch'");
    }
}
