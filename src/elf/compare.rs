//! Compares a binary's code with a process's memory, or with another binary's.

use super::Elf;
use crate::addr::{Address, FileOffset, PAGE, ProcessAddr, Span};
use crate::blob::Blob;
use std::io;

/// Reads a process's memory.
pub(crate) type Memory<'a> = &'a dyn Fn(Span<ProcessAddr>) -> io::Result<Vec<u8>>;

/// The size of an ELF header.
const HEADER: u64 = 64;
/// The length of `mov $number, %eax; syscall`, which systrap turns into a jump.
const SYSCALL: usize = 7;

/// A binary at an address.
#[derive(Clone)]
pub(crate) struct Load {
    pub elf: Elf,
    /// What was added to its linked addresses.
    pub bias: u64,
}

impl Load {
    /// The addresses of variables that it exports.
    pub fn variables<const N: usize>(&self, names: [&str; N]) -> Option<[u64; N]> {
        let table = super::symtab::Symtab::read(&self.elf, self.elf.section_of_kind(object::elf::SHT_DYNSYM)?).ok()?;
        let found = names.iter().map(|name| Some(table.address_of(name)?.0.wrapping_add(self.bias)));
        found.collect::<Option<Vec<_>>>()?.try_into().ok()
    }

    /// The ways in which `elf` is loaded if `offset` is mapped at `span`. Segments can share a file page.
    pub fn all(elf: &Elf, offset: FileOffset, span: Span<ProcessAddr>) -> impl Iterator<Item = Self> {
        let mapped = elf.loads().filter(move |segment| segment.in_file().overlaps(Span::sized(offset, span.len())));
        mapped.map(move |segment| Self { elf: elf.clone(), bias: span.start.0.wrapping_sub(segment.addr_of(offset).0) })
    }

    /// The same, for a mapping of code.
    pub fn of_code(elf: &Elf, offset: FileOffset, span: Span<ProcessAddr>) -> Option<Self> {
        let code = elf.code().find(|code| code.in_file().overlaps(Span::sized(offset, span.len())))?;
        Some(Self { elf: elf.clone(), bias: span.start.0.wrapping_sub(code.addr_of(offset).0) })
    }

    /// The pages of each code segment, in memory, with the file offset of the first.
    pub fn pages(&self) -> impl Iterator<Item = (Span<ProcessAddr>, FileOffset, Span<FileOffset>)> {
        self.elf.code().filter_map(|code| {
            let start = ProcessAddr(code.addr.0.wrapping_add(self.bias));
            let lead = start.0 % PAGE;
            let pages = Span::sized(
                ProcessAddr(start.0 - lead),
                code.file_size.checked_add(lead)?.checked_next_multiple_of(PAGE)?,
            );
            Some((pages, FileOffset(code.offset.0.checked_sub(lead)?), code.in_file()))
        })
    }
}

#[derive(Default)]
pub(crate) struct Agreement {
    /// The memory that equals the file, and the offset at which each run starts.
    pub runs: Vec<(Span<ProcessAddr>, FileOffset)>,
    /// Whether any page differs.
    pub contradicted: bool,
    /// Equal bytes that are not padding.
    pub evidence: usize,
}

impl Agreement {
    pub fn is_strong(&self) -> bool {
        self.evidence >= 32
    }
}

fn is_syscall(code: &[u8]) -> bool {
    matches!(code, [0xb8, _, _, _, _, 0x0f, 0x05, ..])
}

/// The file's bytes for `len` bytes at `offset`, with room on both sides for a patch that crosses
/// the edge. Zeros stand for what is outside the file.
fn with_margin(elf: &Elf, offset: FileOffset, len: u64) -> io::Result<Vec<u8>> {
    let lead = offset.0.min(SYSCALL as u64);
    let part = elf.blob.slice(offset.0 - lead, lead + len + SYSCALL as u64);
    let mut bytes = vec![0; len as usize + 2 * SYSCALL];
    part.read_into(0, &mut bytes[SYSCALL - lead as usize..][..part.len() as usize])?;
    Ok(bytes)
}

/// Whether systrap has a reason to copy the page at `offset`.
pub(crate) fn has_syscall(elf: &Elf, offset: FileOffset) -> bool {
    with_margin(elf, offset, PAGE).is_ok_and(|page| page.windows(SYSCALL).any(is_syscall))
}

/// Whether `memory` is `file`, which has a margin, but for patched system calls and a few breakpoints.
fn is_same_code(memory: &[u8], file: &[u8]) -> bool {
    if memory == &file[SYSCALL..][..memory.len()] {
        return true;
    }
    let mut breakpoints = 0;
    memory.iter().enumerate().all(|(at, &byte)| {
        byte == file[SYSCALL + at] || (1..=SYSCALL).any(|start| is_syscall(&file[at + start..])) || {
            breakpoints += 1;
            byte == 0xcc && breakpoints <= 4
        }
    })
}

/// How far a comparison goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Extent {
    FirstDifference,
    All,
}

/// Compares the part of `span` that `load` has code for, page by page.
pub(crate) fn compare(read: Memory<'_>, load: &Load, span: Span<ProcessAddr>, extent: Extent) -> io::Result<Agreement> {
    let mut agreement = Agreement::default();
    for (pages, first, code) in load.pages() {
        let Some(common) = pages.intersect(span) else { continue };
        let code = Span { start: code.start.max(FileOffset(HEADER)), ..code };
        // The first read is small, since most candidates fail at once.
        let (mut at, mut step) = (common.start, PAGE);
        while let Some(chunk) = Span::sized(at, step).intersect(common) {
            let base = first.plus(at.since(pages.start));
            let (memory, file) = (read(chunk)?, with_margin(&load.elf, base, chunk.len())?);
            for page in (0..chunk.len()).step_by(PAGE as usize) {
                let offset = base.plus(page);
                let Some(part) = Span::sized(offset, PAGE.min(chunk.len() - page)).intersect(code) else { continue };
                let (from, len) = (part.start.since(base) as usize, part.len() as usize);
                let ours = &memory[from..][..len];
                if !is_same_code(ours, &file[from..][..len + 2 * SYSCALL]) {
                    agreement.contradicted = true;
                    if extent == Extent::FirstDifference {
                        return Ok(agreement);
                    }
                    continue;
                }
                if !agreement.is_strong() {
                    agreement.evidence += ours.iter().filter(|byte| !matches!(byte, 0 | 0x90 | 0xcc)).count();
                }
                let page = Span::sized(at.plus(page), PAGE);
                match agreement.runs.last_mut() {
                    Some((run, start)) if run.end == page.start && start.plus(run.len()) == offset => {
                        run.end = page.end
                    }
                    _ => agreement.runs.push((page, offset)),
                }
            }
            (at, step) = (chunk.end, 1 << 20);
        }
    }
    Ok(agreement)
}

/// The ELF header and notes in the page at `addr`, if it holds any.
pub(crate) fn header_at(read: Memory<'_>, addr: ProcessAddr) -> Option<Elf> {
    Elf::parse(Blob::from_bytes(read(Span::sized(addr, PAGE)).ok()?)).ok()
}

/// Whether two files are the same build, of which one may be stripped or hold only debug sections.
pub(crate) fn same_program(one: &Elf, other: &Elf) -> bool {
    if one.build_id.is_some() || other.build_id.is_some() {
        return one.build_id == other.build_id;
    }
    same_code(one, other)
}

pub(crate) fn same_code(one: &Elf, other: &Elf) -> bool {
    let layout = |elf: &Elf| elf.code().map(|code| (code.addr, code.in_file())).collect::<Vec<_>>();
    let same_bytes = |(_, code): &(_, Span<FileOffset>)| {
        // Stripping changes the file header, which some linkers put in the code segment.
        let start = code.start.0.max(HEADER);
        let (ours, mut at) = (one.blob.slice(start, code.end.0.saturating_sub(start)), FileOffset(start));
        let compared = ours.for_each_chunk(|chunk| {
            let theirs = other.blob.read(at.0, chunk.len() as u64)?;
            at = at.plus(chunk.len() as u64);
            if theirs == chunk { Ok(()) } else { Err(std::io::ErrorKind::InvalidData.into()) }
        });
        compared.is_ok()
    };
    one.blob.key() == other.blob.key()
        || (one.has_code() && other.has_code() && layout(one) == layout(other) && layout(one).iter().all(same_bytes))
}
