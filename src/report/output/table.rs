//! A table like that of `perf report --stdio`.

use super::columns::columns;
use super::key::SortKey;
use super::notes;
use super::rank::{self, ReportRow};
use super::view::View;
use crate::report::profile::{EventTotal, Location, Profile};
use std::io::{self, Write};

pub(super) fn write(profile: &Profile, view: &View, out: &mut dyn Write) -> io::Result<()> {
    for (index, &event) in view.events.iter().enumerate() {
        if index > 0 {
            writeln!(out)?;
        }
        notes::write_heading(profile, event, out)?;
        out.write_all(table(profile, view, event).as_bytes())?;
        notes::write_footer(profile, view, event, out)?;
    }
    Ok(())
}

fn table(profile: &Profile, view: &View, event: usize) -> String {
    let numeric: &[&str] = if view.children {
        &["# Children", "Self", "Samples"]
    } else {
        &["# Overhead", "Samples"]
    };
    let mut lines = vec![view.headings_after(numeric)];
    for row in rank::rows(profile, view, event) {
        lines.push(cells(view, &profile.events[event], row));
    }
    columns(&lines, numeric.len())
}

fn cells(view: &View, event: &EventTotal, row: ReportRow<'_>) -> Vec<String> {
    let mut cells = Vec::new();
    if view.children {
        cells.push(format!("{:.2}%", event.share(row.total)));
    }
    cells.push(format!("{:.2}%", event.share(row.own)));
    cells.push(row.own.samples.to_string());
    for (cell, key) in row.cells.into_iter().zip(&view.sort) {
        match key {
            SortKey::Symbol => cells.push(symbol_cell(&cell, row.location)),
            _ => cells.push(cell),
        }
    }
    cells
}

/// A function's name as perf shows it, after a mark for the kernel or user space.
fn symbol_cell(name: &str, location: &Location) -> String {
    let mode = if location.in_kernel { "[k]" } else { "[.]" };
    format!("{mode} {name}{}", location.inlined_suffix())
}
