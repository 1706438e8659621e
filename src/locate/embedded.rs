//! Binaries that lie inside a larger file: gVisor's memory or filestore, or a filesystem image.

use super::Surroundings;
use super::unplaced::{Offer, UnplacedPage};
use crate::addr::PAGE;
use crate::blob::Blob;
use crate::elf::symtab::Symtab;
use crate::elf::{Elf, MAGIC};
use crate::limits;
use crate::mapping::{Backing, DELETED};
use crate::process::Process;
use crate::reason::Attempt;
use crate::sys::fs;
use crate::text::Name;
use object::elf::{SHT_DYNSYM, SHT_SYMTAB};

fn offer(container: &Blob, name: &Name, offset: u64) -> Option<Offer> {
    let mut magic = [0; 4];
    container.read_into(offset, &mut magic).ok().filter(|()| magic == *MAGIC)?;
    let place = format!("offset {offset:#x} of {}", name.without_suffix(DELETED).base());
    let mut offer = Offer::new(Ok(container.slice(offset, limits::IN_MEMORY)), Name::default(), place)?;
    offer.embedded = true;
    Some(offer)
}

/// The ELF headers near the page in its own file.
pub(super) fn offers<'a>(page: &'a UnplacedPage<'a>) -> impl Iterator<Item = Offer> + 'a {
    let UnplacedPage { process, around, mappings, mapping, .. } = *page;
    let index = mappings.partition_point(|other| other.span.end <= mapping.span.start);
    let whole = mappings.get(index).filter(|_| mapping.backing() != Backing::Anonymous);
    let held = || around.descriptors().iter().find(|open| open.path == mapping.name)?.open().ok();
    let container = whole.and_then(|whole| process.open_link(Process::mapping_link(whole.span)).ok().or_else(held));
    let nearby = container.into_iter().flat_map(move |container| {
        // The header is mapped just below the code, or else lies shortly before it in the file.
        // The pool may be gigabytes, so how far back to look follows from the size of the code.
        let below = mappings[..index]
            .iter()
            .rev()
            .take(16)
            .filter(|other| other.inode == mapping.inode)
            .map(|other| other.offset.0);
        let reach = (2 * mapping.span.len()).clamp(4 << 20, 256 << 20).min(mapping.offset.0);
        let mut before = (0..=reach).step_by(PAGE as usize).map(|back| mapping.offset.0 - back);
        let closest = before.find_map(|offset| offer(&container, &mapping.name, offset));
        closest.into_iter().chain(below.filter_map(move |offset| offer(&container, &mapping.name, offset)))
    });
    nearby.filter(is_whole)
}

/// Loading a program leaves copies of single pages behind; only a whole file is worth a choice.
fn is_whole(offer: &Offer) -> bool {
    offer.elf.whole && offer.elf.section(".text").is_some()
}

/// The sandbox's filestores and then its memory, each with the offsets of its first pages that hold data.
pub(super) fn pools(around: &Surroundings) -> impl Iterator<Item = (Blob, &Name, Vec<u64>)> {
    let mut pools: Vec<_> =
        around.descriptors().iter().filter(|open| Backing::of(&open.path) == Backing::Pool).collect();
    pools.sort_by_key(|open| open.path.starts_with(b"/memfd:"));
    pools.into_iter().filter_map(|open| {
        let pool = open.open().ok()?;
        let file = pool.file()?;
        let pages =
            fs::data_ranges(&file).flat_map(|range| range.step_by(PAGE as usize)).take(limits::POOL_PAGES).collect();
        Some((pool, &open.path, pages))
    })
}

/// The ELF files that start anywhere in those. A small program is never mapped from there.
pub(super) fn stored(around: &Surroundings) -> &[Offer] {
    let in_pool = |(pool, name, pages): (Blob, &Name, Vec<u64>)| -> Vec<_> {
        pages.into_iter().filter_map(|offset| offer(&pool, name, offset)).take(1024).filter(is_whole).collect()
    };
    around.stored.get_or_init(|| pools(around).flat_map(in_pool).collect())
}

/// Whether its symbol tables are real ones, and not other data that lies where they should be.
pub(super) fn is_sound(elf: &Elf) -> bool {
    let mut tables = [SHT_SYMTAB, SHT_DYNSYM].into_iter().filter_map(|kind| elf.section_of_kind(kind));
    elf.whole && tables.all(|table| Symtab::read(elf, table).is_ok_and(|table| table.is_sound()))
}

/// Copies the binary out, if all of it is there in one piece.
pub(super) fn recover(offer: Offer) -> Result<Offer, Attempt> {
    let copy = offer.elf.blob.read(0, offer.elf.blob.len()).and_then(|bytes| Elf::parse(Blob::from_bytes(bytes)));
    let Some(elf) = copy.ok().filter(is_sound) else {
        let result =
            format!("a binary with {} starts there, but its symbol table lies elsewhere", offer.elf.identity());
        return Err(Attempt { place: offer.place, result });
    };
    // Its path is known only inside the sandbox.
    let id = elf
        .build_id
        .map(|id| id.to_string())
        .or(elf.blob.digest().ok().map(|digest| digest.to_string()))
        .unwrap_or_default();
    let base = elf.soname().unwrap_or_else(|| Name::new(format!("guest-binary-{id:.8}"))).base();
    let mut offer = offer;
    (offer.name, offer.elf) = (Name::new([b"/", &*base].concat()), elf);
    Ok(offer)
}
