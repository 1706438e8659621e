//! JIT logs that nothing watched: those that the user gives, and those that a dead process left.

use crate::blob::Blob;
use crate::error::{Context, Error, Result};
use crate::history::Look;
use crate::id::Pid;
use crate::jit::{Arrival, Growing, Log, dump};
use crate::symbols::map_file;
use crate::sys::clock;
use crate::sys::fs::Root;
use crate::text::count;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// How the clocks stand now.
pub(crate) fn clocks_now() -> Look {
    let (perf_offset, monotonic_offset) = (clock::perf_offset(), clock::monotonic_offset());
    Look { time: clock::now(), perf_offset, monotonic_offset, ..Look::default() }
}

/// A file that is dated by its own time alone.
pub(crate) fn unwatched(name: String, file: Blob) -> Growing {
    let arrival = file.stamp().map(|stamp| Arrival {
        end: file.len(),
        after: None,
        by: clock::of_file_at_latest(stamp.modified),
        clocks: clocks_now(),
    });
    Growing { name, pieces: vec![file], arrivals: arrival.into_iter().collect(), ..Growing::default() }
}

/// A `--merge` file.
pub(crate) fn given(path: &Path) -> Result<Growing> {
    let read = Root::HOST.open(path).and_then(|file| Ok((file.read_text()?, file)));
    let (text, file) = read.context(|| format!("cannot read {}", path.display()))?;
    if dump::is_one(&text) {
        return Ok(unwatched("merged.dump".into(), file));
    }
    let (all, malformed) =
        map_file::lines(&text).fold((0, 0), |(all, bad), line| (all + 1, bad + usize::from(line.is_none())));
    if all == malformed {
        return Err(Error::new(format!("{} has no line of the form START SIZE name", path.display()))
            .help("give --merge a perf map file in UTF-8, or a jitdump"));
    } else if malformed > 0 {
        crate::log::warn(format!(
            "{}: skipping {} not of the form START SIZE name",
            path.display(),
            count(malformed, "line")
        ));
    }
    Ok(unwatched("merged.map".into(), file))
}

/// Each `--merge PID:FILE`, and whether it has been asked for.
pub(crate) struct Merged(Vec<(Pid, Log, AtomicBool)>);

impl Merged {
    pub fn open(files: &[(Pid, PathBuf)]) -> Result<Self> {
        files.iter().map(|(pid, path)| Ok((*pid, given(path)?.to_log(), false.into()))).collect::<Result<_>>().map(Self)
    }

    pub fn for_pid(&self, wanted: Pid) -> Vec<Log> {
        let own = self.0.iter().filter(|(pid, ..)| *pid == wanted);
        own.inspect(|(.., is_used)| is_used.store(true, Relaxed)).map(|(_, log, _)| log.clone()).collect()
    }

    /// Fails if a file is for a pid that the recording knows nothing of.
    pub fn check(&self, is_recorded: impl Fn(Pid) -> bool) -> Result<()> {
        match self.0.iter().find(|(pid, _, is_used)| !is_used.load(Relaxed) && !is_recorded(*pid)) {
            Some((pid, ..)) => Err(Error::new(format!("--merge is for pid {pid}, which is not in the recording"))
                .help("give the pid that perf recorded, not the one inside the container; `perfmap-gen report --sort pid,dso` lists them")),
            None => Ok(()),
        }
    }
}
