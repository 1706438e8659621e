//! Copies of JIT logs, which grow as the logs do. docs/formats.md describes them.
//!
//! Each process has a directory. A log is copied to `NAME.NUMBER` there, where the number tells apart the logs that
//! have had one name. Each watcher notes when the bytes arrived in a file of its own, `NAME.NUMBER.WATCHER.times`.

use super::gc::Need;
use super::handle::open_for_update;
use super::handle::{Store, StoreWriter};
use super::layout::{BOOTS, JIT_SUFFIX, entries, process_stem};
use crate::base::id::ProcessId;
use crate::base::scan::Scan;
use crate::runtimes::{Arrival, Growing, Log, LogFacts};
use crate::sys::atomic::create_private_dir;
use crate::sys::blob::Blob;
use crate::sys::clock::{self, SECOND};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

const NOTES_SUFFIX: &str = ".times";
const MICROSECOND: i64 = 1000;

/// One line of a watcher's notes.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Note {
    /// So many more bytes came between two times, in microseconds since the clocks were last noted.
    Arrival(u64, Option<i64>, i64),
    /// A scan's time, and how far perf's clock and CLOCK_MONOTONIC were ahead of it.
    Clocks {
        clocks: (i64, Option<i64>, Option<i64>),
    },
    Facts(LogFacts),
}

impl Note {
    fn of_clocks(scan: Scan) -> Self {
        Self::Clocks {
            clocks: (scan.time, scan.perf_offset, scan.monotonic_offset),
        }
    }

    /// The times are rounded outwards, so that they still hold the true ones between them.
    fn of_arrival(arrival: &Arrival, previous_end: u64) -> Self {
        let base = arrival.clocks.time;
        Self::Arrival(
            arrival.end - previous_end,
            arrival.after.map(|after| microseconds_since(base, after)),
            microseconds_since(base, arrival.by) + 1,
        )
    }
}

fn microseconds_since(base: i64, time: i64) -> i64 {
    time.saturating_sub(base).div_euclid(MICROSECOND)
}

fn microseconds_after(base: i64, microseconds: i64) -> i64 {
    base.saturating_add(microseconds.saturating_mul(MICROSECOND))
}

/// The arrivals in one watcher's notes, up to the first line that is torn. Their facts are added to `facts`.
pub(crate) fn read_notes(text: &[u8], facts: &mut LogFacts) -> Vec<Arrival> {
    let mut arrivals = Vec::new();
    let mut end = 0u64;
    let mut clocks = Scan::default();
    for line in text.split(|&byte| byte == b'\n') {
        let Ok(note) = serde_json::from_slice(line) else {
            break;
        };
        match note {
            Note::Arrival(more, after, by) => {
                end = end.saturating_add(more);
                arrivals.push(Arrival {
                    end,
                    after: after.map(|after| microseconds_after(clocks.time, after)),
                    by: microseconds_after(clocks.time, by),
                    clocks,
                });
            }
            Note::Clocks {
                clocks: (time, perf_offset, monotonic_offset),
            } => {
                clocks = Scan {
                    time,
                    perf_offset,
                    monotonic_offset,
                    ..Scan::default()
                };
            }
            Note::Facts(more) => facts.add(more),
        }
    }
    arrivals
}

/// How far one watcher has got with saving one log.
#[derive(Clone, Default)]
pub(crate) struct Bookmark {
    /// Which of the logs that have had this name it is.
    number: Option<u32>,
    notes: Option<NotesFile>,
    /// Where the last arrival in the notes ends.
    end: u64,
    /// The last clocks in the notes.
    clocks: Option<Scan>,
    /// The last facts in the notes.
    facts: LogFacts,
}

#[derive(Clone)]
struct NotesFile {
    path: PathBuf,
    /// The bytes that were written without a failure.
    size: u64,
}

impl Bookmark {
    /// The notes for what `log` has beyond this bookmark, which is moved past them.
    fn advance_over(&mut self, log: &Growing) -> Vec<Note> {
        let mut notes = Vec::new();
        if self.facts != log.facts {
            self.facts = log.facts.clone();
            notes.push(Note::Facts(log.facts.clone()));
        }
        for arrival in &log.arrivals {
            if self.clocks != Some(arrival.clocks) {
                self.clocks = Some(arrival.clocks);
                notes.push(Note::of_clocks(arrival.clocks));
            }
            notes.push(Note::of_arrival(arrival, self.end));
            self.end = arrival.end;
        }
        notes
    }
}

/// The files of one log.
#[derive(Default)]
struct LogFiles {
    copy: Option<PathBuf>,
    /// Each watcher's notes on it.
    notes: Vec<PathBuf>,
}

impl LogFiles {
    fn open(self, name: String) -> Option<Log> {
        // The notes are read first, so that the bytes that they speak of are there.
        let mut facts = LogFacts::default();
        let mut series = Vec::new();
        for path in &self.notes {
            series.push(read_notes(&fs::read(path).unwrap_or_default(), &mut facts));
        }
        let bytes = Blob::from_file(File::open(self.copy?).ok()?).ok()?;
        Some(Log {
            name,
            bytes,
            series,
            facts,
        })
    }
}

/// The logs in a process's directory, by name and number.
fn logs_in(directory: &Path) -> BTreeMap<(String, u32), LogFiles> {
    let mut logs = BTreeMap::<_, LogFiles>::new();
    for (file_name, path) in entries(directory) {
        if let Some((name, number)) = parse_notes_name(&file_name) {
            logs.entry((name.into(), number))
                .or_default()
                .notes
                .push(path);
        } else if let Some((name, number)) = parse_copy_name(&file_name) {
            logs.entry((name.into(), number)).or_default().copy = Some(path);
        }
    }
    logs
}

/// The files of each log that a later one of its name has followed. The copy comes first, so that removing them in
/// this order never leaves it without its notes.
pub(super) fn superseded(directory: &Path) -> Vec<Vec<PathBuf>> {
    let mut superseded = Vec::new();
    let mut logs = logs_in(directory).into_iter().peekable();
    while let Some(((name, _), files)) = logs.next() {
        if logs
            .peek()
            .is_some_and(|((next_name, _), _)| *next_name == name)
        {
            superseded.push(files.copy.into_iter().chain(files.notes).collect());
        }
    }
    superseded
}

impl Store {
    /// What it takes to save the rest of a log. Another watcher may have saved some of that.
    pub fn need_for_log(&self, process: ProcessId, log: &Growing, mark: &Bookmark) -> Need {
        let directory = process_directory(&self.boot_directory(), process);
        let number = mark.number.or_else(|| latest_number(&directory, &log.name));
        let copy = copy_path(&directory, &log.name, number.unwrap_or(0));
        let saved = fs::metadata(copy).map_or(0, |meta| meta.len());
        let total_bytes = log.start + log.bytes().len();
        Need {
            path: directory,
            process: Some(process),
            new_bytes: total_bytes.saturating_sub(saved),
            total_bytes,
            objects: Vec::new(),
        }
    }

    /// The logs that were saved for a process of the boot with this ID.
    pub fn jit_logs(&self, boot: &str, process: ProcessId) -> Vec<Log> {
        let directory = process_directory(&self.root.join(BOOTS).join(boot), process);
        let logs = logs_in(&directory).into_iter();
        logs.filter_map(|((name, _), files)| files.open(name))
            .collect()
    }
}

impl StoreWriter<'_> {
    /// Saves what is new of a log, and takes that out of it. `NotFound` means that the earlier part has been pruned.
    pub fn append(
        &self,
        process: ProcessId,
        log: &mut Growing,
        mark: &mut Bookmark,
    ) -> io::Result<()> {
        let _lock = self.lock_boot_directory()?;
        let directory = process_directory(&self.store.boot_directory(), process);
        create_private_dir(&directory)?;
        let has_new_bytes = self.put_bytes(&directory, log, mark)?;
        for piece in log.pieces.drain(..) {
            log.start += piece.len();
        }
        // One more brief scan of the same bytes, as from cron, is not worth a file of notes.
        if has_new_bytes || mark.notes.is_some() || !is_brief(&log.arrivals) {
            self.put_notes(&directory, log, mark)?;
            log.arrivals.clear();
        }
        Ok(())
    }

    /// Goes on with the latest copy of this name for as long as it has the same bytes. Says whether any were new.
    fn put_bytes(&self, directory: &Path, log: &Growing, mark: &mut Bookmark) -> io::Result<bool> {
        let number = *mark
            .number
            .get_or_insert_with(|| latest_number(directory, &log.name).unwrap_or(0));
        let mut copy = open_for_update(&copy_path(directory, &log.name, number))?;
        // Another watcher may be ahead of us, so the copy may have some of our bytes already.
        let mut saved_end = copy.metadata()?.len();
        let mut offset = log.start;
        if saved_end < offset {
            return Err(io::ErrorKind::NotFound.into());
        }
        let mut has_new_bytes = false;
        log.bytes().for_each_chunk(|chunk| {
            let mut saved = vec![0; chunk.len().min(saved_end.saturating_sub(offset) as usize)];
            copy.read_exact_at(&mut saved, offset)?;
            if !chunk.starts_with(&saved) {
                copy = start_next_copy(directory, &log.name, offset, mark)?;
                saved_end = offset;
                saved.clear();
            }
            let new = &chunk[saved.len()..];
            copy.write_all_at(new, offset + saved.len() as u64)?;
            self.count_added(new.len() as u64);
            has_new_bytes |= !new.is_empty();
            offset += chunk.len() as u64;
            Ok(())
        })?;
        Ok(has_new_bytes)
    }

    /// The bookmark moves only if the notes were written. The next try then writes over a line that a full disk tore.
    fn put_notes(&self, directory: &Path, log: &Growing, mark: &mut Bookmark) -> io::Result<()> {
        let mut advanced = mark.clone();
        let mut text = Vec::new();
        for note in advanced.advance_over(log) {
            serde_json::to_writer(&mut text, &note)?;
            text.push(b'\n');
        }
        let file = mark.notes.get_or_insert_with(|| NotesFile {
            path: new_notes_path(directory, &log.name, advanced.number.unwrap_or(0)),
            size: 0,
        });
        open_for_update(&file.path)?.write_all_at(&text, file.size)?;
        self.count_added(text.len() as u64);
        file.size += text.len() as u64;
        advanced.notes = mark.notes.take();
        *mark = advanced;
        Ok(())
    }
}

/// Starts a copy under the next number, for a log that has only its first `common` bytes in common with the
/// bookmark's copy. The bookmark and its notes move to the new one.
fn start_next_copy(
    directory: &Path,
    name: &str,
    common: u64,
    mark: &mut Bookmark,
) -> io::Result<File> {
    let number = latest_number(directory, name).map_or(0, |latest| latest.saturating_add(1));
    let mut new = open_for_update(&copy_path(directory, name, number))?;
    let old = File::open(copy_path(directory, name, mark.number.unwrap_or(0)))?;
    io::copy(&mut old.take(common), &mut new)?;
    if let Some(notes) = &mut mark.notes {
        let moved = new_notes_path(directory, name, number);
        fs::rename(&notes.path, &moved)?;
        notes.path = moved;
    }
    mark.number = Some(number);
    Ok(new)
}

/// Whether the log was watched for less than a tenth of a second.
fn is_brief(arrivals: &[Arrival]) -> bool {
    match (arrivals.first(), arrivals.last()) {
        (Some(first), Some(last)) => last.by - first.clocks.time < SECOND / 10,
        _ => true,
    }
}

fn latest_number(directory: &Path, log_name: &str) -> Option<u32> {
    let mut latest = None;
    for (file_name, _) in entries(directory) {
        if let Some((name, number)) = parse_copy_name(&file_name)
            && name == log_name
        {
            latest = latest.max(Some(number));
        }
    }
    latest
}

fn process_directory(boot_directory: &Path, process: ProcessId) -> PathBuf {
    boot_directory.join(process_stem(process, &[]) + JIT_SUFFIX)
}

fn copy_path(directory: &Path, name: &str, number: u32) -> PathBuf {
    directory.join(format!("{name}.{number}"))
}

/// The time in the name sets one watcher's notes apart from another's.
fn new_notes_path(directory: &Path, name: &str, number: u32) -> PathBuf {
    directory.join(format!("{name}.{number}.{}{NOTES_SUFFIX}", clock::now()))
}

/// Reads `perf-1.map.0` as the name and the number of a log.
fn parse_copy_name(file_name: &str) -> Option<(&str, u32)> {
    let (name, number) = file_name.rsplit_once('.')?;
    Some((name, number.parse().ok()?))
}

/// Reads `perf-1.map.0.88120.times` as the name and the number of a log.
fn parse_notes_name(file_name: &str) -> Option<(&str, u32)> {
    let (copy_name, _watcher) = file_name.strip_suffix(NOTES_SUFFIX)?.rsplit_once('.')?;
    parse_copy_name(copy_name)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proc::procfs::Proc;

    /// A log whose bytes all arrived in its first microsecond.
    fn log_of(text: &str) -> Growing {
        let arrival = Arrival {
            end: text.len() as u64,
            after: None,
            by: 500,
            clocks: Scan::default(),
        };
        Growing {
            name: "perf-1.map".into(),
            pieces: vec![Blob::from_bytes(text.into())],
            arrivals: vec![arrival],
            ..Growing::default()
        }
    }

    #[test]
    fn watchers_share_a_copy_until_their_bytes_differ() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::open(Some(directory.path()), None, &Proc::open(None).unwrap()).unwrap();
        let writer = store.writer().unwrap();
        let process = ProcessId::default();
        for text in ["one", "one", "one two", "other"] {
            writer
                .append(process, &mut log_of(text), &mut Bookmark::default())
                .unwrap();
        }
        let [first, second] = &store.jit_logs(&store.boot_id, process)[..] else {
            panic!("there should be two logs");
        };
        assert_eq!(first.bytes.read_text().unwrap(), b"one two");
        assert_eq!(second.bytes.read_text().unwrap(), b"other");
        // The second watcher added nothing, and so left no notes.
        assert_eq!(first.series.len(), 2);
        assert_eq!(
            [second.series[0][0].end as i64, second.series[0][0].by],
            [5, MICROSECOND]
        );

        let superseded = superseded(&process_directory(&store.boot_directory(), process));
        assert_eq!(superseded.len(), 1);
        assert!(superseded[0][0].ends_with("perf-1.map.0"));
    }
}
