//! Where perf's settings put its cache.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

/// The files that perf reads. A later one overrides an earlier one.
fn files(home: &Path) -> Vec<PathBuf> {
    if let Some(only) = std::env::var_os("PERF_CONFIG") {
        return vec![only.into()];
    }
    let is_off = |name| std::env::var(name).is_ok_and(|value| !matches!(&*value, "" | "0" | "false" | "no" | "off"));
    let (own, me) = (home.join(".perfconfig"), rustix::process::geteuid().as_raw());
    let is_trusted = own.metadata().is_ok_and(|meta| meta.uid() == 0 || meta.uid() == me);
    let system = (!is_off("PERF_CONFIG_NOSYSTEM")).then(|| "/etc/perfconfig".into());
    system.into_iter().chain((is_trusted && !is_off("PERF_CONFIG_NOGLOBAL")).then_some(own)).collect()
}

/// What perf says, if there is one. It is empty where the setting is not made.
fn ask_perf() -> Option<Vec<u8>> {
    let answer = crate::sys::process::perf().args(["config", "buildid.dir"]).stdin(Stdio::null()).output();
    let answer = answer.ok().filter(|answer| answer.status.success())?.stdout;
    let mut lines = answer.split(|&byte| byte == b'\n');
    Some(lines.find_map(|line| line.strip_prefix(b"buildid.dir=")).unwrap_or_default().into())
}

/// The last `dir` in a `[buildid]` section, for a machine that has no perf.
fn read(text: &[u8]) -> Option<Vec<u8>> {
    let (mut in_section, mut found) = (false, None);
    for line in crate::text::lines(text) {
        let mut is_quoted = false;
        let is_before_comment = |byte: &&u8| {
            is_quoted ^= **byte == b'"';
            is_quoted || !b"#;".contains(byte)
        };
        let line = line[..line.iter().take_while(is_before_comment).count()].trim_ascii();
        let mut parts = line.splitn(2, |&byte| byte == b'=').map(<[u8]>::trim_ascii);
        match (parts.next()?, parts.next()) {
            (section @ [b'[', ..], _) => in_section = section.eq_ignore_ascii_case(b"[buildid]"),
            // perf ignores the case of a key's first letter only.
            (b"dir" | b"Dir", Some(value)) if in_section => {
                found = Some(value.iter().copied().filter(|&byte| byte != b'"').collect());
            }
            _ => {}
        }
    }
    found
}

/// `buildid.dir`, if it is set.
pub(super) fn cache_folder(home: &Path) -> Option<PathBuf> {
    // Starting perf takes longer than most of our commands, and most people have no such file.
    let files: Vec<_> = files(home).into_iter().filter(|file| file.is_file()).collect();
    if files.is_empty() {
        return None;
    }
    let value = ask_perf().or_else(|| files.iter().rev().find_map(|file| read(&std::fs::read(file).ok()?)))?;
    (!value.is_empty()).then(|| OsStr::from_bytes(&value).into())
}

#[cfg(test)]
mod tests {
    #[test]
    fn comments_quotes_and_the_last_setting() {
        for text in [
            "[buildid]\n\tdir = /a b # mine\n",
            "\u{feff}[BuildID] ; cache\r\nDir=\"/a b\"  \r\n",
            "[buildid]\ndir = /old\n[other]\ndir = /x\n[buildid]\ndir = /a b\nDIR = /z\n# dir = /y",
        ] {
            assert_eq!(super::read(text.as_bytes()).as_deref(), Some(&b"/a b"[..]), "{text}");
        }
        assert_eq!(super::read(b"[buildid]\ndir = \"/a#b\""), Some(b"/a#b".into()));
        assert_eq!(super::read(b"[report]\ndir = /a"), None);
    }
}
