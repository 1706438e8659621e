//! Which processes the user means.

use super::cgroup::Cgroup;
use super::container;
use super::gvisor::Sandbox;
use super::process::Process;
use super::procfs::{Numbering, Proc, Slot};
use super::wanted::WantedContainers;
use crate::base::error::{Error, Result};
use crate::base::id::{Container, Pid};
use crate::base::log;
use crate::base::text::{Name, printable};
use regex_lite::Regex;
use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

/// The options that select processes. A process is selected if any of them selects it.
#[derive(Clone, Default)]
pub(crate) struct Selector {
    pub pids: Vec<Pid>,
    pub cgroups: Vec<Cgroup>,
    pub wanted: WantedContainers,
    /// More directories in which runtimes list their containers.
    pub runtime_roots: Vec<PathBuf>,
    pub names: Vec<Regex>,
    pub all: bool,
}

/// The wanted containers that were found, each with its first process if an engine lists that.
pub(crate) type Chosen = Vec<(Container, Option<Process>)>;

impl Selector {
    /// Whether it takes more than following the given pids to find the processes.
    pub fn is_open(&self) -> bool {
        self.all || !self.cgroups.is_empty() || !self.wanted.is_empty() || !self.names.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        self.pids.is_empty() && !self.is_open()
    }

    /// Whether the process is selected for what it is, apart from its pid and its ancestors.
    pub fn matches(&self, process: &Process, chosen: &Chosen) -> bool {
        if is_our_own(process) {
            return false;
        }
        self.all
            || self.names.iter().any(|pattern| is_called(process, pattern))
            || self.cgroups.iter().any(|cgroup| cgroup.holds(process))
            || self.is_in_wanted_container(process, chosen)
    }

    fn is_in_wanted_container(&self, process: &Process, chosen: &Chosen) -> bool {
        if self.wanted.is_empty() {
            return false;
        }
        let Some(own) = container::of(process) else {
            return false;
        };
        if chosen.is_empty() {
            // A container that is not listed yet, or never will be, is still known by its ID.
            return !self.wanted.among(&[own]).is_empty();
        }
        chosen.iter().any(|(container, _)| container.id == own.id)
    }

    /// The containers that the engines list as running, sorted by ID.
    fn listed_containers(&self, proc: &Arc<Proc>) -> Vec<Container> {
        let mut running = Vec::new();
        for listed in container::list(proc, &self.runtime_roots).iter() {
            if listed.first.is_some() {
                running.push(listed.container.clone());
            }
        }
        sorted_and_distinct(running)
    }

    /// The listed containers, and those that only their processes give away. This reads every process.
    fn all_containers(&self, proc: &Arc<Proc>) -> Vec<Container> {
        let mut all = self.listed_containers(proc);
        for process in proc.processes() {
            all.extend(container::of(&process));
        }
        sorted_and_distinct(all)
    }

    fn choose_among(&self, proc: &Arc<Proc>, containers: &[Container]) -> Chosen {
        let listed = container::list(proc, &self.runtime_roots);
        let mut chosen = Vec::new();
        for wanted in self.wanted.among(containers) {
            let entry = listed
                .iter()
                .find(|listed| listed.container.id == wanted.id);
            let first = entry.and_then(|entry| proc.running(entry.first?));
            chosen.push((wanted.clone(), first));
        }
        chosen
    }

    /// The wanted containers among those that the engines list.
    pub fn chosen(&self, proc: &Arc<Proc>) -> Chosen {
        if self.wanted.is_empty() {
            return Vec::new();
        }
        self.choose_among(proc, &self.listed_containers(proc))
    }

    /// The members of the selected cgroups. Reading those is cheaper than asking every process.
    pub fn cgroup_members(&self, proc: &Proc) -> Vec<Slot> {
        // A cgroup lists its members by the pids of our own namespace.
        if proc.numbering == Numbering::Given {
            return Vec::new();
        }
        let members = self.cgroups.iter().flat_map(Cgroup::members);
        members.filter_map(|pid| proc.slot_of(pid)).collect()
    }

    /// The selected processes, with the stubs of each sentry and, if asked, the descendants of each pid.
    pub fn list(&self, proc: &Arc<Proc>, descendants: bool) -> Result<Vec<Process>> {
        let mut found = Vec::new();
        for &pid in &self.pids {
            let process = proc.process(pid)?;
            if descendants {
                add_with_descendants(&mut found, process);
            } else {
                add_with_stubs(&mut found, process);
            }
        }
        let chosen = self.choose_unambiguously(proc)?;
        for (_, first) in &chosen {
            if let Some(first) = first {
                add_with_descendants(&mut found, first.clone());
            }
        }
        if self.is_open() {
            for process in proc.processes() {
                if self.matches(&process, &chosen) {
                    add_with_stubs(&mut found, process);
                }
            }
        }
        let mut seen = BTreeSet::new();
        found.retain(|process| seen.insert(process.id));
        Ok(found)
    }

    /// The wanted containers among all that run. It fails if a name or an ID could mean several.
    fn choose_unambiguously(&self, proc: &Arc<Proc>) -> Result<Chosen> {
        if self.wanted.is_empty() {
            // The index remembers these directories, and finds the names of each process's container there later.
            if !self.runtime_roots.is_empty() {
                container::list(proc, &self.runtime_roots);
            }
            return Ok(Vec::new());
        }
        let all = self.all_containers(proc);
        self.wanted.check_unambiguous(&all)?;
        Ok(self.choose_among(proc, &all))
    }

    /// What to say of the containers and pods that are not there.
    pub fn missing(&self, proc: &Arc<Proc>) -> Option<Error> {
        if self.wanted.is_empty() {
            return None;
        }
        self.wanted
            .check_found(&self.all_containers(proc), "running")
            .err()
    }

    /// What to say of each `--name` and `--cgroup` that matches none of these processes.
    pub fn unmatched(&self, processes: &[Process]) -> Vec<Error> {
        let mut warnings = Vec::new();
        for pattern in &self.names {
            if !processes.iter().any(|process| is_called(process, pattern)) {
                let warning = Error::new(format!("--name {pattern} matches no running process"));
                warnings.push(warning.help(
                    "it is compared with each comm and program name, as `ps -eo comm,args` shows",
                ));
            }
        }
        for cgroup in &self.cgroups {
            if !processes.iter().any(|process| cgroup.holds(process)) {
                warnings.push(Error::new(format!(
                    "--cgroup {cgroup} has no running process"
                )));
            }
        }
        warnings
    }

    /// The same as [`Self::list`], for a command that needs something to work on now.
    pub fn running(&self, proc: &Arc<Proc>, descendants: bool) -> Result<Vec<Process>> {
        let found = self.list(proc, descendants)?;
        match self.missing(proc) {
            Some(error) if found.is_empty() => {
                let help = "a container is listed only to root or its owner, and --runtime-root adds a runtime's own state directory";
                return Err(error.help(help));
            }
            None if found.is_empty() => {
                let help = "check the selector; `perfmap-gen watch` waits for processes to appear";
                return Err(Error::new("no running process is selected").help(help));
            }
            Some(error) => log::warn_error(&error),
            None => {}
        }
        Ok(found)
    }

    /// The directories of cgroups that have all the selected processes and no others, if there are such.
    /// Sampling those covers a process that an engine starts later.
    pub fn as_cgroups(&self, processes: &[Process]) -> Option<Vec<PathBuf>> {
        if self.all || !self.pids.is_empty() || !self.names.is_empty() || self.is_empty() {
            return None;
        }
        let mut directories = Vec::new();
        for cgroup in &self.cgroups {
            directories.push(cgroup.sampled_directory()?);
        }
        if !self.wanted.is_empty() {
            let mut covered: BTreeSet<_> = self.cgroups.iter().flat_map(Cgroup::members).collect();
            for process in processes {
                if covered.contains(&process.id.pid) || !process.is_alive() {
                    continue;
                }
                let cgroup = SelectedContainers::of(processes).cgroup_around(process)?;
                covered.extend(cgroup.members());
                directories.push(cgroup.sampled_directory()?);
            }
        }
        if directories.is_empty() {
            return None;
        }
        // An event on a cgroup covers those below it too, whose samples would then be taken twice.
        directories.sort();
        directories.dedup_by(|inner, outer| inner.starts_with(outer));
        Some(directories)
    }
}

/// The selected processes, and the IDs of their containers.
struct SelectedContainers<'a> {
    processes: &'a [Process],
    ids: BTreeSet<String>,
}

impl<'a> SelectedContainers<'a> {
    fn of(processes: &'a [Process]) -> Self {
        let containers = processes.iter().filter_map(container::of);
        Self {
            processes,
            ids: containers.map(|container| container.id).collect(),
        }
    }

    /// A cgroup that has `process`, and nothing from outside these containers. The container's own is preferred to
    /// one above it, which a later container may join. If none is named after a container, it is the nearest.
    fn cgroup_around(&self, process: &Process) -> Option<Cgroup> {
        let mut nearest = None;
        for cgroup in Cgroup::around(process) {
            if !cgroup
                .members()
                .iter()
                .all(|&pid| self.has_member(&process.proc, pid))
            {
                break;
            }
            if self.is_named_after_one(&cgroup) {
                return Some(cgroup);
            }
            nearest.get_or_insert(cgroup);
        }
        nearest
    }

    /// A process that has started since the selection belongs to its container too, and so do a sandbox's gofers.
    fn has_member(&self, proc: &Arc<Proc>, pid: Pid) -> bool {
        if self.processes.iter().any(|selected| selected.id.pid == pid) {
            return true;
        }
        let Ok(process) = proc.process(pid) else {
            // One that has exited does no harm. A cgroup lists a process outside our pid namespace as 0.
            return pid != 0;
        };
        Sandbox::is_gofer(&process)
            || container::of(&process).is_some_and(|own| self.ids.contains(&own.id))
    }

    /// Whether the cgroup has one of the IDs in its name.
    fn is_named_after_one(&self, cgroup: &Cgroup) -> bool {
        let Some(directory) = cgroup.sampled_directory() else {
            return false;
        };
        let Some(name) = directory.file_name() else {
            return false;
        };
        let name = name.to_string_lossy();
        self.ids.iter().any(|id| name.contains(id))
    }
}

fn is_our_own(process: &Process) -> bool {
    process.id.pid == std::process::id() && process.proc.numbering != Numbering::Given
}

/// Whether its comm or the name of its program matches.
fn is_called(process: &Process, pattern: &Regex) -> bool {
    if pattern.is_match(&printable(&process.comm)) {
        return true;
    }
    let program = process.arguments().first().map(Name::base);
    program.is_some_and(|program| pattern.is_match(&printable(&program)))
}

fn add_with_descendants(found: &mut Vec<Process>, process: Process) {
    let descendants = process.descendants();
    found.push(process);
    found.extend(descendants);
}

/// Adds a process and, if it is a sentry, the stubs that run its guests.
fn add_with_stubs(found: &mut Vec<Process>, process: Process) {
    if Sandbox::of_sentry(&process).is_some() {
        add_with_descendants(found, process);
    } else {
        found.push(process);
    }
}

fn sorted_and_distinct(mut containers: Vec<Container>) -> Vec<Container> {
    containers.sort();
    containers.dedup_by(|next, kept| next.id == kept.id);
    containers
}
