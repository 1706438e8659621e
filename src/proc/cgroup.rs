//! Control groups, of version 1 or 2.
//!
//! In a private cgroup namespace, the paths in /proc are relative to our own cgroup. Only `cgroup.procs` then shows
//! for certain where a process is.

use super::process::Process;
use super::procfs::{Numbering, Proc, numbers};
use crate::base::error::{Error, Result};
use crate::base::id::Pid;
use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::{fs, iter};

const MOUNT: &str = "/sys/fs/cgroup";
/// The inode of the host's cgroup namespace, which the kernel calls `PROC_CGROUP_INIT_INO`.
const HOST_NAMESPACE: u64 = 0xefff_fffb;

#[derive(Clone)]
pub(crate) struct Cgroup {
    /// Its directory in each hierarchy that has it.
    directories: Vec<PathBuf>,
}

impl std::fmt::Display for Cgroup {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.directories.first() {
            Some(directory) => directory.display().fmt(out),
            None => Ok(()),
        }
    }
}

impl Cgroup {
    /// Takes a directory, or a path as /proc/PID/cgroup shows it.
    pub fn find(proc: &Arc<Proc>, path: &Path) -> Result<Self> {
        if is_cgroup(path) {
            return Ok(Self::at(path));
        }
        for mount in mounts() {
            let directories = find_by_path(&mount, path);
            if !directories.is_empty() {
                return Ok(Self { directories });
            }
        }
        for mount in mounts() {
            let directories = find_by_member(proc, &mount, path);
            if !directories.is_empty() {
                return Ok(Self { directories });
            }
        }
        let help = format!("give its directory under {MOUNT}, or its path from /proc/PID/cgroup");
        Err(Error::new(format!("there is no cgroup {}", path.display())).help(help))
    }

    fn at(directory: &Path) -> Self {
        Self {
            directories: vec![directory.into()],
        }
    }

    /// The cgroup that perf events would have the process in, and then each one above that but the top.
    pub fn around(process: &Process) -> Vec<Self> {
        for mount in mounts() {
            if let Some(top) = sampled_hierarchy(&mount)
                && let Some(own) = directory_of(process, &top)
            {
                let below_top = own.ancestors().take_while(|directory| *directory != top);
                return below_top.map(Self::at).collect();
            }
        }
        Vec::new()
    }

    /// Its directory in the hierarchy that perf events go by, which can be sampled as a whole.
    pub fn sampled_directory(&self) -> Option<PathBuf> {
        let sampled_devices: Vec<_> = mounts()
            .filter_map(|mount| device_of(&sampled_hierarchy(&mount)?))
            .collect();
        for directory in &self.directories {
            if device_of(directory).is_some_and(|device| sampled_devices.contains(&device)) {
                return Some(directory.clone());
            }
        }
        None
    }

    /// That directory as perf's `-G` takes it, which is relative to where perf finds the hierarchy mounted.
    pub fn name_for_perf(directory: &Path) -> Option<PathBuf> {
        let top = sampled_hierarchy(MOUNT.as_ref())?;
        relative_path(&top, &std::path::absolute(directory).ok()?)
    }

    /// Its processes and those of the cgroups below it, as our own pid namespace numbers them.
    pub fn members(&self) -> BTreeSet<Pid> {
        let mut members = BTreeSet::new();
        for top in &self.directories {
            for directory in tree(top) {
                members.extend(own_members(&directory));
            }
        }
        members
    }

    /// Whether the process is in it, or in a cgroup below it.
    pub fn holds(&self, process: &Process) -> bool {
        if is_in_private_namespace() && process.proc.numbering != Numbering::Given {
            return self.members().contains(&process.id.pid);
        }
        let paths = paths(process);
        for directory in &self.directories {
            if let Some(own) = path_in_hierarchy(directory)
                && paths.iter().any(|path| Path::new(path).starts_with(&own))
            {
                return true;
            }
        }
        false
    }
}

/// The IDs that samples have for these cgroups and for those below them. An ID is the inode of the directory.
pub(crate) fn ids_below(directories: &[PathBuf]) -> impl Iterator<Item = u64> {
    let all = directories.iter().flat_map(|top| tree(top));
    all.filter_map(|directory| Some(fs::metadata(directory).ok()?.ino()))
}

/// The paths of a process's cgroups, one for each hierarchy.
pub(super) fn paths(process: &Process) -> Vec<String> {
    let text = process.read("cgroup").unwrap_or_default();
    let mut paths = Vec::new();
    // Each line is `NUMBER:CONTROLLERS:PATH`.
    for line in String::from_utf8_lossy(&text).lines() {
        if let Some(path) = line.splitn(3, ':').nth(2) {
            paths.push(path.to_owned());
        }
    }
    paths
}

/// The directories that `path` means in each hierarchy under `mount`.
fn find_by_path(mount: &Path, path: &Path) -> Vec<PathBuf> {
    // Such a path is of a cgroup outside our namespace, and would lead out of the hierarchy.
    if path.components().any(|part| part == Component::ParentDir) {
        return Vec::new();
    }
    let relative = path.strip_prefix("/").unwrap_or(path);
    let mut directories = Vec::new();
    for top in hierarchies(mount) {
        let directory = top.join(relative);
        if is_cgroup(&directory) {
            directories.push(directory);
        }
    }
    directories
}

/// The directories under `mount` of a process for which /proc shows `path`.
fn find_by_member(proc: &Arc<Proc>, mount: &Path, path: &Path) -> Vec<PathBuf> {
    let Some(member) = proc.processes().find(|process| has_path(process, path)) else {
        return Vec::new();
    };
    let mut directories = Vec::new();
    for top in hierarchies(mount) {
        if let Some(directory) = directory_of(&member, &top)
            && directory.file_name() == path.file_name()
        {
            directories.push(directory);
        }
    }
    directories
}

fn has_path(process: &Process, path: &Path) -> bool {
    paths(process).iter().any(|own| Path::new(own) == path)
}

/// The directory in `hierarchy` that has the process.
fn directory_of(process: &Process, hierarchy: &Path) -> Option<PathBuf> {
    let pid = process.id.pid;
    for path in paths(process) {
        let directory = hierarchy.join(path.trim_start_matches('/'));
        if !path.contains("/..") && own_members(&directory).contains(&pid) {
            return Some(directory);
        }
    }
    if !is_in_private_namespace() {
        return None;
    }
    tree(hierarchy).find(|directory| own_members(directory).contains(&pid))
}

/// A cgroup's path as /proc gives it, which is from the top of its hierarchy.
fn path_in_hierarchy(directory: &Path) -> Option<PathBuf> {
    let directory = directory.canonicalize().ok()?;
    let top = directory
        .ancestors()
        .take_while(|above| is_cgroup(above))
        .last()?;
    Some(Path::new("/").join(directory.strip_prefix(top).ok()?))
}

/// The way from one absolute path to another. It goes through the root if `to` is not below `from`.
fn relative_path(from: &Path, to: &Path) -> Option<PathBuf> {
    if let Ok(below) = to.strip_prefix(from) {
        return Some(Path::new(".").join(below));
    }
    let up_to_root: PathBuf = from.components().skip(1).map(|_| "..").collect();
    Some(up_to_root.join(to.strip_prefix("/").ok()?))
}

/// Where the hierarchies are mounted for us, and then for the host if we share its pids. The host's mount takes a
/// search, which is made only if the iterator gets that far.
fn mounts() -> impl Iterator<Item = PathBuf> {
    iter::once(MOUNT.into()).chain(iter::once_with(host_mount).flatten())
}

/// The host's mount, through the root of one of the host's processes, if our own mount shows less.
fn host_mount() -> Option<PathBuf> {
    if !is_in_private_namespace() {
        return None;
    }
    for process in subdirectories("/proc".as_ref()) {
        if namespace_of(&process) != Some(HOST_NAMESPACE) {
            continue;
        }
        let mount = process.join(format!("root{MOUNT}"));
        if sampled_hierarchy(&mount).is_some() {
            return Some(mount);
        }
    }
    None
}

/// The cgroup namespace of the process with this directory in /proc.
fn namespace_of(process: &Path) -> Option<u64> {
    Some(fs::metadata(process.join("ns/cgroup")).ok()?.ino())
}

fn is_in_private_namespace() -> bool {
    namespace_of("/proc/self".as_ref()).is_some_and(|ours| ours != HOST_NAMESPACE)
}

/// Version 2 has one hierarchy at the mount itself, and version 1 has several below it.
fn hierarchies(mount: &Path) -> Vec<PathBuf> {
    if is_cgroup(mount) {
        vec![mount.into()]
    } else {
        subdirectories(mount).collect()
    }
}

/// The hierarchy that perf events go by: version 1's own for them, or else version 2.
fn sampled_hierarchy(mount: &Path) -> Option<PathBuf> {
    ["perf_event", "unified", ""]
        .into_iter()
        .map(|name| mount.join(name))
        .find(|directory| is_cgroup(directory))
}

fn is_cgroup(directory: &Path) -> bool {
    directory.join("cgroup.procs").exists()
}

/// The processes of one cgroup, without those of the cgroups below it.
fn own_members(directory: &Path) -> Vec<Pid> {
    let list = fs::read(directory.join("cgroup.procs")).unwrap_or_default();
    list.split(|&byte| byte == b'\n')
        .flat_map(|line| numbers(line, ""))
        .collect()
}

fn device_of(directory: &Path) -> Option<u64> {
    Some(fs::metadata(directory).ok()?.dev())
}

fn subdirectories(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .map(|entry| entry.path())
}

/// A directory and all the directories below it.
fn tree(top: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let mut pending = vec![top.to_owned()];
    iter::from_fn(move || {
        let directory = pending.pop()?;
        pending.extend(subdirectories(&directory));
        Some(directory)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn perf_is_given_a_path_from_its_own_mount() {
        for (directory, name) in [
            ("/sys/fs/cgroup/a/b", "./a/b"),
            (
                "/proc/1/root/sys/fs/cgroup/a",
                "../../../proc/1/root/sys/fs/cgroup/a",
            ),
        ] {
            assert_eq!(
                relative_path(MOUNT.as_ref(), directory.as_ref()),
                Some(name.into())
            );
        }
    }
}
