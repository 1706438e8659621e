//! `.symtab` and `.dynsym`.

use super::Elf;
use super::headers::{Section, Segment};
use super::raw::{ElfClass, by_class, entries, string};
use crate::base::addr::{Address, ElfAddr, Span};
use crate::base::limits;
use object::read::elf::Sym;
use object::{Endian, Endianness, elf};
use rayon::prelude::*;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// What a symbol of code stands for. Among aliases, an earlier kind gives the name.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum SymbolKind {
    Function,
    /// The function that picks an implementation at load time, under the name of what it picks.
    Ifunc,
    /// An untyped label, as assembly code has.
    Label,
}

/// A symbol that names code.
#[derive(Clone, Copy)]
pub(crate) struct Symbol<'a> {
    /// The name without its version.
    pub name: &'a [u8],
    pub addr: ElfAddr,
    pub size: u64,
    pub kind: SymbolKind,
    /// Whether other files can link to it under this name.
    pub is_public: bool,
    /// Whether the name is only kept for old programs.
    pub is_old_version: bool,
    pub is_weak: bool,
    /// Where its section ends, if that is known.
    pub section_end: Option<ElfAddr>,
}

/// A symbol table with the sections that belong to it, all in memory.
pub(crate) struct Symtab<'a> {
    elf: &'a Elf,
    entries: Vec<u8>,
    names: Vec<u8>,
    /// For `.dynsym`, the 16-bit version of each symbol.
    versions: Vec<u8>,
}

impl<'a> Symtab<'a> {
    pub fn read(elf: &'a Elf, table: &Section) -> io::Result<Self> {
        let entries = elf.data(table)?;
        let names = match elf.sections.get(table.link as usize) {
            Some(names) if names.kind == elf::SHT_STRTAB => elf.data(names)?,
            _ => Vec::new(),
        };
        let versions = match elf.section_of_kind(elf::SHT_GNU_VERSYM) {
            Some(versions) if table.kind == elf::SHT_DYNSYM => {
                elf.data(versions).unwrap_or_default()
            }
            _ => Vec::new(),
        };
        Ok(Self {
            elf,
            entries,
            names,
            versions,
        })
    }

    /// The name of the entry at `index`, defined or not.
    pub fn name(&self, index: u32) -> Option<&[u8]> {
        let entry_size = if self.elf.is_64_bit {
            size_of::<elf::Sym64<Endianness>>()
        } else {
            size_of::<elf::Sym32<Endianness>>()
        };
        // In both classes an entry starts with the offset of its name.
        let entry = self.entries.get(index as usize * entry_size..)?;
        let name = string(&self.names, self.elf.u32(entry)?);
        (!name.is_empty()).then_some(name)
    }

    /// The address of the symbol that is defined under this name.
    pub fn address_of(&self, name: &str) -> Option<ElfAddr> {
        by_class!(self.elf, address_of(self, name))
    }

    /// The symbols that are defined under a name that starts with `prefix`, each with the rest of its name.
    pub fn starting_with(&self, prefix: &str) -> Vec<(&[u8], ElfAddr)> {
        by_class!(self.elf, starting_with(self, prefix))
    }

    /// The string table, which its symbols' names are slices of.
    pub fn names(&self) -> &[u8] {
        &self.names
    }

    pub fn into_names(self) -> Vec<u8> {
        self.names
    }

    /// The symbols that name code. They come in the lists that the threads made, which spares a copy.
    pub fn code(&self) -> Vec<Vec<Symbol<'_>>> {
        by_class!(self.elf, code_symbols(self))
    }

    /// The range of every symbol that is defined in a section, whatever it stands for.
    pub fn defined(&self) -> Vec<Span<ElfAddr>> {
        by_class!(self.elf, defined(self))
    }

    /// Whether this is a real table, and not other data that lies where the headers put one.
    pub fn is_sound(&self) -> bool {
        is_string_table(&self.names) && by_class!(self.elf, has_sound_entries(self))
    }

    /// Whether the symbol at `index` is only kept for old programs. `suffix` is the version that its name ends with.
    fn is_old_version(&self, index: usize, suffix: &[u8]) -> bool {
        // `.dynsym` marks that in the table of versions. `.symtab` has one `@` where the default version has two.
        let version = self.versions.get(2 * index..).and_then(<[u8]>::first_chunk);
        let version = version.map_or(0, |bytes| self.elf.endian.read_u16(*bytes));
        version & elf::VERSYM_HIDDEN.0 != 0 || matches!(suffix, [b'@', next, ..] if *next != b'@')
    }
}

fn is_string_table(bytes: &[u8]) -> bool {
    let is_text = bytes
        .iter()
        .all(|&byte| byte == 0 || byte >= b' ' || byte == b'\t');
    is_text && bytes.first() == Some(&0) && bytes.last() == Some(&0)
}

fn has_sound_entries<H: ElfClass>(table: &Symtab<'_>) -> bool {
    let endian = table.elf.endian;
    // Only the first entry of a real table is all zeros.
    for symbol in entries::<H::Sym>(&table.entries).iter().skip(1) {
        let is_blank = object::bytes_of(symbol).iter().all(|&byte| byte == 0);
        let name = symbol.st_name(endian) as usize;
        let is_name_valid = name == 0 || table.names.get(name).is_some_and(|&byte| byte > b' ');
        let section = symbol.st_shndx(endian).0;
        let is_section_valid =
            usize::from(section) < table.elf.sections.len() || section >= elf::SHN_LORESERVE;
        if is_blank || !is_name_valid || !is_section_valid {
            return false;
        }
    }
    true
}

/// `None` for a symbol of a relocatable file that is in no section of code, and so has no place among its addresses.
fn address<H: ElfClass>(file: &Elf, symbol: &H::Sym) -> Option<ElfAddr> {
    let value = symbol.st_value(file.endian).into();
    if !file.is_relocatable {
        return Some(ElfAddr(value));
    }
    let index = symbol.st_shndx(file.endian).0;
    let section = file.sections.get(usize::from(index))?;
    if index >= elf::SHN_LORESERVE || !section.is_code() {
        return None;
    }
    Some(section.addr.plus(value))
}

fn address_of<H: ElfClass>(table: &Symtab<'_>, name: &str) -> Option<ElfAddr> {
    let endian = table.elf.endian;
    let terminated = [name.as_bytes(), b"\0"].concat();
    for symbol in entries::<H::Sym>(&table.entries) {
        let own_name = table
            .names
            .get(symbol.st_name(endian) as usize..)
            .unwrap_or_default();
        if symbol.st_shndx(endian) != elf::SHN_UNDEF && own_name.starts_with(&terminated) {
            return address::<H>(table.elf, symbol);
        }
    }
    None
}

fn starting_with<'a, H: ElfClass>(table: &'a Symtab<'_>, prefix: &str) -> Vec<(&'a [u8], ElfAddr)> {
    /// Names may overlap in the string table, so there is a limit on how many are measured.
    const MOST_FOUND: usize = 4096;
    let endian = table.elf.endian;
    let mut found = Vec::new();
    for symbol in entries::<H::Sym>(&table.entries) {
        let offset = symbol.st_name(endian);
        let onward = table.names.get(offset as usize..).unwrap_or_default();
        if onward.starts_with(prefix.as_bytes())
            && symbol.st_shndx(endian) != elf::SHN_UNDEF
            && found.len() < MOST_FOUND
            && let Some(rest) = string(&table.names, offset).get(prefix.len()..)
        {
            found.push((rest, ElfAddr(symbol.st_value(endian).into())));
        }
    }
    found
}

fn defined<H: ElfClass>(table: &Symtab<'_>) -> Vec<Span<ElfAddr>> {
    let endian = table.elf.endian;
    let mut spans = Vec::new();
    for symbol in entries::<H::Sym>(&table.entries) {
        if matches!(symbol.st_shndx(endian), elf::SHN_UNDEF | elf::SHN_ABS)
            || matches!(symbol.st_type(), elf::STT_TLS | elf::STT_SECTION)
        {
            continue;
        }
        if let Some(addr) = address::<H>(table.elf, symbol) {
            spans.push(Span::sized(addr, symbol.st_size(endian).into()));
        }
    }
    spans
}

fn code_symbols<'a, H: ElfClass>(table: &'a Symtab<'_>) -> Vec<Vec<Symbol<'a>>> {
    /// How many symbols are read between two checks of the budget.
    const CHUNK: usize = 32;
    const MIN_CHUNKS_PER_THREAD: usize = 64;

    let code: Vec<_> = table.elf.code().map(Segment::in_memory).collect();
    // Names may overlap in the string table, so a small file could otherwise cost terabytes of scanning.
    let budget = table.names.len() * 4 + table.entries.len() * 8 + (1 << 20);
    let spent = AtomicUsize::new(0);
    let chunks = table
        .entries
        .par_chunks(CHUNK * size_of::<H::Sym>())
        .enumerate()
        .with_min_len(MIN_CHUNKS_PER_THREAD)
        .take(limits::SYMBOLS / CHUNK);
    let lists = chunks.fold(Vec::new, |mut found, (chunk_index, chunk)| {
        if spent.load(Relaxed) > budget {
            return found;
        }
        let mut scanned = 0;
        for (entry, index) in entries::<H::Sym>(chunk).iter().zip(chunk_index * CHUNK..) {
            if let Some(symbol) = code_symbol::<H>(table, &code, index, entry, &mut scanned) {
                found.push(symbol);
            }
        }
        spent.fetch_add(scanned, Relaxed);
        found
    });
    lists.collect()
}

/// The symbol for the entry at `index`, if it names something in `code`. Adds the length of its name to `scanned`.
fn code_symbol<'a, H: ElfClass>(
    table: &'a Symtab<'_>,
    code: &[Span<ElfAddr>],
    index: usize,
    entry: &H::Sym,
    scanned: &mut usize,
) -> Option<Symbol<'a>> {
    let file = table.elf;
    let endian = file.endian;
    let kind = match entry.st_type() {
        elf::STT_FUNC => SymbolKind::Function,
        elf::STT_GNU_IFUNC => SymbolKind::Ifunc,
        elf::STT_NOTYPE => SymbolKind::Label,
        _ => return None,
    };
    let mut addr = address::<H>(file, entry)?;
    if file.machine == elf::EM_ARM && kind != SymbolKind::Label {
        // The lowest bit only says that the function is Thumb code.
        addr.0 &= !1;
    }
    let section_index = entry.st_shndx(endian);
    if matches!(section_index, elf::SHN_UNDEF | elf::SHN_ABS)
        || !code.iter().any(|segment| segment.contains(addr))
    {
        return None;
    }
    let section_end = match file.sections.get(usize::from(section_index.0)) {
        Some(section) if section.is_code() && section.in_memory().contains(addr) => {
            Some(section.in_memory().end)
        }
        _ => None,
    };

    let full_name = string(&table.names, entry.st_name(endian));
    *scanned += full_name.len();
    let (name, version) = split_version(full_name);
    if name.is_empty() {
        return None;
    }
    // A label has no type to say that it is code, so it must be inside a section of code.
    if kind == SymbolKind::Label && (section_end.is_none() || is_marker(name)) {
        return None;
    }
    let is_visible = matches!(entry.st_visibility(), elf::STV_DEFAULT | elf::STV_PROTECTED);
    Some(Symbol {
        name,
        addr,
        size: entry.st_size(endian).into(),
        kind,
        is_public: !entry.is_local() && is_visible,
        is_old_version: table.is_old_version(index, version),
        is_weak: entry.is_weak(),
        section_end,
    })
}

/// Splits `memcpy@@GLIBC_2.14` before its first `@`. Go's import paths and `name@plt` hold an `@` of their own, so
/// only a capital letter starts a version.
fn split_version(name: &[u8]) -> (&[u8], &[u8]) {
    if let Some(at) = memchr::memchr(b'@', name)
        && let Some(first) = name[at..].iter().find(|&&byte| byte != b'@')
        && first.is_ascii_uppercase()
    {
        return name.split_at(at);
    }
    (name, &[])
}

/// Whether a label marks a place and names no function, as Arm's mapping symbols and the linker's own do.
fn is_marker(name: &[u8]) -> bool {
    const PREFIXES: [&[u8]; 6] = [b"$", b".L", b"__start_", b"__stop_", b"__hot_", b".annobin"];
    PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        || matches!(name, b"etext" | b"_etext" | b"__etext")
}

/// Of two aliases, the one with more underscores in front is the more internal.
pub(in crate::symbols) fn leading_underscores(name: &[u8]) -> usize {
    name.iter().take_while(|&&byte| byte == b'_').count()
}

#[cfg(test)]
mod tests {
    use super::split_version;

    #[test]
    fn only_a_version_is_split_from_a_name() {
        for (name, version) in [
            ("memcpy", "@@GLIBC_2.14"),
            ("memcpy", "@GLIBC_2.2.5"),
            ("puts@plt", ""),
            ("example.com/m@v1.2.f", ""),
            ("f@", ""),
        ] {
            let full = format!("{name}{version}");
            assert_eq!(
                split_version(full.as_bytes()),
                (name.as_bytes(), version.as_bytes())
            );
        }
    }
}
