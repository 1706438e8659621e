//! The commands of perf that observe running processes, and so can be given our selectors.

use crate::capture::env::Env;
use crate::inject::launch;
use crate::perfdata::command_line::arguments::Arguments;
use crate::perfdata::command_line::options::{
    C2C_RECORD, Grammar, INPUT, MEM_RECORD, RECORD, STAT, SUITE, SYNTH, TOP, TRACE,
};
use std::ffi::{OsStr, OsString};
use std::process::Command;

/// What a command does, as far as that decides how it is limited to a selection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tool {
    Record,
    /// The `record` of `lock`, `mem`, `c2c` or `trace`, which runs `perf record` with events of its own choice.
    PresetRecord,
    /// `sched record`, which does the same for the whole machine.
    SchedRecord,
    Top,
    Stat,
    Trace,
}

/// A command line of perf.
///
/// ```text
/// perf  --no-pager  mem   -t load record  -g -- sleep 5
///       global      name  lead            arguments
/// ```
pub(super) struct Invocation {
    pub tool: Tool,
    pub global: Vec<OsString>,
    name: OsString,
    lead: Vec<OsString>,
    pub arguments: Arguments,
}

impl Invocation {
    /// `words` are those after the command's name. It is `None` for a command that observes no running process.
    pub fn parse(global: &[OsString], name: &OsStr, words: &[OsString]) -> Option<Self> {
        let form = Form::of(name.to_str()?, words)?;
        let (lead, rest) = words.split_at(form.lead_length);
        let mut arguments = Arguments::parse(rest.to_vec(), form.grammar);
        if name == "lock" && !arguments.has(SYNTH) {
            // `lock record` would leave out the mappings of running processes, whose callers then have no names.
            arguments.set(SYNTH, "all".as_ref());
        }
        Some(Self {
            tool: form.tool,
            global: global.to_vec(),
            name: name.to_owned(),
            lead: lead.to_vec(),
            arguments,
        })
    }

    pub fn command(&self, env: &Env) -> Command {
        let words = [&self.lead, self.arguments.words()].concat();
        launch::command(env, &self.global, &self.name, &words)
    }
}

/// How the words after a command's name are to be read.
struct Form {
    tool: Tool,
    /// How many of them there are up to the end of the subcommand.
    lead_length: usize,
    /// The grammar of the others.
    grammar: &'static Grammar,
}

impl Form {
    fn of(name: &str, words: &[OsString]) -> Option<Self> {
        match name {
            "record" => Some(Self::plain(Tool::Record, &RECORD)),
            "top" => Some(Self::plain(Tool::Top, &TOP)),
            "stat" => Self::of_stat(words),
            "trace" => Self::of_trace(words),
            "sched" => Self::of_suite(words, Tool::SchedRecord, &RECORD),
            "lock" => Self::of_suite(words, Tool::PresetRecord, &RECORD),
            "mem" => Self::of_suite(words, Tool::PresetRecord, &MEM_RECORD),
            "c2c" => Self::of_suite(words, Tool::PresetRecord, &C2C_RECORD),
            _ => None,
        }
    }

    fn plain(tool: Tool, grammar: &'static Grammar) -> Self {
        Self {
            tool,
            lead_length: 0,
            grammar,
        }
    }

    fn of_suite(words: &[OsString], tool: Tool, grammar: &'static Grammar) -> Option<Self> {
        let arguments = Arguments::parse(words.to_vec(), &SUITE);
        Some(Self {
            tool,
            lead_length: end_of_subcommand(&arguments, "record")?,
            grammar,
        })
    }

    /// `stat record` counts as `stat` does, and saves only the counts.
    fn of_stat(words: &[OsString]) -> Option<Self> {
        let arguments = Arguments::parse(words.to_vec(), &STAT);
        if end_of_subcommand(&arguments, "report").is_some() {
            return None;
        }
        Some(Self {
            tool: Tool::Stat,
            lead_length: end_of_subcommand(&arguments, "record").unwrap_or(0),
            grammar: &STAT,
        })
    }

    /// Unlike the other commands, `trace` takes no abbreviation of `record`.
    fn of_trace(words: &[OsString]) -> Option<Self> {
        let arguments = Arguments::parse(words.to_vec(), &TRACE);
        if let Some(position) = arguments.workload
            && words[position] == "record"
        {
            return Some(Self {
                tool: Tool::PresetRecord,
                lead_length: position + 1,
                grammar: &RECORD,
            });
        }
        if arguments.has(INPUT) {
            return None;
        }
        Some(Self::plain(Tool::Trace, &TRACE))
    }
}

/// The position after the first word that is no option, if that word is `subcommand` or at least three letters of it.
fn end_of_subcommand(arguments: &Arguments, subcommand: &str) -> Option<usize> {
    let position = arguments.workload?;
    let word = arguments.words()[position].to_str()?;
    (word.len() >= 3 && subcommand.starts_with(word)).then_some(position + 1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::perfdata::command_line::options::{PID, UID};

    fn parse(line: &str) -> Option<Invocation> {
        let words: Vec<OsString> = line.split(' ').map(Into::into).collect();
        Invocation::parse(&[], &words[0], &words[1..])
    }

    #[test]
    fn a_subcommand_is_found_behind_its_command_s_options() {
        for (line, tool, lead) in [
            ("record -o record", Tool::Record, ""),
            ("sched -v rec -g", Tool::SchedRecord, "-v rec"),
            (
                "lock --vmlinux v record",
                Tool::PresetRecord,
                "--vmlinux v record",
            ),
            (
                "mem -t load record ls",
                Tool::PresetRecord,
                "-t load record",
            ),
            ("trace -F all record", Tool::PresetRecord, "-F all record"),
            ("trace --summary rec", Tool::Trace, ""),
            ("stat -x , record ls", Tool::Stat, "-x , record"),
            ("stat -o report ls", Tool::Stat, ""),
        ] {
            let perf = parse(line).unwrap();
            assert_eq!(perf.tool, tool, "{line}");
            assert_eq!(perf.lead.join(" ".as_ref()), lead, "{line}");
        }
    }

    #[test]
    fn a_command_that_reads_a_recording_observes_nothing() {
        for line in [
            "report",
            "sched -i record latency",
            "c2c report",
            "stat rep",
            "trace -i perf.data",
            "mem",
        ] {
            assert!(parse(line).is_none(), "{line}");
        }
    }

    #[test]
    fn some_letters_mean_something_else_to_mem_and_c2c() {
        for line in ["mem record -p -t load ls", "c2c record -u -l 50 -k ls"] {
            let arguments = parse(line).unwrap().arguments;
            assert!(!arguments.has_any(&[PID, UID]), "{line}");
            assert_eq!(arguments.words()[arguments.workload.unwrap()], "ls");
        }
        assert!(parse("c2c record -p 7").unwrap().arguments.has(PID));
    }
}
