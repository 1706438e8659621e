//! The files of a recording, and going through their records.

use super::errors::{cut_short, unreadable};
use super::first_pass::FirstPass;
use super::original;
use super::session::Session;
use super::timeline::Origin;
use crate::base::error::Result;
use crate::base::log::{self, Progress};
use crate::base::text::count;
use crate::perfdata::RawRecord;
use crate::perfdata::rewrite::DataFile;
use crate::perfdata::sample::Sample;
use crate::sys::blob::Blob;
use crate::sys::{clock, fs};
use std::io;
use std::path::PathBuf;

/// The progress bar moves after this many samples.
const PROGRESS_STEP: u64 = 1024;

/// A recording on disk: one file, or those of the directory that `perf record --threads` makes.
pub(crate) struct Recording {
    /// What to call it in a message.
    pub name: String,
    /// Each file as perf wrote it, with its name if the recording is a directory.
    pub parts: Vec<(Option<PathBuf>, DataFile)>,
    /// The same files as they are on disk, where we may have rewritten them.
    pub stored: Vec<Blob>,
    /// The content of the appendix that we gave it, if any.
    pub appendix: Vec<u8>,
    pub directory: Option<PathBuf>,
    /// Whether it came through a pipe.
    pub(super) was_streamed: bool,
}

impl Recording {
    pub fn from_files(name: &str, files: Vec<(Option<PathBuf>, Blob)>) -> Result<(Self, Session)> {
        Self::read(name, files).map_err(|error| unreadable(name, error))
    }

    /// Reads every record once. The samples are only counted. `files` has the main one first.
    pub(super) fn read(
        name: &str,
        files: Vec<(Option<PathBuf>, Blob)>,
    ) -> io::Result<(Self, Session)> {
        let (part_names, stored): (Vec<_>, Vec<_>) = files.into_iter().unzip();
        let original = original::restore(name, stored.clone())?;

        let mut session = Session::default();
        session.written = time_written(stored.first(), original.findings.written);
        session.owner = stored.first().and_then(fs::state).map(|state| state.owner);
        session.findings = original.findings;

        let total_size = original.files.iter().map(Blob::len).sum();
        let mut progress = Progress::new("reading", total_size);
        let mut first_pass = FirstPass::new(&mut session, &mut progress);
        let mut parts = Vec::new();
        for (part_name, file) in part_names.into_iter().zip(original.files) {
            let part = first_pass.read_file(file, part_name.is_some())?;
            parts.push((part_name, part));
        }
        session.settle();

        let recording = Self {
            name: name.into(),
            parts,
            stored,
            appendix: original.appendix,
            directory: None,
            was_streamed: false,
        };
        if !recording.is_finished() {
            let kept = count(session.samples, "sample");
            log::warn(format!(
                "{name} is unfinished, as when perf is killed or still running; using its {kept}, up to the last whole record"
            ));
        }
        Ok((recording, session))
    }

    /// The content of one of the header's feature sections, if it has any.
    pub fn feature(&self, number: usize) -> Option<Vec<u8>> {
        let (_, main) = self.parts.first()?;
        main.feature(number)
    }

    pub fn is_finished(&self) -> bool {
        self.parts.iter().all(|(_, part)| part.is_finished())
    }

    /// Fails for a stream that was cut short, also if it was saved to a file on the way.
    /// A pipeline must not pass that off as a success.
    pub fn check_stream_was_whole(&self) -> Result<()> {
        let is_in_pipe_mode = self.parts.iter().all(|(_, part)| part.header.is_none());
        if (self.was_streamed || is_in_pipe_mode) && !self.is_finished() {
            return Err(cut_short(&self.name));
        }
        Ok(())
    }

    /// Calls `each` for every record and its place, in the order of the files.
    #[inline]
    pub fn for_each_record(&self, mut each: impl FnMut(RawRecord<'_>, Origin)) -> Result<()> {
        let to_error = |error| unreadable(&self.name, error);
        for (index, (_, part)) in self.parts.iter().enumerate() {
            let mut reader = part.reader(false);
            while let Some(item) = reader.next().map_err(to_error)? {
                if let Some(record) = item.record() {
                    each(record, Origin::of(record, index, item.position));
                }
            }
        }
        Ok(())
    }

    /// Calls `each` for every sample and the place just before it, in the order of the files.
    /// `what` is the label of the progress bar.
    pub fn for_each_sample(
        &self,
        session: &Session,
        what: &'static str,
        mut each: impl FnMut(&Sample<'_>, Origin),
    ) -> Result<()> {
        let mut progress = Progress::new(what, session.samples);
        let mut samples = 0u64;
        self.for_each_record(|record, origin| {
            if let Some(sample) = Sample::parse(record, &session.facts.events) {
                each(&sample, origin.just_before());
                samples += 1;
                if samples.is_multiple_of(PROGRESS_STEP) {
                    progress.advance(PROGRESS_STEP);
                }
            }
        })
    }
}

/// When a recording was finished, or later. A copy has a later time than the one that an earlier run has `noted`.
fn time_written(main: Option<&Blob>, noted: Option<i64>) -> i64 {
    let modified = match main.and_then(Blob::stamp) {
        Some(stamp) => stamp.modified,
        None => clock::wall(),
    };
    noted.map_or(modified, |noted| noted.min(modified))
}
