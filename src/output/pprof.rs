//! pprof's gzipped protobuf. The field numbers are those of its `profile.proto`.

use super::View;
use crate::profile::{Cut, FxIndexSet, Profile};
use prost::Message;
use std::collections::BTreeMap;
use std::io::{self, Write};

#[derive(Message)]
struct Pprof {
    #[prost(message, repeated, tag = "1")]
    sample_types: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<Sample>,
    #[prost(message, repeated, tag = "3")]
    mappings: Vec<Mapping>,
    #[prost(message, repeated, tag = "4")]
    locations: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    functions: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    strings: Vec<String>,
    #[prost(int64, tag = "9")]
    time_nanos: i64,
    #[prost(int64, tag = "10")]
    duration_nanos: i64,
    #[prost(message, optional, tag = "11")]
    period_type: Option<ValueType>,
    #[prost(int64, tag = "12")]
    period: i64,
}

#[derive(Clone, Message)]
struct ValueType {
    #[prost(int64, tag = "1")]
    kind: i64,
    #[prost(int64, tag = "2")]
    unit: i64,
}

#[derive(Message)]
struct Sample {
    #[prost(uint64, repeated, tag = "1")]
    locations: Vec<u64>,
    #[prost(int64, repeated, tag = "2")]
    values: Vec<i64>,
    #[prost(message, repeated, tag = "3")]
    labels: Vec<Label>,
}

#[derive(Message)]
struct Label {
    #[prost(int64, tag = "1")]
    key: i64,
    #[prost(int64, tag = "2")]
    text: i64,
}

#[derive(Message)]
struct Mapping {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(int64, tag = "5")]
    file: i64,
    /// Keeps readers from looking for the binary.
    #[prost(bool, tag = "7")]
    has_functions: bool,
    #[prost(bool, tag = "8")]
    has_files: bool,
    #[prost(bool, tag = "9")]
    has_lines: bool,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    mapping: u64,
    #[prost(message, repeated, tag = "4")]
    lines: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function: u64,
    #[prost(int64, tag = "2")]
    line: i64,
}

/// It has no system name: pprof would "simplify" a name that equals it, and drop what is in `<>`.
#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(int64, tag = "2")]
    name: i64,
    #[prost(int64, tag = "4")]
    file: i64,
}

/// The library that is the program with the most samples. Readers take the first mapping for that.
fn program(profile: &Profile, event: usize) -> Option<&str> {
    let mut samples = BTreeMap::<_, u64>::new();
    for (program, stack) in profile.stacks(event).filter_map(|stack| Some((stack.context.program.as_ref()?, stack))) {
        *samples.entry(&**program).or_default() += stack.weight.samples;
    }
    let (path, _) = samples.into_iter().max_by_key(|(_, samples)| *samples)?;
    // `inject` may have put something before or after the path.
    let libraries = profile.locations.iter().map(|location| &*location.library);
    let is_it =
        |library: &&str| path.strip_prefix(*library).is_some_and(|rest| rest.is_empty() || rest.starts_with('#'));
    libraries.clone().find(is_it).or(libraries.into_iter().find(|library| path.ends_with(library))).or(Some(path))
}

pub(super) fn write(profile: &Profile, view: &View, out: &mut dyn Write) -> io::Result<()> {
    let mut strings = FxIndexSet::<String>::default();
    let mut string =
        |text: &str| strings.get_index_of(text).unwrap_or_else(|| strings.insert_full(text.into()).0) as i64;
    string("");
    let mut pprof = Pprof { time_nanos: profile.started, duration_nanos: profile.duration, ..Pprof::default() };
    let mut libraries: FxIndexSet<_> =
        view.events.first().and_then(|&event| program(profile, event)).into_iter().collect();
    let mut functions = FxIndexSet::default();
    let mut add = |mapping: u64, name: i64, file: i64, line: u32| {
        let (id, function) = (pprof.locations.len() as u64 + 1, functions.insert_full((name, file)).0 as u64 + 1);
        pprof.locations.push(Location { id, mapping, lines: vec![Line { function, line: line.into() }] });
        id
    };
    let mut with_lines = FxIndexSet::default();
    for location in &profile.locations {
        let (mapping, frame) = (libraries.insert_full(&location.library).0 as u64 + 1, &location.frame);
        add(
            mapping,
            string(&location.name()),
            string(frame.file.as_deref().unwrap_or_default()),
            frame.line.unwrap_or(0),
        );
        with_lines.extend(frame.line.map(|_| mapping));
    }
    let cut = add(0, string(Cut::LABEL), 0, 0);
    pprof.functions = functions.into_iter().zip(1..).map(|((name, file), id)| Function { id, name, file }).collect();
    for (library, id) in libraries.into_iter().zip(1..) {
        let has_lines = with_lines.contains(&id);
        pprof.mappings.push(Mapping {
            id,
            file: string(library),
            has_functions: true,
            has_files: has_lines,
            has_lines,
        });
    }
    for &index in view.events.iter().take(1) {
        let event = &profile.events[index];
        let (kind, unit) = if event.is_time { ("cpu", "nanoseconds") } else { (&*event.name, "count") };
        let measure = ValueType { kind: string(kind), unit: string(unit) };
        pprof.sample_types = vec![ValueType { kind: string("samples"), unit: string("count") }, measure.clone()];
        (pprof.period_type, pprof.period) = (Some(measure), (event.weight.period / event.weight.samples.max(1)) as i64);
        for stack in profile.stacks(index) {
            let (context, pid) = (stack.context, stack.context.pid.to_string());
            let tid = context.tid.map(|tid| tid.to_string());
            let [container, name, pod] = context.container_fields();
            let labels = [
                ("comm", Some(&context.comm)),
                ("pid", Some(&pid)),
                ("tid", tid.as_ref()),
                ("container", container),
                ("container_name", name),
                ("pod", pod),
            ];
            pprof.samples.push(Sample {
                locations: stack.frames.iter().map(|&id| u64::from(id) + 1).chain(stack.cut.map(|_| cut)).collect(),
                values: vec![stack.weight.samples as i64, stack.weight.period as i64],
                labels: labels
                    .into_iter()
                    .filter_map(|(key, text)| Some(Label { text: string(text?), key: string(key) }))
                    .collect(),
            });
        }
    }
    let mut packed = flate2::write::GzEncoder::new(out, flate2::Compression::fast());
    packed.write_all(&Pprof { strings: strings.into_iter().collect(), ..pprof }.encode_to_vec())?;
    packed.finish().map(drop)
}
