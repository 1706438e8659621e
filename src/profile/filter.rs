//! Which samples a report shows, and what to say of a filter that matches none.

use super::{Context, Location, Profile, Stack};
use crate::error::Error;
use crate::id::Pid;
use crate::mapping::JIT;
use crate::process::wanted::Wanted;
use regex_lite::Regex;
use rustc_hash::FxHashMap;
use std::fmt::Display;

/// A sample is kept if it passes each list that is not empty.
#[derive(Default)]
pub(crate) struct Filter {
    pub comms: Vec<String>,
    pub pids: Vec<Pid>,
    pub tids: Vec<Pid>,
    pub wanted: Wanted,
    pub libraries: Vec<String>,
    pub symbols: Vec<String>,
    pub focus: Vec<Regex>,
    pub ignore: Vec<Regex>,
}

type Matches<'a> = Box<dyn Fn(&Stack<'_>) -> bool + 'a>;
/// What a stack has for a flag to match.
type Shown = fn(&Profile, &Stack<'_>) -> String;

/// One flag, with a test for each of its values.
struct Test<'a> {
    flag: &'static str,
    values: Vec<(String, Matches<'a>)>,
    shown: Shown,
}

impl<'a> Test<'a> {
    fn new<T: Display>(flag: &'static str, values: &'a [T], shown: Shown, test: impl Fn(&'a T) -> Matches<'a>) -> Self {
        Self { flag, values: values.iter().map(|value| (value.to_string(), test(value))).collect(), shown }
    }

    fn passes(&self, stack: &Stack<'_>) -> bool {
        self.values.is_empty() || self.values.iter().any(|(_, matches)| matches(stack)) != (self.flag == "ignore")
    }

    /// A warning for each value that no stack matches.
    fn misses(&self, profile: &Profile, name: &str) -> Vec<Error> {
        const MOST_LISTED: usize = 10;
        let missed = self.values.iter().filter(|(_, matches)| !profile.all_stacks().any(|stack| matches(&stack)));
        let warning = |(value, _): &(String, _)| {
            let mut sums = FxHashMap::<_, u64>::default();
            for stack in profile.all_stacks() {
                *sums.entry((self.shown)(profile, &stack)).or_default() += stack.weight.samples;
            }
            let mut there: Vec<_> = sums.into_iter().collect();
            there.sort_by(|a, b| (b.1, &a.0).cmp(&(a.1, &b.0)));
            let more = (there.len() > MOST_LISTED).then(|| format!("and {} more", there.len() - MOST_LISTED));
            let lines = there.iter().take(MOST_LISTED);
            let lines = lines.map(|(what, samples)| format!("{what}: {}", crate::text::count(*samples, "sample")));
            let warning = Error::new(format!("--{} {value} matches no sample in {name}; it has:", self.flag));
            lines.chain(more).fold(warning, Error::detail)
        };
        missed.map(warning).collect()
    }
}

/// A C++ name may hold commas, so a value is tried whole as well as as a list.
fn is(wanted: &str, name: &str) -> bool {
    wanted == name || wanted.split(',').any(|wanted| wanted == name)
}

fn is_in_library(wanted: &str, context: &Context, leaf: &Location) -> bool {
    // perf's own name for the code of one process's map.
    let is_jit = || [&JIT[1..], JIT].iter().any(|name| is(wanted, &format!("{name} tid {}", context.pid)));
    is(wanted, leaf.library_name()) || is(wanted, &leaf.library) || (leaf.library == JIT && is_jit())
}

impl Filter {
    /// Whether it looks at more than the function that was running.
    pub fn needs_callers(&self) -> bool {
        !self.focus.is_empty() || !self.ignore.is_empty()
    }

    fn tests<'a>(&'a self, profile: &'a Profile) -> Vec<Test<'a>> {
        let function: Shown = |profile, stack| profile.leaf(stack).name();
        let in_any_frame = |regex: &Regex| -> Matches<'a> {
            let matches: Vec<_> = profile.locations.iter().map(|location| regex.is_match(&location.name())).collect();
            Box::new(move |stack| stack.frames.iter().any(|&id| matches[id as usize]))
        };
        let comm: Shown = |_, stack| stack.context.comm.clone();
        let pid: Shown = |_, stack| format!("{} ({})", stack.context.pid as i32, stack.context.comm);
        let tid: Shown = |_, stack| format!("{} ({})", stack.context.tid.unwrap_or(0) as i32, stack.context.comm);
        let library: Shown = |profile, stack| profile.leaf(stack).library_name().into();
        let mut tests = vec![
            Test::new("comms", &self.comms, comm, |comm| {
                Box::new(|stack| is(comm, &stack.context.comm) || (stack.context.is_guest && is(comm, "exe")))
            }),
            Test::new("pid", &self.pids, pid, |pid| Box::new(|stack| stack.context.pid == *pid)),
            Test::new("tid", &self.tids, tid, |tid| Box::new(|stack| stack.context.tid == Some(*tid))),
            Test::new("dsos", &self.libraries, library, |library| {
                Box::new(|stack| is_in_library(library, stack.context, profile.leaf(stack)))
            }),
            Test::new("symbols", &self.symbols, function, |symbol| {
                Box::new(|stack| is(symbol, &profile.leaf(stack).frame.function))
            }),
            Test::new("focus", &self.focus, function, in_any_frame),
            Test::new("ignore", &self.ignore, function, in_any_frame),
        ];
        tests.retain(|test| !test.values.is_empty());
        tests
    }

    /// Drops what does not pass from the profile of the recording `name`, and gives the warnings.
    pub fn apply(&self, profile: &mut Profile, name: &str) -> Vec<Error> {
        let tests = self.tests(profile);
        if (tests.is_empty() && self.wanted.is_empty()) || profile.stacks.is_empty() {
            return Vec::new();
        }
        let all: Vec<_> = profile.contexts.iter().filter_map(|context| context.container.clone()).collect();
        let containers = self.wanted.among(&all);
        let passes = |stack: Stack<'_>| {
            (self.wanted.is_empty() || stack.context.container.as_ref().is_some_and(|own| containers.contains(&own)))
                && tests.iter().all(|test| test.passes(&stack))
        };
        let kept: Vec<_> = profile.all_stacks().map(passes).collect();
        let mut warnings: Vec<_> = tests.into_iter().flat_map(|test| test.misses(profile, name)).collect();
        warnings.extend(self.wanted.check_found(&all, "in the recording").err());
        if warnings.is_empty() && !kept.contains(&true) {
            warnings.push(Error::new(format!("the filters leave no sample of {name}")).help("leave one of them out"));
        }
        profile.retain(kept);
        warnings
    }
}
