//! Unwind tables for Go, from each function's list of stack depths.
//!
//! Go's linker writes no `.eh_frame`. perf 6 unwinds with nothing else, and reads it from the binary, through one of the
//! process's mappings. So the copy of the binary that perf gets has the tables in place of Go's function table, which
//! is mapped, is larger than they are, and is of no use to perf.

use super::pc_values::Run;
use super::pointers::Pointers;
use super::table::{Function, ListOf, Pclntab};
use crate::base::addr::{Address, ElfAddr, Span};
use crate::symbols::elf::Elf;
use crate::symbols::elf::write::with_sections_in_place;
use gimli::LittleEndian;
use gimli::write::{EndianVec, Result, Writer};
use object::Endianness;
use object::elf::EM_X86_64;

type Bytes = EndianVec<LittleEndian>;

const STACK_POINTER: u8 = gimli::X86_64::RSP.0 as u8;
const RETURN_ADDRESS: u8 = gimli::X86_64::RA.0 as u8;
const RETURN_ADDRESS_SIZE: u8 = 8;
/// The encodings of a 32-bit distance: from the field itself, and from the start of `.eh_frame_hdr`.
const FROM_FIELD: u8 = gimli::DW_EH_PE_pcrel.0 | gimli::DW_EH_PE_sdata4.0;
const FROM_INDEX: u8 = gimli::DW_EH_PE_datarel.0 | gimli::DW_EH_PE_sdata4.0;
const INDEX_HEADER_SIZE: u64 = 12;
const INDEX_ENTRY_SIZE: u64 = 8;

/// The functions of the runtime that start a stack or switch to another. Go 1.16 has no flag for them.
const STACK_ENDS: [&str; 16] = [
    "asmcgocall",
    "callCgoMmap",
    "callCgoMunmap",
    "callCgoSigaction",
    "cgocallback",
    "clone",
    "goexit",
    "gogo",
    "jmpdefer",
    "mcall",
    "morestack",
    "nanotime1",
    "rt0_go",
    "sigtramp",
    "systemstack",
    "walltime1",
];

/// A copy of `elf` with unwind tables, if it is Go for x86-64 and has none.
pub(crate) fn with_go_unwind_tables(elf: &Elf) -> Option<Elf> {
    let is_x86_64 = elf.machine == EM_X86_64 && elf.is_64_bit && elf.endian == Endianness::Little;
    if !is_x86_64 || elf.section(".eh_frame").is_some() {
        return None;
    }
    let table = Pclntab::find(&Pointers::new(elf))?;
    let room = table.known_extent();
    let index_size = INDEX_HEADER_SIZE + INDEX_ENTRY_SIZE * table.functions.len() as u64;
    let frames_at = room.start.plus(index_size.next_multiple_of(8));
    let mut tables = UnwindTables::new(room.start, frames_at).ok()?;

    let mut budget = table.size();
    let mut depths = Vec::new();
    for function in &table.functions {
        let list = table.list(function, ListOf::StackDepths, &mut budget, &mut depths);
        if list.is_none() || depths.is_empty() || function.span.is_empty() {
            continue;
        }
        if ends_stack(&table, function) {
            depths.clear();
        }
        tables.add_function(function.span, &depths).ok()?;
    }
    let [index, frames] = tables.finish().ok()?;
    if !room.covers(Span::sized(frames_at, frames.len() as u64)) {
        return None;
    }
    let sections = [
        (".eh_frame_hdr", room.start, index),
        (".eh_frame", frames_at, frames),
    ];
    with_sections_in_place(elf, sections)
}

/// Whether nothing at a known distance from the stack pointer is the function's caller.
fn ends_stack(table: &Pclntab, function: &Function) -> bool {
    let in_runtime = table.name(function.name).strip_prefix(b"runtime.");
    table.starts_or_switches_stack(function)
        || STACK_ENDS
            .iter()
            .any(|name| in_runtime == Some(name.as_bytes()))
}

/// `.eh_frame`, and its index `.eh_frame_hdr`.
struct UnwindTables {
    index_at: ElfAddr,
    index: Bytes,
    frames_at: ElfAddr,
    frames: Bytes,
}

impl UnwindTables {
    fn new(index_at: ElfAddr, frames_at: ElfAddr) -> Result<Self> {
        let mut index = Bytes::new(LittleEndian);
        index.write(&[1, FROM_FIELD, gimli::DW_EH_PE_udata4.0, FROM_INDEX])?;
        write_distance(&mut index, index_at.plus(4), frames_at)?;
        // The number of entries is filled in at the end.
        index.write_u32(0)?;

        // All functions share one CIE. It has room for its length, the ID 0, the version 1 and an encoding.
        let mut frames = Bytes::new(LittleEndian);
        frames.write(b"\0\0\0\0\0\0\0\0\x01zR\0")?;
        frames.write_uleb128(1)?;
        frames.write_sleb128(-i64::from(RETURN_ADDRESS_SIZE))?;
        frames.write(&[RETURN_ADDRESS, 1, FROM_FIELD])?;
        frames.write(&[gimli::DW_CFA_def_cfa.0, STACK_POINTER, RETURN_ADDRESS_SIZE])?;
        frames.write(&[gimli::DW_CFA_offset.0 | RETURN_ADDRESS, 1])?;
        end_entry(&mut frames, 0)?;
        Ok(Self {
            index_at,
            index,
            frames_at,
            frames,
        })
    }

    fn end(&self) -> ElfAddr {
        self.frames_at.plus(self.frames.len() as u64)
    }

    /// Functions must come in address order. One with no `depths` has no caller.
    fn add_function(&mut self, span: Span<ElfAddr>, depths: &[Run]) -> Result<()> {
        let entry = self.end();
        write_distance(&mut self.index, self.index_at, span.start)?;
        write_distance(&mut self.index, self.index_at, entry)?;

        let out = &mut self.frames;
        let start = out.len();
        out.write_u32(0)?;
        // This is the distance back to the CIE.
        out.write_udata(out.len() as u64, 4)?;
        write_distance(out, entry.plus(8), span.start)?;
        out.write_udata(span.len(), 4)?;
        // It has no augmentation data.
        out.write_u8(0)?;
        if depths.is_empty() || depths.iter().any(|run| run.value < 0) {
            out.write(&[gimli::DW_CFA_undefined.0, RETURN_ADDRESS])?;
            return end_entry(out, start);
        }
        let mut offset = 0;
        for run in depths {
            out.write_u8(gimli::DW_CFA_def_cfa_offset.0)?;
            out.write_uleb128(run.value as u64 + u64::from(RETURN_ADDRESS_SIZE))?;
            if u64::from(run.end) >= span.len() {
                break;
            }
            advance(out, run.end - offset)?;
            offset = run.end;
        }
        end_entry(out, start)
    }

    fn finish(mut self) -> Result<[Vec<u8>; 2]> {
        let count = (self.index.len() as u64 - INDEX_HEADER_SIZE) / INDEX_ENTRY_SIZE;
        self.index.write_udata_at(8, count, 4)?;
        // An entry of no length ends the table.
        self.frames.write_u32(0)?;
        Ok([self.index.into_vec(), self.frames.into_vec()])
    }
}

fn write_distance(out: &mut Bytes, from: ElfAddr, to: ElfAddr) -> Result<()> {
    out.write_sdata(to.since(from).cast_signed(), 4)
}

fn advance(out: &mut Bytes, bytes: u32) -> Result<()> {
    if let Ok(bytes) = u8::try_from(bytes) {
        return out.write(&[gimli::DW_CFA_advance_loc1.0, bytes]);
    }
    out.write_u8(gimli::DW_CFA_advance_loc4.0)?;
    out.write_u32(bytes)
}

/// Pads the entry that begins at `start`, and fills in its length.
fn end_entry(out: &mut Bytes, start: usize) -> Result<()> {
    while !out.len().is_multiple_of(4) {
        out.write_u8(gimli::DW_CFA_nop.0)?;
    }
    out.write_udata_at(start, (out.len() - start - 4) as u64, 4)
}
