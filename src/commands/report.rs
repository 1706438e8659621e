//! `perfmap-gen report`: shows recordings or packs without perf, alone or against a baseline.

use super::Outcome;
use super::inputs::{Inputs, OpenInput, Purpose};
use crate::base::error::{Error, Result};
use crate::base::log;
use crate::base::packaging::Packaging;
use crate::base::proof::HOW_TO_PROVE;
use crate::base::reason::{NO_SAMPLES, StepsTaken};
use crate::base::text::percent;
use crate::capture::env::Env;
use crate::capture::env::Settings;
use crate::capture::evidence::kernel::{Kernel, KernelFlags};
use crate::report::clock::shown_span;
use crate::report::output::compare::{self, Side};
use crate::report::output::{DebugAdvice, Format, SortKey, View, stack_lines};
use crate::report::profile::Profile;
use crate::report::profile::ProfileSum;
use crate::report::profile::build::{self, Depth, SourceLines};
use crate::report::profile::filter::Filter;
use crate::report::profile::times::Times;
use crate::symbols::demangle::Demangle;
use crate::sys::atomic::{OutputFile, write_output};
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// The tree leaves out branches below this percentage, unless `--percent-limit` is given.
const TREE_PERCENT_LIMIT: f64 = 0.5;

pub(super) struct ReportOptions {
    pub inputs: Inputs,
    pub baseline: Option<Inputs>,
    pub output: PathBuf,
    pub format: Format,
    pub event: Option<String>,
    pub sort: Vec<SortKey>,
    pub times: Option<Times>,
    pub filter: Filter,
    pub children: bool,
    pub inlined: bool,
    pub merge_threads: bool,
    pub percent_limit: Option<f64>,
    pub kernel: KernelFlags,
}

impl ReportOptions {
    fn check_baseline(&self) -> Result<()> {
        let Some(baseline) = &self.baseline else {
            return Ok(());
        };
        if !self.format.can_compare() {
            return Err(Error::usage("this format cannot show a comparison")
                .help("with --baseline, --format takes table, flamegraph, folded or json"));
        }
        let is_shared_stream =
            |path: &PathBuf| OutputFile::is_stream(path) && self.inputs.paths.contains(path);
        if baseline.paths.iter().any(is_shared_stream) {
            return Err(Error::usage("one stream cannot be both recordings")
                .help("save the baseline, and give its name"));
        }
        Ok(())
    }

    /// How much has to be worked out for each sample. What the output does not show is skipped, for speed.
    fn depth(&self, demangle: Demangle, taken: StepsTaken) -> Depth {
        let lines = if self.format.needs_source_lines() {
            SourceLines::Own
        } else if self.sort.contains(&SortKey::Srcline) {
            SourceLines::Innermost
        } else {
            SourceLines::None
        };
        Depth {
            callers: self.children || self.format.needs_callers() || self.filter.needs_callers(),
            inlined: self.inlined,
            lines,
            threads: self.sort.contains(&SortKey::Tid) || !self.filter.tids.is_empty(),
            demangle,
            taken,
        }
    }

    fn view(&self, loaded: &LoadedProfile) -> Result<View> {
        let events = match &self.event {
            Some(name) => vec![required_event(&loaded.profile, name)?],
            None => default_events(&loaded.profile),
        };
        let default_limit = match self.format {
            Format::Tree => TREE_PERCENT_LIMIT,
            _ => 0.0,
        };
        Ok(View {
            events,
            sort: self.sort.clone(),
            children: self.children && (loaded.profile.has_callers || self.inlined),
            limit: self.percent_limit.unwrap_or(default_limit),
            debug_advice: loaded.debug_advice.clone(),
            merge_threads: self.merge_threads,
            title: loaded.name.clone(),
        })
    }

    /// Whether the output has no place for remarks, such as the share of unknown samples, so that they go to stderr.
    fn needs_remarks_on_stderr(&self) -> bool {
        self.baseline.is_some() || !self.format.shows_unknown_samples()
    }
}

/// Fails if the report would be written over one of its recordings.
pub(super) fn check_output(
    output: &Path,
    inputs: &Inputs,
    baseline: Option<&Inputs>,
) -> Result<()> {
    if inputs.contain(output) || baseline.is_some_and(|baseline| baseline.contain(output)) {
        return Err(
            Error::usage("the report would replace the recording").help("give -o another name")
        );
    }
    Ok(())
}

pub(super) fn run(settings: &Settings, options: &ReportOptions) -> Result<Outcome> {
    options.check_baseline()?;
    let mut loaded = load(settings, options, &options.inputs, &options.kernel)?;
    let mut view = options.view(&loaded)?;
    let mut is_complete = view.events.iter().all(|&event| loaded.is_complete(event));
    let first_event = view.events.first().copied();

    if let Some(baseline) = &options.baseline
        && let Some(event) = first_event
    {
        let mut old = load_baseline(settings, options, baseline)?;
        let old_event = matching_event(&old, &loaded.profile.events[event].name)?;
        compare::make_comparable([&mut old.profile, &mut loaded.profile]);
        view.title = format!("{} against {}", loaded.name, old.name);
        let sides = [old.side(old_event), loaded.side(event)];
        write_output(&options.output, |out| {
            compare::write(options.format, &sides, &view, out)
        })?;
        if options.format == Format::Flamegraph
            && let Some(note) = compare::undrawn_note(&sides)
        {
            log::info(format!("{note}; swap -i and --baseline to draw them"));
        }
        old.log_remarks(old_event);
        is_complete &= old.is_complete(old_event);
        old.all_were_whole?;
    } else {
        write_output(&options.output, |out| {
            options.format.write(&loaded.profile, &view, out)
        })?;
    }

    if let Some(event) = first_event
        && options.needs_remarks_on_stderr()
    {
        if view.events.len() > 1 {
            log::info(format!(
                "only the event {} is shown; choose another with --event",
                loaded.profile.events[event].name
            ));
        }
        loaded.log_remarks(event);
    }
    loaded.all_were_whole?;
    Ok(Outcome::complete_if(is_complete))
}

/// The profile of one side, with the filters applied.
struct LoadedProfile {
    name: String,
    profile: Profile,
    debug_advice: DebugAdvice,
    explain_command: String,
    /// Whether a recording was skipped that may have had wanted samples.
    has_gaps: bool,
    /// An error if a recording was cut short or could not be read. It is returned after the report is written.
    all_were_whole: Result<()>,
}

impl LoadedProfile {
    fn is_complete(&self, event: usize) -> bool {
        self.profile.is_complete(event) && !self.has_gaps
    }

    fn side(&self, event: usize) -> Side<'_> {
        Side {
            name: &self.name,
            profile: &self.profile,
            event,
        }
    }

    /// Says how many of the event's samples are unknown or unproven, and how many stacks are cut short.
    fn log_remarks(&self, event: usize) {
        let profile = &self.profile;
        let total = profile.events[event].weight.samples;
        let mut unknown = 0;
        for (.., weight) in profile.unknown(event) {
            unknown += weight.samples;
        }
        if unknown > 0 {
            let share = percent(unknown, total);
            log::info(format!(
                "{share:.2}% of the samples are unknown; {} says why",
                self.explain_command
            ));
        }
        let unproven = profile.unproven(event).samples;
        if unproven > 0 {
            let share = percent(unproven, total);
            log::info(format!(
                "{share:.2}% of the samples are marked [unproven]; {HOW_TO_PROVE}"
            ));
        }
        let nameless = self.debug_advice.lines(profile, event);
        for line in [nameless, stack_lines(profile, event)].concat() {
            log::info(line);
        }
    }
}

/// What the recordings of one side add up to.
#[derive(Default)]
struct Loader {
    sum: ProfileSum,
    samples: u64,
    packages: FxHashMap<String, Packaging>,
    python_advice: BTreeSet<String>,
}

impl Loader {
    fn add(
        &mut self,
        input: &OpenInput<'_>,
        options: &ReportOptions,
        span: Option<&Range<i64>>,
        kernel_files: &KernelFlags,
    ) -> Result<()> {
        let OpenInput {
            env,
            recording,
            resolver,
            ..
        } = *input;
        let depth = options.depth(env.demangle, env.locator.taken());
        let kernel = Kernel::new(env, resolver, kernel_files)?;
        let profile = build::build(
            recording,
            resolver,
            &kernel,
            depth,
            options.times.as_ref(),
            span,
        )?;
        resolver.warn_of_missing_guests();

        let stripped = profile.locations.iter().filter(|it| it.lacks_symbol());
        for (path, packaging) in
            resolver.packages(&stripped.map(|location| &*location.library).collect())
        {
            // Two hosts may have different builds at one path, and then neither is claimed.
            let known = self
                .packages
                .entry(path)
                .or_insert_with(|| packaging.clone());
            if known.package != packaging.package {
                known.package = None;
            }
        }
        self.python_advice.extend(resolver.python_advice());
        self.samples += resolver.session.samples;
        self.sum.add(profile);
        Ok(())
    }
}

fn load(
    settings: &Settings,
    options: &ReportOptions,
    inputs: &Inputs,
    kernel_files: &KernelFlags,
) -> Result<LoadedProfile> {
    let env = Env::new(settings)?;
    let mut loader = Loader::default();
    let tally = inputs.for_each(&env, Purpose::Read, |input| {
        if loader.samples > 0 && matches!(options.times, Some(Times::Shares(_))) {
            return Err(
                Error::usage("--time takes percentages only of one recording")
                    .help("give --since and --until for several"),
            );
        }
        loader.add(&input, options, inputs.span.as_ref(), kernel_files)
    })?;
    inputs.check_some_were_used(&tally)?;
    // With a baseline, a file that the user named may be meant for the other side.
    if options.baseline.is_none() {
        tally.named_files?;
        for advice in loader.python_advice {
            log::info(advice);
        }
    }

    let name = inputs.name();
    let mut profile = loader.sum.finish();
    if loader.samples == 0 {
        log::warn(format!("{name} has no samples: {NO_SAMPLES}"));
    } else if profile.contexts.is_empty() {
        warn_of_empty_time(&name, &profile, options, inputs);
    }
    for unmatched in options.filter.apply(&mut profile, &name) {
        log::warn_error(&unmatched);
    }
    Ok(LoadedProfile {
        name,
        profile,
        debug_advice: DebugAdvice {
            advisor: env.debug_advisor(),
            packages: loader.packages,
        },
        explain_command: inputs.explain_command(),
        has_gaps: tally.has_gaps,
        all_were_whole: tally.all_were_whole,
    })
}

fn warn_of_empty_time(name: &str, profile: &Profile, options: &ReportOptions, inputs: &Inputs) {
    if options.times.is_some()
        && let Some(recorded) = &profile.times
    {
        let first = perf_timestamp(*recorded.start());
        let last = perf_timestamp(*recorded.end());
        log::warn(format!(
            "--time matches no sample in {name}; it has {first},{last}"
        ));
    } else if let Some(span) = &inputs.span {
        log::warn(format!("{name} has no sample {}", shown_span(span)));
    }
}

/// `--merge`, `--vmlinux` and `--kallsyms` describe the main recording, so they do not apply to the baseline.
fn load_baseline(
    settings: &Settings,
    options: &ReportOptions,
    baseline: &Inputs,
) -> Result<LoadedProfile> {
    let settings = Settings {
        merge: Vec::new(),
        ..settings.clone()
    };
    let loaded = load(&settings, options, baseline, &KernelFlags::default());
    match loaded {
Err(error) if baseline.span.is_some() && baseline.span == options.inputs.span => {
Err(error.detail("--since and --until hold for the baseline too, unless it has --baseline-since or --baseline-until"))
}
loaded => loaded,
}
}

/// A time as `perf script --ns` prints it, and as `--time` takes it.
fn perf_timestamp(nanoseconds: u64) -> String {
    let time = Duration::from_nanos(nanoseconds);
    format!("{}.{:09}", time.as_secs(), time.subsec_nanos())
}

/// The events to show without `--event`: those that have samples, or else the first.
fn default_events(profile: &Profile) -> Vec<usize> {
    let mut events = Vec::new();
    for (index, event) in profile.events.iter().enumerate() {
        if event.weight.samples > 0 {
            events.push(index);
        }
    }
    if events.is_empty() && !profile.events.is_empty() {
        events.push(0);
    }
    events
}

/// An event's name without its modifiers and terms, such as `cycles` for `cycles:u`.
fn base_name(event: &str) -> &str {
    event.split([':', '/']).next().unwrap_or(event)
}

/// The event that is called `name`, or else the first that is called so without its modifiers.
fn find_event(profile: &Profile, name: &str) -> Option<usize> {
    let events = &profile.events;
    if let Some(exact) = events.iter().position(|event| event.name == name) {
        return Some(exact);
    }
    events
        .iter()
        .position(|event| base_name(&event.name) == name)
}

fn required_event(profile: &Profile, name: &str) -> Result<usize> {
    if let Some(event) = find_event(profile, name) {
        return Ok(event);
    }
    let names: Vec<_> = profile.events.iter().map(|event| &*event.name).collect();
    Err(Error::usage(format!("the recording has no event {name}"))
        .help(format!("it has {}", names.join(", "))))
}

/// The baseline's event to compare with the one called `name`: the same with any modifiers, or else its first.
fn matching_event(baseline: &LoadedProfile, name: &str) -> Result<usize> {
    let profile = &baseline.profile;
    let same = find_event(profile, name).or_else(|| find_event(profile, base_name(name)));
    if let Some(event) = same {
        return Ok(event);
    }
    log::warn(format!(
        "{} has no event {name}, so two different events are compared",
        baseline.name
    ));
    match default_events(profile).first() {
        Some(&event) => Ok(event),
        None => Err(Error::new(format!("{} has no events", baseline.name))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_s_base_name_has_no_modifiers_or_terms() {
        for (event, base) in [
            ("cycles", "cycles"),
            ("cycles:u", "cycles"),
            ("cpu-clock/freq=99/", "cpu-clock"),
        ] {
            assert_eq!(base_name(event), base);
        }
    }

    #[test]
    fn a_timestamp_has_nine_decimals() {
        assert_eq!(perf_timestamp(12_000_000_345), "12.000000345");
    }
}
