//! Where perf's settings put its cache. perf itself is asked, since only it knows how it reads them.

use crate::sys::process;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

/// `buildid.dir`, if it is set and perf can be run.
pub(super) fn cache_directory(home: &Path) -> Option<PathBuf> {
    // Starting perf takes longer than most of our commands, and most people have no settings.
    if !has_config_file(home) {
        return None;
    }
    let answer = process::perf()
        .args(["config", "buildid.dir"])
        .stdin(Stdio::null())
        .output()
        .ok()?;
    if !answer.status.success() {
        return None;
    }
    directory_in(&answer.stdout)
}

fn has_config_file(home: &Path) -> bool {
    match std::env::var_os("PERF_CONFIG") {
        Some(only) => Path::new(&only).is_file(),
        None => Path::new("/etc/perfconfig").is_file() || home.join(".perfconfig").is_file(),
    }
}

/// perf prints `buildid.dir=PATH`, or nothing if the setting is not made.
fn directory_in(answer: &[u8]) -> Option<PathBuf> {
    let mut lines = answer.split(|&byte| byte == b'\n');
    match lines.find_map(|line| line.strip_prefix(b"buildid.dir="))? {
        b"" => None,
        path => Some(OsStr::from_bytes(path).into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn perf_s_answer_is_taken_as_it_is() {
        for (answer, directory) in [
            ("buildid.dir=/a b#c\n", Some("/a b#c")),
            ("a warning\nbuildid.dir=/a\n", Some("/a")),
            ("buildid.dir=\n", None),
            ("", None),
        ] {
            assert_eq!(
                directory_in(answer.as_bytes()),
                directory.map(PathBuf::from),
                "{answer}"
            );
        }
    }
}
