//! Decides for which times each piece of code that a walk found gives a name, and makes a layer of that.
//!
//! V8 moves and frees code only in a full collection, and it counts those. Whatever has run since the last one is
//! therefore still in its place. So a name is proven back to the first walk or poll that saw the same count, even if
//! the code is younger than that: nothing else can have run there. It is proven across collections between two walks
//! that agree. It is never proven beyond the last walk that found it, since the code may have been dead by then, and
//! dead code is swept away at any time.
//!
//! ```text
//! walks         ^        ^     collection     ^        ^                  time →
//! count         4        4                    5        5
//! saw          f        f g                  f h     f h i
//! f             |             proven                   | unproven
//! g             | proven |      unproven      |
//! h                      |      unproven      | proven | unproven
//! i                                           | proven | unproven
//! ```
//!
//! Where two unproven names meet, as those of `g` and `h` do if they share addresses, the result is contested.
//!
//! Two collections are enough for some code to be freed, and for other code to come and go in its place. Optimized code
//! never comes back after that, since each has a number of its own. Other code may, so its name has a gap there.

use super::changes::{Epoch, Epochs, Findings, Stay};
use super::code::CodeId;
use crate::base::addr::{ProcessAddr, SpanMap};
use crate::base::text::hex;
use crate::runtimes::layer::Layer;
use crate::runtimes::load::{CodeLoad, Gaps, ListedFunction, NEVER, byte_range};
use crate::runtimes::log::{LogFormat, Text};
use crate::runtimes::scope::LogScope;
use rustc_hash::FxHashMap;
use std::ops::Range;
use std::rc::Rc;

/// With more collections than this between two walks, other code may have come and gone in between.
const MOST_UNSEEN_COLLECTIONS: u64 = 1;
/// If fewer than one in this many of the optimizations are still there, code is taken to be replaced all the time.
const MAX_OPTIMIZATIONS_PER_CODE: u64 = 4;

/// The stays of all the watchers, with those that continue each other joined.
struct History<'a> {
    /// In the order in which they were found.
    stays: Vec<Stay<'a>>,
}

impl<'a> History<'a> {
    fn of(mut found: Vec<Stay<'a>>) -> Self {
        found.sort_unstable_by_key(|stay| (stay.first.time, stay.code));
        let mut history = Self { stays: Vec::new() };
        let mut latest = SpanMap::default();
        for stay in found {
            history.add(stay, &mut latest);
        }
        history
    }

    /// `latest` has the index of the last stay at each address.
    fn add(&mut self, mut stay: Stay<'a>, latest: &mut SpanMap<ProcessAddr, usize>) {
        if let Some((span, index)) = latest.get(stay.code.span.start)
            && span == stay.code.span
            && continues(&self.stays[index], &stay)
        {
            let earlier = &mut self.stays[index];
            if stay.last.time >= earlier.last.time {
                earlier.last = stay.last;
                earlier.gone_by = stay.gone_by;
            }
            return;
        }
        for (_, index) in latest.insert(stay.code.span, self.stays.len()) {
            let earlier = &mut self.stays[index];
            stay.is_successor |= earlier.code.name != stay.code.name;
            // One watcher saw other code between two walks of another. Those agreed only because the code came back.
            if earlier.last.time > stay.first.time {
                earlier.last = earlier.first;
                earlier.gone_by = Some(stay.first.time);
            }
        }
        self.stays.push(stay);
    }

    /// Whether nothing suggests that code has been replaced: neither the walks, nor the numbers of the optimizations.
    fn is_steady(&self) -> bool {
        let mut remaining = 0u64;
        let mut latest_of_isolates = FxHashMap::<u64, u64>::default();
        for stay in &self.stays {
            if let Some(number) = optimization_number(stay) {
                let latest = latest_of_isolates.entry(stay.code.isolate).or_default();
                *latest = number.max(*latest);
                remaining += u64::from(stay.gone_by.is_none());
            }
        }
        let optimizations = latest_of_isolates
            .into_values()
            .fold(0, u64::saturating_add);
        let has_reuse = self.stays.iter().any(|stay| stay.is_successor);
        !has_reuse && MAX_OPTIMIZATIONS_PER_CODE * remaining >= optimizations
    }
}

fn optimization_number(stay: &Stay<'_>) -> Option<u64> {
    hex(stay.code.id.strip_prefix(CodeId::OPTIMIZED.as_bytes())?)
}

/// The times at which code may have come and gone in an isolate, unseen.
fn gaps_between(epochs: &Epochs) -> Gaps {
    let mut gaps = Vec::new();
    for ((before, earlier), (after, later)) in
        epochs.walked.iter().zip(epochs.walked.iter().skip(1))
    {
        if after - before > MOST_UNSEEN_COLLECTIONS {
            gaps.push(earlier.last.saturating_add(1)..later.first);
        }
    }
    Rc::new(gaps)
}

/// Whether `later` is the same code as `earlier`, which no walk had missed before `later` was found.
fn continues(earlier: &Stay<'_>, later: &Stay<'_>) -> bool {
    earlier.code == later.code && earlier.gone_by.is_none_or(|gone| later.first.time < gone)
}

/// The collections of one isolate, and how far a name may be taken beyond the walks.
struct Collections<'a> {
    epochs: &'a Epochs,
    gaps: Gaps,
    is_steady: bool,
}

impl Collections<'_> {
    /// The time for which a stay's name is proven.
    fn proven(&self, stay: &Stay<'_>) -> Option<Range<u64>> {
        let epoch = self.epochs.walked.get(&stay.first.collections)?;
        Some(epoch.first..stay.last.time.saturating_add(1))
    }

    /// The earliest time for which it is likely.
    fn likely_from(&self, stay: &Stay<'_>) -> Option<u64> {
        let count = stay.first.collections;
        let epoch = self.epochs.walked.get(&count)?;
        let from = match self.epochs.walked.range(..count).next_back() {
            Some((before, previous)) if self.is_bridged(count - before) => previous.last_walk,
            Some(_) => epoch.first,
            // A single walk names at least its own time.
            None => {
                let before_walks = epoch.first.saturating_sub(self.reach_beyond_walks());
                before_walks.min(stay.last.time)
            }
        };
        Some(from.max(stay.absent_at))
    }

    /// The time from which it is no longer likely.
    fn likely_until(&self, stay: &Stay<'_>) -> Option<u64> {
        if stay.last.met_collection && !self.is_steady {
            return Some(stay.last.time);
        }
        let count = stay.last.collections;
        let Epoch { last, .. } = *self.epochs.walked.get(&count)?;
        let until = match self.epochs.walked.range(count..).nth(1) {
            Some((after, next)) if self.is_bridged(after - count) => next.first,
            Some(_) => last,
            None if self.epochs.most_begun > count && !self.is_steady => last,
            None => last.saturating_add(self.reach_beyond_walks()),
        };
        Some(until.min(stay.gone_by.unwrap_or(u64::MAX)))
    }

    /// Whether names are likely between two walks that have this many collections between them.
    fn is_bridged(&self, collections: u64) -> bool {
        self.is_steady || collections <= MOST_UNSEEN_COLLECTIONS
    }

    /// How long before the first walk, and after the last, names are likely. Where code gets replaced, that is the
    /// time that this isolate has been seen to go without a collection, on average.
    fn reach_beyond_walks(&self) -> u64 {
        if self.is_steady {
            return u64::MAX;
        }
        let walked = &self.epochs.walked;
        match (walked.first_key_value(), walked.last_key_value()) {
            (Some((least, earliest)), Some((most, latest))) => {
                latest.last.saturating_sub(earliest.first) / (most - least).saturating_add(1)
            }
            _ => 0,
        }
    }

    fn load_of(&self, stay: &Stay<'_>, function: ListedFunction) -> Option<CodeLoad> {
        let proven = self.proven(stay)?;
        let until = self.likely_until(stay)?.max(proven.end);
        // Unless it was dead already, it stayed until the next collection.
        let before_collection = self.epochs.walked.get(&stay.last.collections)?.last;
        let mut gaps = None;
        if optimization_number(stay).is_none() {
            gaps = Some(self.gaps.clone());
        }
        let loaded = self.likely_from(stay)?.min(proven.start)..proven.start;
        Some(CodeLoad {
            held_until: before_collection.clamp(proven.end, until),
            until,
            // Where addresses get reused, new code has most likely taken the place of code that was just collected.
            may_follow_unseen_code: stay.is_successor,
            covered: proven,
            gaps,
            ..CodeLoad::new(function, loaded)
        })
    }
}

pub(in crate::runtimes) fn layer(texts: &[Text], scope: &LogScope<'_>) -> Rc<Layer> {
    let Findings {
        stays, isolates, ..
    } = Findings::of(texts, scope);
    let history = History::of(stays);
    let is_steady = history.is_steady();
    let mut of_isolates = FxHashMap::default();
    for (isolate, epochs) in &isolates {
        let collections = Collections {
            epochs,
            gaps: gaps_between(epochs),
            is_steady,
        };
        of_isolates.insert(isolate, collections);
    }
    let mut names = Vec::new();
    let mut loads = Vec::new();
    for stay in &history.stays {
        let Some(collections) = of_isolates.get(&stay.code.isolate) else {
            continue;
        };
        let function = ListedFunction {
            span: stay.code.span,
            name: byte_range(names.len(), stay.code.name.len()),
            ..ListedFunction::default()
        };
        let Some(mut load) = collections.load_of(stay, function) else {
            continue;
        };
        // It may belong to the program that the process ran next.
        if load.by > scope.life.end {
            load.covered = NEVER;
        }
        if stay.first.time >= scope.life.start && load.after < scope.life.end {
            names.extend(stay.code.name);
            loads.push(load);
        }
    }
    Layer::new(LogFormat::V8, vec![names], loads, None)
}
