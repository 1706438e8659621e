//! Samples that are right, unnamed and wrong, by a truth that the workload provides.

use super::{Lab, parse_hex};

/// What follows a name that is not proven.
pub const MARK: &str = " [unproven]";

/// Counts of samples, by how their names compare with the truth.
#[derive(Debug, Default)]
pub struct Score {
    pub right: usize,
    /// Names that have the mark, whether they are right or not.
    pub marked: usize,
    pub contested: usize,
    pub unnamed: usize,
    pub wrong: Vec<String>,
}

impl Score {
    pub fn add(&mut self, name: &str, is_right: bool) {
        match name {
            "[unknown]" => self.unnamed += 1,
            "[contested JIT code]" => self.contested += 1,
            _ if name.ends_with(MARK) => self.marked += 1,
            _ if is_right => self.right += 1,
            _ => self.wrong.push(name.into()),
        }
    }

    fn total(&self) -> usize {
        self.right + self.marked + self.contested + self.unnamed + self.wrong.len()
    }

    pub fn percent(&self, samples: usize) -> f64 {
        100.0 * samples as f64 / self.total() as f64
    }

    /// Asserts that no plain name is wrong, and that at least `least_right` percent are right.
    #[track_caller]
    pub fn assert(&self, least_right: f64) -> &Self {
        let total = self.total();
        let right = self.percent(self.right);
        let marked = self.percent(self.marked);
        let contested = self.percent(self.contested);
        let unnamed = self.percent(self.unnamed);
        let wrong = self.percent(self.wrong.len());
        let line = format!(
            "of {total}: {right:.2}% right, {marked:.2}% marked, {contested:.2}% contested, {unnamed:.2}% unnamed, {wrong:.2}% wrong"
        );
        println!("{line}");
        assert!(
            total >= 100 && right >= least_right && self.wrong.is_empty(),
            "{line} {:?}",
            &self.wrong[..self.wrong.len().min(5)]
        );
        self
    }
}

/// Whether perf found no file for a sample's code, or found our JIT symbols.
fn is_jit(library: &str) -> bool {
    ["[JIT]", "/perf-", "anon", "memfd:", "[unknown]"]
        .iter()
        .any(|part| library.contains(part))
}

/// Reads a line of `perf script -G -F comm,ip,sym,dso`, in which the comm takes 16 columns.
fn parse_row(line: &str) -> Option<(String, u64, String, String)> {
    let (comm, rest) = line.split_at(16);
    let (addr, rest) = rest.trim().split_once(' ')?;
    let library_start = rest.rfind(" (/").or(rest.rfind(" (["))?;
    let (function, library) = rest.split_at(library_start);
    Some((
        comm.trim().into(),
        parse_hex(addr),
        function.into(),
        library.into(),
    ))
}

impl Lab {
    /// Stock perf's comm, address, function and library for each sample.
    pub fn rows(&self, options: &str) -> Vec<(String, u64, String, String)> {
        let script = self
            .sh(&format!("$PERF script -G -F comm,ip,sym,dso {options}"))
            .stdout;
        script
            .lines()
            .map(|line| parse_row(line).unwrap_or_else(|| panic!("{line}")))
            .collect()
    }

    /// For the `reuse` fixture, whose addresses give the truth. Under gVisor its own code may look the same.
    pub fn score_by_address(&self, options: &str) -> Score {
        let mut score = Score::default();
        for (_, addr, function, library) in self.rows(options) {
            if is_jit(&library) {
                let truth = format!("gen_{}", addr % 4096 / 16);
                score.add(&function, function == truth);
            }
        }
        score
    }

    /// For the `phases` fixtures, which name the thread after the function that it runs. .NET's library and its stubs
    /// run under every such name, so there is no truth for those and they are left out.
    pub fn score_by_comm(&self, options: &str) -> Score {
        let mut score = Score::default();
        for (comm, _, function, library) in self.rows(options) {
            let is_dotnet_s_own = function.contains("[System.") || function.starts_with("stub ");
            if comm.starts_with("phase") && is_jit(&library) && !is_dotnet_s_own {
                // The loop that calls it is JIT code too.
                let is_caller = ["phase ", "Phases", "::run:"]
                    .iter()
                    .any(|caller| function.contains(caller));
                score.add(&function, function.contains(&comm) || is_caller);
            }
        }
        score
    }
}
