//! The debug files that an earlier scan of a process was given, as with `--binary` or `--debug-dir`.

use super::ProcessScan;
use crate::capture::env::Env;
use crate::store::snapshot::SavedBinary;
use crate::symbols::mapped_binary::MappedBinary;

/// Gives each binary the debug files that the process's snapshot has for it, if those are more than it has. A map that is
/// made from the scan then has all the names of the one that it replaces.
pub(crate) fn add_saved_debug_files(env: &Env, scan: &mut ProcessScan) {
    let Ok(store) = env.store() else { return };
    let Ok(mut stored) = store.snapshot(&scan.identity) else {
        return;
    };
    stored.binaries.retain(|saved| !saved.debug.is_empty());
    stored.binaries.sort_by_key(|saved| saved.debug.len());
    for region in &mut scan.regions {
        if let Ok(code) = &mut region.outcome
            && let Some(saved) = stored
                .binaries
                .iter()
                .rfind(|saved| adds_to(env, saved, code))
            && let Some(elf) = code.elf()
        {
            let known = store.debug_files(saved);
            let packaging = saved.packaging.clone();
            code.binary = env
                .locator
                .saved_binary(elf.clone(), &code.name, known, packaging);
        }
    }
}

fn adds_to(env: &Env, saved: &SavedBinary, code: &MappedBinary) -> bool {
    let digest = code.elf().and_then(|elf| env.digest(&elf.blob).ok());
    digest == Some(saved.file) && saved.debug.len() > code.binary.debug().files.len()
}
