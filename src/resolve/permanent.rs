//! The binaries that stay mapped until the next exec: the program, and the libraries that it needs.
//!
//! Any other library may be closed and opened again, with another file at its path by then.

use crate::base::text::Name;
use crate::symbols::Binary;
use crate::symbols::mapped_binary::{MappedBinary, distinct};
use rustc_hash::{FxHashMap, FxHashSet};
use std::sync::Arc;

/// The permanent ones among the binaries of one process.
pub(super) fn permanent_binaries<'a>(
    all: impl Iterator<Item = &'a MappedBinary>,
) -> FxHashSet<*const Binary> {
    let mut permanent = FxHashSet::default();
    let mut libraries = FxHashMap::<Name, Vec<&MappedBinary>>::default();
    let mut needed = Vec::new();
    for file in distinct(all) {
        let Some(elf) = file.elf() else { continue };
        if elf.is_program() {
            permanent.insert(Arc::as_ptr(&file.binary));
            needed.extend(elf.needed());
        } else {
            let name = elf.soname().unwrap_or_else(|| file.name.base());
            libraries.entry(name).or_default().push(file);
        }
    }
    while let Some(name) = needed.pop() {
        // Of two libraries with one name, either may have been opened later.
        if let Some([library]) = libraries.remove(&name.base()).as_deref()
            && let Some(elf) = library.elf()
        {
            permanent.insert(Arc::as_ptr(&library.binary));
            needed.extend(elf.needed());
        }
    }
    permanent
}
