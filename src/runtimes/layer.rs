//! What one source says was at each address, and when.
//!
//! A function is loaded at some time between `after` and `by`. If nothing was at its addresses before, a sample in
//! that time can only be in this function. If another function was, the sample may be in either.
//!
//! ```text
//!            after     by          after      by
//! an address   | first  :  first .....| contested | second ......      time →
//! ```

use super::dump;
use super::load::{ByteRange, CodeLoad, ListedFunction, NEVER};
use super::log::{LogFacts, LogFormat};
use super::scope::Delivery;
use crate::base::addr::{ProcessAddr, Span};
use crate::base::lifetime::{Lifetime, Lifetimes};
use crate::base::limits;
use crate::base::proof::with_mark;
use crate::base::text::printable;
use crate::symbols::{Binary, JitFunction};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

pub(super) struct Layer {
    pub kind: LogFormat,
    /// The logs that the functions point into.
    texts: Vec<Vec<u8>>,
    /// For each of those that is a runtime's file, until when it is known to have all that was listed.
    known_until: Vec<u64>,
    loads: Vec<CodeLoad>,
    lifetimes: Lifetimes<Occupant>,
    /// Where functions came and went that were never seen.
    reused_range: Span<ProcessAddr>,
    /// Whether any function has taken the place of another.
    has_reused_addresses: bool,
    /// How many writes seem to have been held back.
    pub signs_of_holding_back: usize,
    pub delivery: Delivery,
    /// When its writer's address space began.
    pub since: u64,
    /// Those of all its logs together.
    pub facts: LogFacts,
    /// What forked children have listed in the same jitdump under their own pids, as PHP's workers do.
    pub of_children: Option<Rc<Layer>>,
}

/// The load that holds some addresses.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Occupant {
    /// An index into the layer's loads.
    load: u32,
    /// Whether another function was there before it.
    took_over: bool,
}

/// What was at an address at some time.
#[derive(Clone)]
pub(crate) enum Owner {
    Function(FunctionRef, LoadPhase),
    /// More than one function may have been there.
    Contested,
}

/// How the time of a look-up relates to the time of a function's load. Each is less certain than the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum LoadPhase {
    /// It had been listed by then.
    Settled,
    /// It was listed at about that time, and nothing was there before.
    Arriving,
    /// It was listed only later, as in a map that is written at exit.
    Backdated,
}

/// A function that a look-up has found.
#[derive(Clone)]
pub(crate) struct FunctionRef {
    layer: Rc<Layer>,
    /// An index into the layer's loads.
    load: u32,
    /// Whether the evidence covers the time for which it was looked up.
    pub is_proven: bool,
}

impl Owner {
    pub(super) fn phase(&self) -> LoadPhase {
        match self {
            Self::Function(_, phase) => *phase,
            Self::Contested => LoadPhase::Settled,
        }
    }

    pub(super) fn is_proven(&self) -> bool {
        matches!(self, Self::Function(function, _) if function.is_proven)
    }

    /// Whether it is one function, which may have been listed by then.
    pub fn is_listed(&self) -> bool {
        matches!(self, Self::Function(..)) && !self.is_backdated()
    }

    pub(super) fn is_backdated(&self) -> bool {
        self.phase() == LoadPhase::Backdated
    }
}

/// Whether two answers are anything but functions of one name.
pub(super) fn differ(one: &Owner, other: &Owner) -> bool {
    match (one, other) {
        (Owner::Function(one, _), Owner::Function(other, _)) => one.name() != other.name(),
        _ => true,
    }
}

fn is_plausible(function: &ListedFunction) -> bool {
    (1..=limits::JIT_FUNCTION).contains(&function.span.len()) && !function.name.is_empty()
}

impl Layer {
    /// The layer of a log of walks. `loads` are in the order in which they were made.
    pub fn new(
        kind: LogFormat,
        texts: Vec<Vec<u8>>,
        loads: Vec<CodeLoad>,
        reused_range: Option<Span<ProcessAddr>>,
    ) -> Rc<Self> {
        let mut layer = Self {
            reused_range: reused_range.unwrap_or_default(),
            ..Self::empty(kind)
        };
        layer.extend(texts, Vec::new(), loads);
        Rc::new(layer)
    }

    pub fn empty(kind: LogFormat) -> Self {
        Self {
            kind,
            texts: Vec::new(),
            known_until: Vec::new(),
            loads: Vec::new(),
            lifetimes: Lifetimes::default(),
            reused_range: Span::default(),
            has_reused_addresses: false,
            signs_of_holding_back: 0,
            delivery: Delivery::Prompt,
            since: 0,
            facts: LogFacts::default(),
            of_children: None,
        }
    }

    /// Takes out the texts, so that they can grow. [`Self::extend`] must put them back.
    pub fn take_texts(&mut self) -> Vec<Vec<u8>> {
        std::mem::take(&mut self.texts)
    }

    /// Adds loads that were made after all those that it has. `texts` are the logs that old and new ones point into.
    pub fn extend(&mut self, texts: Vec<Vec<u8>>, known_until: Vec<u64>, mut loads: Vec<CodeLoad>) {
        self.texts = texts;
        self.known_until = known_until;
        loads.retain(|load| is_plausible(&load.function));
        let first_new = self.loads.len();
        if first_new == 0 {
            self.loads = loads;
        } else {
            self.loads.append(&mut loads);
        }
        for index in first_new..self.loads.len() {
            self.add(index as u32);
        }
    }

    /// The time in which the source would have shown other code in the place of a load.
    fn covered(&self, load: &CodeLoad) -> Range<u64> {
        match self.known_until.get(load.function.text as usize) {
            Some(&known_until) => load.covered.start..load.covered.end.min(known_until),
            None => load.covered.clone(),
        }
    }

    fn load(&self, index: u32) -> &CodeLoad {
        &self.loads[index as usize]
    }

    fn name(&self, index: u32) -> &[u8] {
        let function = &self.load(index).function;
        self.bytes(function, &function.name)
    }

    fn bytes(&self, function: &ListedFunction, range: &ByteRange) -> &[u8] {
        self.texts[function.text as usize]
            .get(range.start as usize..range.end as usize)
            .unwrap_or_default()
    }

    /// Gives the load at `index` its addresses, over those of all earlier loads.
    fn add(&mut self, index: u32) {
        let span = self.load(index).function.span;
        let displaced: Vec<_> = self.lifetimes.latest(span).collect();
        let after = self.earliest_start(index, &displaced);
        let taken_over = self.taken_over(index, after, &displaced);
        let follows_another = displaced.iter().any(|(_, earlier)| {
            self.load(earlier.load).follows_another || self.name(earlier.load) != self.name(index)
        });
        self.loads[index as usize].after = after;
        self.loads[index as usize].follows_another = follows_another;
        self.has_reused_addresses |= taken_over.is_some();
        self.signs_of_holding_back += usize::from(self.load(index).is_sign_of_holding_back);

        let mut occupant = Occupant {
            load: index,
            took_over: false,
        };
        if taken_over != Some(span) {
            self.lifetimes.insert(span, after, Some(occupant));
        }
        if let Some(part) = taken_over {
            occupant.took_over = true;
            self.lifetimes.insert(part, after, Some(occupant));
        }
    }

    /// The earliest time of a load, given that it came after all those that it displaces.
    fn earliest_start(&self, index: u32, displaced: &[(Span<ProcessAddr>, Occupant)]) -> u64 {
        let load = self.load(index);
        let mut after = load.after;
        for (_, occupant) in displaced {
            let earlier = self.load(occupant.load);
            after = after.max(earlier.after);
            after = after.max(earlier.held_until.min(load.by));
        }
        after
    }

    /// The part of a load's addresses at which a function of another name may have been at the time `after`.
    /// It is one range for all such functions, so that the pieces of an address range do not pile up.
    fn taken_over(
        &self,
        index: u32,
        after: u64,
        displaced: &[(Span<ProcessAddr>, Occupant)],
    ) -> Option<Span<ProcessAddr>> {
        let load = self.load(index);
        if load.may_follow_unseen_code {
            return Some(load.function.span);
        }
        let mut rivals: Option<Span<ProcessAddr>> = None;
        for &(part, occupant) in displaced {
            let earlier = self.load(occupant.load);
            let is_still_contested = occupant.took_over && earlier.by > after;
            let is_rival = earlier.until > after && self.name(occupant.load) != self.name(index);
            if is_still_contested || is_rival {
                rivals.get_or_insert(part).end = part.end;
            }
        }
        rivals?.intersect(load.function.span)
    }

    /// The latest that its first function can have been listed.
    pub fn first_listed_by(&self) -> Option<u64> {
        Some(self.loads.first()?.by)
    }

    /// Whether any function in `span` may have been listed at the time `since` or later.
    pub fn lists_any(&self, span: Span<ProcessAddr>, since: u64) -> bool {
        let mut latest = self.lifetimes.latest(span);
        latest.any(|(_, occupant)| self.load(occupant.load).by >= since)
    }

    /// Whether nothing had been listed at `addr` by `time`, and something was with the very next write. A line that
    /// was held back would be in that one, so a later line only shows that unlisted code was there first.
    pub fn lists_with_next_write(&self, addr: ProcessAddr, time: u64) -> bool {
        let before = self.lifetimes.at(addr, time);
        let Some(first) = self.lifetimes.at(addr, before.during.end).owner else {
            return false;
        };
        let previous = self.last_of_previous_write(first.load);
        before.owner.is_none() && previous.is_none_or(|previous| previous.after <= time)
    }

    /// The last load of the write before the one that brought the load at `index`.
    fn last_of_previous_write(&self, index: u32) -> Option<&CodeLoad> {
        let listed_by = self.load(index).by;
        let earlier_writes = self.loads.partition_point(|load| load.by < listed_by);
        self.loads[..earlier_writes].last()
    }

    /// From when a function whose line was being held back could have had the place of `occupant`, which holds `addr`
    /// until `until`, and the addresses around for which that is so. Each write has all the lines that were held.
    ///
    /// ```text
    /// writes      f        e        g                  time →
    /// address     |   f    | f or g | g
    /// ```
    fn open_to_held_line(
        &self,
        occupant: Occupant,
        addr: ProcessAddr,
        until: u64,
    ) -> (u64, Span<ProcessAddr>) {
        let next = self.lifetimes.at(addr, until);
        let last_write = match next.owner {
            Some(successor) if self.name(successor.load) != self.name(occupant.load) => {
                self.last_of_previous_write(successor.load)
            }
            // The log is whole, so no line is still to come.
            _ if self.known_until.last() == Some(&u64::MAX) => None,
            _ => self.loads.last(),
        };
        (last_write.map_or(u64::MAX, CodeLoad::written), next.span)
    }

    /// What was at `addr` at `time`, with the addresses and times around that have the same answer.
    pub fn at(self: &Rc<Self>, addr: ProcessAddr, time: u64) -> Lifetime<Owner> {
        let indexed = self.lifetimes.at(addr, time);
        let mut found = Lifetime {
            owner: None,
            span: indexed.span,
            during: indexed.during.clone(),
        };
        if let Some(occupant) = indexed.owner {
            let load = self.load(occupant.load);
            // The answer changes where the evidence begins and where it ends.
            let covered = self.covered(load);
            found.split_at(covered.start, time);
            found.split_at(covered.end, time);
            found.split_at(load.until, time);
            for gap in load.gaps_around(time) {
                found.split_at(gap.start, time);
                found.split_at(gap.end, time);
            }
            found.owner = Some(if time >= load.until {
                Owner::Contested
            } else {
                found.split_at(load.by, time);
                let phase = if time >= load.by {
                    LoadPhase::Settled
                } else {
                    LoadPhase::Arriving
                };
                self.owner(occupant, phase, time)
            });
            if self.delivery == Delivery::Unknown && self.has_reused_addresses {
                let (since, around) = self.open_to_held_line(occupant, addr, indexed.during.end);
                found.span = found.span.intersect(around).unwrap_or_default();
                found.split_at(since, time);
                if let Some(Owner::Function(function, _)) = &mut found.owner {
                    function.is_proven &= time < since;
                }
            }
        } else if self.reused_range.contains(addr) {
            found.span = found.span.intersect(self.reused_range).unwrap_or_default();
            found.owner = Some(Owner::Contested);
        } else if found.during.end < u64::MAX {
            // Nothing had been listed there yet, so the first function that comes is the one candidate.
            let first = self.lifetimes.at(addr, found.during.end);
            found.span = found.span.intersect(first.span).unwrap_or_default();
            if let Some(occupant) = first.owner {
                found.owner = Some(self.owner(occupant, LoadPhase::Backdated, time));
            }
        }
        found
    }

    fn owner(self: &Rc<Self>, occupant: Occupant, phase: LoadPhase, time: u64) -> Owner {
        // A load from walks already starts as early as its name is likely.
        let is_too_early = phase == LoadPhase::Backdated && self.kind.is_of_walks();
        let load = self.load(occupant.load);
        let is_in_gap = load.has_gap_at(time);
        let may_be_absent = phase != LoadPhase::Settled || is_in_gap;
        let may_have_unwritten_successor = self.delivery == Delivery::HeldBack
            && self.has_reused_addresses
            && load.covered != NEVER
            && time >= self.covered(load).end;
        if is_too_early || may_have_unwritten_successor || (occupant.took_over && may_be_absent) {
            return Owner::Contested;
        }
        let is_covered = self.covered(load).contains(&time) && !is_in_gap;
        let function = FunctionRef {
            layer: self.clone(),
            load: occupant.load,
            is_proven: is_covered && phase != LoadPhase::Backdated,
        };
        Owner::Function(function, phase)
    }
}

impl FunctionRef {
    fn load(&self) -> &CodeLoad {
        self.layer.load(self.load)
    }

    /// Tells it from every other for as long as it is held. A function has one key when proven, and another when not.
    pub fn key(&self) -> (usize, usize) {
        let index = 2 * self.load as usize + usize::from(self.is_proven);
        (Rc::as_ptr(&self.layer).addr(), index)
    }

    pub fn kind(&self) -> LogFormat {
        self.layer.kind
    }

    /// The latest that it can have been listed.
    pub fn listed_by(&self) -> u64 {
        self.load().by
    }

    /// Whether it may have replaced another function only in a relative's copy of the memory.
    pub(super) fn may_be_a_relative_s(&self) -> bool {
        let load = self.load();
        let mut shared = self.layer.facts.shared.iter();
        load.follows_another && shared.any(|time| time.start <= load.by && load.after < time.end)
    }

    pub fn is_newer_than(&self, other: &Self) -> bool {
        self.load().after.max(self.layer.since) > other.load().by
    }

    pub fn span(&self) -> Span<ProcessAddr> {
        self.load().function.span
    }

    pub fn name(&self) -> &[u8] {
        self.layer.name(self.load)
    }

    /// Its machine code. It is empty unless the function is from a jitdump.
    pub fn code(&self) -> &[u8] {
        let function = &self.load().function;
        self.layer.bytes(function, &function.code)
    }

    /// The function as a binary of its own, with whatever code, source lines and unwind table its log has.
    pub fn binary(&self) -> Arc<Binary> {
        let function = &self.load().function;
        let size = function.span.len();
        let lines = dump::lines(
            &self.layer.texts[function.text as usize],
            self.layer.bytes(function, &function.lines),
            function.line_bias,
            self.name(),
            size,
        );
        let marked;
        let name = if self.is_proven {
            self.name()
        } else {
            marked = with_mark(&printable(self.name()));
            marked.as_bytes()
        };
        let mut binary = JitFunction::new(name, size, self.code().into(), lines);
        binary.unwinding = dump::unwinding(self.layer.bytes(function, &function.unwinding));
        Arc::new(Binary::Jit(Box::new(binary)))
    }
}
