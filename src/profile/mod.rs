//! Samples, added up by stack. Memory follows the distinct stacks, however many samples there are.

pub(crate) mod build;
pub(crate) mod callers;
mod counters;
mod cut;
pub(crate) mod filter;
mod recent;
mod stacks;
pub(crate) mod times;
mod unwind;

use crate::id::{Container, Pid};
use crate::reason::Reason;
use crate::symbols::Frame;
pub(crate) use cut::Cut;
use std::collections::BTreeMap;
use std::sync::Arc;

/// Numbers each distinct value.
pub(crate) type FxIndexSet<T> = indexmap::IndexSet<T, rustc_hash::FxBuildHasher>;

/// An index into [`Profile::locations`].
pub(crate) type LocationId = u32;

/// A function, or a line in one.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Location {
    pub frame: Frame,
    /// The path of its binary.
    pub library: String,
    pub in_kernel: bool,
    /// Why it has no name, if so, and what to do about that.
    pub unknown: Option<(Reason, Arc<str>)>,
    /// Whether it goes by its address, as in `app+0x1a40`.
    pub is_nameless: bool,
}

impl Location {
    pub fn library_name(&self) -> &str {
        self.library.rsplit('/').next().unwrap_or_default()
    }

    pub fn reason(&self) -> Option<Reason> {
        self.unknown.as_ref().map(|(reason, _)| *reason)
    }

    pub fn source_line(&self) -> Option<String> {
        Some(format!("{}:{}", self.frame.file.as_ref()?.rsplit('/').next()?, self.frame.line.unwrap_or(0)))
    }

    /// Its name where the library is not shown beside it.
    pub fn name(&self) -> String {
        match self.library_name() {
            library if self.reason().is_some_and(|reason| reason != Reason::Contested) && !library.is_empty() => {
                format!("[{}]", library.trim_matches(['[', ']']))
            }
            _ => self.frame.function.clone(),
        }
    }

    /// The same with its line.
    pub fn label(&self) -> String {
        self.name() + &self.source_line().map(|line| format!(" ({line})")).unwrap_or_default()
    }
}

/// Who was running.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Context {
    /// An index into [`Profile::events`].
    pub event: usize,
    pub pid: Pid,
    /// `None` unless threads are told apart.
    pub tid: Option<Pid>,
    pub comm: String,
    /// The path of its program.
    pub program: Option<String>,
    /// Whether it is a gVisor guest, which the host calls `exe`.
    pub is_guest: bool,
    pub container: Option<Container>,
}

impl Context {
    /// Its container's ID, name and pod.
    pub fn container_fields(&self) -> [Option<&String>; 3] {
        self.container.as_ref().map_or([None; 3], |own| [Some(&own.id), own.name.as_ref(), own.pod.as_ref()])
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Weight {
    /// The events that the samples stand for. Shares go by this, as in perf.
    pub period: u64,
    pub samples: u64,
}

impl std::ops::AddAssign for Weight {
    fn add_assign(&mut self, other: Self) {
        (self.period, self.samples) = (self.period.saturating_add(other.period), self.samples + other.samples);
    }
}

pub(crate) struct EventTotal {
    pub name: String,
    pub is_time: bool,
    /// Within `--time`, and before any other filter.
    pub weight: Weight,
    /// What the filters leave of that.
    pub kept: Weight,
}

pub(crate) struct Profile {
    pub events: Vec<EventTotal>,
    pub locations: Vec<Location>,
    pub contexts: Vec<Context>,
    /// An index into `contexts`, one into [`Cut::ALL`] or past it, then the locations, innermost first.
    stacks: stacks::Stacks,
    /// Whether the stacks go beyond the function that was running.
    pub has_callers: bool,
    /// Saves looking at each stack.
    has_cuts: bool,
    pub lost: u64,
    /// The times of the recording's first and last samples, if it has times.
    pub times: Option<std::ops::RangeInclusive<u64>>,
    /// Nanoseconds since the epoch.
    pub started: i64,
    pub duration: i64,
}

pub(crate) struct Stack<'a> {
    pub context: &'a Context,
    pub context_id: usize,
    /// Innermost first, and never empty.
    pub frames: &'a [LocationId],
    /// Why it has no more, unless it is whole.
    pub cut: Option<Cut>,
    pub weight: Weight,
}

impl Profile {
    pub fn location(&self, id: LocationId) -> &Location {
        &self.locations[id as usize]
    }

    pub fn leaf(&self, stack: &Stack<'_>) -> &Location {
        self.location(stack.frames[0])
    }

    fn all_stacks(&self) -> impl Iterator<Item = Stack<'_>> {
        self.stacks.iter().map(|(key, weight)| Stack {
            context: &self.contexts[key[0] as usize],
            context_id: key[0] as usize,
            cut: Cut::ALL.get(key[1] as usize).copied(),
            frames: &key[2..],
            weight,
        })
    }

    pub fn stacks(&self, event: usize) -> impl Iterator<Item = Stack<'_>> {
        self.all_stacks().filter(move |stack| stack.context.event == event)
    }

    /// Keeps the stacks that `kept` says to, in the order of [`Self::all_stacks`].
    fn retain(&mut self, kept: Vec<bool>) {
        self.stacks.retain(&kept);
        self.events.iter_mut().for_each(|event| event.kept = Weight::default());
        for (key, weight) in self.stacks.iter() {
            self.events[self.contexts[key[0] as usize].event].kept += weight;
        }
    }

    /// The stacks that are cut, the most first: the cause, and the library if that is to blame.
    pub fn cuts(&self, event: usize) -> Vec<(Cut, Option<&str>, Weight)> {
        if !self.has_cuts {
            return Vec::new();
        }
        let mut sums = BTreeMap::<_, Weight>::new();
        for (cut, stack) in self.stacks(event).filter_map(|stack| Some((stack.cut?, stack))) {
            let last = stack.frames.last().filter(|_| cut.is_of_code());
            *sums.entry((cut, last.map(|&id| &*self.location(id).library))).or_default() += stack.weight;
        }
        let mut cuts: Vec<_> = sums.into_iter().map(|((cut, library), weight)| (cut, library, weight)).collect();
        cuts.sort_by_key(|(.., weight)| std::cmp::Reverse(*weight));
        cuts
    }

    /// The samples that are in no known function, the most first: reason, library and next step.
    pub fn unknown(&self, event: usize) -> Vec<(Reason, &str, &str, Weight)> {
        let mut sums = BTreeMap::<_, Weight>::new();
        for (leaf, weight) in self.stacks(event).map(|stack| (self.location(stack.frames[0]), stack.weight)) {
            leaf.unknown
                .iter()
                .for_each(|(reason, step)| *sums.entry((*reason, &*leaf.library, &**step)).or_default() += weight);
        }
        let mut unknown: Vec<_> =
            sums.into_iter().map(|((reason, library, step), weight)| (reason, library, step, weight)).collect();
        unknown.sort_by_key(|(.., weight)| std::cmp::Reverse(*weight));
        unknown
    }
}
