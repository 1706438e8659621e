//! `perfmap-gen explain`: why is this unknown?

use super::rows::{Row, Rows};
use super::{Outcome, print, print_json};
use crate::env::{Env, Settings};
use crate::error::Result;
use crate::evidence::{self, Opened};
use crate::follow::Followers;
use crate::id::Pid;
use crate::observe::{self, Observation};
use crate::process::gvisor::Sandbox;
use crate::process::select::Selector;
use crate::reason::Reason;
use crate::recording::Usage;
use crate::store::perf_map;
use crate::text::{count, printable};
use serde::Serialize;
use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::Path;

#[derive(Serialize)]
struct Explained {
    pid: Pid,
    comm: String,
    container: Option<String>,
    container_name: Option<String>,
    pod: Option<String>,
    #[serde(skip)]
    place: String,
    /// `process`, `sentry`, `stub`, `worker` or `idle stub`.
    role: &'static str,
    /// For a stub its sentry, and for a worker its stub.
    parent: Option<Pid>,
    /// The gofers of a sentry.
    gofers: Vec<Pid>,
    /// The guest program that a stub runs.
    program: Option<String>,
    binaries: Vec<Row>,
}

fn describe(env: &Env, seen: &Observation) -> Explained {
    let (identity, sandbox) = (&seen.identity, Sandbox::of_sentry(&seen.process));
    let has_jit_map = perf_map::is_foreign(&perf_map::path(identity.id.pid), &seen.process);
    let mut rows = Rows::of(seen, false, env.locator.taken());
    rows.list.retain(|row| !(has_jit_map && row.reason == Some(Reason::Anonymous)));
    rows.measure(env);
    let is_program =
        |row: &&Row| row.placed.as_ref().is_none_or(|placed| placed.elf().is_some_and(|elf| elf.is_program()));
    let program = rows.list.iter().find(is_program).filter(|_| identity.sentry.is_some());
    Explained {
        pid: identity.id.pid,
        comm: identity.comm.to_string(),
        container: identity.container.clone(),
        container_name: identity.container_name.clone(),
        pod: identity.pod.clone(),
        place: identity.container().map(|container| format!(", in container {container}")).unwrap_or_default(),
        role: match (&sandbox, identity.sentry, identity.leader) {
            (Some(_), ..) => "sentry",
            (_, None, _) => "process",
            (.., Some(_)) => "worker",
            _ if seen.runs_code() => "stub",
            _ => "idle stub",
        },
        parent: identity.leader.or(identity.sentry).map(|parent| parent.pid),
        gofers: sandbox.iter().flat_map(Sandbox::gofers).map(|(gofer, _)| gofer.id.pid).collect(),
        program: program.map(|row| if row.reason.is_some() { "an unknown program".into() } else { row.path.clone() }),
        binaries: rows.list,
    }
}

fn tree(all: &[Explained], sentry: &Explained, out: &mut String) {
    _ = writeln!(out, "sandbox {}\nsentry {}", sentry.container.as_deref().unwrap_or_default(), sentry.pid);
    let below = |parent: Pid| all.iter().filter(move |process| process.parent == Some(parent));
    let gofers = sentry.gofers.iter().map(|pid| (format!("gofer {pid}"), Vec::new()));
    let stubs = below(sentry.pid).map(|stub| {
        let program = stub.program.as_ref().map_or("idle".into(), |program| format!("runs {program}"));
        (format!("stub {}: {program}", stub.pid), below(stub.pid).map(|worker| worker.pid).collect())
    });
    let branches: Vec<_> = gofers.chain(stubs).collect();
    let joint = |index: usize, len: usize| if index + 1 == len { ("└─", "  ") } else { ("├─", "│ ") };
    for (index, (text, workers)) in branches.iter().enumerate() {
        let (branch, stem) = joint(index, branches.len());
        _ = writeln!(out, "{branch} {text}");
        for (index, worker) in workers.iter().enumerate() {
            _ = writeln!(out, "{stem} {} worker {worker}", joint(index, workers.len()).0);
        }
    }
    out.push('\n');
}

fn table(rows: &[Row], out: &mut String) {
    let has_samples = rows.iter().any(|row| row.samples.is_some());
    let cells = |row: &Row| {
        let symbols = row.symbols.as_ref();
        let dash = |text: Option<String>| text.filter(|text| !text.is_empty()).unwrap_or("-".into());
        [
            row.samples.unwrap_or(0).to_string(),
            row.path.clone(),
            row.found_in.clone().unwrap_or("missing".into()),
            dash(row.verified_by.map(|proof| proof.name().into())),
            dash(symbols.map(|symbols| symbols.sources.join(","))),
            dash(symbols.map(|symbols| format!("{:.0}%", symbols.covered_percent))),
            if row.perf_sees { "sees it" } else { "cannot" }.into(),
        ]
    };
    let head = ["SAMPLES", "BINARY", "FOUND IN", "VERIFIED BY", "SYMBOLS", "COVERED", "STOCK PERF"].map(String::from);
    let lines: Vec<_> = [head]
        .into_iter()
        .chain(rows.iter().map(cells))
        .map(|line| line[usize::from(!has_samples)..].to_vec())
        .collect();
    out.push_str(&crate::output::columns(&lines, usize::from(has_samples)));
    for row in rows {
        let Some(next) = &row.next_step else { continue };
        let few_names = || {
            format!("{:.0}% of its text has names", row.symbols.as_ref().map_or(0.0, |symbols| symbols.named_percent))
        };
        _ = writeln!(out, "\n{}: {}", row.path, row.reason.map_or_else(few_names, |reason| reason.to_string()));
        for attempt in &row.tried {
            _ = writeln!(out, "  {}", printable(format!("{}: {}", attempt.place, attempt.result).as_bytes()));
        }
        _ = writeln!(out, "  next: {next}");
    }
    out.push('\n');
}

pub(crate) fn process(env: &Env, selector: &Selector, json: bool) -> Result<Outcome> {
    let mut all = observe::selected(env, selector)?;
    let followers = Followers::of(&all);
    all.iter_mut().for_each(|seen| seen.jit = followers.names(seen, &[], env.demangle));
    let all: Vec<_> = all.iter().map(|seen| describe(env, seen)).collect();
    let outcome =
        Outcome::complete_if(all.iter().flat_map(|process| &process.binaries).all(|row| row.reason.is_none()));
    if json {
        return print_json(&serde_json::json!({ "processes": all })).map(|()| outcome);
    }
    let mut out = String::new();
    all.iter().filter(|process| process.role == "sentry").for_each(|sentry| tree(&all, sentry, &mut out));
    for process in all.iter().filter(|process| all.len() == 1 || !matches!(process.role, "worker" | "idle stub")) {
        _ = writeln!(
            out,
            "{} {} ({}){}",
            process.role,
            process.pid,
            process.program.as_ref().unwrap_or(&process.comm),
            process.place
        );
        table(&process.binaries, &mut out);
    }
    print(&format!("{}\n", out.trim_end())).map(|()| outcome)
}

pub(crate) fn recording(settings: &Settings, input: &Path, json: bool) -> Result<Outcome> {
    let (source, session) = Opened::open(settings, input)?;
    let replay = evidence::replay(&source.env, session);
    let usage = Usage::of(&source.recording, &replay.session, &mut replay.cursor())?;
    usage.hits.keys().for_each(|&id| _ = replay.verdicts(id));
    let mut rows = Rows::of_recording(&replay, &usage, crate::stock_perf::taken(&source.env, &replay));
    evidence::check_named_files(&source.env, &replay)?;
    rows.measure(&source.env);
    rows.list.sort_by(|a, b| (b.samples, &a.path).cmp(&(a.samples, &b.path)));
    let outcome = Outcome::complete_if(rows.list.iter().all(|row| row.reason.is_none()));
    let containers: BTreeSet<_> = usage
        .images
        .iter()
        .flat_map(|&image| replay.containers(image))
        .filter_map(|(_, container)| container)
        .collect();
    if json {
        let value = serde_json::json!({ "containers": containers, "samples": replay.session.samples, "kernel_samples": usage.kernel, "binaries": rows.list });
        return print_json(&value).map(|()| outcome);
    }
    let mut out = format!(
        "{}: {}, {} of them in the kernel\n",
        source.recording.name,
        count(replay.session.samples, "sample"),
        usage.kernel
    );
    containers.iter().for_each(|container| _ = writeln!(out, "container {container}"));
    table(&rows.list, &mut out);
    print(&format!("{}\n", out.trim_end())).map(|()| outcome)
}
