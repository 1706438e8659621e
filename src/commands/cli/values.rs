//! Parsers for the values of options. Each accepts the spellings that people type, or paste from other tools.

use crate::base::id::Pid;
use crate::base::text::hex;
use crate::capture::locate::{DebugServer, SiblingPath};
use crate::commands::record::event::CallGraph;
use crate::report::clock::parse_time;
use crate::sys::query;
use jiff::ZonedDateTime;
use jiff::tz::TimeZone;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

/// A value, or the message that clap shows after the name of the option.
type Parsed<T> = Result<T, String>;

/// A century is as good as for ever, and leaves room to add it to a time.
const LONGEST_DURATION: Duration = Duration::from_secs(100 * 365 * 86_400);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(1);
const MOST_BUFFER_PAGES: u64 = 1 << 18;

/// How much of the stack `--call-graph dwarf` copies, which is the same as for perf.
const DEFAULT_STACK_BYTES: u32 = 8192;
/// The kernel copies the stack in words of this size.
const STACK_WORD_BYTES: u64 = 8;
/// A record holds less than 64 KiB.
const MOST_STACK_BYTES: u64 = 65_528;

pub(super) fn pid(text: &str) -> Parsed<Pid> {
    match text.trim().parse() {
        Ok(pid) if (1..=i32::MAX as Pid).contains(&pid) => Ok(pid),
        _ => Err("a pid is a positive number".into()),
    }
}

/// `PID`, `PID:` or `PID:PATH`. The path may hold colons of its own, and is `/` if it is left out.
pub(super) fn sibling(text: OsString) -> Parsed<SiblingPath> {
    let mut parts = text.as_bytes().splitn(2, |&byte| byte == b':');
    let Ok(pid) = pid(&String::from_utf8_lossy(parts.next().unwrap_or_default())) else {
        return Err("it takes PID:PATH, or a PID alone".into());
    };
    let path = match parts.next() {
        None | Some(b"") => "/".into(),
        Some(path) => OsStr::from_bytes(path).into(),
    };
    Ok(SiblingPath { pid, path })
}

/// `PID:FILE`.
pub(super) fn merge(text: OsString) -> Parsed<(Pid, PathBuf)> {
    match sibling(text) {
        Ok(given) if given.path != Path::new("/") => Ok((given.pid, given.path)),
        _ => Err("it takes PID:FILE, with the pid that the process has in the recording".into()),
    }
}

pub(super) fn debug_server(text: &str) -> Parsed<DebugServer> {
    let text = text.trim();
    if text.eq_ignore_ascii_case("distro") {
        return Ok(DebugServer::Distribution);
    }
    match text.split_once("://") {
        Some(("http" | "https" | "file", rest))
            if !rest.is_empty() && !rest.contains(char::is_whitespace) =>
        {
            Ok(DebugServer::Url(text.into()))
        }
        _ => Err(
            "it takes `distro`, or one URL that starts with https://, http:// or file://".into(),
        ),
    }
}

/// An address is always hexadecimal, as in /proc/PID/maps.
pub(super) fn address(text: &str) -> Parsed<u64> {
    let digits = text.trim().replace('_', "");
    hex(digits.as_bytes()).ok_or("an address is hexadecimal, such as 0x7f3a9b202000".into())
}

/// `10s`, `500ms`, `7d`, or seconds alone. `m` is minutes and `M` is months, as for systemd.
pub(super) fn duration(text: &str) -> Parsed<Duration> {
    let text = text.trim();
    let unit = if text.parse::<f64>().is_ok() { "s" } else { "" };
    let duration = humantime::parse_duration(&format!("{text}{unit}"))
        .map_err(|error| format!("{error}; a duration is like 500ms, 10s, 5m, 2h or 7d"))?;
    Ok(duration.min(LONGEST_DURATION))
}

pub(super) fn interval(text: &str) -> Parsed<Duration> {
    Ok(duration(text)?.max(SHORTEST_INTERVAL))
}

/// A time of day, in nanoseconds since the epoch.
pub(super) fn time(text: &str) -> Parsed<i64> {
    /// Each of the times on one command line counts from the same moment.
    static NOW: LazyLock<ZonedDateTime> = LazyLock::new(ZonedDateTime::now);
    // A machine that has no zone set goes by UTC, but a misspelt one would give the wrong hours.
    if let Some(zone) = std::env::var_os("TZ")
        && TimeZone::try_system().is_err()
    {
        return Err(format!(
            "TZ is {}, which is no time zone on this machine; correct it, or install tzdata",
            zone.display()
        ));
    }
    parse_time(text, &NOW)
}

/// `500M`, `2GiB`, `1.5 gb`, or bytes alone. Units are powers of 1024.
pub(super) fn size(text: &str) -> Parsed<u64> {
    let size = parse_size::Config::new()
        .with_binary()
        .parse_size(text.trim());
    size.map_err(|error| format!("{error}; a size is like 500M or 2G"))
}

pub(super) fn percentage(text: &str) -> Parsed<f64> {
    match text.trim().trim_end_matches('%').parse() {
        Ok(value) if (0.0..=100.0).contains(&value) => Ok(value),
        _ => Err("a percentage is from 0 to 100".into()),
    }
}

/// The kernel refuses a sampling period that has its top bit set.
pub(super) fn positive(text: &str) -> Parsed<u64> {
    match text.trim().parse() {
        Ok(value) if (1..=i64::MAX as u64).contains(&value) => Ok(value),
        _ => Err("it takes a positive whole number".into()),
    }
}

/// The size of a ring buffer, which must be a power of two.
pub(super) fn pages(text: &str) -> Parsed<usize> {
    let pages = positive(text)?.min(MOST_BUFFER_PAGES) as usize;
    Ok(pages.next_power_of_two())
}

pub(super) fn mode(text: &str) -> Parsed<u32> {
    match u32::from_str_radix(text.trim().trim_start_matches("0o"), 8) {
        Ok(mode) if mode <= 0o777 => Ok(mode),
        _ => Err("a mode is octal, such as 0644".into()),
    }
}

/// The value of `--map-owner`.
#[derive(Clone, Copy, Default)]
pub(super) struct UserAndGroup {
    pub user: Option<u32>,
    pub group: Option<u32>,
}

/// `USER`, `USER:GROUP` or `:GROUP`, by name or number.
pub(super) fn owner(text: &str) -> Parsed<UserAndGroup> {
    let text = text.trim();
    let (user, group) = text.split_once(':').unwrap_or((text, ""));
    Ok(UserAndGroup {
        user: optional_id(user, "user", query::user_id)?,
        group: optional_id(group, "group", query::group_id)?,
    })
}

/// The ID of a user or a group, or `None` if the name is empty.
fn optional_id(name: &str, kind: &str, look_up: fn(&str) -> Option<u32>) -> Parsed<Option<u32>> {
    if name.is_empty() {
        return Ok(None);
    }
    match look_up(name) {
        Some(id) => Ok(Some(id)),
        None => Err(format!("there is no {kind} {name}; give the number")),
    }
}

pub(super) fn container(text: &str) -> Parsed<String> {
    // Kubernetes prints an ID as containerd://3f9a…, and Docker prints a name as /web.
    let without_scheme = text.trim().rsplit("://").next().unwrap_or_default();
    let name = without_scheme.trim_start_matches('/');
    if name.is_empty() {
        return Err("give a container's name, its ID, or the start of that".into());
    }
    let is_id = name.bytes().all(|byte| byte.is_ascii_hexdigit());
    if is_id {
        Ok(name.to_lowercase())
    } else {
        Ok(name.into())
    }
}

pub(super) fn pod(text: &str) -> Parsed<String> {
    // `kubectl get -o name` prints pod/NAME.
    let pod = text.trim().to_lowercase();
    let pod = pod.strip_prefix("pod/").unwrap_or(&pod);
    if pod.split('/').any(str::is_empty) {
        return Err("a pod is NAME or NAMESPACE/NAME".into());
    }
    Ok(pod.into())
}

pub(super) fn call_graph(text: &str) -> Parsed<CallGraph> {
    let text = text.trim().to_lowercase();
    let parts: Vec<_> = text.split(',').collect();
    match parts[..] {
        ["fp"] => Ok(CallGraph::FramePointers),
        ["dwarf"] => Ok(CallGraph::Dwarf(DEFAULT_STACK_BYTES)),
        ["dwarf", bytes] => {
            let bytes = size(bytes)?.clamp(STACK_WORD_BYTES, MOST_STACK_BYTES);
            let bytes = bytes.next_multiple_of(STACK_WORD_BYTES);
            Ok(CallGraph::Dwarf(bytes as u32))
        }
        _ => Err("it takes fp, dwarf, or dwarf,BYTES".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_capital_m_is_a_month() {
        assert_eq!(duration("3m"), Ok(Duration::from_secs(180)));
        assert_eq!(duration("3M").map(|age| age.as_secs() / 86_400), Ok(91));
        assert_eq!(duration("0.25"), Ok(Duration::from_millis(250)));
    }

    #[test]
    fn every_spelling_gives_the_same_value() {
        for text in ["10", "10s", " 10 s ", "10.0", "10000ms", "10sec"] {
            assert_eq!(duration(text), Ok(Duration::from_secs(10)), "{text}");
        }
        for text in ["7f00ab", "0x7f00ab", "0X7F00AB", " 0x007f_00ab\r"] {
            assert_eq!(address(text), Ok(0x7f00ab), "{text}");
        }
        for text in ["1536M", "1.5G", "1.5 GiB", "1.5gb", "1.5Gi", "1610612736"] {
            assert_eq!(size(text), Ok(3 << 29), "{text}");
        }
        for (text, path) in [
            ("7", "/"),
            ("7:", "/"),
            ("7:/a:b", "/a:b"),
            ("7:bin/app", "bin/app"),
        ] {
            assert_eq!(
                sibling(text.into()).map(|sibling| (sibling.pid, sibling.path)),
                Ok((7, path.into())),
                "{text}"
            );
        }
        assert_eq!(container("containerd://3F9A"), Ok("3f9a".into()));
        assert!(
            duration("soon").is_err()
                && size("-1").is_err()
                && address("0xg").is_err()
                && pid("0").is_err()
        );
    }

    #[test]
    fn a_stack_copy_is_whole_words_that_fit_in_a_record() {
        for (text, expected) in [
            ("FP", Some(CallGraph::FramePointers)),
            ("dwarf", Some(CallGraph::Dwarf(8192))),
            ("dwarf,0", Some(CallGraph::Dwarf(8))),
            ("dwarf,1001", Some(CallGraph::Dwarf(1008))),
            ("dwarf,1M", Some(CallGraph::Dwarf(65_528))),
            ("dwarf,8,8", None),
            ("lbr", None),
        ] {
            assert_eq!(call_graph(text).ok(), expected, "{text}");
        }
    }
}
