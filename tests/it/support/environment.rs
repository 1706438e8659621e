//! The programs that this machine offers to the tests, and skipping a test that lacks one.

use std::io::{self, Write};
use std::{env, thread};

/// Prints past the harness, which hides the output of tests that pass.
pub fn tell(what: &str) {
    let test = thread::current().name().unwrap_or_default().to_owned();
    let line = format!("{test}: {what}\n");
    io::stderr().write_all(line.as_bytes()).unwrap();
}

/// Says that a test cannot run here. In CI that is a failure.
pub fn skip(why: &str) {
    assert!(env::var_os("CI").is_none(), "it would be skipped: {why}");
    tell(&format!("skipped: {why}"));
}

/// The programs that an environment variable lists, separated by colons.
fn builds(variable: &str, default: &str) -> Vec<String> {
    let list = env::var(variable).unwrap_or(default.into());
    list.split(':').map(String::from).collect()
}

/// The builds of perf to test with. CI gives several, which behave differently.
pub fn perfs() -> Vec<String> {
    builds("TEST_PERF", "perf")
}

/// The builds of gVisor to test with.
pub fn runscs() -> Vec<String> {
    builds("TEST_RUNSC", "runsc")
}

/// The Go toolchains to test with.
pub fn gos() -> Vec<String> {
    builds("TEST_GO", "go")
}

/// The program that an environment variable names, for those that Debian does not have. If the variable is not set,
/// the test is reported as skipped.
pub fn program(variable: &str) -> Option<String> {
    let program = env::var(variable).ok();
    if program.is_none() {
        skip(&format!(
            "{variable} is not set; see tests/install-runtimes"
        ));
    }
    program
}
