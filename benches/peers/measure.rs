//! Times whole processes, and prints them side by side.

use crate::support::Lab;
use std::time::Instant;
use std::{fmt, fs};

/// A script that empties the store and perf's cache, and removes the last output.
pub const FRESH: &str = "rm -rf home/.local home/.debug out";

const MOST_RUNS: usize = 7;
/// A contender that has taken this many seconds in all is not run again.
const ENOUGH_SECONDS: f64 = 8.0;

#[derive(Clone, Copy)]
pub struct Cost {
    pub seconds: f64,
    pub megabytes: f64,
}

/// A name, a script that prepares each run, and the command that is timed.
pub type Contender<'a> = (&'a str, &'a str, &'a str);

fn once(lab: &Lab, prepare: &str, command: &str) -> Cost {
    // Dirty pages from one contender must not be written back in another's time.
    lab.sh(&format!("{prepare}\nsync"));
    let script = format!(
        "start=$EPOCHREALTIME; env time -o memory -f %M {command}; echo $start $EPOCHREALTIME > clock"
    );
    lab.sh(&script);
    let clock: Vec<f64> = lab
        .read("clock")
        .split_whitespace()
        .map(|time| time.parse().unwrap())
        .collect();
    Cost {
        seconds: clock[1] - clock[0],
        megabytes: lab.read("memory").trim().parse::<f64>().unwrap() / 1024.0,
    }
}

/// Runs the contenders in turn, up to seven times, and prints each one's median beside the first's.
pub fn compare<const N: usize>(
    lab: &Lab,
    title: &str,
    contenders: [Contender<'_>; N],
) -> [Cost; N] {
    let mut runs = [const { Vec::<Cost>::new() }; N];
    for _ in 0..MOST_RUNS {
        for ((_, prepare, command), runs) in contenders.iter().zip(&mut runs) {
            if runs.iter().map(|cost| cost.seconds).sum::<f64>() < ENOUGH_SECONDS {
                runs.push(once(lab, prepare, command));
            }
        }
    }
    let costs = runs.map(|mut runs| {
        runs.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        runs[runs.len() / 2]
    });
    println!("\n{title}");
    for ((name, ..), cost) in contenders.iter().zip(costs) {
        let time = cost.seconds / costs[0].seconds;
        let memory = cost.megabytes / costs[0].megabytes;
        println!(
            "  {name:<44} {:8.3} s {time:7.2}x {:7.0} MB {memory:6.2}x",
            cost.seconds, cost.megabytes
        );
    }
    costs
}

/// The median CPU time of a script and its children, over seven runs.
pub fn cpu_seconds(lab: &Lab, script: &str) -> f64 {
    let mut runs = [(); MOST_RUNS].map(|()| {
        lab.sh(&format!(
            "TIMEFORMAT='%U %S'; {{ time {script}; }} 2> clock"
        ));
        let times = lab.read("clock");
        times
            .split_whitespace()
            .map(|time| time.parse::<f64>().unwrap())
            .sum::<f64>()
    });
    runs.sort_by(f64::total_cmp);
    runs[MOST_RUNS / 2]
}

/// The CPU time that a process's living threads have used.
fn cpu_nanoseconds(pid: u32) -> f64 {
    let mut total = 0.0;
    for task in fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten() {
        if let Ok(stat) = fs::read_to_string(task.path().join("schedstat")) {
            total += stat.split(' ').next().unwrap().parse::<f64>().unwrap();
        }
    }
    total
}

/// A process's share of one core over `work`, in percent.
pub fn load(pid: u32, work: impl FnOnce()) -> f64 {
    let before = cpu_nanoseconds(pid);
    let start = Instant::now();
    work();
    (cpu_nanoseconds(pid) - before) / start.elapsed().as_secs_f64() / 1e7
}

/// The same over the next few seconds.
pub fn load_over(lab: &Lab, pid: u32, seconds: u32) -> f64 {
    load(pid, || {
        lab.sh(&format!("sleep {seconds}"));
    })
}

#[derive(Clone, Copy)]
pub struct Footprint {
    pub megabytes: f64,
    pub descriptors: usize,
}

impl fmt::Display for Footprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:.1} MB, {} descriptors",
            self.megabytes, self.descriptors
        )
    }
}

pub fn footprint(pid: u32) -> Footprint {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let (_, rest) = status.split_once("VmRSS:").unwrap();
    let kilobytes: f64 = rest.split_whitespace().next().unwrap().parse().unwrap();
    Footprint {
        megabytes: kilobytes / 1024.0,
        descriptors: fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count(),
    }
}
