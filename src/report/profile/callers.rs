//! The callers in a profile that lack a proven name.

use super::{Profile, Weight};
use crate::base::reason::Reason;
use crate::base::text::percent;
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// The frames in user space that are not a sample's own. Each has the weight of its stack.
#[derive(Default)]
pub(crate) struct CallerTotals<'a> {
    all: Weight,
    /// Those that are in no known function, by reason, library and next step. The heaviest come first.
    pub unknown: Vec<(Reason, &'a str, &'a str, Weight)>,
    pub unproven: Weight,
    /// Those whose function has known bounds but no name.
    pub nameless: Weight,
}

impl<'a> CallerTotals<'a> {
    pub fn of(profile: &'a Profile, event: usize) -> Self {
        let mut totals = Self::default();
        if !profile.has_callers {
            return totals;
        }
        let mut unknown = BTreeMap::<_, Weight>::new();
        for (location, weight) in profile
            .locations
            .iter()
            .zip(weights_as_caller(profile, event))
        {
            if weight.samples == 0 || location.in_kernel || location.frame.inlined {
                continue;
            }
            totals.all += weight;
            if let Some(why) = &location.unknown {
                let cause = (why.reason, &*location.library, &*why.next_step);
                *unknown.entry(cause).or_default() += weight;
            }
            if location.is_unproven() {
                totals.unproven += weight;
            }
            if location.is_nameless {
                totals.nameless += weight;
            }
        }
        for ((reason, library, next_step), weight) in unknown {
            totals.unknown.push((reason, library, next_step, weight));
        }
        totals.unknown.sort_by_key(|(.., weight)| Reverse(*weight));
        totals
    }

    pub fn is_complete(&self) -> bool {
        self.unknown.is_empty() && self.unproven.samples == 0
    }

    /// The percentage that `part` is of all the callers.
    pub fn share(&self, part: Weight) -> f64 {
        percent(part.period, self.all.period)
    }
}

/// For each location, the sum of the stacks that have it as a caller.
fn weights_as_caller(profile: &Profile, event: usize) -> Vec<Weight> {
    let mut weights = vec![Weight::default(); profile.locations.len()];
    for stack in profile.stacks(event) {
        // The sample's own address has a frame for each function that is inlined there, and then one more.
        let from_own = stack
            .frames
            .iter()
            .skip_while(|&&id| profile.location(id).frame.inlined);
        for &id in from_own.skip(1) {
            weights[id as usize] += stack.weight;
        }
    }
    weights
}
