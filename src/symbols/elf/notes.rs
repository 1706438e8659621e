//! Finds the build ID among ELF notes.

use super::Elf;
use super::headers::{Section, Segment};
use super::raw::{Elf64, ElfClass};
use crate::base::id::BuildId;
use object::read::elf::NoteIterator;
use object::{Endianness, elf};

const MAX_NOTE_SECTIONS: usize = 64;
/// How many bytes of one section or segment are searched.
const MAX_NOTES_SIZE: u64 = 64 << 10;

/// The build ID in the file's note sections, or else in its note segments.
pub(super) fn build_id<H: ElfClass>(file: &Elf) -> Option<BuildId> {
    let sections = file
        .sections
        .iter()
        .filter(|section| section.kind == elf::SHT_NOTE);
    let segments = file
        .segments
        .iter()
        .filter(|segment| segment.kind == elf::PT_NOTE);
    let places = sections
        .take(MAX_NOTE_SECTIONS)
        .map(Section::in_file)
        .chain(segments.map(Segment::in_file));
    for place in places {
        if let Ok(notes) = file
            .blob
            .read(place.start.0, place.len().min(MAX_NOTES_SIZE))
            && let Some(id) = find_build_id::<H>(&notes, file.endian)
        {
            return Some(id);
        }
    }
    None
}

/// The build ID among bare notes of this machine, such as the kernel's.
pub(crate) fn build_id_in_notes(notes: &[u8]) -> Option<BuildId> {
    find_build_id::<Elf64>(notes, Endianness::default())
}

fn find_build_id<H: ElfClass>(notes: &[u8], endian: Endianness) -> Option<BuildId> {
    let mut notes = NoteIterator::<H>::new(endian, Default::default(), notes).ok()?;
    while let Ok(Some(note)) = notes.next() {
        if note.name() == elf::ELF_NOTE_GNU && note.n_type(endian) == elf::NT_GNU_BUILD_ID {
            return BuildId::new(note.desc());
        }
    }
    None
}
