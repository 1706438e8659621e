//! Two sidecars under churn, with a tight store and full disks. One of them is also killed at random.

use crate::measure::{Footprint, footprint, load};
use crate::support::{BOXED, Lab, Running, Score};
use std::time::{Duration, Instant};

const STORES: [&str; 2] = ["steady", "killed"];
const PERIODS: usize = 6;

fn watch(lab: &Lab, store: &str) -> Running {
    lab.spawn(&format!(
        "exec perfmap-gen watch --all --no-map --max-size 256M --store {store}/s --metrics-file {store}.prom"
    ))
}

/// Records a deleted program and a JIT with stock perf, ends them, and scores each store's names.
fn round(lab: &Lab, number: usize, killed: &mut Running, scores: &mut [[Score; 2]; 2]) -> &'static str {
    let trouble = ["kill", "full disk", "", ""][fastrand::usize(..4)];
    lab.sh(&format!("cc -O1 -DMAJOR=major{number} -DMINOR=minor{number} $F/split.c -o app"));
    if trouble == "full disk" {
        lab.sh("for disk in steady killed; do cat /dev/zero > $disk/fill 2> /dev/null || true; done");
    }
    let (app, jit) =
        (lab.start("./app"), lab.start(&format!("{BOXED} $PWD/reuse {} 60000", ["map", "dump"][number % 2])));
    let pids = format!("{},{}", app.pid, jit.family().pop().unwrap());
    let mut perf =
        lab.spawn(&format!("rm app; exec $PERF record $SAMPLING -F 499 -B -o perf.data -p {pids} -- sleep 2"));
    std::thread::sleep(Duration::from_millis(fastrand::u64(..1500)));
    if trouble == "kill" {
        killed.stop("KILL");
        std::thread::sleep(Duration::from_millis(fastrand::u64(..500)));
        *killed = watch(lab, "killed");
    }
    perf.wait();
    lab.sh("rm -f */fill; sleep 1");
    drop((app, jit));
    lab.sh("sleep 2");
    for (store, [native, jit]) in STORES.iter().zip(scores) {
        lab.sh(&format!("rm -rf home/.debug; perfmap-gen inject -q --store {store}/s -o fixed.data"));
        for (comm, addr, function, library) in lab.rows("-i fixed.data") {
            if comm == "app"
                && library.contains("/app")
                && !["caller", "main", "clock_gettime@plt"].contains(&&*function)
            {
                native.add(&function, [format!("major{number}"), format!("minor{number}")].contains(&function));
            } else if comm == "reuse" && ["JIT", "anon", "/perf-"].iter().any(|part| library.contains(part)) {
                jit.add(&function, function == format!("gen_{}", addr % 4096 / 16));
            }
        }
    }
    trouble
}

/// Of each figure by itself: descriptors come and go with the looks that wait to be saved, and memory does not.
fn median(mut all: Vec<Footprint>) -> Footprint {
    all.sort_by(|a, b| a.megabytes.total_cmp(&b.megabytes));
    let megabytes = all[all.len() / 2].megabytes;
    all.sort_by_key(|one| one.descriptors);
    Footprint { megabytes, descriptors: all[all.len() / 2].descriptors }
}

pub fn run(lab: &Lab) {
    assert!(
        std::env::var_os("SOAK_MINUTES").is_some(),
        "start it with tests/soak, which gives it namespaces of its own"
    );
    let period =
        Duration::from_secs(60 * std::env::var("SOAK_MINUTES").unwrap().parse::<u64>().unwrap()) / PERIODS as u32;
    fastrand::seed(1);
    lab.sh("cc -O1 $F/reuse.c -o reuse; cc -O1 -static $F/split.c -o job
        for disk in steady killed; do mkdir $disk; mount -t tmpfs -o size=512m,mode=700 none $disk; done");
    let churn = [
        lab.spawn("while true; do { cat job; echo $RANDOM; } > new; chmod +x new; ./new 30; rm new; sleep 0.3; done > /dev/null"),
        lab.spawn(&format!("while true; do {BOXED} $PWD/reuse map+fork 300; sleep 2; done > /dev/null")),
        lab.spawn("exec node --perf-basic-prof -e 'let n = 0; setInterval(() => { const f = new Function(`for (let i = 0; i < 2e5; i++); return ${n++}`); f(), f() }, 100)'"),
    ];
    let (mut steady, mut killed) = (watch(lab, "steady"), watch(lab, "killed"));
    steady.wait_for("watching", 1);
    let (mut scores, mut troubles, mut costs) = (Default::default(), Vec::new(), Vec::new());
    for _ in 0..PERIODS {
        let (end, mut footprints) = (Instant::now() + period, Vec::new());
        let share = load(steady.pid, || {
            while Instant::now() < end {
                troubles.push(round(lab, troubles.len(), &mut killed, &mut scores));
                footprints.push(footprint(steady.pid));
            }
        });
        let middle = median(footprints);
        let size = lab.sh("du -sm --apparent-size steady/s | cut -f1").stdout;
        println!("{share:.2}% of a core, {middle}, a store of {} MB", size.trim());
        costs.push((share, middle));
    }
    drop((churn, killed));
    assert_eq!(steady.stop("TERM"), 0, "{}", steady.log());
    let count = |kind: &str| troubles.iter().filter(|trouble| **trouble == kind).count();
    println!("{} rounds, {} kills, {} full disks", troubles.len(), count("kill"), count("full disk"));
    print!("{}", lab.sh("grep -v '^#' steady.prom; umount steady killed").stdout);
    println!("Native code and then JIT code, by the steady sidecar and then by the other:");
    for ([native, jit], least) in scores.iter().zip([(99.0, 90.0), (90.0, 70.0)]) {
        native.assert(least.0, 0.0);
        jit.assert(least.1, 0.2);
    }
    let ((early_share, early), (share, late)) = (costs[1], costs[PERIODS - 1]);
    assert!(
        share <= 1.5 * early_share
            && late.megabytes <= 1.25 * early.megabytes
            && late.descriptors <= early.descriptors + 16
    );
}
