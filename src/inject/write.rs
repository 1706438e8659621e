//! Puts a rewritten recording on disk, whole or not at all.

use super::plan::Plan;
use crate::base::error::{Context, Error, Result};
use crate::base::id::Stamp;
use crate::capture::env::Env;
use crate::perfdata::cleaning::Cleaning;
use crate::perfdata::features::{BUILD_IDS, retain_build_ids};
use crate::perfdata::recording::findings::Findings;
use crate::perfdata::recording::{Appendix, MAIN_PART, Recording, unreadable};
use crate::perfdata::rewrite::{Changes, NewFeature};
use crate::sys::atomic::{self, AtomicFile, OutputFile, cannot_write};
use crate::sys::blob::Blob;
use crate::sys::fs::Root;
use crate::sys::query;
use crate::sys::scratch::Scratch;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// What stays of the parts of a recording that are not whole records.
#[derive(Default)]
pub(super) struct Kept {
    /// The header's table of build IDs, if it has one.
    pub build_ids: Option<Vec<u8>>,
    /// The header's other sections that lose something.
    pub features: Vec<NewFeature>,
    /// `None` if the samples stay as they are.
    pub cleaning: Option<Cleaning>,
}

impl Kept {
    pub fn everything(recording: &Recording) -> Self {
        let table = recording.feature(BUILD_IDS);
        Self {
            build_ids: table.and_then(|table| retain_build_ids(&table, |_| true)),
            ..Self::default()
        }
    }
}

/// All that makes our version of a recording out of the one that perf wrote. The default changes nothing.
#[derive(Default)]
pub(crate) struct Rewrite {
    plan: Plan,
    /// The header's sections that change.
    features: Vec<NewFeature>,
    /// The findings, and what it takes to undo the plan.
    appendix: Vec<u8>,
    /// Whether it leaves anything out, which the appendix does not show.
    removes: bool,
    cleaning: Option<Cleaning>,
}

fn encode_appendix(
    recording: &Recording,
    plan: &Plan,
    kept: &Kept,
    findings: Findings,
    span: Option<Range<i64>>,
) -> io::Result<Vec<u8>> {
    let mut journals = Vec::new();
    for (index, (_, part)) in recording.parts.iter().enumerate() {
        journals.push(part.journal(plan.edits_of(index))?);
    }
    let appendix = Appendix {
        journals,
        build_ids_size: kept.build_ids.as_ref().map(Vec::len),
        findings,
        span,
    };
    appendix.encode()
}

impl Rewrite {
    /// `new_build_ids` are entries to add to the header's table. `span` is the recording's time by the wall clock.
    pub(super) fn new(
        recording: &Recording,
        plan: Plan,
        kept: Kept,
        new_build_ids: &[u8],
        findings: Findings,
        span: Option<Range<i64>>,
    ) -> Result<Self> {
        let appendix = encode_appendix(recording, &plan, &kept, findings, span)
            .map_err(|error| unreadable(&recording.name, error))?;
        let original_build_ids = recording.feature(BUILD_IDS);
        let removes_build_ids = kept.build_ids.is_some() && kept.build_ids != original_build_ids;
        let removes = plan.removes_records()
            || removes_build_ids
            || !kept.features.is_empty()
            || kept.cleaning.is_some();
        let mut features = kept.features;
        if let Some(mut build_ids) = kept.build_ids {
            build_ids.extend(new_build_ids);
            if Some(&build_ids) != original_build_ids.as_ref() {
                features.push((BUILD_IDS, build_ids));
            }
        }
        Ok(Self {
            plan,
            features,
            appendix,
            removes,
            cleaning: kept.cleaning,
        })
    }

    /// Whether the recording on disk is the result already.
    pub(super) fn is_done(&self, recording: &Recording) -> bool {
        self.appendix == recording.appendix && !self.removes && recording.is_finished()
    }

    /// Whether perf would make the same of the recording on disk as of the result.
    pub fn is_needless_for_perf(&self, recording: &Recording) -> bool {
        self.is_done(recording)
            || (self.plan.is_empty() && recording.appendix.is_empty() && recording.is_finished())
    }

    /// Writes the file with this index. The copy keeps the time of the original, which is evidence of when that
    /// was recorded.
    pub fn write_part(
        &self,
        recording: &Recording,
        index: usize,
        out: &mut File,
    ) -> io::Result<()> {
        let mut changes = Changes::of_records(self.plan.edits_of(index));
        changes.cleaning = self.cleaning.as_ref();
        if index == 0 {
            changes.features = &self.features;
            changes.appendix = &self.appendix;
        }
        let (_, part) = &recording.parts[index];
        part.rewrite(changes, out)?;
        if let Some(original) = recording.stored[index].file() {
            // The output is whole without it, and not every file can be given a time.
            _ = copy_time(&original, out);
        }
        Ok(())
    }
}

fn copy_time(from: &File, to: &File) -> io::Result<()> {
    if to.metadata()?.is_file() {
        to.set_modified(from.metadata()?.modified()?)?;
    }
    Ok(())
}

pub(crate) fn is_being_written(env: &Env, path: &Path) -> bool {
    let main = if path.is_dir() {
        path.join(MAIN_PART)
    } else {
        path.to_owned()
    };
    let (Ok(blob), Ok(main)) = (Root::HOST.open(&main), main.canonicalize()) else {
        return false;
    };
    if let Some(file) = blob.file()
        && let Some(has_writer) = query::has_writer(&file)
    {
        return has_writer;
    }
    // Not every filesystem has leases, so look for a process that has the file open.
    for slot in env.proc.slots() {
        if let Ok(process) = env.proc.at(slot)
            && process.writes_to(&main)
        {
            return true;
        }
    }
    false
}

/// perf would go on writing to the file that we had replaced, and the rest would be lost.
pub(crate) fn check_closed(env: &Env, path: &Path) -> Result<()> {
    if is_being_written(env, path) {
        let message = format!("{} is still being written", path.display());
        return Err(Error::new(message).help("wait for perf to finish, or write a copy with -o"));
    }
    Ok(())
}

/// Makes `out` fit to take the place of the only copy: it gets that one's owner and mode, and is put on disk.
pub(crate) fn inherit(original: &Path, out: &File) -> io::Result<()> {
    let meta = fs::metadata(original)?;
    _ = std::os::unix::fs::fchown(out, Some(meta.uid()), Some(meta.gid()));
    out.set_permissions(meta.permissions())?;
    out.sync_all()
}

/// Links or copies what a directory holds besides records, such as `kcore_dir`.
fn carry_over(from: &Path, to: &Path) -> io::Result<()> {
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let copy = to.join(entry.file_name());
        if entry.file_type()?.is_dir() {
            fs::create_dir(&copy)?;
            carry_over(&entry.path(), &copy)?;
        } else if !copy.exists() && fs::hard_link(entry.path(), &copy).is_err() {
            fs::copy(entry.path(), &copy)?;
        }
    }
    Ok(())
}

/// Where a recording that is a directory goes.
#[derive(Clone, Copy)]
enum DirectoryOutput<'a> {
    InPlace,
    Copy(&'a Path),
}

fn write_directory(
    recording: &Recording,
    rewrite: &Rewrite,
    source: &Path,
    output: DirectoryOutput<'_>,
) -> io::Result<()> {
    let (path, is_in_place) = match output {
        DirectoryOutput::InPlace => (source, true),
        DirectoryOutput::Copy(path) => (path, false),
    };
    let directory = Scratch::new(atomic::directory_of(path))?;
    for (index, (name, _)) in recording.parts.iter().enumerate() {
        let name = name.as_deref().unwrap_or(MAIN_PART.as_ref());
        let mut part = AtomicFile::new(directory.path())?;
        rewrite.write_part(recording, index, part.file())?;
        if is_in_place {
            inherit(&source.join(name), part.file())?;
        }
        part.replace(&directory.path().join(name))?;
    }
    carry_over(source, directory.path())?;
    if is_in_place {
        inherit(source, &File::open(directory.path())?)?;
    }
    // After an exchange, dropping the temporary directory removes the old recording.
    let is_recording = path.join(MAIN_PART).is_file() && path.join("data.0").is_file();
    let flags = if is_in_place || is_recording {
        RenameFlags::EXCHANGE
    } else {
        RenameFlags::empty()
    };
    Ok(renameat_with(CWD, directory.path(), CWD, path, flags)?)
}

fn write_file(recording: &Recording, rewrite: &Rewrite, path: &Path) -> io::Result<()> {
    let mut out = OutputFile::open(path)?;
    rewrite.write_part(recording, 0, out.file())?;
    out.finish()
}

/// Writes the rewritten recording to `path`.
pub(crate) fn to(recording: &Recording, rewrite: &Rewrite, path: &Path) -> Result<()> {
    let written = match &recording.directory {
        None if recording.parts.len() == 1 => write_file(recording, rewrite, path),
        Some(source) if !OutputFile::is_stream(path) => {
            write_directory(recording, rewrite, source, DirectoryOutput::Copy(path))
        }
        _ => {
            let name = &recording.name;
            let message = format!("{name} is a directory, which cannot go down a pipe");
            return Err(Error::usage(message).help("give -o the name of a new directory"));
        }
    };
    written.context(|| cannot_write(path))
}

/// Whether a new recording has been made at `path` since it was read. Another inject leaves the time as it was.
fn was_recorded_anew(read: &Blob, path: &Path) -> bool {
    match (read.stamp(), fs::metadata(path)) {
        (Some(then), Ok(now)) => Stamp::from(&now).modified != then.modified,
        _ => false,
    }
}

fn replace(recording: &Recording, rewrite: &Rewrite, path: &Path) -> io::Result<()> {
    let path = path.canonicalize()?;
    let (None, [stored]) = (&recording.directory, &recording.stored[..]) else {
        return write_directory(recording, rewrite, &path, DirectoryOutput::InPlace);
    };
    let mut new = AtomicFile::beside(&path)?;
    rewrite.write_part(recording, 0, new.file())?;
    inherit(&path, new.file())?;
    if was_recorded_anew(stored, &path) {
        return Err(io::Error::other(
            "it changed while it was being rewritten, and is left as it is",
        ));
    }
    new.replace(&path)
}

/// Replaces the recording at `path` with its rewrite.
pub(crate) fn in_place(recording: &Recording, rewrite: &Rewrite, path: &Path) -> Result<()> {
    if rewrite.is_done(recording) {
        return Ok(());
    }
    replace(recording, rewrite, path).context(|| cannot_write(path))
}
