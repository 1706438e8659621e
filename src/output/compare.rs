//! Two profiles side by side, by function name.

use super::{Format, View, columns, flamegraph, folded, json, rank};
use crate::error::invalid;
use crate::profile::Profile;
use crate::text::{count, percent};
use serde_json::json;
use std::collections::BTreeMap;
use std::io::{self, Write};

/// One event of a recording.
pub(crate) struct Side<'a> {
    pub name: &'a str,
    pub profile: &'a Profile,
    pub event: usize,
}

/// A name without the numbered suffixes that compilers give to the copies of a function.
fn without_suffixes(mut name: &str) -> &str {
    while let Some((rest, _)) = name.rsplit_once('.').filter(|(_, end)| end.bytes().all(|byte| byte.is_ascii_digit()))
        && let Some((rest, "llvm" | "constprop" | "isra" | "part" | "lto_priv" | "__uniq")) = rest.rsplit_once('.')
    {
        name = rest;
    }
    name
}

/// Takes out of the names what differs from one build to the next. An address does, so only its library stays.
pub(crate) fn make_comparable(profile: &mut Profile) {
    for location in &mut profile.locations {
        location.frame.function = match location.is_nameless {
            true => format!("[{}]", location.library_name()),
            false => without_suffixes(&location.name()).into(),
        };
    }
}

/// The cells, and the share before and after. The largest change comes first.
fn changes(sides: &[Side<'_>; 2], view: &View) -> Vec<(Vec<String>, [f64; 2])> {
    let mut shares = BTreeMap::<_, [f64; 2]>::new();
    for (index, Side { profile, event, .. }) in sides.iter().enumerate() {
        let whole = profile.events[*event].kept.period;
        for row in rank::rows_by_name(profile, view, *event) {
            shares.entry(row.cells).or_default()[index] = percent(row.total.period, whole);
        }
    }
    let size = |[before, after]: [f64; 2]| (after - before).abs();
    let mut changes: Vec<_> = shares.into_iter().filter(|(_, shares)| size(*shares) >= view.limit).collect();
    changes.sort_by(|a, b| size(b.1).total_cmp(&size(a.1)));
    changes
}

fn table(sides: &[Side<'_>; 2], view: &View, out: &mut dyn Write) -> io::Result<()> {
    for (role, Side { name, profile, event }) in ["Baseline", "Now"].iter().zip(sides) {
        let samples = count(profile.events[*event].kept.samples, "sample");
        writeln!(out, "# {role}: {samples} of event '{}' in {name}", profile.events[*event].name)?;
    }
    let head = ["# Change", "Baseline", "Now"].into_iter().chain(view.sort.iter().map(|key| key.heading()));
    let lines = changes(sides, view).into_iter().map(|(cells, [before, after])| {
        let numbers = [format!("{:+.2}%", after - before), format!("{before:.2}%"), format!("{after:.2}%")];
        numbers.into_iter().chain(cells).collect()
    });
    let lines: Vec<_> = [head.map(String::from).collect()].into_iter().chain(lines).collect();
    write!(out, "#\n{}", columns(&lines, 3))
}

fn as_json(sides: &[Side<'_>; 2], view: &View, out: &mut dyn Write) -> io::Result<()> {
    let rows = changes(sides, view).into_iter().map(|(cells, [before, after])| {
        let mut fields = json::keys(view, cells);
        let shares = [("baseline_percent", before), ("percent", after), ("change", after - before)];
        fields.extend(shares.map(|(field, share)| (field.into(), json!(share))));
        fields
    });
    let ([before, after], rows) =
        (sides.each_ref().map(|side| side.profile.events[side.event].kept.samples), rows.collect::<Vec<_>>());
    let event = &sides[1].profile.events[sides[1].event].name;
    writeln!(out, "{}", json!({ "event": event, "baseline_samples": before, "samples": after, "rows": rows }))
}

/// `STACK BEFORE AFTER`, with the baseline scaled to the same total. A comm may change with the build, so there is none.
fn stacks(sides: &[Side<'_>; 2], out: &mut dyn Write) -> io::Result<()> {
    let mut counts = BTreeMap::<_, [u64; 2]>::new();
    for (index, side) in sides.iter().enumerate() {
        folded::for_each(side.profile, side.event, |names, samples| {
            counts.entry(names[1..].join(";")).or_default()[index] += samples;
            Ok(())
        })?;
    }
    let [before, after] = sides.each_ref().map(|side| side.profile.events[side.event].kept.samples as f64);
    // Rounding the running total keeps many small stacks from adding up to nothing.
    let (scaled, mut sum) = (|sum: u64| (sum as f64 * after / before.max(1.0)).round() as u64, 0);
    counts.into_iter().try_for_each(|(stack, [before, after])| {
        sum += before;
        writeln!(out, "{stack} {} {after}", scaled(sum) - scaled(sum - before))
    })
}

/// `sides` has the baseline first.
pub(crate) fn write(format: Format, sides: &[Side<'_>; 2], view: &View, out: &mut dyn Write) -> io::Result<()> {
    match format {
        Format::Table => table(sides, view, out),
        Format::Json => as_json(sides, view, out),
        Format::Folded => stacks(sides, out),
        Format::Flamegraph => flamegraph::draw(&view.title, |lines| stacks(sides, lines), out),
        Format::Tree | Format::Pprof => Err(invalid("this format holds no comparison")),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn copies_of_a_function_go_by_its_name() {
        for name in ["main.parse", "main.parse.llvm.8812", "main.parse.isra.0.constprop.12"] {
            assert_eq!(super::without_suffixes(name), "main.parse");
        }
        assert_eq!(super::without_suffixes("main.init.0"), "main.init.0");
    }
}
