//! Reads a binary to answer what a walk asks about an address: its unwind rule, and whether a call ends there.

use super::arch::{Arch, LONGEST_CALL};
use super::binaries::{KnownBinaries, V8_BUILTIN, code_at, function_at, is_jit};
use super::cut::Cut;
use super::layout::starts_go_stack;
use super::rule::{Caller, Rule};
use super::untabled::{self, Site, SitePosition};
use crate::base::addr::{Address, ElfAddr, ProcessAddr, Span};
use crate::base::reason::Reason;
use crate::perfdata::recording::frame_layout::FrameState;
use crate::perfdata::recording::timeline::{AddressSpaceId, MapId};
use crate::resolve::Resolver;
use crate::runtimes::runtime::Runtime;
use crate::symbols::Binary;
use crate::symbols::mapped_binary::MappedBinary;
use object::Endianness;
use object::elf::FileHeader64;
use rustc_hash::FxHashMap;
use std::mem::offset_of;
use std::sync::Arc;

/// This many bytes are enough to recognize a return, a PLT stub or the end of a signal handler.
const BYTES_AHEAD: u64 = 16;
/// This many bytes are enough to recognize a prologue.
const PROLOGUE_BYTES: u64 = 8;

pub(super) struct RuleFinder<'a> {
    resolver: &'a Resolver<'a>,
    pub known: KnownBinaries,
    runtime_has_frames: FxHashMap<AddressSpaceId, bool>,
    causes_without_frame: FxHashMap<MapId, Cut>,
}

#[derive(PartialEq, Eq)]
pub(super) struct FunctionIdentity {
    binary: *const Binary,
    span: Span<ElfAddr>,
}

impl<'a> RuleFinder<'a> {
    pub fn new(resolver: &'a Resolver<'a>, known: KnownBinaries) -> Self {
        Self {
            resolver,
            known,
            runtime_has_frames: FxHashMap::default(),
            causes_without_frame: FxHashMap::default(),
        }
    }

    /// The rule for a frame that was interrupted at `addr`, or else has made a call whose last byte is there.
    pub fn rule(
        &mut self,
        arch: Arch,
        space: AddressSpaceId,
        map: MapId,
        addr: ProcessAddr,
        was_interrupted: bool,
    ) -> Rule {
        match self.resolver.resolutions(map).at(addr) {
            Ok((mapped, distance)) if !mapped.has_only_carried_names() => {
                self.rule_in_binary(arch, space, mapped, distance, was_interrupted)
            }
            Err(reason) if is_of_runtime(reason) => {
                let site = Site {
                    has_frames: self.runtime_has_frames(space),
                    ..Site::default()
                };
                untabled::rule(arch, &site, Cut::Jit)
            }
            _ => untabled::rule(arch, &Site::default(), Cut::NoBinary),
        }
    }

    fn rule_in_binary(
        &mut self,
        arch: Arch,
        space: AddressSpaceId,
        mapped: &MappedBinary,
        distance: u64,
        was_interrupted: bool,
    ) -> Rule {
        let binary = &*mapped.binary;
        let Some(addr) = mapped.addr(distance) else {
            return Rule::Stop(Cut::NoTable);
        };
        // This is the next instruction that the frame will execute.
        let pc = if was_interrupted { addr } else { addr.plus(1) };
        let ahead = code_at(binary, pc, BYTES_AHEAD);
        // Not every C library has a table for the end of a signal handler, and the byte before may be another function's.
        if let Some(row) = arch.sigreturn(&ahead) {
            return Rule::Row(row);
        }
        let symbol = function_at(mapped, distance);
        let function = symbol.map_or("", |symbol| binary.any_table().name(symbol));
        if starts_go_stack(function) {
            return Rule::Outermost;
        }
        let known = self.known.of(mapped);
        if let Some(rule) = known.rule(arch, addr) {
            return rule;
        }
        let is_jit = is_jit(mapped);
        if !is_jit && is_at_entry_point(binary, addr) {
            return Rule::Outermost;
        }

        let mut site = Site {
            function,
            ahead,
            was_interrupted,
            ..Site::default()
        };
        // In an injected recording, one symbol covers all the versions of a JIT's function. Its bounds are the
        // function's only if it starts where this code does.
        if let Some(symbol) = symbol
            && (!is_jit || mapped.addr(0) == Some(symbol.span.start))
        {
            site.position = Some(SitePosition {
                offset: pc.since(symbol.span.start),
                function_size: symbol.span.len(),
            });
            site.start = code_at(binary, symbol.span.start, PROLOGUE_BYTES);
            site.go_setup = known.go_setup(arch, symbol);
        }
        site.before = code_before(binary, pc);
        site.has_frames =
            (is_jit || function.starts_with(V8_BUILTIN)) && self.runtime_has_frames(space);
        let cause = if is_jit {
            Cut::Jit
        } else if site.go_setup.is_some() {
            Cut::GoRuntime
        } else {
            Cut::NoTable
        };
        untabled::rule(arch, &site, cause)
    }

    pub fn frame_state(&mut self, map: MapId, addr: ProcessAddr) -> FrameState {
        self.known.state_at(self.resolver, map, addr)
    }

    /// Why a call chain goes astray at an address whose frame state is unknown.
    pub fn chain_cause(&self, map: MapId, addr: ProcessAddr) -> Cut {
        match self.resolver.resolutions(map).at(addr) {
            Ok((mapped, _)) if is_jit(mapped) => Cut::JitChain,
            Ok(_) => Cut::NoFramePointer,
            Err(reason) if is_of_runtime(reason) => Cut::JitChain,
            Err(_) => Cut::NoBinary,
        }
    }

    /// Why a call chain goes astray at an address where the frame pointer is not the function's own.
    pub fn cause_without_frame(&mut self, map: MapId, addr: ProcessAddr) -> Cut {
        if let Some(&cause) = self.causes_without_frame.get(&map) {
            return cause;
        }
        let is_go = match self.resolver.resolutions(map).at(addr) {
            Ok((mapped, _)) => self.known.of(mapped).is_go,
            Err(_) => false,
        };
        let cause = if !is_go {
            Cut::NoFramePointer
        } else if self.resolver.session.facts.is_from_our_recorder {
            Cut::GoUnrecorded
        } else {
            Cut::GoRuntime
        };
        self.causes_without_frame.insert(map, cause);
        cause
    }

    /// Go lists all its functions, so no call ends at such an address. A chain has one where a signal handler or a
    /// panic returns to a function's first instruction.
    pub fn is_between_go_functions(&mut self, map: MapId, addr: ProcessAddr) -> bool {
        match self.resolver.resolutions(map).at(addr) {
            Ok((mapped, distance)) => {
                function_at(mapped, distance).is_none() && self.known.of(mapped).is_go
            }
            Err(_) => false,
        }
    }

    /// The return address of the code at `addr`, if that is Go's switch to the system stack and has called `callee`.
    pub fn caller_of_switch(
        &mut self,
        map: MapId,
        addr: ProcessAddr,
        callee: ProcessAddr,
    ) -> Option<ProcessAddr> {
        let resolutions = self.resolver.resolutions(map);
        let (mapped, distance) = resolutions.at(addr).ok()?;
        let switch = mapped.addr(distance)?;
        // All three functions are in the one text of Go's runtime.
        let closure = switch.plus(callee.since(addr));
        let return_address = self.known.of(mapped).caller_of_switch(switch, closure)?;
        Some(addr.plus(return_address.since(switch)))
    }

    pub fn runtime_has_frames(&mut self, space: AddressSpaceId) -> bool {
        let known = self.runtime_has_frames.entry(space);
        *known.or_insert_with(|| {
            self.resolver
                .runtime(space)
                .is_some_and(Runtime::has_frames)
        })
    }

    /// The kind of code that has a call whose last byte is at `addr`. `None` if no call ends there.
    pub fn caller(&self, arch: Arch, map: MapId, addr: ProcessAddr) -> Option<Caller> {
        let resolutions = self.resolver.resolutions(map);
        let Ok((mapped, distance)) = resolutions.at(addr) else {
            return Some(Caller::Runtime);
        };
        let binary = &*mapped.binary;
        let return_address = mapped.addr(distance)?.plus(1);
        // A runtime also pushes return addresses of its own making, so its instructions show nothing.
        if is_in_v8_runtime(mapped, distance) || is_jit(mapped) {
            return Some(Caller::Runtime);
        }
        let before = code_before(binary, return_address);
        if before.is_empty() || arch.ends_with_call(&before) {
            return Some(Caller::Native);
        }
        // Go gives each goroutine a first return address that no call has left.
        let function = function_at(mapped, distance);
        if function.is_some_and(|function| starts_go_stack(binary.any_table().name(function))) {
            return Some(Caller::Native);
        }
        // The kernel makes a signal handler return to code that no call comes before.
        let ahead = code_at(binary, return_address, BYTES_AHEAD);
        arch.sigreturn(&ahead).is_some().then_some(Caller::Native)
    }

    pub fn function(&self, map: MapId, addr: ProcessAddr) -> Option<FunctionIdentity> {
        let resolutions = self.resolver.resolutions(map);
        let (mapped, distance) = resolutions.at(addr).ok()?;
        Some(FunctionIdentity {
            binary: Arc::as_ptr(&mapped.binary),
            span: function_at(mapped, distance)?.span,
        })
    }
}

/// Whether code that has no name for this reason was made by a runtime.
fn is_of_runtime(reason: Reason) -> bool {
    matches!(
        reason,
        Reason::Anonymous | Reason::Contested | Reason::Assembly
    )
}

/// Whether the function is one of V8's builtins that may call JIT code. `CEntry` calls only C++.
fn is_in_v8_runtime(mapped: &MappedBinary, distance: u64) -> bool {
    let Some(symbol) = function_at(mapped, distance) else {
        return false;
    };
    match mapped
        .binary
        .any_table()
        .name(symbol)
        .strip_prefix(V8_BUILTIN)
    {
        Some(builtin) => !builtin.starts_with("CEntry"),
        None => false,
    }
}

/// Whether `addr` is among the first instructions of a program. Those of the dynamic linker have no unwind entry.
fn is_at_entry_point(binary: &Binary, addr: ElfAddr) -> bool {
    const FIRST_BYTES: u64 = 64;
    let Some(entry_point) = entry_point(binary) else {
        return false;
    };
    addr.since(entry_point) < FIRST_BYTES
        && function_span(binary, addr) == function_span(binary, entry_point)
}

fn entry_point(binary: &Binary) -> Option<ElfAddr> {
    // The field is at the same offset in a 32-bit header.
    const E_ENTRY: u64 = offset_of!(FileHeader64<Endianness>, e_entry) as u64;
    let elf = binary.elf()?;
    let bytes = elf.blob.read(E_ENTRY, 8).ok()?;
    elf.word(&bytes).map(ElfAddr)
}

fn function_span(binary: &Binary, addr: ElfAddr) -> Option<Span<ElfAddr>> {
    Some(binary.any_table().find(addr)?.span)
}

/// The bytes just before `end`: as many as a call can have, or as many as can be read.
fn code_before(binary: &Binary, end: ElfAddr) -> Vec<u8> {
    for len in (1..=LONGEST_CALL.min(end.0)).rev() {
        let code = code_at(binary, ElfAddr(end.0 - len), len);
        if code.len() as u64 == len {
            return code;
        }
    }
    Vec::new()
}
