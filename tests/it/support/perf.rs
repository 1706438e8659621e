//! The usual steps of a test: record with stock perf, inject, and ask perf for the names.

use super::{Lab, MapLine, Names, Running, parse_hex, parse_map, tell};
use std::fmt::Display;

/// With fewer samples than this, a function's share is too noisy to test.
const ENOUGH_SAMPLES: u32 = 300;

impl Lab {
    /// Makes perf.data from these pids with stock perf.
    #[track_caller]
    pub fn record(&self, pids: impl Display, options: &str) {
        // perf misses a thread that starts while it attaches, and a busy machine may starve the others.
        let first = self.record_for(0.5, &pids, options);
        if first < ENOUGH_SAMPLES {
            tell(&format!(
                "stock perf took {first} samples, so it records again"
            ));
            let second = self.record_for(2.0, &pids, options);
            assert!(
                second >= ENOUGH_SAMPLES,
                "stock perf took only {first} and {second} samples"
            );
        }
    }

    /// Makes perf.data, and returns the number of its samples.
    fn record_for(&self, seconds: f32, pids: &impl Display, options: &str) -> u32 {
        self.sh(&format!(
            "$PERF record $SAMPLING {options} -o perf.data -p {pids} -- sleep {seconds}"
        ));
        let stats = self
            .run("$PERF report --stats -i perf.data | awk '/ SAMPLE events/ && !n++ { print $3 }'");
        stats.stdout.trim().parse().unwrap_or(0)
    }

    /// Makes perf.data by running `command` under `perfmap-gen perf record`.
    #[track_caller]
    pub fn record_wrapped(&self, options: &str, command: &str) {
        self.sh(&format!(
            "perfmap-gen perf record $SAMPLING {options} -o perf.data -- {command} > out"
        ));
    }

    /// Starts stock perf, and waits until it is sampling.
    pub fn start_recording(&self, options: &str) -> Running {
        self.start(&format!(
            "$PERF record $SAMPLING {options} -o perf.data -- sh -c 'echo ready; exec sleep 120'"
        ))
    }

    /// What stock perf calls the samples of a recording.
    #[track_caller]
    pub fn names(&self, recording: &str) -> Names {
        self.sh(&format!("$PERF script -G -F ip,sym,dso -i {recording}"))
            .names()
    }

    /// What our own report calls the samples.
    #[track_caller]
    pub fn our_names(&self, options: &str) -> Names {
        let command = format!("perfmap-gen report --json --sort dso,symbol {options}");
        let report = self.sh(&command).json();
        let mut names = Names::default();
        for row in report["events"][0]["rows"].as_array().unwrap() {
            let function = row["symbol"].as_str().unwrap().to_owned();
            let library = row["library"].as_str().unwrap().to_owned();
            let samples = row["samples"].as_u64().unwrap() as usize;
            names.0.insert((function, library), samples);
        }
        names
    }

    /// Injects perf.data into fixed.data, and returns what stock perf then calls its samples.
    #[track_caller]
    pub fn injected(&self, options: &str) -> Names {
        let command = format!("perfmap-gen inject -i perf.data -o fixed.data {options}");
        print!("{}", self.sh(&command).stderr);
        self.assert_parity("fixed.data");
        self.names("fixed.data")
    }

    /// Asserts that stock perf has every name that we have, and no other.
    #[track_caller]
    pub fn assert_parity(&self, recording: &str) {
        let parity = self
            .run(&format!("perfmap-gen parity --json -i {recording}"))
            .json();
        for difference in ["conflict", "only_ours", "only_perf", "marked_only_by_us"] {
            assert!(parity["counts"][difference] == 0, "{parity:#}");
        }
    }

    /// Takes a user's three steps on a running process: map it with these options, record it, and inject.
    #[track_caller]
    pub fn profile(&self, process: &Running, options: &str) -> Names {
        let command = format!("perfmap-gen --pid {} {options}", process.pid);
        print!("{}", self.sh(&command).stderr);
        self.record(process.pid, "");
        self.injected("")
    }

    /// The map that these options give.
    #[track_caller]
    pub fn map(&self, options: &str) -> Vec<MapLine> {
        let output = self.sh(&format!("perfmap-gen --no-save -o - {options}"));
        parse_map(&output.stdout)
    }

    /// A symbol's address, by nm.
    #[track_caller]
    pub fn address(&self, file: &str, symbol: &str) -> u64 {
        let line = self.sh(&format!("nm {file} | grep ' {symbol}$'")).stdout;
        parse_hex(line.split(' ').next().unwrap())
    }

    /// A symbol's address by llvm-nm, which also reads the files of other architectures.
    #[track_caller]
    pub fn foreign_address(&self, file: &str, symbol: &str) -> u64 {
        let command = format!("llvm-nm {file} | grep ' {symbol}$' | cut -c1-16 | tr -d '\\n'");
        parse_hex(&self.sh(&command).stdout)
    }
}
