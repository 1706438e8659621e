//! Option values, as people type them.

use crate::id::Pid;
use crate::locate::SiblingPath;
use crate::ops::record::sampler::CallGraph;
use crate::sys::query;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

type Parsed<T> = Result<T, String>;

pub(super) fn pid(text: &str) -> Parsed<Pid> {
    text.trim()
        .parse()
        .ok()
        .filter(|&pid| (1..=i32::MAX as Pid).contains(&pid))
        .ok_or("a pid is a positive number".into())
}

/// `PID`, `PID:` or `PID:PATH`. The path may hold colons of its own.
pub(super) fn sibling(text: OsString) -> Parsed<SiblingPath> {
    let mut parts = text.as_bytes().splitn(2, |&byte| byte == b':');
    let pid = pid(&String::from_utf8_lossy(parts.next().unwrap_or_default()))
        .map_err(|_| "it takes PID:PATH, or a PID alone")?;
    let path = parts.next().filter(|path| !path.is_empty()).unwrap_or(b"/");
    Ok(SiblingPath { pid, path: OsStr::from_bytes(path).into() })
}

/// Always hexadecimal, as in /proc/PID/maps.
pub(super) fn address(text: &str) -> Parsed<u64> {
    crate::text::hex(text.trim().replace('_', "").as_bytes())
        .ok_or("an address is hexadecimal, such as 0x7f3a9b202000".into())
}

/// `10s`, `500ms`, `7d`, or seconds alone.
pub(super) fn duration(text: &str) -> Parsed<Duration> {
    let text = text.trim().to_lowercase();
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let duration =
        seconds.or_else(|| humantime::parse_duration(&text).ok()).ok_or("a duration is like 10s, 500ms, 2h or 7d")?;
    // A century is for ever, and leaves room to add it to a time.
    Ok(duration.min(Duration::from_secs(100 * 365 * 86_400)))
}

pub(super) fn merge(text: std::ffi::OsString) -> Parsed<(crate::id::Pid, std::path::PathBuf)> {
    let has_file = |given: &SiblingPath| given.path != std::path::Path::new("/");
    let given = sibling(text)
        .ok()
        .filter(has_file)
        .ok_or("it takes PID:FILE, with the pid that the process has in the recording")?;
    Ok((given.pid, given.path))
}

pub(super) fn interval(text: &str) -> Parsed<Duration> {
    duration(text).map(|interval| interval.max(Duration::from_millis(1)))
}

/// `500M`, `2GiB`, `1.5 gb`, or bytes alone. Units are powers of 1024.
pub(super) fn size(text: &str) -> Parsed<u64> {
    let text = text.trim().to_lowercase();
    let (number, unit) = text.split_at(text.find(|c: char| c.is_alphabetic()).unwrap_or(text.len()));
    let power = ["", "k", "m", "g", "t"]
        .iter()
        .position(|&prefix| unit.strip_prefix(prefix).is_some_and(|rest| matches!(rest, "" | "b" | "i" | "ib")));
    let size = number.trim().parse::<f64>().ok().filter(|number| *number >= 0.0).zip(power);
    size.map(|(number, power)| (number * 1024f64.powi(power as i32)) as u64).ok_or("a size is like 500M or 2G".into())
}

pub(super) fn percentage(text: &str) -> Parsed<f64> {
    text.trim()
        .trim_end_matches('%')
        .parse()
        .ok()
        .filter(|value| (0.0..=100.0).contains(value))
        .ok_or("a percentage is from 0 to 100".into())
}

pub(super) fn positive(text: &str) -> Parsed<u64> {
    text.trim()
        .parse()
        .ok()
        .filter(|&value| (1..1 << 63).contains(&value))
        .ok_or("it takes a positive whole number".into())
}

pub(super) fn pages(text: &str) -> Parsed<usize> {
    positive(text).map(|pages| (pages.min(1 << 18) as usize).next_power_of_two())
}

pub(super) fn mode(text: &str) -> Parsed<u32> {
    u32::from_str_radix(text.trim().trim_start_matches("0o"), 8)
        .ok()
        .filter(|&mode| mode <= 0o777)
        .ok_or("a mode is octal, such as 0644".into())
}

/// `USER`, `USER:GROUP` or `:GROUP`, by name or number.
pub(super) fn owner(text: &str) -> Parsed<(Option<u32>, Option<u32>)> {
    let (user, group) = text.trim().split_once(':').unwrap_or((text.trim(), ""));
    let find = |name: &str, kind: &str, find: fn(&str) -> Option<u32>| {
        (!name.is_empty()).then(|| find(name).ok_or(format!("there is no {kind} {name}; give the number"))).transpose()
    };
    Ok((find(user, "user", query::user_id)?, find(group, "group", query::group_id)?))
}

pub(super) fn container(text: &str) -> Parsed<String> {
    // As Kubernetes prints it: containerd://3f9a…
    let id = text.trim().rsplit("://").next().unwrap_or_default().trim_start_matches('/');
    let id = if id.bytes().all(|byte| byte.is_ascii_hexdigit()) { id.to_lowercase() } else { id.into() };
    if id.is_empty() { Err("give a container's name, its ID, or the start of that".into()) } else { Ok(id) }
}

pub(super) fn pod(text: &str) -> Parsed<String> {
    // `kubectl get -o name` prints pod/NAME.
    let pod = text.trim().to_lowercase();
    let pod = pod.strip_prefix("pod/").unwrap_or(&pod);
    if pod.split('/').any(str::is_empty) { Err("a pod is NAME or NAMESPACE/NAME".into()) } else { Ok(pod.into()) }
}

pub(super) fn call_graph(text: &str) -> Parsed<CallGraph> {
    match text.trim().to_lowercase().split(',').collect::<Vec<_>>()[..] {
        ["fp"] => Ok(CallGraph::FramePointers),
        ["dwarf"] => Ok(CallGraph::Dwarf(8192)),
        // A record holds at most 64 KiB.
        ["dwarf", bytes] => {
            size(bytes).map(|bytes| CallGraph::Dwarf(bytes.clamp(8, 65_528).next_multiple_of(8) as u32))
        }
        _ => Err("it takes fp, dwarf, or dwarf,BYTES".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_gives_the_same_value() {
        for text in ["10", "10s", " 10 S ", "10.0", "10000ms", "10sec"] {
            assert_eq!(duration(text), Ok(Duration::from_secs(10)), "{text}");
        }
        for text in ["7f00ab", "0x7f00ab", "0X7F00AB", " 0x007f_00ab\r"] {
            assert_eq!(address(text), Ok(0x7f00ab), "{text}");
        }
        for text in ["1536M", "1.5G", "1.5 GiB", "1.5gb", "1.5Gi", "1610612736"] {
            assert_eq!(size(text), Ok(3 << 29), "{text}");
        }
        for (text, path) in [("7", "/"), ("7:", "/"), ("7:/a:b", "/a:b"), ("7:bin/app", "bin/app")] {
            assert_eq!(sibling(text.into()).map(|sibling| (sibling.pid, sibling.path)), Ok((7, path.into())), "{text}");
        }
        assert_eq!(container("containerd://3F9A"), Ok("3f9a".into()));
        assert!(duration("soon").is_err() && size("-1").is_err() && address("0xg").is_err() && pid("0").is_err());
    }
}
