//! Directories whose new content belongs to their owner, also when root fills them.
//!
//! Under `sudo`, perf's cache is often in the user's home. If root's files there stayed root's, the user could not
//! change them later.

use super::raw::path_of_fd;
use rustix::fs::{AtFlags, Gid, Mode, OFlags, Uid, chownat, mkdirat, openat};
use rustix::io::Errno;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, fchown, symlink};
use std::path::{Path, PathBuf};

const ROOT: u32 = 0;
/// The mode for a directory whose permissions are left to the umask.
const DEFAULT_MODE: u32 = 0o777;
/// How far down [`OwnedDirectory::give_subdirectories`] goes.
const MAX_DEPTH: usize = 64;

/// A directory that exists.
pub(crate) enum OwnedDirectory {
    /// What we create in it stays ours.
    Ours(PathBuf),
    /// We are root, and it is another user's. That user could swap any part of a path for a symlink,
    /// so the directory is held open and no link below it is followed.
    Theirs {
        directory: File,
        user: u32,
        group: u32,
    },
}

impl OwnedDirectory {
    /// Opens the directory at `path`. If it has to be made, it belongs to the owner of the nearest one above.
    pub fn create(path: &Path) -> io::Result<Self> {
        let path = std::path::absolute(path)?;
        let existing = path
            .ancestors()
            .find(|above| above.exists())
            .unwrap_or(&path);
        let missing = path.strip_prefix(existing).unwrap_or(Path::new(""));
        Self::open(existing)?.subdirectory(missing, DEFAULT_MODE)
    }

    fn open(path: &Path) -> io::Result<Self> {
        if !rustix::process::geteuid().is_root() {
            return Ok(Self::Ours(path.into()));
        }
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let directory = File::from(rustix::fs::open(path, flags, Mode::empty())?);
        let meta = directory.metadata()?;
        if meta.uid() == ROOT {
            return Ok(Self::Ours(path.into()));
        }
        Ok(Self::Theirs {
            directory,
            user: meta.uid(),
            group: meta.gid(),
        })
    }

    /// The directory at the relative path `below`, which is made with this mode if it is missing.
    pub fn subdirectory(&self, below: &Path, mode: u32) -> io::Result<Self> {
        match self {
            Self::Ours(path) => {
                let path = path.join(below);
                DirBuilder::new().recursive(true).mode(mode).create(&path)?;
                Ok(Self::Ours(path))
            }
            Self::Theirs {
                directory,
                user,
                group,
            } => Ok(Self::Theirs {
                directory: self.descend(directory, below, mode)?,
                user: *user,
                group: *group,
            }),
        }
    }

    /// Opens `below` one component at a time, and makes those that are missing. No symlink is followed.
    fn descend(&self, top: &File, below: &Path, mode: u32) -> io::Result<File> {
        let mut directory = top.try_clone()?;
        for name in below {
            match mkdirat(&directory, name, Mode::from_raw_mode(mode)) {
                Ok(()) | Err(Errno::EXIST) => {}
                Err(error) => return Err(error.into()),
            }
            let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            directory = openat(&directory, name, flags, Mode::empty())?.into();
            // This also gives away one that perf or an earlier run has made as root, which would keep the owner out.
            self.give(&directory)?;
        }
        Ok(directory)
    }

    /// Gives the owner every directory below that another program has made as root, and that would keep the owner
    /// out. Files stay as they are, since they may be hard links to the system's.
    pub fn give_subdirectories(&self) -> io::Result<()> {
        self.give_to_depth(MAX_DEPTH)
    }

    fn give_to_depth(&self, depth: usize) -> io::Result<()> {
        if matches!(self, Self::Ours(_)) || depth == 0 {
            return Ok(());
        }
        for entry in fs::read_dir(self.path())? {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                // Opening a subdirectory is what gives it away.
                let below = self.subdirectory(entry.file_name().as_ref(), DEFAULT_MODE)?;
                below.give_to_depth(depth - 1)?;
            }
        }
        Ok(())
    }

    /// A path that leads to the directory for as long as this value lives.
    pub fn path(&self) -> PathBuf {
        match self {
            Self::Ours(path) => path.clone(),
            Self::Theirs { directory, .. } => path_of_fd(directory),
        }
    }

    /// Whether the file at `path` belongs to the user that new ones do.
    pub fn has_same_owner(&self, path: &Path) -> bool {
        match self {
            Self::Ours(_) => true,
            Self::Theirs { user, .. } => {
                fs::symlink_metadata(path).is_ok_and(|meta| meta.uid() == *user)
            }
        }
    }

    /// Gives a file of ours to the directory's owner.
    pub fn give(&self, file: &File) -> io::Result<()> {
        if let &Self::Theirs { user, group, .. } = self
            && file.metadata()?.uid() == ROOT
        {
            fchown(file, Some(user), Some(group))?;
        }
        Ok(())
    }

    /// Makes the symlink `name` in the directory.
    pub fn symlink(&self, target: &Path, name: &str) -> io::Result<()> {
        let link = self.path().join(name);
        symlink(target, &link)?;
        let &Self::Theirs { user, group, .. } = self else {
            return Ok(());
        };
        // The owner may have put another file in its place by now. So it is opened, and given away only if it is a link.
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let made = File::from(rustix::fs::open(&link, flags, Mode::empty())?);
        if made.metadata()?.is_symlink() {
            let user = Uid::from_raw(user);
            let group = Gid::from_raw(group);
            chownat(&made, "", Some(user), Some(group), AtFlags::EMPTY_PATH)?;
        }
        Ok(())
    }
}
