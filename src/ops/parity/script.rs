//! What `perf script` calls each sample and its callers.

use super::Request;
use crate::env::Env;
use crate::error::{Context, Error, Result};
use crate::id::Pid;
use crate::mapping::CONTESTED;
use crate::profile::FxIndexSet;
use crate::stock_perf::launch;
use crate::text::{hex, printable, word};
use rustc_hash::FxHashMap;
use std::ffi::OsString;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

/// The names that perf has printed. An empty one is none.
#[derive(Default)]
pub(super) struct Names(FxIndexSet<String>);

impl Names {
    fn add(&mut self, name: &[u8]) -> u32 {
        let name = printable(if name == b"[unknown]" || name == CONTESTED.as_bytes() { b"" } else { name });
        self.0.get_index_of(&*name).unwrap_or_else(|| self.0.insert_full(name.into_owned()).0) as u32
    }

    pub fn get(&self, index: u32) -> &str {
        &self.0[index as usize]
    }
}

fn for_each_line(env: &Env, request: &Request, options: &[&str], mut each: impl FnMut(&[u8])) -> Result<()> {
    let mut arguments: Vec<OsString> =
        options.iter().chain(&["--force", "--ns", "--no-demangle"]).map(Into::into).collect();
    let files = [
        ("-i", Some(&request.input)),
        ("--vmlinux", request.kernel.vmlinux.as_ref()),
        ("--kallsyms", request.kernel.kallsyms.as_ref()),
    ];
    for (flag, path) in files {
        arguments.extend(path.iter().flat_map(|path| [flag.into(), path.into()]));
    }
    let mut command = launch::command(env, &[], "script", &arguments);
    let mut perf = launch::spawn(env, command.stdin(Stdio::null()).stdout(Stdio::piped()), None)?;
    let lines = perf.stdout.take().into_iter().flat_map(|out| BufReader::new(out).split(b'\n'));
    lines.map_while(std::result::Result::ok).for_each(|line| each(&line));
    match perf.wait().context(|| "cannot wait for perf".into())? {
        status if status.success() => Ok(()),
        status => Err(Error::new(format!("`perf script` failed ({status})"))
            .help("see its message above; set PERF to a perf that reads this file")),
    }
}

/// The thread and the time that a line starts with, and the rest of it.
fn thread_and_time(line: &[u8], timed: bool) -> Option<(Pid, u64, &[u8])> {
    let decimal = |digits: &[u8]| std::str::from_utf8(digits).ok()?.replace(['.', ':'], "").parse::<i64>().ok();
    let (tid, rest) = word(line.trim_ascii());
    let (time, rest) = if timed { word(rest) } else { (&b"-1"[..], rest) };
    Some((decimal(tid)? as Pid, decimal(time)? as u64, rest))
}

/// The name for each sample's thread, time and address.
pub(super) fn samples(
    env: &Env,
    request: &Request,
    timed: bool,
    names: &mut Names,
) -> Result<FxHashMap<(Pid, u64, u64), u32>> {
    let (fields, mut samples) = (if timed { "tid,time,ip,sym" } else { "tid,ip,sym" }, FxHashMap::default());
    for_each_line(env, request, &["--hide-call-graph", "-F", fields], |line| {
        let Some((tid, time, rest)) = thread_and_time(line, timed) else { return };
        let (addr, name) = word(rest);
        samples.extend(hex(addr).map(|addr| ((tid, time, addr), names.add(name))));
    })?;
    Ok(samples)
}

/// The names on the stack for each sample's thread and time, innermost first.
pub(super) fn stacks(env: &Env, request: &Request, names: &mut Names) -> Result<FxHashMap<(Pid, u64), Vec<u32>>> {
    let (mut stacks, mut sample) = (FxHashMap::<_, Vec<_>>::default(), None);
    let most = format!("--max-stack={}", crate::limits::FRAMES);
    for_each_line(env, request, &["--no-inline", &most, "-F", "tid,time,ip,sym"], |line| {
        let mut frame = line.trim_ascii();
        if !line.starts_with(b"\t") {
            let head = thread_and_time(line, true);
            (sample, frame) = (head.map(|(tid, time, _)| (tid, time)), head.unwrap_or_default().2);
            stacks.extend(sample.map(|sample| (sample, Vec::new())));
        }
        if let Some(stack) = sample.and_then(|sample| stacks.get_mut(&sample)).filter(|_| !frame.is_empty()) {
            stack.push(names.add(word(frame).1));
        }
    })?;
    Ok(stacks)
}
