//! Copies of JIT logs, which grow as the logs do. docs/formats.md describes them.

use super::{BOOTS, Store, Writer, entries};
use crate::blob::Blob;
use crate::history::Look;
use crate::id::ProcessId;
use crate::jit::{Arrival, Facts, Growing, Log};
use crate::sys::atomic::create_private_dir;
use crate::sys::clock::{self, SECOND};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

pub(super) const SUFFIX: &str = ".jit";
const NOTES: &str = ".times";
const MICROSECOND: i64 = 1000;

/// One line of a watcher's notes.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Note {
    /// So many more bytes came between two times, in microseconds since the clocks were last noted.
    Arrival(u64, Option<i64>, i64),
    Clocks {
        clocks: (i64, Option<i64>, Option<i64>),
    },
    Facts(Facts),
}

/// How far one watcher has got with saving one log.
#[derive(Clone, Default)]
pub(crate) struct Bookmark {
    /// Which of the files that have had this name it is.
    number: Option<u32>,
    /// The watcher's notes, and their size.
    notes: Option<(PathBuf, u64)>,
    end: u64,
    clocks: Option<Look>,
    facts: Facts,
}

fn folder(boot_folder: &Path, process: ProcessId) -> PathBuf {
    boot_folder.join(format!("{}-{}{SUFFIX}", process.pid, process.start))
}

/// `perf-1.map.0` as a name and a number.
fn parse_name(name: &str) -> Option<(&str, u32)> {
    name.rsplit_once('.').and_then(|(name, number)| Some((name, number.parse().ok()?)))
}

fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)
}

pub(crate) fn read_notes(text: &[u8], facts: &mut Facts) -> Vec<Arrival> {
    let (mut arrivals, mut end, mut now) = (Vec::new(), 0u64, Look::default());
    for note in text.split(|&byte| byte == b'\n').map_while(|line| serde_json::from_slice(line).ok()) {
        match note {
            Note::Arrival(more, after, by) => {
                let time = |since: i64| now.time.saturating_add(since.saturating_mul(MICROSECOND));
                end = end.saturating_add(more);
                arrivals.push(Arrival { end, after: after.map(time), by: time(by), clocks: now });
            }
            Note::Clocks { clocks: (time, perf_offset, monotonic_offset) } => {
                now = Look { time, perf_offset, monotonic_offset, ..Look::default() }
            }
            Note::Facts(more) => facts.add(more),
        }
    }
    arrivals
}

/// The copy of a log, and each watcher's notes on it.
type Files = (Option<PathBuf>, Vec<PathBuf>);

/// The logs in a process's folder, by name and number.
fn logs_in(folder: &Path) -> BTreeMap<(String, u32), Files> {
    let mut logs = BTreeMap::<_, Files>::new();
    for (name, path) in entries(folder) {
        let of_notes = name.strip_suffix(NOTES).and_then(parse_name_of_notes);
        let Some((log, number)) = of_notes.or(parse_name(&name)) else { continue };
        let (copy, notes) = logs.entry((log.into(), number)).or_default();
        if of_notes.is_some() { notes.push(path) } else { *copy = Some(path) }
    }
    logs
}

/// The files of each log that a later one of its name has followed. The copy is first, so that it never lacks its notes.
pub(super) fn superseded(folder: &Path) -> Vec<Vec<PathBuf>> {
    let logs: Vec<_> = logs_in(folder).into_iter().collect();
    let earlier = logs.windows(2).filter(|pair| pair[0].0.0 == pair[1].0.0).map(|pair| &pair[0].1);
    earlier.map(|(copy, notes)| copy.iter().chain(notes).cloned().collect()).collect()
}

impl Store {
    pub fn jit_logs(&self, boot: &str, process: ProcessId) -> Vec<Log> {
        let open = |((name, _), (copy, notes)): (_, Files)| {
            // The notes are read first, so that the bytes that they speak of are there.
            let mut facts = Facts::default();
            let series = notes.iter().map(|path| read_notes(&fs::read(path).unwrap_or_default(), &mut facts)).collect();
            Some(Log { name, bytes: Blob::from_file(File::open(copy?).ok()?).ok()?, series, facts })
        };
        logs_in(&folder(&self.root.join(BOOTS).join(boot), process)).into_iter().filter_map(open).collect()
    }
}

/// `perf-1.map.0.88120` as the name and number of its log.
fn parse_name_of_notes(stem: &str) -> Option<(&str, u32)> {
    parse_name(stem.rsplit_once('.')?.0)
}

impl Writer<'_> {
    /// Saves what is new of a log, and takes that out of it. `NotFound` means that the earlier part has been pruned.
    pub fn append(&self, process: ProcessId, log: &mut Growing, mark: &mut Bookmark) -> io::Result<()> {
        let (_turn, folder) = (self.take_turn()?, folder(&self.store.boot_folder(), process));
        create_private_dir(&folder)?;
        let is_new = self.put_bytes(&folder, log, mark)?;
        log.start += log.pieces.drain(..).map(|piece| piece.len()).sum::<u64>();
        // One more brief look at the same bytes, as from cron, is not worth a file.
        let is_brief = log
            .arrivals
            .first()
            .zip(log.arrivals.last())
            .is_none_or(|(first, last)| last.by - first.clocks.time < SECOND / 10);
        if is_new || mark.notes.is_some() || !is_brief {
            self.put_notes(&folder, log, mark)?;
            log.arrivals.clear();
        }
        Ok(())
    }

    /// Goes on with the latest copy of this name for as long as it has the same bytes. Says whether any were new.
    fn put_bytes(&self, folder: &Path, log: &Growing, mark: &mut Bookmark) -> io::Result<bool> {
        let path = |number: u32| folder.join(format!("{}.{number}", log.name));
        let latest = || {
            entries(folder)
                .filter_map(|(name, _)| {
                    parse_name(&name).filter(|(name, _)| *name == log.name).map(|(_, number)| number)
                })
                .max()
        };
        let mut file = open(&path(*mark.number.get_or_insert_with(|| latest().unwrap_or(0))))?;
        let (mut size, mut at, mut is_new) = (file.metadata()?.len(), log.start, false);
        if size < at {
            return Err(io::ErrorKind::NotFound.into());
        }
        log.bytes().for_each_chunk(|chunk| {
            let mut known = vec![0; chunk.len().min(size.saturating_sub(at) as usize)];
            file.read_exact_at(&mut known, at)?;
            if !chunk.starts_with(&known) {
                let number = latest().map_or(0, |latest| latest.saturating_add(1));
                let mut copy = open(&path(number))?;
                io::copy(&mut File::open(path(mark.number.unwrap_or(0)))?.take(at), &mut copy)?;
                if let Some((notes, _)) = &mut mark.notes {
                    let moved = notes_path(folder, &log.name, number);
                    fs::rename(&notes, &moved).map(|()| *notes = moved)?;
                }
                (file, size, mark.number) = (copy, at, Some(number));
                known.clear();
            }
            file.write_all_at(&chunk[known.len()..], at + known.len() as u64)?;
            self.store.count((chunk.len() - known.len()) as u64);
            (at, is_new) = (at + chunk.len() as u64, is_new || known.len() < chunk.len());
            Ok(())
        })?;
        Ok(is_new)
    }

    fn put_notes(&self, folder: &Path, log: &Growing, mark: &mut Bookmark) -> io::Result<()> {
        let (mut new, mut notes) = (mark.clone(), Vec::new());
        if new.facts != log.facts {
            new.facts = log.facts.clone();
            notes.push(Note::Facts(log.facts.clone()));
        }
        for &Arrival { end, after, by, clocks } in &log.arrivals {
            if new.clocks.replace(clocks) != Some(clocks) {
                notes.push(Note::Clocks { clocks: (clocks.time, clocks.perf_offset, clocks.monotonic_offset) });
            }
            let since = |time: i64| time.saturating_sub(clocks.time).div_euclid(MICROSECOND);
            notes.push(Note::Arrival(end - std::mem::replace(&mut new.end, end), after.map(since), since(by) + 1));
        }
        let lines = notes.iter().map(|note| Ok(serde_json::to_string(note)? + "\n"));
        let text = lines.collect::<io::Result<String>>()?;
        let (path, size) =
            mark.notes.get_or_insert_with(|| (notes_path(folder, &log.name, new.number.unwrap_or(0)), 0));
        // At a known offset, so that trying again after a full disk writes over the torn line.
        open(path)?.write_all_at(text.as_bytes(), *size)?;
        self.store.count(text.len() as u64);
        *mark = Bookmark { notes: Some((path.clone(), *size + text.len() as u64)), ..new };
        Ok(())
    }
}

fn notes_path(folder: &Path, name: &str, number: u32) -> PathBuf {
    folder.join(format!("{name}.{number}.{}{NOTES}", clock::now()))
}
