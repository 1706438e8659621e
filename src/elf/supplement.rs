//! A dwz supplement, made fit for the addr2line that perf runs.
//!
//! dwz's shared units state no language. binutils then takes their functions' names for mangled
//! ones, distrusts them, and calls an inlined function by the name of the one around it.

use super::Elf;
use super::write::{Part, Shape};
use crate::blob::Blob;
use gimli::{DW_AT_language, DW_FORM_implicit_const, DW_LANG_C, DW_TAG_partial_unit, EndianSlice, Reader as _};
use object::Endian;
use std::collections::BTreeMap;

/// The supplement with a language in each unit, or as it is if its DWARF is not what dwz writes.
pub(crate) fn for_perf(file: &Elf) -> Blob {
    let Some([info, abbreviations]) = with_language(file) else { return file.blob.clone() };
    let others = Part::copies(file, |name| !name.ends_with("debug_info") && !name.ends_with("debug_abbrev"));
    let parts = others.filter(|part| part.name.contains("debug_") || part.name.starts_with(".note"));
    Shape::of(file)
        .assemble(parts.chain([Part::new(".debug_info", info), Part::new(".debug_abbrev", abbreviations)]).collect())
}

/// The language goes in the abbreviations, so that no entry moves.
fn with_language(file: &Elf) -> Option<[Vec<u8>; 2]> {
    let (mut info, old) = (file.data_of(".debug_info")?, file.data_of(".debug_abbrev")?);
    let (mut new, mut moved, mut at) = (Vec::new(), BTreeMap::new(), 0);
    while let Some(unit) = info.get_mut(at..).filter(|unit| !unit.is_empty()) {
        let version = file.endian.read_u16(*unit.get(4..)?.first_chunk()?);
        at += 4 + file.u32(unit).filter(|&length| length < 0xffff_fff0)? as usize;
        let field = unit.get_mut(if version < 5 { 6.. } else { 8.. })?.first_chunk_mut()?;
        let table = file.endian.read_u32(*field) as usize;
        let start = *moved.entry(table).or_insert(new.len());
        if start == new.len() {
            copy_table(old.get(table..)?, &mut new)?;
        }
        // Tables that overlap would be copied again and again.
        (new.len() <= 2 * old.len() + 4096).then_some(())?;
        *field = file.endian.write_u32(start as u32);
    }
    Some([info, new])
}

fn copy_table(table: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let (mut rest, mut copied) = (EndianSlice::new(table, gimli::LittleEndian), 0);
    while rest.read_uleb128().ok()? != 0 {
        let (tag, _has_children) = (rest.read_uleb128().ok()?, rest.read_u8().ok()?);
        if tag == u64::from(DW_TAG_partial_unit.0) {
            let here = table.len() - rest.len();
            out.extend(&table[std::mem::replace(&mut copied, here)..here]);
            out.extend([DW_AT_language.0, DW_FORM_implicit_const.0, DW_LANG_C.0].map(|code| code as u8));
        }
        while let (_name, form @ 1..) = (rest.read_uleb128().ok()?, rest.read_uleb128().ok()?) {
            if form == u64::from(DW_FORM_implicit_const.0) {
                rest.skip_leb128().ok()?;
            }
        }
    }
    out.extend(&table[copied..table.len() - rest.len()]);
    Some(())
}
