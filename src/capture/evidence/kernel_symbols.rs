//! A kernel's symbol tables, and how they line up with a recording's addresses. There is no I/O here.

use crate::base::addr::{Address, ElfAddr, PAGE, ProcessAddr, Span};
use crate::base::proof::with_mark;
use crate::base::reason::Reason;
use crate::base::text::{self, Name};
use crate::symbols::SymbolTable;
use crate::symbols::kallsyms::{self, Kallsyms};
use rustc_hash::FxHashMap;
use std::sync::Arc;

const MOST_MODULES: usize = 4096;
/// A recorded mapping of this size or more is not the extent of the kernel's image.
const IMPLAUSIBLE_IMAGE_SIZE: u64 = 1 << 29;

pub(super) struct KernelSymbols {
    /// The functions of the kernel itself.
    pub core: Arc<SymbolTable>,
    /// What KASLR added to the addresses in `core`.
    pub shift: u64,
    /// It has at least the symbols that share an address with another.
    pub aliases: Vec<(ElfAddr, Vec<u8>)>,
}

impl KernelSymbols {
    pub fn of_list(list: &Kallsyms<'_>, shift: u64) -> Self {
        let mut aliases = Vec::new();
        for at_one_address in list.lines().chunk_by(|a, b| a.addr == b.addr) {
            if at_one_address.len() > 1 {
                aliases.extend(
                    at_one_address
                        .iter()
                        .map(|line| (line.addr, line.name.to_vec())),
                );
            }
        }
        Self {
            core: Arc::new(list.table(b"")),
            shift,

            aliases,
        }
    }

    /// A table that has the recorded addresses already.
    pub fn of_table(core: Arc<SymbolTable>) -> Self {
        Self {
            core,
            shift: 0,
            aliases: Vec::new(),
        }
    }

    /// Whether `addr` lies between the kernel's first function and its last.
    pub fn spans(&self, addr: ProcessAddr) -> bool {
        let entries = self.core.entries();
        let (Some(first), Some(last)) = (entries.first(), entries.last()) else {
            return false;
        };
        (first.span.start.0..last.span.end.0).contains(&addr.0.wrapping_sub(self.shift))
    }
}

/// The functions of each module in a list. Each module moves by itself, so the list must be from the recording's boot.
#[derive(Default)]
pub(super) struct ListedModules(FxHashMap<Name, SymbolTable>);

impl ListedModules {
    pub fn of(list: &Kallsyms<'_>) -> Self {
        let of_each_line = list.lines().iter().map(|line| line.module);
        let mut names: Vec<_> = of_each_line.filter(|module| !module.is_empty()).collect();
        names.sort_unstable();
        names.dedup();
        names.truncate(MOST_MODULES);
        let tables = names
            .into_iter()
            .map(|module| (Name::new(module), list.table(module)));
        Self(tables.collect())
    }

    /// The functions of a module, if it starts in `span`. One that was loaded again since the recording is elsewhere.
    pub fn at(&self, name: &Name, span: Span<ProcessAddr>) -> Option<&SymbolTable> {
        let table = self.0.get(name)?;
        let first = table.entries().first()?;
        span.contains(ProcessAddr(first.span.start.0))
            .then_some(table)
    }
}

/// Where a recording has the kernel.
#[derive(Clone, Copy)]
pub(super) struct KernelPosition<'a> {
    /// The symbol that `base` is the address of.
    pub symbol: &'a [u8],
    pub base: ProcessAddr,
    pub size: u64,
}

impl KernelPosition<'_> {
    /// How far the recorded kernel was from where a symbol file has it.
    pub fn shift_from(self, address_of: impl Fn(&[u8]) -> Option<ElfAddr>) -> Result<u64, Reason> {
        let base = address_of(self.symbol).ok_or(Reason::OtherKernel)?;
        // A list has no build ID, but the recorded mapping ends at one of these, if at any.
        let ends = [address_of(b"_etext"), address_of(b"_edata")];
        let sizes: Vec<u64> = ends
            .into_iter()
            .flatten()
            .map(|end| end.since(base))
            .collect();
        let can_check_size = self.size < IMPLAUSIBLE_IMAGE_SIZE && !sizes.is_empty();
        if can_check_size && !sizes.contains(&self.size) {
            return Err(Reason::OtherKernel);
        }
        let shift = self.base.0.wrapping_sub(base.0);
        if !shift.is_multiple_of(PAGE) {
            return Err(Reason::OtherKernel);
        }
        Ok(shift)
    }

    /// Whether a symbol list has the kernel at this very place.
    pub fn is_same_in(self, list: &[u8]) -> bool {
        let mut lines = text::lines(list).filter_map(kallsyms::parse_line);
        let base = lines.find(|line| *line.name == *self.symbol);
        base.is_some_and(|line| line.addr.0 == self.base.0)
    }
}

/// The functions of a module at `span`, by their distance from its start.
pub(super) fn relative(table: &SymbolTable, span: Span<ProcessAddr>) -> SymbolTable {
    let entries = table.entries().iter();
    let inside = entries.filter(|entry| span.contains(ProcessAddr(entry.span.start.0)));
    SymbolTable::new(inside.map(|entry| {
        let distance = ElfAddr(entry.span.start.0 - span.start.0);
        (
            Span::sized(distance, entry.span.len()),
            table.name(entry),
            entry.source,
        )
    }))
}

/// The same functions with unproven names.
pub(super) fn marked(table: &SymbolTable) -> SymbolTable {
    let entries = table.entries().iter();
    SymbolTable::new(entries.map(|entry| (entry.span, with_mark(table.name(entry)), entry.source)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_must_fit_the_recorded_size_and_be_whole_pages_away() {
        let address_of = |name: &[u8]| match name {
            b"_text" => Some(ElfAddr(0x10_0000)),
            b"_etext" => Some(ElfAddr(0x10_5000)),
            _ => None,
        };
        let cases: [(&[u8], u64, u64, _); 6] = [
            (b"_text", 0x10_0000, 0x5000, Ok(0)),
            (b"_text", 0x30_0000, 0x5000, Ok(0x20_0000)),
            (b"_text", 0x30_0000, u64::MAX, Ok(0x20_0000)),
            (b"_text", 0x30_0000, 0x6000, Err(Reason::OtherKernel)),
            (b"_text", 0x30_0008, 0x5000, Err(Reason::OtherKernel)),
            (b"_stext", 0x30_0000, 0x5000, Err(Reason::OtherKernel)),
        ];
        for (symbol, base, size, expected) in cases {
            let base = ProcessAddr(base);
            let recorded = KernelPosition { symbol, base, size };
            assert_eq!(recorded.shift_from(address_of), expected);
        }
    }
}
