//! Which processes the user means.

use super::gvisor::Sandbox;
use super::procfs::{Proc, Slot, numbers};
use super::{Process, container};
use crate::error::{Error, Result};
use crate::id::Pid;
use crate::text::{Name, printable};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

const CGROUP_MOUNT: &str = "/sys/fs/cgroup";

/// A process is selected if any field selects it.
#[derive(Clone, Default)]
pub(crate) struct Selector {
    pub pids: Vec<Pid>,
    pub cgroups: Vec<Cgroup>,
    /// IDs, or the starts of IDs.
    pub containers: Vec<String>,
    pub runtime_roots: Vec<PathBuf>,
    pub names: Vec<regex_lite::Regex>,
    pub all: bool,
}

#[derive(Clone)]
pub(crate) struct Cgroup {
    /// Its folder in each hierarchy that has it.
    pub folders: Vec<PathBuf>,
}

impl Cgroup {
    /// Takes a folder, or a path as /proc/PID/cgroup shows it.
    pub fn find(path: &Path) -> Result<Self> {
        let is_cgroup = |folder: &PathBuf| folder.join("cgroup.procs").exists();
        let version_1 = std::fs::read_dir(CGROUP_MOUNT).into_iter().flatten().flatten().map(|entry| entry.path());
        let mounts =
            [PathBuf::from(CGROUP_MOUNT)].into_iter().chain(version_1.filter(|_| !is_cgroup(&CGROUP_MOUNT.into())));
        let below = mounts.map(|mount| mount.join(path.strip_prefix("/").unwrap_or(path)));
        let folders: Vec<_> =
            if is_cgroup(&path.into()) { vec![path.into()] } else { below.filter(is_cgroup).collect() };
        if folders.is_empty() {
            let help = format!("give its folder under {CGROUP_MOUNT}, or its path from /proc/PID/cgroup");
            return Err(Error::new(format!("there is no cgroup {}", path.display())).help(help));
        }
        Ok(Self { folders })
    }

    /// Its processes and those of the cgroups below it, as our own pid namespace numbers them.
    fn members(&self) -> BTreeSet<Pid> {
        let (mut pending, mut pids) = (self.folders.clone(), BTreeSet::new());
        while let Some(folder) = pending.pop() {
            let list = std::fs::read(folder.join("cgroup.procs")).unwrap_or_default();
            pids.extend(list.split(|&byte| byte == b'\n').flat_map(|line| numbers(line, "")));
            let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
            pending.extend(
                entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path()),
            );
        }
        pids
    }

    fn holds(&self, process: &Process) -> bool {
        // /proc gives the path within a hierarchy, so find where each folder's hierarchy is mounted.
        let within = |folder: &PathBuf| {
            let folder = folder.canonicalize().ok()?;
            let mount = folder.ancestors().take_while(|above| above.join("cgroup.procs").exists()).last()?;
            Some(Path::new("/").join(folder.strip_prefix(mount).ok()?))
        };
        let paths = container::cgroups(process);
        self.folders
            .iter()
            .filter_map(within)
            .any(|wanted| paths.iter().any(|path| Path::new(path).starts_with(&wanted)))
    }
}

/// The view of a container's first process, unless its parent has the same.
fn own_view(root: &Process) -> Option<(Name, Name)> {
    root.view().filter(|view| Some(view) != root.parent().and_then(|parent| parent.view()).as_ref())
}

/// Whether `process` was started into one of these containers from outside, as by `runc exec`.
pub(crate) fn has_joined(process: &Process, roots: &[(String, Process)]) -> bool {
    roots.iter().any(|(_, root)| own_view(root).is_some_and(|view| Some(view) == process.view()))
}

impl Selector {
    /// Whether it takes more than following the given pids to find the processes.
    pub fn is_open(&self) -> bool {
        self.all || !(self.cgroups.is_empty() && self.containers.is_empty() && self.names.is_empty())
    }

    /// Whether the process is selected for what it is, apart from its pid and its ancestors.
    pub fn matches(&self, process: &Process) -> bool {
        let named = |pattern: &regex_lite::Regex| {
            let program = process.arguments().first().map(Name::base);
            [Some(process.comm.clone()), program].iter().flatten().any(|name| pattern.is_match(&printable(name)))
        };
        let ours = process.id.pid == std::process::id() && process.proc.numbering != super::procfs::Numbering::Given;
        !ours
            && (self.all
                || self.names.iter().any(named)
                || self.cgroups.iter().any(|cgroup| cgroup.holds(process))
                || self.container_of(process).is_some())
    }

    fn wants(&self, id: &str) -> bool {
        self.containers.iter().any(|prefix| id.starts_with(prefix))
    }

    fn container_of(&self, process: &Process) -> Option<String> {
        if self.containers.is_empty() {
            return None;
        }
        let sandbox = || Sandbox::of_sentry(process).map(|sandbox| sandbox.container());
        container::id_of(process).filter(|id| self.wants(id)).or_else(|| sandbox().filter(|id| self.wants(id)))
    }

    /// The first process of each wanted container that a runtime lists, with the container's ID.
    pub fn container_roots(&self, proc: &Arc<Proc>) -> Vec<(String, Process)> {
        let states = if self.containers.is_empty() { Vec::new() } else { container::states(&self.runtime_roots) };
        let live = states.into_iter().filter(|state| self.wants(&state.id)).filter_map(|state| {
            // A state file outlives its container, and its pid may be another process's by now.
            let same = |process: &Process| {
                state.start.map_or_else(|| Sandbox::of_sentry(process).is_some(), |start| start == process.id.start)
            };
            Some((state.id, proc.process(state.pid).ok().filter(same)?))
        });
        let live: Vec<_> = live.collect();
        let ours = proc.process(std::process::id()).ok().and_then(|us| us.link("ns/mnt"));
        let namespaces = live.iter().filter_map(|(id, root)| {
            Some((own_view(root).filter(|(own, _)| Some(own) != ours.as_ref())?.0, id.clone()))
        });
        *crate::sync::lock(&proc.containers) = namespaces.collect();
        live
    }

    /// The members of the selected cgroups: cheaper than asking every process.
    pub fn cgroup_members(&self, proc: &Proc) -> Vec<Slot> {
        let ours = proc.numbering != super::procfs::Numbering::Given;
        self.cgroups.iter().filter(|_| ours).flat_map(Cgroup::members).filter_map(|pid| proc.slot_of(pid)).collect()
    }

    /// The selected processes, with the stubs of each sentry and, if asked, the descendants of each pid.
    pub fn list(&self, proc: &Arc<Proc>, descendants: bool) -> Result<Vec<Process>> {
        let (mut found, mut ids) = (Vec::new(), BTreeSet::new());
        let mut add = |process: Process, descendants: bool| {
            let below =
                if descendants || Sandbox::of_sentry(&process).is_some() { process.descendants() } else { Vec::new() };
            found.extend([process].into_iter().chain(below));
        };
        for &pid in &self.pids {
            add(proc.process(pid)?, descendants);
        }
        let roots = self.container_roots(proc);
        for (id, process) in &roots {
            ids.insert(id.clone());
            add(process.clone(), true);
        }
        let everyone = proc.slots().into_iter().filter(|_| self.is_open()).filter_map(|slot| proc.at(slot).ok());
        for process in everyone.filter(|process| self.matches(process) || has_joined(process, &roots)) {
            ids.extend(self.container_of(&process));
            add(process, false);
        }
        for prefix in &self.containers {
            let meant: Vec<_> = ids.iter().filter(|id| id.starts_with(prefix)).cloned().collect();
            if meant.len() > 1 {
                let message = format!("{prefix} is the start of {} container IDs", meant.len());
                return Err(meant.into_iter().fold(Error::new(message), Error::detail).help("give more of the ID"));
            }
        }
        let mut seen = BTreeSet::new();
        found.retain(|process| seen.insert(process.id));
        Ok(found)
    }
}
