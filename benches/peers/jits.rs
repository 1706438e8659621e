//! JIT code: a large jitdump, a range that is mapped again and again, a JVM with many methods, and Node.

use crate::measure::{FRESH, compare, load_over};
use crate::support::{Lab, Running, program};

fn jitdump(lab: &Lab) {
    lab.sh("cc -O1 $F/many.c -o many; mkdir dump; cd dump; $PERF record $SAMPLING -k 1 -o perf.data ../many functions 100000");
    let clean = "rm -rf home/.debug out; find dump -name 'jitted-*' -delete";
    compare(
        lab,
        "inject of a jitdump with 100,000 functions",
        [
            (
                "perfmap-gen inject",
                clean,
                "perfmap-gen inject -q -i dump/perf.data -o out",
            ),
            (
                "perf inject --jit",
                clean,
                "$PERF inject --jit -i dump/perf.data -o out",
            ),
        ],
    );
    lab.sh(clean);
}

/// This uses the program that `jitdump` has built.
fn remaps(lab: &Lab) {
    lab.sh(
        "for n in 6000 60000; do $PERF record $SAMPLING -m 2048 -o $n.data ./many remaps $n; done",
    );
    compare(
        lab,
        "60,000 remaps of one range",
        [
            (
                "perfmap-gen inject",
                "",
                "perfmap-gen inject -q -i 60000.data -o out",
            ),
            (
                "perfmap-gen report",
                "",
                "perfmap-gen report -i 60000.data > out",
            ),
            (
                "perf report",
                "",
                "$PERF report --stdio -i 60000.data > out",
            ),
            (
                "perfmap-gen inject of 6,000",
                "",
                "perfmap-gen inject -q -i 6000.data -o out",
            ),
        ],
    );
}

/// The source of a program that runs 20,000 methods once each, and then waits. With an argument it runs them for ever.
fn many_methods() -> String {
    let mut methods = String::new();
    for n in 0..1000 {
        methods += &format!("static int m{n}(int x) {{ return x * {n} + (x >> 3); }}\n");
    }
    let mut classes = String::new();
    for n in 0..20 {
        classes += &format!("class C{n} {{ {methods} }}\n");
    }
    let main = "class Many { static void runAll() throws Exception {
        for (int n = 0; n < 20; n++) for (var m : Class.forName(\"C\" + n).getDeclaredMethods()) m.invoke(null, 1); }
        public static void main(String[] a) throws Exception {
        runAll(); System.out.println(\"ready\"); while (a.length > 0) runAll(); Thread.sleep(600000); } }";
    classes + main
}

/// Starts a JVM on [`many_methods`], and waits until it has compiled them all.
pub fn start_large_jvm(lab: &Lab, jdk: &str, argument: &str) -> Running {
    lab.write("Many.java", many_methods());
    lab.sh(&format!("{jdk}/javac -d classes Many.java"));
    let only = "-XX:CompileCommand=quiet '-XX:CompileCommand=compileonly,C*::m*' -Djdk.reflect.useNativeAccessorOnly=true";
    lab.start(&format!(
        "{jdk}/java -Xcomp -XX:TieredStopAtLevel=3 {only} -cp classes Many {argument}"
    ))
}

pub fn newest_jdk() -> Option<String> {
    program("TEST_JDKS")?.rsplit(':').next().map(String::from)
}

fn jvm(lab: &Lab, jdk: &str) {
    let java = start_large_jvm(lab, jdk, "");
    let ours = format!("perfmap-gen -q --pid {} -o out", java.pid);
    let map = java.map_path();
    let methods = lab
        .sh(&format!("{ours}; grep -c ' C[0-9]*\\.m' out"))
        .stdout;
    let unseen = format!("rm -rf out {map} home/.local/state/perfmap-gen/boots/*/*.jit");
    compare(
        lab,
        &format!("A first look at {} methods", methods.trim()),
        [
            ("perfmap-gen --pid, with libjvm.so known", &unseen, &ours),
            (
                "jcmd Compiler.perfmap",
                "",
                &format!("{jdk}/jcmd {} Compiler.perfmap > /dev/null", java.pid),
            ),
            (
                "perfmap-gen --pid, with an empty store",
                &format!("{FRESH} {map}"),
                &ours,
            ),
        ],
    );
    let mut watch = lab.spawn(&format!("exec perfmap-gen watch --pid {}", java.pid));
    watch.wait_for("watching", 1);
    lab.sh("sleep 3");
    println!(
        "  watching it: {:.2}% of a core",
        load_over(lab, watch.pid, 40)
    );
}

/// A service in a steady state: it has 5,000 compiled functions, and calls some of them every few milliseconds.
const STEADY_JS: &str = "
const source = Array.from({ length: 5000 }, (_, n) => `function f${n}(x) { for (let i = 0; i < 50; i++) x = (x * ${n} + i) | 0; return x }`);
const all = eval(`[${source.join(',\\n')}]`);
for (let round = 0; round < 60; round++) for (const f of all) f(round);
console.log('ready');
setInterval(() => all.forEach((f) => f(1)), 20);";

/// What the walks of one Node cost, and those of six together.
fn node(lab: &Lab, node: &str) {
    lab.write("steady.js", STEADY_JS);
    for count in [1, 6] {
        let start = |_| lab.start(&format!("{node} steady.js"));
        let running: Vec<_> = (0..count).map(start).collect();
        let pids: Vec<_> = running.iter().map(|it| it.pid.to_string()).collect();
        let functions = lab.sh(&format!(
            "perfmap-gen -q --pid {} -o out; grep -c ' JS:' out",
            pids[0]
        ));
        println!(
            "\n{count} of {node}, with {} compiled functions each",
            functions.stdout.trim()
        );
        let pids = pids.join(",");
        for (how, command, seconds) in [
            (
                "beside a recording",
                "perf record -q --no-bpf-event -e cpu-clock:u -F 99 -p",
                10,
            ),
            ("in watch", "watch --pid", 40),
        ] {
            let mut ours = lab.spawn(&format!("exec perfmap-gen {command} {pids}"));
            lab.sh("sleep 5");
            let share = load_over(lab, ours.pid, seconds);
            println!("  {how}: {share:.2}% of a core");
            ours.stop("INT");
        }
    }
}

pub fn run(lab: &Lab) {
    jitdump(lab);
    remaps(lab);
    if let Some(jdk) = newest_jdk() {
        jvm(lab, &jdk);
    }
}

pub fn run_node(lab: &Lab) {
    if let Some(nodes) = program("TEST_NODES") {
        node(lab, nodes.rsplit(':').next().unwrap());
    }
}
