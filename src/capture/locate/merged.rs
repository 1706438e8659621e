//! JIT logs that nothing watched: those that the user gives, and those that a dead process left.

use crate::base::error::{Context, Error, Result};
use crate::base::id::Pid;
use crate::base::log;
use crate::base::scan::Scan;
use crate::base::text::count;
use crate::runtimes::{Arrival, Growing, Log, LogFacts, dump};
use crate::symbols::map_file;
use crate::sys::blob::Blob;
use crate::sys::clock;
use crate::sys::fs::Root;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// How the clocks stand now.
pub(crate) fn clocks_now() -> Scan {
    let perf_offset = clock::perf_offset();
    let monotonic_offset = clock::monotonic_offset();
    Scan {
        time: clock::now(),
        perf_offset,
        monotonic_offset,
        ..Scan::default()
    }
}

/// A log that is dated by its file's own time alone.
pub(crate) fn unwatched(name: String, file: Blob) -> Growing {
    let modified = file.stamp().map(|stamp| stamp.modified);
    written_at(name, file, modified)
}

/// A log that was last written at `modified`, by the wall clock.
pub(crate) fn written_at(name: String, file: Blob, modified: Option<i64>) -> Growing {
    let mut arrivals = Vec::new();
    if let Some(modified) = modified {
        arrivals.push(Arrival {
            end: file.len(),
            after: None,
            by: clock::of_file_at_latest(modified),
            clocks: clocks_now(),
        });
    }
    Growing {
        name,
        pieces: vec![file],
        arrivals,
        facts: LogFacts {
            is_final: true,
            ..LogFacts::default()
        },
        ..Growing::default()
    }
}

/// Opens a `--merge` file, which is a jitdump or a perf map.
pub(crate) fn given(path: &Path) -> Result<Growing> {
    let cannot_read = || format!("cannot read {}", path.display());
    let file = Root::HOST.open(path).context(cannot_read)?;
    let text = file.read_text().context(cannot_read)?;
    if dump::is_one(&text) {
        return Ok(unwatched("merged.dump".into(), file));
    }
    check_map(path, &text)?;
    Ok(unwatched("merged.map".into(), file))
}

/// Fails if no line is a perf map's, and warns if only some are.
fn check_map(path: &Path, text: &[u8]) -> Result<()> {
    let mut has_valid_line = false;
    let mut malformed: usize = 0;
    for line in map_file::lines(text) {
        match line {
            Some(_) => has_valid_line = true,
            None => malformed += 1,
        }
    }
    let path = path.display();
    if !has_valid_line {
        return Err(
            Error::new(format!("{path} has no line of the form START SIZE name"))
                .help("give --merge a perf map file in UTF-8, or a jitdump"),
        );
    }
    if malformed > 0 {
        let lines = count(malformed, "line");
        log::warn(format!(
            "{path}: skipping {lines} not of the form START SIZE name"
        ));
    }
    Ok(())
}

/// One `--merge PID:FILE`.
struct MergedLog {
    pid: Pid,
    log: Log,
    /// Whether the resolver has asked for it.
    is_used: AtomicBool,
}

/// The logs that the user gave for the processes of a recording.
pub(crate) struct Merged(Vec<MergedLog>);

impl Merged {
    pub fn open(files: &[(Pid, PathBuf)]) -> Result<Self> {
        let mut logs = Vec::new();
        for (pid, path) in files {
            logs.push(MergedLog {
                pid: *pid,
                log: given(path)?.to_log(),
                is_used: AtomicBool::new(false),
            });
        }
        Ok(Self(logs))
    }

    pub fn for_pid(&self, pid: Pid) -> Vec<Log> {
        let mut logs = Vec::new();
        for merged in self.0.iter().filter(|merged| merged.pid == pid) {
            merged.is_used.store(true, Relaxed);
            logs.push(merged.log.clone());
        }
        logs
    }

    /// Fails if a file is for a pid that the recording knows nothing of.
    pub fn check(&self, is_recorded: impl Fn(Pid) -> bool) -> Result<()> {
        for MergedLog { pid, is_used, .. } in &self.0 {
            if !is_used.load(Relaxed) && !is_recorded(*pid) {
                let message = format!("--merge is for pid {pid}, which is not in the recording");
                return Err(Error::new(message).help(
                    "give the pid that perf recorded, not the one inside the container; \
                     `perfmap-gen report --sort pid,dso` lists them",
                ));
            }
        }
        Ok(())
    }
}
