//! A dwz supplement, made fit for the addr2line that perf runs.
//!
//! dwz's shared units state no language. binutils then takes their functions' names for mangled ones, distrusts them,
//! and calls an inlined function by the name of the one around it. So we add a language to each shared unit. It goes
//! in the abbreviations, as an implicit constant, so that no entry moves.

use super::Elf;
use super::write::{ExtraSection, FileShape};
use crate::sys::blob::Blob;
use gimli::{
    DW_AT_language, DW_FORM_implicit_const, DW_LANG_C, DW_TAG_partial_unit, EndianSlice,
    LittleEndian, Reader as _,
};
use object::Endian;
use std::collections::BTreeMap;

/// An attribute of an abbreviation that says that the language is C. Each number is small enough for one byte of LEB128.
const LANGUAGE_ATTRIBUTE: [u8; 3] = [
    DW_AT_language.0 as u8,
    DW_FORM_implicit_const.0 as u8,
    DW_LANG_C.0 as u8,
];
/// The size of a unit's first field, which holds the length of the rest.
const LENGTH_SIZE: usize = 4;
/// Lengths from this one on are reserved, or mark 64-bit DWARF.
const RESERVED_LENGTH: u32 = 0xffff_fff0;

/// The supplement with a language in each unit, or as it is if its DWARF is not what dwz writes.
pub(crate) fn for_perf(file: &Elf) -> Blob {
    let Some(patched) = add_language(file) else {
        return file.blob.clone();
    };
    let mut parts = ExtraSection::copies(file, |section| {
        !section.name.ends_with("debug_info") && !section.name.ends_with("debug_abbrev")
    });
    parts.retain(|part| part.name.contains("debug_") || part.name.starts_with(".note"));
    parts.push(ExtraSection::new(".debug_info", patched.info));
    parts.push(ExtraSection::new(".debug_abbrev", patched.abbreviations));
    FileShape::of(file).assemble(parts)
}

struct PatchedSections {
    info: Vec<u8>,
    abbreviations: Vec<u8>,
}

/// Rewrites each table of abbreviations, and points each unit at its table's new place.
fn add_language(file: &Elf) -> Option<PatchedSections> {
    let mut info = file.data_of(".debug_info")?;
    let old_tables = file.data_of(".debug_abbrev")?;
    let mut new_tables = Vec::new();
    let mut new_offsets = BTreeMap::new();
    let mut at = 0;
    while at < info.len() {
        let unit = &mut info[at..];
        let length = file.u32(unit)?;
        if length >= RESERVED_LENGTH {
            return None;
        }
        at += LENGTH_SIZE + length as usize;

        let field = abbreviations_field(file, unit)?;
        let old_offset = file.endian.read_u32(*field) as usize;
        let new_offset = *new_offsets.entry(old_offset).or_insert(new_tables.len());
        let is_first_use = new_offset == new_tables.len();
        if is_first_use {
            copy_table(old_tables.get(old_offset..)?, &mut new_tables)?;
        }
        // Tables that overlap would be copied again and again.
        if new_tables.len() > 2 * old_tables.len() + 4096 {
            return None;
        }
        *field = file.endian.write_u32(new_offset as u32);
    }
    Some(PatchedSections {
        info,
        abbreviations: new_tables,
    })
}

/// The field of a unit's header that holds the offset of its abbreviations.
fn abbreviations_field<'a>(file: &Elf, unit: &'a mut [u8]) -> Option<&'a mut [u8; 4]> {
    let version = file
        .endian
        .read_u16(*unit.get(LENGTH_SIZE..)?.first_chunk()?);
    // It follows the version. DWARF 5 puts the unit's type and the address size in between.
    let at = if version < 5 { 6 } else { 8 };
    unit.get_mut(at..)?.first_chunk_mut()
}

/// Appends the table at the start of `table` to `out`, with a language for each partial unit.
fn copy_table(table: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let mut rest = EndianSlice::new(table, LittleEndian);
    let mut copied = 0;
    // An abbreviation starts with its code, and the code 0 ends the table.
    while rest.read_uleb128().ok()? != 0 {
        let tag = rest.read_uleb128().ok()?;
        let _has_children = rest.read_u8().ok()?;
        if tag == u64::from(DW_TAG_partial_unit.0) {
            let here = table.len() - rest.len();
            out.extend(&table[copied..here]);
            out.extend(LANGUAGE_ATTRIBUTE);
            copied = here;
        }
        skip_attributes(&mut rest).ok()?;
    }
    out.extend(&table[copied..table.len() - rest.len()]);
    Some(())
}

fn skip_attributes(rest: &mut EndianSlice<'_, LittleEndian>) -> gimli::Result<()> {
    loop {
        let _name = rest.read_uleb128()?;
        let form = rest.read_uleb128()?;
        if form == 0 {
            return Ok(());
        }
        if form == u64::from(DW_FORM_implicit_const.0) {
            rest.skip_leb128()?;
        }
    }
}
