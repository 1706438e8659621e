//! Code has a lifetime: this owner, at this range, from this time until that one.

use crate::addr::{ProcessAddr, Span, SpanMap};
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

    /// Keeps the addresses and times that `other` has too.
    pub fn narrow<U>(&mut self, other: &Lifetime<U>) {
        self.span = self.span.intersect(other.span).unwrap_or_default();
        self.during = self.during.start.max(other.during.start)..self.during.end.min(other.during.end);
    }
}

/// Answers "what was here then" in logarithmic time.
///
/// A lifetime that has ended is filed under the roundest address in its range. Those under one
/// address follow each other in time, and any address has at most 64 rounder ones to try.
#[derive(Clone)]
pub(crate) struct Lifetimes<T> {
    /// Each owner, and since when. It covers every address.
    current: SpanMap<ProcessAddr, (Option<T>, u64)>,
    ended: BTreeMap<(u64, u64), Lifetime<T>>,
    /// The lowest set bit of each address in `ended`.
    roundness: u64,
}

impl<T: Copy> Default for Lifetimes<T> {
    fn default() -> Self {
        let mut current = SpanMap::default();
        current.insert(Span::sized(ProcessAddr(0), u64::MAX), (None, 0));
        Self { current, ended: BTreeMap::new(), roundness: 0 }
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
                self.ended.insert((key, since), Lifetime { owner, span, during: since..time });
            }
        }
    }

    /// The latest owners within `span`, each with its whole range.
    pub fn latest(&self, span: Span<ProcessAddr>) -> impl Iterator<Item = (Span<ProcessAddr>, T)> {
        self.current.within(span).filter_map(|(span, (owner, _))| Some((span, owner?)))
    }

    pub fn at(&self, addr: ProcessAddr, time: u64) -> Lifetime<T> {
        if let Some((span, (owner, since))) = self.current.get(addr)
            && since <= time
        {
            return Lifetime { owner, span, during: since..u64::MAX };
        }
        let filed_under = |bit: u32| {
            let key = (addr.0.wrapping_add(1) >> bit | 1) << bit;
            let (_, found) = self.ended.range((key, 0)..=(key, time)).next_back()?;
            found.holds(addr, time).then(|| found.clone())
        };
        let found = (0..64).filter(|bit| self.roundness >> bit & 1 != 0).find_map(filed_under);
        found.unwrap_or(Lifetime { owner: None, span: Span::sized(addr, 1), during: time..time.saturating_add(1) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::fuzzing::seeded())]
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
