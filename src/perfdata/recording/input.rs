//! Opens what `-i` names: a file, the directory that `perf record --threads` makes, or a pipe.

use super::errors::unreadable;
use super::files::Recording;
use super::session::Session;
use crate::base::error::{Result, invalid};
use crate::perfdata::header;
use crate::sys::atomic::AtomicFile;
use crate::sys::blob::Blob;
use crate::sys::fs::Root;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

/// In a directory, the file that has the header.
pub(crate) const MAIN_PART: &str = "data";
/// The timestamp that `perf record --switch-output` appends to a name has at least `YYYYMMDDhhmmss`.
const MIN_TIMESTAMP_DIGITS: usize = 14;

pub(crate) enum Input {
    Stored(Recording, Box<Session>),
    /// A pipe-mode recording that can be read only once, and the bytes of it that have been read already.
    Stream(File, Vec<u8>),
}

impl Recording {
    pub fn open(path: &Path) -> Result<(Self, Session)> {
        Input::open(path)?.stored()
    }
}

fn is_stdin(path: &Path) -> bool {
    path == Path::new("-")
}

impl Input {
    pub fn open(path: &Path) -> Result<Self> {
        let name = if is_stdin(path) {
            "standard input".into()
        } else {
            path.display().to_string()
        };
        let opened = if path.is_dir() {
            Self::open_directory(&name, path)
        } else {
            Self::open_file(&name, path)
        };
        opened.map_err(|error| unreadable(&name, error))
    }

    fn open_file(name: &str, path: &Path) -> io::Result<Self> {
        let mut file = if is_stdin(path) {
            rustix::stdio::stdin().try_clone_to_owned()?.into()
        } else {
            File::open(path)?
        };
        if file.metadata()?.is_file() {
            let files = vec![(None, Blob::from_file(file)?)];
            let (recording, session) = Recording::read(name, files)?;
            return Ok(Self::Stored(recording, Box::new(session)));
        }
        let mut start = Vec::new();
        (&mut file)
            .take(header::PIPE_SIZE)
            .read_to_end(&mut start)?;
        if header::is_pipe(&start)? {
            return Ok(Self::Stream(file, start));
        }
        // A whole file is coming through a pipe, and its header points to tables at its end.
        let (recording, session) = read_spooled(name, file, &start)?;
        Ok(Self::Stored(recording, Box::new(session)))
    }

    fn open_directory(name: &str, path: &Path) -> io::Result<Self> {
        let numbered = numbered_parts(path)?;
        let main = match Root::HOST.open(&path.join(MAIN_PART)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Err(invalid("it is a directory with no recording in it"));
            }
            opened => opened?,
        };
        let mut files = vec![(Some(MAIN_PART.into()), main)];
        for part_name in numbered {
            let file = Root::HOST.open(&path.join(&part_name))?;
            files.push((Some(part_name), file));
        }
        let (mut recording, session) = Recording::read(name, files)?;
        recording.directory = Some(path.into());
        Ok(Self::Stored(recording, Box::new(session)))
    }

    /// The recording, copied to a temporary file first if it is a stream.
    pub fn stored(self) -> Result<(Recording, Session)> {
        match self {
            Self::Stored(recording, session) => Ok((recording, *session)),
            Self::Stream(stream, start) => {
                let name = "the stream";
                read_spooled(name, stream, &start).map_err(|error| unreadable(name, error))
            }
        }
    }
}

fn read_spooled(name: &str, mut stream: File, start: &[u8]) -> io::Result<(Recording, Session)> {
    let copy = spool(&mut stream, start)?;
    let (mut recording, session) = Recording::read(name, vec![(None, copy)])?;
    recording.was_streamed = true;
    Ok((recording, session))
}

/// A nameless temporary file with `start` and then the rest of `stream`.
pub(crate) fn spool(stream: &mut dyn Read, start: &[u8]) -> io::Result<Blob> {
    let mut copy = AtomicFile::new(&std::env::temp_dir())?;
    copy.file().write_all(start)?;
    io::copy(stream, copy.file())?;
    Blob::from_file(copy.file().try_clone()?)
}

/// The N of `data.N`.
pub(crate) fn part_number(name: &str) -> Option<u32> {
    name.strip_prefix("data.")?.parse().ok()
}

/// The names of the files `data.N` in a directory, in the order of their numbers.
fn numbered_parts(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let mut parts = Vec::new();
    for entry in fs::read_dir(directory)?.flatten() {
        let name = entry.file_name();
        if let Some(number) = name.to_str().and_then(part_number) {
            parts.push((number, PathBuf::from(name)));
        }
    }
    parts.sort_by_key(|(number, _)| *number);
    Ok(parts.into_iter().map(|(_, name)| name).collect())
}

/// The files in `directory` that perf has given a timestamp, which it does when it has finished one.
pub(crate) fn switched_files(directory: &Path) -> Vec<PathBuf> {
    let Ok(entries) = fs::read_dir(directory) else {
        return Vec::new();
    };
    let mut files = Vec::new();
    for entry in entries.flatten() {
        let path = entry.path();
        if !path.is_symlink() && ends_with_timestamp(&path) {
            files.push(path);
        }
    }
    files.sort();
    files
}

/// Whether `path` has the name that `perf record --switch-output` gives to a finished file.
pub(crate) fn ends_with_timestamp(path: &Path) -> bool {
    let digits = path.extension().unwrap_or_default().as_encoded_bytes();
    digits.len() >= MIN_TIMESTAMP_DIGITS && digits.iter().all(u8::is_ascii_digit)
}
