//! Real runtimes, each in a container that is gone before the report.

use crate::lab;
use crate::support::{BOXED, Lab, Score, program};

#[track_caller]
fn record(lab: &Lab, options: &str, command: &str) {
    print!("{command}: ");
    lab.sh(&format!("perfmap-gen perf record $SAMPLING {options} -o perf.data -- {BOXED} {command} > out"));
    lab.assert_parity("perf.data");
}

#[test]
fn node_with_functions_that_are_made_and_collected() {
    let lab = lab!("root" "perf" "node");
    lab.with_each_perf(|| {
        for (flags, most_wrong) in
            [("--perf-basic-prof", 0.2), ("--perf-prof", 0.0), ("--perf-prof --perf-basic-prof", 0.0)]
        {
            record(&lab, "", &format!("node --expose-gc {flags} $F/phases.js"));
            lab.score_by_comm("").assert(90.0, most_wrong);
        }
    });
    lab.sh("perfmap-gen report --lines --sort symbol").prints("JS:");
}

#[test]
fn node_s_source_lines_and_callers() {
    let lab = lab!("root" "perf" "node");
    for stacks in ["-g", "-F 299 --call-graph dwarf"] {
        record(&lab, stacks, "node --perf-prof $F/jit.js 600");
        lab.sh("perfmap-gen report --format folded | grep 'Builtins_JSEntry;.*;JS:.hotScript'");
        lab.sh("perfmap-gen report --no-children --lines | grep hotScript | head -1").prints("jit.js:3");
    }
    record(&lab, "-g", "node --perf-basic-prof --interpreted-frames-native-stack $F/jit.js 600");
    lab.sh("$PERF script -F ip,sym | grep -A1 hotScript | grep -c spin");
}

#[test]
fn cpython_with_forked_workers() {
    let (lab, Some(python)) = (lab!("root" "perf"), program("TEST_PYTHON")) else { return };
    lab.with_each_perf(|| {
        for (flag, most_wrong) in [("perf", 0.2), ("perf_jit", 0.0)] {
            // A trampoline is almost never running itself, and the interpreter has no frame pointers to find it by.
            record(&lab, "-F 299 --call-graph dwarf,4096", &format!("{python} -X {flag} $F/phases.py"));
            let is_right = |comm: &str, function: &str| {
                [comm, "::run:", "::name_thread:"].iter().any(|right| function.contains(right))
            };
            let (mut ours, folded) = (Score::default(), lab.sh("perfmap-gen report --format folded").stdout);
            for (stack, count) in
                folded.lines().filter(|line| line.starts_with("phase")).filter_map(|line| line.rsplit_once(' '))
            {
                let is_python = |frame: &&str| frame.starts_with("py::") || *frame == "[contested JIT code]";
                let function = stack.rsplit(';').find(is_python).unwrap_or("[unknown]");
                (0..count.parse().unwrap()).for_each(|_: u32| ours.add(function, is_right(&stack[..7], function)));
            }
            ours.assert(90.0, most_wrong);
            let (mut stock, stacks) = (Score::default(), lab.sh("$PERF script --no-inline -F comm,ip,sym,dso").stdout);
            for stack in stacks.split("\n\n").map(str::trim).filter(|stack| stack.starts_with("phase")) {
                let frame =
                    stack.lines().find(|frame| frame.contains("[JIT]")).and_then(|frame| frame.trim().split_once(' '));
                let function = frame.map_or("[unknown]", |(_, rest)| rest.rsplit_once(" (").unwrap().0);
                stock.add(function, is_right(&stack[..7], function));
            }
            // A perf that unwinds with libdw shows no frame in code without a file, even where it can read the map.
            let plain = format!(
                "$PERF record $SAMPLING -F 49 --call-graph dwarf,4096 -o plain.data {python} -X perf $F/phases.py"
            );
            let plain = lab.sh(&format!(
                "unshare --mount sh -ec 'mount -t tmpfs none /tmp; {plain}; $PERF script --no-inline -i plain.data'"
            ));
            stock.assert(if plain.stdout.contains("py::") { 90.0 } else { 0.0 }, most_wrong);
        }
    });
}

#[test]
fn dotnet_with_methods_that_are_made_and_collected() {
    let (lab, Some(dotnet)) = (lab!("root" "perf"), program("TEST_DOTNET")) else { return };
    lab.sh(&format!(
        r#"root=$(dirname {dotnet}); runtime=$(ls -d $root/shared/Microsoft.NETCore.App/*)
        export DOTNET_SYSTEM_GLOBALIZATION_INVARIANT=1
        {dotnet} $root/sdk/*/Roslyn/bincore/csc.dll -nologo -o -out:phases.dll $(printf ' -r:%s' $runtime/System.{{Private.CoreLib,Runtime}}.dll) $F/phases.cs
        echo '{{"runtimeOptions":{{"framework":{{"name":"Microsoft.NETCore.App","version":"'$(basename $runtime)'"}}}}}}' > phases.runtimeconfig.json"#
    ));
    // .NET 10 gives up its jitdump at the first block of stubs that it cannot read.
    let command = |setting| {
        format!("env DOTNET_SYSTEM_GLOBALIZATION_INVARIANT=1 DOTNET_PerfMapEnabled={setting} {dotnet} $PWD/phases.dll")
    };
    lab.with_each_perf(|| {
        for (setting, most_wrong) in [("3", 0.2), ("1", 0.2), ("2 DOTNET_PerfMapStubGranularity=4", 0.0)] {
            record(&lab, "", &command(setting));
            lab.score_by_comm("").assert(90.0, most_wrong);
        }
    });
    record(&lab, "", &command("0"));
    assert!(!lab.sh("perfmap-gen report").prints("DOTNET_PerfMapEnabled=3").stdout.contains("ELF"));
}

#[test]
fn the_advice_names_the_runtime_s_flag_unless_that_is_on() {
    let lab = lab!("root" "perf" "node");
    record(&lab, "", "node $F/jit.js 300");
    lab.sh("perfmap-gen report").prints("Node does not list its code; start it with --perf-basic-prof");
    lab.sh(&format!("$PERF record $SAMPLING -o perf.data -- {BOXED} node --perf-prof $F/jit.js 300"));
    assert!(!lab.sh("perfmap-gen report").prints("--merge").stdout.contains("--perf-basic-prof"));
    let node = lab.start("node --perf-prof $F/jit.js");
    let said =
        lab.sh(&format!("perfmap-gen explain --pid {0}; perfmap-gen --pid {0} -o -", node.pid)).prints("hotScript");
    assert!(!(said.stdout + &said.stderr).contains("usable ELF"));
}
