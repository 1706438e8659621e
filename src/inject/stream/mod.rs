//! A pipe-mode recording, rewritten as it passes.
//!
//! perf writes its records in rounds. [`input`] reads about one round into a [`Batch`], the [`Fixer`] plans for it as
//! for a file, and [`output`] writes it with the edits and the names that it needs.

mod batch;
mod input;
mod output;

use super::collect::Collector;
use super::corrections::Corrections;
use super::kernel::ModuleEntries;
use super::overlay::Overlays;
use super::plan::{Plan, Planner, ReadWhere};
use super::publish::Publisher;
use super::summary::{Summary, Totals};
use crate::base::error::{Context, Error, Result};
use crate::capture::env::Env;
use crate::capture::evidence;
use crate::perfdata::header;
use crate::perfdata::recording::findings::Findings;
use crate::perfdata::recording::timeline::MapId;
use crate::perfdata::recording::{Session, Subjects, Usage, UsageCounter, cut_short, unreadable};
use crate::resolve::Resolver;
use crate::sys::clock;
use crate::unwind::CheckedStacks;
use batch::Batch;
use input::StreamInput;
use output::StreamOutput;
use std::io::{Read, Write};

/// What is added to one batch.
#[derive(Default)]
struct Fix {
    plan: Plan,
    findings: Findings,
}

/// Works out the fix for each batch.
struct Fixer<'a> {
    planner: Planner,
    publisher: Publisher<'a>,
    overlays: Overlays,
    collector: Collector<'a>,
}

impl<'a> Fixer<'a> {
    fn new(env: &'a Env) -> Self {
        Self {
            planner: Planner::default(),
            publisher: Publisher::new(env, &env.cache),
            overlays: Overlays::default(),
            collector: Collector::new(env),
        }
    }

    /// Takes back what was said of these mappings in earlier batches.
    fn take_back(&mut self, mappings: &[MapId]) {
        self.planner.take_back(mappings);
        self.collector.take_back(mappings);
        self.overlays.take_back(mappings);
    }

    fn fix(&mut self, resolver: &Resolver<'_>, batch: &Batch, usage: &Usage) -> Result<Fix> {
        let Self {
            planner,
            publisher,
            overlays,
            collector,
        } = self;
        let choice = planner.choose(resolver, None, ReadWhere::Here);
        let corrections = planner.corrections(resolver, usage);
        let mut cursor = resolver.cursor();
        for (sample, origin) in batch.samples(&resolver.session) {
            overlays.add(resolver, &sample, origin, &mut cursor, &corrections);
        }
        super::publish(resolver, &choice, &corrections, publisher)?;
        // A corrected mapping's own record may have gone out, so the overlays add the corrections.
        let mut plan = planner.plan(resolver, &choice, &Corrections::new(), publisher);
        let jit = overlays.finish(resolver, publisher, planner, &mut plan)?;
        let no_modules = ModuleEntries::default();
        let findings = collector.collect(resolver, usage, publisher, jit, &no_modules);
        Ok(Fix { plan, findings })
    }
}

/// What became of a stream that has gone through whole.
pub(crate) enum Passed {
    Fixed(Box<Summary>),
    /// From some point on it went through as it came, since a live recording cannot be made again.
    Unfixed(Error),
}

/// Copies `input` to `out`. With `subjects`, it leaves out all other processes.
/// An error means that the output is not the whole stream.
pub(crate) fn run(
    env: &Env,
    mut input: impl Read,
    out: impl Write,
    mut subjects: Option<Subjects>,
    before_batch: &dyn Fn(),
) -> Result<Passed> {
    let cannot_read = |error| unreadable("the stream", error);
    let cannot_write = || "cannot write the output".to_owned();
    let mut header = [0; header::PIPE_SIZE as usize];
    input.read_exact(&mut header).map_err(cannot_read)?;
    let mut input = StreamInput::new(Box::new(input));
    let mut output = StreamOutput::start(out, &header).context(cannot_write)?;
    // Another tenant's record may be inside a compressed one.
    output.is_unpacking = subjects.is_some();

    let mut resolver = evidence::stream_resolver(env);
    let mut fixer = Fixer::new(env);
    let mut batch = Batch::default();
    let mut totals = Totals::default();
    let mut changed = 0;
    let mut failure = None;
    while !input.has_ended {
        let lost_before = resolver.timeline().lost_records;
        input
            .read_batch(&mut batch, &mut resolver, &mut output.is_unpacking)
            .map_err(cannot_read)?;
        before_batch();
        resolver.session.written = clock::wall();
        resolver.catch_up();
        if resolver.timeline().lost_records > lost_before {
            fixer.take_back(&resolver.reconsider_after_loss());
        }
        let usage = count(&resolver, &batch);
        if let Some(subjects) = &mut subjects {
            update_subjects(subjects, &resolver.session, &batch, &usage);
        }

        let mut fix = Fix::default();
        if failure.is_none() {
            match fixer.fix(&resolver, &batch, &usage) {
                Ok(result) => fix = result,
                Err(error) => failure = Some(error),
            }
        }
        let edits = fix.plan.edits_of(0);
        output
            .put_batch(&batch, edits, &resolver.session, subjects.as_ref())
            .context(cannot_write)?;
        output.put_appendix(fix.findings).context(cannot_write)?;

        changed += fix.plan.changed;
        let taken = super::taken(env, &resolver);
        let stacks = CheckedStacks::of(&resolver, &usage, &mut fixer.collector.known);
        totals.add(&resolver, &usage, stacks, &fixer.publisher, taken);
        forget_samples(&mut resolver.session);
        batch.clear();
    }

    resolver.warn_of_missing_guests();
    if input.was_cut() {
        return Err(cut_short());
    }
    if let Some(error) = failure {
        return Ok(Passed::Unfixed(error));
    }
    if let Err(error) = evidence::check_named_files(env, &resolver) {
        return Ok(Passed::Unfixed(error));
    }
    let summary = totals.summary(resolver.session.samples, changed, env.debug_advisor());
    Ok(Passed::Fixed(Box::new(summary)))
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
    subjects.update(session, &usage.spaces);
    if subjects.needs_samples() {
        for (sample, _) in batch.samples(session) {
            subjects.add_sample(&sample);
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
