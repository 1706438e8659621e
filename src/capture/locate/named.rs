//! What the user's flags point at.

use super::archives::GivenArchive;
use super::directory::SearchDirectory;
use super::slow::{DebugServer, SlowSources};
use crate::base::error::{Context, Error, ErrorKind, Result};
use crate::base::id::Pid;
use crate::base::text::Name;
use crate::proc::procfs::Proc;
use crate::store::image::{self, Image};
use crate::symbols::elf::Elf;
use crate::symbols::elf::compare::same_program;
use crate::sys::fs::Root;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// `--binary-ns`: a path in another process's mount namespace.
#[derive(Clone, Debug)]
pub(crate) struct SiblingPath {
    pub pid: Pid,
    pub path: PathBuf,
}

/// `--binary-ns`, `--binary`, `--symfs`, `--image` and `--debug-dir`, as they were given.
#[derive(Clone, Debug, Default)]
pub(crate) struct Flags {
    pub siblings: Vec<SiblingPath>,
    pub binaries: Vec<PathBuf>,
    pub symfs: Vec<PathBuf>,
    pub images: Vec<PathBuf>,
    pub debug_dirs: Vec<PathBuf>,
    pub debug_servers: Vec<DebugServer>,
}

pub(super) struct NamedFile {
    pub elf: Elf,
    pub path: Name,
    /// The flag that named it.
    pub flag: String,
    /// The process in whose mount namespace it is, if that is not ours.
    sibling: Option<Pid>,
    /// Whether it has turned out to be a build of some mapped binary.
    is_matched: AtomicBool,
}

/// A copy of a target's root.
pub(super) struct Symfs {
    /// The flag that named it.
    pub flag: String,
    pub root: Root,
    /// Whether its files go by the last part of their paths.
    pub is_flat: bool,
}

/// The flags, with everything that they name opened.
#[derive(Default)]
pub(crate) struct Hints {
    pub(super) files: Vec<NamedFile>,
    pub(super) directories: Vec<SearchDirectory>,
    pub(super) sibling_roots: Vec<Root>,
    pub(super) symfs: Vec<Symfs>,
    pub(super) images: Vec<Image>,
    pub(super) debug_dirs: Vec<SearchDirectory>,
    pub slow: SlowSources,
}

fn describe(path: &Path, sibling: Option<Pid>) -> String {
    match sibling {
        Some(pid) => format!("{} in the mount namespace of pid {pid}", path.display()),
        None => path.display().to_string(),
    }
}

/// The directory of `--symfs DIR[,LAYOUT]`, and whether its layout is flat.
fn parse_symfs(given: &Path) -> (&Path, bool) {
    let bytes = given.as_os_str().as_bytes();
    let (directory, is_flat) = match bytes.strip_suffix(b",flat") {
        Some(directory) => (directory, true),
        None => (bytes.strip_suffix(b",hierarchy").unwrap_or(bytes), false),
    };
    (Path::new(OsStr::from_bytes(directory)), is_flat)
}

fn enter_on_host(flag: &str, path: &Path) -> Result<Root> {
    Root::HOST
        .enter(path)
        .context(|| format!("cannot open {flag} {}", path.display()))
}

fn enter_namespace(proc: &Arc<Proc>, pid: Pid) -> Result<Root> {
    let root = proc.process(pid)?.root();
    match root.context(|| format!("cannot enter the mount namespace of pid {pid}")) {
        Err(error) if error.kind == ErrorKind::Denied => {
            Err(error.help("run as that process's user, or with CAP_SYS_PTRACE"))
        }
        result => result,
    }
}

impl Hints {
    pub fn open(flags: &Flags, proc: &Arc<Proc>) -> Result<Self> {
        let mut hints = Self::default();
        for SiblingPath { pid, path } in &flags.siblings {
            let root = enter_namespace(proc, *pid)?;
            let flag = format!("--binary-ns {pid}:{}", path.display());
            hints.add_path(flag, &root, &Path::new("/").join(path), Some(*pid))?;
            hints.sibling_roots.push(root);
        }
        for path in &flags.binaries {
            let flag = format!("--binary {}", path.display());
            hints.add_path(flag, &Root::HOST, path, None)?;
        }
        for given in &flags.images {
            hints.images.extend(image::open(given)?);
        }
        for given in &flags.symfs {
            let (directory, is_flat) = parse_symfs(given);
            hints.symfs.push(Symfs {
                flag: format!("--symfs {}", given.display()),
                root: enter_on_host("--symfs", directory)?,
                is_flat,
            });
            if is_flat {
                hints.add_debug_dir("--symfs", directory);
            }
        }
        for path in &flags.debug_dirs {
            if path.is_file() {
                hints.slow.archives.push(GivenArchive::open(path)?);
                continue;
            }
            let directory = enter_on_host("--debug-dir", path)?;
            let archives = GivenArchive::all_in(&directory, path);
            hints.slow.archives.extend(archives);
            hints.add_debug_dir("--debug-dir", path);
        }
        hints.slow.servers = flags.debug_servers.clone();
        Ok(hints)
    }

    fn add_debug_dir(&mut self, flag: &str, path: &Path) {
        let directory = SearchDirectory::new(flag.into(), Root::HOST, path.into());
        self.debug_dirs.push(directory);
    }

    /// Adds a binary, or a directory to search for binaries.
    fn add_path(
        &mut self,
        flag: String,
        root: &Root,
        path: &Path,
        sibling: Option<Pid>,
    ) -> Result<()> {
        if root.enter(path).is_ok() {
            let directory = SearchDirectory::new(flag, root.clone(), path.into());
            self.directories.push(directory);
            return Ok(());
        }
        let file = root
            .open(path)
            .context(|| format!("cannot open {}", describe(path, sibling)))?;
        let elf = Elf::parse(file)
            .context(|| format!("cannot use {}", describe(path, sibling)))
            .map_err(|error| {
                error.help("name the executable or library itself, not a script or an archive")
            })?;
        self.files.push(NamedFile {
            elf,
            path: Name::of_path(path),
            flag,
            sibling,
            is_matched: AtomicBool::new(false),
        });
        Ok(())
    }

    /// Whether the user offered no binary.
    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
            && self.directories.is_empty()
            && self.symfs.is_empty()
            && self.images.is_empty()
    }

    /// Whether a file that the user named has matched nothing so far.
    pub fn has_unmatched(&self) -> bool {
        self.first_unmatched().is_some()
    }

    fn first_unmatched(&self) -> Option<&NamedFile> {
        self.files
            .iter()
            .find(|file| !file.is_matched.load(Ordering::Relaxed))
    }

    /// The named files that are builds of the same program as `elf`. They count as matched.
    pub(super) fn copies_of(&self, elf: &Elf) -> Vec<Elf> {
        let mut copies = Vec::new();
        for file in &self.files {
            if same_program(&file.elf, elf) {
                file.is_matched.store(true, Ordering::Relaxed);
                copies.push(file.elf.clone());
            }
        }
        copies
    }

    /// Fails if a file that the user named matched nothing. `running` holds the path and identity of each binary
    /// that `subject` runs, the main one first.
    pub fn check_matched(&self, subject: &str, running: &[(Name, String)]) -> Result<()> {
        let Some(file) = self.first_unmatched() else {
            return Ok(());
        };
        let with_same_name = running
            .iter()
            .find(|(path, _)| path.base() == file.path.base());
        let meant = match with_same_name.or(running.first()) {
            Some((path, identity)) => format!("{identity} ({path})"),
            None => "no file".into(),
        };
        let help = match file.sibling {
            Some(pid) => format!(
                "leave out the path (--binary-ns {pid}) to search that namespace for the right file"
            ),
            None => "give the build that is running, or a directory to search for it".into(),
        };
        let given = describe(file.path.as_path(), file.sibling);
        Err(
            Error::new(format!("{given} is not a binary that {subject} runs"))
                .detail(format!("running:   {meant}"))
                .detail(format!("candidate: {}", file.elf.identity()))
                .help(help),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn symfs_takes_the_layouts_that_perf_does() {
        let cases = [
            ("/copy", "/copy", false),
            ("/copy,hierarchy", "/copy", false),
            ("/copy,flat", "/copy", true),
            ("/a,flat,hierarchy", "/a,flat", false),
            ("/a,b", "/a,b", false),
        ];
        for (given, directory, is_flat) in cases {
            assert_eq!(
                parse_symfs(Path::new(given)),
                (Path::new(directory), is_flat)
            );
        }
    }
}
