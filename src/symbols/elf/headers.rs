//! Program headers and section headers, in one form for both ELF classes.

use crate::base::addr::{Address, ElfAddr, FileOffset, Span};
use object::elf;

#[derive(Clone, Copy)]
pub(crate) struct Segment {
    pub kind: elf::ProgramType,
    pub flags: elf::ProgramFlags,
    pub offset: FileOffset,
    pub addr: ElfAddr,
    pub file_size: u64,
    pub memory_size: u64,
    pub align: u64,
}

impl Segment {
    pub fn is_executable(&self) -> bool {
        self.flags.0 & elf::PF_X.0 != 0
    }

    pub fn is_writable(&self) -> bool {
        self.flags.0 & elf::PF_W.0 != 0
    }

    pub fn in_file(&self) -> Span<FileOffset> {
        Span::sized(self.offset, self.file_size)
    }

    pub fn in_memory(&self) -> Span<ElfAddr> {
        Span::sized(self.addr, self.memory_size)
    }

    pub fn addr_of(&self, offset: FileOffset) -> ElfAddr {
        self.addr.plus(offset.since(self.offset))
    }

    pub fn offset_of(&self, addr: ElfAddr) -> FileOffset {
        self.offset.plus(addr.since(self.addr))
    }
}

#[derive(Clone)]
pub(crate) struct Section {
    pub name: String,
    pub kind: elf::SectionType,
    pub flags: u64,
    pub addr: ElfAddr,
    pub offset: FileOffset,
    pub size: u64,
    /// The index of a related section, such as a symbol table's strings.
    pub link: u32,
    /// The size of each entry, or 0 if it is not stated.
    pub entry_size: u64,
}

impl Section {
    /// GNU tools once marked a compressed section by calling it `.zdebug_…`, so that name counts too.
    pub(super) fn is_called(&self, name: &str) -> bool {
        if self.name == name {
            return true;
        }
        let plain = self.name.strip_prefix(".z");
        plain.is_some() && plain == name.strip_prefix('.')
    }

    pub(super) fn has_flag(&self, flag: elf::SectionFlags) -> bool {
        self.flags & flag.0 != 0
    }

    pub(super) fn has_dwarf_name(&self) -> bool {
        self.name.starts_with(".debug_") || self.name.starts_with(".zdebug_")
    }

    pub fn has_bytes(&self) -> bool {
        self.kind != elf::SHT_NOBITS && self.kind != elf::SHT_NULL
    }

    pub fn is_code(&self) -> bool {
        self.has_flag(elf::SHF_EXECINSTR)
    }

    pub fn is_plt(&self) -> bool {
        matches!(
            &*self.name,
            ".plt" | ".plt.sec" | ".plt.got" | ".plt.bnd" | ".iplt"
        )
    }

    pub fn is_compressed(&self) -> bool {
        self.has_flag(elf::SHF_COMPRESSED) || self.name.starts_with(".zdebug")
    }

    pub fn in_file(&self) -> Span<FileOffset> {
        Span::sized(self.offset, self.size)
    }

    pub fn in_memory(&self) -> Span<ElfAddr> {
        Span::sized(self.addr, self.size)
    }
}
