//! Turns the log of walks of a code cache into a layer.
//!
//! A walk shows one moment. Between two walks a method may come and go unseen, so a name holds only between the walks
//! that found it, unless the JVM shows no sign of unloading code.

use super::spelling::spell;
use super::walk::NO_FRAME_POINTERS;
use crate::base::addr::{ProcessAddr, Span};
use crate::base::log;
use crate::base::text::{hex, lines, word};
use crate::runtimes::layer::Layer;
use crate::runtimes::load::{ALWAYS, ByteRange, CodeLoad, ListedFunction};
use crate::runtimes::log::{Arrival, LogFormat, Text};
use crate::runtimes::scope::LogScope;
use crate::symbols::demangle::Demangle;
use rustc_hash::FxHashMap;
use std::rc::Rc;

/// If walks have found fewer than one in this many of the compiled methods, the others are taken to be unloaded.
const MAX_COMPILATIONS_PER_METHOD: u64 = 3;

/// A code blob as a line of the log has it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct LoggedBlob<'a> {
    span: Span<ProcessAddr>,
    /// The number of its compilation, which no other compilation has. It is 0 for code that is no method.
    compile_id: u64,
    name: &'a [u8],
}

impl LoggedBlob<'_> {
    fn is_method(&self) -> bool {
        self.compile_id != 0
    }

    /// Whether it is code that the JVM makes at its start and never frees.
    fn is_permanent(&self) -> bool {
        !self.is_method() && (self.name == b"Interpreter" || self.name.starts_with(b"StubRoutines"))
    }
}

/// The first and the last time at which a blob is known to have been there, by the recording's clock.
#[derive(Clone, Copy)]
struct Presence {
    first: u64,
    last: u64,
}

/// When each blob was there, by all the walks together.
#[derive(Default)]
struct Presences<'a>(FxHashMap<LoggedBlob<'a>, Presence>);

impl<'a> Presences<'a> {
    fn add(&mut self, blob: LoggedBlob<'a>, first: u64, last: u64) {
        let known = self.0.entry(blob).or_insert(Presence { first, last });
        known.first = known.first.min(first);
        known.last = known.last.max(last);
    }

    /// Adds the walks of one watcher. Each arrival is one walk.
    fn add_walks(&mut self, log: &'a [u8], walks: &[Arrival], scope: &LogScope<'_>) {
        // The blob at each address, and when it was first found.
        let mut present = FxHashMap::<ProcessAddr, (LoggedBlob<'a>, u64)>::default();
        let mut offset = 0;
        let mut walk_began = 0;
        for walk in walks {
            let Some(changes) = log.get(offset..walk.end as usize) else {
                break;
            };
            offset = walk.end as usize;
            walk_began = scope.arrived_after(walk).unwrap_or(walk_began);
            let walk_ended = scope.arrived_by(walk).unwrap_or(u64::MAX);
            for line in lines(changes) {
                let (sign, rest) = word(line);
                let Some(blob) = parse_blob(rest) else {
                    continue;
                };
                let gone = if sign == b"+" {
                    present.insert(blob.span.start, (blob, walk_ended))
                } else {
                    present.remove(&blob.span.start)
                };
                if let Some((gone, first)) = gone {
                    self.add(gone, first, walk_began.saturating_sub(1));
                }
            }
        }
        for (blob, first) in present.into_values() {
            self.add(blob, first, walk_began);
        }
    }
}

/// Parses `START SIZE ID NAME`. The line for a blob that has gone has only the start.
fn parse_blob(line: &[u8]) -> Option<LoggedBlob<'_>> {
    let (start, rest) = word(line);
    let (size, rest) = word(rest);
    let (compile_id, name) = word(rest);
    Some(LoggedBlob {
        span: Span::sized(ProcessAddr(hex(start)?), hex(size).unwrap_or(0)),
        compile_id: hex(compile_id).unwrap_or(0),
        name,
    })
}

/// Every blob that a walk has found, in the order in which they were found.
fn found_blobs<'a>(texts: &'a [Text], scope: &LogScope<'_>) -> Vec<(LoggedBlob<'a>, Presence)> {
    let mut presences = Presences::default();
    for text in texts {
        for walks in &text.series {
            presences.add_walks(&text.bytes, walks, scope);
        }
    }
    let mut blobs: Vec<_> = presences.0.into_iter().collect();
    blobs.sort_unstable_by_key(|(blob, presence)| (presence.first, *blob));
    blobs
}

/// Whether every method that was found is still there at the time `end`, and not too many were never found.
fn no_unloads_seen(blobs: &[(LoggedBlob<'_>, Presence)], end: u64) -> bool {
    let mut methods = 0;
    let mut compilations = 0;
    for (blob, presence) in blobs {
        if !blob.is_method() {
            continue;
        }
        if presence.last != end {
            return false;
        }
        methods += 1;
        compilations = compilations.max(blob.compile_id);
    }
    MAX_COMPILATIONS_PER_METHOD * methods >= compilations
}

/// The smallest range that has all the blobs.
fn extent(blobs: &[(LoggedBlob<'_>, Presence)]) -> Option<Span<ProcessAddr>> {
    Some(Span {
        start: blobs.iter().map(|(blob, _)| blob.span.start).min()?,
        end: blobs.iter().map(|(blob, _)| blob.span.end).max()?,
    })
}

/// Appends a blob's name to `names` as it is to be shown, and returns its place there.
fn append_name(names: &mut Vec<u8>, blob: &LoggedBlob<'_>, style: Demangle) -> ByteRange {
    let start = names.len() as u32;
    if blob.is_method()
        && let Ok(raw) = str::from_utf8(blob.name)
        && let Some(spelled) = spell(raw, style)
    {
        names.extend(spelled.as_bytes());
    } else {
        names.extend(blob.name);
    }
    start..names.len() as u32
}

fn lacks_frame_pointers(text: &Text) -> bool {
    text.bytes.starts_with(NO_FRAME_POINTERS.as_bytes())
}

pub(in crate::runtimes) fn layer(texts: &[Text], scope: &LogScope<'_>) -> Rc<Layer> {
    if scope.has_stacks && texts.iter().any(lacks_frame_pointers) {
        log::note(
            "note: the JVM's stacks end at their first compiled method; start it with -XX:+PreserveFramePointer",
        );
    }
    let blobs = found_blobs(texts, scope);
    let last_times = blobs.iter().map(|(_, presence)| presence.last);
    let end = last_times.max().unwrap_or(0);
    let no_unloads_seen = no_unloads_seen(&blobs, end);
    let first_walk = blobs.first().map_or(0, |(_, presence)| presence.first);
    let last_found = blobs.last().map_or(0, |(_, presence)| presence.first);
    let last_walk = last_found.max(end);

    let mut names = Vec::new();
    let mut loads = Vec::new();
    for (blob, presence) in &blobs {
        if presence.first < scope.life.start {
            continue;
        }
        let function = ListedFunction {
            span: blob.span,
            name: append_name(&mut names, blob, scope.demangle),
            ..ListedFunction::default()
        };
        // Outside the walks that found it, a name is kept only if nothing shows that its addresses are reused.
        let is_lasting = no_unloads_seen || blob.is_permanent();
        let until = if is_lasting && presence.last == end {
            u64::MAX
        } else {
            presence.last.saturating_add(1)
        };
        let covered = if blob.is_permanent() {
            ALWAYS
        } else {
            first_walk..last_walk.saturating_add(1)
        };
        loads.push(CodeLoad {
            held_until: until,
            until,
            may_follow_unseen_code: !is_lasting,
            covered,
            ..CodeLoad::new(function, 0..presence.first)
        });
    }
    let reused_range = if no_unloads_seen {
        None
    } else {
        extent(&blobs)
    };
    Layer::new(LogFormat::HotSpot, vec![names], loads, reused_range)
}
