//! The comments above and below a table or a tree: what was sampled, and what lacks a name or callers.

use super::view::View;
use crate::base::debug_advice::DebugAdvisor;
use crate::base::packaging::Packaging;
use crate::base::proof::HOW_TO_PROVE;
use crate::base::text::count;
use crate::report::clock;
use crate::report::profile::{CallerTotals, CutTotal, Profile, Weight};
use rustc_hash::FxHashMap;
use std::io::{self, Write};

/// How many causes of unknown samples are listed, and how many of cut stacks.
const MOST_CAUSES: usize = 10;
/// Functions without symbols are mentioned only if they have at least this percentage.
const NOTABLE_NAMELESS: f64 = 0.5;

/// When the profile was recorded and in how many files, as far as either is worth saying.
pub(super) fn coverage(profile: &Profile) -> Option<String> {
    let span = profile.span.as_ref().map(clock::shown_span);
    let files = (profile.recordings > 1).then(|| format!("in {} files", profile.recordings));
    let parts: Vec<String> = span.into_iter().chain(files).collect();
    (!parts.is_empty()).then(|| parts.join(", "))
}

pub(super) fn write_heading(
    profile: &Profile,
    event: usize,
    out: &mut dyn Write,
) -> io::Result<()> {
    let total = &profile.events[event];
    let samples = count(total.kept.samples, "sample");
    writeln!(
        out,
        "# {samples} of event '{}', {} lost",
        total.name, profile.lost
    )?;
    if let Some(coverage) = coverage(profile) {
        writeln!(out, "# Recorded {coverage}")?;
    }
    if total.kept.samples < total.weight.samples {
        writeln!(
            out,
            "# Shares are of the {} before the filters",
            total.weight.samples
        )?;
    }
    writeln!(out, "#")
}

/// Says what share of the samples has no proven name or lacks callers, and what to do about that.
pub(super) fn write_footer(
    profile: &Profile,
    view: &View,
    event: usize,
    out: &mut dyn Write,
) -> io::Result<()> {
    let total = &profile.events[event];

    let unknown = profile.unknown(event);
    let mut all_unknown = Weight::default();
    for &(.., weight) in &unknown {
        all_unknown += weight;
    }
    writeln!(out, "#\n# {:.2}% unknown", total.share(all_unknown))?;
    for &(reason, library, next_step, weight) in unknown.iter().take(MOST_CAUSES) {
        let share = total.share(weight);
        writeln!(out, "# {share:6.2}%  {library}: {reason}; {next_step}")?;
    }

    let unproven = profile.unproven(event);
    if unproven.samples > 0 {
        let share = total.share(unproven);
        writeln!(out, "# {share:.2}% marked [unproven]; {HOW_TO_PROVE}")?;
    }

    let nameless = view.debug_advice.lines(profile, event);
    for line in [nameless, stack_lines(profile, event)].concat() {
        writeln!(out, "# {line}")?;
    }
    Ok(())
}

/// What it takes to say how the stripped binaries of a profile get their names.
#[derive(Clone, Default)]
pub(crate) struct DebugAdvice {
    pub advisor: DebugAdvisor,
    /// Where each of them is from, by its path.
    pub packages: FxHashMap<String, Packaging>,
}

impl DebugAdvice {
    /// The libraries with the most nameless samples, and the next steps. It is empty if there are few such samples.
    pub fn lines(&self, profile: &Profile, event: usize) -> Vec<String> {
        let total = &profile.events[event];
        let nameless = profile.nameless(event);
        let mut all = Weight::default();
        for &(_, weight) in &nameless {
            all += weight;
        }
        let share = total.share(all);
        if share < NOTABLE_NAMELESS {
            return Vec::new();
        }
        let mut lines = vec![format!(
            "{share:.2}% is in stripped code, which has no name without its debug file"
        )];
        let mut listed = Vec::new();
        for &(library, weight) in nameless.iter().take(MOST_CAUSES) {
            let share = total.share(weight);
            if share < NOTABLE_NAMELESS && !listed.is_empty() {
                break;
            }
            let packaging = self.packages.get(library).cloned().unwrap_or_default();
            let package = packaging.in_parentheses();
            lines.push(format!("{share:6.2}%  {library}{package}"));
            listed.push(packaging);
        }
        for step in self.advisor.steps(&listed) {
            lines.push(format!("next: {step}"));
        }
        lines
    }
}

/// What the callers lack: names, proof, or the outer part of their stacks. It is empty if they lack nothing.
pub(crate) fn stack_lines(profile: &Profile, event: usize) -> Vec<String> {
    let profile = profile.with_callers();
    [caller_lines(profile, event), cut_lines(profile, event)].concat()
}

fn caller_lines(profile: &Profile, event: usize) -> Vec<String> {
    let callers = CallerTotals::of(profile, event);
    let mut lines = Vec::new();
    let mut all_unknown = Weight::default();
    for &(.., weight) in &callers.unknown {
        all_unknown += weight;
    }
    if all_unknown.samples > 0 {
        let share = callers.share(all_unknown);
        lines.push(format!(
            "{share:.2}% of the callers in user space are unknown"
        ));
    }
    for &(reason, library, next_step, weight) in callers.unknown.iter().take(MOST_CAUSES) {
        let share = callers.share(weight);
        lines.push(format!("{share:6.2}%  {library}: {reason}; {next_step}"));
    }
    if callers.unproven.samples > 0 {
        let share = callers.share(callers.unproven);
        lines.push(format!(
            "{share:.2}% of the callers in user space are marked [unproven]; {HOW_TO_PROVE}"
        ));
    }
    let share = callers.share(callers.nameless);
    if share >= NOTABLE_NAMELESS {
        lines.push(format!(
            "{share:.2}% of the callers in user space have bounds but no name; `perfmap-gen explain -i` says how to get the names"
        ));
    }
    lines
}

/// A line with the share of the stacks that are cut, and then one for each cause. It is empty if no stack is cut.
fn cut_lines(profile: &Profile, event: usize) -> Vec<String> {
    let total = &profile.events[event];
    let cuts = profile.cuts(event);
    if cuts.is_empty() {
        return Vec::new();
    }
    let mut all_cut = Weight::default();
    for cut in &cuts {
        all_cut += cut.weight;
    }
    let mut lines = vec![format!(
        "{:.2}% of the stacks are cut",
        total.share(all_cut)
    )];
    for &CutTotal {
        cut,
        library,
        weight,
    } in cuts.iter().take(MOST_CAUSES)
    {
        let share = total.share(weight);
        let cause = cut.cause_in(library);
        lines.push(format!("{share:6.2}%  {cause}; {}", cut.next_step()));
    }
    lines
}
