//! Compares two profiles by function name, for `--baseline`.

use super::columns::columns;
use super::notes;
use super::view::View;
use super::{Format, flamegraph, folded, json, rank};
use crate::base::error::invalid;
use crate::base::proof::{with_mark, without_mark};
use crate::base::text::{count, percent};
use crate::report::profile::{EventTotal, Location, Profile};
use serde_json::json;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

/// A longer name is cut in the note under a flame graph's title, which has only one line.
const LONGEST_NAME_IN_NOTE: usize = 40;

/// One event of one of the two recordings.
pub(crate) struct Side<'a> {
    pub name: &'a str,
    pub profile: &'a Profile,
    pub event: usize,
}

impl Side<'_> {
    fn total(&self) -> &EventTotal {
        &self.profile.events[self.event]
    }
}

/// Writes the comparison. `sides` has the baseline first, and [`make_comparable`] has been applied to both profiles.
pub(crate) fn write(
    format: Format,
    sides: &[Side<'_>; 2],
    view: &View,
    out: &mut dyn Write,
) -> io::Result<()> {
    match format {
        Format::Table => write_table(sides, view, out),
        Format::Json => write_json(sides, view, out),
        Format::Folded => write_folded(&StackCounts::of(sides)?, out),
        Format::Flamegraph => {
            let counts = StackCounts::of(sides)?;
            let mut stacks = Vec::new();
            write_folded(&counts, &mut stacks)?;
            flamegraph::draw(&view.title, counts.undrawn_note(), &stacks, out)
        }
        Format::Tree | Format::Pprof => Err(invalid("this format holds no comparison")),
    }
}

/// Gives each function the same name in both profiles. That name is marked unproven if any of its samples is.
pub(crate) fn make_comparable(profiles: [&mut Profile; 2]) {
    let mut unproven = BTreeSet::new();
    for location in profiles.iter().flat_map(|profile| &profile.locations) {
        if location.is_unproven() {
            unproven.insert(comparable_name(location));
        }
    }
    for profile in profiles {
        for location in &mut profile.locations {
            let name = comparable_name(location);
            location.frame.function = if unproven.contains(&name) {
                with_mark(&name)
            } else {
                name
            };
        }
    }
}

/// A name without what differs from one build to the next. A function that goes by its address keeps only its library.
fn comparable_name(location: &Location) -> String {
    if location.is_nameless {
        format!("[{}]", location.library_name())
    } else {
        without_suffixes(without_mark(&location.name())).to_owned()
    }
}

/// A name without the suffixes that compilers give to the copies of a function, such as `.isra.0`.
fn without_suffixes(mut name: &str) -> &str {
    const KINDS: [&str; 6] = ["llvm", "constprop", "isra", "part", "lto_priv", "__uniq"];
    while let Some((rest, number)) = name.rsplit_once('.')
        && number.bytes().all(|byte| byte.is_ascii_digit())
        && let Some((stem, kind)) = rest.rsplit_once('.')
        && KINDS.contains(&kind)
    {
        name = stem;
    }
    name
}

/// One row's percentage in each recording.
struct ShareChange {
    cells: Vec<String>,
    before: f64,
    after: f64,
}

impl ShareChange {
    fn difference(&self) -> f64 {
        self.after - self.before
    }

    fn size(&self) -> f64 {
        self.difference().abs()
    }
}

/// The changes that reach the view's limit, the largest first.
fn changes(sides: &[Side<'_>; 2], view: &View) -> Vec<ShareChange> {
    let mut shares = BTreeMap::<_, [f64; 2]>::new();
    for (index, side) in sides.iter().enumerate() {
        let whole = side.total().kept.period;
        for row in rank::rows_by_name(side.profile, view, side.event) {
            shares.entry(row.cells).or_default()[index] = percent(row.total.period, whole);
        }
    }
    let mut changes = Vec::new();
    for (cells, [before, after]) in shares {
        let change = ShareChange {
            cells,
            before,
            after,
        };
        if change.size() >= view.limit {
            changes.push(change);
        }
    }
    changes.sort_by(|a, b| b.size().total_cmp(&a.size()));
    changes
}

fn write_table(sides: &[Side<'_>; 2], view: &View, out: &mut dyn Write) -> io::Result<()> {
    for (role, side) in ["Baseline", "Now"].iter().zip(sides) {
        let samples = count(side.total().kept.samples, "sample");
        let event = &side.total().name;
        writeln!(
            out,
            "# {role}: {samples} of event '{event}' in {}",
            side.name
        )?;
        if let Some(coverage) = notes::coverage(side.profile) {
            writeln!(out, "#   recorded {coverage}")?;
        }
    }
    let numeric = ["# Change", "Baseline", "Now"];
    let mut lines = vec![view.headings_after(&numeric)];
    for change in changes(sides, view) {
        let mut line = vec![
            format!("{:+.2}%", change.difference()),
            format!("{:.2}%", change.before),
            format!("{:.2}%", change.after),
        ];
        line.extend(change.cells);
        lines.push(line);
    }
    write!(out, "#\n{}", columns(&lines, numeric.len()))
}

fn write_json(sides: &[Side<'_>; 2], view: &View, out: &mut dyn Write) -> io::Result<()> {
    let mut rows = Vec::new();
    for change in changes(sides, view) {
        let difference = change.difference();
        let mut fields = json::key_fields(view, change.cells);
        fields.insert("baseline_percent".into(), json!(change.before));
        fields.insert("percent".into(), json!(change.after));
        fields.insert("change".into(), json!(difference));
        rows.push(fields);
    }
    let [baseline, current] = sides;
    let report = json!({
        "event": current.total().name,
        "baseline_samples": baseline.total().kept.samples,
        "samples": current.total().kept.samples,
        "baseline_span": json::span(baseline.profile),
    "span": json::span(current.profile),
    "rows": rows,
    });
    writeln!(out, "{report}")
}

/// The samples of each stack, before and after.
struct StackCounts {
    /// Threads are merged, since their names may change with the build.
    by_stack: BTreeMap<String, [u64; 2]>,
    totals: [u64; 2],
}

impl StackCounts {
    fn of(sides: &[Side<'_>; 2]) -> io::Result<Self> {
        let mut by_stack = BTreeMap::<_, [u64; 2]>::new();
        let mut totals = [0; 2];
        for (index, side) in sides.iter().enumerate() {
            folded::for_each_line(side.profile, side.event, true, |names, samples| {
                by_stack.entry(names.join(";")).or_default()[index] += samples;
                totals[index] += samples;
                Ok(())
            })?;
        }
        Ok(Self { by_stack, totals })
    }

    /// Whether the flame graph has a frame for the end of this stack. Its width is that of the stack and its callees.
    fn is_drawn(&self, stack: &str) -> bool {
        let own = self.by_stack.get(stack);
        // `<` is the character after `;`.
        let callees = self
            .by_stack
            .range(format!("{stack};")..format!("{stack}<"));
        let mut width = 0;
        for [_, after] in own.into_iter().chain(callees.map(|(_, counts)| counts)) {
            width += after;
            if width > 0 && percent(width, self.totals[1]) >= flamegraph::NARROWEST {
                return true;
            }
        }
        false
    }

    /// Says what share of the baseline the flame graph has no frame for, and which function has most of that.
    fn undrawn_note(&self) -> Option<String> {
        let mut by_function = BTreeMap::<&str, u64>::new();
        for (stack, &[before, _]) in &self.by_stack {
            if before > 0 && !self.is_drawn(stack) {
                let function = stack.rsplit(';').next()?;
                *by_function.entry(function).or_default() += before;
            }
        }
        let (function, &most) = by_function.iter().max_by_key(|(_, samples)| **samples)?;
        let mut name: String = function.chars().take(LONGEST_NAME_IN_NOTE).collect();
        if name.len() < function.len() {
            name.push_str("..");
        }
        Some(format!(
            "{:.2}% of the baseline is not drawn, since its stacks have gone; {name} has the most, {:.2}%",
            percent(by_function.values().sum(), self.totals[0]),
            percent(most, self.totals[0]),
        ))
    }
}

/// What the flame graph of a comparison says under its title, if it leaves out any of the baseline.
pub(crate) fn undrawn_note(sides: &[Side<'_>; 2]) -> Option<String> {
    StackCounts::of(sides).ok()?.undrawn_note()
}

/// Writes lines of `STACK BEFORE AFTER`, with the baseline's counts scaled to the same total as the others.
fn write_folded(counts: &StackCounts, out: &mut dyn Write) -> io::Result<()> {
    let total_before = (counts.totals[0] as f64).max(1.0);
    let total_after = counts.totals[1] as f64;
    // If each count were rounded, many small stacks could add up to nothing. So the running total is rounded instead.
    let mut sum = 0;
    let mut written = 0;
    for (stack, [before, after]) in &counts.by_stack {
        sum += before;
        let scaled_sum = (sum as f64 * total_after / total_before).round() as u64;
        writeln!(out, "{stack} {} {after}", scaled_sum - written)?;
        written = scaled_sum;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_of_a_function_go_by_its_name() {
        for name in [
            "main.parse",
            "main.parse.llvm.8812",
            "main.parse.isra.0.constprop.12",
        ] {
            assert_eq!(without_suffixes(name), "main.parse");
        }
        assert_eq!(without_suffixes("main.init.0"), "main.init.0");
    }

    #[test]
    fn small_stacks_of_a_scaled_baseline_keep_their_sum() {
        let baseline = Profile::of_stacks(&[("old;a", 1), ("old;b", 1), ("old;c", 1)]);
        let current = Profile::of_stacks(&[("new;a", 1)]);
        let mut out = Vec::new();
        write_folded(&counts(&baseline, &current), &mut out).unwrap();
        assert_eq!(out, b"a 0 1\nb 1 0\nc 0 0\n");
    }

    fn counts(baseline: &Profile, current: &Profile) -> StackCounts {
        let sides = [baseline, current].map(|profile| Side {
            name: "",
            profile,
            event: 0,
        });
        StackCounts::of(&sides).unwrap()
    }

    #[test]
    fn a_stack_is_not_drawn_if_it_has_gone_or_become_too_narrow() {
        let baseline = Profile::of_stacks(&[
            ("old;main", 10),
            ("old;main;kept", 40),
            ("old;main;gone", 20),
            ("old;main;kept;gone", 5),
            ("old;main;kep", 10),
            ("old;main;narrow", 15),
        ]);
        let current = Profile::of_stacks(&[("new;main;kept", 99_999), ("new;main;narrow", 1)]);
        assert_eq!(
            counts(&baseline, &current).undrawn_note().unwrap(),
            "50.00% of the baseline is not drawn, since its stacks have gone; gone has the most, 25.00%"
        );
        assert_eq!(counts(&baseline, &baseline).undrawn_note(), None);
    }
}
