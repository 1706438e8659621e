//! What the user's flags point at.

use super::folder::Folder;
use crate::elf::Elf;
use crate::elf::compare::same_program;
use crate::error::{Context, Error, ErrorKind, Result};
use crate::id::Pid;
use crate::process::procfs::Proc;
use crate::sys::fs::Root;
use crate::text::Name;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// `--binary-ns`: a path in another process's mount namespace.
#[derive(Clone, Debug)]
pub(crate) struct SiblingPath {
    pub pid: Pid,
    pub path: PathBuf,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Flags {
    pub siblings: Vec<SiblingPath>,
    pub binaries: Vec<PathBuf>,
    pub symfs: Vec<PathBuf>,
    pub debug_dirs: Vec<PathBuf>,
}

pub(super) struct NamedFile {
    pub elf: Elf,
    pub path: Name,
    /// The flag that named it.
    pub flag: String,
    sibling: Option<Pid>,
    matched: AtomicBool,
}

/// The flags, with everything that they name opened.
#[derive(Default)]
pub(crate) struct Hints {
    pub(super) files: Vec<NamedFile>,
    pub(super) folders: Vec<Folder>,
    pub(super) sibling_roots: Vec<Root>,
    pub(super) symfs: Vec<(PathBuf, Root)>,
    pub(super) debug_dirs: Vec<Folder>,
}

fn describe(path: &Path, sibling: Option<Pid>) -> String {
    path.display().to_string() + &sibling.map(|pid| format!(" in the mount namespace of pid {pid}")).unwrap_or_default()
}

/// The folder of `--symfs DIR[,LAYOUT]`, and whether its files go by the last part of their paths.
pub(super) fn symfs_layout(given: &Path) -> (&Path, bool) {
    use std::os::unix::ffi::OsStrExt;
    let before = |layout: &[u8]| given.as_os_str().as_bytes().strip_suffix(layout).map(std::ffi::OsStr::from_bytes);
    (before(b",flat").or(before(b",hierarchy")).map_or(given, Path::new), before(b",flat").is_some())
}

impl Hints {
    pub fn open(flags: &Flags, proc: &Arc<Proc>) -> Result<Self> {
        let mut hints = Self::default();
        for SiblingPath { pid, path } in &flags.siblings {
            let root = proc.process(*pid)?.root().context(|| format!("cannot enter the mount namespace of pid {pid}"));
            let root = root.map_err(|error| {
                if error.kind == ErrorKind::Denied {
                    error.help("run as that process's user, or with CAP_SYS_PTRACE")
                } else {
                    error
                }
            })?;
            hints.add(
                format!("--binary-ns {pid}:{}", path.display()),
                &root,
                &Path::new("/").join(path),
                Some(*pid),
            )?;
            hints.sibling_roots.push(root);
        }
        for path in &flags.binaries {
            hints.add(format!("--binary {}", path.display()), &Root::HOST, path, None)?;
        }
        let enter = |flag: &str, path: &Path| {
            Root::HOST.enter(path).context(|| format!("cannot open {flag} {}", path.display()))
        };
        for path in &flags.symfs {
            let (folder, is_flat) = symfs_layout(path);
            hints.symfs.push((path.clone(), enter("--symfs", folder)?));
            hints.debug_dirs.extend(is_flat.then(|| Folder::new("--symfs".into(), Root::HOST, folder.into())));
        }
        for path in &flags.debug_dirs {
            enter("--debug-dir", path)?;
            hints.debug_dirs.push(Folder::new("--debug-dir".into(), Root::HOST, path.clone()));
        }
        Ok(hints)
    }

    fn add(&mut self, flag: String, root: &Root, path: &Path, sibling: Option<Pid>) -> Result<()> {
        if root.enter(path).is_ok() {
            self.folders.push(Folder::new(flag, root.clone(), path.into()));
            return Ok(());
        }
        let file = root.open(path).context(|| format!("cannot open {}", describe(path, sibling)))?;
        let elf = Elf::parse(file).context(|| format!("cannot use {}", describe(path, sibling)));
        let elf =
            elf.map_err(|error| error.help("name the executable or library itself, not a script or an archive"))?;
        self.files.push(NamedFile { elf, path: Name::of_path(path), flag, sibling, matched: false.into() });
        Ok(())
    }

    /// Whether the user offered any binary.
    pub fn is_empty(&self) -> bool {
        self.files.is_empty() && self.folders.is_empty() && self.symfs.is_empty()
    }

    /// Whether a file that the user named has matched nothing so far.
    pub fn has_unmatched(&self) -> bool {
        self.files.iter().any(|file| !file.matched.load(Ordering::Relaxed))
    }

    /// The named files that are builds of the same program as `elf`. They count as matched.
    pub(super) fn copies_of(&self, elf: &Elf) -> Vec<Elf> {
        let copies = self.files.iter().filter(|file| same_program(&file.elf, elf));
        copies.inspect(|file| file.matched.store(true, Ordering::Relaxed)).map(|file| file.elf.clone()).collect()
    }

    /// Fails if a file that the user named matched nothing. `running` holds the path and identity
    /// of each binary that `subject` runs, the main one first.
    pub fn check_matched(&self, subject: &str, running: &[(Name, String)]) -> Result<()> {
        let Some(file) = self.files.iter().find(|file| !file.matched.load(Ordering::Relaxed)) else { return Ok(()) };
        let meant = running.iter().find(|(path, _)| path.base() == file.path.base()).or(running.first());
        let running = meant.map_or("no file".into(), |(path, identity)| format!("{identity} ({path})"));
        let help = match file.sibling {
            Some(pid) => format!("leave out the path (--binary-ns {pid}) to search that namespace for the right file"),
            None => "give the build that is running, or a folder to search for it".into(),
        };
        let message = format!("{} is not a binary that {subject} runs", describe(file.path.as_path(), file.sibling));
        Err(Error::new(message)
            .detail(format!("running:   {running}"))
            .detail(format!("candidate: {}", file.elf.identity()))
            .help(help))
    }
}
