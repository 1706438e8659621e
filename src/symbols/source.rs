//! What every source of function names takes and gives.

use crate::addr::{ElfAddr, Span};
use crate::elf::Elf;
use crate::elf::symtab::Symbol;
use std::borrow::Cow;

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
    /// One of our symbol files from before they said.
    Cache,
    /// The label of JIT code whose owner is not known.
    Contested,
}

impl Source {
    pub(super) const ALL: [Self; 13] = {
        use Source::*;
        [
            Symtab,
            DebugFile,
            Dynsym,
            MiniDebugInfo,
            Pclntab,
            Plt,
            Dwarf,
            EhFrame,
            JitMap,
            Kallsyms,
            Label,
            Cache,
            Contested,
        ]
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
            "perf-cache",
            "label",
        ];
        names[self as usize]
    }
}

#[derive(Clone)]
pub(super) struct Function<'a> {
    pub span: Span<ElfAddr>,
    pub name: Cow<'a, [u8]>,
    pub source: Source,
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

/// What a source has to go on.
pub(super) struct Inputs<'a> {
    pub elf: &'a Elf,
    pub debug: &'a DebugFiles,
    /// Every ELF symbol, in address order.
    pub symbols: &'a [(Symbol<'a>, Source)],
    /// The bounds from `.eh_frame`, in address order.
    pub frames: &'a [Span<ElfAddr>],
    /// What the sources so far have named, in address order.
    pub named: &'a [Function<'a>],
}

impl Inputs<'_> {
    /// The frames that no one function covers.
    pub fn open_frames(&self) -> impl Iterator<Item = Span<ElfAddr>> {
        let mut named = self.named.iter().map(|function| function.span).peekable();
        self.frames.iter().copied().filter(move |&frame| {
            while named.next_if(|earlier| earlier.end <= frame.start).is_some() {}
            named.peek().is_none_or(|function| !function.covers(frame))
        })
    }
}
