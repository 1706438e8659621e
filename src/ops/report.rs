//! `perfmap-gen report`.

use super::Outcome;
use crate::env::Settings;
use crate::error::{Error, Result};
use crate::evidence::kernel::{Kernel, KernelFlags};
use crate::evidence::{self, Opened};
use crate::id::{Container, Pid};
use crate::log;
use crate::mapping::JIT;
use crate::output::{Format, Key, View};
use crate::process::wanted::Wanted;
use crate::profile::build::{self, Depth};
use crate::profile::{Context, Location, Profile};
use crate::reason::NO_SAMPLES;
use crate::sys::atomic::{is_same_file, write_output};
use crate::text::{percent, printable};
use std::path::PathBuf;

/// A sample is kept if it passes each list that is not empty.
#[derive(Default)]
pub(crate) struct Filter {
    pub comms: Vec<String>,
    pub pids: Vec<Pid>,
    pub wanted: Wanted,
    pub libraries: Vec<String>,
    pub symbols: Vec<String>,
}

impl Filter {
    fn keeps(&self, containers: &[&Container], context: &Context, leaf: &Location) -> bool {
        fn passes<T>(list: &[T], test: impl Fn(&T) -> bool) -> bool {
            list.is_empty() || list.iter().any(test)
        }
        // A C++ name may hold commas, so a value is tried whole as well as as a list.
        let is = |wanted: &String, name: &str| wanted == name || wanted.split(',').any(|wanted| wanted == name);
        // perf's own name for the code of one process's map.
        let is_jit = |wanted: &String| {
            leaf.library == JIT
                && [&JIT[1..], JIT].iter().any(|name| is(wanted, &format!("{name} tid {}", context.pid)))
        };
        passes(&self.comms, |comm| is(comm, &context.comm) || (context.is_guest && is(comm, "exe")))
            && passes(&self.pids, |pid| *pid == context.pid)
            && (self.wanted.is_empty() || context.container.as_ref().is_some_and(|own| containers.contains(&own)))
            && passes(&self.libraries, |library| {
                is(library, leaf.library_name()) || is(library, &leaf.library) || is_jit(library)
            })
            && passes(&self.symbols, |symbol| is(symbol, &leaf.frame.function))
    }
}

pub(crate) struct Request {
    pub input: PathBuf,
    pub output: PathBuf,
    pub format: Format,
    pub event: Option<String>,
    pub sort: Vec<Key>,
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

pub(crate) fn run(settings: &Settings, request: Request) -> Result<Outcome> {
    let Request { input, output, format, mut sort, .. } = request;
    if is_same_file(&input, &output) {
        return Err(Error::usage("the report would replace the recording").help("give -o another name"));
    }
    let (source, session) = Opened::open(settings, &input)?;
    let replay = evidence::replay(&source.env, session);
    if request.lines && !sort.contains(&Key::Srcline) {
        sort.push(Key::Srcline);
    }
    let depth = Depth {
        callers: request.children || format != Format::Table,
        inlined: request.inlined,
        lines: sort.contains(&Key::Srcline),
        demangle: settings.demangle,
        taken: source.env.locator.taken(),
    };
    let mut profile =
        build::build(&source.recording, &replay, &Kernel::new(&source.env, &replay, &request.kernel)?, depth)?;
    evidence::check_named_files(&source.env, &replay)?;
    let all: Vec<_> = profile.contexts.iter().filter_map(|context| context.container.clone()).collect();
    let containers = request.filter.wanted.among(&all);
    request.filter.wanted.check_found(&all, "in the recording").unwrap_or_else(|error| log::setback(&error));
    profile.retain(|context, leaf| request.filter.keeps(&containers, context, leaf));
    if replay.session.samples == 0 {
        log::warn(format!("{} has no samples: {NO_SAMPLES}", source.recording.name));
    }
    let view = View {
        events: events(&profile, request.event.as_deref())?,
        sort,
        children: request.children && (profile.has_callers || request.inlined),
        limit: request.limit.unwrap_or(if format == Format::Tree { 0.5 } else { 0.0 }),
        taken: crate::stock_perf::taken(&source.env, &replay),
        title: printable(source.recording.name.as_bytes()).into(),
    };
    write_output(&output, |out| format.write(&profile, &view, out))?;
    if let (Format::Folded | Format::Flamegraph | Format::Pprof, Some(&first)) = (format, view.events.first()) {
        let event = &profile.events[first];
        if view.events.len() > 1 {
            log::info(format!("this is the event {}; choose another with --event", event.name));
        }
        let unknown = profile.unknown(first).iter().map(|(.., weight)| weight.samples).sum();
        if unknown > 0 {
            log::info(format!(
                "{:.2}% of the samples are unknown; `perfmap-gen explain -i` says why",
                percent(unknown, event.weight.samples)
            ));
        }
    }
    let complete = view.events.iter().all(|&event| profile.unknown(event).is_empty());
    // Freeing each stack takes a tenth of the time, and the program is about to end.
    std::mem::forget(profile);
    Ok(Outcome::complete_if(complete))
}
