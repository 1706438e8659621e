//! Catches the signals that ask us to end, and passes them on to a child.

use crate::base::id::Pid;
use crate::sys::{clock, perf_event};
use rustix::event::{PollFd, PollFlags, Timespec};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR2};
use signal_hook::low_level::{emulate_default_handler, pipe};
use std::io::{self, Read};
use std::io::{PipeReader, PipeWriter};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::OnceLock;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::thread::Scope;
use std::time::Duration;

/// Whether [`Signals`] has taken over.
static IS_CAUGHT: AtomicBool = AtomicBool::new(false);
/// The latest signal that asked us to end, or 0, and when it came by [`clock::now`].
static STOP_SIGNAL: AtomicI32 = AtomicI32::new(0);
static STOP_TIME: AtomicI64 = AtomicI64::new(0);
/// What [`before_ending`] was given.
static CLEAN_UP: OnceLock<Box<dyn Fn() + Send + Sync>> = OnceLock::new();
/// The pid of the child that gets our signals, or 0 if none does.
static FORWARD_TO: AtomicI32 = AtomicI32::new(0);

/// Turns the signals that ask us to end, and a child's exit, into something that `poll` sees.
pub(crate) struct Signals {
    /// Each signal makes this readable.
    wakeups: UnixStream,
}

impl Signals {
    pub fn catch() -> io::Result<Self> {
        let (wakeups, waker) = UnixStream::pair()?;
        wakeups.set_nonblocking(true)?;
        IS_CAUGHT.store(true, Ordering::SeqCst);
        for number in [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR2] {
            // Under nohup, a hangup stays ignored, for the children too.
            if number == SIGHUP && is_ignored(number) {
                continue;
            }
            // SAFETY: the handler uses only atomics, clock_gettime and kill, which are async-signal-safe.
            unsafe {
                signal_hook_registry::register_sigaction(number, move |info| handle(number, info))?
            };
            pipe::register(number, waker.try_clone()?)?;
        }
        pipe::register(SIGCHLD, waker)?;
        Ok(Self { wakeups })
    }

    /// From here on, the signals that are sent to us alone are passed on to `child`. `None` ends that.
    pub fn forward_to(&self, child: Option<Pid>) {
        FORWARD_TO.store(child.unwrap_or(0) as i32, Ordering::SeqCst);
    }

    /// Whether we have been asked to end. This also empties the socket, so that the next `poll` can sleep.
    pub fn stop_requested(&self) -> bool {
        let mut buffer = [0; 64];
        while let Ok(1..) = (&self.wakeups).read(&mut buffer) {}
        STOP_SIGNAL.load(Ordering::SeqCst) != 0
    }

    /// Lets the next request to stop end the process, for as long as the result is held. `before_end` runs first.
    /// With some `grace`, the process goes on if the result is dropped within that time of the request.
    pub fn end_at_next_request<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        grace: Duration,
        before_end: impl FnOnce() + Send + 'scope,
    ) -> io::Result<Interruptible> {
        /// `timeout` and `sudo` can send one request twice, within this many nanoseconds.
        const ECHO_TIME: i64 = clock::SECOND / 4;
        let (released, held) = io::pipe()?;
        let new_after = match STOP_TIME.load(Ordering::SeqCst) {
            0 => 0,
            earlier => earlier + ECHO_TIME,
        };
        scope.spawn(move || {
            while !self.stop_requested() || STOP_TIME.load(Ordering::SeqCst) <= new_after {
                perf_event::wait(&[], &[self.as_fd(), released.as_fd()], Duration::MAX);
                if is_closed_within(&released, Duration::ZERO) {
                    return;
                }
            }
            if !is_closed_within(&released, grace) {
                before_end();
                end_by(STOP_SIGNAL.load(Ordering::SeqCst));
            }
        });
        Ok(Interruptible { _held: held })
    }
}

/// See [`Signals::end_at_next_request`].
pub(crate) struct Interruptible {
    _held: PipeWriter,
}

fn is_closed_within(pipe: &PipeReader, time: Duration) -> bool {
    let mut fds = [PollFd::new(pipe, PollFlags::IN)];
    let timeout = Timespec::try_from(time).ok();
    rustix::event::poll(&mut fds, timeout.as_ref()).is_ok_and(|ready| ready > 0)
}

/// Cleans up, and ends the process as the signal would have.
fn end_by(signal: i32) {
    if let Some(clean_up) = CLEAN_UP.get() {
        clean_up();
    }
    _ = emulate_default_handler(signal);
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.wakeups.as_fd()
    }
}

/// This runs in a signal handler, so it may do only what is async-signal-safe.
fn handle(number: i32, info: &libc::siginfo_t) {
    let child = FORWARD_TO.load(Ordering::SeqCst);
    // A signal from the terminal goes to the whole process group, so the child has that one already.
    let is_from_process = info.si_code <= 0;
    if child != 0 && is_from_process {
        signal(child as Pid, number);
    }
    // SIGUSR2 is only for the child: it makes `perf record` switch to a new file.
    if number != SIGUSR2 {
        STOP_SIGNAL.store(number, Ordering::SeqCst);
        STOP_TIME.store(clock::now(), Ordering::SeqCst);
    }
}

/// Sends a signal to a child of ours.
pub(crate) fn signal(child: Pid, signal: i32) {
    // SAFETY: kill takes no pointers.
    unsafe { libc::kill(child as i32, signal) };
}

/// Runs `clean_up` before a signal ends us, unless [`Signals`] has taken over by then. What it returns, such as a lock's
/// guard, is kept until the process has ended.
pub(crate) fn before_ending<T>(clean_up: impl Fn() -> T + Send + Sync + 'static) -> io::Result<()> {
    _ = CLEAN_UP.set(Box::new(move || std::mem::forget(clean_up())));
    let mut fatal = vec![SIGINT, SIGTERM, SIGHUP];
    fatal.retain(|&number| !is_ignored(number));
    let mut signals = signal_hook::iterator::Signals::new(fatal)?;
    std::thread::Builder::new().spawn(move || {
        for number in signals.forever() {
            if !IS_CAUGHT.load(Ordering::SeqCst) {
                end_by(number);
            }
        }
    })?;
    Ok(())
}

fn is_ignored(signal: i32) -> bool {
    // SAFETY: zeros are a valid `sigaction`.
    let mut action: libc::sigaction = unsafe { std::mem::zeroed() };
    // SAFETY: with no new action, the call only writes the current one to `action`.
    let status = unsafe { libc::sigaction(signal, std::ptr::null(), &mut action) };
    status == 0 && action.sa_sigaction == libc::SIG_IGN
}
