//! perf.data: reading, look-ups, and rewriting.

use super::binaries::SEPARATOR;
use crate::base::addr::ProcessAddr;
use crate::base::error::Result;
use crate::base::text::Name;
use crate::perfdata::reader::Form;
use crate::perfdata::record::Change;
use crate::perfdata::recording::timeline::{LATEST, Timeline};
use crate::perfdata::recording::{Cursor, Recording, Session};
use crate::perfdata::rewrite::{Changes, DataFile, Edits, write_edited};
use crate::perfdata::sample::chain;
use crate::perfdata::{RawRecord, appendix};
use crate::resolve::carried::Carried;
use crate::sys::blob::Blob;
use rustix::fs::{MemfdFlags, memfd_create};
use std::{io, iter};

/// Beyond this much data without compression, a copy in memory would hit the fuzzer's limits.
const MOST_COPIED: u64 = 8 << 20;

pub(super) fn open(file: Blob) -> Option<(Recording, Session)> {
    Recording::from_files("input", vec![(None, file)]).ok()
}

pub(super) fn perf_data(bytes: &[u8]) {
    let Some((recording, session)) = open(Blob::from_bytes(bytes.to_vec())) else {
        return;
    };
    let part = &recording.parts[0].1;
    if part.unpacked_size.is_some_and(|size| size > MOST_COPIED)
        || look_up(&recording, &session).is_err()
    {
        return;
    }
    for edits in [Edits::new(), grow_mappings(&session.timeline)] {
        // A layout may be refused, but what is written must be right.
        let Ok(written) = rewrite(part, &edits) else {
            continue;
        };
        let (again, new) = open(written).expect("the rewritten file is unreadable");
        assert_eq!(new.samples, session.samples);
        assert_eq!(new.timeline.next_map_id(), session.timeline.next_map_id());
        assert!(
            stream(&again.parts[0].1, &Edits::new()) == stream(part, &edits),
            "the records differ"
        );
    }
}

/// `bytes` are a pipe-mode recording, a separator and the JSON of an appendix, whose checksum would stop a fuzzer.
pub(super) fn appendix(bytes: &[u8]) {
    let Some(at) = memchr::memmem::rfind(bytes, SEPARATOR) else {
        return;
    };
    let content = zstd::encode_all(&bytes[at + SEPARATOR.len()..], 1).unwrap();
    let file = [&bytes[..at], &appendix::records(&content)].concat();
    let Some((recording, session)) = open(Blob::from_bytes(file)) else {
        return;
    };
    Carried::of(&session.findings);
    _ = look_up(&recording, &session);
}

/// Looks up each sample and its first callers. The cursor, which remembers answers, must agree with the timeline.
fn look_up(recording: &Recording, session: &Session) -> Result<()> {
    let timeline = &session.timeline;
    let mut cursor = Cursor::new(timeline);
    recording.for_each_sample(session, "checking", |sample, _| {
        let stack = sample.stack();
        let time = sample.time.min(LATEST);
        _ = stack.register(0);
        _ = stack.register(32);
        _ = timeline.comm(sample.tid, time);
        let callers = chain(stack.entries, sample.mode)
            .flat_map(|(mode, run)| run.words().map(move |addr| (mode, ProcessAddr(addr))));
        for (mode, addr) in iter::once((sample.mode, sample.ip)).chain(callers.take(8)) {
            let space = Timeline::space_for_mode(mode, cursor.space(sample.pid, time));
            let Some(space) = space else { continue };
            let found = cursor.map(space, addr, time);
            assert_eq!(
                found,
                timeline.lookup(space, addr, time).owner,
                "a remembered answer is stale"
            );
            if let Some(id) = found {
                assert!(timeline.map(id).record.span.contains(addr));
            }
        }
    })
}

/// Writes every other mapping anew, with a longer name.
pub(super) fn grow_mappings(timeline: &Timeline) -> Edits {
    let mut edits = Edits::new();
    for map in timeline.mappings().step_by(2) {
        let mut record = map.record.clone();
        record.name = Name::new([&record.name, &b".with.a.longer.name"[..]].concat());
        let mut bytes = Vec::new();
        if !record.write(&mut bytes) {
            continue;
        }
        let Some(Change::Mmap(again)) = Change::parse(RawRecord(&bytes)) else {
            panic!("not a mapping")
        };
        assert_eq!(again.span, record.span);
        assert_eq!(again.offset, record.offset);
        assert_eq!(again.file, record.file);
        assert_eq!(again.name, record.name);
        edits.insert(map.origin.position, (map.origin.size, bytes));
    }
    edits
}

pub(super) fn rewrite(part: &DataFile, edits: &Edits) -> io::Result<Blob> {
    let mut file = memfd_create("rewritten", MemfdFlags::CLOEXEC)
        .unwrap()
        .into();
    part.rewrite(Changes::of_records(edits), &mut file)?;
    Blob::from_file(file)
}

/// Every record and payload without compression, with `edits` applied.
pub(super) fn stream(part: &DataFile, edits: &Edits) -> Vec<u8> {
    let mut reader = part.reader(false);
    let mut bytes = Vec::new();
    while let Some(item) = reader.next().unwrap() {
        if item.form != Form::Container {
            write_edited(item, edits, &mut bytes).unwrap();
        }
    }
    bytes
}
