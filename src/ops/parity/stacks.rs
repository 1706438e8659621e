//! `parity --stacks`: our callers of each sample against stock perf's.

use super::judge::{Judge, Verdict};
use super::script::Names;
use crate::addr::{Address, ProcessAddr};
use crate::error::Result;
use crate::id::Pid;
use crate::mapping::JIT;
use crate::perfdata::Mode;
use crate::profile::callers::Callers;
use crate::recording::Recording;
use crate::recording::timeline::{MapId, Timeline};
use crate::text::percent;
use rustc_hash::FxHashMap;
use serde::Serialize;
use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
enum Agreement {
    Same,
    MoreOurs,
    MorePerf,
    Conflict,
    NotShown,
}

const AGREEMENTS: [(Agreement, &str); 5] = [
    (Agreement::Same, "the same"),
    (Agreement::MoreOurs, "with more callers from us"),
    (Agreement::MorePerf, "with more callers from perf"),
    (Agreement::Conflict, "in conflict"),
    (Agreement::NotShown, "not shown by perf"),
];

/// Compares two stacks, innermost first. perf leaves out the frames that it has no file for.
fn compare<T>(
    ours: &[T],
    theirs: &[&str],
    mut agree: impl FnMut(&T, &str) -> bool,
    may_drop: impl Fn(&T) -> bool,
) -> Agreement {
    let (mut rest, mut has_dropped) = (theirs, false);
    for frame in ours {
        // What perf ends with where it has lost its way has no name.
        match rest {
            [name, more @ ..] if agree(frame, name) => rest = more,
            _ if rest.iter().all(|name| name.is_empty()) => return Agreement::MoreOurs,
            _ if may_drop(frame) => has_dropped = true,
            _ => return Agreement::Conflict,
        }
    }
    match rest.iter().any(|name| !name.is_empty()) {
        true => Agreement::MorePerf,
        false if has_dropped => Agreement::MoreOurs,
        false => Agreement::Same,
    }
}

#[derive(Serialize)]
struct Example {
    kind: Agreement,
    samples: u64,
    /// Innermost first.
    ours: Vec<String>,
    perf: Vec<String>,
}

#[derive(Serialize)]
pub(super) struct Stacks {
    counts: BTreeMap<Agreement, u64>,
    pub mismatch_percent: f64,
    examples: Vec<Example>,
}

type Frame = (Mode, Option<MapId>, ProcessAddr);

impl Stacks {
    pub fn of(
        recording: &Recording,
        judge: &mut Judge<'_>,
        theirs: &FxHashMap<(Pid, u64), Vec<u32>>,
        names: &Names,
    ) -> Result<Self> {
        let replay = judge.replay;
        let (mut cursor, mut callers, mut frames) = (replay.cursor(), Callers::new(replay), Vec::new());
        let mut cases = FxHashMap::<(Vec<Frame>, _), u64>::default();
        recording.for_each_sample(&replay.session, "unwinding", |sample, _| {
            let image = cursor.image(sample.pid, sample.time);
            callers.find(sample, image, &mut cursor, &mut frames);
            let mut map = |mode, addr| cursor.map(Timeline::space(mode, image)?, addr, sample.time);
            let ours = frames.iter().map(|&(mode, addr)| (mode, map(mode, addr), addr)).collect();
            *cases.entry((ours, theirs.get(&(sample.tid, sample.time)))).or_default() += 1;
        })?;
        let (mut verdicts, mut sums) = (FxHashMap::default(), BTreeMap::<_, u64>::new());
        let mut judge = |(mode, map, addr): Frame, name: &str| {
            let key = (mode, map, addr, name.to_owned());
            verdicts.entry(key).or_insert_with(|| judge.judge(mode, map, addr, Some(name))).clone()
        };
        let has_no_file = |&(mode, map, addr): &Frame| {
            let is_jit =
                |map| replay.verdicts(map).at(addr).map_or(true, |(placed, _)| *placed.name == *JIT.as_bytes());
            mode == Mode::User && map.is_none_or(is_jit)
        };
        for ((ours, perf), samples) in cases {
            let shown: Vec<_> = perf.into_iter().flatten().map(|&name| names.get(name)).collect();
            // In a call chain perf names the return address, and we the call before it.
            let agree = |&(mode, map, addr): &Frame, name: &str| {
                let verdicts = [addr, addr.plus(1)].into_iter().map(|addr| judge((mode, map, addr), name).0);
                verdicts.into_iter().any(|verdict| !matches!(verdict, Verdict::Conflict | Verdict::OnlyPerf))
            };
            let kind = if shown.is_empty() { Agreement::NotShown } else { compare(&ours, &shown, agree, has_no_file) };
            let or_unknown = |name: Option<String>| name.filter(|name| !name.is_empty()).unwrap_or("[unknown]".into());
            let ours: Vec<_> = ours.iter().map(|&frame| or_unknown(judge(frame, "").1)).collect();
            let perf: Vec<_> = shown.iter().map(|&name| or_unknown(Some(name.into()))).collect();
            *sums.entry((kind, ours, perf)).or_default() += samples;
        }
        let mut counts: BTreeMap<_, _> = AGREEMENTS.iter().map(|(kind, _)| (*kind, 0)).collect();
        sums.iter().for_each(|((kind, ..), samples)| *counts.entry(*kind).or_default() += samples);
        let mut all: Vec<_> =
            sums.into_iter().map(|((kind, ours, perf), samples)| Example { kind, samples, ours, perf }).collect();
        all.sort_by_key(|example| (example.kind, std::cmp::Reverse(example.samples)));
        let mut listed = BTreeMap::<_, usize>::new();
        all.retain(|example| {
            example.kind != Agreement::Same && *listed.entry(example.kind).and_modify(|n| *n += 1).or_default() < 3
        });
        let mismatches = counts[&Agreement::Conflict] + counts[&Agreement::MorePerf];
        Ok(Self { mismatch_percent: percent(mismatches, counts.values().sum()), counts, examples: all })
    }

    pub fn text(&self) -> String {
        let (total, mut text) = (self.counts.values().sum(), "Their stacks, innermost first\n".to_owned());
        for (kind, words) in AGREEMENTS {
            text += &format!("{:9} {:6.2}%  {words}\n", self.counts[&kind], percent(self.counts[&kind], total));
            for Example { samples, ours, perf, .. } in self.examples.iter().filter(|example| example.kind == kind) {
                text +=
                    &format!("{samples:18} we have {}\n{:18} perf has {}\n", ours.join(" < "), "", perf.join(" < "));
            }
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_jit_frames_and_the_outer_end_may_be_missing() {
        for (theirs, expected) in [
            ("a,jit,b,c", Agreement::Same),
            ("a,jit,b,c,", Agreement::Same),
            ("a,b,c", Agreement::MoreOurs),
            ("a,jit,", Agreement::MoreOurs),
            ("a,jit,b,c,d", Agreement::MorePerf),
            ("a,jit,c", Agreement::Conflict),
            ("a,jit,b,x", Agreement::Conflict),
        ] {
            let (ours, names) = (["a", "jit", "b", "c"], theirs.split(',').collect::<Vec<_>>());
            let found = compare(&ours, &names, |ours, name| name.is_empty() || *ours == name, |ours| *ours == "jit");
            assert_eq!(found, expected, "{theirs}");
        }
    }
}
