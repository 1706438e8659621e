//! `parity --stacks`: our callers of each sample against stock perf's.

use super::compare::{Comparer, NameAgreement, NameComparison, SampledAddress};
use super::script::{PerfNameId, PerfNames, PerfStacks};
use crate::base::addr::Address;
use crate::base::error::Result;
use crate::base::mapping::JIT;
use crate::base::text::percent;
use crate::perfdata::CpuMode;
use crate::perfdata::recording::Recording;
use crate::resolve::Resolver;
use crate::unwind::Callers;
use rustc_hash::FxHashMap;
use serde::Serialize;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::Write;

const EXAMPLES_OF_EACH_KIND: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
enum StackAgreement {
    Same,
    MoreOurs,
    MorePerf,
    Conflict,
    NotShown,
}

/// The lines of the text, in order.
const AGREEMENTS: [(StackAgreement, &str); 5] = [
    (StackAgreement::Same, "the same"),
    (StackAgreement::MoreOurs, "with more callers from us"),
    (StackAgreement::MorePerf, "with more callers from perf"),
    (StackAgreement::Conflict, "in conflict"),
    (StackAgreement::NotShown, "not shown by perf"),
];

#[derive(Serialize)]
pub(super) struct StackParity {
    counts: BTreeMap<StackAgreement, u64>,
    /// The share of samples for which perf has callers that we lack, or different ones.
    pub mismatch_percent: f64,
    /// The most frequent differences of each kind.
    examples: Vec<StackExample>,
}

#[derive(Serialize)]
struct StackExample {
    kind: StackAgreement,
    samples: u64,
    ours: Vec<String>,
    perf: Vec<String>,
}

/// Our names and perf's for a stack, innermost first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct StackPair {
    agreement: StackAgreement,
    ours: Vec<String>,
    perf: Vec<String>,
}

impl StackParity {
    pub fn of(
        recording: &Recording,
        comparer: &mut Comparer<'_>,
        perf_stacks: &PerfStacks,
        names: &PerfNames,
    ) -> Result<Self> {
        let groups = group_stacks(recording, comparer.resolver, perf_stacks)?;
        let mut comparer = StackComparer {
            comparer,
            known: FxHashMap::default(),
        };
        let mut counts = BTreeMap::from(AGREEMENTS.map(|(agreement, _)| (agreement, 0)));
        let mut pairs = BTreeMap::new();
        for ((our_frames, perf_stack), samples) in groups {
            let perf_names: Vec<_> = perf_stack.iter().map(|&id| names.get(id)).collect();
            let pair = comparer.compare(&our_frames, &perf_names);
            *counts.entry(pair.agreement).or_default() += samples;
            *pairs.entry(pair).or_default() += samples;
        }
        let mismatches = counts[&StackAgreement::Conflict] + counts[&StackAgreement::MorePerf];
        Ok(Self {
            mismatch_percent: percent(mismatches, counts.values().sum()),
            counts,
            examples: choose_examples(pairs),
        })
    }

    pub fn text(&self) -> String {
        let total = self.counts.values().sum();
        let mut text = String::from("Their stacks, innermost first\n");
        for (agreement, label) in AGREEMENTS {
            let samples = self.counts[&agreement];
            let share = percent(samples, total);
            _ = writeln!(text, "{samples:9} {share:6.2}%  {label}");
            for example in &self.examples {
                if example.kind != agreement {
                    continue;
                }
                let ours = example.ours.join(" < ");
                let perf = example.perf.join(" < ");
                _ = writeln!(text, "{:18} we have {ours}", example.samples);
                _ = writeln!(text, "{:18} perf has {perf}", "");
            }
        }
        text
    }
}

/// The number of samples that have each stack from us and each from perf.
type StackGroups<'a> = FxHashMap<(Vec<SampledAddress>, &'a [PerfNameId]), u64>;

/// Finds our callers for each sample and groups the samples, so that each case is compared only once.
fn group_stacks<'a>(
    recording: &Recording,
    resolver: &Resolver<'_>,
    perf_stacks: &'a PerfStacks,
) -> Result<StackGroups<'a>> {
    let mut cursor = resolver.cursor();
    let mut callers = Callers::new(resolver);
    let mut frames = Vec::new();
    let mut groups = StackGroups::default();
    recording.for_each_sample(&resolver.session, "unwinding", |sample, _| {
        let space = cursor.space(sample.pid, sample.time);
        callers.find_unchecked(sample, space, &mut cursor, &mut frames);
        let our_frames = frames
            .iter()
            .map(|&(mode, addr)| {
                SampledAddress::locate(&mut cursor, space, mode, addr, sample.time)
            })
            .collect();
        let perf_stack = perf_stacks.stack_of(sample);
        *groups.entry((our_frames, perf_stack)).or_default() += 1;
    })?;
    Ok(groups)
}

/// Compares whole stacks. It remembers the result for each frame, since stacks share most of theirs.
struct StackComparer<'a, 'r> {
    comparer: &'a mut Comparer<'r>,
    known: FxHashMap<(SampledAddress, String), NameComparison>,
}

impl StackComparer<'_, '_> {
    fn compare(&mut self, our_frames: &[SampledAddress], perf_names: &[&str]) -> StackPair {
        let resolver = self.comparer.resolver;
        let agreement = if perf_names.is_empty() {
            StackAgreement::NotShown
        } else {
            compare_stacks(
                our_frames,
                perf_names,
                |&frame, perf_name| self.frame_agrees(frame, perf_name),
                |&frame| has_no_file(resolver, frame),
            )
        };
        let mut ours = Vec::new();
        for &frame in our_frames {
            let our_name = self.compare_frame(frame, "").our_name.as_deref();
            ours.push(or_unknown(our_name.unwrap_or_default()));
        }
        StackPair {
            agreement,
            ours,
            perf: perf_names.iter().copied().map(or_unknown).collect(),
        }
    }

    /// In a call chain, perf names the return address and we name the call, one byte before it. The two are in
    /// different functions if the call is the last instruction of its own, and either name is accepted.
    fn frame_agrees(&mut self, call: SampledAddress, perf_name: &str) -> bool {
        let return_address = SampledAddress {
            addr: call.addr.plus(1),
            ..call
        };
        for address in [call, return_address] {
            let agreement = self.compare_frame(address, perf_name).agreement;
            if !matches!(agreement, NameAgreement::Conflict | NameAgreement::OnlyPerf) {
                return true;
            }
        }
        false
    }

    fn compare_frame(&mut self, frame: SampledAddress, perf_name: &str) -> &NameComparison {
        self.known
            .entry((frame, perf_name.to_owned()))
            .or_insert_with(|| self.comparer.compare(frame, Some(perf_name)))
    }
}

fn or_unknown(name: &str) -> String {
    if name.is_empty() { "[unknown]" } else { name }.into()
}

/// Whether the frame is in user space but in no binary: it is a JIT's code, or unknown.
fn has_no_file(resolver: &Resolver<'_>, frame: SampledAddress) -> bool {
    if frame.mode != CpuMode::User {
        return false;
    }
    let Some(map) = frame.map else {
        return true;
    };
    match resolver.resolutions(map).at(frame.addr) {
        Ok((mapped, _)) => *mapped.name == *JIT.as_bytes(),
        Err(_) => true,
    }
}

/// Compares two stacks, innermost first. perf leaves out the frames that it has no file for.
fn compare_stacks<T>(
    our_frames: &[T],
    perf_names: &[&str],
    mut agrees: impl FnMut(&T, &str) -> bool,
    perf_may_skip: impl Fn(&T) -> bool,
) -> StackAgreement {
    let mut remaining = perf_names;
    let mut perf_has_skipped = false;
    for frame in our_frames {
        if let [name, outer @ ..] = remaining
            && agrees(frame, name)
        {
            remaining = outer;
        } else if has_no_names(remaining) {
            // perf's stack has ended. Where its unwinding went astray, it ends with frames that have no name.
            return StackAgreement::MoreOurs;
        } else if perf_may_skip(frame) {
            perf_has_skipped = true;
        } else {
            return StackAgreement::Conflict;
        }
    }
    if !has_no_names(remaining) {
        StackAgreement::MorePerf
    } else if perf_has_skipped {
        StackAgreement::MoreOurs
    } else {
        StackAgreement::Same
    }
}

fn has_no_names(perf_names: &[&str]) -> bool {
    perf_names.iter().all(|name| name.is_empty())
}

fn choose_examples(pairs: BTreeMap<StackPair, u64>) -> Vec<StackExample> {
    let mut pairs = Vec::from_iter(pairs);
    pairs.retain(|(pair, _)| pair.agreement != StackAgreement::Same);
    pairs.sort_by_key(|(pair, samples)| (pair.agreement, Reverse(*samples)));
    let mut examples = Vec::new();
    for of_one_kind in pairs.chunk_by(|(a, _), (b, _)| a.agreement == b.agreement) {
        for (pair, samples) in of_one_kind.iter().take(EXAMPLES_OF_EACH_KIND) {
            examples.push(StackExample {
                kind: pair.agreement,
                samples: *samples,
                ours: pair.ours.clone(),
                perf: pair.perf.clone(),
            });
        }
    }
    examples
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_jit_frames_and_the_outer_end_may_be_missing() {
        for (theirs, expected) in [
            ("a,jit,b,c", StackAgreement::Same),
            ("a,jit,b,c,", StackAgreement::Same),
            ("a,b,c", StackAgreement::MoreOurs),
            ("a,jit,", StackAgreement::MoreOurs),
            ("a,jit,b,c,d", StackAgreement::MorePerf),
            ("a,jit,c", StackAgreement::Conflict),
            ("a,jit,b,x", StackAgreement::Conflict),
        ] {
            let ours = ["a", "jit", "b", "c"];
            let names: Vec<_> = theirs.split(',').collect();
            let found = compare_stacks(
                &ours,
                &names,
                |ours, name| name.is_empty() || *ours == name,
                |ours| *ours == "jit",
            );
            assert_eq!(found, expected, "{theirs}");
        }
    }
}
