//! Plans for one batch of a stream after another, and holds the result until it is written.

use super::batch::Batch;
use crate::base::error::Result;
use crate::base::id::Pid;
use crate::capture::env::Env;
use crate::inject::collect::Collector;
use crate::inject::corrections::Corrections;
use crate::inject::kernel::ModuleEntries;
use crate::inject::overlay::Overlays;
use crate::inject::plan::{Plan, Planner, ReadWhere};
use crate::inject::publish::Publisher;
use crate::inject::{self, Totals};
use crate::perfdata::recording::findings::Findings;
use crate::perfdata::recording::timeline::{MapId, Origin, Timeline};
use crate::perfdata::recording::{Subjects, Usage};
use crate::perfdata::sample::Sample;
use crate::resolve::Resolver;
use crate::unwind::CheckedStacks;
use rustc_hash::FxHashSet;
use std::sync::Arc;

/// What is added to some batches.
#[derive(Default)]
pub(super) struct Fix {
    pub plan: Plan,
    pub findings: Findings,
}

pub(super) struct Fixer<'a> {
    env: &'a Env,
    planner: Planner,
    publisher: Publisher<'a>,
    overlays: Overlays,
    collector: Collector<'a>,
    /// For the batches that have not been written yet.
    pub fix: Fix,
    pub totals: Totals,
}

impl<'a> Fixer<'a> {
    pub fn new(env: &'a Env) -> Self {
        Self {
            env,
            planner: Planner::default(),
            publisher: Publisher::new(env, &env.cache),
            overlays: Overlays::default(),
            collector: Collector::new(env),
            fix: Fix::default(),
            totals: Totals::default(),
        }
    }

    /// Takes back what was said of these mappings in earlier batches.
    pub fn take_back(&mut self, mappings: &[MapId]) {
        self.planner.take_back(mappings);
        self.collector.take_back(mappings);
        self.overlays.take_back(mappings);
    }

    /// Does so for `samples` too, which have been planned for already, with records at `origin`.
    pub fn take_back_before<'s>(
        &mut self,
        resolver: &Resolver<'_>,
        samples: impl Iterator<Item = Sample<'s>>,
        origin: Origin,
    ) {
        self.overlays.take_back_before(resolver, samples, origin);
    }

    /// Adds all that a batch needs to the fix, but for the records of its JIT code.
    pub fn add(
        &mut self,
        resolver: &Resolver<'_>,
        batch: &Batch,
        usage: &Usage,
        subjects: Option<&Subjects>,
    ) -> Result<()> {
        let Self {
            planner,
            publisher,
            overlays,
            collector,
            ..
        } = self;
        let choice = planner.choose(resolver, None, subjects, ReadWhere::Here);
        let corrections = planner.corrections(resolver, usage);
        let mut cursor = resolver.cursor();
        for (sample, origin) in batch.samples(&resolver.session) {
            overlays.add(resolver, &sample, origin, &mut cursor, &corrections);
        }
        inject::publish(resolver, &choice, &corrections, publisher)?;
        // A corrected mapping's own record may have gone out, so the overlays add the corrections.
        let mut plan = planner.plan(resolver, &choice, &Corrections::new(), publisher);
        overlays.finish(resolver, publisher, planner, &mut plan)?;
        let findings = collector.collect(resolver, usage, publisher, &ModuleEntries::default());
        self.fix.plan.extend(plan);
        self.fix.findings.extend(findings);

        let stacks = CheckedStacks::of(resolver, usage, &mut collector.known);
        self.totals.add(
            resolver,
            usage,
            stacks,
            publisher,
            inject::taken(self.env, resolver),
        );
        Ok(())
    }

    /// Whether [`Self::add_jit_code`] would add an entry to perf's cache.
    pub fn needs_new_entry(&self) -> bool {
        self.overlays.jit.needs_new_entry
    }

    pub fn add_jit_code(&mut self) -> Result<()> {
        let dso_names = &mut self.planner.dso_names;
        self.fix.findings.jit =
            self.overlays
                .jit
                .finish(&mut self.publisher, dso_names, &mut self.fix.plan)?;
        Ok(())
    }

    /// Lets go of the binaries that the resolver has released.
    pub fn release(&mut self, resolver: &Resolver<'_>) {
        let in_use: FxHashSet<_> = resolver.binaries_in_use().iter().map(Arc::as_ptr).collect();
        self.planner.release(&in_use);
        self.publisher.release(&in_use);
        self.collector.release(&in_use);
    }

    pub fn forget_ended(&mut self, timeline: &Timeline, pids: &FxHashSet<Pid>) {
        self.planner.forget_ended(timeline);
        self.collector.forget_ended(timeline, pids);
    }
}
