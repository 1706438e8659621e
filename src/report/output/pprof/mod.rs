//! pprof's format, which is a gzipped protobuf message.

mod messages;

use super::view::View;
use crate::report::profile::{Cut, EventTotal, FxIndexSet, Profile, SampleContext, WeightedStack};
use flate2::Compression;
use flate2::write::GzEncoder;
use messages::{
    PprofFunction, PprofLabel, PprofLine, PprofLocation, PprofMapping, PprofProfile, PprofSample,
    PprofValueType,
};
use prost::Message;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::io::{self, Write};

const NO_MAPPING: u64 = 0;

pub(super) fn write(profile: &Profile, view: &View, out: &mut dyn Write) -> io::Result<()> {
    let event = view.events.first().copied();
    let mut builder = PprofBuilder::new(profile);
    // Readers take the first mapping for the program.
    if let Some(event) = event
        && let Some(program) = main_program(profile, event)
    {
        builder.libraries.insert(program);
    }
    builder.add_locations(profile);
    let cut_location = builder.add_location(NO_MAPPING, Cut::LABEL, "", 0);
    builder.add_mappings();
    if let Some(event) = event {
        builder.set_event(&profile.events[event]);
        for stack in profile.stacks(event) {
            builder.add_sample(profile, &stack, cut_location);
        }
    }
    let mut gzip = GzEncoder::new(out, Compression::fast());
    gzip.write_all(&builder.finish().encode_to_vec())?;
    gzip.finish()?;
    Ok(())
}

/// The program that has the most samples, under the name that its locations have for their library.
fn main_program(profile: &Profile, event: usize) -> Option<&str> {
    let mut samples = BTreeMap::<&str, u64>::new();
    for stack in profile.stacks(event) {
        if let Some(program) = &stack.context.program {
            *samples.entry(program).or_default() += stack.weight.samples;
        }
    }
    let (path, _) = samples.into_iter().max_by_key(|(_, samples)| *samples)?;
    // In an injected recording, the path may have a suffix that starts with `#`, or a directory in front of it.
    for location in &profile.locations {
        if let Some(suffix) = path.strip_prefix(&location.library)
            && (suffix.is_empty() || suffix.starts_with('#'))
        {
            return Some(&location.library);
        }
    }
    for location in &profile.locations {
        if path.ends_with(&location.library) {
            return Some(&location.library);
        }
    }
    Some(path)
}

/// pprof's ID for the item at an index.
fn id_at(index: usize) -> u64 {
    index as u64 + 1
}

struct PprofBuilder<'a> {
    message: PprofProfile,
    strings: PprofStrings,
    /// Each library becomes one mapping.
    libraries: FxIndexSet<&'a str>,
    mappings_with_lines: FxHashSet<u64>,
    /// The name and the source file of each function, as indexes into `strings`.
    functions: FxIndexSet<(i64, i64)>,
    /// The location for each list of inlined calls and the function that they are in.
    with_inlined: FxHashMap<Vec<u32>, u64>,
}

#[derive(Default)]
struct PprofStrings(FxIndexSet<String>);

impl PprofStrings {
    /// The index of `text`, which is added if it is new.
    fn intern(&mut self, text: &str) -> i64 {
        match self.0.get_index_of(text) {
            Some(index) => index as i64,
            None => self.0.insert_full(text.into()).0 as i64,
        }
    }
}

impl<'a> PprofBuilder<'a> {
    fn new(profile: &Profile) -> Self {
        let mut strings = PprofStrings::default();
        // The format requires the first string to be empty.
        strings.intern("");
        Self {
            message: PprofProfile {
                time_nanos: profile.started,
                duration_nanos: profile.duration,
                ..PprofProfile::default()
            },
            strings,
            libraries: FxIndexSet::default(),
            mappings_with_lines: FxHashSet::default(),
            functions: FxIndexSet::default(),
            with_inlined: FxHashMap::default(),
        }
    }

    /// Adds the profile's locations. They come before any other, so that each one's ID follows from its index.
    fn add_locations(&mut self, profile: &'a Profile) {
        for location in &profile.locations {
            let mapping = id_at(self.libraries.insert_full(&location.library).0);
            let file = location.frame.file.as_deref().unwrap_or_default();
            let line = location.frame.line;
            self.add_location(mapping, &location.name(), file, line.unwrap_or(0));
            if line.is_some() {
                self.mappings_with_lines.insert(mapping);
            }
        }
    }

    /// Returns the new location's ID.
    fn add_location(&mut self, mapping: u64, name: &str, file: &str, line: u32) -> u64 {
        let name = self.strings.intern(name);
        let file = self.strings.intern(file);
        let line = PprofLine {
            function: id_at(self.functions.insert_full((name, file)).0),
            line: line.into(),
        };
        let id = id_at(self.message.locations.len());
        self.message.locations.push(PprofLocation {
            id,
            mapping,
            lines: vec![line],
        });
        id
    }

    fn add_mappings(&mut self) {
        for (index, library) in self.libraries.iter().enumerate() {
            let id = id_at(index);
            let has_lines = self.mappings_with_lines.contains(&id);
            self.message.mappings.push(PprofMapping {
                id,
                file: self.strings.intern(library),
                has_functions: true,
                has_files: has_lines,
                has_lines,
            });
        }
    }

    /// Says what the two values of each sample are: a number of samples, and the sum of their periods.
    fn set_event(&mut self, event: &EventTotal) {
        let period = if event.is_time {
            self.value_type("cpu", "nanoseconds")
        } else {
            self.value_type(&event.name, "count")
        };
        let samples = self.value_type("samples", "count");
        self.message.sample_types = vec![samples, period.clone()];
        self.message.period_type = Some(period);
        self.message.period = (event.weight.period / event.weight.samples.max(1)) as i64;
    }

    fn value_type(&mut self, kind: &str, unit: &str) -> PprofValueType {
        PprofValueType {
            kind: self.strings.intern(kind),
            unit: self.strings.intern(unit),
        }
    }

    /// One location for a function and the calls that are inlined in it, which come first. It has a line for each.
    fn location_of(&mut self, frames: &[u32]) -> u64 {
        if let &[only] = frames {
            return id_at(only as usize);
        }
        if let Some(&id) = self.with_inlined.get(frames) {
            return id;
        }
        let mut location = PprofLocation {
            id: id_at(self.message.locations.len()),
            ..PprofLocation::default()
        };
        for &frame in frames {
            let own = &self.message.locations[frame as usize];
            location.mapping = own.mapping;
            for &PprofLine { function, line } in &own.lines {
                location.lines.push(PprofLine { function, line });
            }
        }
        let id = location.id;
        self.message.locations.push(location);
        self.with_inlined.insert(frames.to_vec(), id);
        id
    }

    fn add_sample(&mut self, profile: &Profile, stack: &WeightedStack<'_>, cut_location: u64) {
        let mut locations =
            Vec::with_capacity(stack.frames.len() + usize::from(stack.cut.is_some()));
        let is_inlined = |&id: &u32| profile.locations[id as usize].frame.inlined;
        for frames in stack.frames.split_inclusive(|id| !is_inlined(id)) {
            locations.push(self.location_of(frames));
        }
        if stack.cut.is_some() {
            locations.push(cut_location);
        }
        let labels = self.labels(stack.context);
        self.message.samples.push(PprofSample {
            locations,
            values: vec![stack.weight.samples as i64, stack.weight.period as i64],
            labels,
        });
    }

    fn labels(&mut self, context: &SampleContext) -> Vec<PprofLabel> {
        let pid = context.pid.to_string();
        let tid = context.tid.map(|tid| tid.to_string());
        let mut labels = Vec::new();
        for (key, text) in [
            ("comm", Some(context.comm.as_str())),
            ("pid", Some(pid.as_str())),
            ("tid", tid.as_deref()),
            ("container", context.container_id()),
            ("container_name", context.container_name()),
            ("pod", context.pod()),
        ] {
            if let Some(text) = text {
                labels.push(PprofLabel {
                    text: self.strings.intern(text),
                    key: self.strings.intern(key),
                });
            }
        }
        labels
    }

    fn finish(mut self) -> PprofProfile {
        for (index, (name, file)) in self.functions.into_iter().enumerate() {
            let id = id_at(index);
            self.message
                .functions
                .push(PprofFunction { id, name, file });
        }
        self.message.strings = self.strings.0.into_iter().collect();
        self.message
    }
}
