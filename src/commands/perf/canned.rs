//! `perf script report NAME`, which runs one of the scripts that come with perf.
//!
//! perf drops its options, `-i` among them, and runs a shell script. That runs `perf script` again, and puts the
//! remaining arguments in places of its own choosing. It looks for `perf` first in perf's exec path. So we give perf an
//! exec path of ours, with a wrapper called `perf` that adds the input.

use crate::base::error::{Context, Error, Result};
use crate::base::text::shell_word;
use crate::sys::atomic::cannot_write;
use rustix::fs::Access;
use std::ffi::{OsStr, OsString};
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::{Command, Stdio};

/// Makes `directory` an exec path in which `perf script` reads `input`, and returns the option that chooses it.
///
/// `ask_exec_path` is the real perf with its global options, and then `--exec-path`, with which it prints its own.
pub(super) fn exec_path(
    directory: &Path,
    mut ask_exec_path: Command,
    input: &Path,
) -> Result<OsString> {
    let script = wrapper_script(&ask_exec_path, input);
    let answer = ask_exec_path
        .stdin(Stdio::null())
        .output()
        .context(|| format!("cannot run {}", shell_word(ask_exec_path.get_program())))?;
    let real_exec_path = Path::new(OsStr::from_bytes(answer.stdout.trim_ascii_end()));

    let wrapper = directory.join("perf");
    link_scripts(real_exec_path, directory).context(|| cannot_write(&wrapper))?;
    write_executable(&wrapper, &script).context(|| cannot_write(&wrapper))?;
    if rustix::fs::access(&wrapper, Access::EXEC_OK).is_err() {
        let message = format!(
            "`script report` needs to run a program in {}, which is noexec",
            directory.display()
        );
        return Err(Error::new(message).help(
            "set TMPDIR to another directory, or run `perfmap-gen inject --in-place` and then perf itself",
        ));
    }
    let mut option = OsString::from("--exec-path=");
    option.push(directory);
    Ok(option)
}

/// A shell script that runs the real perf with the same global options, and adds `-i INPUT` to `perf script`.
fn wrapper_script(ask_exec_path: &Command, input: &Path) -> String {
    let mut perf = vec![shell_word(ask_exec_path.get_program())];
    perf.extend(ask_exec_path.get_args().map(shell_word));
    // The last word is `--exec-path`.
    perf.pop();
    let perf = perf.join(" ");
    // perf puts the exec path at the front of PATH, where the wrapper would find itself.
    let path = shell_word(std::env::var_os("PATH").unwrap_or_default());
    let input = shell_word(input);
    format!(
        r#"#!/bin/sh
PATH={path}
[ "$1" = script ] && shift && set -- script -i {input} "$@"
exec {perf} "$@"
"#
    )
}

/// perf looks for its scripts in the exec path too.
fn link_scripts(real_exec_path: &Path, directory: &Path) -> io::Result<()> {
    let scripts = std::path::absolute(real_exec_path.join("scripts"))?;
    symlink(scripts, directory.join("scripts"))
}

fn write_executable(path: &Path, text: &str) -> io::Result<()> {
    fs::write(path, text)?;
    fs::set_permissions(path, Permissions::from_mode(0o700))
}
