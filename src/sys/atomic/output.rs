//! The output that the user names with `-o`.

use super::file::AtomicFile;
use crate::base::error::{Context, Result};
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

const BUFFER_SIZE: usize = 256 << 10;

pub(crate) enum OutputFile {
    /// Standard output, a pipe or a device, where there is nothing to replace.
    Stream(File),
    /// A file, and the path that it gets when it is finished.
    File(AtomicFile, PathBuf),
}

impl OutputFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        if is_stdout(path) {
            let stdout = rustix::stdio::stdout().try_clone_to_owned()?;
            return Ok(Self::Stream(stdout.into()));
        }
        if Self::is_stream(path) {
            return Ok(Self::Stream(File::options().write(true).open(path)?));
        }
        if path.is_dir() {
            let message = "it is a directory; give a file's name";
            return Err(io::Error::new(io::ErrorKind::IsADirectory, message));
        }
        Ok(Self::File(AtomicFile::beside(path)?, path.to_owned()))
    }

    /// Whether `path` is written in place, and not replaced.
    pub fn is_stream(path: &Path) -> bool {
        let is_special = fs::metadata(path).is_ok_and(|meta| !meta.is_file() && !meta.is_dir());
        // A symlink that someone planted must not lead root's output to a device. Only the system's own are followed.
        let is_trusted =
            !path.is_symlink() || path.starts_with("/dev") || path.starts_with("/proc");
        is_stdout(path) || (is_special && is_trusted)
    }

    pub fn file(&mut self) -> &mut File {
        match self {
            Self::Stream(file) => file,
            Self::File(atomic_file, _) => atomic_file.file(),
        }
    }

    pub fn finish(self) -> io::Result<()> {
        match self {
            Self::Stream(_) => Ok(()),
            Self::File(atomic_file, path) => atomic_file.replace(&path),
        }
    }
}

fn is_stdout(path: &Path) -> bool {
    path == Path::new("-") || path == Path::new("/dev/stdout")
}

/// Writes a file whole or not at all. The path `-` means standard output.
pub(crate) fn write_output(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<()> {
    write_buffered(path, write).context(|| cannot_write(path))
}

fn write_buffered(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let mut output = OutputFile::open(path)?;
    let mut buffered = BufWriter::with_capacity(BUFFER_SIZE, output.file());
    write(&mut buffered)?;
    buffered.flush()?;
    drop(buffered);
    output.finish()
}

/// Whether writing `output` would replace `input`.
pub(crate) fn is_same_file(input: &Path, output: &Path) -> bool {
    if OutputFile::is_stream(output) {
        return false;
    }
    let Ok(output) = output.canonicalize() else {
        return false;
    };
    input.canonicalize().is_ok_and(|input| input == output)
}

/// The start of the message for an output that has failed.
pub(crate) fn cannot_write(path: &Path) -> String {
    if path == Path::new("-") {
        "cannot write to standard output".into()
    } else {
        format!("cannot write {}", path.display())
    }
}
