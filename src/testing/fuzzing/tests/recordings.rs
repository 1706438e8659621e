//! Generated recordings.

use crate::base::addr::{FileOffset, ProcessAddr, Span};
use crate::base::text::Name;
use crate::perfdata::attr::field::{IP, TID, TIME};
use crate::perfdata::features::{AUXTRACE_INDEX, BUILD_IDS, COMPRESSION, HOSTNAME, encode_string};
use crate::perfdata::header::{Header, PIPE_SIZE};
use crate::perfdata::record::Mmap;
use crate::perfdata::recording::Recording;
use crate::perfdata::rewrite::Edits;
use crate::perfdata::{CpuMode, kind, pair, put_record, words};
use crate::sys::blob::Blob;
use crate::testing::fuzzing::recordings::{open, rewrite};
use proptest::prelude::*;

#[derive(Clone, Debug)]
pub(super) enum TestRecord {
    Sample(u64),
    /// The length of its name, and how many records an edit turns it into.
    Mapping(usize, Option<usize>),
    /// An AUXTRACE record's payload.
    Trace(Vec<u64>),
    /// The body of a record from a later perf.
    Unknown(Vec<u64>),
}

fn record(kind: u32, body: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    assert!(put_record(&mut bytes, kind, 2, &[body]));
    bytes
}

fn mapping(name_len: usize) -> Vec<u8> {
    let span = Span::sized(ProcessAddr(0), 4096);
    let name = Name::new("/".repeat(name_len));
    let mut bytes = Vec::new();
    assert!(Mmap::new(7, CpuMode::User, span, FileOffset(0), name, &[]).write(&mut bytes));
    bytes
}

impl TestRecord {
    fn bytes(&self) -> Vec<u8> {
        match self {
            Self::Sample(ip) => record(kind::SAMPLE, &words(&[*ip, pair(7, 7), 1])),
            Self::Mapping(len, _) => mapping(*len),
            Self::Trace(data) => {
                let header = record(kind::AUXTRACE, &words(&[8 * data.len() as u64, 0]));
                [header, words(data)].concat()
            }
            Self::Unknown(body) => record(200, &words(body)),
        }
    }

    /// What a rewrite is to put in its place.
    fn edited_bytes(&self) -> Vec<u8> {
        match self {
            Self::Mapping(len, Some(count)) => mapping(2 * len).repeat(*count),
            _ => self.bytes(),
        }
    }

    fn is_trace(&self) -> bool {
        matches!(self, Self::Trace(_))
    }
}

/// Two containers, so that records straddle them.
fn compress(bytes: &[u8]) -> Vec<u8> {
    let packed = zstd::bulk::compress(bytes, 1).unwrap();
    let (first, second) = packed.split_at(packed.len() / 2);
    let second = [&words(&[second.len() as u64]), second].concat();
    [
        record(kind::COMPRESSED, first),
        record(kind::COMPRESSED2, &second),
    ]
    .concat()
}

fn attr() -> Vec<u8> {
    words(&[pair(1, 64), 0, 1, IP | TID | TIME, 0, 0, 0, 0])
}

/// A pipe-mode recording with these records.
fn piped(data: &[u8]) -> Vec<u8> {
    let host = [words(&[HOSTNAME as u64]), encode_string(b"host")].concat();
    [
        b"PERFILE2",
        &words(&[PIPE_SIZE])[..],
        &record(kind::HEADER_ATTR, &attr()),
        data,
        &record(kind::HEADER_FEATURE, &host),
    ]
    .concat()
}

/// A file with these records. `traces` has the offset in `data` of each AUXTRACE record.
fn file(data: &[u8], traces: &[u64]) -> Vec<u8> {
    let (mut header, start) = Header::start(&[(&attr(), vec![1, 2])]);
    header.data = Span::sized(header.data.start, data.len() as u64);
    let mut index = vec![traces.len() as u64];
    for at in traces {
        index.extend([header.data.start.0 + at, 24]);
    }
    let end = header.finish(&[
        (BUILD_IDS, Vec::new()),
        (HOSTNAME, encode_string(b"host")),
        (AUXTRACE_INDEX, words(&index)),
        (200, vec![9; 5]),
    ]);
    let head = header.encode();
    [&head, &start[head.len()..], data, &end].concat()
}

#[derive(Clone, Copy, Default)]
pub(super) struct Encoding {
    pub pipe: bool,
    pub compressed: bool,
}

pub(super) fn generate(records: &[TestRecord], encoding: Encoding) -> Vec<u8> {
    generate_with(records, encoding, TestRecord::bytes)
}

fn generate_with(
    records: &[TestRecord],
    encoding: Encoding,
    bytes_of: fn(&TestRecord) -> Vec<u8>,
) -> Vec<u8> {
    let mut data = record(kind::FINISHED_ROUND, &[]);
    let mut traces = Vec::new();
    // A trace is never compressed, so each one is a run of its own.
    for run in records.chunk_by(|a, b| !a.is_trace() && !b.is_trace()) {
        let bytes: Vec<u8> = run.iter().flat_map(bytes_of).collect();
        if run[0].is_trace() {
            traces.push(data.len() as u64);
            data.extend(bytes);
        } else if encoding.compressed {
            data.extend(compress(&bytes));
        } else {
            data.extend(bytes);
        }
    }
    if encoding.pipe {
        piped(&data)
    } else {
        file(&data, &traces)
    }
}

fn any_record() -> impl Strategy<Value = TestRecord> {
    let data = || prop::collection::vec(any::<u64>(), 0..6);
    prop_oneof![
        (0u64..8192).prop_map(TestRecord::Sample),
        (1usize..40, prop::option::of(0usize..3))
            .prop_map(|(len, edit)| TestRecord::Mapping(len, edit)),
        data().prop_map(TestRecord::Trace),
        data().prop_map(TestRecord::Unknown),
    ]
}

proptest! {
    #![proptest_config(crate::base::seeded())]
    #[test]
    fn a_rewrite_is_the_file_that_would_have_been_recorded_with_the_edits(
        records in prop::collection::vec(any_record(), 0..24),
        pipe: bool,
        compressed: bool,
    ) {
        let original = generate(&records, Encoding { pipe, compressed });
        let (recording, session) = open(Blob::from_bytes(original)).unwrap();
        let samples = records.iter().filter(|record| matches!(record, TestRecord::Sample(_))).count();
        prop_assert_eq!((session.samples, session.facts.hostname.as_deref()), (samples as u64, Some("host")));
        let mappings = records.iter().filter(|record| matches!(record, TestRecord::Mapping(..)));
        let mut edits = Edits::new();
        for (record, map) in mappings.zip(session.timeline.mappings()) {
            if matches!(record, TestRecord::Mapping(_, Some(_))) {
                edits.insert(map.origin.position, (map.origin.size, record.edited_bytes()));
            }
        }
        let written = rewrite(&recording.parts[0].1, &edits).unwrap();
        // A rewrite keeps the compression only if it has nothing to change.
        let encoding = Encoding { pipe, compressed: compressed && edits.is_empty() };
        let expected = generate_with(&records, encoding, TestRecord::edited_bytes);
        prop_assert_eq!(written.read(0, written.len()).unwrap(), expected);
    }
}

#[track_caller]
fn assert_refused(file: Vec<u8>, why: &str) {
    let error = Recording::from_files("input", vec![(None, Blob::from_bytes(file))])
        .err()
        .expect("it was read");
    assert!(error.to_string().contains(why), "{error}");
}

#[test]
fn compressed_records_that_would_fill_the_memory_are_refused() {
    assert_refused(
        file(&compress(&mapping(60_000).repeat(1000)), &[]),
        "expands beyond the limit",
    );
}

#[test]
fn a_record_with_a_payload_is_refused_inside_a_container() {
    for kind in [
        kind::AUXTRACE,
        kind::TRACING_DATA,
        kind::COMPRESSED,
        kind::COMPRESSED2,
    ] {
        assert_refused(
            file(&compress(&record(kind, &words(&[32]))), &[]),
            "compressed data is damaged",
        );
    }
}

#[test]
fn features_never_become_the_data_of_a_file_without_records() {
    let mut bytes = file(&[0; 8], &[]);
    bytes.pop();
    let (recording, _) = open(Blob::from_bytes(bytes)).unwrap();
    assert!(rewrite(&recording.parts[0].1, &Edits::new()).is_err());
}

#[test]
fn event_ids_that_reach_into_the_records_are_refused() {
    let mut bytes = generate(&[TestRecord::Sample(1)], Encoding::default());
    // After the header, two IDs, an attribute and the offset of its IDs comes their size.
    bytes[104 + 16 + 64 + 8] = 120;
    assert_refused(bytes, "list of events is damaged");
}

#[test]
fn an_empty_list_of_event_ids_may_be_anywhere() {
    let mut bytes = generate(&[TestRecord::Sample(1)], Encoding::default());
    bytes[104 + 16 + 64..][..16].copy_from_slice(&words(&[1 << 40, 0]));
    assert_eq!(open(Blob::from_bytes(bytes)).unwrap().1.samples, 1);
}

#[test]
fn an_empty_feature_is_not_read_from_what_follows_it() {
    let (mut header, start) =
        Header::start(&[(&words(&[pair(1, 64), 0, 1, IP, 0, 0, 0, 0]), Vec::new())]);
    header.data = Span::sized(header.data.start, 8);
    let end = header.finish(&[(COMPRESSION, Vec::new()), (200, vec![9; 8])]);
    let bytes = [
        &header.encode(),
        &start[104..],
        &record(kind::FINISHED_ROUND, &[]),
        &end,
    ]
    .concat();
    assert!(open(Blob::from_bytes(bytes)).is_some());
}

#[test]
fn events_cannot_share_more_ids_than_fit_beside_the_records() {
    let attr = words(&[pair(1, 64), 0, 1, IP, 0, 0, 0, 0]);
    let (_, mut bytes) = Header::start(&[(&attr, Vec::new()), (&attr, Vec::new())]);
    for at in [104 + 64, 104 + 80 + 64] {
        bytes[at..][..16].copy_from_slice(&words(&[0, 200]));
    }
    assert_refused([bytes, vec![0; 1000]].concat(), "list of events is damaged");
}
