//! Unwinds a sample's copy of the stack. This file finds the rule for each address, and `walk` follows them.

mod machine;
mod rule;
mod tables;
mod untabled;
mod walk;

use super::Cut;
use crate::addr::{Address, ElfAddr, ProcessAddr};
use crate::jit::runtime::Runtime;
use crate::mapping::JIT;
use crate::perfdata::sample::Stack;
use crate::placement::Placement;
use crate::reason::Reason;
use crate::recording::Cursor;
use crate::recording::timeline::{ImageId, MapId};
use crate::replay::Replay;
use crate::symbols::Binary;
use machine::{LONGEST_CALL, Machine};
use rule::Rule;
use rustc_hash::FxHashMap;
use std::sync::Arc;
use tables::Tables;
use untabled::Site;
use walk::Caller;

/// How the names start of the code that V8 makes when it is built.
const V8_BUILTIN: &str = "Builtins_";

/// Up to `len` bytes of a binary's code, or none if it has only names.
fn code_at(binary: &Binary, addr: ElfAddr, len: u64) -> Vec<u8> {
    match binary {
        Binary::Jit(function) => function.code.iter().skip(addr.0 as usize).take(len as usize).copied().collect(),
        _ => binary.elf().filter(|elf| elf.has_code()).and_then(|elf| elf.read_at(addr, len)).unwrap_or_default(),
    }
}

/// The same for the last bytes before `end`.
fn code_before(binary: &Binary, end: ElfAddr) -> Vec<u8> {
    let read =
        |len| Some(code_at(binary, ElfAddr(end.0.checked_sub(len)?), len)).filter(|code| code.len() as u64 == len);
    (1..=LONGEST_CALL).rev().find_map(read).unwrap_or_default()
}

/// Whether it is among the first instructions of a program. The dynamic linker's have no unwind entry.
fn is_at_entry(binary: &Binary, addr: ElfAddr) -> bool {
    let entry = binary.elf().and_then(|elf| elf.word(&elf.blob.read(24, 8).ok()?));
    let function = |addr| binary.table().find(addr).map(|entry| entry.span);
    entry.is_some_and(|entry| addr.0.wrapping_sub(entry) < 64 && function(addr) == function(ElfAddr(entry)))
}

/// What has been worked out about the code, for all samples.
pub(super) struct Unwinder<'a> {
    replay: &'a Replay<'a>,
    machine: Option<Machine>,
    tables: FxHashMap<*const Binary, Tables>,
    rules: FxHashMap<(MapId, ProcessAddr, bool), Rule>,
    callers: FxHashMap<(MapId, ProcessAddr), Option<Caller>>,
    has_frames: FxHashMap<ImageId, bool>,
}

/// The code as it was for one sample.
struct Moment<'a, 'b, 'c> {
    known: &'b mut Unwinder<'a>,
    cursor: &'b mut Cursor<'c>,
    machine: Machine,
    image: ImageId,
    time: u64,
}

/// The rule at `pc`, which is `distance` bytes into the code. A call's is that of the byte before.
fn rule_in(
    tables: &Tables,
    machine: Machine,
    (placed, distance): (&Placement, u64),
    was_interrupted: bool,
    has_frames: impl FnOnce() -> bool,
) -> Option<Rule> {
    let (binary, addr) = (&*placed.binary, placed.addr(distance)?);
    let pc = addr.plus((!was_interrupted).into());
    let ahead = code_at(binary, pc, 16);
    // Not every C library has a table for it, and the byte before may be another function's.
    if let Some(row) = machine.sigreturn(&ahead) {
        return Some(Rule::Row(row));
    }
    let entry = placed.entry(distance).ok();
    let function = entry.map_or("", |entry| binary.table().name(entry));
    // Go's tables give these a caller, though their stacks start there.
    if ["runtime.goexit", "runtime.mstart", "runtime.rt0_go"].contains(&function.trim_end_matches(".abi0")) {
        return Some(Rule::Outermost);
    } else if let Some(rule) = tables.rule(binary, machine, addr) {
        return Some(rule);
    }
    let is_jit = *placed.name == *JIT.as_bytes();
    if !is_jit && is_at_entry(binary, addr) {
        return Some(Rule::Outermost);
    }
    // In an injected recording one symbol covers all the versions of a JIT's function.
    let span = entry.map(|entry| entry.span).filter(|span| !is_jit || placed.addr(0) == Some(span.start));
    let site = Site {
        function,
        position: span.map(|span| (pc.since(span.start), span.len())),
        start: span.map(|span| code_at(binary, span.start, 8)).unwrap_or_default(),
        before: code_before(binary, pc),
        ahead,
        was_interrupted,
        has_frames: (is_jit || function.starts_with(V8_BUILTIN)) && has_frames(),
    };
    Some(untabled::rule(machine, &site, if is_jit { Cut::Jit } else { Cut::NoTable }))
}

/// What has made a call that ends with the byte `distance` bytes into the code, unless none does.
fn caller_in(machine: Machine, (placed, distance): (&Placement, u64)) -> Option<Caller> {
    let (binary, pc) = (&*placed.binary, placed.addr(distance)?.plus(1));
    let builtin = placed.entry(distance).ok().and_then(|entry| binary.table().name(entry).strip_prefix(V8_BUILTIN));
    // A runtime also pushes return addresses of its own making. V8's CEntry calls only C++.
    if *placed.name == *JIT.as_bytes() || builtin.is_some_and(|name| !name.starts_with("CEntry")) {
        return Some(Caller::Runtime);
    }
    let before = code_before(binary, pc);
    let is_call = before.is_empty() || machine.ends_with_call(&before);
    (is_call || machine.sigreturn(&code_at(binary, pc, 16)).is_some()).then_some(Caller::Native)
}

impl walk::Code for Moment<'_, '_, '_> {
    #[inline]
    fn rule(&mut self, pc: ProcessAddr, was_interrupted: bool) -> Option<&Rule> {
        let (addr, machine, image) = (pc.plus(if was_interrupted { 0 } else { u64::MAX }), self.machine, self.image);
        let map = self.cursor.map(image, addr, self.time)?;
        let Unwinder { replay, tables, rules, has_frames, .. } = self.known;
        Some(rules.entry((map, pc, was_interrupted)).or_insert_with(|| {
            let mut has_frames =
                || *has_frames.entry(image).or_insert_with(|| replay.runtime(image).is_some_and(Runtime::has_frames));
            match replay.verdicts(map).at(addr) {
                Ok(code) => {
                    let tables = tables.entry(Arc::as_ptr(&code.0.binary)).or_default();
                    rule_in(tables, machine, code, was_interrupted, has_frames).unwrap_or(Rule::Stop(Cut::NoTable))
                }
                Err(Reason::Anonymous | Reason::Contested | Reason::Assembly) => {
                    untabled::rule(machine, &Site { has_frames: has_frames(), ..Site::default() }, Cut::Jit)
                }
                Err(_) => untabled::rule(machine, &Site::default(), Cut::NoBinary),
            }
        }))
    }

    fn caller_at(&mut self, word: u64) -> Option<Caller> {
        let addr = ProcessAddr(word.checked_sub(1)?);
        let map = self.cursor.map(self.image, addr, self.time)?;
        let Unwinder { replay, callers, .. } = self.known;
        *callers.entry((map, addr)).or_insert_with(|| {
            replay.verdicts(map).at(addr).map_or(Some(Caller::Runtime), |code| caller_in(self.machine, code))
        })
    }

    fn is_one_function(&mut self, one: ProcessAddr, other: ProcessAddr) -> bool {
        let mut function = |addr| {
            let map = self.cursor.map(self.image, addr, self.time)?;
            let verdicts = self.known.replay.verdicts(map);
            let (placed, distance) = verdicts.at(addr).ok()?;
            Some((Arc::as_ptr(&placed.binary), placed.entry(distance).ok()?.span))
        };
        function(one).is_some_and(|one| function(other) == Some(one))
    }
}

impl<'a> Unwinder<'a> {
    pub fn new(replay: &'a Replay<'a>) -> Self {
        let machine = Machine::named(replay.session.facts.arch.as_deref().unwrap_or(std::env::consts::ARCH));
        let (tables, rules, callers, has_frames) = Default::default();
        Self { replay, machine, tables, rules, callers, has_frames }
    }

    /// The return address of an arm64 function that has no frame yet, and whose caller a call chain therefore skips.
    pub fn unsaved_caller(
        &mut self,
        stack: &Stack<'_>,
        cursor: &mut Cursor<'_>,
        (image, time): (ImageId, u64),
        pc: ProcessAddr,
    ) -> Option<ProcessAddr> {
        let machine = self.machine.filter(|&machine| machine == Machine::Arm)?;
        let (link, mut code) =
            (stack.register(machine.link().into())?, Moment { known: self, cursor, machine, image, time });
        let Rule::Row(row) = walk::Code::rule(&mut code, pc, true)? else { return None };
        row.changed.iter().all(|(register, _)| *register != row.link).then(|| ProcessAddr(machine.plain(link)))
    }

    /// Gives `each` an address in every user-space frame, starting with the interrupted one.
    pub fn unwind(
        &mut self,
        stack: &Stack<'_>,
        cursor: &mut Cursor<'_>,
        (image, time): (ImageId, u64),
        each: impl FnMut(ProcessAddr),
    ) -> Result<(), Cut> {
        let machine = self.machine.ok_or(Cut::Unsupported)?;
        let registers = machine.registers(|number| stack.register(number));
        walk::walk(machine, registers, stack.memory, &mut Moment { known: self, cursor, machine, image, time }, each)
    }
}
