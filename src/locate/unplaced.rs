//! Code with no usable file behind it, and the files that it may be from.

use super::Surroundings;
use crate::elf::Elf;
use crate::mapping::Mapping;
use crate::process::Process;
use crate::text::Name;
use std::io;

/// A file that unplaced code may be from.
#[derive(Clone)]
pub(crate) struct Offer {
    pub elf: Elf,
    /// The path to show.
    pub name: Name,
    pub place: String,
    /// Whether it lies inside a file that keeps changing.
    pub(super) embedded: bool,
    /// Whether the user named it.
    pub(super) named: bool,
}

impl Offer {
    pub(super) fn new(file: io::Result<crate::blob::Blob>, name: Name, place: String) -> Option<Self> {
        let elf =
            Elf::parse(file.ok()?).ok().filter(|elf| elf.has_code() && !crate::sys::fs::is_oversized(&elf.blob))?;
        Some(Self { elf, name, place, embedded: false, named: false })
    }
}

/// One page of unplaced code, in its process.
pub(crate) struct UnplacedPage<'a> {
    pub process: &'a Process,
    pub around: &'a Surroundings,
    pub mappings: &'a [Mapping],
    /// The mapping that starts with the page.
    pub mapping: &'a Mapping,
    /// All the code that is still unplaced, in address order.
    pub all: &'a [Mapping],
}
