//! `perfmap-gen pack`: rewritten recordings and the symbols that they need, in one tar file.

use super::Outcome;
use super::inputs::{Inputs, OpenInput, Purpose, union};
use super::planned::print_summary;
use crate::base::error::{Context, Error, Result};
use crate::base::id::BuildId;
use crate::base::log;
use crate::capture::env::Env;
use crate::capture::evidence::kernel::Kernel;
use crate::inject::Route;
use crate::inject::write::Rewrite;
use crate::inject::{self, Totals};
use crate::perfdata::recording::{Recording, Subjects};
use crate::store::compression::Compression;
use crate::store::pack::PackedRecording;
use crate::store::pack::{Contents, member};
use crate::store::perf_cache::{BINARY, PerfCache, SYMBOLS};
use crate::symbols::elf::write::SUPPLEMENT;
use crate::sys::atomic::{self, AtomicFile, OutputFile, cannot_write, write_output};
use crate::sys::blob::Blob;
use crate::sys::clock;
use crate::sys::scratch::Scratch;
use std::io;
use std::path::Path;
use std::path::PathBuf;

pub(super) fn run(
    env: &Env,
    inputs: &Inputs,
    output: &Path,
    symbols_only: bool,
    json: bool,
) -> Result<Outcome> {
    if inputs.contain(output) {
        return Err(Error::usage("the pack would replace the recording")
            .help("give -o another name, such as profile.tar"));
    }
    let scratch = scratch_for(output)?;
    let mut packer = Packer {
        output,
        cache: PerfCache::new(Some(scratch.path())),
        symbols_only,
        contents: Contents::default(),
        lacks_span: false,
        totals: Totals::default(),
    };
    let tally = inputs.for_each(env, Purpose::Read, |input| packer.add(&input))?;
    inputs.check_some_were_used(&tally)?;
    tally.named_files?;

    let Packer {
        mut contents,
        totals,
        lacks_span,
        ..
    } = packer;
    contents.entries.sort_by_key(BuildId::to_string);
    if lacks_span {
        contents.span = None;
    }
    write_output(output, |out| match Compression::of_name(output) {
        Some(method) => method.compress(out, |out| contents.write(out)),
        None => contents.write(out),
    })?;
    let summary = totals.summary(env.debug_advisor());
    print_summary(&summary, output, json)?;
    tally.all_were_whole?;
    Ok(Outcome::complete_if(
        summary.is_complete() && !tally.has_gaps,
    ))
}

/// Puts a pack's contents together, one recording after another.
struct Packer<'a> {
    output: &'a Path,
    /// A scratch directory, which gets the entries that are made for the pack.
    cache: PerfCache,
    symbols_only: bool,
    contents: Contents,
    /// Whether a recording that has samples could not be placed by the wall clock.
    lacks_span: bool,
    totals: Totals,
}

impl Packer<'_> {
    fn add(&mut self, input: &OpenInput<'_>) -> Result<()> {
        let OpenInput {
            env,
            recording,
            resolver,
            ..
        } = *input;
        // A pack is made to be shared, so it has no process that its samples do not need.
        let subjects = Some(Subjects::of_samples());
        let prepared =
            inject::prepare(env, recording, resolver, Route::Pack(&self.cache), subjects)?;
        let parts = rewritten_parts(recording, &prepared.rewrite, &self.cache.root)
            .context(|| cannot_write(self.output))?;
        self.contents.recordings.push(PackedRecording {
            name: input.file_name.into(),
            parts,
        });
        for id in prepared.entries {
            self.add_entry(id, &env.cache);
        }
        self.add_kernel(
            &Kernel::found_here(env, resolver),
            prepared.totals.has_kernel_samples(),
        );

        let contents = &mut self.contents;
        contents.containers = prepared.containers;
        contents.time = contents
            .time
            .max((resolver.session.written / clock::SECOND).max(0) as u64);
        match resolver.wall_span() {
            Some(span) => contents.span = Some(union(contents.span.take(), span)),
            None => self.lacks_span |= resolver.session.samples > 0,
        }
        self.totals.merge(prepared.totals);
        Ok(())
    }

    /// An entry was either made for this pack, or an earlier `inject` of the recording left it in the `existing` cache.
    fn add_entry(&mut self, id: BuildId, existing: &PerfCache) {
        if self.contents.entry_files.contains_key(&member(id, SYMBOLS)) {
            return;
        }
        let files: &[&str] = if self.symbols_only {
            &[SYMBOLS, SUPPLEMENT]
        } else {
            &[SYMBOLS, SUPPLEMENT, BINARY]
        };
        for &file in files {
            match self
                .cache
                .open(id, file)
                .or_else(|_| existing.open(id, file))
            {
                Ok(blob) => {
                    _ = self
                        .contents
                        .entry_files
                        .insert(member(id, file), blob.spare_descriptor())
                }
                Err(_) if file == SYMBOLS => return,
                Err(_) => {}
            }
        }
        self.contents.entries.push(id);
    }

    /// The symbols of one boot serve for the others of that kernel, since perf shifts them.
    fn add_kernel(&mut self, kernel: &Kernel<'_>, has_samples: bool) {
        let id = kernel.build_id();
        let kernels = &mut self.contents.kernels;
        if kernels
            .iter()
            .any(|(known, symbols)| *known == id && symbols.is_some())
        {
            return;
        }
        kernels.retain(|(known, _)| *known != id);
        kernels.push((id, if has_samples { kallsyms(kernel) } else { None }));
    }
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
fn rewritten_parts(
    recording: &Recording,
    rewrite: &Rewrite,
    scratch: &Path,
) -> io::Result<Vec<(Option<PathBuf>, Blob)>> {
    let mut parts = Vec::new();
    for (index, (file_name, _)) in recording.parts.iter().enumerate() {
        let mut rewritten = AtomicFile::new(scratch)?;
        rewrite.write_part(recording, index, rewritten.file())?;
        let content = Blob::from_file(rewritten.file().try_clone()?)?;
        parts.push((file_name.clone(), content));
    }
    Ok(parts)
}

fn kallsyms(kernel: &Kernel<'_>) -> Option<Blob> {
    match kernel.kallsyms() {
        Ok(text) => Some(Blob::from_bytes(without_bpf_programs(&text))),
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
