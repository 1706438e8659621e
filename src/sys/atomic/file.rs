//! A file that gets its name only when it is finished.

use crate::sys::raw::path_of_fd;
use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use tempfile::TempPath;

/// How the names of our unfinished files and directories start.
pub(crate) const TEMP_PREFIX: &str = ".perfmap-gen-";

/// A file that is being written. Where the filesystem allows it, the file has no name until it is finished, so even
/// `kill -9` leaves nothing behind.
pub(crate) struct AtomicFile {
    file: File,
    directory: PathBuf,
    /// The file's name for the time being, if it could not be made without one.
    temp_name: Option<TempPath>,
}

impl AtomicFile {
    /// Starts a file with mode 0600 that will end up in `directory`.
    pub fn new(directory: &Path) -> io::Result<Self> {
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        // A file without a name can be given one only through /proc.
        if Path::new("/proc/self/fd").exists()
            && let Ok(fd) = rustix::fs::open(directory, flags, Mode::RUSR | Mode::WUSR)
        {
            return Ok(Self {
                file: fd.into(),
                directory: directory.to_owned(),
                temp_name: None,
            });
        }
        Self::with_temp_name(directory)
    }

    fn with_temp_name(directory: &Path) -> io::Result<Self> {
        fs::metadata(directory)?;
        let (file, temp_name) = match tempfile::Builder::new()
            .prefix(TEMP_PREFIX)
            .tempfile_in(directory)
        {
            Ok(named) => named.into_parts(),
            Err(error) => {
                // This error's text has the temporary name, which would only confuse. The directory's own error is
                // better, if there is one.
                File::open(directory)?;
                return Err(error.kind().into());
            }
        };
        Ok(Self {
            file,
            directory: directory.to_owned(),
            temp_name: Some(temp_name),
        })
    }

    /// Starts a file that will end up in the directory of `path`.
    pub fn beside(path: &Path) -> io::Result<Self> {
        Self::new(directory_of(path))
    }

    pub fn file(&mut self) -> &mut File {
        &mut self.file
    }

    pub fn set_mode(&self, mode: u32) -> io::Result<()> {
        self.file.set_permissions(Permissions::from_mode(mode))
    }

    /// Puts the file at `path` in place of whatever is there. A symlink is replaced, not followed.
    pub fn replace(mut self, path: &Path) -> io::Result<()> {
        let temp_name = match self.temp_name.take() {
            Some(temp_name) => temp_name,
            None => {
                if self.link(path).is_ok() {
                    return Ok(());
                }
                // A link cannot take the place of another file. A rename can, but it needs a name to start from.
                self.link_to_temp_name()?
            }
        };
        // If the file were still open, another run would take it for one that is still being written.
        drop(self.file);
        temp_name.persist(path).map_err(|failure| failure.error)
    }

    /// Puts the file at `path` unless something is there already. Returns whether it did.
    pub fn create(mut self, path: &Path) -> io::Result<bool> {
        let result = match self.temp_name.take() {
            Some(temp_name) => temp_name
                .persist_noclobber(path)
                .map_err(|failure| failure.error),
            None => self.link(path),
        };
        match result {
            Ok(()) => Ok(true),
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
            Err(error) => Err(error),
        }
    }

    fn link(&self, to: &Path) -> io::Result<()> {
        let from = path_of_fd(&self.file);
        Ok(rustix::fs::linkat(
            CWD,
            from,
            CWD,
            to,
            AtFlags::SYMLINK_FOLLOW,
        )?)
    }

    fn link_to_temp_name(&self) -> io::Result<TempPath> {
        let named = tempfile::Builder::new()
            .prefix(TEMP_PREFIX)
            .make_in(&self.directory, |to| self.link(to))?;
        Ok(named.into_temp_path())
    }
}

/// Replaces the file at `path` with one that has `bytes`.
pub(crate) fn write(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut atomic_file = AtomicFile::beside(path)?;
    atomic_file.file().write_all(bytes)?;
    atomic_file.replace(path)
}

/// Like [`write()`], but the bytes reach the disk before the name does. This is for a file in which nothing would show
/// the damage from a power cut.
pub(crate) fn write_synced(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut atomic_file = AtomicFile::beside(path)?;
    atomic_file.file().write_all(bytes)?;
    atomic_file.file().sync_data()?;
    atomic_file.replace(path)
}

/// The directory that `path` is in.
pub(crate) fn directory_of(path: &Path) -> &Path {
    match path.parent() {
        Some(parent) if !parent.as_os_str().is_empty() => parent,
        _ => Path::new("."),
    }
}

/// Makes a directory, and those above it that are missing, so that only our user can enter them.
pub(crate) fn create_private_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replace_takes_a_file_s_place_and_create_does_not() {
        for start in [AtomicFile::new, AtomicFile::with_temp_name] {
            let directory = tempfile::tempdir().unwrap();
            let path = directory.path().join("file");
            let with = |text: &str| {
                let mut atomic_file = start(directory.path()).unwrap();
                atomic_file.file().write_all(text.as_bytes()).unwrap();
                atomic_file
            };
            assert!(with("first").create(&path).unwrap());
            with("second").replace(&path).unwrap();
            assert!(!with("third").create(&path).unwrap());
            assert_eq!(fs::read_to_string(&path).unwrap(), "second");
            assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);
        }
    }
}
