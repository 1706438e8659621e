//! `explain -i`: the binaries that have samples or callers in some recordings or packs.

use super::table;
use crate::base::error::Result;
use crate::base::id::Container;
use crate::base::text::count;
use crate::capture::env::Env;
use crate::commands::binary_rows::{BinaryRow, BinaryRows};
use crate::commands::inputs::{Inputs, OpenInput, Purpose};
use crate::commands::{Outcome, print, print_json};
use crate::inject;
use crate::perfdata::recording::Usage;
use crate::unwind::CutCounts;
use crate::unwind::{CheckedStacks, CutSummary, KnownBinaries};
use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::fmt::Write;

/// What the recordings so far add up to.
struct Explanation {
    rows: BinaryRows,
    containers: BTreeSet<Container>,
    samples: u64,
    kernel_samples: u64,
    cuts: CutCounts,
    python_advice: BTreeSet<String>,
}

impl Explanation {
    fn add(
        &mut self,
        OpenInput {
            env,
            recording,
            resolver,
            ..
        }: OpenInput<'_>,
    ) -> Result<()> {
        resolver.warn_of_missing_guests();
        let usage = Usage::of(recording, &resolver.session, &mut resolver.cursor())?;
        // Resolving comes first, since it shows which steps the user has taken already.
        for &id in usage.hits.keys() {
            resolver.resolutions(id);
        }
        let stacks = CheckedStacks::of(resolver, &usage, &mut KnownBinaries::default());
        self.rows.add_recording(
            resolver,
            &usage,
            &stacks.callers,
            inject::taken(env, resolver),
        );
        self.rows.measure(env);

        for &space in &usage.spaces {
            for (_, container) in resolver.containers(space) {
                self.containers.extend(container);
            }
        }
        self.samples += resolver.session.samples;
        self.kernel_samples += usage.kernel;
        self.cuts.add(stacks.cuts);
        self.python_advice.extend(resolver.python_advice());
        Ok(())
    }
}

pub(in crate::commands) fn run(env: &Env, inputs: &Inputs, json: bool) -> Result<Outcome> {
    let mut all = Explanation {
        rows: BinaryRows::new(env.locator.taken()),
        containers: BTreeSet::new(),
        samples: 0,
        kernel_samples: 0,
        cuts: CutCounts::default(),
        python_advice: BTreeSet::new(),
    };
    let tally = inputs.for_each(env, Purpose::Read, |input| all.add(input))?;
    inputs.check_some_were_used(&tally)?;
    tally.named_files?;

    let cuts = all.cuts.summary();
    let mut rows = all.rows.list;
    rows.sort_by_cached_key(|row| {
        let sampled = row.sampled.unwrap_or_default();
        (
            Reverse((sampled.samples, sampled.callers)),
            row.path.clone(),
        )
    });
    if json {
        print_json(&serde_json::json!({
            "containers": all.containers,
            "samples": all.samples,
            "kernel_samples": all.kernel_samples,
            "binaries": rows,
            "stacks": cuts,
        }))?;
    } else {
        let mut out = format!(
            "{}: {}, {} of them in the kernel\n",
            inputs.name(),
            count(all.samples, "sample"),
            all.kernel_samples
        );
        for container in &all.containers {
            _ = writeln!(out, "container {container}");
        }
        table::write(&rows, &mut out);
        for advice in all.python_advice {
            _ = writeln!(out, "next: {advice}");
        }
        for line in cuts.iter().flat_map(CutSummary::lines) {
            _ = writeln!(out, "{line}");
        }
        print(&format!("{}\n", out.trim_end()))?;
    }
    tally.all_were_whole?;
    Ok(Outcome::complete_if(
        rows.iter().all(BinaryRow::is_proven) && !tally.has_gaps,
    ))
}
