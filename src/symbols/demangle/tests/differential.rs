//! Compares the fast C++ demangler with GNU c++filt on the functions of large real binaries.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::super::itanium::Itanium;
use super::super::{Demangle, Demangler, rust};

/// The error says what this machine lacks.
type Available<T> = Result<T, String>;

fn run(command: &mut Command, input: &str) -> Available<String> {
    let program = command.get_program().display().to_string();
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    let mut child = command
        .spawn()
        .map_err(|error| format!("cannot run {program}: {error}"))?;
    let mut stdin = child.stdin.take().unwrap();
    let output = std::thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input.as_bytes()));
        child.wait_with_output().unwrap()
    });
    if !output.status.success() {
        return Err(format!("{program} failed: {}", output.status));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

fn toolchain_library(prefix: &str) -> Available<PathBuf> {
    let sysroot = run(Command::new("rustc").args(["--print", "sysroot"]), "")?;
    let entries = Path::new(sysroot.trim())
        .join("lib")
        .read_dir()
        .into_iter()
        .flatten()
        .flatten();
    entries
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix))
        .map(|entry| entry.path())
        .next()
        .ok_or_else(|| format!("the Rust toolchain has no {prefix}*"))
}

fn node() -> Available<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
        .map(|dir| dir.join("node"))
        .find(|path| path.is_file())
        .ok_or_else(|| "node is not installed".to_owned())
}

/// The mangled function names in both symbol tables of `binary`, without versions.
fn functions(binary: &Path) -> Available<Vec<String>> {
    let mut names = Vec::new();
    for flags in ["-p", "-pD"] {
        let listing = run(
            Command::new("nm")
                .args([flags, "--defined-only"])
                .arg(binary),
            "",
        )?;
        for line in listing.lines() {
            // A line has an address, a kind, and a name that may end with a version.
            let mut fields = line.split([' ', '@']).skip(1);
            if let Some("t" | "T" | "w" | "W" | "i") = fields.next()
                && let Some(name) = fields.next()
                && (name.starts_with("_Z") || name.starts_with("_R"))
            {
                names.push(name.to_owned());
            }
        }
    }
    names.sort_unstable();
    names.dedup();
    if names.is_empty() {
        return Err(format!("{} has no mangled symbols", binary.display()));
    }
    Ok(names)
}

fn compare_cpp(names: &[String], full: bool) -> Available<()> {
    let flags = if full { "-i" } else { "-pi" };
    let expected = run(
        Command::new("c++filt").args([flags, "--no-recurse-limit"]),
        &names.join("\n"),
    )?;
    assert_eq!(expected.lines().count(), names.len());

    let mut itanium = Itanium::default();
    let mut out = String::new();
    let mut fallbacks = 0;
    let mut refused = 0;
    for (name, expected) in names.iter().zip(expected.lines()) {
        out.clear();
        if itanium.write(name, full, &mut out).is_err() {
            fallbacks += 1;
        } else if expected == name {
            // c++filt cannot demangle it, so there is nothing to compare with.
            refused += 1;
        } else {
            assert_eq!(out, expected, "c++filt {flags} {name}");
        }
    }
    let total = names.len();
    println!("c++filt {flags}: {total} names, {fallbacks} fall back, {refused} only we demangle");
    assert!(
        fallbacks * 100 <= total,
        "{fallbacks} of {total} names fall back"
    );
    assert!(
        refused * 100 <= total,
        "c++filt refuses {refused} of {total} names"
    );
    Ok(())
}

/// The limits must not cost any real Rust name.
fn compare_rust(names: &[String]) {
    let mut demangler = Demangler::default();
    for name in names {
        let mut out = String::new();
        demangler.write(name, Demangle::Full, &mut out);
        assert_eq!(out, rustc_demangle::demangle(name).to_string());
    }
}

fn compare(binary: Available<PathBuf>) {
    let outcome = binary.and_then(|binary| {
        let (rust, cpp): (Vec<_>, Vec<_>) = functions(&binary)?
            .into_iter()
            .partition(|name| rust::is_rust(name));
        compare_rust(&rust);
        compare_cpp(&cpp, false)?;
        compare_cpp(&cpp, true)
    });
    if let Err(why) = outcome {
        assert!(
            std::env::var_os("CI").is_none(),
            "cannot be skipped in CI: {why}"
        );
        println!("skipped: {why}");
    }
}

#[test]
fn llvm_matches_cxxfilt() {
    compare(toolchain_library("libLLVM.so."));
}

#[test]
fn rustc_driver_matches_cxxfilt() {
    compare(toolchain_library("librustc_driver-"));
}

#[test]
fn node_matches_cxxfilt() {
    compare(node());
}
