//! Compares the names that stock perf prints for a recording with the truth about each workload.
//!
//! The truth for native code is `nm` of an unstripped build, and for the sentry Go's own tool. A JIT's
//! workload has two functions with names of their own.

use crate::support::{Lab, MARK};
use std::collections::HashMap;

pub struct Symbol {
    start: u64,
    size: u64,
    name: String,
}

impl Symbol {
    /// A function in a line of `nm -S`.
    fn parse(line: &str) -> Option<Self> {
        let fields: Vec<&str> = line.splitn(4, ' ').collect();
        let [start, size, "t" | "T" | "W" | "i", name] = fields[..] else {
            return None;
        };
        Some(Self {
            start: u64::from_str_radix(start, 16).ok()?,
            size: u64::from_str_radix(size, 16).ok()?,
            name: name.into(),
        })
    }
}

pub enum Truth {
    Table { symbols: Vec<Symbol>, bias: u64 },
    Functions([&'static str; 2]),
}

impl Truth {
    /// The functions of a file that is loaded `bias` bytes above its own addresses.
    pub fn of_file(lab: &Lab, file: &str, bias: u64) -> Self {
        let listing = lab.sh(&format!("nm -n -S -C --defined-only {file}")).stdout;
        let symbols = listing.lines().filter_map(Symbol::parse).collect();
        Self::Table { symbols, bias }
    }

    /// Whether `name` is right for `addr`. `None` if the build does not say, as in libc or a runtime.
    fn confirms(&self, addr: u64, name: &str) -> Option<bool> {
        match self {
            Self::Table { symbols, bias } => {
                let mut verdict = None;
                for symbol in symbols {
                    if addr.wrapping_sub(bias + symbol.start) < symbol.size {
                        verdict = verdict.max(Some(is_same_name(name, &symbol.name)));
                    }
                }
                verdict
            }
            Self::Functions(own) if own.iter().any(|own| name.contains(own)) => Some(true),
            Self::Functions(_) => {
                let others = ["quarter", "Quarter", "_major", "_minor"];
                let is_another_workload_s = others.iter().any(|part| name.contains(part));
                is_another_workload_s.then_some(false)
            }
        }
    }
}

/// Tools differ in whether they show a hash or parameters after a name.
fn is_same_name(a: &str, b: &str) -> bool {
    a.starts_with(b) || b.starts_with(a)
}

pub struct Workload {
    pub title: &'static str,
    pub pids: Vec<u32>,
    pub truth: Truth,
}

/// Samples by what their name is worth.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub right: usize,
    /// All that have the mark, and those of them that the truth confirms and contradicts.
    pub marked: usize,
    pub marked_right: usize,
    pub marked_wrong: usize,
    pub unnamed: usize,
    pub wrong: usize,
    /// They have a plain name where the build gives no truth.
    pub unchecked: usize,
}

impl Counts {
    fn add(&mut self, is_marked: bool, is_right: Option<bool>) {
        self.marked += usize::from(is_marked);
        match (is_marked, is_right) {
            (false, Some(true)) => self.right += 1,
            (false, Some(false)) => self.wrong += 1,
            (false, None) => self.unchecked += 1,
            (true, Some(true)) => self.marked_right += 1,
            (true, Some(false)) => self.marked_wrong += 1,
            (true, None) => {}
        }
    }

    pub fn sum(all: &[Self]) -> Self {
        let mut sum = Self::default();
        for counts in all {
            sum.right += counts.right;
            sum.marked += counts.marked;
            sum.marked_right += counts.marked_right;
            sum.marked_wrong += counts.marked_wrong;
            sum.unnamed += counts.unnamed;
            sum.wrong += counts.wrong;
            sum.unchecked += counts.unchecked;
        }
        sum
    }

    pub fn scored(&self) -> usize {
        self.right + self.marked + self.unnamed + self.wrong
    }

    pub fn percent(&self, samples: usize) -> f64 {
        100.0 * samples as f64 / self.scored() as f64
    }

    /// Four cells of a Markdown table.
    pub fn cells(&self) -> String {
        let mut cells = String::new();
        for samples in [self.right, self.marked, self.unnamed, self.wrong] {
            cells += &format!(" {:.1}% |", self.percent(samples));
        }
        cells
    }
}

/// The names of the sentry's sampled addresses in the file `script`. `addr2line` names the addresses on its input.
fn sentry_names(lab: &Lab, addr2line: &str) -> HashMap<u64, String> {
    let output = lab.sh(&format!(
        "awk '/runsc/ && !/PERF_RECORD/ {{ print $2 }}' script | sort -u > wanted
        {addr2line} < wanted | sed -n 1~2p | paste wanted -"
    ));
    let mut names = HashMap::new();
    for line in output.stdout.lines() {
        if let Some((addr, name)) = line.split_once('\t')
            && let Ok(addr) = u64::from_str_radix(addr, 16)
            && name != "?"
        {
            names.insert(addr, name.into());
        }
    }
    names
}

/// Gives a new process to the workload of its parent. `fork` is like `12:12):(10:10)`.
fn inherit(owners: &mut HashMap<u32, usize>, fork: &str) {
    let numbers = fork.split([':', '(', ')']);
    let pids: Vec<u32> = numbers.filter_map(|pid| pid.parse().ok()).collect();
    if let Some(&owner) = owners.get(&pids[2]) {
        owners.entry(pids[0]).or_insert(owner);
    }
}

/// The counts for each workload.
pub fn score(lab: &Lab, recording: &str, workloads: &[Workload], addr2line: &str) -> Vec<Counts> {
    let mut owners = HashMap::new();
    for (index, workload) in workloads.iter().enumerate() {
        for &pid in &workload.pids {
            owners.insert(pid, index);
        }
    }
    let script = lab.sh(&format!(
        "$PERF script -G --show-task-events -F pid,ip,sym,dso -i {recording} | tee script"
    ));
    let in_sentry = sentry_names(lab, addr2line);
    let mut counts = vec![Counts::default(); workloads.len()];
    for line in script.stdout.lines() {
        let (pid, rest) = line.trim().split_once(' ').unwrap();
        if let Some(fork) = rest.trim().strip_prefix("PERF_RECORD_FORK(") {
            inherit(&mut owners, fork);
        }
        if rest.contains("PERF_RECORD") {
            continue;
        }
        let (addr, rest) = rest.trim().split_once(' ').unwrap();
        let addr = u64::from_str_radix(addr, 16).unwrap();
        let (shown, library) = rest.split_at(rest.rfind(" (/").or(rest.rfind(" (")).unwrap());
        let owner = owners[&pid.parse().unwrap()];
        if shown == "[unknown]" || shown == "[contested JIT code]" {
            counts[owner].unnamed += 1;
            continue;
        }
        let name = shown.trim_end_matches(MARK);
        let is_right = if library.contains("runsc") {
            in_sentry.get(&addr).map(|truth| is_same_name(name, truth))
        } else {
            workloads[owner].truth.confirms(addr, name)
        };
        if is_right == Some(false) && recording != "stock.data" {
            println!("wrong in {recording}, {}: {line}", workloads[owner].title);
        }
        counts[owner].add(shown.ends_with(MARK), is_right);
    }
    counts
}
