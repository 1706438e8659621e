//! The live things near a process that may hold its files.

use crate::process::Process;
use crate::process::gvisor::Sandbox;
use crate::sys::fs::Root;
use crate::text::Name;
use std::io;
use std::sync::{Arc, OnceLock};

/// A descriptor of the process or of its sentry.
pub(super) struct Descriptor {
    pub holder: Arc<Process>,
    pub link: String,
    pub path: Name,
}

/// The default is for a process that is gone.
#[derive(Default)]
pub(crate) struct Surroundings {
    pub process: Option<Process>,
    /// The sandbox that the process is a stub of.
    pub sandbox: Option<Sandbox>,
    /// Its mount namespace and root, if they are not ours.
    pub(super) view: Option<(Name, Name)>,
    root: OnceLock<io::Result<Root>>,
    gofers: OnceLock<Vec<(Process, Root)>>,
    /// Where ELF files start in the sandbox's memory and filestores.
    pub(super) stored: OnceLock<Vec<super::unplaced::Offer>>,
    descriptors: OnceLock<Vec<Descriptor>>,
}

impl Surroundings {
    pub fn of(process: &Process) -> Self {
        let view = process.view().filter(|view| Some(view) != Process::our_view());
        Self { process: Some(process.clone()), sandbox: Sandbox::of_stub(process), view, ..Self::default() }
    }

    /// Whether a path means another file to the process than to us.
    pub fn is_foreign(&self) -> bool {
        self.view.is_some()
    }

    pub fn root(&self) -> Option<&io::Result<Root>> {
        self.process.as_ref().map(|process| self.root.get_or_init(|| process.root()))
    }

    /// A path from maps as the process itself would spell it: without its chroot or the gofer's prefix.
    pub fn own_path(&self, path: &Name) -> Name {
        if self.sandbox.is_some() {
            return crate::mapping::guest_path(path);
        }
        let inside =
            self.view.as_ref().and_then(|(_, root)| path.strip_prefix(&**root)).filter(|rest| rest.starts_with(b"/"));
        inside.map_or_else(|| path.clone(), Name::new)
    }

    pub(super) fn gofers(&self) -> &[(Process, Root)] {
        self.gofers.get_or_init(|| {
            let gofers = self.sandbox.iter().flat_map(Sandbox::gofers);
            gofers.filter_map(|(gofer, _)| gofer.root().ok().map(|root| (gofer, root))).collect()
        })
    }

    /// A stub has closed its own descriptors; the sentry holds every file that the guest maps.
    pub(super) fn descriptors(&self) -> &[Descriptor] {
        self.descriptors.get_or_init(|| {
            let Some(holder) = self.sandbox.as_ref().map(|sandbox| &sandbox.sentry).or(self.process.as_ref()) else {
                return Vec::new();
            };
            let (open, holder) = (holder.descriptors().unwrap_or_default(), Arc::new(holder.clone()));
            open.into_iter().map(|(link, path)| Descriptor { holder: holder.clone(), link, path }).collect()
        })
    }
}

impl Descriptor {
    pub fn place(&self) -> String {
        format!("descriptor {} of pid {}", self.link.trim_start_matches("fd/"), self.holder.id.pid)
    }

    pub fn open(&self) -> io::Result<crate::blob::Blob> {
        self.holder.open_link(&self.link)
    }
}
