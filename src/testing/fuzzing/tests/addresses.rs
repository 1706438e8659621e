//! From a linked address to a process's, and back.

use super::{ElfBuilder, parse};
use crate::base::addr::{Address, ElfAddr, FileOffset, PAGE, ProcessAddr, Span};
use crate::base::mapping::Mapping;
use crate::symbols::Binary;
use crate::symbols::elf::Segment;
use object::elf;
use proptest::prelude::*;

/// For each segment: the bytes before it in the file, further pages before it in memory, its size
/// and whether it is code. Neighbours may share a file page, as lld's and mold's do.
fn segments(base: u64, layout: &[(u64, u64, u64, bool)]) -> Vec<Segment> {
    let mut segments = Vec::new();
    let mut file_end = 0;
    let mut shift = base;
    for &(gap, pages, size, is_code) in layout {
        let start = file_end + gap;
        file_end = start + size;
        shift += pages * PAGE;
        let execute = if is_code { elf::PF_X.0 } else { 0 };
        segments.push(Segment {
            kind: elf::PT_LOAD,
            flags: elf::ProgramFlags(elf::PF_R.0 | execute),
            offset: FileOffset(start),
            addr: ElfAddr(start + shift),
            file_size: size,
            memory_size: size,
            align: PAGE,
        });
    }
    segments
}

/// The mapping that the loader makes for a segment, which has whole pages.
fn load(segment: &Segment, bias: u64) -> Mapping {
    let lead = segment.offset.0 % PAGE;
    let start = ProcessAddr(segment.addr.0 / PAGE * PAGE).plus(bias);
    Mapping {
        span: Span::sized(start, (lead + segment.file_size).next_multiple_of(PAGE)),
        offset: FileOffset(segment.offset.0 - lead),
        inode: Default::default(),
        name: Default::default(),
        executable: true,
        writable: false,
    }
}

proptest! {
    #![proptest_config(crate::base::seeded())]
    #[test]
    fn a_linked_address_survives_the_trip_through_a_mapping(
        base in prop::sample::select(vec![0, 0x40_0000, 0xffff_ffff_8000_0000]),
        layout in prop::collection::vec((0..2 * PAGE, 1u64..600, 1..5 * PAGE, any::<bool>()), 1..6),
        load_page in 16u64..1 << 34,
        place: prop::sample::Index,
    ) {
        let mut elf = parse(ElfBuilder::new());
        elf.segments = segments(base, &layout);
        let binary = Binary::alone(elf.clone());
        let bias = (load_page * PAGE).wrapping_sub(base);
        for segment in &elf.segments {
            let mapping = load(segment, bias);
            let linked = segment.addr.plus(place.index(segment.file_size as usize) as u64);
            let offset = mapping.offset_at(ProcessAddr(linked.0).plus(bias));
            let expected = (segment.flags.0 & elf::PF_X.0 != 0).then_some(linked);
            prop_assert_eq!(binary.addr_of(offset), expected);
            let stretch = binary.code_in(mapping.in_file()).into_iter().find(|(_, code)| code.contains(linked));
            prop_assert_eq!(stretch.map(|(at, code)| at.plus(linked.since(code.start))), expected.and(Some(offset)));
        }
    }
}
