//! Where the logs of a process, or of a sandbox's guests, may be.

use crate::base::id::Pid;
use crate::base::mapping::{Mapping, path_of, pid_in_jitdump_name};
use crate::base::text::Name;
use crate::capture::scan::markers::{is_mapped_by, open_marked};
use crate::proc::Process;
use crate::proc::gvisor::Sandbox;
use crate::runtimes::log::{jitdump_name, parse_name};
use crate::runtimes::{LogFormat, dump};
use crate::store::perf_map;
use crate::sys::blob::Blob;
use crate::sys::fs::Root;

/// An open log, with the runtime's name for it.
#[derive(Clone)]
pub(super) struct LogFile {
    pub name: String,
    pub file: Blob,
}

pub(super) struct Places {
    /// The process, or the sentry.
    owner: Process,
    sandbox: Option<Sandbox>,
    /// Each /tmp that it writes to. They are held open, for a map that is written at exit.
    directories: Vec<Root>,
    /// The logs that were found through the process's descriptors or mappings.
    held: Vec<LogFile>,
}

fn map_name(pid: Pid) -> String {
    format!("perf-{pid}.map")
}

fn temporary_directory(process: &Process) -> Option<Root> {
    let root = process.root().ok()?;
    root.enter(perf_map::DIRECTORY.as_ref()).ok()
}

impl Places {
    pub fn of(owner: &Process) -> Self {
        let mut places = Self {
            owner: owner.clone(),
            sandbox: Sandbox::of_sentry(owner),
            directories: Vec::new(),
            held: Vec::new(),
        };
        places.find_directories();
        if !places.is_sandbox() {
            places.held = places.open_descriptors();
        }
        places
    }

    pub fn is_sandbox(&self) -> bool {
        self.sandbox.is_some()
    }

    /// Opens each /tmp again. The old ones stay if none can be opened, as after the process has ended.
    pub fn find_directories(&mut self) {
        let mut directories = Vec::new();
        match &self.sandbox {
            Some(sandbox) => {
                for (gofer, _) in sandbox.gofers() {
                    directories.extend(temporary_directory(&gofer));
                }
            }
            None => directories.extend(temporary_directory(&self.owner)),
        }
        if !directories.is_empty() {
            self.directories = directories;
        }
    }

    /// The name of the log at `path`, if the path shows that it is the owner's. A forked child has its parent's open too.
    fn log_name(&self, path: &Name) -> Option<String> {
        let name = path_of(path).base();
        let (format, pid) = parse_name(&name)?;
        if !self.is_sandbox() && pid != self.owner.own_pid() {
            return None;
        }
        Some(match format {
            LogFormat::Dump => jitdump_name(&name),
            _ => name.to_string(),
        })
    }

    /// The logs that the owner has open.
    fn open_descriptors(&self) -> Vec<LogFile> {
        let mut logs = Vec::new();
        for (link, path) in self.owner.descriptors().unwrap_or_default() {
            if let Some(name) = self.log_name(&path)
                && let Ok(file) = self.owner.open_link(link)
            {
                logs.push(LogFile { name, file });
            }
        }
        logs
    }

    /// Holds the jitdump that `marker` announces. It is a mapping of `mapper`, which is the owner or its descendant.
    pub fn add_marker(&mut self, mapper: &Process, marker: &Mapping) {
        if self.held.iter().any(|log| is_mapped_by(marker, &log.file)) {
            return;
        }
        let Some(file) = open_marked(mapper, marker) else {
            return;
        };
        if self.is_own_jitdump(mapper, marker, &file) {
            let name = jitdump_name(&path_of(&marker.name).base());
            self.held.retain(|log| log.name != name);
            self.held.push(LogFile { name, file });
        }
    }

    /// A forked child has its parent's marker too, so the pid in the file's name or header must be the owner's.
    fn is_own_jitdump(&self, mapper: &Process, marker: &Mapping, file: &Blob) -> bool {
        let in_name = pid_in_jitdump_name(&path_of(&marker.name).base());
        match (in_name, dump::writer(file)) {
            // The header is yet to be written. A process that is no fork has only what it has mapped itself.
            (None, None) => mapper.id == self.owner.id && mapper.original().is_none(),
            (in_name, in_header) => [in_name, in_header].contains(&Some(self.owner.own_pid())),
        }
    }

    /// Each log that is there now. One file may come several times.
    pub fn open(&self) -> Vec<LogFile> {
        let mut found = Vec::new();
        for directory in &self.directories {
            for path in self.possible_names(directory) {
                if let Some(name) = self.log_name(&path)
                    && let Ok(file) = directory.open(path.as_path())
                {
                    found.push(LogFile { name, file });
                }
            }
        }
        let host_pid = self.owner.id.pid;
        if self.is_sandbox() {
            found.extend(self.open_descriptors());
        } else if let Ok(file) = Root::HOST.open(&perf_map::path(host_pid)) {
            // People copy a container's map to where perf looks for it.
            let name = map_name(host_pid);
            found.push(LogFile { name, file });
        }

        let by_name = found.len();
        for held in &self.held {
            let is_replaced = LogFormat::of(&held.name) == LogFormat::Map
                && found[..by_name].iter().any(|log| log.name == held.name);
            if !is_replaced {
                found.push(held.clone());
            }
        }
        found
    }

    /// The names to try in a /tmp. The pids of a sandbox's guests are not known, so there it takes a listing.
    fn possible_names(&self, directory: &Root) -> Vec<Name> {
        if self.is_sandbox() {
            directory.names()
        } else {
            vec![Name::new(map_name(self.owner.own_pid()))]
        }
    }
}
