//! The machine and the segments that a symbol file describes.

use crate::base::addr::{Address, ElfAddr, FileOffset, PAGE, Span};
use crate::symbols::elf::{Elf, Section, Segment};
use crate::sys::blob::Blob;
use object::write::elf::Encoder;
use object::{Endianness, elf};

/// The size of the text in the symbol file for names that have no binary.
pub(crate) const FLAT_SIZE: u64 = 1 << 57;

/// perf 6.1 follows each question to `addr2line` with one for this address, and reads until it gets `??` for an answer.
/// It waits forever if the address has a name or a line, so no section of a symbol file may hold it.
const END_MARKER: ElfAddr = ElfAddr(0);

pub(crate) struct FileShape {
    is_64_bit: bool,
    pub(super) endian: Endianness,
    pub(super) machine: elf::Machine,
    pub(super) file_type: elf::FileType,
    pub(super) loads: Vec<Segment>,
    /// `.text` comes first, and the others follow in the order of their offsets.
    pub(super) pinned: Vec<PinnedSection>,
}

/// A section that must have the offset that it has in the binary.
pub(super) struct PinnedSection {
    pub header: Section,
    /// A section with no bytes takes no room in the file.
    pub bytes: Option<Blob>,
}

impl FileShape {
    pub fn of(file: &Elf) -> Self {
        let text = if let Some(text) = file.section(".text") {
            text_section(text.in_memory(), text.offset)
        } else if let Some(code) = file.code().next() {
            text_section(code.in_memory(), code.offset)
        } else {
            text_section(Span::default(), FileOffset(0))
        };
        Self {
            is_64_bit: file.is_64_bit,
            endian: file.endian,
            machine: file.machine,
            file_type: if file.has_fixed_address {
                elf::ET_EXEC
            } else {
                elf::ET_DYN
            },
            loads: file.loads().copied().collect(),
            pinned: vec![PinnedSection {
                header: text,
                bytes: None,
            }],
        }
    }

    /// perf 6.12 reads unwind tables from the file that gave it the symbols, at the binary's offsets. It reads the PLT
    /// there too: lld makes no table for that, so the unwinder knows a stub by its instructions.
    pub fn with_unwind_tables(file: &Elf) -> Self {
        let mut shape = Self::of(file);
        let mut needed = Vec::new();
        for name in [".eh_frame_hdr", ".eh_frame"] {
            needed.extend(file.section(name).cloned());
        }
        if let Some(plt) = file.section(".plt") {
            // perf would make up symbols for a section that is called `.plt`.
            needed.push(Section {
                name: ".perfmap.stubs".into(),
                ..plt.clone()
            });
        }
        needed.sort_by_key(|section| section.offset);
        for section in needed {
            if section.addr != END_MARKER && section.in_file().end.0 <= file.blob.len() {
                shape.pinned.push(PinnedSection {
                    bytes: Some(file.blob.slice(section.offset.0, section.size)),
                    header: section,
                });
            }
        }

        // perf reads pointers in the rest of the segments too, and ignores them. An empty section at their end makes
        // the file long enough, with zeros.
        let loads_end = file.loads().map(|load| load.in_file().end.0).max();
        let end = FileOffset(loads_end.unwrap_or(0).min(file.blob.len()));
        shape.pinned.push(PinnedSection {
            header: Section {
                name: ".end".into(),
                flags: 0,
                addr: ElfAddr(0),
                offset: end,
                ..text_section(Span::default(), end)
            },
            bytes: Some(Blob::from_bytes(Vec::new())),
        });
        shape
    }

    /// One segment over all of user space, in which offsets and addresses are the same.
    pub fn flat() -> Self {
        Self::one_segment(Span::sized(ElfAddr(0), FLAT_SIZE), FileOffset(0), None)
    }

    /// One segment for the text at `span`, which starts at the file's second page.
    pub fn of_text(span: Span<ElfAddr>) -> Self {
        Self::one_segment(span, FileOffset(PAGE), None)
    }

    /// One segment that holds `code`, which starts at the second page both in the file and in memory.
    pub fn of_code(code: Blob) -> Self {
        let span = Span::sized(ElfAddr(PAGE), code.len());
        Self::one_segment(span, FileOffset(PAGE), Some(code))
    }

    /// A library for this machine that has nothing but text.
    fn one_segment(text: Span<ElfAddr>, offset: FileOffset, bytes: Option<Blob>) -> Self {
        let machine = if cfg!(target_arch = "aarch64") {
            elf::EM_AARCH64
        } else {
            elf::EM_X86_64
        };
        let load = Segment {
            kind: elf::PT_LOAD,
            flags: elf::ProgramFlags(elf::PF_R.0 | elf::PF_X.0),
            offset,
            addr: text.start,
            file_size: text.len(),
            memory_size: text.len(),
            align: 1,
        };
        Self {
            is_64_bit: true,
            endian: Endianness::Little,
            machine,
            file_type: elf::ET_DYN,
            loads: vec![load],
            pinned: vec![PinnedSection {
                header: text_section(text, offset),
                bytes,
            }],
        }
    }

    pub(super) fn encoder(&self) -> Encoder<Endianness> {
        Encoder::new(self.endian, self.is_64_bit, self.machine)
    }
}

fn text_section(span: Span<ElfAddr>, offset: FileOffset) -> Section {
    // perf uses only the difference between this section's address and its offset, so both can move past the marker.
    let shift = u64::from(span.start == END_MARKER);
    Section {
        name: ".text".into(),
        kind: elf::SHT_PROGBITS,
        flags: elf::SHF_ALLOC.0 | elf::SHF_EXECINSTR.0,
        addr: span.start.plus(shift),
        offset: offset.plus(shift),
        size: span.len(),
        link: 0,
        entry_size: 0,
    }
}
