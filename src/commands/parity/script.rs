//! Runs `perf script`, and collects the names that it prints for each sample and its callers.

use crate::base::addr::ProcessAddr;
use crate::base::error::{Context, Error, Result};
use crate::base::id::Pid;
use crate::base::limits;
use crate::base::mapping::CONTESTED;
use crate::base::text::{hex, printable, word};
use crate::capture::env::Env;
use crate::capture::evidence::kernel::KernelFlags;
use crate::inject::launch;
use crate::perfdata::sample::Sample;
use crate::report::profile::FxIndexSet;
use rustc_hash::FxHashMap;
use std::ffi::OsString;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Stdio;

/// The time of every sample in a recording that has no timestamps.
const NO_TIME: u64 = u64::MAX;

/// The position of a name in [`PerfNames`].
pub(super) type PerfNameId = u32;

/// The names that perf has printed, each stored once. Where perf has no name, the string is empty.
#[derive(Default)]
pub(super) struct PerfNames(FxIndexSet<String>);

impl PerfNames {
    fn add(&mut self, name: &[u8]) -> PerfNameId {
        let is_placeholder = name == b"[unknown]" || name == CONTESTED.as_bytes();
        let name = printable(if is_placeholder { b"" } else { name });
        let index = match self.0.get_index_of(&*name) {
            Some(index) => index,
            None => self.0.insert_full(name.into_owned()).0,
        };
        index as PerfNameId
    }

    pub fn get(&self, id: PerfNameId) -> &str {
        &self.0[id as usize]
    }
}

/// What matches a sample in perf's output with the one in the recording.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct ThreadAndTime {
    tid: Pid,
    time: u64,
}

/// perf's name for each sample.
pub(super) struct PerfSamples {
    has_times: bool,
    names: FxHashMap<(ThreadAndTime, ProcessAddr), PerfNameId>,
}

impl PerfSamples {
    /// `None` if perf did not print the sample.
    pub fn name_of(&self, sample: &Sample<'_>) -> Option<PerfNameId> {
        let key = ThreadAndTime {
            tid: sample.tid,
            time: if self.has_times { sample.time } else { NO_TIME },
        };
        self.names.get(&(key, sample.ip)).copied()
    }
}

/// perf's names for each sample's stack, innermost first.
pub(super) struct PerfStacks(FxHashMap<ThreadAndTime, Vec<PerfNameId>>);

impl PerfStacks {
    /// Empty if perf did not print the sample.
    pub fn stack_of(&self, sample: &Sample<'_>) -> &[PerfNameId] {
        let key = ThreadAndTime {
            tid: sample.tid,
            time: sample.time,
        };
        self.0.get(&key).map_or(&[], Vec::as_slice)
    }
}

pub(super) struct PerfScript<'a> {
    pub env: &'a Env,
    pub input: &'a Path,
    pub kernel: &'a KernelFlags,
}

impl PerfScript<'_> {
    /// perf prints one line for each sample: `TID TIME: ADDRESS NAME`.
    pub fn samples(&self, has_times: bool, names: &mut PerfNames) -> Result<PerfSamples> {
        let fields = if has_times {
            "tid,time,ip,sym"
        } else {
            "tid,ip,sym"
        };
        let mut samples = FxHashMap::default();
        self.for_each_line(&["--hide-call-graph", "-F", fields], |line| {
            let Some((key, frame)) = parse_sample_line(line, has_times) else {
                return;
            };
            let (addr, name) = word(frame);
            if let Some(addr) = hex(addr) {
                samples.insert((key, ProcessAddr(addr)), names.add(name));
            }
        })?;
        Ok(PerfSamples {
            has_times,
            names: samples,
        })
    }

    /// perf prints a line `TID TIME:` for each sample, and then a line `ADDRESS NAME` after a tab for each frame.
    /// A sample with no call chain has its one frame on the first line.
    pub fn stacks(&self, names: &mut PerfNames) -> Result<PerfStacks> {
        let max_stack = format!("--max-stack={}", limits::FRAMES);
        let options = ["--no-inline", &max_stack, "-F", "tid,time,ip,sym"];
        let mut stacks = FxHashMap::default();
        let mut current_sample = None;
        self.for_each_line(&options, |line| {
            let mut frame = line.trim_ascii();
            if !line.starts_with(b"\t") {
                let Some((key, rest)) = parse_sample_line(line, true) else {
                    current_sample = None;
                    return;
                };
                stacks.insert(key, Vec::new());
                current_sample = Some(key);
                frame = rest;
            }
            if !frame.is_empty()
                && let Some(key) = &current_sample
                && let Some(stack) = stacks.get_mut(key)
            {
                let (_addr, name) = word(frame);
                stack.push(names.add(name));
            }
        })?;
        Ok(PerfStacks(stacks))
    }

    fn for_each_line(&self, options: &[&str], mut each: impl FnMut(&[u8])) -> Result<()> {
        let mut command = launch::command(self.env, &[], "script", &self.arguments(options));
        command.stdin(Stdio::null()).stdout(Stdio::piped());
        let mut perf = launch::spawn(self.env, &mut command, None)?;
        if let Some(stdout) = perf.stdout.take() {
            for line in BufReader::new(stdout).split(b'\n') {
                let Ok(line) = line else { break };
                each(&line);
            }
        }
        let status = perf.wait().context(|| "cannot wait for perf".into())?;
        if !status.success() {
            return Err(Error::new(format!("`perf script` failed ({status})"))
                .help("see its message above; set PERF to a perf that reads this file"));
        }
        Ok(())
    }

    fn arguments(&self, options: &[&str]) -> Vec<OsString> {
        let mut arguments: Vec<OsString> = options.iter().map(OsString::from).collect();
        arguments.extend(["--force", "--ns", "--no-demangle"].map(OsString::from));
        arguments.extend(["-i".into(), self.input.into()]);
        if let Some(vmlinux) = &self.kernel.vmlinux {
            arguments.extend(["--vmlinux".into(), vmlinux.into()]);
        }
        if let Some(kallsyms) = &self.kernel.kallsyms {
            arguments.extend(["--kallsyms".into(), kallsyms.into()]);
        }
        arguments
    }
}

/// Splits a line into the thread and time that it starts with, and the rest.
fn parse_sample_line(line: &[u8], has_times: bool) -> Option<(ThreadAndTime, &[u8])> {
    let (tid, rest) = word(line.trim_ascii());
    // The tid is signed, since perf prints -1 for a thread that is exiting.
    let tid = parse_digits(tid)? as Pid;
    if !has_times {
        return Some((ThreadAndTime { tid, time: NO_TIME }, rest));
    }
    let (time, rest) = word(rest);
    let time = parse_digits(time)? as u64;
    Some((ThreadAndTime { tid, time }, rest))
}

/// Parses a number without its punctuation, which turns a time such as `12.000000345:` into nanoseconds.
fn parse_digits(text: &[u8]) -> Option<i64> {
    let text = std::str::from_utf8(text).ok()?;
    text.replace(['.', ':'], "").parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sample_s_line_starts_with_its_thread_and_time() {
        for (line, has_times, tid, time) in [
            ("  77 12.000000345: 4a0 main", true, 77, 12_000_000_345),
            ("  77 4a0 main", false, 77, NO_TIME),
            ("  -1 0.000000001: 4a0 main", true, Pid::MAX, 1),
        ] {
            assert_eq!(
                parse_sample_line(line.as_bytes(), has_times),
                Some((ThreadAndTime { tid, time }, &b"4a0 main"[..]))
            );
        }
        assert_eq!(parse_sample_line(b"", true), None);
    }
}
