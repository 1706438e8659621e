//! A symbol file's own sections, and its build ID.

use super::part::ExtraSection;
use super::shape::FileShape;
use crate::base::addr::{ElfAddr, Span};
use crate::base::error::invalid;
use crate::base::id::{BuildId, Digest};
use crate::symbols::elf::Elf;
use crate::sys::blob::Blob;
use object::write::elf::Sym;
use object::{Endian, Endianness, elf};
use std::borrow::Cow;
use std::io;

/// The section that holds the hash of the binary that a symbol file describes.
const BINARY_DIGEST: &str = ".perfmap.binary";
/// The section that says, in one byte for each function, where its name came from.
pub(crate) const SOURCES: &str = ".perfmap.sources";

const NOTE: &str = ".note.gnu.build-id";
const NOTE_OWNER: &[u8] = b"GNU\0";
/// In the note, the ID follows three words and the owner.
const ID_AT: u64 = 16;
const ID_LEN: usize = 20;
const BLANK_ID: [u8; ID_LEN] = [0; ID_LEN];

/// The index of the section that every function is said to be in.
const TEXT_INDEX: u32 = 1;

/// A symbol file, whose build ID follows from its content.
pub(crate) struct SymbolFile {
    pub id: BuildId,
    pub bytes: Blob,
}

impl SymbolFile {
    /// `functions` must not overlap. Each comes with its byte for [`SOURCES`]. `binary` is the hash of the binary that
    /// they are from, and `more` are further sections, such as its DWARF.
    pub fn new<'a>(
        shape: &FileShape,
        functions: impl Iterator<Item = (Span<ElfAddr>, Cow<'a, str>, u8)>,
        binary: Option<Digest>,
        more: Vec<ExtraSection>,
    ) -> io::Result<Self> {
        let mut parts = vec![blank_note(shape.endian)];
        parts.extend(function_sections(shape, functions));
        if let Some(digest) = binary {
            parts.push(ExtraSection::new(BINARY_DIGEST, digest.0.to_vec()));
        }
        parts.extend(more);
        Self::sealed(&Elf::parse(shape.assemble(parts))?)
    }

    /// The same bytes with another build ID, if that has the length of ours.
    pub fn under(&self, id: BuildId) -> Option<Blob> {
        if id.as_bytes().len() != ID_LEN {
            return None;
        }
        let file = Elf::parse(self.bytes.clone()).ok()?;
        with_id(&file, id.as_bytes()).ok()
    }

    /// The file with the ID that its content calls for. A genuine one has that already.
    pub fn sealed(file: &Elf) -> io::Result<Self> {
        let binary = described(file).unwrap_or(Digest([0; 32]));
        let content = with_id(file, &BLANK_ID)?.digest()?;
        let id = BuildId::derive(binary, content);
        let bytes = with_id(file, id.as_bytes())?;
        Ok(Self { id, bytes })
    }
}

/// The hash of the binary that a symbol file describes.
pub(crate) fn described(file: &Elf) -> Option<Digest> {
    Some(Digest(file.data_of(BINARY_DIGEST)?.try_into().ok()?))
}

/// Whether `name` is how C++ mangles a built-in type, perhaps with qualifiers. perf 6.1 demangles every name, and so
/// would show a function `f` as `float`.
pub(crate) fn is_mangled_type(name: &str) -> bool {
    let builtin = name.trim_start_matches(['P', 'K', 'R', 'V', 'O', 'C', 'G', 'D', 'S', 'r']);
    matches!(builtin.as_bytes(), [b'a'..=b'z'])
}

/// The symbol table, its strings, and [`SOURCES`].
fn function_sections<'a>(
    shape: &FileShape,
    functions: impl Iterator<Item = (Span<ElfAddr>, Cow<'a, str>, u8)>,
) -> [ExtraSection; 3] {
    let encoder = shape.encoder();
    let mut symbols = Vec::new();
    let mut strings = vec![0];
    let mut sources = Vec::new();
    encoder.null_symbol(&mut symbols);
    for (span, name, source) in functions {
        let symbol = Sym {
            section: Some(TEXT_INDEX),
            st_name: strings.len() as u32,
            st_info: elf::SymbolInfo::new(elf::STB_GLOBAL, elf::STT_FUNC),
            st_value: span.start.0,
            st_size: span.len(),
            st_other: elf::SymbolOther(0),
            st_shndx: elf::SHN_UNDEF,
        };
        encoder.symbol(&mut symbols, &symbol);
        strings.extend(name.as_bytes());
        if is_mangled_type(&name) {
            // With a space after it, perf cannot demangle it.
            strings.push(b' ');
        }
        strings.push(0);
        sources.push(source);
    }
    [
        ExtraSection::of_kind(".symtab", elf::SHT_SYMTAB, symbols),
        ExtraSection::of_kind(".strtab", elf::SHT_STRTAB, strings),
        ExtraSection::new(SOURCES, sources),
    ]
}

fn blank_note(endian: Endianness) -> ExtraSection {
    let mut note = Vec::new();
    for word in [
        NOTE_OWNER.len() as u32,
        ID_LEN as u32,
        elf::NT_GNU_BUILD_ID.0,
    ] {
        note.extend(endian.write_u32(word));
    }
    note.extend(NOTE_OWNER);
    note.extend(BLANK_ID);
    ExtraSection::of_kind(NOTE, elf::SHT_NOTE, note)
}

/// The bytes of `file` with `id` in its note.
fn with_id(file: &Elf, id: &[u8]) -> io::Result<Blob> {
    let id_len = ID_LEN as u64;
    let at = match file.section(NOTE) {
        Some(note) if note.size == ID_AT + id_len && note.in_file().end.0 <= file.blob.len() => {
            note.offset.0 + ID_AT
        }
        _ => return Err(invalid("it has no build ID")),
    };
    Ok(Blob::join(vec![
        file.blob.slice(0, at),
        Blob::from_bytes(id.into()),
        file.blob.slice(at + id_len, u64::MAX),
    ]))
}
