//! The things that name code.

use super::debug_files::DebugFiles;
use super::dwarf::lines::SourceLines;
use super::elf::symtab::Symtab;
use super::elf::{Elf, write};
use super::frame::Frame;
use super::go::lines::GoLines;
use super::jit::JitFunction;
use super::merge;
use super::source::NameSource;
use super::table::SymbolTable;
use crate::base::addr::{Address, ElfAddr, FileOffset, Span};
use crate::base::id::BuildId;
use crate::base::packaging::Packaging;
use crate::base::sync::{get_or_race, lock};
use crate::base::text::printable;
use crate::sys::blob::Blob;
use object::elf::SHT_SYMTAB;
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

pub(crate) enum Binary {
    /// A program or a library.
    File(Box<ElfFile>),
    /// One of our entries in perf's cache. Its symbol file is its first debug file, and has all the names there are.
    Cached(Box<ElfFile>),
    /// Names with no file, whose offsets are their addresses: a label, or a JIT's code at one moment.
    Names(Arc<SymbolTable>),
    /// One function that a JIT made.
    Jit(Box<JitFunction>),
}

type DebugFileSearch = Box<dyn FnOnce() -> DebugFiles + Send>;

/// A binary's package, which is looked up when it is first needed.
pub(crate) type LazyPackaging = LazyLock<Packaging, Box<dyn FnOnce() -> Packaging + Send>>;

/// An ELF file and what is read from it. Most mapped files are never sampled, so each part waits for its first use.
pub(crate) struct ElfFile {
    elf: Elf,
    /// How many debug files it had before any search.
    known_debug_files: usize,
    debug: LazyLock<DebugFiles, DebugFileSearch>,
    packaging: Option<Arc<LazyPackaging>>,
    table: OnceLock<Arc<SymbolTable>>,
    /// `table` with its names demangled.
    shown: OnceLock<Arc<SymbolTable>>,
    /// `None` inside means that the file has no usable DWARF.
    lines: OnceLock<Option<Mutex<SourceLines>>>,
    /// `None` inside means that it is not Go.
    go_lines: OnceLock<Option<Mutex<GoLines>>>,
}

impl ElfFile {
    fn new(elf: Elf, known_debug_files: usize, search: DebugFileSearch) -> Box<Self> {
        Box::new(Self {
            elf,
            known_debug_files,
            debug: LazyLock::new(search),
            packaging: None,
            table: OnceLock::new(),
            shown: OnceLock::new(),
            lines: OnceLock::new(),
            go_lines: OnceLock::new(),
        })
    }

    fn build_table(&self) -> Arc<SymbolTable> {
        let table = merge::build(&self.elf, &self.debug);
        // A library may be closed and overwritten between our opening it and this first use.
        if self.elf.blob.was_rewritten() {
            return Arc::default();
        }
        Arc::new(table)
    }

    /// For an entry in perf's cache, the file that holds the names.
    fn symbol_file(&self) -> Option<&Elf> {
        self.debug.files.first()
    }

    /// DWARF comes first, since stock perf reads that. In a program of C and Go, it may describe only the C.
    fn source_frames(&self, addr: ElfAddr) -> Vec<Frame> {
        let frames = self.dwarf_frames(addr);
        if !frames.is_empty() {
            return frames;
        }
        match self.go_lines() {
            Some(lines) => lock(lines).frames(addr),
            None => Vec::new(),
        }
    }

    fn go_lines(&self) -> Option<&Mutex<GoLines>> {
        let load = || GoLines::load(&self.elf).map(Mutex::new);
        self.go_lines.get_or_init(load).as_ref()
    }

    fn dwarf_frames(&self, addr: ElfAddr) -> Vec<Frame> {
        let lines = self
            .lines
            .get_or_init(|| SourceLines::load(&self.elf, &self.debug).map(Mutex::new));
        match lines {
            Some(lines) => lock(lines).frames(addr),
            None => Vec::new(),
        }
    }
}

static NO_DEBUG_FILES: DebugFiles = DebugFiles {
    files: Vec::new(),
    supplement: None,
    split: Vec::new(),
    perf_finds: false,
};

impl Binary {
    /// A program or a library. When its debug files are first needed, `search` adds to those that are `known`.
    pub fn new(
        elf: Elf,
        known: DebugFiles,
        search: impl FnOnce(DebugFiles) -> DebugFiles + Send + 'static,
    ) -> Arc<Self> {
        Self::packaged(elf, known, search, None)
    }

    /// The same for one that may be from a package.
    pub fn packaged(
        elf: Elf,
        known: DebugFiles,
        search: impl FnOnce(DebugFiles) -> DebugFiles + Send + 'static,
        packaging: Option<Arc<LazyPackaging>>,
    ) -> Arc<Self> {
        let count = known.iter().count();
        let mut file = ElfFile::new(elf, count, Box::new(|| search(known)));
        file.packaging = packaging;
        Arc::new(Self::File(file))
    }

    /// The same binary with other debug files.
    pub fn with_debug_files(&self, debug: DebugFiles) -> Option<Arc<Self>> {
        let file = self.file()?;
        let packaging = file.packaging.clone();
        let search = std::convert::identity;
        Some(Self::packaged(file.elf.clone(), debug, search, packaging))
    }

    /// A file that has no debug files.
    pub fn alone(elf: Elf) -> Arc<Self> {
        Self::new(elf, DebugFiles::default(), std::convert::identity)
    }

    /// An entry in perf's cache: its symbol file, and perhaps a copy of the binary and of the dwz file.
    pub fn cached(symbols: Elf, code: Option<Elf>, supplement: Option<Elf>) -> Arc<Self> {
        let debug = DebugFiles {
            files: vec![symbols.clone()],
            supplement,
            split: Vec::new(),
            perf_finds: true,
        };
        let file = ElfFile::new(code.unwrap_or(symbols), 1, Box::new(|| debug));
        Arc::new(Self::Cached(file))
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
        Some(&self.file()?.elf)
    }

    /// Its debug files. The first call searches for them.
    pub fn debug(&self) -> &DebugFiles {
        match self.file() {
            Some(file) => &file.debug,
            None => &NO_DEBUG_FILES,
        }
    }

    /// Its distribution and package. The first call looks them up.
    pub fn packaging(&self) -> Packaging {
        match self.file().and_then(|file| file.packaging.as_deref()) {
            Some(packaging) => Packaging::clone(packaging),
            None => Packaging::default(),
        }
    }

    /// How many debug files it has without a search.
    pub fn known_debug_files(&self) -> usize {
        self.file().map_or(0, |file| file.known_debug_files)
    }

    /// Its ID, if it is one of our entries in perf's cache.
    pub fn cached_as(&self) -> Option<BuildId> {
        match self {
            Self::Cached(file) => file.symbol_file()?.build_id,
            _ => None,
        }
    }

    /// Whether it is an entry in perf's cache from an older version, which wrote no source lines for stripped Go.
    pub fn is_outdated_entry(&self) -> bool {
        match self {
            Self::Cached(file) => {
                file.debug.with_dwarf(&file.elf).is_none() && file.go_lines().is_some()
            }
            _ => false,
        }
    }

    pub fn is_copy_of(&self, other: &Self) -> bool {
        if std::ptr::eq(self, other) {
            return true;
        }
        match (self.elf(), other.elf()) {
            (Some(one), Some(other)) => one.blob.is_copy_of(&other.blob),
            _ => false,
        }
    }

    /// Every file that the names come from.
    pub fn blobs(&self) -> impl Iterator<Item = &Blob> {
        let files = self.elf().into_iter().chain(self.debug().iter());
        files.map(|elf| &elf.blob)
    }

    /// The functions, with their names still mangled.
    pub fn table(&self) -> &Arc<SymbolTable> {
        match self {
            Self::File(file) => get_or_race(&file.table, || file.build_table()),
            Self::Cached(file) => get_or_race(&file.table, || {
                let table = file.symbol_file().and_then(read_symbol_file);
                Arc::new(table.unwrap_or_default())
            }),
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

    /// What an earlier call of [`Self::shown`] has made.
    pub fn shown_already(&self) -> Option<&SymbolTable> {
        self.file()?.shown.get().map(Arc::as_ref)
    }

    /// Whichever of the two tables costs least to have. Both have the same functions.
    pub fn any_table(&self) -> &SymbolTable {
        self.shown_already().unwrap_or_else(|| self.table())
    }

    /// The linked address of the code at `offset`.
    pub fn addr_of(&self, offset: FileOffset) -> Option<ElfAddr> {
        match self {
            Self::File(file) => file.elf.code_addr(offset),
            // The symbol file of JIT code has functions that the binary has no bytes for.
            Self::Cached(file) => file.symbol_file()?.code_addr(offset),
            Self::Names(_) | Self::Jit(_) => Some(ElfAddr(offset.0)),
        }
    }

    /// The ranges of code within `part` of the file, each with its offset and its linked addresses.
    pub fn code_in(&self, part: Span<FileOffset>) -> Vec<(FileOffset, Span<ElfAddr>)> {
        let Some(elf) = self.elf() else {
            return vec![(part.start, Span::sized(ElfAddr(part.start.0), part.len()))];
        };
        let mut code = Vec::new();
        for segment in elf.code() {
            if let Some(common) = segment.in_file().intersect(part) {
                let linked = Span::sized(segment.addr_of(common.start), common.len());
                code.push((common.start, linked));
            }
        }
        code.sort_unstable();
        // Where segments overlap in the file, the first one wins.
        code.dedup_by(|(next, _), (offset, linked)| *next < offset.plus(linked.len()));
        code
    }

    /// The source lines at `addr`, innermost call first, with mangled names.
    pub fn source_frames(&self, addr: ElfAddr) -> Vec<Frame> {
        match self {
            Self::File(file) | Self::Cached(file) => file.source_frames(addr),
            Self::Names(_) => Vec::new(),
            Self::Jit(function) => function.frame(addr).into_iter().collect(),
        }
    }

    /// Every ELF symbol that names code, in address order. Unlike the table, this has all the aliases of a function.
    pub fn all_symbols(&self) -> Vec<(ElfAddr, Vec<u8>)> {
        match self.elf() {
            Some(elf) => merge::all_symbols(elf, self.debug()),
            None => Vec::new(),
        }
    }
}

/// The table that went into one of our symbol files.
fn read_symbol_file(file: &Elf) -> Option<SymbolTable> {
    let symtab = Symtab::read(file, file.section_of_kind(SHT_SYMTAB)?).ok()?;
    let sources = file.data_of(write::SOURCES).unwrap_or_default();
    let spans = symtab.defined().into_iter().enumerate();
    let functions = spans.map(|(index, span)| {
        // The functions follow the null symbol. A name may have a space added to keep perf from demangling it.
        let name = symtab.name(index as u32 + 1).unwrap_or_default();
        let name = name.trim_ascii_end();
        let source = match sources.get(index).copied().and_then(NameSource::decode) {
            Some(stated) => stated,
            None => guess_source(name, span),
        };
        (span, name, source)
    });
    Some(SymbolTable::new(functions))
}

/// In a symbol file that states no sources, a name like `libfoo.so+0x1a40` shows that only the bounds were known.
fn guess_source(name: &[u8], span: Span<ElfAddr>) -> NameSource {
    if name.ends_with(format!("+{:#x}", span.start.0).as_bytes()) {
        NameSource::EhFrame
    } else {
        NameSource::Cache
    }
}

/// The names at `addr` in the result of [`Binary::all_symbols`].
pub(crate) fn names_at(symbols: &[(ElfAddr, Vec<u8>)], addr: ElfAddr) -> Vec<String> {
    let first = symbols.partition_point(|(own, _)| *own < addr);
    symbols[first..]
        .iter()
        .take_while(|(own, _)| *own == addr)
        .map(|(_, name)| printable(name).into_owned())
        .collect()
}
