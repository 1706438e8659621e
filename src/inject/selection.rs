//! A recording that is to hold only the selected processes, and its name until it does.
//!
//! While cgroups are recorded, the file lists every process on the machine. So it is written as `perf.data.unfiltered`,
//! and gets the name that the user asked for only when the others have been taken out.

use crate::base::error::{Context, Result};
use crate::base::id::Pid;
use crate::perfdata::recording::{MAIN_PART, Subjects};
use crate::sys::atomic::cannot_write;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

pub(crate) struct Selection {
    /// The processes that were selected when the recording began.
    pids: Vec<Pid>,
    /// What the user asked for.
    output: PathBuf,
    /// Where the recorder is to write.
    pub unfiltered: PathBuf,
}

impl Selection {
    /// For a recorder that lists only the processes that it samples.
    pub fn by_pid(pids: Vec<Pid>, output: &Path) -> Self {
        Self {
            pids,
            output: output.into(),
            unfiltered: output.into(),
        }
    }

    /// For a recorder that lists every process on the machine.
    pub fn among_all(pids: Vec<Pid>, output: &Path) -> Self {
        let mut selection = Self::by_pid(pids, output);
        // A pipe, a device or a link such as /dev/stdout must be written to as it is.
        let is_replaceable = match output.symlink_metadata() {
            Ok(existing) => existing.is_file() || existing.is_dir(),
            Err(_) => true,
        };
        if is_replaceable && output != Path::new("-") {
            selection.unfiltered.add_extension("unfiltered");
        }
        selection
    }

    pub fn subjects(&self) -> Subjects {
        Subjects::new(self.pids.iter().copied())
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
        if self.unfiltered == self.output {
            return Ok(());
        }
        let destination = self.destination_of(file);
        keep_earlier_recording(&destination, file)
            .and_then(|()| fs::rename(file, &destination))
            .context(|| cannot_write(&destination))
    }
}

/// An earlier recording at `path` becomes `path.old`, as with perf.
fn keep_earlier_recording(path: &Path, new: &Path) -> io::Result<()> {
    let Ok(earlier) = path.metadata() else {
        return Ok(());
    };
    // After Ctrl-C two threads may finish one recording. Every rewrite of it has the same time.
    if earlier.modified()? == new.metadata()?.modified()? {
        return Ok(());
    }
    let old = path.with_added_extension("old");
    if old.join(MAIN_PART).is_file() {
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
        let selection = Selection::among_all(Vec::new(), "night/perf.data".as_ref());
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
            let selection = Selection::among_all(Vec::new(), output.as_ref());
            assert_eq!(selection.unfiltered, Path::new(output));
        }
    }
}
