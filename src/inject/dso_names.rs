//! The names under which perf keeps binaries apart.

use crate::base::id::BuildId;
use crate::base::id::Digest;
use crate::base::text::Name;
use crate::perfdata::record::FileId;
use crate::symbols::Binary;
use crate::symbols::mapped_binary::MappedBinary;
use rustc_hash::FxHashMap;
use rustc_hash::FxHashSet;
use std::sync::Arc;

/// The binary that a base name stands for.
struct BaseOwner {
    binary: OwningBinary,
    /// Marked names must not be added to plain ones, so those of one binary count as two.
    is_proven: bool,
}

enum OwningBinary {
    Open(Arc<Binary>),
    /// Its processes have ended, so only the hash of its file is kept.
    Closed(Option<Digest>),
}

impl OwningBinary {
    fn is_copy_of(&self, other: &Binary) -> bool {
        match self {
            Self::Open(binary) => binary.is_copy_of(other),
            Self::Closed(digest) => digest.is_some() && *digest == digest_of(other),
        }
    }
}

fn digest_of(binary: &Binary) -> Option<Digest> {
    binary.elf()?.blob.digest().ok()
}

#[derive(Default)]
pub(crate) struct DsoNames {
    /// The file that each name stands for. perf 6.x keeps one binary for each name, and 7.x lets a
    /// record without a build ID inherit that of another with its name.
    owners: FxHashMap<Name, FileId>,
    /// `perf report` and `perf top` tell libraries apart by the last part of their names alone. If two have the same,
    /// they add up their functions at one address under the name of either.
    bases: FxHashMap<Name, BaseOwner>,
}

impl DsoNames {
    /// Notes a record that stays as it is.
    pub fn reserve(&mut self, name: &Name, file: FileId) {
        self.owners
            .entry(name.clone())
            .or_insert(file.without_generation());
    }

    /// Takes `name` for one of our entries, and says whether it was free for that.
    fn claim(&mut self, name: &Name, entry: BuildId) -> bool {
        let file = FileId::Build(entry);
        *self.owners.entry(name.clone()).or_insert(file) == file
    }

    /// Takes the last part of `name` for a binary, and says whether it was free for that.
    pub fn claim_base(&mut self, name: &Name, code: &MappedBinary) -> bool {
        let owner = self.bases.entry(name.base()).or_insert_with(|| BaseOwner {
            binary: OwningBinary::Open(code.binary.clone()),
            is_proven: code.is_proven(),
        });
        owner.is_proven == code.is_proven() && owner.binary.is_copy_of(&code.binary)
    }

    /// Closes the file of each binary that is not `in_use`.
    pub fn release(&mut self, in_use: &FxHashSet<*const Binary>) {
        for owner in self.bases.values_mut() {
            if let OwningBinary::Open(binary) = &owner.binary
                && binary.elf().is_some()
                && !in_use.contains(&Arc::as_ptr(binary))
            {
                owner.binary = OwningBinary::Closed(digest_of(binary));
            }
        }
    }

    /// Whether one of our entries has the name of this other file.
    pub fn is_taken(&self, name: &Name, file: FileId) -> bool {
        match self.owners.get(name) {
            Some(&FileId::Build(owner)) => owner.is_derived() && file != FileId::Build(owner),
            _ => false,
        }
    }

    /// `wanted`, with a tag if another file goes by that.
    pub fn unique(&mut self, wanted: &str, entry: BuildId) -> Name {
        let name = Name::new(wanted);
        if self.claim(&name, entry) {
            name
        } else {
            Name::new(format!("{wanted}{}", entry.tag()))
        }
    }

    /// A second name for a file that perf reads at `path`, such as `/lib/./libc.so.6`. It leads to the same file, so
    /// unwinders and other tools find that without our cache.
    pub fn second_path(&mut self, path: &Name, entry: BuildId) -> Name {
        let base = path.base();
        let mut directory = path[..path.len() - base.len()].to_vec();
        loop {
            directory.extend(b"./");
            let name = Name::new([&directory[..], &base].concat());
            if self.claim(&name, entry) {
                return name;
            }
        }
    }

    /// The binary's own path if no other file goes by it, and else one like it. `is_shadowed` is
    /// whether the host has an unrelated file there, which breaks perf 7's unwinding.
    pub fn name(&mut self, code: &MappedBinary, entry: BuildId, is_shadowed: bool) -> Name {
        let path = if code.name.starts_with(b"/") {
            code.name.clone()
        } else {
            Name::new([b"/", &code.name[..]].concat())
        };
        if !self.claim_base(&path, code) {
            return Name::new([&path, entry.tag().as_bytes()].concat());
        }
        if !is_shadowed && self.claim(&path, entry) {
            return path;
        }
        let directory = format!("/perfmap-gen/{}", entry.tag().trim_start_matches('#'));
        Name::new([directory.as_bytes(), &path].concat())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(byte: u8) -> BuildId {
        BuildId::new(&[byte; 20]).unwrap()
    }

    #[test]
    fn two_entries_never_get_one_name() {
        let mut dso_names = DsoNames::default();
        assert_eq!(dso_names.unique("[JIT]", entry(1)), Name::new("[JIT]"));
        assert_eq!(dso_names.unique("[JIT]", entry(1)), Name::new("[JIT]"));
        let tagged = Name::new(format!("[JIT]{}", entry(2).tag()));
        assert_eq!(dso_names.unique("[JIT]", entry(2)), tagged);
    }

    #[test]
    fn each_second_path_leads_to_the_same_file() {
        let mut dso_names = DsoNames::default();
        let libc = Name::new("/lib/libc.so");
        for (byte, expected) in [
            (1, "/lib/./libc.so"),
            (2, "/lib/././libc.so"),
            (1, "/lib/./libc.so"),
        ] {
            assert_eq!(
                dso_names.second_path(&libc, entry(byte)),
                Name::new(expected)
            );
        }
    }
}
