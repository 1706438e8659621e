//! One row for each binary of a process or a recording: where it was found and how it was verified, or why it has no
//! names and what to do about that. `explain` prints the rows as a table, and the map command as one line each.

use crate::base::addr::{Address, ProcessAddr};
use crate::base::mapping::{JIT, VDSO, display_name};
use crate::base::packaging::Packaging;
use crate::base::proof::{Proof, Voucher};
use crate::base::reason::{Attempt, Miss, Reason, StepsTaken};
use crate::base::text::{Name, percent};
use crate::capture::env::Env;
use crate::capture::scan::ProcessScan;
use crate::inject::unaided::{self, PerfVisibility};
use crate::perfdata::recording::Usage;
use crate::perfdata::recording::timeline::MapId;
use crate::resolve::snapshot::Region;
use crate::resolve::{Resolution, Resolver};
use crate::symbols::elf::write::FLAT_SIZE;
use crate::symbols::mapped_binary::MappedBinary;
use crate::symbols::{Binary, NameSource};
use rustc_hash::FxHashMap;
use serde::Serialize;
use std::collections::BTreeSet;

/// If less of a running binary's text than this has names, its row says how to get more symbols.
const ENOUGH_NAMED_PERCENT: f64 = 50.0;

#[derive(Serialize)]
pub(super) struct BinaryRow {
    pub path: String,
    pub found_in: Option<String>,
    pub verified_by: Option<Proof>,
    pub vouched_by: Option<Voucher>,
    pub build_id: Option<String>,
    /// `None` until it has been looked up.
    pub packaging: Option<Packaging>,
    /// Whether stock perf reads the right file by itself.
    pub perf_sees: bool,
    /// `None` until [`BinaryRows::measure`] has read the symbols.
    #[serde(flatten)]
    pub symbols: Option<SymbolCoverage>,
    /// `None` for a running process.
    #[serde(flatten)]
    pub sampled: Option<Sampled>,
    /// Why the binary has no names.
    pub reason: Option<Reason>,
    /// The places that were searched for a missing binary.
    pub tried: Vec<Attempt>,
    pub next_step: Option<String>,
    /// The binary, if it was found.
    #[serde(skip)]
    pub mapped: Option<MappedBinary>,
}

/// How much of a recording is in a binary.
#[derive(Clone, Copy, Default, Serialize)]
pub(super) struct Sampled {
    pub samples: u64,
    /// The frames in it that are not a sample's own, up to where each stack is cut.
    pub callers: u64,
    /// Those of the samples and of the callers that have no name.
    pub unnamed_samples: u64,
    pub unnamed_callers: u64,
}

impl Sampled {
    fn add(&mut self, role: Role, all: u64, unnamed: u64) {
        match role {
            Role::Sample => {
                self.samples += all;
                self.unnamed_samples += unnamed;
            }
            Role::Caller => {
                self.callers += all;
                self.unnamed_callers += unnamed;
            }
        }
    }

    fn lacks_names(self) -> bool {
        self.unnamed_samples > 0 || self.unnamed_callers > 0
    }
}

/// What the addresses that are being counted are to their stacks.
#[derive(Clone, Copy)]
enum Role {
    Sample,
    Caller,
}

impl BinaryRow {
    fn found(path: String, mapped: &MappedBinary) -> Self {
        let build_id = mapped.elf().and_then(|elf| elf.build_id);
        Self {
            found_in: Some(mapped.found_in.clone()),
            verified_by: Some(mapped.proof),
            vouched_by: Some(mapped.proof.voucher()),
            build_id: build_id.map(|id| id.to_string()),
            mapped: Some(mapped.clone()),
            ..Self::blank(path)
        }
    }

    fn missing(path: String, miss: &Miss, taken: StepsTaken) -> Self {
        Self {
            reason: Some(miss.reason),
            tried: miss.tried.clone(),
            next_step: Some(miss.reason.next_step(taken).into()),
            ..Self::blank(path)
        }
    }

    fn blank(path: String) -> Self {
        Self {
            path,
            found_in: None,
            verified_by: None,
            vouched_by: None,
            build_id: None,
            packaging: None,
            perf_sees: true,
            symbols: None,
            sampled: None,
            reason: None,
            tried: Vec::new(),
            next_step: None,
            mapped: None,
        }
    }

    pub fn is_proven(&self) -> bool {
        self.reason.is_none() && self.verified_by.is_none_or(Proof::proves_names)
    }

    /// Whether stock perf lacks names that we have: it cannot reach the file, or cannot read the
    /// only source of them.
    pub fn needs_inject(&self) -> bool {
        let Some(mapped) = &self.mapped else {
            return false;
        };
        !self.is_label() && (!self.perf_sees || unaided::perf_lacks_names(mapped))
    }

    /// Whether it stands for code that gVisor itself puts into a guest, and not for a binary.
    pub fn is_label(&self) -> bool {
        self.mapped
            .as_ref()
            .is_some_and(|mapped| mapped.name.starts_with(b"/[gvisor "))
    }

    /// One line on where the binary was found, or why it was not.
    pub fn summary(&self) -> String {
        let path = &self.path;
        if let Some(place) = &self.found_in
            && let Some(proof) = self.verified_by
        {
            return format!("{path}: found in {place}, verified by {}", proof.name());
        }
        let Some(reason) = self.reason else {
            return path.clone();
        };
        let next_step = self.next_step.as_deref().unwrap_or_default();
        format!("{path}: {reason}; {next_step}")
    }
}

/// How much of a binary's text its symbols describe.
#[derive(Serialize)]
pub(super) struct SymbolCoverage {
    pub functions: usize,
    pub sources: Vec<&'static str>,
    /// The share of its text that is inside some function.
    pub covered_percent: f64,
    /// The share that is inside a function with a name.
    pub named_percent: f64,
}

impl SymbolCoverage {
    fn of(env: &Env, binary: &Binary) -> Self {
        let functions = env.demangled_table(binary).entries();
        let mut covered_bytes: u64 = 0;
        let mut named_bytes: u64 = 0;
        let mut sources = BTreeSet::new();
        for function in functions {
            covered_bytes = covered_bytes.saturating_add(function.span.len());
            // `.eh_frame` gives the bounds of a function, but not its name.
            if function.source != NameSource::EhFrame {
                named_bytes = named_bytes.saturating_add(function.span.len());
            }
            sources.insert(function.source);
        }
        // Our symbol file for names that have no binary claims `FLAT_SIZE`, which is not a real size.
        let text_bytes = match binary.elf().map(|elf| elf.text_size()) {
            Some(size) if size != FLAT_SIZE => size.max(covered_bytes),
            _ => covered_bytes,
        };
        Self {
            functions: functions.len(),
            sources: sources.into_iter().map(NameSource::name).collect(),
            covered_percent: percent(covered_bytes, text_bytes),
            named_percent: percent(named_bytes, text_bytes),
        }
    }
}

/// Mappings share a row if they have the same path, and the same file or the same reason for having none.
#[derive(PartialEq, Eq, Hash)]
enum RowKey {
    Found { path: String, identity: String },
    Missing { path: String, reason: Reason },
}

pub(super) struct BinaryRows {
    pub list: Vec<BinaryRow>,
    /// The steps that the user has taken already, which no row suggests again.
    taken: StepsTaken,
    positions: FxHashMap<RowKey, usize>,
}

impl BinaryRows {
    pub fn new(taken: StepsTaken) -> Self {
        Self {
            list: Vec::new(),
            taken,
            positions: FxHashMap::default(),
        }
    }

    /// The rows of a running process. `has_map` is whether perf will read our map file for it.
    pub fn of(scan: &ProcessScan, has_map: bool, taken: StepsTaken) -> Self {
        let mut rows = Self::new(taken);
        for scanned in &scan.regions {
            let region = Region {
                mapping: scanned.mapping.clone(),
                outcome: scan.named(scanned),
            };
            let is_named_by_jit = scanned.outcome.is_err() && region.outcome.is_ok();
            let perf_sees = unaided::sees_live(&region, has_map || is_named_by_jit);
            let name = &scanned.mapping.name;
            let known_rows = rows.list.len();
            rows.add(name, &region.outcome, perf_sees);
            if let Some(new_row) = rows.list.get_mut(known_rows)
                && let Some(reason) = new_row.reason
                && let Some(advice) = scan.runtime_advice(name, reason)
            {
                new_row.next_step = Some(advice);
            }
        }
        rows
    }

    /// Adds the binaries that have samples or callers in a recording.
    pub fn add_recording(
        &mut self,
        resolver: &Resolver<'_>,
        samples: &Usage,
        callers: &Usage,
        taken: StepsTaken,
    ) {
        self.taken = taken;
        for (usage, role) in [(samples, Role::Sample), (callers, Role::Caller)] {
            for (&id, hits) in &usage.hits {
                self.add_recorded_mapping(resolver, id, hits, role);
            }
            if usage.unmapped > 0 {
                let outcome = Err(Reason::NotMapped.into());
                let row = self.add(&Name::new("[unknown]"), &outcome, false);
                let sampled = row.sampled.get_or_insert_default();
                sampled.add(role, usage.unmapped, usage.unmapped);
            }
        }
    }

    /// `hits` has the number of samples at each address of the mapping, whose parts may be different binaries.
    fn add_recorded_mapping(
        &mut self,
        resolver: &Resolver<'_>,
        id: MapId,
        hits: &[(ProcessAddr, u64)],
        role: Role,
    ) {
        let taken = self.taken;
        let name = &resolver.timeline().map(id).record.name;
        let perf_sees = unaided::visibility(resolver, id) == PerfVisibility::Sees;
        for resolution in &resolver.resolutions(id).0 {
            let mut samples = 0;
            let mut unnamed = 0;
            for &(addr, samples_at_addr) in hits {
                if samples_at_addr == 0 || !resolution.span.contains(addr) {
                    continue;
                }
                samples += samples_at_addr;
                if !has_name(resolution, addr) {
                    unnamed += samples_at_addr;
                }
            }
            if samples == 0 {
                continue;
            }
            let outcome = match &resolution.outcome {
                Ok(mapped) if is_contested_jit_code(mapped) => &Err(Reason::Contested.into()),
                outcome => outcome,
            };
            let row = self.add(name, outcome, perf_sees && outcome.is_ok());
            row.sampled
                .get_or_insert_default()
                .add(role, samples, unnamed);
            if let Ok(mapped) = outcome {
                row.packaging = Some(resolver.packaging(id, mapped));
            }
            row.next_step = row
                .reason
                .map(|reason| resolver.next_step(id, reason, taken).to_string());
        }
    }

    /// Counts a mapping called `name` towards its row, which is made if it is the first, and returns that row.
    fn add(
        &mut self,
        name: &Name,
        outcome: &Result<MappedBinary, Miss>,
        perf_sees: bool,
    ) -> &mut BinaryRow {
        let key = match outcome {
            Ok(mapped) => RowKey::Found {
                path: mapped.name.to_string(),
                identity: mapped.identity().unwrap_or_default().1,
            },
            Err(miss) => RowKey::Missing {
                path: display_name(name),
                reason: miss.reason,
            },
        };
        let position = *self.positions.entry(key).or_insert(self.list.len());
        if position == self.list.len() {
            self.list.push(match outcome {
                Ok(mapped) => BinaryRow::found(mapped.name.to_string(), mapped),
                Err(miss) => BinaryRow::missing(display_name(name), miss, self.taken),
            });
        }
        let row = &mut self.list[position];
        // perf sees a binary only if it sees every mapping of it.
        row.perf_sees &= perf_sees;
        if let Ok(mapped) = outcome
            && !mapped.is_proven()
            && row.is_proven()
        {
            row.verified_by = Some(mapped.proof);
            row.vouched_by = Some(mapped.proof.voucher());
        }
        row
    }

    /// Reads each binary's symbols, which is slow, and fills in [`BinaryRow::symbols`].
    pub fn measure(&mut self, env: &Env) {
        for row in &mut self.list {
            let Some(mapped) = &row.mapped else {
                continue;
            };
            // A JIT's row stands for many functions, each a binary of its own.
            if matches!(*mapped.binary, Binary::Jit(_)) {
                continue;
            }
            let known = row.symbols.take();
            let coverage = known.unwrap_or_else(|| SymbolCoverage::of(env, &mapped.binary));
            // A recording shows whether the names that matter are there, however much of the text has them.
            let lacks_names = match row.sampled {
                Some(sampled) => sampled.lacks_names(),
                None => coverage.named_percent < ENOUGH_NAMED_PERCENT,
            };
            let packaging = row
                .packaging
                .get_or_insert_with(|| mapped.binary.packaging());
            if lacks_names && row.path != VDSO {
                row.next_step = Some(env.debug_advisor().step(packaging));
            }
            row.symbols = Some(coverage);
        }
    }
}

fn has_name(resolution: &Resolution, addr: ProcessAddr) -> bool {
    let Ok(mapped) = &resolution.outcome else {
        return false;
    };
    mapped.check_name(addr.since(resolution.span.start)).is_ok()
}

/// Whether this is the placeholder for JIT code that could be any of several functions.
fn is_contested_jit_code(mapped: &MappedBinary) -> bool {
    *mapped.name == *JIT.as_bytes() && mapped.function_at(0).err() == Some(Reason::Contested)
}
