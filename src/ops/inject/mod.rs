//! `perfmap-gen inject`: rewrites a recording's mapping records so that stock perf finds the names.

mod map_route;
pub(crate) mod plan;
pub(crate) mod stream;
pub(crate) mod usage;
pub(crate) mod write;

use super::rows::Rows;
use super::{Outcome, cannot_write, is_same_file, print_json};
use crate::error::{Context, Error, Result};
use crate::log;
use crate::perfdata::rewrite::Edits;
use crate::process::recording::{Input, Recording, Session};
use crate::reason::Reason;
use crate::resolve::Resolver;
use crate::resolve::replay::Replay;
use crate::sys::atomic::Output;
use crate::text::{count, percent};
use map_route::MapRoute;
use plan::{Planner, Reach};
use serde::Serialize;
use std::collections::BTreeMap;
use std::path::Path;
use usage::Usage;

/// How perf gets the names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Mode {
    /// Through its build-ID cache: names, libraries, source lines, annotate and DWARF stacks
    #[default]
    Auto,
    /// Through /tmp/perf-PID.map: names only
    Map,
}

#[derive(Serialize)]
struct Missing {
    path: String,
    samples: u64,
    reason: Reason,
    next_step: &'static str,
}

#[derive(Serialize)]
pub(crate) struct Summary {
    samples: u64,
    kernel_samples: u64,
    /// User-space samples whose binary perf now has.
    available_samples: u64,
    available_percent: f64,
    rewritten_mappings: u64,
    /// Most samples first.
    missing: Vec<Missing>,
}

impl Summary {
    pub(super) fn new(rows: Rows, samples: u64, kernel_samples: u64, rewritten_mappings: u64) -> Self {
        let available_samples = rows.list.iter().filter(|row| row.reason.is_none()).filter_map(|row| row.samples).sum();
        let missing = rows.list.into_iter().filter_map(|row| {
            Some(Missing { path: row.path, samples: row.samples?, reason: row.reason?, next_step: row.next_step? })
        });
        let mut missing: Vec<_> = missing.collect();
        missing.sort_by(|a, b| (b.samples, &a.path).cmp(&(a.samples, &b.path)));
        let available_percent =
            if missing.is_empty() { 100.0 } else { percent(available_samples, samples - kernel_samples) };
        Self { samples, kernel_samples, available_samples, available_percent, rewritten_mappings, missing }
    }

    pub fn tell(&self, name: &str) {
        const MOST: usize = 8;
        let (user, changed) = (self.samples - self.kernel_samples, self.rewritten_mappings);
        let done =
            if changed == 0 { "nothing to rewrite".into() } else { format!("rewrote {}", count(changed, "mapping")) };
        // Rounded down, so that 100% means all.
        let share = (self.available_percent * 10.0).floor() / 10.0;
        log::info(format!(
            "{name}: {done}; the binary is available for {share:.1}% of {}",
            count(user, "user-space sample")
        ));
        let mut advised = Vec::new();
        for Missing { path, samples, reason, next_step } in self.missing.iter().take(MOST) {
            log::info(format!("  missing for {:5.1}%  {path}: {reason}", percent(*samples, user)));
            if !advised.contains(next_step) {
                advised.push(next_step);
            }
        }
        if self.missing.len() > MOST {
            log::info(format!("  and {} more, which `perfmap-gen explain -i` lists", self.missing.len() - MOST));
        }
        advised.iter().for_each(|step| log::info(format!("  next: {step}")));
    }

    pub fn outcome(&self) -> Outcome {
        Outcome::complete_if(self.missing.is_empty())
    }
}

/// Fills perf's cache, or writes the maps, and returns the edits that refer to them.
pub(super) fn prepare(
    resolver: &Resolver,
    recording: &Recording,
    session: Session,
    mode: Mode,
    strict_names: bool,
) -> Result<(BTreeMap<usize, Edits>, Summary)> {
    let replay = Replay::new(resolver, session);
    let usage = Usage::of(recording, &replay.session, false)?;
    let (mut planner, mut route) = (Planner::new(&resolver.locator.cache, Reach::Needed), MapRoute::default());
    let edits = planner.plan(&replay, Some(&usage), Some(&mut route).filter(|_| mode == Mode::Map))?;
    if strict_names {
        replay.check_named_files()?;
    }
    route.write(resolver)?;
    let mut rows = Rows::default();
    usage.add_to(&mut rows, &replay);
    Ok((edits, Summary::new(rows, replay.session.samples, usage.kernel, planner.changed)))
}

/// Fixes a finished recording where it is, for the commands that do so after their own work.
pub(super) fn in_place(resolver: &Resolver, path: &Path) -> Result<Summary> {
    replace(resolver, path, Mode::Auto, false)
}

fn replace(resolver: &Resolver, path: &Path, mode: Mode, strict_names: bool) -> Result<Summary> {
    write::check_closed(resolver, path)?;
    let (recording, session) = Recording::open(path)?;
    let (edits, summary) = prepare(resolver, &recording, session, mode, strict_names)?;
    write::in_place(&recording, &edits, path).map(|()| summary)
}

/// `output` is `None` for `--in-place`.
pub(crate) fn run(resolver: &Resolver, input: &Path, output: Option<&Path>, mode: Mode, json: bool) -> Result<Outcome> {
    let summary = match output.filter(|path| !is_same_file(input, path)) {
        None if Output::is_stream(input) => {
            return Err(
                Error::usage("a stream cannot be rewritten in place").help("give -o FILE, or -o - for standard output")
            );
        }
        None => replace(resolver, input, mode, true)?,
        Some(output) => match Input::open(input)? {
            Input::Stream(file, header) if mode == Mode::Auto => {
                let mut out = Output::open(output).context(|| cannot_write(output))?;
                let summary = stream::run(resolver, &header, file, out.file());
                // What has passed is all there is of the recording.
                if summary.as_ref().err().is_none_or(|error| error.kind != crate::error::ErrorKind::NoSpace) {
                    out.finish().context(|| cannot_write(output))?;
                }
                summary?
            }
            input => {
                let (recording, session) = input.stored()?;
                let (edits, summary) = prepare(resolver, &recording, session, mode, true)?;
                write::to(&recording, &edits, output).map(|()| summary)?
            }
        },
    };
    if json && !output.is_some_and(Output::is_stream) {
        print_json(&summary)?;
    } else {
        summary.tell(&output.unwrap_or(input).display().to_string());
    }
    Ok(summary.outcome())
}
