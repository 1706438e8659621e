//! `--time`, in perf's syntax.

use std::ops::RangeInclusive;
use std::str::FromStr;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Times {
    /// Nanoseconds by the recording's clock.
    Stamps(Vec<RangeInclusive<u64>>),
    /// Percentages of the time from the first sample to the last.
    Shares(Vec<(f64, f64)>),
}

/// `SECONDS` or `SECONDS.FRACTION`.
fn nanoseconds(text: &str) -> Option<u64> {
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    let is_number = !text.is_empty() && fraction.len() <= 9;
    format!("{seconds}{fraction:0<9}").parse().ok().filter(|_| is_number)
}

/// `START,STOP`, where either may be left out.
fn stamps(text: &str) -> Option<RangeInclusive<u64>> {
    let (start, stop) = text.split_once(',')?;
    let or = |text: &str, absent| if text.is_empty() { Some(absent) } else { nanoseconds(text) };
    // To perf, a stop of 0 is none.
    Some(or(start, 0)?..=or(stop, 0).map(|stop| if stop == 0 { u64::MAX } else { stop })?).filter(|all| !all.is_empty())
}

/// `A%-B%`, the Nth slice as `A%/N`, or the first as `A%`.
fn shares(text: &str) -> Option<(f64, f64)> {
    let percent = |text: &str| text.trim().strip_suffix('%')?.parse::<f64>().ok();
    let (start, stop) = match text.split_once('-') {
        Some((start, stop)) => (percent(start)?, percent(stop)?),
        None => {
            let (size, number) = text.split_once('/').unwrap_or((text, "1"));
            let (size, number) = (percent(size)?, f64::from(number.trim().parse::<u32>().ok()?));
            (size * (number - 1.0), size * number)
        }
    };
    (0.0 <= start && start < stop && stop <= 100.0 + 1e-9).then_some((start, stop))
}

impl FromStr for Times {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let times = if text.contains('%') {
            text.split(',').map(shares).collect::<Option<_>>().map(Self::Shares)
        } else {
            let ranges = text.split_whitespace().map(stamps).collect::<Option<Vec<_>>>();
            ranges.filter(|ranges| !ranges.is_empty()).map(Self::Stamps)
        };
        times
            .ok_or("it takes START,STOP in seconds as `perf script` shows them, 10%-20%, or 10%/2 for the second tenth")
    }
}

impl Times {
    /// The times that are meant in a recording whose samples span `all`.
    pub fn within(&self, all: &RangeInclusive<u64>) -> Vec<RangeInclusive<u64>> {
        let (first, last) = (*all.start(), *all.end());
        let at = |share: f64| first.saturating_add((share / 100.0 * (last - first) as f64).round() as u64);
        // Slices that meet share no sample.
        let slice = |&(start, stop): &(f64, f64)| at(start)..=at(stop).saturating_sub((at(stop) < last).into());
        match self {
            Self::Stamps(ranges) => ranges.clone(),
            Self::Shares(shares) => shares.iter().map(slice).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_of_perf_s_manual() {
        let meant = |text: &str| text.parse::<Times>().map(|times| times.within(&(1000..=2000)));
        assert_eq!(meant("1.5,2.000000001"), Ok(vec![1_500_000_000..=2_000_000_001]));
        assert_eq!(meant(" ,1  3, "), Ok(vec![0..=1_000_000_000, 3_000_000_000..=u64::MAX]));
        assert_eq!(meant("10%/1,10%/10"), Ok(vec![1000..=1099, 1900..=2000]));
        assert_eq!(meant("0%-10%, 30.5%-40%"), Ok(vec![1000..=1099, 1305..=1399]));
        assert_eq!(meant("50%"), Ok(vec![1000..=1499]));
        for bad in ["", "5", "2,1", "1,2,3", "1s,2s", "1.0000000001,", "10%/0", "10%/11", "20%-10%", "10-20%", "nan%"] {
            assert!(meant(bad).is_err(), "{bad}");
        }
    }
}
