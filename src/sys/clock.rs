//! Reads clocks, and measures how far apart they are. All times are in nanoseconds.
//!
//! Our scans go by [`now`]. perf, the JITs and the times of files each go by another clock, so comparing them takes the
//! offsets that are measured here.

use super::perf_event::sys::PERF_SAMPLE_TIME;
use super::perf_event::{Attr, EventScope, Ring};
use crate::base::sync::lock;
use rustix::time::{ClockId, clock_getres};
use std::sync::{LazyLock, Mutex};

pub(crate) const SECOND: i64 = 1_000_000_000;

/// The time in the two fields of a `timespec`.
pub(super) fn nanoseconds(seconds: i64, fraction: i64) -> i64 {
    seconds.saturating_mul(SECOND).saturating_add(fraction)
}

/// Reads the clock that has this `clockid_t`, if there is one.
pub(crate) fn read(clock: i32) -> Option<i64> {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `time` is a valid place for the result, and a bad clock only gives an error.
    let status = unsafe { libc::clock_gettime(clock, &mut time) };
    if status != 0 {
        return None;
    }
    Some(nanoseconds(time.tv_sec, time.tv_nsec))
}

/// Reads the clock that snapshots use. Nothing steps or slews it, so it stays closest to perf's.
pub(crate) fn now() -> i64 {
    read(libc::CLOCK_MONOTONIC_RAW)
        .or(read(libc::CLOCK_MONOTONIC))
        .unwrap_or(0)
}

/// The time since the epoch.
pub(crate) fn wall() -> i64 {
    read(libc::CLOCK_REALTIME).unwrap_or(0)
}

/// A file's time lags behind the wall clock by up to a tick, and this is the longest tick that a kernel has.
pub(crate) const TICK: i64 = SECOND / 100;

/// When this machine booted, by the wall clock.
pub(crate) fn booted() -> i64 {
    wall() - read(libc::CLOCK_BOOTTIME).unwrap_or(0)
}

/// The latest moment, by [`now`], at which a file can have got the time `stamp`.
pub(crate) fn of_file_at_latest(stamp: i64) -> i64 {
    let age = wall().saturating_sub(stamp).max(0);
    // The wall clock may be slewed, so it is allowed to have run a thousandth faster than ours.
    let drift = age / 1000;
    let least_age = (age - drift - TICK).max(0);
    now() - least_age
}

/// Converts a time from the clock ticks that /proc uses.
pub(crate) fn ticks_to_nanos(ticks: u64) -> i64 {
    static PER_SECOND: LazyLock<i64> =
        LazyLock::new(|| rustix::param::clock_ticks_per_second().max(1) as i64);
    (ticks as i64).saturating_mul(SECOND / *PER_SECOND)
}

/// One reading of another clock, between two readings of ours. Another thread may get the processor in between, so
/// several are taken, and the least by this type's order is the best.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct OffsetProbe {
    uncertainty: i64,
    offset: i64,
}

impl OffsetProbe {
    fn new(before: i64, theirs: i64, after: i64) -> Self {
        Self {
            uncertainty: after - before,
            offset: theirs - before.midpoint(after),
        }
    }
}

/// How far CLOCK_MONOTONIC is ahead of [`now`].
pub(crate) fn monotonic_offset() -> Option<i64> {
    const PROBES: usize = 3;
    let best = (0..PROBES).filter_map(|_| probe_monotonic()).min()?;
    Some(best.offset)
}

fn probe_monotonic() -> Option<OffsetProbe> {
    let before = now();
    let theirs = read(libc::CLOCK_MONOTONIC)?;
    Some(OffsetProbe::new(before, theirs, now()))
}

#[derive(Clone, Copy)]
struct MeasuredOffset {
    measured_at: i64,
    offset: Option<i64>,
}

/// How far perf's default clock is ahead of [`now`], where the kernel lets us find out.
pub(crate) fn perf_offset() -> Option<i64> {
    // The two clocks drift apart by up to some microseconds a second, so a measurement is not used for long.
    const MAX_AGE: i64 = 5 * SECOND;
    static LATEST: Mutex<Option<MeasuredOffset>> = Mutex::new(None);
    let mut latest = lock(&LATEST);
    if let Some(latest) = *latest
        && now() - latest.measured_at <= MAX_AGE
    {
        return latest.offset;
    }
    // Measuring renames the thread that does it, so it gets a thread of its own.
    let offset = match std::thread::Builder::new().spawn(measure_perf_offset) {
        Ok(thread) => thread.join().unwrap_or(None),
        Err(_) => None,
    };
    *latest = Some(MeasuredOffset {
        measured_at: now(),
        offset,
    });
    offset
}

/// No system call reads perf's clock. But the kernel stamps a record with it whenever a thread changes its name.
fn measure_perf_offset() -> Option<i64> {
    const PROBES: usize = 5;
    let mut attr = Attr::dummy();
    attr.0.sample_type = PERF_SAMPLE_TIME.into();
    attr.0.set_comm(1);
    let event = attr.open(EventScope::Thread(0), None).ok()?;
    let mut ring = Ring::new(event, 1).ok()?;
    let best = (0..PROBES).filter_map(|_| probe_perf(&mut ring)).min()?;
    Some(best.offset)
}

fn probe_perf(ring: &mut Ring) -> Option<OffsetProbe> {
    let before = now();
    rustix::thread::set_name(c"perfmap-clock").ok()?;
    let after = now();
    let mut record = Vec::new();
    ring.drain(&mut record);
    // The time is the record's last field.
    let theirs = i64::from_ne_bytes(*record.last_chunk()?);
    Some(OffsetProbe::new(before, theirs, after))
}

/// By how much perf's default clock may be off from one reading to the next.
///
/// On x86 that clock counts cycles. Where the kernel has found the counter unstable, as under emulation, it keeps
/// the clock only within a tick of the true time, and stops offering the counter as a clock source.
pub(crate) fn perf_precision() -> i64 {
    const SOURCES: &str = "/sys/devices/system/clocksource/clocksource0/available_clocksource";
    const STABLE: [&str; 4] = ["tsc", "kvm-clock", "hyperv_clocksource_tsc_page", "xen"];
    let Ok(sources) = std::fs::read_to_string(SOURCES) else {
        return 0;
    };
    let is_stable = sources
        .split_whitespace()
        .any(|source| STABLE.contains(&source));
    if is_stable || !cfg!(target_arch = "x86_64") {
        return 0;
    }
    // The resolution of a coarse clock is one tick.
    clock_getres(ClockId::MonotonicCoarse).tv_nsec
}
