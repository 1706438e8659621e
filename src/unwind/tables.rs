//! Reads unwind rules from a binary's call frame information, which is in `.eh_frame` and `.debug_frame`.

use super::arch::Arch;
use super::cut::Cut;
use super::registers::Registers;
use super::rule::{Rule, UnwindRow, ValueRule};
use crate::base::addr::{Address, ElfAddr, Span};
use crate::perfdata::recording::frame_layout::{FrameLayout, FrameState};
use crate::symbols::elf::{Elf, Section};
use crate::symbols::{Binary, with_go_unwind_tables};
use gimli::{
    BaseAddresses, CfaRule, CieOrFde, DebugFrame, EhFrame, EhFrameHdr, EndianSlice,
    FrameDescriptionEntry, LittleEndian, Register, RegisterRule, UnwindContext, UnwindExpression,
    UnwindSection, UnwindTableRow, Vendor,
};
use rustc_hash::FxHashMap;
use std::cell::OnceCell;

const ADDRESS_SIZE: u8 = 8;
/// Real expressions take a few bytes. Each address keeps a copy, so a longer one than this is not used.
const LONGEST_EXPRESSION: usize = 64;

type SectionBytes<'a> = EndianSlice<'a, LittleEndian>;

/// A binary's two tables, each read when it is first needed. One binary may need both, since each of its object files
/// was compiled with flags of its own.
#[derive(Default)]
pub(super) struct UnwindTables {
    eh_frame: OnceCell<FrameTable>,
    debug_frame: OnceCell<FrameTable>,
    /// Stripped Go has neither, so this one is made from its table of functions.
    go: OnceCell<FrameTable>,
}

impl UnwindTables {
    /// The rule at `addr`, if a table has an entry for it.
    pub fn rule(&self, binary: &Binary, arch: Arch, addr: ElfAddr) -> Option<Rule> {
        let table = self.eh_frame(binary);
        if let Some(rule) = table.rule(eh_frame(&table.bytes), arch, addr) {
            return Some(rule);
        }
        let table = self.debug_frame(binary);
        if !table.bytes.is_empty() {
            return table.rule(debug_frame(&table.bytes), arch, addr);
        }
        let table = self
            .go
            .get_or_init(|| FrameTable::of_go(binary).unwrap_or_default());
        match table.rule(eh_frame(&table.bytes), arch, addr)? {
            // It says this of the functions that switch stacks, which do have callers.
            Rule::Outermost => None,
            rule => Some(rule),
        }
    }

    /// The layout of a function, which is empty if the table has no entry for it.
    pub fn layout_by_eh_frame(
        &self,
        binary: &Binary,
        arch: Arch,
        function: Span<ElfAddr>,
    ) -> FrameLayout {
        let table = self.eh_frame(binary);
        table.layout(eh_frame(&table.bytes), arch, function)
    }

    pub fn layout_by_debug_frame(
        &self,
        binary: &Binary,
        arch: Arch,
        function: Span<ElfAddr>,
    ) -> FrameLayout {
        let table = self.debug_frame(binary);
        table.layout(debug_frame(&table.bytes), arch, function)
    }

    fn eh_frame(&self, binary: &Binary) -> &FrameTable {
        self.eh_frame.get_or_init(|| {
            binary
                .elf()
                .and_then(FrameTable::of_eh_frame)
                .unwrap_or_default()
        })
    }

    fn debug_frame(&self, binary: &Binary) -> &FrameTable {
        self.debug_frame
            .get_or_init(|| FrameTable::of_debug_frame(binary).unwrap_or_default())
    }
}

/// One section of call frame information.
#[derive(Default)]
struct FrameTable {
    bytes: Vec<u8>,
    bases: BaseAddresses,
    /// The section's entries, in the order of their addresses.
    index: Vec<IndexedFde>,
}

/// Where to find the frame description entry (FDE) of one function.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct IndexedFde {
    function_start: ElfAddr,
    /// The entry's offset in the section.
    offset: usize,
}

impl FrameTable {
    fn of_go(binary: &Binary) -> Option<Self> {
        Self::of_eh_frame(&with_go_unwind_tables(binary.elf()?)?)
    }

    fn of_eh_frame(elf: &Elf) -> Option<Self> {
        let section = elf.section(".eh_frame")?;
        let bytes = elf.data(section).ok()?;
        let bases = BaseAddresses::default().set_eh_frame(section.addr.0);
        let index = match linker_index(elf, section) {
            Some(index) => index,
            None => build_index(eh_frame(&bytes), &bases),
        };
        Some(Self {
            bytes,
            bases,
            index,
        })
    }

    fn of_debug_frame(binary: &Binary) -> Option<Self> {
        let bytes = if let Binary::Jit(function) = binary {
            function
                .unwinding
                .as_ref()?
                .debug_frame(0, function.size, 0)
        } else {
            let mut files = binary.elf().into_iter().chain(&binary.debug().files);
            files.find_map(|file| file.data_of(".debug_frame"))?
        };
        let bases = BaseAddresses::default();
        let mut index = build_index(debug_frame(&bytes), &bases);
        // A linker leaves the entries of the functions that it drops, at address 0.
        if binary.elf().is_some() {
            index.retain(|fde| fde.function_start.0 != 0);
        }
        Some(Self {
            bytes,
            bases,
            index,
        })
    }

    /// `section` is gimli's view of this table's bytes.
    fn rule<'a, S: UnwindSection<SectionBytes<'a>>>(
        &self,
        section: S,
        arch: Arch,
        addr: ElfAddr,
    ) -> Option<Rule> {
        let after = self.index.partition_point(|fde| fde.function_start <= addr);
        let offset = self.index[..after].last()?.offset;
        let fde = section
            .fde_from_offset(&self.bases, offset.into(), S::cie_from_offset)
            .ok()?;
        if !fde.contains(addr.0) {
            return None;
        }
        Some(self.rule_in_fde(&section, &fde, arch, addr))
    }

    /// Goes through the rows of each entry that has some of `function`.
    fn layout<'a, S: UnwindSection<SectionBytes<'a>>>(
        &self,
        section: S,
        arch: Arch,
        function: Span<ElfAddr>,
    ) -> FrameLayout {
        let first = self
            .index
            .partition_point(|fde| fde.function_start <= function.start);
        let end = self
            .index
            .partition_point(|fde| fde.function_start < function.end);
        let mut layout = FrameLayout::default();
        let mut context = UnwindContext::new();
        for indexed in self.index.iter().take(end).skip(first.saturating_sub(1)) {
            let offset = indexed.offset.into();
            let Ok(fde) = section.fde_from_offset(&self.bases, offset, S::cie_from_offset) else {
                continue;
            };
            let Ok(mut rows) = fde.rows(&section, &self.bases, &mut context) else {
                continue;
            };
            let link = fde.cie().return_address_register();
            while let Ok(Some(row)) = rows.next_row()
                && row.start_address() < function.end.0
            {
                let span = Span {
                    start: ElfAddr(row.start_address()),
                    end: ElfAddr(row.end_address()),
                };
                let Some(part) = span.intersect(function) else {
                    continue;
                };
                let state = frame_state(&section, arch, row, link);
                layout.set_from(part.start.since(function.start), state);
                if part.end < function.end {
                    layout.set_from(part.end.since(function.start), FrameState::Unknown);
                }
            }
        }
        layout
    }

    fn rule_in_fde<'a, S: UnwindSection<SectionBytes<'a>>>(
        &self,
        section: &S,
        fde: &FrameDescriptionEntry<SectionBytes<'a>>,
        arch: Arch,
        addr: ElfAddr,
    ) -> Rule {
        let mut context = UnwindContext::new();
        let Ok(row) = fde.unwind_info_for_address(section, &self.bases, &mut context, addr.0)
        else {
            return Rule::Stop(Cut::WrongTable);
        };
        let link = fde.cie().return_address_register();
        if is_outermost(arch, row, link) {
            return Rule::Outermost;
        }
        let cfa = match row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => {
                ValueRule::Register(register.0, *offset)
            }
            CfaRule::Expression(expression) => {
                copy_expression(section, expression).map_or(ValueRule::Lost, ValueRule::Computed)
            }
        };
        let mut changed = Vec::new();
        for (register, rule) in row.registers() {
            if register.0 < Registers::COUNT {
                changed.push((register.0, value_rule(section, *register, rule)));
            }
        }
        Rule::Row(UnwindRow {
            is_signal: fde.is_signal_trampoline(),
            ..UnwindRow::new(cfa, changed, link.0)
        })
    }
}

fn is_outermost(arch: Arch, row: &UnwindTableRow<usize>, link: Register) -> bool {
    match row.register(link) {
        Some(rule) => rule == RegisterRule::Undefined,
        // On arm64, a return address that has no rule is still in its register. x86 has no such register.
        None => arch == Arch::X86,
    }
}

/// What a row says of the frame pointer. The kernel expects it to point at the caller's, with the return address next.
fn frame_state<'a>(
    section: &impl UnwindSection<SectionBytes<'a>>,
    arch: Arch,
    row: &UnwindTableRow<usize>,
    link: Register,
) -> FrameState {
    /// `DW_OP_breg6 0`, which is the address in rbp.
    const AT_RBP: &[u8] = &[0x76, 0];
    if is_outermost(arch, row, link) {
        return FrameState::Outermost;
    }
    let fp = Register(arch.fp());
    let cfa_at_frame = CfaRule::RegisterAndOffset {
        register: fp,
        offset: 16,
    };
    let is_made = match (arch, row.register(fp), row.register(link)) {
        (Arch::X86, ..) if *row.cfa() == cfa_at_frame => true,
        // A function that aligns its stack keeps the CFA elsewhere, and copies the return address into its frame.
        // gcc leaves the rule for rbp in place after `leave`, so only the CFA shows that the frame is still there.
        (Arch::X86, Some(RegisterRule::Expression(saved_at)), _) => {
            matches!(row.cfa(), CfaRule::Expression(_))
                && copy_expression(section, &saved_at).as_deref() == Some(AT_RBP)
        }
        (Arch::Arm, _, None | Some(RegisterRule::SameValue)) => return FrameState::InLinkRegister,
        (Arch::Arm, Some(RegisterRule::Offset(fp_at)), Some(RegisterRule::Offset(link_at))) => {
            link_at.wrapping_sub(fp_at) == 8
        }
        _ => false,
    };
    if is_made {
        FrameState::Made
    } else {
        FrameState::Missing
    }
}

/// Converts gimli's rule for a register to ours, which does not refer to the section.
fn value_rule<'a>(
    section: &impl UnwindSection<SectionBytes<'a>>,
    register: Register,
    rule: &RegisterRule<usize>,
) -> ValueRule {
    match rule {
        RegisterRule::SameValue => ValueRule::Register(register.0, 0),
        RegisterRule::Register(other) => ValueRule::Register(other.0, 0),
        RegisterRule::Offset(offset) => ValueRule::Saved(*offset),
        RegisterRule::ValOffset(offset) => ValueRule::Cfa(*offset),
        RegisterRule::Expression(expression) => {
            copy_expression(section, expression).map_or(ValueRule::Lost, ValueRule::SavedAtComputed)
        }
        RegisterRule::ValExpression(expression) => {
            copy_expression(section, expression).map_or(ValueRule::Lost, ValueRule::Computed)
        }
        _ => ValueRule::Lost,
    }
}

fn copy_expression<'a>(
    section: &impl UnwindSection<SectionBytes<'a>>,
    expression: &UnwindExpression<usize>,
) -> Option<Box<[u8]>> {
    if expression.length > LONGEST_EXPRESSION {
        return None;
    }
    Some(expression.get(section).ok()?.0.slice().into())
}

/// The vendor is the same for every architecture, since only arm64's tables have instructions that depend on it.
fn eh_frame(bytes: &[u8]) -> EhFrame<SectionBytes<'_>> {
    let mut section = EhFrame::new(bytes, LittleEndian);
    section.set_address_size(ADDRESS_SIZE);
    section.set_vendor(Vendor::AArch64);
    section
}

fn debug_frame(bytes: &[u8]) -> DebugFrame<SectionBytes<'_>> {
    let mut section = DebugFrame::new(bytes, LittleEndian);
    section.set_address_size(ADDRESS_SIZE);
    section.set_vendor(Vendor::AArch64);
    section
}

/// The index in `.eh_frame_hdr`, which saves reading every entry. `None` if it is damaged, or if there is none, as may
/// be so in a static program.
fn linker_index(elf: &Elf, eh_frame: &Section) -> Option<Vec<IndexedFde>> {
    let section = elf.section(".eh_frame_hdr")?;
    let bytes = elf.data(section).ok()?;
    let bases = BaseAddresses::default().set_eh_frame_hdr(section.addr.0);
    let header = EhFrameHdr::new(&bytes, LittleEndian)
        .parse(&bases, ADDRESS_SIZE)
        .ok()?;
    let table = header.table()?;
    let mut rows = table.iter(&bases);
    let mut index = Vec::new();
    while let Some((function_start, fde)) = rows.next().ok()? {
        let function_start = ElfAddr(function_start.direct().ok()?);
        let fde = ElfAddr(fde.direct().ok()?);
        if !eh_frame.in_memory().contains(fde) {
            return None;
        }
        let offset = fde.since(eh_frame.addr) as usize;
        index.push(IndexedFde {
            function_start,
            offset,
        });
    }
    let is_sorted = index.is_sorted_by(|one, next| one.function_start < next.function_start);
    is_sorted.then_some(index)
}

/// Makes an index by reading every entry of a section.
fn build_index<'a, S: UnwindSection<SectionBytes<'a>>>(
    section: S,
    bases: &BaseAddresses,
) -> Vec<IndexedFde> {
    let mut index = Vec::new();
    // Many entries share one common information entry (CIE), which is parsed only once.
    let mut cies = FxHashMap::default();
    let mut entries = section.entries(bases);
    while let Ok(Some(entry)) = entries.next() {
        let CieOrFde::Fde(partial) = entry else {
            continue;
        };
        let parsed = partial.parse(|section, bases, offset| {
            let known = cies.entry(gimli::UnwindOffset::into(offset));
            known
                .or_insert_with(|| section.cie_from_offset(bases, offset))
                .clone()
        });
        if let Ok(fde) = parsed
            && fde.len() > 0
        {
            index.push(IndexedFde {
                function_start: ElfAddr(fde.initial_address()),
                offset: fde.offset(),
            });
        }
    }
    index.sort_unstable();
    index
}
