//! Code has a lifetime: this owner, at this range, from this time until that one.

use crate::base::addr::{ProcessAddr, Span, SpanMap};
use std::collections::BTreeMap;
use std::ops::Range;

/// The owner of an address at a time, and the addresses and times around it that have the same answer.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Lifetime<T> {
    pub owner: Option<T>,
    pub span: Span<ProcessAddr>,
    pub during: Range<u64>,
}

impl<T> Lifetime<T> {
    #[inline]
    pub fn holds(&self, addr: ProcessAddr, time: u64) -> bool {
        self.span.contains(addr) && self.during.contains(&time)
    }

    /// Keeps the times that are on the same side of `edge` as `time` is.
    pub fn split_at(&mut self, edge: u64, time: u64) {
        if time < edge {
            self.during.end = self.during.end.min(edge);
        } else {
            self.during.start = self.during.start.max(edge);
        }
    }

    /// Keeps the addresses and times that `other` has too.
    pub fn narrow<U>(&mut self, other: &Lifetime<U>) {
        self.span = self.span.intersect(other.span).unwrap_or_default();
        self.during.start = self.during.start.max(other.during.start);
        self.during.end = self.during.end.min(other.during.end);
    }
}

/// Says what was at an address at a time, in logarithmic time.
///
/// A lifetime that has ended is filed under the roundest address in its range, which is the one with the most
/// trailing zeros. Those under one address all hold it, so they follow each other in time. A look-up tries the
/// rounder addresses around its own, of which there are at most 64.
#[derive(Clone)]
pub(crate) struct Lifetimes<T> {
    /// Each owner, and since when. It covers every address.
    current: SpanMap<ProcessAddr, (Option<T>, u64)>,
    /// The lifetimes that have ended, by their roundest address and their start.
    ended: BTreeMap<(u64, u64), Lifetime<T>>,
    /// The lowest set bit of each address in `ended`. A look-up skips the other degrees of roundness.
    roundness: u64,
}

impl<T: Copy> Default for Lifetimes<T> {
    fn default() -> Self {
        let mut current = SpanMap::default();
        current.insert(Span::sized(ProcessAddr(0), u64::MAX), (None, 0));
        Self {
            current,
            ended: BTreeMap::new(),
            roundness: 0,
        }
    }
}

/// The address in `span` with the most trailing zeros. Addresses count from 1 here, since 0 has no set bit.
fn roundest(span: Span<ProcessAddr>) -> u64 {
    let bits = (span.start.0 ^ span.end.0).ilog2();
    span.end.0 >> bits << bits
}

impl<T: Copy> Lifetimes<T> {
    /// Gives `span` to `owner` from `time` on. For each address, times must not go back.
    pub fn insert(&mut self, span: Span<ProcessAddr>, time: u64, owner: Option<T>) {
        for (span, (owner, since)) in self.current.insert(span, (owner, time)) {
            if since < time {
                let key = roundest(span);
                self.roundness |= 1 << key.trailing_zeros();
                self.ended.insert(
                    (key, since),
                    Lifetime {
                        owner,
                        span,
                        during: since..time,
                    },
                );
            }
        }
    }

    /// The latest owners within `span`, each with its whole range.
    pub fn latest(&self, span: Span<ProcessAddr>) -> impl Iterator<Item = (Span<ProcessAddr>, T)> {
        self.current
            .within(span)
            .filter_map(|(span, (owner, _))| Some((span, owner?)))
    }

    /// The lifetime that holds `addr` at `time`.
    pub fn at(&self, addr: ProcessAddr, time: u64) -> Lifetime<T> {
        if let Some((span, (owner, since))) = self.current.get(addr)
            && since <= time
        {
            return Lifetime {
                owner,
                span,
                during: since..u64::MAX,
            };
        }
        for zeros in 0..u64::BITS {
            if self.roundness >> zeros & 1 == 0 {
                continue;
            }
            // Of the addresses with exactly so many trailing zeros, only this one can be the roundest in a range
            // that holds `addr`.
            let key = (addr.0.wrapping_add(1) >> zeros | 1) << zeros;
            if let Some((_, latest)) = self.ended.range((key, 0)..=(key, time)).next_back()
                && latest.holds(addr, time)
            {
                return latest.clone();
            }
        }
        Lifetime {
            owner: None,
            span: Span::sized(addr, 1),
            during: time..time.saturating_add(1),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::base::seeded())]
        #[test]
        fn the_index_agrees_with_a_search_of_every_change(
            mut changes in prop::collection::vec((0u64..12, 0u64..40, 0u64..24, any::<bool>()), 0..16),
        ) {
            changes.sort_by_key(|change| change.0);
            let mut index = Lifetimes::default();
            for (number, &(time, start, len, owned)) in changes.iter().enumerate() {
                index.insert(Span::sized(ProcessAddr(start), len), time, owned.then_some(number));
            }
            let truth = |addr: u64, time: u64| {
                let last = changes.iter().rposition(|&(since, start, len, _)| since <= time && (start..start + len).contains(&addr));
                last.filter(|&number| changes[number].3)
            };
            for (addr, time) in (0..66).flat_map(|addr| (0..13).map(move |time| (addr, time))) {
                let found = index.at(ProcessAddr(addr), time);
                prop_assert!(found.holds(ProcessAddr(addr), time));
                for addr in [found.span.start.0, addr, found.span.end.0 - 1] {
                    for time in [found.during.start, time, found.during.end - 1] {
                        prop_assert_eq!(found.owner, truth(addr, time));
                    }
                }
            }
        }
    }
}
