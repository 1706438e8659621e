//! Moves records from the kernel's ring buffers to the file.
//!
//! This has a thread to itself, so that a slow scan of a process never costs samples.

use super::stack_tops::StackTops;
use super::writer::RecordingWriter;
use crate::perfdata::record::Change;
use crate::perfdata::{RawRecord, kind};
use crate::proc::events::EventRings;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

/// The longest time for which records stay in a buffer that is not full enough to wake the pump.
const FLUSH_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct RecordCounts {
    pub samples: u64,
    /// The records that the kernel dropped.
    pub lost: u64,
}

impl RecordCounts {
    fn add(&mut self, records: &[u8]) {
        for record in RawRecord::split(records) {
            match record.kind() {
                kind::SAMPLE => self.samples += 1,
                kind::LOST | kind::LOST_SAMPLES => {
                    if let Some(Change::Lost(lost) | Change::LostSamples(lost)) =
                        Change::parse(record)
                    {
                        self.lost += lost;
                    }
                }
                _ => {}
            }
        }
    }
}

/// The pump's thread polls `wake` along with the buffers, so closing `waker` wakes it at once.
pub(super) struct Pump {
    wake: UnixStream,
    waker: UnixStream,
}

impl Pump {
    pub fn new() -> io::Result<Self> {
        let (wake, waker) = UnixStream::pair()?;
        Ok(Self { wake, waker })
    }

    /// Writes `first_records`, and then the kernel's records for as long as `work` takes.
    /// `work` gets a function that says whether the writing has ended early, which it does only on an error.
    pub fn run_during<T>(
        self,
        events: &mut EventRings,
        writer: &mut RecordingWriter,
        tops: Option<&mut StackTops>,
        mut first_records: Vec<u8>,
        work: impl FnOnce(&dyn Fn() -> bool) -> T,
    ) -> (io::Result<RecordCounts>, T) {
        let Self { wake, waker } = self;
        let stop = AtomicBool::new(false);
        std::thread::scope(|scope| {
            let thread = scope.spawn(|| {
                writer.append(&mut first_records)?;
                copy_records(events, writer, tops, &wake, &stop)
            });
            let result = work(&|| thread.is_finished());
            stop.store(true, SeqCst);
            drop(waker);
            let counts = match thread.join() {
                Ok(counts) => counts,
                Err(_panic) => Err(io::Error::other("the writing thread ended")),
            };
            (counts, result)
        })
    }
}

fn copy_records(
    events: &mut EventRings,
    writer: &mut RecordingWriter,
    mut tops: Option<&mut StackTops>,
    wake: &UnixStream,
    stop: &AtomicBool,
) -> io::Result<RecordCounts> {
    let mut counts = RecordCounts::default();
    let mut records = Vec::new();
    loop {
        events.wait(&[wake.as_fd()], FLUSH_INTERVAL);
        // The flag is read first, so that the last round has every record from before it was set.
        let is_last_round = stop.load(SeqCst);
        events.drain(&mut records);
        counts.add(&records);
        if let Some(tops) = &mut tops {
            tops.take_out(&mut records);
        }
        if is_last_round {
            let lost = events.lost();
            if lost > counts.lost {
                counts.lost = lost;
                writer.describe_losses(lost, &mut records);
            }
        }
        if !records.is_empty() {
            append_round(writer, &mut records, tops.as_deref_mut())?;
        }
        if is_last_round {
            return Ok(counts);
        }
    }
}

/// On a full disk, the samples come before the tops of their stacks.
fn append_round(
    writer: &mut RecordingWriter,
    records: &mut Vec<u8>,
    tops: Option<&mut StackTops>,
) -> io::Result<()> {
    match (writer.append(records), tops) {
        (Err(error), Some(tops)) => {
            tops.give_up(error);
            writer.append(records)
        }
        (result, _) => result,
    }
}
