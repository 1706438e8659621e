//! Lays out an ELF file.
//!
//! ```text
//! file header, program headers | pinned sections | parts | section names | section headers
//! ```

use super::part::ExtraSection;
use super::shape::{FileShape, PinnedSection};
use crate::sys::blob::Blob;
use object::write::elf::{Encoder, FileHeader, FileHeaderLayout, ProgramHeader, SectionHeader};
use object::{Endianness, elf};

/// The alignment of the parts and of the section headers.
const ALIGNMENT: u64 = 8;
/// A gap of any size is filled from one buffer of at most this many zeros.
const ZEROS_SIZE: u64 = 1 << 20;
/// The section names start with the empty name and with that of their own section.
const FIRST_NAMES: &[u8] = b"\0.shstrtab\0";

impl FileShape {
    /// The file with these further sections. It is made of slices of its inputs, so that large sections are never
    /// held in memory. A symbol table must be followed by its strings.
    pub fn assemble(&self, parts: Vec<ExtraSection>) -> Blob {
        let mut file = ElfBuilder::new(self);
        for section in &self.pinned {
            file.add_pinned(section);
        }
        for part in parts {
            file.add_part(part);
        }
        file.finish()
    }
}

struct ElfBuilder<'a> {
    shape: &'a FileShape,
    encoder: Encoder<Endianness>,
    /// Everything after the program headers.
    pieces: Vec<Blob>,
    /// The offset at which `pieces` end.
    end: u64,
    /// The section headers after the null one.
    headers: Vec<SectionHeader>,
    names: Vec<u8>,
}

impl<'a> ElfBuilder<'a> {
    fn new(shape: &'a FileShape) -> Self {
        let encoder = shape.encoder();
        let program_headers_size = shape.loads.len() as u64 * encoder.program_header_size();
        Self {
            shape,
            pieces: Vec::new(),
            end: encoder.file_header_size() + program_headers_size,
            encoder,
            headers: Vec::new(),
            names: FIRST_NAMES.to_vec(),
        }
    }

    fn add_pinned(&mut self, pinned: &PinnedSection) {
        let section = &pinned.header;
        // A section whose place is taken already keeps only its header.
        let kind = match &pinned.bytes {
            Some(bytes) if section.offset.0 >= self.end => {
                self.put(section.offset.0, bytes.clone());
                elf::SHT_PROGBITS
            }
            _ => elf::SHT_NOBITS,
        };
        let mut header = section_header(kind, section.flags, section.offset.0, section.size);
        header.sh_addr = section.addr.0;
        self.add_header(&section.name, header);
    }

    fn add_part(&mut self, part: ExtraSection) {
        let offset = self.end.next_multiple_of(ALIGNMENT);
        let size = part.bytes.len();
        self.put(offset, part.bytes);
        let header = if part.kind == elf::SHT_SYMTAB {
            let own_index = self.headers.len() as u32 + 1;
            // The strings are the next section, and only the null symbol is local.
            SectionHeader {
                sh_offset: offset,
                sh_size: size,
                ..self.encoder.symtab_section_header(own_index + 1, 1)
            }
        } else {
            section_header(part.kind, part.flags, offset, size)
        };
        self.add_header(&part.name, header);
    }

    fn add_header(&mut self, name: &str, mut header: SectionHeader) {
        header.sh_name = self.names.len() as u32;
        self.headers.push(header);
        self.names.extend(name.as_bytes());
        self.names.push(0);
    }

    /// Appends zeros up to `offset`, which must not be before the end, and then `bytes`.
    fn put(&mut self, offset: u64, bytes: Blob) {
        let zeros = Blob::from_bytes(vec![0; (offset - self.end).min(ZEROS_SIZE) as usize]);
        for at in (self.end..offset).step_by(ZEROS_SIZE as usize) {
            self.pieces.push(zeros.slice(0, offset - at));
        }
        self.end = offset + bytes.len();
        self.pieces.push(bytes);
    }

    fn finish(mut self) -> Blob {
        let names = std::mem::take(&mut self.names);
        self.headers.push(SectionHeader {
            sh_name: 1,
            ..section_header(elf::SHT_STRTAB, 0, self.end, names.len() as u64)
        });
        self.put(self.end, Blob::from_bytes(names));

        let layout = FileHeaderLayout {
            e_phoff: self.encoder.file_header_size(),
            segment_num: self.shape.loads.len() as u32,
            e_shoff: self.end.next_multiple_of(ALIGNMENT),
            section_num: self.headers.len() as u32 + 1,
            shstrtab_index: self.headers.len() as u32,
        };
        let mut table = Vec::new();
        self.encoder.null_section_header(&mut table, &layout);
        for header in &self.headers {
            self.encoder.section_header(&mut table, header);
        }
        self.put(layout.e_shoff, Blob::from_bytes(table));

        let head = self.file_and_program_headers(&layout);
        self.pieces.insert(0, Blob::from_bytes(head));
        Blob::join(self.pieces)
    }

    fn file_and_program_headers(&self, layout: &FileHeaderLayout) -> Vec<u8> {
        let mut bytes = Vec::new();
        let file_header = FileHeader {
            e_type: self.shape.file_type,
            e_machine: self.shape.machine,
            ..Default::default()
        };
        // This fails only for more segments than we ever read.
        _ = self.encoder.file_header(&mut bytes, &file_header, layout);
        for load in &self.shape.loads {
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
            self.encoder.program_header(&mut bytes, &header);
        }
        bytes
    }
}

fn section_header(kind: elf::SectionType, flags: u64, offset: u64, size: u64) -> SectionHeader {
    let alignment = if kind == elf::SHT_NOTE {
        4
    } else if flags & elf::SHF_COMPRESSED.0 != 0 {
        8
    } else {
        1
    };
    SectionHeader {
        sh_type: kind,
        sh_flags: elf::SectionFlags(flags),
        sh_offset: offset,
        sh_size: size,
        sh_addralign: alignment,
        ..Default::default()
    }
}
