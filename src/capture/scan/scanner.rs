//! The steps of one scan, in their order.

use super::files::FileFinder;
use super::markers;
use super::process_scan::ProcessScan;
use super::unbacked::{self, Matched, SlowWork};
use crate::base::addr::{ProcessAddr, Span, containing};
use crate::base::error::Result;
use crate::base::id::Container;
use crate::base::mapping::{Backing, Mapping, is_jit_marker};
use crate::base::proof::Proof;
use crate::base::reason::{Miss, Reason};
use crate::base::scan::Scan;
use crate::capture::env::Env;
use crate::capture::locate::Surroundings;
use crate::proc::gvisor::Sandbox;
use crate::proc::{Process, container};
use crate::resolve::snapshot::{Identity, Region};
use crate::runtimes::runtime::{Runtime, omits_code};
use crate::store::perf_map;
use crate::symbols::elf::Elf;
use crate::symbols::mapped_binary::MappedBinary;
use crate::sys::{clock, fs};

/// How many forks back a process's JIT code is traced.
const MOST_ANCESTORS: usize = 4;
/// How many of a guest's mapped files are opened to find its container.
const MOST_OPENED_FOR_CONTAINER: usize = 8;

impl ProcessScan {
    pub fn of(env: &Env, process: &Process) -> Result<Self> {
        Self::with(env, process, SlowWork::Do)
    }

    pub(super) fn with(env: &Env, process: &Process, slow_work: SlowWork) -> Result<Self> {
        let before = process.mappings()?;
        let mut scan = scan_mappings(env, process, &before, slow_work);
        // An exec during the scan takes the old program's memory away. The vDSO then moves, and we scan again.
        if scan.regions.iter().any(has_failed)
            && let Ok(after) = process.mappings()
            && vdso_span(&after) != vdso_span(&before)
        {
            return Ok(scan_mappings(env, process, &after, slow_work));
        }
        forget_swapped_files(&mut scan);
        Ok(scan)
    }
}

fn has_failed(region: &Region) -> bool {
    region.outcome.is_err() && region.mapping.backing() != Backing::Anonymous
}

fn vdso_span(mappings: &[Mapping]) -> Option<Span<ProcessAddr>> {
    let vdso = mappings
        .iter()
        .find(|mapping| mapping.backing() == Backing::Vdso)?;
    Some(vdso.span)
}

/// Gives up on each file that was recognized by what its process had in memory, if that mapping has gone since the
/// scan read the process's maps. The memory may have been that of the next file at the same address.
fn forget_swapped_files(scan: &mut ProcessScan) {
    if !scan.regions.iter().any(is_file_proven_by_memory) {
        return;
    }
    // A process that has ended has swapped nothing.
    let Ok(now) = scan.process.mappings() else {
        return;
    };
    for region in &mut scan.regions {
        if !is_file_proven_by_memory(region) {
            continue;
        }
        let current = containing(&now, region.mapping.span.start, |mapping| mapping.span);
        if current.is_none_or(|current| current.inode != region.mapping.inode)
            || may_be_overwritten(&scan.process, region, &scan.scan)
        {
            region.outcome = Err(Reason::Unobserved.into());
        }
    }
}

/// A library that is closed, overwritten and opened again has the same mapping as before. A scan that meets its file half
/// written goes by the memory, and so finds the next library there, at the file's own offset.
fn may_be_overwritten(process: &Process, region: &Region, scan: &Scan) -> bool {
    let is_whole_file =
        |mapped: &MappedBinary| mapped.times.is_none() && mapped.offset == region.mapping.offset;
    if !region.outcome.as_ref().is_ok_and(is_whole_file) {
        return false;
    }
    let file = process.open_link(Process::mapping_link(region.mapping.span));
    let stamp = file.ok().and_then(|file| file.stamp());
    stamp.is_some_and(|stamp| clock::of_file_at_latest(stamp.changed) > scan.time)
}

fn is_file_proven_by_memory(region: &Region) -> bool {
    let Ok(mapped) = &region.outcome else {
        return false;
    };
    region.mapping.backing() == Backing::File
        && !matches!(mapped.proof, Proof::Handle | Proof::Inode)
}

/// Scans a process whose maps have just been read.
fn scan_mappings(
    env: &Env,
    process: &Process,
    mappings: &[Mapping],
    slow_work: SlowWork,
) -> ProcessScan {
    let time = clock::now();
    let wall = clock::wall();
    let around = Surroundings::of(process);
    let mut finder = FileFinder::new(env, process, &around, mappings);
    let Classified {
        mut regions,
        unbacked,
        markers,
    } = classify(&mut finder);

    let Matched {
        regions: mut matched,
        is_partial,
    } = unbacked::match_content(&mut finder, &regions, unbacked, slow_work);
    let has_matched_content = matched.iter().any(|region| region.outcome.is_ok());
    let is_alive = if has_matched_content {
        // What was read from memory counts only if the mapping was the same before and after.
        let after = process.mappings();
        let current = after.as_deref().unwrap_or_default();
        matched.retain(|region| is_still_mapped(&region.mapping, current));
        after.is_ok()
    } else {
        process.link("exe").is_some() || process.mappings().is_ok()
    };
    regions.append(&mut matched);
    regions.sort_by_key(|region| region.mapping.span);

    let moment = Scan {
        time,
        perf_offset: if has_matched_content {
            clock::perf_offset()
        } else {
            None
        },
        vdso_base: vdso_base(mappings, &around),
        wall: Some(wall),
        ..Scan::default()
    };
    let container = match &around.sandbox {
        Some(sandbox) => {
            let container = guest_container(sandbox, process, mappings, &regions);
            label_programs(&mut regions, &container);
            Some(container)
        }
        None => container::of(process),
    };
    let mut scan = ProcessScan {
        process: process.clone(),
        identity: identify(process, &around, container),
        scan: moment,
        regions,
        markers,
        has_map: has_own_map(process),
        jit: None,
        exited: !is_alive,
        is_partial,
    };
    if scan.may_have_jit() {
        match &around.sandbox {
            Some(sandbox) => scan.identity.guest_command = Some(sandbox.command()),
            None => describe_jit(&mut scan),
        }
    }
    scan
}

/// A process's executable mappings, by what is left to do with each.
#[derive(Default)]
struct Classified {
    /// Those that have their binary, or the final reason why they have none.
    regions: Vec<Region>,
    /// Those that may still be recognized by their bytes, each with the reason to give if it is not.
    unbacked: Vec<(Mapping, Miss)>,
    /// Those that announce a jitdump.
    markers: Vec<Mapping>,
}

fn classify(finder: &mut FileFinder<'_>) -> Classified {
    // The sentry has a copy of the stub code too.
    let is_gvisor = finder.around.sandbox.is_some() || Sandbox::of_sentry(finder.process).is_some();
    let mut classified = Classified::default();
    for mapping in finder.mappings.iter().filter(|mapping| mapping.executable) {
        if is_jit_marker(&mapping.name) {
            classified.markers.push(mapping.clone());
            continue;
        }
        let backing = mapping.backing();
        let outcome = if is_gvisor
            && let Some(label) = MappedBinary::of_gvisor(backing, mapping.span.start)
        {
            Ok(label)
        } else {
            match backing {
                Backing::Kernel => continue,
                Backing::Vdso => finder.vdso(mapping),
                Backing::File => finder.file(mapping),
                Backing::Anonymous => Err(Reason::Anonymous.into()),
                Backing::Pool => Err(Reason::SandboxOnly.into()),
            }
        };
        let mapping = mapping.clone();
        match outcome {
            Err(miss)
                if miss.reason == Reason::NotElf
                    && markers::has_jitdump(finder.process, &mapping) =>
            {
                classified.markers.push(mapping);
            }
            Err(miss) if backing != Backing::File || miss.reason == Reason::NotElf => {
                classified.unbacked.push((mapping, miss));
            }
            outcome => classified.regions.push(Region { mapping, outcome }),
        }
    }
    classified
}

/// Whether `mapping` is one of `current`, or a part of one.
fn is_still_mapped(mapping: &Mapping, current: &[Mapping]) -> bool {
    let Some(whole) = containing(current, mapping.span.start, |other| other.span) else {
        return false;
    };
    whole.span.covers(mapping.span) && whole.part(mapping.span) == *mapping
}

/// The address of the vDSO. A gVisor stub has none, and the address of its stub code serves instead.
fn vdso_base(mappings: &[Mapping], around: &Surroundings) -> Option<ProcessAddr> {
    let backing = match around.sandbox {
        Some(_) => Backing::Anonymous,
        None => Backing::Vdso,
    };
    let first = mappings
        .iter()
        .find(|mapping| mapping.executable && mapping.backing() == backing)?;
    Some(first.span.start)
}

/// Finds a guest's container by the gofer that serves its files. A file is opened only if those before it did not tell.
fn guest_container(
    sandbox: &Sandbox,
    stub: &Process,
    mappings: &[Mapping],
    regions: &[Region],
) -> Container {
    let mapped_files = mappings
        .iter()
        .filter(|mapping| mapping.backing() == Backing::File)
        .take(MOST_OPENED_FOR_CONTAINER)
        .filter_map(|mapping| stub.open_link(Process::mapping_link(mapping.span)).ok());
    let found_files = regions
        .iter()
        .filter_map(|region| region.outcome.as_ref().ok()?.elf())
        .map(|elf| elf.blob.clone());
    let states = mapped_files
        .chain(found_files)
        .filter_map(|file| fs::state(&file));
    sandbox.container_with(states.map(|state| state.mount))
}

/// Notes a guest's container with its program.
fn label_programs(regions: &mut [Region], container: &Container) {
    for region in regions {
        if let Ok(mapped) = &mut region.outcome
            && mapped.elf().is_some_and(Elf::is_program)
        {
            mapped.container = Some(container.clone().into());
        }
    }
}

fn identify(process: &Process, around: &Surroundings, container: Option<Container>) -> Identity {
    let mut identity = Identity {
        id: process.id,
        nested_pids: process.nested_pids.clone(),
        comm: process.comm.clone(),
        foreign: around.is_foreign(),
        ..Identity::default()
    };
    if let Some(container) = container {
        identity.container = Some(container.id);
        identity.container_name = container.name;
        identity.pod = container.pod;
    }
    if let Some(sandbox) = &around.sandbox {
        identity.sentry = Some(sandbox.sentry.id);
        identity.leader = sandbox.leader_of(process).map(|leader| leader.id);
    }
    identity
}

/// Whether the map under a process's pid in its own /tmp is neither ours nor an earlier process's.
fn has_own_map(process: &Process) -> bool {
    let path = perf_map::path(process.own_pid());
    let Ok(map) = process.root().and_then(|root| root.open(&path)) else {
        return false;
    };
    map.stamp()
        .is_some_and(|stamp| perf_map::is_log_of(stamp, process))
}

/// Notes whom the process may have inherited JIT code from, and what its runtime was asked to list.
fn describe_jit(scan: &mut ProcessScan) {
    let ancestors = std::iter::successors(scan.process.original(), Process::original);
    scan.identity.ancestors = ancestors
        .take(MOST_ANCESTORS)
        .map(|ancestor| ancestor.id)
        .collect();
    scan.identity.is_forked = scan.process.is_forked();
    scan.identity.lists_code = !scan.markers.is_empty();
    if let Some(runtime) = scan.runtime() {
        let settings = scan.process.settings();
        scan.identity.lists_code |= runtime.is_asked(&settings);
        scan.identity.omits_code = omits_code(&settings);
    }
    // Listing the children costs a read for each thread, and only an unknown runtime's names depend on it.
    if !scan.runtime().is_some_and(Runtime::lists_promptly) {
        scan.identity.has_forks = scan.process.has_forks();
    }
}
