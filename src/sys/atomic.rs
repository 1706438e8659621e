//! Files that appear whole or not at all.

use crate::error::{Context, Result};
use rustix::fs::{self as raw, AtFlags, CWD, Mode, OFlags};
use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

/// How the names of our unfinished files and folders start.
pub(crate) const TEMP_PREFIX: &str = ".perfmap-gen-";

/// A file being written. It has no name until it is finished, where the filesystem allows that,
/// so even `kill -9` leaves nothing behind.
pub(crate) struct Draft {
    file: File,
    folder: PathBuf,
    name: Option<tempfile::TempPath>,
}

/// The folder that `path` is in.
pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

pub(crate) fn create_private_dir(path: &Path) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(path)
}

impl Draft {
    /// Starts a file with mode 0600 that will end up in `folder`.
    pub fn new(folder: &Path) -> io::Result<Self> {
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        // Naming it later goes through /proc.
        if Path::new("/proc/self/fd").exists()
            && let Ok(fd) = raw::open(folder, flags, Mode::RUSR | Mode::WUSR)
        {
            return Ok(Self { file: fd.into(), folder: folder.to_owned(), name: None });
        }
        fs::metadata(folder)?;
        let named = tempfile::Builder::new().prefix(TEMP_PREFIX).tempfile_in(folder);
        // Without the temporary name, which would only confuse.
        let plain = |error: io::Error| File::open(folder).err().unwrap_or(error.kind().into());
        let (file, name) = named.map_err(plain)?.into_parts();
        Ok(Self { file, folder: folder.to_owned(), name: Some(name) })
    }

    pub fn beside(path: &Path) -> io::Result<Self> {
        Self::new(folder_of(path))
    }

    pub fn file(&mut self) -> &mut File {
        &mut self.file
    }

    pub fn set_mode(&self, mode: u32) -> io::Result<()> {
        self.file.set_permissions(Permissions::from_mode(mode))
    }

    fn link(&self, to: &Path) -> io::Result<()> {
        let from = format!("/proc/self/fd/{}", self.file.as_raw_fd());
        Ok(raw::linkat(CWD, from, CWD, to, AtFlags::SYMLINK_FOLLOW)?)
    }

    /// Puts the file at `path` in place of whatever is there. A symlink is replaced, not followed.
    pub fn replace(mut self, path: &Path) -> io::Result<()> {
        let name = match self.name.take() {
            Some(name) => name,
            None if self.link(path).is_ok() => return Ok(()),
            None => {
                let named = tempfile::Builder::new().prefix(TEMP_PREFIX).make_in(&self.folder, |to| self.link(to));
                named?.into_temp_path()
            }
        };
        // Or another run would take it for one that is still being written.
        drop(self.file);
        name.persist(path).map_err(|failure| failure.error)
    }

    /// Puts the file at `path` unless something is there already. Says whether it did.
    pub fn create(mut self, path: &Path) -> io::Result<bool> {
        let result = match self.name.take() {
            Some(name) => name.persist_noclobber(path).map_err(|failure| failure.error),
            None => self.link(path),
        };
        match result {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
            result => result.map(|()| true),
        }
    }
}

/// Replaces `path` with `bytes`.
pub(crate) fn write(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut draft = Draft::beside(path)?;
    draft.file().write_all(bytes)?;
    draft.replace(path)
}

/// The same for a file in which nothing would show the damage from a power cut.
pub(crate) fn write_synced(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut draft = Draft::beside(path)?;
    draft.file().write_all(bytes)?;
    draft.file().sync_data()?;
    draft.replace(path)
}

/// Where `-o` points.
pub(crate) enum Output {
    /// Standard output, a pipe or a device: there is nothing to replace.
    Stream(File),
    File(Draft, PathBuf),
}

impl Output {
    pub fn is_stream(path: &Path) -> bool {
        let special = fs::metadata(path).is_ok_and(|meta| !meta.is_file() && !meta.is_dir());
        // A symlink that someone planted must not lead root's output to a device.
        let in_place = !path.is_symlink() || path.starts_with("/dev") || path.starts_with("/proc");
        Self::is_stdout(path) || (special && in_place)
    }

    fn is_stdout(path: &Path) -> bool {
        path == Path::new("-") || path == Path::new("/dev/stdout")
    }

    pub fn open(path: &Path) -> io::Result<Self> {
        if Self::is_stdout(path) {
            Ok(Self::Stream(rustix::stdio::stdout().try_clone_to_owned()?.into()))
        } else if Self::is_stream(path) {
            Ok(Self::Stream(File::options().write(true).open(path)?))
        } else if path.is_dir() {
            Err(io::Error::new(io::ErrorKind::IsADirectory, "it is a folder; give a file's name"))
        } else {
            Ok(Self::File(Draft::beside(path)?, path.to_owned()))
        }
    }

    pub fn file(&mut self) -> &mut File {
        match self {
            Self::Stream(file) => file,
            Self::File(draft, _) => draft.file(),
        }
    }

    pub fn finish(self) -> io::Result<()> {
        match self {
            Self::Stream(_) => Ok(()),
            Self::File(draft, path) => draft.replace(&path),
        }
    }
}

/// Writes a file whole or not at all; `-` is standard output.
pub(crate) fn write_output(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let attempt = || {
        let mut output = Output::open(path)?;
        let mut out = BufWriter::with_capacity(256 << 10, output.file());
        write(&mut out)?;
        out.flush()?;
        drop(out);
        output.finish()
    };
    attempt().context(|| cannot_write(path))
}

/// Whether writing `output` would replace `input`.
pub(crate) fn is_same_file(input: &Path, output: &Path) -> bool {
    !Output::is_stream(output)
        && output.canonicalize().is_ok_and(|output| input.canonicalize().is_ok_and(|input| input == output))
}

pub(crate) fn cannot_write(path: &Path) -> String {
    if path == Path::new("-") {
        "cannot write to standard output".into()
    } else {
        format!("cannot write {}", path.display())
    }
}
