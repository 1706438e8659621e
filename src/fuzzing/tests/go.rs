//! Go's function table.

use super::{Image, TEXT, binary, names};
use crate::fuzzing::image::FIRST;
use crate::perfdata::{pair, words};

/// A table of one function, as Go 1.18 writes it.
pub(super) fn table(name: &[u8; 8]) -> Vec<u8> {
    let header = words(&[pair(0xffff_fff0, 0x0801_0000), 1, 0, TEXT.start.0, 72, 72, 72, 80, 80]);
    [&header[..], name, &words(&[pair(0, 16), 32, 0, 0, 0])].concat()
}

/// The start of the module data for the table at `addr`.
pub(super) fn module(addr: u64) -> Vec<u8> {
    words(&[addr, addr + 72])
}

#[test]
fn the_table_of_an_embedded_program_names_nothing() {
    let (carried, own) = (table(b"carried\0"), table(b"own\0\0\0\0\0"));
    let data = [&carried[..], &own, &module(FIRST + carried.len() as u64)].concat();
    assert_eq!(names(binary(Image::new().section(".go.buildinfo", &data)).table()), ["own"]);
}
