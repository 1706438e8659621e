//! Whole stacks, and only true ones. The workloads' sources say who calls whom.

use crate::lab;
use crate::profiler::{record, words};
use crate::support::{BOXED, Lab, perfs, program, skip};

const DWARF: &str = "-F 499 --call-graph dwarf";

fn profile(lab: &Lab, options: &str, command: &str) {
    lab.sh(&format!("perfmap-gen perf record $SAMPLING {options} -o perf.data -- {command} > out"));
}

/// The percentage of the stacks through `function` that match `pattern`.
#[track_caller]
fn share(lab: &Lab, function: &str, pattern: &str) -> usize {
    let (folded, pattern) =
        (lab.sh("perfmap-gen report --format folded").stdout, regex_lite::Regex::new(pattern).unwrap());
    let stacks = folded.lines().filter_map(|line| line.rsplit_once(' ')).filter(|(stack, _)| stack.contains(function));
    let sum = |all: bool| -> usize {
        let wanted = stacks.clone().filter(|(stack, _)| all || pattern.is_match(stack));
        wanted.map(|(_, count)| count.parse::<usize>().unwrap()).sum()
    };
    println!("{pattern} in\n{folded:.3000}");
    assert!(sum(true) >= 5, "too few samples in {function}");
    100 * sum(false) / sum(true)
}

fn perf_7(lab: &Lab) -> Option<String> {
    let is_new = |perf: &String| lab.sh(&format!("{perf} --version")).stdout.as_str() >= "perf version 7";
    perfs().into_iter().find(is_new).or_else(|| {
        skip("TEST_PERF has no perf 7");
        None
    })
}

#[test]
fn without_a_table_a_frame_pointer_is_checked_and_no_caller_is_invented() {
    let lab = lab!("perf");
    let build = "cc -O1 -fno-asynchronous-unwind-tables";
    lab.sh(&format!("{build} $F/callers.c -o app"));
    profile(&lab, DWARF, "./app 300 stale");
    assert_eq!(share(&lab, ";hot", r"^app;\[cut\];hot"), 100);
    lab.sh("perfmap-gen report").prints("% of the stacks are cut").prints("/app: it has no unwind entry");
    lab.sh("perfmap-gen report -o flame.svg").says("-fasynchronous-unwind-tables");
    let cut = lab.sh("perfmap-gen report --json").json()["events"][0]["cut"][0].clone();
    assert!(cut["reason"] == "no-table" && cut["percent"].as_f64().unwrap() > 80.0, "{cut}");

    lab.sh(&format!("{build} -fno-omit-frame-pointer $F/callers.c -o app"));
    profile(&lab, DWARF, "./app 300 stale");
    assert!(share(&lab, ";hot", "^app;_start;.*;main;middle;hot") >= 95);

    // `hot` leaves its caller's frame pointer in place, which leads past `middle`.
    lab.sh(&format!(
        "sed 's/^NOINLINE void hot/__attribute__((optimize(\"omit-frame-pointer\"))) &/' $F/callers.c |
        {build} -fno-omit-frame-pointer -I$F -xc - -o app"
    ));
    profile(&lab, DWARF, "./app 300 stale");
    assert_eq!(share(&lab, ";hot", r"^app;\[cut\];hot"), 100);
}

#[test]
fn eh_frame_with_and_without_the_linker_s_index() {
    let lab = lab!("perf");
    for (option, indexes) in [("--eh-frame-hdr", "1\n"), ("--no-eh-frame-hdr", "0\n")] {
        lab.sh(&format!("cc -O2 -Wl,{option} $F/callers.c -o app"));
        assert_eq!(lab.run("readelf -SW app | grep -c eh_frame_hdr").stdout, indexes);
        profile(&lab, DWARF, "./app 300 stale");
        assert_eq!(share(&lab, ";hot", "^app;_start;.*;main;middle;hot"), 100, "{option}");
    }
}

#[test]
fn debug_frame_beside_eh_frame_also_in_a_separate_file() {
    let lab = lab!("perf");
    let separate = "objcopy --only-keep-debug app app.debug; strip app; objcopy --add-gnu-debuglink=app.debug app";
    for then in ["", separate] {
        lab.sh(&format!("cc -O2 -g -fno-asynchronous-unwind-tables $F/callers.c -o app; {then}"));
        profile(&lab, DWARF, "./app 300 stale");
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
        profile(&lab, "-F 499 --call-graph dwarf,16000", &format!("./app 300 {mode}"));
        assert_eq!(share(&lab, ";hot", &format!("^app;{callers};middle;hot")), 100, "{mode}");
    }
    lab.sh("perfmap-gen report --format tree").prints("  [cut]\n").prints("--call-graph dwarf,65528");
}

#[test]
fn jit_frames_without_a_frame_pointer_before_and_after_inject() {
    let lab = lab!("root" "perf");
    lab.sh("cc -O1 $F/callers.c -o app");
    for (mode, name) in [("jit", "made"), ("python", "py::made")] {
        let whole = format!("^app;_start;.*;main;generated;{name};middle;hot");
        profile(&lab, DWARF, &format!("{BOXED} $PWD/app 400 {mode}"));
        assert!(share(&lab, ";hot", &whole) >= 95, "{mode}");
        let app = lab.start(&format!("{BOXED} $PWD/app 60000 {mode}"));
        lab.sh(&format!(
            "$PERF record $SAMPLING {DWARF} -o perf.data -p {} -- sleep 0.3",
            app.family().last().unwrap()
        ));
        assert!(share(&lab, ";hot", &whole) >= 95, "{mode}");
    }
}

#[test]
fn the_stacks_of_cpython_and_node_reach_the_program_s_start() {
    let (lab, Some(python)) = (lab!("root" "perf" "node"), program("TEST_PYTHON")) else { return };
    lab.write("a.py", "def inner():\n    sum(range(10**7))\ndef outer():\n    inner()\nouter()\n");
    for flag in ["perf", "perf_jit"] {
        profile(&lab, "-F 499 --call-graph dwarf,16384", &format!("{BOXED} {python} -X {flag} $PWD/a.py"));
        assert!(share(&lab, "py::inner", ";_start;.*;py::<module>.*;py::outer.*;py::inner") >= 95, "{flag}");
    }
    for flag in ["--perf-basic-prof", "--perf-prof"] {
        profile(&lab, "-F 499 --call-graph dwarf,16384", &format!("{BOXED} node {flag} $F/jit.js 500"));
        assert!(share(&lab, "hotScript", ";_start;.*;node::Start;.*;Builtins_JSEntry;.*hotScript") >= 80, "{flag}");
    }
}

#[test]
fn whole_stacks_agree_with_perf_7() {
    let lab = lab!("perf" "g++" "rustc" "go");
    let Some(perf) = perf_7(&lab) else { return };
    // perf 7.3 misses the unwind table of a program that lld has linked.
    lab.sh("cc -O2 -fno-omit-frame-pointer $F/split.c -o c; g++ -O2 $F/split.cpp -o cpp; rustc -O -C link-arg=-fuse-ld=bfd $F/split.rs -o rust
        go build -o golang $F/split.go; cc -O1 $F/callers.c -o callers; cc -O0 $F/stacks.c -o stacks");
    let commands = "./c 9000 & ./cpp 9000 & ./rust 9000 & ./golang 9000 & ./stacks 9000 & ./callers 9000 signal &
        ./callers 9000 thread & wait";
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
        let same = parity["stacks"]["counts"]["same"].as_f64().unwrap() / parity["samples"].as_f64().unwrap();
        assert!(same > 0.95, "{parity:#}");
    }
}

/// The addresses of `hot`, `middle` and `main`, and the start of a recording that maps them.
fn constructed(lab: &Lab, attr: &[u64]) -> ([u64; 3], Vec<u8>) {
    lab.sh(&format!("cc -O1 -no-pie -Wl,--build-id=0x{} $F/callers.c -o app", "11".repeat(20)));
    let place = words(&[7 | 7 << 32, 0x40_1000, 0x1000, 0x1000]);
    let path = format!("{:\0<64}", lab.path("app").display().to_string());
    let map = [&place[..], &[20, 0, 0, 0], &[0x11; 20], &words(&[5]), path.as_bytes()].concat();
    let start = [b"PERFILE2".into(), words(&[16]), record(64, 0, words(attr)), record(10, 2 | 1 << 14, map)];
    (["hot", "middle", "main"].map(|name| lab.address("app", name)), start.concat())
}

/// Built record by record, since virtual machines have no such hardware.
#[test]
fn lbr_call_stacks() {
    let lab = lab!();
    let (fields, user) = (1 | 2 | 1 << 5 | 1 << 11, -512i64 as u64);
    for (branches, index, expected) in [
        (1 << 11, &[][..], ";main;middle;hot 1\n"),
        (1 << 11 | 1 << 17, &[5], ";main;middle;hot 1\n"),
        (1 << 3, &[], ":7;main;hot 1\n"),
    ] {
        let ([hot, middle, main], start) = constructed(&lab, &[80 << 32, 0, 1, fields, 0, 0, 0, 0, 0, 1 | branches]);
        // The chain of frame pointers skips `middle`, and each call is its function's first byte.
        let sample =
            [&[hot, 7 | 7 << 32, 3, user, hot, main + 5, 2], index, &[middle, hot, 0, main, middle, 0]].concat();
        lab.write("perf.data", [start, record(9, 2, words(&sample))].concat());
        lab.sh("perfmap-gen report --format folded --binary app").prints(expected);
    }
}

#[test]
fn parity_fails_where_perf_has_other_callers() {
    let lab = lab!("perf");
    lab.sh("cc -O1 $F/callers.c -o app");
    profile(&lab, DWARF, "./app 200 stale");
    lab.write("forger", "#!/bin/sh\n$REAL \"$@\" | sed '/^\t/s/ middle$/ finished/'");
    lab.sh("chmod +x forger; REAL=$PERF PERF=./forger perfmap-gen parity");
    let output = lab.run("REAL=$PERF PERF=./forger perfmap-gen parity --stacks").exits(3);
    output.prints("we have hot < middle < main").prints("perf has hot < finished < main");
}

#[test]
fn deferred_call_chains_by_the_kernel_s_abi() {
    let lab = lab!();
    let (user, deferred, thread) = (-512i64 as u64, -640i64 as u64, |tid: u64| 7 | tid << 32);
    let ([hot, middle, main], start) = constructed(&lab, &[64 << 32, 0, 1, 1 | 2 | 1 << 5, 0, 1 << 18 | 3 << 38, 0, 0]);
    let sample =
        |tid| record(9, 1, words(&[u64::MAX << 31, thread(tid), 4, -128i64 as u64, u64::MAX << 31, deferred, 99]));
    let chain = record(22, 2, words(&[99, 4, user, hot, middle + 5, main + 5, thread(7)]));
    // Each CPU has a buffer of its own, so the chain may come first. Thread 8 never gets one.
    lab.write("perf.data", [start, sample(7), chain, sample(7), sample(8)].concat());
    let folded = lab.sh("perfmap-gen report --format folded --binary app").says("before its deferred call chain came");
    folded.prints(":7;main;middle;hot;[kernel.kallsyms] 2\n").prints(":8;[cut];[kernel.kallsyms] 1\n");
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
    lab.sh(&format!("PERF={perf} perfmap-gen parity --stacks --threshold 5"));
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
            let lines = script.lines().filter(|line| line.contains(name));
            let periods: Vec<u64> =
                lines.map(|line| line.split_whitespace().next().unwrap().parse().unwrap()).collect();
            let mut events = report["events"].as_array().unwrap().iter();
            let ours = events.find(|event| event["name"].as_str().unwrap().starts_with(name)).unwrap();
            assert!(
                ours["samples"] == periods.len() && ours["period"] == periods.iter().sum::<u64>(),
                "{name} {periods:?}"
            );
        }
    });
}

#[test]
fn a_tracepoint_has_its_name_in_a_pipe_whichever_record_gives_it() {
    let lab = lab!("root" "perf");
    lab.sh("unshare --mount sh -c 'mount -t tracefs none /sys/kernel/tracing
        $PERF record -q --no-bpf-event -e sched:sched_switch -o - -- sleep 0.01' > piped");
    let piped = std::fs::read(lab.path("piped")).unwrap();
    // Older perf writes no features into a pipe, and still older no updates.
    for left_out in [&[][..], &[80, 66], &[80, 78]] {
        let (mut kept, mut rest) = (piped[..16].to_vec(), &piped[16..]);
        while let [kind, _, _, _, _, _, low, high, ..] = *rest {
            let payload = if kind == 66 { u32::from_le_bytes(rest[8..12].try_into().unwrap()) as usize } else { 0 };
            let record = rest.split_off(..usize::from(u16::from_le_bytes([low, high])) + payload).unwrap();
            kept.extend(if left_out.contains(&kind) { &[] } else { record });
        }
        lab.write("older", kept);
        lab.sh("cat older | perfmap-gen report -i -").prints("of event 'sched:sched_switch'");
    }
}
