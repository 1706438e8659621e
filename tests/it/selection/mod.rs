//! A recording has what was asked for, and nothing about other processes.

mod events;
mod files;
mod outsiders;

use crate::support::{Lab, Output, Running};
use std::collections::BTreeSet;

/// Cgroups of our own called `a`, `b` and [`OUTSIDER`], each with a process that runs a program of that name.
struct Tenants<'a> {
    lab: &'a Lab,
    top: String,
    processes: Vec<Running>,
}

/// A cgroup that no test selects. Its name must appear in no recording.
const OUTSIDER: &str = "secret-of-other";

/// A script that runs its arguments with tracefs mounted.
const WITH_TRACEFS: &str = r#"mount -t tracefs none /sys/kernel/tracing 2> /dev/null; exec "$@""#;

impl<'a> Tenants<'a> {
    fn start(lab: &'a Lab, test: &str) -> Self {
        let mount = lab.sh("findmnt -nro TARGET -t cgroup2 | head -1").stdout;
        let top = format!("{}/perfmap-gen-{test}-{}", mount.trim(), std::process::id());
        lab.sh(&format!(
            "mkdir -p {top}/{{a/inner,b,{OUTSIDER}}}; cc -O1 $F/split.c -o a; cp a b; cp /bin/sleep {OUTSIDER}"
        ));
        let start = |cgroup: &str, command: &str| {
            lab.start(&format!(
                "sh -c 'echo $$ > {top}/{cgroup}/cgroup.procs; {command}'"
            ))
        };
        let outsider = start(
            OUTSIDER,
            &format!("echo ready; while :; do ./{OUTSIDER} 0.02; done"),
        );
        let processes = vec![
            start("a/inner", "exec ./a"),
            start("b", "exec ./b"),
            outsider,
        ];
        Self {
            lab,
            top,
            processes,
        }
    }

    /// Records these events in `a` and `b`, and returns each `comm event:` that has samples. It needs the script
    /// `tracefs`.
    fn sampled(&self, events: &str) -> BTreeSet<String> {
        let selector = self.selector(&["a", "a/inner", "b"]);
        let record =
            format!("perfmap-gen perf {selector} record -q --no-bpf-event {events} -o perf.data");
        let script = self.lab.sh(&format!(
            "unshare --mount sh tracefs {record} -- sleep 0.4; $PERF script -F comm,event"
        ));
        let mut sampled = BTreeSet::new();
        for line in script.stdout.lines() {
            sampled.insert(line.split_whitespace().collect::<Vec<_>>().join(" "));
        }
        sampled
    }

    fn selector(&self, cgroups: &[&str]) -> String {
        cgroups
            .iter()
            .map(|cgroup| format!("--cgroup {}/{cgroup} ", self.top))
            .collect()
    }
}

impl Drop for Tenants<'_> {
    fn drop(&mut self) {
        self.processes.clear();
        let remove = format!("find {} -depth -type d -exec rmdir {{}} +", self.top);
        self.lab.run(&format!(
            "for try in $(seq 100); do {remove} && break; sleep 0.05; done"
        ));
    }
}

/// Makes `nap`, `idler` and [`OUTSIDER`], which are builds of `nap.c`, and the script `boxed`. That runs a script in a
/// pid namespace of its own, where each of the three runs deleted in a cgroup of its name below `$C`.
fn prepare_nappers(lab: &Lab) {
    lab.sh("cc -O0 $F/nap.c -o original");
    lab.write(
        "inside",
        format!(
            r#"mount -t tracefs none /sys/kernel/tracing 2> /dev/null || true; mount -t tmpfs none /tmp
            for name in nap idler {OUTSIDER}; do
                mkdir $C/$name; cp original $name; mkfifo ready
                (echo $BASHPID > $C/$name/cgroup.procs; exec ./$name > ready) &
                read < ready; rm $name ready; declare ${{name%%-*}}=$!
            done
            eval "$1""#
        ),
    );
    lab.write(
        "boxed",
        r#"export C=$(findmnt -nro TARGET -t cgroup2 | head -1)/perfmap-gen-naps-$$; mkdir $C
        trap 'find $C -depth -type d -exec rmdir {} +' EXIT
        unshare --fork --pid --mount-proc --kill-child bash -e -o pipefail inside "$(cat)""#,
    );
}

#[track_caller]
fn among_nappers(lab: &Lab, script: &str) -> Output {
    lab.write("script", script);
    lab.sh("bash boxed < script")
}

/// The comms that have samples in perf.data, with spaces between them.
#[track_caller]
fn sampled_comms(lab: &Lab) -> String {
    lab.sh("$PERF script -G -F comm | tr -d ' ' | sort -u | xargs echo -n")
        .stdout
}

#[track_caller]
fn assert_no_outsider(lab: &Lab) {
    lab.sh(&format!(
        "rm -rf undone.data; perfmap-gen inject --undo -o undone.data
        if grep -ar {OUTSIDER} perf.data undone.data; then false; fi"
    ));
}
