//! The host processes that make up a gVisor sandbox. docs/gvisor.md describes them.

use super::Process;
use super::procfs::Numbering;
use crate::sys::clock::{self, SECOND};
use crate::sys::query;
use crate::text::{Name, shell_word};
use std::path::Path;

#[derive(Clone)]
pub(crate) struct Sandbox {
    pub sentry: Process,
    arguments: Vec<Name>,
}

impl Sandbox {
    pub fn of_sentry(process: &Process) -> Option<Self> {
        let arguments = process.arguments();
        let is_sentry = matches!(&*arguments.first()?.base(), b"runsc-sandbox" | b"gvisor_sentry");
        is_sentry.then(|| Self { sentry: process.clone(), arguments })
    }

    /// The sandbox that `process` is a stub of. Stubs have no command line.
    pub fn of_stub(process: &Process) -> Option<Self> {
        let mut stub = process.clone();
        for _ in 0..4 {
            stub = stub.arguments().is_empty().then(|| stub.parent())??;
            if let Some(sandbox) = Self::of_sentry(&stub) {
                return Some(sandbox);
            }
        }
        None
    }

    /// The last argument of the sentry.
    pub fn container(&self) -> String {
        self.arguments.last().map(Name::to_string).unwrap_or_default()
    }

    /// The start of a command line that runs a program in the sandbox.
    pub fn command(&self) -> String {
        let root = flag(&self.arguments, "root").map(|root| format!(" --root={}", shell_word(root.as_path())));
        format!("runsc{} exec {}", root.unwrap_or_default(), shell_word(self.container()))
    }

    /// On KVM, guest code runs in a virtual machine and has no mappings on the host.
    pub fn is_kvm(&self) -> bool {
        flag(&self.arguments, "platform").is_some_and(|platform| *platform == *b"kvm")
    }

    pub fn stubs(&self) -> Vec<Process> {
        self.sentry.descendants()
    }

    /// The stubs of a sandbox that may have just started, once no more have come for a moment.
    pub fn settled_stubs(&self) -> Vec<Process> {
        let age = |process: &Process| clock::wall() - process.started();
        loop {
            let stubs = self.stubs();
            let youngest = stubs.iter().chain([&self.sentry]).map(age).min().unwrap_or(0);
            if youngest > SECOND / 3 || !(0..2 * SECOND).contains(&age(&self.sentry)) {
                return stubs;
            }
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
    }

    /// The gofers, one for each container. They do not descend from the sentry.
    pub fn gofers(&self) -> Vec<Process> {
        let (proc, state) = (&self.sentry.proc, flag(&self.arguments, "root"));
        let is_gofer = |process: &Process| process.arguments().first().is_some_and(|name| **name == *b"runsc-gofer");
        let folder = state.as_ref().map_or(Path::new("/var/run/runsc"), Name::as_path);
        let states = super::container::runsc_states(folder).into_iter().filter(|state| state.pid == self.sentry.id.pid);
        let listed: Vec<_> = states.filter_map(|state| proc.process(state.gofer?).ok()).filter(is_gofer).collect();
        if !listed.is_empty() {
            return listed;
        }
        // The state folder is out of a sidecar's sight, but the first gofer has the sentry's bundle.
        let same = |process: &Process, name| flag(&process.arguments(), name) == flag(&self.arguments, name);
        let all = proc.slots().into_iter().filter_map(|slot| proc.at(slot).ok());
        all.filter(|process| is_gofer(process) && same(process, "root") && same(process, "bundle")).collect()
    }

    /// Under systrap one stub makes the mappings, and its children run the code in the same memory.
    pub fn leader_of(&self, stub: &Process) -> Option<Process> {
        let parent = stub.parent().filter(|parent| parent.id != self.sentry.id)?;
        let comparable = stub.proc.numbering != Numbering::Given;
        let shared = comparable.then(|| query::share_memory(stub.id.pid, parent.id.pid)).flatten();
        let systrap =
            || memchr::memmem::find(&stub.read("maps").unwrap_or_default(), b"/memfd:systrap-memory").is_some();
        shared.unwrap_or_else(systrap).then_some(parent)
    }
}

/// The value of `--name=value` or `--name value`.
fn flag(arguments: &[Name], name: &str) -> Option<Name> {
    arguments.iter().enumerate().find_map(|(index, argument)| {
        match argument.strip_prefix(b"--").or(argument.strip_prefix(b"-"))?.strip_prefix(name.as_bytes())? {
            [] => arguments.get(index + 1).cloned(),
            [b'=', value @ ..] => Some(Name::new(value)),
            _ => None,
        }
    })
}
