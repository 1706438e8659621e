//! From a linked address to a process's, and back.

use super::{Image, parse};
use crate::addr::{Address, ElfAddr, FileOffset, PAGE, ProcessAddr, Span};
use crate::elf::Segment;
use crate::mapping::Mapping;
use crate::symbols::Binary;
use object::elf;
use proptest::prelude::*;

/// For each segment: the bytes before it in the file, further pages before it in memory, its size
/// and whether it is code. Neighbours may share a file page, as lld's and mold's do.
fn segments(base: u64, layout: &[(u64, u64, u64, bool)]) -> Vec<Segment> {
    let (mut offset, mut shift) = (0, base);
    let segment = |&(gap, pages, size, code): &(u64, u64, u64, bool)| {
        (offset, shift) = (offset + gap + size, shift + pages * PAGE);
        let (start, flags) = (offset - size, elf::ProgramFlags(if code { 5 } else { 4 }));
        let (offset, addr) = (FileOffset(start), ElfAddr(start + shift));
        Segment { kind: elf::PT_LOAD, flags, offset, addr, file_size: size, memory_size: size, align: PAGE }
    };
    layout.iter().map(segment).collect()
}

proptest! {
    #![proptest_config(crate::fuzzing::seeded())]
    #[test]
    fn a_linked_address_survives_the_trip_through_a_mapping(
        base in prop::sample::select(vec![0, 0x40_0000, 0xffff_ffff_8000_0000]),
        layout in prop::collection::vec((0..2 * PAGE, 1u64..600, 1..5 * PAGE, any::<bool>()), 1..6),
        load_page in 16u64..1 << 34,
        place: prop::sample::Index,
    ) {
        let mut elf = parse(Image::new());
        elf.segments = segments(base, &layout);
        let (binary, bias) = (Binary::alone(elf.clone()), (load_page * PAGE).wrapping_sub(base));
        for segment in &elf.segments {
            // The loader maps whole pages.
            let (lead, start) = (segment.offset.0 % PAGE, ProcessAddr(segment.addr.0 / PAGE * PAGE).plus(bias));
            let span = Span::sized(start, (lead + segment.file_size).next_multiple_of(PAGE));
            let (offset, inode, name) = (FileOffset(segment.offset.0 - lead), Default::default(), Default::default());
            let mapping = Mapping { span, offset, inode, name, executable: true, writable: false };

            let linked = segment.addr.plus(place.index(segment.file_size as usize) as u64);
            let offset = mapping.offset_at(ProcessAddr(linked.0).plus(bias));
            let expected = (segment.flags.0 & elf::PF_X.0 != 0).then_some(linked);
            prop_assert_eq!(binary.addr_of(offset), expected);
            let stretch = binary.code_in(mapping.in_file()).into_iter().find(|(_, code)| code.contains(linked));
            prop_assert_eq!(stretch.map(|(at, code)| at.plus(linked.since(code.start))), expected.and(Some(offset)));
        }
    }
}
