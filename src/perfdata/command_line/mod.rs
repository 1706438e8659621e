//! perf's command line, as the wrapper is given it and as a recording's header has it.
//!
//! [`arguments`] parses one, by what [`options`] knows of each of perf's commands.

pub(crate) mod arguments;
pub(crate) mod options;

use arguments::Arguments;
use options::{
    CONTROL, CPU, MEM_RECORD, MMAP_PAGES, NO_INHERIT, OVERWRITE, PER_THREAD, RECORD,
    TAIL_SYNTHESIZE, TID,
};

/// From this version on, perf records the mappings that are made on every processor, even with `-C`.
const TRACKS_ALL_CPUS: (u32, u32) = (6, 7);

/// What the command line in a recording's header says about the records that it may lack.
#[derive(Clone, Copy, Default)]
pub(super) struct NotedOptions {
    pub miss_mappings: bool,
    pub sizes_buffers: bool,
}

impl NotedOptions {
    pub fn of(words: &[String], version: Option<&str>) -> Self {
        let Some(command) = words.iter().position(|word| word == "record") else {
            return Self::default();
        };
        let grammar = match &words[..command] {
            [.., suite] if suite == "mem" => &MEM_RECORD,
            _ => &RECORD,
        };
        let words = words[command + 1..].iter().map(Into::into).collect();
        let arguments = Arguments::parse(words, grammar);
        Self {
            miss_mappings: misses_mappings(&arguments, version),
            sizes_buffers: arguments.has(MMAP_PAGES),
        }
    }
}

/// Whether a perf with these `arguments` may have missed a mapping without counting a loss.
///
/// | Option | The mappings that perf misses |
/// |---|---|
/// | `-t`, `--per-thread`, `--no-inherit` | Those that another thread makes |
/// | `-C` | Those that are made on another processor |
/// | `--control` | Those that are made while the events are disabled |
/// | `--overwrite`, `--tail-synthesize` | Those that had gone by the end |
fn misses_mappings(arguments: &Arguments, version: Option<&str>) -> bool {
    let tracks_all_cpus = version.and_then(major_and_minor) >= Some(TRACKS_ALL_CPUS);
    arguments.has_any(&[
        TID,
        PER_THREAD,
        NO_INHERIT,
        CONTROL,
        OVERWRITE,
        TAIL_SYNTHESIZE,
    ]) || (arguments.has(CPU) && !tracks_all_cpus)
}

fn major_and_minor(version: &str) -> Option<(u32, u32)> {
    let mut numbers = version.split('.');
    let major = numbers.next()?.parse().ok()?;
    let minor = numbers.next()?.parse().ok()?;
    Some((major, minor))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_perf_s_own_options_can_make_it_miss_mappings() {
        for (line, version, expected) in [
            ("perf record -g -p 7", "6.1.1", false),
            ("perf record -gt 7", "6.1.1", true),
            ("perf record make -C src -t", "6.1.1", false),
            ("perf record -C 1 -a", "6.1.1", true),
            ("perf record -C 1 -a", "6.12.3", false),
            ("perf record --control=fifo:ctl ls", "7.3.8", true),
            ("perf sched record --tail-synth", "7.3.8", true),
            ("perf mem record -t load ls", "7.3.8", false),
        ] {
            let words: Vec<String> = line.split(' ').map(Into::into).collect();
            let options = NotedOptions::of(&words, Some(version));
            assert_eq!(options.miss_mappings, expected, "{line}");
        }
    }

    #[test]
    fn only_perf_s_own_option_sizes_its_buffers() {
        for (line, expected) in [("perf record -gm4 ls", true), ("perf record ls -m", false)] {
            let words: Vec<String> = line.split(' ').map(Into::into).collect();
            assert_eq!(NotedOptions::of(&words, None).sizes_buffers, expected);
        }
    }
}
