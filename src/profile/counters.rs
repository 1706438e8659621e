//! What a sample counts for: its own event, or each member of a group that was read with it.

use crate::id::Pid;
use crate::perfdata::attr::Events;
use crate::perfdata::sample::Sample;
use rustc_hash::FxHashMap;

/// The latest total of each counter.
#[derive(Default)]
pub(super) struct Counters(FxHashMap<(u64, Option<Pid>), u64>);

impl Counters {
    /// Gives `each` an event and a period. As in perf, a counter that has not moved has no sample.
    #[inline]
    pub fn split(&mut self, sample: &Sample<'_>, events: &Events, mut each: impl FnMut(usize, u64)) {
        let Some(counters) = sample.counters() else { return each(sample.event, sample.period.max(1)) };
        let thread = events.list[sample.event].is_inherited.then_some(sample.tid);
        for (id, total) in counters {
            let Some(event) = events.with_id(id) else { continue };
            let before = self.0.insert((id, thread), total).unwrap_or(0);
            // A new thread with an old tid starts from nothing.
            match total.checked_sub(before).unwrap_or(total) {
                0 => {}
                period => each(event, period),
            }
        }
    }
}
