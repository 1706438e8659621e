//! The binaries that stay mapped until the next exec: the program, and the libraries that it needs.
//!
//! Any other library may be closed and opened again, with another file at its path by then.

use crate::base::addr::ProcessAddr;
use crate::base::text::Name;
use crate::symbols::Binary;
use crate::symbols::mapped_binary::MappedBinary;
use rustc_hash::{FxHashMap, FxHashSet};
use std::sync::Arc;

/// One binary at one place in a process. Its bytes alone do not say enough, since a copy of a library that the program
/// needs may be opened and closed like any other.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Load {
    binary: *const Binary,
    /// What was added to the addresses as they were linked.
    bias: Option<u64>,
}

impl Load {
    /// `code` is what a mapping has from `start` on.
    pub fn of(start: ProcessAddr, code: &MappedBinary) -> Self {
        let mut bias = None;
        // No program is opened as a library. One that maps its own text a second time, as Node does, keeps that.
        if code.elf().is_some_and(|elf| !elf.is_program()) {
            bias = code.addr(0).map(|linked| start.0.wrapping_sub(linked.0));
        }
        Self {
            binary: Arc::as_ptr(&code.binary),
            bias,
        }
    }
}

/// The permanent ones among the mappings of one process, each of which is given with its start.
pub(super) fn permanent_loads<'a>(
    all: impl Iterator<Item = (ProcessAddr, &'a MappedBinary)>,
) -> FxHashSet<Load> {
    let mut seen = FxHashSet::default();
    let mut permanent = FxHashSet::default();
    let mut libraries = FxHashMap::<Name, Vec<(Load, &MappedBinary)>>::default();
    let mut needed = Vec::new();
    for (start, file) in all {
        let load = Load::of(start, file);
        let Some(elf) = file.elf() else { continue };
        if !seen.insert(load) {
            continue;
        }
        if elf.is_program() {
            permanent.insert(load);
            needed.extend(elf.needed());
        } else {
            let name = elf.soname().unwrap_or_else(|| file.name.base());
            libraries.entry(name).or_default().push((load, file));
        }
    }
    while let Some(name) = needed.pop() {
        // Of two libraries with one name, either may have been opened later.
        if let Some([(load, library)]) = libraries.remove(&name.base()).as_deref()
            && let Some(elf) = library.elf()
        {
            permanent.insert(*load);
            needed.extend(elf.needed());
        }
    }
    permanent
}
