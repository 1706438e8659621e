//! The three kinds of address, and ranges of them.
//!
//! ```text
//! ProcessAddr --(a mapping)--> FileOffset --(the run-time file's program headers)--> ElfAddr
//! ```
//!
//! Skipping the middle step works for GNU ld's output, where offsets and addresses move together,
//! and gives a neighbour's name for lld's and mold's, where they do not.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;

/// A position in one kind of address space.
pub(crate) trait Address: Copy + Ord {
    fn new(value: u64) -> Self;
    fn get(self) -> u64;

    /// The address `bytes` further on. It wraps, since prelinked binaries sit at the top of the address space.
    fn plus(self, bytes: u64) -> Self {
        Self::new(self.get().wrapping_add(bytes))
    }

    /// The distance from `earlier` to this address. It wraps too.
    fn since(self, earlier: Self) -> u64 {
        self.get().wrapping_sub(earlier.get())
    }
}

macro_rules! address {
    ($(#[$doc:meta])* $vis:vis $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        $vis struct $name(pub u64);

        impl Address for $name {
            fn new(value: u64) -> Self {
                Self(value)
            }
            fn get(self) -> u64 {
                self.0
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:#x}", self.0)
            }
        }
    };
}

address!(
    /// An address in a running process: what a sample holds.
    pub ProcessAddr
);
address!(
    /// A position in a file.
    pub(crate) FileOffset
);
address!(
    /// An address as the linker assigned it: what symbol tables and DWARF hold.
    pub(crate) ElfAddr
);

/// The smallest page size. Larger ones are multiples of it, so it serves as the unit of matching.
pub(crate) const PAGE: u64 = 4096;

/// A half-open range of addresses.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub(crate) struct Span<A> {
    pub start: A,
    pub end: A,
}

impl<A: Address> Span<A> {
    /// The `len` bytes from `start`, or as many as there are before the top of the address space.
    pub fn sized(start: A, len: u64) -> Self {
        Self {
            start,
            end: A::new(start.get().saturating_add(len)),
        }
    }

    pub fn len(self) -> u64 {
        self.end.get().saturating_sub(self.start.get())
    }

    pub fn is_empty(self) -> bool {
        self.end <= self.start
    }

    pub fn contains(self, addr: A) -> bool {
        self.start <= addr && addr < self.end
    }

    pub fn covers(self, other: Self) -> bool {
        self.start <= other.start && other.end <= self.end
    }

    pub fn intersect(self, other: Self) -> Option<Self> {
        let common = Self {
            start: self.start.max(other.start),
            end: self.end.min(other.end),
        };
        (!common.is_empty()).then_some(common)
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.intersect(other).is_some()
    }

    /// The parts of this range that none of `taken`, sorted by start, covers.
    pub fn minus(self, taken: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut gaps = Vec::new();
        let mut at = self.start;
        for part in taken.into_iter().filter_map(|part| part.intersect(self)) {
            gaps.push(Self {
                start: at,
                end: part.start,
            });
            at = at.max(part.end);
        }
        gaps.push(Self {
            start: at,
            end: self.end,
        });
        gaps.retain(|gap| !gap.is_empty());
        gaps
    }
}

/// The items of a sorted, non-overlapping list that touch `span`.
pub(crate) fn overlapping<T, A: Address>(
    items: &[T],
    span: Span<A>,
    span_of: impl Fn(&T) -> Span<A>,
) -> &[T] {
    let rest = &items[items.partition_point(|item| span_of(item).end <= span.start)..];
    &rest[..rest.partition_point(|item| span_of(item).start < span.end)]
}

/// The item of a sorted, non-overlapping list that holds `addr`.
pub(crate) fn containing<T, A: Address>(
    items: &[T],
    addr: A,
    span_of: impl Fn(&T) -> Span<A>,
) -> Option<&T> {
    let item = items.get(items.partition_point(|item| span_of(item).end <= addr))?;
    span_of(item).contains(addr).then_some(item)
}

/// Ranges that never overlap: a new one takes its addresses from those that had them.
#[derive(Clone)]
pub(crate) struct SpanMap<A, T> {
    /// The end and the value of each range.
    by_start: BTreeMap<A, (A, T)>,
}

impl<A, T> Default for SpanMap<A, T> {
    fn default() -> Self {
        Self {
            by_start: BTreeMap::new(),
        }
    }
}

impl<A: Address, T: Copy> SpanMap<A, T> {
    /// Returns what was displaced, in address order.
    pub fn insert(&mut self, span: Span<A>, value: T) -> Vec<(Span<A>, T)> {
        if span.is_empty() {
            return Vec::new();
        }
        let mut displaced: Vec<_> = self.within(span).collect();
        for (old, value) in &mut displaced {
            // The parts of the old range that stick out on either side keep their value.
            self.by_start.remove(&old.start);
            if old.start < span.start {
                self.by_start.insert(old.start, (span.start, *value));
            }
            if span.end < old.end {
                self.by_start.insert(span.end, (old.end, *value));
            }
            *old = Span {
                start: old.start.max(span.start),
                end: old.end.min(span.end),
            };
        }
        self.by_start.insert(span.start, (span.end, value));
        displaced
    }

    /// The entry that holds `addr`.
    pub fn get(&self, addr: A) -> Option<(Span<A>, T)> {
        let (&start, &(end, value)) = self.by_start.range(..=addr).next_back()?;
        (addr < end).then_some((Span { start, end }, value))
    }

    /// The entries that touch `span`, unclipped.
    pub fn within(&self, span: Span<A>) -> impl Iterator<Item = (Span<A>, T)> {
        let first = match self.get(span.start) {
            Some((straddling, _)) => straddling.start,
            None => span.start,
        };
        let entries = self.by_start.range(first..span.end.max(first));
        entries.map(|(&start, &(end, value))| (Span { start, end }, value))
    }

    pub fn iter(&self) -> impl Iterator<Item = (Span<A>, T)> {
        self.by_start
            .iter()
            .map(|(&start, &(end, value))| (Span { start, end }, value))
    }
}
