//! `perfmap-gen report`.

use super::Outcome;
use crate::env::Settings;
use crate::error::{Error, Result};
use crate::evidence::kernel::{Kernel, KernelFlags};
use crate::evidence::{self, Opened};
use crate::log;
use crate::output::compare::{self, Side};
use crate::output::{Format, Key, View, cut_lines};
use crate::profile::Profile;
use crate::profile::build::{self, Depth, Lines};
use crate::profile::filter::Filter;
use crate::profile::times::Times;
use crate::reason::{NO_SAMPLES, Taken};
use crate::sys::atomic::{Output, is_same_file, write_output};
use crate::text::{percent, printable};
use std::path::{Path, PathBuf};

pub(crate) struct Request {
    pub input: PathBuf,
    pub baseline: Option<PathBuf>,
    pub output: PathBuf,
    pub format: Format,
    pub event: Option<String>,
    pub sort: Vec<Key>,
    pub times: Option<Times>,
    pub filter: Filter,
    pub children: bool,
    pub inlined: bool,
    pub lines: bool,
    pub limit: Option<f64>,
    pub kernel: KernelFlags,
}

fn events(profile: &Profile, wanted: Option<&str>) -> Result<Vec<usize>> {
    let all = profile.events.iter().enumerate();
    let Some(wanted) = wanted else {
        let sampled: Vec<_> =
            all.clone().filter(|(_, event)| event.weight.samples > 0).map(|(index, _)| index).collect();
        return Ok(if sampled.is_empty() { all.map(|(index, _)| index).take(1).collect() } else { sampled });
    };
    let found = all
        .clone()
        .find(|(_, event)| event.name == wanted)
        .or(all.clone().find(|(_, event)| event.name.split([':', '/']).next() == Some(wanted)));
    found.map(|(index, _)| vec![index]).ok_or_else(|| {
        let names: Vec<_> = profile.events.iter().map(|event| &*event.name).collect();
        Error::usage(format!("the recording has no event {wanted}")).help(format!("it has {}", names.join(", ")))
    })
}

/// A recording's profile, filtered.
struct Loaded {
    name: String,
    profile: Profile,
    taken: Taken,
}

fn load(settings: &Settings, request: &Request, input: &Path, kernel: &KernelFlags) -> Result<Loaded> {
    let Request { format, sort, filter, .. } = request;
    if is_same_file(input, &request.output) {
        return Err(Error::usage("the report would replace the recording").help("give -o another name"));
    }
    let (source, session) = Opened::open(settings, input)?;
    let (replay, name) = (evidence::replay(&source.env, session), &source.recording.name);
    let depth = Depth {
        callers: request.children || *format != Format::Table || filter.needs_callers(),
        inlined: request.inlined,
        lines: match format {
            Format::Pprof => Lines::Own,
            _ if sort.contains(&Key::Srcline) => Lines::Innermost,
            _ => Lines::None,
        },
        threads: sort.contains(&Key::Tid) || !filter.tids.is_empty(),
        demangle: settings.demangle,
        taken: source.env.locator.taken(),
    };
    let kernel = Kernel::new(&source.env, &replay, kernel)?;
    let mut profile = build::build(&source.recording, &replay, &kernel, depth, request.times.as_ref())?;
    // With two recordings, a file may be meant for the other.
    if request.baseline.is_none() {
        evidence::check_named_files(&source.env, &replay)?;
    }
    if replay.session.samples == 0 {
        log::warn(format!("{name} has no samples: {NO_SAMPLES}"));
    } else if let Some(all) = profile.times.as_ref().filter(|_| request.times.is_some() && profile.contexts.is_empty())
    {
        let [first, last] =
            [all.start(), all.end()].map(|time| format!("{}.{:09}", time / 1_000_000_000, time % 1_000_000_000));
        log::warn(format!("--time matches no sample in {name}; it has {first},{last}"));
    }
    filter.apply(&mut profile, name).iter().for_each(log::setback);
    Ok(Loaded {
        name: printable(name.as_bytes()).into(),
        profile,
        taken: crate::stock_perf::taken(&source.env, &replay),
    })
}

/// Says what a format has no place for.
fn tell(Loaded { name, profile, .. }: &Loaded, event: usize) {
    let unknown = profile.unknown(event).iter().map(|(.., weight)| weight.samples).sum();
    if unknown > 0 {
        let share = percent(unknown, profile.events[event].weight.samples);
        log::info(format!("{share:.2}% of the samples are unknown; `perfmap-gen explain -i {name}` says why"));
    }
    cut_lines(profile, event).iter().for_each(log::info);
}

/// The baseline's event that is like `event` of `new`, or else its first.
fn counterpart(old: &Loaded, new: &Loaded, event: usize) -> Result<usize> {
    let name = &*new.profile.events[event].name;
    let alike = events(&old.profile, Some(name)).or_else(|_| events(&old.profile, name.split([':', '/']).next()));
    let all = alike.or_else(|_| {
        log::warn(format!("{} has no event {name}, so two different events are compared", old.name));
        events(&old.profile, None)
    })?;
    all.first().copied().ok_or_else(|| Error::new(format!("{} has no events", old.name)))
}

fn check_baseline(request: &Request, baseline: &Path) -> Result<()> {
    match request.format {
        Format::Tree | Format::Pprof => Err(Error::usage("this format cannot show a comparison")
            .help("with --baseline, --format takes table, flamegraph, folded or json")),
        _ if Output::is_stream(baseline) && baseline == request.input => {
            Err(Error::usage("one stream cannot be both recordings").help("save the baseline, and give its name"))
        }
        _ => Ok(()),
    }
}

pub(crate) fn run(settings: &Settings, mut request: Request) -> Result<Outcome> {
    if request.lines && !request.sort.contains(&Key::Srcline) {
        request.sort.push(Key::Srcline);
    }
    request.baseline.iter().try_for_each(|baseline| check_baseline(&request, baseline))?;
    let (mut new, format) = (load(settings, &request, &request.input, &request.kernel)?, request.format);
    let mut view = View {
        events: events(&new.profile, request.event.as_deref())?,
        sort: request.sort.clone(),
        children: request.children && (new.profile.has_callers || request.inlined),
        limit: request.limit.unwrap_or(if format == Format::Tree { 0.5 } else { 0.0 }),
        taken: new.taken,
        title: new.name.clone(),
    };
    let mut complete = view.events.iter().all(|&event| new.profile.unknown(event).is_empty());
    let first = view.events.first().copied();
    if let Some((baseline, event)) = request.baseline.as_ref().zip(first) {
        // These options are about one recording's processes and kernel.
        let settings = Settings { merge: Vec::new(), ..settings.clone() };
        let mut old = load(&settings, &request, baseline, &KernelFlags::default())?;
        let old_event = counterpart(&old, &new, event)?;
        [&mut old.profile, &mut new.profile].into_iter().for_each(compare::make_comparable);
        view.title = format!("{} against {}", new.name, old.name);
        let sides = [(&old, old_event), (&new, event)].map(|(Loaded { name, profile, .. }, event)| Side {
            name,
            profile,
            event,
        });
        write_output(&request.output, |out| compare::write(format, &sides, &view, out))?;
        tell(&old, old_event);
        complete &= old.profile.unknown(old_event).is_empty();
    } else {
        write_output(&request.output, |out| format.write(&new.profile, &view, out))?;
    }
    let is_bare = request.baseline.is_some() || matches!(format, Format::Folded | Format::Flamegraph | Format::Pprof);
    if let Some(event) = first.filter(|_| is_bare) {
        if view.events.len() > 1 {
            log::info(format!("this is the event {}; choose another with --event", new.profile.events[event].name));
        }
        tell(&new, event);
    }
    Ok(Outcome::complete_if(complete))
}
