//! One row for each binary: what `explain` prints, and what other commands end with.

use crate::elf::write::FLAT_SIZE;
use crate::process::maps::{Backing, DELETED};
use crate::reason::{Attempt, Miss, Reason};
use crate::resolve::{Observation, Placed, Resolver};
use crate::store::snapshot::Proof;
use crate::symbols::Source;
use crate::text::{Name, percent};
use serde::Serialize;
use std::collections::BTreeSet;

#[derive(Serialize)]
pub(super) struct Row {
    pub path: String,
    pub found_in: Option<String>,
    pub verified_by: Option<Proof>,
    pub build_id: Option<String>,
    /// Whether stock perf reads the right file by itself.
    pub perf_sees: bool,
    #[serde(flatten)]
    pub symbols: Option<Coverage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub samples: Option<u64>,
    pub reason: Option<Reason>,
    pub tried: Vec<Attempt>,
    pub next_step: Option<&'static str>,
    #[serde(skip)]
    pub placed: Option<Placed>,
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

/// What to call memory that has no binary.
pub(super) fn display_name(name: &Name) -> String {
    if name.is_empty() { "//anon".into() } else { name.without_suffix(DELETED).to_string() }
}

#[derive(Default)]
pub(super) struct Rows {
    pub list: Vec<Row>,
    index: rustc_hash::FxHashMap<(String, Result<String, Reason>), usize>,
}

impl Rows {
    /// The row for this outcome of a mapping called `name`, made if it is new.
    pub fn entry(&mut self, name: &Name, outcome: &Result<Placed, Miss>, perf_sees: bool) -> &mut Row {
        let (placed, miss) = (outcome.as_ref().ok(), outcome.as_ref().err());
        let path = placed.map_or_else(|| display_name(name), |placed| placed.name.to_string());
        let identity =
            outcome.as_ref().map(|placed| placed.identity().unwrap_or_default().1).map_err(|miss| miss.reason);
        let index = *self.index.entry((path.clone(), identity)).or_insert(self.list.len());
        if index == self.list.len() {
            self.list.push(Row {
                path,
                found_in: placed.map(|placed| placed.place.clone()),
                verified_by: placed.map(|placed| placed.proof),
                build_id: placed.and_then(|placed| Some(placed.binary.elf.as_ref()?.build_id?.to_string())),
                perf_sees,
                symbols: None,
                samples: None,
                reason: miss.map(|miss| miss.reason),
                tried: miss.map(|miss| miss.tried.clone()).unwrap_or_default(),
                next_step: miss.map(|miss| miss.reason.advice()),
                placed: placed.cloned(),
            });
        }
        self.list[index].perf_sees &= perf_sees;
        &mut self.list[index]
    }

    /// `has_map` is whether perf will read our map for the process.
    pub fn of(seen: &Observation, has_map: bool) -> Self {
        let mut rows = Self::default();
        for region in &seen.regions {
            let start = region.mapping.span.start;
            let in_jit_map = seen.jit.as_ref().map(|map| Placed::in_jit_map(map, start, seen.identity.id.pid));
            let outcome = region
                .outcome
                .clone()
                .or_else(|miss| in_jit_map.filter(|_| miss.reason == Reason::Anonymous).ok_or(miss));
            let by_map = |placed: &Placed| {
                region.mapping.backing() == Backing::Anonymous && (has_map || placed.binary.map_text.is_some())
            };
            rows.entry(
                &region.mapping.name,
                &outcome,
                outcome.as_ref().is_ok_and(|placed| placed.in_root || by_map(placed)),
            );
        }
        rows
    }

    /// Fills in what takes reading the symbols.
    pub fn measure(&mut self, resolver: &Resolver) {
        for row in &mut self.list {
            let Some(binary) = row.placed.as_ref().map(|placed| &placed.binary) else { continue };
            let table = resolver.shown(binary);
            let bytes = |keep: fn(Source) -> bool| {
                table
                    .entries()
                    .iter()
                    .filter(|entry| keep(entry.source))
                    .map(|entry| entry.span.len())
                    .fold(0, u64::saturating_add)
            };
            let (covered, named) = (bytes(|_| true), bytes(|source| source != Source::EhFrame));
            let text = binary
                .elf
                .as_ref()
                .map(|elf| elf.text_size())
                .filter(|&size| size != FLAT_SIZE)
                .unwrap_or(0)
                .max(covered);
            let sources: BTreeSet<_> = table.entries().iter().map(|entry| entry.source).collect();
            let (covered_percent, named_percent) = (percent(covered, text), percent(named, text));
            if named_percent < 50.0 && row.path != crate::resolve::VDSO {
                row.next_step = Some(Reason::NoSymbol.advice());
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
        let unreadable = |placed: &Placed| {
            let beyond_perf = |elf: &crate::elf::Elf| {
                elf.section(".go.buildinfo").or(elf.section(".gnu_debugdata")).is_some() || elf.has_dwarf()
            };
            !placed.binary.perf_has_symtab()
                && (!placed.binary.debug().files.is_empty() || placed.binary.elf.as_ref().is_some_and(beyond_perf))
        };
        !self.is_label() && self.placed.as_ref().is_some_and(|placed| !self.perf_sees || unreadable(placed))
    }

    /// Whether it stands for gVisor's own glue, and not for a binary.
    pub fn is_label(&self) -> bool {
        self.placed.as_ref().is_some_and(|placed| placed.binary.blobs().next().is_none())
    }

    /// One line on where the binary was found, or why it was not.
    pub fn summary(&self) -> String {
        match (&self.found_in, self.verified_by, self.reason) {
            (Some(place), Some(proof), _) => format!("{}: found in {place}, verified by {}", self.path, proof.name()),
            (.., Some(reason)) => format!("{}: {reason}; {}", self.path, reason.advice()),
            _ => self.path.clone(),
        }
    }
}
