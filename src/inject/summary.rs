//! How much of a recording stock perf names, and why not the rest.

use super::publish::Publisher;
use crate::base::addr::{Address, ProcessAddr};
use crate::base::debug_advice::DebugAdvisor;
use crate::base::log;
use crate::base::mapping::display_name;
use crate::base::packaging::Packaging;
use crate::base::proof::HOW_TO_PROVE;
use crate::base::reason::{NO_SAMPLES, Reason, StepsTaken};
use crate::base::text::{count, percent};
use crate::perfdata::recording::Usage;
use crate::perfdata::recording::timeline::MapId;
use crate::resolve::{Resolution, Resolver};
use crate::symbols::mapped_binary::MappedBinary;
use crate::unwind::{CheckedStacks, CutCounts, CutSummary};
use indexmap::IndexSet;
use serde::Serialize;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

/// A summary lists this many libraries that lack names.
const MOST_GAPS: usize = 8;

/// What is summed up for a [`Summary`], all at once, batch by batch, or for one file after another.
#[derive(Default)]
pub(crate) struct Totals {
    pub all_samples: u64,
    pub rewritten_mappings: u64,
    samples: SampleTotals,
    /// Each caller in user space counts as a sample here.
    callers: SampleTotals,
    cuts: CutCounts,
    python_advice: BTreeSet<String>,
}

/// The samples, by what became of them.
#[derive(Default)]
struct SampleTotals {
    kernel: u64,
    named: u64,
    /// Those of the named ones that have the mark.
    unproven: u64,
    unnamed: BTreeMap<Cause, u64>,
}

/// Why some samples have no name.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Cause {
    path: String,
    reason: Reason,
    next_step: String,
    /// Where the binary is from, if its debug file is what they lack.
    packaging: Packaging,
}

/// The code that perf gets for a part of the mapping `id`.
fn code_for_perf<'a>(
    id: MapId,
    resolution: &'a Resolution,
    publisher: &Publisher<'_>,
) -> Result<&'a MappedBinary, Reason> {
    match &resolution.outcome {
        Ok(code) if !id.is_jit() && publisher.has_failed(code) => Err(Reason::NotElf),
        Ok(code) => Ok(code),
        Err(miss) => Err(miss.reason),
    }
}

impl Totals {
    pub(super) fn add(
        &mut self,
        resolver: &Resolver<'_>,
        usage: &Usage,
        stacks: CheckedStacks,
        publisher: &Publisher<'_>,
        taken: StepsTaken,
    ) {
        self.samples.add(resolver, usage, publisher, taken);
        self.callers
            .add(resolver, &stacks.callers, publisher, taken);
        self.cuts.add(stacks.cuts);
        // A later batch knows more of how a process was started.
        if !usage.hits.is_empty() {
            self.python_advice = resolver.python_advice();
        }
    }

    pub fn has_kernel_samples(&self) -> bool {
        self.samples.kernel > 0
    }

    /// Adds those of another recording.
    pub fn merge(&mut self, other: Self) {
        self.all_samples += other.all_samples;
        self.rewritten_mappings += other.rewritten_mappings;
        self.samples.merge(other.samples);
        self.callers.merge(other.callers);
        self.cuts.add(other.cuts);
        self.python_advice.extend(other.python_advice);
    }

    /// `advisor` words the commands that get the debug files of a distribution's binaries.
    pub fn summary(self, advisor: DebugAdvisor) -> Summary {
        let samples = self.all_samples;
        let own = self.samples;
        let gaps = Gaps::of(own.unnamed, &advisor);
        let available_samples = own.named + samples_in(&gaps.nameless);
        let user_samples = samples - own.kernel;
        Summary {
            samples,
            kernel_samples: own.kernel,
            named_samples: own.named,
            named_percent: percent(own.named, user_samples),
            unproven_samples: own.unproven,
            unproven_percent: percent(own.unproven, user_samples),
            available_samples,
            available_percent: percent(available_samples, user_samples),
            rewritten_mappings: self.rewritten_mappings,
            gaps,
            callers: CallerSummary::of(self.callers, &advisor),
            stacks: self.cuts.summary(),
            python_advice: self.python_advice,
            advisor,
        }
    }
}

impl SampleTotals {
    fn merge(&mut self, other: Self) {
        self.kernel += other.kernel;
        self.named += other.named;
        self.unproven += other.unproven;
        for (cause, samples) in other.unnamed {
            *self.unnamed.entry(cause).or_default() += samples;
        }
    }

    fn add(
        &mut self,
        resolver: &Resolver<'_>,
        usage: &Usage,
        publisher: &Publisher<'_>,
        taken: StepsTaken,
    ) {
        self.kernel += usage.kernel;
        if usage.unmapped > 0 {
            let cause = Cause {
                path: "[unknown]".into(),
                reason: Reason::NotMapped,
                next_step: Reason::NotMapped.advice().into(),
                packaging: Packaging::default(),
            };
            *self.unnamed.entry(cause).or_default() += usage.unmapped;
        }
        for (&id, hits) in &usage.hits {
            for resolution in &resolver.resolutions(id).0 {
                let code = code_for_perf(id, resolution, publisher);
                let path = match &resolution.outcome {
                    Ok(code) => &code.name,
                    Err(_) => &resolver.timeline().map(id).record.name,
                };
                for (reason, samples) in self.add_named(resolution, code, hits) {
                    let packaging = match code {
                        Ok(code) if reason == Reason::NoSymbol => resolver.packaging(id, code),
                        _ => Packaging::default(),
                    };
                    let cause = Cause {
                        path: display_name(path),
                        reason,
                        packaging,
                        next_step: resolver.next_step(id, reason, taken).to_string(),
                    };
                    *self.unnamed.entry(cause).or_default() += samples;
                }
            }
        }
    }

    /// Counts the samples in one part of a mapping that get a name, and returns the others by their reason.
    /// `hits` has the samples at each address of the whole mapping, in order.
    fn add_named(
        &mut self,
        resolution: &Resolution,
        code: Result<&MappedBinary, Reason>,
        hits: &[(ProcessAddr, u64)],
    ) -> BTreeMap<Reason, u64> {
        let span = resolution.span;
        let first = hits.partition_point(|(addr, _)| *addr < span.start);
        let end = hits.partition_point(|(addr, _)| *addr < span.end);
        let is_marked = code.is_ok_and(|code| !code.is_proven());
        let mut unnamed = BTreeMap::new();
        for &(addr, samples) in &hits[first..end] {
            // An address with no samples is only a caller's.
            if samples == 0 {
                continue;
            }
            if let Err(reason) = code.and_then(|code| code.check_name(addr.since(span.start))) {
                *unnamed.entry(reason).or_default() += samples;
                continue;
            }
            self.named += samples;
            if is_marked {
                self.unproven += samples;
            }
        }
        unnamed
    }
}

/// The libraries that lack names, with most samples first.
#[derive(Default, Serialize)]
struct Gaps {
    /// The binaries that are not there.
    missing: Vec<Gap>,
    /// Those that lack a sampled function's name.
    nameless: Vec<Gap>,
}

impl Gaps {
    fn of(unnamed: BTreeMap<Cause, u64>, advisor: &DebugAdvisor) -> Self {
        let mut gaps = Self::default();
        for (cause, samples) in unnamed {
            let gap = Gap {
                path: cause.path,
                samples,
                reason: cause.reason,
                next_step: if cause.packaging.is_empty() {
                    cause.next_step
                } else {
                    advisor.step(&cause.packaging)
                },
                packaging: cause.packaging,
            };
            if gap.reason == Reason::NoSymbol {
                gaps.nameless.push(gap);
            } else {
                gaps.missing.push(gap);
            }
        }
        gaps.missing.sort_by_key(|gap| Reverse(gap.samples));
        gaps.nameless.sort_by_key(|gap| Reverse(gap.samples));
        gaps
    }

    /// Prints a line for each of the largest, with its share of `total`, and adds their steps to `next_steps`.
    fn tell<'a>(&'a self, total: u64, next_steps: &mut NextSteps<'a>) {
        let mut gaps = Vec::new();
        for gap in &self.missing {
            gaps.push(("missing for", gap));
        }
        for gap in &self.nameless {
            if percent(gap.samples, total) >= 0.5 {
                gaps.push(("no name for", gap));
            }
        }
        gaps.sort_by_key(|(_, gap)| Reverse(gap.samples));

        for (label, gap) in gaps.iter().take(MOST_GAPS) {
            let share = percent(gap.samples, total);
            let Gap { path, reason, .. } = gap;
            let package = gap.packaging.in_parentheses();
            log::info(format!("  {label} {share:5.1}%  {path}: {reason}{package}"));
            if gap.packaging.is_empty() {
                next_steps.worded.insert(&gap.next_step);
            } else {
                next_steps.packaged.push(&gap.packaging);
            }
        }
        if gaps.len() > MOST_GAPS {
            let more = gaps.len() - MOST_GAPS;
            log::info(format!(
                "  and {more} more, which `perfmap-gen explain -i` lists"
            ));
        }
    }
}

/// What the gaps that have been printed call for.
#[derive(Default)]
struct NextSteps<'a> {
    worded: IndexSet<&'a str>,
    /// The binaries whose debug files one command can get together.
    packaged: Vec<&'a Packaging>,
}

fn samples_in(gaps: &[Gap]) -> u64 {
    gaps.iter().map(|gap| gap.samples).sum()
}

/// The frames in user space that are not a sample's own, up to where each stack is cut.
#[derive(Serialize)]
struct CallerSummary {
    count: u64,
    named: u64,
    named_percent: f64,
    /// Those of the named ones that have the mark.
    unproven: u64,
    /// The `samples` of each gap are callers here.
    #[serde(flatten)]
    gaps: Gaps,
}

impl CallerSummary {
    /// `None` if there are no such callers.
    fn of(totals: SampleTotals, advisor: &DebugAdvisor) -> Option<Self> {
        let gaps = Gaps::of(totals.unnamed, advisor);
        let count = totals.named + samples_in(&gaps.missing) + samples_in(&gaps.nameless);
        if count == 0 {
            return None;
        }
        Some(Self {
            count,
            named: totals.named,
            named_percent: percent(totals.named, count),
            unproven: totals.unproven,
            gaps,
        })
    }

    fn is_complete(&self) -> bool {
        self.gaps.missing.is_empty() && self.unproven == 0
    }

    fn tell<'a>(&'a self, next_steps: &mut NextSteps<'a>) {
        let named = round_down(self.named_percent);
        log::info(format!(
            "  perf names {named:.1}% of the callers in user space"
        ));
        if self.unproven > 0 {
            tell_unproven(percent(self.unproven, self.count));
        }
        self.gaps.tell(self.count, next_steps);
    }
}

fn tell_unproven(share: f64) {
    log::info(format!(
        "  marked [unproven] for {share:.1}%; {HOW_TO_PROVE}"
    ));
}

/// The samples in one library that have no name, for one reason.
#[derive(Serialize)]
struct Gap {
    path: String,
    samples: u64,
    reason: Reason,
    next_step: String,
    #[serde(skip_serializing_if = "Packaging::is_empty")]
    packaging: Packaging,
}

#[derive(Serialize)]
pub(crate) struct Summary {
    pub samples: u64,
    pub kernel_samples: u64,
    /// User-space samples that perf now gives a function's name.
    named_samples: u64,
    named_percent: f64,
    /// Those of them whose name has the mark.
    unproven_samples: u64,
    unproven_percent: f64,
    /// User-space samples whose binary perf now has.
    available_samples: u64,
    available_percent: f64,
    rewritten_mappings: u64,
    #[serde(flatten)]
    gaps: Gaps,
    callers: Option<CallerSummary>,
    stacks: Option<CutSummary>,
    /// What to do so that the functions of the recording's CPythons show in stacks.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    python_advice: BTreeSet<String>,
    #[serde(skip)]
    advisor: DebugAdvisor,
}

/// To one decimal, so that 100% means all.
fn round_down(percent: f64) -> f64 {
    (percent * 10.0).floor() / 10.0
}

impl Summary {
    pub fn is_complete(&self) -> bool {
        self.gaps.missing.is_empty()
            && self.unproven_samples == 0
            && self.callers.as_ref().is_none_or(CallerSummary::is_complete)
    }

    fn user_samples(&self) -> u64 {
        self.samples - self.kernel_samples
    }

    /// Prints the summary of the recording `name`.
    pub fn tell(&self, name: &str) {
        if self.samples == 0 {
            log::warn(format!("{name} has no samples: {NO_SAMPLES}"));
            return;
        }
        let done = match self.rewritten_mappings {
            0 => "nothing to rewrite".to_owned(),
            changed => format!("rewrote {}", count(changed, "mapping")),
        };
        log::info(format!("{name}: {done}; {}", self.headline()));
        if self.unproven_samples > 0 {
            tell_unproven(self.unproven_percent);
        }
        let mut next_steps = NextSteps::default();
        self.gaps.tell(self.user_samples(), &mut next_steps);
        if let Some(callers) = &self.callers {
            callers.tell(&mut next_steps);
        }
        let mut steps = IndexSet::<String>::from_iter(self.advisor.steps(next_steps.packaged));
        steps.extend(next_steps.worded.into_iter().map(String::from));
        steps.extend(self.python_advice.iter().cloned());
        for step in steps {
            log::info(format!("  next: {step}"));
        }
        for line in self.stacks.iter().flat_map(CutSummary::lines) {
            log::info(format!("  {line}"));
        }
    }

    fn headline(&self) -> String {
        if self.user_samples() == 0 {
            return match self.samples {
                1 => "its one sample is in the kernel".to_owned(),
                samples => format!("its {samples} samples are in the kernel"),
            };
        }
        let named = round_down(self.named_percent);
        let available = round_down(self.available_percent);
        let samples = count(self.user_samples(), "user-space sample");
        let mut line = format!("perf names {named:.1}% of {samples}");
        // Beside many fewer names, a high share of binaries would only mislead.
        if available - named < 2.0 {
            line += &format!("; the binary is available for {available:.1}%");
        }
        line
    }
}
