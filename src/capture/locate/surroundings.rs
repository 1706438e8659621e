//! The live things near a process that may hold its files. Each is read when it is first needed, and only once.

use super::offer::Offer;
use crate::base::id::Pid;
use crate::base::mapping::guest_path;
use crate::base::text::Name;
use crate::proc::Process;
use crate::proc::gvisor::Sandbox;
use crate::sys::blob::Blob;
use crate::sys::fs::Root;
use std::io;
use std::sync::{Arc, OnceLock};

/// The default is for a process that is gone.
#[derive(Default)]
pub(crate) struct Surroundings {
    pub process: Option<Process>,
    /// The sandbox that the process is a stub of.
    pub sandbox: Option<Sandbox>,
    /// Its mount namespace and root, if they are not ours.
    pub(super) view: Option<(Name, Name)>,
    root: OnceLock<io::Result<Root>>,
    gofers: OnceLock<Vec<Gofer>>,
    /// The binaries in the sandbox's memory and filestores.
    pub(super) stored: OnceLock<Vec<Offer>>,
    descriptors: OnceLock<Vec<Descriptor>>,
}

impl Surroundings {
    pub fn of(process: &Process) -> Self {
        let view = process
            .view()
            .filter(|view| Some(view) != Process::our_view());
        Self {
            process: Some(process.clone()),
            sandbox: Sandbox::of_stub(process),
            view,
            ..Self::default()
        }
    }

    /// Whether a path means another file to the process than to us.
    pub fn is_foreign(&self) -> bool {
        self.view.is_some()
    }

    /// The process's root directory, or `None` if there is no process.
    pub fn root(&self) -> Option<&io::Result<Root>> {
        let process = self.process.as_ref()?;
        Some(self.root.get_or_init(|| process.root()))
    }

    /// A path from maps as the process itself would spell it: without its chroot or the gofer's prefix.
    pub fn own_path(&self, path: &Name) -> Name {
        if self.sandbox.is_some() {
            return guest_path(path);
        }
        if let Some((_, root)) = &self.view
            && let Some(inside) = path.strip_prefix(&**root)
            && inside.starts_with(b"/")
        {
            return Name::new(inside);
        }
        path.clone()
    }

    pub(super) fn gofers(&self) -> &[Gofer] {
        self.gofers.get_or_init(|| {
            let mut gofers = Vec::new();
            for (process, _) in self.sandbox.iter().flat_map(Sandbox::gofers) {
                if let Ok(root) = process.root() {
                    let pid = process.id.pid;
                    gofers.push(Gofer { pid, root });
                }
            }
            gofers
        })
    }

    /// The process's descriptors. A stub has closed its own, but its sentry holds every file that the guest maps.
    pub(super) fn descriptors(&self) -> &[Descriptor] {
        self.descriptors
            .get_or_init(|| match (&self.sandbox, &self.process) {
                (Some(sandbox), _) => Descriptor::all_of(&sandbox.sentry),
                (None, Some(process)) => Descriptor::all_of(process),
                (None, None) => Vec::new(),
            })
    }
}

/// The process that serves a container's files to a gVisor sandbox.
pub(super) struct Gofer {
    pid: Pid,
    pub root: Root,
}

impl Gofer {
    pub fn place(&self) -> String {
        format!("the root of the gofer, pid {}", self.pid)
    }
}

/// A descriptor of the process or of its sentry.
pub(super) struct Descriptor {
    holder: Arc<Process>,
    /// Its name in the holder's /proc directory, such as `fd/3`.
    link: String,
    pub path: Name,
}

impl Descriptor {
    fn all_of(holder: &Process) -> Vec<Self> {
        let open = holder.descriptors().unwrap_or_default();
        let holder = Arc::new(holder.clone());
        let descriptors = open.into_iter().map(|(link, path)| Self {
            holder: holder.clone(),
            link,
            path,
        });
        descriptors.collect()
    }

    pub fn place(&self) -> String {
        let number = self.link.trim_start_matches("fd/");
        format!("descriptor {number} of pid {}", self.holder.id.pid)
    }

    pub fn open(&self) -> io::Result<Blob> {
        self.holder.open_link(&self.link)
    }
}
