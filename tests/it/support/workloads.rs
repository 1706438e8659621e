//! The workloads that many tests share, and ways to hide them from perf.
//!
//! Most are builds of `fixtures/split.c`, which spends 75% of its time in `three_quarters` and 25% in `one_quarter`.
//! `-DMAJOR` and `-DMINOR` rename the two, so that a name shows which build it came from.

use super::{Lab, Running};

/// Runs the command that follows with pids, a /proc and a /tmp of its own.
pub const BOXED: &str = r#"unshare --fork --pid --mount-proc --kill-child sh -c 'mount -t tmpfs none /tmp; cd /tmp; "$@"; true' sh"#;

/// Builds `right` and `other` with `$FLAGS`, which have the same code under different names, and the launcher `launch`.
pub const TWO_BUILDS: &str = "cc -O1 $FLAGS $F/split.c -o right; cc -O1 $FLAGS -DMAJOR=other_major -DMINOR=other_minor $F/split.c -o other; cc $F/launch.c -o launch";

/// Builds `split.c` as `app`, starts it, and deletes the binary.
pub fn deleted(lab: &Lab, flags: &str) -> Running {
    lab.sh(&format!("cc -O1 {flags} $F/split.c -o app"));
    let app = lab.start("./app");
    lab.sh("rm app");
    app
}

/// A prefix that runs a command as an ordinary user, with these ambient capabilities.
pub fn as_user(lab: &Lab, uid: u32, capabilities: &str) -> String {
    lab.sh(&format!(
        "mkdir -p bin user{uid}; cp -n $(command -v perfmap-gen) bin; chown {uid} user{uid}"
    ));
    let capabilities = if capabilities.is_empty() {
        String::new()
    } else {
        format!("--inh-caps {capabilities} --ambient-caps {capabilities}")
    };
    format!(
        "setpriv --reuid {uid} --regid {uid} --clear-groups {capabilities} env HOME=$PWD/user{uid} PATH=$PWD/bin:/usr/bin:/bin"
    )
}

/// Starts `perfmap-gen watch`, and waits until it is watching.
pub fn start_watch(lab: &Lab, options: &str) -> Running {
    let mut watch = lab.spawn(&format!(
        "exec perfmap-gen watch -v --interval 100ms {options}"
    ));
    watch.wait_for("watching", 1);
    watch
}
