//! Puts a rewritten recording on disk, whole or not at all.

use super::plan::Plan;
use crate::env::Env;
use crate::error::{Context, Error, Result};
use crate::id::Stamp;
use crate::perfdata::rewrite::{Edits, Part};
use crate::recording::{MAIN_PART, Recording};
use crate::sys::atomic::{self, Draft, Output, cannot_write};
use crate::sys::query;
use crate::sys::scratch::Scratch;
use rustix::fs::{CWD, RenameFlags};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

pub(crate) fn is_being_written(env: &Env, path: &Path) -> bool {
    let main = if path.is_dir() { path.join(MAIN_PART) } else { path.to_owned() };
    let (Ok(file), Ok(main)) = (crate::sys::fs::Root::HOST.open(&main), main.canonicalize()) else { return false };
    file.file().as_deref().and_then(query::has_writer).unwrap_or_else(|| {
        // Not every filesystem has leases.
        let processes = env.proc.slots().into_iter().filter_map(|slot| env.proc.at(slot).ok());
        { processes }.any(|process| process.writes_to(&main))
    })
}

/// perf would go on writing to the file that we had replaced, and the rest would be lost.
pub(super) fn check_closed(env: &Env, path: &Path) -> Result<()> {
    if is_being_written(env, path) {
        return Err(Error::new(format!("{} is still being written", path.display()))
            .help("wait for perf to finish, or write a copy with -o"));
    }
    Ok(())
}

/// The copy keeps the time of the original, which is evidence of when it was recorded.
fn write_part(part: &Part, edits: Option<&Edits>, out: &mut File) -> io::Result<()> {
    part.rewrite(edits.unwrap_or(&Edits::new()), out)?;
    let modified = part.file.file().and_then(|file| file.metadata().ok()?.modified().ok());
    _ = modified.filter(|_| out.metadata().is_ok_and(|meta| meta.is_file())).map(|modified| out.set_modified(modified));
    Ok(())
}

/// Makes `out` fit to take the place of the only copy.
fn inherit(original: &Path, out: &File) -> io::Result<()> {
    let meta = fs::metadata(original)?;
    _ = std::os::unix::fs::fchown(out, Some(meta.uid()), Some(meta.gid()));
    out.set_permissions(meta.permissions())?;
    out.sync_all()
}

/// Links or copies what a folder holds besides records, such as `kcore_dir`.
fn carry_over(from: &Path, to: &Path) -> io::Result<()> {
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let copy = to.join(entry.file_name());
        if entry.file_type()?.is_dir() {
            fs::create_dir(&copy).and_then(|()| carry_over(&entry.path(), &copy))?;
        } else if !copy.exists() {
            fs::hard_link(entry.path(), &copy).or_else(|_| fs::copy(entry.path(), &copy).map(drop))?;
        }
    }
    Ok(())
}

fn write_folder(recording: &Recording, plan: &Plan, source: &Path, path: &Path, replace: bool) -> io::Result<()> {
    let folder = Scratch::new(atomic::folder_of(path))?;
    for (index, (name, part)) in recording.parts.iter().enumerate() {
        let (name, mut draft) = (name.as_deref().unwrap_or(MAIN_PART.as_ref()), Draft::new(folder.path())?);
        write_part(part, plan.get(&index), draft.file())?;
        if replace {
            inherit(&source.join(name), draft.file())?;
        }
        draft.replace(&folder.path().join(name))?;
    }
    carry_over(source, folder.path())?;
    if replace {
        inherit(source, &File::open(folder.path())?)?;
    }
    // After an exchange, dropping the temporary folder removes the old recording.
    let is_recording = path.join(MAIN_PART).is_file() && path.join("data.0").is_file();
    let flags = if replace || is_recording { RenameFlags::EXCHANGE } else { RenameFlags::empty() };
    Ok(rustix::fs::renameat_with(CWD, folder.path(), CWD, path, flags)?)
}

pub(crate) fn to(recording: &Recording, plan: &Plan, path: &Path) -> Result<()> {
    match (&recording.folder, &recording.parts[..]) {
        (None, [(_, part)]) => {
            let written = Output::open(path)
                .and_then(|mut out| write_part(part, plan.get(&0), out.file()).and_then(|()| out.finish()));
            written.context(|| cannot_write(path))
        }
        (Some(source), _) if !Output::is_stream(path) => {
            write_folder(recording, plan, source, path, false).context(|| cannot_write(path))
        }
        _ => Err(Error::usage(format!("{} is a folder, which cannot go down a pipe", recording.name))
            .help("give -o the name of a new folder")),
    }
}

pub(super) fn in_place(recording: &Recording, plan: &Plan, path: &Path) -> Result<()> {
    if plan.is_empty() && recording.parts.iter().all(|(_, part)| part.is_finished()) {
        return Ok(());
    }
    let attempt = || {
        let path = path.canonicalize()?;
        let (None, [(_, part)]) = (&recording.folder, &recording.parts[..]) else {
            return write_folder(recording, plan, &path, &path, true);
        };
        let mut draft = Draft::beside(&path)?;
        write_part(part, plan.get(&0), draft.file())?;
        inherit(&path, draft.file())?;
        // Another inject leaves the time as it was; a new recording does not.
        if part
            .file
            .stamp()
            .is_some_and(|read| fs::metadata(&path).is_ok_and(|now| Stamp::from(&now).modified != read.modified))
        {
            return Err(io::Error::other("it changed while it was being rewritten, and is left as it is"));
        }
        draft.replace(&path)
    };
    attempt().context(|| cannot_write(path))
}
