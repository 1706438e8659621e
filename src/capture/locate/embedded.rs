//! Binaries that lie in one piece inside a larger file, such as a filesystem image.

use super::offer::Offer;
use super::unbacked::UnbackedPage;
use crate::base::addr::PAGE;
use crate::base::limits;
use crate::base::mapping::{Backing, DELETED, Mapping};
use crate::base::reason::Attempt;
use crate::base::text::Name;
use crate::proc::Process;
use crate::symbols::elf::symtab::Symtab;
use crate::symbols::elf::{Elf, MAGIC};
use crate::sys::blob::Blob;
use object::elf::{SHT_DYNSYM, SHT_SYMTAB};

/// The binary at the start of `bytes`, which are part of a larger file, if all of it is there.
pub(super) fn whole_binary(bytes: Blob, place: String) -> Option<Offer> {
    let mut offer = Offer::new(Ok(bytes), Name::default(), place)?;
    if !offer.elf.whole || offer.elf.section(".text").is_none() {
        return None;
    }
    offer.is_embedded = true;
    Some(offer)
}

fn has_header_at(image: &Blob, offset: u64) -> bool {
    let mut magic = [0; 4];
    image.read_into(offset, &mut magic).is_ok() && magic == *MAGIC
}

/// Opens the file behind `mapping`, which is the whole mapping that the page is in.
fn open_image(page: &UnbackedPage<'_>, mapping: &Mapping) -> Option<Blob> {
    if let Ok(image) = page.process.open_link(Process::mapping_link(mapping.span)) {
        return Some(image);
    }
    let descriptors = page.around.descriptors();
    let held = descriptors.iter().find(|open| open.path == mapping.name)?;
    held.open().ok()
}

/// The offset of the last ELF header before the code of `mapping`. An image may have gigabytes, so
/// how far back to look follows from the size of the code.
fn closest_header(image: &Blob, mapping: &Mapping) -> Option<u64> {
    let reach = mapping.span.len().saturating_mul(2);
    let reach = reach.clamp(4 << 20, 256 << 20).min(mapping.offset.0);
    for back in (0..=reach).step_by(PAGE as usize) {
        let offset = mapping.offset.0 - back;
        if has_header_at(image, offset) {
            return Some(offset);
        }
    }
    None
}

/// The binaries that start near the page in its own file.
pub(super) fn offers(page: &UnbackedPage<'_>) -> Vec<Offer> {
    let mapping = page.mapping;
    // In gVisor's pool, what follows a header need not be the rest of its file. `scattered` reads those files.
    if matches!(mapping.backing(), Backing::Anonymous | Backing::Pool) {
        return Vec::new();
    }
    let index = page
        .mappings
        .partition_point(|other| other.span.end <= mapping.span.start);
    let (below, rest) = page.mappings.split_at(index);
    let Some(image) = rest.first().and_then(|whole| open_image(page, whole)) else {
        return Vec::new();
    };

    // The header lies shortly before the code in the file, or else it is mapped just below the code.
    let mut starts = Vec::from_iter(closest_header(&image, mapping));
    for other in below.iter().rev().take(16) {
        if other.inode == mapping.inode && has_header_at(&image, other.offset.0) {
            starts.push(other.offset.0);
        }
    }
    let image_name = mapping.name.without_suffix(DELETED).base();
    let mut offers = Vec::new();
    for start in starts {
        let place = format!("offset {start:#x} of {image_name}");
        offers.extend(whole_binary(image.slice(start, limits::IN_MEMORY), place));
    }
    offers
}

/// Whether its symbol tables are real ones, and not other data that lies where they should be.
fn is_sound(elf: &Elf) -> bool {
    for kind in [SHT_SYMTAB, SHT_DYNSYM] {
        if let Some(section) = elf.section_of_kind(kind)
            && !Symtab::read(elf, section).is_ok_and(|table| table.is_sound())
        {
            return false;
        }
    }
    elf.whole
}

/// What to call a binary whose path is known only inside the sandbox.
fn name_for(elf: &Elf) -> Name {
    if let Some(soname) = elf.soname() {
        return Name::new([b"/", &*soname.base()].concat());
    }
    let id = match elf.build_id {
        Some(id) => id.to_string(),
        None => match elf.blob.digest() {
            Ok(digest) => digest.to_string(),
            Err(_) => String::new(),
        },
    };
    Name::new(format!("/guest-binary-{id:.8}"))
}

/// Copies the binary out of the larger file, which may change, and gives it a name.
pub(super) fn recover(mut offer: Offer) -> Result<Offer, Attempt> {
    let bytes = offer.elf.blob.read(0, offer.elf.blob.len());
    match bytes.map(Blob::from_bytes).and_then(Elf::parse) {
        Ok(copy) if is_sound(&copy) => {
            offer.name = name_for(&copy);
            offer.elf = copy;
            Ok(offer)
        }
        _ => Err(Attempt {
            place: offer.place,
            result: format!(
                "a binary with {} starts there, but its symbol table lies elsewhere",
                offer.elf.identity()
            ),
        }),
    }
}
