//! Our times and files' times, by a recording's clock.

use crate::history::Look;
use crate::sys::clock::SECOND;

/// A file's times are read from a clock that lags by up to this.
const TICK: i64 = SECOND / 100;

/// The clocks as they stand now.
#[derive(Clone, Copy)]
pub(crate) struct Clocks {
    /// The clock of our looks.
    pub now: i64,
    pub wall: i64,
    /// How far the recording's clock is ahead of `now`, if that can be measured.
    pub offset: Option<i64>,
    /// The recording's clock, unless that is perf's default.
    pub id: Option<i32>,
}

/// A time by the recording's clock, which two clocks' drift leaves in some doubt.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Moment {
    pub earliest: i64,
    pub latest: i64,
}

impl Moment {
    fn plus(self, time: i64, doubt: i64) -> Self {
        let Self { earliest, latest } = self;
        Self {
            earliest: earliest.saturating_add(time).saturating_sub(doubt),
            latest: latest.saturating_add(time).saturating_add(doubt),
        }
    }

    pub fn bounds(self) -> std::ops::Range<u64> {
        self.earliest.max(0) as u64..self.latest.max(0) as u64
    }

    pub fn likeliest(self) -> u64 {
        self.earliest.midpoint(self.latest).max(1) as u64
    }
}

/// How far two clocks may drift apart in this time.
fn drift(elapsed: i64) -> i64 {
    elapsed.saturating_abs() / 10_000
}

impl Clocks {
    pub fn of_look(&self, look: &Look) -> Moment {
        const MEASURED: i64 = SECOND / 20_000;
        let measured = match self.id {
            None => look.perf_offset,
            Some(libc::CLOCK_MONOTONIC) => look.monotonic_offset,
            Some(libc::CLOCK_MONOTONIC_RAW) => Some(0),
            Some(_) => None,
        };
        let (offset, doubt) = match (measured, self.offset) {
            (Some(offset), _) => (offset, MEASURED),
            (None, Some(offset)) => (offset, MEASURED + drift(self.now.saturating_sub(look.time))),
            // Both count from about the boot.
            (None, None) => (0, SECOND + drift(look.time)),
        };
        Moment { earliest: look.time, latest: look.time }.plus(offset, doubt)
    }

    /// A time by the clock of our looks, going by a look near it.
    pub fn of_ours(&self, time: i64, look: &Look) -> Moment {
        let elapsed = time.saturating_sub(look.time);
        self.of_look(look).plus(elapsed, drift(elapsed))
    }

    /// The same for CLOCK_MONOTONIC.
    pub fn of_monotonic(&self, time: i64, look: Option<&Look>) -> Option<Moment> {
        match self.id {
            Some(libc::CLOCK_MONOTONIC) => Some(Moment { earliest: time, latest: time }),
            _ => Some(self.of_ours(time.saturating_sub(look?.monotonic_offset?), look?)),
        }
    }

    /// When a file got the time `stamp`, going by the look that read it.
    pub fn of_file(&self, stamp: i64, look: Option<&Look>) -> Moment {
        let now = Look { time: self.now, wall: Some(self.wall), ..Look::default() };
        let look = look.filter(|look| look.wall.is_some()).unwrap_or(&now);
        let elapsed = stamp.saturating_sub(look.wall.unwrap_or(0));
        self.of_look(look).plus(elapsed.saturating_add(TICK / 2), drift(elapsed) + TICK / 2)
    }
}
