//! `perfmap-gen pack`: a rewritten recording and the symbols that it needs, in one tar file.

use super::Outcome;
use super::planned::{PlannedRecording, print_summary};
use crate::base::error::{Context, Error, Result};
use crate::base::id::BuildId;
use crate::base::log;
use crate::capture::env::Env;
use crate::capture::evidence::kernel::Kernel;
use crate::inject::Route;
use crate::perfdata::recording::{Recording, Subjects};
use crate::store::compression::Compression;
use crate::store::pack::{Contents, RECORDING, member};
use crate::store::perf_cache::{BINARY, KALLSYMS, PerfCache, SYMBOLS};
use crate::symbols::elf::write::SUPPLEMENT;
use crate::sys::atomic::{self, AtomicFile, OutputFile, cannot_write, is_same_file, write_output};
use crate::sys::blob::Blob;
use crate::sys::clock;
use crate::sys::scratch::Scratch;
use std::io;
use std::path::Path;

/// A file of the pack: its name there, and its content.
type Member = (String, Blob);

pub(super) fn run(
    env: &Env,
    input: &Path,
    output: &Path,
    symbols_only: bool,
    json: bool,
) -> Result<Outcome> {
    let (recording, session) = Recording::open(input)?;
    if is_same_file(input, output) {
        return Err(Error::usage("the pack would replace the recording")
            .help("give -o another name, such as profile.tar"));
    }
    let scratch = scratch_for(output)?;
    let cache = PerfCache::new(Some(scratch.path()));
    // A pack is made to be shared, so it has no process that its samples do not need.
    let subjects = Some(Subjects::default());
    let planned = PlannedRecording::new(env, recording, session, Route::Pack(&cache), subjects)?;

    let mut members =
        recording_members(&planned, scratch.path()).context(|| cannot_write(output))?;

    let caches = EntrySources {
        new: &cache,
        existing: &env.cache,
    };
    let mut entries: Vec<BuildId> = planned.prepared.entries.into_iter().collect();
    entries.sort_by_key(BuildId::to_string);
    entries.retain(|&id| caches.open(id, SYMBOLS).is_some());
    members.extend(caches.members(&entries, symbols_only));

    let summary = planned.prepared.summary;
    let kernel = Kernel::found_here(env, &planned.resolver);
    if summary.kernel_samples > 0 {
        members.extend(kallsyms_member(&kernel));
    }

    let contents = Contents {
        members,
        entries,
        kernel_build_id: kernel.build_id(),
        containers: planned.prepared.containers,
        time: (planned.resolver.session.written / clock::SECOND).max(0) as u64,
    };
    write_output(output, |out| match Compression::of_name(output) {
        Some(method) => method.compress(out, |out| contents.write(out)),
        None => contents.write(out),
    })?;
    print_summary(&summary, output, json)?;
    planned.recording.check_stream_was_whole()?;
    Ok(Outcome::complete_if(summary.is_complete()))
}

/// Makes the directory in which the pack's files are put together. It is beside the pack, if that is a file.
fn scratch_for(output: &Path) -> Result<Scratch> {
    let parent = if OutputFile::is_stream(output) {
        std::env::temp_dir()
    } else {
        atomic::directory_of(output).into()
    };
    Scratch::new(&parent).context(|| cannot_write(output))
}

/// The rewritten recording. One from `perf record --threads` is a directory, and has several files.
fn recording_members(planned: &PlannedRecording<'_>, scratch: &Path) -> io::Result<Vec<Member>> {
    let recording = &planned.recording;
    let rewrite = &planned.prepared.rewrite;
    let mut members = Vec::new();
    for (index, (file_name, _)) in recording.parts.iter().enumerate() {
        let mut rewritten = AtomicFile::new(scratch)?;
        rewrite.write_part(recording, index, rewritten.file())?;
        let name = match file_name {
            Some(file_name) => format!("{RECORDING}/{}", file_name.display()),
            None => RECORDING.into(),
        };
        members.push((name, Blob::from_file(rewritten.file().try_clone()?)?));
    }
    Ok(members)
}

/// The two caches that may have an entry which the rewritten recording refers to.
struct EntrySources<'a> {
    /// The entries that were made for this pack.
    new: &'a PerfCache,
    /// perf's cache, where an earlier `inject` of the recording left its entries.
    existing: &'a PerfCache,
}

impl EntrySources<'_> {
    fn open(&self, id: BuildId, file: &str) -> Option<Blob> {
        let in_new = self.new.open(id, file);
        let blob = in_new.or_else(|_| self.existing.open(id, file)).ok()?;
        Some(blob.spare_descriptor())
    }

    /// The files of these entries.
    fn members(&self, entries: &[BuildId], symbols_only: bool) -> Vec<Member> {
        let files: &[&str] = if symbols_only {
            &[SYMBOLS, SUPPLEMENT]
        } else {
            &[SYMBOLS, SUPPLEMENT, BINARY]
        };
        let mut members = Vec::new();
        for &id in entries {
            for &file in files {
                if let Some(blob) = self.open(id, file) {
                    members.push((member(id, file), blob));
                }
            }
        }
        members
    }
}

fn kallsyms_member(kernel: &Kernel<'_>) -> Option<Member> {
    match kernel.kallsyms() {
        Ok(text) => {
            let text = without_bpf_programs(&text);
            Some((KALLSYMS.into(), Blob::from_bytes(text)))
        }
        Err(reason) => {
            log::warn(format!("the pack has no kernel symbols: {reason}"));
            None
        }
    }
}

/// A kernel's symbols without the BPF programs, which may be any tenant's. The recording names those that it needs.
fn without_bpf_programs(kallsyms: &[u8]) -> Vec<u8> {
    let mut kept = Vec::new();
    for line in kallsyms.split_inclusive(|&byte| byte == b'\n') {
        if !line.trim_ascii_end().ends_with(b"[bpf]") {
            kept.extend_from_slice(line);
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bpf_programs_are_left_out_and_modules_stay() {
        let all = b"10 T _text\n20 t bpf_prog_1\t[bpf]\n30 t probe\t[nvme]\n40 t last\t[bpf]";
        assert_eq!(
            without_bpf_programs(all),
            b"10 T _text\n30 t probe\t[nvme]\n"
        );
    }
}
