//! `explain --pid`: the binaries of running processes, and the process tree of each gVisor sandbox among them.

use super::table;
use crate::base::error::Result;
use crate::base::id::Pid;
use crate::base::reason::Reason;
use crate::capture::env::Env;
use crate::capture::follow::Followers;
use crate::capture::scan::{self, ProcessScan};
use crate::commands::binary_rows::{BinaryRow, BinaryRows};
use crate::commands::{Outcome, print, print_json};
use crate::proc::gvisor::Sandbox;
use crate::proc::select::Selector;
use crate::store::perf_map;
use serde::{Serialize, Serializer};
use std::fmt::Write;

pub(in crate::commands) fn run(env: &Env, selector: &Selector, json: bool) -> Result<Outcome> {
    let mut scans = scan::selected(env, selector)?;
    let followers = Followers::of(&scans);
    for scan in &mut scans {
        scan.jit = followers.names(scan, &[], env.demangle);
    }
    let processes: Vec<_> = scans.iter().map(|scan| describe(env, scan)).collect();
    if json {
        print_json(&serde_json::json!({ "processes": processes }))?;
    } else {
        print(&format!("{}\n", text(&processes).trim_end()))?;
    }
    let mut rows = processes.iter().flat_map(|process| &process.binaries);
    Ok(Outcome::complete_if(rows.all(BinaryRow::is_proven)))
}

/// What a process is to gVisor.
#[derive(Clone, Copy, PartialEq, Eq)]
enum SandboxRole {
    /// It is not part of a sandbox.
    Outside,
    /// gVisor's kernel.
    Sentry,
    /// The host process that holds the address space of a guest process.
    Stub,
    /// A host process that shares a stub's address space.
    Worker,
    /// A stub that holds no guest code at present.
    IdleStub,
}

impl SandboxRole {
    fn of(scan: &ProcessScan, is_sentry: bool) -> Self {
        if is_sentry {
            Self::Sentry
        } else if scan.identity.sentry.is_none() {
            Self::Outside
        } else if scan.identity.leader.is_some() {
            Self::Worker
        } else if scan.runs_code() {
            Self::Stub
        } else {
            Self::IdleStub
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Outside => "process",
            Self::Sentry => "sentry",
            Self::Stub => "stub",
            Self::Worker => "worker",
            Self::IdleStub => "idle stub",
        }
    }
}

impl Serialize for SandboxRole {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

#[derive(Serialize)]
struct ExplainedProcess {
    pid: Pid,
    comm: String,
    container: Option<String>,
    container_name: Option<String>,
    pod: Option<String>,
    /// The container as the text shows it.
    #[serde(skip)]
    container_label: Option<String>,
    role: SandboxRole,
    /// For a stub its sentry, and for a worker its stub.
    parent: Option<Pid>,
    /// The gofers of a sentry.
    gofers: Vec<Pid>,
    /// The guest program that a stub runs.
    program: Option<String>,
    binaries: Vec<BinaryRow>,
    /// What to do so that a CPython's own functions show in stacks.
    #[serde(skip_serializing_if = "Option::is_none")]
    python_advice: Option<String>,
}

fn describe(env: &Env, scan: &ProcessScan) -> ExplainedProcess {
    let identity = &scan.identity;
    let sandbox = Sandbox::of_sentry(&scan.process);
    let binaries = binaries_of(env, scan);
    let program = match identity.sentry {
        Some(_) => guest_program(&binaries),
        None => None,
    };
    let gofers = sandbox.iter().flat_map(Sandbox::gofers);
    ExplainedProcess {
        pid: identity.id.pid,
        comm: identity.comm.to_string(),
        container: identity.container.clone(),
        container_name: identity.container_name.clone(),
        pod: identity.pod.clone(),
        container_label: identity.container().map(|container| container.to_string()),
        role: SandboxRole::of(scan, sandbox.is_some()),
        parent: identity.leader.or(identity.sentry).map(|parent| parent.pid),
        gofers: gofers.map(|(gofer, _)| gofer.id.pid).collect(),
        program,
        binaries,
        python_advice: scan.python_advice(),
    }
}

fn binaries_of(env: &Env, scan: &ProcessScan) -> Vec<BinaryRow> {
    let has_jit_map = perf_map::is_foreign(&scan.process);
    let mut rows = BinaryRows::of(scan, false, env.locator.taken());
    // The process writes a map of its own, from which perf names anonymous code.
    if has_jit_map {
        rows.list
            .retain(|row| row.reason != Some(Reason::Anonymous));
    }
    rows.measure(env);
    rows.list
}

/// The first of a stub's binaries that is a program, or that is missing and so may be one.
fn guest_program(binaries: &[BinaryRow]) -> Option<String> {
    for row in binaries {
        let Some(mapped) = &row.mapped else {
            return Some("an unknown program".into());
        };
        if mapped.elf().is_some_and(|elf| elf.is_program()) {
            return Some(row.path.clone());
        }
    }
    None
}

fn text(processes: &[ExplainedProcess]) -> String {
    let mut out = String::new();
    for process in processes {
        if process.role == SandboxRole::Sentry {
            write_sandbox_tree(processes, process, &mut out);
        }
    }
    for process in processes {
        // A worker's table would repeat its stub's, and an idle stub's has no guest code.
        let adds_nothing = matches!(process.role, SandboxRole::Worker | SandboxRole::IdleStub);
        if adds_nothing && processes.len() > 1 {
            continue;
        }
        let name = process.program.as_ref().unwrap_or(&process.comm);
        _ = write!(out, "{} {} ({name})", process.role.name(), process.pid);
        if let Some(container) = &process.container_label {
            _ = write!(out, ", in container {container}");
        }
        out.push('\n');
        table::write(&process.binaries, &mut out);
        if let Some(advice) = &process.python_advice {
            _ = writeln!(out, "next: {advice}\n");
        }
    }
    out
}

/// A line of the tree directly below the sentry.
struct SentryChild {
    label: String,
    workers: Vec<Pid>,
}

fn write_sandbox_tree(all: &[ExplainedProcess], sentry: &ExplainedProcess, out: &mut String) {
    let mut children = Vec::new();
    for gofer in &sentry.gofers {
        children.push(SentryChild {
            label: format!("gofer {gofer}"),
            workers: Vec::new(),
        });
    }
    for stub in children_of(all, sentry.pid) {
        let label = match &stub.program {
            Some(program) => format!("stub {}: runs {program}", stub.pid),
            None => format!("stub {}: idle", stub.pid),
        };
        let workers = children_of(all, stub.pid).map(|worker| worker.pid);
        children.push(SentryChild {
            label,
            workers: workers.collect(),
        });
    }

    let sandbox = sentry.container.as_deref().unwrap_or_default();
    _ = writeln!(out, "sandbox {sandbox}\nsentry {}", sentry.pid);
    for (index, child) in children.iter().enumerate() {
        let is_last = index + 1 == children.len();
        _ = writeln!(out, "{} {}", branch(is_last), child.label);
        let indent = if is_last { "  " } else { "│ " };
        for (index, worker) in child.workers.iter().enumerate() {
            let is_last = index + 1 == child.workers.len();
            _ = writeln!(out, "{indent} {} worker {worker}", branch(is_last));
        }
    }
    out.push('\n');
}

fn children_of(all: &[ExplainedProcess], parent: Pid) -> impl Iterator<Item = &ExplainedProcess> {
    all.iter()
        .filter(move |process| process.parent == Some(parent))
}

fn branch(is_last: bool) -> &'static str {
    if is_last { "└─" } else { "├─" }
}

#[cfg(test)]
mod tests {
    use super::SandboxRole::*;
    use super::*;

    fn process(pid: Pid, role: SandboxRole, parent: Option<Pid>) -> ExplainedProcess {
        ExplainedProcess {
            pid,
            comm: "exe".into(),
            container: Some("3f9a".into()),
            container_name: None,
            pod: None,
            container_label: None,
            role,
            parent,
            gofers: Vec::new(),
            program: None,
            binaries: Vec::new(),
            python_advice: None,
        }
    }

    #[test]
    fn a_sandbox_is_a_tree_of_gofers_stubs_and_workers() {
        let mut all = [
            process(10, Sentry, None),
            process(20, Stub, Some(10)),
            process(21, Worker, Some(20)),
            process(22, Worker, Some(20)),
            process(30, IdleStub, Some(10)),
            process(31, Worker, Some(30)),
        ];
        all[0].gofers.push(9);
        all[1].program = Some("/bin/app".into());
        let mut tree = String::new();
        write_sandbox_tree(&all, &all[0], &mut tree);
        let expected = [
            "sandbox 3f9a",
            "sentry 10",
            "├─ gofer 9",
            "├─ stub 20: runs /bin/app",
            "│  ├─ worker 21",
            "│  └─ worker 22",
            "└─ stub 30: idle",
            "   └─ worker 31",
            "",
        ];
        assert_eq!(tree.lines().collect::<Vec<_>>(), expected);
    }
}
