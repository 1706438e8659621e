//! One row for each binary: what `explain` prints, and what other commands end with.

use crate::elf::write::FLAT_SIZE;
use crate::env::Env;
use crate::history::Region;
use crate::mapping::{JIT, VDSO, display_name};
use crate::observe::Observation;
use crate::placement::Placement;
use crate::proof::{Proof, Voucher};
use crate::reason::{Attempt, Miss, Reason, Taken};
use crate::recording::Usage;
use crate::replay::Replay;
use crate::stock_perf::unaided::{self, PerfVisibility};
use crate::symbols::{Binary, Source};
use crate::text::{Name, percent};
use serde::Serialize;
use std::collections::BTreeSet;

#[derive(Serialize)]
pub(super) struct Row {
    pub path: String,
    pub found_in: Option<String>,
    pub verified_by: Option<Proof>,
    pub vouched_by: Option<Voucher>,
    pub build_id: Option<String>,
    /// Whether stock perf reads the right file by itself.
    pub perf_sees: bool,
    #[serde(flatten)]
    pub symbols: Option<Coverage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub samples: Option<u64>,
    pub reason: Option<Reason>,
    pub tried: Vec<Attempt>,
    pub next_step: Option<String>,
    #[serde(skip)]
    pub placed: Option<Placement>,
}

#[derive(Serialize)]
pub(super) struct Coverage {
    pub functions: usize,
    pub sources: Vec<&'static str>,
    /// The share of its text that is inside some function.
    pub covered_percent: f64,
    /// The share that is inside a function with a name.
    pub named_percent: f64,
}

#[derive(Default)]
pub(super) struct Rows {
    pub list: Vec<Row>,
    taken: Taken,
    index: rustc_hash::FxHashMap<(String, Result<String, Reason>), usize>,
}

impl Rows {
    /// The row for this outcome of a mapping called `name`, made if it is new.
    fn entry(&mut self, name: &Name, outcome: &Result<Placement, Miss>, perf_sees: bool) -> &mut Row {
        let (placed, miss) = (outcome.as_ref().ok(), outcome.as_ref().err());
        let path = placed.map_or_else(|| display_name(name), |placed| placed.name.to_string());
        let identity =
            outcome.as_ref().map(|placed| placed.identity().unwrap_or_default().1).map_err(|miss| miss.reason);
        let index = *self.index.entry((path.clone(), identity)).or_insert(self.list.len());
        if index == self.list.len() {
            self.list.push(Row {
                path,
                found_in: placed.map(|placed| placed.found_in.clone()),
                verified_by: placed.map(|placed| placed.proof),
                vouched_by: placed.map(|placed| placed.proof.voucher()),
                build_id: placed.and_then(|placed| Some(placed.elf()?.build_id?.to_string())),
                perf_sees,
                symbols: None,
                samples: None,
                reason: miss.map(|miss| miss.reason),
                tried: miss.map(|miss| miss.tried.clone()).unwrap_or_default(),
                next_step: miss.map(|miss| miss.reason.next_step(self.taken).into()),
                placed: placed.cloned(),
            });
        }
        self.list[index].perf_sees &= perf_sees;
        &mut self.list[index]
    }

    /// `has_map` is whether perf will read our map for the process.
    pub fn of(seen: &Observation, has_map: bool, taken: Taken) -> Self {
        let mut rows = Self { taken, ..Self::default() };
        let advice = std::cell::LazyCell::new(|| seen.jit_advice());
        for own in &seen.regions {
            let region = Region { mapping: own.mapping.clone(), outcome: seen.named(own) };
            let has_map = has_map || (own.outcome.is_err() && region.outcome.is_ok());
            let row = rows.entry(&own.mapping.name, &region.outcome, unaided::sees_live(&region, has_map));
            if row.reason == Some(Reason::Anonymous) {
                row.next_step = Some(advice.clone());
            }
        }
        rows
    }

    /// One for each binary that has samples.
    pub fn of_recording(replay: &Replay<'_>, usage: &Usage, taken: Taken) -> Self {
        let mut rows = Self { taken, ..Self::default() };
        for (&id, hits) in &usage.hits {
            let (name, sees) =
                (&replay.timeline().map(id).record.name, unaided::visibility(replay, id) == PerfVisibility::Sees);
            for verdict in &replay.verdicts(id).0 {
                let samples: u64 =
                    hits.iter().filter(|(addr, _)| verdict.span.contains(*addr)).map(|(_, samples)| samples).sum();
                if samples > 0 {
                    let is_label = verdict.outcome.as_ref().is_ok_and(|placed| {
                        *placed.name == *JIT.as_bytes() && placed.entry(0).err() == Some(Reason::Contested)
                    });
                    let outcome = if is_label { &Err(Reason::Contested.into()) } else { &verdict.outcome };
                    let row = rows.entry(name, outcome, sees && outcome.is_ok());
                    *row.samples.get_or_insert(0) += samples;
                    row.next_step = row.reason.map(|reason| replay.next_step(id, reason, taken).to_string());
                }
            }
        }
        if usage.unmapped > 0 {
            rows.entry(&Name::new("[unknown]"), &Err(Reason::NotMapped.into()), false).samples = Some(usage.unmapped);
        }
        rows
    }

    /// Fills in what takes reading the symbols.
    pub fn measure(&mut self, env: &Env) {
        for row in &mut self.list {
            // A JIT's row stands for many functions, each a binary of its own.
            let binary = row.placed.as_ref().map(|placed| &placed.binary);
            let Some(binary) = binary.filter(|binary| !matches!(***binary, Binary::Jit(_))) else { continue };
            let table = env.shown(binary);
            let bytes = |keep: fn(Source) -> bool| {
                table
                    .entries()
                    .iter()
                    .filter(|entry| keep(entry.source))
                    .map(|entry| entry.span.len())
                    .fold(0, u64::saturating_add)
            };
            let (covered, named) = (bytes(|_| true), bytes(|source| source != Source::EhFrame));
            let text =
                binary.elf().map(|elf| elf.text_size()).filter(|&size| size != FLAT_SIZE).unwrap_or(0).max(covered);
            let sources: BTreeSet<_> = table.entries().iter().map(|entry| entry.source).collect();
            let (covered_percent, named_percent) = (percent(covered, text), percent(named, text));
            if named_percent < 50.0 && row.path != VDSO {
                row.next_step = Some(Reason::NoSymbol.next_step(self.taken).into());
            }
            row.symbols = Some(Coverage {
                functions: table.entries().len(),
                sources: sources.into_iter().map(Source::name).collect(),
                covered_percent,
                named_percent,
            });
        }
    }
}

impl Row {
    /// Whether stock perf lacks names that we have: it cannot reach the file, or cannot read the
    /// only source of them.
    pub fn needs_inject(&self) -> bool {
        !self.is_label() && self.placed.as_ref().is_some_and(|placed| !self.perf_sees || unaided::knows_less(placed))
    }

    /// Whether it stands for gVisor's own glue, and not for a binary.
    pub fn is_label(&self) -> bool {
        self.placed.as_ref().is_some_and(|placed| placed.name.starts_with(b"/[gvisor "))
    }

    /// One line on where the binary was found, or why it was not.
    pub fn summary(&self) -> String {
        match (&self.found_in, self.verified_by, self.reason) {
            (Some(place), Some(proof), _) => format!("{}: found in {place}, verified by {}", self.path, proof.name()),
            (.., Some(reason)) => format!("{}: {reason}; {}", self.path, self.next_step.as_deref().unwrap_or_default()),
            _ => self.path.clone(),
        }
    }
}
