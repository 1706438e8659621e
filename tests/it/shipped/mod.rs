//! The second scoreboard: programs as Debian ships them, stripped and without frame pointers, under load in containers.
//!
//! Each is recorded with `-g`, by stock perf and through the wrapper at once. It is then recorded again as the wrapper's
//! summary advises. `tests/shipped` runs this.

mod rows;
mod score;
mod truth;

use crate::lab;
use crate::support::{Container, Lab, Running};
use rows::{ROWS, Row};
use score::{Score, percent};
use std::collections::BTreeSet;

const PACKAGES: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/shipped");
const SAMPLING: &str = "-e cpu-clock:u -F 1999";
const SECONDS: u32 = 2;
const SEARCH_PATH: &str = "/usr/bin:/usr/sbin:/usr/lib/postgresql/15/bin";
/// Runs the command that follows without the debug files that happen to be installed on this machine.
const WITHOUT_DEBUG_FILES: &str = r#"unshare --mount sh -c 'test ! -d /usr/lib/debug || mount -t tmpfs none /usr/lib/debug; exec "$@"' sh"#;
/// Following one piece of advice may bring up the next, as for a larger copy of the stack.
const MOST_RECORDINGS: usize = 3;

/// What the summaries have said to do so far.
#[derive(Clone, PartialEq)]
struct Advice {
    /// `perf record` through the wrapper, or our own `record`.
    uses_perf: bool,
    call_graph: String,
    /// The debug packages that they named, and that apt has or lacks.
    fetched: BTreeSet<String>,
    not_found: BTreeSet<String>,
}

impl Advice {
    fn none() -> Self {
        Self {
            uses_perf: true,
            call_graph: "fp".into(),
            fetched: BTreeSet::new(),
            not_found: BTreeSet::new(),
        }
    }

    /// Takes in a summary, and puts the debug packages that it names in `debug`.
    fn follow(&mut self, lab: &Lab, summary: &str) {
        self.uses_perf &= !summary.contains("`perfmap-gen record -g`");
        let is_in_word = |c: char| c.is_ascii_alphanumeric() || "+-.,".contains(c);
        let words = summary.split(|c| !is_in_word(c));
        let words: Vec<&str> = words
            .map(|word| word.trim_end_matches(['.', ',']))
            .collect();
        for pair in words.windows(2) {
            // `dwarf,SIZE` stays, even if `dwarf` is advised too.
            let is_more = pair[1].starts_with("dwarf") && pair[1].len() > self.call_graph.len();
            if pair[0] == "--call-graph" && is_more {
                self.call_graph = pair[1].into();
            }
        }
        for package in words {
            if !package.ends_with("-dbg") && !package.ends_with("-dbgsym") {
                continue;
            }
            let fetch = format!(
                "(cd {PACKAGES}/debug; apt-get download {package}); cp {PACKAGES}/debug/{package}_*.deb debug"
            );
            if lab.succeeds(&fetch) {
                self.fetched.insert(package.into());
            } else {
                self.not_found.insert(package.into());
            }
        }
    }
}

/// A row's program in its container, under load.
struct Workload<'a> {
    // These are dropped in this order.
    client: Option<Running>,
    program: Running,
    container: Container<'a>,
}

impl<'a> Workload<'a> {
    fn start(lab: &'a Lab, row: &Row) -> Self {
        let container = lab.container("runc", "echo ready; read line");
        let shell = format!("/bin/sh -ec 'export PATH={SEARCH_PATH}; . $0'");
        lab.write("rootfs/program", row.program);
        let mut program = lab.spawn(&format!(
            "exec runc --root state exec --user 65534:65534 {} {shell} /program",
            container.id
        ));
        program.wait_for(row.ready, 1);
        let client = row.client.as_ref().map(|client| {
            lab.write("rootfs/client", client.script);
            let mut running = lab.spawn(&format!(
                "exec nsenter --target {} --net chroot --userspec 65534:65534 rootfs {shell} /client",
                program.family()[0]
            ));
            running.wait_for(client.ready, 1);
            running
        });
        Self {
            client,
            program,
            container,
        }
    }

    fn pids(&self) -> String {
        let pids: Vec<String> = self.program.family().iter().map(u32::to_string).collect();
        pids.join(",")
    }

    /// Stops or continues it, so that it takes no CPU while a recording is read.
    fn signal(&self, lab: &Lab, signal: &str) {
        lab.run(&format!("kill -{signal} {}", self.pids().replace(',', " ")));
        if let Some(client) = &self.client {
            client.signal_group(signal);
        }
    }

    /// Makes stock.data with perf alone and perf.data as advised, and returns our summary.
    fn record(&self, lab: &Lab, advice: &Advice) -> String {
        let options = format!("{SAMPLING} --call-graph {}", advice.call_graph);
        let debug_dir = if advice.fetched.is_empty() {
            ""
        } else {
            "--debug-dir debug"
        };
        let stock = format!(
            "$PERF --buildid-dir $PWD/stock-cache record -q --no-bpf-event {options} -p {} -o stock.data -- sleep {SECONDS}",
            self.pids()
        );
        let selector = format!(
            "{debug_dir} --runtime-root state --container {}",
            self.container.id
        );
        let ours = if advice.uses_perf {
            format!("perfmap-gen perf {selector} record --no-bpf-event {options} -o perf.data")
        } else {
            format!("perfmap-gen record {selector} {options} -o perf.data")
        };
        self.signal(lab, "CONT");
        let said = lab.sh(&format!("{WITHOUT_DEBUG_FILES} {ours} -- {stock}"));
        self.signal(lab, "STOP");
        said.stderr
    }
}

fn script(lab: &Lab, perf_options: &str, recording: &str) -> String {
    let command = format!(
        "$PERF {perf_options} script -i {recording} -F ip,sym,dso --no-inline --max-stack 1024"
    );
    lab.sh(&format!("{WITHOUT_DEBUG_FILES} {command}")).stdout
}

/// Stock perf reads its recording while the container is still there, which is its best case.
fn stock_script(lab: &Lab) -> String {
    script(lab, "--buildid-dir $PWD/stock-cache", "stock.data")
}

struct Outcome {
    title: &'static str,
    stock: Score,
    ours: Score,
    advice: Advice,
    /// Stock perf with the advised `--call-graph`, but with no debug files.
    stock_advised: Score,
    advised: Score,
}

fn measure(lab: &Lab, row: &Row) -> Outcome {
    lab.sh("rm -rf home stock-cache debug; mkdir debug");
    let workload = Workload::start(lab, row);
    let mut advice = Advice::none();
    let mut summary = workload.record(lab, &advice);
    let mut truths = truth::of_processes(lab, &workload.program.family());
    let stock = Score::of(lab, &stock_script(lab), &mut truths);
    let ours = Score::of(lab, &script(lab, "", "perf.data"), &mut truths);

    for _ in 1..MOST_RECORDINGS {
        eprint!("{}:\n{summary}", row.title);
        let earlier = advice.clone();
        advice.follow(lab, &summary);
        if (advice.uses_perf, &advice.call_graph, &advice.fetched)
            == (earlier.uses_perf, &earlier.call_graph, &earlier.fetched)
        {
            break;
        }
        summary = workload.record(lab, &advice);
    }
    let stock_advised = Score::of(lab, &stock_script(lab), &mut truths);
    drop(workload);
    let advised = Score::of(lab, &script(lab, "", "perf.data"), &mut truths);
    Outcome {
        title: row.title,
        stock,
        ours,
        advice,
        stock_advised,
        advised,
    }
}

fn listed(packages: &BTreeSet<String>) -> String {
    if packages.is_empty() {
        return "none".into();
    }
    Vec::from_iter(packages.iter().cloned()).join(", ")
}

impl Outcome {
    fn print_row(&self) {
        let cells = [&self.stock, &self.ours, &self.advised].map(Score::cells);
        let fetched = listed(&self.advice.fetched);
        let not_found = listed(&self.advice.not_found);
        println!(
            "| {} |{} {fetched} | {not_found} |",
            self.title,
            cells.concat()
        );
    }

    fn named_where_possible(&self) -> f64 {
        percent(self.advised.nameable_and_useful, self.advised.nameable)
    }

    fn print_details(&self) {
        let recorder = if self.advice.uses_perf {
            "perf"
        } else {
            "perfmap-gen"
        };
        println!(
            "\n{}, advised to use {recorder} record --call-graph {}:",
            self.title, self.advice.call_graph
        );
        for (what, score) in [
            ("stock perf", &self.stock),
            ("perfmap-gen", &self.ours),
            ("stock perf with that option", &self.stock_advised),
            ("after the advice", &self.advised),
        ] {
            println!(
                "  {what}: {} samples, {} useful, {} marked, {} wrong, {} whole stacks",
                score.samples, score.useful, score.marked, score.wrong, score.whole_stacks
            );
        }
        println!(
            "  {:.1}% of the {} samples in binaries with debug files or Go's table are named",
            self.named_where_possible(),
            self.advised.nameable
        );
        println!("  still without a name: {:?}", self.advised.nameless);
        println!("  stacks still broken in: {:?}", self.advised.broken);
    }

    fn check(&self) {
        let Self { title, advised, .. } = self;
        for score in [&self.ours, advised] {
            assert!(score.samples >= 200, "{title}: {score:?}");
            assert_eq!(score.wrong, 0, "{title}: {score:?}");
        }
        assert!(
            advised.share(advised.whole_stacks) >= 95.0,
            "{title}: {advised:?}"
        );
        assert!(self.named_where_possible() >= 99.0, "{title}: {advised:?}");
    }
}

#[test]
#[ignore = "it downloads packages; run tests/shipped"]
fn programs_as_debian_ships_them() {
    let lab = lab!("root" "perf" "runc" "apt-get" "go");
    lab.sh(&format!(
        "$F/../tests/it/shipped/unpack {PACKAGES}; ln -s {PACKAGES}/truth .
        cp -a {PACKAGES}/root rootfs; chmod 1777 rootfs/tmp"
    ));
    let only = std::env::var("ROW").unwrap_or_default();
    let rows = ROWS.iter().filter(|row| row.title.starts_with(&only));
    let outcomes: Vec<Outcome> = rows.map(|row| measure(&lab, row)).collect();
    assert!(!outcomes.is_empty(), "no row is called {only}");

    println!(
        "| | Stock perf: names | stacks | With perfmap-gen: names | stacks | After its advice: names | stacks \
         | Debug packages used | Advised, and not in apt's sources |"
    );
    outcomes.iter().for_each(Outcome::print_row);
    outcomes.iter().for_each(Outcome::print_details);
    outcomes.iter().for_each(Outcome::check);
}
