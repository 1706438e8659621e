//! The time of day, as people type it and as a report shows it. In between it is nanoseconds since the epoch.

use jiff::civil::{Date, DateTime, Time};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp, ZonedDateTime};
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

/// Parses a time as `journalctl --since` does. One with no zone is in that of `now`, and one with no date is on its day.
pub(crate) fn parse_time(text: &str, now: &ZonedDateTime) -> Result<i64, String> {
    match timestamp(text.trim(), now) {
        Some(time) => Ok(nanoseconds(time)),
        None => Err(
            "a time is like 02:00, '2026-12-29 02:00', 'yesterday 23:30', -10m or '1h ago'; \
             a zone after it is like +02:00, or like Europe/Paris if tzdata is installed"
                .into(),
        ),
    }
}

/// The least and the greatest number are left to stand for a span's open ends.
fn nanoseconds(time: Timestamp) -> i64 {
    let furthest = i128::from(i64::MAX - 1);
    time.as_nanosecond().clamp(-furthest, furthest) as i64
}

/// The time in the name that `perf record --switch-output` gives to a file, if that was in our own zone.
pub(crate) fn time_of_rotation(path: &Path) -> Option<i64> {
    let digits = path.extension()?.to_str()?.get(..14)?;
    let civil = DateTime::strptime("%Y%m%d%H%M%S", digits).ok()?;
    let zoned = civil.to_zoned_datetime(TimeZone::system()).ok()?;
    Some(nanoseconds(zoned.timestamp()))
}

/// A number with no unit is seconds.
fn duration(text: &str) -> Option<Duration> {
    match text.trim().parse() {
        Ok(seconds) => Some(Duration::from_secs(seconds)),
        Err(_) => humantime::parse_duration(text.trim()).ok(),
    }
}

fn timestamp(text: &str, now: &ZonedDateTime) -> Option<Timestamp> {
    if text.eq_ignore_ascii_case("now") {
        return Some(now.timestamp());
    }
    if let Some(seconds) = text.strip_prefix('@') {
        return Timestamp::from_duration(
            SignedDuration::try_from_secs_f64(seconds.parse().ok()?).ok()?,
        )
        .ok();
    }
    if let Some(before) = text.strip_prefix('-').or(text.strip_suffix("ago")) {
        return now.timestamp().checked_sub(duration(before)?).ok();
    }
    if let Some(after) = text.strip_prefix('+').or(text.strip_suffix("left")) {
        return now.timestamp().checked_add(duration(after)?).ok();
    }

    let mut words: Vec<&str> = text.split_whitespace().collect();
    if words.iter().any(|word| is_range(word)) {
        return None;
    }
    let mut now = now.clone();
    if let [_, .., last] = words[..]
        && let Some(zone) = zone(last, &now)
    {
        now = now.with_time_zone(zone);
        words.pop();
    }
    // systemd puts the day of the week first.
    if let [weekday, rest @ ..] = &words[..]
        && let Some(time) = local_time(rest, &now)
        && is_on(weekday, &time.to_zoned_datetime(now.time_zone().clone()))
    {
        return Some(time);
    }
    local_time(&words, &now)
}

/// Whether a word is like `02:00-02:10`, which ISO 8601 would take for a time with an offset from UTC.
fn is_range(word: &str) -> bool {
    word.split_once('-').is_some_and(|(from, to)| {
        from.len() == to.len() && time_of_day(from).is_some() && time_of_day(to).is_some()
    })
}

fn is_on(weekday: &str, time: &ZonedDateTime) -> bool {
    let spellings = ["%a", "%A"].map(|format| time.strftime(format).to_string());
    spellings
        .iter()
        .any(|name| name.eq_ignore_ascii_case(weekday))
}

fn local_time(words: &[&str], now: &ZonedDateTime) -> Option<Timestamp> {
    let Some(civil) = day_and_time(words, now) else {
        return written_out(&words.join(" "), now);
    };
    let zoned = civil.to_zoned_datetime(now.time_zone().clone()).ok()?;
    Some(zoned.timestamp())
}

/// A day, a time of day, or both.
fn day_and_time(words: &[&str], now: &ZonedDateTime) -> Option<DateTime> {
    match *words {
        [day, time] => Some(named_day(day, now)?.to_datetime(time_of_day(time)?)),
        [word] => match named_day(word, now) {
            Some(date) => Some(date.to_datetime(Time::midnight())),
            None => Some(now.date().to_datetime(time_of_day(word)?)),
        },
        _ => None,
    }
}

/// A date and a time in the form of ISO 8601, with or without an offset from UTC.
fn written_out(text: &str, now: &ZonedDateTime) -> Option<Timestamp> {
    if let Ok(exact) = text.parse() {
        return Some(exact);
    }
    let civil: DateTime = text.parse().ok()?;
    Some(
        civil
            .to_zoned_datetime(now.time_zone().clone())
            .ok()?
            .timestamp(),
    )
}

/// `UTC`, a name such as `Europe/Paris`, an offset, or an abbreviation of the local zone that a report shows.
fn zone(word: &str, now: &ZonedDateTime) -> Option<TimeZone> {
    // Summer time has another abbreviation, which also tells the two halves of a repeated hour apart.
    for months_ago in [0, 3, 6, 9] {
        let then = now
            .timestamp()
            .checked_sub(SignedDuration::from_hours(730 * months_ago))
            .ok()?;
        let then = then.to_zoned_datetime(now.time_zone().clone());
        if word == then.strftime("%Z").to_string() {
            return Some(TimeZone::fixed(then.offset()));
        }
    }
    // POSIX has `UTC+2` for two hours behind UTC, and people mean two hours ahead.
    if word.starts_with(char::is_alphabetic) && word.contains(['+', '-']) && !word.contains('/') {
        return None;
    }
    jiff::fmt::temporal::DateTimeParser::new()
        .parse_time_zone(word)
        .ok()
}

fn named_day(word: &str, now: &ZonedDateTime) -> Option<Date> {
    match &*word.to_lowercase() {
        "yesterday" => now.date().yesterday().ok(),
        "today" => Some(now.date()),
        "tomorrow" => now.date().tomorrow().ok(),
        // `%Y` alone would take `27` for a year of the first century.
        _ => Date::strptime("%y-%m-%d", word)
            .or_else(|_| Date::strptime("%Y-%m-%d", word))
            .ok(),
    }
}

fn time_of_day(word: &str) -> Option<Time> {
    Time::strptime("%H:%M:%S%.f", word)
        .or_else(|_| Time::strptime("%H:%M", word))
        .ok()
}

fn local(nanoseconds: i64) -> ZonedDateTime {
    Timestamp::from_nanosecond(nanoseconds.into())
        .unwrap_or_default()
        .to_zoned_datetime(TimeZone::system())
}

/// Such as `2026-12-29 02:00:00 CET`, which [`parse_time`] takes.
pub(crate) fn shown(time: i64) -> String {
    local(time).strftime("%Y-%m-%d %H:%M:%S %Z").to_string()
}

/// Such as `2026-12-29T02:00:00.000+01:00`, for programs.
pub(crate) fn rfc3339(time: i64) -> String {
    local(time).strftime("%Y-%m-%dT%H:%M:%S%.3f%:z").to_string()
}

/// Such as `from 2026-12-29 02:00:00 CET to 2026-12-29 02:10:00 CET`. A span may be open at either end.
pub(crate) fn shown_span(span: &Range<i64>) -> String {
    match (span.start, span.end) {
        (i64::MIN, end) => format!("before {}", shown(end)),
        (start, i64::MAX) => format!("since {}", shown(start)),
        (start, end) => format!("from {} to {}", shown(start), shown(end)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_taken_as_journalctl_takes_them() {
        let paris = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let now = "2026-12-29T08:30:00Z"
            .parse::<Timestamp>()
            .unwrap()
            .to_zoned_datetime(paris);
        for (text, utc) in [
            ("02:00", "2026-12-29T01:00:00Z"),
            (" 2:00:30.5 ", "2026-12-29T01:00:30.5Z"),
            ("02:00 UTC", "2026-12-29T02:00:00Z"),
            ("2026-12-28", "2026-12-27T23:00:00Z"),
            ("26-12-28 02:00", "2026-12-28T01:00:00Z"),
            ("2026-07-01 02:00", "2026-07-01T00:00:00Z"),
            ("2026-12-29T02:00:00", "2026-12-29T01:00:00Z"),
            ("2026-12-29T02:00:00.000+05:30", "2026-12-28T20:30:00Z"),
            ("2026-12-29T02:00-05:00", "2026-12-29T07:00:00Z"),
            ("2026-12-29 02:00:00-05:00", "2026-12-29T07:00:00Z"),
            ("2026-12-29 02:00:00 +0200", "2026-12-29T00:00:00Z"),
            ("Tue 2026-12-29 02:00:00 CET", "2026-12-29T01:00:00Z"),
            ("Yesterday 23:30", "2026-12-28T22:30:00Z"),
            ("tuesday 02:00", "2026-12-29T01:00:00Z"),
            ("2026-10-25 02:30 CEST", "2026-10-25T00:30:00Z"),
            ("2026-10-25 02:30 CET", "2026-10-25T01:30:00Z"),
            ("-600", "2026-12-29T08:20:00Z"),
            ("today", "2026-12-28T23:00:00Z"),
            ("now", "2026-12-29T08:30:00Z"),
            ("-10m", "2026-12-29T08:20:00Z"),
            ("1h 30min ago", "2026-12-29T07:00:00Z"),
            ("2 hours ago", "2026-12-29T06:30:00Z"),
            ("+1d", "2026-12-30T08:30:00Z"),
            ("@1798533000.5", "2026-12-29T08:30:00.5Z"),
        ] {
            let expected = utc.parse::<Timestamp>().unwrap().as_nanosecond() as i64;
            assert_eq!(parse_time(text, &now), Ok(expected), "{text}");
        }
        for text in [
            "",
            "25:00",
            "02:00 UTC+2",
            "10m",
            "1200",
            "2026-02-30",
            "02:00 Mars",
            "02:00-02:10",
            "2026-12-29 02:00-02:10",
            "Mon 2026-12-29",
            "@nan",
            "-",
        ] {
            assert!(parse_time(text, &now).is_err(), "{text}");
        }
    }
}
