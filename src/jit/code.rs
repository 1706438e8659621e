//! All the JIT code of one address space: its own sources, over what it inherited.

use super::layer::{Claim, FunctionRef, Layer, Owner, Standing};
use super::log::{self, Arrival, Kind, Log, Text};
use super::{dump, hotspot, map};
use crate::addr::{ElfAddr, ProcessAddr, Span};
use crate::demangle::Demangle;
use crate::history::Look;
use crate::lifetime::Lifetime;
use crate::symbols::{Source, SymbolTable};
use std::ops::Range;
use std::rc::Rc;

/// The earliest and the latest that a time can be by the recording's clock, if the two can be related.
type Bounds = Option<Range<u64>>;

/// The recording that logs are read for.
pub(crate) struct Scope<'a> {
    /// The life of the address space. A process keeps its logs across an exec.
    pub life: Range<u64>,
    /// The time of the samples, if the writer may be taken to have had our clock.
    pub samples: Bounds,
    pub has_stacks: bool,
    pub demangle: Demangle,
    /// For a time by the clock of our looks, and how the clocks stood.
    pub of_ours: &'a dyn Fn(&Look, i64) -> Bounds,
    /// The same for CLOCK_MONOTONIC.
    pub of_monotonic: &'a dyn Fn(Option<&Look>, i64) -> Bounds,
}

impl Scope<'static> {
    /// For a process as it is now, with the clock of our looks for the recording's.
    pub const NOW: Self = Self {
        life: 0..u64::MAX,
        samples: None,
        has_stacks: false,
        demangle: Demangle::Short,
        of_ours: &|_, time| Some(time.max(0) as u64..time.max(0) as u64),
        of_monotonic: &|_, _| None,
    };
}

impl Scope<'_> {
    /// When the entry that ends at `end` was made. `is_between` is whether an offset is between two entries.
    pub(super) fn written(&self, text: &Text, end: usize, is_between: impl Fn(usize) -> bool) -> Range<u64> {
        let containing = |series: &[Arrival]| series.partition_point(|arrival| arrival.end < end as u64);
        let latest = text.series.iter().filter_map(|series| series.get(containing(series)));
        let by = latest
            .filter_map(|arrival| Some((self.of_ours)(&arrival.clocks, arrival.by)?.end))
            .min()
            .unwrap_or(u64::MAX);
        let earliest = text.series.iter().filter_map(|series| {
            let index = containing(series).min(series.len() - 1);
            let before = series[..index].partition_point(|other| other.end < series[index.saturating_sub(1)].end);
            // A writer that stops in the middle of an entry has a buffer, which it has filled since the write before.
            let is_buffered = [before, index].iter().any(|&index| !is_between(series[index].end as usize));
            let arrival = &series[if is_buffered { before } else { index }];
            Some((self.of_ours)(&arrival.clocks, arrival.after?)?.start)
        });
        // A file that is written again with the same start has that arrive twice.
        earliest.filter(|&after| after <= by).max().unwrap_or(0)..by
    }

    /// The files that went by one name, one after another.
    fn layer(&self, kind: Kind, texts: Vec<Text>) -> Rc<Layer> {
        if kind == Kind::HotSpot {
            return hotspot::layer(&texts, self);
        }
        let (mut claims, mut before, mut previous) = (Vec::<Claim>::new(), 0, 0);
        for (index, text) in texts.iter().enumerate() {
            let mut own = if kind == Kind::Dump { dump::claims(text, self) } else { map::claims(text, self, before) };
            // What a new file does not list again has gone. So may anything, once some of a file is missing.
            let replaced = own.iter().map(|claim| claim.by).min().unwrap_or(u64::MAX);
            claims[previous..].iter_mut().for_each(|claim| claim.until = claim.until.min(replaced));
            before = if replaced == u64::MAX { before } else { replaced };
            let is_cut = text.series.iter().flatten().any(|arrival| arrival.end > text.bytes.len() as u64);
            let until = if is_cut { self.written(text, text.bytes.len() + 1, |_| true).start } else { u64::MAX };
            own.iter_mut()
                .for_each(|claim| (claim.function.text, claim.until) = (index as u32, claim.until.min(until)));
            previous = claims.len();
            claims.extend(own.into_iter().filter(|claim| claim.by >= self.life.start && claim.after < self.life.end));
        }
        Layer::new(kind, texts.into_iter().map(|text| text.bytes).collect(), claims, None)
    }
}

pub(crate) struct Code {
    /// By kind.
    layers: Vec<Rc<Layer>>,
    /// The parent's, and the time of the fork.
    inherited: Option<(Rc<Code>, Range<u64>)>,
}

fn differ(one: &Owner, other: &Owner) -> bool {
    !matches!((one, other), (Owner::Function(one, _), Owner::Function(other, _)) if one.name() == other.name())
}

/// Whether a jitdump lacks a later function that a map has, as when its writer has given up.
fn has_stopped(dump: &Owner, map: &Owner) -> bool {
    let (Owner::Function(old, _), Owner::Function(new, _)) = (dump, map) else { return false };
    (old.kind(), new.kind()) == (Kind::Dump, Kind::Map) && new.is_newer_than(old) && differ(dump, map)
}

fn standing(owner: &Owner) -> Standing {
    if let Owner::Function(_, standing) = owner { *standing } else { Standing::Settled }
}

impl Code {
    /// `None` if nothing names any code.
    pub fn new(logs: Vec<Log>, scope: &Scope<'_>, inherited: Option<(Rc<Self>, Range<u64>)>) -> Option<Rc<Self>> {
        // Deeper than any real family of workers, so that a forged one stays cheap.
        let inherited = inherited.filter(|(parent, _)| {
            std::iter::successors(Some(parent), |code| Some(&code.inherited.as_ref()?.0)).count() < 16
        });
        let mut by_name = std::collections::BTreeMap::<_, Vec<_>>::new();
        for text in log::read(logs) {
            by_name.entry((Kind::of(&text.name), text.name.clone())).or_default().push(text);
        }
        let layers: Vec<_> = by_name.into_iter().map(|((kind, _), texts)| scope.layer(kind, texts)).collect();
        (!layers.is_empty() || inherited.is_some()).then(|| Rc::new(Self { layers, inherited }))
    }

    pub fn at(&self, addr: ProcessAddr, time: u64) -> Lifetime<Owner> {
        let mut found = Lifetime { owner: None, span: Span::sized(ProcessAddr(0), u64::MAX), during: 0..u64::MAX };
        let mut source = None;
        for layer in &self.layers {
            let more = layer.at(addr, time);
            found.narrow(&more);
            let Some(owner) = more.owner else { continue };
            let is_late = |owner| standing(owner) == Standing::Backdated;
            match &found.owner {
                Some(known) if is_late(&owner) && !is_late(known) => {}
                Some(known) if is_late(&owner) == is_late(known) && !has_stopped(known, &owner) => {
                    if source == Some(layer.kind) && differ(known, &owner) {
                        found.owner = Some(Owner::Contested);
                    }
                }
                _ => (found.owner, source) = (Some(owner), Some(layer.kind)),
            }
        }
        let Some((parent, fork)) = &self.inherited else { return found };
        let latest = parent.at(addr, fork.end);
        let earliest = if latest.during.contains(&fork.start) { latest.clone() } else { parent.at(addr, fork.start) };
        let mut moments = [latest, earliest];
        moments.iter().for_each(|moment| found.span = found.span.intersect(moment.span).unwrap_or_default());
        let inherited = match [moments[0].owner.take(), moments[1].owner.take()] {
            [Some(latest), Some(earliest)] if differ(&latest, &earliest) => Owner::Contested,
            [Some(latest), Some(earliest)] => {
                if standing(&earliest) > standing(&latest) {
                    earliest
                } else {
                    latest
                }
            }
            _ => return found,
        };
        let was_there = standing(&inherited) == Standing::Settled && matches!(inherited, Owner::Function(..));
        found.owner = Some(match found.owner.take() {
            Some(own) if standing(&own) == Standing::Arriving && was_there && differ(&own, &inherited) => {
                Owner::Contested
            }
            Some(own) if standing(&own) < Standing::Backdated || standing(&inherited) == Standing::Backdated => own,
            _ => inherited,
        });
        found
    }

    /// The functions that are there at a time, in address order, each with what is left of its range.
    pub fn all_at(&self, time: u64) -> impl Iterator<Item = (Span<ProcessAddr>, FunctionRef)> {
        let at = move |addr: ProcessAddr| {
            let found = self.at(addr, time);
            Lifetime { span: Span { start: addr, ..found.span }, ..found }
        };
        let next = move |last: &Lifetime<Owner>| {
            (last.span.end.0 < u64::MAX && !last.span.is_empty()).then(|| at(last.span.end))
        };
        let pieces = std::iter::successors(Some(at(ProcessAddr(0))), next);
        let mut functions = pieces
            .filter_map(|piece| {
                if let Some(Owner::Function(function, _)) = piece.owner { Some((piece.span, function)) } else { None }
            })
            .peekable();
        std::iter::from_fn(move || {
            let (mut span, function) = functions.next()?;
            while let Some((more, _)) =
                functions.next_if(|(more, same)| more.start == span.end && same.key() == function.key())
            {
                span.end = more.end;
            }
            Some((span, function))
        })
    }

    /// The same as a table, in which addresses are the process's.
    pub fn table(&self, time: u64) -> SymbolTable {
        // Later functions can cut one into many pieces, each with a copy of its name.
        let (functions, mut budget): (Vec<_>, _) = (self.all_at(time).collect(), crate::limits::REPEATED_NAMES);
        SymbolTable::new(functions.iter().map(|(span, function)| {
            let cost = if span.start == function.span().start { 0 } else { function.name().len() };
            let name = budget.checked_sub(cost).map(|left| budget = left).map_or(&[][..], |()| function.name());
            (Span::sized(ElfAddr(span.start.0), span.len()), name, Source::JitMap)
        }))
    }
}
