//! perf.data: reading, look-ups, and rewriting.

use crate::blob::Blob;
use crate::perfdata::reader::Form;
use crate::perfdata::record::Change;
use crate::perfdata::rewrite::{Edits, Part, write_edited};
use crate::recording::timeline::{LATEST, Timeline};
use crate::recording::{Cursor, Recording, Session};
use std::io;

/// Beyond this much data without compression, a copy in memory would hit the fuzzer's limits.
const MOST_COPIED: u64 = 8 << 20;

pub(super) fn open(file: Blob) -> Option<(Recording, Session)> {
    Recording::from_files("input", vec![(None, file)]).ok()
}

pub(super) fn perf_data(bytes: &[u8]) {
    let Some((recording, session)) = open(Blob::from_bytes(bytes.to_vec())) else { return };
    let part = &recording.parts[0].1;
    if part.unpacked_size.is_some_and(|size| size > MOST_COPIED) || look_up(&recording, &session).is_err() {
        return;
    }
    for edits in [Edits::new(), grow_mappings(&session.timeline)] {
        // A layout may be refused, but what is written must be right.
        let Ok(written) = rewrite(part, &edits) else { continue };
        let (again, new) = open(written).expect("the rewritten file is unreadable");
        assert_eq!((new.samples, new.timeline.maps.len()), (session.samples, session.timeline.maps.len()));
        assert!(stream(&again.parts[0].1, &Edits::new()) == stream(part, &edits), "the records differ");
    }
}

fn look_up(recording: &Recording, session: &Session) -> crate::error::Result<()> {
    let (timeline, mut cursor) = (&session.timeline, Cursor::new(&session.timeline));
    recording.for_each_sample(session, "checking", |sample, _| {
        let (stack, time) = (sample.stack(), sample.time.min(LATEST));
        _ = (stack.register(0), stack.register(32), timeline.comm(sample.tid, time));
        let runs = crate::perfdata::sample::chain(stack.entries, sample.mode);
        let callers = runs.flat_map(|(mode, run)| run.words().map(move |addr| (mode, crate::addr::ProcessAddr(addr))));
        for (mode, addr) in [(sample.mode, sample.ip)].into_iter().chain(callers.take(8)) {
            let image = Timeline::space(mode, cursor.image(sample.pid, time));
            let Some(image) = image else { continue };
            let found = cursor.map(image, addr, time);
            assert_eq!(found, timeline.lookup(image, addr, time).owner, "a remembered answer is stale");
            assert!(found.map(|id| timeline.map(id)).is_none_or(|map| map.record.span.contains(addr)));
        }
    })
}

/// Writes every other mapping anew, with a longer name.
pub(super) fn grow_mappings(timeline: &Timeline) -> Edits {
    let grown = timeline.maps.iter().step_by(2).filter_map(|map| {
        let (mut record, mut bytes) = (map.record.clone(), Vec::new());
        record.name = crate::text::Name::new([&record.name, &b".with.a.longer.name"[..]].concat());
        record.write(&mut bytes).then_some(())?;
        let Some(Change::Mmap(again)) = Change::parse(crate::perfdata::Raw(&bytes)) else { panic!("not a mapping") };
        assert_eq!((again.span, again.offset, again.file), (record.span, record.offset, record.file));
        assert_eq!(again.name, record.name);
        Some((map.origin.position, (map.origin.size, bytes)))
    });
    grown.collect()
}

pub(super) fn rewrite(part: &Part, edits: &Edits) -> io::Result<Blob> {
    let mut file = rustix::fs::memfd_create("rewritten", rustix::fs::MemfdFlags::CLOEXEC).unwrap().into();
    part.rewrite(edits, &mut file)?;
    Blob::from_file(file)
}

/// Every record and payload without compression, with `edits` applied.
pub(super) fn stream(part: &Part, edits: &Edits) -> Vec<u8> {
    let (mut reader, mut bytes) = (part.reader(false), Vec::new());
    while let Some(item) = reader.next().unwrap() {
        if item.form != Form::Container {
            write_edited(item, edits, &mut bytes).unwrap();
        }
    }
    bytes
}
