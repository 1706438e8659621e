//! Whether a JIT replaces its code soon after making it.
//!
//! A map has no times, so a sample in a reused address has no name from one poll to the next. That is little for a
//! function that has lived for seconds. Only code that lives for less makes frequent polls worth their cost.

use crate::base::addr::{ProcessAddr, Span};
use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

/// Code that is replaced within this time is short-lived.
pub(crate) const SHORT_LIFE: Duration = Duration::from_secs(1);
/// A JIT that has had such code is expected to have more for this long.
const MEMORY: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Turnover {
    /// The end of each young function, by its start.
    young: BTreeMap<ProcessAddr, ProcessAddr>,
    /// When each of those was listed, oldest first.
    listed: VecDeque<(Instant, ProcessAddr)>,
    last_replacement: Option<Instant>,
}

impl Turnover {
    /// Takes in the functions that a map has just gained.
    pub fn add(&mut self, functions: impl Iterator<Item = Span<ProcessAddr>>, now: Instant) {
        while let Some(&(listed, start)) = self.listed.front()
            && listed + SHORT_LIFE <= now
        {
            self.listed.pop_front();
            self.young.remove(&start);
        }
        for function in functions {
            let previous = self.young.range(..function.end).next_back();
            if previous.is_some_and(|(_, &end)| end > function.start) {
                self.last_replacement = Some(now);
            }
            self.young.insert(function.start, function.end);
            self.listed.push_back((now, function.start));
        }
    }

    pub fn is_quick(&self, now: Instant) -> bool {
        self.last_replacement
            .is_some_and(|time| now < time + MEMORY)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_reuse_of_a_young_function_s_address_counts_and_only_for_a_while() {
        let function = |start| [Span::sized(ProcessAddr(start), 16)].into_iter();
        let start = Instant::now();
        for (second, after_milliseconds, is_quick) in [
            (0x100, 10, true),
            (0x108, 999, true),
            (0xf8, 10, true),
            (0x110, 10, false),
            (0xf0, 10, false),
            (0x100, 1000, false),
        ] {
            let mut turnover = Turnover::default();
            let later = start + Duration::from_millis(after_milliseconds);
            turnover.add(function(0x100), start);
            turnover.add(function(second), later);
            assert_eq!(turnover.is_quick(later), is_quick, "{second:x}");
            assert!(!turnover.is_quick(later + MEMORY));
        }
    }
}
