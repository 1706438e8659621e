//! Real runtimes, each in a container that is gone before the report.

use crate::lab;
use crate::support::{BOXED, Lab, Score, program};

/// Records `command` in namespaces of its own, and checks that stock perf's names agree with ours.
#[track_caller]
fn record(lab: &Lab, options: &str, command: &str) {
    print!("{command}: ");
    lab.record_wrapped(options, &format!("{BOXED} {command}"));
    lab.assert_parity("perf.data");
}

#[test]
fn node_with_functions_that_are_made_and_collected() {
    let lab = lab!("root" "perf" "node");
    for flags in [
        "--perf-basic-prof",
        "--perf-prof",
        "--perf-prof --perf-basic-prof",
    ] {
        lab.with_next_perf(|| {
            record(&lab, "", &format!("node --expose-gc {flags} $F/phases.js"));
            lab.score_by_comm("").assert(90.0);
        });
    }
    lab.sh("perfmap-gen report --lines --sort symbol")
        .prints("JS:");
}

#[test]
fn node_s_source_lines_and_callers() {
    let lab = lab!("root" "perf" "node");
    for stacks in ["-g", "-F 299 --call-graph dwarf"] {
        record(&lab, stacks, "node --perf-prof $F/jit.js 600");
        lab.sh("perfmap-gen report --format folded | grep 'Builtins_JSEntry;.*;JS:.hotScript'");
        lab.sh("perfmap-gen report --no-children --lines | grep hotScript | head -1")
            .prints("jit.js:3");
    }
    record(
        &lab,
        "-g",
        "node --perf-basic-prof --interpreted-frames-native-stack $F/jit.js 600",
    );
    lab.sh("$PERF script -F ip,sym | grep -A1 hotScript | grep -c spin");
}

/// Whether `function` may be the innermost Python frame of `stack`. A stack begins with its thread's name, whose seven
/// letters are the name of the function that the thread runs.
fn is_right_python_frame(stack: &str, function: &str) -> bool {
    let comm = &stack[..7];
    [comm, "::run:", "::name_thread:"]
        .iter()
        .any(|right| function.contains(right))
}

fn score_our_python_stacks(lab: &Lab) -> Score {
    let folded = lab.sh("perfmap-gen report --format folded").stdout;
    let mut score = Score::default();
    for line in folded.lines().filter(|line| line.starts_with("phase")) {
        let Some((stack, count)) = line.rsplit_once(' ') else {
            continue;
        };
        let function = stack
            .rsplit(';')
            .find(|&frame| frame.starts_with("py::") || frame == "[contested JIT code]")
            .unwrap_or("[unknown]");
        for _ in 0..count.parse::<u32>().unwrap() {
            score.add(function, is_right_python_frame(stack, function));
        }
    }
    score
}

fn score_perf_s_python_stacks(lab: &Lab) -> Score {
    let stacks = lab.sh("$PERF script --no-inline -F comm,ip,sym,dso").stdout;
    let mut score = Score::default();
    for stack in stacks.split("\n\n").map(str::trim) {
        if stack.starts_with("phase") {
            let function = innermost_jit_function(stack).unwrap_or("[unknown]");
            score.add(function, is_right_python_frame(stack, function));
        }
    }
    score
}

/// Each frame of `stack` is a line of the form `address function (library)`.
fn innermost_jit_function(stack: &str) -> Option<&str> {
    let frame = stack.lines().find(|frame| frame.contains("[JIT]"))?;
    let (_address, rest) = frame.trim().split_once(' ')?;
    let (function, _library) = rest.rsplit_once(" (").unwrap();
    Some(function)
}

/// A perf that unwinds with libdw shows no frame in code without a file, even where it can read the map.
fn perf_shows_python_frames(lab: &Lab, python: &str) -> bool {
    let plain = format!(
        "$PERF record $SAMPLING -F 49 --call-graph dwarf,4096 -o plain.data {python} -X perf $F/phases.py"
    );
    let script = lab.sh(&format!(
        "unshare --mount sh -ec 'mount -t tmpfs none /tmp; {plain}; $PERF script --no-inline -i plain.data'"
    ));
    script.stdout.contains("py::")
}

#[test]
fn cpython_with_forked_workers() {
    let lab = lab!("root" "perf");
    let Some(python) = program("TEST_PYTHON") else {
        return;
    };
    lab.with_each_perf(|| {
        for flag in ["perf", "perf_jit"] {
            // A trampoline is almost never running itself, and the interpreter has no frame pointers to find it by.
            record(
                &lab,
                "-F 499 --call-graph dwarf,4096",
                &format!("{python} -X {flag} $F/phases.py"),
            );
            score_our_python_stacks(&lab).assert(90.0);
            let stock = score_perf_s_python_stacks(&lab);
            let least = if perf_shows_python_frames(&lab, &python) {
                90.0
            } else {
                0.0
            };
            stock.assert(least);
        }
    });
}

/// Compiles `source` to `phases.dll`.
pub fn build_for_dotnet(lab: &Lab, dotnet: &str, source: &str) {
    lab.sh(&format!(
        r#"root=$(dirname {dotnet}); runtime=$(ls -d $root/shared/Microsoft.NETCore.App/*)
        export DOTNET_SYSTEM_GLOBALIZATION_INVARIANT=1
        {dotnet} $root/sdk/*/Roslyn/bincore/csc.dll -nologo -o -out:phases.dll $(printf ' -r:%s' $runtime/System.{{Private.CoreLib,Runtime}}.dll) {source}
        echo '{{"runtimeOptions":{{"framework":{{"name":"Microsoft.NETCore.App","version":"'$(basename $runtime)'"}}}}}}' > phases.runtimeconfig.json"#
    ));
}

#[test]
fn dotnet_with_methods_that_are_made_and_collected() {
    let lab = lab!("root" "perf");
    let Some(dotnet) = program("TEST_DOTNET") else {
        return;
    };
    build_for_dotnet(&lab, &dotnet, "$F/phases.cs");
    // .NET 10 gives up its jitdump at the first block of stubs that it cannot read.
    let command = |setting| {
        format!(
            "env DOTNET_SYSTEM_GLOBALIZATION_INVARIANT=1 DOTNET_PerfMapEnabled={setting} {dotnet} $PWD/phases.dll"
        )
    };
    lab.with_each_perf(|| {
        for setting in ["3", "1", "2 DOTNET_PerfMapStubGranularity=4"] {
            record(&lab, "", &command(setting));
            lab.score_by_comm("").assert(90.0);
        }
    });
    record(&lab, "", &command("0"));
    let report = lab
        .sh("perfmap-gen report")
        .prints("DOTNET_PerfMapEnabled=3");
    assert!(!report.stdout.contains("ELF"));
}

#[test]
fn the_advice_for_node_never_asks_for_a_flag_that_is_on_or_needless() {
    let lab = lab!("root" "perf" "node");
    lab.sh("$PERF record $SAMPLING -o perf.data -- node $F/jit.js 300");
    lab.sh("perfmap-gen report")
        .prints("Node had gone before its code was read")
        .prints("perfmap-gen perf record");
    lab.sh(&format!(
        "$PERF record $SAMPLING -o perf.data -- {BOXED} node --perf-prof $F/jit.js 300"
    ));
    let report = lab.sh("perfmap-gen report").prints("--merge");
    assert!(!report.stdout.contains("--perf-basic-prof"));
    let node = lab.start("node --perf-prof $F/jit.js");
    let said = lab
        .sh(&format!(
            "perfmap-gen explain --pid {0}; perfmap-gen --pid {0} -o -",
            node.pid
        ))
        .prints("hotScript");
    assert!(!(said.stdout + &said.stderr).contains("usable ELF"));
}

#[test]
fn cpython_is_told_what_its_functions_need_until_it_has_that() {
    let lab = lab!("root" "perf");
    let Some(python) = program("TEST_PYTHON") else {
        return;
    };
    lab.write(
        "busy.py",
        "def hot():\n    while True: sum(range(1000))\nprint('ready', flush=True)\nhot()\n",
    );
    let flag = "-X perf";
    let stacks = "--call-graph dwarf";
    for (python_options, perf_options, expected) in [
        ("", "", [true, true]),
        (flag, "", [false, true]),
        (flag, stacks, [false, false]),
    ] {
        let busy = lab.start(&format!("{BOXED} {python} {python_options} $PWD/busy.py"));
        let pid = busy.innermost();
        let recorded = lab.sh(&format!(
            "perfmap-gen perf record --no-bpf-event -e cpu-clock:u -F 499 {perf_options} -o perf.data -p {pid} -- sleep 0.3"
        ));
        let live = lab.sh(&format!("perfmap-gen explain --pid {pid}")).stdout;
        assert_eq!(live.contains(flag), python_options.is_empty(), "{live}");
        drop(busy);
        for said in [
            recorded.stderr,
            lab.sh("perfmap-gen report").stderr,
            lab.sh("perfmap-gen explain -i perf.data").stdout,
        ] {
            let advice = said
                .lines()
                .find(|line| line.contains("Python's own"))
                .unwrap_or_default();
            assert_eq!(
                [flag, stacks].map(|step| advice.contains(step)),
                expected,
                "{said}"
            );
        }
    }
    lab.sh("perfmap-gen report --format folded")
        .prints("py::hot");
}

#[test]
fn llvm_s_source_lines() {
    let lab = lab!("root" "perf" "clang" "lli");
    // The stores before the loop are more than 64 bytes of code, each in a line of its own.
    let stores = " v = 1;\n".repeat(20);
    let spin = " for (long i = 0; i < 300000000; i++) v = i;\n";
    lab.write(
        "hot.c",
        format!("volatile long v;\nint main(void) {{\n{stores}{spin}{stores} return 0; }}\n"),
    );
    lab.sh("clang -O1 -fno-unroll-loops -g -c -emit-llvm hot.c");
    record(
        &lab,
        "",
        "env JITDUMPDIR=/tmp lli --jit-kind=mcjit $PWD/hot.bc",
    );
    lab.sh("perfmap-gen report --sort symbol,srcline | grep -m1 ' main '")
        .prints("hot.c:23");
}
