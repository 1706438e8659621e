//! The things that name code.

use super::lines::{Frame, Lines};
use super::{DebugFiles, JitFunction, Source, SymbolTable, merge};
use crate::addr::{Address, ElfAddr, FileOffset, Span};
use crate::blob::Blob;
use crate::elf::symtab::Symtab;
use crate::elf::{Elf, write};
use crate::sync::{get_or_race, lock};
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

pub(crate) enum Binary {
    /// A program or a library.
    File(Box<ElfFile>),
    /// One of our entries in perf's cache. Its symbol file is its first debug file, and has all the names there are.
    Cached(Box<ElfFile>),
    /// Names with no file, whose offsets are their addresses: a label, or a JIT's code at one moment.
    Names(Arc<SymbolTable>),
    Jit(Box<JitFunction>),
}

/// All that is costly is worked out on first use, and once.
pub(crate) struct ElfFile {
    elf: Elf,
    /// How many debug files it came with.
    known: usize,
    debug: LazyLock<DebugFiles, Box<dyn FnOnce() -> DebugFiles + Send>>,
    table: OnceLock<Arc<SymbolTable>>,
    shown: OnceLock<Arc<SymbolTable>>,
    lines: OnceLock<Option<Mutex<Lines>>>,
}

impl ElfFile {
    fn new(elf: Elf, known: usize, debug: Box<dyn FnOnce() -> DebugFiles + Send>) -> Box<Self> {
        let (table, shown, lines) = Default::default();
        Box::new(Self { elf, known, debug: LazyLock::new(debug), table, shown, lines })
    }
}

static NO_DEBUG_FILES: DebugFiles =
    DebugFiles { files: Vec::new(), supplement: None, split: Vec::new(), perf_finds: false };

impl Binary {
    /// `search` finds its debug files, given those that are `known`.
    pub fn new(
        elf: Elf,
        known: DebugFiles,
        search: impl FnOnce(DebugFiles) -> DebugFiles + Send + 'static,
    ) -> Arc<Self> {
        Arc::new(Self::File(ElfFile::new(elf, known.iter().count(), Box::new(|| search(known)))))
    }

    /// A file that has no others.
    pub fn alone(elf: Elf) -> Arc<Self> {
        Self::new(elf, DebugFiles::default(), |none| none)
    }

    pub fn cached(symbols: Elf, code: Option<Elf>, supplement: Option<Elf>) -> Arc<Self> {
        let debug = DebugFiles { files: vec![symbols.clone()], supplement, split: Vec::new(), perf_finds: true };
        Arc::new(Self::Cached(ElfFile::new(code.unwrap_or(symbols), 1, Box::new(|| debug))))
    }

    pub fn of_names(table: SymbolTable) -> Arc<Self> {
        Arc::new(Self::Names(Arc::new(table)))
    }

    fn file(&self) -> Option<&ElfFile> {
        match self {
            Self::File(file) | Self::Cached(file) => Some(file),
            Self::Names(_) | Self::Jit(_) => None,
        }
    }

    pub fn elf(&self) -> Option<&Elf> {
        self.file().map(|file| &file.elf)
    }

    pub fn debug(&self) -> &DebugFiles {
        self.file().map_or(&NO_DEBUG_FILES, |file| &file.debug)
    }

    /// How many debug files it has without a search.
    pub fn known_debug_files(&self) -> usize {
        self.file().map_or(0, |file| file.known)
    }

    pub fn is_copy_of(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
            || self.elf().zip(other.elf()).is_some_and(|(one, other)| one.blob.is_copy_of(&other.blob))
    }

    /// Every file that the names come from.
    pub fn blobs(&self) -> impl Iterator<Item = &Blob> {
        self.elf().into_iter().chain(self.debug().iter()).map(|elf| &elf.blob)
    }

    /// The functions, with their names still mangled.
    pub fn table(&self) -> &Arc<SymbolTable> {
        match self {
            Self::File(file) => get_or_race(&file.table, || Arc::new(merge::build(&file.elf, &file.debug))),
            Self::Cached(file) => get_or_race(&file.table, || Arc::new(read_back(&file.debug).unwrap_or_default())),
            Self::Names(table) => table,
            Self::Jit(function) => &function.table,
        }
    }

    /// The functions with their names as they are shown, which `make` works out the first time.
    pub fn shown(&self, make: impl FnOnce() -> Arc<SymbolTable>) -> &SymbolTable {
        match self {
            Self::File(file) => get_or_race::<Arc<_>>(&file.shown, make),
            _ => self.table(),
        }
    }

    pub fn shown_already(&self) -> Option<&SymbolTable> {
        self.file()?.shown.get().map(|table| &**table)
    }

    pub fn addr_of(&self, offset: FileOffset) -> Option<ElfAddr> {
        match self {
            Self::File(file) => file.elf.code_addr(offset),
            // The symbol file of JIT code has functions that the binary has no bytes for.
            Self::Cached(file) => file.debug.files.first()?.code_addr(offset),
            Self::Names(_) | Self::Jit(_) => Some(ElfAddr(offset.0)),
        }
    }

    /// The code within `part` of the file: where each stretch is in the file, and as linked.
    pub fn code_in(&self, part: Span<FileOffset>) -> Vec<(FileOffset, Span<ElfAddr>)> {
        let Some(elf) = self.elf() else { return vec![(part.start, Span::sized(ElfAddr(part.start.0), part.len()))] };
        let stretches = elf.code().filter_map(|segment| {
            let common = segment.in_file().intersect(part)?;
            Some((common.start, Span::sized(segment.addr_of(common.start), common.len())))
        });
        let mut code: Vec<_> = stretches.collect();
        code.sort_unstable();
        code.dedup_by(|next, kept| next.0 < kept.0.plus(kept.1.len()));
        code
    }

    /// What DWARF says about `addr`, innermost call first, with mangled names.
    pub fn source_frames(&self, addr: ElfAddr) -> Vec<Frame> {
        if let Self::Jit(function) = self {
            return function.frame(addr).into_iter().collect();
        }
        let Some(file) = self.file() else { return Vec::new() };
        let lines = file.lines.get_or_init(|| Lines::load(&file.elf, &file.debug).map(Mutex::new));
        lines.as_ref().map_or_else(Vec::new, |lines| lock(lines).frames(addr))
    }

    /// Every ELF symbol that names code, the aliases that lost included, in address order.
    pub fn all_symbols(&self) -> Vec<(ElfAddr, Vec<u8>)> {
        let Some(elf) = self.elf() else { return Vec::new() };
        merge::with_symbols(elf, self.debug(), |symbols| {
            symbols.iter().map(|(symbol, _)| (symbol.addr, symbol.name.to_vec())).collect()
        })
    }
}

/// The table that went into a symbol file.
fn read_back(debug: &DebugFiles) -> Option<SymbolTable> {
    let file = debug.files.first()?;
    let symtab = Symtab::read(file, file.section_of_kind(object::elf::SHT_SYMTAB)?).ok()?;
    let sources = file.data_of(write::SOURCES).unwrap_or_default();
    Some(SymbolTable::new(symtab.defined().into_iter().enumerate().map(|(index, span)| {
        let name = symtab.name(index as u32 + 1).unwrap_or_default().trim_ascii_end();
        let stated = sources.get(index).and_then(|&source| Source::ALL.get(usize::from(source)).copied());
        let is_bounds = || name.ends_with(format!("+{:#x}", span.start.0).as_bytes());
        (span, name, stated.unwrap_or_else(|| if is_bounds() { Source::EhFrame } else { Source::Cache }))
    })))
}

/// The names at `addr` in a list that is in address order.
pub(crate) fn names_at(symbols: &[(ElfAddr, Vec<u8>)], addr: ElfAddr) -> Vec<String> {
    let from = symbols[symbols.partition_point(|(own, _)| *own < addr)..].iter();
    from.take_while(|(own, _)| *own == addr).map(|(_, name)| crate::text::printable(name).into_owned()).collect()
}
