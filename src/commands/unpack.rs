//! `perfmap-gen unpack`: writes a pack's recording to a file, and its symbols to perf's build-ID cache.

use super::{Outcome, print_json};
use crate::base::error::{Context, Error, Result};
use crate::base::log;
use crate::base::text::count;
use crate::inject::vmlinux;
use crate::perfdata::recording::MAIN_PART;
use crate::store::pack::PackedRecording;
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
    let recordings = pack.recordings();
    if recordings
        .iter()
        .any(|recording| recording.parts.is_empty())
    {
        let message = format!("{} holds no recording", input.display());
        return Err(Error::new(message).help("make it again with `perfmap-gen pack`"));
    }
    check_output(&recordings, output)?;
    pack.fill(cache)?;
    for (id, _) in pack.kernels() {
        vmlinux::provide(cache, id).context(|| cache.failure())?;
    }
    match &recordings[..] {
        [only] => write_recording(only, output)?,
        several => write_recordings(several, output)?,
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

fn check_output(recordings: &[PackedRecording], output: &Path) -> Result<()> {
    let shown = output.display();
    match recordings {
        [only] if output.is_dir() && only.parts[0].0.is_none() => Err(Error::usage(format!(
            "{shown} is a directory"
        ))
        .help(format!(
            "give -o the recording's name, such as {}",
            output.join(RECORDING).display()
        ))),
        [_] => Ok(()),
        _ if OutputFile::is_stream(output) || (output.exists() && !is_empty_directory(output)) => {
            Err(Error::usage(format!(
                "the pack has {} recordings, and {shown} is neither a new directory nor an empty one",
                recordings.len()
            ))
            .help("give -o the name of a directory to make"))
        }
        _ => Ok(()),
    }
}

fn is_empty_directory(path: &Path) -> bool {
    std::fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_none())
}

/// A name from a pack as that of a plain file, which leads to no other directory.
fn plain_file_name(name: &str) -> String {
    const LONGEST: usize = 200;
    let mut plain = String::new();
    for character in name.chars().take(LONGEST) {
        let is_punctuation = matches!(character, '.' | '-') && !plain.is_empty();
        plain.push(if character.is_ascii_alphanumeric() || is_punctuation {
            character
        } else {
            '_'
        });
    }
    if plain.is_empty() {
        RECORDING.into()
    } else {
        plain
    }
}

fn write_recordings(recordings: &[PackedRecording], output: &Path) -> Result<()> {
    let directory = Scratch::new(atomic::directory_of(output)).context(|| cannot_write(output))?;
    for (index, recording) in recordings.iter().enumerate() {
        let mut name = plain_file_name(&recording.name);
        // The files of two hosts may have had one name.
        while directory.path().join(&name).exists() {
            name = format!("{index}-{name}");
        }
        write_recording(recording, &directory.path().join(name))?;
    }
    std::fs::rename(directory.path(), output).context(|| cannot_write(output))
}

fn write_recording(recording: &PackedRecording, output: &Path) -> Result<()> {
    match &recording.parts[..] {
        [(None, file)] => write_file(file, output),
        parts => write_directory(parts, output),
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_from_a_pack_leads_to_no_other_directory() {
        for (name, plain) in [
            ("perf.data.2026122902000012", "perf.data.2026122902000012"),
            ("../x", "_._x"),
            ("/etc/é", "_etc__"),
            ("-i", "_i"),
            ("", "perf.data"),
        ] {
            assert_eq!(plain_file_name(name), plain);
        }
    }
}
