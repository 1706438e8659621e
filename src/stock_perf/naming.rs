//! The names under which perf keeps binaries apart.

use crate::id::BuildId;
use crate::perfdata::record::FileId;
use crate::placement::Placement;
use crate::symbols::Binary;
use crate::text::Name;
use rustc_hash::FxHashMap;
use std::sync::Arc;

#[derive(Default)]
pub(crate) struct Naming {
    /// The file that each name stands for. perf 6.x keeps one binary for each name, and 7.x lets a
    /// record without a build ID inherit that of another with its name.
    owners: FxHashMap<Name, FileId>,
    /// The binary that each last part of a name stands for. `perf report` and `perf top` tell
    /// libraries apart by that alone, and add up their functions at one address under the name of either.
    bases: FxHashMap<Name, Arc<Binary>>,
}

impl Naming {
    /// Notes a record that stays as it is.
    pub fn reserve(&mut self, name: &Name, file: FileId) {
        self.owners.entry(name.clone()).or_insert(file.without_generation());
    }

    /// Whether the last part of `name` is free for `binary`. If so, it is taken.
    pub fn claim_base(&mut self, name: &Name, binary: &Arc<Binary>) -> bool {
        self.bases.entry(name.base()).or_insert_with(|| binary.clone()).is_copy_of(binary)
    }

    /// Whether one of our entries has the name of this other file.
    pub fn is_taken(&self, name: &Name, file: FileId) -> bool {
        self.owners
            .get(name)
            .is_some_and(|&owner| owner != file && matches!(owner, FileId::Build(id) if id.is_derived()))
    }

    /// `wanted`, with a tag if another file goes by that.
    pub fn unique(&mut self, wanted: &str, entry: BuildId) -> Name {
        let is_free = *self.owners.entry(Name::new(wanted)).or_insert(FileId::Build(entry)) == FileId::Build(entry);
        Name::new(if is_free { wanted.into() } else { format!("{wanted}{}", entry.tag()) })
    }

    /// The binary's own path if no other file goes by it, and else one like it. `is_shadowed` is
    /// whether the host has an unrelated file there, which breaks perf 7's unwinding.
    pub fn name(&mut self, placed: &Placement, entry: BuildId, is_shadowed: bool) -> Name {
        let path = Name::new([if placed.name.starts_with(b"/") { &b""[..] } else { b"/" }, &placed.name].concat());
        if !self.claim_base(&path, &placed.binary) {
            return Name::new([&path, entry.tag().as_bytes()].concat());
        }
        if !is_shadowed && *self.owners.entry(path.clone()).or_insert(FileId::Build(entry)) == FileId::Build(entry) {
            return path;
        }
        Name::new([format!("/perfmap-gen/{}", &entry.tag()[1..]).as_bytes(), &path].concat())
    }
}
