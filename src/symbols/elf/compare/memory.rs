//! Compares a binary's code with a process's memory.
//!
//! Running code may differ a little from its file. gVisor's systrap turns system calls into jumps, and a debugger or
//! a uprobe sets breakpoints. Both are allowed for.

use super::files::without_file_header;
use super::load::Load;
use crate::base::addr::{Address, FileOffset, PAGE, ProcessAddr, Span};
use crate::symbols::elf::Elf;
use crate::sys::blob::Blob;
use std::io;

/// Reads a process's memory.
pub(crate) type ReadMemory<'a> = &'a dyn Fn(Span<ProcessAddr>) -> io::Result<Vec<u8>>;

/// The length of `mov $number, %eax; syscall`, which systrap turns into a jump.
const SYSCALL_LEN: usize = 7;
/// A patched system call may cross the edge of a page, so this much of the file is read on each side.
const MARGIN: usize = SYSCALL_LEN;
const NOP: u8 = 0x90;
const INT3: u8 = 0xcc;
const MAX_BREAKPOINTS_PER_PAGE: usize = 4;
/// How many equal bytes, padding aside, make a match unlikely to be chance.
const STRONG_EVIDENCE: usize = 32;
/// How much is read at a time, once the first page has been compared.
const CHUNK_SIZE: u64 = 1 << 20;

/// The result of a comparison.
#[derive(Default)]
pub(crate) struct Agreement {
    /// The memory that equals the file, and the offset at which each run starts.
    pub runs: Vec<(Span<ProcessAddr>, FileOffset)>,
    /// Whether any page differs.
    pub contradicted: bool,
    /// How many equal bytes are not padding. Counting stops once there are enough.
    pub evidence: usize,
}

impl Agreement {
    pub fn is_strong(&self) -> bool {
        self.evidence >= STRONG_EVIDENCE
    }

    /// Records that the page at `addr`, which holds `code`, equals the file at `offset`.
    fn add_equal_page(&mut self, addr: ProcessAddr, offset: FileOffset, code: &[u8]) {
        if !self.is_strong() {
            self.evidence += code
                .iter()
                .filter(|&&byte| !matches!(byte, 0 | NOP | INT3))
                .count();
        }
        let page = Span::sized(addr, PAGE);
        if let Some((run, run_offset)) = self.runs.last_mut()
            && run.end == page.start
            && run_offset.plus(run.len()) == offset
        {
            run.end = page.end;
        } else {
            self.runs.push((page, offset));
        }
    }

    fn is_final(&self, extent: Extent) -> bool {
        self.contradicted && extent == Extent::FirstDifference
    }
}

/// How far a comparison goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Extent {
    FirstDifference,
    All,
}

/// Compares the part of `span` that `load` has code for, page by page.
pub(crate) fn compare(
    read: ReadMemory<'_>,
    load: &Load,
    span: Span<ProcessAddr>,
    extent: Extent,
) -> io::Result<Agreement> {
    let mut agreement = Agreement::default();
    for (pages, first_page, code) in load.pages() {
        let Some(common) = pages.intersect(span) else {
            continue;
        };
        // The first read is small, since most candidates fail at once.
        let mut next = Span::sized(common.start, PAGE);
        while let Some(addresses) = next.intersect(common) {
            let offset = first_page.plus(addresses.start.since(pages.start));
            let chunk = ComparedChunk {
                addresses,
                offset,
                memory: read(addresses)?,
                file: read_with_margins(&load.elf, offset, addresses.len())?,
            };
            chunk.compare_pages(without_file_header(code), extent, &mut agreement);
            if agreement.is_final(extent) {
                return Ok(agreement);
            }
            next = Span::sized(addresses.end, CHUNK_SIZE);
        }
    }
    Ok(agreement)
}

/// Some pages of memory, and the bytes of the file that they should equal.
struct ComparedChunk {
    addresses: Span<ProcessAddr>,
    offset: FileOffset,
    memory: Vec<u8>,
    /// This has a [`MARGIN`] on each side.
    file: Vec<u8>,
}

impl ComparedChunk {
    /// Only the bytes within `code` count. The rest of a segment's first and last page belongs to its neighbours.
    fn compare_pages(&self, code: Span<FileOffset>, extent: Extent, agreement: &mut Agreement) {
        let size = self.addresses.len();
        for distance in (0..size).step_by(PAGE as usize) {
            let page = Span::sized(self.offset.plus(distance), PAGE.min(size - distance));
            let Some(part) = page.intersect(code) else {
                continue;
            };
            let from = part.start.since(self.offset) as usize;
            let len = part.len() as usize;
            let memory = &self.memory[from..][..len];
            let file = &self.file[from..][..len + 2 * MARGIN];
            if is_same_code(memory, file) {
                agreement.add_equal_page(self.addresses.start.plus(distance), page.start, memory);
            } else {
                agreement.contradicted = true;
            }
            if agreement.is_final(extent) {
                return;
            }
        }
    }
}

/// The `len` bytes at `offset`, with a [`MARGIN`] on each side. Zeros stand for what is outside the file.
fn read_with_margins(elf: &Elf, offset: FileOffset, len: u64) -> io::Result<Vec<u8>> {
    let before = offset.0.min(MARGIN as u64);
    let part = elf
        .blob
        .slice(offset.0 - before, before + len + MARGIN as u64);
    let mut bytes = vec![0; len as usize + 2 * MARGIN];
    let from = MARGIN - before as usize;
    part.read_into(0, &mut bytes[from..][..part.len() as usize])?;
    Ok(bytes)
}

/// Whether `memory` equals `file`, which has margins, but for patched system calls and a few breakpoints.
fn is_same_code(memory: &[u8], file: &[u8]) -> bool {
    let expected = &file[MARGIN..][..memory.len()];
    if memory == expected {
        return true;
    }
    let mut breakpoints = 0;
    for (at, &byte) in memory.iter().enumerate() {
        if byte == expected[at] || is_inside_syscall(file, MARGIN + at) {
            continue;
        }
        breakpoints += 1;
        if byte != INT3 || breakpoints > MAX_BREAKPOINTS_PER_PAGE {
            return false;
        }
    }
    true
}

/// `at` must be past the margin.
fn is_inside_syscall(code: &[u8], at: usize) -> bool {
    (0..SYSCALL_LEN).any(|back| starts_with_syscall(&code[at - back..]))
}

fn starts_with_syscall(code: &[u8]) -> bool {
    matches!(code, [0xb8, _, _, _, _, 0x0f, 0x05, ..])
}

/// Whether systrap has a reason to copy the page at `offset`.
pub(crate) fn has_syscall(elf: &Elf, offset: FileOffset) -> bool {
    read_with_margins(elf, offset, PAGE)
        .is_ok_and(|page| page.windows(SYSCALL_LEN).any(starts_with_syscall))
}

/// The ELF header and notes in the page at `addr`, if it holds any.
pub(crate) fn header_at(read: ReadMemory<'_>, addr: ProcessAddr) -> Option<Elf> {
    let page = read(Span::sized(addr, PAGE)).ok()?;
    Elf::parse(Blob::from_bytes(page)).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_patched_system_calls_and_a_few_breakpoints_may_differ() {
        let code = b"ab\xb8....\x0f\x05cdef";
        let file = [&[0; MARGIN][..], code, &[0; MARGIN]].concat();
        for (memory, is_same) in [
            (code, true),
            (b"ab1234567cdef", true),
            (b"a!1234567cdef", false),
            (b"ab1234567!def", false),
            (b"ab1234567\xcc\xcc\xcc\xcc", true),
            (b"a\xcc1234567\xcc\xcc\xcc\xcc", false),
        ] {
            assert_eq!(
                is_same_code(memory, &file),
                is_same,
                "{}",
                memory.escape_ascii()
            );
        }
    }
}
