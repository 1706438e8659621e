//! Compares the names that stock perf and `report` print with the functions that the workload ran.

use crate::support::MARK;
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

/// The bytes that a function's loop has to itself.
const SLOT: u64 = 16;

/// Stands for all code outside the workload's loops, such as the C library's, whose true names we do not know.
const OTHER_CODE: &str = "other code";

/// Samples in the workload's loops, and wrong names for any sample.
#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub right: u64,
    pub marked_right: u64,
    pub marked_wrong: u64,
    pub unnamed: u64,
    pub wrong: u64,
}

impl Counts {
    pub fn add(&mut self, other: Counts) {
        self.right += other.right;
        self.marked_right += other.marked_right;
        self.marked_wrong += other.marked_wrong;
        self.unnamed += other.unnamed;
        self.wrong += other.wrong;
    }

    /// With or without the mark. Many seeds lose records or share build IDs, and then little can be proven.
    pub fn percent_right(&self) -> u64 {
        100 * (self.right + self.marked_right) / self.total().max(1)
    }

    fn total(&self) -> u64 {
        self.right + self.marked_right + self.marked_wrong + self.unnamed + self.wrong
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            out,
            "{:7} right {:6} marked and right {:5} marked and wrong {:6} unnamed {:5} wrong",
            self.right, self.marked_right, self.marked_wrong, self.unnamed, self.wrong
        )
    }
}

/// What one reader made of one recording.
#[derive(Default)]
pub struct Judgement {
    pub counts: Counts,
    /// The number of samples for each description of a plain wrong name.
    pub wrong_names: BTreeMap<String, u64>,
}

impl Judgement {
    fn add_wrong(&mut self, name: &Name, samples: u64, description: String) {
        if name.is_marked {
            self.counts.marked_wrong += samples;
        } else if samples > 0 {
            self.counts.wrong += samples;
            *self.wrong_names.entry(description).or_default() += samples;
        }
    }

    fn add_right(&mut self, name: &Name, samples: u64) {
        if name.function == OTHER_CODE {
            return;
        }
        if name.is_marked {
            self.counts.marked_right += samples;
        } else {
            self.counts.right += samples;
        }
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Name {
    is_marked: bool,
    /// One of the workload's functions, or `OTHER_CODE`.
    function: String,
}

impl Name {
    fn parse(symbol: &str) -> Option<Self> {
        if symbol == "[unknown]" || symbol == "[contested JIT code]" {
            return None;
        }
        let function = if symbol.starts_with("fn_") {
            symbol.trim_end_matches(MARK)
        } else {
            OTHER_CODE
        };
        Some(Self {
            is_marked: symbol.ends_with(MARK),
            function: function.into(),
        })
    }
}

/// The function of each loop that the workload ran, by the loop's address.
pub struct Truth(BTreeMap<u64, String>);

impl Truth {
    /// Reads the workload's lines, such as `ran 7ffff7fb4050 fn_5`.
    pub fn parse(log: &str) -> Self {
        let mut loops = BTreeMap::new();
        for line in log.lines() {
            if let ["ran", address, function] = line.split(' ').collect::<Vec<_>>()[..] {
                loops.insert(u64::from_str_radix(address, 16).unwrap(), function.into());
            }
        }
        Self(loops)
    }

    fn function_at(&self, address: u64) -> &str {
        match self.0.get(&(address - address % SLOT)) {
            Some(function) => function,
            None => OTHER_CODE,
        }
    }
}

/// A line of `perf script -F comm,pid,time,ip,sym,dso`.
pub struct Sample {
    comm: String,
    pid: String,
    time: String,
    symbol: String,
    library: String,
    true_function: String,
}

impl Sample {
    fn parse(line: &str, truth: &Truth) -> Option<Self> {
        let (comm, rest) = line.split_at_checked(16)?;
        let (pid, rest) = rest.trim().split_once(' ')?;
        let (time, rest) = rest.trim().split_once(':')?;
        let (address, rest) = rest.trim().split_once(' ')?;
        let (symbol, library) = rest.split_once(" (")?;
        let address = u64::from_str_radix(address, 16).ok()?;
        Some(Self {
            comm: comm.trim().into(),
            pid: pid.into(),
            time: time.into(),
            symbol: symbol.into(),
            library: library.strip_suffix(')')?.into(),
            true_function: truth.function_at(address).into(),
        })
    }

    fn is_in_a_loop(&self) -> bool {
        self.true_function != OTHER_CODE
    }
}

pub fn parse_samples(script: &str, truth: &Truth) -> Vec<Sample> {
    let mut samples = Vec::new();
    for line in script.lines() {
        let Some(sample) = Sample::parse(line, truth) else {
            panic!("perf script printed {line:?}");
        };
        samples.push(sample);
    }
    samples
}

pub fn judge_perf(samples: &[Sample]) -> Judgement {
    let mut judgement = Judgement::default();
    for sample in samples {
        match Name::parse(&sample.symbol) {
            None if sample.is_in_a_loop() => judgement.counts.unnamed += 1,
            None => {}
            Some(name) if name.function == sample.true_function => judgement.add_right(&name, 1),
            Some(name) => {
                let description = format!(
                    "{} of pid {} is called {} in {}",
                    sample.true_function, sample.pid, sample.symbol, sample.library
                );
                judgement.add_wrong(&name, 1, description);
            }
        }
    }
    judgement
}

/// The samples that `report` adds up in one row for each name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Group {
    pid: String,
    comm: String,
}

impl Group {
    /// Only the names that the workload gave its threads count, since we choose those of gVisor's stubs ourselves.
    fn new(pid: &str, comm: &str) -> Self {
        let comm = if comm.starts_with("fn_") { comm } else { "" };
        Self {
            pid: pid.into(),
            comm: comm.into(),
        }
    }
}

fn count_reported_names(report: &Value) -> BTreeMap<(Group, Name), u64> {
    let mut counts = BTreeMap::new();
    let stacks = report["events"][0]["stacks"].as_array();
    for stack in stacks.into_iter().flatten() {
        let frame = &report["frames"][stack["frames"][0].as_u64().unwrap() as usize];
        if !frame["unknown"].is_null() {
            continue;
        }
        let Some(name) = Name::parse(frame["symbol"].as_str().unwrap()) else {
            continue;
        };
        let group = Group::new(&stack["pid"].to_string(), stack["comm"].as_str().unwrap());
        *counts.entry((group, name)).or_default() += stack["samples"].as_u64().unwrap();
    }
    counts
}

/// `report` shows no addresses, so a name is wrong where a process and thread name have more samples with that name
/// than they had in that function. A thread name has one function, except under gVisor and after lost records. There
/// a wrong name can go unnoticed, if as many samples of that very function have no name.
pub fn judge_report(json: &str, samples: &[Sample]) -> Judgement {
    let mut unclaimed: BTreeMap<(Group, String), u64> = BTreeMap::new();
    let mut samples_in_loops: u64 = 0;
    for sample in samples {
        let group = Group::new(&sample.pid, &sample.comm);
        let key = (group, sample.true_function.clone());
        *unclaimed.entry(key).or_default() += 1;
        samples_in_loops += u64::from(sample.is_in_a_loop());
    }

    let mut judgement = Judgement::default();
    for ((group, name), named) in count_reported_names(&serde_json::from_str(json).unwrap()) {
        let description = format!(
            "pid {} with the thread name {:?} has too much of {}",
            group.pid, group.comm, name.function
        );
        let left = unclaimed.entry((group, name.function.clone())).or_default();
        let right = named.min(*left);
        *left -= right;
        judgement.add_right(&name, right);
        judgement.add_wrong(&name, named - right, description);
    }
    judgement.counts.unnamed = samples_in_loops.saturating_sub(judgement.counts.total());
    judgement
}

/// For each function, the samples that stock perf alone names rightly from a file, and that have no name after us.
pub fn lost_names(untouched: &[Sample], ours: &[Sample]) -> BTreeMap<String, u64> {
    let mut unnamed = BTreeSet::new();
    for sample in ours {
        if Name::parse(&sample.symbol).is_none() {
            unnamed.insert((&sample.pid, &sample.time));
        }
    }
    let mut lost = BTreeMap::new();
    for sample in untouched {
        let is_from_a_file = !sample.library.starts_with("/tmp/perf-");
        let is_right = sample.symbol == sample.true_function;
        if is_from_a_file && is_right && unnamed.contains(&(&sample.pid, &sample.time)) {
            let file = sample.library.rsplit('/').next().unwrap();
            *lost
                .entry(format!("{} in {file}", sample.symbol))
                .or_default() += 1;
        }
    }
    lost
}
