//! The sections that may go anywhere in a file that we write.

use crate::symbols::elf::{Elf, Section};
use crate::sys::blob::Blob;
use object::elf;

/// The name of the dwz supplement, beside the symbol file.
pub(crate) const SUPPLEMENT: &str = "dwz";
const SUPPLEMENT_LINK: &str = ".gnu_debugaltlink";
const MAX_COPIED_SECTIONS: usize = 64;

/// A section that is not loaded.
#[derive(Clone)]
pub(crate) struct ExtraSection {
    pub name: String,
    pub(super) kind: elf::SectionType,
    pub(super) flags: u64,
    pub(super) bytes: Blob,
}

impl ExtraSection {
    pub fn new(name: &str, bytes: Vec<u8>) -> Self {
        Self::of_kind(name, elf::SHT_PROGBITS, bytes)
    }

    pub(super) fn of_kind(name: &str, kind: elf::SectionType, bytes: Vec<u8>) -> Self {
        Self {
            name: name.into(),
            kind,
            flags: 0,
            bytes: Blob::from_bytes(bytes),
        }
    }

    /// The wanted sections of `file` as they are stored, which may be compressed.
    pub(in crate::symbols::elf) fn copies(
        file: &Elf,
        is_wanted: impl Fn(&Section) -> bool,
    ) -> Vec<Self> {
        file.sections
            .iter()
            .filter(|section| section.has_bytes() && is_wanted(section))
            .take(MAX_COPIED_SECTIONS)
            .map(|section| Self::copy(file, section))
            .collect()
    }

    fn copy(file: &Elf, section: &Section) -> Self {
        let kind = match section.kind {
            elf::SHT_NOTE => elf::SHT_NOTE,
            _ => elf::SHT_PROGBITS,
        };
        Self {
            name: section.name.clone(),
            kind,
            flags: section.flags & !elf::SHF_ALLOC.0,
            bytes: file.blob.slice(section.offset.0, section.size),
        }
    }

    /// The DWARF sections of `file`.
    pub fn dwarf_of(file: &Elf) -> Vec<Self> {
        let mut parts = Self::copies(file, |section| {
            section.has_dwarf_name() && section.name != ".debug_gdb_scripts"
        });
        // The target chose the path in the original link, and it means nothing on the host.
        if file.section(SUPPLEMENT_LINK).is_some()
            && let Some((_, id)) = file.supplement_link()
        {
            let link = [SUPPLEMENT.as_bytes(), b"\0", &id].concat();
            parts.push(Self::new(SUPPLEMENT_LINK, link));
        }
        parts
    }
}
