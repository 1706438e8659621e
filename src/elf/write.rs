//! The symbol file that stock perf reads in place of a binary's own symbols.
//!
//! perf needs a section named `.note.gnu.build-id`, the binary's PT_LOAD headers, and a `.symtab`
//! whose functions point at an allocated section. It takes source lines from the file that gave it
//! the symbols, so the DWARF sections come along.

use super::{Elf, Section, Segment};
use crate::addr::{Address, ElfAddr, FileOffset, Span};
use crate::blob::Blob;
use crate::id::{BuildId, Digest};
use object::{Endianness, elf};
use std::io;

/// The section that holds the hash of the binary that a symbol file describes.
pub(crate) const BINARY_DIGEST: &str = ".perfmap.binary";
/// The name of the dwz supplement, beside the symbol file.
pub(crate) const SUPPLEMENT: &str = "dwz";
/// The size of the text in the symbol file for a JIT map or a label.
pub(crate) const FLAT_SIZE: u64 = 1 << 57;

/// The machine and segments that a symbol file describes.
pub(crate) struct Shape {
    wide: bool,
    endian: Endianness,
    machine: elf::Machine,
    fixed: bool,
    loads: Vec<Segment>,
    /// Where `.text` is in memory and in the file.
    text: (Span<ElfAddr>, FileOffset),
    /// The binary whose unwind tables come along.
    unwind: Option<Elf>,
}

impl Shape {
    pub fn of(elf: &Elf) -> Self {
        let section = elf.section(".text").map(|text| (text.in_memory(), text.offset));
        let segment = elf.code().next().map(|code| (code.in_memory(), code.offset));
        let (text, loads) = (section.or(segment).unwrap_or_default(), elf.loads().copied().collect());
        Self { wide: elf.wide, endian: elf.endian, machine: elf.machine, fixed: elf.fixed, loads, text, unwind: None }
    }

    /// perf 6.12 reads unwind tables from the file that gave it the symbols, at the binary's offsets.
    pub fn with_unwind_tables(elf: &Elf) -> Self {
        Self { unwind: Some(elf.clone()), ..Self::of(elf) }
    }

    /// What follows the program headers, which end at `start`: the unwind tables at their own
    /// offsets, and zeros for the rest of the segments. perf reads pointers in those and ignores them.
    fn unwind_image(&self, start: u64) -> (Vec<&Section>, Vec<Blob>) {
        let Some(elf) = &self.unwind else { return Default::default() };
        let mut tables: Vec<_> =
            [".eh_frame_hdr", ".eh_frame"].into_iter().filter_map(|name| elf.section(name)).collect();
        tables.sort_by_key(|table| table.offset);
        let (zeros, mut image, mut at) = (Blob::from_bytes(vec![0; 1 << 20]), Vec::new(), start);
        let gap =
            |from: u64, to: u64| (from..to).step_by(1 << 20).map(|at| zeros.slice(0, to - at)).collect::<Vec<_>>();
        tables.retain(|table| {
            let fits = table.has_bytes() && table.offset.0 >= at && table.in_file().end.0 <= elf.blob.len();
            if fits {
                image.extend(gap(at, table.offset.0));
                image.push(elf.blob.slice(table.offset.0, table.size));
                at = table.in_file().end.0;
            }
            fits
        });
        let end = self.loads.iter().map(|load| load.in_file().end.0).max().filter(|_| !tables.is_empty());
        image.extend(gap(at, end.unwrap_or(0).min(elf.blob.len()).max(at).next_multiple_of(8)));
        (tables, image)
    }

    /// One segment over all of user space, in which offsets and addresses are the same.
    pub fn flat() -> Self {
        let (offset, addr) = (FileOffset(0), ElfAddr(0));
        let flags = elf::ProgramFlags(elf::PF_R.0 | elf::PF_X.0);
        let all =
            Segment { kind: elf::PT_LOAD, flags, offset, addr, file_size: FLAT_SIZE, memory_size: FLAT_SIZE, align: 1 };
        let machine = if cfg!(target_arch = "aarch64") { elf::EM_AARCH64 } else { elf::EM_X86_64 };
        let text = (all.in_memory(), offset);
        Self { wide: true, endian: Endianness::Little, machine, fixed: false, loads: vec![all], text, unwind: None }
    }
}

/// A file in parts, so that large DWARF sections are copied and never held.
pub(crate) struct SymbolFile {
    before: Vec<Blob>,
    id: [u8; 20],
    after: Vec<Blob>,
}

struct Out<'a> {
    shape: &'a Shape,
    bytes: Vec<u8>,
}

impl Out<'_> {
    fn int(&mut self, value: impl Into<u64>, size: usize) -> &mut Self {
        match self.shape.endian {
            Endianness::Little => self.bytes.extend(&value.into().to_le_bytes()[..size]),
            Endianness::Big => self.bytes.extend(&value.into().to_be_bytes()[8 - size..]),
        }
        self
    }

    fn words(&mut self, values: &[u64]) -> &mut Self {
        for &value in values {
            self.int(value, if self.shape.wide { 8 } else { 4 });
        }
        self
    }

    fn symbol(&mut self, name: usize, info: u8, section: u16, span: Span<ElfAddr>) {
        self.int(name as u64, 4);
        if self.shape.wide {
            self.int(info, 1).int(0u8, 1).int(section, 2).words(&[span.start.0, span.len()]);
        } else {
            self.words(&[span.start.0, span.len()]).int(info, 1).int(0u8, 1).int(section, 2);
        }
    }

    fn segment(&mut self, segment: &Segment) {
        let place = [segment.offset.0, segment.addr.0, segment.addr.0, segment.file_size, segment.memory_size];
        self.int(segment.kind.0, 4);
        if self.shape.wide {
            self.int(segment.flags.0, 4).words(&place).words(&[segment.align]);
        } else {
            self.words(&place).int(segment.flags.0, 4).words(&[segment.align]);
        }
    }
}

struct Part {
    name: String,
    kind: elf::SectionType,
    flags: u64,
    bytes: Blob,
}

fn part(name: &str, kind: elf::SectionType, bytes: Vec<u8>) -> Part {
    Part { name: name.into(), kind, flags: 0, bytes: Blob::from_bytes(bytes) }
}

fn dwarf_parts(from: &Elf) -> Vec<Part> {
    let wanted =
        |name: &str| (name.starts_with(".debug_") || name.starts_with(".zdebug_")) && name != ".debug_gdb_scripts";
    let sections = from.sections.iter().filter(|section| section.has_bytes() && wanted(&section.name)).take(64);
    let copies = sections.map(|section| Part {
        name: section.name.clone(),
        kind: section.kind,
        flags: section.flags & !elf::SHF_ALLOC.0,
        bytes: from.blob.slice(section.offset.0, section.size),
    });
    // The target chose the path in the original link, and it means nothing on the host.
    let link = from.section(".gnu_debugaltlink").and(from.supplement_link());
    let link =
        link.map(|(_, id)| part(".gnu_debugaltlink", elf::SHT_PROGBITS, [SUPPLEMENT.as_bytes(), b"\0", &id].concat()));
    copies.chain(link).collect()
}

/// perf 6.1 demangles every name, and so would show a function `f` as `float`. A space prevents that.
fn is_mangled_type(name: &str) -> bool {
    let builtin = name.trim_start_matches(['P', 'K', 'R', 'V', 'O', 'C', 'G', 'D', 'S', 'r']).as_bytes();
    matches!(builtin, [b'a'..=b'z'])
}

impl SymbolFile {
    /// `functions` must not overlap. The file starts out with a zeroed build ID.
    pub fn new<'a>(
        shape: &Shape,
        functions: impl Iterator<Item = (Span<ElfAddr>, std::borrow::Cow<'a, str>)>,
        binary: Option<Digest>,
        dwarf: Option<&Elf>,
    ) -> Self {
        const GLOBAL_FUNCTION: u8 = 0x12;
        let out = || Out { shape, bytes: Vec::new() };
        let (mut symbols, mut strings) = (out(), vec![0]);
        symbols.symbol(0, 0, 0, Span::default());
        for (span, name) in functions {
            symbols.symbol(strings.len(), GLOBAL_FUNCTION, 1, span);
            strings.extend(name.as_bytes());
            strings.extend(if is_mangled_type(&name) { &b" \0"[..] } else { b"\0" });
        }
        // Sections 0 to 2 are the null section, `.text` and the note.
        let mut parts =
            vec![part(".symtab", elf::SHT_SYMTAB, symbols.bytes), part(".strtab", elf::SHT_STRTAB, strings)];
        parts.extend(binary.map(|digest| part(BINARY_DIGEST, elf::SHT_PROGBITS, digest.0.to_vec())));
        parts.extend(dwarf.into_iter().flat_map(dwarf_parts));
        let (header, segment, section, symbol) = if shape.wide { (64, 56, 64, 24) } else { (52, 32, 40, 16) };
        let loads = shape.loads.len() as u64;
        let (tables, image) = shape.unwind_image(header + loads * segment);
        let names = ["", ".text", ".note.gnu.build-id"].into_iter().chain(parts.iter().map(|part| &*part.name));
        let names = names.chain([".shstrtab"]).chain(tables.iter().map(|table| &*table.name));
        let names: Vec<_> = names.map(|name| format!("{name}\0")).collect();
        parts.push(part(".shstrtab", elf::SHT_STRTAB, names.concat().into_bytes()));

        let count = names.len() as u64;
        let sections_at = header + loads * segment + image.iter().map(Blob::len).sum::<u64>();
        let note_at = sections_at + count * section;
        let mut head = out();
        let class_and_order = [1 + u8::from(shape.wide), 1 + u8::from(shape.endian == Endianness::Big)];
        head.bytes.extend([&super::MAGIC[..], &class_and_order, &[1], &[0; 9]].concat());
        head.int(if shape.fixed { elf::ET_EXEC.0 } else { elf::ET_DYN.0 }, 2).int(shape.machine.0, 2).int(1u8, 4);
        head.words(&[0, header, sections_at]).int(0u8, 4);
        for value in [header, segment, loads, section, count, count - 1 - tables.len() as u64] {
            head.int(value, 2);
        }
        shape.loads.iter().for_each(|load| head.segment(load));
        let mut before = [vec![Blob::from_bytes(std::mem::take(&mut head.bytes))], image].concat();

        let mut name_offsets = names.iter().scan(0, |at, name| Some(std::mem::replace(at, *at + name.len() as u64)));
        let mut describe = |kind: elf::SectionType, flags: u64, addr: u64, offset: u64, size: u64, align: u64| {
            let (link, info, entry) = if kind == elf::SHT_SYMTAB { (4u8, 1u8, symbol) } else { (0, 0, 0) };
            head.int(name_offsets.next().unwrap_or(0), 4).int(kind.0, 4).words(&[flags, addr, offset, size]);
            head.int(link, 4).int(info, 4).words(&[align, entry]);
        };
        let (text, text_offset) = shape.text;
        describe(elf::SHT_NULL, 0, 0, 0, 0, 0);
        describe(
            elf::SHT_NOBITS,
            elf::SHF_ALLOC.0 | elf::SHF_EXECINSTR.0,
            text.start.get(),
            text_offset.0,
            text.len(),
            1,
        );
        describe(elf::SHT_NOTE, 0, 0, note_at, 36, 4);
        let (mut at, mut body) = (note_at + 36, Vec::new());
        for part in parts {
            let start = at.next_multiple_of(8);
            let aligned = part.kind == elf::SHT_SYMTAB || part.flags & elf::SHF_COMPRESSED.0 != 0;
            describe(part.kind, part.flags, 0, start, part.bytes.len(), if aligned { 8 } else { 1 });
            body.push(Blob::from_bytes(vec![0; (start - at) as usize]));
            at = start + part.bytes.len();
            body.push(part.bytes);
        }
        for table in tables {
            describe(elf::SHT_PROGBITS, elf::SHF_ALLOC.0, table.addr.0, table.offset.0, table.size, 1);
        }
        head.int(4u8, 4).int(20u8, 4).int(elf::NT_GNU_BUILD_ID.0, 4).bytes.extend(b"GNU\0");
        before.push(Blob::from_bytes(head.bytes));
        Self { before, id: [0; 20], after: body }
    }

    /// A finished symbol file, with its build ID zeroed again so that it can be derived anew.
    pub fn reopen(file: &Elf) -> Option<Self> {
        let id_at = file.section(".note.gnu.build-id").filter(|note| note.size == 36)?.offset.0.checked_add(16)?;
        let end = id_at.checked_add(20).filter(|&end| end <= file.blob.len())?;
        Some(Self { before: vec![file.blob.slice(0, id_at)], id: [0; 20], after: vec![file.blob.slice(end, u64::MAX)] })
    }

    /// Derives the build ID from the content, and puts it in.
    pub fn seal(&mut self, binary: Option<Digest>) -> io::Result<BuildId> {
        let mut hasher = blake3::Hasher::new();
        self.write(&mut hasher)?;
        let id = BuildId::derive(binary.unwrap_or(Digest([0; 32])), hasher.finalize().into());
        self.id.copy_from_slice(id.as_bytes());
        Ok(id)
    }

    pub fn write(&self, out: &mut impl io::Write) -> io::Result<()> {
        let id = Blob::from_bytes(self.id.into());
        let mut parts = self.before.iter().chain([&id]).chain(&self.after);
        parts.try_for_each(|part| part.for_each_chunk(|chunk| out.write_all(chunk)))
    }
}
