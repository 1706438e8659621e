//! JIT code: a large jitdump, a range that is mapped again and again, and a JVM with many methods.

use crate::FRESH;
use crate::measure::{compare, load};
use crate::support::{Lab, program};

fn jitdump(lab: &Lab) {
    lab.sh("cc -O1 $F/many.c -o many; mkdir dump; cd dump; $PERF record $SAMPLING -k 1 -o perf.data ../many functions 100000");
    let clean = "rm -rf home/.debug out; find dump -name 'jitted-*' -delete";
    compare(
        lab,
        "inject of a jitdump with 100,000 functions",
        [
            ("perfmap-gen inject", clean, "perfmap-gen inject -q -i dump/perf.data -o out"),
            ("perf inject --jit", clean, "$PERF inject --jit -i dump/perf.data -o out"),
        ],
    );
    lab.sh(clean);
    lab.sh("for n in 6000 60000; do $PERF record $SAMPLING -m 2048 -o $n.data ./many remaps $n; done");
    compare(
        lab,
        "60,000 remaps of one range",
        [
            ("perfmap-gen inject", "", "perfmap-gen inject -q -i 60000.data -o out"),
            ("perfmap-gen report", "", "perfmap-gen report -i 60000.data > out"),
            ("perf report", "", "$PERF report --stdio -i 60000.data > out"),
            ("perfmap-gen inject of 6,000", "", "perfmap-gen inject -q -i 6000.data -o out"),
        ],
    );
}

fn jvm(lab: &Lab, jdk: &str) {
    let method = |n| format!("static int m{n}(int x) {{ return x * {n} + (x >> 3); }}\n");
    let class = |n| format!("class C{n} {{ {} }}\n", (0..1000).map(method).collect::<String>());
    let main = "class Many { public static void main(String[] a) throws Exception {
        for (int n = 0; n < 20; n++) for (var m : Class.forName(\"C\" + n).getDeclaredMethods()) m.invoke(null, 1);
        System.out.println(\"ready\"); Thread.sleep(600000); } }";
    lab.write("Many.java", (0..20).map(class).collect::<String>() + main);
    lab.sh(&format!("{jdk}/javac -d classes Many.java"));
    let only =
        "-XX:CompileCommand=quiet '-XX:CompileCommand=compileonly,C*::m*' -Djdk.reflect.useNativeAccessorOnly=true";
    let java = lab.start(&format!("{jdk}/java -Xcomp -XX:TieredStopAtLevel=3 {only} -cp classes Many"));
    let (ours, map) = (format!("perfmap-gen -q --pid {} -o out", java.pid), java.map_path());
    let methods = lab.sh(&format!("{ours}; grep -c ' C[0-9]*\\.m' out")).stdout;
    let unseen = format!("rm -rf out {map} home/.local/state/perfmap-gen/boots/*/*.jit");
    compare(
        lab,
        &format!("A first look at {} methods", methods.trim()),
        [
            ("perfmap-gen --pid, with libjvm.so known", &unseen, &ours),
            ("jcmd Compiler.perfmap", "", &format!("{jdk}/jcmd {} Compiler.perfmap > /dev/null", java.pid)),
            ("perfmap-gen --pid, with an empty store", &format!("{FRESH} {map}"), &ours),
        ],
    );
    let mut watch = lab.spawn(&format!("exec perfmap-gen watch --pid {}", java.pid));
    watch.wait_for("watching", 1);
    lab.sh("sleep 3");
    println!("  watching it: {:.2}% of a core", load(watch.pid, || _ = lab.sh("sleep 40")));
}

pub fn run(lab: &Lab) {
    jitdump(lab);
    program("TEST_JDKS").into_iter().for_each(|jdks| jvm(lab, jdks.rsplit(':').next().unwrap()));
}
