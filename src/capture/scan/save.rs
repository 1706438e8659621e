//! Saves a scan in the store: the process's snapshot, and a copy of each of its binaries.

use super::ProcessScan;
use crate::base::error::{Context, Result, invalid, is_caused_by_target};
use crate::base::log;
use crate::base::proof::Proof;
use crate::base::reason::Reason;
use crate::capture::env::Env;
use crate::resolve::snapshot::{Identity, Region};
use crate::store::StoreWriter;
use crate::store::snapshot::SavedBinary;
use crate::symbols::Binary;
use crate::symbols::elf::Elf;
use crate::symbols::mapped_binary::MappedBinary;
use crate::symbols::mapped_binary::distinct;
use crate::sys::blob::FileChange;
use rustc_hash::{FxHashMap, FxHashSet};
use std::io;
use std::ops::Range;
use std::sync::Arc;

/// Whether the copy in the store has the bytes that the file had at the scan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fidelity {
    Same,
    Doubtful,
    Different,
}

/// A binary is copied some time after its scan, when the process may have unloaded it. `cp -p` may then overwrite it,
/// which shows no more in the inode than a rename or a new link does. A build ID tells them apart.
///
/// `has_same_build_id` is `None` for a file that had none at the scan.
fn fidelity(change: FileChange, has_same_build_id: Option<bool>) -> Fidelity {
    match (change, has_same_build_id) {
        (FileChange::Rewritten, _) | (_, Some(false)) => Fidelity::Different,
        (FileChange::Touched, None) => Fidelity::Doubtful,
        _ => Fidelity::Same,
    }
}

/// Checks a file that has just been copied.
fn check_copy(elf: &Elf) -> Fidelity {
    let change = elf.blob.change();
    if change == FileChange::None {
        return Fidelity::Same;
    }
    let build_id_now = Elf::parse(elf.blob.clone())
        .ok()
        .and_then(|now| now.build_id);
    fidelity(change, elf.build_id.map(|id| build_id_now == Some(id)))
}

fn put(
    writer: &StoreWriter<'_>,
    binary: &Binary,
    elf: &Elf,
) -> io::Result<(SavedBinary, Fidelity)> {
    let file = writer.put(&elf.blob)?;
    let fidelity = check_copy(elf);
    if fidelity == Fidelity::Different {
        return Err(invalid("the file changed while it was read"));
    }
    let put_all = |files: &[Elf]| -> io::Result<Vec<_>> {
        files.iter().map(|file| writer.put(&file.blob)).collect()
    };
    let debug = binary.debug();
    let saved = SavedBinary {
        file,
        debug: put_all(&debug.files)?,
        supplement: put_all(debug.supplement.as_slice())?.pop(),
        split: put_all(&debug.split)?,
        perf_finds_debug: debug.perf_finds,
        packaging: binary.packaging(),
    };
    Ok((saved, fidelity))
}

/// The copies of a scan's binaries. Each goes by the address of the binary that it was made of.
#[derive(Default)]
struct Copies {
    saved: Vec<(*const Binary, SavedBinary)>,
    doubtful: FxHashSet<*const Binary>,
}

fn copy_binaries(writer: &StoreWriter<'_>, binaries: &[&MappedBinary]) -> io::Result<Copies> {
    let mut copies = Copies::default();
    for code in binaries {
        let Some(elf) = code.elf() else {
            continue;
        };
        match put(writer, &code.binary, elf) {
            Ok((saved, fidelity)) => {
                copies.saved.push((Arc::as_ptr(&code.binary), saved));
                if fidelity == Fidelity::Doubtful {
                    copies.doubtful.insert(Arc::as_ptr(&code.binary));
                }
            }
            Err(error) if is_caused_by_target(&error) => {
                log::warn(format!("{} is not saved: {error}", code.name));
            }
            Err(error) => return Err(error),
        }
    }
    Ok(copies)
}

/// A region as a snapshot has it, with an index in the place of its binary.
///
/// It is `None` for gVisor's labels, which follow from the addresses, and for a JIT's ranges, which change all the
/// time and say nothing.
fn as_saved<I: Copy>(
    region: &Region,
    indexes: &FxHashMap<*const Binary, I>,
    doubtful: &FxHashSet<*const Binary>,
) -> Option<Region<I>> {
    let outcome = match &region.outcome {
        Ok(code) => {
            let binary = Arc::as_ptr(&code.binary);
            let mut saved = code.with_binary(*indexes.get(&binary)?);
            if doubtful.contains(&binary) {
                saved.proof = saved.proof.max(Proof::Likely);
            }
            Ok(saved)
        }
        Err(miss) if miss.reason == Reason::Anonymous => return None,
        Err(miss) => Err(miss.clone()),
    };
    let mapping = region.mapping.clone();
    Some(Region { mapping, outcome })
}

/// Notes that the process mapped no file in this time.
pub(crate) fn save_quiet(env: &Env, process: &Identity, time: Range<i64>) -> Result<bool> {
    let store = env.store()?;
    let Some(writer) = store.writer_with_room(&store.need_for_snapshot(process, []))? else {
        return Ok(false);
    };
    let changed = writer.update(process, |stored| {
        stored.snapshot.was_quiet(time.start, time.end)
    });
    changed.context(|| store.failure())
}

/// Adds a scan to its process's snapshot, and says whether that changed.
///
/// A scan that shows nothing new is dropped unless `time_matters`, as it does after the kernel has reported a mapping.
pub(crate) fn save(env: &Env, seen: &ProcessScan, time_matters: bool) -> Result<bool> {
    let store = env.store()?;
    // A systrap worker's regions are in its leader's snapshot.
    let is_worker = seen.identity.leader.is_some();
    let regions = if is_worker { &[] } else { &seen.regions[..] };
    let binaries = distinct(regions.iter().flat_map(|region| &region.outcome));
    let files = binaries.iter().flat_map(|code| code.binary.blobs());
    let Some(writer) = store.writer_with_room(&store.need_for_snapshot(&seen.identity, files))?
    else {
        return Ok(false);
    };
    let copies = copy_binaries(&writer, &binaries).context(|| store.failure())?;
    let changed = writer.update(&seen.identity, |stored| {
        // A partial scan is worth having only as the first of its program, which ties the process to a recording.
        let last = stored.snapshot.scans.last();
        if seen.is_partial && last.is_some_and(|last| last.vdso_base == seen.scan.vdso_base) {
            return;
        }
        let mut indexes = FxHashMap::default();
        for (binary, saved) in copies.saved {
            indexes.insert(binary, stored.index_of(saved));
        }
        let regions = regions
            .iter()
            .filter_map(|region| as_saved(region, &indexes, &copies.doubtful))
            .collect();
        stored
            .snapshot
            .add(seen.scan, regions, time_matters && !is_worker);
    });
    if let Some(sentry) = seen.identity.sentry {
        writer
            .add_stub(sentry, seen.identity.id.pid)
            .context(|| store.failure())?;
    }
    changed.context(|| store.failure())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::blob::Blob;
    use std::fs;
    use std::os::unix::fs::FileExt;

    #[test]
    fn only_a_build_id_tells_a_rename_from_a_backdated_rewrite() {
        use FileChange::{Deleted, Rewritten, Touched};
        for (change, has_same_build_id, expected) in [
            (Deleted, None, Fidelity::Same),
            (Touched, Some(true), Fidelity::Same),
            (Touched, None, Fidelity::Doubtful),
            (Touched, Some(false), Fidelity::Different),
            (Deleted, Some(false), Fidelity::Different),
            (Rewritten, Some(true), Fidelity::Different),
        ] {
            assert_eq!(fidelity(change, has_same_build_id), expected, "{change:?}");
        }
    }

    #[test]
    fn a_file_that_is_overwritten_and_backdated_after_its_scan_is_not_saved() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::copy("/bin/sh", file.path()).unwrap();
        let scanned = Elf::parse(Blob::from_file(file.reopen().unwrap()).unwrap()).unwrap();
        assert_eq!(check_copy(&scanned), Fidelity::Same);

        // A file's times are only good to a tick.
        std::thread::sleep(std::time::Duration::from_millis(20));
        let modified = file.as_file().metadata().unwrap().modified().unwrap();
        let other_program = fs::read("/bin/true").unwrap();
        file.as_file().write_all_at(&other_program, 0).unwrap();
        file.as_file().set_modified(modified).unwrap();
        assert_eq!(check_copy(&scanned), Fidelity::Different);
    }
}
