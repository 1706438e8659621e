//! Call frame information: `.eh_frame` and `.debug_frame`.

use super::machine::{Machine, Registers};
use super::rule::{Row, Rule, Value};
use crate::addr::{Address, ElfAddr};
use crate::elf::{Elf, Section};
use crate::profile::Cut;
use crate::symbols::Binary;
use gimli::{BaseAddresses, CfaRule, CieOrFde, EndianSlice, LittleEndian, RegisterRule, UnwindContext, UnwindSection};
use std::cell::OnceCell;

type Bytes<'a> = EndianSlice<'a, LittleEndian>;

/// Where each function starts, in order, and where in the section its entry is.
type Index = Vec<(ElfAddr, usize)>;

#[derive(Default)]
struct Table {
    bytes: Vec<u8>,
    bases: BaseAddresses,
    entries: Index,
}

// Only Arm's tables have the instructions that the vendor is needed for.
fn eh_frame(bytes: &[u8]) -> gimli::EhFrame<Bytes<'_>> {
    let mut section = gimli::EhFrame::new(bytes, LittleEndian);
    section.set_address_size(8);
    section.set_vendor(gimli::Vendor::AArch64);
    section
}

fn debug_frame(bytes: &[u8]) -> gimli::DebugFrame<Bytes<'_>> {
    let mut section = gimli::DebugFrame::new(bytes, LittleEndian);
    section.set_address_size(8);
    section.set_vendor(gimli::Vendor::AArch64);
    section
}

fn index<'a, S: UnwindSection<Bytes<'a>>>(section: S, bases: &BaseAddresses) -> Index {
    use gimli::UnwindOffset;
    let (mut entries, mut found, mut common) = (section.entries(bases), Vec::new(), rustc_hash::FxHashMap::default());
    while let Ok(Some(entry)) = entries.next() {
        let CieOrFde::Fde(partial) = entry else { continue };
        let entry = partial.parse(|section, bases, at| {
            common.entry(UnwindOffset::into(at)).or_insert_with(|| section.cie_from_offset(bases, at)).clone()
        });
        let entry = entry.ok().filter(|entry| entry.len() > 0);
        found.extend(entry.map(|entry| (ElfAddr(entry.initial_address()), entry.offset())));
    }
    found.sort_unstable();
    found
}

/// The index that the linker made, which saves reading every entry. A static program may have none.
fn linked_index(elf: &Elf, frames: &Section) -> Option<Index> {
    let section = elf.section(".eh_frame_hdr")?;
    let (bytes, bases) = (elf.data(section).ok()?, BaseAddresses::default().set_eh_frame_hdr(section.addr.0));
    let header = gimli::EhFrameHdr::new(&bytes, LittleEndian).parse(&bases, 8).ok()?;
    let (table, mut found) = (header.table()?, Vec::new());
    let mut rows = table.iter(&bases);
    while let Some((start, entry)) = rows.next().ok()? {
        let (start, entry) = (ElfAddr(start.direct().ok()?), ElfAddr(entry.direct().ok()?));
        found.push(frames.in_memory().contains(entry).then(|| (start, entry.since(frames.addr) as usize))?);
    }
    found.is_sorted_by(|one, next| one.0 < next.0).then_some(found)
}

impl Table {
    fn of_eh_frame(binary: &Binary) -> Option<Self> {
        let (elf, section) = binary.elf().and_then(|elf| Some((elf, elf.section(".eh_frame")?)))?;
        let (bytes, bases) = (elf.data(section).ok()?, BaseAddresses::default().set_eh_frame(section.addr.0));
        let entries = linked_index(elf, section).unwrap_or_else(|| index(eh_frame(&bytes), &bases));
        Some(Self { bytes, bases, entries })
    }

    fn of_debug_frame(binary: &Binary) -> Option<Self> {
        let bytes = match binary {
            Binary::Jit(function) => function.unwinding.as_ref().map(|own| own.debug_frame(0, function.size, 0)),
            _ => binary.elf().into_iter().chain(&binary.debug().files).find_map(|file| file.data_of(".debug_frame")),
        }?;
        let bases = BaseAddresses::default();
        let mut entries = index(debug_frame(&bytes), &bases);
        // A linker leaves the entries of the functions that it drops, at address 0.
        entries.retain(|(start, _)| start.0 != 0 || binary.elf().is_none());
        Some(Self { bytes, bases, entries })
    }

    fn rule<'a, S: UnwindSection<Bytes<'a>>>(&self, section: S, machine: Machine, addr: ElfAddr) -> Option<Rule> {
        let &(_, offset) = self.entries[..self.entries.partition_point(|(start, _)| *start <= addr)].last()?;
        let entry = section.fde_from_offset(&self.bases, offset.into(), S::cie_from_offset).ok()?;
        entry.contains(addr.0).then(|| self.read(section, entry, machine, addr).unwrap_or(Rule::Stop(Cut::WrongTable)))
    }

    fn read<'a, S: UnwindSection<Bytes<'a>>>(
        &self,
        section: S,
        entry: gimli::FrameDescriptionEntry<Bytes<'a>>,
        machine: Machine,
        addr: ElfAddr,
    ) -> gimli::Result<Rule> {
        /// Real expressions take a few bytes, and each address keeps a copy.
        const LONGEST: usize = 64;
        let mut context = UnwindContext::new();
        let row = entry.unwind_info_for_address(&section, &self.bases, &mut context, addr.0)?;
        let link = entry.cie().return_address_register();
        if row.register(link).map_or(machine == Machine::X86, |rule| rule == RegisterRule::Undefined) {
            return Ok(Rule::Outermost);
        }
        let computed = |expression: &gimli::UnwindExpression<usize>, make: fn(Box<[u8]>) -> Value| {
            let bytes = expression.get(&section).ok().filter(|_| expression.length <= LONGEST);
            bytes.map_or(Value::Lost, |bytes| make(bytes.0.slice().into()))
        };
        let cfa = match row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => Value::Register(register.0, *offset),
            CfaRule::Expression(expression) => computed(expression, Value::Computed),
        };
        let changed = row.registers().filter(|(register, _)| register.0 < Registers::COUNT).map(|(register, rule)| {
            let value = match rule {
                RegisterRule::SameValue => Value::Register(register.0, 0),
                RegisterRule::Register(other) => Value::Register(other.0, 0),
                RegisterRule::Offset(offset) => Value::Saved(*offset),
                RegisterRule::ValOffset(offset) => Value::Cfa(*offset),
                RegisterRule::Expression(expression) => computed(expression, Value::SavedAtComputed),
                RegisterRule::ValExpression(expression) => computed(expression, Value::Computed),
                _ => Value::Lost,
            };
            (register.0, value)
        });
        Ok(Rule::Row(Row { is_signal: entry.is_signal_trampoline(), ..Row::new(cfa, changed, link.0) }))
    }
}

/// A binary's tables. One file may need both, since each of its objects had flags of its own.
#[derive(Default)]
pub(super) struct Tables {
    eh_frame: OnceCell<Table>,
    debug_frame: OnceCell<Table>,
}

impl Tables {
    pub fn rule(&self, binary: &Binary, machine: Machine, addr: ElfAddr) -> Option<Rule> {
        let first = self.eh_frame.get_or_init(|| Table::of_eh_frame(binary).unwrap_or_default());
        first.rule(eh_frame(&first.bytes), machine, addr).or_else(|| {
            let second = self.debug_frame.get_or_init(|| Table::of_debug_frame(binary).unwrap_or_default());
            second.rule(debug_frame(&second.bytes), machine, addr)
        })
    }
}
