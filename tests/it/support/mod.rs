//! Builds workloads, hides them, and asks stock perf for their names.

mod container;
mod lab;
mod names;
mod score;

pub use container::Container;
pub use lab::{Lab, Output, Running};
pub use names::Names;
pub use score::{BOXED, Score};
use std::io::Write;
use std::time::{Duration, Instant};

/// Prints past the harness, which hides the output of tests that pass.
pub fn tell(what: &str) {
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    std::io::stderr().write_all(format!("{test}: {what}\n").as_bytes()).unwrap();
}

/// Says that a test cannot run here. In CI that is a failure.
pub fn skip(why: &str) {
    assert!(std::env::var_os("CI").is_none(), "it would be skipped: {why}");
    tell(&format!("skipped: {why}"));
}

/// A new [`Lab`], or an early return if one of the programs, or `root`, is not to be had.
#[macro_export]
macro_rules! lab {
    ($($need:literal)*) => {
        match $crate::support::Lab::new(&[$($need),*]) {
            Some(lab) => lab,
            None => return,
        }
    };
}

fn builds(variable: &str, default: &str) -> Vec<String> {
    std::env::var(variable).unwrap_or(default.into()).split(':').map(Into::into).collect()
}

/// The builds of perf to test with. CI gives several, which behave differently.
pub fn perfs() -> Vec<String> {
    builds("TEST_PERF", "perf")
}

/// The program that a variable names, for those that Debian does not have.
pub fn program(variable: &str) -> Option<String> {
    std::env::var(variable).inspect_err(|_| skip(&format!("{variable} is not set; see tests/install-runtimes"))).ok()
}

pub fn runscs() -> Vec<String> {
    builds("TEST_RUNSC", "runsc")
}

pub fn gos() -> Vec<String> {
    builds("TEST_GO", "go")
}

#[track_caller]
pub fn wait_until(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < Duration::from_secs(60), "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// A map file's lines. They must be sorted, apart, and in lower-case hex with no padding.
#[track_caller]
pub fn parse_map(text: &str) -> Vec<(u64, u64, String)> {
    let entries: Vec<_> = (text.lines())
        .map(|line| {
            let [start, size, name] = line.splitn(3, ' ').collect::<Vec<_>>()[..] else { panic!("bad line {line:?}") };
            let (start, size) = (u64::from_str_radix(start, 16).unwrap(), u64::from_str_radix(size, 16).unwrap());
            assert_eq!(line, format!("{start:x} {size:x} {name}"));
            assert!(size > 0 && name.len() > 2, "perf would drop {line:?}");
            (start, size, name.trim_end().to_owned())
        })
        .collect();
    assert!(entries.windows(2).all(|pair| pair[0].0 + pair[0].1 <= pair[1].0), "entries overlap or are out of order");
    assert!(text.is_empty() || text.ends_with('\n'));
    entries
}

pub fn name_at(map: &[(u64, u64, String)], addr: u64) -> Option<&str> {
    let (start, _, name) = map.get(map.partition_point(|(start, size, _)| start + size <= addr))?;
    (*start <= addr).then_some(name)
}
