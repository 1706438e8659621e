//! Two sidecars under churn, with a tight store and full disks. One of them is also killed at random.

use crate::measure::{Footprint, footprint, load};
use crate::support::{BOXED, Lab, Running, Score};
use std::time::{Duration, Instant};

/// The run is cut into this many periods, so that the cost of a late one can be compared with that of an early one.
const PERIODS: usize = 6;

/// What goes wrong during a round.
#[derive(Clone, Copy, PartialEq)]
enum Trouble {
    Kill,
    FullDisk,
    None,
}

/// How well the names from one sidecar's store match the truth.
#[derive(Default)]
struct StoreScore {
    native: Score,
    jit: Score,
}

#[derive(Default)]
struct Scores {
    steady: StoreScore,
    killed: StoreScore,
}

impl StoreScore {
    /// Injects the recording of round `number` from this store alone, and scores its samples.
    fn add_round(&mut self, lab: &Lab, store: &str, number: usize) {
        lab.sh(&format!(
            "rm -rf home/.debug; perfmap-gen inject -q --store {store}/s -o fixed.data"
        ));
        let hot_functions = [format!("major{number}"), format!("minor{number}")];
        for (comm, addr, function, library) in lab.rows("-i fixed.data") {
            // These have the same name in every round, so they would not show a mix-up.
            let is_in_every_build =
                ["caller", "main", "clock_gettime@plt"].contains(&function.as_str());
            let is_jit = ["JIT", "anon", "/perf-"]
                .iter()
                .any(|part| library.contains(part));
            if comm == "app" && library.contains("/app") && !is_in_every_build {
                self.native
                    .add(&function, hot_functions.contains(&function));
            } else if comm == "reuse" && is_jit {
                let truth = format!("gen_{}", addr % 4096 / 16);
                self.jit.add(&function, function == truth);
            }
        }
    }
}

fn watch(lab: &Lab, store: &str) -> Running {
    lab.spawn(&format!(
        "exec perfmap-gen watch --all --no-map --max-size 256M --store {store}/s --metrics-file {store}.prom"
    ))
}

/// Records a deleted program and a JIT with stock perf, ends them, and scores each store's names.
fn round(lab: &Lab, number: usize, killed: &mut Running, scores: &mut Scores) -> Trouble {
    let trouble = [
        Trouble::Kill,
        Trouble::FullDisk,
        Trouble::None,
        Trouble::None,
    ][fastrand::usize(..4)];
    lab.sh(&format!(
        "cc -O1 -DMAJOR=major{number} -DMINOR=minor{number} $F/split.c -o app"
    ));
    if trouble == Trouble::FullDisk {
        lab.sh(
            "for disk in steady killed; do cat /dev/zero > $disk/fill 2> /dev/null || true; done",
        );
    }
    let app = lab.start("./app");
    let jit = lab.start(&format!(
        "{BOXED} $PWD/reuse {} 60000",
        ["map", "dump"][number % 2]
    ));
    let pids = format!("{},{}", app.pid, jit.innermost());
    let mut perf = lab.spawn(&format!(
        "rm app; exec $PERF record $SAMPLING -F 499 -B -o perf.data -p {pids} -- sleep 2"
    ));
    std::thread::sleep(Duration::from_millis(fastrand::u64(..1500)));
    if trouble == Trouble::Kill {
        killed.stop("KILL");
        std::thread::sleep(Duration::from_millis(fastrand::u64(..500)));
        *killed = watch(lab, "killed");
    }
    perf.wait();
    lab.sh("rm -f */fill; sleep 1");
    drop((app, jit));
    lab.sh("sleep 2");
    scores.steady.add_round(lab, "steady", number);
    scores.killed.add_round(lab, "killed", number);
    trouble
}

/// The median of each figure by itself, since descriptors come and go with the scans that wait to be saved, and memory
/// does not.
fn median(mut all: Vec<Footprint>) -> Footprint {
    all.sort_by(|a, b| a.megabytes.total_cmp(&b.megabytes));
    let megabytes = all[all.len() / 2].megabytes;
    all.sort_by_key(|one| one.descriptors);
    Footprint {
        megabytes,
        descriptors: all[all.len() / 2].descriptors,
    }
}

pub fn run(lab: &Lab) {
    let minutes = std::env::var("SOAK_MINUTES")
        .expect("start it with tests/soak, which gives it namespaces of its own");
    let period = Duration::from_secs(60 * minutes.parse::<u64>().unwrap()) / PERIODS as u32;
    fastrand::seed(1);
    lab.sh("cc -O1 $F/reuse.c -o reuse; cc -O1 -static $F/split.c -o job
        for disk in steady killed; do mkdir $disk; mount -t tmpfs -o size=512m,mode=700 none $disk; done");
    let churn = [
        lab.spawn("while true; do { cat job; echo $RANDOM; } > new; chmod +x new; ./new 30; rm new; sleep 0.3; done > /dev/null"),
        lab.spawn(&format!("while true; do {BOXED} $PWD/reuse map+fork 300; sleep 2; done > /dev/null")),
        lab.spawn("exec node --perf-basic-prof -e 'let n = 0; setInterval(() => { const f = new Function(`for (let i = 0; i < 2e5; i++); return ${n++}`); f(), f() }, 100)'"),
    ];
    let mut steady = watch(lab, "steady");
    let mut killed = watch(lab, "killed");
    steady.wait_for("watching", 1);
    let mut scores = Scores::default();
    let mut troubles = Vec::new();
    let mut costs = Vec::new();
    for _ in 0..PERIODS {
        let end = Instant::now() + period;
        let mut footprints = Vec::new();
        let share = load(steady.pid, || {
            while Instant::now() < end {
                troubles.push(round(lab, troubles.len(), &mut killed, &mut scores));
                footprints.push(footprint(steady.pid));
            }
        });
        let middle = median(footprints);
        let size = lab.sh("du -sm --apparent-size steady/s | cut -f1").stdout;
        println!(
            "{share:.2}% of a core, {middle}, a store of {} MB",
            size.trim()
        );
        costs.push((share, middle));
    }
    drop((churn, killed));
    assert_eq!(steady.stop("TERM"), 0, "{}", steady.log());
    let count = |kind: Trouble| troubles.iter().filter(|trouble| **trouble == kind).count();
    println!(
        "{} rounds, {} kills, {} full disks",
        troubles.len(),
        count(Trouble::Kill),
        count(Trouble::FullDisk)
    );
    print!(
        "{}",
        lab.sh("grep -v '^#' steady.prom; umount steady killed")
            .stdout
    );
    println!("Native code and then JIT code, by the steady sidecar and then by the other:");
    scores.steady.native.assert(99.0);
    scores.steady.jit.assert(90.0);
    scores.killed.native.assert(90.0);
    scores.killed.jit.assert(70.0);

    // The first period is left out, as a warm-up.
    let (early_share, early) = costs[1];
    let (late_share, late) = costs[PERIODS - 1];
    assert!(late_share <= 1.5 * early_share);
    assert!(late.megabytes <= 1.25 * early.megabytes);
    assert!(late.descriptors <= early.descriptors + 16);
}
