//! A mixed host, recorded at once by stock perf and through the wrapper, and then removed.
//!
//! The truth for native code is `nm` of an unstripped build, and for the sentry Go's own tool. A JIT's
//! workload has two functions with names of their own.

use crate::lab;
use crate::support::{BOXED, Lab, Running, gos, program, runscs};
use std::collections::{BTreeMap, HashMap};

enum Truth {
    Table(Vec<(u64, u64, String)>, u64),
    Functions([&'static str; 2]),
}

struct Workload {
    title: &'static str,
    pids: Vec<u32>,
    truth: Truth,
}

fn table(lab: &Lab, file: &str, bias: u64) -> Truth {
    let symbols = lab.sh(&format!("nm -n -S -C --defined-only {file}")).stdout;
    let symbol = |line: &str| {
        let [start, size, "t" | "T" | "W" | "i", name] = line.splitn(4, ' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        Some((u64::from_str_radix(start, 16).ok()?, u64::from_str_radix(size, 16).ok()?, name.into()))
    };
    Truth::Table(symbols.lines().filter_map(symbol).collect(), bias)
}

/// Right, unnamed, wrong, and named where the build gives no truth: in libc, a runtime or gVisor.
type Counts = [usize; 4];

const RIGHT: usize = 0;
const WRONG: usize = 2;

fn judge(truth: &Truth, addr: u64, name: &str, library: &str, in_sentry: &HashMap<u64, String>) -> usize {
    let is = |right: &str| right.starts_with(name) || name.starts_with(right);
    match truth {
        _ if name == "[unknown]" || name == "[contested JIT code]" => 1,
        _ if library.contains("runsc") => in_sentry.get(&addr).map_or(3, |right| if is(right) { RIGHT } else { WRONG }),
        Truth::Table(table, bias) => {
            let mut aliases =
                table.iter().filter(|(start, size, _)| addr.wrapping_sub(bias + start) < *size).peekable();
            aliases.peek().copied().map_or(3, |_| if aliases.any(|(.., right)| is(right)) { RIGHT } else { WRONG })
        }
        Truth::Functions(own) if own.iter().any(|own| name.contains(own)) => RIGHT,
        _ if ["quarter", "Quarter", "_major", "_minor"].iter().any(|part| name.contains(part)) => WRONG,
        _ => 3,
    }
}

/// `sentry` is a command that names the addresses on its input.
fn score(lab: &Lab, recording: &str, workloads: &[Workload], sentry: &str) -> BTreeMap<usize, Counts> {
    let pids = workloads.iter().enumerate().flat_map(|(index, own)| own.pids.iter().map(move |&pid| (pid, index)));
    let (mut owners, mut counts): (HashMap<u32, usize>, BTreeMap<_, Counts>) = (pids.collect(), BTreeMap::new());
    let script =
        lab.sh(&format!("$PERF script -G --show-task-events -F pid,ip,sym,dso -i {recording} | tee script")).stdout;
    let named = lab
        .sh(&format!(
            "awk '/runsc/ && !/PERF_RECORD/ {{ print $2 }}' script | sort -u > wanted; {sentry} < wanted | sed -n 1~2p | paste wanted -"
        ))
        .stdout;
    let named = named.lines().filter_map(|line| line.split_once('\t')).filter(|(_, name)| *name != "?");
    let in_sentry = named.filter_map(|(addr, name)| Some((u64::from_str_radix(addr, 16).ok()?, name.into()))).collect();
    for line in script.lines() {
        let (pid, rest) = line.trim().split_once(' ').unwrap();
        if let Some(fork) = rest.trim().strip_prefix("PERF_RECORD_FORK(") {
            let pids: Vec<u32> = fork.split([':', '(', ')']).filter_map(|pid| pid.parse().ok()).collect();
            owners.get(&pids[2]).copied().into_iter().for_each(|owner| _ = owners.entry(pids[0]).or_insert(owner));
        } else if !rest.contains("PERF_RECORD") {
            let (addr, rest) = rest.trim().split_once(' ').unwrap();
            let (name, library) = rest.split_at(rest.rfind(" (/").or(rest.rfind(" (")).unwrap());
            let (owner, addr) = (owners[&pid.parse().unwrap()], u64::from_str_radix(addr, 16).unwrap());
            let verdict = judge(&workloads[owner].truth, addr, name, library, &in_sentry);
            if verdict == WRONG && recording == "perf.data" {
                println!("wrong in {}: {line}", workloads[owner].title);
            }
            counts.entry(owner).or_default()[verdict] += 1;
        }
    }
    counts
}

/// Its folder in the hierarchy that perf goes by, and in version 1's cpu hierarchy, so that all get equal turns.
struct Cgroup(Vec<String>);

impl Cgroup {
    fn new(lab: &Lab, name: &str) -> Self {
        let script = format!(
            "for top in /sys/fs/cgroup/{{perf_event,unified,}}; do test -f $top/cgroup.procs && break; done
            for top in $top /sys/fs/cgroup/cpu; do if test -d $top; then mkdir $top/{name}; echo $top/{name}; fi; done"
        );
        Self(lab.sh(&script).stdout.lines().map(String::from).collect())
    }

    fn add(&self, process: &Running) -> Vec<u32> {
        let mut pids = process.family();
        pids.push(process.pid);
        for folder in &self.0 {
            pids.iter().for_each(|pid| _ = std::fs::write(format!("{folder}/cgroup.procs"), pid.to_string()));
        }
        pids
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        for folder in &self.0 {
            crate::support::wait_until("its cgroup is empty", || std::fs::remove_dir(folder).is_ok());
        }
    }
}

#[test]
fn a_mixed_host() {
    let lab = lab!("root" "perf" "runc" "runsc" "busybox" "go" "rustc" "node");
    let (Some(python), Some(jdks)) = (program("TEST_PYTHON"), program("TEST_JDKS")) else { return };
    let (jdk, runsc) = (jdks.rsplit(':').next().unwrap(), runscs().pop().unwrap());
    let name = format!("scoreboard{}", std::process::id());
    let group = Cgroup::new(&lab, &name);
    lab.rootfs();
    lab.sh(&format!(
        "for n in one two short guest host; do cc -O1 -static -DMAJOR=${{n}}_major -DMINOR=${{n}}_minor $F/split.c -o $n; done
        go build -o go $F/split.go; strip go -o rootfs/bin/go; cp guest rootfs/bin; {jdk}/javac -d . $F/Split.java
        rustc -O -C target-feature=+crt-static -C relocation-model=static $F/split.rs -o rust; cp rust rootfs/bin; cp host app"
    ));
    lab.write("split.js", "const spin = (n) => `for (let i = 0; i < ${n}; i++) x = (Math.imul(x, x) + 3) | 0; return x`;
        const [major, minor] = [['js_major', 3e6], ['js_minor', 1e6]].map(([name, n]) => eval(`(function ${name}(x) { ${spin(n)} })`));
        for (let n = 0; ; n++) { major(n), minor(n); if (n == 30) require('fs').writeSync(1, 'ready\\n'); }");
    lab.write("split.py", "print('ready', flush=True)\nx = 1.0\nwhile True:\n    x = x * 0.5 + 1.0\n");
    let (mut workloads, mut boxes, mut containers) = (Vec::new(), Vec::new(), Vec::new());
    for (title, runtime, file) in [
        ("Stripped Go", "runc", "go"),
        ("Rust", "runc", "rust"),
        ("C under gVisor", &*runsc, "guest"),
        ("Stripped Go under gVisor", &runsc, "go"),
    ] {
        let container = lab.container(runtime, &format!("exec /bin/{file}"));
        workloads.push(Workload { title, pids: group.add(&container.process), truth: table(&lab, file, 0) });
        containers.push(container);
    }
    let own = |file: &str, command: &str| {
        format!("sh -c \"cp $PWD/{file} /tmp/app; mount --bind /tmp/app $PWD/app; {command}\"")
    };
    for (title, command, file) in [
        ("C, with another build at its path", own("one", "exec $PWD/app"), "one"),
        ("C, with a third build there", own("two", "exec $PWD/app"), "two"),
        (
            "C jobs of 0.2 s, deleted at once",
            "sh -c \"echo ready; while cp $PWD/short job; do ./job 200 > out; rm job; done\"".into(),
            "short",
        ),
        ("CPython", format!("{python} -X perf $PWD/split.py"), &python),
        ("Node", "node --perf-basic-prof --no-turbo-inlining $PWD/split.js".into(), "js"),
        ("The JVM", format!("{jdk}/java -XX:CompileCommand=dontinline,Split::* -cp $PWD Split"), "java"),
    ] {
        let running = lab.start(&format!("{BOXED} {command}"));
        let bias = || {
            u64::from_str_radix(
                lab.sh(&format!("head -1 /proc/{}/maps | cut -d- -f1", running.family().pop().unwrap())).stdout.trim(),
                16,
            )
            .unwrap()
        };
        let truth = match file {
            "js" => Truth::Functions(["js_major", "js_minor"]),
            "java" => Truth::Functions(["Split.threeQuarters", "Split.oneQuarter"]),
            _ => table(&lab, file, if file == python { bias() } else { 0 }),
        };
        workloads.push(Workload { title, pids: group.add(&running), truth });
        boxes.push(running);
    }
    let options = "-q --no-bpf-event -e cpu-clock:u -F 1999";
    lab.write(
        "stock",
        format!("$PERF --buildid-dir $PWD/stock-cache record {options} -a -G {name} -o stock.data -- sleep 6"),
    );
    lab.sh(&format!("perfmap-gen perf --cgroup {} record {options} -o perf.data -- sh stock", group.0[0]));
    drop((containers, boxes));
    lab.sh("rm -r rootfs");

    let sentry = format!("{} tool addr2line $(command -v {runsc})", gos().pop().unwrap());
    let ours = score(&lab, "perf.data", &workloads, &sentry);
    lab.sh("rm -r home/.debug; mv stock-cache home/.debug");
    let stock = score(&lab, "stock.data", &workloads, &sentry);
    let sum = |all: &BTreeMap<_, Counts>| {
        all.values().fold([0; 4], |sum, counts| std::array::from_fn(|index| sum[index] + counts[index]))
    };
    let shares = |counts: Counts| counts.map(|count| 100.0 * count as f64 / counts[..3].iter().sum::<usize>() as f64);
    let row = |title: &str, both: [Counts; 2]| {
        let cells = both.iter().flat_map(|counts| shares(*counts).into_iter().take(3));
        println!("| {title} |{}", cells.map(|share| format!(" {share:.1}% |")).collect::<String>())
    };
    println!("| | Stock perf: right | unnamed | wrong | With perfmap-gen: right | unnamed | wrong |");
    workloads.iter().enumerate().for_each(|(index, workload)| row(workload.title, [stock[&index], ours[&index]]));
    row("All", [sum(&stock), sum(&ours)]);
    let (unchecked, all) = (sum(&ours)[3], sum(&ours).iter().sum::<usize>());
    println!("Left out: {unchecked} of our {all} samples have a name for which the builds give no truth.");
    assert!(shares(sum(&ours))[RIGHT] >= 99.0 && sum(&ours)[WRONG] == 0 && unchecked < all / 20, "{ours:?}");
}
