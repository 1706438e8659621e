//! Starts stock perf.

use crate::env::Env;
use crate::error::{Context, Error, Result, cause};
use crate::process::procfs::Numbering;
use crate::sys::namespace::PrivateMounts;
use crate::sys::process::{self, Signals};
use std::ffi::{OsStr, OsString};
use std::io;
use std::process::{Child, Command, ExitStatus};

/// Mounts that only perf will see.
pub(crate) type Mounts<'a> = &'a (dyn Fn(&PrivateMounts) -> io::Result<()> + Sync);

/// `perf OWN SUBCOMMAND ARGUMENTS`, with the cache that we fill.
pub(crate) fn command(env: &Env, own: &[OsString], subcommand: impl AsRef<OsStr>, arguments: &[OsString]) -> Command {
    let (mut command, cache) = (process::perf(), &env.cache);
    if cache.was_given {
        command.arg("--buildid-dir").arg(std::path::absolute(&cache.root).unwrap_or(cache.root.clone()));
    }
    command.args(own).arg(subcommand).args(arguments);
    command
}

/// Starts perf, in a mount namespace of its own if it needs `mounts` or a /proc that shows our pids.
pub(crate) fn spawn(env: &Env, command: &mut Command, mounts: Option<Mounts<'_>>) -> Result<Child> {
    let outer_proc = matches!(env.proc.numbering, Numbering::Outer(_));
    let mut spawn = || {
        let missing = "install it (on Debian: apt-get install linux-perf), or set PERF to its path";
        command.spawn().map_err(|error| {
            Error::new(format!("cannot run {}: {}", command.get_program().display(), cause(&error))).help(missing)
        })
    };
    if !outer_proc && mounts.is_none() {
        return spawn();
    }
    let prepare = || {
        let private = PrivateMounts::enter()?;
        if outer_proc {
            private.mount("proc", "/proc".as_ref())?;
        }
        mounts.map_or(Ok(()), |mounts| mounts(&private))
    };
    let refusal = |error: io::Error| {
        match outer_proc {
        true => Error::new(format!("/proc shows an outer pid namespace, where perf would read the wrong processes, and cannot be replaced for it: {}", cause(&error)))
            .help("run with CAP_SYS_ADMIN, or make the namespace with `unshare --fork --pid --mount-proc`"),
        false => Error::new(format!("cannot make a private mount namespace for perf: {}", cause(&error)))
            .help("run with CAP_SYS_ADMIN, or use `perfmap-gen perf record` and `perf report`"),
    }
    };
    // On a thread of its own, which takes the namespace with it when it ends.
    let spawned = std::thread::scope(|scope| scope.spawn(|| prepare().map_err(refusal).and_then(|()| spawn())).join());
    spawned.unwrap_or_else(|_| Err(Error::new("cannot start perf")))
}

/// Runs perf to its end. It gets our signals, and we outlive it to clean up.
pub(crate) fn run(env: &Env, command: &mut Command, mounts: Option<Mounts<'_>>) -> Result<ExitStatus> {
    let signals = Signals::catch().context(|| "cannot set up signals".into())?;
    let mut child = spawn(env, command, mounts)?;
    signals.forward_to(Some(child.id()));
    let status = child.wait().context(|| "cannot wait for perf".into());
    signals.forward_to(None);
    status
}
