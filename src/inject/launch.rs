//! Starts stock perf.

use crate::base::error::{Context, Error, Result, cause};
use crate::capture::env::Env;
use crate::proc::procfs::Numbering;
use crate::sys::namespace::PrivateMounts;
use crate::sys::process::{self, Signals};
use std::ffi::{OsStr, OsString};
use std::io;
use std::process::{Child, Command, ExitStatus};

/// Makes the mounts that only perf will see.
pub(crate) type Mounts<'a> = &'a (dyn Fn(&PrivateMounts) -> io::Result<()> + Sync);

/// `perf OWN SUBCOMMAND ARGUMENTS`, with the cache that we fill.
pub(crate) fn command(
    env: &Env,
    own: &[OsString],
    subcommand: impl AsRef<OsStr>,
    arguments: &[OsString],
) -> Command {
    let mut command = process::perf();
    let cache = &env.cache;
    if cache.was_given {
        let directory = std::path::absolute(&cache.root).unwrap_or(cache.root.clone());
        command.arg("--buildid-dir").arg(directory);
    }
    command.args(own).arg(subcommand).args(arguments);
    command
}

/// Whether /proc belongs to an outer pid namespace, so that its pids are not those in perf's records.
fn has_outer_proc(env: &Env) -> bool {
    matches!(env.proc.numbering, Numbering::Outer(_))
}

fn spawn_here(command: &mut Command) -> Result<Child> {
    command.spawn().map_err(|error| {
        let program = command.get_program().display();
        Error::new(format!("cannot run {program}: {}", cause(&error)))
            .help("install it (on Debian: apt-get install linux-perf), or set PERF to its path")
    })
}

/// Moves the calling thread to the mount namespace that perf is to have.
fn enter_namespace(env: &Env, mounts: Option<Mounts<'_>>) -> io::Result<()> {
    let private = PrivateMounts::enter()?;
    if has_outer_proc(env) {
        private.mount("proc", "/proc".as_ref())?;
    }
    match mounts {
        Some(make_mounts) => make_mounts(&private),
        None => Ok(()),
    }
}

fn namespace_error(env: &Env, error: &io::Error) -> Error {
    let cause = cause(error);
    if has_outer_proc(env) {
        let message = format!(
            "/proc shows an outer pid namespace, where perf would read the wrong processes, \
             and cannot be replaced for it: {cause}"
        );
        return Error::new(message).help(
            "run with CAP_SYS_ADMIN, or make the namespace with `unshare --fork --pid --mount-proc`",
        );
    }
    let message = format!("cannot make a private mount namespace for perf: {cause}");
    Error::new(message)
        .help("run with CAP_SYS_ADMIN, or use `perfmap-gen perf record` and `perf report`")
}

/// Starts perf, in a mount namespace of its own if it needs `mounts` or a /proc that shows our pids.
pub(crate) fn spawn(env: &Env, command: &mut Command, mounts: Option<Mounts<'_>>) -> Result<Child> {
    if !has_outer_proc(env) && mounts.is_none() {
        return spawn_here(command);
    }
    // A new thread enters the namespace and ends once perf has started, so our other threads never see its mounts.
    let spawn_inside = || match enter_namespace(env, mounts) {
        Ok(()) => spawn_here(command),
        Err(error) => Err(namespace_error(env, &error)),
    };
    match std::thread::scope(|scope| scope.spawn(spawn_inside).join()) {
        Ok(spawned) => spawned,
        Err(_) => Err(Error::new("cannot start perf")),
    }
}

/// Runs perf to its end. It gets our signals, and we outlive it to clean up.
pub(crate) fn run(
    env: &Env,
    command: &mut Command,
    mounts: Option<Mounts<'_>>,
) -> Result<ExitStatus> {
    let signals = Signals::catch().context(|| "cannot set up signals".into())?;
    let mut child = spawn(env, command, mounts)?;
    signals.forward_to(Some(child.id()));
    let status = child.wait().context(|| "cannot wait for perf".into());
    signals.forward_to(None);
    status
}
