//! Finds the symbol file that an earlier run has made for a binary.
//!
//! Making a large program's takes longer than all the rest of an `inject`. An entry's ID follows from
//! its content, so the store remembers which ID came of which inputs.

use crate::base::id::{BuildId, Digest};
use crate::base::log;
use crate::capture::env::Env;
use crate::store::Store;
use crate::store::perf_cache::{CacheEntry, PerfCache};
use crate::symbols::elf::write::SymbolFile;
use crate::symbols::mapped_binary::MappedBinary;
use std::io;

/// The symbol file for `code`: an intact one from an earlier run, or else the result of `make`.
/// `unwinds` says whether that has the unwind tables.
pub(super) fn reuse_or_make(
    env: &Env,
    cache: &PerfCache,
    code: &MappedBinary,
    unwinds: bool,
    make: impl FnOnce() -> io::Result<SymbolFile>,
) -> io::Result<SymbolFile> {
    let (Some(key), Ok(store)) = (key_of(env, code, unwinds), env.store()) else {
        return make();
    };
    if let Some(id) = store.entry_id(key)
        && let Some(entry) = CacheEntry::read(id, |name| cache.open(id, name).ok())
    {
        log::debug(format!(
            "{}: its symbol file is in perf's cache already",
            code.name
        ));
        return Ok(entry.symbols);
    }
    let file = make()?;
    remember(store, key, file.id);
    Ok(file)
}

/// A hash of all that decides the symbol file, if the store knows the binary's files.
fn key_of(env: &Env, code: &MappedBinary, unwinds: bool) -> Option<Digest> {
    let mut inputs = env.table_key(&code.binary)?.0.to_vec();
    inputs.extend([u8::from(code.is_proven()), u8::from(unwinds)]);
    inputs.extend_from_slice(&code.name.base());
    Some(Digest::of(&inputs))
}

/// The ID is only a shortcut, so a store that cannot be written to is no failure.
fn remember(store: &Store, key: Digest, id: BuildId) {
    if let Ok(writer) = store.writer() {
        _ = writer.put_entry_id(key, id);
    }
}
