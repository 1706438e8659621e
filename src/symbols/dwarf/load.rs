//! Loads the DWARF sections of a binary and of its debug files.

use super::metered::{Meter, MeteredReader, charge};
use crate::symbols::debug_files::DebugFiles;
use crate::symbols::elf::Elf;
use gimli::{DwoId, Reader as _, Section as _, SectionId};
use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;

pub(super) type Dwarf = gimli::Dwarf<MeteredReader>;
pub(super) type Unit = gimli::Unit<MeteredReader>;
type Package = gimli::DwarfPackage<MeteredReader>;

/// A binary's DWARF, with the parts of it that are in other files.
pub(super) struct DebugInfo {
    pub main: Arc<Dwarf>,
    /// The `.dwp` files.
    packages: Vec<Package>,
    /// The `.dwo` files, by the ID of their unit.
    dwo_files: BTreeMap<u64, Elf>,
}

impl DebugInfo {
    /// What loading and reading it may cost.
    pub fn meter(elf: &Elf, debug: &DebugFiles) -> Meter {
        let main = debug.with_dwarf(elf).into_iter();
        Meter::of(main.chain(&debug.supplement).chain(&debug.split))
    }

    /// `None` if neither the binary nor a debug file has DWARF.
    pub fn load(elf: &Elf, debug: &DebugFiles) -> Option<Self> {
        let mut main = load(debug.with_dwarf(elf)?);
        if let Some(supplement) = &debug.supplement {
            main.set_sup(load(supplement));
        }
        let packages = debug.split.iter().filter(|file| is_package(file));
        let packages = packages.filter_map(load_package).collect();
        let mut dwo_files = BTreeMap::new();
        for file in &debug.split {
            if !is_package(file)
                && let Some(id) = dwo_id(file)
            {
                dwo_files.insert(id.0, file.clone());
            }
        }
        Some(Self {
            main: Arc::new(main),
            packages,
            dwo_files,
        })
    }

    /// The rest of the skeleton unit that has this ID.
    pub fn split_unit(&self, id: DwoId) -> Option<Dwarf> {
        for package in &self.packages {
            if let Ok(Some(dwarf)) = package.find_cu(id, &self.main) {
                return Some(with_abbreviations(dwarf));
            }
        }
        let mut dwarf = load_dwo(self.dwo_files.get(&id.0)?);
        dwarf.make_dwo(&self.main);
        Some(dwarf)
    }
}

/// The units that can be parsed, up to the first damaged header.
pub(super) fn units(dwarf: &Dwarf) -> impl Iterator<Item = Unit> {
    let mut headers = dwarf.units();
    std::iter::from_fn(move || headers.next().ok()?).filter_map(|header| dwarf.unit(header).ok())
}

/// The ID of the unit in a `.dwo` file.
pub(crate) fn dwo_id(file: &Elf) -> Option<DwoId> {
    Meter::of([file]).run(|| {
        let mut dwarf = load_dwo(file);
        dwarf.file_type = gimli::DwarfFileType::Dwo;
        units(&dwarf).find_map(|unit| unit.dwo_id)
    })
}

pub(super) fn load(file: &Elf) -> Dwarf {
    load_sections(file, |id| Some(id.name()))
}

fn load_dwo(file: &Elf) -> Dwarf {
    load_sections(file, SectionId::dwo_name)
}

fn load_sections(file: &Elf, name_of: fn(SectionId) -> Option<&'static str>) -> Dwarf {
    let Ok(dwarf) = Dwarf::load(|id| {
        let name = name_of(id).filter(|name| describes_code(name));
        Ok::<_, Infallible>(section(file, name))
    });
    with_abbreviations(dwarf)
}

/// Variables' locations and macros are large, and name no code.
fn describes_code(section: &str) -> bool {
    !section.starts_with(".debug_loc") && !section.starts_with(".debug_mac")
}

fn is_package(file: &Elf) -> bool {
    file.section(".debug_cu_index").is_some()
}

/// A package's index points into all of its sections, so none is left out.
fn load_package(file: &Elf) -> Option<Package> {
    let load_section = |id: SectionId| Ok::<_, gimli::Error>(section(file, id.dwo_name()));
    Package::load(load_section, section(file, None)).ok()
}

/// A reader for a section. It is empty if there is no name, no such section, or no budget left for it.
fn section(file: &Elf, name: Option<&str>) -> MeteredReader {
    let Some(name) = name else {
        return MeteredReader::new(Vec::new(), file.dwarf_endian(), 1);
    };
    // Nearly all that is read from a line program is kept, at many times its size.
    let read_cost = if name.starts_with(".debug_line") {
        4
    } else {
        1
    };
    let bytes = section_bytes(file, name).unwrap_or_default();
    MeteredReader::new(bytes, file.dwarf_endian(), read_cost)
}

fn section_bytes(file: &Elf, name: &str) -> Option<Vec<u8>> {
    // With the budget spent, the section is not even decompressed.
    charge(1).ok()?;
    let bytes = file.data_of(name)?;
    charge(bytes.len() / 4).ok()?;
    Some(bytes)
}

/// Parses each table of abbreviations once, however many units share it. A unit whose table is unsound gets an empty
/// one, and so has no entries.
fn with_abbreviations(mut dwarf: Dwarf) -> Dwarf {
    /// A unit of a dozen bytes takes most of a kilobyte once parsed.
    const UNIT_COST: usize = 128;
    let mut headers = dwarf.units();
    let mut seen = BTreeSet::new();
    while charge(UNIT_COST).is_ok()
        && let Ok(Some(header)) = headers.next()
    {
        let offset = header.debug_abbrev_offset();
        if !seen.insert(offset.0) {
            continue;
        }
        let table = match are_abbreviations_cheap(dwarf.debug_abbrev.reader().clone(), offset.0) {
            Ok(true) => dwarf.debug_abbrev.abbreviations(offset).unwrap_or_default(),
            Ok(false) | Err(_) => gimli::Abbreviations::default(),
        };
        dwarf
            .abbreviations_cache
            .set::<MeteredReader>(offset, Arc::new(table));
    }
    dwarf
}

/// Attributes that take no bytes in an entry cost time that the meter cannot see, so they must be few.
fn are_abbreviations_cheap(mut table: MeteredReader, offset: usize) -> gimli::Result<bool> {
    const MAX_EMPTY_ATTRIBUTES: usize = 24;
    table.skip(offset)?;
    // An abbreviation starts with its code, and the code 0 ends the table.
    while !table.is_empty() && table.read_uleb128()? != 0 {
        let _tag = table.read_uleb128()?;
        let _has_children = table.read_u8()?;
        if count_empty_attributes(&mut table)? > MAX_EMPTY_ATTRIBUTES {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Reads the attributes of one abbreviation.
fn count_empty_attributes(table: &mut MeteredReader) -> gimli::Result<usize> {
    let mut count = 0;
    loop {
        let _name = table.read_uleb128()?;
        match gimli::DwForm(table.read_uleb128_u16()?) {
            gimli::DW_FORM_null => return Ok(count),
            gimli::DW_FORM_implicit_const => {
                table.skip_leb128()?;
                count += 1;
            }
            gimli::DW_FORM_flag_present => count += 1,
            _ => {}
        }
    }
}
