//! Samples that are right, unnamed and wrong, by a truth that the workload provides.

use super::Lab;

/// Runs the command that follows with pids, a /proc and a /tmp of its own.
pub const BOXED: &str =
    r#"unshare --fork --pid --mount-proc --kill-child sh -c 'mount -t tmpfs none /tmp; cd /tmp; "$@"; true' sh"#;

#[derive(Debug, Default)]
pub struct Score {
    pub right: usize,
    pub contested: usize,
    pub unnamed: usize,
    pub wrong: Vec<String>,
}

impl Score {
    pub fn add(&mut self, name: &str, is_right: bool) {
        match name {
            "[unknown]" => self.unnamed += 1,
            "[contested JIT code]" => self.contested += 1,
            _ if is_right => self.right += 1,
            _ => self.wrong.push(name.into()),
        }
    }

    pub fn percent(&self, samples: usize) -> f64 {
        100.0 * samples as f64 / (self.right + self.contested + self.unnamed + self.wrong.len()) as f64
    }

    #[track_caller]
    pub fn assert(&self, least_right: f64, most_wrong: f64) -> &Self {
        let [right, contested, unnamed, wrong] =
            [self.right, self.contested, self.unnamed, self.wrong.len()].map(|count| self.percent(count));
        let total = self.right + self.contested + self.unnamed + self.wrong.len();
        let line = format!(
            "of {total}: {right:.2}% right, {contested:.2}% contested, {unnamed:.2}% unnamed, {wrong:.2}% wrong"
        );
        println!("{line}");
        assert!(
            total >= 100 && right >= least_right && wrong <= most_wrong,
            "{line} {:?}",
            &self.wrong[..self.wrong.len().min(5)]
        );
        self
    }
}

/// Whether perf found no file for a sample's code, or found our JIT symbols.
fn is_jit(library: &str) -> bool {
    ["[JIT]", "/perf-", "anon", "memfd:", "[unknown]"].iter().any(|part| library.contains(part))
}

impl Lab {
    /// Stock perf's comm, address, function and library for each sample.
    pub fn rows(&self, options: &str) -> Vec<(String, u64, String, String)> {
        let script = self.sh(&format!("$PERF script -G -F comm,ip,sym,dso {options}")).stdout;
        let row = |line: &str| {
            let (comm, rest) = line.split_at(16);
            let (addr, rest) = rest.trim().split_once(' ')?;
            let (function, library) = rest.split_at(rest.rfind(" (/").or(rest.rfind(" (["))?);
            Some((comm.trim().into(), u64::from_str_radix(addr, 16).ok()?, function.into(), library.into()))
        };
        script.lines().map(|line| row(line).unwrap_or_else(|| panic!("{line}"))).collect()
    }

    /// For the `reuse` fixture, whose addresses give the truth. Under gVisor its own code may look the same.
    pub fn score_by_address(&self, options: &str) -> Score {
        let mut score = Score::default();
        for (_, addr, function, _) in self.rows(options).iter().filter(|(.., library)| is_jit(library)) {
            score.add(function, *function == format!("gen_{}", addr % 4096 / 16));
        }
        score
    }

    /// For the `phases` fixtures, which name the thread after the function that it runs. .NET's library is left out.
    pub fn score_by_comm(&self, options: &str) -> Score {
        let mut score = Score::default();
        for (comm, _, function, library) in self.rows(options) {
            if comm.starts_with("phase") && is_jit(&library) && !function.contains("[System.") {
                // The loop that calls it is JIT code too.
                let is_caller = ["phase ", "Phases", "::run:"].iter().any(|caller| function.contains(caller));
                score.add(&function, function.contains(&comm) || is_caller);
            }
        }
        score
    }
}
