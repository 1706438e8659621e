//! A file in which a runtime lists its code, and when each part of it was first seen.

use crate::blob::Blob;
use crate::history::Look;
use crate::id::Pid;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

/// Where two kinds disagree, the first is believed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    Dump,
    HotSpot,
    Map,
}

impl Kind {
    pub fn of(name: &str) -> Self {
        match name {
            super::hotspot::LOG_NAME => Self::HotSpot,
            _ if name.ends_with(".dump") => Self::Dump,
            _ => Self::Map,
        }
    }

    /// What its functions are said to be found in.
    pub fn place(self) -> &'static str {
        match self {
            Self::Dump => "its jitdump",
            Self::HotSpot => "its code cache",
            Self::Map => "its JIT map",
        }
    }
}

/// The kind of a file that a runtime would write under this name, and the pid in that name.
pub(crate) fn parse_name(name: &[u8]) -> Option<(Kind, Pid)> {
    let pid = |start: &str, end: &str| str::from_utf8(name).ok()?.strip_prefix(start)?.strip_suffix(end)?.parse().ok();
    pid("jit-", ".dump").map(|pid| (Kind::Dump, pid)).or(pid("perf-", ".map").map(|pid| (Kind::Map, pid)))
}

/// The bytes up to `end` that no earlier arrival had were written between two times, by the clock of our looks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Arrival {
    pub end: u64,
    /// `None` for what was there when the file was first seen.
    pub after: Option<i64>,
    pub by: i64,
    /// How the clocks stood at about that time.
    pub clocks: Look,
}

/// What a watcher knows of a log besides its bytes.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Facts {
    /// How many bytes an earlier owner of the pid left in it.
    pub stale: u64,
    /// How far the writer's CLOCK_MONOTONIC is ahead of ours, where that is known.
    pub skew: Option<i64>,
    /// For a sandbox's log, the stubs that have its code.
    pub guests: BTreeSet<Pid>,
}

impl Facts {
    pub fn add(&mut self, more: Self) {
        (self.stale, self.skew) = (self.stale.max(more.stale), self.skew.or(more.skew));
        self.guests.extend(more.guests);
    }
}

#[derive(Clone)]
pub(crate) struct Log<B = Blob> {
    /// The runtime's name for the file.
    pub name: String,
    pub bytes: B,
    /// What each watcher noted, oldest first.
    pub series: Vec<Vec<Arrival>>,
    pub facts: Facts,
}

impl Log {
    /// One that nothing watched.
    pub fn new(name: impl Into<String>, bytes: Blob) -> Self {
        Self { name: name.into(), bytes, series: Vec::new(), facts: Facts::default() }
    }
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
    pub facts: Facts,
}

impl Growing {
    pub fn bytes(&self) -> Blob {
        Blob::join(self.pieces.iter().cloned().chain([Blob::from_bytes(self.buffered.clone())]).collect())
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

/// A log that has been read.
pub(super) type Text = Log<Vec<u8>>;

/// Reads logs, the oldest first. Those that are one file at different times become one.
pub(super) fn read(logs: Vec<Log>) -> Vec<Text> {
    let mut texts = Vec::<Text>::new();
    for Log { name, bytes, series, facts } in logs {
        let read = bytes.read_text().inspect_err(|error| crate::log::warn(format!("{name} is skipped: {error}")));
        let Some(bytes) = read.ok().filter(|bytes| !bytes.is_empty()) else { continue };
        let is_same = |known: &&mut Text| known.bytes.starts_with(&bytes) || bytes.starts_with(&known.bytes);
        let Some(known) = texts.iter_mut().rev().find(is_same) else {
            texts.push(Text { name, bytes, series, facts });
            continue;
        };
        known.series.extend(series);
        known.facts.add(facts);
        if bytes.len() > known.bytes.len() {
            known.bytes = bytes;
        }
    }
    for text in &mut texts {
        text.series.retain(|series| !series.is_empty());
    }
    texts.sort_by_key(|text| text.series.iter().map(|series| series[0].by).min());
    texts
}
