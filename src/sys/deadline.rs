//! Calls that a target can block for ever, such as a read from its own FUSE mount.

use std::cell::{Cell, RefCell};
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

type Job = Box<dyn FnOnce() + Send>;

thread_local! {
    static HELPER: RefCell<Option<Sender<Job>>> = const { RefCell::new(None) };
    /// The processor time that helpers have spent for this thread.
    static HELPED: Cell<i64> = const { Cell::new(0) };
}

static TIMEOUTS: AtomicUsize = AtomicUsize::new(0);

/// How many calls have been given up on.
pub(crate) fn timeouts() -> usize {
    TIMEOUTS.load(Ordering::Relaxed)
}

fn own_time() -> i64 {
    super::clock::read(libc::CLOCK_THREAD_CPUTIME_ID).unwrap_or(0)
}

/// The processor time of this thread and its helpers.
pub(crate) fn time_spent() -> Duration {
    Duration::from_nanos((own_time() + HELPED.get()).max(0) as u64)
}

/// Does `work`, and returns when it may be done again if it is to take `1 / share` of the time.
pub(crate) fn paced(share: u32, rest: Range<Duration>, work: impl FnOnce()) -> Instant {
    let start = time_spent();
    work();
    Instant::now() + (time_spent().saturating_sub(start) * share).min(rest.end).max(rest.start)
}

/// Runs `work` on a helper thread. A blocked system call cannot be cancelled, so after `limit`
/// that thread is left behind and the next call gets a new one.
pub(crate) fn within<T: Send + 'static>(
    limit: Duration,
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let helper = match HELPER.take() {
        Some(helper) => helper,
        None => {
            let (helper, jobs) = mpsc::channel::<Job>();
            std::thread::Builder::new().spawn(move || jobs.into_iter().for_each(|job| job()))?;
            helper
        }
    };
    let (done, result) = mpsc::sync_channel(1);
    _ = helper.send(Box::new(move || {
        let start = own_time();
        _ = done.send((work(), own_time() - start));
    }));
    match result.recv_timeout(limit) {
        Ok((result, spent)) => {
            HELPED.set(HELPED.get() + spent);
            HELPER.set(Some(helper));
            result
        }
        Err(RecvTimeoutError::Timeout) => {
            TIMEOUTS.fetch_add(1, Ordering::Relaxed);
            Err(io::Error::new(io::ErrorKind::TimedOut, format!("no answer within {limit:?}")))
        }
        Err(RecvTimeoutError::Disconnected) => Err(io::Error::other("the reading thread ended")),
    }
}
