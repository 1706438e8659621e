//! pprof's gzipped protobuf. The field numbers are those of its `profile.proto`.

use super::View;
use crate::profile::{FxIndexSet, Profile};
use prost::Message;
use rustc_hash::FxHashMap;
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

pub(super) fn write(profile: &Profile, view: &View, out: &mut dyn Write) -> io::Result<()> {
    let mut strings = FxIndexSet::<String>::default();
    let mut string =
        |text: &str| strings.get_index_of(text).unwrap_or_else(|| strings.insert_full(text.into()).0) as i64;
    string("");
    let mut pprof = Pprof { time_nanos: profile.started, duration_nanos: profile.duration, ..Pprof::default() };
    let mut libraries = FxHashMap::default();
    for (location, id) in profile.locations.iter().zip(1..) {
        let mapping = *libraries.entry(&location.library).or_insert_with(|| {
            pprof.mappings.push(Mapping {
                id: pprof.mappings.len() as u64 + 1,
                file: string(&location.library),
                has_functions: true,
            });
            pprof.mappings.len() as u64
        });
        let (frame, unknown) = (&location.frame, location.reason().map(|_| location.label()));
        pprof.functions.push(Function {
            id,
            name: string(unknown.as_ref().unwrap_or(&frame.function)),
            file: string(frame.file.as_deref().unwrap_or_default()),
        });
        pprof.locations.push(Location {
            id,
            mapping,
            lines: vec![Line { function: id, line: frame.line.unwrap_or(0).into() }],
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
            let [container, name, pod] = context.container_fields();
            let labels = [
                ("comm", Some(&context.comm)),
                ("pid", Some(&pid)),
                ("container", container),
                ("container_name", name),
                ("pod", pod),
            ];
            pprof.samples.push(Sample {
                locations: stack.frames.iter().map(|&id| u64::from(id) + 1).collect(),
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
