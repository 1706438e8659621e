//! Adds up the profiles of several recordings. The sum has each distinct stack once, however many recordings had it.

use super::stacks::{CONTEXT, FIRST_FRAME, StackSums};
use super::{EventTotal, FxIndexSet, Location, Profile, SampleContext, Weight};

#[derive(Default)]
pub(crate) struct ProfileSum {
    /// The first profile. From the second on, its stacks are in `all` and `picked`, and it has the totals.
    totals: Option<Profile>,
    all: StackTable,
    picked: Option<StackTable>,
    /// Whether a recording that has samples could not be placed by the wall clock.
    lacks_span: bool,
}

/// Stacks, with the tables that their words refer to.
#[derive(Default)]
struct StackTable {
    locations: FxIndexSet<Location>,
    contexts: FxIndexSet<SampleContext>,
    stacks: StackSums,
    events: Vec<EventTotal>,
    has_callers: bool,
    has_cuts: bool,
}

impl StackTable {
    /// The index of each of a recording's events, which is added if it is new.
    fn indexes_of(&mut self, events: &[EventTotal]) -> Vec<usize> {
        let mut indexes = Vec::new();
        for event in events {
            let known = self.same_event(event, events, &indexes);
            indexes.push(known.unwrap_or_else(|| self.add_event(event)));
        }
        indexes
    }

    /// The event of the same name, or else one that counts the same and that none of `siblings` has a claim to. Each
    /// version of perf adds other modifiers to a name, and a perf that is killed writes no names.
    fn same_event(
        &self,
        event: &EventTotal,
        siblings: &[EventTotal],
        taken: &[usize],
    ) -> Option<usize> {
        for (sibling, &index) in siblings.iter().zip(taken) {
            if sibling.name == event.name {
                return Some(index);
            }
        }
        let mut counts_the_same = None;
        for (index, known) in self.events.iter().enumerate() {
            if known.name == event.name {
                return Some(index);
            }
            let is_claimed =
                taken.contains(&index) || siblings.iter().any(|other| other.name == known.name);
            if event.generic_name.is_some()
                && event.generic_name == known.generic_name
                && !is_claimed
            {
                counts_the_same.get_or_insert(index);
            }
        }
        counts_the_same
    }

    fn add_event(&mut self, event: &EventTotal) -> usize {
        self.events.push(EventTotal {
            name: event.name.clone(),
            generic_name: event.generic_name.clone(),
            is_time: event.is_time,
            weight: Weight::default(),
            kept: Weight::default(),
        });
        self.events.len() - 1
    }

    /// Takes the stacks out of a profile. `events` has the index in this table of each of its events.
    fn add(&mut self, profile: &mut Profile, events: &[usize]) {
        self.has_callers |= profile.has_callers;
        self.has_cuts |= profile.has_cuts;
        for (event, &index) in profile.events.iter().zip(events) {
            self.events[index].weight += event.weight;
            self.events[index].kept += event.kept;
        }
        let mut contexts = Vec::new();
        for mut context in profile.contexts.drain(..) {
            context.event = events[context.event];
            contexts.push(self.contexts.insert_full(context).0 as u32);
        }
        let mut locations = Vec::new();
        for location in profile.locations.drain(..) {
            locations.push(self.locations.insert_full(location).0 as u32);
        }

        let mut words = Vec::new();
        for (own_words, weight) in std::mem::take(&mut profile.stacks).iter() {
            own_words.clone_into(&mut words);
            words[CONTEXT] = contexts[words[CONTEXT] as usize];
            for frame in &mut words[FIRST_FRAME..] {
                *frame = locations[*frame as usize];
            }
            self.stacks.add(&words, weight);
        }
    }

    fn into_profile(self, totals: Profile) -> Profile {
        Profile {
            events: self.events,
            locations: self.locations.into_iter().collect(),
            contexts: self.contexts.into_iter().collect(),
            stacks: self.stacks.stacks,
            has_callers: self.has_callers,
            has_cuts: self.has_cuts,
            ..totals
        }
    }
}

impl ProfileSum {
    pub fn add(&mut self, mut profile: Profile) {
        self.lacks_span |= profile.span.is_none() && !profile.contexts.is_empty();
        let Some(mut totals) = self.totals.take() else {
            self.totals = Some(profile);
            return;
        };
        if totals.recordings == 1 {
            self.take_stacks(&mut totals);
        }
        self.take_stacks(&mut profile);
        add_totals(&mut totals, profile);
        self.totals = Some(totals);
    }

    fn take_stacks(&mut self, profile: &mut Profile) {
        let events = self.all.indexes_of(&profile.events);
        self.all.add(profile, &events);
        if profile.picked.is_some() {
            self.picked.get_or_insert_default();
        }
        if let Some(picked) = &mut self.picked {
            // An event has the same index in both tables.
            for event in &self.all.events[picked.events.len()..] {
                picked.add_event(event);
            }
            picked.add(&mut profile.picked.take().unwrap_or_default(), &events);
        }
    }

    pub fn finish(self) -> Profile {
        let mut totals = self.totals.unwrap_or_default();
        if totals.recordings <= 1 {
            return totals;
        }
        if self.lacks_span {
            totals.span = None;
        }
        // The recordings of several hosts cover the same time.
        if let Some(span) = &totals.span {
            totals.started = span.start;
            totals.duration = totals.duration.min(span.end.saturating_sub(span.start));
        }
        totals.picked = self
            .picked
            .map(|picked| Box::new(picked.into_profile(Profile::default())));
        self.all.into_profile(totals)
    }
}

fn add_totals(totals: &mut Profile, more: Profile) {
    totals.recordings += more.recordings;
    totals.lost = totals.lost.saturating_add(more.lost);
    totals.started = totals.started.min(more.started);
    totals.duration = totals.duration.saturating_add(more.duration);
    totals.times = match (totals.times.take(), more.times) {
        (Some(one), Some(other)) => {
            Some(*one.start().min(other.start())..=*one.end().max(other.end()))
        }
        (one, other) => one.or(other),
    };
    totals.span = match (totals.span.take(), more.span) {
        (Some(one), Some(other)) => Some(one.start.min(other.start)..one.end.max(other.end)),
        (one, other) => one.or(other),
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    fn profile(event: &str, span: std::ops::Range<i64>, stacks: &[(&str, u64)]) -> Profile {
        let mut profile = Profile::of_stacks(stacks);
        profile.events[0].name = event.into();
        profile.recordings = 1;
        profile.duration = span.end - span.start;
        profile.span = Some(span);
        profile
    }

    /// Each of `names` is an event's name, and then its generic name if it has one.
    fn events(names: &[&str]) -> Vec<EventTotal> {
        let mut events = Vec::new();
        for names in names {
            let mut words = names.split(' ').map(String::from);
            events.push(EventTotal {
                name: words.next().unwrap(),
                generic_name: words.next(),
                is_time: false,
                weight: Weight::default(),
                kept: Weight::default(),
            });
        }
        events
    }

    #[test]
    fn an_event_is_known_by_its_name_or_else_by_what_it_counts() {
        for (second, indexes) in [
            (&["cycles:P cycles", "probe:f"][..], &[0, 1][..]),
            (&["cycles cycles"], &[0]),
            (&["cycles cycles", "cycles cycles"], &[0, 0]),
            (&["cycles:u cycles:u"], &[2]),
            (&["probe:g"], &[2]),
            (&["cycles cycles", "cycles:P cycles"], &[2, 0]),
            (&["cycles:p cycles", "cycles:pp cycles"], &[0, 2]),
        ] {
            let mut table = StackTable::default();
            table.indexes_of(&events(&["cycles:P cycles", "probe:f"]));
            assert_eq!(table.indexes_of(&events(second)), indexes, "{second:?}");
        }
    }

    #[test]
    fn equal_stacks_of_one_event_become_one() {
        let mut sum = ProfileSum::default();
        sum.add(profile(
            "cycles",
            10..20,
            &[("a;main;f", 1), ("a;main;g", 2)],
        ));
        sum.add(profile("cpu-clock", 0..5, &[("a;main;g", 4)]));
        sum.add(profile("cycles", 15..30, &[("a;main;g", 8), ("b;f", 16)]));
        let sum = sum.finish();

        let mut stacks = Vec::new();
        for stack in sum.all_stacks() {
            let event = &sum.events[stack.context.event].name;
            let leaf = sum.leaf(&stack).name();
            stacks.push(format!(
                "{event} {} {leaf} {}",
                stack.context.comm, stack.weight.samples
            ));
        }
        assert_eq!(
            stacks,
            [
                "cycles a f 1",
                "cycles a g 10",
                "cpu-clock a g 4",
                "cycles b f 16"
            ]
        );
        assert_eq!(sum.events[0].weight.samples, 27);
        assert_eq!(
            (sum.recordings, sum.span, sum.duration),
            (3, Some(0..30), 30)
        );
    }
}
