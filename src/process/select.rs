//! Which processes the user means.

use super::cgroup::Cgroup;
use super::gvisor::Sandbox;
use super::procfs::{Numbering, Proc, Slot};
use super::wanted::Wanted;
use super::{Process, container};
use crate::error::{Error, Result};
use crate::id::{Container, Pid};
use crate::log;
use crate::text::{Name, printable};
use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

/// A process is selected if any field selects it.
#[derive(Clone, Default)]
pub(crate) struct Selector {
    pub pids: Vec<Pid>,
    pub cgroups: Vec<Cgroup>,
    pub wanted: Wanted,
    pub runtime_roots: Vec<PathBuf>,
    pub names: Vec<regex_lite::Regex>,
    pub all: bool,
}

/// The wanted containers that are listed, each with its first process.
pub(crate) type Chosen = Vec<(Container, Option<Process>)>;

fn everyone(proc: &Arc<Proc>) -> impl Iterator<Item = Process> {
    proc.slots().into_iter().filter_map(|slot| proc.at(slot).ok())
}

impl Selector {
    /// Whether it takes more than following the given pids to find the processes.
    pub fn is_open(&self) -> bool {
        self.all || !(self.cgroups.is_empty() && self.wanted.is_empty() && self.names.is_empty())
    }

    pub fn is_empty(&self) -> bool {
        self.pids.is_empty() && !self.is_open()
    }

    /// Whether the process is selected for what it is, apart from its pid and its ancestors.
    pub fn matches(&self, process: &Process, chosen: &Chosen) -> bool {
        let named = |pattern: &regex_lite::Regex| {
            let program = process.arguments().first().map(Name::base);
            [Some(process.comm.clone()), program].iter().flatten().any(|name| pattern.is_match(&printable(name)))
        };
        // One that is not listed yet, or never will be, is known by its ID.
        let is_wanted = |own: Container| {
            chosen.iter().any(|(container, _)| container.id == own.id)
                || (chosen.is_empty() && !self.wanted.among(&[own]).is_empty())
        };
        let ours = process.id.pid == std::process::id() && process.proc.numbering != Numbering::Given;
        !ours
            && (self.all
                || self.names.iter().any(named)
                || self.cgroups.iter().any(|cgroup| cgroup.holds(process))
                || (!self.wanted.is_empty() && container::of(process).is_some_and(is_wanted)))
    }

    /// The containers that are listed as running and, if `thorough`, those that only their processes give away.
    fn containers(&self, proc: &Arc<Proc>, thorough: bool) -> Vec<Container> {
        let listed = container::list(proc, &self.runtime_roots);
        let running = listed.iter().filter(|listed| listed.first.is_some()).map(|listed| listed.container.clone());
        let mut all: Vec<_> = running
            .chain(thorough.then(|| everyone(proc)).into_iter().flatten().filter_map(|process| container::of(&process)))
            .collect();
        all.sort();
        all.dedup_by(|a, b| a.id == b.id);
        all
    }

    fn choose(&self, proc: &Arc<Proc>, all: &[Container]) -> Chosen {
        let listed = container::list(proc, &self.runtime_roots);
        let first = |container: &Container| {
            let id = listed.iter().find(|listed| listed.container.id == container.id)?.first?;
            proc.process(id.pid).ok().filter(|process| process.id == id)
        };
        self.wanted.among(all).into_iter().map(|container| (container.clone(), first(container))).collect()
    }

    pub fn chosen(&self, proc: &Arc<Proc>) -> Chosen {
        if self.wanted.is_empty() { Vec::new() } else { self.choose(proc, &self.containers(proc, false)) }
    }

    /// The members of the selected cgroups: cheaper than asking every process.
    pub fn cgroup_members(&self, proc: &Proc) -> Vec<Slot> {
        let ours = proc.numbering != Numbering::Given;
        self.cgroups.iter().filter(|_| ours).flat_map(Cgroup::members).filter_map(|pid| proc.slot_of(pid)).collect()
    }

    /// The selected processes, with the stubs of each sentry and, if asked, the descendants of each pid.
    pub fn list(&self, proc: &Arc<Proc>, descendants: bool) -> Result<Vec<Process>> {
        let (mut found, mut chosen) = (Vec::new(), Vec::new());
        let mut add = |process: Process, descendants: bool| {
            let below =
                if descendants || Sandbox::of_sentry(&process).is_some() { process.descendants() } else { Vec::new() };
            found.extend([process].into_iter().chain(below));
        };
        for &pid in &self.pids {
            add(proc.process(pid)?, descendants);
        }
        if !self.wanted.is_empty() || !self.runtime_roots.is_empty() {
            let all = self.containers(proc, !self.wanted.is_empty());
            self.wanted.check_clear(&all)?;
            chosen = self.choose(proc, &all);
        }
        chosen.iter().filter_map(|(_, first)| first.clone()).for_each(|first| add(first, true));
        if self.is_open() {
            everyone(proc).filter(|process| self.matches(process, &chosen)).for_each(|process| add(process, false));
        }
        let mut seen = BTreeSet::new();
        found.retain(|process| seen.insert(process.id));
        Ok(found)
    }

    /// What to say of the containers and pods that are not there.
    pub fn missing(&self, proc: &Arc<Proc>) -> Option<Error> {
        let all = (!self.wanted.is_empty()).then(|| self.containers(proc, true))?;
        self.wanted.check_found(&all, "running").err()
    }

    /// The same as [`Self::list`], for a command that needs something to work on now.
    pub fn running(&self, proc: &Arc<Proc>, descendants: bool) -> Result<Vec<Process>> {
        const HELP: &str = "check the selector; `perfmap-gen watch` waits for processes to appear";
        let found = self.list(proc, descendants)?;
        match self.missing(proc) {
            Some(error) if found.is_empty() => {
                let help = "a container is listed only to root or its owner, and --runtime-root adds a runtime's own state folder";
                return Err(error.detail("so no running process is selected").help(help));
            }
            Some(error) => log::setback(&error),
            None if found.is_empty() => return Err(Error::new("no running process is selected").help(HELP)),
            None => {}
        }
        Ok(found)
    }

    /// The folders of cgroups that have all the selected processes and no others, if there are such.
    /// Sampling those covers a process that an engine starts later.
    pub fn as_cgroups(&self, processes: &[Process]) -> Option<Vec<PathBuf>> {
        if self.all || !self.pids.is_empty() || !self.names.is_empty() || self.is_empty() {
            return None;
        }
        let mut folders = self.cgroups.iter().map(Cgroup::sampled_folder).collect::<Option<Vec<_>>>()?;
        let mut covered: BTreeSet<_> = self.cgroups.iter().flat_map(Cgroup::members).collect();
        for process in processes.iter().filter(|_| !self.wanted.is_empty()) {
            if covered.contains(&process.id.pid) || !process.is_alive() {
                continue;
            }
            // What has come since, and a sandbox's gofers, belong to the containers too.
            let ids: BTreeSet<_> = processes.iter().filter_map(container::of).map(|container| container.id).collect();
            let belongs = |pid: &Pid| {
                let is_own = |other: Process| {
                    Sandbox::is_gofer(&other) || container::of(&other).is_some_and(|own| ids.contains(&own.id))
                };
                processes.iter().any(|known| known.id.pid == *pid)
                    || process.proc.process(*pid).map_or(*pid != 0, is_own)
            };
            let mut exclusive =
                Cgroup::around(process).into_iter().take_while(|cgroup| cgroup.members().iter().all(belongs));
            // Not one above, which a later container may join.
            let is_container = |cgroup: &Cgroup| {
                cgroup.sampled_folder().is_some_and(|folder| {
                    ids.iter().any(|id| folder.file_name().is_some_and(|name| name.to_string_lossy().contains(id)))
                })
            };
            let nearest = exclusive.next()?;
            let cgroup = if is_container(&nearest) { nearest } else { exclusive.find(is_container).unwrap_or(nearest) };
            covered.extend(cgroup.members());
            folders.push(cgroup.sampled_folder()?);
        }
        Some(folders).filter(|folders| !folders.is_empty())
    }
}
