//! `perfmap-gen perf`: stock perf, with names.

mod arguments;
mod canned;
mod record;
mod top;

use super::Outcome;
use crate::env::{Env, Settings};
use crate::error::{Context, Error, Result};
use crate::evidence;
use crate::id::Pid;
use crate::log;
use crate::process::Process;
use crate::process::cgroup::Cgroup;
use crate::process::gvisor::Sandbox;
use crate::process::select::Selector;
use crate::recording::Recording;
use crate::stock_perf::{self, Prepared, Route, launch};
use crate::sys::atomic::cannot_write;
use crate::sys::scratch::Scratch;
use arguments::{Arguments, OwnOptions};
use std::ffi::{OsStr, OsString};
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

const PID: [&str; 2] = ["p", "pid"];
const CGROUP: [&str; 2] = ["G", "cgroup"];

/// Without a file name, perf uses this stream if it is a pipe.
fn is_pipe(stream: BorrowedFd<'_>) -> bool {
    rustix::fs::fstat(stream).is_ok_and(|stat| rustix::fs::FileType::from_raw_mode(stat.st_mode).is_fifo())
}

/// Turns our selector into perf's own options, and returns the processes that it selects.
fn select(env: &Env, selector: &Selector, arguments: &mut Arguments) -> Result<Vec<Process>> {
    if selector.is_empty() {
        return Ok(Vec::new());
    } else if [PID, ["t", "tid"], ["u", "uid"], CGROUP].into_iter().any(|option| arguments.has(option)) {
        return Err(Error::usage("both perfmap-gen and perf are given a target")
            .help("give the selectors before perf's command, or perf's -p, -t, -u or -G after it"));
    }
    let processes = super::targets::processes(env, selector, true)?;
    let cgroups = super::targets::cgroups(selector, &processes);
    match cgroups.and_then(|all| all.iter().map(|(path, _)| Cgroup::name_for_perf(path)).collect::<Option<Vec<_>>>()) {
        _ if selector.all => arguments.add(["--all-cpus".into()]),
        Some(cgroups) => arguments.limit_to(&cgroups),
        None => {
            let pids: Vec<_> = processes.iter().map(|process| process.id.pid.to_string()).collect();
            arguments.set(PID, Some(pids.join(",").as_ref()));
            return Ok(Vec::new());
        }
    }
    processes.iter().for_each(crate::observe::warn_of_platform);
    Ok(processes)
}

/// The processes that `-p` and `-t` name. A sentry in `-p` gets its stubs added, there too.
fn targets(env: &Env, arguments: &mut Arguments) -> Vec<Process> {
    let open = |pids: Vec<Pid>| pids.into_iter().filter_map(|pid| env.proc.process(pid).ok()).collect::<Vec<_>>();
    let (mut pids, mut processes) = (arguments.pids(PID), open(arguments.pids(PID)));
    let sandboxes: Vec<_> = processes.iter().filter_map(Sandbox::of_sentry).collect();
    processes.iter().for_each(crate::observe::warn_of_platform);
    let stubs: Vec<_> =
        sandboxes.iter().flat_map(Sandbox::settled_stubs).filter(|stub| !pids.contains(&stub.id.pid)).collect();
    if !stubs.is_empty() {
        pids.extend(stubs.iter().map(|stub| stub.id.pid));
        arguments.set(PID, Some(pids.iter().map(Pid::to_string).collect::<Vec<_>>().join(",").as_ref()));
    }
    processes.extend(stubs.into_iter().chain(open(arguments.pids(["t", "tid"]))));
    processes
}

/// Runs a command that reads a recording on a fixed copy of it.
fn read(settings: &Settings, mut own: Vec<OsString>, subcommand: &OsStr, mut arguments: Arguments) -> Result<Outcome> {
    const INPUT: [&str; 2] = ["i", "input"];
    const SYMFS: [&str; 2] = ["", "symfs"];
    let mut settings = settings.clone();
    // perf would look for it inside a live container, and would move its cache there.
    settings.flags.symfs.extend(arguments.value(SYMFS).map(PathBuf::from));
    arguments.set(SYMFS, None);
    let env = Env::new(&settings)?;
    let default = if is_pipe(rustix::stdio::stdin()) { "-" } else { "perf.data" };
    let mut input = PathBuf::from(arguments.value(INPUT).unwrap_or(default.as_ref()));
    let (place, mut scratch) = (std::env::temp_dir(), Vec::new());
    let mut new_folder = || {
        let folder = Scratch::new(&place).context(|| cannot_write(&place))?;
        let path = folder.path().to_owned();
        scratch.push(folder);
        Ok::<_, Error>(path)
    };
    // perf has its own words for a missing file, and may be asked only for its help.
    if input.exists() || input == Path::new("-") {
        let (recording, session) = Recording::open(&input)?;
        let replay = evidence::replay(&env, session);
        let Prepared { edits, summary, .. } = stock_perf::prepare(&env, &recording, &replay, Route::Cache)?;
        evidence::check_named_files(&env, &replay)?;
        if !edits.is_empty() || !input.is_file() || !recording.parts.iter().all(|(_, part)| part.is_finished()) {
            input = new_folder()?.join("perf.data");
            stock_perf::write::to(&recording, &edits, &input)?;
            arguments.set(INPUT, Some(input.as_os_str()));
        }
        if !summary.is_complete() {
            summary.tell(&recording.name);
        }
    }
    if subcommand == "script" && is_short_for("report", arguments.operand.as_deref()) {
        let perf = launch::command(&env, &own, "--exec-path", &[]);
        own.push(canned::exec_path(&new_folder()?, perf, &input)?);
    }
    launch::run(&env, &mut launch::command(&env, &own, subcommand, arguments.words()), None).map(Outcome::Like)
}

/// `perf script` takes the first three letters of `record` and `report`, or more.
fn is_short_for(whole: &str, word: Option<&OsStr>) -> bool {
    word.and_then(OsStr::to_str).is_some_and(|word| word.len() > 2 && whole.starts_with(word))
}

/// Whether `perf script` reads a recording, and does not make one.
fn script_reads(arguments: &Arguments) -> bool {
    let operand = arguments.operand.as_deref();
    let is_file = |word: &OsStr| Path::new(word).extension().is_some_and(|end| end == "py" || end == "pl");
    operand.is_none_or(is_file) || is_short_for("report", operand) || arguments.has(["s", "script"])
}

/// The commands and options with which perf shows no function's name.
const NAMELESS: &str = "bench buildid-cache buildid-list check config evlist help list stat test version \
                        -h --help -v -vv --version --exec-path --html-path --list-cmds --list-opts";

pub(crate) fn run(settings: &Settings, selector: Selector, mut words: Vec<OsString>) -> Result<Outcome> {
    let OwnOptions { words: own, cache } = OwnOptions::take(&mut words);
    let settings = &Settings { buildid_dir: cache.or(settings.buildid_dir.clone()), ..settings.clone() };
    let Some((subcommand, words)) = words.split_first() else {
        return Err(Error::usage("perf is given no command").help("add record, top, report, script or annotate"));
    };
    let parsed = |grammar| Arguments::parse(words.to_vec(), grammar);
    match &*subcommand.to_string_lossy() {
        "record" => record::run(&Env::new(settings)?, selector, &own, parsed(&arguments::RECORD)),
        "top" => top::run(&Env::new(settings)?, &selector, &own, parsed(&arguments::TOP)),
        _ if !selector.is_empty() => Err(Error::usage("selectors work with `perf record` and `perf top`")
            .help("to filter a recording by container or pod, use `perfmap-gen report --container` or `--pod`")),
        "report" | "annotate" => read(settings, own, subcommand, parsed(&arguments::READ)),
        "script" if script_reads(&parsed(&arguments::SCRIPT)) => {
            read(settings, own, subcommand, parsed(&arguments::SCRIPT))
        }
        other => {
            if !NAMELESS.split(' ').any(|known| known == other) {
                let operand = parsed(&arguments::SCRIPT).operand.filter(|_| other == "script");
                log::warn(format!(
                    "perfmap-gen does not understand `perf {other}{}`, so it runs unchanged and gains no names; \
                     run `perfmap-gen inject --in-place` on a recording before perf reads it",
                    operand.map(|word| format!(" {}", word.display())).unwrap_or_default()
                ));
            }
            let env = Env::new(settings)?;
            launch::run(&env, &mut launch::command(&env, &own, subcommand, words), None).map(Outcome::Like)
        }
    }
}
