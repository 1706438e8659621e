//! `perfmap-gen report`: shows a recording or a pack without perf, alone or against a baseline.

use super::Outcome;
use crate::base::error::{Error, Result};
use crate::base::log;
use crate::base::proof::HOW_TO_PROVE;
use crate::base::reason::{NO_SAMPLES, StepsTaken};
use crate::base::text::{percent, printable};
use crate::capture::env::Settings;
use crate::capture::evidence::kernel::{Kernel, KernelFlags};
use crate::capture::evidence::{self, Opened};
use crate::report::output::compare::{self, Side};
use crate::report::output::{DebugAdvice, Format, SortKey, View, stack_lines};
use crate::report::profile::Profile;
use crate::report::profile::build::{self, Depth, SourceLines};
use crate::report::profile::filter::Filter;
use crate::report::profile::times::Times;
use crate::sys::atomic::{OutputFile, is_same_file, write_output};
use std::path::{Path, PathBuf};
use std::time::Duration;

/// The tree leaves out branches below this percentage, unless `--percent-limit` is given.
const TREE_PERCENT_LIMIT: f64 = 0.5;

pub(super) struct ReportOptions {
    pub input: PathBuf,
    pub baseline: Option<PathBuf>,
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
        if OutputFile::is_stream(baseline) && *baseline == self.input {
            return Err(Error::usage("one stream cannot be both recordings")
                .help("save the baseline, and give its name"));
        }
        Ok(())
    }

    /// How much has to be worked out for each sample. What the output does not show is skipped, for speed.
    fn depth(&self, settings: &Settings, taken: StepsTaken) -> Depth {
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
            demangle: settings.demangle,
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
pub(super) fn check_output(output: &Path, input: &Path, baseline: Option<&Path>) -> Result<()> {
    for recording in baseline.into_iter().chain([input]) {
        if is_same_file(recording, output) {
            return Err(
                Error::usage("the report would replace the recording").help("give -o another name")
            );
        }
    }
    Ok(())
}

pub(super) fn run(settings: &Settings, options: &ReportOptions) -> Result<Outcome> {
    options.check_baseline()?;
    let mut loaded = load(settings, options, &options.input, &options.kernel)?;
    let mut view = options.view(&loaded)?;
    let mut is_complete = view
        .events
        .iter()
        .all(|&event| loaded.profile.is_complete(event));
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
        is_complete &= old.profile.is_complete(old_event);
        old.stream_was_whole?;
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
    loaded.stream_was_whole?;
    Ok(Outcome::complete_if(is_complete))
}

/// The profile of one recording, with the filters applied.
struct LoadedProfile {
    name: String,
    profile: Profile,
    debug_advice: DebugAdvice,
    /// An error if the recording came through a pipe and was cut short. It is returned after the report is written.
    stream_was_whole: Result<()>,
}

impl LoadedProfile {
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
                "{share:.2}% of the samples are unknown; `perfmap-gen explain -i {}` says why",
                self.name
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

fn load(
    settings: &Settings,
    options: &ReportOptions,
    input: &Path,
    kernel_files: &KernelFlags,
) -> Result<LoadedProfile> {
    let (opened, session) = Opened::open(settings, input)?;
    let env = &opened.env;
    let recording = &opened.recording;
    let resolver = evidence::resolver(env, &opened.recording, session)?;
    let depth = options.depth(settings, env.locator.taken());
    let kernel = Kernel::new(env, &resolver, kernel_files)?;
    let times = options.times.as_ref();
    let mut profile = build::build(recording, &resolver, &kernel, depth, times)?;
    // With two recordings, a file that the user named may be meant for the other one.
    if options.baseline.is_none() {
        evidence::check_named_files(env, &resolver)?;
        for advice in resolver.python_advice() {
            log::info(advice);
        }
    }

    let name = &recording.name;
    if resolver.session.samples == 0 {
        log::warn(format!("{name} has no samples: {NO_SAMPLES}"));
    } else if times.is_some()
        && profile.contexts.is_empty()
        && let Some(recorded) = &profile.times
    {
        let first = perf_timestamp(*recorded.start());
        let last = perf_timestamp(*recorded.end());
        log::warn(format!(
            "--time matches no sample in {name}; it has {first},{last}"
        ));
    }
    resolver.warn_of_missing_guests();
    for unmatched in options.filter.apply(&mut profile, name) {
        log::warn_error(&unmatched);
    }
    let stripped = profile.locations.iter().filter(|it| it.lacks_symbol());
    let debug_advice = DebugAdvice {
        advisor: env.debug_advisor(),
        packages: resolver.packages(&stripped.map(|location| &*location.library).collect()),
    };
    Ok(LoadedProfile {
        name: printable(name.as_bytes()).into(),
        profile,
        debug_advice,
        stream_was_whole: recording.check_stream_was_whole(),
    })
}

/// `--merge`, `--vmlinux` and `--kallsyms` describe the main recording, so they do not apply to the baseline.
fn load_baseline(
    settings: &Settings,
    options: &ReportOptions,
    baseline: &Path,
) -> Result<LoadedProfile> {
    let settings = Settings {
        merge: Vec::new(),
        ..settings.clone()
    };
    load(&settings, options, baseline, &KernelFlags::default())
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
