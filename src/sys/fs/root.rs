//! Resolves paths inside a directory, as they would be resolved after a `chroot` to it.

use super::identity::cached_inode;
use super::regular::open_blob;
use crate::base::id::Inode;
use crate::base::limits;
use crate::base::text::Name;
use crate::sys::blob::Blob;
use crate::sys::deadline;
use rustix::fs::{CWD, Dir, Mode, OFlags, ResolveFlags, openat, openat2, readlinkat};
use rustix::io::Errno;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// The kernel follows this many symlinks in one path, and so do we.
const MAX_SYMLINKS: usize = 40;

/// A directory that paths cannot leave, or the host's own view of the world.
#[derive(Clone)]
pub(crate) struct Root(View);

#[derive(Clone)]
enum View {
    Host,
    Jail(Arc<OwnedFd>),
    /// A directory in a tree of files.
    Tree(Arc<dyn FileTree>, PathBuf),
}

/// Files that are on no filesystem, such as those of a container image. No path leads out of them.
pub(crate) trait FileTree: Send + Sync {
    /// Opens the regular file at `path`.
    fn open(&self, path: &Path) -> io::Result<Blob>;
    /// Fails unless `path` is a directory.
    fn check_directory(&self, path: &Path) -> io::Result<()>;
    fn names(&self, directory: &Path) -> io::Result<Vec<Name>>;
}

/// `path` below `directory`, even if it is absolute.
fn below(directory: &Path, path: &Path) -> PathBuf {
    directory.join(path.strip_prefix("/").unwrap_or(path))
}

impl Root {
    pub const HOST: Self = Self(View::Host);

    /// A root whose files can be opened and listed. They have no inodes, and a search finds none of them.
    pub fn of_tree(tree: Arc<dyn FileTree>) -> Self {
        Self(View::Tree(tree, "/".into()))
    }

    /// The directory at `path` below `dir`, such as `root` in a process's directory in /proc.
    pub fn jail(dir: impl AsFd, path: &Path) -> io::Result<Self> {
        let dir = dir.as_fd().try_clone_to_owned()?;
        let path = path.to_owned();
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let jail = deadline::within(limits::ANSWER_TIME, move || {
            Ok(openat(dir, path, flags, Mode::empty())?)
        })?;
        Ok(Self::jailed_in(jail))
    }

    /// The directory at `path` in this root, as a root of its own.
    pub fn enter(&self, path: &Path) -> io::Result<Self> {
        if let View::Tree(tree, directory) = &self.0 {
            let inner = below(directory, path);
            tree.check_directory(&inner)?;
            return Ok(Self(View::Tree(tree.clone(), inner)));
        }
        let path = path.to_owned();
        let jail = self
            .within_deadline(move |root| root.open_fd(&path, OFlags::PATH | OFlags::DIRECTORY))?;
        Ok(Self::jailed_in(jail))
    }

    fn jailed_in(directory: OwnedFd) -> Self {
        Self(View::Jail(Arc::new(directory)))
    }

    /// Opens the regular file at `path`.
    pub fn open(&self, path: &Path) -> io::Result<Blob> {
        if let View::Tree(tree, directory) = &self.0 {
            return tree.open(&below(directory, path));
        }
        let root = self.clone();
        let path = path.to_owned();
        open_blob(move |flags| root.open_fd(&path, flags))
    }

    /// The inode of the file or directory that `path` leads to. It is not opened for reading.
    pub fn inode_at(&self, path: &Path) -> io::Result<Inode> {
        let path = path.to_owned();
        self.within_deadline(move |root| cached_inode(root.open_fd(&path, OFlags::PATH)?, ""))
    }

    /// The names in this directory, as far as the search limit reaches.
    pub fn names(&self) -> Vec<Name> {
        let names = match &self.0 {
            View::Tree(tree, directory) => tree.names(directory),
            View::Host | View::Jail(_) => self.within_deadline(Self::read_names),
        };
        names.unwrap_or_default()
    }

    fn read_names(&self) -> io::Result<Vec<Name>> {
        let dir = self.open_fd(Path::new("."), OFlags::RDONLY | OFlags::DIRECTORY)?;
        let mut names = Vec::new();
        for entry in Dir::new(dir)?
            .map_while(Result::ok)
            .take(limits::SEARCH_ENTRIES)
        {
            names.push(Name::new(entry.file_name().to_bytes()));
        }
        Ok(names)
    }

    fn within_deadline<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let root = self.clone();
        deadline::within(limits::ANSWER_TIME, move || work(&root))
    }

    /// Opens whatever is at `path`. This can block for ever, so the caller must be within a deadline.
    pub(super) fn open_fd(&self, path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
        let flags = flags | OFlags::CLOEXEC;
        let jail = match &self.0 {
            View::Host => return Ok(openat(CWD, path, flags, Mode::empty())?),
            View::Jail(jail) => jail,
            View::Tree(..) => return Err(io::ErrorKind::Unsupported.into()),
        };
        let inside = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        match openat2(jail, path, flags, Mode::empty(), inside) {
            // gVisor and kernels before 5.6 lack openat2, seccomp may refuse it, and a rename
            // elsewhere may interrupt it.
            Err(Errno::NOSYS | Errno::PERM | Errno::AGAIN) => walk(jail, path, flags),
            result => Ok(result?),
        }
    }
}

/// Does what `RESOLVE_IN_ROOT` does, one component at a time. The kernel is never asked to follow a symlink or `..`.
fn walk(jail: &OwnedFd, path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
    let mut pending = Vec::new();
    push_components(&mut pending, path.as_os_str().as_bytes());
    // These are the directories from the jail down to where the walk is. With none, `..` stays in the jail.
    let mut entered: Vec<OwnedFd> = Vec::new();
    let mut symlinks = 0;
    while let Some(name) = pending.pop() {
        let here = entered.last().unwrap_or(jail);
        if name == b".." {
            entered.pop();
        } else if let Ok(target) = readlinkat(here, &name[..], Vec::new()) {
            symlinks += 1;
            if symlinks > MAX_SYMLINKS {
                return Err(Errno::LOOP.into());
            }
            if target.to_bytes().starts_with(b"/") {
                entered.clear();
            }
            push_components(&mut pending, target.to_bytes());
        } else if pending.is_empty() {
            return Ok(openat(
                here,
                &name[..],
                flags | OFlags::NOFOLLOW,
                Mode::empty(),
            )?);
        } else {
            let step = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            entered.push(openat(here, &name[..], step, Mode::empty())?);
        }
    }
    let here = entered.last().unwrap_or(jail);
    Ok(openat(here, ".", flags, Mode::empty())?)
}

/// Pushes the components of `path` in reverse, so that its first one is the next to be popped.
fn push_components(pending: &mut Vec<Vec<u8>>, path: &[u8]) {
    for name in path.rsplit(|&byte| byte == b'/') {
        if !matches!(name, b"" | b".") {
            pending.push(name.to_vec());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs::File;
    use std::os::unix::fs::symlink;

    #[test]
    fn the_walk_without_openat2_stays_inside_the_root() {
        let outside = tempfile::tempdir().unwrap();
        let inside = outside.path().join("root");
        std::fs::create_dir_all(inside.join("bin")).unwrap();
        std::fs::write(outside.path().join("file"), "outside").unwrap();
        std::fs::write(inside.join("file"), "inside").unwrap();
        symlink("../../file", inside.join("bin/up")).unwrap();
        symlink("/file", inside.join("bin/absolute")).unwrap();
        symlink(outside.path().join("file"), inside.join("bin/host")).unwrap();
        symlink("loop", inside.join("loop")).unwrap();
        let jail = OwnedFd::from(File::open(&inside).unwrap());
        let read = |path: &str| {
            io::read_to_string(File::from(walk(&jail, path.as_ref(), OFlags::RDONLY)?))
        };
        for path in ["/bin/up", "bin/absolute", "/../file", "/bin/../../file"] {
            assert_eq!(read(path).unwrap(), "inside", "{path}");
        }
        assert_eq!(
            read("/bin/host").unwrap_err().kind(),
            io::ErrorKind::NotFound
        );
        assert_eq!(read("/loop").unwrap_err().raw_os_error(), Some(libc::ELOOP));
    }
}
