//! Binaries and the names of their functions.

mod dwarf;
mod eh_frame;
mod go;
pub(crate) mod kallsyms;
mod lines;
pub(crate) mod map_file;
mod merge;
mod metered;
mod plt;
mod table;

use crate::addr::{Address, ElfAddr, FileOffset, Span};
use crate::blob::Blob;
use crate::elf::Elf;
pub(crate) use dwarf::{split_id, split_units};
use serde::Serialize;
use std::borrow::Cow;
use std::sync::{Arc, LazyLock, Mutex, OnceLock};
pub(crate) use table::{Entry, SymbolTable, write_shown};

/// Where a function's name and bounds came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Source {
    Symtab,
    /// The `.symtab` of a separate debug file.
    DebugFile,
    Dynsym,
    MiniDebugInfo,
    Pclntab,
    Plt,
    Dwarf,
    EhFrame,
    JitMap,
    Kallsyms,
    /// A description of code that is no function.
    Label,
}

impl Source {
    const ALL: [Self; 11] = {
        use Source::*;
        [Symtab, DebugFile, Dynsym, MiniDebugInfo, Pclntab, Plt, Dwarf, EhFrame, JitMap, Kallsyms, Label]
    };

    pub fn name(self) -> &'static str {
        let names = [
            "symtab",
            "debug-file",
            "dynsym",
            "minidebuginfo",
            "pclntab",
            "plt",
            "dwarf",
            "eh-frame",
            "jit-map",
            "kallsyms",
            "label",
        ];
        names[self as usize]
    }
}

#[derive(Clone)]
struct Function<'a> {
    span: Span<ElfAddr>,
    name: Cow<'a, [u8]>,
    source: Source,
}

/// One function at an address: the one that holds it, or one inlined there.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
#[non_exhaustive]
pub struct Frame {
    /// The function's name.
    pub function: String,
    /// The source file, when lines were asked for and DWARF has them.
    pub file: Option<String>,
    /// The line in that file.
    pub line: Option<u32>,
    /// Whether the compiler inlined this call into the next frame.
    pub inlined: bool,
}

impl Frame {
    pub(crate) fn named(function: String) -> Self {
        Self { function, file: None, line: None, inlined: false }
    }
}

/// The names at `addr` in a list that is in address order.
pub(crate) fn names_at(symbols: &[(ElfAddr, Vec<u8>)], addr: ElfAddr) -> Vec<String> {
    let from = symbols[symbols.partition_point(|(own, _)| *own < addr)..].iter();
    from.take_while(|(own, _)| *own == addr).map(|(_, name)| crate::text::printable(name).into_owned()).collect()
}

/// The other files that describe a binary.
#[derive(Clone, Default)]
pub(crate) struct DebugFiles {
    /// Separate debug files and unstripped copies.
    pub files: Vec<Elf>,
    /// The dwz file that the DWARF refers to.
    pub supplement: Option<Elf>,
    /// `.dwp` and `.dwo` files.
    pub split: Vec<Elf>,
    /// Whether stock perf finds `files` by itself.
    pub perf_finds: bool,
}

impl DebugFiles {
    pub fn with_dwarf<'a>(&'a self, binary: &'a Elf) -> Option<&'a Elf> {
        [binary].into_iter().chain(&self.files).find(|file| file.has_dwarf())
    }

    pub fn iter(&self) -> impl Iterator<Item = &Elf> {
        self.files.iter().chain(&self.supplement).chain(&self.split)
    }
}

/// Something that names code. All that is costly is worked out on first use, and once.
pub(crate) struct Binary {
    /// `None` for a JIT map or a label, whose offsets are its addresses.
    pub elf: Option<Elf>,
    /// The text of a JIT map.
    pub map_text: Option<Blob>,
    debug: LazyLock<DebugFiles, Box<dyn FnOnce() -> DebugFiles + Send>>,
    table: OnceLock<Arc<SymbolTable>>,
    /// The table with its names demangled, which the resolver fills in.
    pub shown: OnceLock<Arc<SymbolTable>>,
    lines: OnceLock<Option<Mutex<lines::Lines>>>,
}

impl Binary {
    fn with(elf: Option<Elf>, map_text: Option<Blob>, debug: Box<dyn FnOnce() -> DebugFiles + Send>) -> Self {
        let (table, shown, lines) = Default::default();
        Self { elf, map_text, debug: LazyLock::new(debug), table, shown, lines }
    }

    pub fn new(elf: Elf, debug: impl FnOnce() -> DebugFiles + Send + 'static) -> Arc<Self> {
        Arc::new(Self::with(Some(elf), None, Box::new(debug)))
    }

    /// One of our own symbol files, which has all the names there are, with the binary if that is at hand.
    pub fn from_symbol_file(symbols: Elf, code: Option<Elf>, supplement: Option<Elf>) -> Arc<Self> {
        let debug = DebugFiles { files: vec![symbols.clone()], supplement, split: Vec::new(), perf_finds: true };
        let table = Arc::new(merge::build(&symbols, &DebugFiles::default())).into();
        Arc::new(Self { table, ..Self::with(Some(code.unwrap_or(symbols)), None, Box::new(|| debug)) })
    }

    pub fn from_map(text: Blob) -> Arc<Self> {
        Arc::new(Self::with(None, Some(text), Box::new(DebugFiles::default)))
    }

    pub fn from_table(table: SymbolTable) -> Arc<Self> {
        Arc::new(Self { table: Arc::new(table).into(), ..Self::with(None, None, Box::new(DebugFiles::default)) })
    }

    /// Gives one name to the first `len` bytes of whatever it is placed on.
    pub fn label(name: &str, len: u64) -> Arc<Self> {
        Self::from_table(SymbolTable::new([(Span::sized(ElfAddr(0), len), name, Source::Label)]))
    }

    pub fn debug(&self) -> &DebugFiles {
        &self.debug
    }

    /// Whether the two are the same bytes. A build ID would not show that, since it can be forged.
    pub fn is_copy_of(&self, other: &Self) -> bool {
        let same = |one: &Blob, other: &Blob| {
            one.key() == other.key() || (one.len() == other.len() && one.digest().ok() == other.digest().ok())
        };
        std::ptr::eq(self, other)
            || self.elf.as_ref().zip(other.elf.as_ref()).is_some_and(|(one, other)| same(&one.blob, &other.blob))
    }

    /// Every file that the names come from.
    pub fn blobs(&self) -> impl Iterator<Item = &Blob> {
        self.elf.iter().chain(self.debug().iter()).map(|elf| &elf.blob).chain(&self.map_text)
    }

    /// The functions, with their names still mangled.
    pub fn table(&self) -> &Arc<SymbolTable> {
        crate::get_or_race(&self.table, || {
            Arc::new(match (&self.elf, &self.map_text) {
                (Some(elf), _) => merge::build(elf, self.debug()),
                (None, text) => {
                    map_file::parse(
                        &text.as_ref().and_then(|text| text.detach_text().ok()?.read_text().ok()).unwrap_or_default(),
                    )
                    .0
                }
            })
        })
    }

    pub fn addr_of(&self, offset: FileOffset) -> Option<ElfAddr> {
        self.elf.as_ref().map_or(Some(ElfAddr(offset.0)), |elf| elf.code_addr(offset))
    }

    /// The code within `part` of the file: where each stretch is in the file, and as linked.
    pub fn code_in(&self, part: Span<FileOffset>) -> Vec<(FileOffset, Span<ElfAddr>)> {
        let Some(elf) = &self.elf else { return vec![(part.start, Span::sized(ElfAddr(part.start.0), part.len()))] };
        let mut code: Vec<_> = (elf.code())
            .filter_map(|segment| {
                segment
                    .in_file()
                    .intersect(part)
                    .map(|common| (common.start, Span::sized(segment.addr_of(common.start), common.len())))
            })
            .collect();
        code.sort_unstable();
        code.dedup_by(|next, kept| next.0 < kept.0.plus(kept.1.len()));
        code
    }

    /// What DWARF says about `addr`, innermost call first, with mangled names.
    pub fn source_frames(&self, addr: ElfAddr) -> Vec<Frame> {
        let lines = self.lines.get_or_init(|| lines::Lines::load(self.elf.as_ref()?, self.debug()).map(Mutex::new));
        lines.as_ref().map_or_else(Vec::new, |lines| crate::lock(lines).frames(addr))
    }

    /// Every ELF symbol that names code, the aliases that lost included, in address order.
    pub fn all_symbols(&self) -> Vec<(ElfAddr, Vec<u8>)> {
        let Some(elf) = &self.elf else { return Vec::new() };
        merge::with_symbols(elf, self.debug(), |symbols| {
            symbols.iter().map(|(symbol, _)| (symbol.addr, symbol.name.to_vec())).collect()
        })
    }

    /// Whether stock perf, given this binary at its path, reads a full symbol table for it.
    pub fn perf_has_symtab(&self) -> bool {
        let in_debug_file = || self.debug().perf_finds && self.debug().files.iter().any(Elf::has_symtab);
        self.elf.as_ref().is_none_or(|elf| elf.has_symtab() || in_debug_file())
    }

    /// Whether stock perf, given this binary at its path, knows this function too.
    pub fn perf_knows(&self, entry: &Entry) -> bool {
        match entry.source {
            Source::Symtab | Source::Dynsym | Source::JitMap | Source::Kallsyms => true,
            Source::DebugFile => self.debug().perf_finds,
            _ => false,
        }
    }
}
