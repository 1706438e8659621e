//! Clocks, in nanoseconds.

use super::perf_event::{self, Attr, Ring, Scope};
use std::sync::OnceLock;

pub(crate) const SECOND: i64 = 1_000_000_000;

/// The clock with this `clockid_t`, if there is one.
pub(crate) fn read(clock: i32) -> Option<i64> {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is a valid place for the result, and a bad clock only gives an error.
    let status = unsafe { libc::clock_gettime(clock, &mut time) };
    (status == 0).then(|| time.tv_sec.saturating_mul(SECOND).saturating_add(time.tv_nsec))
}

/// The clock that snapshots use. Nothing steps or slews it, so it stays closest to perf's.
pub(crate) fn now() -> i64 {
    read(libc::CLOCK_MONOTONIC_RAW).or(read(libc::CLOCK_MONOTONIC)).unwrap_or(0)
}

/// How far CLOCK_MONOTONIC is ahead of [`now`].
pub(crate) fn monotonic_offset() -> Option<i64> {
    // Another thread may get the processor between two readings, so the tightest try counts.
    let tries = (0..3).filter_map(|_| {
        let (before, theirs, after) = (now(), read(libc::CLOCK_MONOTONIC)?, now());
        Some((after - before, theirs - before.midpoint(after)))
    });
    tries.min().map(|(_, offset)| offset)
}

pub(crate) fn wall() -> i64 {
    read(libc::CLOCK_REALTIME).unwrap_or(0)
}

/// The latest that a file can have got the time `stamp`, by [`now`]. File times lag by up to a tick.
pub(crate) fn of_file_at_latest(stamp: i64) -> i64 {
    let age = wall().saturating_sub(stamp).max(0);
    now() - (age - age / 1000 - SECOND / 100).max(0)
}

/// When this machine booted, by the wall clock.
pub(crate) fn booted() -> i64 {
    wall() - read(libc::CLOCK_BOOTTIME).unwrap_or(0)
}

pub(crate) fn ticks_to_nanos(ticks: u64) -> i64 {
    static PER_SECOND: OnceLock<i64> = OnceLock::new();
    let per_second = *PER_SECOND.get_or_init(|| rustix::param::clock_ticks_per_second().max(1) as i64);
    (ticks as i64).saturating_mul(SECOND / per_second)
}

/// How far perf's default clock is ahead of [`now`], where the kernel lets us find out.
///
/// No system call reads that clock, so this makes the kernel stamp a record with it.
pub(crate) fn perf_offset() -> Option<i64> {
    static LAST: std::sync::Mutex<Option<(i64, Option<i64>)>> = std::sync::Mutex::new(None);
    let mut last = crate::sync::lock(&LAST);
    // The two clocks drift apart by up to some microseconds a second.
    if last.is_none_or(|(measured, _)| now() - measured > 5 * SECOND) {
        let offset = std::thread::Builder::new().spawn(measure).ok().and_then(|thread| thread.join().ok()?);
        *last = Some((now(), offset));
    }
    last.and_then(|(_, offset)| offset)
}

fn measure() -> Option<i64> {
    let mut attr = Attr::dummy();
    attr.0.sample_type = perf_event::sys::PERF_SAMPLE_TIME.into();
    attr.0.set_comm(1);
    let mut ring = Ring::new(attr.open(Scope::Thread(0), None).ok()?, 1).ok()?;
    let probes = (0..5).filter_map(|_| {
        let before = now();
        rustix::thread::set_name(c"perfmap-clock").ok()?;
        let after = now();
        let mut record = Vec::new();
        ring.drain(&mut record);
        let stamped = i64::from_ne_bytes(*record.last_chunk()?);
        Some((after - before, stamped - before.midpoint(after)))
    });
    probes.min().map(|(_, offset)| offset)
}
