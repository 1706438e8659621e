//! The symbol file that stock perf reads in place of a binary's own symbols.
//!
//! perf needs a section named `.note.gnu.build-id`, the binary's PT_LOAD headers, and a `.symtab`
//! whose functions point at an allocated section. It takes source lines from the file that gave it
//! the symbols, so the DWARF sections come along.

use super::{Elf, Section, Segment};
use crate::addr::{ElfAddr, FileOffset, PAGE, Span};
use crate::blob::Blob;
use crate::id::{BuildId, Digest};
use object::write::elf::{Encoder, FileHeader, FileHeaderLayout, ProgramHeader, SectionHeader, Sym};
use object::{Endian, Endianness, elf};
use std::borrow::Cow;
use std::io;

/// The section that holds the hash of the binary that a symbol file describes.
pub(crate) const BINARY_DIGEST: &str = ".perfmap.binary";
/// The section that says, in one byte for each function, where its name came from.
pub(crate) const SOURCES: &str = ".perfmap.sources";
/// The name of the dwz supplement, beside the symbol file.
pub(crate) const SUPPLEMENT: &str = "dwz";
const NOTE: &str = ".note.gnu.build-id";
/// The size of the text in the symbol file for names that have no binary.
pub(crate) const FLAT_SIZE: u64 = 1 << 57;

/// The machine and segments that a symbol file describes.
pub(crate) struct Shape {
    wide: bool,
    endian: Endianness,
    machine: elf::Machine,
    fixed: bool,
    loads: Vec<Segment>,
    /// The sections that stand where the binary has them, `.text` first. One with no bytes takes no room.
    placed: Vec<(Section, Option<Blob>)>,
}

fn text(span: Span<ElfAddr>, offset: FileOffset) -> Section {
    let flags = elf::SHF_ALLOC.0 | elf::SHF_EXECINSTR.0;
    Section {
        name: ".text".into(),
        kind: elf::SHT_PROGBITS,
        flags,
        addr: span.start,
        offset,
        size: span.len(),
        link: 0,
    }
}

impl Shape {
    pub fn of(elf: &Elf) -> Self {
        let section = elf.section(".text").map(|text| (text.in_memory(), text.offset));
        let (span, offset) =
            section.or(elf.code().next().map(|code| (code.in_memory(), code.offset))).unwrap_or_default();
        let (loads, placed) = (elf.loads().copied().collect(), vec![(text(span, offset), None)]);
        Self { wide: elf.wide, endian: elf.endian, machine: elf.machine, fixed: elf.fixed, loads, placed }
    }

    /// perf 6.12 reads unwind tables from the file that gave it the symbols, at the binary's offsets.
    pub fn with_unwind_tables(elf: &Elf) -> Self {
        let mut tables: Vec<_> =
            [".eh_frame_hdr", ".eh_frame"].into_iter().filter_map(|name| elf.section(name)).collect();
        tables.retain(|table| table.in_file().end.0 <= elf.blob.len());
        tables.sort_by_key(|table| table.offset);
        let mut shape = Self::of(elf);
        let bytes = |table: &Section| Some(elf.blob.slice(table.offset.0, table.size));
        shape.placed.extend(tables.into_iter().map(|table| (table.clone(), bytes(table))));
        // It reads pointers in the rest of the segments too, and ignores them. Zeros will do.
        let end = shape.loads.iter().map(|load| load.in_file().end.0).max().unwrap_or(0).min(elf.blob.len());
        let last = Section { name: ".end".into(), flags: 0, ..text(Span::default(), FileOffset(end)) };
        shape.placed.push((last, Some(Blob::from_bytes(Vec::new()))));
        shape
    }

    /// One segment over all of user space, in which offsets and addresses are the same.
    pub fn flat() -> Self {
        let (offset, addr) = (FileOffset(0), ElfAddr(0));
        let flags = elf::ProgramFlags(elf::PF_R.0 | elf::PF_X.0);
        let all =
            Segment { kind: elf::PT_LOAD, flags, offset, addr, file_size: FLAT_SIZE, memory_size: FLAT_SIZE, align: 1 };
        let machine = if cfg!(target_arch = "aarch64") { elf::EM_AARCH64 } else { elf::EM_X86_64 };
        let placed = vec![(text(all.in_memory(), offset), None)];
        Self { wide: true, endian: Endianness::Little, machine, fixed: false, loads: vec![all], placed }
    }

    /// The same for just this text.
    pub fn of_text(span: Span<ElfAddr>) -> Self {
        let (flat, offset, size) = (Self::flat(), FileOffset(PAGE), span.len());
        let load = Segment { offset, addr: span.start, file_size: size, memory_size: size, ..flat.loads[0] };
        Self { loads: vec![load], placed: vec![(text(span, offset), None)], ..flat }
    }

    /// The same with its bytes, which are at the first page's end both in the file and in memory.
    pub fn of_code(code: Blob) -> Self {
        let mut shape = Self::of_text(Span::sized(ElfAddr(PAGE), code.len()));
        shape.placed[0].1 = Some(code);
        shape
    }

    fn encoder(&self) -> Encoder<Endianness> {
        Encoder::new(self.endian, self.wide, self.machine)
    }

    /// The file, in pieces, so that large sections are copied and never held.
    pub fn assemble(&self, parts: Vec<Part>) -> Blob {
        let (encoder, mut headers, mut names) = (self.encoder(), Vec::new(), b"\0.shstrtab\0".to_vec());
        let mut describe = |name: &str, header: SectionHeader| {
            headers.push(SectionHeader { sh_name: names.len() as u32, ..header });
            names.extend([name.as_bytes(), b"\0"].concat());
        };
        let start = encoder.file_header_size() + self.loads.len() as u64 * encoder.program_header_size();
        let mut body = Body { pieces: Vec::new(), end: start };
        for (section, bytes) in &self.placed {
            let bytes = bytes.clone().filter(|_| section.offset.0 >= body.end);
            let kind = if bytes.is_some() { elf::SHT_PROGBITS } else { elf::SHT_NOBITS };
            bytes.into_iter().for_each(|bytes| body.put(section.offset.0, bytes));
            let header = header(kind, section.flags, section.offset.0, section.size);
            describe(&section.name, SectionHeader { sh_addr: section.addr.0, ..header });
        }
        for (Part { name, kind, flags, bytes }, index) in parts.into_iter().zip(1 + self.placed.len() as u32..) {
            let (at, size) = (body.end.next_multiple_of(8), bytes.len());
            body.put(at, bytes);
            let symtab = SectionHeader { sh_offset: at, sh_size: size, ..encoder.symtab_section_header(index + 1, 1) };
            describe(&name, if kind == elf::SHT_SYMTAB { symtab } else { header(kind, flags, at, size) });
        }
        headers.push(SectionHeader { sh_name: 1, ..header(elf::SHT_STRTAB, 0, body.end, names.len() as u64) });
        body.put(body.end, Blob::from_bytes(names));

        let layout = FileHeaderLayout {
            e_phoff: encoder.file_header_size(),
            segment_num: self.loads.len() as u32,
            e_shoff: body.end.next_multiple_of(8),
            section_num: headers.len() as u32 + 1,
            shstrtab_index: headers.len() as u32,
        };
        let mut table = Vec::new();
        encoder.null_section_header(&mut table, &layout);
        headers.iter().for_each(|header| encoder.section_header(&mut table, header));
        body.put(layout.e_shoff, Blob::from_bytes(table));
        body.pieces.insert(0, Blob::from_bytes(self.head(&layout)));
        Blob::join(body.pieces)
    }

    fn head(&self, layout: &FileHeaderLayout) -> Vec<u8> {
        let (encoder, mut head) = (self.encoder(), Vec::new());
        let e_type = if self.fixed { elf::ET_EXEC } else { elf::ET_DYN };
        // It fails only for more segments than we read.
        _ = encoder.file_header(
            &mut head,
            &FileHeader { e_type, e_machine: self.machine, ..Default::default() },
            layout,
        );
        for load in &self.loads {
            let header = ProgramHeader {
                p_type: load.kind,
                p_flags: load.flags,
                p_offset: load.offset.0,
                p_vaddr: load.addr.0,
                p_paddr: load.addr.0,
                p_filesz: load.file_size,
                p_memsz: load.memory_size,
                p_align: load.align,
            };
            encoder.program_header(&mut head, &header);
        }
        head
    }
}

fn header(sh_type: elf::SectionType, flags: u64, sh_offset: u64, sh_size: u64) -> SectionHeader {
    let sh_addralign = if sh_type == elf::SHT_NOTE {
        4
    } else if flags & elf::SHF_COMPRESSED.0 != 0 {
        8
    } else {
        1
    };
    SectionHeader {
        sh_type,
        sh_flags: elf::SectionFlags(flags),
        sh_offset,
        sh_size,
        sh_addralign,
        ..Default::default()
    }
}

struct Body {
    pieces: Vec<Blob>,
    end: u64,
}

impl Body {
    fn put(&mut self, offset: u64, bytes: Blob) {
        let zeros = Blob::from_bytes(vec![0; (offset - self.end).min(1 << 20) as usize]);
        self.pieces.extend((self.end..offset).step_by(1 << 20).map(|at| zeros.slice(0, offset - at)));
        self.end = offset + bytes.len();
        self.pieces.push(bytes);
    }
}

/// A section that is not loaded.
#[derive(Clone)]
pub(crate) struct Part {
    pub name: String,
    kind: elf::SectionType,
    flags: u64,
    bytes: Blob,
}

impl Part {
    pub fn new(name: &str, bytes: Vec<u8>) -> Self {
        Self { name: name.into(), kind: elf::SHT_PROGBITS, flags: 0, bytes: Blob::from_bytes(bytes) }
    }

    pub(super) fn copies(from: &Elf, wanted: impl Fn(&str) -> bool) -> impl Iterator<Item = Self> {
        let sections = from.sections.iter().filter(move |section| section.has_bytes() && wanted(&section.name));
        sections.take(64).map(|section| Self {
            name: section.name.clone(),
            kind: if section.kind == elf::SHT_NOTE { section.kind } else { elf::SHT_PROGBITS },
            flags: section.flags & !elf::SHF_ALLOC.0,
            bytes: from.blob.slice(section.offset.0, section.size),
        })
    }

    pub fn dwarf_of(from: &Elf) -> Vec<Self> {
        let is_dwarf =
            |name: &str| (name.starts_with(".debug_") || name.starts_with(".zdebug_")) && name != ".debug_gdb_scripts";
        // The target chose the path in the original link, and it means nothing on the host.
        let link = from.section(".gnu_debugaltlink").and(from.supplement_link());
        let link = link.map(|(_, id)| Self::new(".gnu_debugaltlink", [SUPPLEMENT.as_bytes(), b"\0", &id].concat()));
        Self::copies(from, is_dwarf).chain(link).collect()
    }
}

/// perf 6.1 demangles every name, and so would show a function `f` as `float`.
pub(crate) fn is_mangled_type(name: &str) -> bool {
    let builtin = name.trim_start_matches(['P', 'K', 'R', 'V', 'O', 'C', 'G', 'D', 'S', 'r']).as_bytes();
    matches!(builtin, [b'a'..=b'z'])
}

/// A symbol file, whose build ID follows from its content.
pub(crate) struct SymbolFile {
    pub id: BuildId,
    pub bytes: Blob,
}

impl SymbolFile {
    /// `functions` must not overlap. Each comes with its byte for [`SOURCES`].
    pub fn new<'a>(
        shape: &Shape,
        functions: impl Iterator<Item = (Span<ElfAddr>, Cow<'a, str>, u8)>,
        binary: Option<Digest>,
        more: Vec<Part>,
    ) -> io::Result<Self> {
        let (encoder, mut symbols, mut strings, mut sources) = (shape.encoder(), Vec::new(), vec![0], Vec::new());
        let st_info = elf::SymbolInfo::new(elf::STB_GLOBAL, elf::STT_FUNC);
        encoder.null_symbol(&mut symbols);
        for (span, name, source) in functions {
            let (st_name, st_value, st_size) = (strings.len() as u32, span.start.0, span.len());
            encoder.symbol(
                &mut symbols,
                &Sym {
                    section: Some(1),
                    st_name,
                    st_info,
                    st_value,
                    st_size,
                    st_other: elf::SymbolOther(0),
                    st_shndx: elf::SHN_UNDEF,
                },
            );
            strings.extend(name.as_bytes());
            strings.extend(if is_mangled_type(&name) { &b" \0"[..] } else { b"\0" });
            sources.push(source);
        }
        let note = [4, 20, elf::NT_GNU_BUILD_ID.0].map(|word| shape.endian.write_u32(word)).concat();
        let mut parts = vec![
            Part { kind: elf::SHT_NOTE, ..Part::new(NOTE, [&note, &b"GNU\0"[..], &[0; 20]].concat()) },
            Part { kind: elf::SHT_SYMTAB, ..Part::new(".symtab", symbols) },
            Part { kind: elf::SHT_STRTAB, ..Part::new(".strtab", strings) },
            Part::new(SOURCES, sources),
        ];
        parts.extend(binary.map(|digest| Part::new(BINARY_DIGEST, digest.0.to_vec())).into_iter().chain(more));
        Self::sealed(&Elf::parse(shape.assemble(parts))?)
    }

    /// The same bytes under another's ID.
    pub fn under(&self, id: BuildId) -> Option<Blob> {
        (id.as_bytes().len() == 20).then(|| with_id(&Elf::parse(self.bytes.clone()).ok()?, id.as_bytes()).ok())?
    }

    /// The file with the ID that its content calls for. A genuine one has that already.
    pub fn sealed(file: &Elf) -> io::Result<Self> {
        let id = BuildId::derive(described(file).unwrap_or(Digest([0; 32])), with_id(file, &[0; 20])?.digest()?);
        Ok(Self { id, bytes: with_id(file, id.as_bytes())? })
    }
}

fn with_id(file: &Elf, id: &[u8]) -> io::Result<Blob> {
    let note = file.section(NOTE).filter(|note| note.size == 36 && note.in_file().end.0 <= file.blob.len());
    let at = note.ok_or_else(|| crate::error::invalid("it has no build ID"))?.offset.0 + 16;
    Ok(Blob::join(vec![file.blob.slice(0, at), Blob::from_bytes(id.into()), file.blob.slice(at + 20, u64::MAX)]))
}

/// The hash of the binary that a symbol file describes.
pub(crate) fn described(file: &Elf) -> Option<Digest> {
    file.data_of(BINARY_DIGEST)?.try_into().ok().map(Digest)
}
