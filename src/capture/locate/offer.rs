//! A file that unbacked code may be from.

use super::verify;
use crate::base::text::Name;
use crate::symbols::elf::Elf;
use crate::sys::blob::Blob;
use std::io;

#[derive(Clone)]
pub(crate) struct Offer {
    pub elf: Elf,
    /// The path to show.
    pub name: Name,
    /// Where it was found, for messages.
    pub place: String,
    /// Whether it lies inside a file that keeps changing.
    pub(super) is_embedded: bool,
    /// Whether the user named it.
    pub(super) is_named: bool,
}

impl Offer {
    /// `None` if the file is not a usable binary.
    pub(super) fn new(opened: io::Result<Blob>, name: Name, place: String) -> Option<Self> {
        Some(Self {
            elf: verify::binary(opened).ok()?,
            name,
            place,
            is_embedded: false,
            is_named: false,
        })
    }
}
