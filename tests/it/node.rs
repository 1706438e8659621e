//! Node's JavaScript, read from its memory with no flag. `tests/node-versions` runs these with every version of Node.

use crate::lab;
use crate::support::{
    BOXED, Lab, MARK, Names, Running, Score, parse_hex, program, runscs, start_watch,
};
use std::collections::{BTreeMap, HashMap, HashSet};

/// A lab, and each build of Node, the oldest first.
fn nodes() -> Option<(Lab, Vec<String>)> {
    let lab = Lab::new(&["root", "perf"])?;
    let nodes = program("TEST_NODES")?;
    Some((lab, nodes.split(':').map(Into::into).collect()))
}

/// Joins the code that V8's compilers made for each function of `split.js`. Its name must have the right line.
fn by_function(names: Names) -> Names {
    let mut joined = Names::default();
    for ((mut name, library), samples) in names.0 {
        for (function, position) in [("threeQuarters", "4:23"), ("oneQuarter", "8:20")] {
            let whole = format!(
                "{function} {}/fixtures/split.js:{position}",
                env!("CARGO_MANIFEST_DIR")
            );
            if name.starts_with("JS:")
                && let Some((_, mark)) = name.split_once(&whole)
            {
                name = format!("{function}{mark}");
            }
        }
        *joined.0.entry((name, library)).or_default() += samples;
    }
    joined
}

#[track_caller]
fn assert_split(names: Names, least: f64) {
    let names = by_function(names);
    let share = names.share("threeQuarters") + names.share("oneQuarter");
    println!("{share:.2}% in the two functions");
    names.assert_split_of("threeQuarters", "oneQuarter", least);
}

#[test]
fn each_node_in_a_container_that_is_gone() {
    let Some((lab, nodes)) = nodes() else { return };
    for node in nodes {
        print!("{node}: ");
        let running = lab.start(&format!("{BOXED} {node} $F/split.js"));
        let pid = running.innermost();
        lab.record(pid, "");
        lab.names("perf.data").assert_unnamed();
        lab.sh(&format!(
            "perfmap-gen perf record $SAMPLING -g -o perf.data -p {pid} -- sleep 0.7"
        ));
        drop(running);
        assert_split(lab.names("perf.data"), 95.0);

        let script = lab.sh("$PERF script --no-inline -F ip,sym").stdout;
        let mut stacks: Vec<_> = script.split("\n\n").collect();
        stacks.retain(|stack| stack.contains("Quarter"));
        for stack in &stacks {
            assert!(
                stack.contains("Builtins_JSEntry") && stack.contains("node::"),
                "{stack}"
            );
            let javascript = &stack[..stack.rfind("Builtins_JSEntry").unwrap()];
            assert!(!javascript.contains("[unknown]"), "{stack}");
        }
    }
}

#[test]
fn a_worker_thread_from_its_start_to_its_end() {
    let Some((lab, nodes)) = nodes() else { return };
    let node = &nodes[nodes.len() - 1];
    lab.sh(&format!(
            "perfmap-gen record -q -e cpu-clock:u -o perf.data -- {BOXED} {node} $F/split.js 1500 worker"
        ));
    let mut names = lab.our_names("");
    names
        .0
        .retain(|(name, _), _| name.starts_with("JS:") || name.starts_with("[contested"));
    // The samples after the last walk have the mark.
    let mut names = by_function(names);
    names.assert_share("threeQuarters", 30.0);
    for ((name, library), samples) in std::mem::take(&mut names.0) {
        *names
            .0
            .entry((name.replace(MARK, ""), library))
            .or_default() += samples;
    }
    names.assert_split_of("threeQuarters", "oneQuarter", 90.0);
}

/// How much memory a process has, and how large its page tables are.
fn footprint(lab: &Lab, running: &Running) -> String {
    let pid = running.pid;
    lab.sh(&format!(
        "grep VmPTE /proc/{pid}/status; grep -w Anonymous /proc/{pid}/smaps_rollup"
    ))
    .stdout
}

#[test]
fn in_a_map_and_through_watch_and_without_touching_a_page() {
    let Some((lab, nodes)) = nodes() else { return };
    let running = lab.start(&format!("{} $F/split.js", nodes[nodes.len() - 1]));
    let pid = running.pid;
    lab.record(pid, "");
    // A walk on only one side of the samples proves nothing.
    lab.sh("perfmap-gen inject -q --in-place");
    let marked = [format!("threeQuarters{MARK}"), format!("oneQuarter{MARK}")];
    by_function(lab.names("perf.data")).assert_split_of(&marked[0], &marked[1], 95.0);

    running.pause();
    lab.sh(&format!(
        "while grep -hP '^State:\\s+[^T\\s]' /proc/{pid}/task/*/status; do sleep 0.01; done"
    ));
    let before = footprint(&lab, &running);
    lab.sh(&format!("perfmap-gen --pid {pid}"));
    assert_eq!(footprint(&lab, &running), before);
    running.resume();
    lab.record(pid, "");
    assert_split(lab.names("perf.data"), 95.0);

    lab.sh(&format!(
        "rm -r {} home/.local/state/perfmap-gen/boots",
        running.map_path()
    ));
    let mut watch = start_watch(&lab, &format!("--pid {pid}"));
    lab.sh("until ls home/.local/state/perfmap-gen/boots/*/*.jit/v8.0; do sleep 0.01; done");
    lab.record(pid, "");
    watch.stop("TERM");
    // Nothing would keep such a map up to date.
    assert!(!lab.read(&running.map_path()).contains("JS:"));
    drop(running);
    assert_split(lab.injected(""), 95.0);
}

/// The size and the name of the last function at each address of Node's own map, for the kinds that a walk names.
fn compiled_code(map: &str) -> BTreeMap<u64, (u64, String)> {
    let mut code = BTreeMap::new();
    for line in map.split('\n') {
        let [start, size, name] = line.splitn(3, ' ').collect::<Vec<_>>()[..] else {
            continue;
        };
        if name.starts_with("RegExp") {
            code.insert(parse_hex(start), (parse_hex(size), "RegExp".into()));
        } else if name.starts_with("JS:") && !name.starts_with("JS:~") {
            code.insert(parse_hex(start), (parse_hex(size), name.into()));
        }
    }
    code
}

/// Asserts that each name of ours is the one in Node's map, and returns how many of that map's we have.
#[track_caller]
fn compare_with_own_map(lab: &Lab, running: &Running) -> (usize, usize) {
    // Node lists its code a moment after it has made it, so its map is read last.
    let ours = lab.sh(&format!(
        "perfmap-gen -q --no-save -o - --pid {}",
        running.pid
    ));
    let ours = compiled_code(&ours.stdout);
    let theirs = compiled_code(&lab.read("theirs"));
    let mut different = Vec::new();
    for (start, function) in &ours {
        if theirs.get(start) != Some(function) {
            different.push((start, function, theirs.get(start)));
        }
    }
    println!(
        "{} of {}, and {} differ",
        ours.len(),
        theirs.len(),
        different.len()
    );
    assert!(different.is_empty(), "{different:#x?}");
    (ours.len(), theirs.len())
}

/// Runs `varied.js` with a map of its own, which is renamed so that we do not find it.
fn assert_agreement_with_own_map(environment: &str, least_functions: usize) {
    let Some((lab, nodes)) = nodes() else { return };
    // With this much room nothing is collected, so all that the map lists is still there.
    let flags = "--perf-basic-prof --logfile=/dev/null --no-logfile-per-isolate --expose-gc \
                 --initial-old-space-size=2000 --no-memory-reducer --no-concurrent-recompilation";
    for node in nodes {
        print!("{node}: ");
        let mut running = lab.start(&format!("env {environment} {node} {flags} $F/varied.js"));
        let renamed = tempfile::NamedTempFile::new_in("/tmp").unwrap();
        lab.sh(&format!(
            "mv {} {1}; ln -sf {1} theirs",
            running.map_path(),
            renamed.path().display()
        ));
        let (ours, theirs) = compare_with_own_map(&lab, &running);
        assert!(theirs >= least_functions && 100 * ours >= 98 * theirs);
        running.send_line();
        running.wait_for("collected", 1);
        let (ours, _) = compare_with_own_map(&lab, &running);
        assert!(2 * ours >= theirs);
    }
}

#[test]
fn each_kind_of_function_has_the_name_that_node_s_own_map_gives_it() {
    assert_agreement_with_own_map("", 100);
}

#[test]
#[ignore = "tests/node-versions runs it"]
fn the_typescript_compiler_has_the_names_that_node_s_own_map_gives_it() {
    if let Some(typescript) = program("TEST_TYPESCRIPT") {
        assert_agreement_with_own_map(&format!("TYPESCRIPT={typescript}"), 2000);
    }
}

/// Shares of the samples in the function that a thread is named after, in percent.
struct PhaseShares {
    /// With the mark or without.
    right: f64,
    marked_wrongly: f64,
}

/// Records a program that names its thread after the function that it runs. No name without the mark may be wrong.
fn score_phases(lab: &Lab, node: &str, arguments: &str) -> PhaseShares {
    lab.record_wrapped("", &format!("{BOXED} {node} --expose-gc {arguments}"));
    let mut score = Score::default();
    let mut marked_wrongly = 0;
    // The threads that ran code in each block of 256 bytes.
    let mut owners: HashMap<u64, HashSet<String>> = HashMap::new();
    for (comm, addr, function, library) in lab.rows("") {
        // Only the hot function has a name of its own in each phase.
        let is_hot = function.contains("_ :") || function.starts_with('[');
        let is_jit = ["JIT", "anon", "/perf-"]
            .iter()
            .any(|part| library.contains(part));
        if comm.starts_with("phase") && is_jit && is_hot {
            let is_right = function.contains(&comm);
            score.add(&function, is_right);
            marked_wrongly += usize::from(function.ends_with(MARK) && !is_right);
            owners.entry(addr / 256).or_default().insert(comm);
        }
    }
    let reused = owners.values().filter(|owners| owners.len() > 1).count();
    print!("{node}: {reused} places were reused, {marked_wrongly} marked names are wrong; ");
    score.assert(0.0);
    PhaseShares {
        right: score.percent(score.right + score.marked - marked_wrongly),
        marked_wrongly: score.percent(marked_wrongly),
    }
}

#[test]
fn functions_that_are_made_and_collected_throughout() {
    let Some((lab, nodes)) = nodes() else { return };
    assert!(score_phases(&lab, &nodes[0], "$F/phases.js 300 6").right >= 50.0);
}

#[test]
#[ignore = "tests/node-versions runs it"]
fn functions_that_each_run_for_half_a_second_or_for_less_than_a_walk_s_pause() {
    let Some((lab, nodes)) = nodes() else { return };
    for node in nodes {
        let long = score_phases(&lab, &node, "$F/phases.js 500 10");
        assert!(long.right >= 85.0 && long.marked_wrongly <= 2.0);
        assert!(score_phases(&lab, &node, "$F/phases.js 10 200").marked_wrongly <= 2.0);
    }
}

/// Each of two functions is flushed while the other runs, and is then compiled again at the same address.
#[test]
#[ignore = "tests/node-versions runs it"]
fn baseline_code_that_goes_and_comes_back_between_two_walks() {
    let Some((lab, nodes)) = nodes() else { return };
    lab.write(
        "turns.js",
        "const { process } = globalThis;
        const turns = [0, 1].map((n) => (0, eval)(`(function phase${n}_(x) { for (let i = 0; i < 2e5; i++) x ^= i; })`));
        for (let n = 0; n < 80; n++) {
          process.title = `phase${n % 2}_`;
          for (let i = 0; i < 10; i++) turns[n % 2](i);
          process.title = 'between';
          gc(), gc();
        }",
    );
    let flags = "--stress-flush-code --flush-baseline-code --no-opt --no-maglev";
    for node in nodes {
        score_phases(&lab, &node, &format!("{flags} $PWD/turns.js"));
    }
}

/// V8 moves code that is on the stack too, so a sample in a collection has callers at addresses that are being freed.
#[test]
#[ignore = "tests/node-versions runs it"]
fn callers_whose_code_is_moved_by_the_collection_that_they_called() {
    let Some((lab, nodes)) = nodes() else { return };
    lab.write(
        "moving.js",
        "const { process } = globalThis;
        for (let n = 0; n < 40; n++) {
          const run = eval(`(function phase${n}_() { process.title = 'phase${n}_'; for (let i = 0; i < 5e6; i++); gc(); gc(); process.title = 'between' })`);
          run();
        }",
    );
    for node in nodes {
        lab.record_wrapped(
            "-g -F 999",
            &format!("{node} --expose-gc --always-sparkplug moving.js"),
        );
        let script = lab.sh("$PERF script --no-inline -F comm,ip,sym").stdout;
        let mut score = Score::default();
        for stack in script.split("\n\n").map(str::trim) {
            let Some((comm, frames)) = stack.split_once('\n') else {
                continue;
            };
            // The frame after the one that calls into C++ is the function that called `gc`.
            let mut callers = frames
                .lines()
                .skip_while(|frame| !frame.contains("CallApiCallback"));
            if comm.starts_with("phase")
                && frames.contains("GCExtension")
                && let Some((_, caller)) = callers
                    .nth(1)
                    .and_then(|frame| frame.trim().split_once(' '))
            {
                score.add(
                    caller,
                    caller.contains(comm.trim()) || caller.starts_with("Builtins_"),
                );
            }
        }
        print!("{node}: ");
        score.assert(0.0);
    }
}

#[test]
fn builtins_that_were_copied_since_the_program_was_deleted_before_it_ran() {
    let lab = lab!("root" "perf" "node");
    lab.write("busy.js", "console.log('ready'); for (let x = 0; ; ) x++;");
    let mut running = lab.spawn("cp $(command -v node) js; exec 3< js; rm js; exec /proc/self/fd/3 --no-opt --no-maglev --no-sparkplug busy.js");
    running.wait_for("ready", 1);
    lab.sh(&format!(
        "perfmap-gen perf record $SAMPLING -o perf.data -p {} -- sleep 0.5",
        running.pid
    ));
    drop(running);
    let names = lab.names("perf.data");
    let builtins =
        names.share_where(|name, _| name.starts_with("Builtins_") && !name.ends_with(MARK));
    assert!(builtins >= 95.0, "{names:#?}");
}

#[test]
fn a_layout_that_we_do_not_know_gets_the_flag_s_advice() {
    let lab = lab!("cc");
    lab.write(
        "node.c",
        "#include <stdio.h>\n#include <sys/mman.h>\nint v8dbg_TaggedSize = 8;
        int main() { mmap(0, 4096, 7, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); puts(\"ready\"); fflush(0); getchar(); }",
    );
    lab.sh("cc -rdynamic node.c -o node");
    let running = lab.start("./node");
    lab.sh(&format!("perfmap-gen explain --pid {}", running.pid))
        .says("we do not know the layout of V8 0.0; start it with --perf-basic-prof");
}

fn assert_split_under(lab: &Lab, runsc: &str, node: &str) {
    print!("{node} under {runsc}: ");
    let sandbox = lab.start(&format!(
        "unshare --mount {runsc} --root=$PWD/state --network=none --ignore-cgroups do {node} $F/split.js"
    ));
    let sentry = sandbox.sentry();
    lab.sh(&format!(
        "perfmap-gen perf record $SAMPLING -o perf.data -p {sentry} -- sleep 1; kill -KILL {sentry}"
    ));
    assert_split(lab.names("perf.data"), 70.0);
}

#[test]
#[ignore = "tests/node-versions runs it"]
fn under_gvisor() {
    let Some((lab, nodes)) = nodes() else { return };
    for runsc in runscs() {
        for node in &nodes {
            assert_split_under(&lab, &runsc, node);
        }
    }
}
