//! The table of binaries, and the advice below it.

use crate::base::packaging::Packaging;
use crate::base::proof::{HOW_TO_PROVE, Proof};
use crate::base::text::{count, printable};
use crate::commands::binary_rows::{BinaryRow, Sampled};
use crate::report::output::columns;
use std::cmp::Reverse;
use std::fmt::Write;

const HEADINGS: [&str; 8] = [
    "SAMPLES",
    "CALLERS",
    "BINARY",
    "FOUND IN",
    "VERIFIED BY",
    "SYMBOLS",
    "COVERED",
    "STOCK PERF",
];

/// Appends the table, the advice and an empty line to `out`.
pub(super) fn write(rows: &[BinaryRow], out: &mut String) {
    let mut lines = vec![HEADINGS.map(String::from).to_vec()];
    lines.extend(rows.iter().map(cells));
    let has_samples = rows.iter().any(|row| row.sampled.is_some());
    let has_callers = rows
        .iter()
        .any(|row| row.sampled.unwrap_or_default().callers > 0);
    let numeric_columns = usize::from(has_samples) + usize::from(has_callers);
    for line in &mut lines {
        line.drain(numeric_columns..2);
    }
    out.push_str(&columns(&lines, numeric_columns));

    // The step that would name the most samples comes first.
    let mut rows = Vec::from_iter(rows);
    rows.sort_by_key(|row| {
        let sampled = row.sampled.unwrap_or_default();
        Reverse((sampled.unnamed_samples, sampled.unnamed_callers))
    });
    for row in rows {
        write_advice(row, out);
        write_mark_advice(row, out);
    }
    out.push('\n');
}

/// One cell for each of [`HEADINGS`].
fn cells(row: &BinaryRow) -> Vec<String> {
    let symbols = row.symbols.as_ref();
    let sampled = row.sampled.unwrap_or_default();
    vec![
        sampled.samples.to_string(),
        sampled.callers.to_string(),
        row.path.clone(),
        row.found_in.clone().unwrap_or("missing".into()),
        or_dash(row.verified_by.map(|proof| proof.name().into())),
        or_dash(symbols.map(|symbols| symbols.sources.join(","))),
        or_dash(symbols.map(|symbols| format!("{:.0}%", symbols.covered_percent))),
        if row.perf_sees { "sees it" } else { "cannot" }.into(),
    ]
}

fn or_dash(cell: Option<String>) -> String {
    match cell {
        Some(text) if !text.is_empty() => text,
        _ => "-".into(),
    }
}

/// Says why the binary's names have the mark, if they do.
fn write_mark_advice(row: &BinaryRow, out: &mut String) {
    let gap = match row.verified_by {
        Some(Proof::Unverified) => "only the layout of the file that you gave could be checked",
        Some(Proof::EarlierScan) => "the file may have been rewritten since it was scanned",
        Some(Proof::Likely) => "the evidence does not cover the time of the samples",
        _ => return,
    };
    let path = &row.path;
    _ = writeln!(
        out,
        "\n{path}: its names are marked [unproven], since {gap}"
    );
    // A running process has no samples to record again.
    if row.sampled.is_some() {
        _ = writeln!(out, "  next: {HOW_TO_PROVE}");
    }
}

/// The samples and callers that have no name, such as `12 samples and 1 caller`.
fn unnamed(sampled: Sampled) -> String {
    let samples = count(sampled.unnamed_samples, "sample");
    let callers = count(sampled.unnamed_callers, "caller");
    match (sampled.unnamed_samples, sampled.unnamed_callers) {
        (_, 0) => samples,
        (0, _) => callers,
        _ => format!("{samples} and {callers}"),
    }
}

/// Says what is wrong with the binary, if anything, where it was searched for, and what to do.
fn write_advice(row: &BinaryRow, out: &mut String) {
    let Some(next_step) = &row.next_step else {
        return;
    };
    let problem = match row.reason {
        Some(reason) => reason.to_string(),
        None => {
            let symbols = row.symbols.as_ref();
            let named_percent = symbols.map_or(0.0, |symbols| symbols.named_percent);
            let of_text = format!("{named_percent:.0}% of its text has names");
            match row.sampled {
                Some(sampled) => format!("no name for {}; {of_text}", unnamed(sampled)),
                None => of_text,
            }
        }
    };
    _ = writeln!(out, "\n{}: {problem}", row.path);
    if let Some(description) = row.packaging.as_ref().and_then(Packaging::description) {
        _ = writeln!(out, "  {description}");
    }
    for attempt in &row.tried {
        let line = format!("{}: {}", attempt.place, attempt.result);
        _ = writeln!(out, "  {}", printable(line.as_bytes()));
    }
    _ = writeln!(out, "  next: {next_step}");
}
