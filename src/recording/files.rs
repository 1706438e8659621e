//! A recording on disk: a file, or the folder that `perf record --threads` makes.

use super::Session;
use super::timeline::Origin;
use crate::addr::{FileOffset, Span};
use crate::blob::Blob;
use crate::error::{Context, Error, Result, invalid};
use crate::log::{self, Progress};
use crate::perfdata::features;
use crate::perfdata::header::{self, Header};
use crate::perfdata::kind;
use crate::perfdata::reader::Form;
use crate::perfdata::rewrite::Part;
use crate::perfdata::sample::Sample;
use crate::sys::atomic::Draft;
use crate::sys::clock;
use crate::sys::fs::Root;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

/// The file with the header, in a folder.
pub(crate) const MAIN_PART: &str = "data";

pub(crate) struct Recording {
    /// What to call it in a message.
    pub name: String,
    /// Each file, with its name if the recording is a folder.
    pub parts: Vec<(Option<PathBuf>, Part)>,
    pub folder: Option<PathBuf>,
}

/// What `-i` names.
pub(crate) enum Input {
    Stored(Recording, Box<Session>),
    /// A pipe-mode recording that can be read only once, with its header read already.
    Stream(File, [u8; header::PIPE_SIZE as usize]),
}

pub(crate) fn unreadable(name: &str, error: io::Error) -> Error {
    let help = match error.kind() {
        io::ErrorKind::NotFound => "make one with `perf record`, or name it with -i",
        io::ErrorKind::InvalidData => "give -i an intact file from `perf record`",
        _ => "perf makes its files readable only by the user who recorded them",
    };
    let failure = Err::<(), _>(error).context(|| format!("cannot read {name}")).err();
    failure.unwrap_or_else(|| Error::new(name)).help(help)
}

/// A nameless temporary file with `start` and then the rest of `stream`.
pub(crate) fn spool(stream: &mut impl Read, start: &[u8]) -> io::Result<Blob> {
    let mut copy = Draft::new(&std::env::temp_dir())?;
    copy.file().write_all(start)?;
    io::copy(stream, copy.file())?;
    Blob::from_file(copy.file().try_clone()?)
}

/// The N of `data.N`.
pub(crate) fn part_number(name: &str) -> Option<u32> {
    name.strip_prefix("data.")?.parse().ok()
}

impl Input {
    pub fn open(path: &Path) -> Result<Self> {
        let is_stdin = path == Path::new("-");
        let name = if is_stdin { "standard input".into() } else { path.display().to_string() };
        let open = || {
            if path.is_dir() {
                return Self::folder(name.clone(), path);
            }
            let mut file =
                if is_stdin { rustix::stdio::stdin().try_clone_to_owned()?.into() } else { File::open(path)? };
            if file.metadata()?.is_file() {
                return Recording::read(name.clone(), vec![(None, Blob::from_file(file)?)], None);
            }
            let mut start = Vec::new();
            (&mut file).take(header::PIPE_SIZE).read_to_end(&mut start)?;
            match (header::is_pipe(&start)?, start.first_chunk()) {
                (true, Some(start)) => Ok(Self::Stream(file, *start)),
                _ => Self::spool(name.clone(), file, &start),
            }
        };
        open().map_err(|error| unreadable(&name, error))
    }

    fn spool(name: String, mut stream: File, start: &[u8]) -> io::Result<Self> {
        Recording::read(name, vec![(None, spool(&mut stream, start)?)], None)
    }

    fn folder(name: String, path: &Path) -> io::Result<Self> {
        let numbered = |name: &PathBuf| name.to_str().and_then(part_number);
        let mut names: Vec<_> = std::fs::read_dir(path)?
            .flatten()
            .map(|entry| PathBuf::from(entry.file_name()))
            .filter(|name| numbered(name).is_some())
            .collect();
        names.sort_by_key(numbered);
        let open = |name: PathBuf| Root::HOST.open(&path.join(&name)).map(|file| (Some(name), file));
        let main = open(MAIN_PART.into()).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => invalid("it is a folder with no recording in it"),
            _ => error,
        })?;
        Recording::read(
            name,
            [Ok(main)].into_iter().chain(names.into_iter().map(open)).collect::<io::Result<_>>()?,
            Some(path.into()),
        )
    }

    /// The recording, copied to a temporary file first if it is a stream.
    pub fn stored(self) -> Result<(Recording, Session)> {
        match self {
            Self::Stored(recording, session) => Ok((recording, *session)),
            Self::Stream(file, start) => Self::spool("the stream".into(), file, &start)
                .map_err(|error| unreadable("the stream", error))?
                .stored(),
        }
    }
}

impl Recording {
    pub fn open(path: &Path) -> Result<(Self, Session)> {
        Input::open(path)?.stored()
    }

    pub fn from_files(name: &str, files: Vec<(Option<PathBuf>, Blob)>) -> Result<(Self, Session)> {
        Self::read(name.into(), files, None).map_err(|error| unreadable(name, error))?.stored()
    }

    /// Reads everything but the content of the samples.
    fn read(name: String, files: Vec<(Option<PathBuf>, Blob)>, folder: Option<PathBuf>) -> io::Result<Input> {
        let (mut session, mut parts) = (Box::<Session>::default(), Vec::new());
        let mut progress = Progress::new("reading", files.iter().map(|(_, file)| file.len()).sum());
        let mut unfinished = false;
        for (index, (part_name, file)) in files.into_iter().enumerate() {
            let (mut header, mut start) = (None, 0);
            if index == 0 {
                session.written = file.stamp().map_or_else(clock::wall, |stamp| stamp.modified);
                session.owner = crate::sys::fs::state(&file).map(|state| state.owner);
                start = header::PIPE_SIZE;
                if !header::is_pipe(&file.read(0, file.len().min(start))?)? {
                    let (read, facts) = Header::read(&file)?;
                    if part_name.is_none() && read.feature(features::FOLDER_FORMAT).is_some() {
                        return Err(invalid("it is one file of a `perf record --threads` folder; name the folder"));
                    }
                    (unfinished, session.facts, header) = (read.unfinished, facts, Some(read));
                }
            }
            let data = header
                .as_ref()
                .map_or(Span { start: FileOffset(start), end: FileOffset(file.len()) }, |header| header.data);
            let mut part = Part { file, header, data, unpacked_size: None };
            let (mut reader, mut packed, mut size, mut shown) = (part.reader(unfinished), false, 0, 0);
            let mut tracing_data = None::<Vec<u8>>;
            while let Some(item) = reader.next()? {
                if item.form != Form::Payload {
                    tracing_data.iter().for_each(|bytes| _ = session.facts.add_tracing_data(bytes));
                    tracing_data =
                        item.record().filter(|record| record.kind() == kind::TRACING_DATA).map(|_| Vec::new());
                } else if let Some(bytes) = tracing_data.as_mut().filter(|bytes| bytes.len() < 16 << 20) {
                    bytes.extend(item.bytes);
                }
                packed |= item.form == Form::Container;
                let end = item.position + if item.form == Form::Container { 0 } else { item.bytes.len() as u64 };
                item.record().into_iter().for_each(|record| session.take_in(record, index, item.position));
                if reader.whole == reader.consumed {
                    size = end;
                }
                if reader.consumed - shown > 1 << 20 {
                    progress.advance(reader.consumed - std::mem::replace(&mut shown, reader.consumed));
                }
            }
            if reader.was_cut() && part.header.as_ref().is_some_and(|header| !header.unfinished) {
                return Err(invalid(format!(
                    "the record {} bytes into its data runs past the data's end",
                    reader.whole
                )));
            }
            (part.data, part.unpacked_size) = (Span::sized(data.start, reader.whole), packed.then_some(size));
            parts.push((part_name, part));
        }
        session.settle();
        if !parts.iter().all(|(_, part)| part.is_finished()) {
            let kept = crate::text::count(session.samples, "sample");
            log::warn(format!(
                "{name} is unfinished, as when perf is killed or still running; using its {kept}, up to the last whole record"
            ));
        }
        Ok(Input::Stored(Self { name, parts, folder }, session))
    }

    /// Calls `each` for every sample and the place just before it, in the order of the files.
    pub fn for_each_sample(
        &self,
        session: &Session,
        what: &'static str,
        mut each: impl FnMut(&Sample<'_>, Origin),
    ) -> Result<()> {
        let mut progress = Progress::new(what, session.samples);
        let mut count = 0u64;
        for (index, (_, part)) in self.parts.iter().enumerate() {
            let mut reader = part.reader(false);
            while let Some(item) = reader.next().map_err(|error| unreadable(&self.name, error))? {
                let record = item.record().filter(|record| record.kind() == kind::SAMPLE);
                if let Some(sample) = record.and_then(|record| Sample::parse(record, &session.facts.events)) {
                    each(&sample, Origin { part: index, position: item.position, size: 0 });
                    count += 1;
                    if count.is_multiple_of(1024) {
                        progress.advance(1024);
                    }
                }
            }
        }
        Ok(())
    }
}

/// The files in `folder` that perf has given a timestamp, which it does when it has finished one.
pub(crate) fn switched_files(folder: &Path) -> Vec<PathBuf> {
    let is_timestamp = |end: &str| end.len() >= 14 && end.bytes().all(|byte| byte.is_ascii_digit());
    let paths = std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut files: Vec<_> = paths
        .filter(|path| !path.is_symlink() && path.extension().and_then(|end| end.to_str()).is_some_and(is_timestamp))
        .collect();
    files.sort();
    files
}
