//! `.symtab` and `.dynsym`.

use super::{Elf, Section, by_class, entries, string};
use crate::addr::{ElfAddr, Span};
use object::read::elf::{FileHeader, Sym};
use object::{Endianness, elf};
use rayon::prelude::*;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    Function,
    /// The function that picks an implementation at load time, under the name of what it picks.
    Ifunc,
    /// An untyped label, as assembly code has.
    Label,
}

#[derive(Clone, Copy)]
pub(crate) struct Symbol<'a> {
    /// Without its version.
    pub name: &'a [u8],
    pub addr: ElfAddr,
    pub size: u64,
    pub kind: Kind,
    /// Whether other files can link to it under this name.
    pub public: bool,
    /// Whether the name is only kept for old programs.
    pub retired: bool,
    pub weak: bool,
    /// Where its section ends, if that is known.
    pub section_end: Option<ElfAddr>,
}

pub(crate) struct Symtab<'a> {
    elf: &'a Elf,
    entries: Vec<u8>,
    names: Vec<u8>,
    versions: Vec<u8>,
}

impl<'a> Symtab<'a> {
    pub fn read(elf: &'a Elf, table: &Section) -> io::Result<Self> {
        let names = elf.sections.get(table.link as usize).filter(|names| names.kind == elf::SHT_STRTAB);
        let versions = elf.section_of_kind(elf::SHT_GNU_VERSYM).filter(|_| table.kind == elf::SHT_DYNSYM);
        let data = |section: Option<&Section>| section.map_or(Ok(Vec::new()), |section| elf.data(section));
        Ok(Self { elf, entries: elf.data(table)?, names: data(names)?, versions: data(versions).unwrap_or_default() })
    }

    /// The name of the entry at `index`, defined or not.
    pub fn name(&self, index: u32) -> Option<&[u8]> {
        let size = if self.elf.wide { 24 } else { 16 };
        let offset = self.elf.u32(self.entries.get(index as usize * size..)?)?;
        Some(string(&self.names, offset)).filter(|name| !name.is_empty())
    }

    /// The address of the symbol that is defined under this name.
    pub fn address_of(&self, name: &str) -> Option<ElfAddr> {
        by_class!(self.elf, address_of(self, name))
    }

    /// The string table, which its symbols' names are parts of.
    pub fn names(&self) -> &[u8] {
        &self.names
    }

    pub fn into_names(self) -> Vec<u8> {
        self.names
    }

    /// The symbols that name code, in the lists that threads made.
    pub fn code(&self) -> Vec<Vec<Symbol<'_>>> {
        by_class!(self.elf, code(self))
    }

    /// The range of every symbol that is defined in a section, whatever it stands for.
    pub fn defined(&self) -> Vec<Span<ElfAddr>> {
        by_class!(self.elf, defined(self))
    }

    /// Whether this is a real table, and not other data that lies where the headers put one.
    pub fn is_sound(&self) -> bool {
        by_class!(self.elf, is_sound(self))
    }
}

fn is_sound<H: FileHeader<Endian = Endianness>>(table: &Symtab<'_>) -> bool {
    let (symbols, endian) = (entries::<H::Sym>(&table.entries), table.elf.endian);
    let valid = |symbol: &H::Sym| {
        let (name, section) = (symbol.st_name(endian) as usize, symbol.st_shndx(endian).0);
        let blank = object::bytes_of(symbol).iter().all(|&byte| byte == 0);
        let named = name == 0 || table.names.get(name).is_some_and(|&byte| byte > b' ');
        !blank && named && (usize::from(section) < table.elf.sections.len() || section >= 0xff00)
    };
    let text = table.names.iter().all(|&byte| byte == 0 || byte >= b' ' || byte == b'\t');
    text && table.names.first() == Some(&0) && table.names.last() == Some(&0) && symbols.iter().skip(1).all(valid)
}

fn address_of<H: FileHeader<Endian = Endianness>>(table: &Symtab<'_>, name: &str) -> Option<ElfAddr> {
    let (endian, name) = (table.elf.endian, [name.as_bytes(), b"\0"].concat());
    let is_it = |symbol: &&H::Sym| {
        let own = table.names.get(symbol.st_name(endian) as usize..).unwrap_or_default();
        symbol.st_shndx(endian) != elf::SHN_UNDEF && own.starts_with(&name)
    };
    entries::<H::Sym>(&table.entries).iter().find(is_it).map(|symbol| ElfAddr(symbol.st_value(endian).into()))
}

fn defined<H: FileHeader<Endian = Endianness>>(table: &Symtab<'_>) -> Vec<Span<ElfAddr>> {
    let endian = table.elf.endian;
    let symbols = entries::<H::Sym>(&table.entries).iter().filter(|symbol| {
        !matches!(symbol.st_shndx(endian), elf::SHN_UNDEF | elf::SHN_ABS)
            && !matches!(symbol.st_type(), elf::STT_TLS | elf::STT_SECTION)
    });
    let span = |symbol: &H::Sym| Span::sized(ElfAddr(symbol.st_value(endian).into()), symbol.st_size(endian).into());
    symbols.map(span).collect()
}

fn code<'a, H: FileHeader<Endian = Endianness>>(table: &'a Symtab<'_>) -> Vec<Vec<Symbol<'a>>> {
    let (file, endian) = (table.elf, table.elf.endian);
    let text: Vec<Span<ElfAddr>> = file.code().map(|segment| segment.in_memory()).collect();
    let convert = |index: usize, symbol: &H::Sym, scanned: &mut usize| {
        let kind = match symbol.st_type() {
            elf::STT_FUNC => Kind::Function,
            elf::STT_GNU_IFUNC => Kind::Ifunc,
            elf::STT_NOTYPE => Kind::Label,
            _ => return None,
        };
        let thumb_bit = u64::from(file.machine == elf::EM_ARM && kind != Kind::Label);
        let addr = ElfAddr(symbol.st_value(endian).into() & !thumb_bit);
        let shndx = symbol.st_shndx(endian);
        if shndx == elf::SHN_UNDEF || shndx == elf::SHN_ABS || !text.iter().any(|text| text.contains(addr)) {
            return None;
        }
        let section = file.sections.get(usize::from(shndx.0));
        let section = section.filter(|section| section.is_code() && section.in_memory().contains(addr));
        let full = string(&table.names, symbol.st_name(endian));
        *scanned += full.len();
        let (name, version) = split_version(full);
        if name.is_empty() || (kind == Kind::Label && (section.is_none() || is_marker(name))) {
            return None;
        }
        // The top bit of a version marks a name that is only kept for old programs.
        let top = 2 * index + usize::from(endian == Endianness::Little);
        let retired = table.versions.get(top).is_some_and(|byte| byte & 0x80 != 0)
            || matches!(version, [b'@', next, ..] if *next != b'@');
        let visible = matches!(symbol.st_visibility(), elf::STV_DEFAULT | elf::STV_PROTECTED);
        Some(Symbol {
            name,
            addr,
            size: symbol.st_size(endian).into(),
            kind,
            public: !symbol.is_local() && visible,
            retired,
            weak: symbol.is_weak(),
            section_end: section.map(|section| section.in_memory().end),
        })
    };
    // Names may overlap in the table, so a small file could otherwise cost terabytes of scanning.
    let (budget, spent) = (table.names.len() * 4 + table.entries.len() * 8 + (1 << 20), AtomicUsize::new(0));
    const CHUNK: usize = 32;
    let chunks = table.entries.par_chunks(CHUNK * size_of::<H::Sym>()).enumerate().with_min_len(64);
    let symbols = chunks.take(crate::limits::SYMBOLS / CHUNK).fold(Vec::new, |mut found, (number, chunk)| {
        if spent.load(Relaxed) <= budget {
            let (symbols, mut scanned) = (entries::<H::Sym>(chunk).iter().zip(number * CHUNK..), 0);
            found.extend(symbols.filter_map(|(symbol, index)| convert(index, symbol, &mut scanned)));
            spent.fetch_add(scanned, Relaxed);
        }
        found
    });
    symbols.collect()
}

/// Splits `memcpy@@GLIBC_2.14`. Go's import paths and `name@plt` hold an `@` of their own.
fn split_version(name: &[u8]) -> (&[u8], &[u8]) {
    let versioned = |at: &usize| name[*at..].iter().find(|&&byte| byte != b'@').is_some_and(u8::is_ascii_uppercase);
    name.split_at(memchr::memchr(b'@', name).filter(versioned).unwrap_or(name.len()))
}

/// Labels that mark a place and name no function: Arm's mapping symbols, and the linker's own.
fn is_marker(name: &[u8]) -> bool {
    const PREFIXES: [&[u8]; 6] = [b"$", b".L", b"__start_", b"__stop_", b"__hot_", b".annobin"];
    PREFIXES.iter().any(|prefix| name.starts_with(prefix)) || matches!(name, b"etext" | b"_etext" | b"__etext")
}
