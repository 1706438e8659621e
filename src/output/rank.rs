//! Stacks, added up into rows.

use super::View;
use crate::id::Container;
use crate::profile::{Context, FxIndexSet, Location, Profile, Weight};
use rustc_hash::FxHashMap;

/// What rows are told apart by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Key {
    Comm,
    Pid,
    Tid,
    /// Its ID
    Container,
    #[value(alias = "container_name", alias = "name")]
    ContainerName,
    Pod,
    #[value(alias = "library")]
    Dso,
    #[value(alias = "sym")]
    Symbol,
    Srcline,
}

impl Key {
    pub fn heading(self) -> &'static str {
        ["Command", "Pid", "Tid", "Container", "Container Name", "Pod", "Shared Object", "Symbol", "Source:Line"]
            [self as usize]
    }

    pub fn field(self) -> &'static str {
        ["comm", "pid", "tid", "container", "container_name", "pod", "library", "symbol", "srcline"][self as usize]
    }

    fn of_context(self, context: &Context) -> Option<String> {
        match self {
            Self::Comm => Some(context.comm.clone()),
            Self::Pid => Some((context.pid as i32).to_string()),
            Self::Tid => context.tid.map(|tid| (tid as i32).to_string()),
            Self::Container => Some(context.container.as_ref().map_or("-".into(), Container::short_id)),
            Self::ContainerName => {
                Some(context.container.as_ref().map_or("-".into(), |own| own.name.clone().unwrap_or(own.short_id())))
            }
            Self::Pod => Some(context.container.as_ref().and_then(|own| own.pod.clone()).unwrap_or("-".into())),
            _ => None,
        }
    }

    fn of_location(self, location: &Location) -> Option<String> {
        match self {
            Self::Dso => Some(location.library_name().into()),
            Self::Symbol => Some(location.frame.function.clone()),
            Self::Srcline => Some(location.source_line().unwrap_or("??:0".into())),
            _ => None,
        }
    }
}

pub(super) struct Row<'a> {
    /// One for each key.
    pub cells: Vec<String>,
    /// One of the locations that it stands for.
    pub location: &'a Location,
    pub own: Weight,
    /// With all that it calls.
    pub total: Weight,
}

/// For each item, a number that it shares with those that have the same cells.
fn classes<T>(items: &[T], cells: impl Fn(&T) -> Vec<String>) -> Vec<u32> {
    let mut distinct = FxIndexSet::default();
    items.iter().map(|item| distinct.insert_full(cells(item)).0 as u32).collect()
}

fn add_up<'a>(profile: &'a Profile, view: &View, event: usize, by_path: bool) -> impl Iterator<Item = Row<'a>> {
    let by_location = classes(&profile.locations, |location| {
        let path = by_path.then(|| location.library.clone());
        view.sort.iter().filter_map(|key| key.of_location(location)).chain(path).collect()
    });
    let by_context =
        classes(&profile.contexts, |context| view.sort.iter().filter_map(|key| key.of_context(context)).collect());
    let mut rows = FxHashMap::<(u32, u32), (Row<'a>, usize)>::default();
    for (number, stack) in profile.stacks(event).enumerate() {
        for (depth, &id) in stack.frames.iter().enumerate().take(if view.children { usize::MAX } else { 1 }) {
            let (row, counted) =
                rows.entry((by_context[stack.context_id], by_location[id as usize])).or_insert_with(|| {
                    let location = profile.location(id);
                    let cells = view
                        .sort
                        .iter()
                        .filter_map(|key| key.of_context(stack.context).or(key.of_location(location)))
                        .collect();
                    (Row { cells, location, own: Weight::default(), total: Weight::default() }, usize::MAX)
                });
            if depth == 0 {
                row.own += stack.weight;
            }
            // Recursion counts once.
            if std::mem::replace(counted, number) != number {
                row.total += stack.weight;
            }
        }
    }
    rows.into_values().map(|(row, _)| row)
}

/// One row for the same cells, whichever files they come from.
pub(super) fn rows_by_name<'a>(profile: &'a Profile, view: &View, event: usize) -> impl Iterator<Item = Row<'a>> {
    add_up(profile, view, event, false)
}

/// The heaviest first.
pub(super) fn rows<'a>(profile: &'a Profile, view: &View, event: usize) -> Vec<Row<'a>> {
    // Two libraries may have one name, and two functions too.
    let by_path = view.sort.contains(&Key::Dso) || view.sort.contains(&Key::Symbol);
    let whole = profile.events[event].weight.period;
    let mut rows: Vec<_> = add_up(profile, view, event, by_path)
        .filter(|row| crate::text::percent(row.total.period, whole) >= view.limit)
        .collect();
    rows.sort_by(|a, b| (b.total, b.own, &a.cells).cmp(&(a.total, a.own, &b.cells)));
    rows
}
