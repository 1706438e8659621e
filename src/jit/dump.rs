//! jitdump files: records with a time each, that load code, move it, and give its source lines and unwind table.

use super::code::Scope;
use super::layer::{Bytes, Claim, Function};
use super::log::Text;
use crate::addr::{ProcessAddr, Span};
use crate::limits;
use crate::perfdata::Fields;
use crate::symbols::{SourceLine, Unwinding};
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
const UNWINDING: u32 = 4;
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

/// A load record's function, its writer's pid and its number. `body` ends at `end` in the file.
fn load(mut body: Fields<'_>, end: usize) -> Option<(Function, u32, u64)> {
    let (pid, _tid, _vma, addr, len, index) =
        (body.u32()?, body.u32()?, body.u64()?, body.u64()?, body.u64()?, body.u64()?);
    let (name, at) = (until_nul(body.0).len(), end - body.0.len());
    body.take(len.checked_add(name as u64 + 1)?)?;
    let (span, code) = (Span::sized(ProcessAddr(addr), len), range(at + name + 1, len as usize));
    Some((Function { span, name: range(at, name), code, ..Function::default() }, pid, index))
}

fn range(from: usize, len: usize) -> Bytes {
    from as u32..(from + len) as u32
}

/// Where the next record after `from` is that surely loads code for `owner`.
fn next_load(bytes: &[u8], from: usize, owner: u32) -> Option<usize> {
    let pid = owner.to_le_bytes();
    let mut starts =
        memchr::memmem::find_iter(bytes.get(from + RECORD_HEADER + 1..)?, &pid).map(|found| from + 1 + found);
    starts.find(|&at| {
        let word = |offset| Fields(bytes).at(at + offset).u64().unwrap_or(0);
        let rest = (word(0) >> 32).checked_sub(word(40).saturating_add(56));
        word(0) as u32 == LOAD
            && word(24) == word(32)
            && word(24) != 0
            && rest.is_some_and(|name| (2..limits::NAME as u64).contains(&name))
    })
}

/// The events up to the last whole record, and the first thing that is wrong with the file, if anything.
fn events(bytes: &[u8]) -> (Vec<Event>, Option<String>) {
    let (mut events, mut damage) = (Vec::<Event>::new(), None);
    let (Some(first), Some(owner)) = (Fields(bytes).at(8).u32(), Fields(bytes).at(20).u32()) else {
        return (events, None);
    };
    if !is_one(bytes) || (first as usize) < HEADER {
        return (events, Some("it does not start as a little-endian jitdump does".into()));
    }
    let (mut at, mut lines, mut by_index) = (first as usize, FxHashMap::default(), FxHashMap::<u64, usize>::default());
    let mut unwinding = Bytes::default();
    while let Some((head, stamp)) = Fields(bytes).at(at).u64().zip(Fields(bytes).at(at + 8).u64()) {
        let (kind, size, stamp) = (head as u32, (head >> 32) as usize, stamp as i64);
        let (end, is_sized) = (at + size, (RECORD_HEADER..=limits::JIT_RECORD).contains(&size));
        let mut read = |mut body: Fields<'_>| {
            if kind == LINES {
                lines.insert(body.u64()?, range(at + RECORD_HEADER, size - RECORD_HEADER));
            } else if kind == UNWINDING {
                unwinding = range(at + RECORD_HEADER, size - RECORD_HEADER);
            } else if kind == LOAD {
                // It is for the next function that is loaded.
                let unwinding = std::mem::take(&mut unwinding);
                let (function, pid, index) = load(body, end)?;
                let lines = lines.remove(&function.span.start.0).unwrap_or_default();
                // A forked child may go on writing to its parent's file.
                if pid == owner {
                    by_index.insert(index, events.len());
                    events.push(Event { function: Function { lines, unwinding, ..function }, stamp, end });
                }
            } else if kind == MOVE {
                let mut body = body.at(24);
                let (addr, len, index) = (body.u64()?, body.u64()?, body.u64()?);
                if let Some(&loaded) = by_index.get(&index) {
                    let function =
                        Function { span: Span::sized(ProcessAddr(addr), len), ..events[loaded].function.clone() };
                    events.push(Event { function, stamp, end });
                }
            }
            Some(())
        };
        match bytes.get(at + RECORD_HEADER..end).filter(|_| is_sized) {
            Some(body) if read(Fields(body)).is_some() => at = end,
            body => {
                // Each child of CPython 3.13 writes the parent's buffer again, so there may be more after that.
                let next = next_load(bytes, at, owner);
                unwinding = Bytes::default();
                let is_torn = is_sized && body.is_none() && next.is_none();
                damage = damage
                    .or((!is_torn)
                        .then(|| format!("the record at byte {at} has a size of {size}, which does not fit it")));
                at = next.unwrap_or(bytes.len());
            }
        }
    }
    (events, damage)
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
        crate::log::warn(format!("{} is damaged: {damage}; using the {kept} that can be read", text.name));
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
        Claim {
            function: event.function,
            after: time.start,
            by: time.end.min(written.end),
            until: u64::MAX,
            is_doubtful: false,
        }
    };
    events.into_iter().map(claim).collect()
}

/// The entry in a record that has three sizes and then an `.eh_frame` for one function.
pub(super) fn unwinding(record: &[u8]) -> Option<Unwinding> {
    fn entry<'a>(rest: &mut Fields<'a>) -> Option<Fields<'a>> {
        rest.u32().filter(|&size| size as usize <= limits::NAME).and_then(|size| rest.take(size.into())).map(Fields)
    }
    fn leb128<'a>(rest: &mut Fields<'a>) -> Option<&'a [u8]> {
        rest.take(rest.0.iter().position(|&byte| byte < 0x80)? as u64 + 1)
    }
    let mut rest = Fields(record).at(24);
    let (mut common, own) = (entry(&mut rest)?, entry(&mut rest)?);
    let (id, _version) = (common.u32()?, common.take(1)?);
    let augmentation = common.take(until_nul(common.0).len() as u64 + 1)?;
    let factors = [leb128(&mut common)?, leb128(&mut common)?, leb128(&mut common)?].concat();
    let encodings = common.array().and_then(|[size]| common.take(size.into()))?;
    // Runtimes write addresses of four bytes, which are right only in the file that perf makes.
    let [0, own @ ..] = own.at(12).0 else { return None };
    let is_known = id == 0 && matches!(augmentation, b"zR\0" | b"zLR\0") && encodings.last() == Some(&0x1b);
    is_known.then(|| Unwinding { common: [&factors, common.0].concat(), own: own.into() })
}

/// The file that V8 meant by `stated`. Node 20 frees a name before it writes it, which spoils its first 16 bytes.
fn mended(stated: &[u8], function: &[u8]) -> Name {
    if str::from_utf8(stated).is_ok_and(|name| !name.contains(char::is_control)) {
        return Name::new(stated);
    }
    // A function is called `NAME FILE:LINE:COLUMN`.
    let (own, intact) =
        (function.rsplitn(3, |&byte| byte == b':').last().unwrap_or_default(), stated.get(16..).unwrap_or_default());
    match own.len().checked_sub(stated.len() + 1).map(|at| &own[at..]) {
        Some([b' ', file @ ..]) if file.ends_with(intact) => Name::new(file),
        _ => Name::new([b"...", intact].concat()),
    }
}

/// The source lines in a record of `dump`, by their distance from the start of a function of this name and size.
pub(super) fn lines(dump: &[u8], record: &[u8], function: &[u8], size: u64) -> Vec<SourceLine> {
    // V8, which signs its header so, adds the size of the ELF header that perf will put before the code.
    let is_v8 = Fields(dump).at(16).u32() == Some(0xdead_beef);
    let (mut rest, mut file) = (Fields(record), (&b""[..], Name::default()));
    let (Some(start), Some(count)) = (rest.u64(), rest.u64()) else { return Vec::new() };
    let offset = |addr: u64| addr.wrapping_sub(start).wrapping_sub(if is_v8 { 0x40 } else { 0 });
    let entries = (0..count).map_while(|_| {
        let (addr, line, _discriminator) = (rest.u64()?, rest.u32()?, rest.u32()?);
        // A spoiled name may hold a NUL, so a name ends where the next entry or the padding begins.
        let is_end = |at: &usize| {
            !is_v8
                || rest
                    .at(at + 1)
                    .u64()
                    .map_or(rest.0[*at..].iter().all(|&byte| byte == 0), |next| offset(next) <= size)
        };
        let name = rest.take(memchr::memchr_iter(0, rest.0).find(is_end).filter(|&len| len <= limits::NAME)? as u64)?;
        rest.take(1)?;
        if name != b"\xff" && name != file.0 {
            file = (name, if is_v8 { mended(name, function) } else { Name::new(name) });
        }
        Some(SourceLine { offset: offset(addr), file: file.1.clone(), line })
    });
    entries.collect()
}
