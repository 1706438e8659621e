//! Observations into the store.

use super::Observation;
use crate::elf::Elf;
use crate::env::Env;
use crate::error::{Context, Result, is_the_target_s_fault};
use crate::history::{Identity, Region};
use crate::log;
use crate::placement::distinct;
use crate::reason::Reason;
use crate::store::Writer;
use crate::store::snapshot::SavedBinary;
use crate::symbols::Binary;
use rustc_hash::FxHashMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

fn put(writer: &Writer<'_>, binary: &Binary, elf: &Elf) -> io::Result<SavedBinary> {
    let debug = binary.debug();
    let all = |files: &[Elf]| files.iter().map(|file| writer.put(&file.blob)).collect::<io::Result<Vec<_>>>();
    Ok(SavedBinary {
        file: writer.put(&elf.blob)?,
        debug: all(&debug.files)?,
        supplement: all(debug.supplement.as_slice())?.pop(),
        split: all(&debug.split)?,
        perf_finds_debug: debug.perf_finds,
    })
}

/// Notes that the process mapped no file in this time.
pub(crate) fn save_quiet(env: &Env, process: &Identity, time: Range<i64>) -> Result<bool> {
    let store = env.store()?;
    store
        .writer()?
        .update(process, |snapshot| snapshot.history.was_quiet(time.start, time.end))
        .context(|| store.failure())
}

/// Adds an observation to its process's snapshot. Says whether that changed.
/// `remapped` is whether the kernel has reported a mapping since the last one.
pub(crate) fn save(env: &Env, seen: &Observation, remapped: bool) -> Result<bool> {
    let store = env.store()?;
    let writer = store.writer()?;
    // A worker's regions are in its leader's snapshot.
    let regions = if seen.identity.leader.is_some() { &[] } else { &seen.regions[..] };
    let mut saved = Vec::new();
    for placed in distinct(regions.iter().filter_map(|region| region.outcome.as_ref().ok())) {
        match placed.elf().map(|elf| put(&writer, &placed.binary, elf)) {
            Some(Err(error)) if is_the_target_s_fault(&error) => {
                log::warn(format!("{} is not saved: {error}", placed.name))
            }
            Some(result) => saved.push((Arc::as_ptr(&placed.binary), result.context(|| store.failure())?)),
            None => {}
        }
    }
    let changed = writer.update(&seen.identity, |snapshot| {
        let indexes: FxHashMap<_, _> =
            saved.into_iter().map(|(binary, saved)| (binary, snapshot.index_of(saved))).collect();
        // Labels follow from the addresses, and a JIT's ranges change all the time and say nothing.
        let kept = regions.iter().filter(|Region { outcome, .. }| match outcome {
            Ok(placed) => indexes.contains_key(&Arc::as_ptr(&placed.binary)),
            Err(miss) => miss.reason != Reason::Anonymous,
        });
        let regions = kept.map(|region| region.with_binary(|placed| Ok(indexes[&Arc::as_ptr(&placed.binary)])));
        snapshot.history.add(seen.look, regions.collect(), remapped && seen.identity.leader.is_none());
    });
    if let Some(sentry) = seen.identity.sentry {
        writer.add_stub(sentry, seen.identity.id.pid).context(|| store.failure())?;
    }
    changed.context(|| store.failure())
}
