//! `perfmap-gen parity`: our name for each sample against stock perf's.

use super::{Outcome, print, print_json};
use crate::addr::{ElfAddr, ProcessAddr};
use crate::env::Env;
use crate::error::{Context, Error, Result};
use crate::evidence::kernel::{Kernel, KernelFlags};
use crate::id::Pid;
use crate::mapping::CONTESTED;
use crate::perfdata::Mode;
use crate::perfdata::attr::field::TIME;
use crate::recording::Recording;
use crate::recording::timeline::{MapId, Timeline};
use crate::replay::Replay;
use crate::stock_perf::launch;
use crate::symbols::{Binary, demangled, names_at};
use crate::text::{count, hex, percent, printable, word};
use rustc_hash::FxHashMap;
use serde::Serialize;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Same,
    Alias,
    OnlyOurs,
    OnlyPerf,
    Conflict,
    Unnamed,
    /// perf printed no line for the sample.
    NotShown,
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

/// A sample's thread, time and address.
type SampleKey = (Pid, u64, u64);

/// perf's name for each sample, as an index into the list of names. An empty name is none.
fn ask_perf(
    env: &Env,
    input: &Path,
    timed: bool,
    kernel: &KernelFlags,
) -> Result<(FxHashMap<SampleKey, u32>, Vec<String>)> {
    let fields = if timed { "tid,time,ip,sym" } else { "tid,ip,sym" };
    let mut arguments: Vec<OsString> =
        ["--force", "--hide-call-graph", "--ns", "--no-demangle", "-F", fields, "-i"].map(Into::into).into();
    arguments.push(input.into());
    for (flag, path) in [("--vmlinux", &kernel.vmlinux), ("--kallsyms", &kernel.kallsyms)] {
        arguments.extend(path.iter().flat_map(|path| [flag.into(), path.into()]));
    }
    let mut perf = launch::spawn(
        env,
        launch::command(env, "script", &arguments).stdin(Stdio::null()).stdout(Stdio::piped()),
        None,
    )?;
    let (mut samples, mut names, mut indexes) = (FxHashMap::default(), Vec::new(), FxHashMap::default());
    let decimal = |digits: &[u8]| std::str::from_utf8(digits).ok()?.replace(['.', ':'], "").parse::<i64>().ok();
    for line in perf
        .stdout
        .take()
        .into_iter()
        .flat_map(|out| BufReader::new(out).split(b'\n'))
        .map_while(std::result::Result::ok)
    {
        let (tid, rest) = word(line.trim_ascii());
        let (time, rest) = if timed { word(rest) } else { (&b"-1"[..], rest) };
        let (addr, name) = word(rest);
        let (Some(tid), Some(time), Some(addr)) = (decimal(tid), decimal(time), hex(addr)) else { continue };
        let index = *indexes.entry(name.to_vec()).or_insert_with(|| {
            names.push(if name == b"[unknown]" || name == CONTESTED.as_bytes() {
                String::new()
            } else {
                printable(name).into_owned()
            });
            names.len() as u32 - 1
        });
        samples.insert((tid as Pid, time as u64, addr), index);
    }
    match perf.wait().context(|| "cannot wait for perf".into())? {
        status if status.success() => Ok((samples, names)),
        status => Err(Error::new(format!("`perf script` failed ({status})"))
            .help("see its message above; set PERF to a perf that reads this file")),
    }
}

struct Judge<'a> {
    demangle: crate::Demangle,
    replay: &'a Replay<'a>,
    kernel: Kernel<'a>,
    symbols: FxHashMap<*const Binary, Vec<(ElfAddr, Vec<u8>)>>,
}

impl Judge<'_> {
    /// Our name as shown and as stored, and the other symbols at the start of that function.
    fn ours(&mut self, mode: Mode, map: Option<MapId>, addr: ProcessAddr) -> Option<([String; 2], Vec<String>)> {
        if mode == Mode::Kernel {
            let (name, start) = self.kernel.resolve(map, addr).1.ok()?;
            return Some(([name.clone(), name], self.kernel.aliases(start)));
        }
        let verdicts = self.replay.verdicts(map?);
        let (placed, distance) = verdicts.at(addr).ok()?;
        let entry = placed.entry(distance).ok()?;
        let symbols = self.symbols.entry(Arc::as_ptr(&placed.binary)).or_insert_with(|| placed.binary.all_symbols());
        let names = [placed.name_of(entry, self.demangle), placed.binary.table().label(entry, &placed.name).into()];
        Some((names, names_at(symbols, entry.span.start)))
    }

    fn judge(
        &mut self,
        mode: Mode,
        map: Option<MapId>,
        addr: ProcessAddr,
        theirs: Option<&str>,
    ) -> (Verdict, Option<String>) {
        let ours = self.ours(mode, map, addr);
        // perf keeps a symbol's version.
        let is = |name: &String, theirs: &str| {
            theirs
                .strip_prefix(&**name)
                .is_some_and(|rest| rest.is_empty() || (rest.starts_with('@') && rest != "@plt"))
        };
        let verdict = match (&ours, theirs) {
            (_, None) => Verdict::NotShown,
            (None, Some("")) => Verdict::Unnamed,
            (None, _) => Verdict::OnlyPerf,
            (_, Some("")) => Verdict::OnlyOurs,
            (Some((names, _)), Some(theirs)) if names.iter().any(|name| is(name, theirs)) => Verdict::Same,
            (Some((_, aliases)), Some(theirs))
                if aliases.iter().any(|name| is(name, theirs) || is(&demangled(name, self.demangle), theirs)) =>
            {
                Verdict::Alias
            }
            _ => Verdict::Conflict,
        };
        (verdict, ours.map(|([shown, _], _)| shown))
    }
}

#[derive(Serialize)]
struct Example {
    kind: Verdict,
    samples: u64,
    address: String,
    ours: Option<String>,
    perf: Option<String>,
}

/// `threshold` is the percentage of samples that may be in conflict or named only by perf.
pub(crate) fn run(env: &Env, input: &Path, threshold: f64, kernel: &KernelFlags, json: bool) -> Result<Outcome> {
    if crate::sys::atomic::Output::is_stream(input) {
        return Err(Error::usage("parity reads the recording twice, so it needs a file")
            .help("save the stream, and give its name to -i"));
    }
    let (recording, session) = Recording::open(input)?;
    let replay = crate::evidence::replay(env, session);
    let timed = replay.session.facts.events.list.iter().all(|event| event.has(TIME));
    let mut judge = Judge {
        demangle: env.demangle,
        replay: &replay,
        kernel: Kernel::new(env, &replay, kernel)?,
        symbols: FxHashMap::default(),
    };
    let (theirs, names) = ask_perf(env, input, timed, kernel)?;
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
        let perf = name.map(|index| &*names[index as usize]);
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
    if json {
        print_json(
            &serde_json::json!({ "samples": total, "counts": counts, "mismatch_percent": mismatch, "examples": examples }),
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
        print(&text)?;
    }
    Ok(if mismatch > threshold { Outcome::Mismatch } else { Outcome::Complete })
}
