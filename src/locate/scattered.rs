//! A binary that a guest wrote to a memory overlay, where it lies in several pieces.
//!
//! The stub's own mappings give its header and its code. Its end, with the symbols, is found by its section table.

use super::embedded;
use super::unplaced::{Offer, UnplacedPage};
use crate::addr::{Address, FileOffset, PAGE, ProcessAddr, Span, overlapping};
use crate::blob::{self, Blob};
use crate::elf::Elf;
use crate::elf::compare::header_at;
use crate::limits;
use crate::mapping::Backing;
use crate::perfdata::Fields;
use crate::text::Name;
use object::elf::{PF_W, SHT_SYMTAB};

const SECTION_HEADER: u64 = 64;

/// Whether `bytes` can start the section table of the binary with this header: a null entry, then one in a segment.
fn is_table(bytes: &[u8], header: &Elf) -> bool {
    let word = |at| Fields(bytes).at(at).u64().unwrap_or(0);
    let (addr, offset) = (word(80), FileOffset(word(88)));
    (0..8).all(|index| word(8 * index) == 0)
        && word(64) >> 32 != 0
        && header.loads().any(|load| load.in_file().contains(offset) && load.addr_of(offset).0 == addr)
}

/// The file as far as the stub has it mapped. What it has not touched yet most likely follows what it has.
fn front(page: &UnplacedPage<'_>, header: &Elf, bias: u64, pool: &Blob) -> Option<Vec<u8>> {
    let constant = || header.loads().filter(|load| load.flags.0 & PF_W.0 == 0);
    let mut bytes =
        blob::buffer(constant().map(|load| load.in_file().end.0).max().filter(|&end| end <= limits::SUSPECT_FILE)?)
            .ok()?;
    for load in constant().take(8) {
        let span = Span::sized(ProcessAddr(load.addr.0).plus(bias), load.file_size);
        let mapped = overlapping(page.mappings, span, |mapping| mapping.span);
        for (index, mapping) in mapped.iter().enumerate() {
            let start = if index == 0 { span.start } else { mapping.span.start };
            let end = mapped.get(index + 1).map_or(span.end, |next| next.span.start);
            let into = bytes
                .get_mut(load.offset.plus(start.since(span.start)).0 as usize..)?
                .get_mut(..end.since(start) as usize)?;
            _ = pool.read_into(mapping.offset_at(start).0, into);
        }
    }
    Some(bytes)
}

pub(super) fn offer(page: &UnplacedPage<'_>) -> Option<Offer> {
    let read = |span| page.process.memory(span);
    let below = page.mappings.iter().rev().skip_while(|mapping| mapping.span.start > page.mapping.span.start);
    let mut starts =
        below.take(1024).filter(|mapping| mapping.backing() == Backing::Pool).map(|mapping| mapping.span.start);
    let (start, header) = starts.find_map(|start| Some((start, header_at(&read, start)?)))?;
    let bias = start.0.wrapping_sub(header.loads().next()?.addr.0 / PAGE * PAGE);
    header.code().find(|code| {
        code.in_memory().overlaps(Span::sized(crate::addr::ElfAddr(page.mapping.span.start.0.wrapping_sub(bias)), PAGE))
    })?;
    let head = read(Span::sized(start, 64)).ok().filter(|_| header.wide)?;
    let (table, count) =
        (Fields(&head).at(0x28).u64().filter(|&at| at <= limits::SUSPECT_FILE)?, Fields(&head).at(0x3c).u16()?);
    let (pool, _, pages) = embedded::pools(page.around).find(|(_, name, _)| **name == page.mapping.name)?;
    let front = Blob::from_bytes(front(page, &header, bias, &pool)?);
    let rest = (table + SECTION_HEADER * u64::from(count)).checked_sub(front.len())?;
    let tables = pages
        .into_iter()
        .map(|at| at + table % PAGE)
        .filter(|&at| pool.read(at, 2 * SECTION_HEADER).is_ok_and(|bytes| is_table(&bytes, &header)));
    let with_table = |at: u64| {
        // Its data may be in another piece, before which the pool may even end.
        let before = table.checked_sub(front.len())?;
        let missing = Blob::from_bytes(blob::buffer(before.saturating_sub(at)).ok()?);
        let back = pool.slice(at.saturating_sub(before), rest - missing.len());
        let elf = Elf::parse(Blob::join(vec![front.clone(), missing, back])).ok()?;
        let is_its_own = |text: &crate::elf::Section| {
            header.code().any(|code| code.in_file().covers(text.in_file()) && code.addr_of(text.offset) == text.addr)
        };
        (elf.section(".text").is_some_and(is_its_own) && embedded::is_sound(&elf)).then_some(elf)
    };
    let found: Vec<_> = tables.take(64).filter_map(with_table).collect();
    // Nothing ties an end to this file but its layout, so another build with the same layout leaves it open.
    let symbols =
        |elf: &Elf| [elf.section_of_kind(SHT_SYMTAB).and_then(|table| elf.data(table).ok()), elf.data_of(".strtab")];
    let first = found.first().filter(|first| found.iter().all(|other| symbols(other) == symbols(first)))?;
    let mut offer = Offer::new(Ok(first.blob.clone()), Name::default(), "pieces of the sandbox's memory".into())?;
    offer.embedded = true;
    Some(offer)
}
