//! A file in which a runtime lists its code, and when each part of it was first seen.

use super::load::ALWAYS;
use crate::base::id::Pid;
use crate::base::log::warn;
use crate::base::mapping::pid_in_jitdump_name;
use crate::base::scan::Scan;
use crate::sys::blob::Blob;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::ops::Range;

/// The name of the log in which we note what walks of HotSpot's code cache have found.
pub(crate) const HOTSPOT_LOG_NAME: &str = "hotspot";
/// The same for walks of V8's heap.
pub(crate) const V8_LOG_NAME: &str = "v8";

/// The format of a log. Where two kinds disagree, the first is believed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum LogFormat {
    Dump,
    HotSpot,
    Map,
    /// Node's own logs come first, since they have more: the patterns of regular expressions, and WebAssembly.
    V8,
}

impl LogFormat {
    pub fn of(name: &str) -> Self {
        match name {
            HOTSPOT_LOG_NAME => Self::HotSpot,
            V8_LOG_NAME => Self::V8,
            _ if name.ends_with(".dump") => Self::Dump,
            _ => Self::Map,
        }
    }

    /// How a message says where a process's functions were found.
    pub fn place(self) -> &'static str {
        match self {
            Self::Dump => "its jitdump",
            Self::HotSpot => "its code cache",
            Self::Map => "its JIT map",
            Self::V8 => "V8's heap",
        }
    }

    /// Whether it is our own log of walks, which see for themselves what has come and gone.
    pub fn is_of_walks(self) -> bool {
        matches!(self, Self::HotSpot | Self::V8)
    }
}

/// The kind of a file that a runtime would write under this name, and the pid in that name.
pub(crate) fn parse_name(name: &[u8]) -> Option<(LogFormat, Pid)> {
    if let Some(pid) = pid_in_jitdump_name(name) {
        return Some((LogFormat::Dump, pid));
    }
    let digits = name.strip_prefix(b"perf-")?.strip_suffix(b".map")?;
    Some((LogFormat::Map, str::from_utf8(digits).ok()?.parse().ok()?))
}

/// What the log of a jitdump is called, given the name of its file, which can be anything. The result shows the
/// format, and is fit to be the name of a file in the store.
pub(crate) fn jitdump_name(file_name: &[u8]) -> String {
    const LONGEST: usize = 64;
    let stem = file_name.strip_suffix(b".dump").unwrap_or(file_name);
    let mut name = String::new();
    for &byte in stem.iter().take(LONGEST) {
        let is_plain = byte.is_ascii_alphanumeric() || byte == b'-';
        name.push(if is_plain { byte.into() } else { '_' });
    }
    name + ".dump"
}

/// One reading of a log. The bytes that were new in it were written between `after` and `by`, by the clock of
/// our scans.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Arrival {
    /// The size of the log at that reading.
    pub end: u64,
    /// `None` for what was there when the file was first seen.
    pub after: Option<i64>,
    pub by: i64,
    /// How the clocks stood at about that time.
    pub clocks: Scan,
}

/// What a watcher knows of a log besides its bytes.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct LogFacts {
    /// How many bytes an earlier owner of the pid left in it.
    pub stale: u64,
    /// How far the writer's CLOCK_MONOTONIC is ahead of ours, where that is known.
    pub skew: Option<i64>,
    /// For a sandbox's log, the stubs that have its code.
    pub guests: BTreeSet<Pid>,
    /// Whether its writer had ended when it was read, so that it has all there is.
    #[serde(skip)]
    pub is_final: bool,
    /// The pid in the name of a sandbox's log, which tells one guest's logs from another's.
    #[serde(skip)]
    pub guest: Option<Pid>,
    /// The times at which an entry may have been written by a relative, for its own copy of the memory.
    #[serde(skip)]
    pub shared: Vec<Range<u64>>,
}

impl LogFacts {
    pub fn add(&mut self, more: Self) {
        self.stale = self.stale.max(more.stale);
        self.skew = self.skew.or(more.skew);
        self.guests.extend(more.guests);
        self.is_final |= more.is_final;
        self.guest = self.guest.or(more.guest);
        self.shared.extend(more.shared);
    }
}

#[derive(Clone)]
pub(crate) struct Log<B = Blob> {
    /// The runtime's name for the file.
    pub name: String,
    pub bytes: B,
    /// For each watcher of the file, its arrivals, oldest first.
    pub series: Vec<Vec<Arrival>>,
    pub facts: LogFacts,
}

impl Log {
    /// A log that nothing watched, so that its entries have no times of arrival.
    pub fn new(name: impl Into<String>, bytes: Blob) -> Self {
        Self {
            name: name.into(),
            bytes,
            series: Vec::new(),
            facts: LogFacts::default(),
        }
    }
}

/// Those of a sandbox's logs that may speak of a stub.
///
/// A log is matched to the stubs that have its code at one moment. A guest may fork, replace an inherited function and
/// end between two such moments, so that its stub has only the parent's log. A stub that has any log therefore gets
/// those of the other guests too. One with the name of a matched log is another container's, and is left out.
pub(crate) fn logs_of_stub(mut logs: Vec<Log>, stub: Pid) -> Vec<Log> {
    let is_matched = |log: &Log| log.facts.guests.contains(&stub);
    let matched = logs.iter().filter(|log| is_matched(log));
    let names: BTreeSet<String> = matched.map(|log| log.name.clone()).collect();
    if names.is_empty() {
        return Vec::new();
    }
    logs.retain(|log| is_matched(log) || !names.contains(&log.name));
    for log in &mut logs {
        log.facts.guest = parse_name(log.name.as_bytes()).map(|(_, pid)| pid);
        // The host does not see a guest's forks, so only a stub that alone has a log's code is known to be its writer.
        if !is_matched(log) || log.facts.guests.len() > 1 {
            log.facts.shared.push(ALWAYS);
        }
    }
    logs
}

/// What one watcher has of a log and has not saved yet.
#[derive(Default)]
pub(crate) struct Growing {
    pub name: String,
    /// Where `pieces` begin in the log.
    pub start: u64,
    pub pieces: Vec<Blob>,
    /// What follows them, and is still in the writer's buffer.
    pub buffered: Vec<u8>,
    pub arrivals: Vec<Arrival>,
    pub facts: LogFacts,
}

impl Growing {
    pub fn bytes(&self) -> Blob {
        let mut pieces = self.pieces.clone();
        pieces.push(Blob::from_bytes(self.buffered.clone()));
        Blob::join(pieces)
    }

    /// Takes out the pieces and the arrivals, and goes on from their end.
    pub fn split_off(&mut self) -> Self {
        let part = Self {
            name: self.name.clone(),
            start: self.start,
            pieces: std::mem::take(&mut self.pieces),
            buffered: self.buffered.clone(),
            arrivals: std::mem::take(&mut self.arrivals),
            facts: self.facts.clone(),
        };
        self.start += part.pieces.iter().map(Blob::len).sum::<u64>();
        part
    }

    /// Adds the next part that was split off a log.
    pub fn append(&mut self, part: Self) {
        self.name = part.name;
        self.pieces.extend(part.pieces);
        self.buffered = part.buffered;
        self.arrivals.extend(part.arrivals);
        self.facts = part.facts;
    }

    /// The log, if none of it has been saved.
    pub fn to_log(&self) -> Log {
        Log {
            name: self.name.clone(),
            bytes: self.bytes(),
            series: vec![self.arrivals.clone()],
            facts: self.facts.clone(),
        }
    }
}

/// A log whose bytes are in memory. [`read`] leaves none of its series empty.
pub(super) type Text = Log<Vec<u8>>;

impl Text {
    /// `None` if the log is empty or cannot be read.
    fn read(log: Log) -> Option<Self> {
        let bytes = match log.bytes.read_text() {
            Ok(bytes) => bytes,
            Err(error) => {
                warn(format!("{} is skipped: {error}", log.name));
                return None;
            }
        };
        if bytes.is_empty() {
            return None;
        }
        Some(Self {
            name: log.name,
            bytes,
            series: log
                .series
                .into_iter()
                .filter(|series| !series.is_empty())
                .collect(),
            facts: log.facts,
        })
    }

    /// Whether it is a map that a runtime has written, and not a file from the user.
    pub fn is_runtime_s_map(&self) -> bool {
        self.name.starts_with("perf-")
    }

    /// A log only grows, so two copies from different times start alike.
    fn starts_alike(&self, other: &Self) -> bool {
        self.bytes.starts_with(&other.bytes) || other.bytes.starts_with(&self.bytes)
    }

    /// When it was first seen, unless nothing watched it.
    fn first_seen(&self) -> Option<i64> {
        self.series.iter().map(|series| series[0].by).min()
    }

    /// Whether a watcher saw it take the place of a file at a time when `earlier` had been seen already.
    fn came_after(&self, earlier: &Self) -> bool {
        let came = self
            .series
            .iter()
            .filter_map(|series| series[0].after)
            .max();
        came.zip(earlier.first_seen())
            .is_some_and(|(came, seen)| seen < came)
    }

    fn merge(&mut self, other: Self) {
        self.series.extend(other.series);
        self.facts.add(other.facts);
        if other.bytes.len() > self.bytes.len() {
            self.bytes = other.bytes;
        }
    }
}

/// Reads logs, and returns them oldest first. Those that are one file at different times become one.
pub(super) fn read(logs: Vec<Log>) -> Vec<Text> {
    let mut copies: Vec<Text> = logs.into_iter().filter_map(Text::read).collect();
    copies.sort_by_key(|copy| copy.first_seen().unwrap_or(i64::MAX));
    let mut texts = Vec::<Text>::new();
    for copy in copies {
        match same_file(&mut texts, &copy) {
            Some(known) => known.merge(copy),
            None => texts.push(copy),
        }
    }
    texts.sort_by_key(Text::first_seen);
    texts
}

/// The one of the `earlier` texts that `copy` is of. A file that is written anew is another, even if it has the same bytes.
fn same_file<'a>(earlier: &'a mut [Text], copy: &Text) -> Option<&'a mut Text> {
    for known in earlier.iter_mut().rev() {
        if known.starts_alike(copy) && !copy.came_after(known) {
            return Some(known);
        }
        if known.name == copy.name && copy.first_seen().is_some() {
            break;
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stub_with_a_log_gets_those_of_the_other_guests_but_not_another_container_s() {
        let logs = [
            ("perf-1.map", vec![10]),
            ("perf-2.map", vec![]),
            ("perf-1.map", vec![20]),
        ];
        let logs = logs.map(|(name, guests)| {
            let mut log = Log::new(name, Blob::from_bytes(Vec::new()));
            log.facts.guests.extend(guests);
            log
        });
        let cases: [(Pid, &[usize]); 3] = [(10, &[0, 1]), (20, &[1, 2]), (30, &[])];
        for (stub, expected) in cases {
            let found = logs_of_stub(logs.to_vec(), stub);
            let found = found.iter().map(|log| &log.facts.guests);
            let expected = expected.iter().map(|&index| &logs[index].facts.guests);
            assert!(found.eq(expected), "{stub}");
        }
    }
}
