//! Where the callers in a recording are, and how many of its stacks are cut, from the samples that were picked for that.

use super::binaries::KnownBinaries;
use super::callers::{Callers, Frames};
use super::cut::Cut;
use crate::base::addr::ProcessAddr;
use crate::base::mapping::display_name;
use crate::base::text::percent;
use crate::perfdata::CpuMode;
use crate::perfdata::recording::timeline::{AddressSpaceId, MapId};
use crate::perfdata::recording::{Cursor, Usage};
use crate::perfdata::sample::Sample;
use crate::resolve::Resolver;
use indexmap::IndexSet;
use serde::Serialize;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::mem;

/// A summary in words leaves out the causes that cut less than this percentage of the stacks.
const NOTABLE_PERCENT: f64 = 1.0;
const MOST_CAUSES: usize = 5;

/// The numbers are for all the samples. They are estimates if the picks are.
pub(crate) struct CheckedStacks {
    /// The callers in user space, counted as if each were a sample. Those past a cut are left out.
    pub callers: Usage,
    pub cuts: CutCounts,
}

impl CheckedStacks {
    /// Checks the session's picks, and the samples that `usage` has found to be the first with a caller in some binary.
    pub fn of(resolver: &Resolver<'_>, usage: &Usage, known: &mut KnownBinaries) -> Self {
        let session = &resolver.session;
        let events = &session.facts.events;
        let mut checker = Checker {
            resolver,
            cursor: resolver.cursor(),
            callers: Callers::knowing(resolver, mem::take(known)),
            frames: Frames::new(),
            hits: BTreeMap::new(),
            unmapped: 0,
            cuts: CutCounts::default(),
        };
        checker.cuts.is_estimate = session.picks.is_estimate();
        for sample in session.picks.samples() {
            checker.add(&sample.borrow(events), session.picks.weight());
        }
        for sample in &usage.first_callers {
            checker.add(&sample.borrow(events), 1);
        }

        *known = checker.callers.into_known();
        let mut callers = Usage {
            unmapped: checker.unmapped,
            ..Usage::default()
        };
        for ((map, addr), count) in checker.hits {
            callers.hits.entry(map).or_default().push((addr, count));
        }
        Self {
            callers,
            cuts: checker.cuts,
        }
    }
}

struct Checker<'a> {
    resolver: &'a Resolver<'a>,
    cursor: Cursor<'a>,
    callers: Callers<'a>,
    frames: Frames,
    hits: BTreeMap<(MapId, ProcessAddr), u64>,
    unmapped: u64,
    cuts: CutCounts,
}

impl Checker<'_> {
    fn add(&mut self, sample: &Sample<'_>, weight: u64) {
        let space = self.cursor.space(sample.pid, sample.time);
        let cut = self
            .callers
            .find(sample, space, &mut self.cursor, &mut self.frames);
        for index in 1..self.frames.len() {
            let (CpuMode::User, addr) = self.frames[index] else {
                continue;
            };
            match self.map(space, addr, sample.time) {
                Some(map) => *self.hits.entry((map, addr)).or_default() += weight,
                None => self.unmapped += weight,
            }
        }

        self.cuts.stacks += weight;
        let Some(cut) = cut else {
            return;
        };
        let library = match self.frames.last() {
            Some(&(_, last)) if cut.is_caused_by_code() => {
                Some(self.library(space, last, sample.time))
            }
            _ => None,
        };
        *self.cuts.by_cause.entry((cut, library)).or_default() += weight;
    }

    fn map(
        &mut self,
        space: Option<AddressSpaceId>,
        addr: ProcessAddr,
        time: u64,
    ) -> Option<MapId> {
        self.cursor.map(space?, addr, time)
    }

    fn library(&mut self, space: Option<AddressSpaceId>, addr: ProcessAddr, time: u64) -> String {
        let Some(map) = self.map(space, addr, time) else {
            return "[unknown]".into();
        };
        match self.resolver.resolutions(map).at(addr) {
            Ok((mapped, _)) => display_name(&mapped.name),
            Err(_) => display_name(&self.resolver.timeline().map(map).record.name),
        }
    }
}

#[derive(Default)]
pub(crate) struct CutCounts {
    /// The samples that have a stack.
    stacks: u64,
    is_estimate: bool,
    /// By cause, and by the library in which they end if its code is to blame.
    by_cause: BTreeMap<(Cut, Option<String>), u64>,
}

impl CutCounts {
    /// Adds those of a later batch of a stream, or of another recording.
    pub fn add(&mut self, later: Self) {
        self.stacks += later.stacks;
        self.is_estimate |= later.is_estimate;
        for (cause, stacks) in later.by_cause {
            *self.by_cause.entry(cause).or_default() += stacks;
        }
    }

    /// `None` if no sample has a stack.
    pub fn summary(self) -> Option<CutSummary> {
        if self.stacks == 0 {
            return None;
        }
        let mut cut = Vec::new();
        let mut all_cut = 0;
        for ((reason, library), samples) in self.by_cause {
            all_cut += samples;
            cut.push(CutCause {
                library,
                reason,
                next_step: reason.next_step(),
                samples,
                percent: percent(samples, self.stacks),
            });
        }
        cut.sort_by_key(|cause| Reverse(cause.samples));
        Some(CutSummary {
            estimated: self.is_estimate,
            cut_percent: percent(all_cut, self.stacks),
            cut,
        })
    }
}

#[derive(Serialize)]
pub(crate) struct CutSummary {
    /// Whether these numbers, and those of the callers, come from only some of the samples.
    estimated: bool,
    cut_percent: f64,
    /// Most samples first.
    cut: Vec<CutCause>,
}

#[derive(Serialize)]
struct CutCause {
    library: Option<String>,
    reason: Cut,
    next_step: &'static str,
    samples: u64,
    percent: f64,
}

impl CutSummary {
    /// The share of the stacks that are cut, the main causes, and the next steps. It is empty if few are cut.
    pub fn lines(&self) -> Vec<String> {
        if self.cut_percent < NOTABLE_PERCENT {
            return Vec::new();
        }
        let about = if self.estimated { "about " } else { "" };
        let mut lines = vec![format!(
            "{about}{:.1}% of the stacks are cut, so perf may skip or invent their outer callers",
            self.cut_percent
        )];
        let mut next_steps = IndexSet::new();
        for (index, cause) in self.cut.iter().take(MOST_CAUSES).enumerate() {
            if index > 0 && cause.percent < NOTABLE_PERCENT {
                break;
            }
            let cause_there = cause.reason.cause_in(cause.library.as_deref());
            lines.push(format!("  {:5.1}%  {cause_there}", cause.percent));
            // The summary of the names, which comes before, has the step for a missing binary.
            if cause.reason != Cut::NoBinary {
                next_steps.insert(cause.next_step);
            }
        }
        for step in next_steps {
            lines.push(format!("next: {step}"));
        }
        lines
    }
}
