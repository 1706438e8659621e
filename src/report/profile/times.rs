//! The value of `--time`, in perf's syntax.

use std::ops::{Range, RangeInclusive};
use std::str::FromStr;

/// The parts of a recording that the user has asked for.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Times {
    /// Nanoseconds by the recording's clock.
    Stamps(Vec<RangeInclusive<u64>>),
    /// Percentages of the time from the first sample to the last.
    Shares(Vec<Range<f64>>),
}

impl FromStr for Times {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::parse(text)
            .ok_or("it takes START,STOP in seconds as `perf script` shows them, 10%-20%, or 10%/2 for the second tenth")
    }
}

impl Times {
    fn parse(text: &str) -> Option<Self> {
        if text.contains('%') {
            let shares: Option<_> = text.split(',').map(parse_share).collect();
            return Some(Self::Shares(shares?));
        }
        let mut ranges = Vec::new();
        for range in text.split_whitespace() {
            ranges.push(parse_stamps(range)?);
        }
        if ranges.is_empty() {
            return None;
        }
        Some(Self::Stamps(ranges))
    }

    /// The times that are meant in a recording whose samples span `all`.
    pub fn within(&self, all: &RangeInclusive<u64>) -> Vec<RangeInclusive<u64>> {
        match self {
            Self::Stamps(ranges) => ranges.clone(),
            Self::Shares(shares) => shares.iter().map(|share| slice(all, share)).collect(),
        }
    }
}

fn slice(all: &RangeInclusive<u64>, share: &Range<f64>) -> RangeInclusive<u64> {
    let start = time_at(all, share.start);
    let stop = time_at(all, share.end);
    // Two slices that meet must share no sample, so only the last one includes its end.
    if stop < *all.end() {
        start..=stop.saturating_sub(1)
    } else {
        start..=stop
    }
}

fn time_at(all: &RangeInclusive<u64>, percent: f64) -> u64 {
    let length = (all.end() - all.start()) as f64;
    let offset = (percent / 100.0 * length).round() as u64;
    all.start().saturating_add(offset)
}

/// Parses `START,STOP`, where either may be left out.
fn parse_stamps(text: &str) -> Option<RangeInclusive<u64>> {
    let (start, stop) = text.split_once(',')?;
    let start = parse_nanoseconds(start)?;
    let stop = match parse_nanoseconds(stop)? {
        // To perf, a stop of 0 means that there is none.
        0 => u64::MAX,
        stop => stop,
    };
    (start <= stop).then_some(start..=stop)
}

/// Parses `SECONDS` or `SECONDS.FRACTION`. An empty text is 0.
fn parse_nanoseconds(text: &str) -> Option<u64> {
    const DIGITS: usize = 9;
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    if fraction.len() > DIGITS {
        return None;
    }
    format!("{seconds}{fraction:0<DIGITS$}").parse().ok()
}

/// Parses `A%-B%`, or `A%/N` for the Nth slice of that size, or `A%` for the first.
fn parse_share(text: &str) -> Option<Range<f64>> {
    const ROUNDING_ERROR: f64 = 1e-9;
    let share = if let Some((start, stop)) = text.split_once('-') {
        parse_percent(start)?..parse_percent(stop)?
    } else {
        let (size, number) = text.split_once('/').unwrap_or((text, "1"));
        let size = parse_percent(size)?;
        let number = f64::from(number.trim().parse::<u32>().ok()?);
        size * (number - 1.0)..size * number
    };
    let is_valid =
        0.0 <= share.start && share.start < share.end && share.end <= 100.0 + ROUNDING_ERROR;
    is_valid.then_some(share)
}

fn parse_percent(text: &str) -> Option<f64> {
    text.trim().strip_suffix('%')?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_of_perf_s_manual() {
        let meant = |text: &str| {
            text.parse::<Times>()
                .map(|times| times.within(&(1000..=2000)))
        };
        assert_eq!(
            meant("1.5,2.000000001"),
            Ok(vec![1_500_000_000..=2_000_000_001])
        );
        assert_eq!(
            meant(" ,1  3, "),
            Ok(vec![0..=1_000_000_000, 3_000_000_000..=u64::MAX])
        );
        assert_eq!(meant("10%/1,10%/10"), Ok(vec![1000..=1099, 1900..=2000]));
        assert_eq!(
            meant("0%-10%, 30.5%-40%"),
            Ok(vec![1000..=1099, 1305..=1399])
        );
        assert_eq!(meant("50%"), Ok(vec![1000..=1499]));
        for bad in [
            "",
            "5",
            "2,1",
            "1,2,3",
            "1s,2s",
            "1.0000000001,",
            "10%/0",
            "10%/11",
            "20%-10%",
            "10-20%",
            "nan%",
        ] {
            assert!(meant(bad).is_err(), "{bad}");
        }
    }
}
