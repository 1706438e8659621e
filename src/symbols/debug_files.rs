//! The other files that describe a binary.

use super::elf::Elf;

#[derive(Clone, Default)]
pub(crate) struct DebugFiles {
    /// Separate debug files and unstripped copies.
    pub files: Vec<Elf>,
    /// The dwz file that the DWARF refers to.
    pub supplement: Option<Elf>,
    /// `.dwp` and `.dwo` files.
    pub split: Vec<Elf>,
    /// Whether stock perf finds `files` by itself.
    pub perf_finds: bool,
}

impl DebugFiles {
    /// The file to read DWARF from: `binary` if it has any, or else the first debug file that does.
    pub fn with_dwarf<'a>(&'a self, binary: &'a Elf) -> Option<&'a Elf> {
        if binary.has_dwarf() {
            return Some(binary);
        }
        self.files.iter().find(|file| file.has_dwarf())
    }

    pub fn iter(&self) -> impl Iterator<Item = &Elf> {
        self.files.iter().chain(&self.supplement).chain(&self.split)
    }
}
