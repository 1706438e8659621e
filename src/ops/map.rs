//! `perfmap-gen --pid`: map files and snapshots of running processes.

use super::rows::{Row, Rows};
use super::{Outcome, print_json};
use crate::addr::{ElfAddr, ProcessAddr, Span};
use crate::elf::Elf;
use crate::env::Env;
use crate::error::{Context, Error, ErrorKind, Result};
use crate::follow::Followers;
use crate::id::{Pid, ProcessId};
use crate::jit::{Code, Growing, Scope};
use crate::locate::{Surroundings, merged};
use crate::log;
use crate::observe::{self, Observation};
use crate::placement::{Placement, distinct};
use crate::process::select::Selector;
use crate::proof::Proof;
use crate::reason::Reason;
use crate::recording::timeline::LATEST;
use crate::stock_perf::map::{MapContent, MapState};
use crate::store::perf_map::{self, Access};
use crate::symbols::DebugFiles;
use crate::sys::atomic::{Output, is_same_file};
use crate::sys::fs::Root;
use crate::text::Name;
use rayon::prelude::*;
use serde::Serialize;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

pub(crate) struct Request {
    pub selector: Selector,
    pub output: Option<PathBuf>,
    pub access: Access,
    pub save: bool,
    pub merge: Vec<PathBuf>,
    pub json: bool,
    /// The options that `inject` must be given too, as typed.
    pub shared_options: String,
}

#[derive(Serialize)]
struct Mapped {
    pid: Pid,
    comm: String,
    map: PathBuf,
    state: MapState,
    binaries: Vec<Row>,
}

#[derive(Serialize)]
struct Summary {
    processes: Vec<Mapped>,
    /// What to give to `perf record -p`.
    perf_pids: Vec<Pid>,
    needs_inject: bool,
    inject_command: String,
}

/// Gives each `--merge` file to the one address space that has code where the file has names.
fn merge(all: &[Observation], files: &[PathBuf]) -> Result<BTreeMap<ProcessId, Vec<Growing>>> {
    let mut merged = BTreeMap::<_, Vec<_>>::new();
    for path in files {
        let log = merged::given(path)?;
        let table = Code::new(vec![log.to_log()], &Scope::NOW, None).map(|code| code.table(LATEST)).unwrap_or_default();
        let named = |seen: &Observation| -> usize {
            let spans = seen
                .regions
                .iter()
                .map(|region| Span::sized(ElfAddr(region.mapping.span.start.0), region.mapping.span.len()));
            spans.map(|span| table.within(span).len()).sum()
        };
        // The sentry has its own program at the address of any static guest.
        let has_guests = all.iter().any(|seen| seen.identity.sentry.is_some());
        let eligible =
            all.iter().filter(|seen| seen.identity.leader.is_none() && seen.identity.sentry.is_some() == has_guests);
        let scores: Vec<_> = eligible.map(|seen| (named(seen), seen.identity.id)).collect();
        let most = scores.iter().map(|(score, _)| *score).max().filter(|&most| most > 0);
        let best: Vec<_> = scores.iter().filter(|(score, _)| Some(*score) == most).map(|(_, id)| *id).collect();
        let [owner] = best[..] else {
            let pids: Vec<_> = best.iter().map(|id| id.pid.to_string()).collect();
            let problem = if pids.is_empty() {
                "names no code that the process has mapped".into()
            } else {
                format!("fits pids {}", pids.join(", "))
            };
            return Err(Error::new(format!("{} {problem}", path.display()))
                .help("give --pid the stub that runs that program; `perfmap-gen explain` lists them"));
        };
        merged.entry(owner).or_default().push(log);
    }
    Ok(merged)
}

fn save(
    env: &Env,
    all: &[Observation],
    followers: &mut Followers,
    merged: BTreeMap<ProcessId, Vec<Growing>>,
) -> Result<()> {
    match env.store().and_then(|store| store.writer().map(drop)) {
        // A sidecar with a read-only root still has use for the map.
        Err(error) if !env.store_was_given && error.kind != ErrorKind::NoSpace => {
            log::setback(&error.help("no snapshot is saved; give a writable --store, or --no-save"));
            Ok(())
        }
        result => {
            result.and_then(|()| all.iter().try_for_each(|seen| observe::save(env, seen, false).map(drop)))?;
            let (store, writer) = (env.store()?, env.store()?.writer()?);
            for (owner, logs) in merged {
                let append = |mut log| writer.append(owner, &mut log, &mut Default::default());
                logs.into_iter().try_for_each(append).context(|| store.failure())?;
            }
            followers.save(env)
        }
    }
}

pub(crate) fn run(env: &Env, request: &Request) -> Result<Outcome> {
    if request.output.is_some() && (request.selector.pids.len() != 1 || request.selector.is_open()) {
        return Err(Error::usage("-o takes the map of one process")
            .help("give one --pid, or leave out -o to write /tmp/perf-PID.map for each"));
    }
    let mut all = observe::selected(env, &request.selector)?;
    let (mut followers, merged) = (Followers::of(&all), merge(&all, &request.merge)?);
    for seen in &mut all {
        let more = merged.get(&seen.identity.leader.unwrap_or(seen.identity.id));
        seen.jit = followers.names(seen, more.map_or(&[], |logs| logs), env.demangle);
    }
    let placements = distinct(all.iter().flat_map(Observation::placements));
    let new: Vec<_> = placements.iter().filter(|placed| env.is_new(&placed.binary)).collect();
    let save = || if request.save { save(env, &all, &mut followers, merged) } else { Ok(()) };
    // Copying a large binary takes about as long as reading its symbols.
    if new.is_empty() {
        save()
    } else {
        rayon::join(save, || new.par_iter().for_each(|placed| _ = env.shown(&placed.binary))).0
    }?;

    let only = request
        .output
        .as_ref()
        .and_then(|_| env.proc.process(*request.selector.pids.first()?).ok())
        .map(|process| process.id);
    let wanted =
        |seen: &&Observation| only.map_or_else(|| seen.runs_code() || all.len() == 1, |only| seen.identity.id == only);
    let publish = |seen: &Observation| {
        let usual = perf_map::path(seen.identity.id.pid);
        let map = request.output.clone().unwrap_or(usual.clone());
        let state =
            MapContent::of(seen).publish(env, &map, Some(&seen.process).filter(|_| map == usual), request.access)?;
        // While it lives, a map in its container hides ours from perf.
        let hidden =
            seen.identity.foreign && followers.0.get(&seen.identity.id).is_some_and(|follower| follower.has_map());
        let binaries = Rows::of(seen, state != MapState::LeftAlone && !hidden, env.locator.taken()).list;
        Ok(Mapped { pid: seen.identity.id.pid, comm: seen.identity.comm.to_string(), map, state, binaries })
    };
    let keep_tables = || {
        if request.save {
            env.keep_tables(&placements)
        }
    };
    let publish_all = || all.iter().filter(wanted).map(publish).collect::<Result<Vec<_>>>();
    let processes =
        if new.is_empty() { (publish_all(), keep_tables()) } else { rayon::join(publish_all, keep_tables) }.0?;

    let summary = Summary {
        needs_inject: processes.iter().flat_map(|mapped| &mapped.binaries).any(Row::needs_inject),
        processes,
        perf_pids: all.iter().map(|seen| seen.identity.id.pid).collect(),
        inject_command: format!("perfmap-gen inject -i perf.data --in-place{}", request.shared_options),
    };
    if request.json && !request.output.as_deref().is_some_and(Output::is_stream) {
        print_json(&summary)?;
    } else {
        tell(&summary);
    }
    let rows = summary.processes.iter().flat_map(|mapped| mapped.binaries.iter().map(move |row| (row, mapped.state)));
    Ok(Outcome::complete_if({ rows }.all(|(row, state)| {
        row.reason.is_none() || (row.reason == Some(Reason::Anonymous) && state == MapState::LeftAlone)
    })))
}

fn tell(summary: &Summary) {
    const MOST_ROWS: usize = 8;
    let mut told = std::collections::HashSet::new();
    for Mapped { pid, comm, map, state, binaries } in &summary.processes {
        log::info(match state {
            MapState::Written => format!("pid {pid} ({comm}): wrote {}", map.display()),
            MapState::Unchanged => format!("pid {pid} ({comm}): {} is up to date", map.display()),
            MapState::LeftAlone => format!(
                "pid {pid} ({comm}): note: another program, such as a JIT, writes {}; it is left as it is",
                map.display()
            ),
        });
        let jit_s = |row: &Row| row.reason == Some(Reason::Anonymous) && *state == MapState::LeftAlone;
        let mut rows: Vec<_> =
            binaries.iter().filter(|row| !jit_s(row) && !row.is_label() && told.insert(row.summary())).collect();
        rows.sort_by_key(|row| (row.reason.is_none(), !row.needs_inject()));
        for (index, row) in rows.iter().enumerate() {
            match row.reason {
                Some(reason) if reason != Reason::Anonymous => log::warn(row.summary()),
                _ if index < MOST_ROWS => log::info(format!("  {}", row.summary())),
                _ => log::debug(row.summary()),
            }
        }
        if rows.len() > MOST_ROWS {
            log::info(format!("  and more: perfmap-gen explain --pid {pid}"));
        }
    }
    let pids: Vec<_> = summary.perf_pids.iter().map(Pid::to_string).collect();
    if summary.needs_inject {
        log::info("perf ignores the map for code that has a file, so record, then inject:");
        log::info(format!("  perf record -p {} -- sleep 5", pids.join(",")));
        log::info(format!("  {}", summary.inject_command));
    } else {
        log::info(format!("perf needs nothing more: perf record -p {}", pids.join(",")));
    }
}

/// The map of one file, loaded with `bias` added to its addresses.
pub(crate) fn from_file(env: &Env, path: &Path, bias: u64, output: &Path, access: Access) -> Result<Outcome> {
    if is_same_file(path, output) {
        return Err(Error::usage("the map would replace the binary").help("give -o another name"));
    }
    let elf = Root::HOST.open(path).and_then(Elf::parse).context(|| format!("cannot use {}", path.display()))?;
    if crate::sys::fs::is_oversized(&elf.blob) {
        return Err(Error::new(format!("{}: {}", path.display(), Reason::TooLarge)).help(Reason::TooLarge.advice()));
    }
    let name = Name::of_path(&std::path::absolute(path).unwrap_or(path.into()));
    let binary = env.locator.binary(elf.for_symbols(), &name, &Surroundings::default(), DebugFiles::default());
    let segments = binary.elf().into_iter().flat_map(Elf::code).map(|code| {
        let start = code.addr.0.checked_add(bias).filter(|start| start.checked_add(code.file_size).is_some());
        let start =
            start.ok_or_else(|| Error::usage(format!("--base {bias:#x} puts the code beyond the address space")))?;
        let placed: Placement =
            Placement::new(binary.clone(), code.offset, name.clone(), "--binary", Proof::Unverified);
        Ok((Span::sized(ProcessAddr(start), code.file_size), placed))
    });
    let mut code = segments.collect::<Result<Vec<_>>>()?;
    code.sort_by_key(|(span, _)| *span);
    code.dedup_by(|next, kept| next.0.start < kept.0.end);
    if code.is_empty() {
        return Err(Error::new(format!("{} has no executable segment", path.display()))
            .help("give a linked executable or shared library"));
    }
    if elf.fixed && bias != 0 {
        log::warn(format!("{} is linked at a fixed address, where the load bias is 0", path.display()));
    }
    MapContent(code).publish(env, output, None, access)?;
    let complete = binary.shown_already().is_none_or(|table| !table.entries().is_empty());
    if !complete {
        log::warn(format!(
            "{}: no functions found; {}",
            path.display(),
            Reason::NoSymbol.next_step(env.locator.taken())
        ));
    } else if !Output::is_stream(output) {
        log::info(format!("wrote {}", output.display()));
    }
    Ok(Outcome::complete_if(complete))
}
