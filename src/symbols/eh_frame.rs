//! Function bounds from unwind tables, which stripping leaves in place.

use super::source::{Function, Inputs, Source};
use crate::addr::{ElfAddr, Span};
use crate::elf::Elf;
use gimli::{BaseAddresses, CieOrFde, EhFrame, UnwindSection};

/// Sorted, and without overlaps.
pub(super) fn bounds(elf: &Elf) -> Vec<Span<ElfAddr>> {
    let Some(section) = elf.section(".eh_frame") else { return Vec::new() };
    let bytes = elf.data(section).unwrap_or_default();
    let mut frames = EhFrame::new(&bytes, super::dwarf::endian(elf));
    frames.set_address_size(elf.word_size() as u8);
    let bases = BaseAddresses::default().set_eh_frame(section.addr.0);
    let code: Vec<_> = elf.code().map(|segment| segment.in_memory()).collect();
    let (mut entries, mut found) = (frames.entries(&bases), Vec::new());
    let mut common = rustc_hash::FxHashMap::default();
    while let Ok(Some(entry)) = entries.next() {
        let CieOrFde::Fde(partial) = entry else { continue };
        let entry = partial
            .parse(|frames, bases, at| common.entry(at.0).or_insert_with(|| frames.cie_from_offset(bases, at)).clone());
        let span = entry.map(|entry| Span::sized(ElfAddr(entry.initial_address()), entry.len()));
        found.extend(span.ok().filter(|span| !span.is_empty() && code.iter().any(|code| code.covers(*span))));
    }
    found.sort_unstable();
    found.dedup_by(|next, kept| next.start < kept.end);
    found
}

pub(super) fn functions(inputs: &Inputs<'_>) -> Vec<Function<'static>> {
    inputs.open_frames().map(|span| Function { span, name: Default::default(), source: Source::EhFrame }).collect()
}
