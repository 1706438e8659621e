//! The top of each sample's stack, which shows the callers that its call chain skips.
//!
//! perf would unwind a sample that has both, and show its callers twice. So the tops wait in a file that has no name,
//! while the recording gets only the chains. When it has ended, the binaries are known, and it is written once more.

use super::sampler::OpenedEvent;
use super::writer::RecordingWriter;
use crate::base::error::{Context, Result};
use crate::base::id::Boot;
use crate::capture::evidence::Resolvers;
use crate::inject::write::inherit;
use crate::perfdata::attr::Events;
use crate::perfdata::chain_repair::write_repaired;
use crate::perfdata::recording::Recording;
use crate::perfdata::sample::{Sample, Stack};
use crate::perfdata::{Fields, RawRecord, kind, put_record};
use crate::resolve::Resolver;
use crate::sys::atomic::{AtomicFile, cannot_write, directory_of};
use crate::unwind::Callers;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, Write};
use std::path::Path;

/// The tops are several times the size of the recording, and differ little. This is the fastest ordinary level.
const COMPRESSION_LEVEL: i32 = 1;

pub(super) struct StackTops {
    /// How the kernel lays out a sample. That is the same for all our events, so this has only the first.
    events: Events,
    /// For each sample, a size of two bytes and then the fields after its call chain. A failure does not end the recording.
    file: io::Result<zstd::Encoder<'static, File>>,
}

impl StackTops {
    pub fn beside(recording: &Path, opened: &[OpenedEvent]) -> Self {
        let mut events = Events::default();
        if let Some(first) = opened.first() {
            events.add(first.attr.as_bytes(), [].into_iter());
        }
        Self {
            events,
            file: tempfile::tempfile_in(directory_of(recording))
                .and_then(|file| zstd::Encoder::new(file, COMPRESSION_LEVEL)),
        }
    }

    /// Takes the tops out of the samples among the kernel's `records`, and keeps them.
    pub fn take_out(&mut self, records: &mut Vec<u8>) {
        let mut bare = Vec::with_capacity(records.len());
        let mut tops = Vec::with_capacity(records.len());
        for record in RawRecord::split(records) {
            let Some(sample) = Sample::parse(record, &self.events) else {
                bare.extend(record.0);
                continue;
            };
            let Fields(top) = sample.stack().after_chain;
            let Fields(body) = record.body();
            let kept = &body[..body.len() - top.len()];
            put_record(&mut bare, kind::SAMPLE, record.misc(), &[kept]);
            tops.extend((top.len() as u16).to_le_bytes());
            tops.extend(top);
        }
        *records = bare;
        if let Ok(file) = &mut self.file
            && let Err(error) = file.write_all(&tops)
        {
            self.give_up(error);
        }
    }

    /// Frees their room on the disk, and keeps no more of them.
    pub fn give_up(&mut self, cause: io::Error) {
        self.file = Err(cause);
    }

    /// Repairs the call chains of the finished recording at `path`.
    pub fn repair_chains(
        self,
        resolvers: &mut Resolvers<'_>,
        path: &Path,
        opened: &[OpenedEvent],
        boot: &Boot,
    ) -> Result<()> {
        let (recording, session) = Recording::open(path)?;
        let resolver = resolvers.next(&recording, session)?;
        let replaced = self.replace(&recording, &resolver, path, opened, boot);
        resolvers.finish(resolver);
        replaced.context(|| cannot_write(path))
    }

    fn replace(
        self,
        recording: &Recording,
        resolver: &Resolver<'_>,
        path: &Path,
        opened: &[OpenedEvent],
        boot: &Boot,
    ) -> io::Result<()> {
        let mut new = AtomicFile::beside(path)?;
        let mut writer = RecordingWriter::start(&mut new, opened)?;
        if self.copy_repaired(recording, resolver, &mut writer)? == 0 {
            return Ok(());
        }
        writer.finish(boot)?;
        // The file's time is evidence of when it was recorded.
        new.file().set_modified(path.metadata()?.modified()?)?;
        inherit(path, new.file())?;
        new.replace(path)
    }

    /// Returns how many chains it has changed.
    fn copy_repaired(
        self,
        recording: &Recording,
        resolver: &Resolver<'_>,
        writer: &mut RecordingWriter,
    ) -> io::Result<usize> {
        let ([layout], [(_, part)]) = (&self.events.list[..], &recording.parts[..]) else {
            return Ok(0);
        };
        let mut compressed = self.file?.finish()?;
        compressed.rewind()?;
        let mut tops = BufReader::new(zstd::Decoder::new(compressed)?);
        let mut callers = Callers::new(resolver);
        let mut cursor = resolver.cursor();
        let mut round = Vec::new();
        let mut top_fields = Vec::new();
        let mut repaired = 0;
        let mut reader = part.reader(false);
        while let Some(item) = reader.next()? {
            let record = RawRecord(item.bytes);
            if record.kind() == kind::FINISHED_ROUND {
                writer.append(&mut round)?;
                continue;
            }
            let Some(sample) = Sample::parse(record, &resolver.session.facts.events) else {
                round.extend(record.0);
                continue;
            };
            read_top(&mut tops, &mut top_fields)?;
            let top = Stack::of_fields_after_chain(layout, Fields(&top_fields));
            let repair = callers.chain_repair(&sample, &top, &mut cursor);
            write_repaired(&mut round, record, &sample, &repair);
            repaired += usize::from(!repair.is_empty());
        }
        Ok(repaired)
    }
}

fn read_top(tops: &mut impl Read, fields: &mut Vec<u8>) -> io::Result<()> {
    let mut size = [0; 2];
    tops.read_exact(&mut size)?;
    fields.resize(u16::from_le_bytes(size).into(), 0);
    tops.read_exact(fields)
}
