//! Where the logs of a process, or of a sandbox's guests, may be.

use crate::blob::Blob;
use crate::id::Pid;
use crate::jit::Kind;
use crate::jit::log::parse_name;
use crate::locate::Surroundings;
use crate::mapping::{Mapping, path_of};
use crate::process::Process;
use crate::process::gvisor::Sandbox;
use crate::store::perf_map;
use crate::sys::fs::Root;
use crate::text::Name;

pub(super) struct Places {
    /// The process, or the sentry.
    owner: Process,
    sandbox: Option<Sandbox>,
    /// Each /tmp that it writes to. They are held open, for a map that is written at exit.
    folders: Vec<Root>,
    /// Files that were found through the process, by their names.
    held: Vec<(String, Blob)>,
}

impl Places {
    pub fn of(owner: &Process) -> Self {
        let mut places =
            Self { owner: owner.clone(), sandbox: Sandbox::of_sentry(owner), folders: Vec::new(), held: Vec::new() };
        places.find_folders();
        places.held = if places.sandbox.is_some() { Vec::new() } else { places.descriptors() };
        places
    }

    pub fn is_sandbox(&self) -> bool {
        self.sandbox.is_some()
    }

    pub fn find_folders(&mut self) {
        let writers = self.sandbox.as_ref().map_or_else(
            || vec![self.owner.clone()],
            |sandbox| sandbox.gofers().into_iter().map(|(gofer, _)| gofer).collect(),
        );
        let folders: Vec<_> =
            writers.iter().filter_map(|writer| writer.root().ok()?.enter(perf_map::FOLDER.as_ref()).ok()).collect();
        if !folders.is_empty() {
            self.folders = folders;
        }
    }

    /// The pid that it knows itself by.
    fn own_pid(&self) -> Pid {
        self.owner.nested_pids.last().copied().unwrap_or(self.owner.id.pid)
    }

    /// The name of the file at `path`, if that is a log of the owner's. A forked child has its parent's open too.
    fn log_name(&self, path: &Name) -> Option<String> {
        let name = path_of(path).base();
        parse_name(&name).filter(|(_, pid)| self.is_sandbox() || *pid == self.own_pid()).map(|_| name.to_string())
    }

    fn descriptors(&self) -> Vec<(String, Blob)> {
        let open = self.owner.descriptors().unwrap_or_default().into_iter();
        open.filter_map(|(link, path)| Some((self.log_name(&path)?, self.owner.open_link(link).ok()?))).collect()
    }

    /// Opens the jitdump that a mapping of `mapper`, which is the owner or its heir, announces.
    pub fn add_marker(&mut self, mapper: &Process, marker: &Mapping) {
        let is_it = |file: &Blob| file.stamp().is_some_and(|stamp| stamp.inode.number == marker.inode.number);
        let Some(name) = self.log_name(&marker.name).filter(|_| !self.held.iter().any(|(_, file)| is_it(file))) else {
            return;
        };
        let by_path =
            || mapper.root().ok()?.open(Surroundings::of(mapper).own_path(&marker.name).as_path()).ok().filter(is_it);
        let by_descriptor = || self.descriptors().into_iter().map(|(_, file)| file).find(is_it);
        if let Some(file) =
            mapper.open_link(Process::mapping_link(marker.span)).ok().or_else(by_path).or_else(by_descriptor)
        {
            self.held.retain(|(other, _)| *other != name);
            self.held.push((name, file));
        }
    }

    /// Each log that is there now. One file may come several times.
    pub fn open(&self) -> Vec<(String, Blob)> {
        let name = |pid: Pid| format!("perf-{pid}.map");
        let mut found = Vec::new();
        for folder in &self.folders {
            let listed = || folder.names().iter().filter_map(|path| self.log_name(path)).collect();
            let names = if self.is_sandbox() { listed() } else { vec![name(self.own_pid())] };
            found.extend(names.into_iter().filter_map(|name| Some((name.clone(), folder.open(name.as_ref()).ok()?))));
        }
        if self.is_sandbox() {
            found.extend(self.descriptors());
        } else {
            // People copy a container's map to where perf looks for it.
            found.extend(
                Root::HOST.open(&perf_map::path(self.owner.id.pid)).ok().map(|file| (name(self.owner.id.pid), file)),
            );
        }
        let is_replaced = |name: &String| Kind::of(name) == Kind::Map && found.iter().any(|(other, _)| other == name);
        let held: Vec<_> = self.held.iter().filter(|(name, _)| !is_replaced(name)).cloned().collect();
        found.into_iter().chain(held).collect()
    }
}
