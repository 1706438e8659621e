//! Functions from DWARF, for the code that the symbol tables leave out.

use super::load::{DebugInfo, Dwarf, Unit, units};
use super::metered::MeteredReader;
use crate::base::addr::{ElfAddr, Span, overlapping};
use crate::base::limits;
use crate::symbols::elf::Section;
use crate::symbols::source::{ElfFunction, Inputs, NameSource};
use gimli::{AttributeValue, DebugInfoOffset, DwAt, Reader as _};

type Die = gimli::DebuggingInformationEntry<MeteredReader>;

const MAX_CODE_SECTIONS: usize = 256;
/// How many references are followed from an entry in search of its name. They may form a circle.
const MAX_REFERENCES: u8 = 8;
/// About how many bytes a function takes in memory beside its name.
const FUNCTION_COST: usize = 64;

pub(in crate::symbols) fn functions(inputs: &Inputs<'_>) -> Vec<ElfFunction<'static>> {
    let Some(file) = inputs.debug.with_dwarf(inputs.elf) else {
        return Vec::new();
    };
    let text: Vec<_> = file
        .sections
        .iter()
        .filter(|section| section.is_code() && !section.is_plt())
        .map(Section::in_memory)
        .take(MAX_CODE_SECTIONS)
        .collect();
    if !is_needed(inputs, &text) {
        return Vec::new();
    }
    // Ranges and names can be shared, so a small file could otherwise cost without bound.
    let budget = file.blob.len().saturating_mul(16).min(limits::NAMES as u64) as usize + (16 << 20);
    let mut finder = FunctionFinder {
        text,
        found: Vec::new(),
        budget,
    };
    DebugInfo::meter(inputs.elf, inputs.debug).run(|| {
        if let Some(info) = DebugInfo::load(inputs.elf, inputs.debug) {
            finder.search_all_units(&info);
        }
    });
    finder.found
}

/// Reading DWARF is slow, and pointless when the symbol tables have left no function out. They are taken to have done
/// so if they name less than nine tenths of the code, or if an unwind entry has no symbol.
fn is_needed(inputs: &Inputs<'_>, text: &[Span<ElfAddr>]) -> bool {
    let text_size: u128 = text.iter().map(|text| u128::from(text.len())).sum();
    let named_size: u128 = inputs
        .named
        .iter()
        .map(|named| u128::from(named.span.len()))
        .sum();
    if named_size < text_size * 9 / 10 {
        return true;
    }
    inputs
        .uncovered_unwind_ranges()
        .any(|range| is_in_text(range, text) && !has_symbol(inputs, range))
}

fn is_in_text(span: Span<ElfAddr>, text: &[Span<ElfAddr>]) -> bool {
    text.iter().any(|section| section.covers(span))
}

/// Whether a named function overlaps `range`, or a symbol with no size starts in it.
fn has_symbol(inputs: &Inputs<'_>, range: Span<ElfAddr>) -> bool {
    if !overlapping(inputs.named, range, |named| named.span).is_empty() {
        return true;
    }
    let next = inputs.symbols_from(range.start).first();
    next.is_some_and(|(symbol, _)| range.contains(symbol.addr))
}

struct FunctionFinder {
    /// The sections of code.
    text: Vec<Span<ElfAddr>>,
    found: Vec<ElfFunction<'static>>,
    /// How many more bytes `found` may take.
    budget: usize,
}

impl FunctionFinder {
    fn search_all_units(&mut self, info: &DebugInfo) {
        let main = Units::new(&info.main, info.main.sup());
        for unit in &main.own {
            self.search_unit(&main, unit);
            if let Some(id) = unit.dwo_id
                && let Some(split) = info.split_unit(id)
            {
                self.search_split_units(&split, unit);
            }
        }
    }

    fn search_split_units(&mut self, split: &Dwarf, skeleton: &Unit) {
        let mut units = Units::new(split, None);
        for unit in &mut units.own {
            unit.copy_relocated_attributes(skeleton);
        }
        for unit in &units.own {
            self.search_unit(&units, unit);
        }
    }

    fn search_unit(&mut self, units: &Units<'_>, unit: &Unit) {
        let mut dies = unit.entries();
        while let Ok(Some(die)) = dies.next_dfs() {
            if !is_function_with_code(die) {
                continue;
            }
            let ranges = units.dwarf.die_ranges(unit, die);
            let name = units.name(unit, die, 0);
            let (Ok(mut ranges), Some(DieName::Linkage(name) | DieName::Plain(name))) =
                (ranges, name)
            else {
                continue;
            };
            let name = &name.bytes()[..name.len().min(limits::NAME)];
            while let Ok(Some(range)) = ranges.next() {
                let Some(left) = self.budget.checked_sub(name.len() + FUNCTION_COST) else {
                    return;
                };
                self.budget = left;
                let span = Span {
                    start: ElfAddr(range.begin),
                    end: ElfAddr(range.end),
                };
                // A function that the linker dropped keeps its entry, with an address near zero.
                if is_in_text(span, &self.text) {
                    self.found.push(ElfFunction {
                        span,
                        name: name.to_vec().into(),
                        source: NameSource::Dwarf,
                    });
                }
            }
        }
    }
}

fn is_function_with_code(die: &Die) -> bool {
    die.tag() == gimli::DW_TAG_subprogram
        && (die.has_attr(gimli::DW_AT_low_pc) || die.has_attr(gimli::DW_AT_ranges))
}

enum DieName {
    /// The mangled name, as a symbol table would have it.
    Linkage(MeteredReader),
    /// The name in the source, without its scope.
    Plain(MeteredReader),
}

/// The units that a reference can lead to.
struct Units<'a> {
    dwarf: &'a Dwarf,
    own: Vec<Unit>,
    supplement: Option<Box<Units<'a>>>,
}

impl<'a> Units<'a> {
    fn new(dwarf: &'a Dwarf, supplement: Option<&'a Dwarf>) -> Self {
        let mut own = Vec::new();
        for mut unit in units(dwarf) {
            // All units are held at once, and their line programs would only take memory.
            unit.line_program = None;
            own.push(unit);
        }
        Self {
            dwarf,
            own,
            supplement: supplement.map(|dwarf| Box::new(Self::new(dwarf, None))),
        }
    }

    /// The linkage name of `die` or of what it is an instance of, or else the plain name. `depth` counts the
    /// references that led here.
    fn name(&self, unit: &Unit, die: &Die, depth: u8) -> Option<DieName> {
        for attribute in [gimli::DW_AT_linkage_name, gimli::DW_AT_MIPS_linkage_name] {
            if let Some(name) = self.string(unit, die, attribute) {
                return Some(DieName::Linkage(name));
            }
        }
        let inherited = self.inherited_name(unit, die, depth);
        if let Some(DieName::Linkage(_)) = inherited {
            return inherited;
        }
        match self.string(unit, die, gimli::DW_AT_name) {
            Some(name) => Some(DieName::Plain(name)),
            None => inherited,
        }
    }

    fn string(&self, unit: &Unit, die: &Die, attribute: DwAt) -> Option<MeteredReader> {
        self.dwarf
            .attr_string(unit, die.attr_value(attribute)?)
            .ok()
    }

    /// The name of the declaration or the abstract instance that `die` refers to.
    fn inherited_name(&self, unit: &Unit, die: &Die, depth: u8) -> Option<DieName> {
        if depth >= MAX_REFERENCES {
            return None;
        }
        let specification = die.attr_value(gimli::DW_AT_specification);
        let origin = die.attr_value(gimli::DW_AT_abstract_origin);
        match specification.or(origin)? {
            AttributeValue::UnitRef(offset) => {
                self.name(unit, &unit.entry(offset).ok()?, depth + 1)
            }
            AttributeValue::DebugInfoRef(offset) => self.name_at(offset, depth + 1),
            AttributeValue::DebugInfoRefSup(offset) => {
                self.supplement.as_ref()?.name_at(offset, depth + 1)
            }
            _ => None,
        }
    }

    fn name_at(&self, offset: DebugInfoOffset, depth: u8) -> Option<DieName> {
        let after = self
            .own
            .partition_point(|unit| unit.header.offset().0 <= offset.0);
        let unit = self.own[..after].last()?;
        let die = unit.entry(offset.to_unit_offset(&unit.header)?).ok()?;
        self.name(unit, &die, depth)
    }
}
