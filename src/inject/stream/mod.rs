//! A pipe-mode recording, rewritten as it passes.
//!
//! perf writes its records in rounds, which [`inflow`] takes off the pipe at once. [`input`] reads about one round into
//! a [`Batch`], the [`Fixer`] plans for it as for a file, and [`output`] writes it with the edits and the names that it
//! needs. [`pace`] says when a batch must wait for later ones, and when an ended process can be forgotten. A batch also
//! waits while [`buffers`] shows that the kernel may owe it the report of a loss.

mod batch;
mod buffers;
mod fixer;
mod inflow;
mod input;
mod output;
mod pace;

use super::Totals;
use crate::base::error::{Context, Error, Result};
use crate::base::log;
use crate::capture::env::Env;
use crate::capture::evidence;
use crate::perfdata::header;
use crate::perfdata::recording::timeline::{MapId, Timeline};
use crate::perfdata::recording::{Session, Subjects, Usage, UsageCounter, cut_short, unreadable};
use crate::resolve::Resolver;
use crate::sys::clock;
use crate::sys::deadline::paced;
use batch::Batch;
use fixer::{Fix, Fixer};
use inflow::Inflow;
use input::{FULL_BATCH, StreamInput};
use output::StreamOutput;
use pace::EntryPace;
use std::io::{self, Read, Write};
use std::ops::Range;
use std::time::{Duration, Instant};

/// Reading JITs' logs and memory may take one part in this many of a processor's time. Rounds are gathered meanwhile.
const JIT_SHARE: u32 = 10;
const GATHERING_TIME: Range<Duration> = Duration::ZERO..Duration::from_secs(1);

/// How long perf's description of the running processes waits for the first record that has a time.
const WAIT_FOR_FIRST_TIME: Duration = Duration::from_millis(10);

/// A batch waits for at most this many readings to hear whether a buffer that seemed full has lost records.
const MOST_WAITS_FOR_LOSS: u32 = 1000;

/// A process may have samples in the kernel for some time after the record of its exit. It is kept for this long.
const AFTER_EXIT: u64 = clock::SECOND as u64;

/// What became of a stream that has gone through whole.
pub(crate) enum Passed {
    Fixed(Box<Totals>),
    /// From some point on it went through as it came, since a live recording cannot be made again.
    Unfixed(Error),
}

fn cannot_read(error: io::Error) -> Error {
    unreadable("the stream", error)
}

fn cannot_write() -> String {
    "cannot write the output".into()
}

/// Copies `input` to `out`. With `subjects`, it leaves out all other processes.
/// An error means that the output is not the whole stream.
pub(crate) fn run(
    env: &Env,
    mut input: impl Read + Send + 'static,
    out: impl Write,
    subjects: Option<Subjects>,
    before_batch: &dyn Fn(),
) -> Result<Passed> {
    let mut header = [0; header::PIPE_SIZE as usize];
    input.read_exact(&mut header).map_err(cannot_read)?;
    let mut output = StreamOutput::start(out, &header).context(cannot_write)?;
    // Another tenant's record may be inside a compressed one.
    output.is_unpacking = subjects.is_some();
    let mut stream = Stream {
        input: StreamInput::new(Inflow::start(input).map_err(cannot_read)?),
        output,
        subjects,
        resolver: evidence::stream_resolver(env),
        fixer: Fixer::new(env),
        failure: None,
        held: Batch::default(),
        entries: EntryPace::new(Instant::now()),
        written: Batch::default(),
        next_forgetting: 0,
        gather_until: None,
        wall_offset: None,
        started: env.started,
    };

    let mut batch = Batch::default();
    while !stream.input.has_ended {
        let passed = stream.input.horizon.passed;
        let losses = stream.resolver.timeline().losses.news();
        if let Err(error) = stream.read_and_resolve(&mut batch, before_batch) {
            stream.write()?;
            return Err(cannot_read(error));
        }
        if stream.resolver.timeline().losses.news() != losses {
            stream.take_names_back(&batch, passed);
        }
        stream.plan(&batch);
        stream.held.append(&mut batch);
        if !stream.waits_for_more() {
            stream.write()?;
        }
        stream.forget_what_has_passed();
    }
    stream.finish(env)
}

struct Stream<'a, W: Write> {
    input: StreamInput,
    output: StreamOutput<W>,
    subjects: Option<Subjects>,
    resolver: Resolver<'a>,
    fixer: Fixer<'a>,
    /// Why nothing is fixed any more.
    failure: Option<Error>,
    /// The batches that have been planned for, and not written.
    held: Batch,
    /// Those that were written last.
    written: Batch,
    entries: EntryPace,
    /// When the ended processes are next looked for, by the stream's clock.
    next_forgetting: u64,
    /// While JITs are being read, the next batch takes all the rounds that come by this time.
    gather_until: Option<Instant>,
    wall_offset: Option<i64>,
    /// When we were started, by the wall clock. The perf of a live stream has described its processes since then.
    started: i64,
}

impl<W: Write> Stream<'_, W> {
    /// Reads on until it is known whether the batch has lost records. If that takes too long, it counts as if it had.
    fn read_and_resolve(&mut self, batch: &mut Batch, before_batch: &dyn Fn()) -> io::Result<()> {
        for _ in 0..MOST_WAITS_FOR_LOSS {
            let first_new_mapping = self.resolver.timeline().next_map_id();
            self.read(batch)?;
            before_batch();
            self.resolve(first_new_mapping);
            if !self.may_hide_a_loss() {
                return Ok(());
            }
            if self.input.has_ended || batch.size() >= FULL_BATCH {
                break;
            }
        }
        log::warn(
            "one of perf's buffers was full and may have lost records, so some names are unproven; \
             record with a larger -m, or to a file",
        );
        let session = &mut self.resolver.session;
        let now = session.latest();
        session.timeline.losses.note_loss(now);
        self.input.buffers.clear();
        Ok(())
    }

    fn may_hide_a_loss(&self) -> bool {
        let session = &self.resolver.session;
        // At its end, perf gives the kernel's own count.
        let is_all_reported = self.input.has_ended
            && session.facts.events.count_losses()
            && session.timeline.losses.unreported() == 0;
        !is_all_reported && self.input.buffers.may_hide_a_loss()
    }

    /// Lowers the names that a loss puts in doubt. perf sorts each round together with the one before it, so a record
    /// at the start of `batch` still comes in time for the earlier samples that are later than `passed`.
    fn take_names_back(&mut self, batch: &Batch, passed: u64) {
        self.fixer.take_back(&self.resolver.reconsider_after_loss());
        let Some(origin) = batch.start() else { return };
        let session = &self.resolver.session;
        let earlier = self
            .written
            .samples(session)
            .chain(self.held.samples(session));
        let samples = earlier
            .map(|(sample, _)| sample)
            .filter(|sample| sample.time > passed);
        self.fixer.take_back_before(&self.resolver, samples, origin);
    }

    fn read(&mut self, batch: &mut Batch) -> io::Result<()> {
        loop {
            self.input
                .read_batch(batch, &mut self.resolver, &mut self.output.is_unpacking)?;
            let has_room = !self.input.has_ended && batch.size() < FULL_BATCH;
            let mut gather_until = self.gather_until;
            if self.has_no_time_yet() {
                gather_until = Some(Instant::now() + WAIT_FOR_FIRST_TIME);
            }
            match gather_until {
                Some(deadline) if has_room && self.input.has_more_by(deadline) => {}
                _ => return Ok(()),
            }
        }
    }

    /// Whether all that has come is perf's description of what ran at its start. Nothing in that says when it was made.
    fn has_no_time_yet(&self) -> bool {
        let session = &self.resolver.session;
        session.window.is_none() && session.samples == 0
    }

    /// Finds the code of a batch's new mappings, while their processes are likely to be there.
    fn resolve(&mut self, first_new_mapping: MapId) {
        // A file that was written after this time is not taken for the mapped one.
        self.resolver.session.written = if self.has_no_time_yet() {
            self.started
        } else {
            clock::wall()
        };
        let resolver = &mut self.resolver;
        resolver.catch_up();
        for (id, mapped) in resolver.timeline().mappings_since(first_new_mapping) {
            if mapped.record.is_code() && mapped.space != Timeline::KERNEL {
                resolver.resolutions(id);
            }
        }
    }

    fn plan(&mut self, batch: &Batch) {
        let resolver = &self.resolver;
        let mut usage = Usage::default();
        let next_reading = paced(JIT_SHARE, GATHERING_TIME, || usage = count(resolver, batch));
        self.gather_until = resolver.has_read_jit_logs().then_some(next_reading);

        if let Some(subjects) = &mut self.subjects {
            update_subjects(subjects, &resolver.session, batch, &usage);
        }
        if self.wall_offset.is_none() {
            self.wall_offset = resolver.wall_offset();
        }
        if self.failure.is_none() {
            let subjects = self.subjects.as_ref();
            self.failure = self.fixer.add(resolver, batch, &usage, subjects).err();
        }
    }

    /// Whether the held batches are to go out with a later one.
    fn waits_for_more(&self) -> bool {
        if self.input.has_ended || self.held.size() >= FULL_BATCH {
            return false;
        }
        // The output is then the same, however soon the first round comes.
        if self.has_no_time_yet() {
            return true;
        }
        // They can share their entry in perf's cache with a batch that has begun to come.
        let allowed = self.entries.next_allowed;
        self.fixer.needs_new_entry() && Instant::now() < allowed && self.input.has_more_by(allowed)
    }

    fn write(&mut self) -> Result<()> {
        if self.fixer.needs_new_entry() {
            self.entries.note_entry(Instant::now());
        }
        if let Err(error) = self.fixer.add_jit_code() {
            self.failure.get_or_insert(error);
        }
        let Fix { plan, mut findings } = std::mem::take(&mut self.fixer.fix);
        findings.wall_offset = self.wall_offset;
        self.fixer.totals.rewritten_mappings += plan.changed;

        let session = &self.resolver.session;
        self.output
            .put_batch(
                &self.held,
                plan.edits_of(0),
                session,
                self.subjects.as_ref(),
            )
            .context(cannot_write)?;
        std::mem::swap(&mut self.held, &mut self.written);
        self.held.clear();
        self.output.put_appendix(findings).context(cannot_write)
    }

    fn forget_what_has_passed(&mut self) {
        forget_samples(&mut self.resolver.session);
        if self.input.has_ended {
            return;
        }
        let passed = self.input.horizon.passed;
        self.resolver.release_ended(passed);
        // The records that are held need their processes, to be told from other tenants'.
        if self.held.size() == 0 && passed >= self.next_forgetting {
            self.next_forgetting = passed.saturating_add(AFTER_EXIT);
            self.forget_ended(passed.saturating_sub(AFTER_EXIT));
        }
        self.fixer.release(&self.resolver);
    }

    fn forget_ended(&mut self, time: u64) {
        let pids = self.resolver.forget_ended(time);
        let timeline = self.resolver.timeline();
        self.fixer.forget_ended(timeline, &pids);
        self.output.forget_ended(&pids);
        if let Some(subjects) = &mut self.subjects {
            subjects.forget_ended(timeline, &pids);
        }
    }

    fn finish(self, env: &Env) -> Result<Passed> {
        self.resolver.warn_of_missing_guests();
        if self.input.was_cut() {
            return Err(cut_short("the stream"));
        }
        if let Some(error) = self.failure {
            return Ok(Passed::Unfixed(error));
        }
        if let Err(error) = evidence::check_named_files(env, &self.resolver) {
            return Ok(Passed::Unfixed(error));
        }
        let mut totals = self.fixer.totals;
        totals.all_samples = self.resolver.session.samples;
        Ok(Passed::Fixed(Box::new(totals)))
    }
}

/// Finds out where the samples of a batch are.
fn count(resolver: &Resolver<'_>, batch: &Batch) -> Usage {
    let session = &resolver.session;
    let mut counter = UsageCounter::default().with_callers(session);
    let mut cursor = resolver.cursor();
    for (sample, _) in batch.samples(session) {
        counter.add(session, &sample, &mut cursor);
    }
    counter.finish()
}

/// Adds the processes and cgroups that have samples in a batch to the subjects.
fn update_subjects(subjects: &mut Subjects, session: &Session, batch: &Batch, usage: &Usage) {
    subjects.update(session, usage);
    for item in batch.items() {
        if let Some(record) = item.record() {
            subjects.add_record(record, session);
        }
    }
}

/// Drops what the session knows of the samples that have gone out, so that memory does not grow with them.
fn forget_samples(session: &mut Session) {
    session.sample_counts = Default::default();
    session.picks.forget();
    session.deferred = Default::default();
    session.before_samples = None;
}
