//! Chooses the samples that a report shows, and warns of a filter that matches none.

use super::{Profile, WeightedStack};
use crate::base::error::Error;
use crate::base::id::{Container, Pid};
use crate::base::text::count;
use crate::proc::wanted::WantedContainers;
use regex_lite::Regex;
use rustc_hash::FxHashMap;
use std::fmt::Display;

/// The values of the filtering flags. A sample is kept if it passes each list that is not empty.
#[derive(Default)]
pub(crate) struct Filter {
    pub comms: Vec<String>,
    pub pids: Vec<Pid>,
    pub tids: Vec<Pid>,
    pub wanted: WantedContainers,
    pub libraries: Vec<String>,
    pub symbols: Vec<String>,
    /// A stack passes if any of its frames matches one of these.
    pub focus: Vec<Regex>,
    /// A stack passes if none of its frames matches one of these.
    pub ignore: Vec<Regex>,
}

impl Filter {
    /// Whether it looks at more than the function that was running.
    pub fn needs_callers(&self) -> bool {
        !self.focus.is_empty() || !self.ignore.is_empty()
    }

    /// Drops the stacks that do not pass from the profile of the recording `name`, and returns the warnings.
    pub fn apply(&self, profile: &mut Profile, name: &str) -> Vec<Error> {
        if let Some(picked) = &mut profile.picked {
            // It lacks most samples, so a filter that matches none there is no mistake.
            self.apply(picked, name);
        }
        let conditions = self.conditions(profile);
        let has_no_filter = conditions.is_empty() && self.wanted.is_empty();
        if has_no_filter || profile.stacks.is_empty() {
            return Vec::new();
        }
        let containers: Vec<_> = profile
            .contexts
            .iter()
            .filter_map(|context| context.container.clone())
            .collect();
        let wanted_containers = self.wanted.among(&containers);

        let mut kept = Vec::new();
        for stack in profile.all_stacks() {
            let is_wanted = self.wanted.is_empty() || is_in_one_of(&wanted_containers, &stack);
            kept.push(
                is_wanted
                    && conditions
                        .iter()
                        .all(|condition| condition.passes(profile, &stack)),
            );
        }

        let mut warnings = Vec::new();
        for condition in &conditions {
            condition.warn_of_unmatched_values(profile, name, &mut warnings);
        }
        if let Err(warning) = self.wanted.check_found(&containers, "in the recording") {
            warnings.push(warning);
        }
        if warnings.is_empty() && !kept.contains(&true) {
            let warning = Error::new(format!("the filters leave no sample of {name}"));
            warnings.push(warning.help("leave one of them out"));
        }
        profile.retain(&kept);
        warnings
    }

    /// One condition for each flag that was given.
    fn conditions(&self, profile: &Profile) -> Vec<FilterCondition<'_>> {
        let mut conditions = vec![
            FilterCondition::new(FilterFlag::Comms, &self.comms, |comm| {
                StackMatcher::Comm(comm)
            }),
            FilterCondition::new(FilterFlag::Pid, &self.pids, |&pid| StackMatcher::Pid(pid)),
            FilterCondition::new(FilterFlag::Tid, &self.tids, |&tid| StackMatcher::Tid(tid)),
            FilterCondition::new(FilterFlag::Dsos, &self.libraries, |name| {
                StackMatcher::Library(name)
            }),
            FilterCondition::new(FilterFlag::Symbols, &self.symbols, |name| {
                StackMatcher::Symbol(name)
            }),
            FilterCondition::new(FilterFlag::Focus, &self.focus, |regex| {
                StackMatcher::any_frame(profile, regex)
            }),
            FilterCondition::new(FilterFlag::Ignore, &self.ignore, |regex| {
                StackMatcher::any_frame(profile, regex)
            }),
        ];
        conditions.retain(|condition| !condition.values.is_empty());
        conditions
    }
}

fn is_in_one_of(containers: &[&Container], stack: &WeightedStack<'_>) -> bool {
    match &stack.context.container {
        Some(container) => containers.contains(&container),
        None => false,
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum FilterFlag {
    Comms,
    Pid,
    Tid,
    Dsos,
    Symbols,
    Focus,
    Ignore,
}

impl FilterFlag {
    fn name(self) -> &'static str {
        match self {
            Self::Comms => "--comms",
            Self::Pid => "--pid",
            Self::Tid => "--tid",
            Self::Dsos => "--dsos",
            Self::Symbols => "--symbols",
            Self::Focus => "--focus",
            Self::Ignore => "--ignore",
        }
    }

    /// What a stack has that this flag could match.
    fn value_in(self, profile: &Profile, stack: &WeightedStack<'_>) -> String {
        let context = stack.context;
        match self {
            Self::Comms => context.comm.clone(),
            Self::Pid => format!("{} ({})", context.pid as i32, context.comm),
            Self::Tid => format!("{} ({})", context.tid.unwrap_or(0) as i32, context.comm),
            Self::Dsos => profile.leaf(stack).library_name().into(),
            Self::Symbols | Self::Focus | Self::Ignore => profile.leaf(stack).name(),
        }
    }

    /// Adds to a warning the values that the profile does have, those with the most samples first.
    fn list_values(self, profile: &Profile, mut warning: Error) -> Error {
        const MOST_LISTED: usize = 10;
        let mut sums = FxHashMap::<_, u64>::default();
        for stack in profile.all_stacks() {
            *sums.entry(self.value_in(profile, &stack)).or_default() += stack.weight.samples;
        }
        let mut values: Vec<_> = sums.into_iter().collect();
        values.sort_by(|(a, a_samples), (b, b_samples)| {
            b_samples.cmp(a_samples).then_with(|| a.cmp(b))
        });
        for (value, samples) in values.iter().take(MOST_LISTED) {
            warning = warning.detail(format!("{value}: {}", count(*samples, "sample")));
        }
        if values.len() > MOST_LISTED {
            warning = warning.detail(format!("and {} more", values.len() - MOST_LISTED));
        }
        warning
    }
}

/// One flag with all of its values.
struct FilterCondition<'a> {
    flag: FilterFlag,
    values: Vec<FilterValue<'a>>,
}

struct FilterValue<'a> {
    /// The value as the user gave it.
    text: String,
    matcher: StackMatcher<'a>,
}

impl<'a> FilterCondition<'a> {
    fn new<T: Display>(
        flag: FilterFlag,
        given: &'a [T],
        matcher_for: impl Fn(&'a T) -> StackMatcher<'a>,
    ) -> Self {
        let mut values = Vec::new();
        for value in given {
            values.push(FilterValue {
                text: value.to_string(),
                matcher: matcher_for(value),
            });
        }
        Self { flag, values }
    }

    fn passes(&self, profile: &Profile, stack: &WeightedStack<'_>) -> bool {
        let is_match = self
            .values
            .iter()
            .any(|value| value.matcher.matches(profile, stack));
        match self.flag {
            FilterFlag::Ignore => !is_match,
            _ => is_match,
        }
    }

    fn warn_of_unmatched_values(&self, profile: &Profile, name: &str, warnings: &mut Vec<Error>) {
        for FilterValue { text, matcher } in &self.values {
            if profile
                .all_stacks()
                .any(|stack| matcher.matches(profile, &stack))
            {
                continue;
            }
            let flag = self.flag.name();
            let warning = Error::new(format!(
                "{flag} {text} matches no sample in {name}; it has:"
            ));
            warnings.push(self.flag.list_values(profile, warning));
        }
    }
}

enum StackMatcher<'a> {
    Comm(&'a str),
    Pid(Pid),
    Tid(Pid),
    Library(&'a str),
    Symbol(&'a str),
    /// Whether each of the profile's locations matches a regular expression.
    AnyFrame(Vec<bool>),
}

impl StackMatcher<'_> {
    fn any_frame(profile: &Profile, regex: &Regex) -> Self {
        let locations = profile.locations.iter();
        Self::AnyFrame(
            locations
                .map(|location| regex.is_match(&location.name()))
                .collect(),
        )
    }

    fn matches(&self, profile: &Profile, stack: &WeightedStack<'_>) -> bool {
        match self {
            Self::Comm(list) => is_listed(list, &stack.context.comm),
            Self::Pid(pid) => stack.context.pid == *pid,
            Self::Tid(tid) => stack.context.tid == Some(*tid),
            Self::Library(list) => {
                let leaf = profile.leaf(stack);
                is_listed(list, leaf.library_name()) || is_listed(list, &leaf.library)
            }
            Self::Symbol(list) => is_listed(list, &profile.leaf(stack).frame.function),
            Self::AnyFrame(is_match) => stack.frames.iter().any(|&id| is_match[id as usize]),
        }
    }
}

/// Whether a comma-separated list has `name`. A C++ name may have commas of its own, so the whole list is tried too.
fn is_listed(list: &str, name: &str) -> bool {
    list == name || list.split(',').any(|item| item == name)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(name: &str) -> Vec<String> {
        vec![name.into()]
    }

    fn pattern(text: &str) -> Vec<Regex> {
        vec![Regex::new(text).unwrap()]
    }

    #[test]
    fn a_sample_must_pass_every_flag_and_a_flag_that_matches_nothing_is_told() {
        let none = Filter::default;
        for (filter, samples, warnings) in [
            (none(), 7, 0),
            (
                Filter {
                    comms: names("db,web"),
                    ..none()
                },
                7,
                0,
            ),
            (
                Filter {
                    libraries: names("app"),
                    ..none()
                },
                7,
                0,
            ),
            (
                Filter {
                    symbols: names("max<a,b>"),
                    ..none()
                },
                4,
                0,
            ),
            (
                Filter {
                    focus: pattern("^parse"),
                    ..none()
                },
                3,
                0,
            ),
            (
                Filter {
                    ignore: pattern("^parse"),
                    ..none()
                },
                4,
                0,
            ),
            (
                Filter {
                    pids: vec![7, 8, 9],
                    ..none()
                },
                7,
                2,
            ),
            (
                Filter {
                    comms: names("db"),
                    focus: pattern("parse"),
                    ..none()
                },
                0,
                1,
            ),
        ] {
            let mut profile =
                Profile::of_stacks(&[("web;parse", 1), ("web;parse;read", 2), ("db;max<a,b>", 4)]);
            assert_eq!(filter.apply(&mut profile, "perf.data").len(), warnings);
            assert_eq!(profile.events[0].kept.samples, samples);
        }
    }
}
