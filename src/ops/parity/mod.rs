//! `perfmap-gen parity`: our name for each sample against stock perf's.

mod judge;
mod script;
mod stacks;

use super::{Outcome, print, print_json};
use crate::addr::ProcessAddr;
use crate::env::Env;
use crate::error::{Error, Result};
use crate::evidence::kernel::{Kernel, KernelFlags};
use crate::perfdata::attr::field::TIME;
use crate::recording::Recording;
use crate::recording::timeline::Timeline;
use crate::text::{count, percent};
use judge::{Judge, Verdict};
use rustc_hash::FxHashMap;
use serde::Serialize;
use stacks::Stacks;
use std::collections::BTreeMap;
use std::path::PathBuf;

pub(crate) struct Request {
    pub input: PathBuf,
    /// The percentage of samples for which perf may have more than we do, or something else.
    pub threshold: f64,
    pub stacks: bool,
    pub kernel: KernelFlags,
    pub json: bool,
}

const VERDICTS: [(Verdict, &str); 7] = [
    (Verdict::Same, "the same"),
    (Verdict::Alias, "aliases of one function"),
    (Verdict::OnlyOurs, "named only by us"),
    (Verdict::OnlyPerf, "named only by perf"),
    (Verdict::Conflict, "in conflict"),
    (Verdict::Unnamed, "named by neither"),
    (Verdict::NotShown, "not shown by perf"),
];

#[derive(Serialize)]
struct Example {
    kind: Verdict,
    samples: u64,
    address: String,
    ours: Option<String>,
    perf: Option<String>,
}

pub(crate) fn run(env: &Env, request: &Request) -> Result<Outcome> {
    let input = &request.input;
    if crate::sys::atomic::Output::is_stream(input) {
        return Err(Error::usage("parity reads the recording twice, so it needs a file")
            .help("save the stream, and give its name to -i"));
    }
    let (recording, session) = Recording::open(input)?;
    let replay = crate::evidence::replay(env, session);
    let timed = replay.session.facts.events.list.iter().all(|event| event.has(TIME));
    if request.stacks && !timed {
        return Err(Error::new("--stacks tells samples apart by their times, and the recording has none")
            .help("record with `perf record --timestamp`"));
    }
    let mut judge = Judge::new(env.demangle, &replay, Kernel::new(env, &replay, &request.kernel)?);
    let mut names = script::Names::default();
    let theirs = script::samples(env, request, timed, &mut names)?;
    let stacks = request.stacks.then(|| script::stacks(env, request, &mut names)).transpose()?;
    let stacks = stacks.map(|theirs| Stacks::of(&recording, &mut judge, &theirs, &names)).transpose()?;
    let (mut cursor, mut cases) = (replay.cursor(), FxHashMap::<_, u64>::default());
    recording.for_each_sample(&replay.session, "comparing", |sample, _| {
        let image = Timeline::space(sample.mode, cursor.image(sample.pid, sample.time));
        let name = theirs.get(&(sample.tid, if timed { sample.time } else { u64::MAX }, sample.ip.0)).copied();
        *cases
            .entry((sample.mode, image.and_then(|image| cursor.map(image, sample.ip, sample.time)), sample.ip, name))
            .or_default() += 1;
    })?;
    let mut counts: BTreeMap<_, u64> = VERDICTS.iter().map(|(verdict, _)| (*verdict, 0)).collect();
    let mut differences = BTreeMap::<_, (u64, ProcessAddr)>::new();
    for ((mode, map, addr, name), samples) in cases {
        let perf = name.map(|index| names.get(index));
        let (verdict, ours) = judge.judge(mode, map, addr, perf);
        *counts.entry(verdict).or_default() += samples;
        let (sum, lowest) =
            differences.entry((verdict, ours, perf.filter(|name| !name.is_empty()))).or_insert((0, addr));
        (*sum, *lowest) = (*sum + samples, addr.min(*lowest));
    }
    let example = |((kind, ours, perf), (samples, addr)): ((_, _, Option<&str>), _)| Example {
        kind,
        samples,
        address: format!("{addr:?}"),
        ours,
        perf: perf.map(Into::into),
    };
    let mut examples: Vec<_> = differences
        .into_iter()
        .map(example)
        .filter(|example| !matches!(example.kind, Verdict::Same | Verdict::Unnamed))
        .collect();
    examples.sort_by_key(|example| (example.kind, std::cmp::Reverse(example.samples)));
    let examples: Vec<_> = examples.chunk_by(|a, b| a.kind == b.kind).flat_map(|alike| alike.iter().take(5)).collect();
    let total: u64 = counts.values().sum();
    if total > 0 && counts[&Verdict::NotShown] == total {
        return Err(
            Error::new("perf printed none of the recording's samples").help("check that `perf script` reads this file")
        );
    }
    let mismatch = percent(counts[&Verdict::Conflict] + counts[&Verdict::OnlyPerf], total);
    if request.json {
        print_json(
            &serde_json::json!({ "samples": total, "counts": counts, "mismatch_percent": mismatch, "examples": examples, "stacks": stacks }),
        )?;
    } else {
        let mut text = format!("{}\n", count(total, "sample"));
        for (verdict, words) in VERDICTS {
            text += &format!("{:9} {:6.2}%  {words}\n", counts[&verdict], percent(counts[&verdict], total));
            for Example { samples, address, ours, perf, .. } in
                examples.iter().filter(|example| example.kind == verdict)
            {
                let name = |name: &Option<String>| name.clone().unwrap_or("nothing".into());
                text += &format!("{:19}{samples} at {address}: we have {}, perf has {}\n", "", name(ours), name(perf));
            }
        }
        print(&(text + &stacks.as_ref().map(Stacks::text).unwrap_or_default()))?;
    }
    let mismatch = stacks.map_or(mismatch, |stacks| mismatch.max(stacks.mismatch_percent));
    Ok(if mismatch > request.threshold { Outcome::Mismatch } else { Outcome::Complete })
}
