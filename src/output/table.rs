//! A table like that of `perf report --stdio`.

use super::{Key, View, columns, rank};
use crate::profile::{Profile, Weight};
use crate::text::{count, percent};
use std::io::{self, Write};

pub(super) fn heading(profile: &Profile, event: usize, out: &mut dyn Write) -> io::Result<()> {
    let (total, kept) = (&profile.events[event], profile.events[event].kept.samples);
    writeln!(out, "# {} of event '{}', {} lost", count(kept, "sample"), total.name, profile.lost)?;
    if kept < total.weight.samples {
        writeln!(out, "# Shares are of the {} before the filters", total.weight.samples)?;
    }
    writeln!(out, "#")
}

/// The share of stacks that are cut, if any are, and then that of each cause with its cure.
pub(crate) fn cut_lines(profile: &Profile, event: usize) -> Vec<String> {
    let (cuts, whole) = (profile.cuts(event), profile.events[event].weight.period);
    let sum = cuts.iter().map(|(.., weight)| weight.period).reduce(u64::saturating_add);
    let causes = cuts.iter().take(10).map(|(cut, library, weight)| {
        let ((cause, cure), place) = (cut.words(), library.map(|library| format!("{library}: ")).unwrap_or_default());
        format!("{:6.2}%  {place}{cause}; {cure}", percent(weight.period, whole))
    });
    sum.map(|sum| format!("{:.2}% of the stacks are cut", percent(sum, whole))).into_iter().chain(causes).collect()
}

/// What share has no name or lacks callers, and why.
pub(super) fn footer(profile: &Profile, view: &View, event: usize, out: &mut dyn Write) -> io::Result<()> {
    let (unknown, whole) = (profile.unknown(event), profile.events[event].weight.period);
    let sum = unknown.iter().map(|(.., weight)| weight.period).fold(0, u64::saturating_add);
    writeln!(out, "#\n# {:.2}% unknown", percent(sum, whole))?;
    for (reason, library, step, weight) in unknown.iter().take(10) {
        writeln!(out, "# {:6.2}%  {library}: {reason}; {step}", percent(weight.period, whole))?;
    }
    let nameless = profile.stacks(event).filter(|stack| profile.location(stack.frames[0]).is_nameless);
    let share = percent(nameless.map(|stack| stack.weight.period).fold(0, u64::saturating_add), whole);
    if share >= 0.5 {
        let step = crate::Reason::NoSymbol.next_step(view.taken);
        writeln!(out, "# {share:.2}% is in functions that have bounds but no name; {step}")?;
    }
    cut_lines(profile, event).iter().try_for_each(|line| writeln!(out, "# {line}"))
}

pub(super) fn write(profile: &Profile, view: &View, out: &mut dyn Write) -> io::Result<()> {
    for (index, &event) in view.events.iter().enumerate() {
        let share = |weight: Weight| format!("{:.2}%", percent(weight.period, profile.events[event].weight.period));
        let numbers: &[&str] =
            if view.children { &["# Children", "Self", "Samples"] } else { &["# Overhead", "Samples"] };
        let head = numbers.iter().copied().chain(view.sort.iter().map(|key| key.heading())).map(String::from).collect();
        let lines = rank::rows(profile, view, event).into_iter().map(|row| {
            let numbers = view
                .children
                .then(|| share(row.total))
                .into_iter()
                .chain([share(row.own), row.own.samples.to_string()]);
            let (mode, inlined) = (
                if row.location.in_kernel { "[k]" } else { "[.]" },
                if row.location.frame.inlined { " (inlined)" } else { "" },
            );
            let cells = row
                .cells
                .into_iter()
                .zip(&view.sort)
                .map(|(cell, key)| if *key == Key::Symbol { format!("{mode} {cell}{inlined}") } else { cell });
            numbers.chain(cells).collect()
        });
        if index > 0 {
            writeln!(out)?;
        }
        heading(profile, event, out)?;
        out.write_all(columns(&[head].into_iter().chain(lines).collect::<Vec<_>>(), numbers.len()).as_bytes())?;
        footer(profile, view, event, out)?;
    }
    Ok(())
}
