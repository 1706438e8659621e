//! Works out which events a sample counts for.
//!
//! Most samples count for their own event. One of a group such as `{cycles,instructions}:S` has the running total of
//! each member instead, and counts for each by as much as that total has grown.

use crate::base::id::Pid;
use crate::perfdata::attr::Events;
use crate::perfdata::sample::Sample;
use rustc_hash::FxHashMap;

#[derive(Default)]
pub(super) struct CounterTotals {
    /// The latest total, by the counter's ID. An inherited counter has a total for each thread.
    latest: FxHashMap<(u64, Option<Pid>), u64>,
}

impl CounterTotals {
    /// Calls `each` with every event that the sample counts for, and the period.
    #[inline]
    pub fn for_each_event(
        &mut self,
        sample: &Sample<'_>,
        events: &Events,
        mut each: impl FnMut(usize, u64),
    ) {
        let Some(counters) = sample.counters() else {
            each(sample.event, sample.period.max(1));
            return;
        };
        let thread = events.list[sample.event].is_inherited.then_some(sample.tid);
        for (id, total) in counters {
            let Some(event) = events.with_id(id) else {
                continue;
            };
            let before = self.latest.insert((id, thread), total).unwrap_or(0);
            // A total that has shrunk is that of a new thread with an old tid, which has started from nothing.
            let period = total.checked_sub(before).unwrap_or(total);
            // As in perf, a counter that has not moved has no sample.
            if period != 0 {
                each(event, period);
            }
        }
    }
}
