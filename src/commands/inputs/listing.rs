//! Finds the files that `-i` stands for, and what can be told of each without reading its records.

use super::{Inputs, union};
use crate::base::error::{Error, Result};
use crate::base::id::Stamp;
use crate::perfdata::header::{Header, MAGIC};
use crate::perfdata::recording::{MAIN_PART, ends_with_timestamp, stated_span, unreadable};
use crate::report::clock::time_of_rotation;
use crate::store::pack::{Pack, PackPreview};
use crate::sys::atomic::{directory_of, is_same_file};
use crate::sys::blob::Blob;
use crate::sys::clock::SECOND;
use crate::sys::fs::Root;
use std::cmp::Reverse;
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

/// A file's time lags behind the wall clock, and some filesystems keep it only to the second.
const FILE_TIME_DOUBT: i64 = SECOND;

pub(super) struct InputFile {
    pub path: PathBuf,
    pub is_pack: bool,
    /// The time that it covers, if it says so at a place that is quick to read.
    stated_span: Option<Range<i64>>,
    /// When perf finished it, if it is a rotated file.
    pub rotated: Option<i64>,
    modified: Option<i64>,
    /// An ID of its events. The files that one perf writes all have the same.
    session: Option<u64>,
    worth: Worth,
}

/// Of two copies of one recording, the one that sorts first is used.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Worth {
    CarriesNames,
    Whole,
    /// It is unfinished or in pipe mode, so it may be the start of a larger one.
    MayBeCut {
        size: Reverse<u64>,
    },
}

pub(super) struct Listing {
    /// The files that may have samples in the span. Of two copies of a recording, the better comes first.
    pub files: Vec<InputFile>,
    /// The time that the others cover, as far as they say.
    pub passed_over: Option<Range<i64>>,
}

pub(super) fn overlap(one: &Range<i64>, other: &Range<i64>) -> bool {
    one.start < other.end && other.start < one.end
}

/// Whether `path` is a directory of recordings, and not the one recording that `perf record --threads` makes.
pub(super) fn is_collection(path: &Path) -> bool {
    path.is_dir() && !(path.join(MAIN_PART).is_file() && path.join("data.0").is_file())
}

/// Whether `file` is the recording at `path`, or one of those in that directory.
pub(super) fn has_recording(path: &Path, file: &Path) -> bool {
    let is_inside = is_collection(path) && is_same_file(path, directory_of(file));
    is_same_file(path, file)
        || (is_inside && InputFile::if_recording(file.into()).is_some_and(|file| !file.is_pack))
}

fn open_main_file(path: &Path) -> Option<Blob> {
    let main = if path.is_dir() {
        &path.join(MAIN_PART)
    } else {
        path
    };
    Root::HOST.open(main).ok()
}

/// perf writes the header of a rotated file last, so one that it has not finished starts with nothing or with zeros.
fn starts_as_recording(path: &Path, file: &Blob) -> bool {
    let start = file
        .read(0, file.len().min(MAGIC.len() as u64))
        .unwrap_or_default();
    start == MAGIC || (has_name_of_recording(path) && start.iter().all(|&byte| byte == 0))
}

fn has_name_of_recording(path: &Path) -> bool {
    ends_with_timestamp(path)
        || path
            .extension()
            .is_some_and(|extension| extension == "data")
}

impl InputFile {
    fn new(path: PathBuf, main: Option<&Blob>) -> Self {
        let mut file = Self {
            path,
            is_pack: false,
            stated_span: None,
            rotated: None,
            modified: None,
            session: None,
            worth: Worth::Whole,
        };
        let Some(main) = main else { return file };
        file.modified = main.stamp().map(|Stamp { modified, .. }| modified);
        file.is_pack = Pack::is_one(main);
        file.stated_span = if file.is_pack {
            PackPreview::of(main).and_then(|preview| preview.span)
        } else {
            stated_span(main)
        };
        let mut is_finished = false;
        if let Ok((header, info)) = Header::read(main) {
            is_finished = !header.unfinished;
            file.session = info.events.lowest_id();
        }
        file.worth = if file.is_pack || file.stated_span.is_some() {
            Worth::CarriesNames
        } else if is_finished {
            Worth::Whole
        } else {
            let size = Reverse(main.len());
            Worth::MayBeCut { size }
        };
        // A copy may have been given any time, and the name may be in another zone. So the later of the two counts.
        if let (Some(named), Some(modified)) = (time_of_rotation(&file.path), file.modified) {
            file.rotated = Some(named.max(modified));
        }
        file
    }

    /// A file that was found in a directory, unless it is something else, such as a log or a report.
    fn if_recording(path: PathBuf) -> Option<Self> {
        if is_collection(&path) {
            return None;
        }
        let is_wanted = match &open_main_file(&path) {
            Some(main) if Pack::is_one(main) => {
                PackPreview::of(main).is_some() || has_name_of_recording(&path.with_extension(""))
            }
            Some(main) => starts_as_recording(&path, main) || ends_with_timestamp(&path),
            // Reading it will say why it cannot be opened.
            None => {
                path.is_file()
                    && (has_name_of_recording(&path) || path.to_string_lossy().contains(".tar"))
            }
        };
        is_wanted.then(|| Self::new(path.clone(), open_main_file(&path).as_ref()))
    }

    fn may_overlap(&self, span: &Range<i64>) -> bool {
        match (&self.stated_span, self.rotated) {
            (Some(stated), _) => overlap(stated, span),
            (None, Some(rotated)) => span.start < rotated.saturating_add(FILE_TIME_DOUBT),
            (None, None) => true,
        }
    }

    /// Whether the `perf record --switch-output` that wrote `earlier` has written this file after it.
    pub fn follows(&self, earlier: &Self) -> bool {
        self.stated_span.is_none()
            && self.session.is_some()
            && self.session == earlier.session
            && ends_with_timestamp(&self.path)
            && ends_with_timestamp(&earlier.path)
            && self.path.with_extension("") == earlier.path.with_extension("")
            && self.path > earlier.path
            // The names go back by an hour when summer time ends.
            && self.modified >= earlier.modified
    }
}

fn recordings_in(directory: &Path) -> Result<Vec<InputFile>> {
    let name = directory.display().to_string();
    let mut files = Vec::new();
    for entry in fs::read_dir(directory)
        .map_err(|error| unreadable(&name, error))?
        .flatten()
    {
        if !entry.file_name().as_encoded_bytes().starts_with(b".") {
            files.extend(InputFile::if_recording(entry.path()));
        }
    }
    if files.is_empty() {
        return Err(Error::new(format!(
            "cannot read {name}: it is a directory with no recording in it"
        ))
        .help("give -i a file from `perf record`, a pack, or a directory that has such files"));
    }
    files.sort_by(|one, other| one.path.cmp(&other.path));
    Ok(files)
}

impl Listing {
    pub fn of(inputs: &Inputs) -> Result<Self> {
        let mut files = Vec::new();
        for path in &inputs.paths {
            if is_collection(path) {
                files.extend(recordings_in(path)?);
            } else if path == Path::new("-") {
                files.push(InputFile::new(path.clone(), None));
            } else {
                fs::metadata(path)
                    .map_err(|error| unreadable(&path.display().to_string(), error))?;
                files.push(InputFile::new(path.clone(), open_main_file(path).as_ref()));
            }
        }

        let mut passed_over = None;
        // The only file is read in any case, so that a message can say what it covers, or why that is not known.
        if let Some(span) = &inputs.span
            && inputs.single().is_none()
        {
            for file in files.extract_if(.., |file| !file.may_overlap(span)) {
                let finished = file.rotated.map(|rotated| rotated..rotated);
                if let Some(covered) = file.stated_span.or(finished) {
                    passed_over = Some(union(passed_over, covered));
                }
            }
        }
        files.sort_by_key(|file| file.worth);
        Ok(Self { files, passed_over })
    }
}
