//! `perfmap-gen --pid`: map files and snapshots of running processes, and the map of one file.

use super::binary_rows::{BinaryRow, BinaryRows};
use super::{Outcome, print_json};
use crate::base::addr::{ProcessAddr, Span};
use crate::base::error::{Context, Error, ErrorKind, Result};
use crate::base::id::{Pid, ProcessId};
use crate::base::log;
use crate::base::proof::Proof;
use crate::base::reason::Reason;
use crate::base::text::Name;
use crate::capture::env::Env;
use crate::capture::follow::{Follower, Followers, guests};
use crate::capture::locate::merged;
use crate::capture::map::{MapContent, MapState, WITHHELD};
use crate::capture::scan::{self, ProcessScan};
use crate::proc::select::Selector;
use crate::runtimes::Growing;
use crate::store::jit::Bookmark;
use crate::store::perf_map::{self, Access};
use crate::symbols::Binary;
use crate::symbols::elf::Elf;
use crate::symbols::mapped_binary::{MappedBinary, distinct};
use crate::sys::atomic::{OutputFile, is_same_file};
use crate::sys::fs::{Root, is_oversized};
use rayon::prelude::*;
use serde::Serialize;
use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// How many of a process's binaries are listed without `--verbose`.
const MOST_ROWS: usize = 8;

pub(crate) struct MapOptions {
    pub selector: Selector,
    pub output: Option<PathBuf>,
    pub access: Access,
    pub save: bool,
    pub merge: Vec<PathBuf>,
    pub json: bool,
    /// The options that `inject` must be given too, as typed.
    pub shared_options: String,
}

/// The `--merge` files, by the process that each belongs to.
type MergedLogs = BTreeMap<ProcessId, Vec<Growing>>;

/// What has become of one process's map.
#[derive(Serialize)]
struct ProcessMap {
    pid: Pid,
    comm: String,
    map: PathBuf,
    state: MapState,
    binaries: Vec<BinaryRow>,
}

#[derive(Serialize)]
struct MapSummary {
    processes: Vec<ProcessMap>,
    /// What to give to `perf record -p`.
    perf_pids: Vec<Pid>,
    needs_inject: bool,
    inject_command: String,
}

pub(crate) fn run(env: &Env, request: &MapOptions) -> Result<Outcome> {
    let is_one_process = request.selector.pids.len() == 1 && !request.selector.is_open();
    if request.output.is_some() && !is_one_process {
        return Err(Error::usage("-o takes the map of one process")
            .help("give one --pid, or leave out -o to write /tmp/perf-PID.map for each"));
    }
    let mut scans = scan::selected(env, &request.selector)?;
    let mut followers = Followers::of(&scans);
    let merged = assign_merged_logs(&scans, &request.merge)?;
    for scan in &mut scans {
        let more = merged.get(&scan.memory_owner()).map(Vec::as_slice);
        scan.jit = followers.names(scan, more.unwrap_or_default(), env.demangle);
        scan::add_saved_debug_files(env, scan);
    }
    let processes = save_and_publish(env, request, &scans, &mut followers, merged)?;

    let mut rows = processes.iter().flat_map(|process| &process.binaries);
    let summary = MapSummary {
        needs_inject: rows.any(BinaryRow::needs_inject),
        processes,
        perf_pids: scans.iter().map(|scan| scan.identity.id.pid).collect(),
        inject_command: format!(
            "perfmap-gen inject -i perf.data --in-place{}",
            request.shared_options
        ),
    };
    if request.json && !request.output.as_deref().is_some_and(OutputFile::is_stream) {
        print_json(&summary)?;
    } else {
        summary.tell();
    }
    Ok(Outcome::complete_if(
        summary.processes.iter().all(ProcessMap::is_complete),
    ))
}

/// Gives each `--merge` file to the one address space that has code where the file has names.
fn assign_merged_logs(scans: &[ProcessScan], files: &[PathBuf]) -> Result<MergedLogs> {
    let mut merged = MergedLogs::new();
    for path in files {
        let log = merged::given(path)?;
        let owners = guests::owners_by_address(log.to_log(), scans);
        let [owner] = owners[..] else {
            return Err(no_single_owner(path, &owners));
        };
        merged.entry(owner).or_default().push(log);
    }
    Ok(merged)
}

fn no_single_owner(path: &Path, owners: &[ProcessId]) -> Error {
    let pids: Vec<_> = owners.iter().map(|id| id.pid.to_string()).collect();
    let problem = if pids.is_empty() {
        "names no code that the process has mapped".into()
    } else {
        format!("fits pids {}", pids.join(", "))
    };
    Error::new(format!("{} {problem}", path.display()))
        .help("give --pid the stub that runs that program; `perfmap-gen explain` lists them")
}

/// Saves the snapshots, and then writes the maps.
///
/// Copying a large binary takes about as long as reading its symbols. So if any binary is new to the store, each
/// step has the work on the symbol tables run beside it. Otherwise no thread is started for that.
fn save_and_publish(
    env: &Env,
    request: &MapOptions,
    scans: &[ProcessScan],
    followers: &mut Followers,
    merged: MergedLogs,
) -> Result<Vec<ProcessMap>> {
    let binaries = distinct(scans.iter().flat_map(ProcessScan::binaries));
    let new: Vec<_> = binaries
        .iter()
        .filter(|mapped| env.is_new(&mapped.binary))
        .collect();
    let keep_tables = || {
        if request.save {
            env.keep_tables(&binaries);
        }
    };
    if new.is_empty() {
        save(env, request, scans, followers, merged)?;
        let published = publish_all(env, request, scans, followers, only_process(env, request));
        keep_tables();
        return published;
    }
    let read_tables = || {
        new.par_iter()
            .for_each(|mapped| _ = env.demangled_table(&mapped.binary))
    };
    let (saved, ()) = rayon::join(|| save(env, request, scans, followers, merged), read_tables);
    saved?;
    let only = only_process(env, request);
    let (published, ()) = rayon::join(
        || publish_all(env, request, scans, followers, only),
        keep_tables,
    );
    published
}

/// Saves the scans and the JIT logs in the store, unless the user said not to.
fn save(
    env: &Env,
    request: &MapOptions,
    scans: &[ProcessScan],
    followers: &mut Followers,
    merged: MergedLogs,
) -> Result<()> {
    if !request.save {
        return Ok(());
    }
    match env.store().and_then(|store| store.writer().map(drop)) {
        Ok(()) => {}
        // A sidecar with a read-only root still has use for the map.
        Err(error) if !env.store_was_given && error.kind != ErrorKind::NoSpace => {
            log::warn_error(
                &error.help("no snapshot is saved; give a writable --store, or --no-save"),
            );
            return Ok(());
        }
        Err(error) => return Err(error),
    }
    for scan in scans {
        // A scan after a recording is proof for it, even if it shows nothing new.
        scan::save(env, scan, true)?;
    }
    let store = env.store()?;
    for (owner, logs) in merged {
        for mut log in logs {
            let mut mark = Bookmark::default();
            if let Some(writer) = store.writer_with_room(&store.need_for_log(owner, &log, &mark))? {
                writer
                    .append(owner, &mut log, &mut mark)
                    .context(|| store.failure())?;
            }
        }
    }
    followers.save(env)
}

/// The process whose map `-o` is for. Its leader or its stubs may have been scanned with it.
fn only_process(env: &Env, request: &MapOptions) -> Option<ProcessId> {
    match (&request.output, request.selector.pids.first()) {
        (Some(_), Some(&pid)) => Some(env.proc.process(pid).ok()?.id),
        _ => None,
    }
}

fn publish_all(
    env: &Env,
    request: &MapOptions,
    scans: &[ProcessScan],
    followers: &Followers,
    only: Option<ProcessId>,
) -> Result<Vec<ProcessMap>> {
    let mut published = Vec::new();
    for scan in scans {
        let is_wanted = match only {
            Some(only) => scan.identity.id == only,
            None => scan.runs_code() || scans.len() == 1,
        };
        if is_wanted {
            published.push(publish(env, request, scan, followers)?);
        }
    }
    Ok(published)
}

fn publish(
    env: &Env,
    request: &MapOptions,
    scan: &ProcessScan,
    followers: &Followers,
) -> Result<ProcessMap> {
    let id = scan.identity.id;
    let content = MapContent::of(scan);
    let state = match &request.output {
        Some(path) => content.publish_at(env, path, Some(&scan.process), request.access)?,
        None => content.publish(env, id.pid, Some(&scan.process), request.access)?,
    };
    let is_there = matches!(state, MapState::Written | MapState::Unchanged);
    // While the process lives, a map in its container hides ours from perf.
    let is_hidden = scan.identity.foreign && followers.get(id).is_some_and(Follower::has_map);
    Ok(ProcessMap {
        pid: id.pid,
        comm: scan.identity.comm.to_string(),
        map: request
            .output
            .clone()
            .unwrap_or_else(|| perf_map::path(id.pid)),
        state,
        binaries: BinaryRows::of(scan, is_there && !is_hidden, env.locator.taken()).list,
    })
}

impl ProcessMap {
    /// Whether the row is anonymous code, and a JIT writes a map of its own for it.
    fn is_left_to_jit(&self, row: &BinaryRow) -> bool {
        row.reason == Some(Reason::Anonymous) && self.state == MapState::LeftAlone
    }

    /// Whether all its code has proven names in a map that is there.
    fn is_complete(&self) -> bool {
        self.binaries.iter().all(|row| {
            let is_named = row.is_proven() || self.is_left_to_jit(row);
            is_named && self.state != MapState::Withheld
        })
    }

    fn tell_state(&self) {
        let process = format!("pid {} ({})", self.pid, self.comm);
        let path = self.map.display();
        match self.state {
            MapState::Written => log::info(format!("{process}: wrote {path}")),
            MapState::Unchanged => log::info(format!("{process}: {path} is up to date")),
            MapState::LeftAlone => log::info(format!(
                "{process}: note: another program, such as a JIT, writes {path}; it is left as it is"
            )),
            MapState::Withheld => {
                log::warn(format!("{process}: {path} is not written: {WITHHELD}"))
            }
        }
    }

    /// Lists its binaries, the missing ones first. `told` has the lines that earlier processes have had.
    fn tell_binaries(&self, told: &mut HashSet<String>) {
        let mut rows = Vec::new();
        for row in &self.binaries {
            if !self.is_left_to_jit(row) && !row.is_label() && told.insert(row.summary()) {
                rows.push(row);
            }
        }
        rows.sort_by_key(|row| (row.reason.is_none(), !row.needs_inject()));
        for (index, row) in rows.iter().enumerate() {
            match row.reason {
                Some(reason) if reason != Reason::Anonymous => log::warn(row.summary()),
                _ if index < MOST_ROWS => log::info(format!("  {}", row.summary())),
                _ => log::debug(row.summary()),
            }
        }
        if rows.len() > MOST_ROWS {
            log::info(format!(
                "  and more: perfmap-gen explain --pid {}",
                self.pid
            ));
        }
    }
}

impl MapSummary {
    /// Says what was written, and how to run perf.
    fn tell(&self) {
        let mut told = HashSet::new();
        for process in &self.processes {
            process.tell_state();
            process.tell_binaries(&mut told);
        }
        let pids: Vec<_> = self.perf_pids.iter().map(Pid::to_string).collect();
        let pids = pids.join(",");
        if self.needs_inject {
            log::info("perf ignores the map for code that has a file, so record, then inject:");
            log::info(format!("  perf record -p {pids} -- sleep 5"));
            log::info(format!("  {}", self.inject_command));
        } else {
            log::info(format!("perf needs nothing more: perf record -p {pids}"));
        }
    }
}

/// Writes the map of one file, loaded with `bias` added to its addresses.
pub(crate) fn from_file(
    env: &Env,
    path: &Path,
    bias: u64,
    output: &Path,
    access: Access,
) -> Result<Outcome> {
    if is_same_file(path, output) {
        return Err(Error::usage("the map would replace the binary").help("give -o another name"));
    }
    let shown = path.display();
    let elf = Root::HOST
        .open(path)
        .and_then(Elf::parse)
        .context(|| format!("cannot use {shown}"))?;
    if is_oversized(&elf.blob) {
        let reason = Reason::TooLarge;
        return Err(Error::new(format!("{shown}: {reason}")).help(reason.advice()));
    }
    let name = Name::of_path(&std::path::absolute(path).unwrap_or(path.into()));
    let binary = env.locator.binary_on_host(elf.for_symbols(), &name);
    let content = code_segments(&binary, &name, bias)?;
    if content.0.is_empty() {
        return Err(Error::new(format!("{shown} has no executable segment"))
            .help("give a linked executable or shared library"));
    }
    if elf.has_fixed_address && bias != 0 {
        log::warn(format!(
            "{shown} is linked at a fixed address, where the load bias is 0"
        ));
    }
    content.publish_at(env, output, None, access)?;

    let has_no_functions = binary
        .shown_already()
        .is_some_and(|table| table.entries().is_empty());
    if has_no_functions {
        let next_step = Reason::NoSymbol.next_step(env.locator.taken());
        log::warn(format!("{shown}: no functions found; {next_step}"));
    } else if !OutputFile::is_stream(output) {
        log::info(format!("wrote {}", output.display()));
    }
    Ok(Outcome::complete_if(!has_no_functions))
}

/// A binary's code at this load bias. A segment that overlaps an earlier one is left out.
fn code_segments(binary: &Arc<Binary>, name: &Name, bias: u64) -> Result<MapContent> {
    let mut segments = Vec::new();
    for code in binary.elf().into_iter().flat_map(Elf::code) {
        let start = match code.addr.0.checked_add(bias) {
            Some(start) if start.checked_add(code.file_size).is_some() => ProcessAddr(start),
            _ => {
                let message = format!("--base {bias:#x} puts the code beyond the address space");
                return Err(Error::usage(message));
            }
        };
        // The map is of this file, and claims nothing about any process.
        let mapped = MappedBinary::new(
            binary.clone(),
            code.offset,
            name.clone(),
            "--binary",
            Proof::Content,
        );
        segments.push((Span::sized(start, code.file_size), mapped));
    }
    segments.sort_by_key(|(span, _)| *span);
    segments.dedup_by(|(next, _), (kept, _)| next.start < kept.end);
    Ok(MapContent(segments))
}
