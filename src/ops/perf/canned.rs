//! `perf script report NAME`.
//!
//! perf drops its options and runs a shell script, which runs `perf script` again with the rest in places of its
//! own choosing. perf's exec path is the first place where that looks for perf, so one of ours there adds the input.

use crate::error::{Context, Error, Result};
use crate::sys::atomic::cannot_write;
use crate::text::shell_word;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};

/// Makes `folder` an exec path in which `perf script` reads `input`, and gives the option that chooses it.
/// `perf` is the real one with its own options, and `--exec-path` for its last word.
pub(super) fn exec_path(folder: &Path, mut perf: Command, input: &Path) -> Result<OsString> {
    let own: Vec<_> = [perf.get_program()].into_iter().chain(perf.get_args()).map(shell_word).collect();
    let script = format!(
        "#!/bin/sh\nPATH={}\n[ \"$1\" = script ] && shift && set -- script -i {} \"$@\"\nexec {} \"$@\"\n",
        shell_word(std::env::var_os("PATH").unwrap_or_default()),
        shell_word(input),
        own[..own.len() - 1].join(" "),
    );
    let real = perf.stdin(Stdio::null()).output().context(|| format!("cannot run {}", own[0]))?.stdout;
    let (real, stand_in) = (Path::new(OsStr::from_bytes(real.trim_ascii_end())), folder.join("perf"));
    let write = || {
        std::os::unix::fs::symlink(std::path::absolute(real.join("scripts"))?, folder.join("scripts"))?;
        std::fs::write(&stand_in, script)?;
        std::fs::set_permissions(&stand_in, PermissionsExt::from_mode(0o700))
    };
    write().context(|| cannot_write(&stand_in))?;
    if rustix::fs::access(&stand_in, rustix::fs::Access::EXEC_OK).is_err() {
        return Err(Error::new(format!(
            "`script report` needs to run a program in {}, which is noexec",
            folder.display()
        ))
        .help("set TMPDIR to another folder, or run `perfmap-gen inject --in-place` and then perf itself"));
    }
    Ok(["--exec-path=".as_ref(), folder.as_os_str()].join(OsStr::new("")))
}
