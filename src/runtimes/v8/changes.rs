//! Reads the log of walks, which docs/formats.md describes. Each arrival in it is one walk.
//!
//! A walk takes time. What it finds was there at some moment after it began, and before it ended.

use crate::base::addr::{ProcessAddr, Span};
use crate::base::log::warn;
use crate::base::text::{hex, lines, word};
use crate::runtimes::log::{Arrival, Text};
use crate::runtimes::scope::LogScope;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;

/// The first line of a log.
pub(super) const HEADER: &str = "version 1\n";

/// Code as a line of the log has it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct LoggedCode<'a> {
    pub span: Span<ProcessAddr>,
    pub isolate: u64,
    pub id: &'a [u8],
    pub name: &'a [u8],
}

/// A time by the recording's clock, and how many full collections an isolate had begun in the walk that it is of.
#[derive(Clone, Copy)]
pub(super) struct Moment {
    pub time: u64,
    pub collections: u64,
    /// Whether a collection ran during that walk, and so may have freed what it found.
    pub met_collection: bool,
}

/// The walks in a row that found some code.
#[derive(Clone, Copy)]
pub(super) struct Stay<'a> {
    pub code: LoggedCode<'a>,
    /// The start of the walk before the first, or 0.
    pub absent_at: u64,
    /// The end of the first.
    pub first: Moment,
    /// The start of the last.
    pub last: Moment,
    /// The end of the walk after the last, if there was one.
    pub gone_by: Option<u64>,
    /// Whether another function has had some of its addresses before.
    pub is_successor: bool,
}

/// A time between two full collections of an isolate, in which there was a walk.
#[derive(Clone, Copy)]
pub(super) struct Epoch {
    /// The end of its first walk or poll.
    pub first: u64,
    /// The start of its last walk or poll.
    pub last: u64,
    /// The start of its last walk.
    pub last_walk: u64,
}

/// What is known of the collections of one isolate.
#[derive(Default)]
pub(super) struct Epochs {
    /// Each epoch, by the count of collections before it.
    pub walked: BTreeMap<u64, Epoch>,
    /// The most collections that are known to have begun, from a poll or from a walk that met one.
    pub most_begun: u64,
}

/// One reading of an isolate's count.
struct Poll {
    isolate: u64,
    collections: u64,
    began: u64,
    ended: u64,
}

/// What the walks of all the watchers of a process have found.
#[derive(Default)]
pub(super) struct Findings<'a> {
    pub stays: Vec<Stay<'a>>,
    pub isolates: FxHashMap<u64, Epochs>,
    polls: Vec<Poll>,
}

impl<'a> Findings<'a> {
    pub fn of(texts: &'a [Text], scope: &LogScope<'_>) -> Self {
        let mut findings = Self::default();
        for text in texts {
            if !text.bytes.starts_with(HEADER.as_bytes()) {
                warn(
                    "a log of Node's code is skipped: it is damaged, or a newer perfmap-gen wrote it",
                );
                continue;
            }
            for walks in &text.series {
                Reader::new(&mut findings).read(&text.bytes, walks, scope);
            }
        }
        for poll in std::mem::take(&mut findings.polls) {
            findings.widen_epoch(&poll);
        }
        findings
    }

    fn widen_epoch(&mut self, poll: &Poll) {
        let epochs = self.isolates.entry(poll.isolate).or_default();
        epochs.most_begun = epochs.most_begun.max(poll.collections);
        if let Some(epoch) = epochs.walked.get_mut(&poll.collections) {
            epoch.first = epoch.first.min(poll.ended);
            epoch.last = epoch.last.max(poll.began);
        }
    }
}

/// Goes through the walks of one watcher.
struct Reader<'a, 'b> {
    findings: &'b mut Findings<'a>,
    /// The code at each address.
    present: FxHashMap<ProcessAddr, Stay<'a>>,
    /// The count that each isolate was last seen to have, and since when.
    isolates: FxHashMap<u64, Moment>,
    /// The isolates that have been collecting since then.
    collecting: FxHashSet<u64>,
    previous_began: u64,
    ended: u64,
}

impl<'a, 'b> Reader<'a, 'b> {
    fn new(findings: &'b mut Findings<'a>) -> Self {
        Self {
            findings,
            present: FxHashMap::default(),
            isolates: FxHashMap::default(),
            collecting: FxHashSet::default(),
            previous_began: 0,
            ended: 0,
        }
    }

    fn read(mut self, log: &'a [u8], walks: &[Arrival], scope: &LogScope<'_>) {
        let mut offset = 0;
        for walk in walks {
            let Some(changes) = log.get(offset..walk.end as usize) else {
                break;
            };
            offset = walk.end as usize;
            self.previous_began = scope.arrived_after(walk).unwrap_or(self.previous_began);
            self.ended = scope.arrived_by(walk).unwrap_or(u64::MAX);
            for line in lines(changes) {
                match line.strip_prefix(b"@ ") {
                    Some(poll) => self.findings.polls.extend(parse_poll(poll, walk, scope)),
                    None => _ = self.apply(line),
                }
            }
        }
        for stay in std::mem::take(&mut self.present).into_values() {
            self.end_stay(stay, None);
        }
        for isolate in self.isolates.keys().copied().collect::<Vec<_>>() {
            self.end_epoch(isolate);
        }
    }

    /// In a walk's lines, the code that has gone comes before the new counts, and the new code after them.
    fn apply(&mut self, line: &'a [u8]) -> Option<()> {
        let (sign, rest) = word(line);
        let (number, rest) = word(rest);
        let number = hex(number)?;
        match sign {
            b"-" => {
                let stay = self.present.remove(&ProcessAddr(number))?;
                self.end_stay(stay, Some(self.ended));
            }
            b"x" => {
                self.end_epoch(number);
                self.isolates.remove(&number);
            }
            b"~" if rest.is_empty() => self.begin_collection(number)?,
            b"=" | b"~" => {
                let now = Moment {
                    time: self.ended,
                    collections: hex(rest)?,
                    met_collection: sign == b"~",
                };
                self.end_epoch(number);
                self.collecting.remove(&number);
                self.isolates.insert(number, now);
            }
            b"+" => self.begin_stay(parse_code(number, rest)?)?,
            _ => {}
        }
        Some(())
    }

    /// A walk that ends during a collection belongs to no epoch.
    fn begin_collection(&mut self, isolate: u64) -> Option<()> {
        self.end_epoch(isolate);
        self.collecting.insert(isolate);
        let since = self.isolates.get_mut(&isolate)?;
        since.met_collection = true;
        let epochs = self.findings.isolates.entry(isolate).or_default();
        epochs.most_begun = epochs.most_begun.max(since.collections.saturating_add(1));
        Some(())
    }

    fn begin_stay(&mut self, code: LoggedCode<'a>) -> Option<()> {
        let first = Moment {
            time: self.ended,
            ..*self.isolates.get(&code.isolate)?
        };
        let stay = Stay {
            code,
            absent_at: self.previous_began,
            first,
            last: first,
            gone_by: None,
            is_successor: false,
        };
        self.present.insert(code.span.start, stay);
        Some(())
    }

    fn end_stay(&mut self, mut stay: Stay<'a>, gone_by: Option<u64>) {
        if let Some(&isolate) = self.isolates.get(&stay.code.isolate) {
            stay.last = isolate;
        }
        stay.last.time = self.previous_began;
        stay.gone_by = gone_by;
        self.findings.stays.push(stay);
    }

    /// Ends the isolate's epoch at the previous walk, unless a collection has ended it already.
    fn end_epoch(&mut self, isolate: u64) {
        let Some(since) = self.isolates.get(&isolate) else {
            return;
        };
        if self.collecting.contains(&isolate) {
            return;
        }
        let seen = Epoch {
            first: since.time,
            last: self.previous_began,
            last_walk: self.previous_began,
        };
        let epochs = self.findings.isolates.entry(isolate).or_default();
        let epoch = epochs.walked.entry(since.collections).or_insert(seen);
        epoch.first = epoch.first.min(seen.first);
        epoch.last = epoch.last.max(seen.last);
        epoch.last_walk = epoch.last;
    }
}

/// Parses `ISOLATE COLLECTIONS BEGAN ENDED`, which came with `walk`.
fn parse_poll(line: &[u8], walk: &Arrival, scope: &LogScope<'_>) -> Option<Poll> {
    let mut numbers = line.split(|&byte| byte == b' ').map(hex);
    let mut next = || numbers.next().flatten();
    Some(Poll {
        isolate: next()?,
        collections: next()?,
        began: (scope.of_ours)(&walk.clocks, next()?.try_into().ok()?)?.start,
        ended: (scope.of_ours)(&walk.clocks, next()?.try_into().ok()?)?.end,
    })
}

/// Parses `SIZE ISOLATE ID NAME`.
fn parse_code(start: u64, rest: &[u8]) -> Option<LoggedCode<'_>> {
    let (size, rest) = word(rest);
    let (isolate, rest) = word(rest);
    let (id, name) = word(rest);
    Some(LoggedCode {
        span: Span::sized(ProcessAddr(start), hex(size)?),
        isolate: hex(isolate)?,
        id,
        name,
    })
}
