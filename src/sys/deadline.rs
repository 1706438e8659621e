//! Limits the time of calls that a target can block for ever, such as a read from its own FUSE mount.
//!
//! A blocked system call cannot be cancelled, so [`within`] makes it on a helper thread that can be left behind. The
//! helper's processor time counts as that of the thread that it works for, which [`paced`] goes by.

use super::clock;
use std::cell::{Cell, RefCell};
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

type Job = Box<dyn FnOnce() + Send>;

thread_local! {
    /// The way to this thread's helper, if it has one that is waiting for work.
    static IDLE_HELPER: RefCell<Option<Sender<Job>>> = const { RefCell::new(None) };
    static IS_HELPER: Cell<bool> = const { Cell::new(false) };
    /// The processor time that helpers have spent for this thread, in nanoseconds.
    static HELPERS_CPU_TIME: Cell<i64> = const { Cell::new(0) };
}

static TIMEOUTS: AtomicUsize = AtomicUsize::new(0);

/// Runs `work` on a helper thread. After `limit` that thread is left behind, and the next call gets a new one.
///
/// `limit` also covers any such calls that `work` makes. Each change of thread may wait for a processor on a busy
/// machine, so many calls are much quicker inside one.
pub(crate) fn within<T: Send + 'static>(
    limit: Duration,
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    if IS_HELPER.get() {
        return work();
    }
    let helper = match IDLE_HELPER.take() {
        Some(helper) => helper,
        None => start_helper()?,
    };
    let (sender, answer) = mpsc::sync_channel(1);
    _ = helper.send(Box::new(move || {
        let start = thread_cpu_time();
        let result = work();
        _ = sender.send((result, thread_cpu_time() - start));
    }));
    match answer.recv_timeout(limit) {
        Ok((result, cpu_time)) => {
            HELPERS_CPU_TIME.set(HELPERS_CPU_TIME.get() + cpu_time);
            IDLE_HELPER.set(Some(helper));
            result
        }
        Err(RecvTimeoutError::Timeout) => {
            TIMEOUTS.fetch_add(1, Ordering::Relaxed);
            let message = format!("no answer within {limit:?}");
            Err(io::Error::new(io::ErrorKind::TimedOut, message))
        }
        Err(RecvTimeoutError::Disconnected) => Err(io::Error::other("the reading thread ended")),
    }
}

/// Starts a thread that runs jobs until the sender is dropped.
fn start_helper() -> io::Result<Sender<Job>> {
    let (helper, jobs) = mpsc::channel::<Job>();
    std::thread::Builder::new().spawn(move || {
        IS_HELPER.set(true);
        for job in jobs {
            job();
        }
    })?;
    Ok(helper)
}

/// How many calls have been given up on, by all threads together.
pub(crate) fn timeouts() -> usize {
    TIMEOUTS.load(Ordering::Relaxed)
}

fn thread_cpu_time() -> i64 {
    clock::read(libc::CLOCK_THREAD_CPUTIME_ID).unwrap_or(0)
}

/// The processor time of this thread and its helpers.
pub(crate) fn time_spent() -> Duration {
    let nanos = thread_cpu_time() + HELPERS_CPU_TIME.get();
    Duration::from_nanos(nanos.max(0) as u64)
}

/// Does `work`, and returns when it may be done again if it is to take `1 / share` of the time. The pause until then is
/// kept within `rest`.
pub(crate) fn paced(share: u32, rest: Range<Duration>, work: impl FnOnce()) -> Instant {
    let start = time_spent();
    work();
    let finished = Instant::now();
    let pause = time_spent().saturating_sub(start) * share;
    finished + pause.min(rest.end).max(rest.start)
}
