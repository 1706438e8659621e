//! Looks at several processes.

use super::Observation;
use crate::env::Env;
use crate::error::{Error, ErrorKind, Result};
use crate::history::Identity;
use crate::id::ProcessId;
use crate::log;
use crate::mapping::DELETED;
use crate::process::Process;
use crate::process::gvisor::Sandbox;
use crate::process::select::Selector;
use rustc_hash::FxHashMap;

/// Looks at processes. Systrap's workers share their leader's memory, so that is looked at once.
#[derive(Default)]
pub(crate) struct Observer {
    leaders: FxHashMap<ProcessId, Observation>,
}

impl Observer {
    /// The process, after its leader if it has one that is new to this observer.
    pub fn observe(&mut self, env: &Env, process: &Process) -> Result<Vec<Observation>> {
        let leader = Sandbox::of_stub(process).and_then(|sandbox| sandbox.leader_of(process));
        let subject = leader.as_ref().unwrap_or(process);
        let mut seen = Vec::new();
        if !self.leaders.contains_key(&subject.id) {
            seen.push(Observation::of(env, subject)?);
            self.leaders.extend(
                seen.iter().filter(|seen| seen.identity.sentry.is_some()).map(|seen| (subject.id, seen.clone())),
            );
        }
        seen.extend(leader.and_then(|leader| Some(for_worker(self.leaders.get(&leader.id)?, process))));
        Ok(seen)
    }
}

fn for_worker(leader: &Observation, worker: &Process) -> Observation {
    let (id, nested_pids) = (worker.id, worker.nested_pids.clone());
    let identity = Identity { id, nested_pids, leader: Some(leader.identity.id), ..leader.identity.clone() };
    Observation { process: worker.clone(), identity, ..leader.clone() }
}

/// Says so if the process is a sentry whose guests cannot be seen.
pub(crate) fn warn_of_platform(process: &Process) {
    if let Some(platform) = Sandbox::of_sentry(process).and_then(|sandbox| sandbox.platform_without_stubs()) {
        log::warn(format!(
            "this sandbox uses gVisor's {platform} platform, where guest code has no mappings on the host: only the sentry \
             can be named. Use --platform=systrap to profile the guest",
        ));
    }
}

/// Observes the selected processes. One that the user gave by pid must be there to the end.
pub(crate) fn selected(env: &Env, selector: &Selector) -> Result<Vec<Observation>> {
    let (mut observer, mut all, mut first_failure) = (Observer::default(), Vec::new(), None);
    let given: Vec<_> =
        selector.pids.iter().map(|&pid| env.proc.process(pid).map(|process| process.id)).collect::<Result<_>>()?;
    for process in selector.running(&env.proc, false)? {
        warn_of_platform(&process);
        let seen = observer.observe(env, &process);
        match seen
            .and_then(|seen| if seen.iter().any(|seen| seen.exited) { Err(process.exited_error()) } else { Ok(seen) })
        {
            Ok(seen) => all.extend(seen),
            Err(error) if given.contains(&process.id) => return Err(error),
            Err(error) if error.kind == ErrorKind::NoProcess => {}
            Err(error) => _ = first_failure.get_or_insert(error),
        }
    }
    match first_failure {
        Some(error) if all.is_empty() => return Err(error),
        Some(error) => log::setback(&error.detail("it is skipped, with any others like it")),
        None if all.is_empty() => {
            return Err(Error::new("no running process is selected")
                .help("check the selector; `perfmap-gen watch` waits for processes to appear"));
        }
        None => {}
    }
    // A sentry's own binary is the least likely one to have been meant.
    let guests_first =
        all.iter().filter(|seen| seen.identity.sentry.is_some()).chain(&all).flat_map(|seen| &seen.regions);
    let running = guests_first.filter_map(|region| match &region.outcome {
        Ok(placed) => placed.identity(),
        Err(miss) => Some((region.mapping.name.without_suffix(DELETED), miss.mapped()?)),
    });
    let subject = given.first().map_or("a selected process".into(), |id| format!("pid {}", id.pid));
    env.locator.hints.check_matched(&subject, &running.collect::<Vec<_>>())?;
    Ok(all)
}
