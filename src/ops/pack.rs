//! `perfmap-gen pack` and `unpack`.

use super::{Outcome, print_json};
use crate::blob::Blob;
use crate::elf::write::SUPPLEMENT;
use crate::env::Env;
use crate::error::{Context, Error, Result};
use crate::evidence::kernel::{Kernel, KernelFlags};
use crate::id::BuildId;
use crate::log;
use crate::recording::{Containers, MAIN_PART, Recording};
use crate::stock_perf::{self, Route};
use crate::store::compression::Compression;
use crate::store::pack::{Contents, Pack, RECORDING, member};
use crate::store::perf_cache::{BINARY, KALLSYMS, PerfCache, SYMBOLS};
use crate::sys::atomic::{self, Draft, Output, cannot_write, is_same_file, write_output};
use crate::sys::scratch::Scratch;
use crate::text::count;
use std::io::Write;
use std::path::Path;

pub(crate) fn pack(env: &Env, input: &Path, output: &Path, symbols_only: bool, json: bool) -> Result<Outcome> {
    let (recording, session) = Recording::open(input)?;
    if is_same_file(input, output) {
        return Err(
            Error::usage("the pack would replace the recording").help("give -o another name, such as profile.tar")
        );
    }
    let place = if Output::is_stream(output) { std::env::temp_dir() } else { atomic::folder_of(output).into() };
    let scratch = Scratch::new(&place).context(|| cannot_write(output))?;
    let (cache, replay) = (PerfCache::new(Some(scratch.path())), crate::evidence::replay(env, session));
    let stock_perf::Prepared { edits, entries, images, summary } =
        stock_perf::prepare(env, &recording, &replay, Route::Pack(&cache))?;
    crate::evidence::check_named_files(env, &replay)?;

    let mut members = Vec::new();
    for (index, (name, part)) in recording.parts.iter().enumerate() {
        let rewritten = Draft::new(scratch.path()).and_then(|mut draft| {
            part.rewrite(edits.get(&index).unwrap_or(&Default::default()), draft.file())?;
            Blob::from_file(draft.file().try_clone()?)
        });
        let name = name.as_ref().map_or(RECORDING.into(), |name| format!("{RECORDING}/{}", name.display()));
        members.push((name, rewritten.context(|| cannot_write(output))?));
    }
    let mut entries: Vec<_> = entries.into_iter().collect();
    entries.sort_by_key(BuildId::to_string);
    let open = |id, file| cache.open(id, file).or_else(|_| env.cache.open(id, file)).ok().map(Blob::spare_descriptor);
    entries.retain(|&id| open(id, SYMBOLS).is_some());
    let files = [SYMBOLS, SUPPLEMENT, BINARY].into_iter().filter(|&file| !(symbols_only && file == BINARY));
    members.extend(
        entries.iter().flat_map(|&id| files.clone().filter_map(move |file| Some((member(id, file), open(id, file)?)))),
    );
    let kernel = Kernel::new(env, &replay, &KernelFlags::default())?;
    match (summary.kernel_samples > 0).then(|| kernel.kallsyms()) {
        Some(Ok(text)) => members.push((KALLSYMS.into(), Blob::from_bytes(text))),
        Some(Err(reason)) => log::warn(format!("the pack has no kernel symbols: {reason}")),
        None => {}
    }
    let mut containers = Containers::new();
    for image in replay.timeline().image_ids().filter(|image| images.contains(image)) {
        containers.entry(replay.timeline().image(image).pid).or_default().extend(replay.containers(image));
    }
    containers.retain(|_, all| all.iter().any(|(_, container)| container.is_some()));
    let time = (replay.session.written / crate::sys::clock::SECOND).max(0) as u64;
    let contents = Contents { members, entries, kernel_build_id: kernel.build_id(), containers, time };
    write_output(output, |out| match Compression::of_name(output) {
        Some(method) => method.compress(out, |out| contents.write(out)),
        None => contents.write(out),
    })?;
    if json && !Output::is_stream(output) {
        print_json(&summary)?
    } else {
        summary.tell(&output.display().to_string())
    }
    Ok(Outcome::complete_if(summary.is_complete()))
}

pub(crate) fn unpack(cache: &PerfCache, input: &Path, output: &Path, json: bool) -> Result<Outcome> {
    if is_same_file(input, output) {
        return Err(
            Error::usage("the recording would replace the pack").help("give -o another name, such as perf.data")
        );
    }
    let pack = Pack::open(input)?;
    let copy = |blob: &Blob, out: &mut dyn Write| blob.for_each_chunk(|chunk| out.write_all(chunk));
    let parts = pack.parts();
    if parts.is_empty() {
        return Err(
            Error::new(format!("{} holds no recording", input.display())).help("make it anew with `perfmap-gen pack`")
        );
    } else if output.is_dir() && parts[0].0.is_none() {
        return Err(Error::usage(format!("{} is a folder", output.display()))
            .help(format!("give -o the recording's name, such as {}", output.join(RECORDING).display())));
    }
    pack.fill(cache)?;
    pack.kernel_build_id.map_or(Ok(()), |id| stock_perf::vmlinux::provide(cache, id)).context(|| cache.failure())?;
    if let [(None, file)] = &parts[..] {
        write_output(output, |out| copy(file, out))?;
    } else {
        let folder = Scratch::new(atomic::folder_of(output)).context(|| cannot_write(output))?;
        for (name, file) in &parts {
            write_output(&folder.path().join(name.as_deref().unwrap_or(MAIN_PART.as_ref())), |out| copy(file, out))?;
        }
        std::fs::rename(folder.path(), output).context(|| cannot_write(output))?;
    }
    if json && !Output::is_stream(output) {
        let summary = serde_json::json!({ "output": output.to_string_lossy(), "cache": cache.root.to_string_lossy(), "symbol_files": pack.entries.len() });
        return print_json(&summary).map(|()| Outcome::Complete);
    }
    log::info(format!(
        "wrote {}, and {} to {}",
        output.display(),
        count(pack.entries.len(), "symbol file"),
        cache.root.display()
    ));
    Ok(Outcome::Complete)
}
