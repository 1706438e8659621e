//! A recording that is to hold only the selected processes, and its name until it does.
//!
//! While cgroups are recorded, the file lists every process on the machine. So it is written as `perf.data.unfiltered`,
//! and gets the name that the user asked for only when the others have been taken out.

use crate::base::error::{Context, Error, Result};
use crate::base::id::Pid;
use crate::base::log;
use crate::base::sync::lock;
use crate::perfdata::header::MAGIC;
use crate::perfdata::recording::{MAIN_PART, Subjects, part_number};
use crate::sys::atomic::cannot_write;
use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags, statx};
use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

pub(crate) struct Selection {
    /// The processes that were selected when the recording began.
    pids: Vec<Pid>,
    /// Whether the recorder lists every process on the machine.
    is_among_all: bool,
    /// What the user asked for.
    output: PathBuf,
    /// Where the recorder is to write.
    pub unfiltered: PathBuf,
    /// The files that hold no other processes any more, by the names that the recorder gave them.
    published: Mutex<BTreeSet<PathBuf>>,
}

impl Selection {
    /// For a recorder that lists only the processes that it samples.
    pub fn by_pid(pids: Vec<Pid>, output: &Path) -> Self {
        Self {
            pids,
            is_among_all: false,
            output: output.into(),
            unfiltered: output.into(),
            published: Mutex::default(),
        }
    }

    /// For a recorder that lists every process on the machine. It fails if no finished file can take the place of
    /// `output`, since the other processes would then stay in the recording.
    pub fn among_all(pids: Vec<Pid>, output: &Path) -> Result<Self> {
        let is_stream = output == Path::new("-") || output == Path::new("/dev/null");
        let mut selection = Self::by_pid(pids, output);
        selection.is_among_all = true;
        if is_stream {
            return Ok(selection);
        }
        selection.output = link_target(output);
        selection.unfiltered = selection.output.with_added_extension("unfiltered");
        let old = selection.output.with_added_extension("old");
        for path in [output, &old] {
            if !is_replaceable(path) {
                let message = format!(
                    "{} is neither a plain file nor a recording, and would be replaced once other processes are taken out",
                    path.display()
                );
                return Err(Error::usage(message).help("give -o another file's name"));
            }
        }
        if selection.unfiltered.exists() {
            log::warn(format!(
                "{0} is from a recording that has not finished, and lists other processes; it is kept as {0}.old",
                selection.unfiltered.display()
            ));
        }
        Ok(selection)
    }

    pub fn subjects(&self) -> Subjects {
        let pids = self.pids.iter().copied();
        if self.is_among_all {
            Subjects::of_cgroups(pids)
        } else {
            Subjects::new(pids)
        }
    }

    /// The final name of a file that the recorder has written. `--switch-output` adds a timestamp to both names.
    pub fn destination_of(&self, file: &Path) -> PathBuf {
        match file.extension() {
            Some(timestamp) if file.file_name() != self.unfiltered.file_name() => {
                self.output.with_added_extension(timestamp)
            }
            _ => self.output.clone(),
        }
    }

    /// Gives a file from which the other processes have been taken out its final name.
    pub(super) fn publish(&self, file: &Path) -> Result<()> {
        if self.unfiltered != self.output {
            let destination = self.destination_of(file);
            keep_earlier_recording(&destination, file)
                .and_then(|()| fs::rename(file, &destination))
                .context(|| cannot_write(&destination))?;
        }
        lock(&self.published).insert(file.into());
        Ok(())
    }

    pub fn has_published(&self, file: &Path) -> bool {
        lock(&self.published).contains(file)
    }

    /// perf writes the header of a rotated file last. If it was killed before that, nothing can read the file, and so
    /// nothing can take the other processes out. Says whether it has removed such a file.
    pub fn remove_if_headless(&self, file: &Path) -> bool {
        let mut start = [0; MAGIC.len()];
        let is_headless = fs::File::open(file)
            .and_then(|mut file| file.read_exact(&mut start))
            .is_ok_and(|()| start == [0; MAGIC.len()]);
        self.unfiltered != self.output && is_headless && fs::remove_file(file).is_ok()
    }
}

/// The command may fail at many points before the file is clean, as when the disk is full.
impl Drop for Selection {
    fn drop(&mut self) {
        if self.unfiltered != self.output && self.unfiltered.exists() {
            log::warn(format!(
                "{0} lists other processes on this machine; remove it, or make a copy without them with `perfmap-gen pack -i {0}`",
                self.unfiltered.display()
            ));
        }
    }
}

/// The name that `path` leads to, which need not exist.
fn link_target(path: &Path) -> PathBuf {
    /// The kernel gives up after this many links.
    const MOST_LINKS: usize = 40;
    let mut path = path.to_owned();
    for _ in 0..MOST_LINKS {
        let Ok(target) = fs::read_link(&path) else {
            break;
        };
        path.pop();
        path.push(target);
    }
    path
}

/// Whether `path` is free, or has a file or a recording that can be renamed.
fn is_replaceable(path: &Path) -> bool {
    let Ok(existing) = path.metadata() else {
        return !path.as_os_str().as_encoded_bytes().ends_with(b"/");
    };
    let is_mount_point = statx(CWD, path, AtFlags::empty(), StatxFlags::empty())
        .is_ok_and(|status| status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT));
    !is_mount_point && (existing.is_file() || is_only_a_recording(path))
}

/// Whether a directory has what `perf record --threads` or `--kcore` writes, and nothing else.
fn is_only_a_recording(directory: &Path) -> bool {
    let Ok(entries) = fs::read_dir(directory) else {
        return false;
    };
    let mut names = entries
        .flatten()
        .map(|entry| entry.file_name().to_string_lossy().into_owned());
    directory.join(MAIN_PART).is_file()
        && names
            .all(|name| name == MAIN_PART || name == "kcore_dir" || part_number(&name).is_some())
}

/// An earlier recording at `path` becomes `path.old` unless it is empty, as with perf.
fn keep_earlier_recording(path: &Path, new: &Path) -> io::Result<()> {
    let Ok(earlier) = path.metadata() else {
        return Ok(());
    };
    // After Ctrl-C two threads may finish one recording. Every rewrite of it has the same time.
    if earlier.modified()? == new.metadata()?.modified()? {
        return Ok(());
    }
    if earlier.is_file() && earlier.len() == 0 {
        return fs::remove_file(path);
    }
    let old = path.with_added_extension("old");
    if is_only_a_recording(&old) {
        fs::remove_dir_all(&old)?;
    } else if old.is_file() {
        fs::remove_file(&old)?;
    }
    fs::rename(path, old)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_finished_file_loses_the_mark_and_keeps_its_timestamp() {
        let selection = Selection::among_all(Vec::new(), "night/perf.data".as_ref()).unwrap();
        assert_eq!(
            selection.unfiltered,
            Path::new("night/perf.data.unfiltered")
        );
        for (file, destination) in [
            ("night/perf.data.unfiltered", "night/perf.data"),
            (
                "night/perf.data.unfiltered.2026123102000000",
                "night/perf.data.2026123102000000",
            ),
        ] {
            assert_eq!(
                selection.destination_of(file.as_ref()),
                Path::new(destination)
            );
        }
    }

    #[test]
    fn a_stream_keeps_its_name() {
        for output in ["-", "/dev/null"] {
            let selection = Selection::among_all(Vec::new(), output.as_ref()).unwrap();
            assert_eq!(selection.unfiltered, Path::new(output));
        }
    }

    #[test]
    fn only_a_file_or_a_recording_is_replaced() {
        let directory = tempfile::tempdir().unwrap();
        let path = |name: &str| directory.path().join(name);
        for name in [
            "file",
            "threads/data",
            "threads/data.0",
            "notes/data",
            "notes/thesis",
            "x.old/thesis",
        ] {
            fs::create_dir_all(path(name).parent().unwrap()).unwrap();
            fs::write(path(name), "text").unwrap();
        }
        std::os::unix::fs::symlink("elsewhere", path("link")).unwrap();
        for (output, unfiltered) in [
            ("new", Some("new.unfiltered")),
            ("file", Some("file.unfiltered")),
            ("threads", Some("threads.unfiltered")),
            ("link", Some("elsewhere.unfiltered")),
            ("notes", None),
            ("new/", None),
            ("x", None),
            ("/dev/zero", None),
        ] {
            let selection = Selection::among_all(Vec::new(), &path(output)).ok();
            assert_eq!(
                selection.map(|selection| selection.unfiltered.clone()),
                unfiltered.map(path),
                "{output}"
            );
        }
    }
}
