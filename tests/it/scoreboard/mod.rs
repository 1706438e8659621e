//! A mixed host, recorded at once by stock perf and through the wrapper, and then removed.
//!
//! Stock perf's recording is scored twice: as it is, and after an `inject` that has nothing but the live processes.

mod score;

use crate::lab;
use crate::support::{BOXED, Lab, Running, gos, program, runscs, wait_until};
use score::{Counts, Truth, Workload, score};

const SPLIT_PY: &str = "print('ready', flush=True)\nx = 1.0\nwhile True:\n    x = x * 0.5 + 1.0\n";

/// Its directory in the hierarchy that perf goes by, and in version 1's cpu hierarchy, so that all get equal turns.
struct Cgroup(Vec<String>);

impl Cgroup {
    fn new(lab: &Lab, name: &str) -> Self {
        let script = format!(
            "for top in /sys/fs/cgroup/{{perf_event,unified,}}; do test -f $top/cgroup.procs && break; done
            for top in $top /sys/fs/cgroup/cpu; do if test -d $top; then mkdir $top/{name}; echo $top/{name}; fi; done"
        );
        Self(lab.sh(&script).stdout.lines().map(String::from).collect())
    }

    /// Moves a process and its descendants in, and returns their pids.
    fn add(&self, process: &Running) -> Vec<u32> {
        let mut pids = process.family();
        pids.push(process.pid);
        for directory in &self.0 {
            for pid in &pids {
                _ = std::fs::write(format!("{directory}/cgroup.procs"), pid.to_string());
            }
        }
        pids
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        for directory in &self.0 {
            wait_until("its cgroup is empty", || {
                std::fs::remove_dir(directory).is_ok()
            });
        }
    }
}

fn build_programs(lab: &Lab, jdk: &str) {
    lab.rootfs();
    lab.sh(&format!(
        "for n in one two short guest host; do cc -O1 -static -DMAJOR=${{n}}_major -DMINOR=${{n}}_minor $F/split.c -o $n; done
        go build -o go $F/split.go; strip go -o rootfs/bin/go; cp guest rootfs/bin; {jdk}/javac -d . $F/Split.java
        rustc -O -C target-feature=+crt-static -C relocation-model=static $F/split.rs -o rust; cp rust rootfs/bin; cp host app"
    ));
    lab.write("split.py", SPLIT_PY);
}

/// The title, the command and the program of each workload that has namespaces of its own and no runtime.
fn boxed_workloads(python: &str, jdk: &str, node: &str) -> [(&'static str, String, String); 6] {
    let at_host_s_path = |file: &str| {
        format!("sh -c \"cp $PWD/{file} /tmp/app; mount --bind /tmp/app $PWD/app; exec $PWD/app\"")
    };
    let jobs = "sh -c \"echo ready; while cp $PWD/short job; do ./job 200 > out; rm job; done\"";
    let cpython = format!("{python} -X perf $PWD/split.py");
    let node = format!("{node} $F/split.js");
    let java = format!("{jdk}/java -XX:CompileCommand=dontinline,Split::* -cp $PWD Split");
    [
        (
            "C, with another build at its path",
            at_host_s_path("one"),
            "one".into(),
        ),
        (
            "C, with a third build there",
            at_host_s_path("two"),
            "two".into(),
        ),
        (
            "C jobs of 0.2 s, deleted at once",
            jobs.into(),
            "short".into(),
        ),
        ("CPython", cpython, python.into()),
        ("Node", node, "node".into()),
        ("The JVM", java, "java".into()),
    ]
}

/// Where the youngest process of a family has its program.
fn load_address(lab: &Lab, running: &Running) -> u64 {
    let pid = running.family().pop().unwrap();
    let start = lab.sh(&format!("head -1 /proc/{pid}/maps | cut -d- -f1"));
    u64::from_str_radix(start.stdout.trim(), 16).unwrap()
}

fn print_table(workloads: &[Workload], left: (&str, &[Counts]), right: (&str, &[Counts])) {
    let columns = "right | marked | unnamed | wrong";
    println!("| | {}: {columns} | {}: {columns} |", left.0, right.0);
    for (index, workload) in workloads.iter().enumerate() {
        let title = workload.title;
        println!(
            "| {title} |{}{}",
            left.1[index].cells(),
            right.1[index].cells()
        );
    }
    println!(
        "| All |{}{}",
        Counts::sum(left.1).cells(),
        Counts::sum(right.1).cells()
    );
}

#[test]
fn a_mixed_host() {
    let lab = lab!("root" "perf" "runc" "runsc" "busybox" "go" "rustc");
    let (Some(python), Some(jdks)) = (program("TEST_PYTHON"), program("TEST_JDKS")) else {
        return;
    };
    let Some(nodes) = program("TEST_NODES") else {
        return;
    };
    let jdk = jdks.rsplit(':').next().unwrap();
    let node = nodes.rsplit(':').next().unwrap();
    let runsc = runscs().pop().unwrap();
    let name = format!("scoreboard{}", std::process::id());
    let group = Cgroup::new(&lab, &name);
    build_programs(&lab, jdk);

    let mut workloads = Vec::new();
    let mut containers = Vec::new();
    for (title, runtime, file) in [
        ("Stripped Go", "runc", "go"),
        ("Rust", "runc", "rust"),
        ("C under gVisor", &*runsc, "guest"),
        ("Stripped Go under gVisor", &runsc, "go"),
    ] {
        let container = lab.container(runtime, &format!("exec /bin/{file}"));
        let pids = group.add(&container.process);
        let truth = Truth::of_file(&lab, file, 0);
        workloads.push(Workload { title, pids, truth });
        containers.push(container);
    }
    let mut boxes = Vec::new();
    for (title, command, file) in boxed_workloads(&python, jdk, node) {
        let running = lab.start(&format!("{BOXED} {command}"));
        let truth = match file.as_str() {
            "node" => Truth::Functions(["threeQuarters /", "oneQuarter /"]),
            "java" => Truth::Functions(["Split.threeQuarters", "Split.oneQuarter"]),
            _ if file == python => Truth::of_file(&lab, &file, load_address(&lab, &running)),
            _ => Truth::of_file(&lab, &file, 0),
        };
        let pids = group.add(&running);
        workloads.push(Workload { title, pids, truth });
        boxes.push(running);
    }

    let options = "-q --no-bpf-event -e cpu-clock:u -F 1999";
    lab.write(
        "stock",
        format!("$PERF --buildid-dir $PWD/stock-cache record {options} -a -G {name} -o stock.data -- sleep 6"),
    );
    lab.sh(&format!(
        "perfmap-gen perf --cgroup {} record {options} -o perf.data -- sh stock",
        group.0[0]
    ));
    lab.sh("cp -a stock-cache live-cache
        perfmap-gen inject --store $PWD/empty-store --buildid-dir $PWD/live-cache -i stock.data -o live.data");
    drop(containers);
    drop(boxes);
    lab.sh("rm -r rootfs");

    let go = gos().pop().unwrap();
    let addr2line = format!("{go} tool addr2line $(command -v {runsc})");
    let wrapped = score(&lab, "perf.data", &workloads, &addr2line);
    lab.sh("rm -r home/.debug; mv stock-cache home/.debug");
    let stock = score(&lab, "stock.data", &workloads, &addr2line);
    lab.sh("rm -r home/.debug; mv live-cache home/.debug");
    let injected = score(&lab, "live.data", &workloads, &addr2line);

    print_table(
        &workloads,
        ("Stock perf", &stock),
        ("With perfmap-gen", &wrapped),
    );
    let wrapped = Counts::sum(&wrapped);
    let all = wrapped.scored() + wrapped.unchecked;
    println!(
        "Left out: {} of our {all} samples have a name for which the builds give no truth.",
        wrapped.unchecked
    );
    print_table(
        &workloads,
        ("Stock perf", &stock),
        ("After inject alone", &injected),
    );
    let injected = Counts::sum(&injected);
    let checked_marks = injected.marked_right + injected.marked_wrong;
    println!(
        "After inject alone, {} of {checked_marks} marked names that can be checked are wrong.",
        injected.marked_wrong
    );

    assert!(wrapped.percent(wrapped.right) >= 99.0, "{wrapped:?}");
    assert_eq!(wrapped.wrong, 0, "{wrapped:?}");
    assert!(wrapped.unchecked < all / 20, "{wrapped:?}");
    assert_eq!(injected.wrong, 0, "{injected:?}");
    assert!(injected.marked_wrong * 100 <= checked_marks, "{injected:?}");
}
