//! How soon a JIT replaces the code that it makes, and so how often its map must be polled.
//!
//! A map has no times, so a sample in a reused address has no name from one poll to the next. That is little for a
//! function that has lived a hundred times as long. Each poll is a wake-up, so a sidecar makes no more than that takes.

use crate::base::addr::{ProcessAddr, Span};
use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

pub(crate) const QUICK_POLL: Duration = Duration::from_millis(1);
const USUAL_POLL: Duration = Duration::from_millis(10);
const SLOW_POLL: Duration = Duration::from_millis(100);

/// Code that is replaced within this time needs the quick poll.
const SHORT_LIFE: Duration = Duration::from_secs(1);
/// A JIT that has had such code is expected to have more for this long.
const MEMORY: Duration = Duration::from_secs(10);
/// For code that lives this long, the slow poll is enough.
const LONG_LIFE: Duration = Duration::from_secs(10);
/// A JIT gets the slow poll once it has listed this many functions in a row that replace no younger code.
const LASTING_FUNCTIONS: u64 = 500;

#[derive(Default)]
pub(super) struct Turnover {
    /// The end of each function that is younger than [`LONG_LIFE`], and when it was listed, by its start.
    young: BTreeMap<ProcessAddr, (ProcessAddr, Instant)>,
    /// The same functions, oldest first.
    listed: VecDeque<(Instant, ProcessAddr)>,
    last_short_life: Option<Instant>,
    listed_since_replacement: u64,
}

impl Turnover {
    /// Takes in the functions that a map has just gained.
    pub fn add(&mut self, functions: impl Iterator<Item = Span<ProcessAddr>>, now: Instant) {
        while let Some(&(listed, start)) = self.listed.front()
            && listed + LONG_LIFE <= now
        {
            self.listed.pop_front();
            if self
                .young
                .get(&start)
                .is_some_and(|&(_, latest)| latest == listed)
            {
                self.young.remove(&start);
            }
        }
        for function in functions {
            self.listed_since_replacement += 1;
            if let Some((_, &(end, listed))) = self.young.range(..function.end).next_back()
                && end > function.start
            {
                self.listed_since_replacement = 0;
                if now < listed + SHORT_LIFE {
                    self.last_short_life = Some(now);
                }
            }
            self.young.insert(function.start, (function.end, now));
            self.listed.push_back((now, function.start));
        }
    }

    pub fn poll_interval(&self, now: Instant) -> Duration {
        if self.last_short_life.is_some_and(|time| now < time + MEMORY) {
            QUICK_POLL
        } else if self.listed_since_replacement < LASTING_FUNCTIONS {
            USUAL_POLL
        } else {
            SLOW_POLL
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn functions(start: u64, count: u64) -> impl Iterator<Item = Span<ProcessAddr>> {
        (0..count).map(move |index| Span::sized(ProcessAddr(start + 16 * index), 16))
    }

    #[test]
    fn the_younger_the_code_that_is_replaced_the_sooner_the_next_poll() {
        let start = Instant::now();
        for (earlier, next, after_milliseconds, interval) in [
            (1, 0x100, 10, QUICK_POLL),
            (1, 0x108, 999, QUICK_POLL),
            (1, 0xf8, 10, QUICK_POLL),
            (1, 0x110, 10, USUAL_POLL),
            (1, 0xf0, 10, USUAL_POLL),
            (1, 0x100, 1000, USUAL_POLL),
            (LASTING_FUNCTIONS, 0xf0, 10, SLOW_POLL),
            (LASTING_FUNCTIONS, 0x100, 10, QUICK_POLL),
            (LASTING_FUNCTIONS, 0x100, 9999, USUAL_POLL),
            (LASTING_FUNCTIONS, 0x100, 10_000, SLOW_POLL),
        ] {
            let mut turnover = Turnover::default();
            let later = start + Duration::from_millis(after_milliseconds);
            turnover.add(functions(0x100, earlier), start);
            turnover.add(functions(next, 1), later);
            assert_eq!(turnover.poll_interval(later), interval, "{next:x}");
            assert_ne!(turnover.poll_interval(later + MEMORY), QUICK_POLL);
        }
    }
}
