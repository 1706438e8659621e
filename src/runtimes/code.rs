//! All the JIT code of one address space: its own sources, over what it inherited from its parent.

use super::growing::GrowingMaps;
use super::inherited::{Inherited, own_or_inherited};
use super::layer::{FunctionRef, Layer, LoadPhase, Owner, differ};
use super::log::{self, Log, LogFormat};
use super::scope::{Completeness, Delivery, LogScope};
use super::sources;
use crate::base::addr::{ElfAddr, ProcessAddr, Span};
use crate::base::lifetime::Lifetime;
use crate::base::limits;
use crate::symbols::{NameSource, SymbolTable};
use std::iter;
use std::rc::Rc;

/// This is deeper than any real family of workers, and keeps a forged one cheap.
const MAX_GENERATIONS: usize = 16;

pub(crate) struct JitCode {
    /// In the order of their kinds, so the most trusted comes first.
    layers: Vec<Rc<Layer>>,
    listing: Completeness,
    delivery: Delivery,
    inherited: Option<Inherited>,
    /// Until when its own logs are known. Later, it may have put a function of its own over an inherited one.
    known_until: u64,
}

/// Whether a fork gives the child a copy of some memory, or the memory itself.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Memory {
    Private,
    Shared,
}

impl JitCode {
    /// `None` if nothing names any code.
    pub fn new(
        logs: Vec<Log>,
        scope: &LogScope<'_>,
        inherited: Option<Inherited>,
    ) -> Option<Rc<Self>> {
        Self::resumed(logs, scope, inherited, &mut GrowingMaps::default())
    }

    /// The same, without reading again what `maps` has from the last time. It is left with what has been read now.
    pub fn resumed(
        mut logs: Vec<Log>,
        scope: &LogScope<'_>,
        inherited: Option<Inherited>,
        maps: &mut GrowingMaps,
    ) -> Option<Rc<Self>> {
        let inherited =
            inherited.filter(|parent| parent.code.with_ancestors().count() < MAX_GENERATIONS);
        let (mut layers, mut times): (Vec<_>, Vec<_>) =
            maps.resume(&mut logs, scope).into_iter().unzip();
        let texts = log::read(logs);
        times.extend(texts.iter().map(|text| scope.known_until(text)));
        layers.extend(sources::layers(texts, scope, maps));
        layers.sort_by_key(|layer| layer.kind);
        if layers.is_empty() && inherited.is_none() {
            return None;
        }

        let known_until = match times.into_iter().max() {
            Some(time) => time,
            // The next program of the process may have emptied a log that nothing had seen yet.
            None if scope.life.end != u64::MAX => 0,
            None => u64::MAX,
        };
        Some(Rc::new(Self {
            layers,
            listing: scope.listing,
            delivery: scope.delivery,
            inherited,
            known_until,
        }))
    }

    fn with_ancestors(&self) -> impl Iterator<Item = &Self> {
        iter::successors(Some(self), |code| Some(&*code.inherited.as_ref()?.code))
    }

    /// Whether the process has listed any code itself.
    pub fn has_own_logs(&self) -> bool {
        !self.layers.is_empty()
    }

    /// Whether its parent's logs are known to have all the code that the parent had made by the fork.
    pub fn knows_parent_s_code(&self) -> bool {
        self.inherited.as_ref().is_some_and(|parent| {
            parent.code.listing == Completeness::Complete
                && parent.fork.end < parent.code.known_until
        })
    }

    /// The latest that the process can have begun to list code in a log of its own.
    pub fn first_listed_by(&self) -> Option<u64> {
        let layers = self.layers.iter();
        layers.filter_map(|layer| layer.first_listed_by()).min()
    }

    /// What was at `addr` at `time`, in memory that the process has in common with its `relatives`. Each function is
    /// then in the memory of all, whichever of them made it.
    pub fn in_shared_memory(
        &self,
        relatives: &[Rc<Self>],
        addr: ProcessAddr,
        time: u64,
    ) -> Lifetime<Owner> {
        let writer = self.writer();
        let mut found = writer.in_memory(Memory::Shared, addr, time);
        for relative in relatives {
            let forked = relative
                .inherited
                .as_ref()
                .map_or(0, |parent| parent.fork.start);
            found.split_at(forked, time);
            if time < forked || std::ptr::eq(writer, &**relative) {
                continue;
            }
            take_later(&mut found, relative.own_at(Memory::Shared, addr, time));
        }
        for layer in writer.layers_of_children() {
            take_later(&mut found, layer.at(addr, time));
        }
        found
    }

    /// The code of the process in whose log this one lists. A worker with no log of its own lists in its parent's.
    fn writer(&self) -> &Self {
        let lists_in_parent_s_log = self.layers.is_empty()
            && self.listing == Completeness::Complete
            && self.known_until == u64::MAX;
        match &self.inherited {
            Some(parent) if lists_in_parent_s_log => parent.code.writer(),
            _ => self,
        }
    }

    pub(super) fn layers_of_children(&self) -> impl Iterator<Item = &Rc<Layer>> {
        self.layers.iter().flat_map(|layer| &layer.of_children)
    }

    /// Whether any function in `span` may have been listed at the time `since` or later.
    pub fn lists_any(&self, span: Span<ProcessAddr>, since: u64) -> bool {
        let all = self.with_ancestors();
        let mut layers = all.flat_map(|code| code.layers.iter().chain(code.layers_of_children()));
        layers.any(|layer| layer.lists_any(span, since))
    }

    /// Whether the writes to the process's map show that it holds lines back. One may only be the start of a busy time.
    pub fn shows_holding_back(&self) -> bool {
        self.layers
            .iter()
            .any(|layer| layer.signs_of_holding_back > 1)
    }

    /// Whether the process's map got its first line for `addr` with its first write after `time`.
    pub fn maps_with_next_write(&self, addr: ProcessAddr, time: u64) -> bool {
        let mut layers = self.layers.iter();
        layers.any(|layer| layer.kind == LogFormat::Map && layer.lists_with_next_write(addr, time))
    }

    /// What was at `addr` at `time`, with the addresses and times around that have the same answer.
    pub fn at(&self, addr: ProcessAddr, time: u64) -> Lifetime<Owner> {
        self.in_memory(Memory::Private, addr, time)
    }

    fn in_memory(&self, memory: Memory, addr: ProcessAddr, time: u64) -> Lifetime<Owner> {
        let mut found = self.own_at(memory, addr, time);
        if let Some(parent) = &self.inherited
            && let Some(mut inherited) = self.inherited_at(parent, addr, time, &mut found)
        {
            self.doubt_if_partial(&mut inherited);
            found.owner = Some(match found.owner.take() {
                Some(own) => own_or_inherited(own, inherited, self.delivery),
                None => inherited,
            });
        }
        found
    }

    /// Takes the proof from a name that rests on the process's logs being complete, if they are not.
    fn doubt_if_partial(&self, owner: &mut Owner) {
        if let Owner::Function(function, _) = owner {
            function.is_proven &= self.listing == Completeness::Complete;
        }
    }

    /// What the process's own logs say.
    fn own_at(&self, memory: Memory, addr: ProcessAddr, time: u64) -> Lifetime<Owner> {
        let mut found: Lifetime<Owner> = Lifetime {
            owner: None,
            span: Span::sized(ProcessAddr(0), u64::MAX),
            during: 0..u64::MAX,
        };
        let mut found_in: Option<&Layer> = None;
        for layer in &self.layers {
            let answer = layer.at(addr, time);
            found.narrow(&answer);
            let Some(mut owner) = answer.owner else {
                continue;
            };
            if memory == Memory::Private && may_be_a_relative_s(&owner) {
                owner = Owner::Contested;
            }
            // Walks of V8 see all its code, whatever it lists, and tell one program's from the next's.
            if layer.kind != LogFormat::V8 {
                self.doubt_if_partial(&mut owner);
            }
            if let (Some(known), Some(earlier)) = (&found.owner, found_in) {
                // Of two such sources that are equally timely, neither is the better.
                if are_peers(earlier, layer) && owner.is_backdated() == known.is_backdated() {
                    if differ(known, &owner) {
                        found.owner = Some(Owner::Contested);
                    }
                    continue;
                }
                if !overrules(&owner, layer.kind, known) {
                    continue;
                }
            }
            found.owner = Some(owner);
            found_in = Some(layer);
        }
        found
    }

    /// What the process has at `addr` from its parent. It narrows `found` to where and when that answer holds.
    fn inherited_at(
        &self,
        parent: &Inherited,
        addr: ProcessAddr,
        time: u64,
        found: &mut Lifetime<Owner>,
    ) -> Option<Owner> {
        let mut inherited = parent.at_fork(addr, &mut found.span)?;

        // Until it has a log of its own, a child may list its code in its parent's, through a descriptor that it
        // inherited. A function that comes there in that time may be this child's, a sibling's or the parent's.
        if self.layers.is_empty() || parent.may_switch_logs {
            let shared_until = self.first_listed_by().unwrap_or(u64::MAX);
            found.split_at(shared_until, time);
            let mut since_fork = parent.since_fork(inherited, addr, time.min(shared_until));
            if time >= shared_until {
                since_fork.during = 0..u64::MAX;
            }
            found.narrow(&since_fork);
            inherited = since_fork.owner?;
        }

        found.split_at(self.known_until, time);
        if let Owner::Function(function, _) = &mut inherited {
            function.is_proven &= time < self.known_until;
        }
        Some(inherited)
    }

    /// The functions that are there at a time, in address order, each with what is left of its range.
    pub fn all_at(&self, time: u64) -> impl Iterator<Item = (Span<ProcessAddr>, FunctionRef)> {
        let mut pieces = self.pieces_at(time).peekable();
        iter::from_fn(move || {
            let (mut span, function) = pieces.next()?;
            while let Some((next_span, next_function)) = pieces.peek()
                && next_span.start == span.end
                && next_function.key() == function.key()
            {
                span.end = next_span.end;
                pieces.next();
            }
            Some((span, function))
        })
    }

    /// Like [`Self::all_at`], but a function may come in several adjacent pieces.
    fn pieces_at(&self, time: u64) -> impl Iterator<Item = (Span<ProcessAddr>, FunctionRef)> {
        let mut next = Some(ProcessAddr(0));
        iter::from_fn(move || {
            while let Some(start) = next.take() {
                let found = self.at(start, time);
                let end = found.span.end;
                if start < end && end.0 < u64::MAX {
                    next = Some(end);
                }
                if let Some(Owner::Function(function, _)) = found.owner {
                    return Some((Span { start, end }, function));
                }
            }
            None
        })
    }

    /// The functions that are there at a time, as a symbol table whose addresses are the process's.
    pub fn table(&self, time: u64) -> SymbolTable {
        let functions: Vec<_> = self.all_at(time).collect();
        // Later functions can cut one into many pieces, each with a copy of its name. Those copies are limited.
        let mut budget = limits::REPEATED_NAMES;
        SymbolTable::new(functions.iter().map(|(span, function)| {
            let mut name = function.name();
            if span.start != function.span().start {
                match budget.checked_sub(name.len()) {
                    Some(left) => budget = left,
                    None => name = &[],
                }
            }
            let span = Span::sized(ElfAddr(span.start.0), span.len());
            (span, name, NameSource::JitMap)
        }))
    }
}

/// Whether two sources are of one kind, or of two guests. One process's jitdump says nothing against another's map.
fn are_peers(one: &Layer, other: &Layer) -> bool {
    let guests = one.facts.guest.zip(other.facts.guest);
    one.kind == other.kind || guests.is_some_and(|(one, other)| one != other)
}

fn may_be_a_relative_s(owner: &Owner) -> bool {
    matches!(owner, Owner::Function(function, _) if function.may_be_a_relative_s())
}

/// Combines `found` with what another process has listed for the same memory.
fn take_later(found: &mut Lifetime<Owner>, other: Lifetime<Owner>) {
    found.narrow(&other);
    found.owner = match (found.owner.take(), other.owner) {
        (Some(one), Some(other)) => Some(later_of(one, other)),
        (one, other) => one.or(other),
    };
}

/// Decides between what two processes have listed at one address of the memory that they share.
fn later_of(one: Owner, other: Owner) -> Owner {
    if other.is_backdated() || (!one.is_backdated() && !differ(&one, &other)) {
        return one;
    }
    match (&one, &other) {
        (Owner::Function(_, LoadPhase::Backdated), _) => other,
        (Owner::Function(new, LoadPhase::Settled), Owner::Function(old, _))
            if new.is_newer_than(old) =>
        {
            one
        }
        (Owner::Function(old, _), Owner::Function(new, LoadPhase::Settled))
            if new.is_newer_than(old) =>
        {
            other
        }
        _ => Owner::Contested,
    }
}

/// Whether the answer of a later layer takes the place of that of an earlier one, whose kind is trusted no less.
fn overrules(later: &Owner, kind: LogFormat, earlier: &Owner) -> bool {
    if kind == LogFormat::V8 {
        return later.is_proven() && !earlier.is_proven();
    }
    if later.is_backdated() != earlier.is_backdated() {
        return earlier.is_backdated();
    }
    dump_has_stopped(earlier, later)
}

/// Whether a jitdump lacks a later function that a map has, as when its writer has given up.
fn dump_has_stopped(in_dump: &Owner, in_map: &Owner) -> bool {
    let (Owner::Function(old, _), Owner::Function(new, _)) = (in_dump, in_map) else {
        return false;
    };
    old.kind() == LogFormat::Dump
        && new.kind() == LogFormat::Map
        && new.is_newer_than(old)
        && old.name() != new.name()
}
