//! HotSpot's methods, read from its memory.

use crate::lab;
use crate::support::{BOXED, Lab, MapLine, Names, Score, parse_hex, program, runscs};
use std::collections::{HashMap, HashSet};

/// Attaching is off, and each method is compiled by itself.
const FLAGS: &str = "-XX:+DisableAttachMechanism -XX:-UsePerfData -XX:CompileCommand=quiet -XX:CompileCommand=dontinline,Split::*";

/// A lab with the fixtures compiled, and the directory of programs of each JDK, the oldest first.
fn jdks() -> Option<(Lab, Vec<String>)> {
    let lab = Lab::new(&["root", "perf"])?;
    let jdks = program("TEST_JDKS")?;
    let jdks: Vec<String> = jdks.split(':').map(Into::into).collect();
    lab.sh(&format!("{}/javac -d . $F/*.java", jdks[0]));
    Some((lab, jdks))
}

#[track_caller]
fn assert_split(names: Names) {
    println!(
        "{:.2}% in the two methods",
        names.share_where(|name, _| name.starts_with("Split."))
    );
    names.assert_split_of("Split.threeQuarters", "Split.oneQuarter", 95.0);
}

#[track_caller]
fn assert_marked_split(names: Names) {
    names.assert_split_of(
        "Split.threeQuarters [unproven]",
        "Split.oneQuarter [unproven]",
        95.0,
    );
}

#[test]
fn each_jdk_in_a_container_that_is_gone() {
    let Some((lab, jdks)) = jdks() else { return };
    for jdk in jdks {
        lab.with_next_perf(|| {
            let java = lab.start(&format!("{BOXED} {jdk}/java {FLAGS} -cp $PWD Split"));
            let pid = java.innermost();
            lab.record(pid, "");
            lab.names("perf.data").assert_unnamed();
            lab.sh(&format!(
                "perfmap-gen perf record $SAMPLING -o perf.data -p {pid} -- sleep 0.5"
            ));
            drop(java);
            assert_split(lab.names("perf.data"));
        });
    }
}

#[test]
fn from_start_to_end_and_in_a_pack_and_with_nothing_watching() {
    let Some((lab, jdks)) = jdks() else { return };
    let java = format!("{}/java {FLAGS} -cp $PWD", jdks[jdks.len() - 1]);
    let record = |flag: &str| {
        lab.sh(&format!(
            "perfmap-gen --demangle full perf record $SAMPLING -g -o perf.data -- {BOXED} {java} {flag} Split 1500"
        ))
    };
    record("").says("-XX:+PreserveFramePointer");
    let said = record("-XX:+PreserveFramePointer").stderr;
    assert!(!said.contains("PreserveFramePointer"));
    lab.sh("perfmap-gen pack -o all.tar; perfmap-gen report -i all.tar --format folded")
        .prints("long Split.threeQuarters(long)");
    lab.with_each_perf(|| {
        lab.sh("perfmap-gen unpack all.tar -o perf.data; $PERF script -F ip,sym | grep -A1 threeQuarters | grep -cE 'Split.spin|Interpreter'");
        lab.names("perf.data").assert_named(95.0).assert_split_of("long Split.threeQuarters(long)", "long Split.oneQuarter(long)", 70.0);
    });
    let running = lab.start(&format!("{java} Split"));
    // A read of the JVM's memory on only one side of the samples proves nothing.
    lab.record(running.pid, "");
    assert_marked_split(lab.injected(""));
    lab.sh(&format!("perfmap-gen --pid {}", running.pid));
    lab.record(running.pid, "");
    assert_split(lab.names("perf.data"));
    assert_split(lab.injected(""));
    lab.sh(&format!("kill -KILL {}", running.pid));
    assert_marked_split(lab.injected(""));
}

/// A class that is large enough for javac's own code to get compiled while javac compiles it.
fn large_class() -> String {
    let mut methods = String::new();
    for n in 0..300 {
        methods += &format!(
            "static java.util.List<String> m{n}(int[] a) {{ return java.util.stream.Stream.of(a.length + {n}).map(x -> \"\" + x).toList(); }}\n"
        );
    }
    format!("class Large {{ {methods} }}")
}

fn can_write_a_map(lab: &Lab, jdk: &str) -> bool {
    lab.succeeds(&format!(
        "{jdk}/java -XX:+UnlockDiagnosticVMOptions -XX:-DumpPerfMapAtExit -version"
    ))
}

/// Reads a line of jcmd's map, whose numbers begin with `0x`.
fn parse_jcmd_line(line: &str) -> MapLine {
    let [start, size, name] = line.splitn(3, ' ').collect::<Vec<_>>()[..] else {
        panic!("{line}")
    };
    (parse_hex(&start[2..]), parse_hex(&size[2..]), name.into())
}

#[test]
fn every_line_of_jcmd_s_map_of_javac_is_ours_too() {
    let Some((lab, jdks)) = jdks() else { return };
    lab.write("Large.java", large_class());
    for jdk in jdks {
        if !can_write_a_map(&lab, &jdk) {
            continue;
        }
        let java = lab.start(&format!("{jdk}/java Rest Large.java"));
        // Attaching runs Java code, which is compiled in turn.
        lab.sh(&format!(
            "{jdk}/jcmd {0} VM.uptime; sleep 1; {jdk}/jcmd {0} Compiler.perfmap; mv {1} theirs",
            java.pid,
            java.map_path()
        ));
        let ours = lab.map(&format!("--pid {} --demangle full", java.pid));
        let theirs = lab.read("theirs");
        for line in theirs.lines() {
            let (start, size, name) = parse_jcmd_line(line);
            if size == 0 {
                continue;
            }
            let index = ours.binary_search_by_key(&start, |(start, ..)| *start);
            let found = index.map(|index| &ours[index]);
            assert!(
                found == Ok(&(start, size, name)),
                "{jdk}: {line}, but {found:x?}"
            );
        }
        println!("{jdk}: {} lines", theirs.lines().count());
        assert!(theirs.lines().count() > 2000);
        lab.sh(&format!(
            "cp theirs {1}; perfmap-gen --pid {0}; cmp theirs {1}",
            java.pid,
            java.map_path()
        ))
        .says("left as it is");
    }
}

#[test]
fn classes_that_are_loaded_and_unloaded_throughout() {
    let Some((lab, jdks)) = jdks() else { return };
    for jdk in jdks {
        let flags = "-XX:ReservedCodeCacheSize=3m -XX:+UseSerialGC -XX:CompileCommand=quiet -XX:CompileCommand=dontinline,*::phase*";
        lab.sh(&format!("perfmap-gen perf record $SAMPLING -o perf.data -- {BOXED} {jdk}/java {flags} -cp $PWD Churn $PWD/'Churn$Body.class'"));
        let mut score = Score::default();
        // The threads that ran code in each block of 256 bytes.
        let mut owners: HashMap<u64, HashSet<String>> = HashMap::new();
        for (comm, addr, function, library) in lab.rows("") {
            if !comm.starts_with("phase") || !library.contains("JIT") {
                continue;
            }
            // Only the hot method has a name of its own in each class.
            if function.contains(".phase") || function.starts_with('[') {
                score.add(&function, function.ends_with(&comm));
                owners.entry(addr / 256).or_default().insert(comm);
            }
        }
        print!(
            "{jdk}: {} places were reused; ",
            owners.values().filter(|owners| owners.len() > 1).count()
        );
        score.assert(30.0);
    }
}

#[test]
fn memory_that_may_not_be_read_has_a_next_step_that_works() {
    let Some((lab, jdks)) = jdks() else { return };
    let jdk = &jdks[jdks.len() - 1];
    let java = lab.start(&format!("setpriv --reuid 4242 --regid 4242 --clear-groups --inh-caps +dac_read_search --ambient-caps +dac_read_search {jdk}/java -cp $PWD Split"));
    let limited = "setpriv --bounding-set=-dac_override,-dac_read_search";
    lab.sh(&format!("{limited} perfmap-gen explain --pid {}", java.pid))
        .says("its memory may not be read")
        .says("jcmd PID Compiler.perfmap");
    lab.sh(&format!("{jdk}/jcmd {} Compiler.perfmap", java.pid));
    lab.record(java.pid, "");
    lab.sh(&format!("{limited} perfmap-gen inject --in-place"));
    let names = lab.names("perf.data");
    assert!(names.share_where(|name, _| name.contains(" Split.")) > 90.0);
}

#[test]
fn under_gvisor() {
    let lab = lab!("root" "perf" "runsc");
    let Some(jdks) = program("TEST_JDKS") else {
        return;
    };
    let jdk = jdks.rsplit(':').next().unwrap();
    lab.sh(&format!("{jdk}/javac -d . $F/Split.java"));
    for runsc in runscs() {
        let sandbox = lab.start(&format!("unshare --mount {runsc} --root=$PWD/state --network=none --ignore-cgroups do {jdk}/java {FLAGS} -cp $PWD Split"));
        let sentry = sandbox.sentry();
        lab.sh(&format!("perfmap-gen perf record $SAMPLING -o perf.data -p {sentry} -- sleep 1; kill -KILL {sentry}"));
        lab.names("perf.data")
            .assert_split_of("Split.threeQuarters", "Split.oneQuarter", 85.0);
    }
}
