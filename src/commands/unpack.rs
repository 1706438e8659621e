//! `perfmap-gen unpack`: writes a pack's recording to a file, and its symbols to perf's build-ID cache.

use super::{Outcome, print_json};
use crate::base::error::{Context, Error, Result};
use crate::base::log;
use crate::base::text::count;
use crate::inject::vmlinux;
use crate::perfdata::recording::MAIN_PART;
use crate::store::pack::{Pack, RECORDING};
use crate::store::perf_cache::PerfCache;
use crate::sys::atomic::{self, OutputFile, cannot_write, is_same_file, write_output};
use crate::sys::blob::Blob;
use crate::sys::scratch::Scratch;
use std::path::{Path, PathBuf};

pub(super) fn run(cache: &PerfCache, input: &Path, output: &Path, json: bool) -> Result<Outcome> {
    if is_same_file(input, output) {
        return Err(Error::usage("the recording would replace the pack")
            .help("give -o another name, such as perf.data"));
    }
    let pack = Pack::open(input)?;
    // The files of the recording. They have names only if the recording is a directory.
    let parts = pack.parts();
    let Some((first_name, _)) = parts.first() else {
        let message = format!("{} holds no recording", input.display());
        return Err(Error::new(message).help("make it again with `perfmap-gen pack`"));
    };
    if output.is_dir() && first_name.is_none() {
        let message = format!("{} is a directory", output.display());
        return Err(Error::usage(message).help(format!(
            "give -o the recording's name, such as {}",
            output.join(RECORDING).display()
        )));
    }

    pack.fill(cache)?;
    if let Some(id) = pack.kernel_build_id {
        vmlinux::provide(cache, id).context(|| cache.failure())?;
    }
    match &parts[..] {
        [(None, file)] => write_file(file, output)?,
        parts => write_directory(parts, output)?,
    }

    if json && !OutputFile::is_stream(output) {
        print_json(&serde_json::json!({
            "output": output.to_string_lossy(),
            "cache": cache.root.to_string_lossy(),
            "symbol_files": pack.entries.len(),
        }))?;
    } else {
        log::info(format!(
            "wrote {}, and {} to {}",
            output.display(),
            count(pack.entries.len(), "symbol file"),
            cache.root.display()
        ));
    }
    Ok(Outcome::Complete)
}

fn write_file(content: &Blob, path: &Path) -> Result<()> {
    write_output(path, |out| {
        content.for_each_chunk(|chunk| out.write_all(chunk))
    })
}

/// Fills a directory under another name and then renames it, so that `output` appears whole or not at all.
fn write_directory(parts: &[(Option<PathBuf>, Blob)], output: &Path) -> Result<()> {
    let directory = Scratch::new(atomic::directory_of(output)).context(|| cannot_write(output))?;
    for (name, content) in parts {
        let name = name.as_deref().unwrap_or(MAIN_PART.as_ref());
        write_file(content, &directory.path().join(name))?;
    }
    std::fs::rename(directory.path(), output).context(|| cannot_write(output))
}
