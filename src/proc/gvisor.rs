//! The host processes that make up a gVisor sandbox. docs/gvisor.md describes them.
//!
//! The sentry is the guests' kernel. Its descendants are the stubs, in whose memory the guests' code runs. Each
//! container also has a gofer, which serves its files to the sentry.

use super::arguments::flag;
use super::engines;
use super::process::Process;
use super::procfs::Numbering;
use crate::base::id::Container;
use crate::base::text::{Name, shell_word};
use crate::sys::clock::{self, SECOND};
use crate::sys::query;
use std::path::Path;
use std::time::Duration;

/// How many generations below its sentry a stub may be.
const MOST_STUB_DEPTH: usize = 4;
/// runsc's state directory, unless `--root` gives another.
const DEFAULT_STATE_DIRECTORY: &str = "/var/run/runsc";

#[derive(Clone)]
pub(crate) struct Sandbox {
    pub sentry: Process,
    /// The sentry's command line.
    arguments: Vec<Name>,
}

impl Sandbox {
    /// The sandbox that `process` is the sentry of.
    pub fn of_sentry(process: &Process) -> Option<Self> {
        let arguments = process.arguments();
        match &*arguments.first()?.base() {
            b"runsc-sandbox" | b"gvisor_sentry" => Some(Self {
                sentry: process.clone(),
                arguments,
            }),
            _ => None,
        }
    }

    /// The sandbox that `process` is a stub of. Stubs have no command line.
    pub fn of_stub(process: &Process) -> Option<Self> {
        let mut ancestor = process.clone();
        for _ in 0..MOST_STUB_DEPTH {
            if !ancestor.arguments().is_empty() {
                return None;
            }
            ancestor = ancestor.parent()?;
            if let Some(sandbox) = Self::of_sentry(&ancestor) {
                return Some(sandbox);
            }
        }
        None
    }

    /// The ID of its first container, which is the sentry's last argument.
    pub fn container(&self) -> String {
        self.arguments
            .last()
            .map(Name::to_string)
            .unwrap_or_default()
    }

    /// The start of a command line that runs a program in the sandbox.
    pub fn command(&self) -> String {
        let container = shell_word(self.container());
        match flag(&self.arguments, "root") {
            Some(root) => format!(
                "runsc --root={} exec {container}",
                shell_word(root.as_path())
            ),
            None => format!("runsc exec {container}"),
        }
    }

    /// Its platform, if guest code runs in a virtual machine there and so has no mappings on the host.
    pub fn platform_without_stubs(&self) -> Option<&'static str> {
        match &*flag(&self.arguments, "platform")? {
            b"kvm" => Some("KVM"),
            b"slimvm" => Some("slimvm"),
            _ => None,
        }
    }

    pub fn stubs(&self) -> Vec<Process> {
        self.sentry.descendants()
    }

    /// The stubs of a sandbox that may have just started, once no more have come for a moment.
    pub fn settled_stubs(&self) -> Vec<Process> {
        const QUIET_TIME: i64 = SECOND / 3;
        const STARTUP_TIME: i64 = 2 * SECOND;
        const POLL_INTERVAL: Duration = Duration::from_millis(50);
        loop {
            let stubs = self.stubs();
            let youngest = stubs
                .iter()
                .chain([&self.sentry])
                .map(age)
                .min()
                .unwrap_or(0);
            let is_starting = (0..STARTUP_TIME).contains(&age(&self.sentry));
            if youngest > QUIET_TIME || !is_starting {
                return stubs;
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    pub fn is_gofer(process: &Process) -> bool {
        process
            .arguments()
            .first()
            .is_some_and(|name| **name == *b"runsc-gofer")
    }

    /// The gofers, one for each container, with that container. They do not descend from the sentry.
    pub fn gofers(&self) -> Vec<(Process, Container)> {
        // The state directory is out of a sidecar's sight, but not of the shim that started the sentry.
        for viewer in [None, self.sentry.parent()] {
            let gofers = self.listed_gofers(viewer.as_ref());
            if !gofers.is_empty() {
                return gofers;
            }
        }
        self.search_for_gofers()
    }

    /// The gofers in runsc's state directory, as `viewer` sees it, or else as we do.
    fn listed_gofers(&self, viewer: Option<&Process>) -> Vec<(Process, Container)> {
        let given = flag(&self.arguments, "root");
        let directory = given
            .as_ref()
            .map_or(Path::new(DEFAULT_STATE_DIRECTORY), Name::as_path);
        let mut gofers = Vec::new();
        for state in engines::runtime_states(viewer, directory) {
            if state.pid == Some(self.sentry.id.pid)
                && let Some(pid) = state.gofer
                && let Ok(gofer) = self.sentry.proc.process(pid)
                && Self::is_gofer(&gofer)
            {
                gofers.push((gofer, state.container));
            }
        }
        gofers
    }

    /// Finds the gofers among all processes, for when the state directory cannot be read.
    fn search_for_gofers(&self) -> Vec<(Process, Container)> {
        let sentry_s_mounts = self.sentry.mounts_of_open_files();
        let mut gofers = Vec::new();
        for process in self.sentry.proc.processes() {
            if Self::is_gofer(&process)
                && let Some(id) = self.container_served_by(&process, &sentry_s_mounts)
            {
                gofers.push((process, Container::unnamed(id)));
            }
        }
        gofers
    }

    /// The ID of a gofer's container, if that is in this sandbox.
    fn container_served_by(&self, gofer: &Process, sentry_s_mounts: &[u32]) -> Option<String> {
        let arguments = gofer.arguments();
        let bundle = flag(&arguments, "bundle")?;
        if flag(&arguments, "root") != flag(&self.arguments, "root") {
            return None;
        }
        // The first container's gofer has the sentry's own bundle.
        if flag(&self.arguments, "bundle").as_ref() == Some(&bundle) {
            return Some(self.container());
        }
        // The other gofers have given the sentry files. Engines name a bundle after its container.
        for mount in gofer.mounts() {
            if sentry_s_mounts.contains(&(mount as u32)) {
                return Some(bundle.base().to_string());
            }
        }
        None
    }

    /// Under systrap one stub, the leader, makes the mappings, and its children run the code in the same memory.
    pub fn leader_of(&self, stub: &Process) -> Option<Process> {
        let parent = stub.parent()?;
        if parent.id != self.sentry.id && shares_memory(stub, &parent) {
            Some(parent)
        } else {
            None
        }
    }
}

fn age(process: &Process) -> i64 {
    clock::wall() - process.started()
}

/// Asks the kernel where that is possible. Otherwise it goes by the platform, since only systrap's stubs share memory.
fn shares_memory(stub: &Process, parent: &Process) -> bool {
    // The kernel takes pids of our own namespace only.
    if stub.proc.numbering != Numbering::Given
        && let Some(is_shared) = query::share_memory(stub.id.pid, parent.id.pid)
    {
        return is_shared;
    }
    let maps = stub.read("maps").unwrap_or_default();
    memchr::memmem::find(&maps, b"/memfd:systrap-memory").is_some()
}
