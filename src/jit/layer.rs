//! What one source says was at each address, and when.
//!
//! ```text
//!            after     by          after      by
//! an address   | first  :  first .....| contested | second ......      time →
//! ```

use super::log::Kind;
use crate::addr::{ProcessAddr, Span};
use crate::lifetime::{Lifetime, Lifetimes};
use crate::limits;
use crate::symbols::{Binary, JitFunction};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

/// Some bytes of one of a layer's texts.
pub(super) type Bytes = Range<u32>;

#[derive(Clone, Default)]
pub(super) struct Function {
    pub span: Span<ProcessAddr>,
    /// An index into the layer's texts.
    pub text: u32,
    pub name: Bytes,
    pub code: Bytes,
    /// A jitdump's record of its source lines.
    pub lines: Bytes,
    /// The same for its unwind table.
    pub unwinding: Bytes,
}

/// A function took its addresses at some time between `after` and `by`, by the recording's clock.
pub(super) struct Claim {
    pub function: Function,
    pub after: u64,
    pub by: u64,
    /// From this time on, anything may have taken its place.
    pub until: u64,
    /// Whether a function that was never seen may have been there after `after`.
    pub is_doubtful: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Holder {
    claim: u32,
    /// Whether another function was there before it.
    took_over: bool,
}

pub(super) struct Layer {
    pub kind: Kind,
    texts: Vec<Vec<u8>>,
    claims: Vec<Claim>,
    lifetimes: Lifetimes<Holder>,
    /// Where functions came and went that were never seen.
    restless: Span<ProcessAddr>,
}

#[derive(Clone)]
pub(crate) struct FunctionRef(Rc<Layer>, u32);

/// How well a name is known to have held at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Standing {
    Settled,
    /// It was listed at about that time, and nothing was there before.
    Arriving,
    /// It was listed only later, as in a map that is written at exit.
    Backdated,
}

#[derive(Clone)]
pub(crate) enum Owner {
    Function(FunctionRef, Standing),
    Contested,
}

impl Layer {
    /// `claims` are in the order in which they were made.
    pub fn new(
        kind: Kind,
        texts: Vec<Vec<u8>>,
        mut claims: Vec<Claim>,
        restless: Option<Span<ProcessAddr>>,
    ) -> Rc<Self> {
        claims.retain(|Claim { function, .. }| {
            (1..=limits::JIT_FUNCTION).contains(&function.span.len()) && !function.name.is_empty()
        });
        let mut layer =
            Self { kind, texts, claims, lifetimes: Lifetimes::default(), restless: restless.unwrap_or_default() };
        (0..layer.claims.len() as u32).for_each(|claim| layer.add(claim));
        Rc::new(layer)
    }

    fn name(&self, claim: u32) -> &[u8] {
        let function = &self.claims[claim as usize].function;
        self.bytes(function, &function.name)
    }

    fn bytes(&self, function: &Function, part: &Bytes) -> &[u8] {
        self.texts[function.text as usize].get(part.start as usize..part.end as usize).unwrap_or_default()
    }

    fn add(&mut self, claim: u32) {
        let Claim { function: Function { span, .. }, mut after, by, is_doubtful, .. } = self.claims[claim as usize];
        // One range for all the rivals, so that the pieces of an address range do not pile up.
        let mut rivals: Option<Span<ProcessAddr>> = None;
        let held: Vec<_> = self.lifetimes.latest(span).collect();
        for earlier in held.iter().map(|(_, holder)| &self.claims[holder.claim as usize]) {
            // A walk shows too until when the earlier one was still there.
            after = after.max(earlier.after).max(if self.kind == Kind::HotSpot { earlier.until.min(by) } else { 0 });
        }
        for (part, holder) in held {
            let is_settled = !holder.took_over || self.claims[holder.claim as usize].by <= after;
            if !is_settled || self.name(holder.claim) != self.name(claim) {
                rivals = Some(Span { start: rivals.map_or(part.start, |hull| hull.start), end: part.end });
            }
        }
        self.claims[claim as usize].after = after;
        let rivals = if is_doubtful { Some(span) } else { rivals.and_then(|hull| hull.intersect(span)) };
        if rivals != Some(span) {
            self.lifetimes.insert(span, after, Some(Holder { claim, took_over: false }));
        }
        if let Some(rivals) = rivals {
            self.lifetimes.insert(rivals, after, Some(Holder { claim, took_over: true }));
        }
    }

    pub fn at(self: &Rc<Self>, addr: ProcessAddr, time: u64) -> Lifetime<Owner> {
        let Lifetime { owner, mut span, during } = self.lifetimes.at(addr, time);
        let function = |holder: Holder, standing| match holder.took_over && standing != Standing::Settled {
            true => Owner::Contested,
            false => Owner::Function(FunctionRef(self.clone(), holder.claim), standing),
        };
        let Some(holder) = owner else {
            if self.restless.contains(addr) {
                return Lifetime {
                    owner: Some(Owner::Contested),
                    span: span.intersect(self.restless).unwrap_or_default(),
                    during,
                };
            }
            let first = (during.end < u64::MAX).then(|| self.lifetimes.at(addr, during.end));
            first.iter().for_each(|first| span = span.intersect(first.span).unwrap_or_default());
            let owner = first.and_then(|first| first.owner).map(|holder| function(holder, Standing::Backdated));
            return Lifetime { owner, span, during };
        };
        let Claim { by, until, .. } = self.claims[holder.claim as usize];
        let (owner, phase) = match time {
            _ if time >= until => (Owner::Contested, until..u64::MAX),
            _ if time >= by => (function(holder, Standing::Settled), by..until),
            _ => (function(holder, Standing::Arriving), 0..by.min(until)),
        };
        Lifetime { owner: Some(owner), span, during: during.start.max(phase.start)..during.end.min(phase.end) }
    }
}

impl FunctionRef {
    fn function(&self) -> &Function {
        &self.0.claims[self.1 as usize].function
    }

    /// Tells it from every other for as long as it is held.
    pub fn key(&self) -> (usize, u32) {
        (Rc::as_ptr(&self.0).addr(), self.1)
    }

    pub fn kind(&self) -> Kind {
        self.0.kind
    }

    pub fn is_newer_than(&self, other: &Self) -> bool {
        self.0.claims[self.1 as usize].after > other.0.claims[other.1 as usize].by
    }

    pub fn span(&self) -> Span<ProcessAddr> {
        self.function().span
    }

    pub fn name(&self) -> &[u8] {
        self.0.name(self.1)
    }

    pub fn code(&self) -> &[u8] {
        self.0.bytes(self.function(), &self.function().code)
    }

    pub fn binary(&self) -> Arc<Binary> {
        let (function, text) = (self.function(), &self.0.texts[self.function().text as usize]);
        let lines = super::dump::lines(text, self.0.bytes(function, &function.lines), self.name(), function.span.len());
        let mut own = JitFunction::new(self.name(), function.span.len(), self.code().into(), lines);
        own.unwinding = super::dump::unwinding(self.0.bytes(function, &function.unwinding));
        Arc::new(Binary::Jit(Box::new(own)))
    }
}
