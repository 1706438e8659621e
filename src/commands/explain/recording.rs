//! `explain -i`: the binaries that have samples or callers in a recording or a pack.

use super::table;
use crate::base::error::Result;
use crate::base::text::count;
use crate::capture::env::Settings;
use crate::capture::evidence::{self, Opened};
use crate::commands::binary_rows::{BinaryRow, BinaryRows};
use crate::commands::{Outcome, print, print_json};
use crate::inject;
use crate::perfdata::recording::Usage;
use crate::unwind::{CheckedStacks, CutSummary, KnownBinaries};
use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::Path;

pub(in crate::commands) fn run(settings: &Settings, input: &Path, json: bool) -> Result<Outcome> {
    let (opened, session) = Opened::open(settings, input)?;
    let env = &opened.env;
    let resolver = evidence::resolver(env, &opened.recording, session)?;
    resolver.warn_of_missing_guests();
    let usage = Usage::of(&opened.recording, &resolver.session, &mut resolver.cursor())?;
    // Resolving comes first, since it shows which steps the user has taken already.
    for &id in usage.hits.keys() {
        resolver.resolutions(id);
    }
    let stacks = CheckedStacks::of(&resolver, &usage, &mut KnownBinaries::default());
    let cuts = stacks.cuts.summary();
    let taken = inject::taken(env, &resolver);
    let mut rows = BinaryRows::of_recording(&resolver, &usage, &stacks.callers, taken);
    evidence::check_named_files(env, &resolver)?;
    rows.measure(env);
    let mut rows = rows.list;
    rows.sort_by_cached_key(|row| {
        let sampled = row.sampled.unwrap_or_default();
        (
            Reverse((sampled.samples, sampled.callers)),
            row.path.clone(),
        )
    });

    let mut containers = BTreeSet::new();
    for &space in &usage.spaces {
        for (_, container) in resolver.containers(space) {
            containers.extend(container);
        }
    }

    let samples = resolver.session.samples;
    if json {
        print_json(&serde_json::json!({
            "containers": containers,
            "samples": samples,
            "kernel_samples": usage.kernel,
            "binaries": rows,
            "stacks": cuts,
        }))?;
    } else {
        let mut out = format!(
            "{}: {}, {} of them in the kernel\n",
            opened.recording.name,
            count(samples, "sample"),
            usage.kernel
        );
        for container in &containers {
            _ = writeln!(out, "container {container}");
        }
        table::write(&rows, &mut out);
        for advice in resolver.python_advice() {
            _ = writeln!(out, "next: {advice}");
        }
        for line in cuts.iter().flat_map(CutSummary::lines) {
            _ = writeln!(out, "{line}");
        }
        print(&format!("{}\n", out.trim_end()))?;
    }
    Ok(Outcome::complete_if(rows.iter().all(BinaryRow::is_proven)))
}
