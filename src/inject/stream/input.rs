//! Reads a stream batch by batch.

use super::batch::Batch;
use super::buffers::Buffers;
use super::inflow::Inflow;
use super::pace::Horizon;
use crate::perfdata::reader::{Form, RecordReader};
use crate::perfdata::recording::findings::Findings;
use crate::perfdata::recording::{TracingData, restore_rest, spool};
use crate::perfdata::{RawRecord, appendix, kind};
use crate::resolve::Resolver;
use std::io::{self, Read};
use std::time::Instant;

/// Records come CPU by CPU, so they are held until the round ends, or until there are this many bytes.
pub(super) const FULL_BATCH: usize = 8 << 20;

/// A batch of compressed records may grow to this size before we give up passing them on as they came.
const FULL_COMPRESSED_BATCH: usize = 4 * FULL_BATCH;

/// The record that follows perf's description of the processes that were there at its start.
const FINISHED_INIT: u32 = 82;

pub(super) struct StreamInput {
    reader: RecordReader<Box<dyn Read>>,
    inflow: Inflow,
    tracing_data: TracingData,
    /// Whether the stream had been rewritten before, and that has been taken back.
    is_restored: bool,
    pub buffers: Buffers,
    pub horizon: Horizon,
    pub has_ended: bool,
}

impl StreamInput {
    /// `records` is the stream after its header.
    pub fn new(records: Inflow) -> Self {
        Self {
            reader: RecordReader::new(Box::new(records.clone()), false),
            inflow: records,
            tracing_data: TracingData::default(),
            is_restored: false,
            buffers: Buffers::default(),
            horizon: Horizon::default(),
            has_ended: false,
        }
    }

    pub fn was_cut(&self) -> bool {
        self.reader.was_cut()
    }

    /// Waits for the next round to begin, or for the stream to end. Says whether either happened by `deadline`.
    pub fn has_more_by(&self, deadline: Instant) -> bool {
        self.reader.has_pending_bytes() || self.inflow.is_ready_by(deadline)
    }

    /// Reads records into `batch` and the session, up to where a batch may end.
    /// It sets `is_unpacking` if the output can no longer have the compressed records as they came.
    pub fn read_batch(
        &mut self,
        batch: &mut Batch,
        resolver: &mut Resolver<'_>,
        is_unpacking: &mut bool,
    ) -> io::Result<()> {
        while let Some(item) = self.reader.next()? {
            let form = item.form;
            if form == Form::Plain && appendix::is_ours(RawRecord(item.bytes)) {
                if !self.is_restored {
                    let first = item.bytes.to_vec();
                    resolver.adopt(self.restore(&first)?);
                }
                continue;
            }
            self.tracing_data.add(item, &mut resolver.session.facts);
            if let Some(record) = item.record() {
                let session = &mut resolver.session;
                session.take_in(record, 0, item.position);
                self.buffers.add(record, &session.facts.events);
                if record.kind() == kind::FINISHED_ROUND {
                    self.horizon.end_round(session.latest());
                }
            }
            batch.push(&item);

            let ends_round = form == Form::Plain
                && matches!(
                    RawRecord(item.bytes).kind(),
                    kind::FINISHED_ROUND | FINISHED_INIT
                );
            // Nothing of ours may come between a record and its payload.
            let awaits_payload = self.reader.whole < self.reader.consumed;
            if awaits_payload || (!ends_round && batch.size() < FULL_BATCH) {
                continue;
            }
            // A compressed record that goes out as it came must not be parted from the records in it.
            let is_compressed = matches!(form, Form::Container | Form::Unpacked);
            if is_compressed && batch.size() >= FULL_COMPRESSED_BATCH {
                *is_unpacking = true;
            }
            if *is_unpacking || !is_compressed {
                return Ok(());
            }
        }
        self.has_ended = true;
        Ok(())
    }

    /// Takes an earlier rewrite back, whose `first` record has just been read. What it takes to do that comes after
    /// the records, so this waits for the end of the stream.
    fn restore(&mut self, first: &[u8]) -> io::Result<Findings> {
        let skipped = self.reader.consumed - first.len() as u64;
        let mut findings = Findings::default();
        self.is_restored = true;
        self.reader.replace_rest(|rest| {
            let (original, found) = restore_rest(spool(rest, first)?, skipped)?;
            findings = found;
            Ok(Box::new(original.into_reader()))
        })?;
        Ok(findings)
    }
}
