//! jitdump files: records with a time each, that load code, move it, and give its source lines.

use super::code::Scope;
use super::layer::{Bytes, Claim, Function};
use super::log::Text;
use crate::addr::{ProcessAddr, Span};
use crate::limits;
use crate::perfdata::Fields;
use crate::symbols::SourceLine;
use crate::sys::clock::SECOND;
use crate::text::{Name, until_nul};
use rustc_hash::FxHashMap;
use std::ops::Range;

const MAGIC: [u8; 4] = *b"DTiJ";
const HEADER: usize = 40;
const RECORD_HEADER: usize = 16;
const LOAD: u32 = 0;
const MOVE: u32 = 1;
const LINES: u32 = 2;
/// The flag for times by the cycle counter.
const CYCLES: u64 = 1;

pub(crate) fn is_one(bytes: &[u8]) -> bool {
    bytes.starts_with(&MAGIC)
}

/// A function, from a time by the writer's clock on.
struct Event {
    function: Function,
    stamp: i64,
    /// Where its record ends.
    end: usize,
}

/// The events up to the last whole record, and what is wrong with the rest, if anything.
fn events(bytes: &[u8]) -> (Vec<Event>, Option<String>) {
    let mut events = Vec::<Event>::new();
    let (Some(first), Some(owner)) = (Fields(bytes).at(8).u32(), Fields(bytes).at(20).u32()) else {
        return (events, None);
    };
    if !is_one(bytes) || (first as usize) < HEADER {
        return (events, Some("it does not start as a little-endian jitdump does".into()));
    }
    let (mut at, mut lines, mut by_index) = (first as usize, FxHashMap::default(), FxHashMap::<u64, usize>::default());
    loop {
        let mut head = Fields(bytes).at(at);
        let (Some(kind), Some(size), Some(stamp)) = (head.u32(), head.u32(), head.u64()) else { return (events, None) };
        let end = at + size as usize;
        let damaged = |what: &str| Some(format!("the record at byte {at} {what}"));
        if !(RECORD_HEADER..=limits::JIT_RECORD).contains(&(size as usize)) {
            return (events, damaged(&format!("has a size of {size}")));
        }
        let Some(mut body) = bytes.get(at + RECORD_HEADER..end).map(Fields) else { return (events, None) };
        let range = |from: usize, len: usize| -> Bytes { from as u32..(from + len) as u32 };
        let mut read = || {
            if kind == LINES {
                lines.insert(body.u64()?, range(at + RECORD_HEADER, size as usize - RECORD_HEADER));
            } else if kind == LOAD {
                let (pid, _tid, _vma, addr, len, index) =
                    (body.u32()?, body.u32()?, body.u64()?, body.u64()?, body.u64()?, body.u64()?);
                let (name, rest) = (until_nul(body.0).len(), end - body.0.len());
                body.take(len.checked_add(name as u64 + 1)?)?;
                let function = Function {
                    span: Span::sized(ProcessAddr(addr), len),
                    text: 0,
                    name: range(rest, name),
                    code: range(rest + name + 1, len as usize),
                    lines: lines.remove(&addr).unwrap_or_default(),
                };
                // A forked child may go on writing to its parent's file.
                if pid == owner {
                    by_index.insert(index, events.len());
                    events.push(Event { function, stamp: stamp as i64, end });
                }
            } else if kind == MOVE {
                let mut body = body.at(24);
                let (addr, len, index) = (body.u64()?, body.u64()?, body.u64()?);
                if let Some(&loaded) = by_index.get(&index) {
                    let function =
                        Function { span: Span::sized(ProcessAddr(addr), len), ..events[loaded].function.clone() };
                    events.push(Event { function, stamp: stamp as i64, end });
                }
            }
            Some(())
        };
        if read().is_none() {
            return (events, damaged("is too short for what it holds"));
        }
        at = end;
    }
}

/// The least and the most by which the writer's clock can be ahead of our CLOCK_MONOTONIC, going by
/// when its records were seen to arrive.
fn measured_skew(text: &Text, events: &[Event]) -> Option<Range<i64>> {
    const MARGIN: i64 = SECOND / 10_000;
    let bounds = text.series.iter().flat_map(|series| series.windows(2)).filter_map(|pair| {
        let (before, arrival) = (pair[0], pair[1]);
        let last = events[..events.partition_point(|event| event.end as u64 <= arrival.end)].last()?;
        let ahead = last.stamp.saturating_sub(arrival.clocks.monotonic_offset?);
        (last.end as u64 > before.end)
            .then_some((ahead.saturating_sub(arrival.by), ahead.saturating_sub(arrival.after?)))
    });
    let least = bounds.clone().map(|(least, _)| least).max()?;
    // A record may be stamped long before it is written, and then its upper bound is too low to be true.
    let most = bounds.map(|(_, most)| most).filter(|&most| most >= least).min()?;
    Some(least..most.saturating_add(MARGIN))
}

pub(super) fn claims(text: &Text, scope: &Scope<'_>) -> Vec<Claim> {
    let (mut events, damage) = events(&text.bytes);
    if let Some(damage) = damage {
        let kept = crate::text::count(events.len(), "function");
        crate::log::warn(format!("{} is damaged: {damage}; using the {kept} before that", text.name));
    }
    let by_stamp = |event: &Event, skew: &Range<i64>| {
        let arrival = text.series.iter().filter_map(|series| {
            series.get(series.partition_point(|arrival| arrival.end < event.end as u64)).or(series.last())
        });
        let clocks = arrival.min_by_key(|arrival| arrival.by).map(|arrival| &arrival.clocks);
        let at = |skew: i64| (scope.of_monotonic)(clocks, event.stamp.saturating_sub(skew));
        Some(at(skew.end)?.start..at(skew.start)?.end)
    };
    // With nothing else to go by, the clock is taken for ours if it puts the records beside the samples.
    let assumed = || {
        let [first, last] = [events.first(), events.last()].map(|event| by_stamp(event?, &(0..0)));
        let (first, last, samples) = (first?.end, last?.start, scope.samples.as_ref()?);
        (first >= scope.life.start && first <= samples.end && last >= samples.start).then_some(0..0)
    };
    let is_in_cycles = Fields(&text.bytes).at(32).u64().is_some_and(|flags| flags & CYCLES != 0);
    let skew = match text.facts.skew {
        _ if is_in_cycles => None,
        Some(skew) => Some(skew..skew),
        None => measured_skew(text, &events).or_else(assumed),
    };
    let ends: Vec<_> = events.iter().map(|event| event.end).collect();
    if skew.is_some() {
        events.sort_by_key(|event| event.stamp);
    }
    let claim = |event: Event| {
        let written = scope.written(text, event.end, |end| end <= HEADER || ends.binary_search(&end).is_ok());
        let stamped = skew.as_ref().and_then(|skew| by_stamp(&event, skew));
        // A time from after the record was seen is by some other clock.
        let time = stamped.filter(|stamped| stamped.start <= written.end).unwrap_or(written.clone());
        Claim { function: event.function, after: time.start, by: time.end.min(written.end), until: u64::MAX }
    };
    events.into_iter().map(claim).collect()
}

/// The source lines in a record of `dump`, by their distance from the function's start.
pub(super) fn lines(dump: &[u8], record: &[u8]) -> Vec<SourceLine> {
    // V8, which signs its header so, adds the size of the ELF header that perf will put before the code.
    let shift = if Fields(dump).at(16).u32() == Some(0xdead_beef) { 0x40 } else { 0 };
    let (mut rest, mut file) = (Fields(record), Name::default());
    let (Some(start), Some(count)) = (rest.u64(), rest.u64()) else { return Vec::new() };
    let entries = (0..count).map_while(|_| {
        let (addr, line, _discriminator) = (rest.u64()?, rest.u32()?, rest.u32()?);
        let name = until_nul(rest.0);
        rest.take(name.len() as u64 + 1)?;
        if name != b"\xff" && *name != *file {
            file = Name::new(&name[..name.len().min(limits::NAME)]);
        }
        Some(SourceLine { offset: addr.wrapping_sub(start).wrapping_sub(shift), file: file.clone(), line })
    });
    entries.collect()
}
