//! A recording's samples, added up by stack.
//!
//! A [`Profile`] holds each distinct stack once, so its size does not grow with the number of samples. A
//! [`WeightedStack`] has a [`SampleContext`] that says who was running, a [`Location`] for each frame, and a
//! [`Weight`] that says how much was sampled there. If its outer callers are missing, a [`Cut`] says why.
//!
//! - [`build`] makes a profile from a recording, and a [`ProfileSum`] makes one of several.
//! - [`times`] and [`filter`] choose the samples that the user has asked for.

pub(crate) mod build;
mod callers;
mod context;
pub(crate) mod filter;
mod location;
mod stacks;
mod sum;
pub(crate) mod times;
mod weight;

use crate::base::reason::Reason;
use crate::base::text::percent;
pub(crate) use crate::unwind::Cut;
pub(crate) use callers::CallerTotals;
pub(crate) use context::SampleContext;
pub(crate) use location::{Location, LocationId};
use stacks::StackList;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;
use std::ops::RangeInclusive;
pub(crate) use sum::ProfileSum;
pub(crate) use weight::Weight;

/// A set that numbers its values in the order in which they were first inserted.
pub(crate) type FxIndexSet<T> = indexmap::IndexSet<T, rustc_hash::FxBuildHasher>;

#[derive(Default)]
pub(crate) struct Profile {
    /// The recording's events. Wherever a function takes an `event`, that is an index into this list.
    pub events: Vec<EventTotal>,
    pub locations: Vec<Location>,
    pub contexts: Vec<SampleContext>,
    stacks: StackList,
    /// Whether the stacks go beyond the function that was running.
    pub has_callers: bool,
    /// If the recording has callers that were not asked for, a profile with them, of only a few of its samples.
    picked: Option<Box<Profile>>,
    /// Whether any stack is cut. If none is, [`Self::cuts`] need not go through them.
    has_cuts: bool,
    /// How many samples or records the kernel has dropped.
    pub lost: u64,
    /// The times of the recording's first and last samples, if it has timestamps.
    pub times: Option<RangeInclusive<u64>>,
    /// When the profiled time starts, in nanoseconds since the epoch.
    pub started: i64,
    /// How long the profiled time is, in nanoseconds.
    pub duration: i64,
    /// The profiled time in nanoseconds since the epoch, if each recording's clock can be related to the wall clock.
    pub span: Option<Range<i64>>,
    /// How many recordings it is the sum of.
    pub recordings: usize,
}

/// An event, such as `cycles`, and how much of it was sampled.
pub(crate) struct EventTotal {
    pub name: String,
    /// What it counts, in the same words in every recording, if it is a generic event.
    pub generic_name: Option<String>,
    /// Whether its period is in nanoseconds.
    pub is_time: bool,
    /// The samples within `--time`, before any other filter.
    pub weight: Weight,
    /// What the other filters leave of that.
    pub kept: Weight,
}

impl EventTotal {
    /// The percentage that `part` is of the event's whole period before the filters.
    pub fn share(&self, part: Weight) -> f64 {
        percent(part.period, self.weight.period)
    }
}

/// One distinct stack, with the sum of its samples.
pub(crate) struct WeightedStack<'a> {
    pub context: &'a SampleContext,
    /// The index of `context` in [`Profile::contexts`].
    pub context_id: usize,
    /// The innermost frame comes first. There is always at least one.
    pub frames: &'a [LocationId],
    /// Why the outer callers are missing, if they are.
    pub cut: Option<Cut>,
    pub weight: Weight,
}

/// The stacks that are cut for the same cause.
pub(crate) struct CutTotal<'a> {
    pub cut: Cut,
    /// The library in which they end, if its code is to blame.
    pub library: Option<&'a str>,
    pub weight: Weight,
}

impl Profile {
    pub fn stacks(&self, event: usize) -> impl Iterator<Item = WeightedStack<'_>> {
        self.all_stacks()
            .filter(move |stack| stack.context.event == event)
    }

    fn all_stacks(&self) -> impl Iterator<Item = WeightedStack<'_>> {
        self.stacks.iter().map(|(words, weight)| {
            let context_id = words[stacks::CONTEXT] as usize;
            WeightedStack {
                context: &self.contexts[context_id],
                context_id,
                cut: Cut::from_number(words[stacks::CUT]),
                frames: &words[stacks::FIRST_FRAME..],
                weight,
            }
        })
    }

    pub fn location(&self, id: LocationId) -> &Location {
        &self.locations[id as usize]
    }

    /// The function that was running.
    pub fn leaf(&self, stack: &WeightedStack<'_>) -> &Location {
        self.location(stack.frames[0])
    }

    /// The profile that tells about the callers and the cuts. It may have only a few of the samples.
    pub fn with_callers(&self) -> &Self {
        self.picked.as_deref().unwrap_or(self)
    }

    /// Whether every sample of an event has a proven name, and every caller in user space.
    pub fn is_complete(&self, event: usize) -> bool {
        self.unknown(event).is_empty()
            && self.unproven(event).samples == 0
            && CallerTotals::of(self.with_callers(), event).is_complete()
    }

    /// The samples whose own function has a name that is not proven.
    pub fn unproven(&self, event: usize) -> Weight {
        self.weight_where_leaf(event, Location::is_unproven)
    }

    /// The samples whose binary was found but has no name for them, by library. The heaviest come first.
    pub fn nameless(&self, event: usize) -> Vec<(&str, Weight)> {
        let mut sums = BTreeMap::<&str, Weight>::new();
        for stack in self.stacks(event) {
            let leaf = self.leaf(&stack);
            if leaf.lacks_symbol() {
                *sums.entry(&leaf.library).or_default() += stack.weight;
            }
        }
        let mut totals = Vec::from_iter(sums);
        totals.sort_by_key(|(_, weight)| Reverse(*weight));
        totals
    }

    fn weight_where_leaf(&self, event: usize, is_counted: impl Fn(&Location) -> bool) -> Weight {
        let mut sum = Weight::default();
        for stack in self.stacks(event) {
            if is_counted(self.leaf(&stack)) {
                sum += stack.weight;
            }
        }
        sum
    }

    /// The samples that are in no known function, by reason, library and next step. The heaviest come first.
    pub fn unknown(&self, event: usize) -> Vec<(Reason, &str, &str, Weight)> {
        let mut sums = BTreeMap::<_, Weight>::new();
        for stack in self.stacks(event) {
            let leaf = self.leaf(&stack);
            if let Some(unknown) = &leaf.unknown {
                let key = (unknown.reason, &*leaf.library, &*unknown.next_step);
                *sums.entry(key).or_default() += stack.weight;
            }
        }
        let mut totals = Vec::new();
        for ((reason, library, next_step), weight) in sums {
            totals.push((reason, library, next_step, weight));
        }
        totals.sort_by_key(|(.., weight)| Reverse(*weight));
        totals
    }

    /// The stacks that are cut, by cause. The heaviest come first.
    pub fn cuts(&self, event: usize) -> Vec<CutTotal<'_>> {
        if !self.has_cuts {
            return Vec::new();
        }
        let mut sums = BTreeMap::<_, Weight>::new();
        for stack in self.stacks(event) {
            let Some(cut) = stack.cut else {
                continue;
            };
            let library = match stack.frames.last() {
                Some(&last) if cut.is_caused_by_code() => Some(&*self.location(last).library),
                _ => None,
            };
            *sums.entry((cut, library)).or_default() += stack.weight;
        }
        let mut totals = Vec::new();
        for ((cut, library), weight) in sums {
            totals.push(CutTotal {
                cut,
                library,
                weight,
            });
        }
        totals.sort_by_key(|total| Reverse(total.weight));
        totals
    }

    /// Drops each stack whose flag in `kept` is false. The flags are in the order of [`Self::all_stacks`].
    fn retain(&mut self, kept: &[bool]) {
        self.stacks.retain(kept);
        for event in &mut self.events {
            event.kept = Weight::default();
        }
        for (words, weight) in self.stacks.iter() {
            let context = &self.contexts[words[stacks::CONTEXT] as usize];
            self.events[context.event].kept += weight;
        }
    }
}

#[cfg(test)]
impl Profile {
    /// A profile of one event in the program `/bin/app`. Each stack is a line of folded stacks without its count,
    /// such as `comm;main;leaf`, and a number of samples.
    pub fn of_stacks(lines: &[(&str, u64)]) -> Self {
        let mut locations = FxIndexSet::default();
        let mut contexts = FxIndexSet::default();
        let mut total = Weight::default();
        let ((), stacks) = stacks::add_up(|adder| {
            for &(line, samples) in lines {
                let (comm, functions) = line.split_once(';').unwrap();
                let (context, _) = contexts.insert_full(SampleContext {
                    event: 0,
                    pid: 7,
                    tid: None,
                    comm: comm.into(),
                    program: None,
                    container: None,
                });
                let mut words = vec![context as u32, stacks::NOT_CUT];
                for function in functions.rsplit(';') {
                    words.push(locations.insert_full(Location::in_app(function)).0 as u32);
                }
                let weight = Weight {
                    period: samples,
                    samples,
                };
                total += weight;
                adder.add(weight, |batch| batch.extend(words));
            }
        });
        Self {
            events: vec![EventTotal {
                name: "cycles".into(),
                generic_name: None,
                is_time: false,
                weight: total,
                kept: total,
            }],
            locations: locations.into_iter().collect(),
            contexts: contexts.into_iter().collect(),
            stacks,
            has_callers: true,
            ..Self::default()
        }
    }
}
