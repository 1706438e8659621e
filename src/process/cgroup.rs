//! Control groups, of version 1 or 2.
//!
//! In a private cgroup namespace the paths in /proc are relative to ours, so only `cgroup.procs` is sure.

use super::Process;
use super::procfs::{Proc, numbers};
use crate::error::{Error, Result};
use crate::id::Pid;
use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

const MOUNT: &str = "/sys/fs/cgroup";

#[derive(Clone)]
pub(crate) struct Cgroup {
    /// Its folder in each hierarchy that has it.
    folders: Vec<PathBuf>,
}

fn is_cgroup(folder: &Path) -> bool {
    folder.join("cgroup.procs").exists()
}

fn subfolders(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path())
}

/// A folder and all below it.
fn tree(top: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let mut pending = vec![top.to_owned()];
    std::iter::from_fn(move || pending.pop().inspect(|folder| pending.extend(subfolders(folder))))
}

fn own_members(folder: &Path) -> Vec<Pid> {
    let list = std::fs::read(folder.join("cgroup.procs")).unwrap_or_default();
    list.split(|&byte| byte == b'\n').flat_map(|line| numbers(line, "")).collect()
}

fn hierarchies(mount: &Path) -> Vec<PathBuf> {
    if is_cgroup(mount) { vec![mount.into()] } else { subfolders(mount).collect() }
}

/// The hierarchy that perf events go by: version 1's own for them, or else version 2.
fn sampled_hierarchy(mount: &Path) -> Option<PathBuf> {
    let mut all = ["perf_event", "unified", ""].into_iter().map(|name| mount.join(name));
    all.find(|folder| is_cgroup(folder))
}

/// Whether the process with this folder in /proc has the host's cgroup namespace.
fn is_in_first_namespace(process: &Path) -> Option<bool> {
    const FIRST: u64 = 0xefff_fffb;
    Some(std::fs::metadata(process.join("ns/cgroup")).ok()?.ino() == FIRST)
}

fn is_in_private_namespace() -> bool {
    is_in_first_namespace("/proc/self".as_ref()) == Some(false)
}

/// Where the hierarchies are mounted for us, and then for the host if we share its pids.
fn mounts() -> impl Iterator<Item = PathBuf> {
    let of_host = || {
        let on_host = subfolders("/proc".as_ref()).filter(|process| is_in_first_namespace(process) == Some(true));
        on_host.map(|process| process.join(format!("root{MOUNT}"))).find(|mount| sampled_hierarchy(mount).is_some())
    };
    let host = std::iter::once_with(move || is_in_private_namespace().then(of_host)?);
    std::iter::once(MOUNT.into()).chain(host.flatten())
}

/// The paths of a process's cgroups, one for each hierarchy.
pub(crate) fn paths(process: &Process) -> Vec<String> {
    let text = process.read("cgroup").unwrap_or_default();
    String::from_utf8_lossy(&text).lines().filter_map(|line| Some(line.splitn(3, ':').nth(2)?.to_owned())).collect()
}

/// The folder in `hierarchy` that has the process.
fn folder_of(process: &Process, hierarchy: &Path) -> Option<PathBuf> {
    let paths = paths(process);
    let usual =
        paths.iter().filter(|path| !path.contains("/..")).map(|path| hierarchy.join(path.trim_start_matches('/')));
    usual
        .chain(tree(hierarchy).filter(|_| is_in_private_namespace()))
        .find(|folder| own_members(folder).contains(&process.id.pid))
}

impl Cgroup {
    /// Takes a folder, or a path as /proc/PID/cgroup shows it.
    pub fn find(proc: &Arc<Proc>, path: &Path) -> Result<Self> {
        let is_above_us = path.components().any(|part| part == Component::ParentDir);
        let by_path = |mount: PathBuf| -> Vec<_> {
            let below = hierarchies(&mount).into_iter().map(|top| top.join(path.strip_prefix("/").unwrap_or(path)));
            below.filter(|folder| !is_above_us && is_cgroup(folder)).collect()
        };
        let by_member = |mount: PathBuf| -> Vec<_> {
            let mut all = proc.slots().into_iter().filter_map(|slot| proc.at(slot).ok());
            let member = all.find(|process| paths(process).iter().any(|own| Path::new(own) == path));
            let folders = member
                .iter()
                .flat_map(|member| hierarchies(&mount).into_iter().filter_map(|top| folder_of(member, &top)));
            folders.filter(|folder| folder.file_name() == path.file_name()).collect()
        };
        let given = std::iter::once(Some(path.to_owned()).filter(|path| is_cgroup(path)).into_iter().collect());
        let mut found = given.chain(mounts().map(by_path)).chain(mounts().map(by_member));
        found.find(|folders: &Vec<_>| !folders.is_empty()).map(|folders| Self { folders }).ok_or_else(|| {
            let help = format!("give its folder under {MOUNT}, or its path from /proc/PID/cgroup");
            Error::new(format!("there is no cgroup {}", path.display())).help(help)
        })
    }

    /// The one that perf events would have the process in, and then each above that but the top.
    pub fn around(process: &Process) -> Vec<Self> {
        let found = mounts()
            .filter_map(|mount| sampled_hierarchy(&mount))
            .find_map(|top| Some((folder_of(process, &top)?, top)));
        let above = found.iter().flat_map(|(folder, top)| folder.ancestors().take_while(move |folder| folder != top));
        above.map(|folder| Self { folders: vec![folder.into()] }).collect()
    }

    /// Its folder that can be sampled as a whole.
    pub fn sampled_folder(&self) -> Option<PathBuf> {
        let device = |folder: &Path| std::fs::metadata(folder).ok().map(|meta| meta.dev());
        let sampled: Vec<_> = mounts().filter_map(|mount| device(&sampled_hierarchy(&mount)?)).collect();
        self.folders.iter().find(|folder| device(folder).is_some_and(|own| sampled.contains(&own))).cloned()
    }

    /// That folder as perf's `-G` takes it: from where perf finds the hierarchy mounted.
    pub fn name_for_perf(folder: &Path) -> Option<PathBuf> {
        let (top, folder) = (sampled_hierarchy(MOUNT.as_ref())?, std::path::absolute(folder).ok()?);
        let around = || {
            Some(top.components().skip(1).map(|_| Path::new("..")).chain([folder.strip_prefix("/").ok()?]).collect())
        };
        folder.strip_prefix(&top).ok().map(|below| Path::new(".").join(below)).or_else(around)
    }

    /// Its processes and those of the cgroups below it, as our own pid namespace numbers them.
    pub fn members(&self) -> BTreeSet<Pid> {
        self.folders.iter().flat_map(|folder| tree(folder)).flat_map(|folder| own_members(&folder)).collect()
    }

    pub fn holds(&self, process: &Process) -> bool {
        if is_in_private_namespace() && process.proc.numbering != super::procfs::Numbering::Given {
            return self.members().contains(&process.id.pid);
        }
        // /proc gives the path within a hierarchy, so find where each folder's hierarchy is mounted.
        let within = |folder: &PathBuf| {
            let folder = folder.canonicalize().ok()?;
            let mount = folder.ancestors().take_while(|above| is_cgroup(above)).last()?;
            Some(Path::new("/").join(folder.strip_prefix(mount).ok()?))
        };
        let paths = paths(process);
        self.folders
            .iter()
            .filter_map(within)
            .any(|wanted| paths.iter().any(|path| Path::new(path).starts_with(&wanted)))
    }
}
