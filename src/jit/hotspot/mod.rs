//! HotSpot's code cache, read from the JVM's memory. Its log is our own: what changed from each walk to the next.

mod layout;
mod memory;
mod spelling;
mod walk;

use super::code::Scope;
use super::layer::{Claim, Function, Layer};
use super::log::{Kind, Text};
use crate::addr::{ProcessAddr, Span};
use crate::text::{hex, lines, word};
pub(crate) use layout::EXPORTS;
use rustc_hash::FxHashMap;
use std::rc::Rc;
pub(crate) use walk::Walker;

pub(crate) const LOG_NAME: &str = "hotspot";

/// A blob's range, the number of its compilation or 0, and its name. No two compilations have one number.
type Key<'a> = (Span<ProcessAddr>, u64, &'a [u8]);

/// The walks that met a blob, by the recording's clock.
#[derive(Clone, Copy)]
struct Met {
    first: u64,
    last: u64,
}

fn sightings<'a>(texts: &'a [Text], scope: &Scope<'_>) -> FxHashMap<Key<'a>, Met> {
    let mut all = FxHashMap::<_, Met>::default();
    let mut note = |(key, met): (Key<'a>, Met), last: u64| {
        let known = all.entry(key).or_insert(met);
        *known = Met { first: known.first.min(met.first), last: known.last.max(last) };
    };
    for (text, series) in texts.iter().flat_map(|text| text.series.iter().map(move |series| (text, series))) {
        let (mut present, mut at, mut last) = (FxHashMap::default(), 0, 0);
        for arrival in series {
            let Some(changes) = text.bytes.get(at..arrival.end as usize) else { break };
            let time = |time: i64| (scope.of_ours)(&arrival.clocks, time);
            (at, last) = (arrival.end as usize, arrival.after.and_then(time).map_or(last, |time| time.start));
            let met = Met { first: time(arrival.by).map_or(u64::MAX, |time| time.end), last: 0 };
            for (sign, rest) in lines(changes).map(word) {
                let ((start, rest), mut numbers) = (word(rest), [0; 2]);
                let name = numbers.iter_mut().fold(rest, |rest, number| {
                    *number = hex(word(rest).0).unwrap_or(0);
                    word(rest).1
                });
                let Some(start) = hex(start) else { continue };
                let key = (Span::sized(ProcessAddr(start), numbers[0]), numbers[1], name);
                let gone = if sign == b"+" { present.insert(start, (key, met)) } else { present.remove(&start) };
                gone.into_iter().for_each(|gone| note(gone, last.saturating_sub(1)));
            }
        }
        present.into_values().for_each(|kept| note(kept, last));
    }
    all
}

pub(super) fn layer(texts: &[Text], scope: &Scope<'_>) -> Rc<Layer> {
    if scope.has_stacks && texts.iter().any(|text| text.bytes.starts_with(walk::NO_FRAME_POINTERS.as_bytes())) {
        crate::log::note(
            "note: the JVM's stacks end at their first compiled method; start it with -XX:+PreserveFramePointer",
        );
    }
    let mut all: Vec<_> = sightings(texts, scope).into_iter().collect();
    all.sort_unstable_by_key(|(key, met)| (met.first, *key));
    let end = all.iter().map(|(_, met)| met.last).max().unwrap_or(0);
    let methods = all.iter().filter(|((_, id, _), _)| *id != 0);
    // Outside the walks, names are kept only if the JVM shows no sign of reusing its cache.
    let compiled = methods.clone().map(|((_, id, _), _)| *id).max().unwrap_or(0);
    let is_calm = methods.clone().all(|(_, met)| met.last == end) && 3 * methods.count() as u64 >= compiled;
    let hull = all
        .iter()
        .map(|((span, ..), _)| *span)
        .reduce(|hull, span| Span { start: hull.start.min(span.start), end: hull.end.max(span.end) });
    let mut names = Vec::new();
    let claims = all.iter().map(|&((span, id, raw), Met { first, last })| {
        let (start, spelled) = (
            names.len() as u32,
            str::from_utf8(raw).ok().filter(|_| id != 0).and_then(|raw| spelling::spell(raw, scope.demangle)),
        );
        names.extend(spelled.as_ref().map_or(raw, |name| name.as_bytes()));
        let is_lasting = is_calm || (id == 0 && (raw == b"Interpreter" || raw.starts_with(b"StubRoutines")));
        let until = if is_lasting && last == end { u64::MAX } else { last.saturating_add(1) };
        Claim {
            function: Function { span, name: start..names.len() as u32, ..Function::default() },
            after: 0,
            by: first,
            until,
            is_doubtful: !is_lasting,
        }
    });
    let claims = claims.filter(|claim| claim.by >= scope.life.start).collect();
    Layer::new(Kind::HotSpot, vec![names], claims, hull.filter(|_| !is_calm))
}
