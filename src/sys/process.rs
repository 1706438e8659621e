//! This process's limits and signals, and the children that it starts.

use crate::id::Pid;
use rustix::process::{Resource, Rlimit};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::sync::{Arc, OnceLock};

static FILE_LIMIT: OnceLock<Rlimit> = OnceLock::new();

/// Readies the process for a command: every binary in use holds a descriptor, and a write past
/// `ulimit -f` should be an error, not a signal.
pub(crate) fn prepare() {
    let limit = *FILE_LIMIT.get_or_init(|| rustix::process::getrlimit(Resource::Nofile));
    _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    _ = signal_hook::flag::register(libc::SIGXFSZ, Arc::new(AtomicBool::new(false)));
    // Left to adapt, glibc keeps each thread's freed symbol tables, which adds up to half to the peak.
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointers, and locks the allocator itself.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20)
    };
}

/// How many descriptors we may have.
pub(crate) fn file_limit() -> usize {
    rustix::process::getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize)
}

/// Lets the calling thread, and those that it starts, get ahead of busy ones, as far as we may.
pub(crate) fn hurry() {
    #[repr(C)]
    struct Scheduling {
        size_and_policy: [u32; 2],
        flags: u64,
        nice_and_priority: [i32; 2],
        slice_deadline_and_period: [u64; 3],
    }
    const KEEP_POLICY: u64 = 8;
    // The pool's threads do the heavy work, and must not inherit this.
    rayon::current_num_threads();
    let Ok(nice) = rustix::process::getpriority_process(None) else { return };
    // From Linux 6.12 anyone may ask for a short slice, and so to run soon after waking.
    let wanted = Scheduling {
        size_and_policy: [size_of::<Scheduling>() as u32, 0],
        flags: KEEP_POLICY,
        nice_and_priority: [nice, 0],
        slice_deadline_and_period: [100_000, 0, 0],
    };
    // SAFETY: the kernel reads as many bytes as the struct says that it has.
    unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const wanted, 0) };
    if nice == 0 {
        _ = rustix::process::setpriority_process(None, -10);
    }
}

/// A command that gets the limits that this process started with.
pub(crate) fn command(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(program);
    if let Some(&limit) = FILE_LIMIT.get() {
        // SAFETY: the closure makes one system call and allocates nothing.
        unsafe { command.pre_exec(move || Ok(rustix::process::setrlimit(Resource::Nofile, limit)?)) };
    }
    command
}

/// Stock perf: `$PERF`, or the one on `PATH`.
pub(crate) fn perf() -> Command {
    command(std::env::var_os("PERF").filter(|perf| !perf.is_empty()).unwrap_or("perf".into()))
}

/// Signals a child of ours.
pub(crate) fn signal(child: Pid, signal: i32) {
    // SAFETY: kill takes no pointers.
    unsafe { libc::kill(child as i32, signal) };
}

/// The status to exit with in order to end as a child did. If an interrupt ended it, this process
/// ends by the same signal here, since that is what makes a shell stop its script.
pub(crate) fn mirror(status: ExitStatus) -> u8 {
    if let Some(signal @ (SIGINT | SIGTERM | SIGHUP)) = status.signal() {
        _ = signal_hook::low_level::emulate_default_handler(signal);
    }
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}

static STOP: AtomicI32 = AtomicI32::new(0);
static IS_CAUGHT: AtomicBool = AtomicBool::new(false);
static FORWARD_TO: AtomicI32 = AtomicI32::new(0);

/// Turns the signals that ask us to end, and a child's exit, into something that `poll` sees.
pub(crate) struct Signals(UnixStream);

impl Signals {
    pub fn catch() -> io::Result<Self> {
        let (wake, waker) = UnixStream::pair()?;
        wake.set_nonblocking(true)?;
        IS_CAUGHT.store(true, Ordering::SeqCst);
        for number in [SIGINT, SIGTERM, SIGHUP, SIGQUIT, libc::SIGUSR2] {
            // Under nohup, a hangup stays ignored, for the children too.
            if number == SIGHUP && is_ignored(number) {
                continue;
            }
            let note = move |info: &libc::siginfo_t| {
                let child = FORWARD_TO.load(Ordering::SeqCst);
                // A terminal signals the whole process group, so the child has those already.
                if child != 0 && info.si_code <= 0 {
                    signal(child as Pid, number);
                }
                if number != libc::SIGUSR2 {
                    STOP.store(number, Ordering::SeqCst);
                }
            };
            // SAFETY: the handler uses only atomics and kill, which are async-signal-safe.
            unsafe { signal_hook_registry::register_sigaction(number, note)? };
            signal_hook::low_level::pipe::register(number, waker.try_clone()?)?;
        }
        signal_hook::low_level::pipe::register(SIGCHLD, waker)?;
        Ok(Self(wake))
    }

    /// Passes on to `child` the signals that were sent to us alone, until it is `None`.
    pub fn forward_to(&self, child: Option<Pid>) {
        FORWARD_TO.store(child.unwrap_or(0) as i32, Ordering::SeqCst);
    }

    /// Whether we have been asked to end.
    pub fn stop_requested(&self) -> bool {
        while (&self.0).read(&mut [0; 64]).is_ok_and(|len| len > 0) {}
        STOP.load(Ordering::SeqCst) != 0
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Runs `last` before a signal ends us, unless [`Signals`] has taken over by then.
pub(super) fn before_ending<T>(last: impl Fn() -> T + Send + 'static) -> io::Result<()> {
    let mut signals =
        signal_hook::iterator::Signals::new([SIGINT, SIGTERM, SIGHUP].iter().filter(|&&number| !is_ignored(number)))?;
    let wait = move || {
        for number in signals.forever().filter(|_| !IS_CAUGHT.load(Ordering::SeqCst)) {
            let _until_the_end = last();
            _ = signal_hook::low_level::emulate_default_handler(number);
        }
    };
    std::thread::Builder::new().spawn(wait).map(drop)
}

fn is_ignored(signal: i32) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only reads.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}
