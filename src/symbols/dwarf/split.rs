//! Split DWARF, in which a binary has only skeleton units, and `.dwo` files have the rest.

pub(crate) use super::load::dwo_id as split_id;
use super::load::{Dwarf, Unit, load, units};
use super::metered::{Meter, MeteredReader};
use crate::base::text::Name;
use crate::symbols::elf::Elf;
use gimli::{DwoId, Reader as _};

const MAX_UNITS: usize = 1 << 16;
const MAX_SKELETONS_SIZE: u64 = 16 << 20;

/// The `.dwo` files that `file` refers to: each one's ID, and its path where it was compiled.
pub(crate) fn split_units(file: &Elf) -> Vec<(DwoId, Name)> {
    if !may_have_skeletons(file) {
        return Vec::new();
    }
    let mut meter = Meter::of([file]);
    let dwarf = meter.run(|| load(file));
    meter.run(|| {
        units(&dwarf)
            .filter_map(|unit| dwo_reference(&dwarf, &unit))
            .take(MAX_UNITS)
            .collect()
    })
}

/// Skeleton units are tiny, so large DWARF is worth reading only if it has the index that comes with them.
fn may_have_skeletons(file: &Elf) -> bool {
    let is_small = file
        .section(".debug_info")
        .is_some_and(|info| info.size < MAX_SKELETONS_SIZE);
    let has_index = file.section(".debug_gnu_pubnames").is_some();
    file.section(".debug_addr").is_some() && (is_small || has_index)
}

fn dwo_reference(dwarf: &Dwarf, unit: &Unit) -> Option<(DwoId, Name)> {
    let Ok(Some(attribute)) = unit.dwo_name() else {
        return None;
    };
    let file = as_path(&dwarf.attr_string(unit, attribute).ok()?)?;
    let directory = unit.comp_dir.as_ref().and_then(as_path).unwrap_or_default();
    let path = directory.as_path().join(file.as_path());
    Some((unit.dwo_id?, Name::of_path(&path)))
}

fn as_path(text: &MeteredReader) -> Option<Name> {
    if text.len() >= libc::PATH_MAX as usize {
        return None;
    }
    Some(Name::new(text.bytes()))
}
