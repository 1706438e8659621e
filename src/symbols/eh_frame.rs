//! Function bounds from unwind tables, which stripping leaves in place.

use super::elf::{Elf, Segment};
use super::source::{ElfFunction, Inputs, NameSource};
use crate::base::addr::{ElfAddr, Span};
use gimli::{BaseAddresses, CieOrFde, EhFrame, UnwindSection};
use rustc_hash::FxHashMap;
use std::borrow::Cow;

/// The range of code that each entry of `.eh_frame` describes, sorted and without overlaps.
pub(super) fn unwind_ranges(elf: &Elf) -> Vec<Span<ElfAddr>> {
    let Some(section) = elf.section(".eh_frame") else {
        return Vec::new();
    };
    let bytes = elf.data(section).unwrap_or_default();
    let mut eh_frame = EhFrame::new(&bytes, elf.dwarf_endian());
    eh_frame.set_address_size(elf.word_size() as u8);
    let bases = BaseAddresses::default().set_eh_frame(section.addr.0);
    let code: Vec<_> = elf.code().map(Segment::in_memory).collect();

    // All entries may share one CIE of any length, so parsing it for each could take quadratic time.
    let mut cies = FxHashMap::default();
    let mut ranges = Vec::new();
    let mut entries = eh_frame.entries(&bases);
    while let Ok(Some(entry)) = entries.next() {
        let CieOrFde::Fde(partial) = entry else {
            continue;
        };
        let parsed = partial.parse(|eh_frame, bases, offset| {
            cies.entry(offset.0)
                .or_insert_with(|| eh_frame.cie_from_offset(bases, offset))
                .clone()
        });
        let Ok(fde) = parsed else {
            continue;
        };
        let range = Span::sized(ElfAddr(fde.initial_address()), fde.len());
        if !range.is_empty() && code.iter().any(|segment| segment.covers(range)) {
            ranges.push(range);
        }
    }
    ranges.sort_unstable();
    ranges.dedup_by(|next, kept| next.start < kept.end);
    ranges
}

/// A nameless function for each unwind entry that the other sources have not covered.
pub(super) fn functions(inputs: &Inputs<'_>) -> Vec<ElfFunction<'static>> {
    inputs
        .uncovered_unwind_ranges()
        .map(|span| ElfFunction {
            span,
            name: Cow::default(),
            source: NameSource::EhFrame,
        })
        .collect()
}
