//! Adds up stacks into rows, one for each distinct value of the sort keys.

use super::key::SortKey;
use super::view::View;
use crate::report::profile::{FxIndexSet, Location, Profile, SampleContext, Weight};
use rustc_hash::FxHashMap;

pub(super) struct ReportRow<'a> {
    /// One cell for each sort key.
    pub cells: Vec<String>,
    /// One of the locations that the row stands for.
    pub location: &'a Location,
    /// The samples in the function itself, which perf calls "self".
    pub own: Weight,
    /// If the view has children, this also counts the samples in all that the function calls. If not, it equals `own`.
    pub total: Weight,
    /// The number of the last stack that was added to `total`, so that a recursive function counts once for each.
    last_stack: Option<usize>,
}

/// What to do with code that has the same cells but is in different files.
#[derive(Clone, Copy, PartialEq, Eq)]
enum SameNames {
    Merge,
    KeepApart,
}

/// The rows that reach the view's limit, the heaviest first.
pub(super) fn rows<'a>(profile: &'a Profile, view: &View, event: usize) -> Vec<ReportRow<'a>> {
    // Two libraries may have the same name, and so may two functions.
    let same_names = if view.sort.contains(&SortKey::Dso) || view.sort.contains(&SortKey::Symbol) {
        SameNames::KeepApart
    } else {
        SameNames::Merge
    };
    let event_total = &profile.events[event];
    let mut rows = add_up(profile, view, event, same_names);
    rows.retain(|row| event_total.share(row.total) >= view.limit);
    rows.sort_by(|a, b| {
        let heaviest_first = b.total.cmp(&a.total).then(b.own.cmp(&a.own));
        heaviest_first.then_with(|| a.cells.cmp(&b.cells))
    });
    rows
}

/// All the rows, in no order. The same cells make one row, whichever files the code is in.
pub(super) fn rows_by_name<'a>(
    profile: &'a Profile,
    view: &View,
    event: usize,
) -> Vec<ReportRow<'a>> {
    add_up(profile, view, event, SameNames::Merge)
}

fn add_up<'a>(
    profile: &'a Profile,
    view: &View,
    event: usize,
    same_names: SameNames,
) -> Vec<ReportRow<'a>> {
    // There are far more frames than locations or contexts, so the loop below compares numbers and not text.
    let location_groups = group_numbers(&profile.locations, |location| {
        location_cells(view, location, same_names)
    });
    let context_groups = group_numbers(&profile.contexts, |context| context_cells(view, context));
    let counted_frames = if view.children { usize::MAX } else { 1 };
    let mut rows = FxHashMap::default();
    for (stack_number, stack) in profile.stacks(event).enumerate() {
        let context_group = context_groups[stack.context_id];
        for (depth, &id) in stack.frames.iter().enumerate().take(counted_frames) {
            let row = rows
                .entry((context_group, location_groups[id as usize]))
                .or_insert_with(|| empty_row(view, stack.context, profile.location(id)));
            // A function that is inlined in some places and called in others is shown as an ordinary one.
            if row.location.frame.inlined {
                row.location = profile.location(id);
            }
            if depth == 0 {
                row.own += stack.weight;
            }
            if row.last_stack != Some(stack_number) {
                row.last_stack = Some(stack_number);
                row.total += stack.weight;
            }
        }
    }
    rows.into_values().collect()
}

/// For each item, a number that it shares with the items that have the same cells.
fn group_numbers<T>(items: &[T], cells_of: impl Fn(&T) -> Vec<String>) -> Vec<u32> {
    let mut distinct = FxIndexSet::default();
    items
        .iter()
        .map(|item| distinct.insert_full(cells_of(item)).0 as u32)
        .collect()
}

fn location_cells(view: &View, location: &Location, same_names: SameNames) -> Vec<String> {
    let mut cells: Vec<_> = view
        .sort
        .iter()
        .filter_map(|key| key.location_cell(location))
        .collect();
    if same_names == SameNames::KeepApart {
        cells.push(location.library.clone());
    }
    cells
}

fn context_cells(view: &View, context: &SampleContext) -> Vec<String> {
    view.sort
        .iter()
        .filter_map(|key| key.context_cell(context))
        .collect()
}

fn empty_row<'a>(view: &View, context: &SampleContext, location: &'a Location) -> ReportRow<'a> {
    let mut cells = Vec::new();
    for key in &view.sort {
        cells.extend(key.context_cell(context).or(key.location_cell(location)));
    }
    ReportRow {
        cells,
        location,
        own: Weight::default(),
        total: Weight::default(),
        last_stack: None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_is_inlined_only_if_all_of_its_frames_are() {
        let mut profile = Profile::of_stacks(&[("app;inlined", 1), ("app;called", 1)]);
        for location in &mut profile.locations {
            location.frame.inlined = location.frame.function == "inlined";
            location.frame.function = "step".into();
        }
        let rows = rows(&profile, &View::by_symbol(), 0);
        assert_eq!(rows.len(), 1);
        assert!(!rows[0].location.frame.inlined);
    }

    #[test]
    fn a_recursive_function_counts_once_for_each_sample() {
        let profile = Profile::of_stacks(&[("app;walk;walk;walk", 2), ("app;walk;walk;visit", 1)]);
        let rows = rows(&profile, &View::by_symbol(), 0);
        let found: Vec<_> = rows
            .iter()
            .map(|row| (&*row.cells[0], row.own.samples, row.total.samples))
            .collect();
        assert_eq!(found, [("walk", 2, 3), ("visit", 1, 1)]);
    }
}
