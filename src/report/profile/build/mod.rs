//! Makes a [`Profile`] from a recording.
//!
//! When the recording was opened, its samples were counted by thread and address. A report without callers can mostly
//! be made from those counts. Only the samples that the counts cannot stand for are read a second time. What such a
//! report says of the callers comes from the few samples that the session has picked.
//!
//! Either way, `describe` turns a sample into a stack. It gets the thread's name from `contexts`, and each frame's
//! location from `addresses`, which is a cache in front of `naming`.

mod addresses;
mod contexts;
mod counters;
mod depth;
mod describe;
mod naming;
mod recent;
mod timing;

use super::stacks::{self, StackAdder, StackList};
use super::times::Times;
use super::{EventTotal, Profile, Weight};
use crate::base::error::{Error, Result};
use crate::capture::evidence::kernel::Kernel;
use crate::capture::evidence::load_symbols_during;
use crate::perfdata::attr::{Event, field};
use crate::perfdata::recording::sample_counts::Unsteady;
use crate::perfdata::recording::{Recording, SampledMappings, Session};
use crate::resolve::Resolver;
use counters::CounterTotals;
pub(crate) use depth::{Depth, SourceLines};
use describe::SampleDescriber;
use std::ops::Range;
use std::ops::RangeInclusive;
use timing::{CoveredTime, sample_times};

/// The profile of the samples within the `wanted` times and the `span` by the wall clock, as far as those are given.
pub(crate) fn build(
    recording: &Recording,
    resolver: &Resolver<'_>,
    kernel: &Kernel<'_>,
    mut depth: Depth,
    wanted: Option<&Times>,
    span: Option<&Range<i64>>,
) -> Result<Profile> {
    let session = &resolver.session;
    let events = &session.facts.events.list;
    let times = sample_times(session);
    let mut wanted_ranges = match (wanted, &times) {
        (Some(wanted), Some(all)) => Some(wanted.within(all)),
        (Some(_), None) if session.samples > 0 => return Err(no_timestamps(recording)),
        _ => None,
    };
    let wall_offset = resolver.wall_offset();
    if let (Some(span), Some(offset), Some(all)) = (span, wall_offset, &times) {
        wanted_ranges = timing::within_span(wanted_ranges, all, span, offset);
    }
    let has_callers = events.iter().any(Event::has_callers);
    depth.callers = depth.callers && has_callers;
    // The counts have no stacks, no time for each sample, and no values of a group's other members.
    let needs_every_sample = depth.callers
        || wanted_ranges.is_some()
        || events.iter().any(|event| event.has(field::READ));

    let mut builder = ProfileBuilder::new(resolver, kernel, depth, wanted_ranges.clone());
    load_symbols(resolver, kernel);
    let (read, stacks) = stacks::add_up(|adder| {
        let remaining = if needs_every_sample {
            Unsteady::All
        } else {
            builder.add_counts(adder)
        };
        if remaining.is_none() {
            return Ok(());
        }
        builder.add_samples(recording, &remaining, adder)
    });
    read?;
    let covered = builder.covered_time();
    let mut profile = builder.finish(stacks);
    profile.duration = covered.duration;
    if let Some(offset) = wall_offset
        && let Some(time) = &covered.time
    {
        profile.span = Some(time.start.saturating_add(offset)..time.end.saturating_add(offset));
    }
    profile.started = match &profile.span {
        Some(span) => span.start,
        None => session.written.saturating_sub(covered.before_end),
    };

    if has_callers && !depth.callers {
        let depth = Depth {
            callers: true,
            inlined: false,
            lines: SourceLines::None,
            ..depth
        };
        let mut builder = ProfileBuilder::new(resolver, kernel, depth, wanted_ranges);
        let ((), stacks) = stacks::add_up(|adder| builder.add_picks(adder));
        profile.picked = Some(Box::new(builder.finish(stacks)));
    }
    Ok(profile)
}

fn no_timestamps(recording: &Recording) -> Error {
    let name = &recording.name;
    Error::new(format!("--time needs timestamps, and {name} has none"))
        .help("record with `perf record --timestamp`")
}

/// If each table is read at its first use, the reports of the benchmark's real programs take 1.3 times as long.
fn load_symbols(resolver: &Resolver<'_>, kernel: &Kernel<'_>) {
    let sampled = SampledMappings::of(&resolver.session);
    load_symbols_during(resolver, &sampled, || {
        if sampled.has_kernel {
            kernel.load();
        }
    });
}

struct ProfileBuilder<'a> {
    session: &'a Session,
    has_callers: bool,
    /// The times that `--time` has chosen, if it was given.
    wanted_ranges: Option<Vec<RangeInclusive<u64>>>,
    describer: SampleDescriber<'a>,
    /// The sum so far for each event.
    weights: Vec<Weight>,
}

impl<'a> ProfileBuilder<'a> {
    fn new(
        resolver: &'a Resolver<'a>,
        kernel: &'a Kernel<'a>,
        depth: Depth,
        wanted_ranges: Option<Vec<RangeInclusive<u64>>>,
    ) -> Self {
        let session = &resolver.session;
        Self {
            session,
            has_callers: depth.callers,
            wanted_ranges,
            describer: SampleDescriber::new(resolver, kernel, depth),
            weights: vec![Weight::default(); session.facts.events.list.len()],
        }
    }

    /// Adds each count whose samples all have the same stack. Returns the samples that are left.
    fn add_counts(&mut self, adder: &mut StackAdder) -> Unsteady {
        self.session.sample_counts.take_steady(|key, count| {
            if !self.describer.is_steady(key, count) {
                return false;
            }
            let weight = Weight {
                period: count.period,
                samples: count.samples,
            };
            self.weights[key.event as usize] += weight;
            adder.add(weight, |words| {
                self.describer.append_leaf(key, count.first, words);
            });
            true
        })
    }

    /// Reads the recording again, and adds the `remaining` samples one by one.
    fn add_samples(
        &mut self,
        recording: &Recording,
        remaining: &Unsteady,
        adder: &mut StackAdder,
    ) -> Result<()> {
        let session = self.session;
        let mut counters = CounterTotals::default();
        recording.for_each_sample(session, "resolving", |sample, _| {
            // A sample that is left out still moves the counters on, so it is not skipped any earlier.
            counters.for_each_event(sample, &session.facts.events, |event, period| {
                if self.is_wanted_time(sample.time) && remaining.has(sample) {
                    let weight = Weight { period, samples: 1 };
                    self.weights[event] += weight;
                    adder.add(weight, |words| {
                        self.describer.append_stack(sample, event, words)
                    });
                }
            });
        })
    }

    /// Adds the few samples whose stacks stand for all.
    fn add_picks(&mut self, adder: &mut StackAdder) {
        let session = self.session;
        for picked in session.picks.samples() {
            let sample = picked.borrow(&session.facts.events);
            if !self.is_wanted_time(sample.time) {
                continue;
            }
            let samples = session.picks.weight();
            let weight = Weight {
                period: sample.period.max(1).saturating_mul(samples),
                samples,
            };
            self.weights[sample.event] += weight;
            adder.add(weight, |words| {
                self.describer.append_stack(&sample, sample.event, words)
            });
        }
    }

    fn finish(self, stacks: StackList) -> Profile {
        let session = self.session;
        let timeline = &session.timeline;
        Profile {
            events: self.event_totals(),
            locations: self.describer.addresses.into_locations(),
            contexts: self.describer.contexts.into_contexts(),
            stacks,
            has_callers: self.has_callers,
            picked: None,
            has_cuts: self.describer.has_cuts,
            // Newer perf repeats at the end, as lost samples, what the kernel reported as lost records.
            lost: timeline.losses.count(),
            times: sample_times(session),
            recordings: 1,
            ..Profile::default()
        }
    }

    #[inline]
    fn is_wanted_time(&self, time: u64) -> bool {
        match &self.wanted_ranges {
            Some(ranges) => ranges.iter().any(|range| range.contains(&time)),
            None => true,
        }
    }

    fn covered_time(&self) -> CoveredTime {
        let (first, last) = self.session.window.unwrap_or_default();
        match &self.wanted_ranges {
            Some(ranges) => CoveredTime::of(ranges, first, last),
            None => CoveredTime::of(&[first..=last], first, last),
        }
    }

    fn event_totals(&self) -> Vec<EventTotal> {
        let events = &self.session.facts.events;
        let mut weights = vec![Weight::default(); events.list.len()];
        for (index, &weight) in self.weights.iter().enumerate() {
            if weight.samples > 0 {
                weights[events.first_namesake(index)] += weight;
            }
        }
        let mut totals = Vec::new();
        for (event, weight) in events.list.iter().zip(weights) {
            totals.push(EventTotal {
                name: event.name.clone(),
                generic_name: event.generic_name.clone(),
                is_time: event.is_time,
                weight,
                kept: weight,
            });
        }
        totals
    }
}
