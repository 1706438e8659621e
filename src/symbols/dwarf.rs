//! Functions from DWARF.

use super::metered::{Meter, Reader, charge};
use super::plt;
use super::source::{DebugFiles, Function, Inputs, Source};
use crate::addr::{ElfAddr, Span, overlapping};
use crate::elf::Elf;
use crate::limits;
use crate::text::Name;
use gimli::{AttributeValue, DwoId, Reader as _, RunTimeEndian, Section as _, SectionId};
use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;

pub(super) type Dwarf = gimli::Dwarf<Reader>;
type Unit = gimli::Unit<Reader>;
type Die = gimli::DebuggingInformationEntry<Reader>;

pub(super) fn endian(elf: &Elf) -> RunTimeEndian {
    if elf.endian == object::Endianness::Little { RunTimeEndian::Little } else { RunTimeEndian::Big }
}

fn section(elf: &Elf, name: Option<&str>) -> Reader {
    let bytes = name.and_then(|name| charge(1).ok().and_then(|()| elf.data_of(name)));
    // Nearly all that is read from a line program is kept, at many times its size.
    let price = if name.is_some_and(|name| name.starts_with(".debug_line")) { 4 } else { 1 };
    Reader::new(bytes.filter(|bytes| charge(bytes.len() / 4).is_ok()).unwrap_or_default(), endian(elf), price)
}

fn load(elf: &Elf, name: fn(SectionId) -> Option<&'static str>) -> Dwarf {
    // Variables' locations and macros are large, and name no code. A package's index does need them.
    let wanted = |name: &&str| !name.starts_with(".debug_loc") && !name.starts_with(".debug_mac");
    let Ok(dwarf) = Dwarf::load(|id| Ok::<_, Infallible>(section(elf, name(id).filter(wanted))));
    with_abbreviations(dwarf)
}

/// Parses each table of abbreviations once, however many units share it. A unit whose table is
/// unsound gets an empty one, and so has no entries.
fn with_abbreviations(mut dwarf: Dwarf) -> Dwarf {
    /// A unit of a dozen bytes takes most of a kilobyte once parsed.
    const UNIT_COST: usize = 128;
    let (mut headers, mut seen) = (dwarf.units(), BTreeSet::new());
    while let (Ok(()), Ok(Some(header))) = (charge(UNIT_COST), headers.next()) {
        let offset = header.debug_abbrev_offset();
        if seen.insert(offset.0) {
            let sound = check_abbreviations(dwarf.debug_abbrev.reader().clone(), offset.0);
            let table = sound.and_then(|()| dwarf.debug_abbrev.abbreviations(offset).ok());
            dwarf.abbreviations_cache.set::<Reader>(offset, Arc::new(table.unwrap_or_default()));
        }
    }
    dwarf
}

/// Attributes that take no bytes in an entry cost time that the meter cannot see, so they must be few.
fn check_abbreviations(mut table: Reader, offset: usize) -> Option<()> {
    const MOST_EMPTY: usize = 24;
    table.skip(offset).ok()?;
    while !table.is_empty() && table.read_uleb128().ok()? != 0 {
        let (_tag, _has_children, mut empty) = (table.read_uleb128().ok()?, table.read_u8().ok()?, 0);
        while let (_name, form @ 1..) = (table.read_uleb128().ok()?, table.read_uleb128_u16().ok()?) {
            let form = gimli::DwForm(form);
            if form == gimli::DW_FORM_implicit_const {
                table.skip_leb128().ok()?;
            }
            empty += usize::from(matches!(form, gimli::DW_FORM_implicit_const | gimli::DW_FORM_flag_present));
        }
        (empty <= MOST_EMPTY).then_some(())?;
    }
    Some(())
}

/// A binary's DWARF, with the parts of it that are in other files.
pub(super) struct DebugInfo {
    pub main: Arc<Dwarf>,
    packages: Vec<gimli::DwarfPackage<Reader>>,
    objects: BTreeMap<u64, Elf>,
}

impl DebugInfo {
    /// What loading and reading it may cost.
    pub fn meter(elf: &Elf, debug: &DebugFiles) -> Meter {
        Meter::of(debug.with_dwarf(elf).into_iter().chain(&debug.supplement).chain(&debug.split))
    }

    pub fn load(elf: &Elf, debug: &DebugFiles) -> Option<Self> {
        let mut main = load(debug.with_dwarf(elf)?, |id| Some(id.name()));
        if let Some(supplement) = &debug.supplement {
            main.set_sup(load(supplement, |id| Some(id.name())));
        }
        let (packages, objects): (Vec<_>, Vec<_>) =
            debug.split.iter().partition(|file| file.section(".debug_cu_index").is_some());
        let package = |file| {
            gimli::DwarfPackage::load(|id| Ok::<_, gimli::Error>(section(file, id.dwo_name())), section(file, None))
                .ok()
        };
        let objects = objects.into_iter().filter_map(|file| Some((split_id(file)?.0, file.clone())));
        Some(Self {
            main: Arc::new(main),
            packages: packages.into_iter().filter_map(package).collect(),
            objects: objects.collect(),
        })
    }

    /// The rest of a skeleton unit.
    pub fn split(&self, id: DwoId) -> Option<Dwarf> {
        self.packages.iter().find_map(|package| package.find_cu(id, &self.main).ok()?).map(with_abbreviations).or_else(
            || {
                let mut dwarf = load(self.objects.get(&id.0)?, SectionId::dwo_name);
                dwarf.make_dwo(&self.main);
                Some(dwarf)
            },
        )
    }
}

fn units(dwarf: &Dwarf) -> impl Iterator<Item = Unit> {
    let mut headers = dwarf.units();
    std::iter::from_fn(move || headers.next().ok()?).filter_map(|header| dwarf.unit(header).ok())
}

/// The ID of the unit in a `.dwo` file.
pub(crate) fn split_id(file: &Elf) -> Option<DwoId> {
    Meter::of([file]).run(|| {
        let mut dwarf = load(file, SectionId::dwo_name);
        dwarf.file_type = gimli::DwarfFileType::Dwo;
        units(&dwarf).find_map(|unit| unit.dwo_id)
    })
}

/// The `.dwo` files that `file` refers to: each one's ID, and its path where it was compiled.
pub(crate) fn split_units(file: &Elf) -> Vec<(DwoId, Name)> {
    // Skeleton units are tiny, so large DWARF without their index is not worth reading for this.
    let small = file.section(".debug_info").is_some_and(|info| info.size < 16 << 20);
    if file.section(".debug_addr").is_none() || !(small || file.section(".debug_gnu_pubnames").is_some()) {
        return Vec::new();
    }
    let mut meter = Meter::of([file]);
    let dwarf = meter.run(|| load(file, |id| Some(id.name())));
    let name = |text: Reader| Some(Name::new(text.to_slice().ok().filter(|text| text.len() < 4096)?));
    let path = |unit: Unit| {
        let file = name(dwarf.attr_string(&unit, unit.dwo_name().ok()??).ok()?)?;
        let folder = unit.comp_dir.clone().and_then(name).unwrap_or_default();
        Some((unit.dwo_id?, Name::of_path(&folder.as_path().join(file.as_path()))))
    };
    meter.run(|| units(&dwarf).filter_map(path).take(1 << 16).collect())
}

/// Reading DWARF is slow, and pointless when the symbol tables have left no function out.
fn is_needed(inputs: &Inputs<'_>, text: &[Span<ElfAddr>]) -> bool {
    let nameless = |frame: &Span<ElfAddr>| {
        let next = || inputs.symbols.get(inputs.symbols.partition_point(|(symbol, _)| symbol.addr < frame.start));
        text.iter().any(|text| text.covers(*frame))
            && overlapping(inputs.named, *frame, |named| named.span).is_empty()
            && next().is_none_or(|(symbol, _)| !frame.contains(symbol.addr))
    };
    let total = text.iter().map(|text| u128::from(text.len())).sum::<u128>();
    let named = inputs.named.iter().map(|named| u128::from(named.span.len())).sum::<u128>();
    named < total * 9 / 10 || inputs.open_frames().any(|frame| nameless(&frame))
}

pub(super) fn functions(inputs: &Inputs<'_>) -> Vec<Function<'static>> {
    let Some(file) = inputs.debug.with_dwarf(inputs.elf) else { return Vec::new() };
    let sections = file.sections.iter().filter(|section| section.is_code() && !plt::is_plt(&section.name));
    let text: Vec<_> = sections.map(|section| section.in_memory()).take(256).collect();
    if !is_needed(inputs, &text) {
        return Vec::new();
    }
    // Ranges and names can be shared, so a small file could otherwise cost without bound.
    let budget = file.blob.len().saturating_mul(16).min(limits::NAMES as u64) as usize + (16 << 20);
    let mut collector = Collector { text, found: Vec::new(), budget };
    let mut meter = DebugInfo::meter(inputs.elf, inputs.debug);
    meter.run(|| DebugInfo::load(inputs.elf, inputs.debug).map(|info| collector.add_all(&info)));
    collector.found
}

/// The units that a reference can lead to.
struct Units<'a> {
    dwarf: &'a Dwarf,
    own: Vec<Unit>,
    supplement: Option<Box<Units<'a>>>,
}

impl<'a> Units<'a> {
    fn new(dwarf: &'a Dwarf, supplement: Option<&'a Dwarf>) -> Self {
        let lean = units(dwarf).map(|mut unit| {
            unit.line_program = None;
            unit
        });
        Self { dwarf, own: lean.collect(), supplement: supplement.map(|dwarf| Box::new(Self::new(dwarf, None))) }
    }

    /// The linkage name of `die` or of what it is an instance of, else the plain name.
    fn name(&self, unit: &Unit, die: &Die, depth: u8) -> Option<(Reader, bool)> {
        let text = |attribute| self.dwarf.attr_string(unit, die.attr_value(attribute)?).ok();
        if let Some(linkage) = text(gimli::DW_AT_linkage_name).or_else(|| text(gimli::DW_AT_MIPS_linkage_name)) {
            return Some((linkage, true));
        }
        let origin = die.attr_value(gimli::DW_AT_specification).or(die.attr_value(gimli::DW_AT_abstract_origin));
        let inherited = origin.filter(|_| depth < 8).and_then(|origin| match origin {
            AttributeValue::UnitRef(offset) => self.name(unit, &unit.entry(offset).ok()?, depth + 1),
            AttributeValue::DebugInfoRef(offset) => self.name_at(offset, depth + 1),
            AttributeValue::DebugInfoRefSup(offset) => self.supplement.as_ref()?.name_at(offset, depth + 1),
            _ => None,
        });
        match inherited {
            Some((_, true)) => inherited,
            _ => text(gimli::DW_AT_name).map(|name| (name, false)).or(inherited),
        }
    }

    fn name_at(&self, offset: gimli::DebugInfoOffset, depth: u8) -> Option<(Reader, bool)> {
        let unit = self.own.get(self.own.partition_point(|unit| unit.header.offset().0 <= offset.0).checked_sub(1)?)?;
        self.name(unit, &unit.entry(offset.to_unit_offset(&unit.header)?).ok()?, depth)
    }
}

struct Collector {
    text: Vec<Span<ElfAddr>>,
    found: Vec<Function<'static>>,
    budget: usize,
}

impl Collector {
    fn add_all(&mut self, info: &DebugInfo) {
        let main = Units::new(&info.main, info.main.sup());
        for unit in &main.own {
            self.add(&main, unit);
            if let Some(split) = unit.dwo_id.and_then(|id| info.split(id)) {
                let mut rest = Units::new(&split, None);
                rest.own.iter_mut().for_each(|part| part.copy_relocated_attributes(unit));
                rest.own.iter().for_each(|part| self.add(&rest, part));
            }
        }
    }

    fn add(&mut self, units: &Units<'_>, unit: &Unit) {
        let mut dies = unit.entries();
        while let Ok(Some(die)) = dies.next_dfs() {
            if die.tag() != gimli::DW_TAG_subprogram
                || !(die.has_attr(gimli::DW_AT_low_pc) || die.has_attr(gimli::DW_AT_ranges))
            {
                continue;
            }
            let (Ok(mut ranges), Some((name, _))) = (units.dwarf.die_ranges(unit, die), units.name(unit, die, 0))
            else {
                continue;
            };
            let name = &name.bytes()[..name.len().min(limits::NAME)];
            while let Ok(Some(range)) = ranges.next() {
                let Some(left) = self.budget.checked_sub(name.len() + 64) else { return };
                self.budget = left;
                // A function that the linker dropped keeps its entry, with an address near zero.
                let span = Span { start: ElfAddr(range.begin), end: ElfAddr(range.end) };
                if self.text.iter().any(|text| text.covers(span)) {
                    self.found.push(Function { span, name: name.to_vec().into(), source: Source::Dwarf });
                }
            }
        }
    }
}
