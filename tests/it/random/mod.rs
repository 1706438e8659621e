//! Real processes take random steps under real perf, and no plain name may be wrong.
//!
//! A seed chooses a [`Setup`] and the [`Steps`] of the workload, `fixtures/random.c`. `run.sh` records it, and `judge`
//! checks each name against the sample's address. The workload keeps to the README's assumptions, and nothing
//! else is excused.
//!
//! ```sh
//! cargo test --test it random                  # the fixed set
//! SEEDS=17..18 cargo test --test it random     # one seed
//! SEEDS=0..2000 cargo test --test it random    # a long run
//! ```
//!
//! A seed repeats the setup and the steps, but not their timing, so a race may need several runs. With `KEEP=1`, a seed
//! that fails or loses names leaves its directory behind, with its recordings and all that was printed.

mod builds;
mod judge;
mod setup;
mod steps;

use crate::lab;
use crate::support::{Lab, tell};
use fastrand::Rng;
use judge::{Counts, Judgement, Truth, judge_perf, judge_report, lost_names, parse_samples};
use serde_json::json;
use setup::{Place, ROUTES, Route, Setup};
use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Mutex;
use steps::Steps;

const FIXED_SEEDS: Range<u64> = 0..160;
/// These join the fixed set. In 770 a container replaces a library, and the host has a third at that path. In 1457 a
/// library is overwritten during a scan. In the others a gVisor guest forks, and the child replaces an inherited function.
const RARE_SEEDS: [u64; 4] = [770, 778, 1457, 1576];

/// perf sleeps for much of a run, so more seeds run at once than a small machine has cores.
const SEEDS_AT_ONCE: usize = 4;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/it/random/run.sh");

/// Who printed the names, and from what.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Reader {
    /// Stock perf, from the untouched recording. Its wrong names are not ours.
    PerfAlone,
    /// Stock perf, from our output as soon as that is made.
    Perf,
    /// The same, once more files have changed. A binary that perf could see is left to it, so it reads whatever is at
    /// that path by then. Those wrong names are counted, but no recording can prevent them and keep perf's own.
    PerfLater,
    Report,
    ReportLater,
    /// `report`, from a recording that has not been injected.
    ReportUntouched,
}

/// The files that `run.sh` leaves. Not every route has them all.
const OUTPUTS: [(Reader, &str); 6] = [
    (Reader::PerfAlone, "stock.txt"),
    (Reader::Perf, "perf.txt"),
    (Reader::PerfLater, "perf-later.txt"),
    (Reader::Report, "report.json"),
    (Reader::ReportLater, "report-later.json"),
    (Reader::ReportUntouched, "report-untouched.json"),
];

#[derive(Default)]
struct Outcome {
    counts: BTreeMap<Reader, Counts>,
    lost_names: BTreeMap<String, u64>,
    faults: Vec<String>,
}

#[derive(Default)]
struct Totals {
    counts: BTreeMap<(Route, Reader), Counts>,
    /// Only what `Reader::Perf` printed.
    by_place: BTreeMap<Place, Counts>,
    lost_names: u64,
    failed_seeds: Vec<u64>,
}

fn seeds() -> Vec<u64> {
    let Ok(range) = std::env::var("SEEDS") else {
        return FIXED_SEEDS.chain(RARE_SEEDS).collect();
    };
    let (start, end) = range.split_once("..").expect("SEEDS is like 17..18");
    (start.parse().unwrap()..end.parse().unwrap()).collect()
}

/// Writes what `run.sh` and gVisor read. `shared` is the directory in which the builds were compiled.
fn write_inputs(lab: &Lab, shared: &Path, setup: &Setup, steps: &Steps) {
    let builds = shared.join("builds");
    let variables = [
        setup.as_shell(),
        format!("BUILDS='{}'", builds.display()),
        format!("CHANGE_FILES='{}'", shared.join("change-files").display()),
        format!("INSTALL='{}'", steps.install),
        format!("DECOYS='{}'", steps.decoys),
        format!("WORKLOAD='{}'", steps.workload),
        format!("AFTERMATH='{}'\n", steps.aftermath),
    ];
    lab.write("setup.sh", variables.join("\n"));

    let mut arguments = vec!["/app/app0"];
    arguments.extend(steps.workload.split(' '));
    let config = json!({
        "ociVersion": "1.0.0",
        "process": {
            "user": { "uid": 0, "gid": 0 },
            "args": arguments,
            "env": ["BUILDS=/builds", format!("LISTING={:?}", setup.listing)],
            "cwd": "/app",
        },
        "root": { "path": lab.path("rootfs"), "readonly": false },
        "mounts": [{ "destination": "/builds", "type": "bind", "source": builds, "options": ["ro"] }],
        "linux": { "namespaces": [{ "type": "pid" }, { "type": "mount" }, { "type": "network" }] },
    });
    lab.write("config.json", config.to_string());
}

fn judge_outputs(lab: &Lab) -> Outcome {
    let truth = Truth::parse(&lab.read("workload.log"));
    let ours = parse_samples(&lab.read("perf.txt"), &truth);
    let untouched = parse_samples(&lab.read("stock.txt"), &truth);
    let mut outcome = Outcome {
        lost_names: lost_names(&untouched, &ours),
        ..Outcome::default()
    };
    for (reader, file) in OUTPUTS {
        if !lab.path(file).exists() {
            continue;
        }
        let judgement = if file.ends_with(".json") {
            judge_report(&lab.read(file), &ours)
        } else {
            judge_perf(&parse_samples(&lab.read(file), &truth))
        };
        outcome.add(reader, judgement);
    }
    outcome
}

impl Outcome {
    fn add(&mut self, reader: Reader, judgement: Judgement) {
        self.counts.insert(reader, judgement.counts);
        if matches!(reader, Reader::PerfAlone | Reader::PerfLater) {
            return;
        }
        for (description, samples) in judgement.wrong_names {
            let fault = format!("{reader:?}: {description} ({samples} samples)");
            self.faults.push(fault);
        }
    }
}

fn record_and_judge(lab: &Lab) -> Outcome {
    let output = lab.run(&format!(
        "timeout -s KILL 120 unshare --fork --pid --mount-proc --kill-child bash '{SCRIPT}'"
    ));
    lab.write("run.log", &output.stderr);
    if output.status == 0 {
        return judge_outputs(lab);
    }
    let fault = format!(
        "run.sh ended with {}:\n{}{}",
        output.status,
        output.stderr,
        lab.read("workload.log")
    );
    Outcome {
        faults: vec![fault],
        ..Outcome::default()
    }
}

fn run_seed(seed: u64, shared: &Path, totals: &Mutex<Totals>) {
    let mut rng = Rng::with_seed(seed);
    let setup = Setup::choose(seed, &mut rng);
    let steps = steps::choose(&setup, &mut rng);
    let lab = Lab::new(&[]).unwrap();
    write_inputs(&lab, shared, &setup, &steps);
    let outcome = record_and_judge(&lab);

    if !outcome.faults.is_empty() {
        let faults = outcome.faults.join("\n");
        let next = seed + 1;
        tell(&format!(
            "seed {seed} FAILED; repeat it with SEEDS={seed}..{next}\n{faults}\n{setup:?}\n{steps:#?}"
        ));
    }
    if !outcome.lost_names.is_empty() {
        tell(&format!(
            "seed {seed} ({:?}, {:?}, {:?}, {:?} build IDs) lost names that perf alone has: {:?}",
            setup.route, setup.place, setup.start, setup.build_ids, outcome.lost_names
        ));
    }
    let is_of_interest = !outcome.faults.is_empty() || !outcome.lost_names.is_empty();
    if is_of_interest && std::env::var_os("KEEP").is_some() {
        tell(&format!("seed {seed} is in {}", lab.path("").display()));
        std::mem::forget(lab);
    }
    totals.lock().unwrap().add(seed, &setup, outcome);
}

impl Totals {
    fn add(&mut self, seed: u64, setup: &Setup, outcome: Outcome) {
        for (reader, counts) in outcome.counts {
            let key = (setup.route, reader);
            self.counts.entry(key).or_default().add(counts);
            if reader == Reader::Perf {
                self.by_place.entry(setup.place).or_default().add(counts);
            }
        }
        self.lost_names += outcome.lost_names.values().sum::<u64>();
        if !outcome.faults.is_empty() {
            self.failed_seeds.push(seed);
        }
    }

    fn print(&self) {
        let mut table = String::from("samples by route and reader\n");
        for ((route, reader), counts) in &self.counts {
            let row = format!("{route:?}, {reader:?}");
            table += &format!("{row:29} {counts}\n");
        }
        for (place, counts) in &self.by_place {
            let row = format!("Any route, {place:?}, Perf");
            table += &format!("{row:29} {counts}\n");
        }
        tell(&format!(
            "{table}{} samples lost a name that perf alone has",
            self.lost_names
        ));
    }

    /// Giving no names at all is a way to give no wrong one, and so is recording nothing.
    fn assert_not_tame(&self, seeds: u64) {
        let seeds_per_route = seeds / ROUTES.len() as u64;
        for route in ROUTES {
            for reader in [Reader::Perf, Reader::Report] {
                let counts = self.counts[&(route, reader)];
                assert!(
                    counts.percent_right() >= least_percent_right(route)
                        && counts.right >= 20 * seeds_per_route,
                    "{route:?} gives {reader:?} too few right names: {counts}"
                );
            }
        }
        for (place, counts) in &self.by_place {
            assert!(
                counts.percent_right() >= 25,
                "{place:?} has too few right names: {counts}"
            );
        }
    }
}

/// Much of the workload's code is gone within milliseconds, so the routes that do not follow it can prove less.
fn least_percent_right(route: Route) -> u64 {
    match route {
        Route::Wrapper | Route::WrapperPipe | Route::Record | Route::Watch | Route::Pack => 65,
        Route::Pipe | Route::InjectLive => 40,
        Route::InjectLater => 25,
    }
}

fn take_next(waiting: &Mutex<impl Iterator<Item = u64>>) -> Option<u64> {
    waiting.lock().unwrap().next()
}

#[test]
fn random_steps_never_get_a_wrong_plain_name() {
    let lab = lab!("root" "perf" "runsc" "pgrep");
    builds::compile(&lab);
    let shared = lab.path("");
    let waiting = Mutex::new(seeds().into_iter());
    let totals = Mutex::new(Totals::default());
    std::thread::scope(|scope| {
        for _ in 0..SEEDS_AT_ONCE {
            let worker = std::thread::Builder::new().name("random".into());
            let work = || {
                while let Some(seed) = take_next(&waiting) {
                    run_seed(seed, &shared, &totals);
                }
            };
            worker.spawn_scoped(scope, work).unwrap();
        }
    });

    let mut totals = totals.into_inner().unwrap();
    totals.print();
    totals.failed_seeds.sort();
    assert!(
        totals.failed_seeds.is_empty(),
        "these seeds failed: {:?}",
        totals.failed_seeds
    );
    // A few seeds may all be hard ones.
    if seeds().len() >= FIXED_SEEDS.count() {
        totals.assert_not_tame(seeds().len() as u64);
    }
}
