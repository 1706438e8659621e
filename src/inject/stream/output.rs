//! Writes the rewritten stream.

use super::batch::Batch;
use crate::base::id::Pid;
use crate::perfdata::cleaning::cleaned;
use crate::perfdata::journal::Journal;
use crate::perfdata::reader::{Form, Item};
use crate::perfdata::recording::findings::Findings;
use crate::perfdata::recording::{Appendix, Session, Subjects, Topic};
use crate::perfdata::rewrite::Edits;
use crate::perfdata::tracing_data::without_comms;
use crate::perfdata::{appendix, kind};
use rustc_hash::FxHashSet;
use std::io::{self, BufWriter, Write};

/// How many bytes at the start of a record go, and the records that take their place.
type Edit = (usize, Vec<u8>);

/// A record of a process that no sample has needed so far.
struct Withheld {
    topic: Topic,
    original: Vec<u8>,
    /// Where it was in the input. Its edit comes with the batch in which its process becomes a subject.
    position: u64,
}

pub(super) struct StreamOutput<W: Write> {
    out: BufWriter<W>,
    /// The bytes of records so far, without those of our appendix.
    written: u64,
    /// What it takes to undo the edits since the last appendix.
    journal: Journal,
    /// Whether a record of ours has gone out. Until then the stream is as it came.
    is_marked: bool,
    withheld: Vec<Withheld>,
    /// The payload of a tracing-data record so far. It comes in pieces, and its list of comms is to be cleared.
    tracing_data: Option<Vec<u8>>,
    /// Until the first edit, compressed records go out as they came. From then on the records in them do.
    pub is_unpacking: bool,
}

impl<W: Write> StreamOutput<W> {
    pub fn start(out: W, header: &[u8]) -> io::Result<Self> {
        let mut out = BufWriter::with_capacity(256 << 10, out);
        out.write_all(header)?;
        Ok(Self {
            out,
            written: 0,
            journal: Journal::default(),
            is_marked: false,
            withheld: Vec::new(),
            tracing_data: None,
            is_unpacking: false,
        })
    }

    /// Writes a batch with its edits. With `subjects`, the records of other processes are withheld.
    pub fn put_batch(
        &mut self,
        batch: &Batch,
        edits: &Edits,
        session: &Session,
        subjects: Option<&Subjects>,
    ) -> io::Result<()> {
        if let Some(subjects) = subjects {
            self.release(edits, subjects, session)?;
        }
        self.is_unpacking |= !edits.is_empty();
        let skipped = if self.is_unpacking {
            Form::Container
        } else {
            Form::Unpacked
        };
        for item in batch.items() {
            if item.form == skipped {
                continue;
            }
            let edit = match item.record() {
                Some(_) => edits.get(&item.position),
                None => None,
            };
            match subjects {
                Some(subjects) => self.put_if_wanted(&item, edit, subjects, session)?,
                None => self.put(item.bytes, edit)?,
            }
        }
        self.put_tracing_data()
    }

    /// Drops the withheld records of processes that have ended with no sample.
    pub fn forget_ended(&mut self, pids: &FxHashSet<Pid>) {
        self.withheld.retain(|record| match record.topic {
            Topic::Program(pid, _) | Topic::Life(pid) => !pids.contains(&pid),
            _ => true,
        });
    }

    fn put_tracing_data(&mut self) -> io::Result<()> {
        match self.tracing_data.take() {
            Some(data) => self.put(&without_comms(&data).unwrap_or(data), None),
            None => Ok(()),
        }
    }

    /// Writes the withheld records of the processes that have since become subjects.
    fn release(&mut self, edits: &Edits, subjects: &Subjects, session: &Session) -> io::Result<()> {
        let is_wanted = |record: &mut Withheld| subjects.include(record.topic, &session.timeline);
        let released: Vec<Withheld> = self.withheld.extract_if(.., is_wanted).collect();
        for record in released {
            self.put(&record.original, edits.get(&record.position))?;
        }
        Ok(())
    }

    fn put_if_wanted(
        &mut self,
        item: &Item<'_>,
        edit: Option<&Edit>,
        subjects: &Subjects,
        session: &Session,
    ) -> io::Result<()> {
        if item.form == Form::Payload
            && let Some(data) = &mut self.tracing_data
        {
            data.extend(item.bytes);
            return Ok(());
        }
        self.put_tracing_data()?;
        let Some(record) = item.record() else {
            return self.put(item.bytes, edit);
        };
        if record.kind() == kind::TRACING_DATA {
            self.tracing_data = Some(Vec::new());
        }
        let topic = Topic::of(record, session);
        if subjects.include(topic, &session.timeline) {
            let cleared = cleaned(record, &session.facts.events, subjects.own_tasks.as_ref());
            return self.put(cleared.as_deref().unwrap_or(item.bytes), edit);
        }
        // Another process's context switch is of no use later.
        if !matches!(topic, Topic::Switch(..)) {
            self.withheld.push(Withheld {
                topic,
                original: item.bytes.into(),
                position: item.position,
            });
        }
        Ok(())
    }

    fn put(&mut self, bytes: &[u8], edit: Option<&Edit>) -> io::Result<()> {
        let mut rest = bytes;
        if let Some((old_size, new)) = edit {
            if !self.is_marked {
                self.is_marked = true;
                self.out.write_all(&appendix::marker())?;
            }
            let old = rest.split_off(..*old_size).unwrap_or_default();
            self.journal.add(self.written, new, old);
            self.out.write_all(new)?;
            self.written += new.len() as u64;
        }
        self.written += rest.len() as u64;
        self.out.write_all(rest)
    }

    /// Ends a batch with the names that its samples need, and with what it takes to undo its edits.
    pub fn put_appendix(&mut self, findings: Findings) -> io::Result<()> {
        let appendix = Appendix {
            journals: vec![std::mem::take(&mut self.journal)],
            build_ids_size: None,
            findings,
            span: None,
        };
        let records = appendix::records(&appendix.encode()?);
        self.is_marked |= !records.is_empty();
        self.out.write_all(&records)?;
        self.out.flush()
    }
}
