//! Scans several processes.

use super::process_scan::ProcessScan;
use super::unbacked::SlowWork;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::id::ProcessId;
use crate::base::log;
use crate::base::mapping::DELETED;
use crate::base::text::Name;
use crate::capture::env::Env;
use crate::proc::Process;
use crate::proc::gvisor::Sandbox;
use crate::proc::select::Selector;
use crate::resolve::snapshot::{Identity, Region};
use rustc_hash::FxHashMap;
use std::collections::hash_map::Entry;

/// Scans processes. Systrap's workers share their leader's memory, so that is scanned once.
#[derive(Default)]
pub(crate) struct Scanner {
    /// The scans of gVisor stubs so far, any of which may turn out to be a leader.
    stubs: FxHashMap<ProcessId, ProcessScan>,
    slow_work: SlowWork,
}

impl Scanner {
    /// A scanner that never takes long, and whose scans may be [partial](ProcessScan::is_partial).
    pub fn quick() -> Self {
        Self {
            slow_work: SlowWork::Skip,
            ..Self::default()
        }
    }

    /// A scan of the process, after one of its leader if it has one that is new to this scanner.
    pub fn scan(&mut self, env: &Env, process: &Process) -> Result<Vec<ProcessScan>> {
        let leader = Sandbox::of_stub(process).and_then(|sandbox| sandbox.leader_of(process));
        let memory_owner = leader.as_ref().unwrap_or(process);
        let mut scans = Vec::new();
        if let Entry::Vacant(entry) = self.stubs.entry(memory_owner.id) {
            let scan = ProcessScan::with(env, memory_owner, self.slow_work)?;
            if scan.identity.sentry.is_some() {
                entry.insert(scan.clone());
            }
            scans.push(scan);
        }
        if let Some(leader) = leader
            && let Some(leader_scan) = self.stubs.get(&leader.id)
        {
            scans.push(for_worker(leader_scan, process));
        }
        Ok(scans)
    }

    /// The same, but it fails if the process exits during the scan.
    fn scan_whole(&mut self, env: &Env, process: &Process) -> Result<Vec<ProcessScan>> {
        let scans = self.scan(env, process)?;
        if scans.iter().any(|scan| scan.exited) {
            return Err(process.exited_error());
        }
        Ok(scans)
    }
}

/// A leader's scan, as that of one of its workers.
fn for_worker(leader: &ProcessScan, worker: &Process) -> ProcessScan {
    let identity = Identity {
        id: worker.id,
        nested_pids: worker.nested_pids.clone(),
        leader: Some(leader.identity.id),
        ..leader.identity.clone()
    };
    ProcessScan {
        process: worker.clone(),
        identity,
        ..leader.clone()
    }
}

/// Warns if the process is a sentry whose guests cannot be seen.
pub(crate) fn warn_of_platform(process: &Process) {
    if let Some(sandbox) = Sandbox::of_sentry(process)
        && let Some(platform) = sandbox.platform_without_stubs()
    {
        log::warn(format!(
            "this sandbox uses gVisor's {platform} platform, where guest code has no mappings on the host: \
             only the sentry can be named. Use --platform=systrap to profile the guest",
        ));
    }
}

/// Scans the selected processes. One that the user gave by pid must be there to the end.
pub(crate) fn selected(env: &Env, selector: &Selector) -> Result<Vec<ProcessScan>> {
    let mut given = Vec::new();
    for &pid in &selector.pids {
        given.push(env.proc.process(pid)?.id);
    }
    let mut scanner = Scanner::default();
    let mut scans = Vec::new();
    let mut first_failure = None;
    for process in selector.running(&env.proc, false)? {
        warn_of_platform(&process);
        match scanner.scan_whole(env, &process) {
            Ok(more) => scans.extend(more),
            Err(error) if given.contains(&process.id) => return Err(error),
            Err(error) if error.kind == ErrorKind::NoProcess => {}
            Err(error) => _ = first_failure.get_or_insert(error),
        }
    }
    match first_failure {
        Some(error) if scans.is_empty() => return Err(error),
        Some(error) => log::warn_error(&error.detail("it is skipped, with any others like it")),
        None if scans.is_empty() => {
            return Err(Error::new("no running process is selected")
                .help("check the selector; `perfmap-gen watch` waits for processes to appear"));
        }
        None => {}
    }
    let subject = match given.first() {
        Some(id) => format!("pid {}", id.pid),
        None => "a selected process".into(),
    };
    env.locator
        .hints
        .check_matched(&subject, &running_binaries(&scans))?;
    Ok(scans)
}

/// The path and identity of each mapped binary. The guests' come first, since a sentry's own binary is the least
/// likely one for the user to have meant.
fn running_binaries(scans: &[ProcessScan]) -> Vec<(Name, String)> {
    let guests = scans.iter().filter(|scan| scan.identity.sentry.is_some());
    let mut binaries = Vec::new();
    for scan in guests.chain(scans) {
        binaries.extend(scan.regions.iter().filter_map(path_and_identity));
    }
    binaries
}

fn path_and_identity(region: &Region) -> Option<(Name, String)> {
    match &region.outcome {
        Ok(mapped) => mapped.identity(),
        Err(miss) => Some((region.mapping.name.without_suffix(DELETED), miss.mapped()?)),
    }
}
