//! What has been read from each binary. None of it depends on a mapping, so it serves all the batches of a stream.

use super::arch::Arch;
use super::rule::Rule;
use super::setup::FrameSetup;
use super::tables::UnwindTables;
use super::{go_frames, go_switch, layout};
use crate::base::addr::{Address, ElfAddr, FileOffset, ProcessAddr, Span};
use crate::base::mapping::JIT;
use crate::perfdata::recording::frame_layout::{FrameLayout, FrameState};
use crate::perfdata::recording::timeline::MapId;
use crate::resolve::Resolver;
use crate::symbols::mapped_binary::MappedBinary;
use crate::symbols::{Binary, Entry, SymbolTable};
use rustc_hash::FxHashMap;
use rustc_hash::FxHashSet;
use std::sync::Arc;

/// The prefix of the functions that V8 generates when it is built. They are in its binary, but behave like JIT code.
pub(super) const V8_BUILTIN: &str = "Builtins_";
/// The prefix of the trampolines that CPython makes for its functions.
pub(super) const PYTHON_TRAMPOLINE: &str = "py::";
/// No more than this many bytes of a function are searched for its prologue and epilogues.
const MOST_CODE: u64 = 64 << 10;

#[derive(Default)]
pub(crate) struct KnownBinaries(FxHashMap<*const Binary, KnownBinary>);

pub(super) struct KnownBinary {
    /// It is held, so that no other takes its address.
    binary: Arc<Binary>,
    is_jit: bool,
    pub is_go: bool,
    tables: UnwindTables,
    /// By the start of each function.
    layouts: FxHashMap<ElfAddr, FrameLayout>,
    setups: FxHashMap<ElfAddr, FrameSetup>,
    /// By the start of each closure that Go runs on the system stack.
    callers_of_switch: FxHashMap<ElfAddr, Option<ElfAddr>>,
}

impl KnownBinaries {
    pub(super) fn of(&mut self, mapped: &MappedBinary) -> &mut KnownBinary {
        let known = self.0.entry(Arc::as_ptr(&mapped.binary));
        known.or_insert_with(|| KnownBinary {
            binary: mapped.binary.clone(),
            is_jit: is_jit(mapped),
            is_go: is_go(&mapped.binary),
            tables: UnwindTables::default(),
            layouts: FxHashMap::default(),
            setups: FxHashMap::default(),
            callers_of_switch: FxHashMap::default(),
        })
    }

    /// Lets go of each binary that is not `in_use`.
    pub fn release(&mut self, in_use: &FxHashSet<*const Binary>) {
        self.0.retain(|binary, _| in_use.contains(binary));
    }

    pub(super) fn state_at(
        &mut self,
        resolver: &Resolver<'_>,
        map: MapId,
        addr: ProcessAddr,
    ) -> FrameState {
        match self.layout_at(resolver, map, addr) {
            Some((layout, offset)) => layout.at(offset),
            None => FrameState::Unknown,
        }
    }

    /// The layout of the function at an address, and how far into the function that is. Where the binary's code is
    /// not at hand, it is the layout that the recording carries.
    pub fn layout_at<'a>(
        &'a mut self,
        resolver: &'a Resolver<'_>,
        map: MapId,
        addr: ProcessAddr,
    ) -> Option<(&'a FrameLayout, u64)> {
        let arch = Arch::of(&resolver.session)?;
        let resolutions = resolver.resolutions(map);
        let (mapped, distance) = resolutions.at(addr).ok()?;
        // A thread in a system call is at the next instruction, which for `rt_sigreturn` is past its function's end.
        let function = function_at(mapped, distance)
            .or_else(|| function_at(mapped, distance.checked_sub(1)?))?;
        let offset = mapped.addr(distance)?.since(function.span.start);
        if has_code(&mapped.binary, arch) {
            return Some((self.of(mapped).layout(arch, function), offset));
        }
        let start = FileOffset(mapped.offset.plus(distance).0.saturating_sub(offset));
        Some((resolver.carried_layout(map, addr, start)?, offset))
    }
}

impl KnownBinary {
    /// The rule at `addr`, if an unwind table has an entry for it.
    pub fn rule(&self, arch: Arch, addr: ElfAddr) -> Option<Rule> {
        self.tables.rule(&self.binary, arch, addr)
    }

    /// Where a function sets its frame pointer, if it is Go's. Those that do not set it have no frame at all.
    pub fn go_setup(&mut self, arch: Arch, function: &Entry) -> Option<FrameSetup> {
        if !self.is_go || !has_code(&self.binary, arch) {
            return None;
        }
        let known = self.setups.entry(function.span.start);
        Some(
            *known.or_insert_with(|| FrameSetup::find(arch, &code_of(&self.binary, function.span))),
        )
    }

    /// The return address of the function at `switch`, if that is Go's `systemstack` and has called `closure`.
    pub fn caller_of_switch(&mut self, switch: ElfAddr, closure: ElfAddr) -> Option<ElfAddr> {
        let binary = &*self.binary;
        let table = binary.any_table();
        let switch = table.find(switch)?;
        if !self.is_go || layout::bare(table.name(switch)) != go_switch::SYSTEMSTACK {
            return None;
        }
        let closure = table.find(closure)?;
        let known = self.callers_of_switch.entry(closure.span.start);
        *known.or_insert_with(|| go_switch::return_address(binary, switch, closure))
    }

    fn layout(&mut self, arch: Arch, function: &Entry) -> &FrameLayout {
        let start = function.span.start;
        if !self.layouts.contains_key(&start) {
            let layout = self.find_layout(arch, function);
            self.layouts.insert(start, layout);
        }
        &self.layouts[&start]
    }

    fn find_layout(&self, arch: Arch, function: &Entry) -> FrameLayout {
        let table = self.binary.any_table();
        let name = table.name(function);
        if layout::starts_go_stack(name) {
            return FrameLayout::throughout(FrameState::Outermost);
        }
        if arch == Arch::X86 && go_frames::FRAMED_BY_CALLER.contains(&layout::bare(name)) {
            return FrameLayout::throughout(FrameState::Made);
        }
        // These runtimes leave out frames of their own on purpose. The chain goes on truly, through the user's code.
        if name.starts_with(V8_BUILTIN) || name.starts_with(PYTHON_TRAMPOLINE) {
            return FrameLayout::default();
        }
        let found = self.read_layout(arch, function.span);
        let next = function_after(table, function).and_then(|next| name_of(table, next));
        if layout::starts_c_stack(name_of(table, function), next) {
            return layout::as_stack_start(found);
        }
        found
    }

    fn read_layout(&self, arch: Arch, function: Span<ElfAddr>) -> FrameLayout {
        let binary = &*self.binary;
        let mut by_table = self.tables.layout_by_eh_frame(binary, arch, function);
        // Go's entries never mention the frame pointer, although it keeps one.
        if by_table.is_empty() && !self.is_go {
            by_table = self.tables.layout_by_debug_frame(binary, arch, function);
        }
        // A JIT has conventions of its own, so its instructions show nothing.
        if self.is_jit {
            return by_table;
        }
        if !by_table.is_empty() && arch == Arch::X86 {
            return by_table;
        }
        let code = code_of(binary, function);
        if code.is_empty() {
            by_table
        } else if by_table.is_empty() {
            layout::from_code(arch, &code, self.is_go)
        } else {
            layout::with_arm_setup(by_table, &code)
        }
    }
}

pub(super) fn function_at(mapped: &MappedBinary, distance: u64) -> Option<&Entry> {
    mapped.function_in(mapped.binary.any_table(), distance).ok()
}

fn function_after<'a>(table: &'a SymbolTable, function: &Entry) -> Option<&'a Entry> {
    /// Functions are aligned, to no more than this.
    const MOST_PADDING: u64 = 64;
    table
        .within(Span::sized(function.span.end, MOST_PADDING))
        .first()
}

fn name_of<'a>(table: &'a SymbolTable, function: &Entry) -> Option<&'a str> {
    function.is_named().then(|| table.name(function))
}

pub(super) fn is_jit(mapped: &MappedBinary) -> bool {
    *mapped.name == *JIT.as_bytes()
}

fn is_go(binary: &Binary) -> bool {
    if let Some(elf) = binary.elf().filter(|elf| elf.has_code()) {
        let mut names = elf.sections.iter().map(|section| &*section.name);
        return names
            .any(|name| matches!(name, ".gopclntab" | ".go.buildinfo" | ".note.go.buildid"));
    }
    // We have only its names, as in a recording that was mailed.
    let table = binary.any_table();
    let mut functions = table.entries().iter();
    functions.any(|function| layout::starts_go_stack(table.name(function)))
}

/// Whether we have more of a binary than its names, and can read its instructions.
fn has_code(binary: &Binary, arch: Arch) -> bool {
    match binary.elf() {
        Some(elf) => elf.has_code() && elf.is_64_bit && elf.machine == arch.machine(),
        None => matches!(binary, Binary::Jit(_)),
    }
}

fn code_of(binary: &Binary, function: Span<ElfAddr>) -> Vec<u8> {
    code_at(binary, function.start, function.len().min(MOST_CODE))
}

/// Up to `len` bytes of a binary's code. The result is empty if we have only the binary's names.
pub(super) fn code_at(binary: &Binary, addr: ElfAddr, len: u64) -> Vec<u8> {
    if let Binary::Jit(function) = binary {
        let from_addr = function.code.iter().skip(addr.0 as usize);
        return from_addr.take(len as usize).copied().collect();
    }
    match binary.elf() {
        Some(elf) if elf.has_code() => elf.read_at(addr, len).unwrap_or_default(),
        _ => Vec::new(),
    }
}
