//! The host processes that make up a gVisor sandbox. docs/gvisor.md describes them.

use super::Process;
use super::engines::{self, State};
use super::procfs::{Numbering, numbers};
use crate::id::Container;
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

    pub fn is_gofer(process: &Process) -> bool {
        process.arguments().first().is_some_and(|name| **name == *b"runsc-gofer")
    }

    /// The gofers, one for each container, with that container. They do not descend from the sentry.
    pub fn gofers(&self) -> Vec<(Process, Container)> {
        let (proc, state) = (&self.sentry.proc, flag(&self.arguments, "root"));
        let folder = state.as_ref().map_or(Path::new("/var/run/runsc"), Name::as_path);
        // The state folder is out of a sidecar's sight, but not of the shim's.
        for viewer in [None, self.sentry.parent()] {
            let states = engines::runtime_states(viewer.as_ref(), folder)
                .into_iter()
                .filter(|state| state.pid == self.sentry.id.pid);
            let gofer = |state: State| Some((proc.process(state.gofer?).ok().filter(Self::is_gofer)?, state.container));
            let listed: Vec<_> = states.filter_map(gofer).collect();
            if !listed.is_empty() {
                return listed;
            }
        }
        // Else the first has the sentry's bundle, and the others have given it files. Engines name a bundle by its container.
        let mount = |(link, _): (String, Name)| {
            numbers(&self.sentry.read(&link.replace("fd/", "fdinfo/")).ok()?, "mnt_id:").first().copied()
        };
        let held: Vec<_> = self.sentry.descriptors().unwrap_or_default().into_iter().filter_map(mount).collect();
        let own = |gofer: Process| {
            let (arguments, is_held) = (gofer.arguments(), |mount: &u64| held.contains(&(*mount as u32)));
            let bundle = flag(&arguments, "bundle").filter(|_| flag(&arguments, "root") == state)?;
            let id = match Some(&bundle) == flag(&self.arguments, "bundle").as_ref() {
                true => self.container(),
                false => gofer.mounts().iter().any(is_held).then(|| bundle.base().to_string())?,
            };
            Some((gofer, Container { id, ..Container::default() }))
        };
        proc.slots().into_iter().filter_map(|slot| proc.at(slot).ok()).filter(Self::is_gofer).filter_map(own).collect()
    }

    /// The container of a guest that has files on these mounts.
    pub fn container_with(&self, mounts: impl IntoIterator<Item = u64>) -> Container {
        let gofers = self.gofers();
        let tables: Vec<_> =
            gofers.iter().filter(|_| gofers.len() > 1).map(|(gofer, container)| (gofer.mounts(), container)).collect();
        let mut mounts = mounts.into_iter().take_while(|_| !tables.is_empty());
        let served = mounts
            .find_map(|mount| tables.iter().find(|(own, _)| own.contains(&mount)))
            .map(|(_, container)| *container);
        let listed =
            served.or(gofers.iter().map(|(_, container)| container).find(|container| container.id == self.container()));
        let known = super::container::with_id(
            &self.sentry.proc,
            listed.map_or_else(|| self.container(), |listed| listed.id.clone()),
        );
        listed.filter(|_| known.name.is_none() && known.pod.is_none()).cloned().unwrap_or(known)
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
pub(super) fn flag(arguments: &[Name], name: &str) -> Option<Name> {
    arguments.iter().enumerate().find_map(|(index, argument)| {
        match argument.strip_prefix(b"--").or(argument.strip_prefix(b"-"))?.strip_prefix(name.as_bytes())? {
            [] => arguments.get(index + 1).cloned(),
            [b'=', value @ ..] => Some(Name::new(value)),
            _ => None,
        }
    })
}
